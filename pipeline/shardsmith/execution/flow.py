"""From an input file to proven, framed documents. `run`, `repair` and `verify` all go through here."""

from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from shardsmith.batch import CHAT, STARTS, Batch
from shardsmith.chat.encoding import ChatEncoder, Limits
from shardsmith.chat.stored import check_messages
from shardsmith.execution.doubts import doubts
from shardsmith.formats import FORMATS
from shardsmith.inputs.layout import Part, Wanted, opening
from shardsmith.inputs.listing import InputFile
from shardsmith.inputs.reading import Layout, check_sums, probe, read
from shardsmith.ledger import Ledger
from shardsmith.recipe import Recipe
from shardsmith.rules import labels, padding, tokens, turns
from shardsmith.rules.columns import unpack
from shardsmith.rules.roundtrip import check_roundtrip
from shardsmith.rules.spelling import check_text
from shardsmith.rules.survey import Habits, survey
from shardsmith.rules.text import drop_unparsed, screen
from shardsmith.rules.turns import TurnRules
from shardsmith.tokenizer.encoder import Encoder

Map = Callable[[Callable[[Any], Any], Iterator[Any]], Iterator[Any]]
"""Like `map`, but it may work on several items at once."""

_SURVEY_TOKENS = 1 << 18
_SURVEY_ROWS = 16


@dataclass(frozen=True)
class Unit:
    """One part of one file. Its bounds depend on the file and the recipe, never on the workers."""

    file: InputFile
    layout: Layout
    ours: bool
    habits: Habits
    part: Part
    index: int
    of: int


