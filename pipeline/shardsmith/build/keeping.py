"""`--keep-missing` for groups: keep the rows of files that have vanished from a group that must be redone."""

from dataclasses import dataclass

import msgspec
import numpy as np
import pyarrow.compute as pc

from shardsmith.build.sink import WriteTask
from shardsmith.build.stored import StoredUnit
from shardsmith.build.units import Unit
from shardsmith.core.ledger import Ledger
from shardsmith.dataset.schema import Record, describe_members, length_histogram, recorded
from shardsmith.dataset.shard_writer import UnitWriter
from shardsmith.executors.task import Worker


@dataclass(frozen=True)
class KeepingTask(WriteTask):
    """Copies the rows of a `StoredUnit` from their old shards into shards of their own."""

    def write(self, unit: Unit, worker: Worker) -> Record:
        if not isinstance(unit, StoredUnit):
            return super().write(unit, worker)
        stored, members, ledger = unit.stored, unit.stored_members, Ledger()
        for rejects in unit.read_log(stored.rejects):
            ledger.carry(rejects)
        for repairs in unit.read_log(stored.repairs):
            # The writer enters these two itself.
            ledger.carry_repairs(repairs.filter(~pc.field("repair").isin(["split", "padded"])))
        histogram = length_histogram(np.empty(0, np.int64))
        with UnitWriter(self.output, [member.source for member in members], self.spec, ledger, self.stages) as writer:
            for documents, _ in unit.documents(self.spec.recipe):
                writer.write(documents)
                histogram += length_histogram(documents.lengths)
            writer.finish()
        inputs = describe_members(members)
        if sum(shard.documents for shard in writer.shards) != inputs["counts"].kept:
            raise AssertionError(f"documents of {unit.name} are unaccounted for")
        for shard in writer.shards:
            shard.chat = stored.record.shards[0].chat
        worker.advance(unit.size, inputs["counts"].tokens)
        return msgspec.structs.replace(
            stored.record,
            **inputs,
            **writer.logs,
            shards=writer.shards,
            has_id=writer.spec.has_id,
            length_histogram=recorded(histogram),
            retokenized=0,
            needs_source=0,
        )
