"""Count the tokens that each source has in each input shard, after exclusion, conditions and the validation split."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from shardsmith.core.batch import Batch, Offsets, concatenate
from shardsmith.core.column_paths import column_at
from shardsmith.core.inherited import swap_places
from shardsmith.executors.task import Task, Worker
from shardsmith.formats import FORMATS
from shardsmith.packing.mixture.order import KEYS, Buckets
from shardsmith.packing.mixture.recipe import selectable_columns
from shardsmith.packing.mixture.selection import Members, Selection, Selector
from shardsmith.shuffle.partitioning import InputShard
from shardsmith.shuffle.reading import read_documents, read_lengths
from shardsmith.shuffle.spill import SEGMENT, Segments, Spills

_SAMPLE_TOKENS = 1 << 22
_SPILLS_PER_SHARD = 1 << 20


@dataclass
class SourceCounts:
    """What one source has in one shard."""

    buckets: Buckets
    tokens: Offsets
    """The training tokens in each bucket."""
    documents: Offsets
    longest: int = 0
    val_tokens: int = 0
    val_documents: int = 0

    @classmethod
    def empty(cls, buckets: Buckets) -> "SourceCounts":
        return cls(buckets, np.zeros(buckets.size, np.int64), np.zeros(buckets.size, np.int64))

    def add(self, members: Members, lengths: Offsets) -> None:
        buckets = self.buckets.of(members.keys)
        np.add.at(self.tokens, buckets, lengths[members.train])
        self.documents += np.bincount(buckets, minlength=self.buckets.size)
        self.longest = max(self.longest, int(lengths[members.train].max(initial=0)))
        self.val_tokens += int(lengths[members.val].sum())
        self.val_documents += len(members.val)


class Overlap(NamedTuple):
    """A training document that belongs to two sources."""

    sources: tuple[int, int]
    file: str
    row: int


@dataclass
class ShardSurvey:
    index: int
    """The shard's place among all input shards."""
    sources: dict[int, SourceCounts]
    excluded: int = 0
    unmatched: int = 0
    """The documents that meet no source's condition."""
    without_value: int = 0
    """The documents that have no value in the column of --val-by."""
    overlap: Overlap | None = None
    sample: Segments | None = None


class Sampling(NamedTuple):
    """Asks the survey to copy the documents that a small budget is likely to need, so that it reads each shard once."""

    spills: Spills
    limits: list[int]
    """For each source, the key below which a document is copied. Validation documents are always copied."""


@dataclass(frozen=True)
class SurveyUnit:
    index: int
    shard: InputShard
    name: str = "the survey of one shard"

    @property
    def size(self) -> int:
        return self.shard.file.stat.size


def _has_listed_lengths(shard: InputShard, selector: Selector) -> bool:
    """Return whether a survey can leave a shard's ids unread. A Parquet shard stores no lengths apart from them."""
    return FORMATS[shard.recipe.format].is_flat and not selector.needs_ids


