"""The sink of a migration. Shards that hold as they are get copied, and are never read."""

from dataclasses import dataclass

import msgspec

from shardsmith.build.sink import Unreadable, WriteTask
from shardsmith.build.stored import StoredUnit
from shardsmith.build.units import Unit
from shardsmith.core.digests import checksum
from shardsmith.dataset.schema import Record, Shard, StoredFile
from shardsmith.dataset.shard_writer import destination
from shardsmith.executors.task import Worker
from shardsmith.formats import FORMATS
from shardsmith.migration.rewriting import NeedsSource
from shardsmith.storage import Location


@dataclass(frozen=True)
class MigrationTask(WriteTask):
    parent: Location
    copies: bool

    def process(self, unit: Unit, worker: Worker) -> list[Record | Unreadable]:
        """Name the files of a group whose sources are needed, and not just the group's first file."""
        outcomes = super().process(unit, worker)
        if isinstance(failure := outcomes[0], Unreadable) and isinstance(failure.cause, NeedsSource):
            return [Unreadable(name, NeedsSource({name: count})) for name, count in failure.cause.documents.items()]
        return outcomes

    def write(self, unit: Unit, worker: Worker) -> Record:
        if not isinstance(unit, StoredUnit):
            record = super().write(unit, worker)
            return msgspec.structs.replace(record, retokenized=record.counts.kept)
        if not self.copies or len(unit.members) < len(unit.stored.record.members):
            return super().write(unit, worker)
        old = unit.stored.record
        record = msgspec.structs.replace(
            old,
            recipe=self.spec.recipe.digest(),
            shards=list(map(self._copy_shard, old.shards)),
            rejects=list(map(self._copy, old.rejects)),
            retokenized=0,
        )
        worker.advance(unit.size, record.counts.tokens)
        return record

    def _copy(self, file: StoredFile) -> StoredFile:
        if file.block_list:
            self._copy(file.block_list)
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
