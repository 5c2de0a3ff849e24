"""`run`: text rows to token shards. Plan, execute, judge, commit."""

import itertools
import os
import time
from contextlib import closing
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
from shardsmith.output.schema import CLAIM, FORMAT_VERSION, Input, Manifest, Record
from shardsmith.output.store import Store
from shardsmith.progress import Progress
from shardsmith.recipe import Recipe
from shardsmith.result import Counts, Result, total
from shardsmith.storage import Location
from shardsmith.tokenizer.loading import load

# Threads share the GIL for about a tenth of the work, and Ray takes seconds to start.
_CORES_THAT_THREADS_FEED = 8
_LARGE_JOB_BYTES = 2 << 30


def run(settings: Settings, show_progress: bool) -> Result:
    started = time.monotonic()
    output = Location.of(settings["output"], settings["output_storage_options"])
    roots = [Location.of(url, settings["input_storage_options"]) for url in settings["inputs"]]
    files, ignored = list_inputs(roots, output, CLAIM)
    written: list[Record] = []
    with RayExecutor(settings["ray_address"], settings["workers"], _cores()) as ray:
        # A first run surely has work, so Ray can start while the tokenizer loads.
        if settings["executor"] == "ray" and not settings["dry_run"] and (output / CLAIM).read() is None:
            ray.start()
        encoder = load(settings)
        recipe = Recipe.of(settings, encoder.backend.identity(), encoder.spec.special)
        store = Store(output, recipe)
        plan = make_plan(files, store, settings["prune"])
        job = Job(encoder, recipe, output, libraries())
        executor = _choose_executor(settings, plan, ray)
        if not settings["dry_run"] and (plan.units or plan.finished):
            if executor == "ray" and plan.units:
                ray.start()
            store.claim(encoder.spec.files)
            threads = partial(run_in_threads, settings["workers"] or _cores())
            written = _execute(ray.run if executor == "ray" else threads, job, plan, show_progress)
    order = {file.source: index for index, file in enumerate(files)}
    records = sorted(plan.finished + written, key=lambda record: (order[record.source], record.part))
    columns = {record.text_column for record in records} | {unit.layout.columns.text for unit in plan.units}
    result = Result(
        **msgspec.structs.asdict(total(record.counts for record in records)),
        output=str(output),
        tokenizer=encoder.spec.name,
        special_tokens=encoder.spec.special,
        executor=executor,
        files=len(files),
        text_columns=sorted(columns),
        ignored_files=ignored,
        unreadable_files=dict(sorted(plan.unreadable.items())),
        shards_written=sum(len(record.shards) for record in written),
        shards_skipped=sum(len(record.shards) for record in plan.finished),
        tokens_written=sum(record.counts.tokens for record in written),
        seconds=0.0,
        notes=encoder.spec.notes,
        estimate=estimate(job, plan.units) if settings["dry_run"] else None,
    )
    try:
        _refuse_unreadable(plan)
        if not settings["dry_run"]:
            by_input = _by_input(records)
            _judge(result, by_input, store, settings)
            store.commit(_manifest(job, records, by_input), records)
            result.complete = True
    except DataError as error:
        error.result = result
        raise
    finally:
        result.seconds = round(time.monotonic() - started, 3)
    return result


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


def _by_input(records: list[Record]) -> dict[tuple[str, str], Counts]:
    groups = itertools.groupby(records, lambda record: (record.source, record.fingerprint))
    return {key: total(record.counts for record in group) for key, group in groups}


def _refuse_unreadable(plan: Plan) -> None:
    if plan.unreadable:
        lines = [f"  {source}: {cause}" for source, cause in sorted(plan.unreadable.items())]
        more = [f"  and {len(lines) - 20:,} more, which --json lists"] if len(lines) > 20 else []
        heading = f"{len(lines):,} input file(s) cannot be read. A rerun does only what is left."
        raise DataError("\n".join([heading, *lines[:20], *more]))


def _judge(result: Result, by_input: dict[tuple[str, str], Counts], store: Store, settings: Settings) -> None:
    """Refuse to complete an output whose rejects point at a fault in the data or the tokenizer."""
    look = f"See {store.folder / 'rejects'} for each row's cause."
    if not result.kept:
        raise DataError(
            f"No document was kept: {_reasons(result)}. {look}" if result.rows else "The input has no rows."
        )
    # Work that no manifest has accepted yet counts as this run's, so a plain rerun fails again.
    accepted = {(entry.source, entry.fingerprint) for entry in store.manifest.inputs} if store.manifest else set()
    new = {source: counts for (source, version), counts in by_input.items() if (source, version) not in accepted}
    most_rows, most_share = settings["max_reject_rows"], settings["max_reject_share"]
    for name, counts in [*new.items(), ("this run", total(new.values()))]:
        faulty = counts.rejected - counts.rejects.get("empty", 0)
        if faulty > most_rows and faulty > most_share * counts.rows:
            raise DataError(
                f"Too many rejects in {name}: {faulty:,} of {counts.rows:,} rows ({_reasons(counts)}), over both "
                f"{most_rows:,} rows and {most_share * 100:g}%. {look} Mend the data or the tokenizer; or, to accept "
                "the loss, run again with a higher --max-reject-share."
            )


def _reasons(counts: Counts) -> str:
    return some_of(f"{count:,} {reason}" for reason, count in counts.rejects.items())


def _manifest(job: Job, records: list[Record], by_input: dict[tuple[str, str], Counts]) -> Manifest:
    size = job.encoder.backend.size
    return Manifest(
        format_version=FORMAT_VERSION,
        recipe=job.recipe,
        tokenizer=job.encoder.spec.name,
        special_tokens=job.encoder.spec.special,
        vocabulary_size=size,
        id_bits=16 if size <= 1 << 16 else 32,
        libraries=job.libraries,
        counts=total(by_input.values()),
        inputs=[
            Input(source=source, fingerprint=version, rows=counts.rows, kept=counts.kept, tokens=counts.tokens)
            for (source, version), counts in by_input.items()
        ],
        shards=[shard for record in records for shard in record.shards],
        rejects=[file for record in records for file in record.rejects],
    )
