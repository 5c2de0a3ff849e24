"""Write the columns of a Parquet shard that have a value for each token.

Arrow works out the levels of a list value by value, and it compresses `labels` although most of their pages equal
those of `input_ids`. That would be half the time of `pack`. So these pages are made here, where a list's levels are a
few bytes. Arrow writes all other columns and the footer, with nulls in place of the tokens. The footer's entries for
the token columns are then pointed at the real pages.
"""

import io
import itertools
from collections.abc import Iterator
from functools import lru_cache
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from shardsmith.core.batch import Batch, Ids, portion_bounds
from shardsmith.core.columns import IGNORED_LABEL, PER_TOKEN
from shardsmith.core.errors import DataError
from shardsmith.formats import thrift
from shardsmith.formats.page_index import GroupIndex, Page, describe_indexes, encode_index

# A data page of version 1 with plain values and run-length encoded levels. Its two sizes and its count go in between.
_PAGE_HEADER = b"\x15\x00\x15%b\x15%b\x2c\x15%b\x15\x00\x15\x06\x15\x06\x00\x00"
_DEFINED = b"\x03"
"""The definition level of a value that is there, in a list that is there."""
_BUFFER_BYTES = 1 << 16
# A page's size is a signed 32-bit number of bytes.
_MOST_PAGE_TOKENS = 500_000_000
# The footer ends with its size in four bytes, and with `PAR1`.
_TRAILER_BYTES = 8
# The numbers of the fields of parquet.thrift that say where a column's pages are.
_ROW_GROUPS = 4
_COLUMNS, _GROUP_SIZE, _GROUP_START, _GROUP_STORED = 1, 2, 5, 6
_CHUNK_OFFSET, _CHUNK_METADATA = 2, 3
_VALUES, _SIZE, _STORED, _START = 5, 6, 7, 9


class _EncodedPage(NamedTuple):
    header: bytes
    body: bytes
    values: int
    size: int
    """The bytes of the body once it is decompressed."""


class _Chunk(NamedTuple):
    """The pages of one column in one row group."""

    values: int
    size: int
    stored: int
    start: int


class PagedWriter:
    """Writes row groups whose token columns come first, in pages of about `page_tokens`."""

    def __init__(self, file: BinaryIO, schema: pa.Schema, page_tokens: int, options: dict[str, Any]) -> None:
        """The `options` are those of Arrow's writer. They must ask for zstd, and leave the token columns plain."""
        self.token_columns = [name for name in schema.names if name in ("input_ids", *PER_TOKEN)]
        self._page_tokens, self._codec = page_tokens, pa.Codec("zstd", options["compression_level"])
        self._sink = _Sink(file)
        # Arrow takes its offsets from this stream, so they count the pages that are written here.
        self._stream = pa.BufferedOutputStream(pa.PythonFile(self._sink, mode="w"), _BUFFER_BYTES)
        self._writer = pq.ParquetWriter(self._stream, schema, write_page_index=False, **options)
        self._chunks: list[list[_Chunk]] = []
        self._index_places: list[tuple[int, int]] = []

    def write_group(self, tokens: Batch, others: pa.Table) -> dict[str, list[Page]]:
        """Write one row group, and return where its ids and labels lie.

        `others` has every column of the schema, with nulls in the token columns.
        """
        chunks, written = [], {}
        for name, pages in self._encode_columns(tokens):
            start = at = self._stream.tell()
            first, places = 0, []
            for page in pages:
                at += len(page.header) + len(page.body)
                places.append(Page(first, page.values, at - len(page.body), at, page.size))
                first += page.values
            self._stream.write(b"".join(part for page in pages for part in (page.header, page.body)))
            chunks.append(_Chunk(first, sum(len(page.header) + page.size for page in pages), at - start, start))
            if name != "attention_mask":
                written[name] = places
        self._writer.write_table(others, row_group_size=len(others))
        self._chunks.append(chunks)
        return written

    def write_index(self, index: GroupIndex) -> None:
        """Write the index of the last row group. Either every group of a file has one, or none has."""
        start = self._stream.tell()
        self._stream.write(encode_index(index))
        self._index_places.append((start, self._stream.tell()))

    def _encode_columns(self, tokens: Batch) -> Iterator[tuple[str, list[_EncodedPage]]]:
        ids, lengths = np.ascontiguousarray(tokens.ids, "<i4"), tokens.lengths.tolist()
        rows = portion_bounds(tokens.offsets, self._page_tokens)
        spans = list(itertools.starmap(slice, itertools.pairwise(tokens.offsets[rows].tolist())))
        levels = [_encode_levels(lengths[first:stop]) for first, stop in itertools.pairwise(rows.tolist())]
        pages = [self._encode_page(own, ids[span]) for own, span in zip(levels, spans, strict=True)]
        yield "input_ids", pages
        if "attention_mask" in self.token_columns:
            assert tokens.attention is not None
            # The loader never reads this column, so one page will do.
            yield "attention_mask", [self._encode_page(_encode_levels(lengths), tokens.attention.astype("<i4"))]
        if "labels" in self.token_columns:
            pages = list(pages)
            if tokens.trained is not None:
                labels = ids.copy()
                labels[~tokens.trained] = IGNORED_LABEL
                is_as_ids = np.logical_and.reduceat(tokens.trained, tokens.offsets[rows[:-1]])
                for number in np.flatnonzero(~is_as_ids).tolist():
                    pages[number] = self._encode_page(levels[number], labels[spans[number]])
            yield "labels", pages

    def _encode_page(self, levels: bytes, values: Ids) -> _EncodedPage:
        if len(values) > _MOST_PAGE_TOKENS:
            raise DataError(
                f"A sequence has over {_MOST_PAGE_TOKENS:,} tokens, which is more than a Parquet page holds.",
                "Split it with --max-length, or write a binary format.",
            )
        content = b"".join((levels, values.data))
        body = self._codec.compress(content, asbytes=True)
        header = _PAGE_HEADER % tuple(map(thrift.encode_integer, (len(content), len(body), len(values))))
        return _EncodedPage(header, body, len(values), len(content))

    def close(self) -> None:
        """Write the footer. The file stays open."""
        if not self._writer.is_open:
            return
        with self._stream, self._writer:
            if self._index_places:
                self._writer.add_key_value_metadata(describe_indexes(self._index_places))
            self._stream.flush()
            self._sink.held = ending = io.BytesIO()
        data, groups = ending.getvalue(), iter(self._chunks)
        start = len(data) - _TRAILER_BYTES - int.from_bytes(data[-_TRAILER_BYTES:-4], "little")
        footer = thrift.edit_items(data[start:], _ROW_GROUPS, lambda group: _point_at(next(groups), group))
        self._sink.file.write(data[:start] + footer + len(footer).to_bytes(4, "little") + data[-4:])


