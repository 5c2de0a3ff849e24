"""The SQL condition of `--where`. DuckDB parses and evaluates it, and is imported only when there is a condition.

    condition = parse_condition("score > 3 AND meta.language = 'en'")
    condition.columns         # ("score", "meta.language")
    condition.check(schema)   # Raises a ConfigError for a missing column, or for types that do not fit.
    condition.mask(table)     # One flag for each row. A row for which the condition is NULL is not kept.

A condition must give the same answer for a row on every machine and in every batch. It is therefore one expression
over that row's columns, and it runs in a database that has no access to files, the network or extensions.
"""

import json
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pyarrow as pa

from shardsmith.core.batch import Flags
from shardsmith.core.column_paths import all_paths, column_at, type_at
from shardsmith.core.errors import ConfigError, DataError, did_you_mean, some_of

if TYPE_CHECKING:
    import duckdb

_Node = dict[str, Any]
"""A node of DuckDB's syntax tree."""

_SETTINGS: dict[str, Any] = {
    "enable_external_access": False,
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "python_enable_replacements": False,
    "temp_directory": "",
    # Each of our workers evaluates its own batches.
    "threads": 1,
}
_NOT_OF_ONE_ROW = {
    "SUBQUERY": "a subquery",
    "WINDOW": "a window function",
    "STAR": "a * or COLUMNS()",
    "PARAMETER": "a parameter",
    "POSITIONAL_REFERENCE": "a column's number",
}
# DuckDB marks random() and the like as volatile, but not what reads the clock or the session.
_CLOCK_KEYWORDS = {"current_date", "current_time", "current_timestamp", "localtime", "localtimestamp"}
_READS_THE_SESSION = {"ago", "current_setting", "current_schemas", "getvariable", "get_block_size"}
_CONSTANT_WITHOUT_ARGUMENTS = {"pi", "list_value", "map", "count_star"}
_COMPARISONS = ("COMPARE_", "OPERATOR_COALESCE")
_ORDERINGS = ("COMPARE_LESSTHAN", "COMPARE_GREATERTHAN", "COMPARE_BETWEEN", "COMPARE_NOT_BETWEEN")
_TIME_LITERAL = re.compile(r"\d{4}-\d\d?-\d\d?(?P<clock>[T ]\d\d?:\d\d.*)?")
_NULL_TESTS = (
    "OPERATOR_IS_NULL",
    "OPERATOR_IS_NOT_NULL",
    "OPERATOR_COALESCE",
    "COMPARE_DISTINCT",
    "COMPARE_NOT_DISTINCT",
)
# The cause of a row's failure takes a query of its own, so only this many rows of a table get one.
_EXPLAINED_ROWS = 8
_TEXT_TYPES = pa.string(), pa.large_string(), pa.string_view()
_EXAMPLE = """Give one condition, such as --where "score > 3 AND language = 'en'"."""


class RowError(DataError):
    """The condition cannot be evaluated for the row at `index` of the table, for example because a cast fails."""

    def __init__(self, index: int, cause: str) -> None:
        super().__init__(f"--where fails ({cause})", "Correct the condition. TRY_CAST gives NULL where CAST fails.")
        self.index = index


class Outcome(NamedTuple):
    meets: Flags
    """Whether the condition is true for each row."""
    failures: dict[int, str]
    """The cause for each row that it cannot be evaluated for."""


