"""Read any input file. A binary shard is known by its suffix, and a table by its first bytes."""

import zlib
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from shardsmith.core.batch import Batch
from shardsmith.core.digests import digest
from shardsmith.core.errors import DataError
from shardsmith.formats.base import ShardFault
from shardsmith.sources import arrow, jsonl, parquet
from shardsmith.sources.columns import Columns
from shardsmith.sources.discovery import InputFile
from shardsmith.sources.layout import Part, ReadOptions
from shardsmith.sources.shards import documents, probing
from shardsmith.sources.shards.grouping import is_token_file, token_file_of
from shardsmith.steps.token_columns import LOSS_MASKS

_READERS = {"parquet": parquet, "arrow": arrow, "jsonl": jsonl}
_TAIL_BYTES = 16 << 10
_PROBE_BUFFER = 64 << 10
_STREAM_BUFFER = 8 << 20


@dataclass(frozen=True)
class Layout:
    kind: str
    columns: Columns
    tail: str
    binary: probing.Binary | None = None
    has_mask: bool = False
    """Whether it says which tokens are trained."""


@contextmanager
def _bad_content() -> Iterator[None]:
    """Storage failures are already our own errors, so what Arrow raises here is about the content."""
    try:
        yield
    except MemoryError:
        raise DataError("it is damaged, or one block of it does not fit in memory. Write it again.") from None
    except (pa.ArrowException, OSError, EOFError, zlib.error, UnicodeDecodeError) as error:
        cause = " ".join(str(error).split())[:200].rstrip(".")
        if "too much memory for decoding" in cause:
            raise DataError("its zstd window is over 128 MiB. Compress it again without --long.") from None
        raise DataError(f"it is damaged or cut short ({cause}). Replace it, or leave it out.") from None


def tail_digest(file: InputFile) -> str:
    """A cheap way to tell a moved file from another of its name: Parquet's footer and gzip's CRC are there."""
    size = file.stat.size
    tail = file.location.read_range(max(size - _TAIL_BYTES, 0), size) if size else b""
    return digest(b"%d " % size + tail)[:16]


def probe(file: InputFile, wanted: ReadOptions) -> tuple[Layout, list[Part]]:
    """Find how a file is laid out. A `DataError` gives the cause, and leaves naming the file to the caller."""
    file = file.held()
    if not file.stat.size:
        file.location.stat()  # A broken link also lists as empty.
    if wanted.tokens and is_token_file(file.location.path):
        with _bad_content():
            shard, parts = probing.probe(file.files, wanted)
        return Layout(shard.format, Columns(None, None), tail_digest(file), shard, "mask" in file.sides), parts
    if wanted.tokens and (owner := token_file_of(file.source)):
        raise ShardFault("missing_shard", f"its token file {owner} is missing", "Restore that, or remove this one.")
    if not file.stat.size and not file.source.endswith((".jsonl", ".ndjson", ".json")):
        raise DataError("it is empty, or a pipe and not a file. Replace it, or leave it out.")
    with _bad_content(), file.location.open(file.stat.size, _PROBE_BUFFER) as stream:
        head = stream.peek(8)
        kind = "jsonl"
        if head.startswith((b"PAR1", b"PARE")):
            kind = "parquet"
        elif head.startswith((arrow.STREAM_MAGIC, arrow.FILE_MAGIC)):
            kind = "arrow"
        columns, parts = _READERS[kind].probe(stream, wanted)
    return Layout(
        kind,
        columns,
        tail_digest(file),
        None,
        columns.needs_template or not {"labels", *LOSS_MASKS}.isdisjoint(columns.others),
    ), parts


def read(
    file: InputFile, layout: Layout, part: Part, wanted: ReadOptions, batch_tokens: int = documents.BATCH_TOKENS
) -> Generator[tuple[Batch, float]]:
    """A part's rows in batches, each with the share of the part that is then read."""
    row = part.first_row
    with _bad_content():
        if layout.binary:
            batches = documents.read(file.files, layout.binary, part, wanted, batch_tokens)
        else:
            batches = _table_rows(file, layout, part, wanted)
        for batch, share in batches:
            rows = batch.rows.append_column("source", pa.repeat(file.source, len(batch)))
            yield replace(batch, rows=rows.append_column("row", pa.array(np.arange(row, row + len(batch))))), share
            row += len(batch)
    if part.rows is not None and row - part.first_row != part.rows:
        raise DataError(
            f"its footer promises {part.rows:,} rows from row {part.first_row:,} on, "
            f"but {row - part.first_row:,} were read. Replace it, or leave it out."
        )
    check_unchanged(file)


def check_unchanged(file: InputFile) -> None:
    if not file.is_snapshot and any(each.location.stat() != each.stat for each in file.files.values()):
        raise DataError("it changed while it was read. Run again once it is no longer being written.")


def snapshot(file: InputFile) -> InputFile:
    """Make every request now that reading a small file takes."""
    check_unchanged(file := file.held())
    return replace(file, is_snapshot=True)


def _table_rows(file: InputFile, layout: Layout, part: Part, wanted: ReadOptions) -> Iterator[tuple[Batch, float]]:
    # Parquet asks for the ranges that it needs, and reading ahead would only fetch other columns.
    buffer = _PROBE_BUFFER if layout.kind == "parquet" else min(_STREAM_BUFFER, file.stat.size + 1)
    with file.location.open(file.stat.size, buffer) as stream:
        for rows, share in _READERS[layout.kind].read(stream, layout.columns, part, wanted.max_bytes):
            yield Batch.of_rows(rows), share
