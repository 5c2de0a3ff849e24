"""Decide which units are finished and which are still to do."""

from dataclasses import dataclass, field, replace

from shardsmith.build.source import Source
from shardsmith.build.stored import StoredRecord, StoredUnit
from shardsmith.build.units import Unit
from shardsmith.core.errors import ConfigError, DataError, some_of
from shardsmith.dataset.budget import Account
from shardsmith.dataset.catalog import Records
from shardsmith.dataset.reader import as_input
from shardsmith.dataset.schema import Input, Member, Record
from shardsmith.dataset.writer import DatasetWriter
from shardsmith.sources.columns import ColumnError
from shardsmith.sources.discovery import InputFile
from shardsmith.sources.reading import tail_digest
from shardsmith.storage import Location, Stat, for_each


@dataclass
class Plan:
    finished: Records
    units: list[Unit] = field(default_factory=list)
    """The units to do, before small files are grouped."""
    unreadable: dict[str, str] = field(default_factory=dict)
    changed: list[str] = field(default_factory=list)
    """Sources whose shards in the manifest are to be replaced."""
    gone: list[str] = field(default_factory=list)
    """Sources whose shards are to be removed."""
    kept: list[str] = field(default_factory=list)
    """Sources that are gone, and whose shards stay."""
    accepted: dict[str, Account] = field(default_factory=dict)
    """For each changed source, what became of the version that the manifest lists."""


def absent(listed: Input, near: Location, fingerprint: str) -> InputFile:
    """Stands for an input of the manifest that is no longer there."""
    file = InputFile(listed.source, near / listed.source, Stat(0, fingerprint), former_place=listed.place)
    return replace(file, root=listed.root, prefix=listed.prefix)


def with_missing_inputs(files: list[InputFile], writer: DatasetWriter) -> list[InputFile]:
    """Add the inputs of the manifest that are no longer listed.

    They come last, except that a file stays in its group if the group's other files are still there and side by side.
    """
    order = {file.source: (place, 0) for place, file in enumerate(files)}
    committed = writer.manifest.inputs if writer.manifest else []
    missing = {old.source: old for old in committed if old.source not in order}
    versions = {file.source: file.fingerprint for file in files} | {
        name: old.fingerprint for name, old in missing.items()
    }
    in_place: dict[str, tuple[int, int]] = {}
    for record in writer.records() if missing else ():
        names = [member.source for member in record.members]
        places = [order[name][0] for name in names if name in order]
        is_intact = all(versions.get(member.source) == member.fingerprint for member in record.members)
        if (
            places
            and is_intact
            and places == list(range(places[0], places[0] + len(places)))
            and in_place.keys().isdisjoint(names)
        ):
            in_place |= {name: (places[0], number) for number, name in enumerate(names)}
    files = files + [replace(absent(old, writer.folder, old.fingerprint), root=None) for old in missing.values()]
    return sorted(files, key=lambda file: in_place.get(file.source) or order.get(file.source, (len(files), 0)))


def make_plan(files: list[InputFile], writer: DatasetWriter, source: Source, prune: bool) -> Plan:
    committed = writer.manifest.inputs if writer.manifest else []
    order = {file.source: index for index, file in enumerate(files)}
    displaced = displaced_sources(files, committed)
    plan = Plan(Records(order))
    plan.changed = [
        old.source
        for old in committed
        if old.source in displaced or (old.source in order and files[order[old.source]].fingerprint != old.fingerprint)
    ]
    gone = {old.source for old in committed if old.kept and old.source not in order}
    # For each file, a bit for each finished part; and the number of its parts, once a record has told.
    done, parts = [0] * len(files), [-1] * len(files)
    edited = set(plan.changed) - displaced
    earlier, old_versions = Records(order), {old.source: old.fingerprint for old in committed if old.source in edited}
    seen: set[tuple[str, int]] = set()
    vanished: dict[str, Unit] = {}

    def is_current(member: Member, index: int, part: int) -> bool:
        is_same = order.get(member.source) == index and files[index].fingerprint == member.fingerprint
        return is_same and member.source not in displaced and not done[index] >> part & 1

    for record in writer.records():
        members, first = record.members, order.get(record.source, -1)
        for member in members:
            if old_versions.get(member.source) == member.fingerprint and (member.source, record.part) not in seen:
                seen.add((member.source, record.part))
                earlier.add_member(member)
            if member.source not in order and member.counts.kept:
                gone.add(member.source)
        if all(
            is_current(member, index, record.part) for index, member in enumerate(members, first)
        ) and writer.is_whole(record):
            plan.finished.add(record)
            for index in range(first, first + len(members)):
                done[index] |= 1 << record.part
                parts[index] = record.parts
        elif record.group and writer.is_whole(record):
            vanished |= _vanished_members(
                record, {m.source: files[order[m.source]] for m in members if m.source in order}, writer
            )
    plan.gone = sorted(gone)
    plan.accepted = {name: earlier.account(name) for name in earlier.by_source}
    if not prune:
        refuse_losses(displaced, plan.gone, writer)
    pending = [file for file, bits, count in zip(files, done, parts, strict=True) if bits.bit_count() != count]

    def units_of(file: InputFile) -> list[Unit] | DataError:
        if file.source in vanished:
            return [vanished[file.source]]
        try:
            return [unit for unit in source.units(file) if not done[order[file.source]] >> unit.index & 1]
        except DataError as error:
            return error

    probed = for_each(units_of, pending, (file.location for file in pending))
    without_text = []
    for file, outcome in zip(pending, probed, strict=True):
        if isinstance(outcome, DataError):
            plan.unreadable[file.source] = str(outcome)
            if isinstance(outcome, ColumnError):
                without_text.append(file)
        else:
            plan.units += outcome
    # One odd file among good ones is the data's fault. If no file has the column, it is the call's.
    if without_text and not plan.units and not plan.finished:
        raise ConfigError(f"Cannot use {without_text[0].location}: {plan.unreadable[without_text[0].source]}")
    for file in without_text:
        plan.unreadable[file.source] += " As the other files do not match, that takes an output of its own."
    return plan


def _vanished_members(record: Record, files: dict[str, InputFile], writer: DatasetWriter) -> dict[str, Unit]:
    """Make a unit for each kept file of a group that must be redone. Its rows exist only in the group's shards."""
    members = [
        m
        for m in record.members
        if (file := files.get(m.source)) and file.former_place and file.fingerprint == m.fingerprint
    ]
    if not members:
        return {}
    lists = [*map(writer.located, record.shards)], record.rejects, record.repairs
    stored = StoredRecord(record, *([as_input(writer.folder, file) for file in each] for each in lists))
    return {member.source: StoredUnit.of_member(files[member.source], stored, member) for member in members}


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
