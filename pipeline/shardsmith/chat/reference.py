"""Render one conversation with Jinja, whatever it holds, and find the assistant's spans in that rendering.

A second rendering has a tag in each field, which shows where the template puts that field.
"""

import bisect
import json
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from shardsmith.chat.delimiters import TurnDelimiters
from shardsmith.chat.messages import Conversation, Rejected
from shardsmith.chat.outline import Detail, Field, Outliner, build
from shardsmith.chat.sentinels import SENTINEL, Sentinels
from shardsmith.chat.spans import (
    LOCATED,
    FieldPosition,
    Located,
    ReasoningLost,
    Span,
    SpanFinder,
    check_answers,
    check_nothing_vanishes,
)
from shardsmith.chat.template import Template

# Letters and digits pass through every filter, `tojson` included.
_ESCAPED = re.compile("shardsmithescape([0-9]+)x")
_TAG = re.compile("shardsmithfield([0-9]+)x", re.IGNORECASE)
_CONTROL = re.compile(r"</?[^<>\s]{1,40}>|\[/?[A-Z_]{1,40}\]|/\w{1,40}")
_WORD = re.compile(r"[A-Za-z0-9]+|[^\x00-\x7f\s]")


class Rendered(NamedTuple):
    text: str
    """With special tokens as marks."""
    spans: list[Span]
    """In bytes."""
    repairs: tuple[str, ...]


class TurnFinder:
    def __init__(
        self, template: Template, sentinels: Sentinels, delimiters: TurnDelimiters, drop_reasoning: bool = False
    ) -> None:
        self._template, self._sentinels, self._delimiters, self._drop_reasoning = (
            template,
            sentinels,
            delimiters,
            drop_reasoning,
        )
        self._outliner = Outliner(template.text)
        self._controls = frozenset(_CONTROL.findall(template.text))
        self._unsafe = re.compile(
            "|".join([sentinels.token_pattern.pattern, _ESCAPED.pattern, f"(?i:{_TAG.pattern})", SENTINEL.pattern])
        )

    def render(self, conversation: Conversation) -> Rendered:
        """Raises `Rejected` for a row that must be rejected."""
        try:
            return self._render(conversation)
        except Rejected as error:
            # Some templates raise an error for reasoning that they have no place for.
            if not (self._drop_reasoning and (isinstance(error, ReasoningLost) or error.reason == "template_error")):
                raise
            messages = [
                self._outliner.without_reasoning(message)
                if message["role"] == "assistant" and (not isinstance(error, ReasoningLost) or at == error.message)
                else message
                for at, message in enumerate(conversation.messages)
            ]
            if messages == conversation.messages:
                raise
        rendered = self._render(
            Conversation(messages, conversation.tools, conversation.untrained, conversation.variables)
        )
        return rendered._replace(repairs=(*rendered.repairs, "reasoning_dropped"))

    def _render(self, conversation: Conversation) -> Rendered:
        escaped: list[str] = []

        def escape(found: re.Match[str]) -> str:
            if SENTINEL.fullmatch(found[0]):
                raise Rejected("reserved_text", "a message holds U+10FFFE before a private-use character")
            escaped.append(found[0])
            return f"shardsmithescape{len(escaped) - 1}x"

        def guard(value: Any) -> Any:
            return each_text(value, lambda text: self._unsafe.sub(escape, text))

        def restore(text: str) -> str:
            return _ESCAPED.sub(lambda found: escaped[int(found[1])], text) if escaped else text

        outline, values = self._outliner.split(conversation, Detail())
        values = guard(values)
        real, fields = build(outline, lambda number, _: values[number], guard)
        check_answers(real, fields)
        text = self._sentinels.hide(self._template.render(real))
        roles = [message["role"] for message in real.messages]
        cuts = {
            at: self._cut(values[at], roles[field.message]) for at, field in enumerate(fields) if field.kind in LOCATED
        }

        def with_tag(number: int, _: Field) -> Any:
            value, cut = values[number], cuts.get(number)
            return f"{value[:cut]}shardsmithfield{number}x{value[cut:]}" if cut else value

        def locate(tagged: Conversation, prompting: bool = False) -> Located:
            return _located(self._sentinels.hide(self._template.render(tagged, prompting)), values, cuts)

        def prompt(history: Conversation) -> Located | None:
            try:
                return locate(history, True)
            except Rejected:
                return None

        # The guard must give the same escapes again.
        known = {spelling: f"shardsmithescape{at}x" for at, spelling in reversed(list(enumerate(escaped)))}

        def guard_again(value: Any) -> Any:
            return each_text(value, lambda text: self._unsafe.sub(lambda found: known[found[0]], text))

        def render_with(changes: dict[int, Any]) -> str:
            changed, _ = build(outline, lambda number, _: changes.get(number, values[number]), guard_again)
            return self._sentinels.hide(self._template.render(changed))

        tagged, _ = build(outline, with_tag, guard_again)
        full = locate(tagged)
        missing = {*self._missing(text, full, fields, values, cuts), *self._cut_short(full, values, render_with)}
        # An answer often repeats a tool's result, so only a change to the result shows that it is written.
        for number in (at for at, field in enumerate(fields) if field.kind == "result"):
            other = _another(values[number])
            if other != values[number] and render_with({number: other}) == text:
                missing.add(number)
        repairs = []
        if check_nothing_vanishes(real, fields, sorted(missing)):
            repairs.append("earlier_reasoning_dropped")
        if real.tools and not self._delimiters.shows_tools:
            repairs.append("tools_dropped")
        if escaped and any(escaped[int(number)] in self._sentinels.names for number in _ESCAPED.findall(text)):
            repairs.append("special_kept_as_text")
        found = SpanFinder(self._delimiters, tagged, fields, full, prompt).find()
        spans = found.spans if full.text == text else _moved(found.spans, full.text + found.ending, text + found.ending)
        text += found.ending
        in_bytes, byte, at = [], 0, 0
        for number, start, stop in spans:
            start_byte = byte + len(restore(text[at:start]).encode())
            byte, at = start_byte + len(restore(text[start:stop]).encode()), stop
            in_bytes.append(Span(number, start_byte, byte))
        return Rendered(restore(text), in_bytes, tuple(repairs))

    def _without_controls(self, text: str) -> str:
        """Blank out flags and tags that the template itself names, such as `/no_think`. It may act on those."""
        return _CONTROL.sub(lambda found: " " * len(found[0]) if found[0] in self._controls else found[0], text)

    def _cut(self, value: Any, role: str) -> int:
        """Return where a field's tag goes: as late as possible, but before a closing flag. 0 means no tag."""
        if not isinstance(value, str):
            return 0
        cut = len(self._without_controls(value).rstrip())
        return cut or (len(value.rstrip()) if role == "assistant" or "/" not in value else 0)

    def _cut_short(self, full: Located, values: list[Any], render_with: Callable[[dict[int, Any]], str]) -> set[int]:
        """Return the fields that the template cuts at a tag that it names, such as `</think>`.

        The lost part may be short, or stand in another message too. So each part between such tags gets its own tag.
        """
        whole = {place.field for place in full.places if full.text.startswith(values[place.field].strip(), place.start)}
        changes: dict[int, Any] = {}
        owners: list[int] = []
        for number in {place.field for place in full.places} - whole:
            value = values[number]
            starts = [found.start() for found in _CONTROL.finditer(value) if found[0] in self._controls]
            blanked = self._without_controls(value) if starts else ""
            for end in sorted({len(blanked[:start].rstrip()) for start in starts} - {0}, reverse=True):
                changes[number] = value = f"{value[:end]}shardsmithfield{len(owners)}x{value[end:]}"
                owners.append(number)
        written = set(map(int, _TAG.findall(render_with(changes)))) if changes else set()
        return {number for at, number in enumerate(owners) if at not in written}

    def _missing(
        self, text: str, full: Located, fields: list[Field], values: list[Any], cuts: dict[int, int]
    ) -> Iterator[int]:
        """Yield the fields that the rendering does not hold in full."""
        positions = [0, *(place.inside for place in full.places), len(text)]
        index: dict[int, list[int]] = {}
        for at, place in enumerate(full.places):
            index.setdefault(place.field, []).append(at)
        for number, field in enumerate(fields):
            if field.kind in ("id", "other") or (number in cuts and not cuts[number]):
                continue
            if number in cuts and number not in index:
                yield number
                continue
            window = text
            if full.text == text and field.kind != "result":
                # An argument is sought around the name of its call.
                near = number if number in index else next((at for at in range(number, -1, -1) if at in index), -1)
                if near >= 0:
                    window = text[positions[index[near][0]] : positions[index[near][-1] + 2]]
            if not all(self._holds(window, leaf) for leaf in _leaves(values[number])):
                yield number

    def _holds(self, text: str, value: str) -> bool:
        """Return whether a text has all the words of a value in order. It may trim and escape what is between them."""
        if value.strip() in text:
            return True
        at, text = 0, text.casefold()
        for word in _WORD.findall(self._without_controls(value)):
            found = text.find(word.casefold(), at)
            if found < 0 and (found := text.find(json.dumps(word)[1:-1], at)) < 0:
                return False
            at = found + 1
        return True


