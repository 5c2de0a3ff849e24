"""Fill traced templates with the contents of many rows at once."""

import functools
import re
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from shardsmith.batch import Flags, Offsets, as_binary, offsets_of, raw_bytes
from shardsmith.chat.marks import Marks, find_marks
from shardsmith.chat.style import Style
from shardsmith.chat.table import Table
from shardsmith.chat.template import Source
from shardsmith.chat.tracing import Hole, Tracer, Trims

_CACHED = 4096
# Tracing costs more than rendering, so it pays only for shapes that come again.
_MOST_MESSAGES = 200


class Spans(NamedTuple):
    """The assistant's turns in a batch, in order. Bytes count from the start of each row's text."""

    row: Offsets
    start: Offsets
    stop: Offsets
    """Where the token that ends the turn starts."""
    wanted: Flags
    """False if the row marks the turn as context."""


class Filled(NamedTuple):
    done: Flags
    texts: pa.Array
    """One for each row that is done."""
    spans: Spans
    samples: dict[int, Offsets]
    """One row of each shape -> all rows of that shape."""


class _Skeleton(NamedTuple):
    """Each list holds keys, and each array rows of numbers, in step with the list before it."""

    sources: list[str | Trims]
    pieces: NDArray[np.int64]
    """The message, or -1 for the template's own text."""
    conditions: list[str | Trims]
    """Text that a message must lack, or trims after which it must not be empty."""
    checked: NDArray[np.int64]
    turns: NDArray[np.int64]
    """The message, its piece, and the bytes from there to the stop token."""


@functools.cache
def _whitespace() -> str:
    """What Python strips, which is not quite what Arrow does."""
    return "".join(filter(str.isspace, map(chr, range(0x3001))))


