"""Trace a template once for each outline of a conversation, and fill the trace with the fields of each row."""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from shardsmith.chat import probes
from shardsmith.chat.delimiters import TurnDelimiters
from shardsmith.chat.fast.holes import HOLE, WORD, Hole, Untraceable
from shardsmith.chat.fast.tracing import Tracer
from shardsmith.chat.messages import Conversation, Rejected, conversation_of
from shardsmith.chat.outline import Detail, Field, Outline, Outliner, build
from shardsmith.chat.reference import each_text
from shardsmith.chat.sandbox import LimitExceeded
from shardsmith.chat.sentinels import LEAD, Sentinels
from shardsmith.chat.spans import (
    LOCATED,
    FieldPosition,
    Located,
    Span,
    SpanFinder,
    check_answers,
    check_nothing_vanishes,
)
from shardsmith.chat.template import Template

_CACHED = 2048
# Tracing costs more than rendering, so it pays only for outlines that come again.
_MOST_MESSAGES = 200


@dataclass(eq=False)
class Shape:
    """It holds for rows whose `holes` are not empty and lack the `absent` texts, and whose `distinct` fields differ."""

    fields: list[Field]
    pieces: list[bytes | Hole]
    """The template's own text, with special tokens as marks, and the holes in it."""
    spans: list[Span]
    """A span starts with the piece `start`, and its stop token with the piece `stop`."""
    holes: list[Hole]
    absent: list[tuple[Hole, str]]
    distinct: list[tuple[int, int]]
    repairs: tuple[str, ...]
    ending: str

    @functools.cached_property
    def _slots(self) -> tuple[list[tuple[int, int]], list[tuple[int, str]]]:
        numbers = {hole: at for at, hole in enumerate(self.holes)}
        places = [(at, numbers[piece]) for at, piece in enumerate(self.pieces) if isinstance(piece, Hole)]
        return places, [(numbers[hole], sought) for hole, sought in self.absent]

    def fill(self, values: list[Any]) -> tuple[list[bytes], bytes] | None:
        """Return the pieces of one row, and its own texts alone. Return None if the shape does not hold for it."""
        places, absent = self._slots
        texts = [hole.text(values) if hole.steps else values[hole.field] for hole in self.holes]
        if not all(texts) or any(values[one] == values[other] for one, other in self.distinct):
            return None
        for number, sought in absent:
            if sought in texts[number]:
                return None
        pieces: list[Any] = self.pieces.copy()
        written = []
        for at, number in places:
            pieces[at] = data = texts[number].encode()
            written.append(data)
        return pieces, b"\0".join(written)


class Shapes:
    def __init__(self, template: Template, sentinels: Sentinels, delimiters: TurnDelimiters) -> None:
        self._tracer, self._sentinels, self._delimiters = Tracer(template.source), sentinels, delimiters
        self._ran_away = False
        self.outliner = Outliner(template.text)
        self.of = functools.lru_cache(_CACHED)(self._traced)
        """Return the shape of an outline, or None if Jinja must render such rows one by one."""

    @functools.cached_property
    def _detail(self) -> Detail:
        """The less detail an outline has, the more rows share it."""
        row = conversation_of({"messages": probes.tool_loop()[:2], "tools": probes.TOOLS}, self._delimiters.forms)
        for tools, arguments in itertools.product((False, True), ("nothing", "items", "names")):
            detail = Detail(arguments, tools)  # type: ignore[arg-type]
            if self.of(self.outliner.split(row, detail)[0]):
                return detail
        return Detail()

    @property
    def takes_tools_apart(self) -> bool:
        """Whether each set of tools makes an outline of its own."""
        return self._detail.tools

    def split(self, conversation: Conversation) -> tuple[Outline, list[Any]]:
        return self.outliner.split(conversation, self._detail)

    def _traced(self, outline: Outline) -> Shape | None:
        if len(outline.messages) > _MOST_MESSAGES or self._ran_away:
            return None
        try:
            with self._tracer.tracing():
                return self._shape(outline)
        except (Untraceable, Rejected):
            return None
        except LimitExceeded:
            # Jinja decides on the rows themselves, and no other outline pays for the limit again.
            self._ran_away = True
            return None

    def _guard(self, value: Any) -> Any:
        """An outline's own data becomes part of the template's text, where it must not pass for a special token."""

        def checked(text: str) -> str:
            if self._sentinels.token_pattern.search(text) or LEAD in text or WORD in text:
                raise Untraceable
            return text

        return each_text(value, checked)

    def _shape(self, outline: Outline) -> Shape:
        tracer = self._tracer
        conversation, fields = build(outline, tracer.stand_in, self._guard)
        check_answers(conversation, fields)

        def prompt(history: Conversation) -> Located | None:
            try:
                return self._located(tracer.render(history, True), fields)[0]
            except Rejected:
                return None

        full, holes = self._located(tracer.render(conversation, False), fields)
        missing = set(range(len(fields))) - {hole.field for hole in holes.values() if hole.is_whole}
        repairs = []
        if check_nothing_vanishes(conversation, fields, sorted(missing)):
            repairs.append("earlier_reasoning_dropped")
        if conversation.tools and not self._delimiters.shows_tools:
            repairs.append("tools_dropped")
        found = SpanFinder(self._delimiters, conversation, fields, full, prompt).find()
        pieces, spans = _pieces(full.text + found.ending, holes, found.spans)
        absent = list(dict.fromkeys([*tracer.absent, *((Hole(field), rest) for field, rest in found.unmatched)]))
        absent = [(hole, self._sentinels.show(sought)) for hole, sought in absent]
        needed = [*holes.values(), *(hole for hole, _ in absent), *tracer.trimmed()]
        return Shape(
            fields, pieces, spans, list(dict.fromkeys(needed)), absent, tracer.distinct, tuple(repairs), found.ending
        )

    def _located(self, traced: str, fields: list[Field]) -> tuple[Located, dict[int, Hole]]:
        """Put one character in place of each hole. Also return the holes by their positions."""
        parts = HOLE.split(self._sentinels.hide(traced))
        if any(WORD in text for text in parts[::2]):
            raise Untraceable
        holes, position = {}, 0
        for before, number in zip(parts[::2], parts[1::2], strict=False):
            position += len(before) + 1
            holes[position - 1] = self._tracer.holes[int(number)]
        places = [
            FieldPosition(at + 1, at, hole.field)
            for at, hole in holes.items()
            if hole.is_whole and fields[hole.field].kind in LOCATED
        ]
        return Located("\x01".join(parts[::2]), places), holes


def _pieces(text: str, holes: dict[int, Hole], spans: Sequence[Span]) -> tuple[list[bytes | Hole], list[Span]]:
    """Cut a traced text around each hole, and at the start and the stop token of each span."""
    cuts = sorted({0, *holes, *(at + 1 for at in holes), *(at for span in spans for at in span[1:])} - {len(text)})
    pieces = [
        holes.get(start) or text[start:end].encode() for start, end in zip(cuts, [*cuts[1:], len(text)], strict=True)
    ]
    numbers = {at: number for number, at in enumerate(cuts)}
    return pieces, [Span(message, numbers[start], numbers[stop]) for message, start, stop in spans]
