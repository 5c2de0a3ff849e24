"""The order of the rules for token rows. `repair` writes what they leave, and `verify` reports what they do."""

from contextlib import closing
from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar, Self

import numpy as np

from shardsmith.batch import CHAT, STARTS, Batch, Offsets
from shardsmith.chat.literal_stops import replace_literal_stops
from shardsmith.chat.stored import check_messages, turn_rules, usable_chat
from shardsmith.execution.doubts import doubts
from shardsmith.execution.flow import Flow, Unit
from shardsmith.formats import foreign
from shardsmith.inputs.layout import Part, opening
from shardsmith.inputs.listing import InputFile
from shardsmith.inputs.reading import Layout, read
from shardsmith.ledger import Ledger
from shardsmith.options import Settings
from shardsmith.recipe import Recipe, TokenRows
from shardsmith.rules import filler, labels, padding, reencode, tokens, turns
from shardsmith.rules.columns import unpack
from shardsmith.rules.spelling import check_text
from shardsmith.rules.survey import Habits, survey
from shardsmith.rules.text import drop_unparsed
from shardsmith.rules.turns import TurnRules
from shardsmith.tokenizer.encoder import Encoder

_SURVEY_TOKENS = 1 << 18
_SURVEY_ROWS = 16
_EDGE_TOKENS = 256


