"""For `verify`: count what the shards of a mixture hold, and compare that with the manifest and with the recipe."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from shardsmith.core.batch import Batch, Flags, Offsets
from shardsmith.core.columns import MIX_SOURCE, REPEAT
from shardsmith.core.inherited import swap_places
from shardsmith.core.recipe import MixtureRecipe, Recipe
from shardsmith.core.results import Finding, Mixture, MixtureSource
from shardsmith.dataset.reader import DatasetReader
from shardsmith.dataset.schema import MANIFEST, Shard
from shardsmith.dataset.shard_reader import ShardReader
from shardsmith.executors.selection import Executors
from shardsmith.executors.task import Task, Worker
from shardsmith.formats import FORMATS
from shardsmith.packing.mixture.budget import compute_targets, shares_of
from shardsmith.packing.mixture.own_types import in_own_types
from shardsmith.packing.mixture.recipe import selectable_columns
from shardsmith.packing.mixture.selection import meeting
from shardsmith.packing.mixture.survey import SurveyUnit
from shardsmith.shuffle.partitioning import VAL, InputShard, ShardSet
from shardsmith.shuffle.reading import read_documents, read_lengths
from shardsmith.shuffle.rng import hash_rows, scramble


class _Group(NamedTuple):
    shard_set: ShardSet
    source: int
    repeat: int
    origin: int
    is_selected: int
    """1 if the documents meet the conditions of their source, and else 0."""


class _Sums(NamedTuple):
    documents: int = 0
    tokens: int = 0
    hashes: int = 0
    """The sum of a hash of each document's place in its input. Equal sets of documents have equal sums."""

    def plus(self, other: "_Sums") -> "_Sums":
        return _Sums(self.documents + other.documents, self.tokens + other.tokens, (self.hashes + other.hashes) % 2**64)


@dataclass(frozen=True)
class _CountUnit(SurveyUnit):
    shard_set: ShardSet = VAL


class _CountTask(Task[_CountUnit, dict[_Group, _Sums]]):
    def process(self, unit: _CountUnit, worker: Worker) -> dict[_Group, _Sums]:
        found: dict[_Group, _Sums] = {}
        for rows, lengths, is_first in _read_pieces(unit.shard):
            labels = [rows[name].fill_null(-1).to_numpy() for name in (MIX_SOURCE, REPEAT, "origin")]
            columns = np.stack([*labels, _meet_conditions(rows, labels[0], labels[2], unit.shard.recipe)])
            hashes = scramble(hash_rows(rows) + columns[2].astype(np.uint64))
            order = np.lexsort(columns)
            changes = np.flatnonzero(np.diff(columns[:, order]).any(axis=0)) + 1
            for own in np.split(order, changes):
                group, firsts = _Group(unit.shard_set, *columns[:, own[0]].tolist()), own[is_first[own]]
                sums = _Sums(len(firsts), int(lengths[own].sum()), int(hashes[firsts].sum()))
                found[group] = found.get(group, _Sums()).plus(sums)
        worker.advance(unit.size, unit.shard.tokens)
        return found


def _meet_conditions(rows: pa.RecordBatch, sources: Offsets, origins: Offsets, recipe: Recipe) -> Flags:
    assert recipe.mixture
    pieces = Batch(rows, np.empty(0, np.int32), np.zeros(len(rows) + 1, np.int64))
    shown = swap_places(pieces.columns(selectable_columns(recipe.metadata)))
    is_selected = np.zeros(len(rows), bool)
    for origin in np.unique(origins).tolist():
        places = np.flatnonzero(origins == origin)
        own, own_sources = in_own_types(shown.take(places), recipe.mixture, origin), sources[places]
        wanted = meeting(recipe.mixture.where, own, np.arange(len(own)))
        for number, source in enumerate(recipe.mixture.sources):
            if len(given := wanted[own_sources[wanted] == number]):
                is_selected[places[meeting(source.where, own, given)]] = True
    return is_selected


def _read_pieces(shard: InputShard) -> Iterator[tuple[pa.RecordBatch, Offsets, np.ndarray]]:
    """Yield the provenance and the lengths of pieces, with a flag for each piece that is its document's first."""
    if shard.recipe.seq_len:
        reader = ShardReader(shard.file.held(), shard.recipe)
        rows = reader.provenance
        yield rows, np.array(reader.lengths(np.arange(len(rows)))), rows["piece"].to_numpy() == 0
        return
    for documents in read_lengths(shard) if FORMATS[shard.recipe.format].is_flat else read_documents(shard):
        yield documents.rows, documents.lengths, np.ones(len(documents), bool)


