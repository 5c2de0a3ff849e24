"""What a shard format consists of, and the values that its functions take and return."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, BinaryIO, NamedTuple, Protocol

import numpy as np
import pyarrow as pa
from msgspec import UnsetType
from numpy.typing import DTypeLike, NDArray

from shardsmith.config.options import Dtype, Split
from shardsmith.core.batch import Batch
from shardsmith.core.errors import ConfigError, DataError, some_of
from shardsmith.core.recipe import Recipe
from shardsmith.storage import Location, Stat

GROUP_TOKENS = 1 << 20
"""A writer is given about this many tokens at a time. That bounds its memory, and that of whoever reads the shard."""
INDEX_ROWS = 1 << 16
"""An index is read this many entries at a time, whatever its header claims."""
LONG_SEQUENCE = 8192
"""The longest sequence length that the advice about a trainer allows for."""
MOST_LOSS = 0.01
"""An output suits a trainer if the trainer leaves out at most this share of its tokens."""
BY_EOS = "If every document ends in EOS, `repair --ignore-index` finds them without the index."


def id_bits(vocabulary_size: int) -> int:
    return 16 if vocabulary_size <= 1 << 16 else 32


class ShardFault(DataError):
    """A shard's files contradict each other or their content."""

    def __init__(self, kind: str, cause: str, remedy: str, document: int | None = None, flags: str = "") -> None:
        super().__init__(cause, remedy)
        self.kind, self.document = kind, document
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
        """Read `count` items from byte `start` on."""
        end = start + count * np.dtype(dtype).itemsize
        data = self.location.read_range(start, end) if count and end <= self.size else b""
        if len(data) != end - start:
            raise DataError(f"{self.name} ends before byte {end:,}", "Run again once it is no longer being written.")
        return np.frombuffer(data, dtype)


Files = dict[str, File]
"""A shard's files by role: `data`, and any of `index`, `mask`, `metadata` and `provenance`.

If there is a `label_index`, the `mask` is a GPT-NeoX label shard, and not a byte for each token.
`previous` and `next` are the neighbours of a numbered file.
"""


@dataclass(frozen=True)
class Stream:
    """What the headers and side files of a flat shard say about its ids."""

    dtype: str | None = None
    declared_in: str = ""
    start: int = 0
    """The bytes before the first id."""
    tokens: int | None = None
    row_length: int | None = None
    tokenizer: str | None = None
    has_numpy_header: bool = False
    has_index: bool = False
    """Whether the token file holds an index of its own."""


Index = Iterator[pa.RecordBatch]
"""For consecutive documents, the token at which each ends (`end`), and perhaps its `id`."""


@dataclass(frozen=True)
class ShardSpec:
    """What a writer needs to know about the shard that it writes."""

    recipe: Recipe
    tokenizer: str
    masked: bool
    """Whether shards hold a loss mask."""
    has_id: bool = False


class ListedShard(Protocol):
    """A shard as the manifest lists it."""

    path: str
    split: Split
    sequences: int
    tokens: int

    @property
    def phase(self) -> str | UnsetType: ...

    @property
    def files(self) -> Sequence[Any]:
        """The token file and its side files, each with its `path`, its `bytes` and its `checksum`."""


class Writer(Protocol):
    def write(self, batch: Batch) -> None: ...

    def close(self) -> None: ...


NewFile = Callable[[str], BinaryIO]
"""Gives a writer the file in which to finish what will be published with this suffix. The writer leaves it open."""


class Output(NamedTuple):
    """A finished output, as a format sees it when it tells a trainer where the shards are."""

    folder: Location
    spec: ShardSpec
    shards: Sequence[ListedShard]

    def shards_of(self, split: str) -> list[ListedShard]:
        return [shard for shard in self.shards if shard.split == split]

    @property
    def phases(self) -> dict[str, "Output"]:
        """For each named phase of a mixture, in order, the output without the training shards of the others."""
        names = dict.fromkeys(shard.phase for shard in self.shards if shard.phase)
        return {
            name: self._replace(shards=[shard for shard in self.shards if shard.phase == name or shard.split == "val"])
            for name in names
        }

    @property
    def train_folder(self) -> str:
        if self.phases:
            return "shards/train/PHASE"
        return "shards/train" if self.spec.recipe.is_split else "shards"

    @property
    def train_sizes(self) -> list[int]:
        """The ids in each training shard, with any padding."""
        length = self.spec.recipe.row_length
        return [shard.sequences * length if length else shard.tokens for shard in self.shards_of("train")]

    def share_in_tails(self, window: int) -> float:
        """Return the share of the training ids that a trainer drops if it reads only whole windows of each shard."""
        sizes = self.train_sizes
        return sum(size % window for size in sizes) / max(sum(sizes), 1)


