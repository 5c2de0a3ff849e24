"""The fields of JSON Lines that options name. Arrow parses simple ones with the text, and msgspec any others."""

import io
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from functools import cache
from operator import attrgetter
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardsmith.core.column_paths import value_at
from shardsmith.core.condition import Outcome
from shardsmith.core.errors import ConfigError, DataError
from shardsmith.core.inherited import READ_FROM
from shardsmith.core.metadata import common_type, conform
from shardsmith.core.reserved_names import input_name
from shardsmith.sources.columns import Columns
from shardsmith.sources.jsonl_columns import NAMED_FIELDS
from shardsmith.sources.jsonl_lines import LONG_LINE_BYTES, Lines, as_text, batches, parse
from shardsmith.sources.partitions import partition_column
from shardsmith.sources.selecting import mark_where
from shardsmith.sources.where import Where, bind_where, mark_rows

_Values = dict[str, list[Any]]
"""For each name or dotted path, its value in each line."""

_SAMPLE_STEP = 1 << 20
# Any later value fits a column of text, and any later number fits one of floats. Sampling those ends early.
_FINAL_TYPES = pa.string(), pa.float64()
_ENOUGH_BYTES = 2 << 20
_SIMPLE_TYPES = pa.string(), pa.float64(), pa.int64(), pa.bool_()
_UNPARSED = "invalid_json", "too_large"
_NO_ARRAY = pa.ArrowException, OverflowError, UnicodeEncodeError


def infer_schema(file: io.BufferedReader, names: Sequence[str], sample_bytes: int) -> pa.Schema:
    """Find the types of these fields in the first lines. Other fields of the first line are listed as nulls."""
    kinds: dict[str, pa.DataType] = {}
    size = 0
    for lines in batches(file, LONG_LINE_BYTES, _SAMPLE_STEP, outline=True):
        kinds = kinds or dict.fromkeys(map(as_text, _object(lines.values[0].as_py())), pa.null())  # type: ignore[arg-type]
        for name, values in _fields(lines, names, msgspec.UNSET).items():
            if present := [value for value in values if value is not msgspec.UNSET]:
                kinds[name] = common_type(kinds.get(name, pa.null()), _array(present).type) or pa.string()
        size += lines.values.nbytes
        are_final = all(kinds.get(input_name(name, kinds)) in _FINAL_TYPES for name in names)
        if size >= sample_bytes or (size >= _ENOUGH_BYTES and are_final):
            break
    return pa.schema(kinds)


def outline_fields(rows: Sequence[dict[str, Any]], paths: Collection[str]) -> list[pa.Field]:
    """List the fields of these rows. Those at the paths get the type of most of their values, and others null."""
    fields = []
    for name in dict.fromkeys(name for row in rows for name in row):
        kind, below = pa.null(), [path[len(name) + 1 :] for path in paths if path.startswith(f"{name}.")]
        if name in paths:
            kind = _usual_type([row[name] for row in rows if row.get(name) is not None])
        elif below:
            kind = pa.struct(outline_fields([row[name] for row in rows if isinstance(row.get(name), dict)], below))
        fields.append(pa.field(as_text(name), kind))
    return fields


def _usual_type(values: list[Any]) -> pa.DataType:
    if not values:
        return pa.null()
    [(usual, _)] = Counter(map(type, values)).most_common(1)
    try:
        return _exact_array([value for value in values if type(value) is usual]).type
    except _NO_ARRAY:
        return pa.null()


def simple_fields(columns: Columns, kept: pa.Schema) -> pa.Schema:
    """Return the named fields if each is a single value at the top level, and otherwise none."""
    fields = set(_kept_fields(columns, kept)) | set(_tested_fields(columns))
    names = [field.name for field in fields] + [columns.text, columns.document_id]
    is_simple = all(
        field.type in _SIMPLE_TYPES and "." not in field.name and _path_of(field, columns) == field.name
        for field in fields
    )
    return pa.schema(sorted(fields, key=str) if is_simple and len(set(names)) == len(names) else [])


def _kept_fields(columns: Columns, kept: pa.Schema) -> list[pa.Field]:
    # A kept field may first appear on any line, but a row inherits its place only if the file's first rows do.
    return [field for field in kept if field.name not in READ_FROM or field.name in columns.metadata]


def _path_of(field: pa.Field, columns: Columns) -> str:
    return columns.metadata.get(field.name) or input_name(field.name)


def _tested_fields(columns: Columns) -> list[pa.Field]:
    return [field for field in columns.where.types if field.name not in columns.partition] if columns.where else []


def with_named_fields(batch: pa.RecordBatch, lines: Lines, columns: Columns, kept: pa.Schema) -> pa.RecordBatch:
    """Add the kept columns to the batch of these lines, and mark the rows that meet the condition."""
    fields, tested = _kept_fields(columns, kept), [field.name for field in _tested_fields(columns)]
    if NAMED_FIELDS in batch.schema.names:
        named, batch = batch[NAMED_FIELDS], batch.drop_columns([NAMED_FIELDS])
        # It is null for lines that took the slow route.
        if not named.null_count:
            for field in fields:
                batch = batch.append_column(field.name, named.field(field.name))
            return mark_where(batch, pa.RecordBatch.from_struct_array(named), columns)
    paths = [_path_of(field, columns) for field in fields]
    values = _fields(lines, [*paths, *tested], None)
    for field, path in zip(fields, paths, strict=True):
        batch = batch.append_column(field.name, (_texts if field.type == pa.string() else _array)(values[path]))
    if not columns.where:
        return batch
    outcome = _evaluate(columns.where, {name: values[name] for name in tested}, columns, len(lines))
    if "reason" in batch.schema.names:
        # The condition knows nothing about a broken line, which must stay a reject.
        outcome.meets[np.array(pc.is_in(batch["reason"], pa.array(_UNPARSED)), bool)] = True
    return mark_rows(batch, outcome)