def check_mixture(output: DatasetReader, executors: Executors) -> list[Finding]:
    """Check an output whose shards have passed every other check."""
    manifest, recipe = output.manifest, output.head.recipe.mixture
    if recipe is None:
        return []
    mixture = manifest.mixture or None
    if mixture is None or not _has_shape(mixture, recipe):
        causes = ["it does not describe the sources and the phases of its recipe"]
    else:
        units = [
            _CountUnit(
                number,
                InputShard(output.input(shard), manifest.recipe, 0, shard.documents, shard.tokens),
                shard_set=_set_of(shard),
            )
            for number, shard in enumerate(manifest.shards)
        ]
        found: dict[_Group, _Sums] = defaultdict(_Sums)
        for groups in executors.stream("Counting the mixture in", _CountTask(), units):
            for group, sums in groups.items():
                found[group] = found[group].plus(sums)
        causes = [*_count_faults(found, mixture, recipe), *_target_faults(mixture, recipe)]
    remedy = "Pack the inputs again, into a new output folder."
    return [Finding(kind="wrong_mixture", shard=MANIFEST, cause=cause, remedy=remedy) for cause in causes]


def _set_of(shard: Shard) -> ShardSet:
    return ShardSet(shard.split, shard.phase or None)


def _has_shape(mixture: Mixture, recipe: MixtureRecipe) -> bool:
    return (
        len(mixture.sources) == len(recipe.sources)
        and [phase.name for phase in mixture.phases] == [phase.name for phase in recipe.phases]
        and all(len(phase.shares) == len(recipe.sources) for phase in mixture.phases)
    )


def _count_faults(found: dict[_Group, _Sums], mixture: Mixture, recipe: MixtureRecipe) -> Iterator[str]:
    by_set: dict[tuple[ShardSet, int], _Sums] = defaultdict(_Sums)
    by_repeat: list[dict[int, _Sums]] = [defaultdict(_Sums) for _ in mixture.sources]
    for group, sums in sorted(found.items(), key=lambda item: item[0][1:]):
        if not 0 <= group.source < len(recipe.sources) or group.origin not in recipe.sources[group.source].origins:
            yield f"{sums.documents:,} document(s) of input {group.origin} are from no source that reads that input"
            return
        if not group.is_selected:
            yield f"{sums.documents:,} document(s) of {mixture.sources[group.source].name} do not meet its conditions"
            return
        by_set[group.shard_set, group.source] = by_set[group.shard_set, group.source].plus(sums)
        if group.shard_set != VAL:
            by_repeat[group.source][group.repeat] = by_repeat[group.source][group.repeat].plus(sums)
    for number, source in enumerate(mixture.sources):
        listed = {VAL: (source.val_documents, source.val_tokens)}
        for phase in mixture.phases:
            listed[ShardSet("train", phase.name)] = phase.shares[number].documents, phase.shares[number].tokens
        for shard_set, (documents, tokens) in listed.items():
            held = by_set[shard_set, number]
            if (held.documents, held.tokens) != (documents, tokens):
                yield (
                    f"it lists {documents:,} documents and {tokens:,} tokens of {source.name} in {shard_set.name}, "
                    f"and the shards hold {held.documents:,} and {held.tokens:,}"
                )
        if not _repeats_evenly(source, by_repeat[number]):
            yield f"the documents of {source.name} do not repeat evenly over its {source.epochs:.2f} epochs"


def _repeats_evenly(source: MixtureSource, by_repeat: dict[int, _Sums]) -> bool:
    """Each whole epoch must have the same documents, and all that the source has. One partial epoch may follow."""
    whole = source.tokens // source.available_tokens if source.available_tokens > 0 else 0
    if not by_repeat.keys() <= set(range(min(whole, len(by_repeat)) + 1)):
        return False
    epoch = _Sums(source.available_documents, source.available_tokens, by_repeat[0].hashes)
    return all(by_repeat[repeat] == epoch for repeat in range(whole))


def _target_faults(mixture: Mixture, recipe: MixtureRecipe) -> Iterator[str]:
    available = [source.available_tokens for source in mixture.sources]
    if max(available) <= 0 or min(available) < 0:
        yield "its sources have no tokens"
        return
    targets = compute_targets(recipe, available)
    weights = [shares_of(phase, available) for phase in recipe.phases]
    for number, source in enumerate(mixture.sources):
        shares = [phase.shares[number] for phase in mixture.phases]
        for phase, share, own in zip(mixture.phases, shares, targets, strict=True):
            if share.target_tokens != own[number] or abs(share.tokens - own[number]) > source.longest_document:
                yield (
                    f"it gives {source.name} {share.tokens:,} tokens for a target of {share.target_tokens:,} in "
                    f"{ShardSet('train', phase.name).name}, and the recipe asks for {own[number]:,}"
                )
        totals = [sum(getattr(share, name) for share in shares) for name in ("target_tokens", "tokens", "documents")]
        epochs = source.tokens / (source.available_tokens or 1)
        if [source.target_tokens, source.tokens, source.documents, source.epochs] != [*totals, epochs]:
            yield f"its totals for {source.name} are not those of the phases"
        if any(
            (share.weight, share.epochs) != (float(own[number]), share.tokens / (source.available_tokens or 1))
            for share, own in zip(shares, weights, strict=True)
        ):
            yield f"its weights or epochs for {source.name} are not those of the recipe and the tokens"
