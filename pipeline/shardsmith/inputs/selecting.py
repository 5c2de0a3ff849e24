"""Take the chosen columns of an Arrow batch, under the names and in the types that the rules know."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardsmith.formats.provenance import packed_edges
from shardsmith.inputs.columns import TEXT_AS_BYTES, Columns, is_list
from shardsmith.inputs.layout import as_text, cut_by_size
from shardsmith.rules.columns import PER_TOKEN

PROMPT_SEPARATOR = "\n\n"
_STRINGS = *TEXT_AS_BYTES, *TEXT_AS_BYTES.values()


def media_fault(column: str) -> tuple[str, str]:
    """The reject reason and its detail, for a conversation that comes with an image or the like."""
    return "unsupported_content", f"its {column!r} is not text, and the answers may depend on it"


def select(table: pa.RecordBatch, columns: Columns) -> Iterator[pa.RecordBatch]:
    """A dictionary can repeat one large text many times, so such a batch is decoded a piece at a time."""
    row_bytes = np.zeros(len(table), np.int64)
    for values in map(table.column, columns.names):
        if pa.types.is_dictionary(values.type) and values.type.value_type in _STRINGS:
            lengths = pc.binary_length(values.dictionary.cast(pa.large_binary()))
            row_bytes += lengths.take(values.indices).fill_null(0).to_numpy()
    for piece in cut_by_size(table, row_bytes) if row_bytes.any() else [table]:
        yield _select(piece, columns)


def _select(table: pa.RecordBatch, columns: Columns) -> pa.RecordBatch:
    selected = {}
    if columns.text:
        text = table[columns.text]
        if pa.types.is_dictionary(text.type):
            text = text.dictionary.cast(pa.large_binary()).take(text.indices)
        selected["text"] = text.cast(pa.large_binary())
    if columns.id:
        selected["id"] = as_text(table[columns.id])
    if columns.chat:
        selected["chat"] = _conversations(table, columns)
    if columns.media:
        selected |= _media_faults(table, columns.media)
    if columns.ids:
        selected["input_ids"] = _as_lists(table[columns.ids])
    for name in columns.others:
        if name in PER_TOKEN:
            selected[name] = _as_lists(table[name])
        else:
            selected[name] = packed_edges(len(table)) if is_list(table[name].type) else table[name]
    return pa.record_batch(selected)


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
    if pa.types.is_dictionary(values.type):
        values = values.dictionary_decode()
    if pa.types.is_integer(values.type) or pa.types.is_floating(values.type):
        return values.cast(pa.string())
    return values


def _is_filled(values: pa.Array) -> pa.Array:
    if is_list(values.type):
        return pc.greater(pc.list_value_length(values), 0).fill_null(False)
    if values.type in TEXT_AS_BYTES:
        return pc.greater(pc.binary_length(values.cast(pa.large_binary())), 0).fill_null(False)
    return values.is_valid()


def _media_faults(table: pa.RecordBatch, names: tuple[str, ...]) -> dict[str, pa.Array]:
    reasons = details = pa.nulls(len(table), pa.string())
    for name in names:
        reason, detail = media_fault(name)
        has_media = _is_filled(_decoded(table[name]))
        reasons, details = pc.if_else(has_media, reason, reasons), pc.if_else(has_media, detail, details)
    return {"reason": reasons, "detail": details}


def _as_lists(values: pa.Array) -> pa.Array:
    untyped = values.type == pa.null() or values.type.value_type == pa.null()
    return values.cast(pa.large_list(pa.int64() if untyped else values.type.value_type))
