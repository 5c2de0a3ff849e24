"""The reference renderer, which renders any conversation with Jinja and finds the assistant's spans.

A second rendering has a tag in each field, which shows where the template puts that field.
"""

import bisect
import json
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from shardsmith.chat.messages import Conversation, ReasoningLost, Rejected
from shardsmith.chat.outline import Detail, Field, Outliner, build_conversation, map_texts
from shardsmith.chat.sentinels import SENTINEL
from shardsmith.chat.spans import LOCATED, FieldPlace, Located, Span, SpanFinder, check_answers, check_losses
from shardsmith.chat.spec import Chat

# Letters and digits pass through every filter, `tojson` included.
_ESCAPED = re.compile("shardsmithescape([0-9]+)x")
_TAG = re.compile("shardsmithfield([0-9]+)x", re.IGNORECASE)
_CONTROL = re.compile(r"</?[^<>\s]{1,40}>|\[/?[A-Z_]{1,40}\]|/\w{1,40}")
_WORD = re.compile(r"[A-Za-z0-9]+|[^\x00-\x7f\s]")


class Rendered(NamedTuple):
    """A rendering with sentinels for its special tokens, the assistant's spans in bytes, and the repairs made."""

    text: str
    spans: list[Span]
    repairs: tuple[str, ...]


class _Escaper:
    """Hides the parts of one row's text that could pass for a special token, a tag or an escape."""

    def __init__(self, unsafe: re.Pattern[str]) -> None:
        self._unsafe = unsafe
        self.originals: list[str] = []

    def escape(self, value: Any) -> Any:
        return map_texts(value, lambda text: self._unsafe.sub(self._add, text))

    def escape_again(self, value: Any) -> Any:
        """Escape a value that `escape` has seen, without adding escapes."""
        return map_texts(value, lambda text: self._unsafe.sub(self._first, text))

    def restore(self, text: str) -> str:
        return _ESCAPED.sub(lambda found: self.originals[int(found[1])], text) if self.originals else text

    def _add(self, found: re.Match[str]) -> str:
        if SENTINEL.fullmatch(found[0]):
            raise Rejected("reserved_text", "a message holds U+10FFFE before a private-use character")
        self.originals.append(found[0])
        return f"shardsmithescape{len(self.originals) - 1}x"

    def _first(self, found: re.Match[str]) -> str:
        return f"shardsmithescape{self.originals.index(found[0])}x"


