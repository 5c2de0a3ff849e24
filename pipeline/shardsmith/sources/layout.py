"""What all input kinds share: the options for reading, the parts of a file, and the batches of a part."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardsmith.core.batch import Offsets
from shardsmith.core.condition import Condition
from shardsmith.core.errors import DataError
from shardsmith.core.metadata import NO_METADATA
from shardsmith.core.recipe import TokenRows
from shardsmith.core.text_template import TextTemplate
from shardsmith.sources.partitions import Partition

BATCH_BYTES = 4 << 20
"""The text in a batch. Each stage pushes the tokenizer's tables out of the CPU cache, so less is slower."""

Rows = Iterator[tuple[pa.RecordBatch, float]]
"""Batches of selected columns, each with the share of its part that is then read."""


class ColumnError(DataError):
    """A readable file lacks a column that is needed, or has no column that is clearly the text, or the ids."""


@dataclass(frozen=True)
class ReadOptions:
    """What the recipe and the tokenizer say about how to read a file."""

    text_column: str | None
    chat_column: str | None
    tokens: TokenRows | None
    """None when the rows are text."""
    part_bytes: int
    max_bytes: int
    bos: int | None
    eos: int
    size: int
    """The size of the vocabulary."""
    prompt_columns: tuple[str, ...] = ()
    completion_column: str | None = None
    system_column: str | None = None
    metadata: pa.Schema = NO_METADATA
    """The user's columns to keep, with the types that the output gives them."""
    id_column: str | None = None
    template: TextTemplate | None = None
    """It builds the text. Its special tokens are spelled as the sentinels that the encoder matches."""
    where: Condition | None = None
    partition: Partition = field(default_factory=dict, hash=False)
    """The partition keys of the file that is being probed."""
    is_untyped: bool = False
    """Whether the file that is being probed holds numbers as text, as CSV does."""


@dataclass(frozen=True)
class Part:
    """A stretch of a file that one worker reads."""

    size: int
    """The bytes that the part takes in the file."""
    first_row: int = 0
    rows: int | None = None
    """None if the rows can be counted only by reading them."""
    row_groups: range = range(0)
    first_token: int = 0
    tokens: int = 0
    text_bytes: int = 0
    """The uncompressed text in its row groups, according to the footer."""
    sketch: str = ""
    """A cheap sign that a copy of this part would share, under any name and compression."""
    has_long_rows: bool = False
    """Whether it starts with rows so large that the driver must not read several such parts at once."""


def opening(parts: list[Part], size: int) -> Part:
    """Join the first parts of a file into one, up to about this many stored bytes."""
    whole = parts[0]
    for part in parts[1:]:
        if whole.size >= size:
            break
        rows, groups = (whole.rows or 0) + (part.rows or 0), range(part.row_groups.stop)
        text_bytes = whole.text_bytes + part.text_bytes
        whole = Part(whole.size + part.size, 0, rows, groups, 0, whole.tokens + part.tokens, text_bytes)
    return whole


def as_text(ids: pa.Array) -> pa.Array:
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
    except OverflowError:
        # A time that Python cannot hold.
        return " ".join(pa.repeat(scalar, 1).to_string().split())


def evenly(batches: Rows) -> Rows:
    """Join and cut batches so that each holds about `BATCH_BYTES`, however its file was written."""
    held: list[pa.RecordBatch] = []
    size, share = 0, 0.0
    for batch, done in batches:
        if batch.nbytes <= 2 * BATCH_BYTES:
            pieces = [batch]
        else:
            pieces = cut_by_size(batch, sum(map(_sizes, batch.columns), np.zeros(len(batch), np.int64)))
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


def cut_by_size(batch: pa.RecordBatch, row_bytes: Offsets) -> list[pa.RecordBatch]:
    """Slice a batch whose rows have these sizes into pieces of about `BATCH_BYTES`."""
    ends = np.cumsum(row_bytes + 32)
    cuts = np.unique([0, *ends.searchsorted(np.arange(BATCH_BYTES, ends[-1], BATCH_BYTES)) + 1, len(batch)])
    return [batch.slice(start, end - start) for start, end in itertools.pairwise(cuts)]


def _sizes(values: pa.Array) -> Offsets:
    sizes = np.zeros(len(values), np.int64)
    if pa.types.is_large_binary(values.type):
        sizes += pc.binary_length(values).fill_null(0).to_numpy()
    elif pa.types.is_large_list(values.type):
        sizes += pc.list_value_length(values).fill_null(0).to_numpy() * (values.type.value_type.bit_width // 8)
    elif pa.types.is_struct(values.type):
        sizes += values.nbytes // len(values)
    return sizes
