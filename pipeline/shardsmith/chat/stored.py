"""What the rules for stored conversations need to know of a tokenizer and its template."""

import re

import numpy as np

from shardsmith.chat.marks import MARK
from shardsmith.chat.setup import Chat, find_chat
from shardsmith.errors import ConfigError
from shardsmith.options import Settings
from shardsmith.rules.turns import TurnRules
from shardsmith.tokenizer.encoder import Encoder
from shardsmith.tokenizer.special import turn_ends


def usable_chat(encoder: Encoder, settings: Settings) -> Chat | None:
    """Shards of plain text must not fail on a template that nobody asked for."""
    try:
        return find_chat(encoder, settings)
    except ConfigError:
        if settings["chat_template"]:
            raise
        return None


def turn_rules(encoder: Encoder, chat: Chat | None) -> TurnRules:
    eos = encoder.roles.eos
    if chat is None:
        return TurnRules(np.array(sorted({eos, *turn_ends(encoder.backend, encoder.spec.stops).values()})))
    style, marks = chat.style, chat.marks
    if not style.headers:
        return TurnRules(np.array([eos]))
    # SentencePiece puts a space beside special tokens, and some tokens swallow one.
    words = [re.findall(rf"{MARK.pattern}|[^\s\U00100000-\U0010ffff]+", header) for header in style.headers]
    pattern = "|".join(r"\s*".join(re.escape(marks.show(word)) for word in header) for header in words)
    scaffolds = [marks.show(text).encode() for text in style.scaffolds]
    longest = max(len(marks.show(text).encode()) for text in style.headers) + max(map(len, scaffolds), default=0)
    return TurnRules(
        stops=np.array(sorted({eos, *(marks.ids[stop] for stop in style.stops)})),
        header=pattern,
        header_bytes=longest if style.regular else 0,
        scaffolds=tuple(b"".join(text.split()) for text in scaffolds),
        writes_bos=chat.recipe.adds_bos or marks.ids.get(style.opening) == encoder.roles.bos,
    )