class _Sink(io.RawIOBase):
    """Passes Arrow's bytes on to a file, until it is given a buffer to hold them in."""

    def __init__(self, file: BinaryIO) -> None:
        self.file = file
        self.held: io.BytesIO | None = None

    def writable(self) -> bool:
        return True

    def write(self, data: Any, /) -> int:
        return (self.held or self.file).write(data)


def _encode_levels(lengths: list[int]) -> bytes:
    """Return the repetition levels and then the definition levels of lists that have these lengths, and no nulls."""
    repetition, definition = b"".join(map(_repetition_levels, lengths)), _run(sum(lengths), _DEFINED)
    return b"".join(len(levels).to_bytes(4, "little") + levels for levels in (repetition, definition))


@lru_cache(1 << 14)
def _repetition_levels(length: int) -> bytes:
    """The level 0 starts a list, and each level 1 continues it."""
    if length < 1:
        raise ValueError("a sequence has no ids")
    return _run(1, b"\0") + (_run(length - 1, b"\1") if length > 1 else b"")


def _run(count: int, level: bytes) -> bytes:
    return thrift.encode_unsigned(2 * count) + level


def _point_at(chunks: list[_Chunk], group: thrift.Struct) -> None:
    """Make the footer's entry for a row group describe these pages, in place of the nulls that Arrow wrote."""
    _, columns = group[_COLUMNS][1]
    for chunk, column in zip(chunks, columns, strict=False):
        metadata = column[_CHUNK_METADATA][1]
        # The later fields are optional, and count the pages and the levels of the nulls.
        for number in [number for number in metadata if number > _START]:
            del metadata[number]
        for number, value in zip((_VALUES, _SIZE, _STORED, _START), chunk, strict=True):
            metadata[number][1] = value
        column[_CHUNK_OFFSET][1] = 0
    group[_GROUP_START][1] = chunks[0].start
    group[_GROUP_SIZE][1] = sum(column[_CHUNK_METADATA][1][_SIZE][1] for column in columns)
    group[_GROUP_STORED][1] = sum(column[_CHUNK_METADATA][1][_STORED][1] for column in columns)
