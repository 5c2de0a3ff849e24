"""Plain text input, plain or compressed. The whole file is one document."""

import codecs
import io
from collections.abc import Sequence
from functools import lru_cache

import pyarrow as pa

from shardsmith.core.errors import DataError
from shardsmith.core.ledger import EXCERPT_BYTES
from shardsmith.sources.columns import ColumnError, Columns, choose_in_schema
from shardsmith.sources.compression import HEAD_BYTES, decompressed, is_compressed, read_head
from shardsmith.sources.faults import Fault, with_faults
from shardsmith.sources.layout import Part, ReadOptions, Rows
from shardsmith.sources.selecting import select

SUFFIXES: tuple[str, ...] = (".txt", ".text", ".md")
MAGIC: tuple[bytes, ...] = ()
BUFFER_BYTES = 1 << 20

_SCHEMA = pa.schema({"text": pa.large_binary()})
_SIGNATURE_BYTES = 8
# Compression shrinks a text about this much.
_USUAL_RATIO = 4


def refuse_other_content(head: bytes) -> None:
    """Raise if a file that is named like text starts like something else."""
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise DataError("it is UTF-16 or UTF-32, and text must be UTF-8", "Save it as UTF-8.")
    if b"\0" in head[:_SIGNATURE_BYTES]:
        raise DataError("it is binary, or UTF-16, and text must be UTF-8", "Save it as UTF-8, or leave it out.")
    if head.startswith(b"version https://git-lfs"):
        raise DataError("it is a Git LFS pointer, not the data", "Run `git lfs pull`.")


def probe(file: io.BufferedReader, options: ReadOptions) -> tuple[Columns, list[Part]]:
    refuse_other_content(read_head(file))
    growth = _USUAL_RATIO if is_compressed(file.peek()) else 1
    size = file.seek(0, io.SEEK_END)
    return choose(options), [Part(size, rows=1, text_bytes=growth * size)]


@lru_cache(maxsize=16)
def choose(options: ReadOptions) -> Columns:
    if options.tokens:
        raise ColumnError("it is plain text, and holds no token ids", "Use `run` to tokenize it, or leave it out.")
    return choose_in_schema(_SCHEMA, options)


def read_schema(file: io.BufferedReader, names: Sequence[str], sample_bytes: int) -> pa.Schema:
    return pa.schema({"text": pa.string()})


def read(file: io.BufferedReader, columns: Columns, part: Part, options: ReadOptions) -> Rows:
    yield as_rows([read_document(file, options.max_bytes)], columns, options), 1.0


def read_document(file: io.BufferedReader, max_bytes: int) -> bytes:
    """Return the text without its BOM. A text over the size limit is cut, but stays over the limit."""
    content = decompressed(file)
    # Reading up to the limit at once would reserve that much memory for every small file.
    data = content.read(HEAD_BYTES)
    refuse_other_content(data)
    if len(data) == HEAD_BYTES:
        # Without the CR of each line, the text may be half as large.
        data += content.read(2 * max_bytes + len(codecs.BOM_UTF8) + 1)
    return _clean(data)


def document_in(data: bytes, max_bytes: int) -> bytes:
    """Do the same for a small file that is in memory."""
    if is_compressed(data):
        return read_document(io.BufferedReader(io.BytesIO(data)), max_bytes)
    refuse_other_content(data)
    return _clean(data)


def _clean(data: bytes) -> bytes:
    """Undo what Windows adds to a text. Mixed line ends are the text's own, and stay."""
    data = data.removeprefix(codecs.BOM_UTF8)
    if b"\r" in data and data.count(b"\n") == data.count(b"\r\n"):
        return data.replace(b"\r\n", b"\n")
    return data


def as_rows(documents: list[bytes], columns: Columns, options: ReadOptions) -> pa.RecordBatch:
    [rows] = select(pa.record_batch([documents], schema=_SCHEMA), columns)
    detail = (
        f"over the limit of {options.max_bytes:,} bytes (--max-document-bytes), since a text file is one document. "
        "Save many documents as JSON Lines"
    )
    too_large = {
        row: Fault("too_large", detail, data[:EXCERPT_BYTES], len(data))
        for row, data in enumerate(documents)
        if len(data) > options.max_bytes
    }
    return with_faults(rows, too_large)
