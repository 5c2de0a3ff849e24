"""The job of `run`, `repair` and `migrate`: send input files through a pipeline, into shards."""

import itertools
import time
from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import dataclass, field
from typing import TypeVar

import attrs
import msgspec
import pyarrow as pa

from shardsmith.build.conversations import with_chat
from shardsmith.build.estimate import estimate
from shardsmith.build.input_copies import refuse_copies
from shardsmith.build.inputs import choose_sources, skip_non_token_files, with_member_columns
from shardsmith.build.job import Job, run_job
from shardsmith.build.keeping import KeepingTask, with_missing_inputs
from shardsmith.build.kept_columns import columns_note, kept_from_files
from shardsmith.build.manifest import build_manifest, refuse_rejects, refuse_unreadable
from shardsmith.build.pipeline import Pipeline
from shardsmith.build.plan import Plan, make_plan
from shardsmith.build.sink import Unreadable, WriteTask
from shardsmith.build.snapshots import describe
from shardsmith.build.stored import StoredUnit
from shardsmith.build.templating import template_notes
from shardsmith.build.units import default_shard_bytes, group_neighbours
from shardsmith.config.commands import RepairConfig, WriteConfig
from shardsmith.core.columns import TAR_MEMBER
from shardsmith.core.errors import ConfigError, DataError, some_of
from shardsmith.core.recipe import Recipe
from shardsmith.core.results import Result, total
from shardsmith.dataset.budget import Account
from shardsmith.dataset.catalog import explain_scratch_errors
from shardsmith.dataset.schema import RECIPE_FILE, Manifest, Parent, Record, Table, UserOverrides
from shardsmith.dataset.writer import DatasetWriter, lasting_size
from shardsmith.executors.selection import Executors
from shardsmith.formats import FORMATS
from shardsmith.formats.base import ShardSpec
from shardsmith.sources.bystanders import may_hold_text
from shardsmith.sources.delta import Snapshot
from shardsmith.sources.discovery import InputFile
from shardsmith.sources.kinds import TAR
from shardsmith.sources.splits import held_out_sources
from shardsmith.storage import Location

_Config = TypeVar("_Config", bound=WriteConfig)


def write_files(
    config: _Config,
    make_pipeline: Callable[[_Config, list[InputFile], pa.Schema], Pipeline],
    parent: Parent | None = None,
) -> Result:
    """List the inputs, make the pipeline for those files and their kept columns, and run it."""
    started, of_tokens = time.monotonic(), isinstance(config, RepairConfig)
    output = Location.of_output(config.output, config.output_storage_options)
    files, ignored, snapshots = choose_sources(config, output, of_tokens)
    executors = Executors(config, config.inputs, config.output)
    if config.shard_bytes is None:
        default = default_shard_bytes(sum(file.stat.size for file in files))
        config = attrs.evolve(config, shard_bytes=lasting_size(output, lambda recipe: recipe.shard_bytes, default))
    with executors.ray as ray:
        # A first run surely has work, so Ray can start while the tokenizer loads.
        if config.executor == "ray" and not (ray.address or config.dry_run) and (output / RECIPE_FILE).read() is None:
            ray.start()
        kept = config.keep_columns if of_tokens else with_member_columns(config.keep_columns, files, output)
        pipeline = make_pipeline(config, files, kept_from_files(kept, config, files, output))
        files, others = skip_non_token_files(files, pipeline.source.options)
        verb = "Repairing" if of_tokens else "Tokenizing"
        job = FileJob(config, pipeline, files, executors, started, verb, ignored + others, parent)
        job.snapshots, job.tables = snapshots, describe(snapshots)
        return job.run()


