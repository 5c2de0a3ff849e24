"""Turn lines of JSON into the columns that a table would give. Plain documents and conversations have fast routes."""

import functools
import itertools
from collections.abc import Iterable
from operator import attrgetter
from typing import Any, Literal

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.json

from shardsmith.core.batch import offsets_of, raw_bytes
from shardsmith.core.metadata import NO_METADATA
from shardsmith.sources.columns import OPTIONAL_PARTS, PAIR, Columns
from shardsmith.sources.selecting import PROMPT_SEPARATOR

NAMED_FIELDS = "named_fields"


def plain_documents(lines: pa.LargeBinaryArray, text: str, id: str, others: pa.Schema = NO_METADATA) -> pa.Table | None:
    """Return the columns `text` and `id`, or None unless every line is one strict JSON object with a text.

    Any `others` come as the struct `NAMED_FIELDS`. Their values must then have just those types.
    """
    data, offsets = raw_bytes(lines)
    # Arrow takes no notice of line ends. But inside an object `}` is never followed by `{`, so each of these
    # lines holds whole objects; and if there are as many objects as lines, each holds one.
    if text == id or np.any(data[offsets[:-1]] != ord("{")) or np.any(data[offsets[1:] - 2] != ord("}")):
        return None
    # Arrow reads ahead in a thread of its own, which could not let go of Python's memory while Python exits.
    owned = pa.allocate_buffer(len(data))
    np.frombuffer(owned, np.uint8)[:] = data
    reading = pyarrow.json.ReadOptions(use_threads=False, block_size=len(data))
    for id_type in pa.string(), pa.int64():
        schema = pa.schema([(text, pa.large_string()), (id, id_type), *others])
        parsing = pyarrow.json.ParseOptions(explicit_schema=schema, unexpected_field_behavior="ignore")
        try:
            rows = pyarrow.json.read_json(pa.BufferReader(owned), reading, parsing)
            rows.select(others.names).validate(full=True)
        except pa.ArrowInvalid:
            continue
        if len(rows) == len(lines) and not rows[text].null_count:
            named = {NAMED_FIELDS: rows.select(others.names).to_struct_array()} if len(others) else {}
            return pa.table({"text": rows[text].cast(pa.large_binary()), "id": rows[id].cast(pa.string()), **named})
        break
    return None


def conversation_json(row: dict[str, Any], columns: Columns) -> bytes:
    """Encode the parts of a row's conversation as one JSON object."""
    # One file may hold both layouts, and an optional part may first appear on any line.
    parts = {part: _plain(row.get(name)) for part, name in (PAIR | columns.chat).items()}
    for part, names in OPTIONAL_PARTS.items():
        if not parts.get(part):
            parts[part] = next((row[name] for name in names if row.get(name) and name not in columns.names), None)
    prompts = [text for text in (parts["prompt"], *(_plain(row.get(name)) for name in columns.more_prompts)) if text]
    if columns.more_prompts and prompts:
        # Anything but text stays a list, which the rules for messages then judge.
        parts["prompt"] = PROMPT_SEPARATOR.join(prompts) if all(isinstance(each, str) for each in prompts) else prompts
    return msgspec.json.encode(parts)


def _plain(value: Any) -> Any:
    """A number, such as the answer to a sum, becomes its text."""
    return str(value) if type(value) in (int, float) else value


@functools.cache
def _decoder(parts: tuple[tuple[str, str], ...], others: tuple[str, ...], id: str, speaker: str, said: str) -> Any:
    message = msgspec.defstruct(
        "Message",
        [("role", str), ("content", str)],
        rename={"role": speaker, "content": said},
        forbid_unknown_fields=True,
        gc=False,
    )
    kinds: dict[str, Any] = {"messages": list[message], **dict.fromkeys(PAIR, str)}  # type: ignore[valid-type]
    fields: list[Any] = [(part, kinds[part]) for part, _ in parts]
    # A value in any of the other fields makes a row more than plain.
    absent = {f"other{number}": name for number, name in enumerate(others)}
    fields += [(name, Literal[""] | None, None) for name in absent]
    rename = {**dict(parts), **absent, "id": id}
    return msgspec.json.Decoder(msgspec.defstruct("Row", [*fields, ("id", Any, None)], rename=rename, gc=False))


def plain_conversations(lines: list[bytes], columns: Columns) -> tuple[pa.Array, list[Any]] | None:
    """Return the `chat` column and the ids, or None unless every line is a plain conversation."""
    parts = {part: name for part, name in columns.chat.items() if part not in OPTIONAL_PARTS}
    id = columns.document_id or "id"
    others = {*columns.names, *itertools.chain(*OPTIONAL_PARTS.values())} - {id, *parts.values()}
    for names in ("role", "content"), ("from", "value"):
        try:
            rows = list(map(_decoder(tuple(parts.items()), tuple(sorted(others)), id, *names).decode, lines))
        except (ValueError, RecursionError):
            continue
        ids = [row.id for row in rows]
        if "messages" not in parts:
            return _structs(rows, PAIR, PAIR), ids
        lists = [row.messages for row in rows]
        messages = _structs(list(itertools.chain.from_iterable(lists)), ("role", "content"), names)
        column = pa.LargeListArray.from_arrays(offsets_of(list(map(len, lists))), messages)
        return pa.StructArray.from_arrays([column], ["messages"]), ids
    return None


def _structs(items: list[Any], fields: Iterable[str], names: Iterable[str]) -> pa.Array:
    return pa.StructArray.from_arrays(
        [pa.array(list(map(attrgetter(each), items)), pa.large_string()) for each in fields], list(names)
    )
