"""The order of the rules for token rows. `repair` writes what they leave, and `verify` reports what they do."""

from contextlib import closing
from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar, Self

import numpy as np

from shardsmith.build.ambiguities import ambiguities
from shardsmith.build.pipeline import Flow, Unit
from shardsmith.chat.literal_stops import replace_literal_stops
from shardsmith.chat.stored import check_messages, turn_rules, usable_chat
from shardsmith.config.groups import TokenizerConfig
from shardsmith.core.batch import CHAT, STARTS, Batch, Offsets
from shardsmith.core.ledger import Ledger
from shardsmith.core.recipe import Recipe, TokenRows
from shardsmith.formats import foreign
from shardsmith.sources.discovery import InputFile
from shardsmith.sources.layout import Part, opening
from shardsmith.sources.reading import Layout, read
from shardsmith.steps import filler, labels, padding, reencode, tokens, turns
from shardsmith.steps.conventions import Conventions, sniff
from shardsmith.steps.text import drop_unparsed
from shardsmith.steps.text_match import check_text
from shardsmith.steps.token_columns import unpack
from shardsmith.steps.turns import TurnRules
from shardsmith.tokenizer.encoder import Encoder

_SNIFF_TOKENS = 1 << 18
_SNIFF_ROWS = 16
_EDGE_TOKENS = 256


