"""JSON Lines and JSON input, plain or compressed. A blank line is no row; a broken line is one rejected row."""

import array
import io
import itertools
import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardsmith.core.batch import offsets_of
from shardsmith.core.column_paths import value_at
from shardsmith.core.columns import ENDS, LINE_BYTES, LINE_ROWS, PER_TOKEN, STARTS
from shardsmith.core.digests import digest
from shardsmith.core.errors import DataError
from shardsmith.core.inherited import READ_FROM
from shardsmith.core.ledger import TYPICAL_ROW_BYTES
from shardsmith.sources.columns import MEDIA_NAMES, TEXT_NAMES, Columns, choose_columns, no_columns, with_named_columns
from shardsmith.sources.jsonl_columns import conversation_json, plain_conversations, plain_documents
from shardsmith.sources.jsonl_lines import LONG_LINE_BYTES, Lines, as_str, as_text, batches, parse
from shardsmith.sources.jsonl_metadata import infer_schema, outline_fields, simple_fields, with_named_fields
from shardsmith.sources.layout import Part, ReadOptions, Rows
from shardsmith.sources.named_columns import required_paths
from shardsmith.sources.partitions import partition_column
from shardsmith.sources.selecting import media_fault, rival_fault
from shardsmith.sources.texts import joined_if_paragraphs, text_bytes

SUFFIXES: tuple[str, ...] = (".jsonl", ".ndjson", ".json")
MAGIC: tuple[bytes, ...] = ()
BUFFER_BYTES = 8 << 20
read_schema = infer_schema

_JSON_ARRAY = re.compile(r"\s*\[\s*(\{|$)")
_PROBE_ROWS = 100
_SKETCH_ROWS = 2
# The driver probes one file after another, and a hundred large documents may be a whole file.
_PROBE_BYTES = 4 << 20
_PROBE_STEP = 16 << 10
# A field that an option names may be rare, and is sought this far.
_SEARCH_BYTES = 16 << 20
# One odd line sends this many down the slow route. With fewer, each call to Arrow would cost more than its lines.
_PLAIN_LINES = 4096
# Arrow's parser starts a thread, which costs more than parsing this much in Python.
_FEW_LINES, _FEW_BYTES = 64, 64 << 10
_EXCERPT_CHARS = 200
# JSON may spend six characters on one byte of text, and a line holds other fields too.
_ESCAPED = 6
_OTHER_FIELDS = 16 << 20
_MISSING = object()
_FAULT = {"reason": pa.string(), "detail": pa.string(), LINE_BYTES: pa.int64(), LINE_ROWS: pa.int64()}
_SCHEMA = pa.schema({"text": pa.large_binary(), "id": pa.string(), **_FAULT})


def _syntax(error: Exception) -> str:
    if isinstance(error, json.JSONDecodeError):
        return f"{error.msg.removesuffix(' at')} at column {error.pos + 1}"
    return "nested too deeply, or a number with too many digits"


def probe(file: io.BufferedReader, options: ReadOptions) -> tuple[Columns, list[Part]]:
    file_bytes = file.seek(0, io.SEEK_END)
    file.seek(0)
    names: dict[str, bool] = {}
    first, fault, size, has_long_rows = "", "", 0, False
    first_rows: list[dict[str, Any]] = []
    lines = itertools.chain.from_iterable(batches(file, LONG_LINE_BYTES, _PROBE_STEP, outline=True))
    for number, line in itertools.islice(lines, _PROBE_ROWS):
        has_long_rows |= len(line) > LONG_LINE_BYTES
        first = first or as_str(line[:_PROBE_STEP])
        if _is_binary(first) or _JSON_ARRAY.match(first):
            break
        try:
            row = parse(line)
        except (ValueError, RecursionError) as error:
            fault = fault or f"line {number}: {_syntax(error)}"
            if first.strip() == "{":
                break
        else:
            fields = row if isinstance(row, dict) else {}
            names |= {name: names.get(name) or isinstance(value, list) for name, value in fields.items()}
            size += len(line) if fields else 0
            first_rows.append(fields)
        is_settled = options.text_column in names and "id" in names and not options.tokens
        if len(first_rows) >= _SKETCH_ROWS and (size >= _PROBE_BYTES or has_long_rows or is_settled):
            break
    if first and not names:
        raise DataError(*_not_json_lines(first, fault))
    if not first:
        return no_columns(options), [Part(file_bytes)]
    columns = choose_columns(names, options)
    if columns.text and not columns.token_ids and len(first_rows) == 1:
        _refuse_table_of_columns(first_rows[0], is_outline=has_long_rows)
    if columns.token_ids:
        others = tuple(name for name in columns.others if names[name])
        may_gain_text = not (options.tokens and options.tokens.ignore_text)
        columns = replace(columns, others=others, may_gain_text=may_gain_text)
    columns = with_named_columns(columns, _first_schema(first_rows, lines, options), options)
    # An id or an image may first appear on any line.
    columns = replace(
        columns, document_id=columns.document_id or "id", media=MEDIA_NAMES if columns.needs_template else ()
    )
    if columns.text and not (columns.token_ids or options.text_column):
        columns = replace(columns, rivals=(*columns.rivals, *TEXT_NAMES))
    documents = [repr(value_at(row, columns.main[0])) for row in first_rows[:_SKETCH_ROWS]]
    sketch = digest("".join(documents).encode())[:16] if len(documents) == _SKETCH_ROWS else ""
    return columns, [Part(file_bytes, sketch=sketch, has_long_rows=has_long_rows)]