@dataclass
class FileJob(Job):
    """Resumes where the records say, and sends the other units through the pipeline."""

    config: WriteConfig
    pipeline: Pipeline
    files: list[InputFile]
    executors: Executors
    started: float
    verb: str
    """What the progress bar calls the work."""
    ignored: list[str] = field(default_factory=list)
    parent: Parent | None = None
    accepted: Mapping[str, Account] = field(default_factory=dict)
    """What became of each source in the output that is migrated. That much is no new loss."""
    failures: list[Unreadable] = field(default_factory=list)
    snapshots: list[Snapshot] = field(default_factory=list)
    """The Delta tables among the inputs."""
    tables: list[Table] = field(default_factory=list)
    """What the manifest is to say about tables. A migration repeats what the old one says."""

    @explain_scratch_errors()
    def run(self) -> Result:
        output = Location.of_output(self.config.output, self.config.output_storage_options)
        self.writer = DatasetWriter(output, self.pipeline.recipe, single_writer=self.config.single_writer)
        if not self.config.dry_run:
            run_job(self)
            self.result.complete = True
            self.result.notes += self.writer.notes
        else:
            has_work = self.plan()
            self.result.estimate = estimate(self.task, self._units)
            self.accept(with_budget=not has_work)
        return self._count()

    def plan(self) -> bool:
        config, writer, source = self.config, self.writer, self.pipeline.source
        listed = {file.source for file in self.files}
        if config.keep_missing:
            self.files = with_missing_inputs(self.files, writer)
        plan = self._plan = make_plan(self.files, writer, source, config.prune, self.snapshots)
        plan.kept, self.records = [file.source for file in self.files if file.source not in listed], plan.finished
        source.check([unit for unit in plan.units if not isinstance(unit, StoredUnit)])
        if not config.allow_duplicates:
            refuse_copies(self.files, plan, source.options)
        self.pipeline, chat = with_chat(self.pipeline, plan, config, writer.folder)
        encoder, recipe = self.pipeline.encoder, self.pipeline.recipe
        self.tokenizer_files = encoder.spec.files | (chat.files if chat else {})
        self.task = self.make_task(ShardSpec(recipe, encoder.spec.name, _is_masked(plan, recipe, writer.folder)))
        order = {file.source: place for place, file in enumerate(self.files)}
        self._units = list(
            group_neighbours(((order[unit.file.source], unit) for unit in plan.units), recipe.shard_bytes)
        )
        self.result = self._describe_plan()
        plan.units.clear()
        if not config.dry_run:
            self.executors.check(self._units)
        return bool(self._units)

    def make_task(self, spec: ShardSpec) -> WriteTask:
        return KeepingTask(self.pipeline, self.writer.folder, spec, stages=self.writer.has_manifest)

    def execute(self) -> None:
        plan, isolate = self._plan, self.writer.was_cut_short
        with closing(self.executors.stream(self.verb, self.task, self._units, isolate=isolate)) as outcomes:
            for outcome in itertools.chain.from_iterable(outcomes):
                if isinstance(outcome, Record):
                    plan.finished.add(outcome)
                else:
                    self.failures.append(outcome)
                    plan.unreadable[outcome.source] = str(outcome.cause)
        # Free the units before building the manifest, since both can be large.
        self._units.clear()

    def accept(self, with_budget: bool = True) -> None:
        try:
            refuse_unreadable(self._plan.unreadable)
            if with_budget:
                refuse_rejects(self._plan.finished, self.writer, {**self.accepted, **self._plan.accepted}, self.config)
        except DataError as error:
            error.result = self._count()
            raise

    def manifest(self) -> Manifest:
        config, pipeline, last = self.config, self.pipeline, self.writer.manifest
        paths = [str(Location.of(url, config.input_storage_options)) for url in config.inputs]
        paths = [path.encode(errors="surrogateescape").decode(errors="replace") for path in paths]
        asked = attrs.asdict(config, recurse=False) | {"inputs": paths, "own_template": bool(config.chat_template)}
        overrides, parent = msgspec.convert(asked, UserOverrides), self.parent or (last.parent if last else None)
        records = self._plan.finished
        return build_manifest(self.files, records, pipeline.recipe, pipeline.encoder, overrides, parent, self.tables)

    def _describe_plan(self) -> Result:
        """Make a result of what is known before the work."""
        plan, spec, recipe = self._plan, self.pipeline.encoder.spec, self.pipeline.recipe
        read = plan.finished.read | {(unit.layout.kind, unit.layout.columns.text) for unit in plan.units}
        lists = {
            "Changed inputs, whose shards are replaced": plan.changed,
            "Missing inputs, whose shards are kept": plan.kept,
            "Pruned inputs, whose shards are removed": plan.gone,
        }
        notes = [f"{heading}: {some_of(names, 3)}" for heading, names in lists.items() if names]
        notes += [f"The Delta table {table.path} was read at version {table.version}" for table in self.tables]
        notes += columns_note(name for unit in plan.units for name in unit.layout.columns.unused)
        notes += template_notes(self.pipeline.encoder, recipe)
        if self.config.split is None and 0 < len(held_out := held_out_sources(self.files)) < len(self.files):
            notes.append(f"These look held out, and --split train would leave them out: {some_of(held_out, 3)}")
        if recipe.token_rows is None and TAR in dict(read) and TAR_MEMBER not in recipe.metadata.names:
            notes.append(f"This output began without archives, so it has no column `{TAR_MEMBER}` for their members")
        return Result(
            tokens=plan.finished.tokens,
            output=str(self.writer.folder),
            format=recipe.format,
            dtype=recipe.dtype,
            tokenizer=spec.name,
            special_tokens=spec.special,
            executor=self.executors.choose(self._units),
            files=len(self.files),
            input_formats=sorted({kind for kind, _ in read}),
            text_columns=sorted({column for _, column in read if column}),
            chat_template=self.pipeline.chat.origin if self.pipeline.chat else None,
            ignored_files=self.ignored,
            unreadable_files={},
            shards_written=0,
            shards_skipped=plan.finished.shards,
            tokens_written=0,
            seconds=0.0,
            notes=spec.notes + notes,
        )

    def _count(self) -> Result:
        """Complete the result with what the records say."""
        result, plan, records = self.result, self._plan, self._plan.finished
        result.shards_written = records.shards - result.shards_skipped
        result.tokens_written = records.tokens - result.tokens
        result.retokenized, result.unreadable_files = records.retokenized, dict(sorted(plan.unreadable.items()))
        result.ignored_files = self.ignored + sorted(records.passed_over)
        if texts := list(filter(may_hold_text, result.ignored_files)):
            result.notes.append(
                f"These may hold text, and were passed over: {some_of(texts, 5)}. "
                "To read a file that lies beside other data, also name it as an input."
            )
        if any("content_lost" in counts.rejects for counts in records.by_source.values()):
            result.notes.append(
                "The chat template leaves out part of the rows that are `content_lost`. "
                "Where that part is reasoning, --drop-reasoning keeps the row without it."
            )
        if emptied := [name for name, counts in records.by_source.items() if 0 < counts.rows == counts.filtered]:
            result.notes.append(f"Inputs whose rows were all filtered: {some_of(sorted(emptied), 3)}")
        if records.ignored_keys:
            keys = some_of(map(repr, sorted(records.ignored_keys)), 20)
            result.notes.append(
                f"Keys of messages that are ignored, since the chat template does not read them: {keys}"
            )
        for name, value in msgspec.structs.asdict(total(records.by_source.values())).items():
            setattr(result, name, value)
        result.seconds = round(time.monotonic() - self.started, 3)
        return result


def _is_masked(plan: Plan, recipe: Recipe, output: Location) -> bool:
    """Trainers pair masks with shards by position, so every shard has one or none has."""
    needed = FORMATS[recipe.format].holds_mask and any(unit.layout.has_mask for unit in plan.units)
    masked = needed or any(plan.finished.masked)
    if masked and not all(plan.finished.masked):
        raise ConfigError(f"New inputs have loss masks, and the shards in {output} have none. Use a new output.")
    return masked
