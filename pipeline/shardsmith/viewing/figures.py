"""Compute the figures of a report from the manifest and the records."""

from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate, zip_longest
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardsmith.core.outliers import FEWEST_SHARDS, usual_range
from shardsmith.core.results import total
from shardsmith.dataset.schema import Manifest, Member, Record
from shardsmith.viewing.views import Outlier

# How far the bytes per token of a shard may lie beyond those of the middle 90% of the shards.
_MARGIN = 1.25
# Below this, a ratio says more about a few words than about a shard.
_FEWEST_TOKENS = 200


class Share(NamedTuple):
    """The counts of one source, or the sums of several."""

    name: str
    rows: int
    kept: int
    tokens: int


@dataclass(frozen=True)
class Spread:
    """A measure's value for each shard, or for each sizable file in a shard of several, in the manifest's order."""

    measure: str
    values: NDArray[np.float64]
    """A value is NaN if the records do not give it."""
    median: float
    usual: tuple[float, float] | None
    """The range outside which a shard is an outlier. None if too few shards are large enough to compare."""
    outliers: list[Outlier]
    odd: list[int]
    """The places of the outliers in `values`."""
    subject: str
    """What one value stands for, in words."""


def sources(manifest: Manifest) -> list[Share]:
    """Return the sources, the largest first. If several outputs were packed, a name starts with its output's."""
    paths = [origin.path.split("/") for origin in manifest.origins]
    shared = next((depth for depth, names in enumerate(zip(*paths, strict=False)) if len(set(names)) > 1), 0)
    folders = {root: "/".join([*path[shared:], ""]) for root, path in enumerate(paths) if len(paths) > 1}
    shares = (
        Share(folders.get(each.root or 0, "") + each.source, each.rows, each.kept, each.tokens)
        for each in manifest.inputs
    )
    return sorted(shares, key=lambda share: -share.tokens)


def splits(manifest: Manifest) -> dict[str, tuple[int, int]]:
    """Return the documents and tokens of each split."""
    sums: dict[str, tuple[int, int]] = {}
    for shard in manifest.shards:
        documents, tokens = sums.get(shard.split, (0, 0))
        sums[shard.split] = documents + shard.documents, tokens + shard.tokens
    return sums


def add_up(name: str, shares: list[Share]) -> Share:
    _, *numbers = zip(*shares, strict=True)
    return Share(name, *map(sum, numbers))


def by_folder(shares: list[Share], most: int) -> list[Share]:
    """Group sources by folder, at the deepest level that gives at most `most` groups, or else at least two."""
    groups: dict[str, list[Share]] = {}
    paths = [share.name.split("/")[:-1] for share in shares]
    for depth in range(1, max(map(len, paths)) + 1):
        deeper = defaultdict(list)
        for path, share in zip(paths, shares, strict=True):
            deeper["/".join(path[:depth]) or "."].append(share)
        if len(deeper) > most and len(groups) > 1:
            break
        groups = deeper
    return sorted((add_up(f"{name}/", group) for name, group in groups.items()), key=lambda share: -share.tokens)


def length_histogram(records: list[Record]) -> list[int]:
    return list(map(sum, zip_longest(*(record.length_histogram for record in records), fillvalue=0)))


def worst_sources(records: list[Record]) -> dict[str, tuple[str, int]]:
    """For each reason, return the source with the most such rejects, and their number."""
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    for member in (member for record in records for member in record.members):
        for reason, count in member.counts.rejects.items():
            counts[reason][member.source] += count
    return {reason: sources.most_common(1)[0] for reason, sources in counts.items()}


class _Point(NamedTuple):
    shard: int
    source: str
    documents: int
    tokens: int
    bytes_per_token: float


def _points(records: list[Record]) -> Iterator[_Point]:
    """Text bytes are counted for a whole unit or file, and not at all in packed shards or token rows."""
    first = 0
    for record in records:
        if not record.group:
            for number, shard in enumerate(record.shards, first):
                yield _Point(
                    number,
                    record.source,
                    shard.documents,
                    shard.tokens,
                    record.counts.text_bytes / record.counts.tokens,
                )
        else:
            ends, start = list(accumulate(shard.documents for shard in record.shards)), 0
            # Files that are too small to judge alone are taken together, shard by shard.
            pools: dict[tuple[int, str | None], list[Member]] = defaultdict(list)
            for member in (member for member in record.group if member.counts.kept):
                alone = member.source if member.counts.tokens >= _FEWEST_TOKENS else None
                pools[first + bisect_right(ends, start), alone].append(member)
                start += member.counts.kept
            for (number, _), members in pools.items():
                counts = total(member.counts for member in members)
                yield _Point(number, members[0].source, counts.kept, counts.tokens, counts.text_bytes / counts.tokens)
        first += len(record.shards)


def spread(records: list[Record]) -> Spread:
    points, shards = list(_points(records)), [shard for record in records for shard in record.shards]
    if any(point.bytes_per_token for point in points):
        measure, margin = "bytes per token", _MARGIN
        values = np.array([point.bytes_per_token or np.nan for point in points])
    else:
        measure, margin = "tokens per document", None
        values = np.array([point.tokens / point.documents for point in points])
    subject = "shard" if len(points) == len(shards) else "file or shard"
    known = ~np.isnan(values)
    judged = known & np.array([point.tokens >= _FEWEST_TOKENS for point in points])
    if judged.sum() < FEWEST_SHARDS:
        return Spread(measure, values, float(np.median(values[known])), None, [], [], subject)
    low, median, high = usual_range(measure, values[judged].tolist(), margin)
    odd = np.flatnonzero(judged & ((values < low) | (values > high)))
    odd = odd[np.argsort(-np.abs(np.log(values[odd] / median)), kind="stable")].tolist()
    outliers = [
        Outlier(shards[points[at].shard].path, points[at].shard, points[at].source, float(values[at])) for at in odd
    ]
    return Spread(measure, values, median, (low, high), outliers, odd, subject)
