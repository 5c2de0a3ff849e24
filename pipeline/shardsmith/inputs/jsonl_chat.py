"""Lines of JSON that are plain conversations, straight to the columns that Parquet would give."""

import functools
import itertools
from collections.abc import Iterable
from operator import attrgetter
from typing import Any

import msgspec
import pyarrow as pa

from shardsmith.batch import offsets_of
from shardsmith.inputs.columns import PAIR


@functools.cache
def _decoder(parts: tuple[tuple[str, str], ...], id: str, speaker: str, said: str) -> Any:
    message = msgspec.defstruct(
        "Message",
        [("role", str), ("content", str)],
        rename={"role": speaker, "content": said},
        forbid_unknown_fields=True,
        gc=False,
    )
    kinds: dict[str, Any] = {"messages": list[message], **dict.fromkeys(PAIR, str)}  # type: ignore[valid-type]
    # Any other part makes a row more than plain.
    fields: list[Any] = [(part, kinds[part]) if part in kinds else (part, None, None) for part, _ in parts]
    return msgspec.json.Decoder(
        msgspec.defstruct("Row", [*fields, ("id", Any, None)], rename={**dict(parts), "id": id}, gc=False)
    )


def plain_conversations(lines: list[bytes], parts: dict[str, str], id: str) -> tuple[pa.Array, list[Any]] | None:
    """The `chat` column and the ids; or None, unless every line is one."""
    for names in ("role", "content"), ("from", "value"):
        try:
            rows = list(map(_decoder(tuple(parts.items()), id, *names).decode, lines))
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
