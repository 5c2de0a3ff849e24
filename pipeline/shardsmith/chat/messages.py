"""Parse one row, in any of the usual layouts, into the messages that a template is given."""

import functools
import json
import re
from dataclasses import dataclass, field
from typing import Any, Literal

Message = dict[str, Any]

SHAREGPT_ROLES = {
    **dict.fromkeys(["human", "user"], "user"),
    **dict.fromkeys(["gpt", "assistant", "chatgpt", "bing", "bard", "model", "function_call"], "assistant"),
    **dict.fromkeys(["observation", "tool", "function", "function_response"], "tool"),
    "system": "system",
}
# A role is written into the template's own text, where it could form a special token.
_ROLE = re.compile(r"[\w-]{1,40}", re.ASCII)
_CALLER = re.compile(r"(assistant[_-])?(tool|function)[_-]calls?", re.IGNORECASE)
REASONING = ("reasoning_content", "thinking", "reasoning")
# Each key that marks a turn as context, with the value that says so.
_MASK_FLAGS = {
    **dict.fromkeys(["weight", "train", "training", "trainable", "learn", "loss"], False),
    **dict.fromkeys(["loss_mask", "step_loss_mask", "loss_weight"], False),
    "masked": True,
}
_FLAG_WORDS = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}
_MEDIA = ("image", "images", "image_url", "video", "videos", "audio", "audios")
_CALLS = ("tool_calls", "function_call", "function_calls")
OWN_KEYS = frozenset([*REASONING, *_MASK_FLAGS, *_MEDIA, *_CALLS])
"""The keys beside `role` and `content` that shardsmith acts on, whether or not the template reads them."""
_TEXT_PARTS = ("text", "input_text", "output_text")
_OTHER_PARTS = re.compile(r"image|video|audio|input_file|thinking")
_ARGUMENTS = ("arguments", "parameters", "args", "input")
_FIXED_VARIABLES = ("messages", "tools", "add_generation_prompt", "bos_token", "eos_token")


class Rejected(Exception):
    """A row cannot be written. `reason` is its reject reason, and the message gives the detail."""

    def __init__(self, reason: str, detail: str) -> None:
        super().__init__(detail)
        self.reason = reason


class ReasoningLost(Rejected):
    """The template leaves out the reasoning of the last turn, which `--drop-reasoning` permits."""

    def __init__(self, message: int) -> None:
        super().__init__(
            "content_lost",
            f"the template leaves out the reasoning of message {message}, the last turn. "
            "Add --drop-reasoning to train without it, or give another --chat-template",
        )
        self.message = message


@dataclass(frozen=True)
class Forms:
    """The forms in which a template expects the parts of a message."""

    keeps_parts: bool = False
    """Whether content may be a list of text parts."""
    keeps_thinking_parts: bool = False
    """Whether reasoning may be one of those parts."""
    arguments: Literal["object", "text", "either"] = "either"
    no_content: tuple[str | None, ...] = (None, "")
    """The values that `content` may have in a message that only calls tools."""
    keeps_function_call: bool = False
    """Whether the template knows OpenAI's older `function_call`, and not `tool_calls`."""
    result_types: tuple[type, ...] = (dict, list, int, float, bool)
    """The types beside text in which the template writes out a tool's result."""


@dataclass(frozen=True, slots=True)
class Conversation:
    """One row's messages and tools, in the forms that its template expects."""

    messages: list[Message]
    tools: list[Any] | None = None
    untrained: frozenset[int] = frozenset()
    """Assistant messages that the row itself marks as context."""
    variables: dict[str, Any] = field(default_factory=dict)
    """The row's own template variables."""


@functools.lru_cache(256)
def is_role(role: str) -> bool:
    """Return whether a role is safe to render. An alias of `assistant` would be rendered, and silently not trained."""
    is_assistant = SHAREGPT_ROLES.get(role.lower()) == "assistant" or role.lower() in ("bot", "ai")
    is_alias = (is_assistant and role != "assistant") or _CALLER.fullmatch(role)
    # A template that tests for "user" would drop the turn of a "User", or write it in a form that no prompt has.
    is_miscased = role.lower() in SHAREGPT_ROLES.values() and not role.islower()
    return bool(_ROLE.fullmatch(role)) and not (is_alias or is_miscased)


