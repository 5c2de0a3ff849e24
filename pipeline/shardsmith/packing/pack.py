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
from shardsmith.core.results import Packing, SplitCounts, total
from shardsmith.core.tokenizer_files import DIGESTS
from shardsmith.dataset.catalog import explain_scratch_errors
from shardsmith.dataset.schema import (
    CARD,
    FORMAT_VERSION,
    RECIPE_FILE,
    TOKENIZER,
    Manifest,
    Origin,
    RecipeFile,
    Record,
    decode,
)
from shardsmith.dataset.writer import DatasetWriter
from shardsmith.executors.selection import Executors
from shardsmith.executors.task import AnyUnit, Outcome, Task
from shardsmith.packing.compatibility import Packable, examine
from shardsmith.packing.reduce_stage import ReduceTask
from shardsmith.shuffle import partitioning
from shardsmith.shuffle.map_stage import MapTask
from shardsmith.shuffle.spill import Spills
from shardsmith.storage import Location


@explain_scratch_errors()
def pack(config: PackConfig) -> Packing:
    started = time.monotonic()
    output = Location.of_output(config.output, config.output_storage_options)
    packable = examine(config, output)
    _refuse_other_shuffle(output, packable.packing.shuffle_version)
    job = _PackJob(packable, output, config)
    run_job(job)
    result = _result(packable, output, job.records, job.written, job.executor, started)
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


