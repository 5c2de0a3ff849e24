"""What every reader shares: how a file is laid out, which columns to read, and the rows it yields."""

import itertools
from collections.abc import Collection, Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardsmith.errors import DataError, did_you_mean, some_of

BATCH_BYTES = 4 << 20
"""Text per batch. Each stage pushes the tokenizer's tables out of the CPU cache, so smaller is slower."""

TEXT_AS_BYTES = {pa.string(): pa.binary(), pa.large_string(): pa.large_binary(), pa.string_view(): pa.binary_view()}
_TEXT_NAMES = ("text", "content", "contents", "raw_content", "body", "document")

Rows = Iterator[tuple[pa.RecordBatch, float]]
"""Batches with `text` as bytes and perhaps `id`, each with the share of its part that is then read."""


class ColumnError(DataError):
    """A readable file has no column that is clearly the text."""


@dataclass(frozen=True)
class Part:
    """A stretch of a file that one worker reads."""

    size: int
    """In stored bytes."""
    first_row: int = 0
    rows: int | None = None
    """None when only reading tells."""
    row_groups: range = range(0)


@dataclass(frozen=True)
class Columns:
    text: str
    id: str | None


def choose_columns(names: Collection[str], wanted: str | None) -> Columns:
    found = some_of(map(repr, names), 20)
    if wanted is not None:
        if wanted not in names:
            raise ColumnError(
                f"it has no column {wanted!r}, only {found}.{did_you_mean(wanted, names)} Correct --text-column."
            )
        texts = [wanted]
    else:
        texts = ["text"] if "text" in names else [name for name in names if name.strip().lower() in _TEXT_NAMES]
    if len(texts) != 1:
        raise ColumnError(f"it is not clear which of its columns holds the text: {found}. Name it with --text-column.")
    ids = sorted((name for name in names if name.lower() == "id"), reverse=True)
    return Columns(texts[0], ids[0] if ids else None)


def choose_in_schema(schema: pa.Schema, wanted: str | None) -> Columns:
    columns = choose_columns(schema.names, wanted)
    for name in columns.text, columns.id:
        if schema.names.count(name) > 1:
            raise ColumnError(f"it has two columns named {name!r}. Rename one of them.")
    kind = schema.field(columns.text).type
    values = kind.value_type if pa.types.is_dictionary(kind) else kind
    if values not in (*TEXT_AS_BYTES, *TEXT_AS_BYTES.values(), pa.null()):
        raise ColumnError(f"its column {columns.text!r} holds {kind}, not text. Name another with --text-column.")
    return columns


def select(table: pa.RecordBatch, columns: Columns) -> pa.RecordBatch:
    """The text and id of an Arrow batch, in the one type each that the rest of the flow knows."""
    text = table[columns.text]
    if pa.types.is_dictionary(text.type):
        text = text.dictionary.cast(pa.large_binary()).take(text.indices)
    selected = {"text": text.cast(pa.large_binary())}
    if columns.id:
        selected["id"] = _as_text(table[columns.id])
    return pa.record_batch(selected)


def _as_text(ids: pa.Array) -> pa.Array:
    try:
        texts = ids.cast(pa.string())
        texts.validate(full=True)
        return texts
    except pa.ArrowException:
        # An odd id, such as a binary UUID, is no reason to lose its document.
        return pa.array([_odd_id(value) if value.is_valid else None for value in ids], pa.string())


def _odd_id(scalar: pa.Scalar) -> str:
    try:
        value = scalar.as_py()
        return value.decode() if isinstance(value, bytes) else str(value)
    except UnicodeDecodeError as error:
        return bytes(error.object).hex()


def evenly(batches: Rows) -> Rows:
    """Join and cut batches so that each holds about `BATCH_BYTES`, however its file was written."""
    held: list[pa.RecordBatch] = []
    size, share = 0, 0.0
    for batch, done in batches:
        if batch.nbytes <= 2 * BATCH_BYTES:
            pieces = [batch]
        else:
            ends = np.cumsum(pc.binary_length(batch["text"]).fill_null(0).to_numpy() + 32)
            cuts = np.unique([0, *ends.searchsorted(np.arange(BATCH_BYTES, ends[-1], BATCH_BYTES)) + 1, len(batch)])
            pieces = [batch.slice(start, end - start) for start, end in itertools.pairwise(cuts)]
        before, rows = share, 0
        for piece in pieces:
            held.append(piece)
            size, rows = size + piece.nbytes, rows + len(piece)
            share = before + (done - before) * rows / max(len(batch), 1)
            if size >= BATCH_BYTES * 3 // 4:
                yield held[0] if len(held) == 1 else pa.concat_batches(held), share
                held, size = [], 0
    if held:
        yield pa.concat_batches(held), share
