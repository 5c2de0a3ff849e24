"""The metadata columns of JSON Lines. They are parsed apart from the text, whose fast routes stay as they are."""

import io
from collections.abc import Sequence
from functools import cache
from typing import Any

import msgspec
import pyarrow as pa

from shardsmith.core.metadata import common_type
from shardsmith.sources.jsonl_lines import LONG_LINE_BYTES, Lines, as_text, batches, parse

_SAMPLE_STEP = 1 << 20


def infer_schema(file: io.BufferedReader, names: Sequence[str], sample_bytes: int) -> pa.Schema:
    """Find the types of these fields in the first lines. Other fields of the first line are listed as nulls."""
    kinds: dict[str, pa.DataType] = {}
    for lines in batches(file, LONG_LINE_BYTES, _SAMPLE_STEP, outline=True):
        kinds = kinds or dict.fromkeys(map(as_text, _object(lines.values[0].as_py())), pa.null())  # type: ignore[arg-type]
        for name, values in _fields(lines, tuple(names), msgspec.UNSET).items():
            if present := [value for value in values if value is not msgspec.UNSET]:
                kinds[name] = common_type(kinds.get(name, pa.null()), _array(present).type) or pa.string()
        if (sample_bytes := sample_bytes - lines.values.nbytes) <= 0:
            break
    return pa.schema(kinds)


def with_metadata(batch: pa.RecordBatch, lines: Lines, schema: pa.Schema) -> pa.RecordBatch:
    for field, values in zip(schema, _fields(lines, tuple(schema.names), None).values(), strict=True):
        batch = batch.append_column(field.name, _texts(values) if field.type == pa.string() else _array(values))
    return batch


def _fields(lines: Lines, names: tuple[str, ...], absent: Any) -> dict[str, tuple[Any, ...]]:
    if not names:
        return {}
    decode = _decoder(names, absent).decode

    def values_of(line: bytes) -> tuple[Any, ...]:
        try:
            return msgspec.structs.astuple(decode(line))
        except (ValueError, RecursionError):
            row = _object(line)
            return tuple(row.get(name, absent) for name in names)

    return dict(zip(names, zip(*map(values_of, lines.values.to_pylist()), strict=True), strict=True))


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
        return pa.array(values)
    except (pa.ArrowException, OverflowError, UnicodeEncodeError):
        return _texts(values)


def _texts(values: Sequence[Any]) -> pa.Array:
    return pa.array(list(map(as_text, values)), pa.string())
