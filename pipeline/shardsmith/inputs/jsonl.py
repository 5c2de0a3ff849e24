"""JSON Lines input, plain or compressed. A blank line is no row; a broken line is one rejected row."""

import io
import itertools
import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import msgspec
import pyarrow as pa

from shardsmith.errors import DataError
from shardsmith.inputs.layout import BATCH_BYTES, Columns, Part, Rows, choose_columns

_CODECS = {b"\x1f\x8b": "gzip", b"\x28\xb5\x2f\xfd": "zstd", b"\x50\x2a\x4d\x18": "zstd"}
_JSON_ARRAY = re.compile(r"\s*\[\s*(\{|$)")
_PROBE_ROWS = 100
_PROBE_CHARS = 1 << 28
# JSON may spend six characters on one byte of text, and a line holds other fields too.
_ESCAPED = 6
_OTHER_FIELDS = 16 << 20
_MISSING = object()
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


def probe(file: io.BufferedReader, wanted: str | None, part_bytes: int) -> tuple[Columns, list[Part]]:
    whole = Part(file.seek(0, io.SEEK_END))
    file.seek(0)
    names: dict[str, None] = {}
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
            names |= dict.fromkeys(row) if isinstance(row, dict) else {}
        if (wanted or "text") in names and "id" in names:
            break
    if first and not names:
        raise DataError(_not_json_lines(first))
    columns = choose_columns(names, wanted) if first else Columns(wanted or "text", None)
    # An id may first appear on any line.
    return Columns(columns.text, columns.id or "id"), [whole]


def _not_json_lines(first: str) -> str:
    if first.startswith(("\udcff\udcfe", "\udcfe\udcff", "{\0", "\0{")):
        return "it is UTF-16 or UTF-32, and JSON Lines must be UTF-8. Save it as UTF-8."
    if first.lstrip().startswith("[") or first.strip() == "{":
        return "it is JSON, but not one object on each line. Convert it to JSON Lines, or leave it out."
    if first.startswith("version https://git-lfs"):
        return "it is a Git LFS pointer, not the data. Run `git lfs pull`."
    return "it is not Parquet, Arrow or JSON Lines (plain, gzip or zstd). Convert it, or leave it out."


def read(file: io.BufferedReader, columns: Columns, part: Part, max_bytes: int) -> Rows:
    rows = []
    size = 0
    for line in _lines(file, _ESCAPED * max_bytes + _OTHER_FIELDS):
        rows.append(row := _row(line, columns))
        size += len(row[0] or b"") + 32
        if size >= BATCH_BYTES:
            yield _batch(rows), file.tell() / part.size
            rows, size = [], 0
    if rows:
        yield _batch(rows), 1.0


_Row = tuple[bytes | None, str | None, str | None, str | None]


def _row(line: _Line, columns: Columns) -> _Row:
    """Text, id, and the reason and detail of a fault."""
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
    text, id = row.get(columns.text, _MISSING), _as_text(row.get(columns.id))
    if text is not None and not isinstance(text, str):
        return _fault(line, id, "missing_text", f"no string in the field {columns.text!r}")
    try:
        return None if text is None else text.encode(), id, None, None
    except UnicodeEncodeError as error:
        return _fault(line, id, "invalid_utf8", f"a stray byte or lone surrogate at character {error.start:,}")


def _fault(line: _Line, id: str | None, reason: str, detail: str) -> _Row:
    return line.text[:200].rstrip().encode(errors="replace"), id, reason, f"line {line.number}: {detail}"


def _as_text(id: Any) -> str | None:
    if id is None or (isinstance(id, str) and id.isascii()):
        return id
    return (id if isinstance(id, str) else json.dumps(id)).encode(errors="backslashreplace").decode()


def _batch(rows: list[_Row]) -> pa.RecordBatch:
    batch = pa.record_batch(list(zip(*rows, strict=True)), schema=_SCHEMA)
    return batch.drop_columns(["id"]) if batch["id"].null_count == len(batch) else batch
