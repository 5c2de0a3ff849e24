"""Recognize the files of a table whose log says which of them are live, such as a Delta or Iceberg table.

Such a folder keeps deleted rows and old copies of rewritten ones, so it must not be read as plain files.
"""

import itertools
import posixpath
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from typing import NamedTuple

from shardsmith.core.errors import ConfigError
from shardsmith.storage import Location, for_each

_LOG_FILES_TO_TRY = 100


class _Kind(NamedTuple):
    name: str
    log_folder: str
    log_file: str
    """A pattern for a file in the log's folder."""
    data_file: str
    """A pattern for the path of a data file from the table's root."""
    reader: str = ""


_KINDS = (
    _Kind("Delta", "_delta_log", r"\d+\..*(json|parquet)", r".*\.parquet", "ray.data.read_delta"),
    _Kind("Iceberg", "metadata", r".*\.metadata\.json(\.gz)?", r"data/.*|.*\.parquet", "ray.data.read_iceberg"),
    _Kind("Hudi", ".hoodie", r".*", r".*\.parquet", "ray.data.read_hudi"),
    _Kind("Paimon", "snapshot", r"snapshot-\d+", r"(.*/)?bucket-\d+/.*"),
    _Kind("Spark streaming", "_spark_metadata", r"\d+(\.compact)?", r"(.*/)?part-.*"),
)
# DuckLake keeps its log in a database, so only the names of its files show it.
_DUCKLAKE = re.compile(r".*/ducklake-[0-9a-f-]{36}(-delete)?\.parquet")


class TableFinder:
    """Looks for the logs of tables. It asks about each folder once, since a shell's glob may give many inputs."""

    def __init__(self) -> None:
        self._asked: set[tuple[str, _Kind]] = set()

    def refuse(self, root: Location, data: Collection[str], listing: Collection[str] | None) -> None:
        """Raise if one of the `data` files belongs to a table. `listing` may give every file below `root`."""
        if "http" in root.fs.protocol:
            return
        if lake := next(filter(_DUCKLAKE.fullmatch, data), None):
            raise _refusal("DuckLake", root.at(posixpath.dirname(lake)), "")
        listed_folders = set(map(posixpath.dirname, listing or ()))
        suspects = []
        for folder, kind in _possible_tables(root, data):
            log = f"{folder}/{kind.log_folder}"
            is_listed = listing is not None and f"{folder}/".startswith(f"{root.path}/")
            # A remote table may have a great many partitions, and asking about each would take too long.
            is_partition = "=" in posixpath.basename(folder) and not root.is_local
            if (folder, kind) not in self._asked and (log in listed_folders or not (is_listed or is_partition)):
                suspects.append((folder, kind))
            self._asked.add((folder, kind))
        has_log = for_each(lambda suspect: _has_log(root.at(suspect[0]), suspect[1]), suspects, [root])
        if any(has_log):
            folder, kind = suspects[has_log.index(True)]
            raise _refusal(kind.name, root.at(folder), kind.reader)


def is_log_file(path: str) -> bool:
    folder, name = posixpath.split(path)
    return any(posixpath.basename(folder) == kind.log_folder and re.fullmatch(kind.log_file, name) for kind in _KINDS)


def _possible_tables(root: Location, data: Collection[str]) -> Iterator[tuple[str, _Kind]]:
    """Yield each folder above the files, with each kind of table that would keep its files there."""
    examples = {(posixpath.dirname(path), posixpath.splitext(path)[1]): path for path in data}.values()
    # A link may lead into a table.
    for path in root.real_paths(examples).values() if root.is_local else examples:
        parts = path.split("/")
        for depth in range(len(parts) - 1, 0, -1):
            if parts[depth - 1]:
                folder, below = "/".join(parts[:depth]), "/".join(parts[depth:])
                yield from ((folder, kind) for kind in _KINDS if re.fullmatch(kind.data_file, below))


def _has_log(folder: Location, kind: _Kind) -> bool:
    # The user may be allowed to list only the input itself.
    with suppress(ConfigError):
        for path, _ in itertools.islice((folder / kind.log_folder).walk(), _LOG_FILES_TO_TRY):
            if re.fullmatch(kind.log_file, posixpath.basename(path)):
                return True
    return False


def _refusal(name: str, folder: Location, reader: str) -> ConfigError:
    example = f", such as `{reader}`" if reader else ""
    return ConfigError(
        f"{folder} holds a table ({name}), whose log says which files are live. Reading them all would bring back "
        "deleted rows and repeat rewritten ones. Export the live rows to a new folder, or give `shardsmith.run` a "
        f"Ray dataset from the table's own reader{example}. If every file is live, add --ignore-table-log."
    )
