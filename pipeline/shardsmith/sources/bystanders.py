"""Tell the data of an input from its bystanders: the files that only accompany it, such as a README.

Some files are known by their names. But a text, CSV or JSON file may be a corpus or a note about one, so what it is
depends on the files beside it. Each file therefore gets a `Tier`, and only the highest tiers of an input are read.
"""

import posixpath
import re
from collections.abc import Callable, Collection, Mapping
from enum import IntEnum, auto

from humanize import naturalsize

from shardsmith.core.errors import some_of
from shardsmith.sources import compression
from shardsmith.sources.kinds import DATA_SUFFIX, is_json_lines, kind_by_magic, kind_by_name

_MARKER_FILE = re.compile(
    r"_(common_)?metadata|.*\.crc|.*_\$folder\$|thumbs\.db|desktop\.ini|.*\.(md5|sha\d+)(sums?)?(\.txt)?"
    r"|((.*[._-])?(checksums?|md5sums?|sha\d+sums?)|hashes|md5|sha\d+)(\.txt)?",
    re.IGNORECASE,
)
_LIKELY_MARKER = re.compile(r"_.*|(readme|licen[sc]e|notice|copying)([._-].*)?", re.IGNORECASE)
# Among text files, `license_plates.txt` and `_draft.txt` are documents.
_MARKER_AMONG_TEXTS = re.compile(
    r"(?i:(readme|licen[sc]e|notice|copying)(\.\w\w)?\.\w+)|(README|LICEN[SC]E|NOTICE|CHANGELOG|CITATION)([._-].*)?"
)
# What editors, download tools and people leave beside a file, as in `x.jsonl.bak`. The group is the original's name.
_LEFTOVER = re.compile(
    r"(.+?)(~|\.~\d+~|-e|\.(part|partial|filepart|crdownload|download|incomplete|inprogress|_copying_|gstmp|aria2|lock)"
    r"|[._-](bak|bk|backup|orig|old|save|swp|tmp|temp)([._-]?[\d_-]+)?(\.(gz|zstd?|xz|bz2))?)",
    re.IGNORECASE,
)
MAPPED_ROWS = re.compile(r".*/cache-[0-9a-f]{16}(_\d+_of_\d+)?\.arrow")
"""`datasets` caches the result of `map` in such a file, beside the rows that it was made from."""
_HUB_METADATA = {"dataset_info.json", "dataset_infos.json", "dataset_dict.json"}
_MARKER_FOLDERS = {"_temporary", "_delta_log", "_change_data", "_spark_metadata", "__MACOSX", "__pycache__"}
_DESCRIPTION = re.compile(
    r"(.*[._-])?(meta(data)?|manifest|stats|statistics|summary|schema|config|checksums?|croissant)\.\w+"
    r"|(index|info|state|files|urls|readme|licen[sc]es?)\.\w+"
)
_DIGITS = re.compile(r"\d+")
_STRINGS = re.compile(rb'(\xef\xbb\xbf)?\s*\[\s*"')
# Files that are passed over are too much to be mere notes if they pass one of these limits.
_MUCH_BYTES = 64 << 20
_SOME_BYTES, _SOME_SHARE = 1 << 20, 0.1
_MANY_FILES = 10


class Tier(IntEnum):
    """What a file is, from the likeliest data to the least likely."""

    SHARD = auto()
    """Parquet, Arrow, JSON Lines, an archive, or a file whose name says nothing."""
    JSON_SHARD = auto()
    """JSON Lines under the suffix `.json`, as Spark and C4 have it."""
    JSON_LINE = auto()
    """A `.json` file of one line, which may be the shortest of such shards."""
    TABLE = auto()
    """CSV, TSV or any other JSON."""
    TEXT = auto()
    DESCRIPTION = auto()
    """A table that is named like a description of other files, such as `metadata.csv`, or a JSON list of strings."""


def original_of(path: str) -> str | None:
    """If this is a backup or an unfinished download, return the path of the file that it stands for."""
    leftover = _LEFTOVER.fullmatch(path)
    return leftover[1] if leftover else None