@dataclass(frozen=True)
class Flow:
    encoder: Encoder
    recipe: Recipe
    text_column: str | None = None
    turn_rules: TurnRules | None = None
    """For token rows."""
    chat: ChatEncoder | None = None
    """Only once an input is known to hold conversations."""

    @property
    def reader(self) -> "Flow":
        """The flow whose tokenizer says what the input's ids mean."""
        return self

    @cached_property
    def wanted(self) -> Wanted:
        recipe = self.recipe
        return Wanted(
            text_column=self.text_column,
            chat_column=recipe.chat_column,
            tokens=recipe.token_rows,
            part_bytes=recipe.shard_bytes,
            max_bytes=recipe.max_document_bytes,
            bos=recipe.bos_id,
            eos=recipe.eos_id,
            size=self.encoder.backend.size,
        )

    @cached_property
    def _limits(self) -> Limits:
        recipe = self.recipe
        # Room for the EOS that such a format adds.
        length = recipe.max_length and recipe.max_length - FORMATS[recipe.format].scans_for_eos
        return Limits(length, recipe.max_document_bytes, recipe.max_unknown_share)

    def units(self, file: InputFile) -> list[Unit]:
        """A `DataError` gives the cause, and leaves naming the file to the caller."""
        layout, parts = probe(file, self.wanted)
        # Our own shards say where they are padded and cut.
        ours = bool(file.checksums) or "provenance" in file.sides or STARTS in layout.columns.others
        habits = self._habits(file, layout, parts) if self.recipe.token_rows and not ours else Habits()
        return [Unit(file, layout, ours, habits, part, index, len(parts)) for index, part in enumerate(parts)]

    def _habits(self, file: InputFile, layout: Layout, parts: list[Part]) -> Habits:
        """Survey the file's first rows, however it is divided."""
        batch = None
        for size in _SURVEY_TOKENS, 16 * _SURVEY_TOKENS:
            with closing(read(file, layout, opening(parts, 4 * size), self.wanted, size)) as batches:
                batch, share = next(batches, (None, 1))
            if batch is None or len(batch) >= _SURVEY_ROWS or not layout.binary or (share == 1 and len(parts) == 1):
                break
        chunked = layout.binary.tokens if layout.binary and layout.binary.may_be_chunked else None
        return Habits() if batch is None else self._survey(self._unpack(batch, Ledger()), chunked)

    def _survey(self, batch: Batch, chunked_tokens: int | None) -> Habits:
        assert self.recipe.token_rows
        habits = survey(batch, self.encoder.roles, self.recipe.token_rows, chunked_tokens)
        return habits._replace(ending=None) if habits.ending is not None and self._is_chat(batch) else habits

    def _watch(self, batch: Batch, unit: Unit) -> None:
        """A file that is sorted by length shows its habits late."""
        stated = self.recipe.token_rows
        if unit.ours or unit.habits.chunk or len(batch) < _SURVEY_ROWS or (batch.lasts == self.encoder.roles.eos).all():
            return
        if stated and not doubts(unit.habits, self.encoder, stated):
            for doubt in doubts(self._survey(batch, None)._replace(ending=None), self.encoder, stated):
                doubt.document = batch.rows["row"][0].as_py()
                raise doubt

    def documents(self, unit: Unit, ledger: Ledger, each: Map = map) -> Iterator[tuple[Batch, Batch, float]]:
        """For each batch: the rows as read, the documents that are kept, and the share of the unit done."""

        def apply_rules(item: tuple[Batch, float]) -> tuple[Batch, Batch, float, Ledger]:
            (rows, share), own = item, Ledger()
            return rows, self.apply(rows, unit, own), share, own

        if not unit.index:
            check_sums(unit.file)
        for rows, batch, share, own in each(apply_rules, read(unit.file, unit.layout, unit.part, self.wanted)):
            ledger.take_over(own)
            yield rows, batch, share

    def apply(self, rows: Batch, unit: Unit, ledger: Ledger) -> Batch:
        if self.recipe.token_rows:
            return self._from_tokens(rows, unit, ledger)
        if self.chat and unit.layout.columns.needs_template:
            return self.chat.documents(rows, self._limits, ledger)
        return self.from_text(rows, ledger)

    def from_text(self, rows: Batch, ledger: Ledger) -> Batch:
        batch = tokens.frame(self.encode(rows, ledger), self.recipe.bos_id, self.recipe.eos_id, ledger)
        ledger.repaired(batch, "special_kept_as_text", batch.flags("spells_special"))
        return batch

    def encode(self, rows: Batch, ledger: Ledger) -> Batch:
        """Proven ids for each text, with no frame."""
        encoder, recipe, vocabulary = self.encoder, self.recipe, self.encoder.vocabulary
        batch = screen(rows, recipe.max_document_bytes, ledger)
        batch = encoder.encode(batch, ledger)
        batch = tokens.check_range(batch, vocabulary.size, vocabulary.gaps, ledger)
        batch = check_roundtrip(batch, encoder.backend, vocabulary, recipe.max_unknown_share, ledger)
        return tokens.check_inside(batch, encoder.forbidden, ledger)

    def _is_chat(self, batch: Batch) -> bool:
        assert self.turn_rules
        vocabulary = self.encoder.vocabulary
        batch = padding.strip_masked(batch, self.encoder.roles, None, Ledger())
        batch = tokens.check_range(batch, vocabulary.size, vocabulary.gaps, Ledger())
        return turns.recognize(batch, self.turn_rules, self.encoder.roles.eos, vocabulary).has(CHAT)

    def _unpack(self, rows: Batch, ledger: Ledger) -> Batch:
        return unpack(drop_unparsed(rows, ledger), ledger)

    def _from_tokens(self, rows: Batch, unit: Unit, ledger: Ledger) -> Batch:
        stated, habits, roles = self.recipe.token_rows, unit.habits, self.encoder.roles
        assert stated
        batch = self._unpack(rows, ledger)
        self._watch(batch, unit)
        if habits.chunk and len(batch.ids):
            batch = tokens.as_chunked(batch, habits.chunk, roles.eos)
        batch = padding.strip_masked(batch, roles, self.recipe.pad_to, ledger)
        batch = padding.strip_unmasked(batch, roles, habits.padder, stated, ledger)
        batch = tokens.check_range(batch, self.encoder.vocabulary.size, self.encoder.vocabulary.gaps, ledger)
        if stated.windows:
            batch = tokens.as_windows(batch, roles.bos, roles.eos)
        elif stated.truncated_at:
            batch = tokens.as_truncated(batch, stated.truncated_at, roles.eos)
        rules, vocabulary = self.turn_rules, self.encoder.vocabulary
        assert rules
        if unit.file.is_chat:
            batch = batch.with_column(CHAT, np.ones(len(batch), bool))
        else:
            batch = turns.recognize(batch, rules, roles.eos, vocabulary)
        batch = turns.mend(batch, rules, roles.eos, vocabulary, ledger)
        batch = labels.train_eos(batch, roles.eos, ledger)
        adds_bos = roles.bos is not None and (rules.writes_bos or ~batch.flags(CHAT, False))
        batch = tokens.frame(batch, roles.opener, roles.eos, ledger, adds_bos)
        batch = tokens.check_size(batch, self.recipe.max_document_bytes, ledger)
        batch = labels.check_trained(batch, unit.ours, ledger)
        batch = turns.check_turns(batch, rules, vocabulary, ledger)
        batch = check_text(check_messages(batch, self.encoder, ledger), self.encoder, ledger)
        tokens.remark_eos_inside(batch, roles.bos, roles.eos, ledger)
        return batch
