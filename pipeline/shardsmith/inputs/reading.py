"""Read any input file: its first bytes, not its name, choose the reader."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from shardsmith.batch import Batch
from shardsmith.errors import DataError
from shardsmith.inputs import arrow, jsonl, parquet
from shardsmith.inputs.layout import Columns, Part
from shardsmith.inputs.listing import InputFile
from shardsmith.recipe import digest

_READERS = {"parquet": parquet, "arrow": arrow, "jsonl": jsonl}
_TAIL_BYTES = 16 << 10
_PROBE_BUFFER = 64 << 10
_STREAM_BUFFER = 8 << 20


@dataclass(frozen=True)
class Layout:
    kind: str
    columns: Columns
    tail: str


@contextmanager
def _bad_content() -> Iterator[None]:
    """Storage failures are already our own errors, so what Arrow raises here is about the content."""
    try:
        yield
    except MemoryError:
        raise DataError("it is damaged, or one block of it does not fit in memory. Write it again.") from None
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        cause = " ".join(str(error).split())[:200].rstrip(".")
        raise DataError(f"it is damaged or cut short ({cause}). Replace it, or leave it out.") from None


def tail_digest(file: InputFile) -> str:
    """A cheap way to tell a moved file from another of its name: Parquet's footer and gzip's CRC are there."""
    size = file.stat.size
    tail = file.location.read_range(max(size - _TAIL_BYTES, 0), size) if size else b""
    return digest(b"%d " % size + tail)[:16]


def probe(file: InputFile, text_column: str | None, part_bytes: int) -> tuple[Layout, list[Part]]:
    """Find how a file is laid out. A `DataError` gives the cause, and leaves naming the file to the caller."""
    if not file.stat.size:
        file.location.stat()  # A broken link also lists as empty.
        if not file.source.endswith((".jsonl", ".ndjson", ".json")):
            raise DataError("it is empty, or a pipe and not a file. Replace it, or leave it out.")
    with _bad_content(), file.location.open(file.stat.size, _PROBE_BUFFER) as stream:
        head = stream.peek(8)
        kind = "jsonl"
        if head.startswith((b"PAR1", b"PARE")):
            kind = "parquet"
        elif head.startswith((arrow.STREAM_MAGIC, arrow.FILE_MAGIC)):
            kind = "arrow"
        columns, parts = _READERS[kind].probe(stream, text_column, part_bytes)
    return Layout(kind, columns, tail_digest(file)), parts


def read(file: InputFile, layout: Layout, part: Part, max_bytes: int) -> Iterator[tuple[Batch, float]]:
    """A part's rows in batches, each with the share of the part that is then read."""
    row = part.first_row
    # Parquet asks for the ranges that it needs, and reading ahead would only fetch other columns.
    buffer = _PROBE_BUFFER if layout.kind == "parquet" else min(_STREAM_BUFFER, file.stat.size + 1)
    with _bad_content(), file.location.open(file.stat.size, buffer) as stream:
        for rows, share in _READERS[layout.kind].read(stream, layout.columns, part, max_bytes):
            rows = rows.append_column("source", pa.repeat(file.source, len(rows)))
            yield Batch.of_rows(rows.append_column("row", pa.array(np.arange(row, row + len(rows))))), share
            row += len(rows)
    if part.rows is not None and row - part.first_row != part.rows:
        raise DataError(
            f"its footer promises {part.rows:,} rows from row {part.first_row:,} on, "
            f"but {row - part.first_row:,} were read. Replace it, or leave it out."
        )
    if file.location.stat() != file.stat:
        raise DataError("it changed while it was read. Run again once it is no longer being written.")