class _PackJob(Job):
    records: list[Record]

    def __init__(self, packable: Packable, output: Location, config: PackConfig) -> None:
        self.writer = DatasetWriter(output, packable.spec.recipe, single_writer=config.single_writer)
        self.tokenizer_files = packable.tokenizer.files
        self._packable, self._executors = packable, Executors(config, config.inputs, config.output)
        self._shuffle = partitioning.ShufflePlan(packable.sources, packable.packing)
        self.executor = self._executors.choose([])
        self.written: list[Record] = []

    def plan(self) -> bool:
        self.records = _in_order([record for record in self.writer.records() if self.writer.is_whole(record)])
        self._map_units = [] if _is_all(self.records, self._packable) else self._shuffle.first_round()
        self._executors.check(self._map_units)
        return bool(self._map_units)

    @contextmanager
    def claim(self) -> Iterator[None]:
        """Bad input shows only when it is read, and must not leave a new output behind."""
        output = self.writer.folder
        is_new, had_folder = (output / RECIPE_FILE).read() is None, output.is_folder()
        try:
            with self.writer.claimed(self.tokenizer_files):
                yield
        except DataError:
            if is_new:
                _withdraw(output, self.tokenizer_files, had_folder)
            raise

    def execute(self) -> None:
        packable, shuffle, units, has_id = self._packable, self._shuffle, self._map_units, False
        heads = [each.head for each in packable.outputs]
        masked = packable.spec.masked and any(head.masked for head in heads)
        dtype = "uint16" if heads[0].id_bits == 16 else "int32"
        spills = Spills(self.writer.folder, packable.spec.recipe.digest(), dtype, masked, packable.spec.recipe.metadata)
        try:
            while units:
                outputs = self._run(
                    "Shuffling", MapTask(spills, packable.packing, partitioning.WINDOW_TOKENS * 3 // 2), units
                )
                has_id |= any(each.has_id for each in outputs)
                if units := shuffle.next_round(units, [each.segments for each in outputs]):
                    spills.clear(but=shuffle.live_spills(units))
            shards = list(shuffle.reduce_units())
            if not any(unit.split == "train" for unit in shards):
                raise DataError("Every document is held out, so none is left to train on. Lower --val-fraction.")
            done = {(record.source, record.part) for record in self.records}
            task = ReduceTask(spills, packable.packing, replace(packable.spec, has_id=has_id), packable.lead.head.chat)
            self.written = self._run("Packing", task, [unit for unit in shards if (unit.split, unit.index) not in done])
            self.records = _in_order(self.records + self.written)
        finally:
            self._executors.ray.close()
            # After a failure of the storage, this one would hide the first.
            with suppress(ShardsmithError):
                spills.clear()

    def _run(self, verb: str, task: Task[AnyUnit, Outcome], units: list[AnyUnit]) -> list[Outcome]:
        self.executor = self._executors.choose(units)
        return self._executors.run(verb, task, units, last=isinstance(task, ReduceTask))

    def accept(self) -> None:
        if not _is_all(self.records, self._packable):
            raise StorageError(
                f"The records in {self.writer.folder} do not add up to its inputs. Use a new output folder."
            )

    def manifest(self) -> Manifest:
        return _manifest(self._packable, self.records)


def _withdraw(output: Location, tokenizer_files: dict[str, bytes], had_folder: bool) -> None:
    for name in *(f"{TOKENIZER}/{name}" for name in (*tokenizer_files, DIGESTS)), CARD, RECIPE_FILE:
        (output / name).remove()
    if output.is_local:
        with suppress(OSError):
            Path(output.path, TOKENIZER).rmdir()
            if not had_folder:
                Path(output.path).rmdir()


def _in_order(records: list[Record]) -> list[Record]:
    return sorted(records, key=lambda record: (record.source, record.part))


def _is_all(records: list[Record], packable: Packable) -> bool:
    packed, given = total(r.counts for r in records), total(output.head.counts for output in packable.outputs)
    return (packed.kept, packed.tokens) == (given.kept, given.tokens)


def _manifest(packable: Packable, records: list[Record]) -> Manifest:
    lead, heads, special = packable.lead.head, [output.head for output in packable.outputs], packable.tokenizer.special
    given = total(head.counts for head in heads)
    origins = [
        Origin(path=str(each.folder), manifest=each.checksum, documents=head.counts.kept, tokens=head.counts.tokens)
        for each, head in zip(packable.outputs, heads, strict=True)
    ]
    return Manifest(
        format_version=FORMAT_VERSION,
        recipe=packable.spec.recipe,
        asked=msgspec.structs.replace(
            lead.asked,
            inputs=[origin.path for origin in origins],
            pad=lead.asked.pad if special.pad == lead.special_tokens.pad else special.pad.text,
            dtype=packable.spec.recipe.dtype,
        ),
        parent=None,
        tokenizer=lead.tokenizer,
        special_tokens=special,
        vocabulary_size=lead.vocabulary_size,
        id_bits=lead.id_bits,
        masked=packable.spec.masked,
        chat=lead.chat,
        libraries=_libraries_of([record.libraries for record in records]),
        counts=msgspec.structs.replace(
            total(record.counts for record in records),
            text_bytes=given.text_bytes,
            unknown_tokens=given.unknown_tokens,
            eos_inside=given.eos_inside,
        ),
        conversations=sum(head.conversations for head in heads),
        origins=origins,
        inputs=[
            msgspec.structs.replace(file, root=origin, rows=file.kept)
            for origin, output in enumerate(packable.outputs)
            for file in output.manifest.inputs
        ],
        shards=[shard for record in records for shard in record.shards],
        rejects=[],
        repairs=[],
    )


def _result(
    packable: Packable, output: Location, records: list[Record], written: list[Record], executor: str, started: float
) -> Packing:
    manifest, packing = _manifest(packable, records), packable.packing
    splits = {}
    for split in ["train", "val"] if packing.val_fraction else ["train"]:
        shards = [shard for shard in manifest.shards if shard.split == split]
        sums = (sum(getattr(shard, name) for shard in shards) for name in ("documents", "sequences", "tokens"))
        splits[split] = SplitCounts(len(shards), *sums)
    padding = manifest.padding
    stored = padding + manifest.counts.tokens
    notes = []
    if manifest.has_much_padding and packing.strategy == "best-fit":
        notes.append(
            f"{padding / stored:.1%} of the ids are padding. --strategy concatenate pads only the end of a shard, "
            "but cuts documents that would fit in a row."
        )
    if cut := sum(record.cut_conversations for record in records):
        notes.append(
            f"{cut:,} conversation(s) go on in another row, where an answer does not see its prompt. To avoid that, "
            f"make the input with --max-length {packing.seq_len} and pack by best fit."
        )
    if packing.val_fraction and not splits["val"].documents:
        notes.append("No document was held out, so there is no validation shard. Raise --val-fraction.")
    return Packing(
        **msgspec.structs.asdict(manifest.counts),
        output=str(output),
        format=manifest.recipe.format,
        dtype=manifest.recipe.dtype,
        complete=True,
        tokenizer=manifest.tokenizer,
        special_tokens=manifest.special_tokens,
        executor=executor,
        files=len(packable.sources),
        input_formats=sorted({source.recipe.format for source in packable.sources}),
        text_columns=[],
        chat_template=None,
        ignored_files=[],
        unreadable_files={},
        shards_written=len(written),
        shards_skipped=len(records) - len(written),
        tokens_written=sum(record.counts.tokens for record in written),
        seconds=round(time.monotonic() - started, 3),
        notes=notes,
        origins=manifest.asked.inputs,
        seed=packing.seed,
        seq_len=packing.seq_len,
        strategy=packing.strategy,
        splits=splits,
        padding_tokens=padding,
        padding_share=padding / stored,
        cut_documents=sum(record.cut_documents for record in records),
    )


def _libraries_of(versions: list[dict[str, str]]) -> dict[str, str]:
    """List each library's versions. A record of an earlier release names fewer libraries."""
    names = dict.fromkeys(name for each in versions for name in each)
    return {name: ", ".join(sorted({each[name] for each in versions if name in each})) for name in names}
