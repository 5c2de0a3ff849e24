"""Split a conversation into its outline and its fields, and build it again with something else in each field.

The fields are the row's own data, such as a message's text or the name of a tool that is called. The outline is all
the rest: roles, keys, and the tags around inline reasoning. Rows with one outline share one traced rendering.
"""

import marshal
import re
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

from shardsmith.chat.messages import REASONING, Conversation, Message, is_data

Kind = Literal["text", "reasoning", "call", "argument", "result", "id", "other", "tool"]
# A part of an outline is a tuple whose first item is one of these.
_FIELD, _AGAIN, _TEXT, _FROZEN, _OBJECT, _ITEMS, _LIST, _JOINED = range(8)
_Part = tuple[Any, ...]
# This version of the format writes equal values as equal bytes.
_MARSHAL_VERSION = 2


class Field(NamedTuple):
    """What an outline records about a field, without its value."""

    message: int
    """The index of the field's message, or -1 for the definition of a tool."""
    kind: Kind
    type: type
    is_true: bool
    length: int | None = None
    """Only an id has its length in the outline, since templates test it."""


class Outline(NamedTuple):
    messages: tuple[_Part, ...]
    tools: _Part
    variables: _Part
    untrained: frozenset[int]

    def with_tools(self, tools: list[Any]) -> "Outline":
        return self._replace(tools=(_FROZEN, freeze(tools)))


class Detail(NamedTuple):
    """Which parts of a row a template inspects. Those belong to the outline, and any other part can be one field."""

    arguments: Literal["nothing", "items", "names"] = "names"
    """With `items`, the template goes through a call's arguments, but only writes out their names."""
    tools: bool = True


def freeze(value: Any) -> bytes:
    """Return a key that tells JSON values apart, even `1` from `true`."""
    return marshal.dumps(value, _MARSHAL_VERSION)


_NONE = (_FROZEN, freeze(None))


class Outliner:
    """Splits conversations into outlines and fields. It knows the reasoning tags of one template."""

    def __init__(self, template_text: str) -> None:
        closers = {"</think>", *re.findall(r"</[\w:|]*think[\w:]*>|\[/THINK\]", template_text)}
        self.reasoning_tags = {closer.replace("/", "", 1): closer for closer in sorted(closers)}

    def split(self, conversation: Conversation, detail: Detail) -> tuple[Outline, list[Any]]:
        """Return the outline, and the value of each field in order."""
        values: list[Any] = []
        ids: dict[str, int] = {}
        messages = tuple([self._message(each, values, ids, detail) for each in conversation.messages])
        tools: _Part = _NONE
        if conversation.tools and detail.tools:
            tools = (_FROZEN, freeze(conversation.tools))
        elif conversation.tools:
            tools = (_LIST, *[_field(tool, "tool", values) for tool in conversation.tools])
        variables = (_FROZEN, freeze(conversation.variables)) if conversation.variables else _NONE
        return Outline(messages, tools, variables, conversation.untrained), values

    def _message(self, message: Message, values: list[Any], ids: dict[str, int], detail: Detail) -> _Part:
        is_assistant, reasoning = message["role"] == "assistant", None
        items: list[Any] = [_OBJECT]
        for key, value in message.items():
            part: _Part
            if key == "role":
                part = (_TEXT, value)
            elif key == "content":
                part = self._content(value, is_assistant, values)
            elif key in REASONING and is_assistant and isinstance(value, str):
                # The same reasoning stands under each of its names.
                part = reasoning or _field(value, "reasoning", values)
                reasoning = (_AGAIN, len(values) - 1) if part[0] == _FIELD else part
            elif key == "tool_calls":
                part = (_LIST, *[_call(call, values, ids, detail) for call in value])
            elif key == "function_call" and isinstance(value, dict):
                part = _call(value, values, ids, detail)
            elif key == "function_calls":
                part = _field(value, "call" if isinstance(value, str) else "argument", values)
            elif key == "tool_call_id":
                part = _id(value, values, ids)
            else:
                part = _field(value, "other", values)
            items.append((key, part))
        return tuple(items)

    def _content(self, content: Any, is_assistant: bool, values: list[Any]) -> _Part:
        if isinstance(content, list) and not is_data(content):
            return (_LIST, *[self._part(part, is_assistant, values) for part in content])
        if not isinstance(content, str):
            return _field(content, "result", values)
        if is_assistant and (parts := self.split_reasoning(content)):
            opening, reasoning, closing, answer = parts
            thought = _field(reasoning, "reasoning", values)
            return (_JOINED, (_TEXT, opening), thought, (_TEXT, closing), _field(answer, "text", values))
        return _field(content, "text", values)

    def _part(self, part: dict[str, Any], is_assistant: bool, values: list[Any]) -> _Part:
        if (kind := part["type"]) == "text":
            value = self._content(part[kind], is_assistant, values)
        else:
            value = _field(part[kind], "reasoning", values)
        return (_OBJECT, ("type", (_TEXT, kind)), (kind, value))

    def split_reasoning(self, content: str) -> tuple[str, str, str, str] | None:
        """Split content that starts with reasoning into the opening tag, the reasoning, the closing tag and the answer.

        The tags take the whitespace around them. The opening tag may be missing, since many prompts end with it.
        """
        for opener, closer in self.reasoning_tags.items():
            if (end := content.find(closer)) < 0:
                continue
            start = content.find(opener, 0, end)
            if start >= 0 and not content[:start].strip():
                start += len(opener)
            elif start < 0 and (content.endswith("\n", 0, end) or not content[:end].strip()):
                start = 0
            else:
                continue
            reasoning, answer = content[start:end].lstrip(), content[end + len(closer) :].lstrip()
            start, reasoning = end - len(reasoning), reasoning.rstrip()
            return content[:start], reasoning, content[start + len(reasoning) : len(content) - len(answer)], answer
        return None

    def without_reasoning(self, message: Message) -> Message:
        message = {key: value for key, value in message.items() if key not in REASONING}
        content = message.get("content")
        if isinstance(content, list):
            message["content"] = [{**part, "text": self._answer(part["text"])} for part in content if "text" in part]
        elif isinstance(content, str):
            message["content"] = self._answer(content)
        return message

    def _answer(self, content: str) -> str:
        parts = self.split_reasoning(content)
        return parts[3] if parts else content


