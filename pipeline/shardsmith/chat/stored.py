"""Conversations that are already ids: the template's rules for checking them, and the check against their messages."""

import re
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from shardsmith.chat import probes
from shardsmith.chat.messages import Forms, Message, Rejected, parse_row, text_of
from shardsmith.chat.reference import ReferenceRenderer
from shardsmith.chat.rows import parse_rows
from shardsmith.chat.sentinels import SENTINEL
from shardsmith.chat.setup import find_chat
from shardsmith.chat.spec import Chat
from shardsmith.config.groups import TokenizerConfig
from shardsmith.core.batch import Batch, offsets_of
from shardsmith.core.columns import CHAT, ENDS
from shardsmith.core.errors import ConfigError
from shardsmith.core.ledger import Ledger
from shardsmith.steps.labels import span_bounds
from shardsmith.steps.turns import SPECIAL, Openings, TurnRules
from shardsmith.tokenizer.encoder import Encoder
from shardsmith.tokenizer.special import turn_ends

_FIELD = re.compile(rf"Probe\d+x|{probes.FUNCTION}|probe000\d")
_SWITCHES = ("enable_thinking", "thinking", "reasoning")
# This many characters identify an opener that has no special token.
_PLAIN_OPENER = 16


def usable_chat(encoder: Encoder, config: TokenizerConfig) -> Chat | None:
    """Like `find_chat`, but ignore an unusable template that the user did not name, since shards may be plain text."""
    try:
        return find_chat(encoder, config)
    except ConfigError:
        if config.chat_template:
            raise
        return None


def turn_rules(encoder: Encoder, chat: Chat | None, as_sentinels: bool = False) -> TurnRules:
    """Learn what the steps for stored conversations need to know about a template, which may be absent."""
    eos = encoder.roles.eos
    if chat is None:
        return TurnRules(np.array(sorted({eos, *turn_ends(encoder.backend, encoder.spec.stops).values()})))
    delimiters, sentinels = chat.delimiters, chat.sentinels
    header = delimiters.header.strip()
    stops = np.array(sorted({eos, *(sentinels.ids[stop] for stop in delimiters.stops)}))
    if not header:
        return TurnRules(stops)
    return TurnRules(
        stops=stops,
        closer=sentinels.ids[delimiters.closer],
        header=r"\s*".join(re.escape(sentinels.show(word)) for word in _split_words(header)),
        openings=_learn_openings(chat, as_sentinels) if delimiters.regular else None,
        header_ids=np.array([sentinels.ids[sentinel] for sentinel in SENTINEL.findall(header)][-1:], np.int32),
        writes_bos=chat.recipe.adds_bos or sentinels.ids.get(delimiters.opening) == encoder.roles.bos,
        opens_with_eos=sentinels.ids.get(delimiters.opening) == eos,
        trailer=sentinels.ids.get(delimiters.trailer),
    )


def _learn_openings(chat: Chat, as_sentinels: bool) -> Openings:
    """Learn from probes where a span may start. With `as_sentinels`, the result suits the sentinels' vocabulary."""
    show = str if as_sentinels else chat.sentinels.show
    delimiters, header = chat.delimiters, chat.delimiters.header.strip()
    resumptions, lead_ins, foreign = set(), set(), set()
    closers, written = set(delimiters.stops), set(SENTINEL.findall(header))
    headless, joins, follows_stop = delimiters.closes_user, False, not delimiters.closes_user
    for before, text in _probe_spans(chat):
        gap = _FIELD.split(before)[-1]
        lead = _FIELD.split(text)[0]
        sentinels = list(SENTINEL.finditer(gap))
        if header in gap:
            lead_ins.add(gap.rpartition(header)[2] + lead)
            if _FIELD.search(before) and not gap.rpartition(header)[0].rstrip().endswith(tuple(delimiters.stops)):
                follows_stop = False
        elif header in lead:
            lead_ins.add(lead.partition(header)[2])
            follows_stop = False
        elif sentinels and sentinels[-1][0] in delimiters.stops and not gap[sentinels[-1].end() :].strip():
            headless = True
        elif sentinels:
            resumptions.add(gap[sentinels[-1].start() :])
            lead_ins.add(lead)
        elif gap.strip():
            resumptions.add(gap.rstrip()[-_PLAIN_OPENER:])
            lead_ins.add(lead)
        else:
            joins = True
        # A message may go on after a stop token, in a block that has another header.
        for block in delimiters.stop.split(text)[1:-1]:
            opener = re.match(rf".*?{SENTINEL.pattern}|.*", _FIELD.split(block)[0].strip(), re.DOTALL)
            if opener and opener[0] and header not in block:
                resumptions.add(opener[0])
        written.update(SENTINEL.findall(text))
        closers.update(re.findall(rf"({SENTINEL.pattern})\s*{re.escape(header)}", text))
        # What follows the assistant's stop token opens a turn of the user or of a tool.
        for tail in re.findall(r"(?:Probe[135]x|Probe70x)((?:(?!Probe\d+x).)*)Probe(?:[24]|80)x", before, re.DOTALL):
            if (stop := delimiters.stop.search(tail)) and (opener_text := _FIELD.split(tail[stop.end() :])[0].strip()):
                foreign.add(opener_text)
    written.update(SENTINEL.findall("".join([*resumptions, *lead_ins])))
    foreign_openers = {sentinel for text in foreign for sentinel in SENTINEL.findall(text)[:1]}
    prompt_only = foreign_openers - written - delimiters.stops

    def as_bytes(text: str) -> bytes:
        parts = re.split(f"({SENTINEL.pattern})", text)
        return b"".join(SPECIAL + show(part).encode()[1:] if at % 2 else part.encode() for at, part in enumerate(parts))

    def pattern(text: str) -> bytes:
        return rb"\s*".join(re.escape(as_bytes(word)) for word in _split_words(text))

    return Openings(
        special=np.array(sorted(chat.tokens.values())),
        header=pattern(header),
        resumptions=tuple(sorted(map(pattern, resumptions))),
        lead_ins=tuple(sorted(b"".join(as_bytes(text).split()) for text in lead_ins)),
        foreign=tuple(sorted(map(pattern, foreign))),
        prompt_ids=np.array(sorted(chat.sentinels.ids[sentinel] for sentinel in prompt_only), np.int32),
        reach=2 * max(len(as_bytes(text)) for text in [header, *resumptions, *lead_ins]),
        headless=headless,
        closers=tuple(sorted(map(as_bytes, closers))) if follows_stop else (),
        joins=joins,
    )


