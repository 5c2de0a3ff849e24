"""Plan a mixture: survey the inputs, and find where each phase ends in the order of each source."""

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

import numpy as np

from shardsmith.core.batch import offsets_of
from shardsmith.core.recipe import MixtureRecipe
from shardsmith.core.results import Mixture, MixturePhase, MixtureShare, MixtureSource
from shardsmith.executors.task import AnyUnit, Outcome, Task
from shardsmith.packing.compatibility import Packable
from shardsmith.packing.mixture.budget import BadMixture, check_budget, compute_targets, shares_of
from shardsmith.packing.mixture.order import KEYS, Buckets, Cut, shard_rank
from shardsmith.packing.mixture.selection import Selector
from shardsmith.packing.mixture.survey import (
    Bucket,
    BucketName,
    BucketTask,
    BucketUnit,
    Sampling,
    ShardSurvey,
    SurveyTask,
    SurveyUnit,
)
from shardsmith.shuffle.partitioning import InputShard
from shardsmith.shuffle.spill import Spills

# A sample has this much more than the budget is expected to need. If it is still too small, the shards are read again.
_SAMPLE_MARGIN, _SPARE_SHARE = 1.1, 1 / 32
# Reading a token that is left out costs about this share of what it costs to shuffle one.
_READING_COST = 1 / 8


class Runner(Protocol):
    def __call__(self, verb: str, task: Task[AnyUnit, Outcome], units: list[AnyUnit]) -> list[Outcome]: ...


@dataclass(frozen=True)
class MixturePlan:
    mixture: Mixture
    cuts: list[list[Cut]]
    """For each source, where it starts, and then where it ends each phase."""
    shards: list[InputShard]
    """The input shards that hold a document of the mixture."""
    loads: list[int]
    """For each of those shards, about how much work it is, in tokens."""


class _Position(NamedTuple):
    """A cut, with what the source has given before it."""

    cut: Cut
    tokens: int
    documents: int


class _SourceOrder:
    """The counts of one source in its order: bucket by bucket, and in each bucket shard by shard."""

    def __init__(self, number: int, buckets: Buckets, surveys: list[ShardSurvey], ranks: list[tuple[int, int]]) -> None:
        self._number, self._buckets, self._ranks = number, buckets, ranks
        self._surveys = sorted((each for each in surveys if number in each.sources), key=lambda each: ranks[each.index])
        self.counts = [each.sources[number] for each in self._surveys]
        nothing = np.zeros(buckets.size, np.int64)
        self._tokens = offsets_of(sum((each.tokens for each in self.counts), nothing))
        self._documents = offsets_of(sum((each.documents for each in self.counts), nothing))
        self.tokens, self.documents = int(self._tokens[-1]), int(self._documents[-1])

    def locate(self, tokens: int) -> tuple[_Position, BucketName | None]:
        """Find the bucket of a shard in which the source reaches so many tokens, and the position before that bucket.

        There is no such bucket if the tokens are a whole number of epochs.
        """
        epochs, rest = divmod(tokens, self.tokens or 1)
        if not rest:
            return _Position(Cut(epochs), tokens, epochs * self.documents), None
        bucket = int(self._tokens.searchsorted(rest, "right")) - 1
        starts = self._tokens[bucket] + offsets_of([each.tokens[bucket] for each in self.counts])
        place = int(starts.searchsorted(rest, "right")) - 1
        documents = self._documents[bucket] + sum(each.documents[bucket] for each in self.counts[:place])
        index, keys = self._surveys[place].index, self._buckets.keys(bucket)
        before = _Position(
            Cut(epochs, keys, self._ranks[index], keys.start),
            epochs * self.tokens + int(starts[place]),
            epochs * self.documents + int(documents),
        )
        return before, (index, self._number, keys)


def plan_mixture(packable: Packable, spills: Spills | None, run: Runner) -> MixturePlan:
    """Survey the inputs, and refuse a mixture that they cannot give. Without `spills`, nothing is written."""
    recipe, seed = packable.mixture, packable.packing.seed
    selector = Selector(packable.mixture_recipe)
    divisions = [
        Buckets.for_shards([shard for shard in packable.sources if shard.origin in source.origins])
        for source in recipe.sources
    ]
    task = SurveyTask(selector, divisions, Sampling(spills, _sample_limits(packable)) if spills else None)
    units = list(itertools.starmap(SurveyUnit, enumerate(packable.sources)))
    surveys = sorted(run("Counting", task, units), key=lambda survey: survey.index)
    _check_surveys(surveys, packable)
    ranks = [shard_rank(shard, seed) for shard in packable.sources]
    orders = [_SourceOrder(number, own, surveys, ranks) for number, own in enumerate(divisions)]
    available = [order.tokens for order in orders]
    check_budget(recipe, available, packable.source_names)
    targets = compute_targets(recipe, available)

    # Each source carries on where the last phase has left it.
    goals = [list(itertools.accumulate(own, initial=0)) for own in zip(*targets, strict=True)]
    located = [list(map(order.locate, own)) for order, own in zip(orders, goals, strict=True)]
    ends = [own[-1][0].cut for own in located]
    shards = [_with_sample(packable.sources[each.index], each, task.sampling, ends) for each in surveys]
    buckets = _list_buckets((name for own in located for _, name in own if name), shards, selector, spills, run)
    positions = [
        [_nearest(before, buckets[name], goal) if name else before for goal, (before, name) in zip(*own, strict=True)]
        for own in zip(goals, located, strict=True)
    ]

    mixture = _describe(packable, surveys, orders, targets, positions)
    _refuse_empty_phases(mixture)
    cuts = [[position.cut for position in own] for own in positions]
    taken = [_most_tokens(each, [own[-1] for own in cuts], ranks[each.index]) for each in surveys]
    needed = [(shard, tokens) for shard, tokens in zip(shards, taken, strict=True) if tokens]
    loads = [max(tokens, int(shard.tokens * _READING_COST)) for shard, tokens in needed]
    return MixturePlan(mixture, cuts, [shard for shard, _ in needed], loads)


