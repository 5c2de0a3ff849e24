"""How a template opens and closes the assistant's turns, as a few made-up conversations show."""

import os
import re
from dataclasses import dataclass
from typing import Any

from shardsmith.chat.marks import LEAD, MARK, Marks
from shardsmith.chat.messages import Conversation, Refused
from shardsmith.chat.template import Template


@dataclass(frozen=True)
class Style:
    """Its texts have special tokens as marks."""

    headers: tuple[str, ...]
    """What comes before the assistant speaks. The first is the usual one."""
    scaffolds: tuple[str, ...]
    """What the template may put between a header and the content, such as an empty reasoning block."""
    regular: bool
    """Whether the header is the same in every turn."""
    closer: str
    """The token that ends the assistant's last turn."""
    stops: frozenset[str]
    closes_every_turn: bool
    thinks_apart: bool
    """Whether reasoning gets a turn of its own."""
    closes_user: bool
    """Whether the header is the end of the user's turn, so that a turn after any other has none."""
    opening: str
    """The token with which a rendering starts, if it starts with one."""
    keeps_parts: bool
    """Whether the template knows content that is a list of parts."""


def _turns(count: int) -> list[dict[str, Any]]:
    return [{"role": ("user", "assistant")[at % 2], "content": f"Probe{at}x"} for at in range(count)]


def _after(text: str, number: int) -> str:
    """What lies between one probe message and the next."""
    return text.rpartition(f"Probe{number}x")[2].partition(f"Probe{number + 1}x")[0]


def _shared(*texts: str) -> str:
    """Their common start, without half a mark or half a tag."""
    common = os.path.commonprefix(texts)  # noqa: RUF071 (these are texts, not paths)
    return common if common in texts else re.sub(rf"({LEAD}|<[^<>\s]*)\Z", "", common)


def learn(template: Template, marks: Marks, known_stops: set[str]) -> Style:
    """Raises `Refused` if the template is of no use."""

    def attempt(messages: list[dict[str, Any]], prompting: bool = False) -> str:
        try:
            return marks.hide(template.render(Conversation(messages), prompting))
        except Refused:
            return ""

    short = marks.hide(template.render(Conversation(_turns(2))))
    if "Probe1x" not in short:
        raise Refused("unproven_turn", "it does not write the assistant's message as it is")
    if not (closing := MARK.findall(_after(short, 1))):
        raise Refused("unclosed_turn", "it writes no special token after the assistant's last message")
    long = attempt(_turns(6))
    between = _after(long, 1) if "Probe2x" in long else _after(short, 1)
    # Some templates close the text with one token, and the turn with the next.
    closer = next((mark for mark in closing if mark in known_stops and mark in between), closing[0])
    stops = frozenset({closer, *known_stops})
    gaps = [_after(short, 0), *(_after(long, at) for at in (0, 2, 4) if f"Probe{at + 1}x" in long)]
    waiting, prompted = (_after(attempt(_turns(1), prompting), 0) for prompting in (False, True))
    thinking = [{"content": "Probe2x", "reasoning_content": "Probe1x", "thinking": "Probe1x"}]
    thinking.append({"content": "<think>\nProbe1x\n</think>\n\nProbe2x"})
    thought = [attempt([*_turns(1), {"role": "assistant", **fields}]) for fields in thinking]
    others = [_after(text, 0) for text in thought if "Probe1x" in text] + [prompted] * (prompted != waiting)
    common = _shared(*gaps, *others)
    # Mistral's [/INST] closes the user's turn and opens the assistant's at once.
    own = common[len(_shared(common, waiting)) :]
    header = own if own.strip() else common
    headers = [header] if len(header.strip()) > 1 and "Probe0x" in short else []

    call = {"id": "probe1234", "type": "function", "function": {"name": "probe", "arguments": {}}}
    used: list[dict[str, Any]] = [{"role": "assistant", "content": "", "tool_calls": [call]}]
    used += [{"role": "tool", "name": "probe", "tool_call_id": call["id"], "content": "Probe2x"}]
    with_tool = attempt([*_turns(1), *used, _turns(4)[3]])
    resumed = _after(with_tool, 2)
    if headers and header.strip() not in resumed and LEAD in resumed:
        headers.append(resumed[resumed.rindex(LEAD) :])

    parts = [message | {"content": [{"type": "text", "text": message["content"]}]} for message in _turns(2)]
    with_parts = attempt(parts)
    return Style(
        headers=tuple(headers),
        scaffolds=tuple(sorted({gap[len(common) :] for gap in gaps} - {""}, key=len, reverse=True)),
        regular=len(set(gaps[1:3])) <= 1,
        closer=closer,
        stops=stops,
        closes_every_turn=any(stop in between for stop in stops),
        thinks_apart=any(stop in _after(text, 1) for text in thought if "Probe1x" in text for stop in stops),
        closes_user=not own.strip(),
        opening=short[:2] if short.startswith(LEAD) else "",
        keeps_parts="Probe0x" in with_parts and "Probe1x" in with_parts and not re.search("['\"]text", with_parts),
    )
