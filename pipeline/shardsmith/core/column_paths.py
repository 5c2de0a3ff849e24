"""Dotted paths, such as `meta.language`, which name a field inside a column of structs or a JSON object.

A column whose own name holds a dot wins over a path that is spelled the same.
"""

from collections.abc import Collection, Iterator
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc


def root_of(path: str, names: Collection[str]) -> str | None:
    """Return the name that the path starts with: `meta` for `meta.language`. The longest such name wins."""
    while path not in names:
        path, dot, _ = path.rpartition(".")
        if not dot:
            return None
    return path


def type_at(fields: pa.Schema | pa.StructType, path: str) -> pa.DataType | None:
    """Return the type of the values at this path, or None if there are none."""
    kinds = {field.name: field.type for field in fields}
    root = root_of(path, kinds)
    if root is None:
        return None
    if root == path:
        return kinds[root]
    if pa.types.is_struct(kinds[root]):
        return type_at(kinds[root], path[len(root) + 1 :])
    if _has_text_keys(kinds[root]):
        return kinds[root].item_type
    return None


def column_at(table: pa.RecordBatch | pa.Table, path: str) -> pa.Array:
    """Return the values at a path that `type_at` finds. They are null wherever a struct above them is null."""
    root = root_of(path, table.schema.names)
    assert root is not None
    values = table[root]
    while root != path:
        path = path[len(root) + 1 :]
        if _has_text_keys(values.type):
            return pc.map_lookup(values, pa.scalar(path, values.type.key_type), "last")
        root = root_of(path, [field.name for field in values.type])
        assert root is not None
        values = pc.struct_field(values, [values.type.get_field_index(root)])
    return values


def value_at(row: Any, path: str, absent: Any = None) -> Any:
    """Return the value at this path of a parsed JSON object."""
    if not isinstance(row, dict):
        return absent
    root = root_of(path, row)
    if root is None:
        return absent
    return row[root] if root == path else value_at(row[root], path[len(root) + 1 :], absent)


def all_paths(fields: pa.Schema | pa.StructType) -> Iterator[str]:
    """Yield the name of each column, and the path of each field inside it."""
    for field in fields:
        yield field.name
        if pa.types.is_struct(field.type):
            yield from (f"{field.name}.{path}" for path in all_paths(field.type))


def _has_text_keys(kind: pa.DataType) -> bool:
    return bool(pa.types.is_map(kind) and kind.key_type in (pa.string(), pa.large_string()))
