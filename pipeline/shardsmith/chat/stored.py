"""Stored conversations: what their rules need to know of the template, and the check against their messages."""

import re
from collections.abc import Iterator

import numpy as np

from shardsmith.batch import CHAT, ENDS, Batch, offsets_of
from shardsmith.chat.marks import MARK
from shardsmith.chat.messages import Message, Refused, text_of
from shardsmith.chat.setup import Chat, find_chat
from shardsmith.chat.table import conversation_at
from shardsmith.chat.turns import called, squeezed
from shardsmith.errors import ConfigError
from shardsmith.ledger import Ledger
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
        header_ids=np.array([marks.ids[mark] for mark in MARK.findall(style.headers[0])][-1:], np.int32),
        closes_user=style.closes_user,
        writes_bos=chat.recipe.adds_bos or marks.ids.get(style.opening) == encoder.roles.bos,
    )


def check_messages(batch: Batch, encoder: Encoder, ledger: Ledger) -> Batch:
    """Drop the conversations in which a closed, trained span spells none of the assistant's `messages`."""
    if batch.mask is None or not (batch.has("chat") and batch.has(CHAT)):
        return batch
    details = {}
    special = re.compile("|".join(map(re.escape, encoder.reserved)))
    for row in np.flatnonzero(batch.flags(CHAT) & batch.flags(ENDS)).tolist():
        try:
            messages = conversation_at(batch.rows["chat"], False, row).messages
        except Refused:
            continue
        trained, ids = batch.mask[batch.offsets[row] : batch.offsets[row + 1]], batch.sequence(row)
        edges = np.flatnonzero(np.diff(trained, prepend=False, append=False))
        spans = encoder.vocabulary.spell(ids[trained], offsets_of(edges[1::2] - edges[::2])).to_pylist()
        answers = [message for message in messages if message["role"] == "assistant"]
        for start, span in zip(edges[::2], spans, strict=True):
            said = squeezed(special.sub("", span.decode(errors="replace")))
            if (
                start
                and answers
                and not any(_is_said(special.sub("", text), said) for text in _forms(answers, encoder))
            ):
                details[row] = f"the trained span at token {start:,} spells no message of the assistant: {said[:40]!r}"
    return ledger.drop(batch, "text_mismatch", details)


def _is_said(text: str, said: str) -> bool:
    """A span may hold its header too, and a template may drop the reasoning before an answer."""
    text, answer = squeezed(text), squeezed(text.rpartition("</think>")[2])
    return bool(answer and answer in said) or (text.endswith(said) and bool(said) == bool(text))


def _forms(messages: list[Message], encoder: Encoder) -> Iterator[str]:
    """What the messages say as it is, and then as the tokenizer normalizes it."""
    texts = [text_of(message) for message in messages]
    texts += [
        text
        for message in messages
        for text in (message.get("reasoning_content"), *called(message))
        if isinstance(text, str)
    ]
    yield from texts
    yield from (text.decode(errors="replace") for text in encoder.respell(texts))
