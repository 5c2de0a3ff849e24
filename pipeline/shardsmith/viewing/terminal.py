"""Print the results of `show` and `report`. All text from the data is escaped by `visible`."""

import os
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

from shardsmith.viewing.drop_views import drop_lines
from shardsmith.viewing.escaping import columns, counted, visible
from shardsmith.viewing.views import Document, Reason, Report, Showing, Stretch

# Each style sets both colours, so that it suits dark and light terminals. Neighbouring tokens alternate.
_TRAINED = "38;5;16;48;5;153", "38;5;16;48;5;194"
_UNTRAINED = "38;5;250;48;5;236", "38;5;250;48;5;239"
_SPECIAL, _UNTRAINED_SPECIAL = "1;38;5;231;48;5;91", "1;38;5;177;48;5;234"
_MARKED, _BOLD, _FAINT = "1;38;5;231;48;5;160", "1", "2"
# These signs are escaped in the data, so that no text can pass for a boundary, a special token or a mask.
_SIGNS = {ord(sign): ascii(sign)[1:-1] for sign in "│⟨⟩⟦⟧▶◀◌↵"}
_INDENT = "    "
_NARROWEST = 40


class _Cell(NamedTuple):
    text: str
    style: str
    ends_line: bool = False


def present(result: Showing | Report) -> None:
    if isinstance(result, Report):
        lines = [f"{result.verdict.capitalize()}: {result.path}", f"  page       {result.page}"]
        print(*map(visible, lines + [f"  note       {note}" for note in result.notes]), sep="\n", file=sys.stderr)
        return
    width = shutil.get_terminal_size((120, 0)).columns
    printer = _Printer(result, _has_colour(result.color), max(width, _NARROWEST) - len(_INDENT))
    encoding = sys.stdout.encoding or "utf-8"
    with ignore_broken_pipe():
        for line in printer.lines():
            print(line.encode(encoding, "backslashreplace").decode(encoding))


@contextmanager
def ignore_broken_pipe() -> Iterator[None]:
    try:
        yield
        sys.stdout.flush()
    except BrokenPipeError:
        # The reader has seen enough. Python would try once more to flush on its way out, and complain.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _has_colour(setting: str) -> bool:
    if setting != "auto":
        return setting == "always"
    return sys.stdout.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"