def parse_row(row: dict[str, Any], forms: Forms) -> Conversation:
    """Parse `messages`, or `prompt` and `completion`, with the optional `system`, `tools` and template variables."""
    if row.get("messages") is None and (row.get("completion") is not None or row.get("prompt") is not None):
        context = _message_list(row.get("prompt"), "prompt", "user")
        given = context + _message_list(row.get("completion"), "completion", "assistant")
    else:
        context, given = [], _message_list(row.get("messages"), "messages", None)
    messages: list[Message] = []
    untrained = []
    for at, each in enumerate(given):
        if at < len(context) or (len(each) > 2 and _is_context(each)):
            untrained.append(len(messages))
        messages += _parse_message(each, forms)
    if (system := row.get("system")) and messages[0]["role"] != "system":
        content = [system] if isinstance(system, dict) else system
        messages[:0] = _parse_message({"role": "system", "content": content}, forms)
        untrained = [at + 1 for at in untrained]
    variables = _parse_json(row.get("chat_template_kwargs") or None, "chat_template_kwargs") or {}
    if not isinstance(variables, dict):
        raise _invalid("chat_template_kwargs is not an object")
    tools = _parse_tools(row.get("tools") or variables.get("tools"))
    if not forms.keeps_function_call and any("function_call" in message for message in messages):
        _from_function_calls(messages, forms)
    variables = {name: each for name, each in variables.items() if each is not None and name not in _FIXED_VARIABLES}
    return Conversation(messages, tools, frozenset(untrained), variables)


def _invalid(detail: str) -> Rejected:
    return Rejected("invalid_messages", detail)


def _parse_json(value: Any, name: str) -> Any:
    """Parse a value if it is JSON text, as columns often are whose rows differ in structure."""
    try:
        if isinstance(value, str):
            text, value = value, json.loads(value)
            if "\\ud" in text or "\\uD" in text:
                # JSON can encode half a character, which no text may hold.
                json.dumps(value, ensure_ascii=False).encode()
        return value
    except (ValueError, RecursionError):
        raise _invalid(f"{name} is text, but not JSON") from None


def _message_list(value: Any, name: str, role: str | None) -> list[Message]:
    if role and isinstance(value, str):
        return [{"role": role, "content": value}]
    if not (value := _parse_json(value or None, name)):
        raise Rejected("invalid_messages" if role else "empty", f"{name} is missing or empty")
    if isinstance(value, list):
        messages = [item if isinstance(item, dict) else _parse_json(item, name) for item in value]
        if all(isinstance(message, dict) for message in messages):
            return messages
    raise _invalid(f"{name} is not a list of messages")


def _is_context(message: Message) -> bool:
    for key in _MASK_FLAGS.keys() & message.keys():
        value = message[key]
        if isinstance(value, str):
            value = _FLAG_WORDS.get(value.lower())
        if isinstance(value, int | float) and bool(value) == _MASK_FLAGS[key]:
            return True
    return False


def _parse_tools(given: Any) -> list[Any] | None:
    if not (given := _parse_json(given or None, "tools")):
        return None
    return [_wrap_tool(_parse_json(tool, "tools")) for tool in (given if isinstance(given, list) else [given])]


def _wrap_tool(tool: Any) -> Any:
    """Templates expect OpenAI's layout, so put a bare function, or one of Anthropic's, into it."""
    if not isinstance(tool, dict) or "function" in tool or "name" not in tool:
        return tool
    if "input_schema" in tool:
        tool = {"parameters" if key == "input_schema" else key: value for key, value in tool.items()}
    return {"type": "function", "function": tool} if "parameters" in tool and "type" not in tool else tool


