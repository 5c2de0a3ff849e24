"""Probes: made-up conversations that show how a template works. Each text is `Probe`, a number and `x`."""

import json
from typing import Any

from shardsmith.chat.messages import Message

FUNCTION = "probe_function"
_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "A key"}}, "required": ["key"]}
TOOLS = [{"type": "function", "function": {"name": FUNCTION, "description": "A probe", "parameters": _PARAMETERS}}]
ARGUMENT, RESULT, THOUGHT = "Probe70x", "Probe80x", "Probe90x"
SYSTEM = {"role": "system", "content": "Probe60x"}


def turns(count: int) -> list[Message]:
    return [{"role": ("user", "assistant")[at % 2], "content": f"Probe{at}x"} for at in range(count)]


def calling(count: int = 1, content: str | None = "", as_text: bool = False) -> Message:
    arguments: Any = json.dumps({"key": ARGUMENT}) if as_text else {"key": ARGUMENT}
    function = {"name": FUNCTION, "arguments": arguments}
    calls = [{"id": f"probe000{at}", "type": "function", "function": function} for at in range(count)]
    return {"role": "assistant", "content": content, "tool_calls": calls}


def tool_loop(count: int = 1, content: str = "") -> list[Message]:
    """Return a question, a message with calls, their results and an answer."""
    results = [
        {"role": "tool", "name": FUNCTION, "tool_call_id": f"probe000{at}", "content": RESULT} for at in range(count)
    ]
    return [*turns(1), calling(count, content), *results, turns(4)[3]]


def reasoning() -> list[list[Message]]:
    """Return an exchange with reasoning under its own key, and one with reasoning inline."""
    question, answer = turns(2)
    inline = f"<think>\n{THOUGHT}\n</think>\n\n{answer['content']}"
    return [[question, answer | {"reasoning_content": THOUGHT}], [question, answer | {"content": inline}]]


def rows() -> list[dict[str, Any]]:
    """Return rows of every usual kind. A template need not accept them all."""
    plain = [turns(2), turns(6), [SYSTEM, *turns(2)], *reasoning()]
    with_tools = [tool_loop()[:2], tool_loop(), tool_loop(2), tool_loop(1, "Probe1x")]
    return [{"messages": each} for each in plain] + [{"messages": each, "tools": TOOLS} for each in with_tools]
