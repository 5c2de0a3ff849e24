"""The one batch type that moves through the steps, and the array helpers that go with it."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from shardsmith.core.columns import without_transient
from shardsmith.core.lazy import lazy
from shardsmith.core.metadata import conform

Ids = NDArray[np.integer[Any]]
"""Stored ids keep their own type, so that none is cast before its range is checked."""
Offsets = NDArray[np.int64]
Flags = NDArray[np.bool_]


# Values looked at in one step of `run_lengths`.
_RUN_STEP = 1 << 20


def offsets_of(lengths: Sequence[int] | NDArray[Any]) -> Offsets:
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=offsets[1:])
    return offsets


def flatten(sequences: Sequence[Ids]) -> tuple[Ids, Offsets]:
    # Tokenizers give unsigned 32-bit ids. One that does not fit turns negative, and so out of range.
    ids = np.concatenate([np.empty(0, np.int32), *sequences], dtype=np.int32, casting="unsafe")
    return ids, offsets_of([len(sequence) for sequence in sequences])


def cast_exactly(values: NDArray[Any], dtype: str) -> NDArray[Any]:
    """Convert integers to another integer type. Raise `ValueError` if one does not fit, where `astype` would wrap."""
    limits = np.iinfo(dtype)
    may_wrap = values.size and not np.can_cast(values.dtype, dtype)
    if may_wrap and (values.min() < limits.min or values.max() > limits.max):
        raise ValueError(f"values from {values.min()} to {values.max()} do not fit {limits.dtype}")
    return values.astype(dtype, copy=False)


def raw_bytes(values: pa.Array) -> tuple[NDArray[np.uint8], Offsets]:
    """Return the bytes of a large string or binary array, and where each value starts. Nothing is copied."""
    _, offsets, data = values.buffers()
    bounds = np.frombuffer(offsets, np.int64)[values.offset : values.offset + len(values) + 1]
    return np.frombuffer(data or b"", np.uint8)[bounds[0] : bounds[-1]], bounds - bounds[0]


def as_binary(values: NDArray[Any], offsets: Offsets) -> pa.Array:
    """View each run `values[offsets[i]:offsets[i + 1]]` as one binary value. This is the inverse of `raw_bytes`."""
    buffers = [None, pa.py_buffer(offsets * values.itemsize), pa.py_buffer(np.ascontiguousarray(values).view(np.uint8))]
    return pa.Array.from_buffers(pa.large_binary(), len(offsets) - 1, buffers)


def as_texts(data: NDArray[np.uint8], offsets: Offsets) -> pa.Array:
    """View runs of bytes as strings. The bytes must be known to be UTF-8."""
    return as_binary(data, offsets).view(pa.large_string())


def portion_bounds(offsets: Offsets, tokens: int) -> Offsets:
    """Return the rows at which portions of about this many tokens start, followed by the number of rows."""
    return np.unique(np.append(offsets.searchsorted(np.arange(0, offsets[-1], tokens)), [0, len(offsets) - 1]))


def _runs(values: NDArray[Any], offsets: Offsets, rows: Offsets) -> NDArray[Any]:
    """Take the runs of these rows. Arrow copies a run at a time, where NumPy would need an index for each value."""
    return raw_bytes(as_binary(values, offsets).take(rows))[0].view(values.dtype)


def interleaved(arrays: Sequence[NDArray[Any]], offsets: Sequence[Offsets]) -> NDArray[Any]:
    """Join the first run of each array, then the second of each, and so on. `np.insert` takes three times as long."""
    joined = pc.binary_join_element_wise(*map(as_binary, arrays, offsets), pa.scalar(b"", pa.large_binary()))
    return raw_bytes(joined)[0].view(arrays[0].dtype)


def equal(ids: Ids, id: int | None) -> Flags:
    """Compare ids with an id or None. NumPy would compare with None one Python object at a time."""
    flags: Flags = np.zeros(len(ids), bool) if id is None else ids == id
    return flags


def among(ids: Ids, wanted: Ids | Sequence[int]) -> Flags:
    """Do what `np.isin` does, but far faster if the wanted ids are rare and close together."""
    if not len(wanted):
        return np.zeros(len(ids), bool)
    lowest, highest = int(np.min(wanted)), int(np.max(wanted))
    if lowest == highest:
        return equal(ids, lowest)
    near: Flags = (ids >= lowest) & (ids <= highest)
    at = np.flatnonzero(near)
    near[at] = np.isin(ids[at], wanted)
    return near


def run_lengths(values: NDArray[Any], at: Offsets, step: int, most: Offsets, wanted: Flags) -> Offsets:
    """Count how often each wanted `values[at]` stands in a row, in the direction `step`, up to `most`."""
    runs = (wanted & (most > 0)).astype(np.int64)
    if not (wanted := wanted & (most > 1)).any():
        return runs
    active = np.flatnonzero(wanted & (values.take(at, mode="clip") == values.take(at + step, mode="clip")))
    width = 2
    while len(active):
        ahead = runs[active, None] + np.arange(width)
        same = values.take(at[active, None] + step * ahead, mode="clip") == values[at[active], None]
        same &= ahead < most[active, None]
        whole = same.all(axis=1)
        runs[active] += np.where(whole, width, same.argmin(axis=1))
        active = active[whole]
        width = min(2 * width, _RUN_STEP // (len(active) + 1) + 1)
    return runs


@dataclass(frozen=True)
class Batch:
    """Sequence `i` is `ids[offsets[i]:offsets[i + 1]]`, and `rows[i]` says where it came from.

    `rows` always has `source` and `row`, and `core.columns` declares the other columns.
    Text that is not yet encoded is a batch of empty sequences.
    """

    rows: pa.RecordBatch
    ids: Ids
    offsets: Offsets
    mask: Flags | None = None
    """For each id, whether a trainer learns from it. None means all of them."""
    attention: Flags | None = None
    """For each id, whether it is content and not padding. None means that nothing says so."""

    @classmethod
    def of_rows(cls, rows: pa.RecordBatch) -> "Batch":
        return cls(rows, np.empty(0, np.int32), np.zeros(len(rows) + 1, np.int64))

    def __len__(self) -> int:
        return len(self.offsets) - 1

    @lazy
    def lengths(self) -> Offsets:
        return np.diff(self.offsets)

    @property
    def keys(self) -> Offsets:
        """The column `row`, which identifies each row within its unit. See `core.tally`."""
        return np.asarray(self.rows["row"].to_numpy(), np.int64)

    @lazy
    def firsts(self) -> Ids:
        """Each row's first id. For an empty row the value means nothing."""
        return self.ids_at(self.offsets[:-1])

    @lazy
    def lasts(self) -> Ids:
        return self.ids_at(self.offsets[1:] - 1)

    @property
    def trained(self) -> Flags | None:
        """The ids that are trained: those of the loss mask if there is one, and otherwise all but the padding."""
        return self.attention if self.mask is None else self.mask

    def sequence(self, index: int) -> Ids:
        return self.ids[self.offsets[index] : self.offsets[index + 1]]

    def ids_at(self, positions: Offsets) -> Ids:
        """Take one id for each row. Where a position lies outside its row, the id means nothing."""
        return self.ids.take(positions, mode="clip") if len(self.ids) else np.full(len(positions), -1)

    def has(self, name: str) -> bool:
        return name in self.rows.schema.names

    def flags(self, name: str, default: bool = True) -> Flags:
        if not self.has(name):
            return np.full(len(self), default)
        return np.array(self.rows[name].fill_null(default), bool)

    def columns(self, schema: pa.Schema) -> pa.RecordBatch:
        """Return the columns of this schema, with nulls for those that the batch lacks."""
        arrays = [self.rows[each.name] if self.has(each.name) else pa.nulls(len(self), each.type) for each in schema]
        return pa.record_batch(list(map(conform, arrays, schema)), schema=schema)

    def with_column(self, name: str, values: object) -> "Batch":
        rows = self.rows.drop_columns([name]) if self.has(name) else self.rows
        return replace(self, rows=rows.append_column(name, pa.array(values)))

    def _with_tokens(self, rows: pa.RecordBatch, tokens: Any, offsets: Offsets) -> "Batch":
        mask, attention = (None if flags is None else flags[tokens] for flags in (self.mask, self.attention))
        return Batch(rows, self.ids[tokens], offsets, mask, attention)

    def slice(self, start: int, count: int) -> "Batch":
        offsets = self.offsets[start : start + count + 1]
        return self._with_tokens(self.rows.slice(start, count), slice(offsets[0], offsets[-1]), offsets - offsets[0])

    def take(self, rows: Offsets) -> "Batch":
        """Return these rows, in this order."""
        offsets = offsets_of(self.lengths[rows])
        mask, attention = (
            None if flags is None else _runs(flags, self.offsets, rows) for flags in (self.mask, self.attention)
        )
        return Batch(self.rows.take(rows), _runs(self.ids, self.offsets, rows), offsets, mask, attention)

    def portions(self, tokens: int) -> Iterator["Batch"]:
        bounds = portion_bounds(self.offsets, tokens).tolist()
        return (self.slice(start, stop - start) for start, stop in itertools.pairwise(bounds))

    def heads(self, rows: Offsets, most: int) -> "Batch":
        """Return the first `most` ids of each of these rows."""
        lengths = np.minimum(self.lengths[rows], most)
        offsets = offsets_of(lengths)
        tokens = np.arange(offsets[-1]) + np.repeat(self.offsets[rows] - offsets[:-1], lengths)
        return self._with_tokens(self.rows.take(rows), tokens, offsets)

    def filter(self, keep: Flags) -> "Batch":
        rows = self.rows.filter(pa.array(keep))
        return self._with_tokens(rows, np.repeat(keep, self.lengths), offsets_of(self.lengths[keep]))

    def keep_tokens(self, keep: Flags) -> "Batch":
        return self._with_tokens(self.rows, keep, offsets_of(self.count(keep)))

    def between(self, heads: Offsets, tails: Offsets) -> Flags:
        """Flag each id that is not among the first `heads` or the last `tails` of its row."""
        spans = np.column_stack([heads, self.lengths - heads - tails, tails]).ravel()
        return np.repeat(np.tile([False, True, False], len(self)), spans)

    def trim(self, heads: Offsets, tails: Offsets) -> "Batch":
        if not (heads.any() or tails.any()):
            return self
        return self._with_tokens(self.rows, self.between(heads, tails), offsets_of(self.lengths - heads - tails))

    def count(self, flags: Flags) -> Offsets:
        """Count the flagged ids of each row."""
        counts = np.zeros(len(self), np.int64)
        filled = self.lengths > 0
        counts[filled] = np.add.reduceat(flags, self.offsets[:-1][filled], dtype=np.int32)
        return counts

    def positions(self, wanted: Ids) -> Offsets:
        """Find the positions in `ids` at which a wanted id stands."""
        # Special ids are mostly the highest, and text has none.
        if not len(wanted) or self._highest < wanted.min():
            return np.empty(0, np.int64)
        return np.flatnonzero(among(self.ids, wanted))

    @lazy
    def _highest(self) -> int:
        return int(self.ids.max(initial=0))

    def stretches(self, singles: Offsets) -> Offsets:
        """Return offsets that also cut rows around each of these positions, and wherever the loss mask changes."""
        changes = [] if self.mask is None else [np.flatnonzero(self.mask[1:] != self.mask[:-1]) + 1]
        return np.unique(np.concatenate([self.offsets, singles, singles + 1, *changes]))

    def rows_of(self, positions: Offsets) -> Offsets:
        return np.searchsorted(self.offsets, positions, "right") - 1

    def holding(self, positions: Offsets) -> Flags:
        """Flag the rows that hold one of these positions."""
        flags = np.zeros(len(self), bool)
        flags[self.rows_of(positions)] = True
        return flags

    def first_in_row(self, positions: Offsets) -> dict[int, int]:
        """Map each row that holds one of these ascending positions to the first of them."""
        rows, first = np.unique(self.rows_of(positions), return_index=True)
        return dict(zip(rows.tolist(), positions[first].tolist(), strict=True))


