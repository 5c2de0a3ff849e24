"""The work on one hand: shuffle its documents, and deal them into piles by their tokens."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from shardsmith.config.options import Split
from shardsmith.core.batch import CHAT, Batch, Flags, Offsets, concatenate, offsets_of
from shardsmith.core.errors import DataError
from shardsmith.core.recipe import PackRecipe
from shardsmith.dataset.damage import check_sums, damaged
from shardsmith.dataset.shard_reader import ShardReader
from shardsmith.executors.task import Task, Worker
from shardsmith.formats import provenance
from shardsmith.shuffle.partitioning import InputShard, MapUnit
from shardsmith.shuffle.rng import is_held_out, permutation, random_bits
from shardsmith.shuffle.spill import CARRIED, SEGMENT, Segments, Spills
from shardsmith.sources.reading import check_unchanged

_SPILLS_OF_HAND = 1 << 20


class MapOutput(NamedTuple):
    segments: dict[Split, Segments]
    has_id: bool


@dataclass(frozen=True)
class MapTask(Task[MapUnit, MapOutput]):
    spills: Spills
    recipe: PackRecipe
    spill_tokens: int

    def check_node(self) -> None:
        self.spills.check_node()

    def process(self, unit: MapUnit, worker: Worker) -> MapOutput:
        segments = {split: [np.empty(0, SEGMENT)] for split in unit.piles}
        has_id, spill = False, unit.number * _SPILLS_OF_HAND
        for documents, sides in self._loads(unit, worker):
            has_id |= documents.rows["id"].null_count < len(documents)
            for split, chosen in sides.items():
                if chosen.any():
                    piles = self._deal(documents, np.flatnonzero(chosen), unit.piles[split], spill)
                    segments[split].append(self.spills.write(spill, piles))
                    spill += 1
        return MapOutput({split: np.concatenate(parts) for split, parts in segments.items()}, has_id)

    def _deal(self, documents: Batch, chosen: Offsets, bounds: list[int], spill: int) -> Iterator[tuple[int, Batch]]:
        """Lay the shuffled documents around a circle, and give each pile its arc.

        Lots for each document would leave the piles' sizes to chance. Here they are even to within a document,
        and as the circle is turned at random, a long document is still as likely to land in any pile.
        """
        order = chosen[permutation(len(chosen), self.recipe.seed, spill)]
        offsets = offsets_of(documents.lengths[order])
        tokens = int(offsets[-1])
        middles = (
            (offsets[:-1] + offsets[1:]) // 2 + int(random_bits(1, self.recipe.seed, spill, "turn")[0]) % tokens
        ) % tokens
        order, middles = (np.roll(each, -middles.argmin()) for each in (order, middles))
        cuts = (bounds[0] + middles * (bounds[-1] - bounds[0]) // tokens).searchsorted(bounds[1:-1])
        for window, rows in zip(bounds, np.split(order, cuts), strict=False):
            if len(rows):
                yield window, documents.take(rows)

    def _loads(self, unit: MapUnit, worker: Worker) -> Iterator[tuple[Batch, dict[Split, Flags]]]:
        """As many documents at a time as are dealt together, and which of them belong to each split."""
        if unit.segments is not None:
            documents = self.spills.read(unit.segments)
            yield documents, dict.fromkeys(unit.piles, np.ones(len(documents), bool))
            worker.advance(unit.size, len(documents.ids))
            return
        held: list[Batch] = []
        held_out: list[Flags] = []

        def load() -> tuple[Batch, dict[Split, Flags]]:
            documents, val = concatenate(held), np.concatenate(held_out)
            held.clear()
            held_out.clear()
            return documents, {"train": ~val, "val": val}

        for source in unit.sources:
            for documents in self._documents(source):
                held.append(documents)
                held_out.append(is_held_out(documents, self.recipe.val_fraction))
                worker.advance(source.file.stat.size * len(documents.ids) // source.tokens, len(documents.ids))
                if sum(len(batch.ids) for batch in held) >= self.spill_tokens:
                    yield load()
        if held:
            yield load()

    def _documents(self, source: InputShard) -> Iterator[Batch]:
        file, tokens = source.file, 0
        try:
            check_sums(file := file.held())
            for batch in ShardReader(file, source.recipe).documents():
                own = {"origin": np.full(len(batch), source.origin, np.int32), CHAT: np.full(len(batch), file.is_chat)}
                mask = None
                if self.spills.masked:
                    mask = np.ones(len(batch.ids), bool) if batch.mask is None else batch.mask
                ids = batch.ids.astype(self.spills.dtype, casting="same_value", copy=False)
                tokens += len(ids)
                rows = provenance.table(batch, CARRIED, **{name: pa.array(values) for name, values in own.items()})
                yield replace(batch, rows=rows, ids=ids, mask=mask)
            check_unchanged(file)
            if tokens != source.tokens:
                raise damaged(f"it holds {tokens:,} tokens, and the manifest lists {source.tokens:,}", "wrong_count")
        except DataError as error:
            raise DataError(f"Cannot pack {file.location}: {error}") from None
