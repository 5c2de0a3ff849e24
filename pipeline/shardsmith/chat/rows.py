"""Parse an Arrow column of structs or JSON objects into conversations."""

import itertools
from typing import Any

import msgspec
import pyarrow as pa
import pyarrow.compute as pc

from shardsmith.chat.messages import Conversation, Forms, Rejected, parse_row
from shardsmith.core.batch import offsets_of

TEXT_TYPES = (pa.string(), pa.large_string(), pa.string_view())
_decode = msgspec.json.Decoder().decode


def parse_rows(rows: pa.Array, forms: Forms) -> list[Conversation | Rejected]:
    try:
        values = _python_values(rows) if pa.types.is_struct(rows.type) else rows.to_pylist()
    except UnicodeDecodeError as error:
        if len(rows) == 1:
            return [_not_utf8(error)]
        return parse_rows(rows[: len(rows) // 2], forms) + parse_rows(rows[len(rows) // 2 :], forms)
    conversations: list[Conversation | Rejected] = []
    for value in values:
        try:
            conversations.append(parse_row(_decode(value) if isinstance(value, bytes) else value or {}, forms))
        except Rejected as error:
            conversations.append(error.with_traceback(None))
        except UnicodeDecodeError as error:
            conversations.append(_not_utf8(error))
        except RecursionError:
            conversations.append(Rejected("invalid_messages", "nested too deeply"))
    return conversations


def _not_utf8(error: UnicodeDecodeError) -> Rejected:
    return Rejected("invalid_utf8", f"byte 0x{error.object[error.start]:02X}: {error.reason}")


def _python_values(values: pa.Array) -> list[Any]:
    """Convert a column at a time, which is several times faster than Arrow's own conversion of nested rows.

    A struct gives every row the keys of all rows. The nulls that fill them were not in the conversation.
    """
    kind = values.type
    if values.null_count == len(values):
        return [None] * len(values)
    if isinstance(kind, pa.JsonType):
        return list(map(_from_json, values.storage.to_pylist()))
    items: list[Any]
    if isinstance(kind, pa.StructType):
        items = [{} for _ in range(len(values))]
        for name, column in zip(kind.names, values.flatten(), strict=True):
            for item, value in zip(items, _python_values(column), strict=True):
                if value is not None:
                    item[name] = value
    elif isinstance(kind, pa.MapType):
        pairs = values.cast(pa.list_(pa.struct([kind.key_field.with_name("key"), kind.item_field.with_name("value")])))
        items = [{str(pair["key"]): pair.get("value") for pair in row or ()} for row in _python_values(pairs)]
    elif pa.types.is_nested(kind) and hasattr(kind, "value_type"):
        flat, ends = _python_values(values.flatten()), offsets_of(pc.list_value_length(values).fill_null(0).to_numpy())
        items = [flat[start:end] for start, end in itertools.pairwise(ends.tolist())]
    elif kind in TEXT_TYPES or pa.types.is_integer(kind):
        return list(values.to_pylist())
    else:
        return list(map(_plain_value, values.to_pylist()))
    if values.null_count:
        return [item if is_valid else None for item, is_valid in zip(items, values.is_valid().to_pylist(), strict=True)]
    return items


def _plain_value(value: Any) -> Any:
    """Turn a date or any other object into text, since a template can call the methods of whatever it is given."""
    if isinstance(value, str | int | float | None):
        return value
    return value.decode() if isinstance(value, bytes) else str(value)


def _from_json(text: str | None) -> Any:
    try:
        return text and _decode(text)
    except (ValueError, RecursionError):
        return text
