"""Read any span of a packed shard, fetching little more than its bytes and checking all that are fetched."""

import itertools
from abc import ABC, abstractmethod
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from operator import attrgetter
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from shardsmith.core.batch import Flags, Ids, Offsets, offsets_of
from shardsmith.core.columns import IGNORED_LABEL, PER_TOKEN, SEQ_LENGTHS
from shardsmith.core.digests import BLOCK_CHECKSUM_BYTES
from shardsmith.core.recipe import Recipe
from shardsmith.dataset.cache import Cache
from shardsmith.dataset.damage import CheckedFile, open_checked
from shardsmith.dataset.schema import UNLISTED_BYTES
from shardsmith.formats import FORMATS, page_index
from shardsmith.formats.page_index import GroupIndex, Page
from shardsmith.loader.spans import Layout, Span, join_spans
from shardsmith.loader.tables import Table
from shardsmith.sources.discovery import InputFile
from shardsmith.storage import for_each

# About the memory that a byte of a footer takes once it is parsed, and that a page takes in an index.
_FOOTER_GROWTH, _PAGE_BYTES = 10, 256
# A page holds whole documents. One of more ids than this is kept, since many steps may each need a part of it.
_LONG_PAGE = 1 << 16
_NOT_PROVENANCE = ("input_ids", *PER_TOKEN, SEQ_LENGTHS, "tokens")


def open_shard(file: InputFile, recipe: Recipe, reads_mask: bool, cache: Cache) -> "PackedShard":
    """Open a shard. Unless it `reads_mask`, every id but the padding counts as trained."""
    kind = _BinaryShard if FORMATS[recipe.format].is_flat else _ParquetShard
    return kind(file, recipe, reads_mask, cache)


