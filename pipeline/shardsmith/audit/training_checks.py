"""The checks before training that `verify --deep` adds: repeated spans, and ids that hardly occur. Both give notes."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shardsmith.audit.rare_tokens import cap_counts, describe_rare_tokens
from shardsmith.audit.repeated_spans import RepeatedSpans, find_spans
from shardsmith.build.units import Unit
from shardsmith.core.batch import Batch
from shardsmith.core.recipe import Recipe
from shardsmith.core.results import Verification
from shardsmith.dataset.reader import DatasetReader
from shardsmith.dataset.shard_reader import ShardReader
from shardsmith.tokenizer.encoder import Encoder


class Survey(NamedTuple):
    """What the checks found in one unit."""

    id_counts: NDArray[np.uint8]
    spans: list[pa.RecordBatch]


class Surveyor:
    """Runs the checks on the batches of one unit."""

    def __init__(self, encoder: Encoder, has_pieces: bool) -> None:
        """A shard `has_pieces` if `--max-length` cut some of its documents into several rows."""
        self._encoder, self._has_pieces = encoder, has_pieces
        self._spans: list[pa.RecordBatch] = []
        self.id_counts = np.zeros(encoder.vocabulary.size, np.int64)

    def add(self, batch: Batch) -> None:
        # `np.bincount` would first copy the ids to 64 bits, and takes two to three times as long.
        np.add.at(self.id_counts, batch.ids, 1)
        if not self._has_pieces:
            self._spans += find_spans(batch, batch.keys, self._encoder)

    def finish(self, unit: Unit, recipe: Recipe) -> Survey:
        # A run may cross the cut between two pieces, and so between two units. The first unit reads whole documents.
        if self._has_pieces and unit.index == 0:
            for documents in ShardReader(unit.file, recipe).documents():
                self._spans += find_spans(documents, documents.rows["sequence"].to_numpy(), self._encoder)
        return Survey(cap_counts(self.id_counts), self._spans)


class TrainingChecks:
    """Adds up the surveys of all units on the driver."""

    def __init__(self, encoder: Encoder, lists_spans: bool) -> None:
        self._encoder, self._id_counts = encoder, np.zeros(encoder.vocabulary.size, np.int64)
        self.spans = RepeatedSpans(keeps_all=lists_spans)

    def add(self, shard: str, survey: Survey) -> None:
        self._id_counts += survey.id_counts
        self.spans.add(shard, survey.spans)

    def describe(self, report: Verification, output: DatasetReader | None) -> None:
        self.spans.describe(report, output)
        # The ids of a shard or a document with a fault may not have been counted.
        if report.tokens and not report.findings:
            describe_rare_tokens(self._id_counts, self._encoder, report)
