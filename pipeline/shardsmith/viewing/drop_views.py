"""What `show` returns for a drop list, and the lines that it prints."""

from collections.abc import Callable, Iterator

from msgspec import Struct

from shardsmith.viewing.escaping import counted, visible


class Passage(Struct, kw_only=True):
    """A document, or an item of a benchmark, with some of its text."""

    output: str | None
    """None for an item of a benchmark."""
    source: str | None
    row: int | None
    id: str | None
    field: str | None = None
    text: str | None = None
    """None if the output cannot be read. A `…` stands for tokens that are not shown."""
    marked: tuple[int, int] | None = None
    """The characters of `text` that the entry's span covers."""


class Difference(Struct):
    """Words that the document which is left out has in place of those of the kept one. Either may be empty."""

    dropped: str
    kept: str


class Drop(Struct, kw_only=True):
    """One entry of a drop list."""

    document: Passage
    match: Passage | None
    """The copy that is kept, or the benchmark's item. A repeated span has none."""
    similarity: float | None
    repeated_text: str | None = None
    repeats: int | None = None
    differences: list[Difference] = []
    """The first few, for a near duplicate."""


class DropReason(Struct):
    name: str
    count: int
    examples: list[Drop]


def drop_lines(reasons: list[DropReason], escape: Callable[[str], str], bold: Callable[[str], str]) -> Iterator[str]:
    """`escape` puts a text from the data on one line, on which it cannot pass for a mark."""
    for reason in reasons:
        yield ""
        yield bold(visible(f"{reason.name}: {reason.count:,} {'entry' if reason.count == 1 else 'entries'}"))
        for drop in reason.examples:
            yield ""
            yield from _passage("left out", drop.document, escape)
            if drop.match:
                yield from _passage("kept" if drop.match.output else "benchmark", drop.match, escape)
            if drop.repeats is not None:
                yield _labelled("repeats", f"'{escape(drop.repeated_text or '')}', {counted(drop.repeats, 'time')}")
            if drop.similarity is not None:
                yield _labelled("similarity", f"{drop.similarity:.3f}")
            for each in drop.differences:
                yield _labelled("differs", _difference(escape(each.dropped), escape(each.kept)))
        if more := reason.count - len(reason.examples):
            yield ""
            yield f"  … {more:,} more; --count shows them"


def _passage(label: str, passage: Passage, escape: Callable[[str], str]) -> Iterator[str]:
    # A row's number has no commas, so that it can be pasted into --row.
    named = {"": passage.source, "row ": passage.row, "id ": passage.id, "field ": passage.field, "in ": passage.output}
    yield _labelled(label, visible(", ".join(f"{word}{value}" for word, value in named.items() if value is not None)))
    if (text := passage.text) is None:
        return
    if passage.marked:
        start, end = passage.marked
        yield _labelled("", f"{escape(text[:start])}▶{escape(text[start:end])}◀{escape(text[end:])}")
    else:
        yield _labelled("", escape(text))


def _difference(dropped: str, kept: str) -> str:
    if not kept:
        return f"'{dropped}' is not in the kept copy"
    if not dropped:
        return f"'{kept}' is only in the kept copy"
    return f"'{dropped}' where the kept copy has '{kept}'"


def _labelled(label: str, text: str) -> str:
    return f"  {label:<11}{text}"
