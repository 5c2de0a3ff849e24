"""A pipeline is a source of rows and a list of steps. A task runs it on each unit, and hands the result to a sink."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from typing import ClassVar, NamedTuple, Protocol

from shardsmith.chat.spec import Chat
from shardsmith.core.batch import Batch
from shardsmith.core.errors import DataError
from shardsmith.core.ledger import Ledger
from shardsmith.core.recipe import Recipe
from shardsmith.dataset.damage import check_sums
from shardsmith.executors.task import SERIAL, Outcome, Task, Worker
from shardsmith.sources.discovery import InputFile
from shardsmith.sources.layout import Part, ReadOptions
from shardsmith.sources.reading import Layout, probe, read
from shardsmith.steps import Step, apply_steps
from shardsmith.steps.conventions import Conventions
from shardsmith.tokenizer.encoder import Encoder
from shardsmith.tokenizer.kernels.library import one_thread


@dataclass(frozen=True, slots=True)
class Unit:
    """A unit of work: one part of one file. Its bounds depend on the file and the recipe, never on the workers."""

    file: InputFile
    layout: Layout
    part: Part
    index: int
    of: int
    """The number of parts in the file."""
    conventions: Conventions | None = field(default=None, kw_only=True)
    """The padding and truncation inferred from another tool's shard. Our own shards record theirs."""
    poison_rows: tuple[tuple[int, str], ...] = field(default=(), kw_only=True)
    """The rows that are proven to crash a process, each with a sentence that says so."""

    @property
    def size(self) -> int:
        return self.part.size

    @property
    def name(self) -> str:
        return self.file.source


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

    @property
    def span(self) -> range:
        first = self.rows.rows["row"][0].as_py() if len(self.rows) else 0
        return range(first, first + len(self.rows))

    def select(self, span: range) -> "RowChunk":
        return self._replace(rows=self.rows.slice(span.start - self.span.start, len(span)))

    def process(self, steps: list[Step], ledger: Ledger) -> Processed:
        poison = {row - self.span.start: cause for row, cause in self.unit.poison_rows if row in self.span}
        documents = apply_steps(steps, ledger.drop(self.rows, "worker_crash", poison), ledger)
        return Processed(self.rows, documents, self.share)


@dataclass(frozen=True)
class Source:
    """Divides input files into units, and reads each unit in chunks."""

    options: ReadOptions

    def units(self, file: InputFile) -> list[Unit]:
        """Divide a file into units. A `DataError` gives only the cause, and the caller names the file."""
        if file.former_place:
            raise DataError("it is gone, and so are some of its shards", "Restore it, or drop it with --prune.")
        layout, parts = probe(file, self.options)
        return [Unit(file, layout, part, index, len(parts)) for index, part in enumerate(parts)]

    def check(self, units: Sequence[Unit]) -> None:
        """Raise a `ConfigError`, before any work, if reading these units would take a guess."""

    def chunks(self, unit: Unit, ledger: Ledger) -> Iterator[Chunk]:
        return self.read(unit)

    def read(self, unit: Unit) -> Iterator[RowChunk]:
        file = unit.file.held()
        if not unit.index:
            check_sums(file)
        for rows, share in read(file, unit.layout, unit.part, self.options):
            yield RowChunk(unit, rows, share)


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
    )


@dataclass(frozen=True)
class Pipeline:
    """A source of batches, and the steps that are applied to each batch."""

    source: Source
    steps: Callable[[Unit], list[Step]]
    """Gives the steps for a unit, which depend on whether it holds text, conversations or token rows."""
    encoder: Encoder
    """The tokenizer whose ids come out."""
    recipe: Recipe
    chat: Chat | None = None
    """The template that renders conversations. It is set only once an input is known to hold some."""

    def run(self, unit: Unit, ledger: Ledger, worker: Worker = SERIAL) -> Iterator[Processed]:
        """Send each chunk of a unit through the steps. The results, and their entries in the ledger, come in order."""

        def process(chunk: Chunk) -> tuple[Processed, Ledger]:
            own = Ledger()
            return chunk.process(self.steps(chunk.unit), own), own

        reported = 0
        for processed, own in worker.map(process, self.source.chunks(unit, ledger)):
            ledger.take_over(own)
            yield processed
            position = int(processed.share * unit.size)
            worker.advance(position - reported, len(processed.documents.ids))
            reported = position
        worker.advance(unit.size - reported, 0)


class PipelineTask(Task[Unit, Outcome]):
    """A task that runs a pipeline on each unit. What it does with the documents makes it the pipeline's sink."""

    rejects_poison_rows: ClassVar[bool] = False

    def limit_threads(self) -> AbstractContextManager[None]:
        return one_thread

    def can_reject_rows(self, unit: Unit) -> bool:
        return self.rejects_poison_rows

    def reject_row(self, unit: Unit, row: int, cause: str) -> Unit:
        return replace(unit, poison_rows=(*unit.poison_rows, (row, cause)))