class Guide(NamedTuple):
    """How a trainer is pointed at an output."""

    usage: str
    """The instructions in the output's card."""
    packed_usage: str = ""
    """What the card adds after it has given the length of packed rows."""
    front_matter: str = ""
    files: Mapping[str, bytes | None] = {}
    """The content of the format's `trainer_files`. None stands for a file that must not be left from an earlier run."""
    notes: Sequence[str] = ()
    """What the summary of the command says."""
    needs_pack: str = ""
    """If only `pack` can give shards that the trainer can use, a sentence that says why."""
    pack_flags: str = ""


Faults = list[tuple[str, ShardFault]]
"""Faults, each with the path of its file."""


def compare_listing(listed: Sequence[str], shards: Sequence[ListedShard]) -> str:
    """Say how a trainer's list of paths differs from these shards, apart from its order, or return ""."""
    paths, times = [shard.path for shard in shards], Counter(listed)
    differences = {
        "omits": [path for path in paths if path not in times],
        "repeats": [path for path in paths if times[path] > 1],
        "adds": sorted(times.keys() - set(paths)),
    }
    return " and ".join(f"{verb} {some_of(wrong, 2)}" for verb, wrong in differences.items() if wrong)


@dataclass(frozen=True)
class Format:
    """Everything that shardsmith knows about one shard format. The defaults suit ids with no header and no index."""

    name: str
    suffix: str
    wide: Dtype
    """The type of its 32-bit ids."""
    trainer: str
    is_flat: bool = True
    """Whether ids lie back to back, with their provenance in a side file. Otherwise both are columns of a table."""

    # Recognizing and reading a shard.
    detect: Callable[[Files], bool] = lambda files: True
    """Tells the format from others with the same suffix."""
    side_files: Callable[[str], dict[str, str]] = lambda name: {}
    """Given the name of a token file, maps each name that a side file may have to its role."""
    side_suffixes: tuple[str, ...] = ()
    """The suffixes of the side files that mean nothing without their token file."""
    named_by_prefix: bool = False
    """Whether users name a shard by its path without a suffix."""
    check_files: Callable[[Files, bool], str | None] = lambda files, ignore_index: None
    """Raises if the files do not make a shard. If the loss mask is a file of labels, returns their type."""
    describe: Callable[[Files], Stream] = lambda files: Stream()
    index: Callable[[Files, Stream, int, int], Index] | None = None
    """Reads the index from a document on, which starts at the given token."""
    index_is_seekable: bool = True

    # The conventions of the format's own writers.
    fills_files: bool = False
    """Whether each file is filled to a fixed size, so that a document may run on into the next file."""
    eos_first: bool = False
    """Whether EOS stands before each document."""
    shuffles_chunks: bool = False
    """Whether documents may be cut into chunks of one size, which are then shuffled."""

    # Writing a shard.
    writer: Callable[[NewFile, ShardSpec], Writer] | None = None
    most_tokens: int = 1 << 33
    """The most tokens that a shard is planned to hold. A long document may take it further."""
    packed_block_bytes: int = 16 << 10
    """How many bytes of a packed shard share a checksum. A rank fetches whole blocks for each training step."""
    holds_mask: bool = False
    holds_rows: bool = False
    """Whether its trainer can take packed rows as they are, and leave out their padding."""
    tokenizer_files: Mapping[str, Callable[[ShardSpec, int], bytes]] = field(default_factory=dict)
    """For the suffix of each side file that names the tokenizer, makes the file for a shard of so many tokens."""

    # What the trainer reads.
    guide: Callable[[Output], Guide] = lambda output: Guide("")
    trainer_files: tuple[str, ...] = ()
    """The names of the files that `guide` may put beside the card."""
    check_guide: Callable[[Output, dict[str, object], set[bool]], tuple[Faults, list[str]]] | None = None
    """If the guide lists the shards, checks that it still does, and returns faults and notes.

    It is given the storage options, and whether the shards have an `id`. Other trainers read the folder `shards/`.
    """
    reads_stray: Callable[[str, File, bool], bool] = lambda path, file, is_likely: is_likely and "/." not in path
    """Whether the trainer may read an unlisted file below `shards/`. The flag says that it looks like a shard."""
    cache_pattern: str | None = None
    """A regular expression for the files that the trainer leaves beside the shards."""
    scans_for_eos: bool = False
    """Whether the trainer finds documents by their EOS."""
    mixes_widths: bool = False
    """Whether the trainer takes the width of the ids from each shard."""

    def check_padding(self, pad_to: int | None) -> None:
        if pad_to and self.is_flat:
            raise ConfigError(
                f"The {self.name} format holds no attention mask, so its trainer would learn the padding. "
                "Drop --pad-to, or use --format parquet."
            )

    def dtype_for(self, vocabulary_size: int, asked: Dtype | None) -> Dtype:
        fits = id_bits(vocabulary_size) == 16
        if asked == "uint16" and not fits:
            raise ConfigError(
                f"The tokenizer's highest id, {vocabulary_size - 1:,}, does not fit in uint16. Use --dtype {self.wide}."
            )
        # A table compresses the unused bytes away, and few of its readers expect unsigned ids.
        return "uint16" if fits and (asked == "uint16" or (asked is None and self.is_flat)) else self.wide