@dataclass(frozen=True)
class Condition:
    """A parsed condition. It is plain data, so it can be sent to workers, and any thread may use it."""

    columns: tuple[str, ...]
    """The names and dotted paths of the columns that it reads. Their case matters."""
    beside_text: frozenset[str]
    """The columns that it compares with a quoted text."""
    beside_number: frozenset[str]
    """The columns that it compares with a number."""
    beside_time: frozenset[str]
    """The columns that it orders against a quoted date, or compares in any way with a quoted date and time."""
    ordered: frozenset[str]
    """The columns that it compares by `<`, `>` or `BETWEEN`."""
    nullable: frozenset[str]
    """The columns whose NULL it provides for, as `IS NULL` and `coalesce` do."""
    _expression: str
    _aliases: tuple[str, ...]
    """The name that each of the columns has in `_expression`."""

    def check(self, schema: pa.Schema) -> None:
        """Raise a `ConfigError` unless the condition is true or false for rows of this schema."""
        import duckdb

        nulls = [pa.nulls(1, self._type_of(name, schema)) for name in self.columns]
        try:
            with _database().cursor() as cursor:
                # As a filter, DuckDB refuses whatever spans rows, such as max(score).
                cursor.from_arrow(self._rows(nulls, 1)).filter(self._expression)
            result = self._query(self._expression, nulls, 1)
        except duckdb.Error as error:
            kinds = some_of(f"{name!r} holds {values.type}" for name, values in zip(self.columns, nulls, strict=True))
            types = f" Of its columns, {kinds}." if self.columns else ""
            raise ConfigError(f"--where cannot be evaluated: {_cause(error)}.{types} Correct the condition.") from None
        if result.type != pa.bool_():
            raise ConfigError(f"--where gives {result.type}, and not true or false. {_EXAMPLE}")

    def mask(self, table: pa.RecordBatch | pa.Table) -> Flags:
        """Flag the rows that meet the condition, or raise a `RowError`. The table's schema must have passed `check`."""
        meets, failures = self.evaluate(table)
        if failures:
            raise RowError(*min(failures.items()))
        return meets

    def evaluate(self, table: pa.RecordBatch | pa.Table) -> Outcome:
        """Do as `mask` does, but return the rows that fail instead of raising."""
        import duckdb

        if not len(table):
            return Outcome(np.zeros(0, bool), {})
        columns, failures = [column_at(table, name) for name in self.columns], {}
        try:
            result = self._query(self._expression, columns, len(table))
        except duckdb.Error as error:
            if len(table) == 1:
                return Outcome(np.zeros(1, bool), {0: _cause(error)})
            # TRY gives NULL for an error, and coalesce leaves no other NULL.
            result = self._query(f"TRY(coalesce({self._expression}, false))", columns, len(table))
            failed = np.flatnonzero(np.array(result.is_null(), bool)).tolist()
            failures = dict.fromkeys(failed, "the condition gives an error, as it does for an earlier row")
            for row in failed[:_EXPLAINED_ROWS]:
                failures[row] = self.evaluate(table.slice(row, 1)).failures.get(0, _cause(error))
        return Outcome(np.array(result.fill_null(False), bool), failures)

    def _type_of(self, name: str, schema: pa.Schema) -> pa.DataType:
        kind = type_at(schema, name)
        if kind is None:
            found = list(all_paths(schema))
            raise ConfigError(
                f"--where reads a column {name!r}, and the columns are {some_of(map(repr, found), 20)}."
                f"{did_you_mean(name, found)} Correct the condition. A text goes in single quotes, as in 'en'."
            )
        # DuckDB would cast the text to the type of the number, so that '3.4' = 3 would be true.
        if name in self.beside_number and (kind.value_type if pa.types.is_dictionary(kind) else kind) in _TEXT_TYPES:
            raise ConfigError(
                f"--where compares the column {name!r} with a number, but that column holds text. "
                f"Put the number in single quotes, or write TRY_CAST({name} AS DOUBLE)."
            )
        return kind

    def _query(self, expression: str, columns: list[pa.Array], count: int) -> pa.Array:
        import duckdb

        try:
            with _database().cursor() as cursor:
                result = cursor.from_arrow(self._rows(columns, count)).project(expression)
                return pa.RecordBatchReader.from_stream(result.materialize()).read_all().column(0).combine_chunks()
        except duckdb.OutOfMemoryException:
            raise MemoryError from None

    def _rows(self, columns: list[pa.Array], count: int) -> "_Stream":
        # A table needs a column, even if the condition reads none.
        return _Stream(pa.table(columns or [pa.nulls(count)], names=list(self._aliases) or ["none"]))


@dataclass(frozen=True)
class _Stream:
    """Shows DuckDB only Arrow's C interface. Given the table itself, it would import `pyarrow.dataset` and pandas."""

    table: pa.Table

    def __arrow_c_stream__(self, requested_schema: object = None) -> object:
        return self.table.__arrow_c_stream__()

    def __arrow_c_schema__(self) -> object:
        return self.table.schema.__arrow_c_schema__()


@cache
def parse_condition(sql: str) -> Condition:
    """Parse a condition. Raise a `ConfigError` unless it is one expression that depends on nothing but its row."""
    tree = _parse(f"SELECT {sql}")
    expression = _only_expression(tree)
    nodes = list(_walk(expression, frozenset()))
    names = {id(node): ".".join(node["column_names"]) for node, is_column in nodes if is_column}
    uses: dict[str, set[str]] = defaultdict(set)
    for node, _ in nodes:
        _refuse_unrepeatable(node)
        _note_uses(node, names, uses)
    aliases: dict[str, str] = {}
    for node in (node for node, is_column in nodes if is_column):
        name = names[id(node)]
        # DuckDB ignores the case of names, so `ID` and `id` need different ones.
        is_taken = name.lower() in (alias.lower() for alias in aliases.values())
        node["column_names"] = [aliases.setdefault(name, f"{name} ({len(aliases)})" if is_taken else name)]
    return Condition(
        columns=tuple(aliases),
        beside_text=frozenset(uses["STRING"]),
        beside_number=frozenset(uses["INTEGER"] | uses["NUMERIC"]),
        beside_time=frozenset(uses["time"]),
        ordered=frozenset(uses["ordered"]),
        nullable=frozenset(uses["nullable"]),
        _expression=_call("json_deserialize_sql", json.dumps(tree)).removeprefix("SELECT "),
        _aliases=tuple(aliases.values()),
    )


