"""Plain text input, plain or compressed. The whole file is one document."""

import codecs
import io
from collections.abc import Sequence

import pyarrow as pa

from shardsmith.core.errors import DataError
from shardsmith.core.ledger import EXCERPT_BYTES
from shardsmith.sources.columns import ColumnError, Columns, choose_in_schema
from shardsmith.sources.compression import HEAD_BYTES, decompressed, read_head
from shardsmith.sources.faults import Fault, with_faults
from shardsmith.sources.layout import Part, ReadOptions, Rows
from shardsmith.sources.selecting import select

SUFFIXES: tuple[str, ...] = (".txt", ".text", ".md")
MAGIC: tuple[bytes, ...] = ()
BUFFER_BYTES = 1 << 20

_SCHEMA = pa.schema({"text": pa.large_binary()})
_SIGNATURE_BYTES = 8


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
    return choose(options), [Part(file.seek(0, io.SEEK_END), rows=1)]


def choose(options: ReadOptions) -> Columns:
    if options.tokens:
        raise ColumnError("it is plain text, and holds no token ids", "Use `run` to tokenize it, or leave it out.")
    return choose_in_schema(_SCHEMA, options)


def read_schema(file: io.BufferedReader, names: Sequence[str], sample_bytes: int) -> pa.Schema:
    return pa.schema({"text": pa.string()})


def read(file: io.BufferedReader, columns: Columns, part: Part, options: ReadOptions) -> Rows:
    yield as_rows([read_document(file, options)], columns, options), 1.0


def read_document(file: io.BufferedReader, options: ReadOptions) -> bytes:
    """Return the text without its BOM. A text over the size limit is cut, but stays over the limit."""
    content, most = decompressed(file), options.max_bytes
    # Reading up to the limit at once would reserve that much memory for every small file.
    data = content.read(HEAD_BYTES)
    refuse_other_content(data)
    if len(data) == HEAD_BYTES:
        data += content.read(2 * most + len(codecs.BOM_UTF8) + 1)
    return clean(data)


def clean(data: bytes) -> bytes:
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
