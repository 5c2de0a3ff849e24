"""Find what the assistant must write in a rendering: from the end of each generation prompt through the stop token.

The search never reads a message's text. It knows where each field was rendered, and compares the template's own text.
"""

import bisect
import os
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from shardsmith.chat.delimiters import TurnDelimiters, shared_start
from shardsmith.chat.messages import Conversation, ReasoningLost, Rejected
from shardsmith.chat.outline import Field
from shardsmith.chat.sentinels import SENTINEL

LOCATED = ("text", "reasoning", "call")
"""The kinds of field whose places show where a message is."""
_REQUIRED = (*LOCATED, "argument", "result")
_LOSSES = {"call": "a tool call", "argument": "a tool call's arguments", "reasoning": "the reasoning"}
# Rendering every turn's whole history takes quadratic time, so a longer history is abridged.
_WHOLE_HISTORY = 12
_TAG = re.compile(rf"{SENTINEL.pattern}|<[^<>\s]+>")


class FieldPlace(NamedTuple):
    """Where a rendering holds a field."""

    inside: int
    """A position after which the rendering holds little or nothing more of the field."""
    start: int
    field: int


class Located(NamedTuple):
    """A rendering with sentinels for its special tokens, and the places of its fields in order."""

    text: str
    places: list[FieldPlace]


Locate = Callable[[Conversation], Located]
"""Renders a history with the generation prompt, and locates its fields."""


class Span(NamedTuple):
    """The part of a rendering that the assistant writes for one message."""

    message: int
    start: int
    stop: int
    """Where the stop token starts."""


class SpanSearch(NamedTuple):
    spans: list[Span]
    ending: str
    """Text to append, because the template leaves the last turn open."""
    unmatched: list[tuple[int, str]]
    """Each field at which a generation prompt diverges from the rendering, with the rest of that prompt."""


def check_losses(conversation: Conversation, fields: list[Field], missing: set[int], shows_tools: bool) -> list[str]:
    """Reject a row if the template leaves out a field that matters. Return the repairs that name any other loss."""
    roles = [message["role"] for message in conversation.messages]
    lost = [fields[number] for number in sorted(missing) if fields[number].kind in _REQUIRED]
    if others := [field for field in lost if field.kind != "reasoning"]:
        with_calls = {field.message for field in others if field.kind == "call"}
        phrases = [
            f"{_LOSSES.get(field.kind, 'text')} of message {field.message} ({roles[field.message]})"
            for field in others
            if field.kind != "argument" or field.message not in with_calls
        ]
        reason = "unproven_turn" if any(roles[field.message] == "assistant" for field in others) else "content_lost"
        raise Rejected(reason, f"the template leaves out {', and '.join(list(dict.fromkeys(phrases))[:5])}")
    last = max((at for at, role in enumerate(roles) if role in ("user", "assistant")), default=-1)
    if last not in conversation.untrained and any(field.message == last for field in lost):
        raise ReasoningLost(last)
    repairs = ["earlier_reasoning_dropped"] if lost else []
    if conversation.tools and not shows_tools:
        repairs.append("tools_dropped")
    return repairs


def check_answers(conversation: Conversation, fields: list[Field]) -> None:
    answered = {field.message for field in fields if field.kind in ("text", "call")}
    for number, message in enumerate(conversation.messages):
        if message["role"] == "assistant" and number not in answered and number not in conversation.untrained:
            raise Rejected("empty_answer", f"message {number} is the assistant's, and has no answer and no tool call")