def _note_uses(node: _Node, names: dict[int, str], uses: dict[str, set[str]]) -> None:
    """Enter the columns that a node orders, tests for NULL, or compares with each kind of literal."""
    if node["type"].startswith(_NULL_TESTS):
        uses["nullable"].update(names[id(each)] for each, _ in _walk(node, frozenset()) if id(each) in names)
    if node["type"].startswith(_COMPARISONS):
        operands = list(_children(node))
        columns = [names[id(each)] for each in operands if id(each) in names]
        is_ordering = node["type"].startswith(_ORDERINGS)
        for literal in (each["literal"] for each in operands if "literal" in each):
            uses[literal["kind"]].update(columns)
            # A date that is only tested for equality may be a name, as in `snapshot IN ('2024-01-31', 'latest')`.
            time = literal["kind"] == "STRING" and _TIME_LITERAL.fullmatch(literal["text"])
            if time and (is_ordering or time["clock"]):
                uses["time"].update(columns)
        if is_ordering:
            uses["ordered"].update(columns)


def _parse(query: str) -> _Node:
    if re.search("[\0\ud800-\udfff]", query):
        raise ConfigError(f"--where holds a byte that is not text. {_EXAMPLE}")
    tree: _Node = json.loads(_call("json_serialize_sql", query))
    if tree["error"]:
        raise ConfigError(f"--where is not a SQL condition: {tree['error_message'].splitlines()[0]}. {_EXAMPLE}")
    return tree


def _only_expression(tree: _Node) -> _Node:
    """Return the expression of `SELECT expression`, and refuse a query that has anything else."""
    query = tree["statements"][0]["node"]
    bare = _parse("SELECT 1")["statements"][0]["node"]
    is_bare = query | {"select_list": bare["select_list"]} == bare
    if len(tree["statements"]) > 1 or not is_bare or len(query["select_list"]) != 1 or query["select_list"][0]["alias"]:
        raise ConfigError(f"--where holds more than a condition. {_EXAMPLE}")
    expression: _Node = query["select_list"][0]
    return expression


def _children(value: Any) -> Iterator[_Node]:
    """Yield the expressions directly below a node."""
    for part in value.values() if isinstance(value, dict) else value:
        if isinstance(part, dict) and "class" in part:
            yield part
        elif isinstance(part, dict | list):
            yield from _children(part)


def _walk(node: _Node, parameters: frozenset[str]) -> Iterator[tuple[_Node, bool]]:
    """Yield each node, and whether it names a column. A name may instead be one of the `parameters` of a lambda."""
    yield node, node["class"] == "COLUMN_REF" and node["column_names"][0].lower() not in parameters
    # JSON's `->` is parsed as a lambda too, but it has no parameters.
    if node.get("syntax_type") == "LAMBDA_KEYWORD":
        declared = _walk(node["lhs"], frozenset())
        parameters |= {each["column_names"][0].lower() for each, is_name in declared if is_name}
    for child in _children(node):
        yield from _walk(child, parameters)


def _refuse_unrepeatable(node: _Node) -> None:
    if node["class"] in _NOT_OF_ONE_ROW:
        raise ConfigError(f"--where holds {_NOT_OF_ONE_ROW[node['class']]}, but it sees one row at a time. {_EXAMPLE}")
    if node["class"] == "COLUMN_REF":
        name = ".".join(node["column_names"]).lower()
        varies = name in _CLOCK_KEYWORDS
    elif node["class"] == "FUNCTION":
        name, arguments = node["function_name"].lower(), len(node["arguments"])
        # With one argument, `age` counts from today.
        varies = name in _volatile_functions() or name in _READS_THE_SESSION or (name, arguments) == ("age", 1)
        varies |= not (arguments or node["schema"] or name in _CONSTANT_WITHOUT_ARGUMENTS)
    else:
        return
    if varies:
        raise ConfigError(
            f"--where uses `{name}`, which does not depend on the row alone, so a rerun could keep other rows. "
            "Write a date out, as in DATE '2026-01-31'. For a sample, use a hash: md5_number(url) % 10 = 0."
        )


@cache
def _volatile_functions() -> frozenset[str]:
    with _database().cursor() as cursor:
        rows = cursor.execute("SELECT function_name FROM duckdb_functions() WHERE stability = 'VOLATILE'").fetchall()
    return frozenset(name for (name,) in rows)


def _call(function: str, text: str) -> str:
    with _database().cursor() as cursor:
        [(result,)] = cursor.execute(f"SELECT {function}(?::VARCHAR)", [text]).fetchall()
    return str(result)


@cache
def _database() -> "duckdb.DuckDBPyConnection":
    import duckdb

    database = duckdb.connect(config=_SETTINGS)
    # These two would otherwise come from the machine's locale.
    database.execute("SET GLOBAL TimeZone = 'UTC'; SET GLOBAL Calendar = 'gregorian'; SET lock_configuration = true")
    return database


def _cause(error: Exception) -> str:
    """Return the first line of DuckDB's message. The rest quotes our rewritten query."""
    return str(error).partition("\n")[0][:300].rstrip(".!")
