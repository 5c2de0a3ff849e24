"""What a format consists of, and the files that its reader is given."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, BinaryIO, Protocol

import numpy as np
import pyarrow as pa
from numpy.typing import DTypeLike, NDArray

from shardsmith.config.options import Dtype
from shardsmith.core.batch import Batch
from shardsmith.core.errors import ConfigError, DataError
from shardsmith.core.recipe import Recipe
from shardsmith.storage import Location, Stat
from shardsmith.tokenizer.backend import id_bits

INDEX_ROWS = 1 << 16
"""Index entries read at a time, whatever a header claims."""
BY_EOS = "If every document ends in EOS, `repair --ignore-index` finds them without the index."


class ShardFault(DataError):
    """A shard's files contradict each other or their content."""

    def __init__(self, kind: str, cause: str, remedy: str, document: int | None = None, flags: str = "") -> None:
        super().__init__(f"{cause}. {remedy}")
        self.kind, self.cause, self.remedy, self.document = kind, cause, remedy, document
        self.flags = flags
        """The options with which `repair` can read the shard, if any."""


def bad_index(cause: str, document: int | None = None) -> ShardFault:
    return ShardFault("bad_index", cause, f"Restore the index. {BY_EOS}", document, "--ignore-index")


def wrong_width(cause: str, dtype: str) -> ShardFault:
    flags = f"--input-dtype {dtype}"
    bits = np.dtype(dtype).itemsize * 8
    return ShardFault("wrong_width", f"{cause}, so they are likely {bits}-bit", f"Read it with {flags}.", None, flags)


@dataclass(frozen=True)
class File:
    location: Location
    stat: Stat

    @property
    def name(self) -> str:
        return self.location.path.rpartition("/")[2]

    @property
    def size(self) -> int:
        return self.stat.size

    def head(self, count: int) -> bytes:
        return self.location.read_range(0, min(count, self.size)) if self.size else b""

    def array(self, dtype: DTypeLike, start: int, count: int) -> NDArray[Any]:
        """`count` items from byte `start` on."""
        end = start + count * np.dtype(dtype).itemsize
        data = self.location.read_range(start, end) if count and end <= self.size else b""
        if len(data) != end - start:
            raise DataError(f"{self.name} ends before byte {end:,}. Run again once it is no longer being written.")
        return np.frombuffer(data, dtype)


Files = dict[str, File]
"""A shard's files by role: `data`, and any of `index`, `mask`, `metadata` and `provenance`.

If there is a `label_index`, the `mask` is a GPT-NeoX label shard, and not a byte for each token.
`previous` and `next` are the neighbours of a numbered file.
"""


@dataclass(frozen=True)
class Stream:
    """What a shard's files say about its run of ids."""

    dtype: str | None = None
    declared_in: str = ""
    start: int = 0
    """The bytes before the first id."""
    tokens: int | None = None
    row_length: int | None = None
    tokenizer: str | None = None


Index = Iterator[pa.RecordBatch]
"""For consecutive documents, the token at which each ends (`end`), and perhaps its `id`."""


@dataclass(frozen=True)
class ShardSpec:
    recipe: Recipe
    tokenizer: str
    masked: bool
    """Whether shards hold a loss mask."""
    has_id: bool = False


class Writer(Protocol):
    def write(self, batch: Batch) -> None: ...

    def close(self) -> None: ...


NewFile = Callable[[str], BinaryIO]
"""Gives a writer the file in which to finish what will be published with this suffix. The writer leaves it open."""


@dataclass(frozen=True)
class Format:
    name: str
    suffix: str
    wide: Dtype
    """The type of its 32-bit ids."""
    holds_mask: bool = False
    holds_rows: bool = False
    """Whether its trainer can take packed rows as they are, and leave out their padding."""
    scans_for_eos: bool = False
    """Whether its trainer finds documents by their EOS."""
    writer: Callable[[NewFile, ShardSpec], Writer] | None = None
    sides: Callable[[str], dict[str, str]] = lambda name: {}
    """For a token file's name: each name that a side file of it may have -> its role."""
    describe: Callable[[Files], Stream] = lambda files: Stream()
    index: Callable[[Files, Stream, int, int], Index] | None = None
    """Reads the index from a document on, which starts at the given token."""
    usage: str = ""
    """How a trainer is pointed at the shards, for the output's card. `{shards}` stands for their folder."""

    def dtype_for(self, vocabulary_size: int, asked: Dtype | None) -> Dtype:
        fits = id_bits(vocabulary_size) == 16
        if asked == "uint16" and not fits:
            raise ConfigError(
                f"The tokenizer's highest id, {vocabulary_size - 1:,}, does not fit in uint16. Use --dtype {self.wide}."
            )
        # Parquet compresses the unused bytes away, and few of its readers expect unsigned ids.
        return "uint16" if fits and (asked == "uint16" or (asked is None and self.name != "parquet")) else self.wide