@dataclass(frozen=True)
class SurveyTask(Task[SurveyUnit, ShardSurvey]):
    selector: Selector
    buckets: list[Buckets]
    """Those of each source."""
    sampling: Sampling | None

    def check_node(self) -> None:
        if self.sampling:
            self.sampling.spills.check_node()

    def process(self, unit: SurveyUnit, worker: Worker) -> ShardSurvey:
        shard = unit.shard
        counts = {number: SourceCounts.empty(self.buckets[number]) for number in self.selector.sources_of(shard)}
        survey = ShardSurvey(unit.index, counts)
        is_listed = _has_listed_lengths(shard, self.selector)
        sampler = None
        if self.sampling and not is_listed and all(self.sampling.limits[n] <= KEYS // 2 for n in survey.sources):
            sampler = _Sampler(self.sampling, unit)
        for documents in read_lengths(shard) if is_listed else read_documents(shard):
            selection = self.selector.select(documents, shard)
            self._count(survey, documents, selection)
            if sampler:
                sampler.add(documents, selection)
            worker.advance(unit.size * len(documents.ids) // shard.tokens, len(documents.ids))
        survey.sample = sampler.finish() if sampler else None
        return survey

    def _count(self, survey: ShardSurvey, documents: Batch, selection: Selection) -> None:
        owners = np.full(len(documents), -1)
        for members in selection.members:
            survey.sources[members.source].add(members, documents.lengths)
            shared = members.train[owners[members.train] >= 0]
            if len(shared) and not survey.overlap:
                shown = swap_places(documents.rows.slice(int(shared[0]), 1))
                file, row = shown["source"][0].as_py(), shown["row"][0].as_py()
                survey.overlap = Overlap((int(owners[shared[0]]), members.source), file, row)
            owners[members.train] = owners[members.val] = members.source
        survey.excluded += int(selection.is_excluded.sum())
        survey.unmatched += int(np.count_nonzero((owners < 0) & ~selection.is_excluded))
        recipe = self.selector.recipe
        if recipe.mixture and recipe.mixture.val_by:
            rows = documents.columns(selectable_columns(recipe.metadata))
            survey.without_value += column_at(rows, recipe.mixture.val_by).null_count


class _Sampler:
    """Writes the sample of one shard to spills."""

    def __init__(self, sampling: Sampling, unit: SurveyUnit) -> None:
        self._sampling, self._unit = sampling, unit
        self._held: list[Batch] = []
        self._segments = [np.empty(0, SEGMENT)]

    def add(self, documents: Batch, selection: Selection) -> None:
        is_likely = np.zeros(len(documents), bool)
        for members in selection.members:
            is_likely[members.train[members.keys < self._sampling.limits[members.source]]] = True
            is_likely[members.val] = True
        if is_likely.any():
            shard, likely = self._unit.shard, documents.take(np.flatnonzero(is_likely))
            self._held.append(self._sampling.spills.conform(likely, shard.origin, shard.file.is_chat))
        if sum(len(batch.ids) for batch in self._held) >= _SAMPLE_TOKENS:
            self._write()

    def finish(self) -> Segments:
        if self._held:
            self._write()
        return np.concatenate(self._segments)

    def _write(self) -> None:
        # The spills of the shuffle have the numbers from 0 up.
        spill = -(self._unit.index * _SPILLS_PER_SHARD + len(self._segments))
        self._segments.append(self._sampling.spills.write(spill, [(0, concatenate(self._held))]))
        self._held.clear()


def read_again(shard: InputShard, spills: Spills | None) -> Iterator[Batch]:
    """Yield the documents of a shard, or those of its sample if the plan needs no others."""
    if shard.sample is None or spills is None:
        return read_documents(shard)
    return (spills.read(shard.sample[number : number + 1]) for number in range(len(shard.sample)))


@dataclass(frozen=True)
class BucketUnit(SurveyUnit):
    """A shard in which some budget runs out."""

    wanted: frozenset[tuple[int, range]] = frozenset()
    """The pairs of a source and a bucket's keys whose documents are to be listed."""


class Bucket(NamedTuple):
    """The documents that a source has in one bucket of one shard, in the order of their keys."""

    keys: Offsets
    lengths: Offsets


BucketName = tuple[int, int, range]
"""The index of a shard, the number of a source and the keys of a bucket."""


@dataclass(frozen=True)
class BucketTask(Task[BucketUnit, dict[BucketName, Bucket]]):
    selector: Selector
    spills: Spills | None

    def process(self, unit: BucketUnit, worker: Worker) -> dict[BucketName, Bucket]:
        shard = unit.shard
        parts: dict[tuple[int, range], list[Offsets]] = {pair: [] for pair in unit.wanted}
        is_listed = _has_listed_lengths(shard, self.selector)
        for documents in read_lengths(shard) if is_listed else read_again(shard, self.spills):
            members = {each.source: each for each in self.selector.select(documents, shard).members}
            for (source, bucket), found in parts.items():
                keys, lengths = members[source].keys, documents.lengths[members[source].train]
                found.append(np.stack([keys, lengths])[:, (bucket.start <= keys) & (keys < bucket.stop)])
        worker.advance(unit.size, 0)
        buckets = {}
        for (source, bucket), found in parts.items():
            keys, lengths = np.concatenate(found, axis=1)
            order = keys.argsort(kind="stable")
            buckets[unit.index, source, bucket] = Bucket(keys[order], lengths[order])
        return buckets
