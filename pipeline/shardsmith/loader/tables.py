"""Read single columns of single row groups of a Parquet file, with one request each time."""

import io

import pyarrow as pa
import pyarrow.parquet as pq

from shardsmith.dataset.damage import CheckedFile
from shardsmith.storage.ranges import RangeStream

# A Parquet file ends with the size of its footer and a magic number, of four bytes each.
_TRAILER_BYTES = 8
# The first request for a footer takes this share of the file, within these limits. That is nearly always enough.
_FOOTER_SHARE, _LEAST_TAIL_BYTES, _MOST_TAIL_BYTES = 0.001, 8 << 10, 1 << 20


class Table:
    """An open Parquet file. Arrow's own reads would fetch more bytes, in more requests. Threads may share it."""

    def __init__(self, file: CheckedFile) -> None:
        self.file = file
        self.footer = _read_footer(file)
        self.groups: list[pq.RowGroupMetaData] = list(map(self.footer.row_group, range(self.footer.num_row_groups)))
        self.names: list[str] = self.footer.schema.to_arrow_schema().names

    def read(self, group: int, names: list[str]) -> pa.RecordBatch:
        """Read some columns of a row group. Whatever lies between them in the file is fetched too."""
        # A nested column has a chunk for each of its leaves, whose paths start with its name.
        prefixes = tuple(f"{name}." for name in names)
        chunks = map(self.groups[group].column, range(self.footer.num_columns))
        ranges = [_find_bytes(chunk) for chunk in chunks if f"{chunk.path_in_schema}.".startswith(prefixes)]
        first, end = min(each.start for each in ranges), max(each.stop for each in ranges)
        fetched = io.BytesIO(self.file.read(first, end))

        def read_into(start: int, buffer: memoryview) -> int:
            fetched.seek(start - first)
            return fetched.readinto(buffer)

        parquet = pq.ParquetFile(RangeStream(read_into, self.file.size), metadata=self.footer, pre_buffer=False)
        return pa.concat_batches(parquet.read_row_group(group, names, use_threads=False).to_batches())


def _find_bytes(chunk: pq.ColumnChunkMetaData) -> range:
    start = chunk.dictionary_page_offset if chunk.has_dictionary_page else chunk.data_page_offset
    return range(start, start + chunk.total_compressed_size)


def _read_footer(file: CheckedFile) -> pq.FileMetaData:
    guess = min(max(int(file.size * _FOOTER_SHARE), _LEAST_TAIL_BYTES), _MOST_TAIL_BYTES, file.size)
    tail = file.read(file.size - guess, file.size)
    needed = int.from_bytes(tail[-_TRAILER_BYTES:][:4], "little") + _TRAILER_BYTES
    if needed > guess:
        tail = file.read(file.size - needed, file.size)
    return pq.read_metadata(pa.BufferReader(tail))
