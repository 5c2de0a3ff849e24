"""Take the chosen columns of an Arrow batch, under the names and in the types that the steps know."""

from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardsmith.core.batch import Offsets, offsets_of
from shardsmith.core.column_paths import column_at, type_at
from shardsmith.core.columns import PER_TOKEN
from shardsmith.formats.provenance import packed_edges
from shardsmith.sources.columns import TEXT_AS_BYTES, Columns
from shardsmith.sources.layout import as_text, cut_by_size
from shardsmith.sources.partitions import partition_column
from shardsmith.sources.texts import is_list, text_bytes
from shardsmith.sources.where import mark_rows

PROMPT_SEPARATOR = "\n\n"
_STRINGS = *TEXT_AS_BYTES, *TEXT_AS_BYTES.values()


def media_fault(column: str) -> tuple[str, str]:
    """Return the reject reason and its detail, for a conversation that comes with an image or the like."""
    return "unsupported_content", f"its {column!r} is not text, and the answers may depend on it"


def rival_fault(column: str) -> tuple[str, str]:
    """Return the reject reason and its detail, for a row that has its text in another column."""
    return "missing_text", f"its text is null, but its {column!r} is not. To read that, give --text-column"


def select(table: pa.RecordBatch, columns: Columns) -> Iterator[pa.RecordBatch]:
    """Yield the wanted columns. Dictionary columns are decoded in parts, as they can repeat a large text many times."""
    encoded = [table[name] for name in columns.all_names if has_dictionary(table[name].type)]
    row_bytes = sum(map(_decoded_bytes, encoded), np.zeros(len(table), np.int64))
    for piece in cut_by_size(table, row_bytes) if encoded and len(table) else [table]:
        yield _select(piece, columns)


def has_dictionary(kind: pa.DataType) -> bool:
    return pa.types.is_dictionary(kind) or any(has_dictionary(kind.field(at).type) for at in range(kind.num_fields))


def _decoded_bytes(values: pa.Array) -> Offsets:
    """For each row, measure the texts that it takes from dictionaries."""
    sizes = np.zeros(len(values), np.int64)
    if pa.types.is_dictionary(values.type) and values.type.value_type in _STRINGS:
        sizes += (
            pc.binary_length(values.dictionary.cast(pa.large_binary())).take(values.indices).fill_null(0).to_numpy()
        )
    elif pa.types.is_struct(values.type):
        sizes += sum(map(_decoded_bytes, values.flatten()))
    elif is_list(values.type):
        bounds = offsets_of(pc.list_value_length(values).fill_null(0).to_numpy())
        sizes += np.diff(offsets_of(_decoded_bytes(values.flatten()))[bounds])
    return sizes


def _decoded_type(kind: pa.DataType) -> pa.DataType:
    if pa.types.is_dictionary(kind):
        return kind.value_type
    if pa.types.is_struct(kind):
        return pa.struct([field.with_type(_decoded_type(field.type)) for field in kind])
    return pa.large_list(_decoded_type(kind.value_type)) if is_list(kind) and has_dictionary(kind) else kind


def _select(table: pa.RecordBatch, columns: Columns) -> pa.RecordBatch:
    selected = {name: _decoded_text(column_at(table, path)) for name, path in columns.metadata.items()}
    if columns.text:
        selected["text"] = text_bytes(column_at(table, columns.text))
    if columns.template:
        values = _values(table, columns, columns.template.columns)
        selected["text"] = columns.template.fill([text_bytes(values[name]) for name in columns.template.columns])
    if columns.document_id:
        selected["id"] = as_text(column_at(table, columns.document_id))
    if columns.chat:
        selected["chat"] = _conversations(table, columns)
    if columns.media:
        selected |= _faults({media_fault(name): _is_filled(_decoded(table[name])) for name in columns.media})
    if columns.rivals:
        is_null = selected["text"].is_null()
        selected |= _faults({rival_fault(name): pc.and_(is_null, _is_filled(table[name])) for name in columns.rivals})
    if columns.token_ids:
        selected["input_ids"] = _as_lists(table[columns.token_ids])
    for name in columns.others:
        if name in PER_TOKEN:
            selected[name] = _as_lists(table[name])
        else:
            selected[name] = packed_edges(len(table)) if is_list(table[name].type) else table[name]
    return mark_where(pa.record_batch(selected), table, columns)


def mark_where(rows: pa.RecordBatch, table: pa.RecordBatch, columns: Columns) -> pa.RecordBatch:
    """Mark which rows meet the condition, if there is one. The table has the same rows, with the input's columns."""
    if not columns.where:
        return rows
    return mark_rows(rows, columns.where.evaluate(_values(table, columns, columns.where.types.names), len(table)))


def _values(table: pa.RecordBatch, columns: Columns, paths: Sequence[str]) -> dict[str, pa.Array]:
    """Take those of these columns, dotted paths and partition keys that the file has."""
    values = {}
    for path in paths:
        if path in columns.partition:
            values[path] = partition_column(columns.partition[path], len(table))
        elif type_at(table.schema, path) is not None:
            values[path] = column_at(table, path)
    return values


def _decoded_text(values: pa.Array) -> pa.Array:
    """Decode the dictionaries of a kept column. Bad UTF-8 in it would make the shard unreadable, so it is escaped."""
    if has_dictionary(values.type):
        values = values.cast(_decoded_type(values.type))
    return as_text(values) if values.type in TEXT_AS_BYTES else values


def _conversations(table: pa.RecordBatch, columns: Columns) -> pa.Array:
    parts = {part: _decoded(table[name]) for part, name in columns.chat.items()}
    for name in columns.more_prompts:
        parts["prompt"] = _join(parts["prompt"], _decoded(table[name]))
    return pa.StructArray.from_arrays(list(parts.values()), list(parts))


def _join(first: pa.Array, second: pa.Array) -> pa.Array:
    """Put a blank line between two texts. One that is null or empty adds nothing."""
    first, second = (values.cast(pa.large_string(), safe=False) for values in (first, second))
    both = pc.binary_join_element_wise(first, second, pa.scalar(PROMPT_SEPARATOR, pa.large_string()))
    return pc.if_else(_is_filled(second), pc.if_else(_is_filled(first), both, second), first)


def _decoded(values: pa.Array) -> pa.Array:
    """A number, such as the answer to a sum, becomes its text."""
    if has_dictionary(values.type):
        values = values.cast(_decoded_type(values.type))
    if pa.types.is_integer(values.type) or pa.types.is_floating(values.type):
        return values.cast(pa.string())
    return values


def _is_filled(values: pa.Array) -> pa.Array:
    if is_list(values.type):
        return pc.greater(pc.list_value_length(values), 0).fill_null(False)
    if values.type in TEXT_AS_BYTES:
        return pc.greater(pc.binary_length(values.cast(pa.large_binary())), 0).fill_null(False)
    return values.is_valid()


def _faults(rows_with: dict[tuple[str, str], pa.Array]) -> dict[str, pa.Array]:
    """Turn each reject reason and detail, with the rows that have it, into the two columns that mark those rows."""
    reasons = details = pa.scalar(None, pa.string())
    for (reason, detail), rows in rows_with.items():
        reasons, details = pc.if_else(rows, reason, reasons), pc.if_else(rows, detail, details)
    return {"reason": reasons, "detail": details}


def _as_lists(values: pa.Array) -> pa.Array:
    untyped = values.type == pa.null() or values.type.value_type == pa.null()
    return values.cast(pa.large_list(pa.int64() if untyped else values.type.value_type))
