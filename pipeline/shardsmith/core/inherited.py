"""Rows that come with a `source` and a `row` of their own, as those of a shard or of a Ray dataset may.

Such a row has two places: the one that it inherits, and the one that this run read it from. Users want the first.
Resuming, counting and joining pieces need the second, because only that one is sure to be unique.

                      `source`, `row`            `input_source`, `input_row`
    in a stored file  the inherited place        where the run read the row
    in a `Batch`      where the run read the row the inherited place

`swap_places` converts either way. A row that inherits nothing has nulls on the right, and is the same in both.
The recipe lists the two extra columns among the metadata, so every stage carries them.
"""

from typing import TypeVar

import pyarrow as pa
import pyarrow.compute as pc

OTHER_PLACE = pa.schema({"input_source": pa.string(), "input_row": pa.int64()})
READ_FROM = {"input_source": "source", "input_row": "row"}
"""The column of an input that fills each of the two in a batch."""

_Rows = TypeVar("_Rows", pa.RecordBatch, pa.Table)


def has_place(schema: pa.Schema) -> bool:
    """Return whether the rows of an input say where they came from: `source` is text, and `row` is an integer."""
    if schema.names.count("source") != 1 or schema.names.count("row") != 1:
        return False
    source = schema.field("source").type
    source = source.value_type if pa.types.is_dictionary(source) else source
    return source in (pa.string(), pa.large_string(), pa.string_view()) and pa.types.is_integer(
        schema.field("row").type
    )


def inherits(schema: pa.Schema) -> bool:
    """Return whether these columns, or an output with this metadata, have a second place."""
    return "input_source" in schema.names


def swap_places(rows: _Rows) -> _Rows:
    """Exchange the two places of each row that has two. In packed rows, each column is a list."""
    if not inherits(rows.schema):
        return rows
    stored = {name: _whole(rows[name]) for pair in READ_FROM.items() for name in pair}
    is_packed = pa.types.is_list(stored["row"].type)
    values = {name: column.flatten() if is_packed else column for name, column in stored.items()}
    has_two = pc.and_(values["input_source"].is_valid(), values["input_row"].is_valid())
    for other, own in READ_FROM.items():
        swapped = {own: pc.if_else(has_two, values[other], values[own]), other: pc.if_else(has_two, values[own], None)}
        for name, column in swapped.items():
            if is_packed:
                offsets = stored[name].offsets
                column = pa.ListArray.from_arrays(pc.subtract(offsets, offsets[0]), column, stored[name].type)
            at = rows.schema.get_field_index(name)
            rows = rows.set_column(at, rows.schema.field(at), column)
    return rows


def _whole(values: pa.Array | pa.ChunkedArray) -> pa.Array:
    return values.combine_chunks() if isinstance(values, pa.ChunkedArray) else values
