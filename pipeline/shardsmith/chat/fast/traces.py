"""Trace a template once for each outline of a conversation, and fill the trace with the fields of each row."""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from shardsmith.chat import probes
from shardsmith.chat.fast.holes import HOLE, WORD, Hole, Untraceable
from shardsmith.chat.fast.tracing import Tracer
from shardsmith.chat.messages import Conversation, Rejected, parse_row
from shardsmith.chat.outline import Detail, Field, Outline, Outliner, build_conversation, map_texts
from shardsmith.chat.sandbox import LimitExceeded
from shardsmith.chat.sentinels import LEAD
from shardsmith.chat.spans import LOCATED, FieldPlace, Located, Span, SpanFinder, check_answers, check_losses
from shardsmith.chat.spec import Chat

_CACHED = 2048
# Tracing costs more than rendering, so it pays only for outlines that come again.
_MOST_MESSAGES = 200


@dataclass(eq=False)
class Trace:
    """The rendering of an outline, with holes for its fields.

    A trace is valid for rows whose `holes` are not empty and lack the `absent` texts, and whose `distinct` fields
    differ.
    """

    fields: list[Field]
    fragments: list[bytes | Hole]
    """The template's own text, with sentinels for special tokens, and the holes in between."""
    spans: list[Span]
    """A span starts with the fragment `start`, and its stop token with the fragment `stop`."""
    holes: list[Hole]
    absent: list[tuple[Hole, str]]
    distinct: list[tuple[int, int]]
    repairs: list[str]
    ending: str

    @functools.cached_property
    def _indices(self) -> tuple[list[tuple[int, int]], list[tuple[int, str]]]:
        numbers = {hole: at for at, hole in enumerate(self.holes)}
        places = [(at, numbers[fragment]) for at, fragment in enumerate(self.fragments) if isinstance(fragment, Hole)]
        return places, [(numbers[hole], sought) for hole, sought in self.absent]

    def fill(self, values: list[Any]) -> tuple[list[bytes], bytes] | None:
        """Return one row's fragments and the text of its fields, or None if the trace is not valid for the row."""
        places, absent = self._indices
        texts = [hole.text(values) if hole.steps else values[hole.field] for hole in self.holes]
        if not all(texts) or any(values[one] == values[other] for one, other in self.distinct):
            return None
        for number, sought in absent:
            if sought in texts[number]:
                return None
        fragments: list[Any] = self.fragments.copy()
        written = []
        for at, number in places:
            fragments[at] = data = texts[number].encode()
            written.append(data)
        return fragments, b"\0".join(written)


class TraceCache:
    """Traces a template once for each outline."""

    def __init__(self, chat: Chat) -> None:
        self._tracer, self._sentinels, self._delimiters = Tracer(chat.source), chat.sentinels, chat.delimiters
        self._hit_limit = False
        self.outliner = Outliner(chat.template.text)
        self.get = functools.lru_cache(_CACHED)(self._trace_or_none)
        """Return the trace of an outline, or None if Jinja must render such rows one by one."""

    @functools.cached_property
    def _detail(self) -> Detail:
        """The less detail an outline has, the more rows share it."""
        row = parse_row({"messages": probes.tool_loop()[:2], "tools": probes.TOOLS}, self._delimiters.forms)
        for tools, arguments in itertools.product((False, True), ("nothing", "items", "names")):
            detail = Detail(arguments, tools)  # type: ignore[arg-type]
            if self.get(self.outliner.split(row, detail)[0]):
                return detail
        return Detail()

    @property
    def takes_tools_apart(self) -> bool:
        """Whether each set of tools makes an outline of its own."""
        return self._detail.tools

    def split(self, conversation: Conversation) -> tuple[Outline, list[Any]]:
        return self.outliner.split(conversation, self._detail)

    def _trace_or_none(self, outline: Outline) -> Trace | None:
        if len(outline.messages) > _MOST_MESSAGES or self._hit_limit:
            return None
        try:
            with self._tracer.tracing():
                return self._trace(outline)
        except (Untraceable, Rejected):
            return None
        except LimitExceeded:
            # Jinja decides on the rows themselves, and no other outline pays for the limit again.
            self._hit_limit = True
            return None

    def _guard(self, value: Any) -> Any:
        """Give up if an outline's own data, which joins the template's text, could pass for a special token."""

        def checked(text: str) -> str:
            if self._sentinels.token_pattern.search(text) or LEAD in text or WORD in text:
                raise Untraceable
            return text

        return map_texts(value, checked)

    def _trace(self, outline: Outline) -> Trace:
        tracer = self._tracer
        conversation, fields = build_conversation(outline, tracer.stand_in, self._guard)
        check_answers(conversation, fields)

        def prompt(history: Conversation) -> Located:
            return self._locate(tracer.render(history, True), fields)[0]

        full, holes = self._locate(tracer.render(conversation, False), fields)
        missing = set(range(len(fields))) - {hole.field for hole in holes.values() if hole.is_whole}
        repairs = check_losses(conversation, fields, missing, self._delimiters.shows_tools)
        found = SpanFinder(self._delimiters, conversation, fields, full, prompt).find()
        fragments, spans = _cut_fragments(full.text + found.ending, holes, found.spans)
        absent = list(dict.fromkeys([*tracer.absent, *((Hole(field), rest) for field, rest in found.unmatched)]))
        absent = [(hole, self._sentinels.show(sought)) for hole, sought in absent]
        needed = list(dict.fromkeys([*holes.values(), *(hole for hole, _ in absent), *tracer.trimmed_holes()]))
        return Trace(fields, fragments, spans, needed, absent, tracer.distinct, repairs, found.ending)

    def _locate(self, traced: str, fields: list[Field]) -> tuple[Located, dict[int, Hole]]:
        """Put one character in place of each hole. Also return the holes by their positions."""
        parts = HOLE.split(self._sentinels.hide(traced))
        if any(WORD in text for text in parts[::2]):
            raise Untraceable
        holes, position = {}, 0
        for before, number in zip(parts[::2], parts[1::2], strict=False):
            position += len(before) + 1
            holes[position - 1] = self._tracer.holes[int(number)]
        places = [
            FieldPlace(at + 1, at, hole.field)
            for at, hole in holes.items()
            if hole.is_whole and fields[hole.field].kind in LOCATED
        ]
        return Located("\x01".join(parts[::2]), places), holes


def _cut_fragments(text: str, holes: dict[int, Hole], spans: Sequence[Span]) -> tuple[list[bytes | Hole], list[Span]]:
    """Cut a traced text around each hole, and at the start and the stop token of each span."""
    cuts = sorted({0, len(text), *holes, *(at + 1 for at in holes), *(at for span in spans for at in span[1:])})
    fragments = [holes.get(start) or text[start:end].encode() for start, end in itertools.pairwise(cuts)]
    numbers = {at: number for number, at in enumerate(cuts)}
    return fragments, [Span(message, numbers[start], numbers[stop]) for message, start, stop in spans]
