"""Conversations in JSON Lines. Plain ones go straight to the columns that Parquet would give."""

import functools
import itertools
from collections.abc import Iterable
from operator import attrgetter
from typing import Any, Literal

import msgspec
import pyarrow as pa

from shardsmith.core.batch import offsets_of
from shardsmith.sources.columns import OPTIONAL_PARTS, PAIR, Columns
from shardsmith.sources.selecting import PROMPT_SEPARATOR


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
