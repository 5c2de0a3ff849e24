"""Find the shards that hold the same documents as another shard, so that a trainer would read them twice."""

import posixpath
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass

from shardsmith.audit.inspection import ShardStats
from shardsmith.build.pipeline import Pipeline, PipelineTask
from shardsmith.build.units import Unit
from shardsmith.core.errors import DataError
from shardsmith.core.ledger import Ledger
from shardsmith.core.results import Finding
from shardsmith.dataset.document_hashes import hash_documents
from shardsmith.executors.selection import Executors
from shardsmith.executors.task import Worker


@dataclass(frozen=True)
class _HashTask(PipelineTask[tuple[str, int | None]]):
    """Returns a unit's source and the sum of its documents' hashes. The sum is None if the unit cannot be read."""

    pipeline: Pipeline

    def process(self, unit: Unit, worker: Worker) -> tuple[str, int | None]:
        total = 0
        try:
            for _, batch, _ in self.pipeline.run(unit, Ledger(), worker):
                total += sum(hash_documents(batch, []).tolist())
        except DataError:
            return unit.file.source, None
        return unit.file.source, total


def find_copies(
    shards: Mapping[str, tuple[Unit, ShardStats]], units: list[Unit], pipeline: Pipeline, executors: Executors
) -> Iterator[Finding]:
    """Yield a finding for each copy. Only shards whose outlines agree are read a second time, to compare every id."""
    yield from _find_merged(shards)
    alike: dict[Hashable, list[str]] = defaultdict(list)
    for source, (_, stats) in shards.items():
        # Files of one document each repeat as documents do, and that is no fault of the folder.
        if stats.counts["kept"] > 1 and not stats.error:
            alike[stats.counts["kept"], stats.outline].append(source)
    suspects = {source for group in alike.values() if _may_be_copies(group, shards) for source in group}
    if not suspects:
        return
    sums: dict[str, list[int | None]] = defaultdict(list)
    for source, total in executors.run(
        "Comparing", _HashTask(pipeline), [u for u in units if u.file.source in suspects]
    ):
        sums[source].append(total)
    originals: dict[int, str] = {}
    for source in shards:
        if source not in suspects or None in sums[source]:
            continue
        original = originals.setdefault(sum(filter(None, sums[source])), source)
        if _may_be_copies([original, source], shards):
            count = shards[source][1].counts["kept"]
            yield Finding(
                kind="duplicate_shard",
                shard=source,
                count=count,
                cause=f"it holds the same {count:,} documents as {original}, so a trainer would read them twice",
                remedy="Remove one of the two. If the repeat is intended, add --allow-duplicates.",
            )


def _find_merged(shards: Mapping[str, tuple[Unit, ShardStats]]) -> Iterator[Finding]:
    """Find a shard that holds all the others. An outline is a sum over documents, so the outlines then add up."""
    stats = {source: each for source, (unit, each) in shards.items() if each.counts["kept"] and not unit.file.checksums}
    if len(stats) < 3:
        return
    merged = max(stats, key=lambda source: stats[source].counts["kept"])
    count, parts = stats[merged].counts["kept"], [each for source, each in stats.items() if source != merged]
    outline = sum(part.outline for part in parts) % (1 << 64)
    if count == sum(part.counts["kept"] for part in parts) and outline == stats[merged].outline:
        yield Finding(
            kind="duplicate_shard",
            shard=merged,
            count=count,
            cause=f"it holds the same {count:,} documents as the other {len(parts):,} shards together, "
            "so a trainer would read them twice",
            remedy="Remove it or its parts. If the repeat is intended, add --allow-duplicates.",
        )


def _may_be_copies(sources: list[str], shards: Mapping[str, tuple[Unit, ShardStats]]) -> bool:
    """Return False for the shards of one output of ours, whose inputs were compared when it was written."""
    files = [shards[source][0].file for source in sources]
    return len({posixpath.dirname(f.location.path) if f.checksums else f.source for f in files}) > 1
