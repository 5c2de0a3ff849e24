"""Parquet input, divided along its row groups."""

import io
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from shardsmith.sources.columns import ColumnError, Columns, choose_in_schema, no_columns
from shardsmith.sources.layout import BATCH_BYTES, Part, ReadOptions, Rows, evenly
from shardsmith.sources.selecting import has_dictionary, select

SUFFIXES: tuple[str, ...] = (".parquet",)
MAGIC: tuple[bytes, ...] = (b"PAR1", b"PARE")
# The reader asks for the ranges that it needs, so reading ahead would only fetch other columns.
BUFFER_BYTES = 64 << 10
# Up to this size a part is fetched in a few large requests. A larger one is streamed.
_PREFETCH_BYTES = 64 << 20
_STREAM_BYTES = 8 << 20
_TINY_BYTES = 16 << 10
# Few rows are decoded at first, and their size decides how many come next.
_FIRST_ROWS, _MOST_ROWS = 8, 1024
# The rows of one step may all repeat the longest value of a dictionary. Even so, a step is to stay below this size.
_WORST_STEP_BYTES = 64 << 20
# Steps of fewer ordinary bytes than this cost more in calls than in decoding.
_FAIR_STEP_BYTES, _SMALLEST_STEP_BYTES = 512 << 10, 8 << 10
_FEW_ROWS = 32
_REPEATING_ENCODINGS = {"PLAIN_DICTIONARY", "RLE_DICTIONARY", "DELTA_BYTE_ARRAY"}


def _open(file: io.BufferedReader | pa.BufferReader, **options: Any) -> pq.ParquetFile:
    # Spark stores times as INT96. In Arrow's default of nanoseconds they would wrap round, so 9999 would become 1816.
    return pq.ParquetFile(file, coerce_int96_timestamp_unit="us", **options)


def _for_arrow(file: io.BufferedReader) -> io.BufferedReader | pa.BufferReader:
    """Let Arrow read a file that is in memory by itself. Each of its calls to a Python file waits for the GIL."""
    return pa.BufferReader(file.raw.getvalue()) if isinstance(file.raw, io.BytesIO) else file


def probe(file: io.BufferedReader, options: ReadOptions) -> tuple[Columns, list[Part]]:
    parquet = _open(_for_arrow(file))
    try:
        columns = choose_in_schema(parquet.schema_arrow, options)
    except ColumnError:
        if parquet.metadata.num_rows:
            raise
        return no_columns(options), [Part(0, 0, 0)]
    if columns.rivals and not _may_hold_nulls(parquet, columns.main):
        columns = replace(columns, rivals=())
    chunks = _main_sizes(parquet, columns)
    text_bytes = sum(chunk.text for chunk in chunks)
    # Even parts, so that a file just over the limit does not leave a tiny one.
    even = text_bytes / max(math.ceil(text_bytes / options.part_bytes), 1)
    parts: list[Part] = []
    start = first_row = rows = size = text = 0
    for group, chunk in enumerate(chunks):
        rows += parquet.metadata.row_group(group).num_rows
        size += chunk.stored
        text += chunk.text
        last = group + 1 == len(chunks)
        if last or text + chunks[group + 1].text / 2 > even * (len(parts) + 1):
            own = sum(chunk.text for chunk in chunks[start : group + 1])
            parts.append(Part(size, first_row, rows, range(start, group + 1), text_bytes=own, sketch=f"{rows} {own}"))
            start, first_row, rows, size = group + 1, first_row + rows, 0, 0
    return columns, parts or [Part(0, 0, 0)]


def read_schema(file: io.BufferedReader, names: Sequence[str], sample_bytes: int) -> pa.Schema:
    return _open(file).schema_arrow


class _Size(NamedTuple):
    stored: int
    text: int
    """The uncompressed bytes. A token counts as three."""


def _leaves(parquet: pq.ParquetFile, names: list[str]) -> list[int]:
    """Return the numbers of the stored columns that make up these columns."""
    paths = [column.path for column in parquet.schema]
    # A list's items lie some levels below its name.
    below = tuple(f"{name}." for name in names if name not in paths)
    return [index for index, path in enumerate(paths) if path in names or path.startswith(below)]


def _may_hold_nulls(parquet: pq.ParquetFile, names: list[str]) -> bool:
    groups = map(parquet.metadata.row_group, range(parquet.num_row_groups))
    leaves = _leaves(parquet, names)
    statistics = [group.column(leaf).statistics for group in groups for leaf in leaves]
    return any(each is None or not each.has_null_count or each.null_count for each in statistics)


