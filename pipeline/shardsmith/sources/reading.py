"""Read any input file. Flat shards go through `sources.shards`, and other files through the module of their kind."""

import io
import tarfile
from collections.abc import Generator, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from shardsmith.core.batch import Batch
from shardsmith.core.columns import LOSS_MASKS
from shardsmith.core.digests import digest
from shardsmith.core.errors import DataError
from shardsmith.formats.base import ShardFault
from shardsmith.sources import archives, compression, kinds, plain_text
from shardsmith.sources.columns import Columns
from shardsmith.sources.discovery import InputFile
from shardsmith.sources.layout import BATCH_BYTES, Part, ReadOptions
from shardsmith.sources.partitions import Partition, partition_in, with_partition
from shardsmith.sources.shards import documents, metadata, probing
from shardsmith.sources.shards.grouping import is_token_file, token_file_of
from shardsmith.storage import for_each
from shardsmith.storage.location import SMALL_FILE_BYTES

_TAIL_BYTES = 16 << 10
_PROBE_BUFFER = 64 << 10


@dataclass(frozen=True)
class Layout:
    """What probing found out about a file."""

    kind: str
    """The name of its input kind, or of its format if it is a flat shard."""
    columns: Columns
    tail: str
    binary: probing.Binary | None = None
    has_mask: bool = False
    """Whether it says which tokens are trained."""
    archive: archives.Contents | None = None


@contextmanager
def _bad_content() -> Iterator[None]:
    """Storage failures are already our own errors, so what Arrow raises here is about the content."""
    try:
        yield
    except MemoryError:
        raise DataError("it is damaged, or one block of it does not fit in memory", "Write it again.") from None
    except (pa.ArrowException, *compression.DAMAGE, tarfile.TarError, UnicodeDecodeError) as error:
        cause = " ".join(str(error).split())[:200].rstrip(".")
        raise DataError(f"it is damaged or cut short ({cause})", "Replace it, or leave it out.") from None


def tail_digest(file: InputFile) -> str:
    """Digest the end of a file, where footers and checksums lie, to tell a moved file from another of its name."""
    size = file.stat.size
    tail = file.location.read_range(max(size - _TAIL_BYTES, 0), size) if size else b""
    return _digest_tail(tail, size)


def _digest_tail(tail: bytes, size: int) -> str:
    return digest(b"%d " % size + tail)[:16]


def partition_of(file: InputFile) -> Partition:
    return partition_in(file.location.path) if file.partition is None else file.partition


def probe(file: InputFile, options: ReadOptions) -> tuple[Layout, list[Part]]:
    """Find how a file is laid out. A `DataError` gives the cause, and leaves naming the file to the caller."""
    if partition := partition_of(file):
        options = replace(options, partition=partition)
    if found := _probe_small_text(file, options):
        return found
    file = file.held()
    if not file.stat.size:
        file.location.stat()  # A broken link also lists as empty.
    if options.tokens and is_token_file(file.location.path):
        with _bad_content():
            shard, parts = probing.probe(file.files, options)
            columns = metadata.choose(file.files, options)
        return Layout(shard.format, columns, tail_digest(file), shard, "mask" in file.sides), parts
    if options.tokens and (owner := token_file_of(file.source)):
        raise ShardFault("missing_shard", f"its token file {owner} is missing", "Restore that, or remove this one.")
    if not file.stat.size and not file.source.lower().endswith(kinds.TEXTUAL_SUFFIXES):
        raise DataError("it is empty, or a pipe and not a file", "Replace it, or leave it out.")
    with _bad_content(), file.location.open(file.stat.size, _PROBE_BUFFER) as stream:
        kind, contents = find_kind(file.source, stream), None
        if kind == kinds.TAR:
            columns, parts, contents = archives.probe(stream, file, options)
        else:
            columns, parts = kinds.KINDS[kind].probe(stream, options)
    has_mask = columns.needs_template or not {"labels", *LOSS_MASKS}.isdisjoint(columns.others)
    return Layout(kind, columns, tail_digest(file), None, has_mask, contents), parts


def _probe_small_text(file: InputFile, options: ReadOptions) -> tuple[Layout, list[Part]] | None:
    """Probe a plain text file without opening a stream, since a corpus may have such a file for each document."""
    size = file.stat.size
    if not (0 < size <= SMALL_FILE_BYTES and file.source.endswith(plain_text.SUFFIXES)):
        return None
    data = file.location.read_range(0, size)
    if compression.is_compressed(data) or kinds.kind_of(file.source, data[: compression.HEAD_BYTES]) != "text":
        return None
    plain_text.refuse_other_content(data)
    layout = Layout("text", plain_text.choose(options), _digest_tail(data[-_TAIL_BYTES:], size))
    return layout, [Part(size, rows=1, text_bytes=size)]


def find_kind(name: str, stream: io.BufferedReader) -> str:
    """Find the kind of an open file, and leave the file at its start."""
    # The first bytes of a bzip2 file take a whole block to decompress.
    if name.endswith(".jsonl.bz2") and stream.peek().startswith(b"BZh"):
        return "jsonl"
    kind = kinds.kind_of(name, compression.read_head(stream))
    if kind != kinds.TAR and kinds.KINDS[kind].MAGIC and compression.is_compressed(stream.peek()):
        raise DataError(f"it is a {kind.title()} file that was compressed as a whole", "Decompress it.")
    return kind


