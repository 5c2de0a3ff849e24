"""`run` on a dataset. Its blocks stream through actors that write shards, and an ordinary run commits those."""

import pickle
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import attrs
import pyarrow as pa
import ray.data

from shardsmith.build.conversations import refuse_another_template
from shardsmith.build.job import Run, flow_for
from shardsmith.build.pipeline import FlowTask, Unit
from shardsmith.build.plan import refuse_losses
from shardsmith.build.ray_dataset.blocks import PREFIX, Flows, map_blocks, own_errors
from shardsmith.build.ray_dataset.repeats import repeated
from shardsmith.build.unit_task import Job, Unreadable
from shardsmith.chat.spec import Chat
from shardsmith.config.commands import RunConfig
from shardsmith.core.errors import ConfigError, DataError
from shardsmith.core.metrics import INPUT_BYTES, UNITS, metrics_of
from shardsmith.core.results import Counts, Result
from shardsmith.dataset.catalog import explain_scratch_errors
from shardsmith.dataset.schema import Record
from shardsmith.dataset.writer import DatasetWriter
from shardsmith.executors.ray.actor import Done, deserialize, serialize
from shardsmith.executors.ray.actor_pool import drain, require_shared
from shardsmith.executors.selection import Executors, shared_path_probes
from shardsmith.executors.task import Worker
from shardsmith.formats import FORMATS
from shardsmith.formats.base import ShardSpec
from shardsmith.sources.discovery import InputFile
from shardsmith.storage import Location, Stat


@dataclass(frozen=True)
class _Writing(FlowTask[Record | Unreadable]):
    flows: Flows
    output: Location
    masked: bool
    """Whether the output's earlier shards are."""
    finished: frozenset[str]
    stages: bool
    rejects_poison_rows: ClassVar[bool] = True

    def _job(self, unit: Unit | None) -> Job:
        flow = self.flows.for_unit(unit) if unit else self.flows.text
        masked = self.masked or bool(unit and unit.layout.has_mask and FORMATS[flow.recipe.format].holds_mask)
        return Job(flow, self.output, ShardSpec(flow.recipe, flow.encoder.spec.name, masked), stages=self.stages)

    def check_node(self) -> None:
        self._job(None).check_node()

    def process(self, unit: Unit, worker: Worker) -> Record | Unreadable:
        return self._job(unit).process(unit, worker)

    def on_block(self, block: pa.Table, process: Callable[[Unit], Any]) -> pa.Table:
        unit = self.flows.unit(block)
        record = None if unit.file.source in self.finished else process(unit)
        if isinstance(record, Unreadable):
            raise DataError(f"A block of the dataset cannot be read: {record.cause}")
        counts, stat = record.counts if record else Counts(), unit.file.stat
        metrics = Counter({UNITS: int(bool(record)), INPUT_BYTES: stat.size}) + metrics_of(counts)
        done = Done(stat.size, counts.tokens, metrics, serialize((unit.file.source, stat, record)))
        return pa.table({"done": [pickle.dumps(done)]})


@explain_scratch_errors()
def write_dataset(dataset: ray.data.Dataset, config: RunConfig) -> Result:
    started = time.monotonic()
    if config.dry_run or config.ray_address or config.executor == "local":
        raise ConfigError(
            "A dataset is computed once, in the Ray session that it belongs to. Drop dry_run, ray_address and executor."
        )
    output = Location.of(config.output, config.output_storage_options)
    flow = flow_for(config)
    flows, store = Flows.of(flow, config), DatasetWriter(output, flow.recipe)
    finished, with_shards, masked = _earlier_work(store, flows, config)
    files: list[InputFile] = []
    repeats: list[tuple[str, str]] = []
    seen: Counter[str] = Counter()
    written: dict[str, tuple[int, int]] = {}
    # Only the end of the dataset shows which earlier shards hold the same rows in other blocks.
    stages = store.has_manifest or store.has_shards
    stage = _Writing(flows, output, any(masked), frozenset(finished), stages)
    own = flows.chat.files if isinstance(flows.chat, Chat) else {}
    with store.claimed(flow.encoder.spec.files | own), own_errors():
        require_shared(shared_path_probes([], config.output))
        for done in drain(map_blocks(dataset, stage, config.workers)):
            source, stat, record = deserialize(done.outcomes)
            masked |= {record.masked} if record else set()
            if len(masked) > 1:
                raise ConfigError(
                    f"Some shards in {output} would have a loss mask and some none, as only some blocks hold "
                    "conversations. Write the text and the conversations to outputs of their own, and `pack` both."
                )
            seen[source] += 1
            files.append(_stand_in(source if seen[source] == 1 else f"{source}-{seen[source]}", stat, output))
            if seen[source] > 1 and files[-1].source not in finished:
                repeats.append((source, files[-1].source))
            elif record:
                written[source] = len(record.shards), record.counts.tokens
        for record in repeated(repeats, output, flow.recipe, flow.encoder.spec.name, stages):
            written[record.source] = len(record.shards), record.counts.tokens

    if not (config.prune or config.keep_missing):
        _refuse_lost_blocks(files, with_shards, output)
    # A dataset may repeat a block on purpose, as a union with itself does.
    run = Run(
        attrs.evolve(config, allow_duplicates=True), output, Executors(config, [], config.output), started, "Tokenizing"
    )
    result = run.carry_out(flow, files, [])
    result.shards_written = sum(shards for shards, _ in written.values())
    result.tokens_written = sum(tokens for _, tokens in written.values())
    result.shards_skipped -= result.shards_written
    return result


def _earlier_work(store: DatasetWriter, flows: Flows, config: RunConfig) -> tuple[set[str], set[str], set[bool]]:
    """The sources that are finished, those with shards, and whether they are masked. It refuses what it can early."""
    finished, with_shards, masked, chats = set(), set(), set(), set()
    for record in store.records():
        if store.is_whole(record):
            finished.add(record.source)
        if record.shards:
            with_shards.add(record.source)
        if not config.prune:
            masked.add(record.masked)
        if record.chat:
            chats.add(record.chat)
    if not (config.prune or config.keep_missing):
        refuse_losses(set(), sorted(name for name in with_shards if not name.startswith(PREFIX)), store)
    if isinstance(flows.chat, Chat):
        refuse_another_template(chats, flows.chat, store.folder)
    return finished, with_shards, masked


def _stand_in(source: str, stat: Stat, near: Location) -> InputFile:
    return InputFile(source, near / source, stat, root=None, former_place=source)


def _refuse_lost_blocks(files: list[InputFile], earlier: set[str], output: Location) -> None:
    if gone := earlier - {file.source for file in files}:
        raise ConfigError(
            f"{output} holds the shards of {len(gone):,} block(s) that this dataset does not have: it has other rows, "
            "or the same rows in other blocks. This run's work is kept. Run again with prune=True to replace them, "
            "or with keep_missing=True to keep them too, which doubles any rows that both have."
        )
