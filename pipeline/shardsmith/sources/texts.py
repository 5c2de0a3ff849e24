"""Turn the values of a column into text, alike for a table and for JSON."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardsmith.core.batch import offsets_of

PARAGRAPH_SEPARATOR = "\n\n"
_TEXT_TYPES = (pa.string(), pa.large_string(), pa.string_view(), pa.binary(), pa.large_binary(), pa.binary_view())


def is_list(kind: pa.DataType) -> bool:
    return isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType)


def holds_text(kind: pa.DataType) -> bool:
    """Return whether a column holds texts. Bytes count, and are checked for UTF-8 later."""
    return (kind.value_type if pa.types.is_dictionary(kind) else kind) in (*_TEXT_TYPES, pa.null())


def holds_paragraphs(kind: pa.DataType) -> bool:
    return is_list(kind) and holds_text(kind.value_type)


def text_bytes(values: pa.Array) -> pa.Array:
    """Return each value's text as large binary. Paragraphs are joined by a blank line, and a number is spelled."""
    if pa.types.is_dictionary(values.type):
        return text_bytes(values.dictionary).take(values.indices)
    if is_list(values.type):
        return _join_paragraphs(values)
    if pa.types.is_floating(values.type):
        # NumPy spells 3.0 as Python and JSON do, where Arrow would write 3.
        values = pa.array(values.to_numpy(zero_copy_only=False).astype(str), mask=np.array(values.is_null(), bool))
    return (values if holds_text(values.type) else values.cast(pa.large_string())).cast(pa.large_binary())


def _join_paragraphs(lists: pa.Array) -> pa.Array:
    paragraphs = text_bytes(lists.flatten())
    offsets = offsets_of(pc.list_value_length(lists).fill_null(0).to_numpy())
    if paragraphs.null_count:
        offsets = offsets_of(np.array(paragraphs.is_valid(), bool))[offsets]
    separator = pa.scalar(PARAGRAPH_SEPARATOR.encode(), pa.large_binary())
    return pc.binary_join(pa.LargeListArray.from_arrays(offsets, paragraphs.drop_null()), separator)


def joined_if_paragraphs(value: Any) -> Any:
    """Join a JSON list of strings, without its nulls. Any other value is returned as it is."""
    if isinstance(value, list) and all(isinstance(item, str | None) for item in value):
        return PARAGRAPH_SEPARATOR.join(item for item in value if item is not None)
    return value
