"""The reduce stage of the shuffle: arrange each window of a shard into rows, and publish the shard and its record."""

from collections import Counter
from dataclasses import dataclass

import msgspec
import numpy as np
import pyarrow.compute as pc

from shardsmith.core.batch import Batch
from shardsmith.core.columns import CHAT
from shardsmith.core.metrics import Metric, metrics_of
from shardsmith.core.process import libraries
from shardsmith.core.recipe import ChatRecipe, PackRecipe
from shardsmith.core.results import Counts, total
from shardsmith.dataset.schema import FORMAT_VERSION, Record, length_histogram, recorded
from shardsmith.dataset.shard_writer import Publisher, publish_record
from shardsmith.executors.task import Task, Worker
from shardsmith.formats.base import ShardSpec
from shardsmith.packing.rows import arrange_rows
from shardsmith.shuffle.partitioning import ReduceUnit, ShardSet
from shardsmith.shuffle.spill import Spills


@dataclass(frozen=True)
class ReduceTask(Task[ReduceUnit, Record]):
    """Reads the partitions of one shard from the spills, and writes that shard."""

    spills: Spills
    recipe: PackRecipe
    spec: ShardSpec
    chat: ChatRecipe | None

    def check_node(self) -> None:
        self.spills.check_node()

    def metrics(self, outcome: Record) -> Counter[Metric]:
        return metrics_of(outcome.counts)

    def process(self, unit: ReduceUnit, worker: Worker) -> Record:
        """Write one shard. Running this again gives the same files."""
        output, spec, shard_set = self.spills.folder, self.spec, unit.shard_set
        counts, histogram = [], length_histogram(np.empty(0, np.int64))
        conversations = cut_documents = cut_conversations = 0
        bytes_per_token = unit.size / sum(int(window["tokens"].sum()) for window in unit.windows)
        with Publisher(output) as publisher, output.spooling():
            open_shard = publisher.open_shard(spec, shard_set.name, unit.index)
            for number, window in enumerate(unit.windows):
                documents = self.spills.read(window)
                counts.append(_counts(documents))
                histogram += length_histogram(documents.lengths)
                conversations += documents.rows[CHAT].true_count
                key = f"{shard_set.name} {unit.index} {number}"
                for rows in arrange_rows(documents, self.recipe, spec.recipe.pad_id, key):
                    open_shard.writer.write(rows)
                    open_shard.sequences += len(rows)
                    if self.recipe.seq_len:
                        second = rows.rows[CHAT].flatten().filter(pc.equal(rows.rows["piece"].flatten(), 1))
                        cut_documents += len(second)
                        cut_conversations += second.true_count
                    worker.advance(int(len(rows.ids) * bytes_per_token), len(rows.ids))
                del documents
            whole = total(counts)
            open_shard.documents, open_shard.tokens = whole.kept, whole.tokens
            shard = publisher.publish_shard(open_shard, self._folder_of(shard_set))
        shard.split, shard.phase = shard_set.split, shard_set.phase or msgspec.UNSET
        shard.chat = conversations == whole.kept
        record = Record(
            format_version=FORMAT_VERSION,
            recipe=spec.recipe.digest(),
            source=shard_set.name,
            fingerprint=self.recipe.inputs,
            tail="",
            part=unit.index,
            parts=unit.of,
            first_row=unit.index,
            input_format=spec.recipe.format,
            text_column=None,
            has_id=spec.has_id,
            masked=spec.masked,
            chat=self.chat if conversations else None,
            retokenized=0,
            needs_source=0,
            libraries=libraries(),
            counts=whole,
            length_histogram=recorded(histogram),
            shards=[shard],
            rejects=[],
            repairs=[],
            cut_documents=cut_documents,
            cut_conversations=cut_conversations,
            conversations=conversations if self.recipe.mixture else msgspec.UNSET,
        )
        publish_record(output, record)
        return record

    def _folder_of(self, shard_set: ShardSet) -> str:
        """Each split and each phase has its own folder, so that no path or pattern for one matches another."""
        if shard_set.phase:
            return f"shards/train/{shard_set.phase}"
        return f"shards/{shard_set.split}" if self.recipe.val_fraction else "shards"


def _counts(documents: Batch) -> Counts:
    return Counts(
        rows=len(documents),
        kept=len(documents),
        tokens=len(documents.ids),
        trained_tokens=len(documents.ids) if documents.mask is None else int(np.count_nonzero(documents.mask)),
        normalized=documents.rows["exact"].false_count,
    )
