"""Plan the shuffle, which moves documents to their shards in bounded memory. Only inputs and recipe affect the plan.

A window is as many documents as a worker shuffles and packs in memory, and a shard is one or more windows. A partition
holds the documents for a range of windows. Each round of map tasks divides the partitions further, until every
partition is one window. Then one reduce task writes each shard.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from shardsmith.config.options import Split
from shardsmith.core.batch import Offsets, offsets_of, portion_bounds
from shardsmith.core.recipe import PackRecipe, Recipe
from shardsmith.shuffle.spill import SEGMENT, Segments
from shardsmith.sources.discovery import InputFile

SHUFFLE_VERSION = 1
"""Raise this with any change that moves a document, or a resumed run would lose some and repeat others."""
WINDOW_TOKENS = 1 << 24
"""At this size, rows of 8,192 tokens have under 0.1 points more padding than if the whole corpus were one window."""
# With more partitions in one spill, a segment would be too small to be worth a request.
_MOST_PARTITIONS = 256
# Megatron runs out of file descriptors at 113 shards, with the usual limit. The largest shards have 4 G tokens.
_FEW_SHARDS, _LARGEST_SHARD = 90, 1 << 32


def default_shard_tokens(tokens: int) -> int:
    """Make shards of one window, then larger ones as long as that keeps them few, and only then more of them."""
    return min(max(math.ceil(tokens / _FEW_SHARDS), 1 << 24), _LARGEST_SHARD)


@dataclass(frozen=True)
class InputShard:
    """A shard of one of the datasets that are being packed."""

    file: InputFile
    recipe: Recipe
    origin: int
    documents: int
    tokens: int
    number: int = 0
    """Its place among the shards of its dataset."""
    excluded: Offsets | None = None
    """The stored rows at which the documents start that --exclude leaves out."""
    sample: Segments | None = None
    """A copy of all its documents that a mixture may take, if reading that copy is quicker."""


class ShardSet(NamedTuple):
    """Shards whose documents are shuffled among them: those of a split, or of one phase of the training split."""

    split: Split
    phase: str | None = None

    @property
    def name(self) -> str:
        return self.split if self.phase is None else f"{self.split}-{self.phase}"


TRAIN, VAL = ShardSet("train"), ShardSet("val")


class SetSize(NamedTuple):
    tokens: float
    least_windows: int = 1


@dataclass(frozen=True)
class MapUnit:
    """The work of one map task: some input shards in the first round, and some segments of a partition later."""

    number: int
    size: int
    partitions: dict[ShardSet, list[int]]
    """The first window of each partition that the task writes, and the end of the last."""
    sources: Sequence[InputShard] = ()
    segments: Segments | None = None
    name: str = "one unit of the shuffle"


@dataclass(frozen=True)
class ReduceUnit:
    """The work of one reduce task: shard `index` of the `of` shards of a set."""

    shard_set: ShardSet
    index: int
    of: int
    size: int
    windows: list[Segments]
    name: str = "one packed shard"


@dataclass
class _SetPlan:
    """The shards of one set, and the segments written to each partition so far."""

    shards: int
    windows_per_shard: int
    partitions: dict[range, Segments] = field(default_factory=dict)

    @classmethod
    def for_size(cls, size: SetSize, shard_tokens: int) -> "_SetPlan":
        shards = max(math.ceil(size.tokens / shard_tokens), 1)
        return cls(shards, max(math.ceil(size.tokens / shards / WINDOW_TOKENS), math.ceil(size.least_windows / shards)))

    @property
    def windows(self) -> range:
        return range(self.shards * self.windows_per_shard)


class ShufflePlan:
    """Plans each round of map tasks from the output of the last, and then the reduce tasks."""

    def __init__(
        self, sources: list[InputShard], recipe: PackRecipe, sizes: dict[ShardSet, SetSize] | None = None
    ) -> None:
        """A mixture knows the `sizes` of its sets. Otherwise every document of the `sources` is taken once."""
        tokens = sum(source.tokens for source in sources)
        # There is no use in more shards than documents.
        self._shard_tokens = max(recipe.shard_tokens, tokens // sum(source.documents for source in sources))
        self._sources = sources
        if sizes is None:
            shares = {TRAIN: 1 - recipe.val_fraction, VAL: recipe.val_fraction}
            sizes = {shard_set: SetSize(tokens * share) for shard_set, share in shares.items() if share}
        self._sets = {shard_set: _SetPlan.for_size(size, self._shard_tokens) for shard_set, size in sizes.items()}
        self._numbers = itertools.count()

    def first_round(self, loads: list[int] | None = None) -> list[MapUnit]:
        """Plan the map tasks that read the input shards. `loads` gives the work of each shard, if not its tokens."""
        bounds = {shard_set: partition_bounds(plan.windows) for shard_set, plan in self._sets.items()}
        spans = _group_by_tokens(loads or [source.tokens for source in self._sources])
        groups = (self._sources[span] for span in spans)
        return [
            MapUnit(next(self._numbers), sum(source.file.stat.size for source in group), bounds, sources=group)
            for group in groups
        ]

    def next_round(self, units: list[MapUnit], outputs: list[dict[ShardSet, Segments]]) -> list[MapUnit]:
        """Record the segments that a round wrote, and plan the next round.

        No units means that the map stage is done.
        """
        following = []
        for shard_set, plan in self._sets.items():
            segments = np.concatenate(
                [np.empty(0, SEGMENT), *(each[shard_set] for each in outputs if shard_set in each)]
            )
            # Workers finish in any order.
            segments = segments[np.lexsort([segments["spill"], segments["window"]])]
            tokens = int(segments["tokens"].sum())
            if units[0].sources and tokens > 1.5 * len(plan.windows) * min(self._shard_tokens, WINDOW_TOKENS):
                # The copies of a document all go to one split, which may then get far more than its share.
                plan = self._sets[shard_set] = _SetPlan.for_size(SetSize(tokens), self._shard_tokens)
                plan.partitions[plan.windows] = segments
            else:
                windows = np.ascontiguousarray(segments["window"])
                for bounds in dict.fromkeys(tuple(unit.partitions.get(shard_set, ())) for unit in units):
                    for first, stop in itertools.pairwise(bounds):
                        plan.partitions[range(first, stop)] = segments[slice(*windows.searchsorted([first, stop]))]
            for wide in [partition for partition in plan.partitions if len(partition) > 1]:
                held, narrower = plan.partitions.pop(wide), {shard_set: partition_bounds(wide)}
                following += [
                    MapUnit(next(self._numbers), _stored_bytes(held[span]), narrower, segments=held[span])
                    for span in _group_by_tokens(held["tokens"].tolist())
                ]
        return following

    def live_spills(self, units: list[MapUnit]) -> set[int]:
        """Return the spills that the next round or the reduce stage will read."""
        partitions = [partition for plan in self._sets.values() for partition in plan.partitions.values()]
        partitions += [unit.segments for unit in units if unit.segments is not None]
        return set(np.unique(np.concatenate([partition["spill"] for partition in partitions])).tolist())

    def reduce_units(self) -> Iterator[ReduceUnit]:
        """Plan the reduce tasks. A shard that got no documents, as may happen with few long ones, is left out."""
        for shard_set, plan in self._sets.items():
            shards: dict[int, list[Segments]] = {}
            for window in sorted(plan.partitions, key=lambda window: window.start):
                if len(plan.partitions[window]):
                    shards.setdefault(window.start // plan.windows_per_shard, []).append(plan.partitions[window])
            for index, windows in enumerate(shards.values()):
                yield ReduceUnit(shard_set, index, len(shards), _stored_bytes(np.concatenate(windows)), windows)


def partition_bounds(windows: range) -> list[int]:
    """Divide windows into as few partitions as possible without needing another round."""
    rounds = next(count for count in itertools.count(1) if _MOST_PARTITIONS**count >= len(windows))
    partitions = next(count for count in itertools.count(1) if count**rounds >= len(windows))
    return [windows.start + len(windows) * partition // partitions for partition in range(partitions + 1)]


def _group_by_tokens(tokens: list[int]) -> Iterator[slice]:
    bounds = portion_bounds(offsets_of(tokens), WINDOW_TOKENS).tolist()
    return (slice(start, stop) for start, stop in itertools.pairwise(bounds))


def _stored_bytes(segments: Segments) -> int:
    return int(segments["bytes"].sum())