class SpanFinder:
    """Finds the spans of one conversation, by comparing its rendering with the generation prompt of each turn."""

    def __init__(
        self, delimiters: TurnDelimiters, conversation: Conversation, fields: list[Field], full: Located, locate: Locate
    ) -> None:
        self._delimiters, self._conversation, self._fields, self._locate = delimiters, conversation, fields, locate
        self._text, self._places = full
        self._positions = [place.inside for place in full.places]
        self._roles = [message["role"] for message in conversation.messages]
        self._header = delimiters.header.strip()
        self._occurrences: dict[int, list[int]] = {}
        # A later occurrence is a quotation, such as a tool's name above its result.
        self._own: dict[int, list[FieldPlace]] = {}
        for place in full.places:
            if place.field not in self._occurrences:
                self._own.setdefault(fields[place.field].message, []).append(place)
            self._occurrences.setdefault(place.field, []).append(place.inside)
        self._unmatched: list[tuple[int, str]] = []
        self._may_abridge: bool | None = None

    def find(self) -> SpanSearch:
        spans: list[Span] = []
        length = len(self._text)
        for number, role in enumerate(self._roles):
            if role != "assistant" or number in self._conversation.untrained:
                continue
            if number not in self._own:
                raise Rejected("unproven_turn", f"the template writes no turn for message {number}")
            for index, (first, last) in enumerate(self._stretches(number)):
                # Gemma writes the text of a call's message after the tool's result.
                start = first.start if index else self._find_start(number, first)
                span = Span(number, start, self._find_stop(number, last))
                if spans and spans[-1].stop == span.stop:
                    span = span._replace(start=spans.pop().start)
                spans.append(span)
        self._check_spans(spans)
        return SpanSearch(spans, self._text[length:], self._unmatched)

    def _messages_in(self, start: int, stop: int) -> list[int]:
        """Return the messages that have a field between two positions."""
        places = self._places[bisect.bisect_right(self._positions, start) : bisect.bisect_right(self._positions, stop)]
        return [self._fields[place.field].message for place in places]

    def _stretches(self, number: int) -> list[tuple[FieldPlace, FieldPlace]]:
        """Return the first and last place of each part of a message that no other message interrupts."""
        stretches: list[tuple[FieldPlace, FieldPlace]] = []
        for place in self._own[number]:
            if stretches and set(self._messages_in(stretches[-1][1].inside, place.inside)) <= {number}:
                stretches[-1] = stretches[-1][0], place
            else:
                stretches.append((place, place))
        return stretches

    def _find_stop(self, number: int, last: FieldPlace) -> int:
        found = self._delimiters.stop.search(self._text, last.inside)
        if not found and number == len(self._roles) - 1:
            has_calls = any(self._fields[place.field].kind == "call" for place in self._own[number])
            self._text += self._delimiters.call_ending if has_calls else self._delimiters.text_ending
            found = self._delimiters.stop.search(self._text, last.inside)
        if not found or (self._header and self._text.find(self._header, last.inside, found.start()) >= 0):
            raise Rejected("unproven_turn", f"the template writes no stop token after message {number}")
        return found.start()

    def _check_spans(self, spans: list[Span]) -> None:
        floor = 0
        for span in spans:
            for other in self._messages_in(span.start, span.stop):
                if self._roles[other] != "assistant" or other in self._conversation.untrained:
                    raise Rejected("unproven_turn", f"the template puts message {other} inside the assistant's turn")
            if not floor <= span.start <= span.stop:
                raise Rejected("unproven_turn", f"the template writes message {span.message} out of order")
            floor = span.stop + 1

    def _find_start(self, number: int, first: FieldPlace) -> int:
        """Return the position at which the rendering diverges from this turn's generation prompt."""
        text, header = self._text, self._header
        aligned = self._align(first, self._history(number))
        if aligned is None:
            # The template cannot prompt for this turn, so its usual prompt stands in.
            earlier = bisect.bisect_left(self._positions, first.inside)
            at = text.rfind(header, self._positions[earlier - 1] if earlier else 0, first.start) if header else -1
            if at < 0:
                return first.start
            aligned = at, self._delimiters.prompt
        at, prompt = aligned
        if not text.startswith(prompt, at) and header and header in prompt:
            # A template may rewrite the end of the turn before, so the comparison starts at the header.
            headers = [found.start() for found in re.compile(re.escape(header)).finditer(text, at, first.inside)]
            if headers:
                at, prompt = headers[min(prompt.count(header), len(headers)) - 1], prompt[prompt.rindex(header) :]
        if text.startswith(prompt, at):
            return self._past_implied_header(at + len(prompt), first)
        return self._find_divergence(at, prompt, first)

    def _find_divergence(self, at: int, prompt: str, first: FieldPlace) -> int:
        text = self._text
        while True:
            matched = len(shared_start(prompt, text[at : first.inside + len(prompt)]))
            at, prompt = at + matched, prompt[matched:]
            # Where only whitespace differs, the comparison continues after the whitespace.
            tag = _TAG.match(prompt.lstrip())
            ahead = text[at : first.start]
            if not (tag and ahead.lstrip().startswith(tag[0])):
                break
            at, prompt = at + len(ahead) - len(ahead.lstrip()), prompt.lstrip()
        if not prompt:
            return at
        if at >= first.start:
            self._unmatched.append((first.field, text[first.start : at] + prompt))
        return min(at, first.start)

    def _past_implied_header(self, at: int, first: FieldPlace) -> int:
        """Skip the header if the template has no generation prompt, since its caller then writes the header."""
        if self._delimiters.implies_header and (found := self._text.find(self._header, at, first.start)) >= 0:
            rest = self._delimiters.header.lstrip()
            return found + len(os.path.commonprefix([rest, self._text[found : found + len(rest)]]))  # noqa: RUF071
        return at

    def _align(self, first: FieldPlace, history: Conversation) -> tuple[int, str] | None:
        """Return the end of a turn's prompt, and the position in the rendering from which to compare it.

        That is the last field before the turn, since templates move tools and rewrite earlier turns.
        """
        if not history.messages:
            return None
        try:
            prompt = self._locate(history)
        except Rejected:
            return None
        for place in sorted(prompt.places, key=lambda each: (self._fields[each.field].message, each), reverse=True):
            if earlier := [at for at in self._occurrences.get(place.field, ()) if at < first.inside]:
                return earlier[-1], prompt.text[place.inside :]
        return 0, prompt.text

    def _history(self, number: int) -> Conversation:
        if number > _WHOLE_HISTORY and self._may_abridge is None:
            last = max(at for at in self._own if self._roles[at] == "assistant")
            first = self._own[last][0]
            whole = self._align(first, self._select(range(last)))
            self._may_abridge = whole == self._align(first, self._abridge(last))
        return self._abridge(number) if number > _WHOLE_HISTORY and self._may_abridge else self._select(range(number))

    def _abridge(self, number: int) -> Conversation:
        """Keep the opening messages, the exchange that ends in the user's last message, and the last exchange."""
        starts = [at for at in range(number) if self._roles[at] == "assistant"]
        if not starts:
            return self._select(range(number))
        user = max((at for at in range(number) if self._roles[at] == "user"), default=0)
        before_user = max((at for at in starts if at < user), default=user)
        return self._select(sorted({*range(starts[0]), *range(before_user, user + 1), *range(starts[-1], number)}))

    def _select(self, numbers: Sequence[int]) -> Conversation:
        """Return a history of these messages. Writing out the tools is often most of a template's work."""
        messages = [self._conversation.messages[at] for at in numbers]
        # Without a field in the last message, the comparison may start before the tools.
        is_anchored = bool(numbers) and numbers[-1] in self._own and self._roles[numbers[-1]] in ("user", "tool")
        tools = None if is_anchored and not self._delimiters.prompts_need_tools else self._conversation.tools
        return replace(self._conversation, messages=messages, tools=tools)
