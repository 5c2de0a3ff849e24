"""Decide which units are finished and which are still to do."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from shardsmith.build.keeping import vanished_members
from shardsmith.build.snapshots import left_tables
from shardsmith.build.source import Source
from shardsmith.build.stored import StoredUnit
from shardsmith.build.units import Unit
from shardsmith.core.errors import ConfigError, DataError, some_of
from shardsmith.dataset.budget import Account
from shardsmith.dataset.catalog import Records, accounts_of
from shardsmith.dataset.schema import Input, Member, Record
from shardsmith.dataset.writer import DatasetWriter
from shardsmith.sources.columns import ColumnError
from shardsmith.sources.delta import Snapshot
from shardsmith.sources.discovery import InputFile
from shardsmith.sources.named_columns import WhereError
from shardsmith.sources.reading import tail_digest
from shardsmith.storage import for_each


@dataclass
class Plan:
    finished: Records
    units: list[Unit] = field(default_factory=list)
    """The units to do, before small files are grouped."""
    unreadable: dict[str, str] = field(default_factory=dict)
    unchanged: set[str] = field(default_factory=set)
    """Sources that the manifest lists as they are now. They are done again only with their group."""
    changed: list[str] = field(default_factory=list)
    """Sources whose shards in the manifest are to be replaced."""
    gone: list[str] = field(default_factory=list)
    """Sources whose shards are to be removed."""
    kept: list[str] = field(default_factory=list)
    """Sources that are gone, and whose shards stay."""
    accepted: dict[str, Account] = field(default_factory=dict)
    """For each changed source, what became of the version that the manifest lists."""


class _Progress:
    """Which parts of each input file have a record."""

    def __init__(self, files: list[InputFile], displaced: set[str]) -> None:
        self.order = {file.source: index for index, file in enumerate(files)}
        self._files, self._displaced = files, displaced
        # For each file: a bit for each finished part, and the number of its parts once a record has told.
        self._done, self._parts = [0] * len(files), [-1] * len(files)

    def is_done(self, source: str, part: int) -> bool:
        return bool(self._done[self.order[source]] >> part & 1)

    def needs(self, record: Record) -> bool:
        """Return whether a record's files are inputs as they were, are still side by side, and have no record yet."""
        for index, member in enumerate(record.members, self.order.get(record.source, -1)):
            if self.order.get(member.source) != index or self._files[index].fingerprint != member.fingerprint:
                return False
            if member.source in self._displaced or self.is_done(member.source, record.part):
                return False
        return True

    def add(self, record: Record) -> None:
        for member in record.members:
            self._done[self.order[member.source]] |= 1 << record.part
            self._parts[self.order[member.source]] = record.parts

    def pending(self) -> list[InputFile]:
        files = zip(self._files, self._done, self._parts, strict=True)
        return [file for file, done, parts in files if done.bit_count() != parts]


def make_plan(
    files: list[InputFile], writer: DatasetWriter, source: Source, prune: bool, snapshots: Sequence[Snapshot] = ()
) -> Plan:
    committed = writer.manifest.inputs if writer.manifest else []
    now, displaced = {file.source: file for file in files}, displaced_sources(files, committed)
    progress = _Progress(files, displaced)
    plan = Plan(Records(progress.order))
    edited = {
        old.source: old.fingerprint
        for old in committed
        if old.source in now and old.source not in displaced and now[old.source].fingerprint != old.fingerprint
    }
    plan.changed = [old.source for old in committed if old.source in displaced or old.source in edited]
    plan.unchanged = {old.source for old in committed}.difference(plan.changed)
    gone = {old.source for old in committed if old.kept and old.source not in now}
    old_versions: dict[tuple[str, int], Member] = {}
    vanished: dict[str, StoredUnit] = {}
    for record in writer.records():
        for member in record.members:
            if edited.get(member.source) == member.fingerprint:
                old_versions[member.source, record.part] = member
            if member.source not in now and member.counts.kept:
                gone.add(member.source)
        if progress.needs(record) and writer.is_whole(record):
            plan.finished.add(record)
            progress.add(record)
        elif record.group and writer.is_whole(record):
            vanished |= vanished_members(record, now, writer)
    plan.gone, plan.accepted = sorted(gone), accounts_of(old_versions.values())
    if not prune:
        left = left_tables(plan.gone, writer.manifest, snapshots)
        refuse_losses(displaced, [name for name in plan.gone if name not in left], writer)

    def units_of(file: InputFile) -> list[Unit] | DataError:
        if file.source in vanished:
            return [vanished[file.source]]
        try:
            return [unit for unit in source.units(file) if not progress.is_done(file.source, unit.index)]
        except DataError as error:
            return error

    pending = progress.pending()
    probed = for_each(units_of, pending, (file.location for file in pending))
    without_text = []
    for file, outcome in zip(pending, probed, strict=True):
        if isinstance(outcome, DataError):
            plan.unreadable[file.source] = str(outcome)
            if isinstance(outcome, WhereError):
                raise ConfigError(f"Cannot use {file.location}: {outcome}")
            if isinstance(outcome, ColumnError):
                without_text.append(file)
        else:
            plan.units += outcome
    # Rows that are copied keep their masks, so they bind the output as those of a finished unit do.
    for unit in (vanished[file.source] for file in pending if file.source in vanished):
        plan.finished.add_masking(unit.stored.record)
    # One odd file among good ones is the data's fault. If no file has the column, it is the call's.
    if without_text and not plan.units and not plan.finished:
        raise ConfigError(f"Cannot use {without_text[0].location}: {plan.unreadable[without_text[0].source]}")
    for file in without_text:
        plan.unreadable[file.source] += " As the other files do not match, that takes an output of its own."
    return plan


def displaced_sources(files: list[InputFile], committed: list[Input]) -> set[str]:
    """Sources whose name has passed to another file, as opposed to a file that was moved or edited."""
    now = {file.source: file for file in files}
    moved = [(now[old.source], old) for old in committed if old.source in now and now[old.source].place != old.place]
    tails = for_each(tail_digest, (file for file, _ in moved), (file.location for file, _ in moved))
    return {old.source for (_, old), tail in zip(moved, tails, strict=True) if tail != old.tail}


def refuse_losses(displaced: set[str], gone: list[str], writer: DatasetWriter) -> None:
    """Refuse a run that would remove or replace finished shards, as a wrong glob or folder would."""
    if displaced:
        raise ConfigError(
            f"{writer.folder} holds the shards of other files named {some_of(sorted(displaced), 5)}. To add inputs, "
            "list the earlier ones first, in their earlier order. To replace their shards, add --prune."
        )
    if gone:
        raise ConfigError(
            f"{writer.folder} holds the shards of {len(gone):,} file(s) that are no longer among the inputs: "
            f"{some_of(gone, 5)}. List those inputs again; or add --prune to remove their shards, "
            "or --keep-missing to keep them, which doubles whatever was only renamed."
        )
