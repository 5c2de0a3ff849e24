"""The kinds of input file that hold rows. To add one, write a module that follows `InputKind`, and list it here."""

import io
import re
from collections.abc import Sequence
from typing import Protocol

import pyarrow as pa

from shardsmith.formats import FORMATS
from shardsmith.sources import arrow, compression, delimited, jsonl, parquet, plain_text
from shardsmith.sources.columns import Columns
from shardsmith.sources.json_values import has_values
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


KINDS: dict[str, InputKind] = {
    "parquet": parquet,
    "arrow": arrow,
    "jsonl": jsonl,
    "json": jsonl,
    "csv": delimited.CSV,
    "tsv": delimited.TSV,
    "text": plain_text,
}
TAR = "tar"
"""The kind of an archive, whose members are of the other kinds. `sources.archives` reads it."""
_FALLBACK = "jsonl"

_TAR_SUFFIXES = (".tar", ".tgz", ".tzst", ".txz", ".tbz2")
_TAR_MAGIC = re.compile(rb".{257}ustar(\0|  \0)", re.DOTALL)
_SUFFIXES = [*compression.SUFFIXES, *_TAR_SUFFIXES, *(each.suffix for each in FORMATS.values())]
_SUFFIXES += [suffix for kind in KINDS.values() if kind is not plain_text for suffix in kind.SUFFIXES]
DATA_SUFFIX = re.compile(f"({'|'.join(map(re.escape, _SUFFIXES))})+$", re.IGNORECASE)
"""The suffixes that only data has. A README may end in `.txt`, so plain text is not among them."""
TEXTUAL_SUFFIXES = tuple(suffix for kind in KINDS.values() if not kind.MAGIC for suffix in kind.SUFFIXES)
BINARY_SUFFIXES = tuple(suffix for kind in KINDS.values() if kind.MAGIC for suffix in kind.SUFFIXES)
MAGIC_BYTES = 8
_KIND_OF_SUFFIX = {suffix: name for name, kind in reversed(KINDS.items()) for suffix in kind.SUFFIXES}
_KIND_OF_SUFFIX |= dict.fromkeys(_TAR_SUFFIXES, TAR)
# Two lines that are each an object, or a first line that is too long to see its end.
_JSON_LINES = re.compile(rb'(\xef\xbb\xbf)?\s*\{[ \t]*"([^\n]*\}\s*[\r\n]\s*\{[ \t]*"|[^\n]{60000})')


def kind_by_magic(head: bytes) -> str | None:
    for name, kind in KINDS.items():
        if head.startswith(kind.MAGIC):
            return name
    return None


def kind_by_name(path: str) -> str | None:
    # This is asked several times for each file, and most files are not compressed.
    if kind := _KIND_OF_SUFFIX.get(path[path.rfind(".") :]):
        return kind
    name = compression.without_suffix(path)
    return _KIND_OF_SUFFIX.get(name[name.rfind(".") :])


def is_json_lines(head: bytes) -> bool:
    """Return whether content that starts so is surely JSON Lines, and not just one JSON object."""
    return _JSON_LINES.match(head) is not None and not has_values(head)


def kind_of(path: str, head: bytes) -> str:
    """Find the kind of a file by the start of its decompressed content, or else by its name."""
    if _TAR_MAGIC.match(head):
        return TAR
    named = kind_by_name(path)
    textual = named if named in ("csv", "tsv", "text") else None
    # A text may start with magic bytes, as `PARENTS` does with those of Parquet. Only binary content also has a NUL.
    if (kind := kind_by_magic(head)) and (b"\0" in head or not textual):
        return kind
    if textual and not is_json_lines(head):
        return textual
    # The oldest tar format has no magic bytes, and neither has an empty archive.
    if named == TAR and b"\0" in head:
        return TAR
    return "json" if has_values(head) else _FALLBACK
