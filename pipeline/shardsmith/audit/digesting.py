"""Digests of a shard's documents, which do not depend on its format, its division into units or their order."""

from dataclasses import dataclass

import numpy as np

from shardsmith.build.pipeline import Pipeline, PipelineTask, Unit
from shardsmith.core.batch import Batch
from shardsmith.core.errors import DataError
from shardsmith.core.ledger import Ledger
from shardsmith.dataset.document_hashes import hash_documents
from shardsmith.executors.task import Worker


def outline(batch: Batch) -> int:
    """Sum a hash of each document's length and middle id. Shards whose sums differ hold different documents."""
    middles = batch.ids_at(batch.offsets[:-1] + (batch.lengths >> 1))
    values = (batch.lengths << 32 | middles.astype(np.int64)).view(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    return int((values ^ values >> np.uint64(29)).sum())


@dataclass(frozen=True)
class Digesting(PipelineTask[tuple[str, int | None]]):
    """Sums a hash of every id of each document. It gives a unit's source and sum, or None if it cannot be read."""

    pipeline: Pipeline

    def process(self, unit: Unit, worker: Worker) -> tuple[str, int | None]:
        total = 0
        try:
            for _, batch, _ in self.pipeline.run(unit, Ledger(), worker):
                total += sum(hash_documents(batch, []).tolist())
        except DataError:
            return unit.file.source, None
        return unit.file.source, total