class PackedShard(ABC):
    """An open shard. A position in it counts stored ids, with padding. Threads may share it.

    Its `_table` is the Parquet file that holds its provenance: the shard itself, or else its side file. The table is
    read one row group at a time, into a cache that all open shards share.
    """

    _table: Table

    def __init__(self, file: InputFile, recipe: Recipe, reads_mask: bool, cache: Cache) -> None:
        self._file, self._recipe, self._reads_mask, self._cache = file, recipe, reads_mask, cache
        self._open()
        if seq_len := recipe.seq_len:
            ends = list(itertools.accumulate(group.num_rows * seq_len for group in self._table.groups))
        else:
            ends = self._find_group_ends()
        self._group_starts = [0, *ends]

    @property
    def stored_ids(self) -> int:
        return self._group_starts[-1]

    def count_bytes(self) -> int:
        """Estimate the memory of the footer, the block checksums and the small files, which are kept whole."""
        block_bytes = FORMATS[self._recipe.format].packed_block_bytes
        sizes = [file.size for file in self._file.files.values()]
        files = sum(size if size <= UNLISTED_BYTES else size // block_bytes * BLOCK_CHECKSUM_BYTES for size in sizes)
        return files + _FOOTER_GROWTH * int(self._table.footer.serialized_size)

    def read(self, start: int, stop: int) -> Span:
        spans = []
        for group, first, end in divide_span(self._group_starts, start, stop):
            layout = self._layout(group).cut(first, end)
            spans.append(Span(*self._read_tokens(group, first, end), layout))
        return join_spans(spans)

    def read_pieces(self, start: int, stop: int) -> pa.RecordBatch:
        """Return the stored pieces that have an id in a span: their columns, `sequence`, `offset` and `tokens`."""
        found = []
        for group, first, end in divide_span(self._group_starts, start, stop):
            layout = self._layout(group)
            parts, is_piece = layout.find_parts(first, end), ~layout.is_padding
            found.append(self._pieces(group).slice(is_piece[: parts.start].sum(), is_piece[parts].sum()))
        return pa.concat_batches(found)

    def _layout(self, group: int) -> Layout:
        return self._cache.get(
            (self._file.source, group, "layout"),
            lambda: self._read_layout(group),
            lambda layout: layout.offsets.nbytes + layout.is_padding.nbytes,
        )

    def _read_layout(self, group: int) -> Layout:
        if not self._recipe.seq_len:
            lengths = self._read_lengths(group)
            return Layout(offsets_of(lengths), np.zeros(len(lengths), bool))
        # A padded sequence has one more length than it has pieces. `origin` is the smallest column that counts those.
        rows = self._table.read(group, [SEQ_LENGTHS, "origin"])
        parts, pieces = (_as_numpy(pc.list_value_length(rows[name])) for name in (SEQ_LENGTHS, "origin"))
        is_padding = np.zeros(parts.sum(), bool)
        is_padding[parts.cumsum() - 1] = parts > pieces
        return Layout(offsets_of(_as_numpy(rows[SEQ_LENGTHS].flatten())), is_padding)

    def _pieces(self, group: int) -> pa.RecordBatch:
        key = self._file.source, group, "pieces"
        return self._cache.get(key, lambda: self._read_pieces(group), attrgetter("nbytes"))

    def _read_pieces(self, group: int) -> pa.RecordBatch:
        names = [name for name in self._table.names if name not in _NOT_PROVENANCE]
        rows = self._table.read(group, names)
        if self._recipe.seq_len:
            columns = {name: rows[name].flatten() for name in names}
            sequences = _as_numpy(pc.list_parent_indices(rows["origin"]))
        else:
            columns = {name: rows[name] for name in names}
            sequences = np.arange(len(rows))
        offsets, is_padding = self._layout(group)
        columns["sequence"] = sequences + sum(earlier.num_rows for earlier in self._table.groups[:group])
        columns["offset"] = offsets[:-1][~is_padding] + self._group_starts[group]
        columns["tokens"] = np.diff(offsets)[~is_padding]
        return pa.record_batch(columns)

    @abstractmethod
    def _open(self) -> None:
        """Open the files that will be read, and set `_table`."""

    @abstractmethod
    def _find_group_ends(self) -> list[int]:
        """For a shard of whole documents, return the position at which each row group ends."""

    @abstractmethod
    def _read_lengths(self, group: int) -> Offsets:
        """For a shard of whole documents, return the length of each in a row group."""

    @abstractmethod
    def _read_tokens(self, group: int, start: int, stop: int) -> tuple[Ids, Flags | None]:
        """Return some ids of a row group, counted from its start, and their loss mask."""


class _BinaryShard(PackedShard):
    """Ids and masks lie back to back in their files. The trainer's own index is not read."""

    def _open(self) -> None:
        self._files: dict[str, CheckedFile] = {}
        roles = ["data", "provenance", "mask"] if self._reads_mask else ["data", "provenance"]
        for_each(self._open_file, roles, [self._file.location])

    def _open_file(self, role: str) -> None:
        self._files[role] = file = open_checked(self._file, role)
        if role == "provenance":
            self._table = Table(file)
        elif role == "data":
            self._header_bytes = FORMATS[self._recipe.format].describe({"data": file.as_file()}).start

    def _find_group_ends(self) -> list[int]:
        groups = range(len(self._table.groups))
        sizes = for_each(lambda group: int(self._layout(group).offsets[-1]), groups, [self._file.location])
        return list(itertools.accumulate(sizes))

    def _read_lengths(self, group: int) -> Offsets:
        return _as_numpy(self._table.read(group, ["tokens"])["tokens"])

    def _read_tokens(self, group: int, start: int, stop: int) -> tuple[Ids, Flags | None]:
        first, dtype = self._group_starts[group] + start, np.dtype(self._recipe.dtype)
        at = self._header_bytes + first * dtype.itemsize
        ids = np.frombuffer(self._files["data"].read(at, at + (stop - start) * dtype.itemsize), dtype)
        if not self._reads_mask:
            return ids, None
        return ids, np.frombuffer(self._files["mask"].read(first, first + stop - start), np.uint8) != 0


class _ParquetShard(PackedShard):
    """Ids and labels are read page by page. A row group that has no page index is read whole."""

    def _open(self) -> None:
        self._table = Table(open_checked(self._file, "data"))
        self._index_places = page_index.index_places(self._table.footer)

    def _find_group_ends(self) -> list[int]:
        return list(itertools.accumulate(group.column(0).num_values for group in self._table.groups))

    def _read_lengths(self, group: int) -> Offsets:
        if index := self._index(group):
            return np.array(index.lengths)
        return _as_numpy(pc.list_value_length(self._whole_column(group, "input_ids")))

    def _read_tokens(self, group: int, start: int, stop: int) -> tuple[Ids, Flags | None]:
        ids = self._read_column(group, "input_ids", start, stop)
        if not self._reads_mask:
            return ids, None
        return ids, self._read_column(group, "labels", start, stop) != IGNORED_LABEL

    def _read_column(self, group: int, name: str, start: int, stop: int) -> Ids:
        index = self._index(group)
        if index is None:
            return _as_numpy(self._whole_column(group, name).flatten())[start:stop]
        pages, first = index.pages[name], attrgetter("first")
        pages = pages[bisect_right(pages, start, key=first) - 1 : bisect_left(pages, stop, key=first)]
        if any(page.count > _LONG_PAGE for page in pages):
            values = list(map(self._shared_page, pages))
        else:
            values = self._read_pages(pages)
        values[-1] = values[-1][: stop - pages[-1].first]
        values[0] = values[0][start - pages[0].first :]
        return np.concatenate(values)

    def _read_pages(self, pages: list[Page]) -> list[Ids]:
        return page_index.decode_pages(self._table.file.read(pages[0].start, pages[-1].end), pages)

    def _shared_page(self, page: Page) -> Ids:
        key = self._file.source, page.start, "page"
        return self._cache.get(key, lambda: self._read_pages([page])[0], attrgetter("nbytes"))

    def _index(self, group: int) -> GroupIndex | None:
        place = self._index_places[group]
        if place is None:
            return None
        return self._cache.get(
            (self._file.source, group, "index"),
            lambda: page_index.decode_index(self._table.file.read(*place)),
            lambda index: _PAGE_BYTES * (sum(map(len, index.pages.values())) + len(index.lengths) // 8),
        )

    def _whole_column(self, group: int, name: str) -> pa.ListArray:
        key = self._file.source, group, name
        return self._cache.get(key, lambda: self._table.read(group, [name])[name], attrgetter("nbytes"))


def _as_numpy(numbers: pa.Array) -> NDArray[Any]:
    # `to_numpy` would import pandas if that is installed, which takes longer than all else before the first batch.
    return np.from_dlpack(numbers)


def divide_span(starts: list[int], start: int, stop: int) -> Iterator[tuple[int, int, int]]:
    """Divide a span among shards or row groups. `starts` has the position of each, followed by the end of the last.

    Yield the number of each that holds a part of the span, and where that part starts and ends in it.
    """
    for number in range(bisect_right(starts, start) - 1, bisect_left(starts, stop)):
        yield number, max(start - starts[number], 0), min(stop, starts[number + 1]) - starts[number]
