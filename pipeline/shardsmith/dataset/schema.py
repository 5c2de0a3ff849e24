"""The JSON files of an output, and the names of its other files."""

import math
import posixpath
import re
from functools import cache
from types import UnionType
from typing import Annotated, Any, TypeVar, Union, get_args, get_origin

import msgspec
import numpy as np
from msgspec import Struct

from shardsmith.config.options import Dtype, Split
from shardsmith.core.batch import Offsets
from shardsmith.core.digests import BLOCK_BYTES, BLOCK_CHECKSUM_BYTES, digest
from shardsmith.core.errors import ConfigError
from shardsmith.core.ledger import Loss
from shardsmith.core.recipe import ChatRecipe, Recipe
from shardsmith.core.results import Counts, Mixture, SpecialTokens, Verdict, total
from shardsmith.sources.kinds import DATA_SUFFIX
from shardsmith.storage import Location

FORMAT_VERSION = 1
RECIPE_FILE = "shardsmith.json"
MANIFEST = "manifest.json"
RECORDS = "records.json"
CARD = "README.md"
TOKENIZER = "tokenizer"
SHARDS = "shards"
SHARD_FOLDER = rf"{SHARDS}(?:/val|/train(?:/[\w-]+)?)?"
"""A regular expression for the folders that hold shards. Each phase of a mixture has a folder below `train`."""
LOGS = ("rejects", "repairs")
RECORD_FOLDER = "records"
PENDING = "pending"
"""A rerun writes its shards below this folder, so that `shards/` never holds an old and a new version together."""
BLOCK_LISTS = "block-checksums"
FOLDERS = (TOKENIZER, PENDING, SHARDS, *LOGS, RECORD_FOLDER, BLOCK_LISTS)
UNLISTED_BYTES = 256 << 10
"""A file of up to this size has no list of block checksums. A reader fetches and checks it whole."""

_NAMED_FOLDERS = "|".join([SHARD_FOLDER, f"{PENDING}/{SHARDS}", *LOGS, RECORD_FOLDER])
_NAME = r"[\w-]+-\d{10,}-[0-9a-f]{16}(\.\w+){1,2}"
_OURS = re.compile(rf"({_NAMED_FOLDERS})/{_NAME}|{BLOCK_LISTS}/{_NAME}\.xxh3")
_FIRST_ROW = re.compile(r"-(\d{10,})-[0-9a-f]{16}\.")
_MUCH_PADDING = 0.05


class Versioned(Struct, kw_only=True):
    format_version: int


class RecipeFile(Versioned, kw_only=True):
    """Written first, so that the recipe is known even if no run has finished."""

    recipe: Recipe


class StoredFile(Struct, kw_only=True):
    path: str
    bytes: int
    checksum: str
    block_checksums: str | msgspec.UnsetType = msgspec.UNSET
    """The checksum of its `block_list`. It is left out for a small file, and for one that an earlier version wrote."""
    block_bytes: Annotated[int, msgspec.Meta(ge=1)] | msgspec.UnsetType = msgspec.UNSET
    """The size of its blocks. It is left out if that is `BLOCK_BYTES`."""

    @property
    def block_list(self) -> "StoredFile | None":
        """The file that holds the checksum of each block of this one."""
        if self.block_checksums is msgspec.UNSET:
            return None
        size = math.ceil(self.bytes / (self.block_bytes or BLOCK_BYTES)) * BLOCK_CHECKSUM_BYTES
        return StoredFile(path=block_list_path(self.path), bytes=size, checksum=self.block_checksums)


class Shard(StoredFile, kw_only=True):
    documents: int
    sequences: int
    """Rows in the shard; more than its documents when long ones are split."""
    tokens: int
    side_files: list[StoredFile]
    chat: bool = False
    """Whether it is known to hold only conversations."""
    split: Split = "train"
    phase: str | msgspec.UnsetType = msgspec.UNSET
    """The name of a training shard's phase, if the mixture has phases. The manifest lists phases in their order."""

    @property
    def files(self) -> list[StoredFile]:
        return [self, *self.side_files]

    @property
    def block_lists(self) -> list[StoredFile]:
        return [blocks for file in self.files if (blocks := file.block_list)]

    def stored_ids(self, recipe: Recipe) -> int:
        """Count the shard's tokens together with its padding."""
        return self.sequences * recipe.row_length if recipe.row_length else self.tokens


class Member(Struct, kw_only=True, gc=False):
    """What a unit made of one input file."""

    source: str
    fingerprint: str
    tail: str
    input_format: str
    text_column: str | None
    counts: Counts
    sketch: str | msgspec.UnsetType = msgspec.UNSET
    loss: Loss | msgspec.UnsetType = msgspec.UNSET
    passed_over: list[str] | msgspec.UnsetType = msgspec.UNSET


