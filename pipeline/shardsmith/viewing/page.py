"""Render a report as one HTML page, which has no script and fetches nothing."""

from importlib import resources
from typing import Any

import humanize
import jinja2
import msgspec
from markupsafe import Markup

from shardsmith._version import __version__
from shardsmith.core.errors import some_of
from shardsmith.dataset.schema import Manifest, Record
from shardsmith.viewing import charts, figures
from shardsmith.viewing.escaping import counted, percent, visible
from shardsmith.viewing.figures import Share, Spread
from shardsmith.viewing.views import Reason, Report

_BARS = 16
_MANY_SOURCES = 64
_OUTLIER_ROWS = 10
_FOLDED_ROWS = 500
# These fields of the recipe have table rows of their own.
_NOT_SETTINGS = {"tokenizer", "bos_id", "eos_id", "pad_id", "format", "dtype", "packing"}


def render(report: Report, manifest: Manifest, records: list[Record], spread: Spread, rejects: list[Reason]) -> bytes:
    environment = jinja2.Environment(
        autoescape=True, finalize=_finalize, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    sources = figures.sources(manifest)
    stored = sum(file.bytes for file in manifest.shard_files)
    template = resources.files(__package__).joinpath("report.html.jinja").read_text("utf-8")
    page = environment.from_string(template).render(
        report=report,
        manifest=manifest,
        counts=manifest.counts,
        stored=humanize.naturalsize(stored),
        padding=manifest.padding,
        splits=figures.splits(manifest),
        recipe=_recipe(manifest),
        sources=sources,
        overview=_overview(sources),
        source_chart=_bars(sources, "source"),
        columns={name: _column(report, name) for name in report.tokens_by_column},
        length_chart=charts.lengths(figures.length_histogram(records)),
        spread=spread,
        shard_chart=charts.shards(spread),
        rejects=rejects,
        worst=figures.worst_sources(records),
        outlier_rows=_OUTLIER_ROWS,
        folded_rows=_FOLDED_ROWS,
        counted=counted,
        percent=percent,
        version=__version__,
    )
    return page.encode()


def _finalize(value: Any) -> Any:
    """Format each value before Jinja escapes it, so that no bidi character can reorder the page."""
    if isinstance(value, int):
        return f"{value:,}"
    return value if isinstance(value, Markup) else visible(str(value))


def _overview(sources: list[Share]) -> Markup | None:
    """Draw a chart of all sources, if there are so many that the largest would say little about the whole."""
    if len(sources) > _BARS + 1 and len(folders := figures.by_folder(sources, _BARS)) > 1:
        return _bars(folders, "folder")
    return charts.all_sources(sources) if len(sources) > _MANY_SOURCES else None


def _column(report: Report, name: str) -> tuple[list[Share], Markup]:
    """Return the counts for the values of a kept column, and their chart."""
    documents, tokens = report.documents_by_column[name], report.tokens_by_column[name]
    shares = [Share(value, documents[value], documents[value], tokens[value]) for value in tokens]
    return shares, _bars(shares, "value")


def _bars(shares: list[Share], noun: str) -> Markup:
    shown, others = (shares, []) if len(shares) <= _BARS + 1 else (shares[:_BARS], shares[_BARS:])
    rest = figures.add_up(counted(len(others), f"other {noun}"), others) if others else None
    return charts.tokens_per_source(shown, rest, f"Tokens per {noun}")


def _recipe(manifest: Manifest) -> dict[str, str]:
    recipe, special = manifest.recipe, manifest.special_tokens
    rows = {"tokenizer": f"{manifest.tokenizer}, {manifest.vocabulary_size:,} ids"}
    for role, token in ("BOS", special.bos), ("EOS", special.eos), ("pad", special.pad):
        rows[role] = f"{token.text} = {token.id}, from {token.origin}" if token else "none"
    rows["format"] = f"{recipe.format}, {recipe.dtype}" + (", with a loss mask" if manifest.masked else "")
    rows["packed from" if recipe.packing else "inputs"] = some_of(manifest.asked.inputs, 3)
    if manifest.parent:
        rows["migrated from"] = f"{manifest.parent.path} ({manifest.parent.tokenizer}): {manifest.parent.verdict}"
    settings = {name: value for name, value in msgspec.to_builtins(recipe).items() if name not in _NOT_SETTINGS}
    for name, group in ("chat", manifest.chat), ("packing", recipe.packing):
        if group:
            rows[name] = _in_words(msgspec.to_builtins(group))
    if recipe.packing and (mixture := recipe.mixture):
        # The sources and the phases have a section of their own.
        packing = msgspec.to_builtins(recipe.packing) | {"mixture": {"where": mixture.where, "val_by": mixture.val_by}}
        rows["packing"] = _in_words(packing)
        if conditions := [f"{source.name}: {source.where}" for source in mixture.sources if source.where]:
            rows["conditions"] = "; ".join(conditions)
    rows["settings"] = _in_words(settings)
    rows["libraries"] = ", ".join(f"{name} {version}" for name, version in manifest.libraries.items())
    return rows


def _in_words(settings: dict[str, Any]) -> str:
    """List the settings that have a value, and flatten nested groups."""
    words = (
        _in_words(value) if isinstance(value, dict) else f"{name}={value}"
        for name, value in settings.items()
        if value is not None and value != []
    )
    return ", ".join(filter(None, words))