def _first_schema(rows: list[dict[str, Any]], later: Iterator[tuple[int, bytes]], options: ReadOptions) -> pa.Schema:
    """Outline the first rows. If they lack a field that every file must have, add the first later row that has it."""

    def lacking(paths: list[str]) -> list[str]:
        return [path for path in paths if all(value_at(row, path, _MISSING) is _MISSING for row in rows)]

    rows, size = list(rows), 0
    sought = lacking([path for path in required_paths(options) if path not in options.partition])
    while sought and size < _SEARCH_BYTES and (line := next(later, (0, b""))[1]):
        size += len(line)
        with suppress(ValueError, RecursionError):
            row = parse(line)
            if any(value_at(row, path, _MISSING) is not _MISSING for path in sought):
                rows.append(row)
                sought = lacking(sought)
    paths = [*required_paths(options), *(options.where.columns if options.where else ())]
    paths += [READ_FROM.get(name, name) for name in options.metadata.names]
    return pa.schema(outline_fields(rows, paths))


def _refuse_table_of_columns(row: dict[str, Any], is_outline: bool) -> None:
    """Refuse a file whose only row is a whole table. Its texts would be joined as the paragraphs of one document."""
    if len(row) < 2 or not all(isinstance(values, list) and len(values) > 1 for values in row.values()):
        return
    # An outline has shortened its lists of numbers.
    if is_outline or len(set(map(len, row.values()))) == 1:
        raise DataError(
            "it is one object with a list for each column, and not a row for each document",
            'Save it with `to_json(path, orient="records")`.',
        )


def _is_binary(first_line: str) -> bool:
    """Detect an archive. Its lines may parse, but its headers would swallow the first row of each member."""
    return "\0" in (first_line[:4] if first_line.lstrip().startswith("{") else first_line)


def _not_json_lines(first: str, fault: str) -> tuple[str, str]:
    """Return the cause and the remedy for a file with this first line."""
    if first.startswith(("\udcff\udcfe", "\udcfe\udcff", "{\0", "\0{")):
        return "it is UTF-16 or UTF-32, and JSON Lines must be UTF-8", "Save it as UTF-8."
    if first.startswith("PK\3\4"):
        return "it is a zip archive or an Excel workbook", "Extract it, or save it as CSV in UTF-8."
    if first.lstrip().startswith("[") or first.strip() == "{":
        return "it is JSON, but its rows are not objects", "Save each row as an object, or leave it out."
    if first.lstrip().startswith("{") and fault:
        return f"its lines are not valid JSON ({fault})", "Write each row with a JSON library, and nothing after it."
    if first.lstrip().startswith(("//", "/*", "#", "```")):
        return "it starts with a comment or a code fence, which JSON cannot have", "Remove that, or leave the file out."
    if first.startswith("version https://git-lfs"):
        return "it is a Git LFS pointer, not the data", "Run `git lfs pull`."
    remedy = (
        "If it is CSV, TSV or plain text, end its name in .csv, .tsv or .txt. Otherwise convert it, or leave it out."
    )
    return "it is not Parquet, Arrow, JSON or a tar archive", remedy


def read(file: io.BufferedReader, columns: Columns, part: Part, options: ReadOptions) -> Rows:
    limit = _ESCAPED * options.max_bytes + _OTHER_FIELDS
    simple = simple_fields(columns, options.metadata)
    for lines in batches(file, limit):
        batch = with_named_fields(_batch(lines, columns, simple, limit), lines, columns, options.metadata)
        yield batch, file.tell() / part.size


