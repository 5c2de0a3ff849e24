"""From an input file to proven, framed documents: the order of the rules for text, and what all flows share."""

from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import ClassVar, NamedTuple

from shardsmith.chat.encoder import ChatEncoder, Limits
from shardsmith.core.batch import Batch
from shardsmith.core.errors import DataError
from shardsmith.core.ledger import Ledger
from shardsmith.core.recipe import Recipe
from shardsmith.dataset.damage import check_sums
from shardsmith.executors.task import SERIAL, Outcome, Task, Worker
from shardsmith.formats import FORMATS
from shardsmith.sources.discovery import InputFile
from shardsmith.sources.layout import Part, ReadOptions
from shardsmith.sources.reading import Layout, probe, read
from shardsmith.steps import tokens
from shardsmith.steps.conventions import Conventions
from shardsmith.steps.roundtrip import check_roundtrip
from shardsmith.steps.text import validate_text
from shardsmith.steps.text_check import TextCheck, sample_texts
from shardsmith.tokenizer.encoder import Encoder
from shardsmith.tokenizer.kernels.library import one_thread


@dataclass(frozen=True, slots=True)
class Unit:
    """One part of one file. Its bounds depend on the file and the recipe, never on the workers."""

    file: InputFile
    layout: Layout
    part: Part
    index: int
    of: int
    conventions: Conventions | None = field(default=None, kw_only=True)
    """Of token rows that another tool wrote. Our own say where they are padded and cut."""
    poison_rows: tuple[tuple[int, str], ...] = field(default=(), kw_only=True)
    """Rows that are proven to crash a process, each with a sentence that says so."""
    sifted: tuple[Batch, Batch, Ledger] | None = field(default=None, kw_only=True)
    """If the rules have seen it together with others: its rows, the documents that are kept, and why."""

    @property
    def size(self) -> int:
        return self.part.size

    @property
    def name(self) -> str:
        return self.file.source


class FlowTask(Task[Unit, Outcome]):
    """A task that sends the rows of each unit through a flow."""

    rejects_poison_rows: ClassVar[bool] = False

    def limit_threads(self) -> AbstractContextManager[None]:
        return one_thread

    def can_reject_rows(self, unit: Unit) -> bool:
        # A migration's own kind of unit joins old shards with their source, and has no rows to leave out.
        return self.rejects_poison_rows and type(unit) is Unit

    def reject_row(self, unit: Unit, row: int, cause: str) -> Unit:
        return replace(unit, poison_rows=(*unit.poison_rows, (row, cause)))


class Read(NamedTuple):
    rows: Batch
    share: float
    """Of the unit, once these rows are done."""

    @property
    def span(self) -> range:
        first = self.rows.rows["row"][0].as_py() if len(self.rows) else 0
        return range(first, first + len(self.rows))

    def select(self, span: range) -> "Read":
        return Read(self.rows.slice(span.start - self.span.start, len(span)), self.share)


def report_progress(
    batches: Iterator[tuple[Batch, Batch, float]], unit: Unit, worker: Worker
) -> Iterator[tuple[Batch, Batch, float]]:
    reported = 0
    for rows, batch, share in batches:
        yield rows, batch, share
        position = int(share * unit.size)
        worker.advance(position - reported, len(batch.ids))
        reported = position
    worker.advance(unit.size - reported, 0)


@dataclass(frozen=True)
class Flow:
    encoder: Encoder
    recipe: Recipe
    text_column: str | None = None
    chat: ChatEncoder | None = None
    """Only once an input is known to hold conversations."""
    text_check: TextCheck | None = None
    """For the start of each file. A migration has none, since its inputs were accepted before."""

    @property
    def reader(self) -> "Flow":
        """The flow whose tokenizer says what the input's ids mean."""
        return self

    @cached_property
    def wanted(self) -> ReadOptions:
        recipe = self.recipe
        return ReadOptions(
            text_column=self.text_column,
            chat_column=recipe.chat_column,
            tokens=recipe.token_rows,
            part_bytes=recipe.shard_bytes,
            max_bytes=recipe.max_document_bytes,
            bos=recipe.bos_id,
            eos=recipe.eos_id,
            size=self.encoder.backend.size,
            prompt_columns=tuple(recipe.prompt_column),
            completion_column=recipe.completion_column,
            system_column=recipe.system_column,
        )

    @cached_property
    def _limits(self) -> Limits:
        recipe = self.recipe
        # Room for the EOS that such a format adds.
        length = recipe.max_length and recipe.max_length - FORMATS[recipe.format].scans_for_eos
        return Limits(length, recipe.max_document_bytes, recipe.max_unknown_share)

    def units(self, file: InputFile) -> list[Unit]:
        """A `DataError` gives the cause, and leaves naming the file to the caller."""
        if file.former_place:
            raise DataError("it is gone, and so are some of its shards. Restore it, or drop it with --prune.")
        layout, parts = probe(file, self.wanted)
        return [Unit(file, layout, part, index, len(parts)) for index, part in enumerate(parts)]

    def documents(self, unit: Unit, ledger: Ledger, worker: Worker = SERIAL) -> Iterator[tuple[Batch, Batch, float]]:
        """For each batch: the rows as read, the documents that are kept, and the share of the unit done."""

        def apply_rules(item: Read) -> tuple[Batch, Batch, float, Ledger]:
            own = Ledger()
            poison_rows = {row - item.span.start: cause for row, cause in unit.poison_rows if row in item.span}
            return item.rows, self.apply(own.drop(item.rows, "worker_crash", poison_rows), unit, own), item.share, own

        if unit.sifted:
            rows, batch, own = unit.sifted
            ledger.take_over(own)
            yield rows, batch, 1.0
            return
        for rows, batch, share, own in worker.map(apply_rules, self.reads(unit)):
            ledger.take_over(own)
            yield rows, batch, share

    def reads(self, unit: Unit) -> Iterator[Read]:
        file = unit.file.held()
        if not unit.index:
            check_sums(file)
        check, column = (None if unit.index else self.text_check), unit.layout.columns.text
        for rows, share in read(file, unit.layout, unit.part, self.wanted):
            if check and column:
                check.refuse(sample_texts(rows.rows["text"]), column, str(file.location))
                check = None
            yield Read(rows, share)

    def is_row_by_row(self, unit: Unit) -> bool:
        """Whether `apply` makes the same of each row, whatever else is in its batch."""
        return not (unit.layout.columns.chat or self.recipe.token_rows)

    def apply(self, rows: Batch, unit: Unit, ledger: Ledger) -> Batch:
        if self.chat and unit.layout.columns.needs_template:
            return self.chat.encode(rows, self._limits, ledger)
        batch = tokens.add_bos_eos(self.encode(rows, ledger), self.recipe.bos_id, self.recipe.eos_id, ledger)
        ledger.repaired(batch, "special_kept_as_text", batch.flags("spells_special"))
        return batch

    def encode(self, rows: Batch, ledger: Ledger) -> Batch:
        """Proven ids for each text, with no frame."""
        encoder, recipe, vocabulary = self.encoder, self.recipe, self.encoder.vocabulary
        batch = validate_text(rows, recipe.max_document_bytes, ledger)
        batch = encoder.encode(batch, ledger)
        batch = tokens.check_range(batch, vocabulary.size, vocabulary.gaps, ledger)
        batch = check_roundtrip(batch, encoder.backend, vocabulary, recipe.max_unknown_share, ledger)
        return tokens.check_inside(batch, encoder.forbidden, ledger)
