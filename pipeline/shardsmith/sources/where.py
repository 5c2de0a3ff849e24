"""Apply `--where` to the rows of one file, while they still have the input's own columns.

A reader only marks the rows. `steps.filters.where` then leaves them out, so that the ledger counts them.
"""

import itertools
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from datetime import datetime
from functools import lru_cache

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardsmith.core.columns import MEETS_WHERE
from shardsmith.core.condition import Condition, Outcome
from shardsmith.core.errors import ConfigError
from shardsmith.sources.texts import holds_text

FAILED = "where_failed"
"""The reject reason of a row for which the condition is neither true, false nor NULL, but an error."""

# A double would not hold a longer integer exactly.
_NUMBER = r"^[+-]?(([0-9]{1,15}|[0-9]+\.[0-9]*|\.[0-9]+)([eE][+-]?[0-9]{1,2})?|(?i:nan|inf))$"
_TIME = pa.timestamp("us", "UTC")
# Python would also take some longer numbers for times.
_ISO_TIME = re.compile(r"\d{4}-\d\d-\d\d([T ].+)?|\d{8}")
# Every way to read the columns of unknown type as text, numbers, dates or flags is tried, up to this many.
_MOST_GUESSES = 1024


@dataclass(frozen=True)
class Where:
    """A condition that has been checked against the columns of a file."""

    condition: Condition
    types: pa.Schema
    """The condition's columns, as the condition sees them."""
    untyped: frozenset[str]
    """The columns that are text only because their file has no types, as in CSV or in a partition's path."""

    def evaluate(self, columns: Mapping[str, pa.Array], count: int) -> Outcome:
        """Evaluate the condition for `count` rows. A column that is not given is null."""
        values: dict[str, pa.Array] = {}
        failures: dict[int, str] = {}
        for field in self.types:
            column = _valid_text(columns[field.name]) if field.name in columns else pa.nulls(count)
            if field.name in self.untyped and column.type == pa.large_string():
                column = pc.if_else(pc.equal(column, ""), None, column)
                if field.type == pa.float64():
                    column, faults = _numbers(column, field.name)
                    failures |= faults
                elif field.type == pa.date32():
                    column, faults = _dates(column, field.name)
                    failures |= faults
                elif field.type == _TIME:
                    column, faults = _times(column, field.name)
                    failures |= faults
                elif field.type == pa.bool_():
                    column, faults = _flags(column, field.name)
                    failures |= faults
            values[field.name] = column
        outcome = self.condition.evaluate(pa.record_batch(values or {"": pa.nulls(count)}))
        return Outcome(outcome.meets, outcome.failures | failures)


def bind_where(condition: Condition, types: Mapping[str, pa.DataType], untyped: Collection[str]) -> Where:
    """Check a condition against the types that its columns have in a file. Raise a `ConfigError` if they do not fit."""
    fields = tuple((name, _as_seen(types.get(name, pa.null()))) for name in condition.columns)
    return _bind(condition, fields, frozenset(untyped).intersection(condition.columns))


def _as_seen(kind: pa.DataType) -> pa.DataType:
    """Bytes count as text, as they do for the text of a document."""
    return pa.string() if holds_text(kind) and kind != pa.null() else kind


@lru_cache(maxsize=256)
def _bind(condition: Condition, fields: tuple[tuple[str, pa.DataType], ...], untyped: frozenset[str]) -> Where:
    choices = [_readings(condition, name) if name in untyped else [kind] for name, kind in fields]
    first_error = None
    for kinds in itertools.islice(itertools.product(*choices), _MOST_GUESSES):
        schema = pa.schema(zip(condition.columns, kinds, strict=True))
        try:
            condition.check(schema)
            return Where(condition, schema, untyped)
        except ConfigError as error:
            first_error = first_error or error
    assert first_error
    raise first_error


def _readings(condition: Condition, name: str) -> list[pa.DataType]:
    """List the types that a column without one may have, the likeliest first. The condition decides, not the data."""
    if name in condition.beside_number:
        return [pa.float64()]
    # As text, a spreadsheet's 3/1/2020 would come after '2024-01-01'.
    if name in condition.beside_time:
        return [_TIME, pa.string()]
    if name in condition.beside_text:
        return [pa.string()]
    if name in condition.ordered:
        return [pa.float64(), pa.string(), pa.date32()]
    return [pa.string(), pa.float64(), pa.date32(), pa.bool_()]


