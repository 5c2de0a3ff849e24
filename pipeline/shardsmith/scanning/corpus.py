"""Open the outputs that a command scans, divide them into units, and read a unit's documents."""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from shardsmith.config.commands import ScanConfig
from shardsmith.core.batch import Batch, Offsets, concatenate, offsets_of, portion_bounds
from shardsmith.core.errors import ConfigError, DataError
from shardsmith.core.inherited import swap_places
from shardsmith.core.recipe import Recipe
from shardsmith.dataset import drop_list
from shardsmith.dataset.damage import check_reads, check_sum, damaged, explain_damage
from shardsmith.dataset.reader import DatasetReader
from shardsmith.dataset.shard_reader import ShardReader
from shardsmith.executors.task import Worker
from shardsmith.sources.discovery import InputFile
from shardsmith.sources.reading import check_unchanged
from shardsmith.storage import Location

UNIT_TOKENS = 1 << 23
"""Neighbouring shards share a unit up to about this size. A shard is never divided."""
DOCUMENT = pa.schema({"sequence": pa.int64(), "source": pa.string(), "row": pa.int64(), "id": pa.string()})
"""The columns of the documents that are read. `sequence` counts stored rows from the start of their output."""

# A small block of a binary shard fits the CPU's cache. A large one suits remote storage, or reading only some rows.
_SMALL_BLOCK_TOKENS, _LARGE_BLOCK_TOKENS = 1 << 19, 1 << 20
_HEAP_BYTES = 16 << 20


class ScanShard(NamedTuple):
    file: InputFile
    first_sequence: int
    documents: int
    tokens: int


@dataclass(frozen=True)
class ScanUnit:
    """Neighbouring shards of one output."""

    number: int
    output: int
    """The output's place among the inputs."""
    recipe: Recipe
    shards: list[ScanShard]
    name: str = "one unit of the scan"

    @property
    def size(self) -> int:
        return sum(shard.file.stat.size for shard in self.shards)


@dataclass(frozen=True)
class Corpus:
    """The checked inputs of a scan, in the order in which they were given, and the drop list to write."""

    outputs: list[DatasetReader]
    units: list[ScanUnit]
    target: Location

    @property
    def documents(self) -> int:
        return sum(output.head.counts.kept for output in self.outputs)

    @property
    def tokens(self) -> int:
        return sum(output.head.counts.tokens for output in self.outputs)


def open_corpus(config: ScanConfig, command: str) -> Corpus:
    """Open the inputs, and refuse any that cannot be scanned. Nothing is written."""
    outputs: dict[str, DatasetReader] = {}
    for folder in Location.of_all(config.inputs, config.input_storage_options):
        if folder.real_path() in outputs:
            raise ConfigError(f"The output {folder} is given twice. Name each output once.")
        output = outputs[folder.real_path()] = DatasetReader(folder)
        output.require_usable_by(command)
        output.check_counts()
    readers = list(outputs.values())
    target = drop_list.choose_file(config.output, config.output_storage_options, readers, command)
    return Corpus(readers, _plan_units(readers), target)


def _plan_units(outputs: list[DatasetReader]) -> list[ScanUnit]:
    units: list[ScanUnit] = []
    for index, output in enumerate(outputs):
        firsts = drop_list.first_sequences(output.manifest).tolist()
        shards = [
            ScanShard(output.input(shard), first, shard.documents, shard.tokens)
            for shard, first in zip(output.manifest.shards, firsts, strict=False)
            if shard.documents
        ]
        bounds = portion_bounds(offsets_of([shard.tokens for shard in shards]), UNIT_TOKENS).tolist()
        for start, stop in itertools.pairwise(bounds):
            units.append(ScanUnit(len(units), index, output.head.recipe, shards[start:stop]))
    return units


