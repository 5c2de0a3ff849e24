"""An index of the pages of a packed Parquet shard, with which a reader fetches a few sequences of a row group.

Arrow reads a whole row group at a time, which is many times what one rank needs for a training step. Smaller row
groups would make the footer of a large shard too slow to parse. So each row group is followed by an index of its
pages, and the footer says where these indexes lie. Parquet allows such gaps, and other readers skip them.
"""

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from shardsmith.core.batch import Ids

_FOOTER_KEY = b"shardsmith.page_index"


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


def encode_index(index: GroupIndex) -> bytes:
    return msgspec.msgpack.encode(index)


def describe_indexes(places: list[tuple[int, int]]) -> dict[bytes, bytes]:
    """Return the entry of the footer that gives the bytes at which the index of each row group starts and ends."""
    return {_FOOTER_KEY: msgspec.json.encode(places)}


def index_places(footer: pq.FileMetaData) -> list[tuple[int, int] | None]:
    """For each row group, return the bytes at which its index starts and ends, or None if it has no index."""
    stored = (footer.metadata or {}).get(_FOOTER_KEY)
    if stored is None:
        return [None] * int(footer.num_row_groups)
    return msgspec.json.decode(stored, type=list[tuple[int, int] | None])


def decode_index(data: memoryview) -> GroupIndex:
    return msgspec.msgpack.decode(data, type=GroupIndex)


def decode_pages(data: memoryview, pages: list[Page]) -> list[Ids]:
    """Return the values of consecutive pages. `data` starts where the first of them starts."""
    codec, base = pa.Codec("zstd"), pages[0].start
    values: list[Ids] = []
    for page in pages:
        content = codec.decompress(data[page.start - base : page.end - base], page.size)
        # The repetition and definition levels come first. No list is empty or has a null, so they can be skipped.
        values.append(np.frombuffer(content, "<i4", page.count, page.size - 4 * page.count))
    return values