def _numbers(texts: pa.Array, name: str) -> tuple[pa.Array, dict[int, str]]:
    texts = pc.utf8_trim_whitespace(texts)
    is_number = pc.match_substring_regex(texts, _NUMBER)
    failures = {
        row: f"{name!r} holds {texts[row].as_py()[:40]!r}, which is no number of up to 15 digits"
        for row in pc.indices_nonzero(pc.invert(is_number)).to_pylist()
    }
    return pc.if_else(is_number, texts, None).cast(pa.float64()), failures


def _dates(texts: pa.Array, name: str) -> tuple[pa.Array, dict[int, str]]:
    dates = pc.strptime(texts, "%Y-%m-%d", "s", error_is_null=True).cast(pa.date32())
    # The parser would take February 31 for a day in March.
    is_date = pc.equal(dates.cast(texts.type), texts).fill_null(False)
    failures = {
        row: f"{name!r} holds {texts[row].as_py()[:40]!r}, which is no date such as 2024-01-31"
        for row in pc.indices_nonzero(pc.and_not(texts.is_valid(), is_date)).to_pylist()
    }
    return pc.if_else(is_date, dates, None), failures


def _times(texts: pa.Array, name: str) -> tuple[pa.Array, dict[int, str]]:
    distinct = texts.dictionary_encode()
    times = pa.array(map(_time, distinct.dictionary.to_pylist()), _TIME).take(distinct.indices)
    failures = {
        row: f"{name!r} holds {texts[row].as_py()[:40]!r}, which is no date such as 2024-01-31 or 2024-01-31 12:00:00"
        for row in pc.indices_nonzero(pc.and_not(texts.is_valid(), times.is_valid())).to_pylist()
    }
    return times, failures


def _time(text: str) -> datetime | None:
    # BigQuery names the zone in a word. Arrow takes a time without a zone for UTC.
    text = text.strip().removesuffix(" UTC")
    try:
        return datetime.fromisoformat(text) if _ISO_TIME.fullmatch(text) else None
    except ValueError:
        return None


def _flags(texts: pa.Array, name: str) -> tuple[pa.Array, dict[int, str]]:
    words = pc.utf8_lower(pc.utf8_trim_whitespace(texts))
    is_flag = pc.match_substring_regex(words, "^(true|false|1|0)$")
    failures = {
        row: f"{name!r} holds {texts[row].as_py()[:40]!r}, which is neither true nor false"
        for row in pc.indices_nonzero(pc.invert(is_flag)).to_pylist()
    }
    return pc.if_else(is_flag, words, None).cast(pa.bool_()), failures


def _valid_text(values: pa.Array) -> pa.Array:
    """Replace bytes that are not UTF-8. Arrow reads them from a file unchecked, and DuckDB trusts Arrow."""
    if pa.types.is_dictionary(values.type):
        return _valid_text(values.dictionary).take(values.indices)
    if _as_seen(values.type) != pa.string():
        return values
    values = values.cast(pa.large_binary()).view(pa.large_string())
    try:
        values.validate(full=True)
        return values
    except pa.ArrowInvalid:
        data = values.view(pa.large_binary()).to_pylist()
        return pa.array([None if each is None else each.decode(errors="replace") for each in data], pa.large_string())


def mark_rows(rows: pa.RecordBatch, outcome: Outcome) -> pa.RecordBatch:
    """Add the column that the filter reads. A row that is filtered is no reject, whatever else is wrong with it."""
    columns = dict(zip(rows.schema.names, rows.columns, strict=True))
    is_failed = np.zeros(len(rows), bool)
    is_failed[list(outcome.failures)] = True
    columns[MEETS_WHERE] = pa.array(outcome.meets | is_failed)
    if "reason" in columns or outcome.failures:
        nulls = pa.nulls(len(rows), pa.string())
        columns["reason"] = pc.if_else(columns[MEETS_WHERE], columns.get("reason", nulls), nulls)
        columns.setdefault("detail", nulls)
    if outcome.failures:
        details = pa.array([outcome.failures.get(row) for row in range(len(rows))], pa.string())
        columns["reason"] = pc.if_else(is_failed, FAILED, columns["reason"])
        columns["detail"] = pc.coalesce(details, columns["detail"])
    return pa.record_batch(columns)