@dataclass(frozen=True, kw_only=True)
class TokenFlow(Flow):
    turn_rules: TurnRules
    trusts_our_shards: ClassVar[bool] = True
    """Whether the documents in an output of shardsmith are taken to be free of filler, as their writer left them."""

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
        if batch is None:
            return Habits()
        batch = self._unpack(batch, Ledger())
        if layout.binary and layout.binary.edges.is_guess and not layout.binary.edges.cut_start:
            self._refuse_header(batch)
        chunked = layout.binary.tokens if layout.binary and layout.binary.may_be_chunked else None
        habits = self._survey(batch, chunked)._replace(is_complete=share == 1 and len(parts) == 1)
        return self._survey_filler(batch, layout, habits)

    def _survey(self, batch: Batch, chunked_tokens: int | None) -> Habits:
        habits = survey(batch, self.encoder.roles, self.stated, chunked_tokens)
        return habits._replace(ending=None) if habits.ending is not None and self._is_chat(batch) else habits

    def _survey_filler(self, batch: Batch, layout: Layout, habits: Habits) -> Habits:
        batch = padding.strip_masked(batch, self.encoder.roles, None, Ledger())
        between = self.stated.input_pad_id
        if not isinstance(between, int):
            between = filler.find_padder(batch, self.encoder, self._source(layout, habits))
        habits = habits._replace(between=between)
        source = self._source(layout, habits)
        return habits._replace(run=self._find_filler(self._strip(batch, habits, source, Ledger()), source))

    def _source(self, layout: Layout, habits: Habits) -> filler.Source:
        shard, windows = layout.binary, bool(self.stated.windows or habits.chunk)
        if shard is None or shard.indexed:
            return filler.Source(False, windows, habits.between)
        return filler.Source(True, windows, habits.between, shard.edges.filler_id)

    def _strip(self, batch: Batch, habits: Habits, source: filler.Source, ledger: Ledger) -> Batch:
        """Remove the padding that no mask hides, at the edges of rows and between their documents."""
        roles = self.encoder.roles
        batch = padding.strip_unmasked(batch, roles, habits.padder, self.stated, ledger)
        stripped = filler.strip_between(batch, self.encoder, source, ledger)
        return batch if stripped is batch else padding.strip_unmasked(stripped, roles, None, self.stated, ledger)

    @cached_property
    def _filler_finder(self) -> filler.FillerFinder:
        return filler.FillerFinder(self.encoder, {})

    def _find_filler(self, batch: Batch, source: filler.Source) -> filler.Filler | None:
        return None if self.stated.input_pad_id == "none" else self._filler_finder.find(batch, source)

    def _count_differences(self, batch: Batch, rows: Offsets) -> int:
        """Count the ids near the starts of these rows that are not what the tokenizer gives for their text."""
        vocabulary = self.encoder.vocabulary
        heads = tokens.check_range(batch.heads(rows, _EDGE_TOKENS), vocabulary.size, vocabulary.gaps, Ledger())
        return sum(each.tokens for each in reencode.differences(heads, self.encoder))

    def _refuse_header(self, batch: Batch) -> None:
        """A header that is read as ids makes the first document, and no other, differ when it is encoded again."""
        if len(batch) < 2 or batch.firsts[0] == self.encoder.roles.bos or self.stated.noncanonical == "keep":
            return
        first = batch.sequence(0)
        if len(first) > 1 and first[0] == first[1]:
            return
        others = np.arange(1, min(len(batch), _SURVEY_ROWS))
        if self._count_differences(batch, np.array([0])) and not self._count_differences(batch, others):
            raise foreign.unknown_header("its first ids, unlike the later ones, are not what any text gives")

    def _refuse_footer(self, batch: Batch, unit: Unit) -> None:
        """In a file that closes each document, only the last row can lack its EOS."""
        shard, last = unit.layout.binary, len(batch) - 1
        if not (shard and shard.edges.may_have_footer) or self.stated.noncanonical == "keep":
            return
        if last < 1 or batch.lasts[last] == self.encoder.roles.eos or len(set(batch.sequence(last)[:2].tolist())) < 2:
            return
        others = np.arange(max(last - _SURVEY_ROWS, 0), last)
        if self._count_differences(batch, np.array([last])) and not self._count_differences(batch, others):
            raise foreign.unknown_footer("no text gives its ids", unit.file.stat.size - batch.sequence(last).nbytes)

    def _watch(self, batch: Batch, unit: Unit) -> None:
        """A file that is sorted by length shows its habits late."""
        stated = self.stated
        if (
            unit.habits is None
            or unit.habits.chunk
            or unit.habits.is_complete
            or len(batch) < _SURVEY_ROWS
            or (batch.lasts == self.encoder.roles.eos).all()
        ):
            return
        if not doubts(unit.habits, self.encoder, stated):
            for doubt in doubts(self._survey(batch, None)._replace(ending=None), self.encoder, stated):
                doubt.document = batch.rows["row"][0].as_py()
                raise doubt

    def _watch_filler(self, batch: Batch, unit: Unit, source: filler.Source) -> None:
        """Raise on filler that lies beyond the rows that were surveyed."""
        if unit.habits is None or unit.habits.is_complete or doubts(unit.habits, self.encoder, self.stated):
            return
        if run := self._find_filler(batch, source):
            raise doubts(Habits(run=run), self.encoder, self.stated)[0]

    def _is_chat(self, batch: Batch) -> bool:
        vocabulary = self.encoder.vocabulary
        batch = padding.strip_masked(batch, self.encoder.roles, None, Ledger())
        batch = tokens.check_range(batch, vocabulary.size, vocabulary.gaps, Ledger())
        return turns.recognize(batch, self.turn_rules, self.encoder.roles.eos, vocabulary).has(CHAT)

    def _with_own_edges(self, batch: Batch, unit: Unit) -> Batch:
        """Mark the conversations whose template writes a token at an edge where it would pass for padding."""
        rules, vocabulary, eos = self.turn_rules, self.encoder.vocabulary, self.encoder.roles.eos
        has_trailer = rules.closer == eos and rules.trailer not in (None, eos)
        if not (rules.opens_with_eos or has_trailer):
            return batch
        is_chat = np.ones(len(batch), bool)
        if not unit.file.is_chat:
            in_range = replace(batch, ids=np.where((batch.ids >= 0) & (batch.ids < vocabulary.size), batch.ids, 0))
            is_chat = turns.recognize(in_range, rules, eos, vocabulary).flags(CHAT, False)
        batch = batch.with_column(padding.OWN_EOS, is_chat & rules.opens_with_eos)
        return batch.with_column(padding.OWN_TRAILER, is_chat & has_trailer)

    def _unpack(self, rows: Batch, ledger: Ledger) -> Batch:
        return unpack(drop_unparsed(rows, ledger), ledger)

    def is_row_by_row(self, unit: Unit) -> bool:
        if (shard := unit.layout.binary) and (shard.edges.filler or shard.edges.may_have_footer):
            return False
        masked = unit.layout.has_mask or "attention_mask" in unit.layout.columns.others
        placed = self.recipe.packing or (unit.habits and unit.habits.chunk)
        return not (masked or placed or unit.file.is_chat or unit.layout.columns.chat)

    def apply(self, rows: Batch, unit: Unit, ledger: Ledger) -> Batch:
        stated, habits, roles = self.stated, unit.habits or Habits(), self.encoder.roles
        batch = self._unpack(rows, ledger)
        self._watch(batch, unit)
        if habits.chunk and len(batch.ids):
            batch = tokens.as_chunked(batch, habits.chunk, roles.eos)
        batch = self._with_own_edges(padding.strip_masked(batch, roles, self.recipe.pad_to, ledger), unit)
        if unit.file.checksums and self.trusts_our_shards:
            batch = padding.strip_unmasked(batch, roles, None, stated, ledger)
        else:
            self._refuse_footer(batch, unit)
            source = self._source(unit.layout, habits)
            batch = self._strip(batch, habits, source, ledger)
            self._watch_filler(batch, unit, source)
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
        if unit.habits is not None:
            batch = replace_literal_stops(batch, rules, self.encoder, ledger)
        batch = turns.mend(batch, rules, roles.eos, vocabulary, ledger)
        batch = labels.train_eos(batch, roles.eos, ledger)
        adds_bos = roles.bos is not None and (rules.writes_bos or ~batch.flags(CHAT, False))
        batch = tokens.frame(batch, roles.opener, roles.eos, ledger, adds_bos)
        batch = tokens.check_size(batch, self.recipe.max_document_bytes, ledger)
        batch = labels.check_trained(batch, unit.habits is None, ledger)
        if not unit.file.is_chat:
            batch = turns.check_closed(batch, rules, vocabulary, ledger)
        batch = turns.check_turns(batch, rules, vocabulary, ledger, unit.file.is_chat)
        batch = check_text(check_messages(batch, self.encoder, ledger), self.encoder, ledger)
        tokens.remark_eos_inside(batch, roles.bos, roles.eos, ledger)
        return batch
