"""The ledger of what became of one unit's rows."""

import itertools
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from msgspec import Struct

from shardsmith.core.batch import Batch, Flags, Offsets, raw_bytes
from shardsmith.core.columns import LINE_BYTES, LINE_ROWS, TAR_MEMBER, TAR_ROW
from shardsmith.core.inherited import OTHER_PLACE
from shardsmith.core.tally import Tally, file_of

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
TYPICAL_ROW_BYTES = 10_000
TOKEN_BYTES = 4
"""A token stands for about this much text."""
_WEIGHED = pa.schema([*REJECT_SCHEMA, *OTHER_PLACE, pa.field(LINE_BYTES, pa.int64()), pa.field(LINE_ROWS, pa.int64())])
IGNORED_KEY = "ignored key "
"""A remark whose name starts so names a key that a row's messages have, and that nothing reads."""
_MOST_KEYS = 50
EXCERPT_BYTES = 200
_EXCERPT_IDS = 24


class Loss(Struct, frozen=True):
    """What rejected rows held, beyond their number. Empty rows add nothing."""

    bytes: int = 0
    largest: int = 0
    """The bytes of the largest reject."""
    hidden_rows: int = 0
    """The further rows in broken lines, each of which is only one reject."""

    def __add__(self, other: "Loss") -> "Loss":
        return Loss(self.bytes + other.bytes, max(self.largest, other.largest), self.hidden_rows + other.hidden_rows)


class Entries(NamedTuple):
    weighed: pa.Table | None
    """The rejects in input order, with the place that they inherit, their `LINE_BYTES` and their `LINE_ROWS`."""
    repairs: dict[str, Offsets]
    """The numbers of the rows that have each repair."""
    remarks: dict[str, Offsets]

    @property
    def rejects(self) -> pa.Table | None:
        return None if self.weighed is None else self.weighed.select(REJECT_SCHEMA.names)


