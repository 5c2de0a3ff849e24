"""The sink that writes an output: it publishes the shards of each unit, and then its record."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import ClassVar

import msgspec
import numpy as np

from shardsmith.build.pipeline import Pipeline, PipelineTask
from shardsmith.build.stored import StoredUnit
from shardsmith.build.units import Unit, group_neighbours
from shardsmith.core.batch import Batch, raw_bytes
from shardsmith.core.errors import DataError
from shardsmith.core.ledger import Ledger, Loss
from shardsmith.core.metrics import Metric, metrics_of
from shardsmith.core.process import libraries
from shardsmith.core.results import Counts, total
from shardsmith.dataset.schema import FORMAT_VERSION, Member, Record, describe_members, length_histogram, recorded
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
class WriteTask(PipelineTask[list[Record | Unreadable]]):
    """Runs the pipeline on a unit, and publishes its shards and its record."""

    pipeline: Pipeline
    output: Location
    spec: ShardSpec
    stages: bool = field(default=False, kw_only=True)
    """Whether shards wait in the output's `pending` folder until the commit."""
    rejects_poison_rows: ClassVar[bool] = True

    def check_node(self) -> None:
        require_visible(self.output)

    def releases_gil(self, unit: Unit) -> bool:
        # Arrow decodes row groups and the word cache encodes text, whereas Python handles lines and conversations.
        return bool(unit.part.row_groups and unit.layout.columns.text and self.pipeline.encoder.backend.cut_rule)

    def metrics(self, outcome: list[Record | Unreadable]) -> Counter[Metric]:
        return metrics_of(total(each.counts for each in outcome if isinstance(each, Record)))

    def process(self, unit: Unit, worker: Worker) -> list[Record | Unreadable]:
        """Doing this twice gives the same files. There is one outcome, unless a file of a group cannot be read."""
        try:
            record = self.write(unit, worker)
        except DataError as error:
            is_divisible = unit.followers and not isinstance(unit, StoredUnit)
            return (self._write_around_failures(unit, worker) if is_divisible else []) or [
                Unreadable(unit.file.source, error)
            ]
        publish_record(self.output, record)
        return [record]

    def _write_around_failures(self, group: Unit, worker: Worker) -> list[Record | Unreadable]:
        """Try each file of a group alone, and write the runs of good files between the bad ones."""
        failures: list[Record | Unreadable] = []
        good = []
        for place, member in enumerate(group.members):
            try:
                for processed in self.pipeline.run(member, Ledger(), worker):
                    self._check_mask(processed.documents)
                good.append((place, member))
            except DataError as error:
                failures.append(Unreadable(member.file.source, error))
        groups = group_neighbours(good if failures else [], self.spec.recipe.shard_bytes)
        return failures + [outcome for unit in groups for outcome in self.process(unit, worker)]

    def _check_mask(self, batch: Batch) -> None:
        if not self.spec.masked and leaves_untrained(batch):
            raise DataError(no_room_for_masks(self.spec.recipe.format))

    def write(self, unit: Unit, worker: Worker) -> Record:
        """Publish a unit's shards, rejects and repairs, and return the record that lists them."""
        ledger, members = Ledger(), unit.members
        histogram = length_histogram(np.empty(0, np.int64))

        def keep(batch: Batch) -> Batch:
            self._check_mask(batch)
            if FORMATS[self.spec.recipe.format].scans_for_eos:
                batch = close_for_scanning(batch, self.spec.recipe.eos_id, ledger)
            writer.write(batch)
            histogram[:] += length_histogram(batch.lengths)
            return batch

        with UnitWriter(self.output, [each.file.source for each in members], self.spec, ledger, self.stages) as writer:
            drain(self.pipeline, unit, ledger, worker, keep)
            writer.finish()
        by_file = ledger.tally.counts()
        inputs = describe_members(
            [_member(each, by_file[at], ledger.losses.get(at)) for at, each in enumerate(members)]
        )
        counts = inputs["counts"]
        if counts.rows != sum(shard.documents for shard in writer.shards) + counts.rejected + counts.filtered:
            raise AssertionError(f"rows of {unit.name} are unaccounted for: {counts}")
        chat = self.pipeline.chat.recipe if self.pipeline.chat and unit.layout.columns.needs_template else None
        for shard in writer.shards:
            shard.chat = bool(chat) or unit.file.is_chat
        return Record(
            format_version=FORMAT_VERSION,
            recipe=self.spec.recipe.digest(),
            **inputs,
            part=unit.index,
            parts=unit.of,
            first_row=unit.part.first_row,
            has_id=writer.spec.has_id,
            masked=self.spec.masked,
            chat=chat,
            retokenized=ledger.carried["retokenized"],
            needs_source=ledger.carried["needs_source"],
            libraries=libraries(),
            length_histogram=recorded(histogram),
            shards=writer.shards,
            rejects=writer.logs["rejects"],
            repairs=writer.logs["repairs"],
            ignored_keys=ledger.ignored_keys() or msgspec.UNSET,
        )


def _member(unit: Unit, counts: Counts, loss: Loss | None) -> Member:
    return Member(
        source=unit.file.source,
        fingerprint=unit.file.fingerprint,
        tail=unit.layout.tail,
        input_format=unit.layout.kind,
        text_column=unit.layout.columns.text,
        counts=counts,
        sketch=unit.part.sketch if unit.part.sketch and not unit.index else msgspec.UNSET,
        loss=loss if loss and loss != Loss() else msgspec.UNSET,
        passed_over=sorted(unit.layout.archive.passed_over if unit.layout.archive else ()) or msgspec.UNSET,
    )


def drain(pipeline: Pipeline, unit: Unit, ledger: Ledger, worker: Worker, keep: Callable[[Batch], Batch]) -> None:
    """Run a pipeline on a unit, and count. `keep` takes each batch, settles the ledger and returns what it kept."""
    for rows, documents, _ in pipeline.run(unit, ledger, worker):
        batch = keep(documents)
        keys, add = batch.keys, ledger.tally.add
        add("rows", rows.keys)
        add("kept", keys)
        add("tokens", keys, batch.lengths)
        add("trained_tokens", keys, batch.lengths if batch.mask is None else batch.count(batch.mask))
        add("unknown_tokens", keys[batch.rows_of(batch.positions(pipeline.encoder.unknown))])
        if batch.has("text"):
            add("text_bytes", keys, np.diff(raw_bytes(batch.rows["text"])[1]))
        if batch.has("exact") and batch.rows["exact"].false_count:
            add("normalized", keys[~batch.flags("exact")])


def formats_with_masks() -> str:
    return ", ".join(each.name for each in FORMATS.values() if each.holds_mask)


def no_room_for_masks(name: str) -> str:
    if FORMATS[name].holds_mask:
        return "it has labels on later lines, though its first lines have none. Give every line its labels."
    return (
        f"its labels leave tokens untrained, and the {name} format holds no loss mask, so they would be trained. "
        f"Choose another --format: {formats_with_masks()}."
    )
