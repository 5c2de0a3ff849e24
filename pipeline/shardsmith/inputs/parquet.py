"""Parquet input, divided along its row groups."""

import io
import math
from typing import NamedTuple

import pyarrow.parquet as pq

from shardsmith.inputs.columns import Columns, choose_in_schema, select
from shardsmith.inputs.layout import BATCH_BYTES, Part, Rows, Wanted, evenly

# Up to this size a part is fetched in a few large requests. A larger one is streamed.
_PREFETCH_BYTES = 64 << 20
_STREAM_BYTES = 8 << 20
_TINY_BYTES = 16 << 10
# The footer hides how large dictionary-encoded or uneven rows really are. So few are decoded
# at a time, and the size of those decides how many come next.
_FIRST_ROWS = 8
_MOST_ROWS = 1024


def probe(file: io.BufferedReader, wanted: Wanted) -> tuple[Columns, list[Part]]:
    parquet = pq.ParquetFile(file)
    columns = choose_in_schema(parquet.schema_arrow, wanted)
    chunks = _main_sizes(parquet, columns)
    text_bytes = sum(chunk.text for chunk in chunks)
    # Even parts, so that a file just over the limit does not leave a tiny one.
    even = text_bytes / max(math.ceil(text_bytes / wanted.part_bytes), 1)
    parts: list[Part] = []
    start = first_row = rows = size = text = 0
    for group, chunk in enumerate(chunks):
        rows += parquet.metadata.row_group(group).num_rows
        size += chunk.stored
        text += chunk.text
        last = group + 1 == len(chunks)
        if last or text + chunks[group + 1].text / 2 > even * (len(parts) + 1):
            own = sum(chunk.text for chunk in chunks[start : group + 1])
            parts.append(Part(size, first_row, rows, range(start, group + 1), text_bytes=own))
            start, first_row, rows, size = group + 1, first_row + rows, 0, 0
    return columns, parts or [Part(0, 0, 0)]


class _Size(NamedTuple):
    stored: int
    text: int
    """A token stands for about three bytes of it."""


def _main_sizes(parquet: pq.ParquetFile, columns: Columns) -> list[_Size]:
    paths = [column.path for column in parquet.schema]
    # A list's items lie some levels below its name.
    below = tuple(f"{name}." for name in columns.main if name not in paths)
    leaves = [index for index, path in enumerate(paths) if path in columns.main or path.startswith(below)]
    sizes = []
    for group in map(parquet.metadata.row_group, range(parquet.num_row_groups)):
        chunks = list(map(group.column, leaves))
        text = sum(3 * chunk.num_values if columns.ids else chunk.total_uncompressed_size for chunk in chunks)
        sizes.append(_Size(sum(chunk.total_compressed_size for chunk in chunks), text))
    return sizes


def read(file: io.BufferedReader, columns: Columns, part: Part, max_bytes: int) -> Rows:
    return evenly(_read(file, columns, part))


def _read(file: io.BufferedReader, columns: Columns, part: Part) -> Rows:
    if not part.rows:
        return
    small = part.size <= _PREFETCH_BYTES
    # Prefetching goes through Arrow's own threads, which costs more than reading a tiny file does.
    prefetch = small and part.size > _TINY_BYTES
    parquet = pq.ParquetFile(
        file, pre_buffer=prefetch, buffer_size=0 if small else _STREAM_BYTES, page_checksum_verification=True
    )
    most = min(max(part.rows * BATCH_BYTES // max(part.text_bytes, 1), 1), _MOST_ROWS)
    # No row is larger than all the text together.
    first = min(most, max(BATCH_BYTES // max(part.text_bytes, 1), _FIRST_ROWS))
    rows = 0
    for batch in parquet.iter_batches(first, list(part.row_groups), columns.names, use_threads=False):
        rows += len(batch)
        selected = select(batch, columns)
        parquet.reader.set_batch_size(min(most, max(len(batch) * BATCH_BYTES // max(selected.nbytes, 1), 1)))
        yield selected, rows / part.rows
