"""Fill traces with the contents of many rows at once, in Arrow. This serves rows that have only roles and texts."""

import functools
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from shardsmith.chat.fast.holes import Hole, Steps
from shardsmith.chat.fast.table import MessageTable
from shardsmith.chat.fast.traces import TraceCache
from shardsmith.chat.masking import SpanArrays
from shardsmith.chat.outline import plain_outline
from shardsmith.chat.sentinels import find_sentinels
from shardsmith.core.batch import Flags, Offsets, as_binary, offsets_of, raw_bytes

_CACHED = 4096
_STRIPPED: Steps = (("ltrim", None),)


class FilledRows(NamedTuple):
    """The rows of a batch that the vectorized path has rendered."""

    done: Flags
    texts: pa.Array
    """The rendering of each row that is `done`."""
    spans: SpanArrays
    groups: list[tuple[Offsets, str]]
    """The rows that share each trace, if there are several, and the text that was appended to close their last turn."""


class _FlatTrace(NamedTuple):
    """A trace as arrays. `sources` and `fragments` run in step, and so do `conditions` and `checked`."""

    sources: list[str | Steps]
    fragments: NDArray[np.int64]
    """The message that fills each fragment, or -1 for the template's own text."""
    conditions: list[str | Steps]
    """Text that a message must lack, or trims after which it must not be empty."""
    checked: NDArray[np.int64]
    turns: NDArray[np.int64]
    """For each span: its message, its first fragment, and the fragment that starts with its stop token."""
    ending: str = ""


@functools.cache
def _whitespace() -> str:
    """Return the characters that Python strips, which differ slightly from Arrow's."""
    return "".join(filter(str.isspace, map(chr, range(0x3001))))