class _Row(NamedTuple):
    """One parsed line. Its first fields are those of `_SCHEMA`."""

    text: bytes | None
    id: str | None
    reason: str | None = None
    detail: str | None = None
    line_bytes: int | None = None
    line_rows: int | None = None
    tokens: dict[str, Any] | None = None
    chat: bytes | None = None
    parts: list[bytes | None] | None = None
    """The text of each column of the template."""


def _row(number: int, line: bytes, columns: Columns, limit: int) -> _Row:
    if len(line) > limit:
        return _unparsed(number, line, columns, "too_large", f"over {limit:,} bytes (--max-document-bytes)")
    try:
        row = parse(line)
    except (ValueError, RecursionError) as error:
        return _unparsed(number, line, columns, "invalid_json", _syntax(error))
    if not isinstance(row, dict):
        return _unparsed(number, line, columns, "invalid_json", "not a JSON object")
    if columns.may_gain_text and ((not columns.text and "text" in row) or (not columns.chat and "messages" in row)):
        chat_columns = {"messages": "messages"} if "messages" in row else {}
        columns = replace(columns, text=columns.text or "text", chat=columns.chat or chat_columns)
    id = as_text(value_at(row, columns.document_id or "id"))
    if columns.template:
        return _template_row(number, line, row, id, columns)
    text = value_at(row, columns.text, None if columns.token_ids else _MISSING) if columns.text else None
    if not columns.token_ids:
        text = joined_if_paragraphs(text)
    if text is not None and not isinstance(text, str):
        fault = _fault(number, line, id, "missing_text", f"no string in the field {columns.text!r}")
        return fault._replace(line_rows=max(_documents_in(line, columns), 1))
    if text is None and (rival := next((name for name in columns.rivals if _is_text(row.get(name))), None)):
        return _fault(number, line, id, *rival_fault(rival))
    if media := next((name for name in columns.media if row.get(name)), None):
        return _fault(number, line, id, *media_fault(media))
    try:
        chat = conversation_json(row, columns) if columns.chat else None
        tokens = _tokens(row, columns.token_ids) if columns.token_ids else None
        return _Row(None if text is None else text.encode(), id, tokens=tokens, chat=chat)
    except UnicodeEncodeError as error:
        return _fault(number, line, id, "invalid_utf8", f"a stray byte or lone surrogate at character {error.start:,}")
    except _BadIds as error:
        return _fault(number, line, id, *error.args)


def _template_row(number: int, line: bytes, row: dict[str, Any], id: str | None, columns: Columns) -> _Row:
    values = [joined_if_paragraphs(value_at(row, name, _MISSING)) for name in columns.main]
    if all(value is _MISSING for value in values):
        return _fault(number, line, id, "missing_text", "none of the fields of --text-template")
    parts: list[bytes | None] = []
    for name, value in zip(columns.main, values, strict=True):
        if isinstance(value, list | dict):
            return _fault(number, line, id, "missing_text", f"no text in the field {name!r}")
        if value is None or value is _MISSING:
            parts.append(None)
            continue
        try:
            parts.append((value if isinstance(value, str) else json.dumps(value)).encode())
        except UnicodeEncodeError as error:
            detail = f"a stray byte or lone surrogate at character {error.start:,} of {name!r}"
            return _fault(number, line, id, "invalid_utf8", detail)
    return _Row(None, id, parts=parts)


def _with_built_text(batch: pa.RecordBatch, parts: Sequence[Any], columns: Columns) -> pa.RecordBatch:
    """Fill the template for each row. A rejected row keeps the excerpt that it has for a text."""
    assert columns.template
    texts = [
        text_bytes(partition_column(columns.partition[name], len(batch)))
        if name in columns.partition
        else pa.array([own and own[at] for own in parts], pa.large_binary())
        for at, name in enumerate(columns.main)
    ]
    return batch.set_column(0, "text", pc.coalesce(batch["text"], columns.template.fill(texts)))


class _BadIds(Exception):
    """A field does not hold token ids. The arguments are the reject reason and its detail."""


def _tokens(row: dict[str, Any], ids: str) -> dict[str, Any]:
    """Read a line's ids and masks. A single number under a mask's name is a class label, and is ignored."""
    fields = {"input_ids": ids} | {name: name for name in PER_TOKEN if isinstance(row.get(name), list)}
    values: dict[str, Any] = {name: row[name] for name in (STARTS, ENDS) if isinstance(row.get(name), bool)}
    for name, field in fields.items():
        if (items := row.get(field, _MISSING)) is not None:
            values[name] = _integers(items, field, is_mask=name != "input_ids")
    return values


