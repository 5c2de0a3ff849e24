"""JSON Lines input, plain or compressed. A blank line is no row; a broken line is one rejected row."""

import array
import io
import itertools
import json
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import msgspec
import numpy as np
import pyarrow as pa

from shardsmith.batch import ENDS, STARTS, offsets_of
from shardsmith.errors import DataError
from shardsmith.inputs.columns import Columns, choose_columns
from shardsmith.inputs.jsonl_chat import plain_conversations
from shardsmith.inputs.layout import BATCH_BYTES, Part, Rows, Wanted
from shardsmith.rules.columns import PER_TOKEN

_CODECS = {b"\x1f\x8b": "gzip", b"\x28\xb5\x2f\xfd": "zstd", b"\x50\x2a\x4d\x18": "zstd"}
_JSON_ARRAY = re.compile(r"\s*\[\s*(\{|$)")
_PROBE_ROWS = 100
_PROBE_CHARS = 1 << 28
# JSON may spend six characters on one byte of text, and a line holds other fields too.
_ESCAPED = 6
_OTHER_FIELDS = 16 << 20
_MISSING = object()
# One file may hold both layouts.
_PAIR = {"prompt": "prompt", "completion": "completion"}
_SCHEMA = pa.schema({"text": pa.large_binary(), "id": pa.string(), "reason": pa.string(), "detail": pa.string()})


class _Line(NamedTuple):
    number: int
    text: str
    whole: bool


def _lines(file: io.BufferedReader, limit: int) -> Iterator[_Line]:
    head = file.peek(4)
    codec = next((codec for magic, codec in _CODECS.items() if head.startswith(magic)), None)
    stream = pa.CompressedInputStream(file, codec) if codec else file
    text = io.TextIOWrapper(io.BufferedReader(stream, 1 << 16), encoding="utf-8-sig", errors="surrogateescape")
    for number in itertools.count(1):
        line = rest = text.readline(limit)
        if not line:
            return
        whole = len(line) < limit or line.endswith("\n")
        while not whole and rest and not rest.endswith("\n"):
            rest = text.readline(BATCH_BYTES)
        if not whole or not line.isspace():
            yield _Line(number, line, whole)


def _parse(line: str) -> Any:
    try:
        return msgspec.json.decode(line)
    except (ValueError, RecursionError):
        # The fast parser is strict. A NaN in another field, a raw tab, or the BOM of a file
        # that was appended to another is no reason to lose a document.
        return json.loads(line.lstrip("\ufeff"), strict=False)


def probe(file: io.BufferedReader, wanted: Wanted) -> tuple[Columns, list[Part]]:
    whole = Part(file.seek(0, io.SEEK_END))
    file.seek(0)
    names: dict[str, bool] = {}
    first = None
    for line in itertools.islice(_lines(file, _PROBE_CHARS), _PROBE_ROWS):
        first = first or line.text
        if "\0" in first[:4] or _JSON_ARRAY.match(first):
            break
        try:
            row = _parse(line.text)
        except (ValueError, RecursionError):
            if first.strip() == "{":
                break
        else:
            fields = row if isinstance(row, dict) else {}
            names |= {name: names.get(name) or isinstance(value, list) for name, value in fields.items()}
        if wanted.text_column in names and "id" in names and not wanted.tokens:
            break
    if first and not names:
        raise DataError(_not_json_lines(first))
    if not first:
        return Columns(None, None, "input_ids") if wanted.tokens else Columns(wanted.text_column or "text", None), [
            whole
        ]
    columns = choose_columns(names, wanted)
    if columns.ids:
        others = tuple(name for name in columns.others if names[name])
        unused = tuple(name for name, is_list in names.items() if is_list and name not in (columns.ids, *others))
        columns = replace(columns, others=others, unused=unused)
    if columns.chat:
        columns = replace(columns, chat=columns.chat | {"system": "system", "tools": "tools"})
    # An id may first appear on any line.
    return replace(columns, id=columns.id or "id"), [whole]


def _not_json_lines(first: str) -> str:
    if first.startswith(("\udcff\udcfe", "\udcfe\udcff", "{\0", "\0{")):
        return "it is UTF-16 or UTF-32, and JSON Lines must be UTF-8. Save it as UTF-8."
    if first.lstrip().startswith("[") or first.strip() == "{":
        return "it is JSON, but not one object on each line. Convert it to JSON Lines, or leave it out."
    if first.startswith("version https://git-lfs"):
        return "it is a Git LFS pointer, not the data. Run `git lfs pull`."
    return "it is not Parquet, Arrow or JSON Lines (plain, gzip or zstd). Convert it, or leave it out."