def is_archive(file: InputFile) -> bool:
    """Return whether a file is a tar archive. Only a file whose name does not say is opened."""
    if kind := kinds.kind_by_name(file.source):
        return kind == kinds.TAR
    with suppress(DataError), _bad_content(), file.location.open(file.stat.size, _PROBE_BUFFER) as stream:
        return find_kind(file.source, stream) == kinds.TAR
    return False


def read_schema(file: InputFile, names: list[str], sample_bytes: int) -> pa.Schema:
    """Return the columns of a file. Those of a flat shard are in its provenance, if it has any."""
    table = file.sides.get("provenance") if is_token_file(file.location.path) else file.files["data"]
    if table is None:
        return pa.schema([])
    with _bad_content(), table.location.open(table.size, _PROBE_BUFFER) as stream:
        if (kind := find_kind(table.name, stream)) == kinds.TAR:
            return archives.read_schema(stream, file, names, sample_bytes)
        return kinds.KINDS[kind].read_schema(stream, names, sample_bytes)


def read(
    file: InputFile, layout: Layout, part: Part, options: ReadOptions, batch_tokens: int = documents.BATCH_TOKENS
) -> Generator[tuple[Batch, float]]:
    """Yield the rows of a part in batches, each with the share of the part that has been read so far."""
    row, source = part.first_row, pa.scalar(file.source, pa.string())
    with _bad_content():
        if layout.binary:
            batches = documents.read(file.files, layout.binary, part, options, batch_tokens)
        else:
            batches = _table_rows(file, layout, part, options)
        for batch, share in batches:
            if layout.binary:
                batch = metadata.select(batch, layout.columns)
            numbers = pa.array(np.arange(row, row + len(batch)))
            yield _completed(batch, pa.repeat(source, len(batch)), numbers, layout.columns, options.metadata), share
            row += len(batch)
    if part.rows is not None and row - part.first_row != part.rows:
        raise DataError(
            f"its footer promises {part.rows:,} rows from row {part.first_row:,} on, "
            f"but {row - part.first_row:,} were read",
            "Replace it, or leave it out.",
        )
    check_unchanged(file)


def _completed(batch: Batch, sources: pa.Array, rows: pa.Array, columns: Columns, kept: pa.Schema) -> Batch:
    """Add the place of each row, and give it every kept column in the output's type."""
    batch = replace(batch, rows=with_partition(batch.rows, columns.partition, kept))
    arrays = dict(zip(batch.rows.schema.names, batch.rows.columns, strict=True)) | {"source": sources, "row": rows}
    if len(kept):
        arrays |= dict(zip(kept.names, batch.columns(kept).columns, strict=True))
    return replace(batch, rows=pa.RecordBatch.from_arrays(list(arrays.values()), list(arrays)))


def read_texts(files: list[InputFile], columns: Columns, options: ReadOptions) -> Batch:
    """Read text files as one batch, with a row for each. A batch for each file would cost more than its text."""

    def document(file: InputFile) -> bytes:
        size = file.stat.size
        if size > BATCH_BYTES:
            with file.location.open(size, plain_text.BUFFER_BYTES) as stream:
                text = plain_text.read_document(stream, options.max_bytes)
        else:
            text = plain_text.document_in(file.location.read_range(0, size) if size else b"", options.max_bytes)
        check_unchanged(file)
        return text

    with _bad_content():
        rows = plain_text.as_rows(for_each(document, files, (file.location for file in files)), columns, options)
    sources = pa.array([file.source for file in files], pa.string())
    return _completed(Batch.of_rows(rows), sources, pa.array(np.zeros(len(files), np.int64)), columns, options.metadata)


def check_unchanged(file: InputFile) -> None:
    if file.is_snapshot or file.location.is_immutable:
        return
    if any(each.location.stat() != each.stat for each in file.files.values()):
        raise DataError("it changed while it was read", "Run again once it is no longer being written.")


def snapshot(file: InputFile) -> InputFile:
    """Make every request now that reading a small file takes."""
    check_unchanged(file := file.held())
    return replace(file, is_snapshot=True)


def _table_rows(file: InputFile, layout: Layout, part: Part, options: ReadOptions) -> Iterator[tuple[Batch, float]]:
    if layout.archive:
        options = replace(options, partition=partition_of(file))
        with file.location.open(file.stat.size, min(archives.BUFFER_BYTES, file.stat.size + 1)) as stream:
            for rows, share in archives.read(stream, file, layout.columns, layout.archive, options):
                yield Batch.of_rows(rows), share
        return
    kind = kinds.KINDS[layout.kind]
    with file.location.open(file.stat.size, min(kind.BUFFER_BYTES, file.stat.size + 1)) as stream:
        for rows, share in kind.read(stream, layout.columns, part, options):
            yield Batch.of_rows(rows), share
