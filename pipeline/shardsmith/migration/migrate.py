"""`migrate`: the verdict on a tokenizer change, and the output that a fresh run with the new tokenizer would write."""

import time
from collections import defaultdict
from dataclasses import replace

import attrs
import msgspec

from shardsmith.build.file_job import FileJob, write_files
from shardsmith.build.inputs import list_sources
from shardsmith.build.keeping import absent, as_listed
from shardsmith.build.plan import displaced_sources
from shardsmith.build.stored import StoredRecord, StoredUnit
from shardsmith.config.commands import MigrateConfig, RepairConfig, RunConfig
from shardsmith.core.errors import ConfigError, DataError, some_of
from shardsmith.core.results import Comparison, Migration, Result
from shardsmith.dataset.catalog import accounts_of
from shardsmith.dataset.reader import DatasetReader, is_output, overlap
from shardsmith.dataset.schema import MANIFEST, TOKENIZER, Input, Manifest, Member, Parent
from shardsmith.dataset.writer import DatasetWriter
from shardsmith.executors.selection import Executors
from shardsmith.formats.base import ShardSpec
from shardsmith.migration.converting import conversion_pipeline
from shardsmith.migration.copying import MigrationTask
from shardsmith.migration.migration_plan import MigrationPlan
from shardsmith.migration.rewriting import MigrationSource, NeedsSource
from shardsmith.migration.verdict import Judgement
from shardsmith.sources.discovery import InputFile
from shardsmith.storage import Location
from shardsmith.tokenizer.files.fetching import read_folder
from shardsmith.tokenizer.frozen import load_frozen

# Such an input counts as changed, so that a run does it again once the source is back.
_WITHOUT_SOURCE = " migrated without it"
# Each piece of a divided group reads the group's whole shard, and makes a shard of its own.
_MOST_GAPS = 4


class _MigrationJob(FileJob):
    old_folder: Location
    source: MigrationSource
    """The source without the old units, since each unit carries its own part of the old output to its worker."""

    def make_task(self, spec: ShardSpec) -> MigrationTask:
        judgement, pipeline = self.source.judgement, replace(self.pipeline, source=self.source)
        return MigrationTask(
            pipeline, self.writer.folder, spec, self.old_folder, judgement.may_copy, stages=self.writer.has_manifest
        )


