"""Decide which units are finished and which are still to do."""

from dataclasses import dataclass, field, replace

from shardsmith.build.pipeline import Source, Unit
from shardsmith.core.errors import ConfigError, DataError, some_of
from shardsmith.dataset.budget import Account
from shardsmith.dataset.catalog import Records
from shardsmith.dataset.schema import Input
from shardsmith.dataset.writer import DatasetWriter
from shardsmith.sources.columns import ColumnError
from shardsmith.sources.discovery import InputFile
from shardsmith.sources.reading import tail_digest
from shardsmith.storage import Location, Stat, for_each


@dataclass
class Plan:
    finished: Records
    units: list[Unit] = field(default_factory=list)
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


def missing_inputs(files: list[InputFile], writer: DatasetWriter) -> list[InputFile]:
    present = {file.source for file in files}
    committed = writer.manifest.inputs if writer.manifest else []
    return [
        replace(absent(old, writer.folder, old.fingerprint), root=None)
        for old in committed
        if old.source not in present
    ]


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
    for record in writer.records():
        if old_versions.get(record.source) == record.fingerprint:
            earlier.add(record)
        if (index := order.get(record.source)) is None:
            gone.update([record.source] if record.shards else [])
        elif (
            record.fingerprint == files[index].fingerprint
            and record.source not in displaced
            and not done[index] >> record.part & 1
            and writer.is_whole(record)
        ):
            plan.finished.add(record)
            done[index] |= 1 << record.part
            parts[index] = record.parts
    plan.gone = sorted(gone)
    plan.accepted = {name: earlier.account(name) for name in earlier.by_source}
    if not prune:
        refuse_losses(displaced, plan.gone, writer)
    pending = [file for file, bits, count in zip(files, done, parts, strict=True) if bits.bit_count() != count]

    def units_of(file: InputFile) -> list[Unit] | DataError:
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
