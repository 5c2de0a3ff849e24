"""`run` and `repair`: text or token rows to shards. Plan, execute, judge, commit."""

import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from functools import partial

import attrs
import msgspec

from shardsmith.build.ambiguities import ambiguities
from shardsmith.build.canonical import RepairFlow
from shardsmith.build.conversations import with_chat
from shardsmith.build.estimate import estimate
from shardsmith.build.input_copies import refuse_copies
from shardsmith.build.inputs import choose_sources, skip_non_token_files
from shardsmith.build.manifest import build_manifest, refuse_rejects, refuse_unreadable
from shardsmith.build.pipeline import Flow
from shardsmith.build.plan import Plan, make_plan, missing_inputs
from shardsmith.build.preview import preview_texts
from shardsmith.build.unit_task import Job, Unreadable, no_room_for_masks
from shardsmith.config.commands import RepairConfig, RunConfig, WriteConfig
from shardsmith.config.groups import DocumentConfig
from shardsmith.core.errors import ConfigError, DataError, some_of
from shardsmith.core.recipe import Recipe, TokenRows
from shardsmith.core.results import Result, total
from shardsmith.dataset import card
from shardsmith.dataset.budget import Account
from shardsmith.dataset.catalog import explain_scratch_errors
from shardsmith.dataset.schema import RECIPE_FILE, Parent, Record, UserOverrides
from shardsmith.dataset.writer import DatasetWriter
from shardsmith.executors.selection import Executors
from shardsmith.formats import FORMATS
from shardsmith.formats.base import Output, ShardSpec, id_bits
from shardsmith.migration.converting import converting
from shardsmith.sources.discovery import InputFile
from shardsmith.sources.splits import held_out_sources
from shardsmith.steps.text_check import TextCheck
from shardsmith.storage import Location
from shardsmith.tokenizer.files.model_config import read_model, too_few_rows
from shardsmith.tokenizer.loading import load


def write(config: WriteConfig, parent: Parent | None = None) -> Result:
    of_tokens = isinstance(config, RepairConfig)
    started = time.monotonic()
    with ExitStack() as held:
        output = Location.of(config.output, config.output_storage_options)
        files, ignored = choose_sources(config, output, of_tokens)
        executors = Executors(config, config.inputs, config.output)
        ray = held.enter_context(executors.ray)
        # A first run surely has work, so Ray can start while the tokenizer loads.
        if config.executor == "ray" and not (ray.address or config.dry_run) and (output / RECIPE_FILE).read() is None:
            ray.start()
        flow = flow_for(config)
        files, bystanders = skip_non_token_files(files, flow.reader.wanted)
        if isinstance(flow, RepairFlow):
            flow = flow.sized_for(files)
        run = Run(config, output, executors, started, "Repairing" if of_tokens else "Tokenizing", parent)
        return run.carry_out(flow, files, ignored + bystanders)


@dataclass
class Run:
    config: WriteConfig
    output: Location
    executors: Executors
    started: float
    doing: str
    parent: Parent | None = None
    job: Callable[[Flow, Location, ShardSpec], Job] = Job
    accepted: Mapping[str, Account] = field(default_factory=dict)
    """For a migration, what became of each source in the old output. That much is no new loss."""
    records: Iterable[Record] = ()
    """Once it has ended: those of the whole output."""
    failures: list[Unreadable] = field(default_factory=list)

    @explain_scratch_errors()
    def carry_out(self, flow: Flow, files: list[InputFile], ignored: list[str]) -> Result:
        config, output, executors = self.config, self.output, self.executors
        store = DatasetWriter(output, flow.recipe)
        missing = missing_inputs(files, store) if config.keep_missing else []
        files = files + missing
        plan = make_plan(files, store, flow, config.prune)
        plan.kept = [file.source for file in missing]
        _refuse_doubts(plan, flow)
        if not config.allow_duplicates:
            refuse_copies(files, plan, flow.reader.wanted)
        preview_texts(plan.units, flow)
        flow, chat = with_chat(flow, plan, config, output)
        spec = ShardSpec(flow.recipe, flow.encoder.spec.name, _is_masked(plan, flow.recipe, output))
        job = replace(self.job(flow, output, spec), stages=store.has_manifest)

        self.records = records = plan.finished
        frozen = flow.encoder.spec.files | (chat.files if chat else {})
        parent = self.parent or (store.manifest.parent if store.manifest else None)
        manifest = partial(build_manifest, files, records, flow.recipe, flow.encoder, _asked(config), parent)
        result = _planned(job, plan, executors.choose(plan.units), len(files), ignored)
        if config.split is None and 0 < len(held_out := held_out_sources(files)) < len(files):
            result.notes.append(f"These look held out, and --split train would leave them out: {some_of(held_out, 3)}")
        has_work, is_dry = bool(plan.units), config.dry_run
        is_current = (
            bool(records) and not (has_work or plan.unreadable) and store.is_committed(manifest(), records, frozen)
        )
        with ExitStack() as held:
            if is_dry:
                result.estimate = estimate(job, plan.units)
            elif not is_current and (has_work or records):
                executors.check(plan.units)
                held.enter_context(store.claimed(frozen, records))
                self._work(job, plan, store.was_cut_short)
            _count(result, plan)
            try:
                refuse_unreadable(plan.unreadable)
                if not (is_dry and has_work):
                    refuse_rejects(records, store, {**self.accepted, **plan.accepted}, config)
                if not (is_dry or is_current):
                    store.commit(manifest(), records)
                result.complete = not is_dry
            except DataError as error:
                error.result = result
                raise
            finally:
                result.seconds = round(time.monotonic() - self.started, 3)
        return result

    def _work(self, job: Job, plan: Plan, isolate: bool) -> None:
        with closing(self.executors.stream(self.doing, job, plan.units, isolate=isolate)) as outcomes:
            for outcome in outcomes:
                if isinstance(outcome, Record):
                    plan.finished.add(outcome)
                else:
                    self.failures.append(outcome)
                    plan.unreadable[outcome.source] = str(outcome.cause)
        # The manifest needs their memory.
        plan.units.clear()


