"""Draw a report's charts as inline SVG. This is the only module that imports Matplotlib."""

import io
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import matplotlib
import numpy as np
from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.backends.backend_svg import FigureCanvasSVG
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullLocator

from shardsmith.core.process import BORROWING
from shardsmith.viewing.escaping import columns, percent, visible
from shardsmith.viewing.figures import Share, Spread

_INK, _FAINT, _MAIN, _REST, _BAND, _ODD = "#4a5565", "#e3e7ed", "#3b6fd4", "#aab6c8", "#eef3fc", "#d1342b"
_STYLE: dict[Any, Any] = {
    # Text stays text, in the reader's own fonts, and a file named `$x$` is no formula.
    "svg.fonttype": "none",
    "text.parse_math": False,
    "svg.hashsalt": "shardsmith",
    # Simplifying would take dots for a line that goes nowhere, and drop them.
    "path.simplify": False,
    "font.size": 9,
    "font.family": "DejaVu Sans",
    "text.color": _INK,
    "axes.labelcolor": _INK,
    "axes.edgecolor": _REST,
    "axes.facecolor": "none",
    "axes.axisbelow": True,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.spines.left": False,
    "grid.color": _FAINT,
    "xtick.color": _INK,
    "ytick.color": _INK,
    "xtick.major.size": 0,
    "ytick.major.size": 0,
    "xtick.major.pad": 6,
}
# These sizes are in inches. The page scales each chart to its column.
_WIDTH, _BAR_HEIGHT, _LETTER = 10, 0.24, 0.075
_LONGEST_LABEL = 44
_NAMED_OUTLIERS = 5
_CURVE_STEPS = 1000
_ROUND = [1, 2, 5, 10]


def tokens_per_source(shares: list[Share], rest: Share | None, title: str) -> Markup:
    """Draw a bar for each source. The `rest` gets no bar if it would be the longest, and so flatten the others."""
    bars = [*shares, rest] if rest else shares
    labels = [_shortened(visible(share.name)) for share in bars]
    whole, longest = max(sum(share.tokens for share in bars), 1), max(shares[0].tokens, 1)
    margin = _LETTER * max(map(columns, labels)) + 0.2
    with _axes(_BAR_HEIGHT * len(bars) + 0.1, margin, 0.05) as axes:
        lengths = [share.tokens if share is not rest or share.tokens <= longest else 0 for share in bars]
        axes.barh(range(len(bars)), lengths, 0.7, color=[_REST if share is rest else _MAIN for share in bars])
        for place, (share, label, length) in enumerate(zip(bars, labels, lengths, strict=True)):
            axes.text(-longest / 100, place, label, ha="right", va="center")
            figure = f"{_short(share.tokens)}  ({percent(share.tokens, whole)})"
            axes.text(length + longest / 100, place, figure, va="center")
        axes.set(xlim=(0, 1.22 * longest), ylim=(len(bars) - 0.5, -0.5))
        axes.set_axis_off()
        return _svg(axes, title)


def all_sources(shares: list[Share]) -> Markup:
    """Draw the sizes of more sources than can be named as one curve, with the largest first."""
    ranks = np.unique(np.linspace(0, len(shares) - 1, _CURVE_STEPS).astype(int))
    with _axes(1.9, 0.7, 0.5) as axes:
        axes.stairs([shares[rank].tokens for rank in ranks], [*ranks, len(shares)], fill=True, color=_MAIN)
        axes.set(xlim=(0, len(shares)), xlabel="sources, largest first", ylabel="tokens")
        _count_upwards(axes)
        return _svg(axes, "Tokens of every source")


def lengths(histogram: list[int]) -> Markup:
    first = next(power for power, count in enumerate(histogram) if count)
    powers = range(first, len(histogram))
    with _axes(2.2, 0.7, 0.5) as axes:
        axes.bar(powers, histogram[first:], 0.92, align="edge", color=_MAIN)
        for power in powers:
            axes.text(power + 0.46, histogram[power] + max(histogram) / 50, _short(histogram[power]), ha="center")
        edges = range(first, len(histogram) + 1)
        axes.set_xticks(edges, [f"{1 << power % 10}{' KMG'[power // 10].strip()}" for power in edges])
        # A few bars keep their width.
        spare = max(8 - len(powers), 0) / 2 + 0.2
        axes.set(xlim=(first - spare, len(histogram) + spare), ylim=(0, 1.14 * max(histogram)))
        axes.set(xlabel="tokens in a document", ylabel="documents")
        _count_upwards(axes)
        return _svg(axes, "Documents by length")


