"""`run`: text rows to token shards. Plan, execute, judge, commit."""

import os
import time
from contextlib import ExitStack, closing
from functools import partial

import msgspec

from shardsmith.config import Settings
from shardsmith.errors import DataError, some_of
from shardsmith.execution.estimate import estimate
from shardsmith.execution.local import run_in_threads
from shardsmith.execution.on_ray import RayExecutor, is_attached
from shardsmith.execution.plan import Plan, make_plan
from shardsmith.execution.worker import Executor, Job, Unreadable, libraries
from shardsmith.inputs.listing import list_inputs
from shardsmith.output.schema import CLAIM, Record
from shardsmith.output.store import Store
from shardsmith.output.verdict import build_manifest, refuse_rejects, refuse_unreadable
from shardsmith.progress import Progress
from shardsmith.recipe import Recipe
from shardsmith.result import Result, total
from shardsmith.storage import Location
from shardsmith.tokenizer.loading import load

# Threads share the GIL for about a tenth of the work, and Ray takes seconds to start.
_CORES_THAT_THREADS_FEED = 8
_LARGE_JOB_BYTES = 2 << 30


def run(settings: Settings, show_progress: bool) -> Result:
    started = time.monotonic()
    with ExitStack() as held:
        output = Location.of(settings["output"], settings["output_storage_options"])
        roots = [Location.of(url, settings["input_storage_options"]) for url in settings["inputs"]]
        files, ignored = list_inputs(roots, output, CLAIM)
        ray = held.enter_context(RayExecutor(settings["ray_address"], settings["workers"], _cores()))
        # A first run surely has work, so Ray can start while the tokenizer loads.
        if (
            settings["executor"] == "ray"
            and not (ray.address or settings["dry_run"])
            and (output / CLAIM).read() is None
        ):
            ray.start()
        encoder = load(settings)
        job = Job(encoder, Recipe.of(settings, encoder.backend.identity(), encoder.spec.special), output, libraries())
        store = Store(output, job.recipe)
        plan = make_plan(files, store, settings["text_column"], settings["prune"])
        executor = _choose_executor(settings, plan, ray)

        written: list[Record] = []
        if not settings["dry_run"] and (plan.units or plan.finished):
            if executor == "ray" and plan.units:
                ray.check_address()
            held.enter_context(store.claimed(encoder.spec.files))
            threads = partial(run_in_threads, settings["workers"] or _cores())
            # Ray ends first: no worker may still be writing when the output is committed or let go.
            with ray:
                written = _execute(ray.run if executor == "ray" else threads, job, plan, show_progress)

        result = _result(job, plan, written, executor, len(files), ignored)
        order = {file.source: index for index, file in enumerate(files)}
        records = sorted(plan.finished + written, key=lambda record: (order[record.source], record.part))
        try:
            if settings["dry_run"]:
                result.estimate = estimate(job, plan.units)
            refuse_unreadable(plan.unreadable)
            if not (settings["dry_run"] and plan.units):
                refuse_rejects(records, store, settings)
            if not settings["dry_run"]:
                store.commit(build_manifest(files, records, job.recipe, encoder), records)
                result.complete = True
        except DataError as error:
            error.result = result
            raise
        finally:
            result.seconds = round(time.monotonic() - started, 3)
    return result


def _result(job: Job, plan: Plan, written: list[Record], executor: str, files: int, ignored: list[str]) -> Result:
    spec = job.encoder.spec
    columns = {record.text_column for record in plan.finished} | {unit.layout.columns.text for unit in plan.units}
    fates = {
        "Changed inputs, whose shards are replaced": plan.changed,
        "Pruned inputs, whose shards are removed": plan.gone,
    }
    return Result(
        **msgspec.structs.asdict(total(record.counts for record in plan.finished + written)),
        output=str(job.output),
        tokenizer=spec.name,
        special_tokens=spec.special,
        executor=executor,
        files=files,
        text_columns=sorted(columns),
        ignored_files=ignored,
        unreadable_files=dict(sorted(plan.unreadable.items())),
        shards_written=sum(len(record.shards) for record in written),
        shards_skipped=sum(len(record.shards) for record in plan.finished),
        tokens_written=sum(record.counts.tokens for record in written),
        seconds=0.0,
        notes=spec.notes + [f"{fate}: {some_of(sources, 3)}" for fate, sources in fates.items() if sources],
    )


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _choose_executor(settings: Settings, plan: Plan, ray: RayExecutor) -> str:
    if settings["executor"] != "auto":
        return settings["executor"]
    wide = min(settings["workers"] or _cores(), _cores(), len(plan.units)) > _CORES_THAT_THREADS_FEED
    large = sum(unit.part.size for unit in plan.units) > _LARGE_JOB_BYTES
    return "ray" if ray.address or is_attached() or (wide and large) else "local"


def _execute(executor: Executor, job: Job, plan: Plan, show_progress: bool) -> list[Record]:
    if not plan.units:
        return []
    written = []
    size = sum(unit.part.size for unit in plan.units)
    with Progress(size, show_progress) as progress, closing(executor(job, plan.units, progress.advance)) as outcomes:
        for outcome in outcomes:
            if isinstance(outcome, Unreadable):
                plan.unreadable[outcome.source] = outcome.cause
            else:
                written.append(outcome)
    return written