def read_documents(unit: ScanUnit, worker: Worker, columns: pa.Schema = DOCUMENT) -> Iterator[Batch]:
    """Yield the unit's whole documents in order, without padding. A column that a shard lacks is null."""
    # Once it has freed a buffer this large, glibc reuses the memory of blocks instead of mapping fresh pages for each.
    np.empty(_HEAP_BYTES, np.uint8)
    for shard in unit.shards:
        documents = tokens = 0
        block_tokens = _SMALL_BLOCK_TOKENS if shard.file.location.is_local else _LARGE_BLOCK_TOKENS
        with _open_shard(shard, unit.recipe, block_tokens) as reader:
            for batch in reader.documents():
                documents, tokens = documents + len(batch), tokens + len(batch.ids)
                worker.advance(shard.file.stat.size * len(batch.ids) // shard.tokens, len(batch.ids))
                yield _as_documents(batch, shard, columns)
            if (documents, tokens) != (shard.documents, shard.tokens):
                cause = f"it holds {documents:,} documents and {tokens:,} tokens, unlike the manifest's counts"
                raise damaged(cause, "wrong_count")


def read_chosen(unit: ScanUnit, sequences: Offsets) -> Iterator[Batch]:
    """Yield only the documents that start at these ascending sequences. Blocks that hold none are left unread."""
    cuts = sequences.searchsorted([shard.first_sequence for shard in unit.shards[1:]])
    for shard, chosen in zip(unit.shards, np.split(sequences, cuts), strict=True):
        if len(chosen):
            with _open_shard(shard, unit.recipe, _LARGE_BLOCK_TOKENS) as reader:
                for batch in _take_documents(reader, chosen - shard.first_sequence):
                    yield _as_documents(batch, shard, DOCUMENT)


def _take_documents(reader: ShardReader, firsts: Offsets) -> Iterator[Batch]:
    """Yield the documents that start in these rows. Unless an output is packed, a document's rows are neighbours."""
    provenance = reader.provenance
    counts = np.ones(len(firsts), np.int64)
    if "piece" in provenance.schema.names:
        starts = np.append(np.flatnonzero(provenance["piece"].to_numpy() == 0), len(provenance))
        counts = starts[starts.searchsorted(firsts, "right")] - firsts
    bounds = offsets_of(counts)
    rows = np.repeat(firsts - bounds[:-1], counts) + np.arange(bounds[-1])
    held: list[Batch] = []
    rows_read = documents_done = 0
    for batch in reader.read_rows(rows):
        held.append(batch)
        rows_read += len(batch)
        # The last document may go on in the next block.
        whole = int(bounds.searchsorted(rows_read, "right")) - 1
        if whole > documents_done:
            pieces = concatenate(held) if len(held) > 1 else batch
            own = bounds[documents_done : whole + 1] - bounds[documents_done]
            done = pieces.slice(0, int(own[-1]))
            yield Batch(done.rows.take(own[:-1]), done.ids, done.offsets[own], done.mask)
            held = [pieces.slice(len(done), len(pieces) - len(done))] if len(done) < len(pieces) else []
            documents_done = whole


def _as_documents(batch: Batch, shard: ScanShard, columns: pa.Schema) -> Batch:
    batch = batch.with_column("sequence", batch.rows["sequence"].to_numpy() + shard.first_sequence)
    return replace(batch, rows=replace(batch, rows=swap_places(batch.rows)).columns(columns))


@contextmanager
def _open_shard(shard: ScanShard, recipe: Recipe, block_tokens: int) -> Iterator[ShardReader]:
    """Open a shard so that every byte that is read has been compared with a checksum."""
    file = shard.file.held()
    try:
        with explain_damage(file):
            for each in file.files.values():
                if each.name not in file.block_lists:
                    check_sum(each, file.checksums.get(each.name))
            yield ShardReader(check_reads(file), recipe, block_tokens)
        check_unchanged(shard.file)
    except DataError as error:
        raise DataError(f"Cannot read {file.location}: {error}") from None
