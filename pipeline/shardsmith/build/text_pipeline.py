"""The pipeline of `run`: from text or conversations to proven documents."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import numpy as np
import pyarrow as pa

from shardsmith.build.conditions import refuse_failing_condition
from shardsmith.build.pipeline import Pipeline
from shardsmith.build.source import RowChunk, Source, read_options
from shardsmith.build.templating import check_template_tokens, encoder_of_text, show_sentinels, with_template_tokens
from shardsmith.build.units import Unit
from shardsmith.chat.encoder import ChatEncoder, Limits
from shardsmith.config.commands import EncodeConfig
from shardsmith.config.groups import DocumentConfig, ShardConfig
from shardsmith.core.batch import Batch
from shardsmith.core.columns import MEETS_WHERE
from shardsmith.core.errors import ConfigError, DataError
from shardsmith.core.ledger import Ledger
from shardsmith.core.metadata import NO_METADATA
from shardsmith.core.recipe import Recipe
from shardsmith.formats import FORMATS
from shardsmith.formats.base import id_bits
from shardsmith.steps import Step, tokens
from shardsmith.steps.filters import filter_steps
from shardsmith.steps.roundtrip import check_roundtrip
from shardsmith.steps.text import drop_unparsed, validate_text
from shardsmith.steps.text_check import TextCheck, sample_texts
from shardsmith.storage import for_each
from shardsmith.tokenizer.encoder import Encoder
from shardsmith.tokenizer.files.model_config import read_model, too_few_rows
from shardsmith.tokenizer.loading import load

# A worker checks the start of every file again, so the driver's look at some files need not be complete.
_SMALL_FILES, _LARGE_FILES = 32, 2
_SMALL_BYTES = 1 << 20


def text_pipeline(config: EncodeConfig, metadata: pa.Schema = NO_METADATA, may_widen: bool = False) -> Pipeline:
    encoder, recipe = load_recipe(config, metadata, may_widen)
    recipe = with_template_tokens(recipe, encoder)
    check = TextCheck.of(encoder, config.text_column, config.keep_special_text)
    source = TextSource(read_options(recipe, encoder, config.text_column), check)
    if recipe.template_tokens:
        return Pipeline(
            source, partial(_template_steps, encoder, encoder_of_text(encoder, recipe), recipe), encoder, recipe
        )
    return Pipeline(source, partial(text_steps, encoder, recipe, None), encoder, recipe)


def text_steps(encoder: Encoder, recipe: Recipe, chat: ChatEncoder | None, unit: Unit) -> list[Step]:
    steps = [drop_unparsed, *filter_steps(recipe)]
    if chat and unit.layout.columns.needs_template:
        length = recipe.max_length
        if length and FORMATS[recipe.format].scans_for_eos:
            length -= 1  # Such a format adds an EOS.
        return [
            *steps,
            partial(chat.encode, limits=Limits(length, recipe.max_document_bytes, recipe.max_unknown_share)),
        ]
    return [
        *steps,
        *encoding_steps(encoder, recipe),
        partial(tokens.add_bos_eos, bos=recipe.bos_id, eos=recipe.eos_id),
        _note_special_text,
    ]


def _template_steps(encoder: Encoder, of_text: Encoder, recipe: Recipe, unit: Unit) -> list[Step]:
    """List the steps for text from a template that has special tokens. `of_text` matches their sentinels."""
    return [
        partial(show_sentinels, recipe=recipe),
        drop_unparsed,
        *filter_steps(recipe),
        *encoding_steps(of_text, recipe),
        partial(check_template_tokens, encoder=encoder, recipe=recipe),
        partial(tokens.add_bos_eos, bos=recipe.bos_id, eos=recipe.eos_id),
        _note_special_text,
    ]


def encoding_steps(encoder: Encoder, recipe: Recipe) -> list[Step]:
    """Return the steps that give each text its proven ids, without BOS and EOS."""
    vocabulary, share = encoder.vocabulary, recipe.max_unknown_share
    return [
        partial(validate_text, max_bytes=recipe.max_document_bytes),
        encoder.encode,
        partial(tokens.check_range, size=vocabulary.size, gaps=vocabulary.gaps),
        partial(check_roundtrip, backend=encoder.backend, vocabulary=vocabulary, max_unknown_share=share),
        partial(tokens.check_inside, forbidden=encoder.forbidden),
    ]


def _note_special_text(batch: Batch, ledger: Ledger) -> Batch:
    ledger.repaired(batch, "special_kept_as_text", batch.flags("spells_special"))
    return batch


def load_recipe(config: DocumentConfig, metadata: pa.Schema, may_widen: bool = False) -> tuple[Encoder, Recipe]:
    """Load the tokenizer, and fix the recipe. With `may_widen`, a wish for 16-bit ids yields to a larger vocabulary."""
    shards = ShardConfig.take_from(config)
    FORMATS[shards.format].check_padding(shards.pad_to)
    encoder = load(config)
    size = encoder.backend.size
    if config.model_config and (
        faults := too_few_rows(read_model(config.model_config), size - 1, "The tokenizer's", size)
    ):
        raise ConfigError(f"{faults[0].fact} {faults[0].fix}")
    asked = None if may_widen and shards.dtype == "uint16" and id_bits(size) > 16 else shards.dtype
    dtype = FORMATS[shards.format].dtype_for(size, asked)
    return encoder, Recipe.of(config, encoder.backend.identity(), encoder.spec.special, dtype).with_metadata(metadata)


@dataclass(frozen=True)
class TextSource(Source):
    """Refuses text that does not look like what the user means to train on."""

    text_check: TextCheck

    def read(self, unit: Unit) -> Iterator[RowChunk]:
        column = None if unit.index else _text_column(unit)
        for number, chunk in enumerate(super().read(unit)):
            if column and not number:
                self.text_check.refuse(_sample(chunk.rows), column, str(unit.file.location))
            yield chunk

    def check(self, units: Sequence[Unit]) -> None:
        """Look at the first texts of some files, each file alone and then all together."""
        firsts = [unit for unit in units if _text_column(unit) and not (unit.index or unit.part.has_long_rows)]
        chosen = _spread([unit for unit in firsts if unit.part.size <= _SMALL_BYTES], _SMALL_FILES)
        chosen += _spread([unit for unit in firsts if unit.part.size > _SMALL_BYTES], _LARGE_FILES)
        samples = for_each(self._first_texts, chosen, (unit.file.location for unit in chosen))
        # A file that is one document may well be about a special token.
        if together := [text for texts in samples if len(texts) > 1 for text in texts]:
            self.text_check.refuse(together, "text", "the inputs")

    def _first_texts(self, unit: Unit) -> list[bytes]:
        # An unreadable file is left for the run to report.
        with suppress(DataError):
            if first := next(self.read(unit), None):
                refuse_failing_condition(first.rows, str(unit.file.location))
                return _sample(first.rows)
        return []


def _text_column(unit: Unit) -> str | None:
    """Name the column of a unit's text. A template's text counts as a column that was asked for."""
    return "text" if unit.layout.columns.template else unit.layout.columns.text


def _sample(rows: Batch) -> list[bytes]:
    """Take a few of the texts that --where keeps."""
    return sample_texts(rows.rows["text"], np.flatnonzero(rows.flags(MEETS_WHERE)))


def _spread(units: list[Unit], most: int) -> list[Unit]:
    if len(units) <= most:
        return units
    return [units[number * (len(units) - 1) // (most - 1)] for number in range(most)]
