"""How documents get to their shards in bounded memory. The plan depends on the inputs and the recipe alone.

A shard is one or more windows, and a window is what a worker shuffles and packs in memory. A pile holds the
documents of a range of windows. Workers deal each pile into smaller ones, until every pile is one window.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from shardsmith.config.options import Split
from shardsmith.core.batch import offsets_of, portion_bounds
from shardsmith.core.recipe import PackRecipe, Recipe
from shardsmith.shuffle.spill import SEGMENT, Segments
from shardsmith.sources.discovery import InputFile

SHUFFLE_VERSION = 1
"""Raise it with any change that moves a document, or a resumed run would lose some and repeat others."""
WINDOW_TOKENS = 1 << 24
"""Rows of 8,192 tokens then have under 0.1 points more padding than if the whole corpus were one window."""
# With more piles from one spill, a segment would be too small to be worth a request.
_MOST_PILES = 256


@dataclass(frozen=True)
class InputShard:
    """A shard of an input."""

    file: InputFile
    recipe: Recipe
    origin: int
    documents: int
    tokens: int


@dataclass(frozen=True)
class MapUnit:
    """Documents for one worker to deal: those of some input shards, or some segments of a pile."""

    number: int
    size: int
    piles: dict[Split, list[int]]
    """The first window of each pile that it is dealt into, and the end of the last."""
    sources: Sequence[InputShard] = ()
    segments: Segments | None = None
    name: str = "one unit of the shuffle"


@dataclass(frozen=True)
class ReduceUnit:
    """A shard to be written."""

    split: Split
    index: int
    of: int
    size: int
    windows: list[Segments]
    name: str = "one packed shard"


@dataclass
class _Side:
    shards: int
    windows_per_shard: int
    piles: dict[range, Segments] = field(default_factory=dict)

    @classmethod
    def holding(cls, tokens: float, shard_tokens: int) -> "_Side":
        shards = max(math.ceil(tokens / shard_tokens), 1)
        return cls(shards, max(math.ceil(tokens / shards / WINDOW_TOKENS), 1))

    @property
    def windows(self) -> range:
        return range(self.shards * self.windows_per_shard)


class ShufflePlan:
    def __init__(self, sources: list[InputShard], recipe: PackRecipe) -> None:
        tokens = sum(source.tokens for source in sources)
        # There is no use in more shards than documents.
        self._shard_tokens = max(recipe.shard_tokens, tokens // sum(source.documents for source in sources))
        self._sources = sources
        shares: dict[Split, float] = {"train": 1 - recipe.val_fraction, "val": recipe.val_fraction}
        self._sides = {
            split: _Side.holding(tokens * share, self._shard_tokens) for split, share in shares.items() if share
        }
        self._numbers = itertools.count()

    def first_round(self) -> list[MapUnit]:
        piles = {split: _divided(side.windows) for split, side in self._sides.items()}
        groups = (self._sources[span] for span in _spans([source.tokens for source in self._sources]))
        return [
            MapUnit(next(self._numbers), sum(source.file.stat.size for source in group), piles, sources=group)
            for group in groups
        ]

    def next_round(self, map_units: list[MapUnit], outputs: list[dict[Split, Segments]]) -> list[MapUnit]:
        """Take in what these hands were dealt into, and give those of the next round, if one is needed."""
        following = []
        for split, side in self._sides.items():
            segments = np.concatenate([np.empty(0, SEGMENT), *(each[split] for each in outputs if split in each)])
            # Workers finish in any order.
            segments = segments[np.lexsort([segments["spill"], segments["window"]])]
            tokens = int(segments["tokens"].sum())
            if map_units[0].sources and tokens > 1.5 * len(side.windows) * min(self._shard_tokens, WINDOW_TOKENS):
                # The copies of a document all go to one side, which can so get far more than its share.
                side = self._sides[split] = _Side.holding(tokens, self._shard_tokens)
                side.piles[side.windows] = segments
            else:
                windows = np.ascontiguousarray(segments["window"])
                for bounds in dict.fromkeys(tuple(unit.piles.get(split, ())) for unit in map_units):
                    for first, stop in itertools.pairwise(bounds):
                        side.piles[range(first, stop)] = segments[slice(*windows.searchsorted([first, stop]))]
            for wide in [pile for pile in side.piles if len(pile) > 1]:
                held, piles = side.piles.pop(wide), {split: _divided(wide)}
                following += [
                    MapUnit(next(self._numbers), _stored_bytes([held[span]]), piles, segments=held[span])
                    for span in _spans(held["tokens"].tolist())
                ]
        return following

    def live_spills(self, map_units: list[MapUnit]) -> set[int]:
        """Those that are still needed."""
        piles = [pile for side in self._sides.values() for pile in side.piles.values()]
        piles += [unit.segments for unit in map_units if unit.segments is not None]
        return set(np.unique(np.concatenate([pile["spill"] for pile in piles])).tolist())

    def reduce_units(self) -> Iterator[ReduceUnit]:
        """There are fewer than planned where few and long documents leave a shard with none."""
        for split, side in self._sides.items():
            shards: dict[int, list[Segments]] = {}
            for window in sorted(side.piles, key=lambda window: window.start):
                if len(side.piles[window]):
                    shards.setdefault(window.start // side.windows_per_shard, []).append(side.piles[window])
            for index, windows in enumerate(shards.values()):
                yield ReduceUnit(split, index, len(shards), _stored_bytes(windows), windows)


def _divided(windows: range) -> list[int]:
    """Into as few piles as still leave the fewest rounds."""
    rounds = next(count for count in itertools.count(1) if _MOST_PILES**count >= len(windows))
    piles = next(count for count in itertools.count(1) if count**rounds >= len(windows))
    return [windows.start + len(windows) * pile // piles for pile in range(piles + 1)]


def _spans(tokens: list[int]) -> Iterator[slice]:
    return itertools.starmap(slice, itertools.pairwise(portion_bounds(offsets_of(tokens), WINDOW_TOKENS).tolist()))


def _stored_bytes(piles: list[Segments]) -> int:
    return sum(int(pile["bytes"].sum()) for pile in piles)
