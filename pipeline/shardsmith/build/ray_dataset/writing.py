"""`run` on a dataset. Its blocks stream through actors that write shards, and each block counts as an input file."""

import pickle
import time
from collections import Counter
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cache
from typing import Any, ClassVar

import attrs
import pyarrow as pa

from shardsmith.build.conditions import refuse_unknown_columns
from shardsmith.build.conversations import refuse_another_template
from shardsmith.build.file_job import FileJob
from shardsmith.build.kept_columns import columns_note, kept_columns
from shardsmith.build.pipeline import PipelineTask
from shardsmith.build.plan import refuse_losses
from shardsmith.build.ray_dataset.blocks import PREFIX, Pipelines, first_schema, map_blocks, own_errors
from shardsmith.build.ray_dataset.repeats import write_repeats
from shardsmith.build.sink import Unreadable, WriteTask
from shardsmith.build.text_pipeline import text_pipeline
from shardsmith.build.units import Unit
from shardsmith.chat.spec import Chat
from shardsmith.config.commands import RunConfig
from shardsmith.config.options import USUAL_SHARD_BYTES
from shardsmith.core.errors import ConfigError, DataError
from shardsmith.core.metrics import INPUT_BYTES, UNITS, metrics_of
from shardsmith.core.results import Counts, Result
from shardsmith.dataset.schema import Record
from shardsmith.dataset.writer import lasting_size
from shardsmith.executors.ray.actor import Done, deserialize, serialize
from shardsmith.executors.ray.actor_pool import drain, require_shared
from shardsmith.executors.selection import Executors, shared_path_probes
from shardsmith.executors.task import Worker
from shardsmith.formats import FORMATS
from shardsmith.formats.base import ShardSpec
from shardsmith.sources.discovery import InputFile
from shardsmith.storage import Location


@dataclass(frozen=True)
class _Writing(PipelineTask[Record | Unreadable]):
    pipelines: Pipelines
    output: Location
    masked: bool
    """Whether the output's earlier shards hold a loss mask."""
    finished: frozenset[str]
    stages: bool
    rejects_poison_rows: ClassVar[bool] = True

    def _task(self, unit: Unit | None) -> WriteTask:
        pipeline = self.pipelines.for_unit(unit) if unit else self.pipelines.text
        masked = self.masked or bool(unit and unit.layout.has_mask and FORMATS[pipeline.recipe.format].holds_mask)
        return WriteTask(
            pipeline, self.output, ShardSpec(pipeline.recipe, pipeline.encoder.spec.name, masked), stages=self.stages
        )

    def check_node(self) -> None:
        self._task(None).check_node()

    def process(self, unit: Unit, worker: Worker) -> Record | Unreadable:
        return self._task(unit).process(unit, worker)[0]

    def on_block(self, block: pa.Table, process: Callable[[Unit], Any]) -> pa.Table:
        unit = self.pipelines.unit(block)
        record = None if unit.file.source in self.finished else process(unit)
        if isinstance(record, Unreadable):
            raise DataError(f"A block of the dataset cannot be read: {record.cause}")
        unused = unit.layout.columns.unused
        counts, stat = record.counts if record else Counts(), unit.file.stat
        metrics = Counter({UNITS: int(bool(record)), INPUT_BYTES: stat.size}) + metrics_of(counts)
        done = Done(stat.size, counts.tokens, metrics, serialize((unit.file.source, stat, record, unused)))
        return pa.table({"done": [pickle.dumps(done)]})


def write_dataset(config: RunConfig) -> Result:
    started = time.monotonic()
    if config.dry_run or config.ray_address or config.executor == "local":
        raise ConfigError(
            "A dataset is computed once, in the Ray session that it belongs to. Drop dry_run, ray_address and executor."
        )
    if config.shard_bytes is None:
        output = Location.of_output(config.output, config.output_storage_options)
        config = attrs.evolve(config, shard_bytes=lasting_size(output, lambda old: old.shard_bytes, USUAL_SHARD_BYTES))
    # A dataset may repeat a block on purpose, as a union with itself does.
    config = attrs.evolve(config, allow_duplicates=True)
    output = Location.of(config.output, config.output_storage_options)
    schema = cache(lambda: first_schema(config.dataset))
    refuse_unknown_columns(config.where, lambda _: [schema()])
    # Only computing a dataset shows whether its rows have a `source` and a `row`, so the output always has room.
    metadata = kept_columns(
        config.keep_columns, config.id_column, lambda _: [("the dataset", schema())], lambda: True, output
    )
    executors = Executors(config, [], config.output)
    return _DatasetJob(config, text_pipeline(config, metadata), [], executors, started, "Tokenizing").run()


