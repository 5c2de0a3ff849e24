"""The kinds of input file that hold rows. To add one, write a module that follows `InputKind`, and list it here."""

import io
import re
from collections.abc import Sequence
from typing import Protocol

import pyarrow as pa

from shardsmith.formats import FORMATS
from shardsmith.sources import arrow, jsonl, parquet
from shardsmith.sources.columns import Columns
from shardsmith.sources.layout import Part, ReadOptions, Rows


class InputKind(Protocol):
    """A module that reads one kind of file. Its `DataError` gives the cause, and the caller names the file."""

    SUFFIXES: tuple[str, ...]
    MAGIC: tuple[bytes, ...]
    """Every such file starts with one of these. A kind that has none is known by its suffix, and may be empty."""
    BUFFER_BYTES: int
    """How far to read ahead."""

    def probe(self, file: io.BufferedReader, options: ReadOptions) -> tuple[Columns, list[Part]]:
        """Choose the file's columns, and divide it into parts. This runs on the driver, so it should read little."""

    def read_schema(self, file: io.BufferedReader, names: Sequence[str], sample_bytes: int) -> pa.Schema:
        """Return the file's columns. If only rows show their types, read that much of them, for those `names`."""

    def read(self, file: io.BufferedReader, columns: Columns, part: Part, options: ReadOptions) -> Rows:
        """Read the rows of one part. `selecting.select` gives a table's columns the names that the steps know."""


KINDS: dict[str, InputKind] = {"parquet": parquet, "arrow": arrow, "jsonl": jsonl}
_FALLBACK = "jsonl"

_COMPRESSED = (".gz", ".zst", ".zstd")
_SUFFIXES = [*_COMPRESSED, *(each.suffix for each in FORMATS.values())]
_SUFFIXES += [suffix for kind in KINDS.values() for suffix in kind.SUFFIXES]
DATA_SUFFIX = re.compile(f"({'|'.join(map(re.escape, _SUFFIXES))})+$", re.IGNORECASE)
TEXTUAL_SUFFIXES = tuple(suffix for kind in KINDS.values() if not kind.MAGIC for suffix in kind.SUFFIXES)
BINARY_SUFFIXES = tuple(suffix for kind in KINDS.values() if kind.MAGIC for suffix in kind.SUFFIXES)
MAGIC_BYTES = 8


def kind_by_magic(head: bytes) -> str | None:
    return next((name for name, kind in KINDS.items() if head.startswith(kind.MAGIC)), None)


def kind_of(path: str, head: bytes) -> str:
    """Find the kind of a file by its first bytes, or else by its name."""
    for suffix in _COMPRESSED:
        path = path.lower().removesuffix(suffix)
    by_suffix = (name for name, kind in KINDS.items() if not kind.MAGIC and path.endswith(kind.SUFFIXES))
    return kind_by_magic(head) or next(by_suffix, _FALLBACK)
