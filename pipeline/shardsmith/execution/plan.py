"""Decide which units are finished and which are still to do."""

from collections import defaultdict
from dataclasses import dataclass, field, replace

from shardsmith.errors import ConfigError, DataError, some_of
from shardsmith.execution.flow import Flow, Unit
from shardsmith.inputs.columns import ColumnError
from shardsmith.inputs.listing import InputFile
from shardsmith.inputs.reading import tail_digest
from shardsmith.output.schema import Input, Record
from shardsmith.output.store import Store
from shardsmith.storage import Location, Stat, for_each


@dataclass
class Plan:
    finished: list[Record] = field(default_factory=list)
    units: list[Unit] = field(default_factory=list)
    unreadable: dict[str, str] = field(default_factory=dict)
    changed: list[str] = field(default_factory=list)
    """Sources whose shards in the manifest are to be replaced."""
    gone: list[str] = field(default_factory=list)
    """Sources whose shards are to be removed."""
    kept: list[str] = field(default_factory=list)
    """Sources that are gone, and whose shards stay."""


def absent(listed: Input, near: Location, fingerprint: str) -> InputFile:
    """Stands for an input of the manifest that is no longer there."""
    file = InputFile(listed.source, near / listed.source, Stat(0, fingerprint), former_place=listed.place)
    return replace(file, root=listed.root, prefix=listed.prefix)


def missing_inputs(files: list[InputFile], store: Store) -> list[InputFile]:
    present = {file.source for file in files}
    committed = store.manifest.inputs if store.manifest else []
    return [
        replace(absent(old, store.folder, old.fingerprint), root=None) for old in committed if old.source not in present
    ]


def make_plan(files: list[InputFile], store: Store, flow: Flow, prune: bool) -> Plan:
    records = store.records()
    committed = store.manifest.inputs if store.manifest else []
    versions = {file.source: file.fingerprint for file in files}
    with_shards = {record.source for record in records if record.shards} | {old.source for old in committed if old.kept}
    displaced = _displaced(files, committed)
    plan = Plan(
        changed=[
            old.source
            for old in committed
            if old.source in displaced or versions.get(old.source) not in (None, old.fingerprint)
        ],
        gone=sorted(with_shards - versions.keys()),
    )
    if not prune:
        _refuse_losses(displaced, plan.gone, store)
    done: dict[tuple[str, str], dict[int, Record]] = defaultdict(dict)
    for record in records:
        if store.is_whole(record) and record.source not in displaced:
            done[record.source, record.fingerprint][record.part] = record

    pending = []
    for file in files:
        parts = done[file.source, file.fingerprint]
        plan.finished += parts.values()
        if not any(record.parts == len(parts) for record in parts.values()):
            pending.append(file)

    def units_of(file: InputFile) -> list[Unit] | DataError:
        try:
            return [unit for unit in flow.units(file) if unit.index not in done[file.source, file.fingerprint]]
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


def _displaced(files: list[InputFile], committed: list[Input]) -> set[str]:
    """Sources whose name has passed to another file, as opposed to a file that was moved or edited."""
    now = {file.source: file for file in files}
    moved = [(now[old.source], old) for old in committed if old.source in now and now[old.source].place != old.place]
    tails = for_each(tail_digest, (file for file, _ in moved), (file.location for file, _ in moved))
    return {old.source for (_, old), tail in zip(moved, tails, strict=True) if tail != old.tail}


def _refuse_losses(displaced: set[str], gone: list[str], store: Store) -> None:
    """A wrong glob or folder must not cost finished shards."""
    if displaced:
        raise ConfigError(
            f"{store.folder} holds the shards of other files named {some_of(sorted(displaced), 5)}. To add inputs, "
            "list the earlier ones first, in their earlier order. To replace their shards, add --prune."
        )
    if gone:
        raise ConfigError(
            f"{store.folder} holds the shards of {len(gone):,} file(s) that are no longer among the inputs: "
            f"{some_of(gone, 5)}. List those inputs again; or add --prune to remove their shards, "
            "or --keep-missing to keep them, which doubles whatever was only renamed."
        )
