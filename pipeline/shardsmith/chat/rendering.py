"""Give each row of a batch its rendering as `text`, and say where the assistant's spans lie in it.

A row takes the fastest of three ways that holds for it, and all three give the same result. Rows of roles and texts
alone are filled in together, other rows are filled into a traced shape one by one, and Jinja renders the rest.
"""

import itertools
import json
from collections import Counter, defaultdict
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from shardsmith.chat import probes
from shardsmith.chat.delimiters import TurnDelimiters
from shardsmith.chat.fast.compiled_templates import BatchRenderer, Filled, Spans
from shardsmith.chat.fast.holes import Hole
from shardsmith.chat.fast.shapes import Shape, Shapes
from shardsmith.chat.fast.table import Table, table_of
from shardsmith.chat.ignored import IgnoredKeys
from shardsmith.chat.messages import Conversation, Rejected
from shardsmith.chat.outline import Outline, with_tools
from shardsmith.chat.reference import TurnFinder
from shardsmith.chat.sandbox import LimitExceeded
from shardsmith.chat.sentinels import LEAD, Sentinels
from shardsmith.chat.template import Template
from shardsmith.core.batch import Batch, Flags, raw_bytes
from shardsmith.core.errors import ConfigError
from shardsmith.core.ledger import IGNORED_KEY, Ledger
from shardsmith.tokenizer.pattern_search import MultiPatternSearch

EXAMPLE = "is_example"
"""The column that marks the first row of each shape in a batch, and every row that has no shape."""
# A set of tools is traced once it has come this often in a batch.
_USUAL_TOOLS = 8
_LEAD_BYTES = LEAD.encode()


class _Others:
    """The results for the rows of a batch that are rendered one by one."""

    def __init__(self) -> None:
        self.texts: list[bytes] = []
        self.own_texts: list[bytes] = []
        """What each row's fields wrote into a traced shape."""
        self.spans: list[tuple[int, int, int, int, bool]] = []
        self.repairs: dict[str, list[int]] = defaultdict(list)
        self.faults: dict[int, tuple[str, str]] = {}
        self.confirmed: dict[Shape, bool] = {}
        self.repeats: list[int] = []
        """The rows whose shape an earlier row of the batch has."""
        self.tool_sets: Counter[object] = Counter()

    def add(self, row: int, shape: Shape, pieces: list[bytes], text: bytes, own_text: bytes) -> None:
        """Enter a row whose text ends as the filled pieces of a shape do."""
        starts = list(itertools.accumulate(map(len, pieces), initial=len(text) - sum(map(len, pieces))))
        self.texts.append(text)
        self.own_texts.append(own_text)
        self.spans += [(row, message, starts[start], starts[stop], True) for message, start, stop in shape.spans]
        for name in shape.repairs:
            self.repairs[name].append(row)