def _evaluate(where: Where, values: _Values, columns: Columns, count: int) -> Outcome:
    """Evaluate the rows in groups whose values have the same types, so that no row's neighbours change its result."""
    mixed = [each for each in values.values() if len(set(map(type, each)) - {type(None)}) > 1]
    if not mixed:
        return _evaluate_alike(where, values, columns, count)
    groups = defaultdict(list)
    for row, kinds in enumerate(zip(*(map(type, each) for each in mixed), strict=True)):
        groups[kinds].append(row)
    return _evaluate_groups(where, values, columns, list(groups.values()))


def _evaluate_groups(where: Where, values: _Values, columns: Columns, groups: Sequence[Sequence[int]]) -> Outcome:
    outcome = Outcome(np.zeros(sum(map(len, groups)), bool), {})
    for rows in groups:
        own = {name: [each[row] for row in rows] for name, each in values.items()}
        meets, failures = _evaluate_alike(where, own, columns, len(rows))
        outcome.meets[rows] = meets
        outcome.failures.update({rows[at]: cause for at, cause in failures.items()})
    return outcome


def _evaluate_alike(where: Where, values: _Values, columns: Columns, count: int) -> Outcome:
    try:
        arrays = {name: _widened(_exact_array(each), where.types.field(name)) for name, each in values.items()}
    except (*_NO_ARRAY, DataError):
        if count > 1:
            return _evaluate_groups(where, values, columns, [range(count // 2), range(count // 2, count)])
        return Outcome(np.zeros(1, bool), {0: "a list or a number in the fields of --where has no type in SQL"})
    arrays |= {key: partition_column(columns.partition[key], count) for key in where.untyped}
    try:
        where = bind_where(where.condition, {name: each.type for name, each in arrays.items()}, where.untyped)
    except ConfigError as error:
        return Outcome(np.zeros(count, bool), dict.fromkeys(range(count), error.cause))
    return where.evaluate(arrays, count)


def _exact_array(values: list[Any]) -> pa.Array:
    """Make an array of values that have one type, or raise."""
    try:
        return pa.array(values)
    except UnicodeEncodeError:
        return pa.array([as_text(value) if isinstance(value, str) else value for value in values])
    except OverflowError:
        return pa.array(values, pa.decimal128(38))


def _widened(values: pa.Array, usual: pa.Field) -> pa.Array:
    """Widen values to the type of the file's first rows: integers among floats, and empty lists or objects."""
    if pa.types.is_floating(usual.type) and (pa.types.is_integer(values.type) or pa.types.is_decimal(values.type)):
        return values.cast(usual.type, safe=False)
    kind = common_type(usual.type, values.type) if pa.types.is_nested(usual.type) else None
    return values if kind is None else conform(values, usual.with_type(kind))


def _fields(lines: Lines, paths: Sequence[str], absent: Any) -> _Values:
    if not paths:
        return {}
    # The field `a.b.c` may be spelled so, or lie in `a.b`, or lie in `a`.
    keys = {path: [path.rsplit(".", cuts)[0] for cuts in range(path.count(".") + 1)] for path in paths}
    names = tuple(dict.fromkeys(key for own in keys.values() for key in own))
    decoder, texts = _decoder(names, absent), lines.values.to_pylist()

    def decode(line: bytes) -> Any:
        try:
            return decoder.decode(line)
        except (ValueError, RecursionError):
            row = _object(line)
            return decoder.type(*(row.get(name, absent) for name in names))

    try:
        rows = list(map(decoder.decode, texts))
    except (ValueError, RecursionError):
        rows = list(map(decode, texts))
    found = {name: list(map(attrgetter(f"field{number}"), rows)) for number, name in enumerate(names)}
    return {path: _values_at(path, {key: found[key] for key in own}, absent) for path, own in keys.items()}


def _values_at(path: str, found: _Values, absent: Any) -> list[Any]:
    values = found.pop(path)
    for key, objects in found.items():
        rest = path[len(key) + 1 :]
        values = [
            value_at(each, rest, absent) if value is absent else value
            for value, each in zip(values, objects, strict=True)
        ]
    return values


@cache
def _decoder(names: tuple[str, ...], absent: Any) -> Any:
    keys = {f"field{number}": name for number, name in enumerate(names)}
    return msgspec.json.Decoder(msgspec.defstruct("Row", [(key, Any, absent) for key in keys], rename=keys, gc=False))


def _object(line: bytes) -> dict[str, Any]:
    """Parse a line. A broken one has no fields, and is rejected where its text is read."""
    try:
        row = parse(line)
    except (ValueError, RecursionError):
        return {}
    return row if isinstance(row, dict) else {}


def _array(values: Sequence[Any]) -> pa.Array:
    """Make an array of the values' own type. If they have no common type, they are kept as JSON text."""
    try:
        array = pa.array(values)
    except _NO_ARRAY:
        return _texts(values)
    # Among floats, Arrow would take true for 1.0.
    return _texts(values) if pa.types.is_floating(array.type) and bool in map(type, values) else array


def _texts(values: Sequence[Any]) -> pa.Array:
    try:
        return pa.array(values, pa.string())
    except _NO_ARRAY:
        return pa.array(list(map(as_text, values)), pa.string())
