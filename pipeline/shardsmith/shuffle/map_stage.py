"""The map stage of the shuffle: scatter documents into partitions with equal token counts."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from shardsmith.config.options import Split
from shardsmith.core.batch import Batch, Flags, Offsets, cast_exactly, concatenate, offsets_of
from shardsmith.core.columns import CHAT
from shardsmith.core.errors import DataError
from shardsmith.core.recipe import PackRecipe
from shardsmith.dataset.damage import damaged
from shardsmith.dataset.shard_reader import ShardReader
from shardsmith.executors.task import Task, Worker
from shardsmith.formats import provenance
from shardsmith.shuffle.partitioning import InputShard, MapUnit
from shardsmith.shuffle.rng import is_held_out, permutation, random_bits
from shardsmith.shuffle.spill import SEGMENT, Segments, Spills
from shardsmith.sources.reading import check_unchanged

_SPILLS_PER_UNIT = 1 << 20


class MapOutput(NamedTuple):
    segments: dict[Split, Segments]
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
        segments = {split: [np.empty(0, SEGMENT)] for split in unit.partitions}
        has_id, spill = False, unit.number * _SPILLS_PER_UNIT
        for documents, splits in self._load(unit, worker):
            has_id |= documents.rows["id"].null_count < len(documents)
            for split, chosen in splits.items():
                if chosen.any():
                    partitions = self._scatter(documents, np.flatnonzero(chosen), unit.partitions[split], spill)
                    segments[split].append(self.spills.write(spill, partitions))
                    spill += 1
        return MapOutput({split: np.concatenate(parts) for split, parts in segments.items()}, has_id)

    def _scatter(self, batch: Batch, rows: Offsets, bounds: list[int], spill: int) -> Iterator[tuple[int, Batch]]:
        """Lay the shuffled documents around a circle, and give each partition its arc.

        Drawing a partition for each document would leave the sizes to chance. Arcs are even to within one document, and
        since the circle is rotated at random, a long document is still equally likely to land anywhere.
        """
        order = rows[permutation(len(rows), self.recipe.seed, spill)]
        offsets = offsets_of(batch.lengths[order])
        tokens = int(offsets[-1])
        rotation = int(random_bits(1, self.recipe.seed, spill, "turn")[0]) % tokens
        middles = ((offsets[:-1] + offsets[1:]) // 2 + rotation) % tokens
        first = middles.argmin()
        order, middles = np.roll(order, -first), np.roll(middles, -first)
        cuts = (bounds[0] + middles * (bounds[-1] - bounds[0]) // tokens).searchsorted(bounds[1:-1])
        for window, arc in zip(bounds, np.split(order, cuts), strict=False):
            if len(arc):
                yield window, batch.take(arc)

    def _load(self, unit: MapUnit, worker: Worker) -> Iterator[tuple[Batch, dict[Split, Flags]]]:
        """Yield as many documents at a time as fill a spill, with the flags of the documents in each split."""
        if unit.segments is not None:
            documents = self.spills.read(unit.segments)
            yield documents, dict.fromkeys(unit.partitions, np.ones(len(documents), bool))
            worker.advance(unit.size, len(documents.ids))
            return
        held: list[Batch] = []

        def flush() -> tuple[Batch, dict[Split, Flags]]:
            is_val = np.concatenate([is_held_out(batch, self.recipe.val_fraction) for batch in held])
            documents = concatenate(held)
            held.clear()
            return documents, {"train": ~is_val, "val": is_val}

        for source in unit.sources:
            for documents in self._read_shard(source):
                held.append(documents)
                worker.advance(source.file.stat.size * len(documents.ids) // source.tokens, len(documents.ids))
                if sum(len(batch.ids) for batch in held) >= self.spill_tokens:
                    yield flush()
        if held:
            yield flush()

    def _read_shard(self, source: InputShard) -> Iterator[Batch]:
        file, tokens = source.file, 0
        try:
            for batch in ShardReader.checked(file, source.recipe).documents():
                own = {"origin": np.full(len(batch), source.origin, np.int32), CHAT: np.full(len(batch), file.is_chat)}
                mask = None
                if self.spills.masked:
                    mask = np.ones(len(batch.ids), bool) if batch.mask is None else batch.mask
                ids = cast_exactly(batch.ids, self.spills.dtype)
                tokens += len(ids)
                rows = provenance.table(
                    batch, self.spills.schema, **{name: pa.array(values) for name, values in own.items()}
                )
                yield replace(batch, rows=rows, ids=ids, mask=mask)
            check_unchanged(file)
            if tokens != source.tokens:
                raise damaged(f"it holds {tokens:,} tokens, and the manifest lists {source.tokens:,}", "wrong_count")
        except DataError as error:
            raise DataError(f"Cannot pack {file.location}: {error}") from None