def _main_sizes(parquet: pq.ParquetFile, columns: Columns) -> list[_Size]:
    leaves = _leaves(parquet, columns.main)
    sizes = []
    for group in map(parquet.metadata.row_group, range(parquet.num_row_groups)):
        chunks = list(map(group.column, leaves))
        text = sum(3 * chunk.num_values if columns.token_ids else chunk.total_uncompressed_size for chunk in chunks)
        sizes.append(_Size(sum(chunk.total_compressed_size for chunk in chunks), text))
    return sizes


def read(file: io.BufferedReader, columns: Columns, part: Part, options: ReadOptions) -> Rows:
    # No row is larger than all the text together, so a tiny part is safe to decode at once.
    if part.rows and 0 < part.rows * part.text_bytes <= BATCH_BYTES and part.size <= _TINY_BYTES:
        parquet = _open(_for_arrow(file), pre_buffer=False, page_checksum_verification=True)
        table = parquet.read_row_groups(part.row_groups, columns.all_names, use_threads=False).combine_chunks()
        return ((selected, 1.0) for batch in table.to_batches() for selected in select(batch, columns))
    return evenly(_read(file, columns, part))


def _read(file: io.BufferedReader, columns: Columns, part: Part) -> Rows:
    if not part.rows:
        return
    small = part.size <= _PREFETCH_BYTES
    # Prefetching goes through Arrow's own threads, which costs more than reading a tiny file does.
    prefetch = small and part.size > _TINY_BYTES
    parquet = _open(
        file, pre_buffer=prefetch, buffer_size=0 if small else _STREAM_BYTES, page_checksum_verification=True
    )
    held: list[pa.RecordBatch] = []
    rows = size = 0
    # A column of the dictionary type keeps its values short until `select`, and joining batches would merge them.
    schema = parquet.schema_arrow
    expanded = [name for name in columns.all_names if not pa.types.is_dictionary(schema.field(name).type)]
    most = _rows_in_step(file, parquet, expanded, part)
    may_join = not any(has_dictionary(schema.field(name).type) for name in columns.all_names)
    # No row is larger than all the text together.
    first = min(most, max(BATCH_BYTES // max(part.text_bytes, 1), _FIRST_ROWS))
    for batch in parquet.iter_batches(first, list(part.row_groups), columns.all_names, use_threads=False):
        held.append(batch)
        rows, size = rows + len(batch), size + (batch_bytes := batch.nbytes)
        step = len(batch) * BATCH_BYTES // max(batch_bytes, 1) if may_join else most
        parquet.reader.set_batch_size(min(max(step, 1), most))
        if size + batch_bytes // 2 >= BATCH_BYTES or rows >= part.rows or not may_join:
            for selected in select(held[0] if len(held) == 1 else pa.concat_batches(held), columns):
                yield selected, rows / part.rows
            held, size = [], 0


def _rows_in_step(file: io.BufferedReader, parquet: pq.ParquetFile, names: list[str], part: Part) -> int:
    """Decide the most rows to decode at a time. The footer does not say how large a repeated value makes its rows."""
    row_bytes = max(part.text_bytes // (part.rows or 1), 1)
    step = min(max(BATCH_BYTES // row_bytes, 1), _MOST_ROWS)
    leaves = _leaves(parquet, names)
    for group in part.row_groups:
        for chunk in map(parquet.metadata.row_group(group).column, leaves):
            if chunk.physical_type != "BYTE_ARRAY" or _REPEATING_ENCODINGS.isdisjoint(chunk.encodings):
                continue
            # No value is larger than its whole chunk. A few rows at a time are safe enough, if they are long.
            safe = _WORST_STEP_BYTES // max(chunk.total_uncompressed_size, 1)
            safe = max(safe, min(_FAIR_STEP_BYTES // row_bytes, _FEW_ROWS), 1)
            if safe < step and safe * row_bytes < _SMALLEST_STEP_BYTES and chunk.has_dictionary_page:
                safe = max(_WORST_STEP_BYTES // _longest_in_dictionary(file, parquet, group, chunk.path_in_schema), 1)
            step = min(step, safe)
    return step


def _longest_in_dictionary(file: io.BufferedReader, parquet: pq.ParquetFile, group: int, path: str) -> int:
    options = {"read_dictionary": [path], "pre_buffer": False, "buffer_size": _FAIR_STEP_BYTES}
    reader = _open(file, metadata=parquet.metadata, **options)
    # The first rows bring the whole dictionary with them.
    first = next(reader.iter_batches(_FEW_ROWS, [group], [path], use_threads=False), None)
    return max(map(_longest, first.columns), default=1) if first else 1


def _longest(values: pa.Array) -> int:
    if pa.types.is_dictionary(values.type):
        return int(pc.max(pc.binary_length(values.dictionary)).as_py() or 1)
    if pa.types.is_struct(values.type):
        return max(map(_longest, values.flatten()), default=1)
    return _longest(values.values) if pa.types.is_nested(values.type) else 1
