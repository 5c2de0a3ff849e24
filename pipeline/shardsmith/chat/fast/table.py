"""Lay out a batch's conversations as flat arrays of roles and contents, for the vectorized renderer."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardsmith.chat.messages import OWN_KEYS, SHAREGPT_ROLES, Conversation, Forms, Rejected, is_role
from shardsmith.chat.rows import TEXT_TYPES, parse_rows
from shardsmith.core.batch import Flags, Offsets, offsets_of

_BASIC_KEYS = frozenset(["role", "content"])
# Converting one row alone costs about as much as this many rows of a batch.
_FEW = 20


@dataclass(frozen=True)
class MessageTable:
    """Row `i` has the messages from `offsets[i]` to `offsets[i + 1]`. Only `plain` rows are described in full."""

    offsets: Offsets
    roles: pa.DictionaryArray
    contents: pa.Array
    untrained: Flags
    plain: Flags
    keys: "_Keys"
    conversations: Callable[[list[int]], list[Conversation | Rejected]]
    """Parses the rows with these numbers, whether plain or not."""


_Keys = dict[tuple[str, str], Any]
"""Each role and further key of a message, with the rows that have such a message."""
_Arrays = tuple[Offsets, pa.DictionaryArray, pa.Array, Flags, Flags, _Keys]


def build_table(rows: pa.Array, forms: Forms, matters: Callable[[str], bool]) -> MessageTable:
    """Lay out structs or JSON objects. `matters` says whether a message's key may affect its rendering or mask."""
    if pa.types.is_struct(rows.type) and (found := _from_columns(rows, matters)):
        return MessageTable(*found, partial(_parse_some, rows, forms))
    conversations = parse_rows(rows, forms)
    return MessageTable(*_from_objects(conversations, matters), lambda numbers: [conversations[row] for row in numbers])


def _parse_some(rows: pa.Array, forms: Forms, numbers: list[int]) -> list[Conversation | Rejected]:
    # Arrow cannot take rows from every type of column, but it can slice them all.
    if len(numbers) * _FEW < len(rows):
        return [parse_rows(rows[row : row + 1], forms)[0] for row in numbers]
    conversations = parse_rows(rows, forms)
    return [conversations[row] for row in numbers]


def _from_columns(rows: pa.Array, matters: Callable[[str], bool]) -> _Arrays | None:
    """Build the arrays without a Python object for each message. Return None for columns of another layout."""
    columns = dict(zip(rows.type.names, rows.flatten(), strict=True))
    lists = columns.pop("messages") if "messages" in columns else _as_messages(columns)
    if lists is None or not isinstance(lists.type, pa.ListType | pa.LargeListType):
        return None
    if not pa.types.is_struct((messages := lists.flatten()).type):
        return None
    fields = dict(zip(messages.type.names, messages.flatten(), strict=True))
    names = ("role", "content") if "role" in fields else ("from", "value")
    if any(name not in fields or fields[name].type not in TEXT_TYPES for name in names):
        return None
    # Other columns, and keys such as `tool_calls`, change a row in ways that only `parse_row` knows.
    others = [values for name, values in (columns | fields).items() if name in columns or name in OWN_KEYS]
    if any(values.null_count < len(values) for values in others):
        return None
    speakers, contents = (fields.pop(name).cast(pa.large_string()) for name in names)
    try:
        pa.chunked_array([speakers, contents]).validate(full=True)
    except pa.ArrowInvalid:
        return None
    roles = speakers.fill_null("").dictionary_encode()
    known = [_canonical_role(name, names[0]) for name in roles.dictionary.to_pylist()]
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
    if any(columns[name].type not in TEXT_TYPES for name in ("prompt", "completion")):
        return None
    both = pa.concat_arrays([columns.pop(name).cast(pa.large_string()) for name in ("prompt", "completion")])
    order = np.arange(len(both)).reshape(2, -1).T.ravel()
    roles = pa.array(["user", "assistant"]).take(np.arange(len(both)) % 2)
    messages = pa.StructArray.from_arrays([roles, both.take(order)], ["role", "content"])
    return pa.LargeListArray.from_arrays(np.arange(0, len(both) + 1, 2), messages)


def _canonical_role(name: str, field: str) -> str:
    """Return a speaker's role, or an empty text if only `parse_row` can judge it."""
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