def _asked(config: WriteConfig) -> UserOverrides:
    inputs = [str(Location.of(url, config.input_storage_options)) for url in config.inputs]
    inputs = [path.encode(errors="surrogateescape").decode(errors="replace") for path in inputs]
    return msgspec.convert(
        attrs.asdict(config) | {"inputs": inputs, "own_template": bool(config.chat_template)}, UserOverrides
    )


def flow_for(config: DocumentConfig, may_widen: bool = False) -> Flow:
    encoder, shards = load(config), RunConfig.take_from(config)
    size = encoder.backend.size
    if path := config.model_config:
        for symptom in too_few_rows(read_model(path), size - 1, "The tokenizer's", size):
            raise ConfigError(f"{symptom.fact} {symptom.fix}")
    # A migration keeps the old width only where the new ids allow it.
    asked = None if may_widen and shards.dtype == "uint16" and id_bits(size) > 16 else shards.dtype
    dtype = FORMATS[shards.format].dtype_for(size, asked)
    recipe = Recipe.of(config, encoder.backend.identity(), encoder.spec.special, dtype)
    if not isinstance(config, RepairConfig):
        text_check = TextCheck.of(encoder, config.text_column, shards.keep_special_text)
        return Flow(encoder, recipe, config.text_column, text_check=text_check)
    flow = RepairFlow.of(encoder, recipe, config, config.text_column)
    return converting(flow, config) if config.from_tokenizer else flow


def _refuse_doubts(plan: Plan, flow: Flow) -> None:
    for unit in plan.units:
        for doubt in ambiguities(unit.conventions, flow.reader.encoder, flow.recipe.token_rows or TokenRows()):
            raise ConfigError(f"Cannot repair {unit.file.location} without a guess: {doubt}")
        if unit.conventions and unit.conventions.leaves_untrained and not FORMATS[flow.recipe.format].holds_mask:
            raise ConfigError(f"Cannot convert {unit.file.location}: {no_room_for_masks(flow.recipe.format)}")


def _is_masked(plan: Plan, recipe: Recipe, output: Location) -> bool:
    """Trainers pair masks with shards by position, so every shard has one or none has."""
    needed = FORMATS[recipe.format].holds_mask and any(unit.layout.has_mask for unit in plan.units)
    masked = needed or any(plan.finished.masked)
    if masked and not all(plan.finished.masked):
        raise ConfigError(f"New inputs have loss masks, and the shards in {output} have none. Use a new output.")
    return masked


def _planned(job: Job, plan: Plan, executor: str, files: int, ignored: list[str]) -> Result:
    """What is known before the work."""
    spec, recipe = job.flow.encoder.spec, job.flow.recipe
    read = plan.finished.read | {(unit.layout.kind, unit.layout.columns.text) for unit in plan.units}
    lists = {
        "Changed inputs, whose shards are replaced": plan.changed,
        "Missing inputs, whose shards are kept": plan.kept,
        "Pruned inputs, whose shards are removed": plan.gone,
    }
    notes = [f"{heading}: {some_of(names, 3)}" for heading, names in lists.items() if names]
    if unused := sorted({name for unit in plan.units for name in unit.layout.columns.unused}):
        notes.append(f"Columns that the output does not have: {some_of(unused, 20)}")
    notes += card.notes(Output(job.output, job.spec, []))
    return Result(
        tokens=plan.finished.tokens,
        output=str(job.output),
        format=recipe.format,
        dtype=recipe.dtype,
        tokenizer=spec.name,
        special_tokens=spec.special,
        executor=executor,
        files=files,
        input_formats=sorted({kind for kind, _ in read}),
        text_columns=sorted({column for _, column in read if column}),
        chat_template=job.flow.chat.chat.origin if job.flow.chat else None,
        ignored_files=ignored,
        unreadable_files={},
        shards_written=0,
        shards_skipped=plan.finished.shards,
        tokens_written=0,
        seconds=0.0,
        notes=spec.notes + notes,
    )


def _count(result: Result, plan: Plan) -> None:
    records = plan.finished
    result.shards_written = records.shards - result.shards_skipped
    result.tokens_written = records.tokens - result.tokens
    result.retokenized, result.unreadable_files = records.retokenized, dict(sorted(plan.unreadable.items()))
    if any("content_lost" in counts.rejects for counts in records.by_source.values()):
        result.notes.append(
            "The chat template leaves out part of the rows that are `content_lost`. "
            "Where that part is reasoning, --drop-reasoning keeps the row without it."
        )
    if records.ignored_keys:
        keys = some_of(map(repr, sorted(records.ignored_keys)), 20)
        result.notes.append(f"Keys of messages that are ignored, since the chat template does not read them: {keys}")
    for name, value in msgspec.structs.asdict(total(records.by_source.values())).items():
        setattr(result, name, value)
