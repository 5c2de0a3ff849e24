"""Render one conversation, whatever it holds, and find the assistant's turns in that one rendering."""

import os
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from shardsmith.chat.marks import MARK, Marks
from shardsmith.chat.messages import Conversation, Message, Refused, text_of
from shardsmith.chat.style import Style
from shardsmith.chat.template import Template

# Letters and digits pass through every filter, `tojson` included.
_ESCAPED = re.compile("shardsmithescape([0-9]+)x")
_EVIDENCE = 40
_SHORTEST_INTRUSION = 4


class Turn(NamedTuple):
    message: int
    start: int
    """The byte at which the assistant's text starts."""
    stop: int
    """The byte at which the token that ends it starts."""


class TurnFinder:
    def __init__(self, template: Template, marks: Marks, style: Style) -> None:
        self._template, self._marks, self._style = template, marks, style
        cores = [header.strip() for header in style.headers]
        self._header = re.compile("|".join(map(re.escape, cores)) or "(?!)")
        self._stop = re.compile("|".join(style.stops))
        # What a message must not be able to spell while its turns are sought.
        plain = [re.escape(core) for core in cores if not MARK.search(core)]
        self._unsafe = re.compile("|".join([marks.spellings.pattern, *plain, _ESCAPED.pattern, MARK.pattern]))

    def render(self, conversation: Conversation) -> tuple[str, list[Turn], bool]:
        """The text with marks, its turns, and whether a message spells a special token."""
        escaped: list[str] = []

        def escape(found: re.Match[str]) -> str:
            if MARK.fullmatch(found[0]):
                raise Refused("reserved_text", "a message holds U+10FFFE before a private-use character")
            escaped.append(found[0])
            return f"shardsmithescape{len(escaped) - 1}x"

        def restore(text: str) -> str:
            return _ESCAPED.sub(lambda found: escaped[int(found[1])], text) if escaped else text

        messages, tools = _each_text([conversation.messages, conversation.tools], lambda t: self._unsafe.sub(escape, t))
        text = self._marks.hide(self._template.render(Conversation(messages, tools)))
        turns, byte, at = [], 0, 0
        for number, start, stop in self._turns(text, messages):
            start_byte = byte + len(restore(text[at:start]).encode())
            byte, at = start_byte + len(restore(text[start:stop]).encode()), stop
            turns.append(Turn(number, start_byte, byte))
        return restore(text), turns, any(found in self._marks.names for found in escaped)

    def _candidates(self, text: str) -> Iterator[tuple[int, int]]:
        at = 0
        while (header := self._header.search(text, at)) and (stop := self._stop.search(text, header.end())):
            # A header with no stop token before the next one opens no turn that could be trained.
            if self._header.search(text, header.end(), stop.start()):
                at = header.end()
                continue
            whole = next(each for each in self._style.headers if each.strip() == header[0])
            spacing = whole[len(whole.rstrip()) :]
            yield header.end() + (len(spacing) if text.startswith(spacing, header.end()) else 0), stop.start()
            at = stop.start()

    def _turns(self, text: str, messages: list[Message]) -> Iterator[tuple[int, int, int]]:
        candidates = self._candidates(text)
        for number, message in enumerate(messages):
            if message["role"] != "assistant":
                continue
            if number + 1 < len(messages) and not self._style.closes_every_turn:
                raise Refused("unproven_turn", f"the template writes no stop token after message {number}")
            thought, content = _tail(message.get("reasoning_content")), _tail(text_of(message))
            for start, stop in candidates:
                said = squeezed(text[start:stop])
                # The reasoning may well hold the answer's words.
                is_thought = bool(thought) and thought in said and self._style.thinks_apart
                if _shows(said.partition(thought)[2] if is_thought else said, message):
                    _refuse_intrusion(said, messages, number)
                    yield number, self._start(text, start, stop, message), stop
                    break
                # Some templates give the reasoning, or the words before a tool call, a turn of their own.
                if is_thought or (content and content in said):
                    yield number, start, stop
                thought = "" if is_thought else thought
            else:
                what = "tool calls" if message.get("tool_calls") else "text"
                raise Refused(
                    "unproven_turn", f"the template writes no closed turn with the {what} of message {number}"
                )

    def _start(self, text: str, start: int, stop: int, message: Message) -> int:
        content, thought = text_of(message), _tail(message.get("reasoning_content"))
        bare = start + next((len(each) for each in self._style.scaffolds if text.startswith(each, start, stop)), 0)
        if (
            content.strip()
            and not message.get("tool_calls")
            and not (thought and thought in squeezed(text[start:stop]))
        ):
            for earliest in bare, start:
                if (at := text.rfind(content.strip(), earliest, stop)) >= 0:
                    # With as much of its own leading whitespace as the template has left.
                    spacing = content[: len(content) - len(content.lstrip())]
                    return at - len(os.path.commonprefix([spacing[::-1], text[earliest:at][::-1]]))  # noqa: RUF071
        return bare


def _each_text(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {_each_text(key, change): _each_text(item, change) for key, item in value.items()}
    if isinstance(value, list):
        return [_each_text(item, change) for item in value]
    return change(value) if isinstance(value, str) else value


def squeezed(text: str) -> str:
    return "".join(text.split())


def _tail(text: Any) -> str:
    """Enough of a text to know it by. Templates drop reasoning from the front, and trim the end."""
    return (
        squeezed(text.rstrip()[-4 * _EVIDENCE :].rpartition("</think>")[2])[-_EVIDENCE:]
        if isinstance(text, str)
        else ""
    )


def called(message: Message) -> list[str | None]:
    functions = (
        call.get("function", call) if isinstance(call, dict) else None for call in message.get("tool_calls") or ()
    )
    return [squeezed(str(each.get("name"))) if isinstance(each, dict) else None for each in functions]


def _shows(said: str, message: Message) -> bool:
    if names := called(message):
        # Some templates write the calls in place of the content, which may name the function too.
        rest = said.replace(squeezed(text_of(message)), "", 1)
        return all(name is not None and name in rest for name in names)
    return _tail(text_of(message)) in said


def _texts(value: Any) -> str:
    items = value.values() if isinstance(value, dict) else value if isinstance(value, list) else None
    return str(value) if items is None else "".join(map(_texts, items))


def _refuse_intrusion(said: str, messages: list[Message], number: int) -> None:
    for following in messages[number + 1 : number + 2]:
        tail = _tail(_texts(following.get("content"))) if following["role"] != "assistant" else ""
        if len(tail) >= _SHORTEST_INTRUSION and tail in said and tail not in squeezed(_texts(messages[number])):
            raise Refused("unproven_turn", f"the template puts message {number + 1} inside the assistant's turn")
