"""The order of the rules for token rows. `repair` writes what they leave, and `verify` reports what they do."""

from contextlib import closing
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from shardsmith.batch import CHAT, STARTS, Batch
from shardsmith.chat.stored import check_messages, turn_rules, usable_chat
from shardsmith.execution.doubts import doubts
from shardsmith.execution.flow import Flow, Unit
from shardsmith.inputs.layout import Part, opening
from shardsmith.inputs.listing import InputFile
from shardsmith.inputs.reading import Layout, read
from shardsmith.ledger import Ledger
from shardsmith.options import Settings
from shardsmith.recipe import Recipe, TokenRows
from shardsmith.rules import labels, padding, tokens, turns
from shardsmith.rules.columns import unpack
from shardsmith.rules.spelling import check_text
from shardsmith.rules.survey import Habits, survey
from shardsmith.rules.text import drop_unparsed
from shardsmith.rules.turns import TurnRules
from shardsmith.tokenizer.encoder import Encoder

_SURVEY_TOKENS = 1 << 18
_SURVEY_ROWS = 16


@dataclass(frozen=True, kw_only=True)
class TokenFlow(Flow):
    turn_rules: TurnRules

    @classmethod
    def of(cls, encoder: Encoder, recipe: Recipe, settings: Settings, text_column: str | None = None) -> Self:
        """The settings say which chat template the conversations follow."""
        return cls(encoder, recipe, text_column, turn_rules=turn_rules(encoder, usable_chat(encoder, settings)))

    @property
    def stated(self) -> TokenRows:
        return self.recipe.token_rows or TokenRows()

    def units(self, file: InputFile) -> list[Unit]:
        units = super().units(file)
        layout = units[0].layout
        if file.checksums or "provenance" in file.sides or STARTS in layout.columns.others:
            return units
        habits = self._habits(file, layout, [unit.part for unit in units])
        return [replace(unit, habits=habits) for unit in units]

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
        habits = survey(batch, self.encoder.roles, self.stated, chunked_tokens)
        return habits._replace(ending=None) if habits.ending is not None and self._is_chat(batch) else habits

    def _watch(self, batch: Batch, unit: Unit) -> None:
        """A file that is sorted by length shows its habits late."""
        stated = self.stated
        if (
            unit.habits is None
            or unit.habits.chunk
            or len(batch) < _SURVEY_ROWS
            or (batch.lasts == self.encoder.roles.eos).all()
        ):
            return
        if not doubts(unit.habits, self.encoder, stated):
            for doubt in doubts(self._survey(batch, None)._replace(ending=None), self.encoder, stated):
                doubt.document = batch.rows["row"][0].as_py()
                raise doubt

    def _is_chat(self, batch: Batch) -> bool:
        vocabulary = self.encoder.vocabulary
        batch = padding.strip_masked(batch, self.encoder.roles, None, Ledger())
        batch = tokens.check_range(batch, vocabulary.size, vocabulary.gaps, Ledger())
        return turns.recognize(batch, self.turn_rules, self.encoder.roles.eos, vocabulary).has(CHAT)

    def _unpack(self, rows: Batch, ledger: Ledger) -> Batch:
        return unpack(drop_unparsed(rows, ledger), ledger)

    def is_row_by_row(self, unit: Unit) -> bool:
        masked = unit.layout.has_mask or "attention_mask" in unit.layout.columns.others
        placed = self.recipe.packing or (unit.habits and unit.habits.chunk)
        return not (masked or placed or unit.file.is_chat or unit.layout.columns.chat)

    def apply(self, rows: Batch, unit: Unit, ledger: Ledger) -> Batch:
        stated, habits, roles = self.stated, unit.habits or Habits(), self.encoder.roles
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
        if unit.file.is_chat:
            batch = batch.with_column(CHAT, np.ones(len(batch), bool))
        else:
            batch = turns.recognize(batch, rules, roles.eos, vocabulary)
        batch = turns.mend(batch, rules, roles.eos, vocabulary, ledger)
        batch = labels.train_eos(batch, roles.eos, ledger)
        adds_bos = roles.bos is not None and (rules.writes_bos or ~batch.flags(CHAT, False))
        batch = tokens.frame(batch, roles.opener, roles.eos, ledger, adds_bos)
        batch = tokens.check_size(batch, self.recipe.max_document_bytes, ledger)
        batch = labels.check_trained(batch, unit.habits is None, ledger)
        if not unit.file.is_chat:
            batch = turns.check_closed(batch, rules, vocabulary, ledger)
        batch = turns.check_turns(batch, rules, vocabulary, ledger)
        batch = check_text(check_messages(batch, self.encoder, ledger), self.encoder, ledger)
        tokens.remark_eos_inside(batch, roles.bos, roles.eos, ledger)
        return batch
