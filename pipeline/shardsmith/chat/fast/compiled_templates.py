"""Fill traced shapes with the contents of many rows at once, where the rows have only roles and texts."""

import functools
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from shardsmith.chat.fast.holes import Hole, Steps
from shardsmith.chat.fast.shapes import Shapes
from shardsmith.chat.fast.table import Table
from shardsmith.chat.outline import plain_outline
from shardsmith.chat.sentinels import find_sentinels
from shardsmith.core.batch import Flags, Offsets, as_binary, offsets_of, raw_bytes

_CACHED = 4096
_STRIPPED: Steps = (("ltrim", None),)


class Spans(NamedTuple):
    """The assistant's spans in a batch, in order. Bytes count from the start of each row's text."""

    row: Offsets
    message: Offsets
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
    groups: list[tuple[Offsets, str]]
    """The rows of each shape that has several, with the text that was appended to close their last turn."""


class _Skeleton(NamedTuple):
    """Each list holds keys, and each array rows of numbers, in step with the list before it."""

    sources: list[str | Steps]
    pieces: NDArray[np.int64]
    """The message, or -1 for the template's own text."""
    conditions: list[str | Steps]
    """Text that a message must lack, or trims after which it must not be empty."""
    checked: NDArray[np.int64]
    turns: NDArray[np.int64]
    """The message, the piece with which its span starts, and the piece with which its stop token starts."""
    ending: str = ""


@functools.cache
def _whitespace() -> str:
    """What Python strips, which is not quite what Arrow does."""
    return "".join(filter(str.isspace, map(chr, range(0x3001))))


class BatchRenderer:
    def __init__(self, shapes: Shapes) -> None:
        self._traced = shapes.of
        self._reasoning_ends = list(shapes.outliner.reasoning_tags.values())
        self._skeleton = functools.lru_cache(_CACHED)(self._build)

    def _build(self, roles: tuple[str, ...], empty: tuple[bool, ...]) -> _Skeleton | None:
        shape = self._traced(plain_outline(roles, empty))
        if (
            not shape
            or shape.distinct
            or any(not name.endswith("trim") for hole in shape.holes for name, _ in hole.steps)
        ):
            return None
        answers = [at for at, role in enumerate(roles) if role == "assistant"]
        if [span.message for span in shape.spans] != answers:
            return None
        messages = [field.message for field in shape.fields]
        conditions: list[tuple[int, str | Steps]] = [(messages[hole.field], sought) for hole, sought in shape.absent]
        conditions += [(messages[hole.field], hole.steps) for hole in shape.holes if hole.steps]
        # An answer that is blank, or has reasoning inline, has another outline.
        conditions += [(at, condition) for at in answers for condition in (_STRIPPED, *self._reasoning_ends)]
        conditions = list(dict.fromkeys(conditions))
        return _Skeleton(
            [piece.steps if isinstance(piece, Hole) else piece.decode() for piece in shape.pieces],
            np.array([messages[piece.field] if isinstance(piece, Hole) else -1 for piece in shape.pieces], np.int64),
            [condition for _, condition in conditions],
            np.array([message for message, _ in conditions], np.int64),
            np.array(shape.spans, np.int64).reshape(-1, 3),
            shape.ending,
        )

    def fill(self, table: Table) -> Filled:
        """Render the rows for which a trace holds."""
        contents = _Contents(table.contents)
        shapes, skeletons = self._shapes(table, contents)
        done = table.plain & np.array([each is not None for each in skeletons], bool)[shapes]
        traced = [each or _NOTHING for each in skeletons] or [_NOTHING]
        data, starts = raw_bytes(table.contents)
        done[table.offsets.searchsorted(starts.searchsorted(find_sentinels(data), "right") - 1, "right") - 1] = False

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
        message, start, stop = np.concatenate([each.turns for each in traced])[at].T
        origin, wanted = ends[first[rows]], ~table.untrained[table.offsets[rows] + message]
        spans = Spans(rows, message, ends[first[rows] + start] - origin, ends[first[rows] + stop] - origin, wanted)
        shared = np.flatnonzero(np.bincount(shapes[done]) > 1)
        return Filled(done, texts, spans, [(np.flatnonzero(done & (shapes == at)), traced[at].ending) for at in shared])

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
        self._trimmed: dict[Steps, pa.Array] = {(): contents}

    def trimmed(self, trims: Steps) -> pa.Array:
        if trims not in self._trimmed:
            side, characters = trims[-1]
            trim = pc.utf8_ltrim if side == "ltrim" else pc.utf8_rtrim
            self._trimmed[trims] = trim(self.trimmed(trims[:-1]), characters or _whitespace())
        return self._trimmed[trims]

    def breaks(self, condition: str | Steps) -> Flags:
        if isinstance(condition, str):
            return np.array(pc.match_substring_regex(self._trimmed[()], _literal(condition)))
        return np.array(pc.equal(pc.binary_length(self.trimmed(condition)), 0))


def _literal(text: str) -> str:
    """Arrow searches several times faster with a regular expression than for a plain text."""
    return "".join(f"\\x{{{ord(character):x}}}" for character in text)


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
