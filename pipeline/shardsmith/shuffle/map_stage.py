"""The map stage of the shuffle: scatter documents into partitions with equal token counts."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from shardsmith.core.batch import Batch, Flags, Offsets, concatenate, offsets_of
from shardsmith.core.columns import WINDOW
from shardsmith.core.recipe import PackRecipe
from shardsmith.executors.task import Task, Worker
from shardsmith.shuffle.partitioning import TRAIN, VAL, MapUnit, ShardSet
from shardsmith.shuffle.reading import read_documents
from shardsmith.shuffle.rng import is_held_out, permutation, random_bits
from shardsmith.shuffle.spill import SEGMENT, Segments, Spills

SPILLS_PER_UNIT = 1 << 20


class MapOutput(NamedTuple):
    segments: dict[ShardSet, Segments]
    has_id: bool


@dataclass(frozen=True)
class MapTask(Task[MapUnit, MapOutput]):
    """Reads a unit's documents, and writes them to spills in random order, grouped by partition."""

    spills: Spills
    recipe: PackRecipe
    spill_tokens: int

    def check_node(self) -> None:
        self.spills.check_node()

    def process(self, unit: MapUnit, worker: Worker) -> MapOutput:
        segments = {shard_set: [np.empty(0, SEGMENT)] for shard_set in unit.partitions}
        has_id, spill = False, unit.number * SPILLS_PER_UNIT
        for documents, splits in self._load(unit, worker):
            has_id |= documents.rows["id"].null_count < len(documents)
            for shard_set, chosen in splits.items():
                if chosen.any():
                    partitions = self._scatter(documents, np.flatnonzero(chosen), unit.partitions[shard_set], spill)
                    segments[shard_set].append(self.spills.write(spill, partitions))
                    spill += 1
        return MapOutput({shard_set: np.concatenate(parts) for shard_set, parts in segments.items()}, has_id)

    def _scatter(self, batch: Batch, rows: Offsets, bounds: list[int], spill: int) -> Iterator[tuple[int, Batch]]:
        if self.spills.is_mixture:
            # The first round has given each copy its window.
            windows = batch.rows[WINDOW].to_numpy()[rows]
        else:
            order, middles, tokens = lay_around_circle(batch.lengths[rows], self.recipe.seed, spill)
            rows, windows = rows[order], bounds[0] + middles * (bounds[-1] - bounds[0]) // tokens
        for window, places in group_by_partition(windows, bounds):
            yield window, batch.take(rows[places])

    def _load(self, unit: MapUnit, worker: Worker) -> Iterator[tuple[Batch, dict[ShardSet, Flags]]]:
        """Yield as many documents at a time as fill a spill, with the flags of the documents in each split."""
        if unit.segments is not None:
            documents = self.spills.read(unit.segments)
            yield documents, dict.fromkeys(unit.partitions, np.ones(len(documents), bool))
            worker.advance(unit.size, len(documents.ids))
            return
        held: list[Batch] = []

        def flush() -> tuple[Batch, dict[ShardSet, Flags]]:
            is_val = np.concatenate([is_held_out(batch, self.recipe) for batch in held])
            documents = concatenate(held)
            held.clear()
            return documents, {TRAIN: ~is_val, VAL: is_val}

        for source in unit.sources:
            for documents in read_documents(source):
                held.append(self.spills.conform(documents, source.origin, source.file.is_chat))
                worker.advance(source.file.stat.size * len(documents.ids) // source.tokens, len(documents.ids))
                if sum(len(batch.ids) for batch in held) >= self.spill_tokens:
                    yield flush()
        if held:
            yield flush()


def lay_around_circle(lengths: Offsets, *key: object) -> tuple[Offsets, Offsets, int]:
    """Lay documents around a circle in random order. Return that order, each one's middle, and the circle's tokens.

    Each window then takes an equal arc. Drawing a window for each document would leave the sizes to chance. Arcs are
    even to within one document, and since the circle is rotated at random, a long document may still land anywhere.
    """
    order = permutation(len(lengths), *key)
    offsets = offsets_of(lengths[order])
    tokens = int(offsets[-1])
    rotation = int(random_bits(1, *key, "turn")[0]) % tokens
    middles = ((offsets[:-1] + offsets[1:]) // 2 + rotation) % tokens
    first = middles.argmin()
    return np.roll(order, -first), np.roll(middles, -first), tokens


def group_by_partition(windows: Offsets, bounds: list[int]) -> Iterator[tuple[int, Offsets]]:
    """Yield the first window of each partition that gets a document, with the places of its documents in `windows`."""
    order = windows.argsort(kind="stable")
    for window, places in zip(bounds, np.split(order, windows[order].searchsorted(bounds[1:-1])), strict=False):
        if len(places):
            yield window, places