def read(file: io.BufferedReader, columns: Columns, part: Part, max_bytes: int) -> Rows:
    lines = []
    size = 0
    for line in _lines(file, _ESCAPED * max_bytes + _OTHER_FIELDS):
        lines.append(line)
        size += len(line.text)
        if size >= BATCH_BYTES:
            yield _batch(lines, columns), file.tell() / part.size
            lines, size = [], 0
    if lines:
        yield _batch(lines, columns), 1.0


class _Row(NamedTuple):
    text: bytes | None
    id: str | None
    reason: str | None = None
    detail: str | None = None
    tokens: dict[str, Any] | None = None
    chat: bytes | None = None


def _row(line: _Line, columns: Columns) -> _Row:
    if not line.whole:
        return _fault(line, None, "too_large", f"over {len(line.text):,} characters (--max-document-bytes)")
    try:
        row = _parse(line.text)
    except json.JSONDecodeError as error:
        return _fault(line, None, "invalid_json", f"{error.msg.removesuffix(' at')} at column {error.pos + 1}")
    except (ValueError, RecursionError):
        return _fault(line, None, "invalid_json", "nested too deeply, or a number with too many digits")
    if not isinstance(row, dict):
        return _fault(line, None, "invalid_json", "not a JSON object")
    text, id = row.get(columns.text, None if columns.ids or columns.chat else _MISSING), _as_text(row.get(columns.id))
    if text is not None and not isinstance(text, str):
        return _fault(line, id, "missing_text", f"no string in the field {columns.text!r}")
    try:
        chat = (
            msgspec.json.encode({part: row.get(name) for part, name in (_PAIR | columns.chat).items()})
            if columns.chat
            else None
        )
        tokens = _tokens(row, columns.ids) if columns.ids else None
        return _Row(None if text is None else text.encode(), id, None, None, tokens, chat)
    except UnicodeEncodeError as error:
        return _fault(line, id, "invalid_utf8", f"a stray byte or lone surrogate at character {error.start:,}")
    except OverflowError:
        return _fault(line, id, "id_out_of_range", "a number that does not fit in 64 bits")
    except TypeError as error:
        return _fault(line, id, "invalid_ids", f"no list of integers in the field {error}")


def _tokens(row: dict[str, Any], ids: str) -> dict[str, Any]:
    """A mask may first appear on any line. One number under its name is a class label, and no mask."""
    fields = {"input_ids": ids} | {name: name for name in PER_TOKEN if isinstance(row.get(name), list)}
    values: dict[str, Any] = {name: row[name] for name in (STARTS, ENDS) if isinstance(row.get(name), bool)}
    for name, field in fields.items():
        try:
            if (items := row.get(field, _MISSING)) is not None:
                # Unlike NumPy, this refuses 1.5 and "1".
                values[name] = array.array("q", items if _is_numbers(items, name) else [None])
        except TypeError:
            raise TypeError(repr(field)) from None
    return values


def _is_numbers(items: Any, name: str) -> bool:
    return isinstance(items, list) and not (name == "input_ids" and items and isinstance(items[0], bool))


def _fault(line: _Line, id: str | None, reason: str, detail: str) -> _Row:
    return _Row(line.text[:200].rstrip().encode(errors="replace"), id, reason, f"line {line.number}: {detail}")


def _as_text(id: Any) -> str | None:
    if id is None or (isinstance(id, str) and id.isascii()):
        return id
    return (id if isinstance(id, str) else json.dumps(id)).encode(errors="backslashreplace").decode()


def _batch(lines: list[_Line], columns: Columns) -> pa.RecordBatch:
    if columns.needs_template and (
        plain := plain_conversations([line.text for line in lines], columns.chat, columns.id or "id")
    ):
        ids = list(map(_as_text, plain[1])) if any(id is not None for id in plain[1]) else None
        return pa.record_batch({"chat": plain[0]} | ({"id": pa.array(ids, pa.string())} if ids else {}))
    *fields, tokens, chats = zip(*(_row(line, columns) for line in lines), strict=True)
    batch = pa.record_batch(fields, schema=_SCHEMA)
    if columns.chat:
        batch = batch.append_column("chat", pa.array(chats, pa.large_binary()))
    if columns.ids:
        for name in sorted({"input_ids", *(name for values in tokens for name in values or ())}):
            column = [values and values.get(name) for values in tokens]
            batch = batch.append_column(name, _flags(column) if name in (STARTS, ENDS) else _lists(column))
    return batch.drop_columns(["id"]) if batch["id"].null_count == len(batch) else batch


def _flags(values: list[Any]) -> pa.Array:
    return pa.array([value is not False for value in values])


def _lists(values: list[Any]) -> pa.Array:
    flat = np.frombuffer(b"".join(filter(None, values)), np.int64)
    missing = pa.array([not isinstance(items, array.array) for items in values])
    return pa.LargeListArray.from_arrays(offsets_of([len(items or ()) for items in values]), flat, mask=missing)
