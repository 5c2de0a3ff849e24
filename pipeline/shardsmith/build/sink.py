"""The sink that writes an output: it publishes the shards of each unit, and then its record."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import ClassVar

import msgspec
import numpy as np

from shardsmith.build.pipeline import Pipeline, PipelineTask, Unit
from shardsmith.core.batch import Batch, raw_bytes
from shardsmith.core.errors import DataError
from shardsmith.core.ledger import Ledger, Loss
from shardsmith.core.metrics import Metric, metrics_of
from shardsmith.core.process import libraries
from shardsmith.core.results import Counts
from shardsmith.dataset.schema import FORMAT_VERSION, Record, length_histogram, recorded
from shardsmith.dataset.shard_writer import UnitWriter, publish_record, require_visible
from shardsmith.executors.task import Worker
from shardsmith.formats import FORMATS
from shardsmith.formats.base import ShardSpec
from shardsmith.steps.labels import leaves_untrained
from shardsmith.steps.turns import close_for_scanning
from shardsmith.storage import Location


@dataclass(frozen=True)
class Unreadable:
    source: str
    cause: DataError


@dataclass(frozen=True)
class WriteTask(PipelineTask[Record | Unreadable]):
    """Runs the pipeline on a unit, and publishes its shards and its record."""

    pipeline: Pipeline
    output: Location
    spec: ShardSpec
    stages: bool = field(default=False, kw_only=True)
    """Whether shards wait in the output's `pending` folder until the commit."""
    rejects_poison_rows: ClassVar[bool] = True

    def check_node(self) -> None:
        require_visible(self.output)

    def metrics(self, outcome: Record | Unreadable) -> Counter[Metric]:
        return metrics_of(outcome.counts) if isinstance(outcome, Record) else Counter()

    def process(self, unit: Unit, worker: Worker) -> Record | Unreadable:
        """Doing this twice gives the same files."""
        try:
            record = self.write(unit, worker)
        except DataError as error:
            return Unreadable(unit.file.source, error)
        publish_record(self.output, record)
        return record

    def write(self, unit: Unit, worker: Worker) -> Record:
        """Publish a unit's shards, rejects and repairs, and return the record that lists them."""
        ledger = Ledger()
        histogram = length_histogram(np.empty(0, np.int64))

        def keep(batch: Batch) -> Batch:
            if not self.spec.masked and leaves_untrained(batch):
                raise DataError(no_room_for_masks(self.spec.recipe.format))
            if FORMATS[self.spec.recipe.format].scans_for_eos:
                batch = close_for_scanning(batch, self.spec.recipe.eos_id, ledger)
            writer.write(batch)
            histogram[:] += length_histogram(batch.lengths)
            return batch

        with UnitWriter(self.output, unit.file.source, self.spec, ledger, self.stages) as writer:
            counts = drain(self.pipeline, unit, ledger, worker, keep)
            writer.finish()
        if counts.rows != sum(shard.documents for shard in writer.shards) + counts.rejected + counts.filtered:
            raise AssertionError(f"rows of {unit.file.source} are unaccounted for: {counts}")
        chat = self.pipeline.chat.recipe if self.pipeline.chat and unit.layout.columns.needs_template else None
        for shard in writer.shards:
            shard.chat = bool(chat) or unit.file.is_chat
        return Record(
            format_version=FORMAT_VERSION,
            recipe=self.spec.recipe.digest(),
            source=unit.file.source,
            fingerprint=unit.file.fingerprint,
            tail=unit.layout.tail,
            part=unit.index,
            parts=unit.of,
            first_row=unit.part.first_row,
            input_format=unit.layout.kind,
            text_column=unit.layout.columns.text,
            has_id=writer.spec.has_id,
            masked=self.spec.masked,
            chat=chat,
            retokenized=ledger.carried["retokenized"],
            needs_source=ledger.carried["needs_source"],
            libraries=libraries(),
            counts=counts,
            length_histogram=recorded(histogram),
            shards=writer.shards,
            rejects=writer.logs["rejects"],
            repairs=writer.logs["repairs"],
            sketch=unit.part.sketch if unit.part.sketch and not unit.index else msgspec.UNSET,
            loss=msgspec.UNSET if ledger.loss == Loss() else ledger.loss,
            ignored_keys=ledger.ignored_keys() or msgspec.UNSET,
        )


def drain(pipeline: Pipeline, unit: Unit, ledger: Ledger, worker: Worker, keep: Callable[[Batch], Batch]) -> Counts:
    """Run a pipeline on a unit, and count. `keep` takes each batch, settles the ledger and returns what it kept."""
    counts = Counts()
    for rows, documents, _ in pipeline.run(unit, ledger, worker):
        batch = keep(documents)
        counts.rows += len(rows)
        counts.kept += len(batch)
        counts.tokens += len(batch.ids)
        counts.trained_tokens += len(batch.ids) if batch.mask is None else int(np.count_nonzero(batch.mask))
        if batch.has("text"):
            counts.text_bytes += len(raw_bytes(batch.rows["text"])[0])
        if batch.has("exact"):
            counts.normalized += batch.rows["exact"].false_count
        counts.unknown_tokens += len(batch.positions(pipeline.encoder.unknown))
    counts.rejected, counts.eos_inside = ledger.rejects.total(), ledger.remarks["eos_inside"]
    counts.rejects, counts.repairs = (dict(sorted((+tally).items())) for tally in (ledger.rejects, ledger.repairs))
    counts.text_bytes += ledger.carried["text_bytes"]
    counts.rows += ledger.carried["rows"]
    counts.filtered = ledger.carried["filtered"]
    return counts


def formats_with_masks() -> str:
    return ", ".join(each.name for each in FORMATS.values() if each.holds_mask)


def no_room_for_masks(name: str) -> str:
    if FORMATS[name].holds_mask:
        return "it has labels on later lines, though its first lines have none. Give every line its labels."
    return (
        f"its labels leave tokens untrained, and the {name} format holds no loss mask, so they would be trained. "
        f"Choose another --format: {formats_with_masks()}."
    )
