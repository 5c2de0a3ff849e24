"""A batch's conversations as flat arrays of roles and contents, for the rows that are nothing more."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardsmith.batch import Flags, Offsets, offsets_of
from shardsmith.chat.messages import SHAREGPT_ROLES, Conversation, Refused, conversation_of, is_role

_TEXT = (pa.string(), pa.large_string(), pa.string_view())


@dataclass(frozen=True)
class Table:
    """Row `i` has the messages from `offsets[i]` to `offsets[i + 1]`. Only `plain` rows are described in full."""

    offsets: Offsets
    roles: pa.DictionaryArray
    contents: pa.Array
    untrained: Flags
    plain: Flags
    conversation: Callable[[int], Conversation]
    """Any row, as it is. Raises `Refused`."""


def table_of(rows: pa.Array, keeps_parts: bool, is_read: Callable[[str], bool]) -> Table:
    """`rows` are structs or JSON objects. `is_read` says whether the template may look at a message's field."""

    found = _from_columns(rows, is_read) if pa.types.is_struct(rows.type) else None
    return Table(*(found or _from_objects(rows, keeps_parts, is_read)), partial(conversation_at, rows, keeps_parts))


def conversation_at(rows: pa.Array, keeps_parts: bool, row: int) -> Conversation:
    try:
        value = rows[row].as_py()
        return conversation_of(
            _decode(value) if isinstance(value, bytes) else _from_arrow(value, rows.type), keeps_parts
        )
    except UnicodeDecodeError as error:
        raise Refused("invalid_utf8", f"byte 0x{error.object[error.start]:02X}: {error.reason}") from None
    except RecursionError:
        raise Refused("invalid_messages", "nested too deeply") from None


_decode = msgspec.json.Decoder().decode
_Arrays = tuple[Offsets, pa.DictionaryArray, pa.Array, Flags, Flags]


def _from_arrow(value: Any, kind: pa.DataType) -> Any:
    """A struct gives every row the keys of all rows. The nulls that fill them were not in the conversation."""
    if value is None:
        return None
    if isinstance(kind, pa.JsonType):
        try:
            return _decode(value)
        except ValueError:
            return value
    if isinstance(kind, pa.StructType):
        return {f.name: _from_arrow(value[f.name], f.type) for f in kind if value[f.name] is not None}
    if isinstance(kind, pa.MapType):
        return {key: _from_arrow(item, kind.item_type) for key, item in value}
    if isinstance(value, list):
        return [_from_arrow(item, kind.value_type) for item in value]
    # A template can call the methods of whatever it is given.
    return value if isinstance(value, str | int | float) else value.decode() if isinstance(value, bytes) else str(value)


def _from_columns(rows: pa.Array, is_read: Callable[[str], bool]) -> _Arrays | None:
    """Without a Python object for each message. None if the columns are of another layout."""
    columns = dict(zip(rows.type.names, rows.flatten(), strict=True))
    lists = columns.pop("messages") if "messages" in columns else _as_messages(columns)
    if lists is None or not isinstance(lists.type, pa.ListType | pa.LargeListType):
        return None
    if not pa.types.is_struct((messages := lists.flatten()).type):
        return None
    fields = dict(zip(messages.type.names, messages.flatten(), strict=True))
    names = ("role", "content") if "role" in fields else ("from", "value")
    if any(name not in fields or fields[name].type not in _TEXT for name in names):
        return None
    # These change a row in ways that only `conversation_of` knows.
    if any(values.null_count < len(values) for values in (*columns.values(), fields.get("weight", pa.nulls(0)))):
        return None
    speakers, contents = (fields.pop(name).cast(pa.large_string()) for name in names)
    try:
        pa.chunked_array([speakers, contents]).validate(full=True)
    except pa.ArrowInvalid:
        return None
    roles = speakers.fill_null("").dictionary_encode()
    known = [_role(name, names[0]) for name in roles.dictionary.to_pylist()]
    odd = np.array([not role for role in known], bool)[roles.indices.to_numpy()] | np.array(contents.is_null())
    for name, values in fields.items():
        if is_read(name):
            odd |= np.array(values.is_valid())
    offsets = offsets_of(pc.list_value_length(lists).fill_null(0).to_numpy())
    plain = (np.diff(offsets) > 0) & (np.diff(offsets_of(odd)[offsets]) == 0)
    roles = pa.DictionaryArray.from_arrays(roles.indices, pa.array(known, pa.string()))
    return offsets, roles, contents.fill_null(""), np.zeros(len(odd), bool), plain


def _as_messages(columns: dict[str, pa.Array]) -> pa.Array | None:
    """Take a `prompt` and a `completion` that are both text out of the columns, as lists of two messages."""
    if any(columns[name].type not in _TEXT for name in ("prompt", "completion")):
        return None
    both = pa.concat_arrays([columns.pop(name).cast(pa.large_string()) for name in ("prompt", "completion")])
    order = np.arange(len(both)).reshape(2, -1).T.ravel()
    roles = pa.array(["user", "assistant"]).take(np.arange(len(both)) % 2)
    messages = pa.StructArray.from_arrays([roles, both.take(order)], ["role", "content"])
    return pa.LargeListArray.from_arrays(np.arange(0, len(both) + 1, 2), messages)


def _role(name: str, field: str) -> str:
    """Empty for one that only `conversation_of` can judge."""
    if field == "role":
        return name if is_role(name) else ""
    return "" if name.lower() == "function_call" else SHAREGPT_ROLES.get(name.lower(), "")


def _from_objects(rows: pa.Array, keeps_parts: bool, is_read: Callable[[str], bool]) -> _Arrays:
    roles: list[str] = []
    contents: list[str] = []
    untrained: list[int] = []
    counts = np.zeros(len(rows), np.int64)
    is_struct = pa.types.is_struct(rows.type)
    for row, scalar in enumerate(rows if is_struct else rows.to_pylist()):
        try:
            value = _from_arrow(scalar.as_py(), rows.type) if is_struct else _decode(scalar)
            conversation = conversation_of(value, keeps_parts)
        except (Refused, UnicodeDecodeError, RecursionError):
            continue
        messages = conversation.messages
        if not conversation.tools and all(_is_plain(message, is_read) for message in messages):
            untrained += [len(roles) + at for at in conversation.untrained]
            roles += [message["role"] for message in messages]
            contents += [message["content"] for message in messages]
            counts[row] = len(messages)
    flags = np.zeros(len(roles), bool)
    flags[untrained] = True
    texts = pa.array(contents, pa.large_string())
    return offsets_of(counts), pa.array(roles, pa.string()).dictionary_encode(), texts, flags, counts > 0


def _is_plain(message: dict[str, Any], is_read: Callable[[str], bool]) -> bool:
    if not isinstance(message.get("content"), str):
        return False
    return len(message) == 2 or not any(is_read(key) for key in message if key not in ("role", "content"))
