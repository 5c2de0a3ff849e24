"""An index of the pages of a packed Parquet shard, with which a reader fetches a few sequences of a row group.

Arrow reads a whole row group at a time, which is many times what one rank needs for a training step. Smaller row
groups would make the footer of a large shard too slow to parse. So each row group is followed by an index of its
pages, and the footer says where these indexes lie. Parquet allows such gaps, and other readers skip them.
"""

import io
import re
from typing import Any, BinaryIO

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from shardsmith.core.batch import Ids, Offsets

_FOOTER_KEY = b"shardsmith.page_index"
_BUFFER_BYTES = 1 << 20
_NUMBER = rb"[\x80-\xff]*[\x00-\x7f]"
# The two page headers that Arrow writes for a column without statistics, in Thrift's compact protocol.
_PAGE_HEADER = re.compile(
    rb"\x15[\x00\x04]\x15(?P<size>%b)\x15(?P<stored>%b)" % (_NUMBER, _NUMBER)
    + rb"(?:\x2c\x15(?P<values>%b)\x15(?P<encoding>.)\x15\x06\x15\x06(?:\x1c\x00)?" % _NUMBER
    + rb"|\x4c\x15%b\x15.[\x11\x12]?)\x00\x00" % _NUMBER,
    re.DOTALL,
)
_PLAIN = b"\x00"


class Page(msgspec.Struct, array_like=True, gc=False):
    """A zstd frame whose content ends in `count` 32-bit values."""

    first: int
    """The number of its first value in the row group."""
    count: int
    start: int
    end: int
    """Where its compressed bytes start and end in the file."""
    size: int
    """Its bytes once it is decompressed."""


class GroupIndex(msgspec.Struct):
    """The index of one row group."""

    pages: dict[str, list[Page]]
    """The pages of `input_ids`, and of `labels` if the shard has them."""
    lengths: list[int]
    """The length of each sequence. It is empty after `pack --seq-len`, which gives all the same length."""


class IndexingSink:
    """Passes the bytes of a Parquet writer on to a file, and adds an index after each row group."""

    def __init__(self, file: BinaryIO, token_columns: list[str]) -> None:
        """`token_columns` are the first columns of the table, which have a value for each token."""
        self._recorder, self._token_columns = _Recorder(file), token_columns
        # The buffer saves two calls into Python for each page.
        self.stream = pa.BufferedOutputStream(pa.PythonFile(self._recorder, mode="w"), _BUFFER_BYTES)
        self._places: list[tuple[int, int] | None] = []

    def write_group(self, writer: pq.ParquetWriter, rows: pa.Table, tokens: int, lengths: Offsets | None) -> None:
        """Write these rows as one row group, and then its index."""
        self.stream.flush()
        self._recorder.take()
        start = self.stream.tell()
        writer.write_table(rows, row_group_size=len(rows))
        self.stream.flush()
        pages = _find_pages(self._recorder.take(), start, self._token_columns, tokens)
        if pages is None:
            # Another release of Arrow may write other headers. Readers then take this row group whole.
            self._places.append(None)
            return
        start = self.stream.tell()
        self.stream.write(msgspec.msgpack.encode(GroupIndex(pages, [] if lengths is None else lengths.tolist())))
        self._places.append((start, self.stream.tell()))

    def close(self, writer: pq.ParquetWriter) -> None:
        """Write the footer. The file stays open."""
        if writer.is_open:
            with self.stream, writer:
                writer.add_key_value_metadata({_FOOTER_KEY: msgspec.json.encode(self._places)})


class _Recorder(io.RawIOBase):
    """Writes to a file, and keeps the bytes until they are taken."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._written: list[bytes] = []

    def writable(self) -> bool:
        return True

    def write(self, data: Any, /) -> int:
        self._written.append(bytes(data))
        return self._file.write(data)

    def take(self) -> bytes:
        written, self._written = self._written, []
        return b"".join(written)


def _find_pages(group: bytes, start: int, columns: list[str], tokens: int) -> dict[str, list[Page]] | None:
    """Follow the page headers of a row group that lies at byte `start` of its file."""
    found: dict[str, list[Page]] = {name: [] for name in columns if name != "attention_mask"}
    at = 0
    for name in columns:
        first = 0
        while first < tokens:
            header = _PAGE_HEADER.match(group, at)
            if header is None or (name in found and header["encoding"] != _PLAIN):
                return None
            at = header.end() + _decode_number(header["stored"])
            # A dictionary page holds no values of the column.
            count = _decode_number(header["values"] or b"")
            if name in found:
                found[name].append(Page(first, count, start + header.end(), start + at, _decode_number(header["size"])))
            first += count
    return found


def _decode_number(data: bytes) -> int:
    """Decode a Thrift integer that is not negative: seven bits a byte, the lowest first, and doubled."""
    number = 0
    for byte in reversed(data):
        number = number << 7 | byte & 0x7F
    return number >> 1


def index_places(footer: pq.FileMetaData) -> list[tuple[int, int] | None]:
    """For each row group, return the bytes at which its index starts and ends, or None if it has no index."""
    stored = (footer.metadata or {}).get(_FOOTER_KEY)
    if stored is None:
        return [None] * int(footer.num_row_groups)
    return msgspec.json.decode(stored, type=list[tuple[int, int] | None])


def decode_index(data: bytes) -> GroupIndex:
    return msgspec.msgpack.decode(data, type=GroupIndex)


def decode_pages(data: bytes, pages: list[Page]) -> list[Ids]:
    """Return the values of consecutive pages. `data` starts where the first of them starts."""
    codec, view, base = pa.Codec("zstd"), memoryview(data), pages[0].start
    values: list[Ids] = []
    for page in pages:
        content = codec.decompress(view[page.start - base : page.end - base], page.size)
        # The repetition and definition levels come first. No list is empty or has a null, so they can be skipped.
        values.append(np.frombuffer(content, "<i4", page.count, page.size - 4 * page.count))
    return values
