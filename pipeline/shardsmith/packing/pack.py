"""`pack`: shuffle the documents of finished outputs into partitions, and make shards of those."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

import msgspec

from shardsmith.build.job import Job, run_job
from shardsmith.config.commands import PackConfig
from shardsmith.core.errors import UNDECODABLE, ConfigError, DataError, ShardsmithError, StorageError
from shardsmith.core.results import Mixture, Packing, total
from shardsmith.core.tokenizer_files import DIGESTS
from shardsmith.dataset.catalog import explain_scratch_errors
from shardsmith.dataset.schema import CARD, RECIPE_FILE, TOKENIZER, Manifest, RecipeFile, Record, decode
from shardsmith.dataset.writer import DatasetWriter
from shardsmith.executors.selection import Executors
from shardsmith.executors.task import AnyUnit, Outcome, Task
from shardsmith.packing.compatibility import Packable, examine
from shardsmith.packing.mixture.budget import BadMixture
from shardsmith.packing.mixture.drawing import DrawTask, size_sets
from shardsmith.packing.mixture.plan import plan_mixture
from shardsmith.packing.mixture.selection import Selector
from shardsmith.packing.reduce_stage import ReduceTask
from shardsmith.packing.results import build_manifest, describe_output, describe_plan
from shardsmith.shuffle import partitioning
from shardsmith.shuffle.map_stage import MapOutput, MapTask
from shardsmith.shuffle.partitioning import VAL, MapUnit, ReduceUnit, ShardSet, ShufflePlan
from shardsmith.shuffle.spill import Spills
from shardsmith.storage import Location


@explain_scratch_errors()
def pack(config: PackConfig) -> Packing:
    started = time.monotonic()
    output = Location.of_output(config.output, config.output_storage_options) if config.output else None
    packable = examine(config, output)
    if config.dry_run or output is None:
        return _dry_run(packable, output, config, started)
    _refuse_other_shuffle(output, packable.packing.shuffle_version)
    job = _PackJob(packable, output, config)
    run_job(job)
    result = describe_output(
        packable,
        job.manifest(),
        job.records,
        job.written,
        output=str(output),
        executor=job.stages.executor,
        started=started,
    )
    result.notes += job.writer.notes
    return result


def _refuse_other_shuffle(output: Location, version: int) -> None:
    """Refuse to add to shards that another shuffle made. The writer would too, with a useless remedy."""
    try:
        stored = decode((output / RECIPE_FILE).read() or b"", RecipeFile, output / RECIPE_FILE).recipe.packing
    except UNDECODABLE:
        return
    if stored and stored.shuffle_version != version and (output / "shards").files():
        raise ConfigError(
            f"{output} was packed by another version of the shuffle ({stored.shuffle_version}, and this shardsmith "
            f"has {version}). Adding shards to it would lose some documents and repeat others. "
            "Pack into a new output folder, or use the shardsmith that made this one."
        )


def _dry_run(packable: Packable, output: Location | None, config: PackConfig, started: float) -> Packing:
    if output:
        # Like the real run, this refuses a folder that holds something else.
        DatasetWriter(output, packable.spec.recipe)
    stages = _Stages(config)
    try:
        plan = plan_mixture(packable, None, stages.run)
    finally:
        stages.executors.ray.close()
    return describe_plan(packable, plan.mixture, str(output or ""), stages.executor, started)


class _Stages:
    """Runs one task after another in one Ray session, if they need Ray."""

    def __init__(self, config: PackConfig) -> None:
        inputs = [*config.inputs, *(url for source in config.sources.values() for url in source.inputs)]
        self.executors = Executors(config, inputs, "" if config.dry_run else config.output)
        self.executor = self.executors.choose([])

    def run(self, verb: str, task: Task[AnyUnit, Outcome], units: list[AnyUnit]) -> list[Outcome]:
        self.executor = self.executors.choose(units)
        return self.executors.run(verb, task, units, last=isinstance(task, ReduceTask))


class _PackJob(Job):
    records: list[Record]

    def __init__(self, packable: Packable, output: Location, config: PackConfig) -> None:
        self.writer = DatasetWriter(output, packable.spec.recipe, single_writer=config.single_writer)
        self.tokenizer_files = packable.tokenizer.files
        self.stages = _Stages(config)
        self.written: list[Record] = []
        self._packable = packable
        self._mixture: Mixture | None = None
        # The manifest of this recipe spares a finished mixture its survey. Its inputs may have moved since.
        if self.writer.manifest and (stored := self.writer.manifest.mixture):
            pairs = zip(stored.sources, packable.source_names, strict=False)
            sources = [msgspec.structs.replace(source, name=name) for source, name in pairs]
            self._mixture = msgspec.structs.replace(stored, sources=sources)

    def plan(self) -> bool:
        self.records = self._in_order([record for record in self.writer.records() if self.writer.is_whole(record)])
        if self._has_all():
            return False
        self.stages.executors.check(ShufflePlan(self._packable.sources, self._packable.packing).first_round())
        return True

    @contextmanager
    def claim(self) -> Iterator[None]:
        """Bad input, and a budget that is too large, show only on reading. They must not leave a new output behind."""
        output = self.writer.folder
        is_new, had_folder = (output / RECIPE_FILE).read() is None, output.is_folder()
        try:
            with self.writer.claimed(self.tokenizer_files):
                yield
        except (DataError, BadMixture):
            if is_new:
                _withdraw(output, self.tokenizer_files, had_folder)
            raise

    def execute(self) -> None:
        packable, recipe = self._packable, self._packable.spec.recipe
        heads = [each.head for each in packable.outputs]
        masked = packable.spec.masked and any(head.masked for head in heads)
        dtype = "uint16" if heads[0].id_bits == 16 else "int32"
        spills = Spills(
            self.writer.folder, recipe.digest(), dtype, masked, recipe.metadata, is_mixture=bool(recipe.mixture)
        )
        try:
            shards, has_id = self._shuffle(spills)
            if not any(unit.shard_set.split == "train" for unit in shards):
                raise DataError("Every document is held out, so none is left to train on. Lower --val-fraction.")
            done = {(record.source, record.part) for record in self.records}
            missing = [unit for unit in shards if (unit.shard_set.name, unit.index) not in done]
            task = ReduceTask(spills, packable.packing, replace(packable.spec, has_id=has_id), packable.lead.head.chat)
            self.written = self.stages.run("Packing", task, missing)
            self.records = self._in_order(self.records + self.written)
        finally:
            self.stages.executors.ray.close()
            # After a failure of the storage, this one would hide the first.
            with suppress(ShardsmithError):
                spills.clear()

    def _shuffle(self, spills: Spills) -> tuple[list[ReduceUnit], bool]:
        """Run the map stage. Return the shards to write, and whether any document has an id."""
        packable, packing, has_id = self._packable, self._packable.packing, False
        spill_tokens = partitioning.WINDOW_TOKENS * 3 // 2
        scatter = MapTask(spills, packing, spill_tokens)
        task: Task[MapUnit, MapOutput] = scatter
        if packing.mixture:
            samples = replace(spills, is_mixture=False)
            plan = plan_mixture(packable, samples, self.stages.run)
            self._mixture = plan.mixture
            shuffle = ShufflePlan(plan.shards, packing, size_sets(plan.mixture))
            units = shuffle.first_round(plan.loads)
            task = DrawTask(Selector(packable.spec.recipe), plan.cuts, packing.seed, samples, spills, spill_tokens)
        else:
            shuffle = ShufflePlan(packable.sources, packing)
            units = shuffle.first_round()
        while units:
            outputs = self.stages.run("Shuffling", task, units)
            has_id |= any(each.has_id for each in outputs)
            if units := shuffle.next_round(units, [each.segments for each in outputs]):
                spills.clear(but=shuffle.live_spills(units))
            task = scatter
        return list(shuffle.reduce_units()), has_id

    def _in_order(self, records: list[Record]) -> list[Record]:
        """Sort records as the manifest lists their shards: phase by phase, and the validation split last."""
        names = [ShardSet("train", phase.name).name for phase in self._packable.mixture.phases] + [VAL.name]
        return sorted(records, key=lambda record: (names.index(record.source), record.part))

    def _has_all(self) -> bool:
        packed = total(record.counts for record in self.records)
        if self._mixture:
            return (packed.kept, packed.tokens) == (self._mixture.stored_documents, self._mixture.stored_tokens)
        given = total(output.head.counts for output in self._packable.outputs)
        return not self._packable.packing.mixture and (packed.kept, packed.tokens) == (given.kept, given.tokens)

    def accept(self) -> None:
        if not self._has_all():
            raise StorageError(
                f"The records in {self.writer.folder} do not add up to its inputs. Use a new output folder."
            )

    def manifest(self) -> Manifest:
        return build_manifest(self._packable, self.records, self._mixture)


def _withdraw(output: Location, tokenizer_files: dict[str, bytes], had_folder: bool) -> None:
    for name in *(f"{TOKENIZER}/{name}" for name in (*tokenizer_files, DIGESTS)), CARD, RECIPE_FILE:
        (output / name).remove()
    if output.is_local:
        with suppress(OSError):
            Path(output.path, TOKENIZER).rmdir()
            if not had_folder:
                Path(output.path).rmdir()
