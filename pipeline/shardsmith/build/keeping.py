"""`--keep-missing`: keep the rows of input files that have vanished, even when their group must be redone."""

from dataclasses import dataclass, replace

import msgspec
import numpy as np
import pyarrow.compute as pc

from shardsmith.build.sink import WriteTask
from shardsmith.build.stored import StoredRecord, StoredUnit
from shardsmith.build.units import Unit
from shardsmith.core.ledger import Ledger
from shardsmith.dataset.reader import as_input
from shardsmith.dataset.schema import Input, Record, describe_members, length_histogram, recorded
from shardsmith.dataset.shard_writer import UnitWriter
from shardsmith.dataset.writer import DatasetWriter
from shardsmith.executors.task import Worker
from shardsmith.sources.discovery import InputFile
from shardsmith.storage import Location, Stat


def absent(listed: Input, near: Location, fingerprint: str) -> InputFile:
    """Return a stand-in for an input of the manifest that is no longer there."""
    file = InputFile(listed.source, near / listed.source, Stat(0, fingerprint), former_place=listed.place)
    return as_listed(file, listed, listed.root)


def as_listed(file: InputFile, listed: Input, root: int | None) -> InputFile:
    """Give a file the name that it has in the manifest, and what the manifest says about how it was read."""
    partition = None if listed.partition is msgspec.UNSET else listed.partition
    file = replace(file, split=listed.split or None, table=listed.table or None, partition=partition)
    return replace(file, source=listed.source, root=root, prefix=listed.prefix)


def with_missing_inputs(files: list[InputFile], writer: DatasetWriter) -> list[InputFile]:
    """Add the inputs of the manifest that are no longer listed.

    They come last, except that a file stays in its group if the group's other files are still there and side by side.
    """
    listed = {file.source: place for place, file in enumerate(files)}
    missing = [old for old in (writer.manifest.inputs if writer.manifest else []) if old.source not in listed]
    files = files + [replace(absent(old, writer.folder, old.fingerprint), root=None) for old in missing]
    versions = {file.source: file.fingerprint for file in files}
    in_groups: dict[str, tuple[int, int]] = {}
    for record in writer.records() if missing else ():
        names = [member.source for member in record.members]
        places = [listed[name] for name in names if name in listed]
        is_unchanged = all(versions.get(member.source) == member.fingerprint for member in record.members)
        is_side_by_side = bool(places) and places == list(range(places[0], places[0] + len(places)))
        if is_unchanged and is_side_by_side and in_groups.keys().isdisjoint(names):
            in_groups |= {name: (places[0], number) for number, name in enumerate(names)}
    return sorted(files, key=lambda file: in_groups.get(file.source, (listed.get(file.source, len(files)), 0)))


def vanished_members(record: Record, files: dict[str, InputFile], writer: DatasetWriter) -> dict[str, StoredUnit]:
    """Make a unit for each missing file of a group that must be redone. Its rows exist only in the group's shards."""
    lists = [*map(writer.located, record.shards)], record.rejects, record.repairs
    stored = StoredRecord(record, *([as_input(writer.folder, file) for file in each] for each in lists))
    units: dict[str, StoredUnit] = {}
    for member in record.members:
        if (file := files.get(member.source)) and file.former_place and file.fingerprint == member.fingerprint:
            units[member.source] = StoredUnit.of_member(file, stored, member)
    return units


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
