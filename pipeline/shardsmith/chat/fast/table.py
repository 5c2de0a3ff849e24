"""A batch's conversations as flat arrays of roles and contents, for the rows that are nothing more."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardsmith.chat.messages import (
    OWN_KEYS,
    SHAREGPT_ROLES,
    Conversation,
    Forms,
    Rejected,
    conversation_of,
    is_role,
)
from shardsmith.core.batch import Flags, Offsets, offsets_of

_BASIC_KEYS = frozenset(["role", "content"])
# Converting one row alone costs about as much as this many rows of a batch.
_FEW = 20
_TEXT = (pa.string(), pa.large_string(), pa.string_view())


@dataclass(frozen=True)
class Table:
    """Row `i` has the messages from `offsets[i]` to `offsets[i + 1]`. Only `plain` rows are described in full."""

    offsets: Offsets
    roles: pa.DictionaryArray
    contents: pa.Array
    untrained: Flags
    plain: Flags
    keys: "_Keys"
    conversations: Callable[[list[int]], list[Conversation | Rejected]]
    """Return any rows as they are, or why each is no conversation."""


_Keys = dict[tuple[str, str], Any]
"""Each role and further key of a message, with the rows that have such a message."""
_Arrays = tuple[Offsets, pa.DictionaryArray, pa.Array, Flags, Flags, _Keys]
_decode = msgspec.json.Decoder().decode


def table_of(rows: pa.Array, forms: Forms, matters: Callable[[str], bool]) -> Table:
    """`rows` are structs or JSON objects. `matters` says whether a message's key may change what becomes of it."""
    if pa.types.is_struct(rows.type) and (found := _from_columns(rows, matters)):
        return Table(*found, partial(_some, rows, forms))
    conversations = conversations_in(rows, forms)
    return Table(*_from_objects(conversations, matters), lambda numbers: [conversations[row] for row in numbers])


def _some(rows: pa.Array, forms: Forms, numbers: list[int]) -> list[Conversation | Rejected]:
    # Arrow cannot take rows from every type of column, but it can slice them all.
    if len(numbers) * _FEW < len(rows):
        return [conversations_in(rows[row : row + 1], forms)[0] for row in numbers]
    conversations = conversations_in(rows, forms)
    return [conversations[row] for row in numbers]


def conversations_in(rows: pa.Array, forms: Forms) -> list[Conversation | Rejected]:
    try:
        values = _python_values(rows) if pa.types.is_struct(rows.type) else rows.to_pylist()
    except UnicodeDecodeError as error:
        if len(rows) == 1:
            return [_not_utf8(error)]
        return conversations_in(rows[: len(rows) // 2], forms) + conversations_in(rows[len(rows) // 2 :], forms)
    conversations: list[Conversation | Rejected] = []
    for value in values:
        try:
            conversations.append(conversation_of(_decode(value) if isinstance(value, bytes) else value or {}, forms))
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
    else:
        return _leaves(values)
    if values.null_count:
        return [item if is_valid else None for item, is_valid in zip(items, values.is_valid().to_pylist(), strict=True)]
    return items


def _leaves(values: pa.Array) -> list[Any]:
    if values.type in _TEXT or pa.types.is_integer(values.type):
        return list(values.to_pylist())
    # A template can call the methods of whatever it is given.
    return [
        value
        if isinstance(value, str | int | float | None)
        else value.decode()
        if isinstance(value, bytes)
        else str(value)
        for value in values.to_pylist()
    ]


def _from_json(text: str | None) -> Any:
    try:
        return text and _decode(text)
    except (ValueError, RecursionError):
        return text


def _from_columns(rows: pa.Array, matters: Callable[[str], bool]) -> _Arrays | None:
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
    if any(
        values.null_count < len(values) for name, values in (columns | fields).items() if name in {*columns, *OWN_KEYS}
    ):
        return None
    speakers, contents = (fields.pop(name).cast(pa.large_string()) for name in names)
    try:
        pa.chunked_array([speakers, contents]).validate(full=True)
    except pa.ArrowInvalid:
        return None
    roles = speakers.fill_null("").dictionary_encode()
    known = [_role(name, names[0]) for name in roles.dictionary.to_pylist()]
    odd = np.array([not role for role in known], bool)[roles.indices.to_numpy()] | np.array(contents.is_null())
    offsets = offsets_of(pc.list_value_length(lists).fill_null(0).to_numpy())
    keys: _Keys = {}
    for name, values in fields.items():
        is_given = np.array(values.is_valid())
        if matters(name):
            odd |= is_given
        for number, role in enumerate(known):
            if len(holders := np.flatnonzero(is_given & (roles.indices.to_numpy() == number))):
                keys[role, name] = offsets.searchsorted(holders, "right") - 1
    plain = (np.diff(offsets) > 0) & (np.diff(offsets_of(odd)[offsets]) == 0)
    roles = pa.DictionaryArray.from_arrays(roles.indices, pa.array(known, pa.string()))
    return offsets, roles, contents.fill_null(""), np.zeros(len(odd), bool), plain, keys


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


def _from_objects(conversations: Sequence[Conversation | Rejected], matters: Callable[[str], bool]) -> _Arrays:
    roles: list[str] = []
    contents: list[str] = []
    untrained: list[int] = []
    counts = np.zeros(len(conversations), np.int64)
    keys: _Keys = defaultdict(list)
    for row, conversation in enumerate(conversations):
        if isinstance(conversation, Rejected):
            continue
        messages, is_plain = conversation.messages, not (conversation.tools or conversation.variables)
        for message in messages:
            is_plain = is_plain and isinstance(message.get("content"), str)
            for key in message.keys() - _BASIC_KEYS if len(message) != 2 else ():
                is_plain = is_plain and not matters(key)
                if key not in OWN_KEYS:
                    keys[message["role"], key].append(row)
        if is_plain:
            untrained += [len(roles) + at for at in conversation.untrained]
            roles += [message["role"] for message in messages]
            contents += [message["content"] for message in messages]
            counts[row] = len(messages)
    flags = np.zeros(len(roles), bool)
    flags[untrained] = True
    texts = pa.array(contents, pa.large_string())
    return offsets_of(counts), pa.array(roles, pa.string()).dictionary_encode(), texts, flags, counts > 0, keys
