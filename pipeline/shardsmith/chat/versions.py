"""Tell whether version 1 of the masking rules gives the same masks as today's with a template.

Version 1 started a plain answer's span at its text, and any other span after the header and the template's usual
lead-in, such as an empty reasoning block. It ended every span at the first stop token.
"""

from collections.abc import Iterator
from typing import NamedTuple

from shardsmith.chat import probes
from shardsmith.chat.delimiters import TurnDelimiters
from shardsmith.chat.messages import Conversation, Rejected, conversation_of
from shardsmith.chat.reference import TurnFinder
from shardsmith.chat.sentinels import SENTINEL, Sentinels
from shardsmith.chat.template import Template

MASKING_VERSION = 2


class ProbeSpan(NamedTuple):
    before: str
    """The rendering up to the span."""
    text: str
    """The span with its stop token."""


def probe_spans(finder: TurnFinder, conversation: Conversation) -> list[ProbeSpan]:
    """Return the spans of a made-up conversation, or none if the template refuses it."""
    try:
        text, spans, _ = finder.render(conversation)
    except Rejected:
        return []
    data = text.encode()
    return [
        ProbeSpan(data[:start].decode(), data[start:stop].decode() + data[stop:].decode()[:2])
        for _, start, stop in spans
    ]


def masks_as_version_1(
    template: Template, sentinels: Sentinels, delimiters: TurnDelimiters, known_stops: set[str]
) -> bool:
    spans = list(_all_spans(TurnFinder(template, sentinels, delimiters), delimiters))
    header = delimiters.header.strip()
    if delimiters.text_ending or not spans:
        return False
    lead_ins = {before.rpartition(header)[2] for is_plain, (before, _) in spans if is_plain and header}
    for is_plain, (before, text) in spans:
        if len(delimiters.stop.findall(text)) > 1:
            return False
        if is_plain:
            if text.count("Probe") > 1:
                return False
            # Without a known stop token, version 1 took the first special token after the text.
            if not text.startswith("Probe") or (text[-2:] not in known_stops and len(SENTINEL.findall(text)) > 1):
                return False
        elif header and header in before.rpartition("Probe")[2]:
            lead_in = before.rpartition(header)[2]
            usual = [each for each in lead_ins if (lead_in + text).startswith(each)]
            if lead_in != max(usual, key=len, default=delimiters.header.partition(header)[2]):
                return False
    return True


def _all_spans(finder: TurnFinder, delimiters: TurnDelimiters) -> Iterator[tuple[bool, ProbeSpan]]:
    for row in probes.rows():
        for span in probe_spans(finder, conversation_of(row, delimiters.forms)):
            is_plain = not any(word in span.text for word in (probes.THOUGHT, probes.FUNCTION))
            yield is_plain, span
