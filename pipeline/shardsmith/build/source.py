"""The source of a pipeline: it divides input files into units, and reads each unit in chunks."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple, Protocol

import numpy as np
import pyarrow as pa

from shardsmith.build.templating import hidden_template
from shardsmith.build.units import Unit
from shardsmith.core.batch import Batch
from shardsmith.core.condition import parse_condition
from shardsmith.core.errors import DataError
from shardsmith.core.ledger import Ledger
from shardsmith.core.recipe import Recipe
from shardsmith.core.tally import row_keys
from shardsmith.dataset.damage import check_sums
from shardsmith.sources.discovery import InputFile
from shardsmith.sources.layout import BATCH_BYTES, ReadOptions
from shardsmith.sources.reading import probe, read, read_texts, snapshot
from shardsmith.steps import Step, apply_steps
from shardsmith.storage import for_each
from shardsmith.tokenizer.encoder import Encoder

_PREFETCHED_FILES = 64


class Processed(NamedTuple):
    rows: Batch
    """The rows as they were read."""
    documents: Batch
    """What the steps have kept of the rows."""
    share: float
    """The share of the unit that is now done."""


class Chunk(Protocol):
    """What a source yields: the work for one core at one time."""

    @property
    def unit(self) -> Unit: ...

    def process(self, steps: list[Step], ledger: Ledger) -> Processed: ...


class RowChunk(NamedTuple):
    """Consecutive rows of a unit. After a crash, an executor bisects them to find the cause."""

    unit: Unit
    rows: Batch
    share: float
    start: int = 0
    """How many rows of the unit come before these."""

    @property
    def span(self) -> range:
        return range(self.start, self.start + len(self.rows))

    def select(self, span: range) -> "RowChunk":
        return self._replace(rows=self.rows.slice(span.start - self.start, len(span)), start=span.start)

    def process(self, steps: list[Step], ledger: Ledger) -> Processed:
        poison = {row - self.start: cause for row, cause in self.unit.poison_rows if row in self.span}
        documents = apply_steps(steps, ledger.drop(self.rows, "worker_crash", poison), ledger)
        return Processed(self.rows, documents, self.share)


@dataclass(frozen=True)
class Source:
    """Reads input files as they are. A subclass adds what one kind of command needs."""

    options: ReadOptions
    joins_files: ClassVar[bool] = True
    """Whether one chunk may hold several files of a group. The steps must then be the same for all of them."""

    def units(self, file: InputFile) -> list[Unit]:
        """Divide a file into units. A `DataError` gives only the cause, and the caller names the file."""
        if file.former_place:
            raise DataError("it is gone, and so are some of its shards", "Restore it, or drop it with --prune.")
        layout, parts = probe(file, self.options)
        return [Unit(file, layout, part, index, len(parts)) for index, part in enumerate(parts)]

    def check(self, units: Sequence[Unit]) -> None:
        """Raise a `ConfigError`, before any work, if reading these units would take a guess."""

    def chunks(self, unit: Unit, ledger: Ledger) -> Iterator[Chunk]:
        start = 0
        for chunk in self._read_group(unit) if unit.followers else self.read(unit):
            yield chunk._replace(unit=replace(chunk.unit, poison_rows=unit.poison_rows), start=start)
            start += len(chunk.rows)

    def _read_group(self, unit: Unit) -> Iterator[RowChunk]:
        """The steps cost half a millisecond for each chunk, so the rows of tiny files are joined."""
        if all(member.layout.kind == "text" for member in (unit, *unit.followers)):
            yield from self._read_texts(unit.members)
            return
        held: list[tuple[int, RowChunk]] = []
        held_bytes, done, size = 0, 0, max(unit.size, 1)
        for place, member in enumerate(_prefetch(unit.members)):
            for chunk in self.read(member):
                is_full = held_bytes >= BATCH_BYTES * 3 // 4 or not self.joins_files
                if held and (is_full or held[0][1].rows.rows.schema != chunk.rows.rows.schema):
                    yield _join(held)
                    held, held_bytes = [], 0
                held.append((place, chunk._replace(share=(done + chunk.share * member.size) / size)))
                held_bytes += chunk.rows.rows.nbytes
            done += member.size
        if held:
            yield _join(held)

    def _read_texts(self, members: list[Unit]) -> Iterator[RowChunk]:
        """Each file is one row, so many are read into one batch."""
        start, size = 0, 0
        for end, member in enumerate(members, 1):
            size, columns = size + member.weight, member.layout.columns
            if end == len(members) or size >= BATCH_BYTES or members[end].layout.columns != columns:
                rows = read_texts([each.file for each in members[start:end]], columns, self.options)
                yield RowChunk(member, rows.with_column("row", row_keys(np.arange(start, end))), end / len(members))
                start, size = end, 0

    def read(self, unit: Unit) -> Iterator[RowChunk]:
        """Read one part of one file."""
        file = unit.file.held()
        if not unit.index:
            check_sums(file)
        for rows, share in read(file, unit.layout, unit.part, self.options):
            yield RowChunk(unit, rows, share)


def _prefetch(members: list[Unit]) -> Iterator[Unit]:
    """Fetch small remote files many at a time, since each request mostly waits."""
    if members[0].file.location.is_local:
        yield from members
        return
    for start in range(0, len(members), _PREFETCHED_FILES):
        some = members[start : start + _PREFETCHED_FILES]
        yield from for_each(lambda unit: replace(unit, file=snapshot(unit.file)), some, [some[0].file.location])


def _join(chunks: list[tuple[int, RowChunk]]) -> RowChunk:
    """Make one chunk of chunks that each come with their file's place in the group, and give its rows their keys."""
    places, batches = [place for place, _ in chunks], [chunk.rows for _, chunk in chunks]
    rows = batches[0] if len(batches) == 1 else Batch.of_rows(pa.concat_batches([batch.rows for batch in batches]))
    keys = row_keys(np.repeat(places, list(map(len, batches))), rows.keys)
    return chunks[-1][1]._replace(rows=rows.with_column("row", keys))


def read_options(recipe: Recipe, encoder: Encoder, text_column: str | None) -> ReadOptions:
    return ReadOptions(
        text_column=text_column,
        chat_column=recipe.chat_column,
        tokens=recipe.token_rows,
        part_bytes=recipe.shard_bytes,
        max_bytes=recipe.max_document_bytes,
        bos=recipe.bos_id,
        eos=recipe.eos_id,
        size=encoder.backend.size,
        prompt_columns=tuple(recipe.prompt_column),
        completion_column=recipe.completion_column,
        system_column=recipe.system_column,
        metadata=recipe.metadata,
        id_column=None if recipe.token_rows else recipe.id_column,
        template=None if recipe.token_rows else hidden_template(recipe),
        where=None if (sql := (recipe.filters or {}).get("where")) is None else parse_condition(sql),
    )