@dataclass(frozen=True, kw_only=True)
class TokenFlow(Flow):
    turn_rules: TurnRules
    trusts_our_shards: ClassVar[bool] = True
    """Whether the documents in an output of shardsmith are taken to be free of filler, as their writer left them."""

    @classmethod
    def of(cls, encoder: Encoder, recipe: Recipe, config: TokenizerConfig, text_column: str | None = None) -> Self:
        """The settings say which chat template the conversations follow."""
        return cls(encoder, recipe, text_column, turn_rules=turn_rules(encoder, usable_chat(encoder, config)))

    @property
    def stated(self) -> TokenRows:
        return self.recipe.token_rows or TokenRows()

    def units(self, file: InputFile) -> list[Unit]:
        units = super().units(file)
        layout = units[0].layout
        if file.checksums or "provenance" in file.sides or STARTS in layout.columns.others:
            return units
        conventions = self._conventions(file, layout, [unit.part for unit in units])
        return [replace(unit, conventions=conventions) for unit in units]

    def _conventions(self, file: InputFile, layout: Layout, parts: list[Part]) -> Conventions:
        """Survey the file's first rows, however it is divided."""
        batch = None
        for size in _SNIFF_TOKENS, 16 * _SNIFF_TOKENS:
            with closing(read(file, layout, opening(parts, 4 * size), self.wanted, size)) as batches:
                batch, share = next(batches, (None, 1))
            if batch is None or len(batch) >= _SNIFF_ROWS or not layout.binary or (share == 1 and len(parts) == 1):
                break
        if batch is None:
            return Conventions()
        batch = self._unpack(batch, Ledger())
        if layout.binary and layout.binary.edges.is_guess and not layout.binary.edges.cut_start:
            self._refuse_header(batch)
        chunked = layout.binary.tokens if layout.binary and layout.binary.may_be_chunked else None
        conventions = self._sniff(batch, chunked)._replace(is_complete=share == 1 and len(parts) == 1)
        return self._sniff_filler(batch, layout, conventions)

    def _sniff(self, batch: Batch, chunked_tokens: int | None) -> Conventions:
        conventions = sniff(batch, self.encoder.roles, self.stated, chunked_tokens)
        return (
            conventions._replace(other_eos=None)
            if conventions.other_eos is not None and self._is_chat(batch)
            else conventions
        )

    def _sniff_filler(self, batch: Batch, layout: Layout, conventions: Conventions) -> Conventions:
        batch = padding.strip_masked(batch, self.encoder.roles, None, Ledger())
        between = self.stated.input_pad_id
        if not isinstance(between, int):
            between = filler.find_pad_id(batch, self.encoder, self._source(layout, conventions))
        conventions = conventions._replace(inner_pad_id=between)
        source = self._source(layout, conventions)
        return conventions._replace(filler=self._find_filler(self._strip(batch, conventions, source, Ledger()), source))

    def _source(self, layout: Layout, conventions: Conventions) -> filler.FileTraits:
        shard, windows = layout.binary, bool(self.stated.windows or conventions.chunk)
        if shard is None or shard.indexed:
            return filler.FileTraits(False, windows, conventions.inner_pad_id)
        return filler.FileTraits(True, windows, conventions.inner_pad_id, shard.edges.filler_id)

    def _strip(self, batch: Batch, conventions: Conventions, source: filler.FileTraits, ledger: Ledger) -> Batch:
        """Remove the padding that no mask hides, at the edges of rows and between their documents."""
        roles = self.encoder.roles
        batch = padding.strip_unmasked(batch, roles, conventions.pad_spec, self.stated, ledger)
        stripped = filler.strip_between(batch, self.encoder, source, ledger)
        return batch if stripped is batch else padding.strip_unmasked(stripped, roles, None, self.stated, ledger)

    @cached_property
    def _filler_finder(self) -> filler.FillerFinder:
        return filler.FillerFinder(self.encoder)

    def _find_filler(self, batch: Batch, source: filler.FileTraits) -> filler.FillerRun | None:
        return None if self.stated.input_pad_id == "none" else self._filler_finder.find(batch, source)

    def _count_differences(self, batch: Batch, rows: Offsets) -> int:
        """Count the ids near the starts of these rows that are not what the tokenizer gives for their text."""
        vocabulary = self.encoder.vocabulary
        heads = tokens.check_range(batch.heads(rows, _EDGE_TOKENS), vocabulary.size, vocabulary.gaps, Ledger())
        return sum(each.tokens for each in reencode.find_differences(heads, self.encoder))

    def _refuse_header(self, batch: Batch) -> None:
        """A header that is read as ids makes the first document, and no other, differ when it is encoded again."""
        if len(batch) < 2 or batch.firsts[0] == self.encoder.roles.bos or self.stated.noncanonical == "keep":
            return
        first = batch.sequence(0)
        if len(first) > 1 and first[0] == first[1]:
            return
        others = np.arange(1, min(len(batch), _SNIFF_ROWS))
        if self._count_differences(batch, np.array([0])) and not self._count_differences(batch, others):
            raise foreign.unknown_header("its first ids, unlike the later ones, are not what any text gives")

    def _refuse_footer(self, batch: Batch, unit: Unit) -> None:
        """In a file that closes each document, only the last row can lack its EOS."""
        shard, last = unit.layout.binary, len(batch) - 1
        if not (shard and shard.edges.may_have_footer) or self.stated.noncanonical == "keep":
            return
        if last < 1 or batch.lasts[last] == self.encoder.roles.eos or len(set(batch.sequence(last)[:2].tolist())) < 2:
            return
        others = np.arange(max(last - _SNIFF_ROWS, 0), last)
        if self._count_differences(batch, np.array([last])) and not self._count_differences(batch, others):
            raise foreign.unknown_footer("no text gives its ids", unit.file.stat.size - batch.sequence(last).nbytes)

    def _watch(self, batch: Batch, unit: Unit) -> None:
        """A file that is sorted by length shows its habits late."""
        stated = self.stated
        if (
            unit.conventions is None
            or unit.conventions.chunk
            or unit.conventions.is_complete
            or len(batch) < _SNIFF_ROWS
            or (batch.lasts == self.encoder.roles.eos).all()
        ):
            return
        if not ambiguities(unit.conventions, self.encoder, stated):
            for doubt in ambiguities(self._sniff(batch, None)._replace(other_eos=None), self.encoder, stated):
                doubt.document = batch.rows["row"][0].as_py()
                raise doubt

    def _watch_filler(self, batch: Batch, unit: Unit, source: filler.FileTraits) -> None:
        """Raise on filler that lies beyond the rows that were surveyed."""
        if (
            unit.conventions is None
            or unit.conventions.is_complete
            or ambiguities(unit.conventions, self.encoder, self.stated)
        ):
            return
        if run := self._find_filler(batch, source):
            raise ambiguities(Conventions(filler=run), self.encoder, self.stated)[0]

    def _is_chat(self, batch: Batch) -> bool:
        vocabulary = self.encoder.vocabulary
        batch = padding.strip_masked(batch, self.encoder.roles, None, Ledger())
        batch = tokens.check_range(batch, vocabulary.size, vocabulary.gaps, Ledger())
        return turns.mark_conversations(batch, self.turn_rules, self.encoder.roles.eos, vocabulary).has(CHAT)

    def _with_own_edges(self, batch: Batch, unit: Unit) -> Batch:
        """Mark the conversations whose template writes a token at an edge where it would pass for padding."""
        rules, vocabulary, eos = self.turn_rules, self.encoder.vocabulary, self.encoder.roles.eos
        has_trailer = rules.closer == eos and rules.trailer not in (None, eos)
        if not (rules.opens_with_eos or has_trailer):
            return batch
        is_chat = np.ones(len(batch), bool)
        if not unit.file.is_chat:
            in_range = replace(batch, ids=np.where((batch.ids >= 0) & (batch.ids < vocabulary.size), batch.ids, 0))
            is_chat = turns.mark_conversations(in_range, rules, eos, vocabulary).flags(CHAT, False)
        batch = batch.with_column(padding.OWN_EOS, is_chat & rules.opens_with_eos)
        return batch.with_column(padding.OWN_TRAILER, is_chat & has_trailer)

    def _unpack(self, rows: Batch, ledger: Ledger) -> Batch:
        return unpack(drop_unparsed(rows, ledger), ledger)

    def is_row_by_row(self, unit: Unit) -> bool:
        if (shard := unit.layout.binary) and (shard.edges.filler or shard.edges.may_have_footer):
            return False
        masked = unit.layout.has_mask or "attention_mask" in unit.layout.columns.others
        placed = self.recipe.packing or (unit.conventions and unit.conventions.chunk)
        return not (masked or placed or unit.file.is_chat or unit.layout.columns.chat)

    def apply(self, rows: Batch, unit: Unit, ledger: Ledger) -> Batch:
        stated, conventions, roles = self.stated, unit.conventions or Conventions(), self.encoder.roles
        batch = self._unpack(rows, ledger)
        self._watch(batch, unit)
        if conventions.chunk and len(batch.ids):
            batch = tokens.mark_chunks(batch, conventions.chunk, roles.eos)
        batch = self._with_own_edges(padding.strip_masked(batch, roles, self.recipe.pad_to, ledger), unit)
        if unit.file.checksums and self.trusts_our_shards:
            batch = padding.strip_unmasked(batch, roles, None, stated, ledger)
        else:
            self._refuse_footer(batch, unit)
            source = self._source(unit.layout, conventions)
            batch = self._strip(batch, conventions, source, ledger)
            self._watch_filler(batch, unit, source)
        batch = tokens.check_range(batch, self.encoder.vocabulary.size, self.encoder.vocabulary.gaps, ledger)
        if stated.windows:
            batch = tokens.mark_windows(batch, roles.bos, roles.eos)
        elif stated.truncated_at:
            batch = tokens.mark_truncated(batch, stated.truncated_at, roles.eos)
        rules, vocabulary = self.turn_rules, self.encoder.vocabulary
        if unit.file.is_chat:
            batch = batch.with_column(CHAT, np.ones(len(batch), bool))
        else:
            batch = turns.mark_conversations(batch, rules, roles.eos, vocabulary)
        if unit.conventions is not None:
            batch = replace_literal_stops(batch, rules, self.encoder, ledger)
        batch = turns.repair_turns(batch, rules, roles.eos, vocabulary, ledger)
        batch = labels.train_eos(batch, roles.eos, ledger)
        adds_bos = roles.bos is not None and (rules.writes_bos or ~batch.flags(CHAT, False))
        batch = tokens.add_bos_eos(batch, roles.opener, roles.eos, ledger, adds_bos)
        batch = tokens.check_size(batch, self.recipe.max_document_bytes, ledger)
        batch = labels.check_trained(batch, unit.conventions is None, ledger)
        if not unit.file.is_chat:
            batch = turns.check_closed(batch, rules, vocabulary, ledger)
        batch = turns.check_turns(batch, rules, vocabulary, ledger, unit.file.is_chat)
        batch = check_text(check_messages(batch, self.encoder, ledger), self.encoder, ledger)
        tokens.remark_eos_inside(batch, roles.bos, roles.eos, ledger)
        return batch