def _parse_message(given: Message, forms: Forms) -> list[Message]:
    """Return one message, or several where a user's message holds the results of tools."""
    role = given.get("role")
    if len(given) == 2 and type(role) is str and type(given.get("content")) is str and is_role(role):
        return [given]
    # Templates test whether a key is there, and a table gives every message all keys.
    message = {key: value for key, value in given.items() if value is not None and key not in _MASK_FLAGS}
    if "role" not in message:
        _from_sharegpt(message)
    if not isinstance(role := message["role"], str) or not is_role(role):
        if _CALLER.fullmatch(str(role)):
            raise _invalid(f"a message has the role {role!r}; give the call in `tool_calls` of an assistant's message")
        raise _invalid(f"a message has the role {str(role)[:40]!r}; roles are lower case, and 'assistant' is trained")
    for key in _MEDIA:
        if message.pop(key, None):
            raise Rejected("unsupported_content", f"a message has the key {key!r}, which holds no text")
    results = []
    if role in ("tool", "function") and is_data(message.get("content")):
        if type(message["content"]) not in forms.result_types:
            message["content"] = json.dumps(message["content"], ensure_ascii=False)
    elif isinstance(message.get("content"), list):
        results = _from_parts(message, forms)
        if results and not message["content"]:
            return results
    if "tool_calls" in message:
        _parse_calls(message, forms)
    content, has_calls = message.get("content"), any(message.get(key) for key in _CALLS)
    if has_calls and not content:
        empty = None if content is None else ""
        message["content"] = empty if empty in forms.no_content else forms.no_content[0]
    elif role == "assistant" and not isinstance(content, str | list):
        raise _invalid("an assistant message has no text and no tool calls")
    elif content is None:
        raise _invalid(f"a {role} message has no content")
    for key in REASONING:
        if key in message and (thought := _reasoning_text(message[key])):
            message[key] = thought
    if thoughts := [message[key] for key in REASONING if isinstance(message.get(key), str)]:
        # Templates know reasoning under one name or another.
        message |= dict.fromkeys(REASONING, max(thoughts, key=len))
    return [*results, message]


def is_data(content: Any) -> bool:
    """Return whether content is a JSON value, such as the records that a tool returns, and neither text nor parts."""
    if isinstance(content, list):
        return not any(map(_is_part, content))
    return content is not None and not isinstance(content, str)


def _is_part(item: Any) -> bool:
    if not isinstance(item, dict):
        return False
    if "type" not in item:
        return item.keys() == {"text"}
    if item["type"] in ("file", "document"):
        # The listing of a folder has such types too, but no attachment.
        return "file" in item or "source" in item
    return item["type"] in _TEXT_PARTS or bool(_OTHER_PARTS.search(str(item["type"])))


def _reasoning_text(value: Any) -> str:
    """Return the text of reasoning that may be a list of steps, or an object with a text."""
    if isinstance(value, list):
        return "\n\n".join(filter(None, map(_reasoning_text, value)))
    if isinstance(value, dict):
        text = next((value[key] for key in ("text", "thinking", "content", "summary") if value.get(key)), "")
        return _reasoning_text(text)
    return value if isinstance(value, str) else ""


def _parse_calls(message: Message, forms: Forms) -> None:
    calls = _parse_json(message.pop("tool_calls") or None, "tool_calls")
    if calls is not None and not isinstance(calls, list):
        raise _invalid("tool_calls is not a list")
    # Some templates take any message with this key for a call, so an empty list is left out.
    if calls:
        message["tool_calls"] = [_parse_call(_parse_json(call, "tool_calls"), forms) for call in calls]


def _add_calls(message: Message, calls: list[Any], forms: Forms) -> None:
    """Add the calls of another layout to a message's `tool_calls`. Some exporters write each call in both layouts."""
    present = message.get("tool_calls", [])
    names = {call["function"]["name"] for call in present}
    parsed = [_parse_call(call, forms) for call in calls]
    message["tool_calls"] = present + [call for call in parsed if call["function"]["name"] not in names]