class _DatasetJob(FileJob):
    """The input files of this job are known only once the dataset has been computed."""

    config: RunConfig

    def plan(self) -> bool:
        config, writer = self.config, self.writer
        self._pipelines, self._unused = Pipelines.of(self.pipeline, config), set[str]()
        self._finished, self._with_shards, self._masked, chats = set[str](), set[str](), set[bool](), set()
        for record in writer.records():
            if writer.is_whole(record):
                self._finished.add(record.source)
            if record.shards:
                self._with_shards.add(record.source)
            if not config.prune:
                self._masked.add(record.masked)
            if record.chat:
                chats.add(record.chat)
        if not (config.prune or config.keep_missing):
            refuse_losses(set(), sorted(name for name in self._with_shards if not name.startswith(PREFIX)), writer)
        self.tokenizer_files = self.pipeline.encoder.spec.files
        if isinstance(chat := self._pipelines.chat, Chat):
            refuse_another_template(chats, chat, writer.folder)
            self.tokenizer_files = self.tokenizer_files | chat.files
        return True

    def claim(self) -> AbstractContextManager[None]:
        # Only the end of the dataset shows which earlier shards are still wanted.
        return self.writer.claimed(self.tokenizer_files)

    def execute(self) -> None:
        stages = self.writer.has_manifest or self.writer.has_shards
        with own_errors():
            written, repeats = self._stream(stages)
        if repeats:
            self.writer.refresh()
            for record in write_repeats(repeats, self.writer, self.pipeline.encoder.spec.name, stages):
                written[record.source] = len(record.shards), record.counts.tokens
        if not (self.config.prune or self.config.keep_missing):
            _refuse_lost_blocks(self.files, self._with_shards, self.writer.folder)
        self.writer.refresh()
        super().plan()
        self.result.notes += columns_note(self._unused)
        self.result.shards_skipped -= sum(shards for shards, _ in written.values())
        self.result.tokens -= sum(tokens for _, tokens in written.values())

    def _stream(self, stages: bool) -> tuple[dict[str, tuple[int, int]], list[tuple[str, str]]]:
        """Compute the dataset. Return the shards and tokens of each new block, and the names of repeated blocks."""
        output, written, repeats, seen = self.writer.folder, {}, [], Counter[str]()
        task = _Writing(self._pipelines, output, any(self._masked), frozenset(self._finished), stages)
        require_shared(shared_path_probes([], self.config.output))
        assert self.config.dataset is not None
        for done in drain(map_blocks(self.config.dataset, task, self.config.workers)):
            source, stat, record, unused = deserialize(done.outcomes)
            self._unused.update(unused)
            if record:
                self._masked.add(record.masked)
            if len(self._masked) > 1:
                raise ConfigError(
                    f"Some shards in {output} would have a loss mask and some none, as only some blocks hold "
                    "conversations. Write the text and the conversations to outputs of their own, and `pack` both."
                )
            seen[source] += 1
            name = source if seen[source] == 1 else f"{source}-{seen[source]}"
            self.files.append(InputFile(name, output / name, stat, root=None, former_place=name))
            if name != source and name not in self._finished:
                repeats.append((source, name))
            elif record:
                written[source] = len(record.shards), record.counts.tokens
        return written, repeats


def _refuse_lost_blocks(files: list[InputFile], earlier: set[str], output: Location) -> None:
    if gone := earlier - {file.source for file in files}:
        raise ConfigError(
            f"{output} holds the shards of {len(gone):,} block(s) that this dataset does not have: it has other rows, "
            "or the same rows in other blocks. This run's work is kept. Run again with prune=True to replace them, "
            "or with keep_missing=True to keep them too, which doubles any rows that both have."
        )