class Record(Versioned, kw_only=True):
    """A finished unit. It is published after every file that it lists."""

    recipe: str
    source: str
    fingerprint: str
    tail: str
    part: int
    parts: int
    first_row: int
    input_format: str
    text_column: str | None
    has_id: bool
    masked: bool
    chat: ChatRecipe | None
    retokenized: int
    needs_source: int
    libraries: dict[str, str]
    counts: Counts
    length_histogram: list[int]
    """Item `i` counts the documents of `2**i` to `2**(i + 1) - 1` tokens."""
    shards: list[Shard]
    rejects: list[StoredFile]
    repairs: list[StoredFile]
    cut_documents: int = 0
    """Those that `pack` divided among several rows."""
    cut_conversations: int = 0
    conversations: int | msgspec.UnsetType = msgspec.UNSET
    """The documents that are conversations. Only a mixture counts them, since its inputs' counts do not tell."""
    sketch: str | msgspec.UnsetType = msgspec.UNSET
    """The sketch of a file's first part, by which a later run finds a copy of the file."""
    loss: Loss | msgspec.UnsetType = msgspec.UNSET
    """It is left out where nothing was lost. An unset field is not written, so stored records keep their bytes."""
    passed_over: list[str] | msgspec.UnsetType = msgspec.UNSET
    """For a tar archive, the members that were not read."""
    ignored_keys: list[str] | msgspec.UnsetType = msgspec.UNSET
    """The keys of messages that nothing reads. It is left out of a record that has none."""
    group: list[Member] | msgspec.UnsetType = msgspec.UNSET
    """The files of a unit that has several. The record then has the first one's `source`, and the sum of the counts."""

    @property
    def members(self) -> list[Member]:
        return self.group or [Member(**{name: getattr(self, name) for name in Member.__struct_fields__})]

    @property
    def path(self) -> str:
        version = digest(f"{self.recipe}\0{self.source}\0{self.fingerprint}\0{self.part}".encode())
        return file_name(RECORD_FOLDER, self.source, self.first_row, version, ".json")

    @property
    def files(self) -> list[StoredFile]:
        return [
            *self.shards,
            *(side for shard in self.shards for side in shard.side_files),
            *(blocks for shard in self.shards for blocks in shard.block_lists),
            *self.rejects,
            *self.repairs,
        ]


def describe_members(members: list[Member]) -> dict[str, Any]:
    """Return the fields of a record that say which input files it covers."""
    fields = msgspec.structs.asdict(members[0]) | {"group": msgspec.UNSET}
    if len(members) == 1:
        return fields
    version = digest(msgspec.json.encode([(member.source, member.fingerprint) for member in members]))
    counts, unset = total(member.counts for member in members), msgspec.UNSET
    return fields | {
        "fingerprint": version,
        "tail": "",
        "counts": counts,
        "sketch": unset,
        "loss": unset,
        "passed_over": unset,
        "group": members,
    }


class RecordsFile(Versioned, kw_only=True):
    """A copy of the manifest's records. A record counts only while its own file is there."""

    records: list[Record]


class Input(Struct, kw_only=True, gc=False):
    source: str
    root: int | None
    prefix: str
    fingerprint: str
    place: str
    tail: str
    rows: int
    kept: int
    tokens: int
    split: str | msgspec.UnsetType = msgspec.UNSET
    """For a tar archive, the split whose members were read."""
    table: str | msgspec.UnsetType = msgspec.UNSET
    """The id of the table that it is a live file of."""
    partition: dict[str, str | None] | msgspec.UnsetType = msgspec.UNSET
    """The values that the table's log gives for its partition columns."""


class Table(Struct, kw_only=True):
    """The snapshot of a table that was read."""

    path: str
    format: str
    id: str
    version: int


class UserOverrides(Struct, kw_only=True):
    """What the user said that the recipe does not show, so that a migration can say the same."""

    inputs: list[str]
    bos: str | bool | None
    eos: str | None
    pad: str | None
    dtype: Dtype | None
    text_column: str | None
    own_template: bool
    """Whether the frozen chat template was given, and is not the tokenizer's."""
    chat_template_kwargs: dict[str, Any]


class Parent(Struct, kw_only=True):
    path: str
    manifest: str
    """Its checksum."""
    tokenizer: str
    verdict: Verdict


class Origin(Struct, kw_only=True):
    """An output that was packed. The column `origin`, and an input's `root`, give its place in the list."""

    path: str
    manifest: str
    """Its checksum."""
    documents: int
    tokens: int