class Filler:
    def __init__(self, source: Source, marks: Marks, style: Style) -> None:
        self._tracer, self._marks = Tracer(source), marks
        self._stop = re.compile("|".join(style.stops))
        self._headers = [header.strip() for header in style.headers]
        self._skeleton = functools.lru_cache(_CACHED)(self._build)

    def _build(self, roles: tuple[str, ...], empty: tuple[bool, ...]) -> _Skeleton | None:
        if len(roles) > _MOST_MESSAGES or not (trace := self._tracer.trace(roles, empty)):
            return None
        pieces = [self._marks.hide(piece) if isinstance(piece, str) else piece for piece in trace.pieces]
        spoken = [(piece.message, at) for at, piece in enumerate(pieces) if isinstance(piece, Hole)]
        spoken = [(message, at) for message, at in spoken if roles[message] == "assistant"]
        if [message for message, _ in spoken] != [at for at, role in enumerate(roles) if role == "assistant"]:
            return None
        turns = []
        for message, at in spoken:
            after = str(pieces[at + 1])
            if not (stop := self._stop.search(after)) or any(each in after[: stop.start()] for each in self._headers):
                return None
            turns.append((message, at, len(after[: stop.start()].encode())))
        conditions: list[tuple[int, str | Trims]] = [
            *sorted(trace.absent),
            *dict.fromkeys(hole for hole in trace.holes if hole.trims),
        ]
        return _Skeleton(
            [piece if isinstance(piece, str) else piece.trims for piece in pieces],
            np.array([-1 if isinstance(piece, str) else piece.message for piece in pieces], np.int64),
            [condition for _, condition in conditions],
            np.array([message for message, _ in conditions], np.int64),
            np.array(turns, np.int64).reshape(-1, 3),
        )

    def fill(self, table: Table) -> Filled:
        """Render the rows for which a trace holds."""
        contents = _Contents(table.contents)
        shapes, skeletons = self._shapes(table, contents)
        done = table.plain & np.array([each is not None for each in skeletons], bool)[shapes]
        traced = [each or _NOTHING for each in skeletons]
        data, starts = raw_bytes(table.contents)
        done[table.offsets.searchsorted(starts.searchsorted(find_marks(data), "right") - 1, "right") - 1] = False

        keys, numbers = _numbered([each.conditions for each in traced])
        rows, at = _spread([each.checked for each in traced], shapes, done)
        if len(rows):
            broken = np.stack([contents.breaks(key) for key in keys])
            messages = table.offsets[rows] + np.concatenate([each.checked for each in traced])[at]
            done[rows[broken[numbers[at], messages]]] = False

        keys, numbers = _numbered([each.sources for each in traced])
        pool = [pa.array([key], pa.large_string()) if isinstance(key, str) else contents.trimmed(key) for key in keys]
        rows, at = _spread([each.pieces for each in traced], shapes, done)
        message = np.concatenate([each.pieces for each in traced])[at]
        places = offsets_of([len(part) for part in pool])[numbers[at]] + (message >= 0) * (
            table.offsets[rows] + message
        )
        data, ends = raw_bytes(pa.concat_arrays([table.contents[:0], *pool]).take(places))
        first = offsets_of(np.array([len(each.pieces) for each in traced])[shapes] * done)
        texts = as_binary(data, np.append(ends[first[:-1][done]], ends[-1]))

        rows, at = _spread([each.turns for each in traced], shapes, done)
        message, piece, gap = np.concatenate([each.turns for each in traced])[at].T
        piece, origin = first[rows] + piece, ends[first[rows]]
        wanted = ~table.untrained[table.offsets[rows] + message]
        spans = Spans(rows, ends[piece] - origin, ends[piece + 1] + gap - origin, wanted)
        groups = [np.flatnonzero(done & (shapes == shape)) for shape in np.flatnonzero(np.bincount(shapes[done]) > 1)]
        return Filled(done, texts, spans, {int(group[0]): group for group in groups})

    def _shapes(self, table: Table, contents: "_Contents") -> tuple[Offsets, list[_Skeleton | None]]:
        """A shape is a row's roles, and which of its contents are empty."""
        codes = 2 * table.roles.indices.to_numpy().astype(np.int32) + contents.breaks(())
        shapes = as_binary(codes.astype(np.int32), table.offsets).dictionary_encode()
        names = table.roles.dictionary.to_pylist()
        skeletons = []
        for shape in shapes.dictionary.to_pylist():
            row = np.frombuffer(shape, np.int32).tolist()
            roles = tuple(names[code // 2] for code in row)
            skeletons.append(
                self._skeleton(roles, tuple(code % 2 == 1 for code in row)) if row and all(roles) else None
            )
        return shapes.indices.to_numpy().astype(np.int64), skeletons


_NONE = np.empty(0, np.int64)
_NOTHING = _Skeleton([], _NONE, [], _NONE, _NONE.reshape(0, 3))


class _Contents:
    def __init__(self, contents: pa.Array) -> None:
        self._trimmed: dict[Trims, pa.Array] = {(): contents}

    def trimmed(self, trims: Trims) -> pa.Array:
        if trims not in self._trimmed:
            side, characters = trims[-1]
            trim = pc.utf8_ltrim if side == "ltrim" else pc.utf8_rtrim
            self._trimmed[trims] = trim(self.trimmed(trims[:-1]), characters or _whitespace())
        return self._trimmed[trims]

    def breaks(self, condition: str | Trims) -> Flags:
        if isinstance(condition, str):
            return np.array(pc.match_substring(self._trimmed[()], condition))
        return np.array(pc.equal(pc.binary_length(self.trimmed(condition)), 0))


def _numbered(lists: list[list[Any]]) -> tuple[list[Any], Offsets]:
    """The distinct keys of all lists, and each item's number among them."""
    numbers: dict[Any, int] = {}
    flat = [numbers.setdefault(key, len(numbers)) for keys in lists for key in keys]
    return list(numbers), np.array(flat, np.int64)


def _spread(tables: list[NDArray[np.int64]], shapes: Offsets, done: Flags) -> tuple[Offsets, Offsets]:
    """One item for each line of each done row's table: the row, and the line among those of all tables."""
    starts = offsets_of([len(table) for table in tables])
    counts = np.diff(starts)[shapes] * done
    rows = np.repeat(np.arange(len(shapes)), counts)
    return rows, np.arange(len(rows)) + (starts[shapes] - offsets_of(counts)[:-1])[rows]
