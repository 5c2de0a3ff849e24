"""The ledger of what became of one input's rows."""

import itertools
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from shardsmith.batch import Batch, Flags, Offsets, raw_bytes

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
_EXCERPT_IDS = 24


class Entries(NamedTuple):
    rejects: pa.Table | None
    """In input order."""
    repairs: dict[str, Offsets]
    """Name -> row numbers."""
    remarks: dict[str, Offsets]


class Ledger:
    """Rules drop and repair rows only through a ledger, so no row goes unaccounted."""

    def __init__(self) -> None:
        self.rejects: Counter[str] = Counter()
        self.repairs: Counter[str] = Counter()
        self.remarks: Counter[str] = Counter()
        self.carried: Counter[str] = Counter()
        """Totals that no batch shows."""
        self.spelling: Callable[[str], str] = str
        """Turns the text that rules see into the text that people know."""
        self._dropped: list[pa.RecordBatch] = []
        self._repaired: dict[str, list[Offsets]] = {}
        self._remarked: dict[str, list[Offsets]] = {}

    def drop(self, batch: Batch, reason: str, details: Mapping[int, str]) -> Batch:
        """The batch without the rows that `details` has a sentence for."""
        if not details:
            return batch
        indices = list(details)
        rows = batch.rows.take(indices)
        ids = rows["id"] if batch.has("id") else pa.nulls(len(rows))
        texts = _excerpts(rows["text"]) if batch.has("text") else [None] * len(rows)
        excerpts = [
            " ".join(map(str, batch.sequence(row)[:_EXCERPT_IDS].tolist())) if text is None else text
            for row, text in zip(indices, texts, strict=True)
        ]
        values = [rows["source"], rows["row"], ids, [reason] * len(rows)]
        values += [list(map(self.spelling, each)) for each in (details.values(), excerpts)]
        self._dropped.append(pa.record_batch(values, names=REJECT_SCHEMA.names).cast(REJECT_SCHEMA))
        self.rejects[reason] += len(rows)
        keep = np.ones(len(batch), bool)
        keep[indices] = False
        return batch.filter(keep)

    def drop_all(self, batch: Batch, faults: Mapping[str, Mapping[int, str]]) -> Batch:
        """Drop for several reasons, whose rows are all numbered as in this batch. A row gets the first."""
        gone = np.zeros(len(batch), bool)
        for reason, details in faults.items():
            places = np.arange(len(gone)) - np.cumsum(gone)
            batch = self.drop(batch, reason, {int(places[row]): text for row, text in details.items() if not gone[row]})
            gone[list(details)] = True
        return batch

    def repaired(self, batch: Batch, name: str, rows: Flags) -> None:
        _enter(self._repaired, batch, name, rows)

    def remark(self, batch: Batch, name: str, rows: Flags) -> None:
        """Note something about rows that is no change to them."""
        _enter(self._remarked, batch, name, rows)

    def carry(self, rejects: pa.Table) -> None:
        """Enter rows that an earlier run rejected."""
        if len(rejects):
            self._dropped += [batch for batch in rejects.cast(REJECT_SCHEMA).to_batches() if len(batch)]
            self.rejects.update(rejects["reason"].to_pylist())

    def unrepair(self, rows: Offsets) -> None:
        """Leave out the repairs of these rows, which are counted already."""
        for parts in self._repaired.values():
            parts[:] = [np.setdiff1d(part, rows) for part in parts]

    def take_over(self, other: "Ledger") -> None:
        """Add the entries of a ledger that was never settled."""
        for total, more in (self.rejects, other.rejects), (self.repairs, other.repairs), (self.carried, other.carried):
            total.update(more)
        self._dropped += other._dropped
        for mine, theirs in (self._repaired, other._repaired), (self._remarked, other._remarked):
            for name, rows in theirs.items():
                mine.setdefault(name, []).extend(rows)

    @classmethod
    def of_rows(cls, entries: Entries, start: int, stop: int) -> "Ledger":
        """One that holds the entries of these rows, numbered from 0."""

        def own(book: dict[str, Offsets]) -> dict[str, list[Offsets]]:
            return {name: [rows[slice(*rows.searchsorted([start, stop]))] - start] for name, rows in book.items()}

        ledger = cls()
        ledger._repaired, ledger._remarked = own(entries.repairs), own(entries.remarks)
        if (rejects := entries.rejects) is not None:
            first, last = (rows := rejects["row"].to_numpy()).searchsorted([start, stop])
            place = REJECT_SCHEMA.get_field_index("row")
            ledger.carry(rejects[first:last].set_column(place, "row", pa.array(rows[first:last] - start)))
        return ledger

    def settle(self) -> Entries:
        """Count and hand over what was entered since the last call. A rejected row has no repairs."""
        rejects = pa.Table.from_batches(self._dropped).sort_by("row") if self._dropped else None
        entries = Entries(rejects, _of_kept(self._repaired, rejects), _of_kept(self._remarked, rejects))
        self.repairs.update({name: len(rows) for name, rows in entries.repairs.items()})
        self.remarks.update({name: len(rows) for name, rows in entries.remarks.items()})
        self._dropped, self._repaired, self._remarked = [], {}, {}
        return entries


def _excerpts(texts: pa.Array) -> Sequence[str | None]:
    data, starts = raw_bytes(texts.cast(pa.large_binary()))
    spans = zip(itertools.pairwise(starts), texts.is_valid().to_pylist(), strict=True)
    return [str(data[a:b][:_EXCERPT_BYTES].data, "utf-8", "replace") if valid else None for (a, b), valid in spans]


def _enter(book: dict[str, list[Offsets]], batch: Batch, name: str, rows: Flags) -> None:
    if rows.any():
        book.setdefault(name, []).append(batch.rows["row"].to_numpy()[rows])


def _of_kept(book: dict[str, list[Offsets]], rejects: pa.Table | None) -> dict[str, Offsets]:
    kept = {}
    for name, parts in sorted(book.items()):
        # Two rules, or two pieces of a document, may enter one row under the same name.
        rows = parts[0] if len(parts) == 1 else np.sort(np.concatenate(parts))
        rows = rows[np.diff(rows, prepend=-1) > 0]
        if len(rows := rows if rejects is None else rows[~np.isin(rows, rejects["row"].to_numpy())]):
            kept[name] = rows
    return kept
