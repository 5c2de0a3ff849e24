"""The one batch type that moves through the flow, and the ledger of what became of its rows."""

import itertools
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

Ids = NDArray[np.int32]
Offsets = NDArray[np.int64]
Flags = NDArray[np.bool_]

REJECT_SCHEMA = pa.schema(
    {
        "source": pa.string(),
        "row": pa.int64(),
        "id": pa.string(),
        "reason": pa.string(),
        "detail": pa.string(),
        "excerpt": pa.string(),
    }
)
_EXCERPT_BYTES = 200


def offsets_of(lengths: Sequence[int] | Offsets) -> Offsets:
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=offsets[1:])
    return offsets


def flatten(sequences: Sequence[NDArray[np.integer]]) -> tuple[Ids, Offsets]:
    # Tokenizers give unsigned 32-bit ids. One that does not fit turns negative, and so out of range.
    ids = np.concatenate([np.empty(0, np.int32), *sequences], dtype=np.int32, casting="unsafe")
    return ids, offsets_of([len(sequence) for sequence in sequences])


def raw_bytes(values: pa.Array) -> tuple[NDArray[np.uint8], Offsets]:
    """The bytes of a large string or binary array, and where each value starts in them. No copy."""
    _, offsets, data = values.buffers()
    bounds = np.frombuffer(offsets, np.int64)[values.offset : values.offset + len(values) + 1]
    return np.frombuffer(data or b"", np.uint8)[bounds[0] : bounds[-1]], bounds - bounds[0]


@dataclass(frozen=True)
class Batch:
    """Sequence `i` is `ids[offsets[i]:offsets[i + 1]]`, and `rows[i]` says where it came from.

    `rows` always has `source` and `row`. It may have `id`, `text`, `exact` and `piece`.
    Text that is not yet encoded is a batch of empty sequences.
    """

    rows: pa.RecordBatch
    ids: Ids
    offsets: Offsets
    mask: Flags | None = None
    """For each id, whether a trainer learns from it. None means all of them."""

    @classmethod
    def of_rows(cls, rows: pa.RecordBatch) -> "Batch":
        return cls(rows, np.empty(0, np.int32), np.zeros(len(rows) + 1, np.int64))

    def __len__(self) -> int:
        return len(self.offsets) - 1

    @property
    def lengths(self) -> Offsets:
        return np.diff(self.offsets)

    def sequence(self, index: int) -> Ids:
        return self.ids[self.offsets[index] : self.offsets[index + 1]]

    def with_column(self, name: str, values: object) -> "Batch":
        rows = self.rows.drop_columns([name]) if name in self.rows.schema.names else self.rows
        return replace(self, rows=rows.append_column(name, pa.array(values)))

    def slice(self, start: int, count: int) -> "Batch":
        offsets = self.offsets[start : start + count + 1]
        span = slice(offsets[0], offsets[-1])
        mask = None if self.mask is None else self.mask[span]
        return Batch(self.rows.slice(start, count), self.ids[span], offsets - offsets[0], mask)

    def filter(self, keep: Flags) -> "Batch":
        tokens = np.repeat(keep, self.lengths)
        mask = None if self.mask is None else self.mask[tokens]
        return Batch(self.rows.filter(pa.array(keep)), self.ids[tokens], offsets_of(self.lengths[keep]), mask)

    def positions(self, wanted: Ids) -> Offsets:
        """Where in `ids` any of these ids stands."""
        if not len(wanted):
            return np.empty(0, np.int64)
        # Special ids and gaps sit close together, and two comparisons cost far less than a look-up.
        near = np.flatnonzero((self.ids >= wanted.min()) & (self.ids <= wanted.max()))
        return near[np.isin(self.ids[near], wanted)] if len(near) else near

    def first_in_row(self, positions: Offsets) -> dict[int, int]:
        """Row -> the first of these ascending positions that lies in it."""
        rows, first = np.unique(np.searchsorted(self.offsets, positions, "right") - 1, return_index=True)
        return dict(zip(rows.tolist(), positions[first].tolist(), strict=True))


class Ledger:
    """Rules drop and repair rows only through a ledger, so no row goes unaccounted."""

    def __init__(self) -> None:
        self.rejects: Counter[str] = Counter()
        self.repairs: Counter[str] = Counter()
        self._dropped: list[pa.RecordBatch] = []

    def drop(self, batch: Batch, reason: str, details: Mapping[int, str]) -> Batch:
        """The batch without the rows that `details` has a sentence for."""
        if not details:
            return batch
        indices = list(details)
        rows = batch.rows.take(indices)
        columns = {name: rows[name] if name in rows.schema.names else pa.nulls(len(rows)) for name in ("id", "text")}
        data, starts = raw_bytes(columns["text"].cast(pa.large_binary()))
        excerpts = [
            str(data[start:end][:_EXCERPT_BYTES].data, "utf-8", "replace") for start, end in itertools.pairwise(starts)
        ]
        values = [rows["source"], rows["row"], columns["id"], [reason] * len(rows), list(details.values()), excerpts]
        self._dropped.append(pa.record_batch(values, names=REJECT_SCHEMA.names).cast(REJECT_SCHEMA))
        self.rejects[reason] += len(rows)
        keep = np.ones(len(batch), bool)
        keep[indices] = False
        return batch.filter(keep)

    def repaired(self, name: str, rows: Flags) -> None:
        if count := int(np.count_nonzero(rows)):
            self.repairs[name] += count

    def take_dropped(self) -> pa.Table | None:
        """The rejects since the last call, in input order."""
        dropped, self._dropped = self._dropped, []
        return pa.Table.from_batches(dropped).sort_by("row") if dropped else None
