"""One row in any of the usual layouts, as the messages that a template is given."""

import json
import re
from dataclasses import dataclass
from typing import Any

Message = dict[str, Any]

SHAREGPT_ROLES = {
    **dict.fromkeys(["human", "user"], "user"),
    **dict.fromkeys(["gpt", "assistant", "chatgpt", "bing", "bard", "model", "function_call"], "assistant"),
    **dict.fromkeys(["observation", "tool", "function", "function_response"], "tool"),
    "system": "system",
}
# A role is written into the template's own text, where it could spell a special token.
_ROLE = re.compile(r"[\w-]{1,40}", re.ASCII)
REASONING = ("reasoning_content", "thinking", "reasoning")
_TEXT_PARTS = ("text", "input_text", "output_text")


class Refused(Exception):
    """A row that cannot be written, with its reject reason."""

    def __init__(self, reason: str, detail: str) -> None:
        super().__init__(detail)
        self.reason = reason


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]
    tools: list[Any] | None = None
    untrained: frozenset[int] = frozenset()
    """Assistant messages that the row itself marks as context."""


def is_role(role: str) -> bool:
    """The assistant under another name would be rendered, and silently not trained."""
    is_alias = role != "assistant" and (
        SHAREGPT_ROLES.get(role.lower()) == "assistant" or role.lower() in ("bot", "ai")
    )
    # A template that tests for "user" would drop the turn of a "User", or write it in a form that no prompt has.
    is_miscased = role.lower() in SHAREGPT_ROLES.values() and not role.islower()
    return bool(_ROLE.fullmatch(role)) and not (is_alias or is_miscased)


def conversation_of(row: dict[str, Any], keeps_parts: bool) -> Conversation:
    """`row` has `messages`, or `prompt` and `completion`; and perhaps `system` and `tools`."""
    if row.get("messages") is None and (row.get("completion") is not None or row.get("prompt") is not None):
        context = _listed(row.get("prompt"), "prompt", "user")
        given = context + _listed(row.get("completion"), "completion", "assistant")
    else:
        context, given = [], _listed(row.get("messages"), "messages", None)
    messages = [_message(message, keeps_parts) for message in given]
    untrained = [at for at, message in enumerate(given) if at < len(context) or message.get("weight") == 0]
    if (system := row.get("system")) and isinstance(system, str) and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": system})
        untrained = [at + 1 for at in untrained]
    tools = _parsed(row.get("tools") or None, "tools")
    if tools is not None:
        tools = [_parsed(tool, "tools") for tool in (tools if isinstance(tools, list) else [tools])]
    return Conversation(messages, tools or None, frozenset(untrained))


def _invalid(detail: str) -> Refused:
    return Refused("invalid_messages", detail)


def _parsed(value: Any, name: str) -> Any:
    """Columns whose rows differ in shape are often stored as JSON text."""
    try:
        if isinstance(value, str):
            value = json.loads(value)
            # JSON can spell half a character, which no text may hold.
            json.dumps(value, ensure_ascii=False).encode()
        return value
    except (ValueError, RecursionError):
        raise _invalid(f"{name} is text, but not JSON") from None


def _listed(value: Any, name: str, role: str | None) -> list[Message]:
    if role and isinstance(value, str):
        return [{"role": role, "content": value}]
    if not (value := _parsed(value or None, name)):
        raise Refused("invalid_messages" if role else "empty", f"{name} is missing or empty")
    if isinstance(value, list):
        messages = [item if isinstance(item, dict) else _parsed(item, name) for item in value]
        if all(isinstance(message, dict) for message in messages):
            return messages
    raise _invalid(f"{name} is not a list of messages")


def _message(given: Message, keeps_parts: bool) -> Message:
    # Templates test whether a key is there, and a table gives every message all keys.
    message = {key: value for key, value in given.items() if value is not None and key != "weight"}
    if "role" not in message:
        _from_sharegpt(message)
    if not isinstance(role := message["role"], str) or not is_role(role):
        raise _invalid(f"a message has the role {str(role)[:40]!r}; roles are lower case, and 'assistant' is trained")
    content = message.get("content")
    if len(message) == 2 and isinstance(content, str):
        return message
    if isinstance(content, list):
        text = "".join(map(_part_text, content))
        message["content"] = content if keeps_parts else text
    elif not isinstance(content, str) and role == "assistant" and (content is not None or "tool_calls" not in message):
        raise _invalid("an assistant message has no text and no tool calls")
    elif content is None and "tool_calls" not in message:
        raise _invalid(f"a {role} message has no content")
    if "tool_calls" in message:
        calls = _parsed(message["tool_calls"], "tool_calls")
        if not isinstance(calls, list):
            raise _invalid("tool_calls is not a list")
        message["tool_calls"] = [_parsed(call, "tool_calls") for call in calls]
    if (reasoning := next((message[key] for key in REASONING if key in message), None)) is not None:
        # As in transformers: templates know it under one name or the other.
        message = {"thinking": reasoning, **message, "reasoning_content": reasoning}
    return message


def _from_sharegpt(message: Message) -> None:
    speaker = message.pop("from", None)
    if not isinstance(speaker, str) or speaker.lower() not in SHAREGPT_ROLES:
        raise _invalid(f"a message is from {str(speaker)[:40]!r}, which is not known to be the user or the assistant")
    message["role"] = SHAREGPT_ROLES[speaker.lower()]
    if "value" in message:
        message["content"] = message.pop("value")
    if speaker.lower() == "function_call":
        calls = _parsed(message.get("content"), "a function_call")
        functions = calls if isinstance(calls, list) else [calls]
        message |= {"content": "", "tool_calls": [{"type": "function", "function": each} for each in functions]}


def _part_text(part: Any) -> str:
    text = part.get("text") if isinstance(part, dict) and part.get("type", "text") in _TEXT_PARTS else part
    if not isinstance(text, str):
        kind = str(part.get("type"))[:40] if isinstance(part, dict) else type(part).__name__
        raise Refused("unsupported_content", f"a message has a part of the type {kind!r}, which is not text")
    return text


def text_of(message: Message) -> str:
    content = message.get("content")
    if isinstance(content, list):
        return "".join(map(_part_text, content))
    return content if isinstance(content, str) else ""
