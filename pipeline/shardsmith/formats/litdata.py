"""A LitData chunk: the number of items, the byte at which each item starts, then the items. It is only read.

All numbers in the table are uint32, and the table ends with the size of the file. In a chunk that was written for
`TokensLoader`, an item is the ids of one document.
"""

import itertools
import re

import numpy as np
import pyarrow as pa

from shardsmith.formats.base import INDEX_ROWS, File, Files, Format, Index, ShardFault, Stream

_NAME = re.compile(r"chunk-\d+-\d+\.bin")
# A list of ids is stored with one field for each id.
_MOST_FIELDS = 1 << 16


def _detect(files: Files) -> bool:
    """Whether the file starts with a table whose first entry points just past the table."""
    data = files["data"]
    count, first = np.frombuffer(data.head(8).ljust(8, b"\0"), "<u4").tolist()
    if first != 4 * (count + 2) or first > data.size:
        return False
    # Two ids can look like that by chance, so the name or the table's last entry must agree.
    return bool(_NAME.fullmatch(data.name)) or int(data.array("<u4", first - 4, 1)[0]) == data.size


def _describe(files: Files) -> Stream:
    data = files["data"]
    count, start = data.array("<u4", 0, 2).tolist()
    end = int(data.array("<u4", start - 4, 1)[0])
    if end != data.size:
        cause = f"its LitData table ends at byte {end:,}, but the file has {data.size:,} bytes"
        raise ShardFault("cut_short" if end > data.size else "bad_header", cause, "Copy or write it again.")
    bounds = data.array("<u4", 4, min(count, 4) + 1).tolist()
    if count and all(_has_fields(data, *span) for span in itertools.pairwise(bounds)):
        raise ShardFault(
            "other_format",
            "it is a LitData chunk whose items are serialized objects, not the plain ids of `TokensLoader`",
            "Read it with `litdata`, and save the ids as a Parquet column named input_ids.",
        )
    return Stream(None, "its LitData table", start, has_index=True)


def _has_fields(data: File, start: int, end: int) -> bool:
    """Whether an item starts with the sizes of its fields, as items do under LitData's default loader."""
    if not start < end <= data.size:
        return False
    sizes = data.array("<u4", start, min((end - start) // 4, _MOST_FIELDS)).astype(np.int64)
    return bool((np.cumsum(sizes + 4) == end - start).any())


def _index(files: Files, stream: Stream, document: int, token: int) -> Index:
    assert stream.dtype
    count, width = stream.start // 4 - 2, np.dtype(stream.dtype).itemsize
    for first in range(document, count, INDEX_ROWS):
        ends = files["data"].array("<u4", 4 * (first + 2), min(INDEX_ROWS, count - first)).astype(np.int64)
        tokens, rest = np.divmod(ends - stream.start, width)
        if rest.any():
            cause = f"its LitData table has an item that is not a whole number of {8 * width}-bit ids"
            raise ShardFault("bad_header", cause, "Check --input-dtype, and that the items are ids.")
        yield pa.record_batch({"end": tokens})


FORMAT = Format("litdata", ".bin", "int32", "LitData", detect=_detect, describe=_describe, index=_index)
