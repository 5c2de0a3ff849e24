"""Read every field of every row of a file, as plain Python values. This suits small files, such as a benchmark's."""

import io
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from shardsmith.core.errors import DataError
from shardsmith.sources import arrow, jsonl_lines, kinds, reading
from shardsmith.sources.discovery import InputFile

Record = dict[str, Any]

_BUFFER_BYTES = 1 << 20
_LONGEST_LINE = 1 << 28
_STEP_ROWS = 1024
_MEND = "Mend it, since a row that is skipped would go unchecked."


def read_records(file: InputFile) -> Iterator[Record]:
    """Yield the rows in order. A row that cannot be read raises a `DataError`, and the caller names the file."""
    with reading._bad_content(), file.location.open(file.stat.size, _BUFFER_BYTES) as stream:
        yield from _READERS[kinds.kind_of(file.source, stream.peek(kinds.MAGIC_BYTES))](stream)
    reading.check_unchanged(file)


def _read_parquet(stream: io.BufferedReader) -> Iterator[Record]:
    parquet = pq.ParquetFile(stream, pre_buffer=False, page_checksum_verification=True)
    return _read_batches(parquet.iter_batches(_STEP_ROWS, use_threads=False))


def _read_arrow(stream: io.BufferedReader) -> Iterator[Record]:
    size = stream.seek(0, io.SEEK_END)
    stream.seek(0)
    return _read_batches(arrow.read_batches(stream, size))


def _read_batches(batches: Iterable[pa.RecordBatch]) -> Iterator[Record]:
    for batch in batches:
        batch.validate(full=True)
        # Python cannot hold every time that Arrow can.
        yield from batch.select(
            [at for at, each in enumerate(batch.schema) if not pa.types.is_temporal(each.type)]
        ).to_pylist()


def _read_json(stream: io.BufferedReader) -> Iterator[Record]:
    for lines in jsonl_lines.batches(stream, _LONGEST_LINE):
        for number, line in lines:
            try:
                record = jsonl_lines.parse(line)
            except (ValueError, RecursionError):
                raise DataError(f"its line {number:,} is not valid JSON", _MEND) from None
            if not isinstance(record, dict):
                raise DataError(f"its line {number:,} is not a JSON object", _MEND)
            yield record


_READERS: dict[str, Callable[[io.BufferedReader], Iterator[Record]]] = {
    "parquet": _read_parquet,
    "arrow": _read_arrow,
    "jsonl": _read_json,
}
