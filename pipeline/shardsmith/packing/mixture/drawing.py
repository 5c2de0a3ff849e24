"""The first round of a mixture's shuffle: copy each planned document to the windows in which it is to appear."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from shardsmith.core.batch import Batch, Offsets, concatenate, offsets_of
from shardsmith.core.columns import MIX_SOURCE, REPEAT, WINDOW
from shardsmith.core.results import Mixture
from shardsmith.executors.task import Task, Worker
from shardsmith.packing.mixture.order import Cut, shard_rank
from shardsmith.packing.mixture.selection import Selector
from shardsmith.packing.mixture.survey import read_again
from shardsmith.shuffle.map_stage import SPILLS_PER_UNIT, MapOutput, group_by_partition, lay_around_circle
from shardsmith.shuffle.partitioning import VAL, InputShard, MapUnit, SetSize, ShardSet
from shardsmith.shuffle.spill import SEGMENT, Segments, Spills

_DRAW = np.dtype([(name, "i8") for name in ("document", "set", "source", "first", "copies")])
"""A source gives a document to a set of shards `copies` times. It has given it `first` times before."""
_Draws = Segments


def size_sets(mixture: Mixture) -> dict[ShardSet, SetSize]:
    """Return the size of each phase, in order, and then that of the validation split if it has any document."""
    sizes = {}
    for phase in mixture.phases:
        pairs = zip(phase.shares, mixture.sources, strict=True)
        # With a window for each copy, two copies of a document never share a packed row.
        copies = max(-(-share.tokens // source.available_tokens) for share, source in pairs if share.tokens)
        sizes[ShardSet("train", phase.name)] = SetSize(phase.tokens, copies)
    if val_tokens := sum(source.val_tokens for source in mixture.sources):
        sizes[VAL] = SetSize(val_tokens)
    return sizes


@dataclass(frozen=True)
class DrawTask(Task[MapUnit, MapOutput]):
    """Reads a unit's documents, and writes the copies that the cuts call for to spills, grouped by partition."""

    selector: Selector
    cuts: list[list[Cut]]
    seed: int
    samples: Spills
    spills: Spills
    spill_tokens: int

    def check_node(self) -> None:
        self.spills.check_node()

    def process(self, unit: MapUnit, worker: Worker) -> MapOutput:
        segments = {shard_set: [np.empty(0, SEGMENT)] for shard_set in unit.partitions}
        has_id, spill = False, unit.number * SPILLS_PER_UNIT
        for documents, draws in self._load(unit, worker):
            has_id |= documents.rows["id"].null_count < len(documents)
            for number, (shard_set, bounds) in enumerate(unit.partitions.items()):
                if len(own := draws[draws["set"] == number]):
                    segments[shard_set].append(self.spills.write(spill, self._scatter(documents, own, bounds, spill)))
                    spill += 1
        return MapOutput({shard_set: np.concatenate(parts) for shard_set, parts in segments.items()}, has_id)

    def _load(self, unit: MapUnit, worker: Worker) -> Iterator[tuple[Batch, _Draws]]:
        """Yield as many documents at a time as fill a spill with their copies."""
        held: list[Batch] = []
        draws: list[_Draws] = []
        count = tokens = 0
        for shard in unit.sources:
            most_copies = 1 + sum(self.cuts[source][-1].epochs for source in self.selector.sources_of(shard))
            for batch in read_again(shard, self.samples):
                for documents in batch.portions(max(self.spill_tokens // most_copies, 1)):
                    if not len(own := self._draw(documents, shard)):
                        continue
                    tokens += int(documents.lengths[own["document"]] @ own["copies"])
                    chosen, places = np.unique(own["document"], return_inverse=True)
                    own["document"] = count + places
                    count += len(chosen)
                    taken = documents if len(chosen) == len(documents) else documents.take(chosen)
                    held.append(self.samples.conform(taken, shard.origin, shard.file.is_chat))
                    draws.append(own)
                    if tokens >= self.spill_tokens:
                        yield concatenate(held), np.concatenate(draws)
                        held, draws, count, tokens = [], [], 0, 0
                worker.advance(0, len(batch.ids))
            worker.advance(shard.file.stat.size, 0)
        if held:
            yield concatenate(held), np.concatenate(draws)

    def _draw(self, documents: Batch, shard: InputShard) -> _Draws:
        parts, rank = [], shard_rank(shard, self.seed)
        for members in self.selector.select(documents, shard).members:
            given = [cut.copies_before(members.keys, rank) for cut in self.cuts[members.source]]
            for phase, (before, after) in enumerate(itertools.pairwise(given)):
                parts.append(_draws(members.train, phase, members.source, before, after - before))
            # The validation split is the set after the last phase.
            parts.append(_draws(members.val, len(given) - 1, members.source, 0, 1))
        draws = np.concatenate(parts)
        return draws[draws["copies"] > 0]

    def _scatter(self, documents: Batch, draws: _Draws, bounds: list[int], spill: int) -> Iterator[tuple[int, Batch]]:
        """Give each copy its window. The copies of a document lie at even distances, over the whole phase."""
        windows = bounds[-1]
        starts = np.empty(len(draws), np.int64)
        # Each source is spread by itself, so that every shard has the mixture too.
        kinds = draws["copies"] * len(self.cuts) + draws["source"]
        for kind in np.unique(kinds).tolist():
            own = np.flatnonzero(kinds == kind)
            order, middles, tokens = lay_around_circle(
                documents.lengths[draws["document"][own]], self.seed, spill, kind
            )
            starts[own[order]] = middles * windows // tokens
        owners = np.repeat(np.arange(len(draws)), draws["copies"])
        numbers = np.arange(len(owners)) - offsets_of(draws["copies"])[owners]
        places = (starts[owners] + numbers * windows) // draws["copies"][owners]
        for window, copies in group_by_partition(places, bounds):
            own_draws = draws[owners[copies]]
            batch = documents.take(np.ascontiguousarray(own_draws["document"]))
            batch = batch.with_column(MIX_SOURCE, own_draws["source"].astype(np.int32))
            batch = batch.with_column(REPEAT, (own_draws["first"] + numbers[copies]).astype(np.int32))
            yield window, batch.with_column(WINDOW, places[copies])


def _draws(documents: Offsets, shard_set: int, source: int, first: Offsets | int, copies: Offsets | int) -> _Draws:
    draws = np.empty(len(documents), _DRAW)
    draws["document"], draws["set"], draws["source"] = documents, shard_set, source
    draws["first"], draws["copies"] = first, copies
    return draws