@dataclass(frozen=True)
class _Printer:
    result: Showing
    colour: bool
    width: int

    def lines(self) -> Iterator[str]:
        yield from map(visible, self.result.notes)
        if self.result.documents:
            yield self._legend()
        for document in self.result.documents:
            yield ""
            yield from self._document(document)
        for number, reason in enumerate(self.result.rejects):
            if number or self.result.notes:
                yield ""
            yield from self._reason(reason)
        yield from drop_lines(self.result.drops, _escape, lambda text: self._styled(text, _BOLD))

    def _styled(self, text: str, style: str) -> str:
        return f"\x1b[{style}m{text}\x1b[0m" if self.colour else text

    def _legend(self) -> str:
        stretches = [stretch for document in self.result.documents for stretch in document.stretches]
        if self.colour:
            keys = [self._styled("to", _TRAINED[0]) + self._styled("kens", _TRAINED[1])]
            keys.append(self._styled("special", _SPECIAL))
        else:
            keys = ["to│kens", "⟨special⟩"]
        if self.result.masked:
            keys.append(self._styled("not trained", _UNTRAINED[1]) if self.colour else "⟦trained⟧")
        if any("" in stretch.tokens for stretch in stretches):
            keys.append("◌ part of the next character")
        return "Key: " + "  ".join(keys)

    def _document(self, document: Document) -> Iterator[str]:
        yield self._styled(_heading(document.source, document.row, document.id), _BOLD)
        if document.origin:
            yield visible(f"  packed from {document.origin}")
        if document.mix_source is not None:
            phase = f", phase {document.mix_phase}" if document.mix_phase else ""
            repeat = f", repeat {document.mix_repeat}" if document.mix_repeat else ""
            yield visible(f"  mixed in as source {document.mix_source}{phase}{repeat}")
        size = counted(document.length, "token") + (f" in {document.pieces:,} pieces" if document.pieces > 1 else "")
        size += ", exact only as normalized" if document.exact is False else ""
        split = f" ({document.split})" if document.split else ""
        yield visible(f"  {size}; shard {document.place}{split}, {document.shard}")
        if document.steps is not None:
            yield f"  {_describe_steps(document.steps, document)}"
        if (mark := document.mark) and mark.position is None:
            yield f"  ▶ offset {mark.offset} of the shard is padding after this document, and is not trained"
        elif mark:
            token = f"id {mark.id}, '{visible(mark.token)}', {'trained' if mark.trained else 'not trained'}"
            yield f"  ▶ offset {mark.offset} of the shard is token {mark.position} of the document: {token}"
        shown = 0
        for stretch in document.stretches:
            yield from self._gap(stretch.position - shown)
            piece = f"piece {stretch.piece}, " if document.pieces > 1 else ""
            yield self._styled(f"  {piece}sequence {stretch.sequence}, offset {stretch.offset}:", _FAINT)
            yield from self._wrapped(self._cells(stretch, mark.offset if mark else None))
            shown = stretch.position + len(stretch.ids)
        yield from self._gap(document.length - shown)

    def _gap(self, tokens: int) -> Iterator[str]:
        if tokens:
            yield self._styled(f"  … {counted(tokens, 'token')} not shown", _FAINT)

    def _cells(self, stretch: Stretch, marked: int | None) -> Iterator[_Cell]:
        edged = [False, *stretch.trained, False]
        for at, (token, special, trained) in enumerate(
            zip(stretch.tokens, stretch.special, stretch.trained, strict=True)
        ):
            text = _escape(token) or "◌"
            style = (_TRAINED if trained else _UNTRAINED)[at % 2]
            if special:
                text, style = text if self.colour else f"⟨{text}⟩", _SPECIAL if trained else _UNTRAINED_SPECIAL
            if stretch.offset + at == marked:
                text, style = f"▶{text}◀", _MARKED
            if trained and self.result.masked and not self.colour:
                text = ("" if edged[at] else "⟦") + text + ("" if edged[at + 2] else "⟧")
            yield _Cell(text, style, "\n" in token)
        if stretch.padding:
            text = f"⟨padding: {stretch.padding:,} × {_escape(self.result.pad or '')}⟩"
            is_marked = marked is not None and 0 <= marked - stretch.offset - len(stretch.ids) < stretch.padding
            yield _Cell(f"▶{text}◀", _MARKED) if is_marked else _Cell(text, _UNTRAINED_SPECIAL)

    def _wrapped(self, cells: Iterator[_Cell]) -> Iterator[str]:
        """Break lines between tokens, and indent each line so that it cannot pass for a heading."""
        boundary = "" if self.colour else "│"
        line, used = "", 0
        for cell in cells:
            size = columns(cell.text) + len(boundary)
            if line and used + size > self.width:
                yield _INDENT + line
                line, used = "", 0
            line += self._styled(cell.text, cell.style) + boundary
            used = self.width if cell.ends_line else used + size
        yield _INDENT + line.removesuffix(boundary)

    def _reason(self, reason: Reason) -> Iterator[str]:
        yield self._styled(visible(f"{reason.name}: {counted(reason.count, 'row')}"), _BOLD)
        for reject in reason.examples:
            yield f"  {_heading(reject.source, reject.row, reject.id)}: {visible(reject.detail)}"
            if reject.excerpt.strip():
                yield _INDENT + self._styled(_escape(reject.excerpt), _FAINT)
        if more := reason.count - len(reason.examples):
            yield self._styled(f"  … {more:,} more; --count shows them", _FAINT)


def _describe_steps(steps: list[int], document: Document) -> str:
    if document.batch_sequence is not None:
        return f"in sequence {document.batch_sequence} of training step {steps[0]}"
    if not steps:
        cause = "it is held out" if document.split == "val" else "it lies after the last whole batch"
        return f"in no training step, as {cause}"
    return f"in training step{'s' if len(steps) > 1 else ''} {', '.join(map(str, steps))}"


def _escape(text: str) -> str:
    return visible(text.translate(_SIGNS).replace("\n", "↵"))


def _heading(source: str, row: int, id: str | None) -> str:
    """Name a row. Its number has no commas, so that it can be pasted into --row."""
    return visible(f"{source}, row {row}" + ("" if id is None else f", id {id}"))
