"""Stored conversations: what their rules need to know of the template, and the check against their messages."""

import re
from collections.abc import Iterator

import numpy as np

from shardsmith.chat.fast.table import conversations_in
from shardsmith.chat.messages import Forms, Message, Rejected, text_of
from shardsmith.chat.sentinels import SENTINEL
from shardsmith.chat.setup import Chat, find_chat
from shardsmith.chat.span_starts import learn_openings, words_of
from shardsmith.config.groups import TokenizerConfig
from shardsmith.core.batch import CHAT, ENDS, Batch, offsets_of
from shardsmith.core.errors import ConfigError
from shardsmith.core.ledger import Ledger
from shardsmith.steps.turns import TurnRules
from shardsmith.tokenizer.encoder import Encoder
from shardsmith.tokenizer.special import turn_ends


def usable_chat(encoder: Encoder, config: TokenizerConfig) -> Chat | None:
    """Shards of plain text must not fail on a template that nobody asked for."""
    try:
        return find_chat(encoder, config)
    except ConfigError:
        if config.chat_template:
            raise
        return None


def turn_rules(encoder: Encoder, chat: Chat | None, as_sentinels: bool = False) -> TurnRules:
    eos = encoder.roles.eos
    if chat is None:
        return TurnRules(np.array(sorted({eos, *turn_ends(encoder.backend, encoder.spec.stops).values()})))
    delimiters, sentinels = chat.delimiters, chat.sentinels
    header, stops = (
        delimiters.header.strip(),
        np.array(sorted({eos, *(sentinels.ids[stop] for stop in delimiters.stops)})),
    )
    if not header:
        return TurnRules(stops)
    return TurnRules(
        stops=stops,
        closer=sentinels.ids[delimiters.closer],
        header=r"\s*".join(re.escape(sentinels.show(word)) for word in words_of(header)),
        openings=learn_openings(chat, as_sentinels) if delimiters.regular else None,
        header_ids=np.array([sentinels.ids[sentinel] for sentinel in SENTINEL.findall(header)][-1:], np.int32),
        writes_bos=chat.recipe.adds_bos or sentinels.ids.get(delimiters.opening) == encoder.roles.bos,
        opens_with_eos=sentinels.ids.get(delimiters.opening) == eos,
        trailer=sentinels.ids.get(delimiters.trailer),
    )


def check_messages(batch: Batch, encoder: Encoder, ledger: Ledger) -> Batch:
    """Drop the conversations in which a closed, trained span spells none of the assistant's `messages`."""
    if batch.mask is None or not (batch.has("chat") and batch.has(CHAT)):
        return batch
    details = {}
    special = re.compile("|".join(map(re.escape, encoder.reserved)))
    conversations = conversations_in(batch.rows["chat"], Forms())
    for row in np.flatnonzero(batch.flags(CHAT) & batch.flags(ENDS)).tolist():
        if isinstance(conversation := conversations[row], Rejected):
            continue
        messages = conversation.messages
        trained, ids = batch.mask[batch.offsets[row] : batch.offsets[row + 1]], batch.sequence(row)
        edges = np.flatnonzero(np.diff(trained, prepend=False, append=False))
        spans = encoder.vocabulary.decode_bytes(ids[trained], offsets_of(edges[1::2] - edges[::2])).to_pylist()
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


def squeezed(text: str) -> str:
    return "".join(text.split())


def _called(message: Message) -> list[str]:
    return [call["function"]["name"] for call in message.get("tool_calls", ())]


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
        for text in (message.get("reasoning_content"), message.get("function_calls"), *_called(message))
        if isinstance(text, str)
    ]
    yield from texts
    yield from (text.decode(errors="replace") for text in encoder.roundtrip(texts))
