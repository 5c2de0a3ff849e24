"""Give each row of a batch its rendering as `text`, and say where the assistant's turns lie in it."""

import functools
from dataclasses import replace

import numpy as np
import pyarrow as pa

from shardsmith.batch import Batch, Flags, raw_bytes
from shardsmith.chat.limits import Runaway
from shardsmith.chat.marks import Marks
from shardsmith.chat.messages import REASONING, Refused
from shardsmith.chat.skeletons import Filled, Filler, Spans
from shardsmith.chat.style import Style
from shardsmith.chat.table import Table, table_of
from shardsmith.chat.template import Template
from shardsmith.chat.turns import TurnFinder
from shardsmith.errors import ConfigError
from shardsmith.tokenizer.spotting import Spotter


class Renderer:
    def __init__(self, template: Template, marks: Marks, style: Style) -> None:
        self._template, self._marks, self._style = template, marks, style
        self._filler, self._finder = Filler(template.source, marks, style), TurnFinder(template, marks, style)
        self._spotter = Spotter(list(marks.names))
        text = template.source.templates["default"]
        self._is_read = functools.lru_cache(1024)(
            # A template that does not name tool calls leaves them out, and that must not pass unseen.
            lambda field: (
                field == "tool_calls" or any(name in text for name in (REASONING if field in REASONING else [field]))
            )
        )

    def render(self, batch: Batch) -> tuple[Batch, Spans]:
        """A row that fails gets a `reason` and a `detail`. Spans name rows by their `row` column."""
        table = table_of(batch.rows["chat"], self._style.keeps_parts, self._is_read)
        filled = self._filler.fill(table)
        done = self._confirmed(filled, table)
        spelled = np.diff(np.append(0, self._spotter.spot(table.contents).cumsum())[table.offsets]) > 0
        others = np.flatnonzero(~done)
        texts, turns, faults = [], [], {}
        for row in others.tolist():
            try:
                conversation = table.conversation(row)
                text, found, spelled[row] = self._finder.render(conversation)
                texts.append(text.encode())
                turns += [(row, start, stop, message not in conversation.untrained) for message, start, stop in found]
            except Runaway as error:
                # A reject would cost the limit again for every such row.
                where = f"row {batch.rows['row'][row].as_py():,} of {batch.rows['source'][row].as_py()}"
                raise ConfigError(
                    f"The chat template does not finish {where}: {error}. "
                    "Correct the template, or give another with --chat-template."
                ) from None
            except (Refused, UnicodeEncodeError) as error:
                texts.append(_excerpt(batch.rows["chat"], row))
                faults[row] = (error.reason if isinstance(error, Refused) else "invalid_utf8"), str(error)

        places = np.cumsum(filled.done) - 1
        places[others] = len(filled.texts) + np.arange(len(others))
        column = (
            pa.concat_arrays([filled.texts, pa.array(texts, pa.large_binary())]).take(places) if texts else filled.texts
        )
        batch = replace(batch, rows=batch.rows.drop_columns(["chat"])).with_column("text", column)
        batch = batch.with_column("spells_special", spelled)
        for at, name in enumerate(("reason", "detail") if faults else ()):
            batch = batch.with_column(name, [faults[row][at] if row in faults else None for row in range(len(batch))])
        spans = np.concatenate(
            [np.column_stack(filled.spans)[done[filled.spans.row]], np.array(turns, np.int64).reshape(-1, 4)]
        )
        row, start, stop, wanted = spans[spans[:, 0].argsort(kind="stable")].T
        return batch, Spans(batch.rows["row"].to_numpy()[row], start, stop, wanted > 0)

    def _confirmed(self, filled: Filled, table: Table) -> Flags:
        """Jinja stays the authority: it renders one row of each shape, and all of them if that one differs."""
        done = filled.done.copy()
        places = np.cumsum(done) - 1
        data, starts = raw_bytes(filled.texts)
        for row, group in filled.samples.items():
            text = bytes(data[starts[places[row]] : starts[places[row] + 1]]).decode()
            try:
                done[group] = self._template.render(table.conversation(row)) == self._marks.show(text)
            except Refused:
                done[group] = False
            except Runaway:
                return np.zeros(len(done), bool)
        return done


def _excerpt(rows: pa.Array, row: int) -> bytes:
    try:
        value = rows[row].as_py()
    except UnicodeDecodeError as error:
        return bytes(error.object)
    return value if isinstance(value, bytes) else str(value).encode(errors="replace")