def migrate(config: MigrateConfig) -> Comparison | Migration:
    started = time.monotonic()
    folder = Location.of(config.inputs[0], config.output_storage_options)
    advice = "For other tools' shards, use `shardsmith repair INPUT -o OUTPUT -t NEW --from-tokenizer OLD`."
    if len(config.inputs) > 1:
        raise ConfigError(f"`migrate` takes one output of shardsmith at a time. {advice}")
    old = DatasetReader(folder, advice)
    if config.output:
        old.refuse_packed("migrate -o")
    plan = MigrationPlan(old, load_frozen(old), config)
    comparison = plan.comparison(with_estimate=not (config.output or old.head.recipe.packing))
    if not config.output:
        comparison.seconds = round(time.monotonic() - started, 3)
        return comparison

    output = Location.of_output(config.output, config.output_storage_options)
    if overlap(folder, output):
        raise ConfigError(f"The new output must lie outside {folder}, which stays as it is. Choose another folder.")
    if is_output(output) and (output / MANIFEST).files():
        there = DatasetReader(output).head.parent
        if not (there and there.path == str(folder)):
            raise ConfigError(f"{output} already holds another output. Choose a new folder.")
    parent = Parent(
        path=str(folder), manifest=old.checksum, tokenizer=old.manifest.tokenizer, verdict=comparison.verdict
    )
    # The old run settled every doubt about its inputs.
    settled = attrs.evolve(plan.config, allow_duplicates=True, split="all")
    if old.manifest.recipe.token_rows:
        # It was made from ids, so those are all that there is.
        repair = RepairConfig.take_from(
            settled,
            from_tokenizer=config.inputs[0],
            input_storage_options=config.output_storage_options,
            accept_decoded=config.accept_decoded,
            # Its rows have met the condition already, and may lack the columns for it.
            where=None,
        )
        # By its URL alone, the old tokenizer would be fetched without the storage options.
        old_files = read_folder(folder / TOKENIZER)
        result = write_files(
            repair, lambda config, _, metadata: conversion_pipeline(config, metadata, old_files), parent
        )
        return _report(result, comparison, 0, [], [])

    sources = attrs.evolve(settled, inputs=config.source or old.manifest.asked.inputs)
    files, earlier, changed, missing = _inputs(old, sources, bool(config.source), output, plan.source.judgement)
    if missing and plan.source.judgement.redo_template:
        raise DataError(
            "The text template has other special tokens under the new tokenizer, and only the sources show which text "
            f"came from it. These are not there: {some_of(missing, 5)}. Name their place with --source."
        )
    pipeline = replace(plan.pipeline, source=replace(plan.source, earlier=_reusable(earlier, plan.source.judgement)))
    executors = Executors(config, config.inputs, config.output)
    accepted = accounts_of(unit.member for units in earlier.values() for unit in units)
    job = _MigrationJob(sources, pipeline, files, executors, started, "Migrating", [], parent, accepted)
    job.old_folder, job.source, job.tables = folder, plan.source, old.manifest.tables or []
    try:
        result = job.run()
    except DataError as error:
        lost = sum(sum(each.cause.documents.values()) for each in job.failures if isinstance(each.cause, NeedsSource))
        if lost:
            error.args = (
                f"{lost:,} document(s) need their source, as their ids do not give back the original text, and it is "
                f"not there: {some_of(sorted({failure.source for failure in job.failures}), 5)}. Name its place with "
                "--source. Or add --accept-decoded, to encode such text as it was normalized "
                "and reject such conversations.",
            )
        if isinstance(error.result, Result):
            error.result = _report(error.result, comparison, lost, changed, missing)
        raise
    return _report(result, comparison, sum(record.needs_source for record in job.records), changed, missing)


def _reusable(earlier: dict[str, list[StoredUnit]], judgement: Judgement) -> dict[str, list[StoredUnit]]:
    """Leave out the sources that are better tokenized anew.

    That is so if none of their ids can be kept, or if many other files of their group have changed. A group that lacks
    many of its sources stays whole, since the missing ones would divide it too.
    """
    by_record = defaultdict[int, list[StoredUnit]](list)
    for first, *_ in earlier.values():
        by_record[id(first.stored)].append(first)
    anew: set[str] = set()
    for units in by_record.values():
        record, present = units[0].stored.record, [unit.file.source for unit in units if not unit.file.former_place]
        keeps_no_ids = judgement.change.everything or (record.chat is not None and judgement.redo_chat)
        changed, missing = len(record.members) - len(units), len(units) - len(present)
        if changed > _MOST_GAPS or (keeps_no_ids and not judgement.may_copy and missing <= _MOST_GAPS):
            anew.update(present)
    return {source: units for source, units in earlier.items() if source not in anew}


def _inputs(
    old: DatasetReader, config: RunConfig, was_named: bool, output: Location, judgement: Judgement
) -> tuple[list[InputFile], dict[str, list[StoredUnit]], list[str], list[str]]:
    """Return the old run's input files, their old units, and the names of the changed and of the missing sources."""
    present = _present(old.manifest, config, was_named, output)
    if displaced := displaced_sources(list(present.values()), old.manifest.inputs):
        raise ConfigError(
            f"These are not the files that {old.folder} was made from, though they have their names: "
            f"{some_of((str(present[source].location) for source in sorted(displaced)), 5)}. Give --source the place "
            "of the original inputs. To take in other documents, migrate first, then repeat `run` with --prune."
        )
    records = _stored_members(old)
    files, earlier, changed, missing = [], {}, [], []
    for listed in old.manifest.inputs:
        own, file = records.get((listed.source, listed.fingerprint), []), present.get(listed.source)
        if file and file.fingerprint != listed.fingerprint:
            if file.fingerprint != listed.fingerprint.removesuffix(_WITHOUT_SOURCE):
                changed.append(listed.source)
            files.append(file)
            continue
        if not own or len(own) != own[0][0].record.parts:
            raise DataError(f"{old.folder} has lost a record of {listed.source}. Run the command that made it again.")
        if file is None:
            missing.append(listed.source)
            may_differ = any(m.counts.normalized or m.counts.rejected or stored.record.chat for stored, m in own)
            file = _absent(listed, old.folder, may_differ and not judgement.holds)
        earlier[listed.source] = [StoredUnit.of_member(file, stored, member) for stored, member in own]
        files.append(file)
    return files, earlier, changed, missing