def _leaves(value: Any) -> Iterator[str]:
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _leaves(item)
    elif value is not None and not isinstance(value, bool):
        yield str(value)


def _another(value: Any) -> Any:
    """Return a JSON value of the same form, with every text, number and truth value changed."""
    if isinstance(value, dict):
        return {key: _another(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_another(item) for item in value]
    if isinstance(value, bool):
        return not value
    if isinstance(value, int | float):
        return 2 if value == 1 else 1
    return f"{value}x" if isinstance(value, str) else value


def _located(tagged: str, values: list[Any], cuts: dict[int, int]) -> Located:
    parts, places, length = _TAG.split(tagged), [], 0
    for before, number, after in zip(parts[::2], map(int, parts[1::2]), parts[2::2], strict=False):
        length += len(before)
        head, tail = values[number][: cuts[number]].lstrip(), values[number][cuts[number] :].rstrip()
        known = head if before.endswith(head) else ""
        places.append(FieldPosition(length + (len(tail) if after.startswith(tail) else 0), length - len(known), number))
    return Located("".join(parts[::2]), places)


def _moved(spans: list[Span], tagged: str, text: str) -> list[Span]:
    """Carry spans over to the real rendering, where the tags have changed some text, such as a length."""
    refusal = Rejected("unproven_turn", "the template rewrites the messages so that their turns cannot be found")
    if SENTINEL.findall(tagged) != SENTINEL.findall(text):
        raise refusal
    old, new = ([0, *(found.start() for found in SENTINEL.finditer(each))] for each in (tagged, text))
    moved = []
    for number, start, stop in spans:
        after = bisect.bisect_left(old, start, 1)
        before, rest = tagged[old[after - 1] : start], tagged[start : old[after]]
        if text.startswith(before, new[after - 1]):
            start = new[after - 1] + len(before)
        elif text.endswith(rest, 0, new[after]):
            start = new[after] - len(rest)
        else:
            raise refusal
        moved.append(Span(number, start, new[old.index(stop, 1)]))
    return moved


def each_text(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {each_text(key, change): each_text(item, change) for key, item in value.items()}
    if isinstance(value, list):
        return [each_text(item, change) for item in value]
    return change(value) if isinstance(value, str) else value
