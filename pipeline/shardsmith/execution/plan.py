"""Decide which units are finished and which are still to do."""

from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from shardsmith.errors import ConfigError, DataError, some_of
from shardsmith.inputs.layout import ColumnError, Part
from shardsmith.inputs.listing import InputFile
from shardsmith.inputs.reading import Layout, probe
from shardsmith.output.schema import Input, Record
from shardsmith.output.store import Store


@dataclass(frozen=True)
class Unit:
    """One part of one file. Its bounds depend on the file and the recipe, never on the workers."""

    file: InputFile
    layout: Layout
    part: Part
    index: int
    of: int


@dataclass
class Plan:
    finished: list[Record] = field(default_factory=list)
    units: list[Unit] = field(default_factory=list)
    unreadable: dict[str, str] = field(default_factory=dict)
    changed: list[str] = field(default_factory=list)
    """Sources whose shards in the manifest are to be replaced."""


def make_plan(files: list[InputFile], store: Store, prune: bool) -> Plan:
    records = store.records()
    committed = store.manifest.inputs if store.manifest else []
    displaced = _displaced(files, committed)
    if not prune:
        _refuse_losses(files, records, committed, displaced, store)
    done: dict[tuple[str, str], dict[int, Record]] = defaultdict(dict)
    for record in records:
        if store.is_whole(record) and record.source not in displaced:
            done[record.source, record.fingerprint][record.part] = record

    versions = {file.source: file.stat.fingerprint for file in files}
    plan = Plan(
        changed=[old.source for old in committed if versions.get(old.source, old.fingerprint) != old.fingerprint]
    )
    pending = []
    for file in files:
        parts = done[file.source, file.stat.fingerprint]
        plan.finished += parts.values()
        if not any(record.parts == len(parts) for record in parts.values()):
            pending.append(file)

    def units_of(file: InputFile) -> list[Unit] | DataError:
        try:
            layout, parts = probe(file, store.recipe.text_column, store.recipe.shard_bytes)
        except DataError as error:
            return error
        finished = done[file.source, file.stat.fingerprint]
        return [Unit(file, layout, part, i, len(parts)) for i, part in enumerate(parts) if i not in finished]

    with ThreadPoolExecutor(max(file.location.parallel_requests for file in files)) as pool:
        probed = list(pool.map(units_of, pending))
    without_text = []
    for file, outcome in zip(pending, probed, strict=True):
        if isinstance(outcome, DataError):
            plan.unreadable[file.source] = str(outcome)
            if isinstance(outcome, ColumnError):
                without_text.append(file)
        else:
            plan.units += outcome
    # Largest first, so that no worker is left alone with a large unit at the end.
    plan.units.sort(key=lambda unit: -unit.part.size)
    # One odd file among good ones is the data's fault. If no file has the column, it is the call's.
    if without_text and not plan.units and not plan.finished:
        raise ConfigError(f"Cannot use {without_text[0].location}: {plan.unreadable[without_text[0].source]}")
    return plan


def _displaced(files: list[InputFile], committed: list[Input]) -> set[str]:
    """Sources whose name has passed to another file, as opposed to a file that was moved or edited."""
    now = {file.source: file for file in files}
    places = {file.place for file in files}
    return {
        old.source
        for old in committed
        if (file := now.get(old.source))
        and file.place != old.place
        and (file.stat.size != old.bytes or old.place in places)
    }


def _refuse_losses(
    files: list[InputFile], records: list[Record], committed: list[Input], displaced: set[str], store: Store
) -> None:
    """A wrong glob or folder must not cost finished shards."""
    if displaced:
        raise ConfigError(
            f"{store.folder} holds the shards of other files named {some_of(sorted(displaced), 5)}. To add inputs, "
            "list the earlier ones first, in their earlier order. To replace their shards, add --prune."
        )
    with_shards = {record.source for record in records if record.shards} | {old.source for old in committed if old.kept}
    if gone := sorted(with_shards - {file.source for file in files}):
        raise ConfigError(
            f"{store.folder} holds the shards of {len(gone):,} file(s) that are no longer among the inputs: "
            f"{some_of(gone, 5)}. List those inputs again, or add --prune to remove their shards."
        )
