"""Shuffle by key: carry documents or records from the tasks of one stage to the window that their key belongs to.

An exchange uses the spills of `pack`, and divides many windows over several rounds in the same way. But where `pack`
scatters documents at random, an exchange gives each window a range of keys.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from shardsmith.core.batch import Batch, Offsets, offsets_of, portion_bounds
from shardsmith.core.errors import StorageError
from shardsmith.executors.task import Task, Worker
from shardsmith.shuffle.partitioning import partition_bounds
from shardsmith.shuffle.spill import SEGMENT, LostSpill, Segments, Spills
from shardsmith.storage import Location

SPILL_BYTES = 12 << 20
"""A task sends, and receives, about this much at a time."""
# A spill's number holds the round, the unit and the spill's place among those of its unit.
_ROUND_SHIFT, _UNIT_SHIFT = 56, 20


@dataclass(frozen=True)
class KeyedSpills(Spills):
    """Spills whose rows have the columns of `metadata` and their window, and no provenance."""

    marker: Location
    """A rerun relies on the spills only while this file is there."""

    @property
    def schema(self) -> pa.Schema:
        return self.metadata.append(pa.field("window", pa.int64()))

    def read(self, segments: Segments) -> Batch:
        try:
            return super().read(segments)
        except LostSpill:
            self.marker.remove()
            raise StorageError(
                f"A scratch file in {self.folder} was removed or changed. Run again, which starts from the beginning."
            ) from None


@dataclass(frozen=True)
class Share:
    """Segments that were sent to one window, or to a range of windows that a further round will divide."""

    number: int
    windows: range
    segments: Segments
    name: str = "one unit of the shuffle"

    @property
    def size(self) -> int:
        return int(self.segments["bytes"].sum())

    def portions(self) -> Iterator[Segments]:
        bounds = portion_bounds(offsets_of(self.segments["bytes"]), SPILL_BYTES).tolist()
        return (self.segments[start:stop] for start, stop in itertools.pairwise(bounds))


Run = Callable[[str, Task[Share, pa.RecordBatch], Sequence[Share]], Iterator[pa.RecordBatch]]
"""Runs a task on units, with a word for the progress, and returns their outcomes."""


@dataclass(frozen=True)
class Exchange:
    """Window `i` receives the keys from `cuts[i - 1]` up to, but without, `cuts[i]`."""

    spills: KeyedSpills
    cuts: Offsets

    @property
    def windows(self) -> range:
        return range(len(self.cuts) + 1)

    def window_of(self, keys: Offsets) -> Offsets:
        return self.cuts.searchsorted(keys, "right")

    def send(self, unit: int, part: int, batch: Batch) -> Segments:
        """Write a batch that has the column `window`. `part` counts the spills of the unit."""
        return _scatter(self.spills, unit << _UNIT_SHIFT | part, batch, self.windows)

    def send_records(self, unit: int, part: int, records: Offsets) -> Segments:
        """Write an array with a row of integers for each record. The first integer is the record's key."""
        width = records.shape[1]
        records = np.sort(records, axis=0) if width == 1 else records.take(records[:, 0].argsort(), axis=0)
        bounds = np.concatenate([[0], np.ascontiguousarray(records[:, 0]).searchsorted(self.cuts), [len(records)]])
        filled = np.flatnonzero(np.diff(bounds))
        offsets = np.append(bounds[filled], len(records)) * width
        return self.send(unit, part, Batch(pa.record_batch({"window": filled}), records.ravel(), offsets))

    def receive_records(self, segments: Segments, width: int) -> Offsets:
        return np.asarray(self.spills.read(segments).ids, np.int64).reshape(-1, width)

    def collect(self, sent: Iterable[Segments], run: Run) -> list[Share]:
        """Return the share of each window that received something, in order. It has the number of its window."""
        partitions = _by_partition(sent, [self.windows])
        for round_number in itertools.count(1):
            wide = [share for share in partitions if len(share.windows) > 1]
            if not wide:
                break
            portions = [(share.windows, segments) for share in wide for segments in share.portions()]
            units = [Share(number, *portion) for number, portion in enumerate(portions)]
            outcomes = run("Shuffling", _DivideTask(self.spills, round_number), units)
            partitions = [share for share in partitions if len(share.windows) == 1]
            partitions += _by_partition((decode_segments(each, "sent") for each in outcomes), [s.windows for s in wide])
        return sorted(partitions, key=lambda share: share.number)


def cut_hashes(windows: int) -> Offsets:
    """Return the cuts that divide all signed 64-bit values evenly. Values with the same top 32 bits stay together."""
    return (np.arange(1, windows) * (1 << 32) // windows - (1 << 31)) << 32


def encode_segments(**sent: list[Segments]) -> pa.RecordBatch:
    """Make a task's outcome of the segments that it wrote, with a name for each exchange."""
    return pa.record_batch({name: [b"".join(each.tobytes() for each in parts)] for name, parts in sent.items()})


def decode_segments(outcome: pa.RecordBatch, name: str) -> Segments:
    return np.frombuffer(outcome[name][0].as_py(), SEGMENT)


@dataclass(frozen=True)
class _DivideTask(Task[Share, pa.RecordBatch]):
    """Scatters a part of a partition among narrower partitions."""

    spills: KeyedSpills
    round_number: int

    def process(self, unit: Share, worker: Worker) -> pa.RecordBatch:
        spill = self.round_number << _ROUND_SHIFT | unit.number
        segments = _scatter(self.spills, spill, self.spills.read(unit.segments), unit.windows)
        worker.advance(unit.size, 0)
        return encode_segments(sent=[segments])


def _scatter(spills: Spills, spill: int, batch: Batch, windows: range) -> Segments:
    if not len(batch):
        return np.empty(0, SEGMENT)
    own = batch.rows["window"].to_numpy()
    order, firsts = own.argsort(kind="stable"), partition_bounds(windows)
    parts = zip(firsts, np.split(order, own[order].searchsorted(firsts[1:-1])), strict=False)
    return spills.write(spill, ((first, batch.take(rows)) for first, rows in parts if len(rows)))


def _by_partition(sent: Iterable[Segments], divided: list[range]) -> list[Share]:
    """Group the segments that were written when these ranges of windows were divided into partitions."""
    segments = np.concatenate([np.empty(0, SEGMENT), *sent])
    segments = segments[np.lexsort([segments["spill"], segments["window"]])]
    windows = np.ascontiguousarray(segments["window"])
    shares = [
        Share(first, range(first, stop), segments[slice(*windows.searchsorted([first, stop]))])
        for wide in divided
        for first, stop in itertools.pairwise(partition_bounds(wide))
    ]
    return [share for share in shares if len(share.segments)]