class BatchRenderer:
    """Renders the plain rows of a batch by gathering template text and message contents from one Arrow array."""

    def __init__(self, traces: TraceCache) -> None:
        self._traces = traces
        self._reasoning_ends = list(traces.outliner.reasoning_tags.values())
        self._flat_trace = functools.lru_cache(_CACHED)(self._flatten)

    def _flatten(self, roles: tuple[str, ...], empty: tuple[bool, ...]) -> _FlatTrace | None:
        trace = self._traces.get(plain_outline(roles, empty))
        if not trace or trace.distinct:
            return None
        if any(not name.endswith("trim") for hole in trace.holes for name, _ in hole.steps):
            return None
        answers = [at for at, role in enumerate(roles) if role == "assistant"]
        if [span.message for span in trace.spans] != answers:
            return None
        messages = [field.message for field in trace.fields]
        conditions: list[tuple[int, str | Steps]] = [(messages[hole.field], sought) for hole, sought in trace.absent]
        conditions += [(messages[hole.field], hole.steps) for hole in trace.holes if hole.steps]
        # An answer that is blank, or has reasoning inline, has another outline.
        conditions += [(at, condition) for at in answers for condition in (_STRIPPED, *self._reasoning_ends)]
        conditions = list(dict.fromkeys(conditions))
        owners = [messages[each.field] if isinstance(each, Hole) else -1 for each in trace.fragments]
        return _FlatTrace(
            sources=[each.steps if isinstance(each, Hole) else each.decode() for each in trace.fragments],
            fragments=np.array(owners, np.int64),
            conditions=[condition for _, condition in conditions],
            checked=np.array([message for message, _ in conditions], np.int64),
            turns=np.array(trace.spans, np.int64).reshape(-1, 3),
            ending=trace.ending,
        )

    def fill(self, table: MessageTable) -> FilledRows:
        """Render the rows for which a trace holds."""
        contents = _Contents(table.contents)
        groups, flat_traces = self._group_rows(table, contents)
        done = table.plain & np.array([each is not None for each in flat_traces], bool)[groups]
        traced = [each or _NOTHING for each in flat_traces] or [_NOTHING]
        # A row whose own text holds a sentinel is left to the reference renderer, which rejects it.
        data, starts = raw_bytes(table.contents)
        done[table.offsets.searchsorted(starts.searchsorted(find_sentinels(data), "right") - 1, "right") - 1] = False

        keys, numbers = _number_keys([each.conditions for each in traced])
        rows, at = _expand([each.checked for each in traced], groups, done)
        if len(rows):
            broken = np.stack([contents.breaks(key) for key in keys])
            messages = table.offsets[rows] + np.concatenate([each.checked for each in traced])[at]
            done[rows[broken[numbers[at], messages]]] = False

        keys, numbers = _number_keys([each.sources for each in traced])
        pool = [pa.array([key], pa.large_string()) if isinstance(key, str) else contents.trimmed(key) for key in keys]
        rows, at = _expand([each.fragments for each in traced], groups, done)
        message = np.concatenate([each.fragments for each in traced])[at]
        sources = offsets_of([len(part) for part in pool])[numbers[at]]
        sources += np.where(message >= 0, table.offsets[rows] + message, 0)
        data, ends = raw_bytes(pa.concat_arrays([table.contents[:0], *pool]).take(sources))
        first = offsets_of(np.where(done, np.array([len(each.fragments) for each in traced])[groups], 0))
        texts = as_binary(data, np.append(ends[first[:-1][done]], ends[-1]))

        rows, at = _expand([each.turns for each in traced], groups, done)
        message, start, stop = np.concatenate([each.turns for each in traced])[at].T
        origin, wanted = ends[first[rows]], ~table.untrained[table.offsets[rows] + message]
        spans = SpanArrays(rows, message, ends[first[rows] + start] - origin, ends[first[rows] + stop] - origin, wanted)
        repeated = np.flatnonzero(np.bincount(groups[done]) > 1)
        shared = [(np.flatnonzero(done & (groups == at)), traced[at].ending) for at in repeated]
        return FilledRows(done, texts, spans, shared)

    def _group_rows(self, table: MessageTable, contents: "_Contents") -> tuple[Offsets, list[_FlatTrace | None]]:
        """Group rows by their roles and their empty contents. Return each row's group, and each group's trace."""
        codes = 2 * table.roles.indices.to_numpy().astype(np.int32) + contents.breaks(())
        groups = as_binary(codes.astype(np.int32), table.offsets).dictionary_encode()
        names = table.roles.dictionary.to_pylist()
        flat_traces = []
        for key in groups.dictionary.to_pylist():
            row = np.frombuffer(key, np.int32).tolist()
            roles, empty = tuple(names[code // 2] for code in row), tuple(code % 2 == 1 for code in row)
            flat_traces.append(self._flat_trace(roles, empty) if row and all(roles) else None)
        return groups.indices.to_numpy().astype(np.int64), flat_traces


_NONE = np.empty(0, np.int64)
_NOTHING = _FlatTrace([], _NONE, [], _NONE, _NONE.reshape(0, 3))


class _Contents:
    """The contents of a batch's messages, with each trimmed form that a trace has asked for."""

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


def _number_keys(lists: list[list[Any]]) -> tuple[list[Any], Offsets]:
    """Return the distinct keys of all lists, and each item's index among them."""
    numbers: dict[Any, int] = {}
    flat = [numbers.setdefault(key, len(numbers)) for keys in lists for key in keys]
    return list(numbers), np.array(flat, np.int64)


def _expand(tables: list[NDArray[np.int64]], groups: Offsets, done: Flags) -> tuple[Offsets, Offsets]:
    """Give each `done` row one item for each line of its group's table. Return each item's row and overall line."""
    starts = offsets_of([len(table) for table in tables])
    counts = np.where(done, np.diff(starts)[groups], 0)
    rows = np.repeat(np.arange(len(groups)), counts)
    return rows, np.arange(len(rows)) + (starts[groups] - offsets_of(counts)[:-1])[rows]
