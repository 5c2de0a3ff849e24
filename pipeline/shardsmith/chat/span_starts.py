"""Learn where a trained span may start in conversations that are already ids, from the spans of made-up ones."""

import re
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from shardsmith.chat import probes
from shardsmith.chat.messages import Conversation, conversation_of
from shardsmith.chat.reference import TurnFinder
from shardsmith.chat.sentinels import SENTINEL
from shardsmith.chat.setup import Chat
from shardsmith.chat.versions import ProbeSpan, probe_spans
from shardsmith.steps.openings import SPECIAL, Openings

_FIELD = re.compile(rf"Probe\d+x|{probes.FUNCTION}|probe000\d")
_SWITCHES = ("enable_thinking", "thinking", "reasoning")
# So much of a text without special tokens is enough to know it by.
_PLAIN_OPENER = 16


def learn_openings(chat: Chat, as_sentinels: bool) -> Openings:
    """With `as_sentinels`, the result is for a vocabulary that spells special tokens as marks."""
    show = str if as_sentinels else chat.sentinels.show
    delimiters, header = chat.delimiters, chat.delimiters.header.strip()
    resumptions, lead_ins, foreign = set(), set(), set()
    closers, written = set(delimiters.stops), set(SENTINEL.findall(header))
    headless, joins, follows_stop = delimiters.closes_user, False, not delimiters.closes_user
    for before, text in _spans(chat):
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
    prompt_sentinels = (
        {sentinel for text in foreign for sentinel in SENTINEL.findall(text)[:1]} - written - delimiters.stops
    )

    def spelled(text: str) -> bytes:
        parts = re.split(f"({SENTINEL.pattern})", text)
        return b"".join(SPECIAL + show(part).encode()[1:] if at % 2 else part.encode() for at, part in enumerate(parts))

    def pattern(text: str) -> bytes:
        return rb"\s*".join(re.escape(spelled(word)) for word in words_of(text))

    return Openings(
        special=np.array(sorted(chat.tokens.values())),
        header=pattern(header),
        resumptions=tuple(sorted(map(pattern, resumptions))),
        lead_ins=tuple(sorted(b"".join(spelled(text).split()) for text in lead_ins)),
        foreign=tuple(sorted(map(pattern, foreign))),
        prompt_ids=np.array(sorted(chat.sentinels.ids[sentinel] for sentinel in prompt_sentinels), np.int32),
        reach=2 * max(len(spelled(text)) for text in [header, *resumptions, *lead_ins]),
        headless=headless,
        closers=tuple(sorted(map(spelled, closers))) if follows_stop else (),
        joins=joins,
    )


def words_of(text: str) -> list[str]:
    """SentencePiece puts a space beside special tokens, and some tokens swallow one, so spaces are not compared."""
    return re.findall(rf"{SENTINEL.pattern}|[^\s\U00100000-\U0010ffff]+", text)


def _spans(chat: Chat) -> Iterator[ProbeSpan]:
    finder = TurnFinder(chat.template, chat.sentinels, chat.delimiters)
    for conversation in _conversations(chat):
        yield from probe_spans(finder, conversation)
    # The assistant may speak first, but only where the template sets its turn off from the system message.
    greeting = conversation_of({"messages": [probes.SYSTEM, *probes.turns(4)[1:]]}, chat.delimiters.forms)
    for span in probe_spans(finder, greeting)[:1]:
        gap = _FIELD.split(span.before)[-1]
        if chat.delimiters.header.strip() in gap or (chat.delimiters.closes_user and SENTINEL.fullmatch(gap[-2:])):
            yield span


def _conversations(chat: Chat) -> Iterator[Conversation]:
    question, first, _, second = probes.turns(4)
    unusual = [[first, *probes.turns(4)[2:]], [question, first, second], [question, first | {"weight": 0}, second]]
    usual = [conversation_of(row, chat.delimiters.forms) for row in probes.rows()]
    yield from usual
    yield from (conversation_of({"messages": messages}, chat.delimiters.forms) for messages in unusual)
    # A row may have switched reasoning on or off for itself.
    if switches := [name for name in _SWITCHES if chat.template.reads(name)]:
        for value in True, False:
            yield from (replace(each, variables=dict.fromkeys(switches, value)) for each in usual)