def _split_words(text: str) -> list[str]:
    """Split text for a comparison that ignores spaces, which tokenizers add or remove beside special tokens."""
    return re.findall(rf"{SENTINEL.pattern}|[^\s\U00100000-\U0010ffff]+", text)


def _probe_spans(chat: Chat) -> Iterator[tuple[str, str]]:
    renderer, forms = ReferenceRenderer(chat), chat.delimiters.forms
    question, first, follow_up, second = probes.turns(4)
    usual = [parse_row(row, forms) for row in probes.rows()]
    unusual = [[first, follow_up, second], [question, first, second], [question, first | {"weight": 0}, second]]
    conversations = usual + [parse_row({"messages": messages}, forms) for messages in unusual]
    # A row may have switched reasoning on or off for itself.
    if switches := [name for name in _SWITCHES if chat.template.reads(name)]:
        for value in True, False:
            conversations += [replace(each, variables=dict.fromkeys(switches, value)) for each in usual]
    for conversation in conversations:
        yield from renderer.probe(conversation)
    # The assistant may speak first, but only where the template sets its turn off from the system message.
    for before, text in renderer.probe(parse_row({"messages": [probes.SYSTEM, first, follow_up, second]}, forms))[:1]:
        gap = _FIELD.split(before)[-1]
        if chat.delimiters.header.strip() in gap or (chat.delimiters.closes_user and SENTINEL.fullmatch(gap[-2:])):
            yield before, text


def check_messages(batch: Batch, encoder: Encoder, ledger: Ledger) -> Batch:
    """Drop the conversations in which a closed, trained span decodes to none of the assistant's `messages`."""
    if batch.mask is None or not (batch.has("chat") and batch.has(CHAT)):
        return batch
    details = {}
    special = re.compile("|".join(map(re.escape, encoder.reserved)))
    conversations = parse_rows(batch.rows["chat"], Forms())
    for row in np.flatnonzero(batch.flags(CHAT) & batch.flags(ENDS)).tolist():
        if isinstance(conversation := conversations[row], Rejected):
            continue
        answers = [message for message in conversation.messages if message["role"] == "assistant"]
        trained = batch.mask[batch.offsets[row] : batch.offsets[row + 1]]
        starts, ends = span_bounds(trained)
        spans = encoder.vocabulary.decode_bytes(batch.sequence(row)[trained], offsets_of(ends - starts)).to_pylist()
        for start, span in zip(starts, spans, strict=True):
            said = _squeeze(special.sub("", span.decode(errors="replace")))
            texts = (special.sub("", text) for text in _texts_of(answers, encoder))
            if start and answers and not any(_is_said(text, said) for text in texts):
                details[row] = f"the trained span at token {start:,} spells no message of the assistant: {said[:40]!r}"
    return ledger.drop(batch, "text_mismatch", details)


def _squeeze(text: str) -> str:
    return "".join(text.split())


def _is_said(text: str, said: str) -> bool:
    """Return whether a span matches a message. The span may include its header, or lack the message's reasoning."""
    text, answer = _squeeze(text), _squeeze(text.rpartition("</think>")[2])
    return bool(answer and answer in said) or (text.endswith(said) and bool(said) == bool(text))


def _texts_of(messages: list[Message], encoder: Encoder) -> Iterator[str]:
    """Yield the texts of these messages, first as they are and then as the tokenizer normalizes them."""
    texts = [text_of(message) for message in messages]
    for message in messages:
        texts += [message[key] for key in ("reasoning_content", "function_calls") if isinstance(message.get(key), str)]
        texts += [call["function"]["name"] for call in message.get("tool_calls", ())]
    yield from texts
    yield from (text.decode(errors="replace") for text in encoder.roundtrip(texts))