def shards(spread: Spread) -> Markup:
    values, count = spread.values, len(spread.values)
    odd = spread.odd
    usual = np.setdiff1d(np.flatnonzero(~np.isnan(values)), odd)
    low, high = spread.usual or (spread.median, spread.median)
    bottom, top = min(np.nanmin(values), low) / 1.2, max(np.nanmax(values), high) * 1.2
    with _axes(2.7, 0.7, 0.5) as axes:
        axes.axhspan(low, high, color=_BAND, zorder=0)
        axes.axhline(spread.median, color=_INK, linewidth=0.7, linestyle=(0, (4, 3)), zorder=3)
        # One path of round dots takes a quarter of the bytes of a marker for each shard, and one node of the page.
        dots = (np.column_stack([each, each, np.full(len(usual), np.nan)]).ravel() for each in (usual, values[usual]))
        size = float(np.interp(np.log10(count), (1.5, 4), (6, 2)))
        axes.plot(*dots, color=_MAIN, linewidth=size, solid_capstyle="round", snap=False, gid="usual-shards")
        axes.plot(odd, values[odd], "D", color=_ODD, markersize=5, markeredgecolor="white", mew=0.5, gid="outliers")
        named: list[tuple[float, float]] = []
        for place in odd[:_NAMED_OUTLIERS]:
            x, y = place / count, np.log(values[place]) / np.log(top / bottom)
            if all(abs(x - other_x) > 0.08 or abs(y - other_y) > 0.07 for other_x, other_y in named):
                named.append((x, y))
                side = {"xytext": (-6, 0), "ha": "right"} if x > 0.9 else {"xytext": (6, 0)}
                axes.annotate(
                    str(place), (place, values[place]), textcoords="offset points", va="center", color=_ODD, **side
                )
        # Half the median is as far off as twice.
        axes.set_yscale("log")
        spare = max(count / 100, 0.5)
        axes.set(xlim=(-spare, count - 1 + spare), ylim=(bottom, top), xlabel=spread.subject, ylabel=spread.measure)
        axes.xaxis.set_major_locator(MaxNLocator(10, integer=True, steps=_ROUND, min_n_ticks=1))
        wide = LogLocator(subs=(1, 2, 5) if top < 300 * bottom else (1,))
        axes.yaxis.set_major_locator(wide if top > 12 * bottom else MaxNLocator(6, steps=_ROUND))
        axes.yaxis.set_minor_locator(NullLocator())
        axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:.0f}"))
        axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: _short(value)))
        axes.grid(axis="y")
        return _svg(axes, f"{spread.measure.capitalize()} for each {spread.subject}")


@contextmanager
def _axes(height: float, left: float, bottom: float) -> Iterator[Axes]:
    """Make the axes of a chart. The margins are fixed, in inches, as fitting them takes longer than drawing."""
    with BORROWING, matplotlib.rc_context(), warnings.catch_warnings():
        # The caller's own style may ask for LaTeX, or for white on white.
        matplotlib.rcdefaults()
        matplotlib.rcParams.update(_STYLE)
        # Matplotlib only measures text with its font. The browser draws it.
        warnings.filterwarnings("ignore", "Glyph .* missing from|Matplotlib currently does not support")
        figure = Figure((_WIDTH, height), facecolor="none")
        yield figure.add_axes((left / _WIDTH, bottom / height, 0.975 - left / _WIDTH, 1 - (bottom + 0.05) / height))


def _count_upwards(axes: Axes) -> None:
    axes.yaxis.set_major_locator(MaxNLocator(4, integer=True, steps=_ROUND))
    axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: _short(value)))
    axes.grid(axis="y")


def _svg(axes: Axes, title: str) -> Markup:
    file = io.StringIO()
    unsigned = dict.fromkeys(["Creator", "Date", "Format", "Type"])
    FigureCanvasSVG(axes.get_figure(root=True)).print_svg(file, metadata=unsigned)  # type: ignore[no-untyped-call]
    # Inside a page, the file's prologue and namespaces have no use, and its numbered ids would repeat.
    box, body = re.split(r'<svg [^>]*viewBox="([^"]*)"[^>]*>', file.getvalue(), maxsplit=1)[1:]
    body = re.sub(r'<g id="[\w.]+_\d+">', "<g>", body)
    body = re.sub(r' d="[^"]*"', lambda path: re.sub(r"(?<=\.\d\d)\d+| ?\n", "", path[0]), body)
    return Markup('<svg viewBox="{}" role="img" aria-label="{}">').format(box, title) + Markup(body)


def _short(number: float) -> str:
    for unit in "", "k", "M", "B":
        if number < 999.5:
            return f"{number:.3g}{unit}"
        number /= 1000
    return f"{number:,.1f}T"


def _shortened(label: str) -> str:
    """Cut the middle out of a long label, since paths differ at both ends."""
    keep = _LONGEST_LABEL
    short = label
    while columns(short) > _LONGEST_LABEL:
        keep -= 2
        short = f"{label[: keep // 3]}…{label[keep // 3 - keep :]}"
    return short
