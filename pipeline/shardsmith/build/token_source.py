"""Token rows as a source. Another tool's file does not say how it was padded and cut, so that is inferred."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar, Self

import numpy as np

from shardsmith.build.ambiguities import ambiguities
from shardsmith.build.sink import no_room_for_masks
from shardsmith.build.source import Source, read_options
from shardsmith.build.units import Unit
from shardsmith.chat.stored import turn_rules, usable_chat
from shardsmith.config.groups import DocumentConfig
from shardsmith.core.batch import Batch, Offsets
from shardsmith.core.columns import CHAT, STARTS
from shardsmith.core.errors import ConfigError
from shardsmith.core.ledger import Ledger
from shardsmith.core.recipe import Recipe, TokenRows
from shardsmith.formats import FORMATS, foreign
from shardsmith.sources.discovery import InputFile
from shardsmith.sources.layout import Part, opening
from shardsmith.sources.reading import Layout, read
from shardsmith.steps import filler, padding, reencode, tokens, turns
from shardsmith.steps.conventions import Conventions, sniff
from shardsmith.steps.text import drop_unparsed
from shardsmith.steps.token_columns import unpack
from shardsmith.steps.turns import TurnRules
from shardsmith.tokenizer.encoder import Encoder

_SNIFF_TOKENS = 1 << 18
_SNIFF_ROWS = 16
_EDGE_TOKENS = 256


@dataclass(frozen=True)
class TokenSource(Source):
    """Reads rows that are already ids, and infers how each file was padded and cut."""

    encoder: Encoder
    """The tokenizer that says what the input's ids mean."""
    recipe: Recipe
    turn_rules: TurnRules
    joins_files: ClassVar[bool] = False

    @classmethod
    def of(cls, encoder: Encoder, recipe: Recipe, config: DocumentConfig) -> Self:
        """The config names the text column, and the chat template that the conversations follow."""
        rules = turn_rules(encoder, usable_chat(encoder, config))
        return cls(read_options(recipe, encoder, config.text_column), encoder, recipe, rules)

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

    def check(self, units: Sequence[Unit]) -> None:
        name = self.recipe.format
        for unit in units:
            if doubts := ambiguities(unit.conventions, self.encoder, self.stated):
                raise ConfigError(f"Cannot repair {unit.file.location} without a guess: {doubts[0]}")
            if unit.conventions and unit.conventions.leaves_untrained and not FORMATS[name].holds_mask:
                raise ConfigError(f"Cannot convert {unit.file.location}: {no_room_for_masks(name)}")

    def _conventions(self, file: InputFile, layout: Layout, parts: list[Part]) -> Conventions:
        """Infer a file's conventions from its first rows, however the file is divided."""
        batch = None
        for size in _SNIFF_TOKENS, 16 * _SNIFF_TOKENS:
            with closing(read(file, layout, opening(parts, 4 * size), self.options, size)) as batches:
                batch, share = next(batches, (None, 1))
            if batch is None or len(batch) >= _SNIFF_ROWS or not layout.binary or (share == 1 and len(parts) == 1):
                break
        if batch is None:
            return Conventions()
        batch = unpack(drop_unparsed(batch, Ledger()), Ledger())
        if layout.binary and layout.binary.edges.is_guess and not layout.binary.edges.cut_start:
            self._refuse_header(batch)
        chunked = layout.binary.tokens if layout.binary and layout.binary.may_be_chunked else None
        conventions = self._sniff(batch, chunked)._replace(is_complete=share == 1 and len(parts) == 1)
        return self._sniff_filler(batch, layout, conventions)

    def _sniff(self, batch: Batch, chunked_tokens: int | None) -> Conventions:
        conventions = sniff(batch, self.encoder.roles, self.stated, chunked_tokens)
        if conventions.other_eos is not None and self._is_chat(batch):
            return conventions._replace(other_eos=None)
        return conventions

    def _sniff_filler(self, batch: Batch, layout: Layout, conventions: Conventions) -> Conventions:
        batch = padding.strip_masked(batch, self.encoder.roles, None, Ledger())
        between = self.stated.input_pad_id
        if not isinstance(between, int):
            between = filler.find_pad_id(batch, self.encoder, self._traits(layout, conventions))
        conventions = conventions._replace(inner_pad_id=between)
        traits = self._traits(layout, conventions)
        return conventions._replace(filler=self._find_filler(self._strip(batch, conventions, traits, Ledger()), traits))

    def _traits(self, layout: Layout, conventions: Conventions) -> filler.FileTraits:
        shard, windows = layout.binary, bool(self.stated.windows or conventions.chunk)
        if shard is None or shard.indexed:
            return filler.FileTraits(False, windows, conventions.inner_pad_id)
        return filler.FileTraits(True, windows, conventions.inner_pad_id, shard.edges.filler_id)

    def _strip(self, batch: Batch, conventions: Conventions, traits: filler.FileTraits, ledger: Ledger) -> Batch:
        """Remove the padding that no mask hides, at the edges of rows and between their documents."""
        roles = self.encoder.roles
        batch = padding.strip_unmasked(batch, roles, conventions.pad_spec, self.stated, ledger)
        stripped = filler.strip_between(batch, self.encoder, traits, ledger)
        return batch if stripped is batch else padding.strip_unmasked(stripped, roles, None, self.stated, ledger)

    @cached_property
    def _filler_finder(self) -> filler.FillerFinder:
        return filler.FillerFinder(self.encoder)

    def _find_filler(self, batch: Batch, traits: filler.FileTraits) -> filler.FillerRun | None:
        return None if self.stated.input_pad_id == "none" else self._filler_finder.find(batch, traits)

    def _count_differences(self, batch: Batch, rows: Offsets) -> int:
        """Count the ids near the starts of these rows that are not what the tokenizer gives for their text."""
        vocabulary = self.encoder.vocabulary
        heads = tokens.check_range(batch.heads(rows, _EDGE_TOKENS), vocabulary.size, vocabulary.gaps, Ledger())
        return sum(each.tokens for each in reencode.find_differences(heads, self.encoder))

    def _refuse_header(self, batch: Batch) -> None:
        """Refuse an unknown header. Read as ids, it makes only the first document differ when encoded again."""
        if len(batch) < 2 or batch.firsts[0] == self.encoder.roles.bos or self.stated.noncanonical == "keep":
            return
        first = batch.sequence(0)
        if len(first) > 1 and first[0] == first[1]:
            return
        others = np.arange(1, min(len(batch), _SNIFF_ROWS))
        if self._count_differences(batch, np.array([0])) and not self._count_differences(batch, others):
            raise foreign.unknown_header("its first ids, unlike the later ones, are not what any text gives")

    def _refuse_footer(self, batch: Batch, unit: Unit) -> None:
        """Refuse an unknown footer. Read as ids, it is a last row that lacks EOS and that no text gives."""
        shard, last = unit.layout.binary, len(batch) - 1
        if not (shard and shard.edges.may_have_footer) or self.stated.noncanonical == "keep":
            return
        if last < 1 or batch.lasts[last] == self.encoder.roles.eos or len(set(batch.sequence(last)[:2].tolist())) < 2:
            return
        others = np.arange(max(last - _SNIFF_ROWS, 0), last)
        if self._count_differences(batch, np.array([last])) and not self._count_differences(batch, others):
            raise foreign.unknown_footer("no text gives its ids", unit.file.stat.size - batch.sequence(last).nbytes)

    def watch_lengths(self, batch: Batch, unit: Unit, ledger: Ledger) -> Batch:
        """Raise on a doubt that lies beyond the sniffed rows, as it does in a file that is sorted by length."""
        if not self._may_hide_doubts(unit) or (unit.conventions and unit.conventions.chunk) or len(batch) < _SNIFF_ROWS:
            return batch
        if (batch.lasts != self.encoder.roles.eos).any():
            conventions = self._sniff(batch, None)._replace(other_eos=None)
            if doubts := ambiguities(conventions, self.encoder, self.stated):
                doubts[0].document = batch.rows["row"][0].as_py()
                raise doubts[0]
        return batch

    def strip_filler(self, batch: Batch, unit: Unit, ledger: Ledger) -> Batch:
        """Remove the padding that no mask hides, and raise on a footer or on filler beyond the sniffed rows."""
        self._refuse_footer(batch, unit)
        conventions = unit.conventions or Conventions()
        traits = self._traits(unit.layout, conventions)
        batch = self._strip(batch, conventions, traits, ledger)
        if self._may_hide_doubts(unit) and (run := self._find_filler(batch, traits)):
            raise ambiguities(Conventions(filler=run), self.encoder, self.stated)[0]
        return batch

    def _may_hide_doubts(self, unit: Unit) -> bool:
        """Return whether only the start of a file was sniffed, and left no doubt."""
        conventions = unit.conventions
        return not (
            conventions is None or conventions.is_complete or ambiguities(conventions, self.encoder, self.stated)
        )

    def _is_chat(self, batch: Batch) -> bool:
        vocabulary = self.encoder.vocabulary
        batch = padding.strip_masked(batch, self.encoder.roles, None, Ledger())
        batch = tokens.check_range(batch, vocabulary.size, vocabulary.gaps, Ledger())
        return turns.mark_conversations(batch, self.turn_rules, self.encoder.roles.eos, vocabulary).has(CHAT)