class Renderer:
    def __init__(
        self, template: Template, sentinels: Sentinels, delimiters: TurnDelimiters, drop_reasoning: bool
    ) -> None:
        self._template, self._sentinels, self._delimiters = template, sentinels, delimiters
        self._shapes = Shapes(template, sentinels, delimiters)
        self._batch_renderer, self._finder = (
            BatchRenderer(self._shapes),
            TurnFinder(template, sentinels, delimiters, drop_reasoning),
        )
        self._search = MultiPatternSearch(list(sentinels.names))
        self._keys = IgnoredKeys(template)

    def render(self, batch: Batch, ledger: Ledger) -> tuple[Batch, Spans]:
        """A row that fails gets a `reason` and a `detail`. Spans name rows by their `row` column."""
        table = table_of(batch.rows["chat"], self._delimiters.forms, self._keys.matters)
        filled = self._batch_renderer.fill(table)
        done = self._confirmed(filled, table)
        rows = np.flatnonzero(~done)
        others = self._render_others(batch, table, rows.tolist())
        self._enter(batch, table, rows, others, ledger)

        places = np.cumsum(filled.done) - 1
        places[rows] = len(filled.texts) + np.arange(len(rows))
        column = filled.texts
        if len(rows):
            column = pa.concat_arrays([column, pa.array(others.texts, pa.large_binary())]).take(places)
        batch = replace(batch, rows=batch.rows.drop_columns(["chat"])).with_column("text", column)
        is_example = ~_flags(others.repeats, len(batch))
        for group, _ in filled.groups:
            is_example[group[1:]] &= ~done[group[1:]]
        batch = batch.with_column(EXAMPLE, is_example)
        faults = others.faults
        for at, name in enumerate(("reason", "detail") if faults else ()):
            batch = batch.with_column(name, [faults[row][at] if row in faults else None for row in range(len(batch))])
        spans = np.concatenate(
            [np.column_stack(filled.spans)[done[filled.spans.row]], np.array(others.spans, np.int64).reshape(-1, 5)]
        )
        row, message, start, stop, wanted = spans[spans[:, 0].argsort(kind="stable")].T
        return batch, Spans(batch.rows["row"].to_numpy()[row], message, start, stop, wanted > 0)

    def _enter(self, batch: Batch, table: Table, rows: np.ndarray, others: _Others, ledger: Ledger) -> None:
        spelled = np.diff(np.append(0, self._search.find_any(table.contents).cumsum())[table.offsets]) > 0
        if len(rows):
            spelled[rows] = self._search.find_any(pa.array(others.own_texts, pa.large_binary()))
        ledger.repaired(batch, "special_kept_as_text", spelled)
        for name, repaired in others.repairs.items():
            ledger.repaired(batch, name, _flags(repaired, len(batch)))
        for (role, key), holders in table.keys.items():
            if self._keys.is_ignored(role, key):
                ledger.remark(batch, IGNORED_KEY + key[:60], _flags(holders, len(batch)))

    def _render_others(self, batch: Batch, table: Table, rows: list[int]) -> _Others:
        others = _Others()
        for row, conversation in zip(rows, table.conversations(rows), strict=True):
            try:
                if isinstance(conversation, Rejected):
                    raise conversation
                if not self._fill(row, conversation, others):
                    text, spans, repairs = self._finder.render(conversation)
                    others.texts.append(text.encode())
                    others.own_texts.append(b"")
                    others.spans += [(row, *span, True) for span in spans]
                    for name in repairs:
                        others.repairs[name].append(row)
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
            others.texts.append(_excerpt(batch.rows["chat"], row))
            others.own_texts.append(b"")
        return others

    def _fill(self, row: int, conversation: Conversation, others: _Others) -> bool:
        """Render a row by the shape of its outline, if that holds for it."""
        outline, values = self._shapes.split(conversation)
        if conversation.tools and self._shapes.takes_tools_apart and not self._delimiters.prompts_need_tools:
            others.tool_sets[outline.tools] += 1
            is_rare = others.tool_sets[outline.tools] < _USUAL_TOOLS
            if is_rare and self._splice(row, conversation, with_tools(outline, probes.TOOLS), values, others):
                return True
        shape = self._shapes.of(outline)
        if shape is None or (filled := shape.fill(values)) is None or _LEAD_BYTES in filled[1]:
            return False
        pieces, own_text = filled
        text = b"".join(pieces)
        if shape not in others.confirmed:
            others.confirmed[shape] = self._agrees(conversation, text, shape.ending)
        elif others.confirmed[shape]:
            others.repeats.append(row)
        if not others.confirmed[shape]:
            return False
        others.add(row, shape, pieces, text, own_text)
        return True

    def _splice(
        self, row: int, conversation: Conversation, outline: Outline, values: list[Any], others: _Others
    ) -> bool:
        """Let Jinja render a row with rare tools once, and take its spans from the same outline with made-up tools.

        That holds if the two renderings are the same from the last field before the first span on.
        """
        shape = self._shapes.of(outline)
        if shape is None or not shape.spans or (filled := shape.fill(values)) is None:
            return False
        pieces, own_text = filled
        data = own_text.decode() + json.dumps(conversation.tools, ensure_ascii=False)
        holes = [at for at in range(shape.spans[0].start) if isinstance(shape.pieces[at], Hole)]
        if not holes or LEAD in data or self._sentinels.token_pattern.search(data):
            return False
        text = (self._sentinels.hide(self._template.render(conversation)) + shape.ending).encode()
        if not (text.endswith(b"".join(pieces[holes[-1] :])) and all(pieces[at] in text for at in holes)):
            return False
        others.add(row, shape, pieces, text, own_text)
        return True

    def _agrees(self, conversation: Conversation | Rejected, text: bytes, ending: str) -> bool:
        """Jinja stays the authority: it renders one row of each shape in a batch, and all if that one differs."""
        if isinstance(conversation, Rejected):
            return False
        try:
            return self._template.render(conversation) == self._sentinels.show(text.decode().removesuffix(ending))
        except Rejected:
            return False

    def _confirmed(self, filled: Filled, table: Table) -> Flags:
        done = filled.done.copy()
        places = np.cumsum(done) - 1
        data, starts = raw_bytes(filled.texts)
        rows = [int(group[0]) for group, _ in filled.groups]
        for row, conversation, (group, ending) in zip(rows, table.conversations(rows), filled.groups, strict=True):
            try:
                done[group] = self._agrees(
                    conversation, bytes(data[starts[places[row]] : starts[places[row] + 1]]), ending
                )
            except LimitExceeded:
                # The rows meet the limit again in their order, which names the first.
                return np.zeros(len(done), bool)
        return done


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
