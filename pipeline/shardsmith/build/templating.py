"""The special tokens of `--text-template`. They become ids, while the same spelling in a column stays text.

This works as it does for chat templates. The template's own tokens are replaced by private sentinels, and the text goes
to a copy of the tokenizer that knows those tokens only by their sentinels. The whole text is thus encoded at once, and
gets the ids that the library gives it.
"""

import re

import msgspec
import numpy as np

from shardsmith.chat.sentinels import Sentinels
from shardsmith.core.batch import Batch, Ids
from shardsmith.core.errors import some_of
from shardsmith.core.ledger import Ledger
from shardsmith.core.recipe import Recipe
from shardsmith.core.text_template import TextTemplate, parse_template
from shardsmith.tokenizer.encoder import Encoder

_LIKE_A_TOKEN = re.compile(r"<[|｜][^<>\s]+[|｜]>|<\w+_\w+>")


def with_template_tokens(recipe: Recipe, encoder: Encoder) -> Recipe:
    """Enter in a recipe which special tokens of this tokenizer its template writes."""
    if recipe.text_template is None:
        return recipe
    tokens = _find(parse_template(recipe.text_template), Sentinels(encoder.reserved).token_pattern)
    return msgspec.structs.replace(recipe, template_tokens=sorted(set(filter(None, tokens))))


def hidden_template(recipe: Recipe) -> TextTemplate | None:
    """Return the recipe's template with sentinels for its special tokens."""
    if recipe.text_template is None:
        return None
    template = parse_template(recipe.text_template)
    return template.map_literals(_sentinels(recipe).hide) if recipe.template_tokens else template


def encoder_of_text(encoder: Encoder, recipe: Recipe) -> Encoder:
    """Return the encoder for the text that the readers give. Its ids are those of `encoder`."""
    return encoder.renamed(_sentinels(recipe).names) if recipe.template_tokens else encoder


def template_ids(encoder: Encoder, recipe: Recipe) -> Ids:
    return np.array([encoder.reserved[text] for text in recipe.template_tokens if text in encoder.reserved], np.int32)


def template_notes(encoder: Encoder, recipe: Recipe) -> list[str]:
    """Point out what looks like a token in the template, but is none of this tokenizer."""
    if recipe.text_template is None:
        return []
    spelled = dict.fromkeys(_find(parse_template(recipe.text_template), _LIKE_A_TOKEN))
    unknown = [text for text in spelled if encoder.backend.token_to_id(text) is None]
    return (
        [f"In --text-template, but no token of the tokenizer, and so plain text: {some_of(unknown)}"] if unknown else []
    )


def show_sentinels(batch: Batch, recipe: Recipe, ledger: Ledger) -> Batch:
    """Have the rejects of later steps show the template's tokens as the user wrote them."""
    ledger.spelling = _sentinels(recipe).show
    return batch


def check_template_tokens(batch: Batch, encoder: Encoder, recipe: Recipe, ledger: Ledger) -> Batch:
    """Drop a row unless it has as many of the template's tokens as the template has. A column may hold a sentinel."""
    expected = len(_find(parse_template(recipe.text_template or ""), _sentinels(recipe).token_pattern))
    positions = batch.positions(template_ids(encoder, recipe))
    counts = np.bincount(batch.rows_of(positions), minlength=len(batch))
    details = {
        row: f"it has {counts[row]:,} of the template's special tokens, and the template writes {expected:,}"
        for row in np.flatnonzero(counts != expected).tolist()
    }
    batch = ledger.drop(batch, "special_token_inside", details)
    # The encoder of the text does not know these tokens by the spelling that a column may have.
    return batch.with_column(
        "spells_special", batch.flags("spells_special") | encoder.spells_special(batch.rows["text"])
    )


def _sentinels(recipe: Recipe) -> Sentinels:
    """Name each token by its place in the recipe, so that the name is the same under any tokenizer."""
    return Sentinels({text: place for place, text in enumerate(recipe.template_tokens)})


def _find(template: TextTemplate, pattern: re.Pattern[str]) -> list[str]:
    return [found for literal in template.literals for found in pattern.findall(literal)]