class Ledger:
    """Steps drop, filter and repair rows only through a ledger, so no row goes unaccounted."""

    def __init__(self) -> None:
        self.tally = Tally()
        """The counts. Rejects and repairs enter when they are settled."""
        self.losses: dict[int, Loss] = {}
        """What the settled rejects held, by the file's place in the unit."""
        self.carried: Counter[str] = Counter()
        """Totals for the unit's record, such as the documents that a migration has `retokenized`."""
        self._remarks: set[str] = set()
        self.spelling: Callable[[str], str] = str
        """Turns the text that steps see into the text that people know."""
        self._dropped: list[pa.RecordBatch] = []
        self._repaired: dict[str, list[Offsets]] = {}
        self._remarked: dict[str, list[Offsets]] = {}

    def drop(self, batch: Batch, reason: str, details: Mapping[int, str]) -> Batch:
        """Reject each row for which `details` has a sentence, and return the others."""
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
        if batch.has(TAR_MEMBER) and batch.has(TAR_ROW):
            places = zip(details.items(), rows[TAR_MEMBER].to_pylist(), rows[TAR_ROW].to_pylist(), strict=True)
            details = {at: f"member {name}, row {row}: {text}" if name else text for (at, text), name, row in places}
        values = [rows["source"], rows["row"], ids, [reason] * len(rows)]
        values += [list(map(self.spelling, each)) for each in (details.values(), excerpts)]
        values += [rows[name] if batch.has(name) else pa.nulls(len(rows)) for name in OTHER_PLACE.names]
        values += _weights(rows, batch.lengths[indices])
        self._dropped.append(pa.record_batch(values, names=_WEIGHED.names).cast(_WEIGHED))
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

    def filter(self, batch: Batch, keep: Flags) -> Batch:
        """Leave rows out on purpose. They are counted, but they are no rejects."""
        self.tally.add("filtered", batch.keys[~keep])
        return batch if keep.all() else batch.filter(keep)

    def repaired(self, batch: Batch, name: str, rows: Flags) -> None:
        _enter(self._repaired, batch, name, rows)

    def remark(self, batch: Batch, name: str, rows: Flags) -> None:
        """Note something about rows that is no change to them."""
        _enter(self._remarked, batch, name, rows)

    def ignored_keys(self) -> list[str]:
        """Return some of the keys that the settled rows' messages have, and that nothing reads."""
        keys = [name.removeprefix(IGNORED_KEY) for name in self._remarks if name.startswith(IGNORED_KEY)]
        return sorted(keys)[:_MOST_KEYS]

    def carry(self, rejects: pa.Table) -> None:
        """Enter rows that an earlier run rejected."""
        if len(rejects):
            defaults = {LINE_BYTES: 0, LINE_ROWS: 1, **dict.fromkeys(OTHER_PLACE.names)}
            for name in defaults.keys() - rejects.column_names:
                rejects = rejects.append_column(name, pa.repeat(defaults[name], len(rejects)))
            self._dropped += filter(len, rejects.select(_WEIGHED.names).cast(_WEIGHED).to_batches())

    def carry_repairs(self, repairs: pa.Table) -> None:
        """Enter repairs that an earlier run made."""
        for name in repairs["repair"].unique().to_pylist():
            self._repaired.setdefault(name, []).append(
                repairs["row"].filter(pc.equal(repairs["repair"], name)).to_numpy()
            )

    def unrepair(self, rows: Offsets) -> None:
        """Leave out the repairs of these rows, which are counted already."""
        for parts in self._repaired.values():
            parts[:] = [np.setdiff1d(part, rows) for part in parts]

    def take_over(self, other: "Ledger") -> None:
        """Add the entries of a ledger that was never settled."""
        self.tally.sums.update(other.tally.sums)
        self.carried.update(other.carried)
        self._dropped += other._dropped
        for mine, theirs in (self._repaired, other._repaired), (self._remarked, other._remarked):
            for name, rows in theirs.items():
                mine.setdefault(name, []).extend(rows)

    def settle(self) -> Entries:
        """Count and hand over what was entered since the last call. A rejected row has no repairs."""
        rejects = pa.Table.from_batches(self._dropped).sort_by("row") if self._dropped else None
        entries = Entries(rejects, _of_kept(self._repaired, rejects), _of_kept(self._remarked, rejects))
        for name, keys in entries.repairs.items():
            self.tally.add(f"repairs/{name}", keys)
        self._remarks.update(entries.remarks)
        if "eos_inside" in entries.remarks:
            self.tally.add("eos_inside", entries.remarks["eos_inside"])
        if rejects is not None:
            self._count_rejects(rejects)
        self._dropped, self._repaired, self._remarked = [], {}, {}
        return entries

    def _count_rejects(self, rejects: pa.Table) -> None:
        self.tally.add("rejected", rejects["row"].to_numpy())
        for reason in rejects["reason"].unique().to_pylist():
            self.tally.add(f"rejects/{reason}", rejects["row"].filter(pc.equal(rejects["reason"], reason)).to_numpy())
        lost = rejects.filter(pc.not_equal(rejects["reason"], "empty"))
        keys, sizes, rows = (lost[name].to_numpy() for name in ("row", LINE_BYTES, LINE_ROWS))
        files, starts = np.unique(file_of(keys), return_index=True)
        for file, own in zip(files.tolist(), map(slice, starts, [*starts[1:], None]), strict=False):
            loss = Loss(int(sizes[own].sum()), int(sizes[own].max()), int((rows[own] - 1).sum()))
            self.losses[file] = self.losses.get(file, Loss()) + loss


def _weights(rows: pa.RecordBatch, lengths: Offsets) -> list[pa.Array]:
    """Measure rows that are being dropped: each one's bytes, and how many rows it stands for."""
    names = rows.schema.names
    sizes, counts = pa.array(lengths * TOKEN_BYTES), pa.repeat(1, len(rows))
    if "text" in names:
        sizes = pc.coalesce(pc.binary_length(rows["text"].cast(pa.large_binary())), sizes)
    if LINE_BYTES in names:
        return [pc.coalesce(rows[LINE_BYTES], sizes), pc.coalesce(rows[LINE_ROWS], counts)]
    return [sizes, counts]


def _excerpts(texts: pa.Array) -> Sequence[str | None]:
    data, starts = raw_bytes(texts.cast(pa.large_binary()))
    spans = zip(itertools.pairwise(starts), texts.is_valid().to_pylist(), strict=True)
    return [str(data[a:b][:EXCERPT_BYTES].data, "utf-8", "replace") if valid else None for (a, b), valid in spans]


def _enter(book: dict[str, list[Offsets]], batch: Batch, name: str, rows: Flags) -> None:
    if rows.any():
        book.setdefault(name, []).append(batch.keys[rows])


def _of_kept(book: dict[str, list[Offsets]], rejects: pa.Table | None) -> dict[str, Offsets]:
    kept = {}
    for name, parts in sorted(book.items()):
        # Two steps, or two pieces of a document, may enter one row under the same name.
        rows = parts[0] if len(parts) == 1 else np.sort(np.concatenate(parts))
        rows = rows[np.diff(rows, prepend=-1) > 0]
        if len(rows := rows if rejects is None else rows[~np.isin(rows, rejects["row"].to_numpy())]):
            kept[name] = rows
    return kept