def _integers(items: Any, field: str, is_mask: bool) -> "array.array[int]":
    if not isinstance(items, list) or (items and isinstance(items[0], bool) and not is_mask):
        raise _BadIds("invalid_ids", f"no list of integers in the field {field!r}")
    # Unlike NumPy, this refuses 1.5 and "1".
    with suppress(TypeError, OverflowError):
        return array.array("q", items)
    # A list that has passed through a float array is written as 1.0, 0.0.
    for item in items:
        if not isinstance(item, int) and not (isinstance(item, float) and item.is_integer()):
            raise _BadIds("invalid_ids", f"the field {field!r} holds {json.dumps(item)[:40]}, which is not an integer")
    try:
        return array.array("q", map(int, items))
    except OverflowError:
        raise _BadIds("id_out_of_range", "a number that does not fit in 64 bits") from None


def _fault(number: int, line: bytes, id: str | None, reason: str, detail: str) -> _Row:
    excerpt = as_str(line[: 4 * _EXCERPT_CHARS])[:_EXCERPT_CHARS].rstrip()
    return _Row(excerpt.encode(errors="replace"), id, reason, f"line {number}: {detail}", len(line), 1)


def _unparsed(number: int, line: bytes, columns: Columns, reason: str, detail: str) -> _Row:
    """Reject a line, and estimate how many rows it stands for, since line breaks may be lost or overwritten."""
    rows = _documents_in(line, columns)
    if not rows or b"\0" in line:
        rows = max(rows, 1 + len(line) // TYPICAL_ROW_BYTES)
    return _fault(number, line, None, reason, detail)._replace(line_rows=rows)


def _documents_in(line: bytes, columns: Columns) -> int:
    key = re.escape(json.dumps(columns.main[0].rpartition(".")[2], ensure_ascii=False).encode(errors="replace"))
    return sum(1 for _ in re.finditer(key + rb"\s*:", line))


def _is_text(value: Any) -> bool:
    return isinstance(value, str) and bool(value)


def _batch(lines: Lines, columns: Columns, simple: pa.Schema, limit: int) -> pa.RecordBatch:
    id = columns.document_id or "id"
    # Only its last line can be longer than a batch, and so be over the limit.
    if (
        len(lines.values[-1].as_buffer()) > limit
        or columns.token_ids
        or columns.template
        # The fast routes read only fields at the top level.
        or "." in id + (columns.text or "")
        or (not columns.chat and len(lines) < _FEW_LINES and lines.values.nbytes < _FEW_BYTES)
    ):
        batch = _one_by_one(lines, columns, limit)
    elif not columns.chat:
        pieces = (lines.slice(start, _PLAIN_LINES) for start in range(0, len(lines), _PLAIN_LINES))
        tables = [
            (len(simple) and plain_documents(piece.values, columns.main[0], id, simple))
            or plain_documents(piece.values, columns.main[0], id)
            or pa.table(_one_by_one(piece, columns, limit))
            for piece in pieces
        ]
        [batch] = pa.concat_tables(tables, promote_options="default").combine_chunks().to_batches()
    elif plain := plain_conversations(lines.values.to_pylist(), columns):
        batch = pa.record_batch({"chat": plain[0], "id": pa.array(map(as_text, plain[1]), pa.string())})
    else:
        batch = _one_by_one(lines, columns, limit)
    return batch.drop_columns(["id"]) if batch["id"].null_count == len(batch) else batch


def _one_by_one(lines: Lines, columns: Columns, limit: int) -> pa.RecordBatch:
    """Parse lines by the slow route, which takes any line and says what is wrong with a bad one."""
    *fields, tokens, chats, parts = zip(*(_row(number, line, columns, limit) for number, line in lines), strict=True)
    batch = pa.record_batch(fields, schema=_SCHEMA)
    if columns.template:
        batch = _with_built_text(batch, parts, columns)
    if columns.chat or any(chats):
        batch = batch.append_column("chat", pa.array([chat or b"{}" for chat in chats], pa.large_binary()))
    if columns.token_ids:
        for name in sorted({"input_ids", *(name for values in tokens for name in values or ())}):
            column = [values and values.get(name) for values in tokens]
            batch = batch.append_column(name, _flags(column) if name in (STARTS, ENDS) else _lists(column))
    return batch


def _flags(values: list[Any]) -> pa.Array:
    return pa.array([value is not False for value in values])


def _lists(values: list[Any]) -> pa.Array:
    flat = np.frombuffer(b"".join(filter(None, values)), np.int64)
    missing = pa.array([not isinstance(items, array.array) for items in values])
    return pa.LargeListArray.from_arrays(offsets_of([len(items or ()) for items in values]), flat, mask=missing)