def concatenate(batches: Sequence[Batch]) -> Batch:
    """Join batches, which must have the same columns, and ids that are in range."""
    widest = max((batch.ids.dtype for batch in batches), key=lambda dtype: dtype.itemsize)
    masks = (np.ones(len(batch.ids), bool) if batch.mask is None else batch.mask for batch in batches)
    return Batch(
        pa.concat_batches([batch.rows for batch in batches]),
        np.concatenate([batch.ids for batch in batches], dtype=widest, casting="unsafe"),
        offsets_of(np.concatenate([batch.lengths for batch in batches])),
        np.concatenate(list(masks)) if any(batch.mask is not None for batch in batches) else None,
    )


def in_row_order(batches: Sequence[Batch]) -> Batch:
    """Join batches in the order of `row`, without their transient columns. A column that one batch lacks is null."""
    batches = [batch for batch in batches if len(batch)] or batches[:1]
    schema = pa.unify_schemas([without_transient(batch.rows).schema for batch in batches])
    batches = [replace(batch, rows=batch.columns(schema)) for batch in batches]
    if len(batches) == 1:
        return batches[0]
    whole = concatenate(batches)
    order = whole.rows["row"].to_numpy().argsort(kind="stable")
    # Few rows are out of place, so whole stretches are moved.
    starts = np.flatnonzero(np.diff(order, prepend=-2) != 1)
    spans = list(
        map(slice, whole.offsets[order[starts]], whole.offsets[order[np.append(starts[1:], len(order)) - 1] + 1])
    )
    mask = None if whole.mask is None else np.concatenate([whole.mask[span] for span in spans])
    ids = np.concatenate([whole.ids[span] for span in spans])
    return Batch(whole.rows.take(order), ids, offsets_of(whole.lengths[order]), mask)
