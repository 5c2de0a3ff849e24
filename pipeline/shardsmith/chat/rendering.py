"""Render each row of a batch into its `text` column, and find the assistant's spans in that text.

Each row takes the fastest of three paths that is valid for it, and all three give the same result. Rows with only roles
and texts are filled into their traces together, other rows are filled in one by one, and Jinja renders the rest.
"""

import functools
import itertools
import json
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from shardsmith.chat import probes
from shardsmith.chat.fast.holes import Hole
from shardsmith.chat.fast.table import MessageTable, build_table
from shardsmith.chat.fast.traces import Trace, TraceCache
from shardsmith.chat.fast.vectorized import BatchRenderer, FilledRows
from shardsmith.chat.masking import SpanArrays
from shardsmith.chat.messages import OWN_KEYS, Conversation, Rejected
from shardsmith.chat.outline import Outline
from shardsmith.chat.reference import ReferenceRenderer
from shardsmith.chat.sandbox import LimitExceeded
from shardsmith.chat.sentinels import LEAD
from shardsmith.chat.spec import Chat
from shardsmith.core.batch import Batch, Flags
from shardsmith.core.columns import EXAMPLE
from shardsmith.core.errors import ConfigError
from shardsmith.core.ledger import IGNORED_KEY, Ledger
from shardsmith.tokenizer.pattern_search import MultiPatternSearch

# A set of tools is traced once it has come this often in a batch.
_USUAL_TOOLS = 8
_LEAD_BYTES = LEAD.encode()


class _Others:
    """The results for the rows of a batch that are rendered one by one."""

    def __init__(self) -> None:
        self.texts: list[bytes] = []
        self.own_texts: list[bytes] = []
        """What each row's fields wrote into a trace."""
        self.spans: list[tuple[int, int, int, int, bool]] = []
        self.repairs: dict[str, list[int]] = defaultdict(list)
        self.faults: dict[int, tuple[str, str]] = {}
        self.confirmed: dict[Trace, bool] = {}
        self.repeats: list[int] = []
        """The rows whose trace an earlier row of the batch has."""
        self.tool_sets: Counter[object] = Counter()

    def add(self, row: int, text: bytes, repairs: Iterable[str] = (), own_text: bytes = b"") -> None:
        self.texts.append(text)
        self.own_texts.append(own_text)
        for name in repairs:
            self.repairs[name].append(row)

    def add_traced(self, row: int, trace: Trace, fragments: list[bytes], text: bytes, own_text: bytes) -> None:
        """Add a row whose text ends like the filled fragments of its trace."""
        starts = list(itertools.accumulate(map(len, fragments), initial=len(text) - sum(map(len, fragments))))
        self.spans += [(row, message, starts[start], starts[stop], True) for message, start, stop in trace.spans]
        self.add(row, text, trace.repairs, own_text)