class ManifestHeader(RecipeFile, kw_only=True):
    """The start of the manifest, which does not grow with the output."""

    asked: UserOverrides
    parent: Parent | None
    tokenizer: str
    special_tokens: SpecialTokens
    vocabulary_size: int
    id_bits: int
    masked: bool
    """Whether the shards hold a loss mask."""
    chat: ChatRecipe | None
    libraries: dict[str, str]
    counts: Counts
    conversations: int
    """The documents in shards that hold conversations."""
    origins: list[Origin] = []
    tables: list[Table] | msgspec.UnsetType = msgspec.UNSET
    mixture: Mixture | msgspec.UnsetType = msgspec.UNSET


class Manifest(ManifestHeader, kw_only=True):
    """Built from the records and written last. An output is complete when it has one."""

    inputs: list[Input]
    shards: list[Shard]
    rejects: list[StoredFile]
    repairs: list[StoredFile]

    @property
    def shard_files(self) -> list[StoredFile]:
        return [file for shard in self.shards for file in shard.files]

    @property
    def block_lists(self) -> list[StoredFile]:
        return [blocks for shard in self.shards for blocks in shard.block_lists]

    @property
    def padding(self) -> int:
        return sum(shard.stored_ids(self.recipe) - shard.tokens for shard in self.shards)

    @property
    def has_much_padding(self) -> bool:
        """Whether it is worth a note."""
        return (padding := self.padding) > _MUCH_PADDING * (padding + self.counts.tokens)


_Kind = TypeVar("_Kind", bound=Versioned)


def length_histogram(lengths: Offsets) -> Offsets:
    """Always of one size, so that they add up."""
    return np.bincount(np.log2(lengths).astype(np.intp), minlength=40)


def recorded(histogram: Offsets) -> list[int]:
    """Return a histogram as a record stores it, without trailing zeros."""
    return list(histogram[: histogram.nonzero()[0].max(initial=-1) + 1].tolist())


def decode(data: bytes, kind: type[_Kind], where: Location) -> _Kind:
    """Parse a versioned file. Raise `ValueError` if it is damaged."""
    if (version := msgspec.json.decode(data, type=Versioned).format_version) > FORMAT_VERSION:
        raise ConfigError(
            f"{where} has format version {version}, and this shardsmith knows {FORMAT_VERSION}. Upgrade shardsmith."
        )
    return msgspec.json.decode(data, type=kind)


def refuse_unknown_keys(data: bytes, kind: type[Versioned], where: Location) -> None:
    """Refuse a file with a key of a later version. The key may change what the shards mean, and a rewrite drops it."""
    try:
        msgspec.json.decode(data, type=_keys_only(kind))
    except msgspec.ValidationError as error:
        if "unknown field" in str(error):
            raise ConfigError(
                f"{where} was written by a later shardsmith ({error}), so this one cannot write to that output or "
                "derive another from it. Upgrade shardsmith."
            ) from None
    except msgspec.DecodeError:
        pass  # The reader of the file reports damage.


@cache
def _keys_only(hint: Any) -> Any:
    """Make a type that refuses any key that `hint` and its parts do not have, and accepts any value."""
    if isinstance(hint, type) and issubclass(hint, Struct):
        fields = [(field.name, _keys_only(field.type), None) for field in msgspec.structs.fields(hint)]
        return msgspec.defstruct(hint.__name__, fields, forbid_unknown_fields=True, gc=False)
    parts = [part for part in map(_keys_only, get_args(hint)) if part is not msgspec.Raw]
    if parts and get_origin(hint) is list:
        return list[parts[0]]  # type: ignore[valid-type]
    return parts[0] | None if parts and get_origin(hint) in (Union, UnionType) else msgspec.Raw


def file_name(folder: str, source: str, first_row: int, hex_digest: str, suffix: str) -> str:
    """Name a stored file. The digest makes the name unique, and the rest is for people and safe in globs and URLs."""
    stem = DATA_SUFFIX.sub("", source)
    slug = re.sub(r"[^A-Za-z0-9_]+", "-", stem)[-80:].strip("-_") or "input"
    return f"{folder}/{slug}-{first_row:010}-{hex_digest[:16]}{suffix}"


def block_list_path(path: str) -> str:
    """Return where the block checksums of a shard's file lie: outside `shards/`, so that no trainer reads them."""
    return f"{BLOCK_LISTS}/{posixpath.basename(path)}.xxh3"


def first_row_of(path: str) -> int:
    """Return the `first_row` that `file_name` put into a path."""
    return int(_FIRST_ROW.findall(path)[-1])


def is_ours(path: str) -> bool:
    """Return whether `file_name` made this name. No other file is ever removed."""
    return _OURS.fullmatch(path) is not None