class ReferenceRenderer:
    """Renders one conversation at a time. It is slow, and the fast paths must give the same results."""

    def __init__(self, chat: Chat, drop_reasoning: bool = False) -> None:
        self._chat, self._drop_reasoning = chat, drop_reasoning
        self._outliner = Outliner(chat.template.text)
        self._controls = frozenset(_CONTROL.findall(chat.template.text))
        unsafe = [chat.sentinels.token_pattern.pattern, _ESCAPED.pattern, f"(?i:{_TAG.pattern})", SENTINEL.pattern]
        self._unsafe = re.compile("|".join(unsafe))

    def probe(self, conversation: Conversation) -> list[tuple[str, str]]:
        """Return the text before each span of a probe, and the span with its stop token. A refused probe has none."""
        try:
            text, spans, _ = self.render(conversation)
        except Rejected:
            return []
        data = text.encode()
        return [(data[:a].decode(), data[a:b].decode() + data[b:].decode()[:2]) for _, a, b in spans]

    def render(self, conversation: Conversation) -> Rendered:
        """Render a conversation, or raise `Rejected`."""
        try:
            return self._render(conversation)
        except Rejected as error:
            # Some templates raise an error for reasoning that they have no place for.
            if not (self._drop_reasoning and (isinstance(error, ReasoningLost) or error.reason == "template_error")):
                raise
            messages = list(conversation.messages)
            for at in [error.message] if isinstance(error, ReasoningLost) else range(len(messages)):
                if messages[at]["role"] == "assistant":
                    messages[at] = self._outliner.without_reasoning(messages[at])
            if messages == conversation.messages:
                raise
        rendered = self._render(replace(conversation, messages=messages))
        return rendered._replace(repairs=(*rendered.repairs, "reasoning_dropped"))

    def _render(self, conversation: Conversation) -> Rendered:
        escaper = _Escaper(self._unsafe)
        outline, values = self._outliner.split(conversation, Detail())
        values = escaper.escape(values)
        real, fields = build_conversation(outline, lambda number, _: values[number], escaper.escape)
        check_answers(real, fields)
        text = self._chat.render(real)
        roles = [message["role"] for message in real.messages]
        located = [number for number, field in enumerate(fields) if field.kind in LOCATED]
        cuts = {number: self._tag_position(values[number], roles[fields[number].message]) for number in located}

        def changed(changes: dict[int, Any]) -> Conversation:
            return build_conversation(outline, lambda at, _: changes.get(at, values[at]), escaper.escape_again)[0]

        def render_with(changes: dict[int, Any]) -> str:
            return self._chat.render(changed(changes))

        def locate(tagged: Conversation, prompting: bool = True) -> Located:
            return _locate(self._chat.render(tagged, prompting), values, cuts)

        tagged = changed({at: _with_tag(values[at], cut, at) for at, cut in cuts.items() if cut})
        full = locate(tagged, prompting=False)
        missing = set(self._find_missing(text, full, fields, values, cuts))
        missing |= self._find_truncated(full, values, render_with)
        # An answer often repeats a tool's result, so only a change to the result shows that it is written.
        for number in (at for at, field in enumerate(fields) if field.kind == "result"):
            other = _alter(values[number])
            if other != values[number] and render_with({number: other}) == text:
                missing.add(number)
        repairs = check_losses(real, fields, missing, self._chat.delimiters.shows_tools)
        written = [escaper.originals[int(at)] for at in _ESCAPED.findall(text)] if escaper.originals else []
        if any(original in self._chat.sentinels.names for original in written):
            repairs.append("special_kept_as_text")
        found = SpanFinder(self._chat.delimiters, tagged, fields, full, locate).find()
        spans, text = found.spans, text + found.ending
        if full.text + found.ending != text:
            spans = _move_spans(spans, full.text + found.ending, text)
        in_bytes, byte, at = [], 0, 0
        for number, start, stop in spans:
            start_byte = byte + len(escaper.restore(text[at:start]).encode())
            byte, at = start_byte + len(escaper.restore(text[start:stop]).encode()), stop
            in_bytes.append(Span(number, start_byte, byte))
        return Rendered(escaper.restore(text), in_bytes, tuple(repairs))

    def _without_controls(self, text: str) -> str:
        """Blank out flags and tags that the template itself names, such as `/no_think`. It may act on those."""
        return _CONTROL.sub(lambda found: " " * len(found[0]) if found[0] in self._controls else found[0], text)

    def _tag_position(self, value: Any, role: str) -> int:
        """Return where a field's tag goes: as late as possible, but before a closing flag. 0 means no tag."""
        if not isinstance(value, str):
            return 0
        cut = len(self._without_controls(value).rstrip())
        return cut or (len(value.rstrip()) if role == "assistant" or "/" not in value else 0)

    def _find_truncated(self, full: Located, values: list[Any], render: Callable[[dict[int, Any]], str]) -> set[int]:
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
                changes[number] = value = _with_tag(value, end, len(owners))
                owners.append(number)
        written = set(map(int, _TAG.findall(render(changes)))) if changes else set()
        return {number for at, number in enumerate(owners) if at not in written}

    def _find_missing(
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
            if not all(self._contains(window, leaf) for leaf in _leaves(values[number])):
                yield number

    def _contains(self, text: str, value: str) -> bool:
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


def _with_tag(text: str, at: int, number: int) -> str:
    return f"{text[:at]}shardsmithfield{number}x{text[at:]}"


def _leaves(value: Any) -> Iterator[str]:
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _leaves(item)
    elif value is not None and not isinstance(value, bool):
        yield str(value)


def _alter(value: Any) -> Any:
    """Return a JSON value of the same form, with every text, number and truth value changed."""
    if isinstance(value, dict):
        return {key: _alter(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_alter(item) for item in value]
    if isinstance(value, bool):
        return not value
    if isinstance(value, int | float):
        return 2 if value == 1 else 1
    return f"{value}x" if isinstance(value, str) else value


def _locate(tagged: str, values: list[Any], cuts: dict[int, int]) -> Located:
    parts, places, length = _TAG.split(tagged), [], 0
    for before, number, after in zip(parts[::2], map(int, parts[1::2]), parts[2::2], strict=False):
        length += len(before)
        head, tail = values[number][: cuts[number]].lstrip(), values[number][cuts[number] :].rstrip()
        known = head if before.endswith(head) else ""
        places.append(FieldPlace(length + (len(tail) if after.startswith(tail) else 0), length - len(known), number))
    return Located("".join(parts[::2]), places)


def _move_spans(spans: list[Span], tagged: str, text: str) -> list[Span]:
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