class Renderer:
    """Chooses a path for each row of a batch, and checks the fast paths against Jinja."""

    def __init__(self, chat: Chat) -> None:
        self._chat, self._traces = chat, TraceCache(chat)
        self._batch_renderer = BatchRenderer(self._traces)
        self._reference = ReferenceRenderer(chat, chat.recipe.drop_reasoning)
        self._search = MultiPatternSearch(list(chat.sentinels.names))
        self._is_ignored = functools.lru_cache(1024)(functools.partial(_is_ignored, chat))

    def render(self, batch: Batch, ledger: Ledger) -> tuple[Batch, SpanArrays]:
        """Render a batch. A row that fails gets a `reason` and a `detail`. Spans name rows by their `row` column."""
        table = build_table(batch.rows["chat"], self._chat.delimiters.forms, functools.partial(_matters, self._chat))
        filled = self._batch_renderer.fill(table)
        done = self._confirm(filled, table)
        rows = np.flatnonzero(~done)
        others = self._render_others(batch, table, rows.tolist())
        self._record(batch, table, rows, others, ledger)

        order = np.cumsum(filled.done) - 1
        order[rows] = len(filled.texts) + np.arange(len(rows))
        column = filled.texts
        if len(rows):
            column = pa.concat_arrays([column, pa.array(others.texts, pa.large_binary())]).take(order)
        batch = replace(batch, rows=batch.rows.drop_columns(["chat"])).with_column("text", column)
        is_example = ~_flags(others.repeats, len(batch))
        for group, _ in filled.groups:
            is_example[group[1:]] &= ~done[group[1:]]
        batch = batch.with_column(EXAMPLE, is_example)
        if others.faults:
            reasons, details = zip(*(others.faults.get(row, (None, None)) for row in range(len(batch))), strict=True)
            batch = batch.with_column("reason", reasons).with_column("detail", details)
        filled_spans = np.column_stack(filled.spans)[done[filled.spans.row]]
        spans = np.concatenate([filled_spans, np.array(others.spans, np.int64).reshape(-1, 5)])
        row, message, start, stop, wanted = spans[spans[:, 0].argsort(kind="stable")].T
        return batch, SpanArrays(batch.rows["row"].to_numpy()[row], message, start, stop, wanted > 0)

    def _record(self, batch: Batch, table: MessageTable, rows: np.ndarray, others: _Others, ledger: Ledger) -> None:
        has_special = np.diff(np.append(0, self._search.find_any(table.contents).cumsum())[table.offsets]) > 0
        if len(rows):
            has_special[rows] = self._search.find_any(pa.array(others.own_texts, pa.large_binary()))
        ledger.repaired(batch, "special_kept_as_text", has_special)
        for name, repaired in others.repairs.items():
            ledger.repaired(batch, name, _flags(repaired, len(batch)))
        for (role, key), holders in table.keys.items():
            if self._is_ignored(role, key):
                ledger.remark(batch, IGNORED_KEY + key[:60], _flags(holders, len(batch)))

    def _render_others(self, batch: Batch, table: MessageTable, rows: list[int]) -> _Others:
        others = _Others()
        for row, conversation in zip(rows, table.conversations(rows), strict=True):
            try:
                if isinstance(conversation, Rejected):
                    raise conversation
                if not self._fill(row, conversation, others):
                    text, spans, repairs = self._reference.render(conversation)
                    others.add(row, text.encode(), repairs)
                    others.spans += [(row, *span, True) for span in spans]
                continue
            except Rejected as error:
                others.faults[row] = error.reason, str(error)
            except UnicodeEncodeError as error:
                others.faults[row] = "invalid_utf8", str(error)
            except RecursionError:
                others.faults[row] = "invalid_messages", "nested too deeply"
            except LimitExceeded as error:
                # A reject would cost the limit again for every such row.
                where = f"row {batch.rows['row'][row].as_py():,} of {batch.rows['source'][row].as_py()}"
                raise ConfigError(
                    f"The chat template does not finish {where}: {error}. "
                    "Correct the template, or give another with --chat-template."
                ) from None
            others.add(row, _excerpt(batch.rows["chat"], row))
        return others

    def _fill(self, row: int, conversation: Conversation, others: _Others) -> bool:
        """Render a row from the trace of its outline. Return False if no trace is valid for the row."""
        outline, values = self._traces.split(conversation)
        if conversation.tools and self._traces.takes_tools_apart and not self._chat.delimiters.prompts_need_tools:
            others.tool_sets[outline.tools] += 1
            is_rare = others.tool_sets[outline.tools] < _USUAL_TOOLS
            if is_rare and self._splice(row, conversation, outline.with_tools(probes.TOOLS), values, others):
                return True
        trace = self._traces.get(outline)
        if trace is None or (filled := trace.fill(values)) is None or _LEAD_BYTES in filled[1]:
            return False
        fragments, own_text = filled
        text = b"".join(fragments)
        if trace not in others.confirmed:
            others.confirmed[trace] = self._agrees(conversation, text, trace.ending)
        elif others.confirmed[trace]:
            others.repeats.append(row)
        if not others.confirmed[trace]:
            return False
        others.add_traced(row, trace, fragments, text, own_text)
        return True

    def _splice(
        self, row: int, conversation: Conversation, outline: Outline, values: list[Any], others: _Others
    ) -> bool:
        """Let Jinja render a row with rare tools once, and take its spans from the same outline with probe tools.

        Those spans are valid if the two renderings are the same from the last field before the first span on.
        """
        trace = self._traces.get(outline)
        if trace is None or not trace.spans or (filled := trace.fill(values)) is None:
            return False
        fragments, own_text = filled
        data = own_text.decode() + json.dumps(conversation.tools, ensure_ascii=False)
        holes = [at for at in range(trace.spans[0].start) if isinstance(trace.fragments[at], Hole)]
        if not holes or LEAD in data or self._chat.sentinels.token_pattern.search(data):
            return False
        text = (self._chat.render(conversation) + trace.ending).encode()
        if not (text.endswith(b"".join(fragments[holes[-1] :])) and all(fragments[at] in text for at in holes)):
            return False
        others.add_traced(row, trace, fragments, text, own_text)
        return True

    def _agrees(self, conversation: Conversation | Rejected, text: bytes, ending: str) -> bool:
        """Compare a fast path's text with Jinja's. If one row differs, Jinja renders all rows of its trace."""
        if isinstance(conversation, Rejected):
            return False
        shown = self._chat.sentinels.show(text.decode().removesuffix(ending))
        try:
            return self._chat.template.render(conversation) == shown
        except Rejected:
            return False

    def _confirm(self, filled: FilledRows, table: MessageTable) -> Flags:
        done = filled.done.copy()
        order = np.cumsum(done) - 1
        rows = [int(group[0]) for group, _ in filled.groups]
        for row, conversation, (group, ending) in zip(rows, table.conversations(rows), filled.groups, strict=True):
            try:
                done[group] = self._agrees(conversation, filled.texts[order[row]].as_py(), ending)
            except LimitExceeded:
                # Rendering the rows one by one hits the limit again, and names the first row that does.
                return np.zeros(len(done), bool)
        return done


def _matters(chat: Chat, key: str) -> bool:
    """Return whether shardsmith or the template may act on a key of a message."""
    return key in OWN_KEYS or chat.template.reads(key)


def _is_ignored(chat: Chat, role: str, key: str) -> bool:
    """Return whether a key of a message with this role is lost, because nothing acts on it."""
    if role == "tool" and key in ("name", "tool_call_id"):
        # These only tie a result to its call, which its position does as well.
        return False
    if key == "name" and role in ("system", "user", "assistant") and chat.template.reads(key):
        # Most templates read the name of a tool, and few that of a speaker.
        messages = [probes.SYSTEM, *probes.turns(2)] if role == "system" else probes.turns(2)
        named = [each | {"name": "Probe50x"} if each["role"] == role else each for each in messages]
        return "Probe50x" not in chat.template.try_render(Conversation(named))
    return not _matters(chat, key)


def _flags(rows: list[int] | np.ndarray, count: int) -> Flags:
    flags = np.zeros(count, bool)
    flags[rows] = True
    return flags


def _excerpt(rows: pa.Array, row: int) -> bytes:
    try:
        value = rows[row].as_py()
    except UnicodeDecodeError as error:
        return bytes(error.object)
    return value if isinstance(value, bytes) else str(value).encode(errors="replace")