def _field(value: Any, kind: Kind, values: list[Any]) -> _Part:
    if isinstance(value, str):
        if not value or value.isspace():
            return (_TEXT, value)
    elif value is None or isinstance(value, bool):
        return (_FROZEN, freeze(value))
    values.append(value)
    return (_FIELD, kind, type(value), bool(value))


def _id(value: Any, values: list[Any], ids: dict[str, int]) -> _Part:
    """Templates match results with calls by id, so equal ids are one field."""
    if not isinstance(value, str) or not value.strip():
        return (_FROZEN, freeze(value))
    if value in ids:
        return (_AGAIN, ids[value])
    ids[value] = len(values)
    return (*_field(value, "id", values), len(value))


def _call(call: dict[str, Any], values: list[Any], ids: dict[str, int], detail: Detail) -> _Part:
    items: list[Any] = [_OBJECT]
    for key, value in call.items():
        part: _Part
        if key == "function" and isinstance(value, dict):
            part = _call(value, values, ids, detail)
        elif key == "name":
            part = _field(value, "call", values)
        elif key == "arguments":
            part = _arguments(value, values, detail)
        elif key == "id":
            part = _id(value, values, ids)
        else:
            part = (_FROZEN, freeze(value))
        items.append((key, part))
    return tuple(items)


def _arguments(arguments: Any, values: list[Any], detail: Detail) -> _Part:
    if not isinstance(arguments, dict) or (arguments and detail.arguments == "nothing"):
        return _field(arguments, "argument", values)
    if detail.arguments == "items" and all(map(str.strip, arguments)):
        pairs = [(_field(name, "other", values), _field(each, "argument", values)) for name, each in arguments.items()]
        return (_ITEMS, *pairs)
    return (_OBJECT, *[(name, _field(each, "argument", values)) for name, each in arguments.items()])


def build_conversation(
    outline: Outline, fill: Callable[[int, Field], Any], guard: Callable[[Any], Any]
) -> tuple[Conversation, list[Field]]:
    """Build a conversation with what `fill` gives for each field. The row's other data passes through `guard`."""
    fields: list[Field] = []
    filled: list[Any] = []

    def build(part: _Part, message: int) -> Any:
        form, *items = part
        if form == _FIELD:
            fields.append(Field(message, *items))
            filled.append(fill(len(filled), fields[-1]))
            return filled[-1]
        if form == _AGAIN:
            return filled[items[0]]
        if form == _OBJECT:
            return {guard(key): build(each, message) for key, each in items}
        if form == _ITEMS:
            return {build(key, message): build(each, message) for key, each in items}
        if form == _LIST:
            return [build(each, message) for each in items]
        if form == _JOINED:
            return "".join(build(each, message) for each in items)
        return guard(marshal.loads(items[0])) if form == _FROZEN else items[0]

    messages = [build(part, number) for number, part in enumerate(outline.messages)]
    tools, variables = build(outline.tools, -1), build(outline.variables, -1)
    return Conversation(messages, tools, outline.untrained, variables or {}), fields


def plain_outline(roles: tuple[str, ...], empty: tuple[bool, ...]) -> Outline:
    """Return the outline of messages that have only a role and a text. Each text that is not empty is a field."""
    contents = [(_TEXT, "") if is_empty else (_FIELD, "text", str, True) for is_empty in empty]
    messages = [
        (_OBJECT, ("role", (_TEXT, role)), ("content", each)) for role, each in zip(roles, contents, strict=True)
    ]
    return Outline(tuple(messages), _NONE, _NONE, frozenset())


def map_texts(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {map_texts(key, change): map_texts(item, change) for key, item in value.items()}
    if isinstance(value, list):
        return [map_texts(item, change) for item in value]
    return change(value) if isinstance(value, str) else value
