"""The work on one unit of a migration. What holds as it is gets copied, and never read."""

from dataclasses import dataclass, replace

import msgspec

from shardsmith.build.pipeline import Flow, Unit
from shardsmith.build.unit_task import Job, Unreadable
from shardsmith.core.digests import checksum
from shardsmith.dataset.schema import Record, Shard, StoredFile
from shardsmith.dataset.shard_writer import destination, publish_record
from shardsmith.executors.task import Worker
from shardsmith.formats import FORMATS
from shardsmith.formats.base import ShardSpec
from shardsmith.migration.rewriting import EarlierUnit, MigrationFlow
from shardsmith.storage import Location


@dataclass(frozen=True)
class MigrationJob(Job):
    parent: Location
    copies: bool

    def process(self, unit: Unit, worker: Worker) -> Record | Unreadable:
        if not (self.copies and isinstance(unit, EarlierUnit)):
            return super().process(unit, worker)
        old = unit.earlier.record
        record = msgspec.structs.replace(
            old,
            recipe=self.spec.recipe.digest(),
            shards=list(map(self._copy_shard, old.shards)),
            rejects=list(map(self._copy, old.rejects)),
            retokenized=0,
        )
        publish_record(self.output, record)
        worker.advance(unit.part.size, record.counts.tokens)
        return record

    def _copy(self, file: StoredFile) -> StoredFile:
        destination(self.output, file.path, self.stages).copy_from(self.parent / file.path)
        return file

    def _copy_shard(self, shard: Shard) -> Shard:
        sides, makers = [], FORMATS[self.spec.recipe.format].tokenizer_files
        for side in shard.side_files:
            if suffix := next(filter(side.path.endswith, makers), None):
                data = makers[suffix](self.spec, shard.tokens)
                destination(self.output, side.path, self.stages).write(data)
                sides.append(StoredFile(path=side.path, bytes=len(data), checksum=checksum([data])))
            else:
                sides.append(self._copy(side))
        self._copy(shard)
        return msgspec.structs.replace(shard, side_files=sides)


def migration_job(parent: Location, flow: Flow, output: Location, spec: ShardSpec) -> Job:
    assert isinstance(flow, MigrationFlow)
    copies = flow.judgement.holds and not flow.judgement.change.decodes_otherwise
    # Each unit carries its own part of the old output.
    return MigrationJob(replace(flow, earlier={}), output, spec, parent, copies)