def _sample_limits(packable: Packable) -> list[int]:
    """Guess from the manifests up to which key the budget needs each source."""
    share = 1 - packable.packing.val_fraction
    most = [max(int(tokens * share), 1) for tokens in packable.listed_tokens]
    needed = map(sum, zip(*compute_targets(packable.mixture, most), strict=True))
    return [
        math.ceil(KEYS * min(_SAMPLE_MARGIN * tokens / limit + _SPARE_SHARE, 1)) if tokens else 0
        for tokens, limit in zip(needed, most, strict=True)
    ]


def _with_sample(shard: InputShard, survey: ShardSurvey, sampling: Sampling | None, ends: list[Cut]) -> InputShard:
    """Let the shard's sample stand for the shard, if it has every document that comes before the end of a source."""
    if survey.sample is None or sampling is None:
        return shard
    for number in survey.sources:
        if ends[number].epochs or ends[number].bucket.stop > sampling.limits[number]:
            return shard
    return replace(shard, sample=survey.sample, excluded=None)


def _list_buckets(
    names: Iterable[BucketName], shards: list[InputShard], selector: Selector, spills: Spills | None, run: Runner
) -> dict[BucketName, Bucket]:
    wanted = defaultdict(set)
    for index, source, bucket in names:
        wanted[index].add((source, bucket))
    units = [BucketUnit(index, shards[index], wanted=frozenset(pairs)) for index, pairs in wanted.items()]
    found = run("Recounting", BucketTask(selector, spills), units) if units else []
    return {name: bucket for buckets in found for name, bucket in buckets.items()}


def _nearest(before: _Position, bucket: Bucket, goal: int) -> _Position:
    """Move a position through its bucket, to the gap between two documents that is nearest to the goal."""
    tokens = before.tokens + offsets_of(bucket.lengths)
    keys = np.append(bucket.keys, before.cut.bucket.stop)
    # No cut can part two documents that have the same key.
    count = int(keys.searchsorted(keys[np.abs(tokens - goal).argmin()]))
    return _Position(before.cut._replace(key=int(keys[count])), int(tokens[count]), before.documents + count)


def _most_tokens(survey: ShardSurvey, ends: list[Cut], rank: tuple[int, int]) -> int:
    """Return an upper bound on the tokens that the mixture takes from a shard."""
    tokens = 0
    for number, counts in survey.sources.items():
        buckets = counts.buckets.count_below(ends[number].key_limit(rank))
        tokens += counts.val_tokens + int(ends[number].epochs * counts.tokens.sum() + counts.tokens[:buckets].sum())
    return tokens


def _check_surveys(surveys: list[ShardSurvey], packable: Packable) -> None:
    overlap = next((survey.overlap for survey in surveys if survey.overlap), None)
    if overlap and not packable.allows_overlap:
        first, second = (packable.source_names[number] for number in overlap.sources)
        raise BadMixture(
            f"The sources {first!r} and {second!r} both select {overlap.file}, row {overlap.row:,}, so such documents "
            "would repeat more often than their epochs say. Give the sources conditions that exclude each other, or "
            "add --allow-duplicates to let each source take them."
        )
    without_value: Counter[int] = Counter()
    for survey in surveys:
        without_value[packable.sources[survey.index].origin] += survey.without_value
    for origin, output in enumerate(packable.outputs):
        if without_value[origin] == output.head.counts.kept > 0:
            raise BadMixture(
                f"No document of {output.folder} has a value in the column {packable.mixture.val_by!r}. "
                "Give --val-by another column."
            )


def _refuse_empty_phases(mixture: Mixture) -> None:
    for phase in mixture.phases:
        if not phase.tokens:
            subject = "The budget" if phase.name is None else f"The phase {phase.name!r}"
            raise BadMixture(f"{subject} is too small for one document of any source. Give it more tokens.")


def _describe(
    packable: Packable,
    surveys: list[ShardSurvey],
    orders: list[_SourceOrder],
    targets: list[list[int]],
    positions: list[list[_Position]],
) -> Mixture:
    recipe: MixtureRecipe = packable.mixture
    phases = []
    for number, phase in enumerate(recipe.phases):
        weights, shares = shares_of(phase, [order.tokens for order in orders]), []
        for order, weight, target, own in zip(orders, weights, targets[number], positions, strict=True):
            start, end = own[number : number + 2]
            tokens = end.tokens - start.tokens
            epochs = tokens / (order.tokens or 1)
            shares.append(MixtureShare(float(weight), target, tokens, end.documents - start.documents, epochs))
        phases.append(MixturePhase(phase.name, shares))
    sources = [
        MixtureSource(
            name=name,
            available_documents=order.documents,
            available_tokens=order.tokens,
            longest_document=max((counts.longest for counts in order.counts), default=0),
            target_tokens=sum(own[number] for own in targets),
            tokens=positions[number][-1].tokens,
            documents=positions[number][-1].documents,
            epochs=positions[number][-1].tokens / (order.tokens or 1),
            val_documents=sum(counts.val_documents for counts in order.counts),
            val_tokens=sum(counts.val_tokens for counts in order.counts),
        )
        for number, (name, order) in enumerate(zip(packable.source_names, orders, strict=True))
    ]
    return Mixture(
        sources=sources,
        phases=phases,
        excluded=sum(survey.excluded for survey in surveys),
        unmatched=sum(survey.unmatched for survey in surveys),
        without_val_by=sum(survey.without_value for survey in surveys),
    )
