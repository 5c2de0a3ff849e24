"""Hive partition keys. A file in `language=en/year=2024/` has the columns `language` and `year`."""

import re
from collections.abc import Iterable
from contextlib import suppress
from urllib.parse import unquote

import pyarrow as pa

from shardsmith.core.reserved_names import input_name

Partition = dict[str, str | None]
"""The value of each key, as the path spells it."""

_KEY_AND_VALUE = re.compile(r"([^=]+)=(.*)", re.DOTALL)
_NULL = "__HIVE_DEFAULT_PARTITION__"
# A value such as `007` would lose its zeros as a number.
_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,17}")


def partition_in(path: str) -> Partition:
    """Return the keys of all folders in a file's path, so that an input may also be one partition of a table."""
    if "=" not in path:
        return {}
    path = path.encode(errors="surrogateescape").decode(errors="replace")
    pairs = filter(None, map(_KEY_AND_VALUE.fullmatch, path.split("/")[:-1]))
    return {unquote(pair[1]): None if pair[2] == _NULL else unquote(pair[2]) for pair in pairs}


def partition_types(partitions: Iterable[Partition]) -> dict[str, pa.DataType]:
    """Find the type in which each key is kept: an integer if all its values are, and otherwise text."""
    is_text: dict[str, bool] = {}
    for partition in partitions:
        for key, value in partition.items():
            is_text[key] = is_text.get(key, False) or not (value is None or _INTEGER.fullmatch(value))
    return {key: pa.string() if text else pa.int64() for key, text in is_text.items()}


def partition_column(value: str | None, count: int, kind: pa.DataType | None = None) -> pa.Array:
    """Repeat a value for each row. It stays text unless it fits `kind`."""
    scalar = pa.scalar(value, pa.string())
    if kind is not None and (value is None or not pa.types.is_integer(kind) or _INTEGER.fullmatch(value)):
        with suppress(pa.ArrowException):
            scalar = scalar.cast(kind)
    return pa.repeat(scalar, count)


def with_partition(rows: pa.RecordBatch, partition: Partition, kept: pa.Schema) -> pa.RecordBatch:
    """Add a column for each key that is kept."""
    for field in kept:
        if (key := input_name(field.name, partition)) in partition:
            others = rows.drop_columns([field.name]) if field.name in rows.schema.names else rows
            rows = others.append_column(field.name, partition_column(partition[key], len(rows), field.type))
    return rows