def _stored_members(old: DatasetReader) -> dict[tuple[str, str], list[tuple[StoredRecord, Member]]]:
    """For each source and fingerprint, find the units of the manifest that hold its parts, in order."""
    manifest, found = old.manifest, defaultdict[tuple[str, str], list[tuple[StoredRecord, Member]]](list)
    listed = {file.path for file in (*manifest.shard_files, *manifest.block_lists, *manifest.rejects)}
    for record in sorted(DatasetWriter(old.folder, manifest.recipe).records(), key=lambda record: record.part):
        # A later run that did not complete may have left records too.
        if all(file.path in listed for file in record.files):
            old.require(record.files)
            stored = StoredRecord(record, list(map(old.input, record.shards)), list(map(old.input, record.rejects)), [])
            for member in record.members:
                if len(parts := found[member.source, member.fingerprint]) == record.part:
                    parts.append((stored, member))
    return found


def _present(old: Manifest, config: RunConfig, was_named: bool, output: Location) -> dict[str, InputFile]:
    """Find the source files that still exist. Each input is listed alone, since other inputs affect a file's name."""
    places, earlier = config.inputs, old.asked.inputs
    if len(places) != len(earlier) and (len(places) > 1 or any(listed.prefix for listed in old.inputs)):
        raise ConfigError(
            f"The old run had {len(earlier):,} input(s): {some_of(earlier, 5)}. "
            "Give --source the place of each of them, in that order."
        )
    listings = []
    for url in places:
        try:
            listings.append(
                {
                    file.source: file
                    for file in list_sources(attrs.evolve(config, inputs=url), output, False, skips_bystanders=False)[0]
                }
            )
        except ConfigError:
            if was_named and url not in earlier:
                raise
            listings.append({})
    found = {}
    for listed in old.inputs:
        if listed.root is None:
            continue
        root = min(listed.root, len(places) - 1)
        if file := listings[root].get(listed.source.removeprefix(listed.prefix)):
            found[listed.source] = as_listed(file, listed, root)
    return found


def _absent(listed: Input, near: Location, may_differ: bool) -> InputFile:
    fingerprint = (
        listed.fingerprint.removesuffix(_WITHOUT_SOURCE) + _WITHOUT_SOURCE if may_differ else listed.fingerprint
    )
    return absent(listed, near, fingerprint)


def _report(result: Result, comparison: Comparison, lost: int, changed: list[str], missing: list[str]) -> Migration:
    if changed:
        result.notes.append(
            f"Sources that have changed since the old run, and were tokenized anew: {some_of(changed, 3)}"
        )
    if missing and not comparison.holds:
        result.notes.append(f"Sources that are not there, so their rejects were not tried again: {some_of(missing, 3)}")
    if lost and result.complete:
        result.notes.append(
            f"{lost:,} document(s) lacked their source: text is marked as not exact, conversations are rejected"
        )
    return Migration(
        **msgspec.structs.asdict(result),
        verdict=comparison.verdict,
        changes=comparison.changes,
        parent=comparison.path,
        needs_source=lost,
        changed_sources=changed,
        missing_sources=missing,
    )