def is_marker(name: str, read_start: Callable[[], bytes], of_tokens: bool = False) -> bool:
    """Return whether a file is no data, whatever lies beside it. `name` is its path within its input."""
    *folders, last = parts = name.split("/")
    if any(part.startswith(".") for part in parts) or not _MARKER_FOLDERS.isdisjoint(folders):
        return True
    if last in _HUB_METADATA or _MARKER_FILE.fullmatch(last):
        return True
    if (original := original_of(last)) and (DATA_SUFFIX.search(original) or kind_by_name(original)):
        return True
    if kind_by_name(last) == "text" and not of_tokens:
        return _MARKER_AMONG_TEXTS.fullmatch(last) is not None
    if not _LIKELY_MARKER.fullmatch(last) or DATA_SUFFIX.search(last):
        return False
    # A file with the magic bytes of an input kind is data whatever its name, even `license_plates`.
    return not kind_by_magic(read_start())


def may_hold_text(name: str) -> bool:
    """Return whether a file that was passed over is of a kind that is read if it lies alone."""
    is_loose = kind_by_name(name) in ("text", "csv", "tsv") or is_named_json(name)
    return is_loose and not is_marker(name, bytes) and not name.endswith("state.json")


def is_named_json(name: str) -> bool:
    return compression.without_suffix(name).endswith(".json")


def family_of(name: str) -> str:
    """Files whose names differ only in their numbers are alike, and have the same family."""
    return _DIGITS.sub("", name.rpartition("/")[2])


def tier_of(name: str, read_head: Callable[[], bytes]) -> Tier:
    """Give a file its tier by its name. Only for a `.json` file is the start of its content read."""
    kind = kind_by_name(name)
    if kind == "text":
        return Tier.TEXT
    if kind not in ("csv", "tsv") and not is_named_json(name):
        return Tier.SHARD
    head = read_head() if is_named_json(name) else b""
    if is_json_lines(head):
        return Tier.JSON_SHARD
    if _DESCRIPTION.fullmatch(posixpath.basename(compression.without_suffix(name))):
        return Tier.DESCRIPTION
    if _STRINGS.match(head):
        return Tier.DESCRIPTION
    is_one_line = head.startswith(b"{") and b"\n" not in head.rstrip()
    return Tier.JSON_LINE if is_one_line and (head.endswith(b"\n") or b'"text"' in head) else Tier.TABLE


def tiers_to_read(present: Collection[Tier]) -> frozenset[Tier]:
    """Return the tiers that are data in an input which has these."""
    if Tier.JSON_SHARD in present:
        return frozenset([Tier.SHARD, Tier.JSON_SHARD, Tier.JSON_LINE])
    if Tier.SHARD in present:
        return frozenset([Tier.SHARD, Tier.JSON_SHARD])
    if Tier.TABLE in present or Tier.JSON_LINE in present:
        return frozenset([Tier.TABLE, Tier.JSON_LINE])
    return frozenset([Tier.TEXT if Tier.TEXT in present else Tier.DESCRIPTION])


def find_doubt(passed_over: Mapping[str, int], data: Mapping[str, int]) -> str | None:
    """Say why files of a lower tier may be meant as data, if they may. Each name comes with its file's size."""
    if not passed_over:
        return None
    folders = {""}
    for folder in set(map(posixpath.dirname, data)):
        while folder not in folders:
            folders.add(folder)
            folder = posixpath.dirname(folder)
    if apart := [name for name in passed_over if posixpath.dirname(name) not in folders]:
        return f"{some_of(apart, 2)} in a folder apart from {some_of(data, 1)}"
    size, data_size = sum(passed_over.values()), sum(data.values())
    is_large = size > _MUCH_BYTES or size > max(_SOME_BYTES, _SOME_SHARE * data_size)
    is_many = len(passed_over) >= max(_MANY_FILES, 2 * len(data) + 1) and size > data_size
    if is_large or is_many:
        return f"{naturalsize(size)} in {some_of(passed_over, 2)} beside {some_of(data, 1)}"
    return None