def _parse_call(call: Any, forms: Forms) -> dict[str, Any]:
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str) or not function["name"].strip():
        raise _invalid("a tool call names no function")
    if function is call:
        call = {key: call[key] for key in ("id",) if key in call}
        function = {key: value for key, value in function.items() if key not in ("id", "type")}
    if function.get("arguments") is None:
        name = next((name for name in _ARGUMENTS if function.get(name) is not None), "arguments")
        function = {key: value for key, value in function.items() if key != name} | {"arguments": function.get(name)}
    arguments = function["arguments"]
    if isinstance(arguments, str) and arguments.startswith('"{'):
        # Some exporters encode the JSON text a second time.
        arguments = _parse_json(arguments, "a tool call's arguments")
    if arguments in (None, "", "null"):
        arguments = {}
    if forms.arguments == "object":
        arguments = _parse_json(arguments, "a tool call's arguments")
    elif forms.arguments == "text" and not isinstance(arguments, str):
        arguments = json.dumps(arguments, ensure_ascii=False)
    call = {**call, "function": {**function, "arguments": arguments}}
    return call if "type" in call else {"type": "function", **call}


def _from_function_calls(messages: list[Message], forms: Forms) -> None:
    """Rewrite OpenAI's older `function_call` and `function` messages as tool calls and their results."""
    id = None
    for at, message in enumerate(messages):
        if call := message.pop("function_call", None):
            # Mistral's templates want nine letters and digits.
            id = f"call{at:05d}"
            function = _parse_json(call, "a function_call")
            _add_calls(message, [{"id": id, "type": "function", "function": function}], forms)
        elif message["role"] == "function" and id:
            messages[at] = {**message, "role": "tool", "tool_call_id": id}


def _from_sharegpt(message: Message) -> None:
    speaker = message.pop("from", None)
    name = str(speaker).lower().replace("-", "_")
    if name not in SHAREGPT_ROLES:
        raise _invalid(f"a message is from {str(speaker)[:40]!r}, which is not known to be the user or the assistant")
    message["role"] = SHAREGPT_ROLES[name]
    if "value" in message:
        message["content"] = message.pop("value")
    if name == "function_call":
        calls = _parse_json(message.get("content"), "a function_call")
        functions = calls if isinstance(calls, list) else [calls]
        message |= {"content": "", "tool_calls": [{"type": "function", "function": each} for each in functions]}


def _from_parts(message: Message, forms: Forms) -> list[Message]:
    """Move Anthropic's parts for reasoning and calls to their own keys, and return its tool results as messages."""
    kept, thoughts, calls, results = [], [], [], []
    for part in message["content"]:
        kind = part.get("type") if isinstance(part, dict) else None
        if kind == "thinking" and isinstance(part.get("thinking"), str):
            if forms.keeps_thinking_parts:
                kept.append({"type": "thinking", "thinking": part["thinking"]})
            else:
                thoughts.append(part["thinking"])
        elif kind == "tool_use":
            function = {"name": part.get("name"), "arguments": part.get("input")}
            calls.append({"id": part.get("id", ""), "type": "function", "function": function})
        elif kind == "tool_result":
            result = {"role": "tool", "tool_call_id": part.get("tool_use_id"), "content": part.get("content") or ""}
            results += _parse_message(result, forms)
        else:
            text = _part_text(part)
            kept.append(part if kind == "text" else {"type": "text", "text": text})
    message["content"] = kept if kept and forms.keeps_parts else "".join(part["text"] for part in kept)
    if thoughts:
        message["reasoning_content"] = "\n\n".join(thoughts)
    if calls:
        if "tool_calls" in message:
            _parse_calls(message, forms)
        _add_calls(message, calls, forms)
    return results


def _part_text(part: Any) -> str:
    text = part.get("text") if isinstance(part, dict) and part.get("type", "text") in _TEXT_PARTS else part
    if not isinstance(text, str):
        kind = str(part.get("type"))[:40] if isinstance(part, dict) else type(part).__name__
        raise Rejected("unsupported_content", f"a message has a part of the type {kind!r}, which is not text")
    return text


def text_of(message: Message) -> str:
    content = message.get("content")
    if isinstance(content, list) and not is_data(content):
        return "".join(part.get("text", "") for part in content)
    return content if isinstance(content, str) else ""
