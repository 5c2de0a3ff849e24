"""Recognize the files of a table whose log says which of them are live, such as a Delta or Iceberg table.

Such a folder keeps deleted rows and old copies of rewritten ones, so it must not be read as plain files.
Of a Delta table, the live files are read. Any other table is refused.
"""

import bisect
import itertools
import posixpath
import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import suppress
from typing import NamedTuple

from shardsmith.core.errors import ConfigError, DataError, some_of
from shardsmith.sources import delta
from shardsmith.sources.partitions import Partition
from shardsmith.storage import Location, for_each

# A folder of such a name may be huge and no log, so the search in it ends after some unrelated files.
_COMMON_FOLDERS = ("metadata", "snapshot")
_UNRELATED_FILES_TO_TRY = 100
# A log may have any number of these, and they may all be listed first: checksums, manifests and statistics.
_BESIDE_A_LOG = re.compile(r"\..*|.*\.(crc|avro|stats|puffin)|partition-stats-.*")


class _Kind(NamedTuple):
    name: str
    log_folder: str
    log_file: str
    """A pattern for a file in the log's folder."""
    data_file: str
    """A pattern for the path of a data file from the table's root."""
    reader: str = ""
    """A call that makes a Ray dataset of such a table."""


_Suspect = tuple[str, _Kind]
"""A folder, and a kind of table that it may be."""

_DELTA = _Kind("Delta", delta.LOG_FOLDER, r"\d+\..*(json|parquet)", rf".*\.parquet|{delta.LOG_FOLDER}/.*")
_ICEBERG_READER = 'ray.data.read_iceberg(table_identifier="DATABASE.TABLE", catalog_kwargs={...})'
_KINDS = (
    _DELTA,
    _Kind("Iceberg", "metadata", r".*\.metadata\.json(\.gz)?", r"data/.*|.*\.parquet", _ICEBERG_READER),
    _Kind("Hudi", ".hoodie", r".*", r".*\.parquet", 'ray.data.read_hudi("TABLE")'),
    _Kind("Paimon", "snapshot", r"snapshot-\d+", r"(.*/)?bucket-\d+/.*"),
    _Kind("Spark streaming", "_spark_metadata", r"\d+(\.compact)?", r"(.*/)?part-.*"),
)
# DuckLake keeps its log in a database, so only the names of its files show it.
_DUCKLAKE = re.compile(r".*/ducklake-[0-9a-f-]{36}(-delete)?\.parquet")


class TableFinder:
    """Looks for the logs of tables. It asks about each folder once, since a shell's glob may give many inputs."""

    def __init__(self) -> None:
        self._asked: set[_Suspect] = set()
        self._key_has_log: dict[tuple[str, _Kind], bool] = {}
        self.snapshots: list[delta.Snapshot] = []
        """The Delta tables that have been found."""
        # These three hold real paths, since a link may lead into a table.
        self._folders: tuple[str, ...] = ()
        self._live: dict[str, tuple[str, Partition]] = {}
        self._sorted_live: list[str] = []

    def find(self, root: Location, data: Collection[str], listing: Collection[str] | None) -> bool:
        """Look for tables that hold one of the `data` files, and return whether a new Delta table was found.

        Raise for any other table. `listing` may give every file below `root`.
        """
        is_web, is_one_file = "http" in root.fs.protocol, root.path in data
        # A web server that gives one file may have no folders at all.
        if is_web and is_one_file:
            return False
        if lake := next(filter(_DUCKLAKE.fullmatch, data), None):
            raise _refusal("DuckLake", root.at(posixpath.dirname(lake)), "")
        listed_folders = set(map(posixpath.dirname, listing or ()))
        suspects: dict[_Suspect, None] = {}
        by_key: dict[tuple[str, _Kind], dict[_Suspect, None]] = defaultdict(dict)
        for suspect in _possible_tables(root, data):
            folder, kind = suspect
            key, is_keyed, _ = posixpath.basename(folder).partition("=")
            is_spelled_out = root.path.startswith(f"{folder}/") and not is_one_file
            if listing is not None and f"{folder}/".startswith(f"{root.path}/"):
                if f"{folder}/{kind.log_folder}" in listed_folders:
                    suspects[suspect] = None
            elif is_keyed and not (root.is_local or is_spelled_out):
                by_key[key, kind][suspect] = None
            else:
                suspects[suspect] = None
        # A remote table may have a great many partitions, and asking about each would take too long. But a table's own
        # folder may be named like one, as `version=1` is. So the first folder with each key speaks for the others.
        for key_and_kind, folders in by_key.items():
            if key_and_kind not in self._key_has_log:
                folder, kind = next(iter(folders))
                self._key_has_log[key_and_kind] = _has_log(root.at(folder), kind)
            if self._key_has_log[key_and_kind]:
                suspects |= folders
        new = [suspect for suspect in suspects if suspect not in self._asked]
        self._asked.update(new)
        has_log = for_each(lambda suspect: _has_log(root.at(suspect[0]), suspect[1]), new, [root])
        tables = [(root.at(folder), kind) for folder, kind in itertools.compress(new, has_log)]
        deltas = {folder.path for folder, kind in tables if kind is _DELTA}
        for table, kind in tables:
            # A Delta table may keep a second log for the readers of another format.
            # The pages of a web server need not show the whole log, and spell names in their own way.
            if table.path not in deltas or is_web:
                raise _refusal(kind.name, table, kind.reader)
        known = len(self.snapshots)
        for path in sorted(deltas):
            if f"{root.at(path).real_path()}/" not in self._folders:
                self._add(delta.read_snapshot(root.at(path)))
        return len(self.snapshots) > known

    def _add(self, snapshot: delta.Snapshot) -> None:
        self.snapshots.append(snapshot)
        self._folders += (f"{snapshot.folder.real_path()}/",)
        real = snapshot.folder.real_paths(snapshot.files)
        self._live |= {real[path]: (snapshot.id, partition) for path, partition in snapshot.files.items()}
        self._sorted_live = sorted(self._live)

    def holds(self, file: Location, real_path: str) -> bool:
        """Return whether a file lies in the folder of a Delta table."""
        if not self._folders or real_path.startswith(self._folders):
            return bool(self._folders)
        # The file itself may be a link to another place, as in the Hub's cache.
        return f"{file.parent.real_path()}/".startswith(self._folders)

    def live(self, real_path: str) -> tuple[str, Partition] | None:
        """If this is a live file, return the id of its table and the values of its partition."""
        return self._live.get(real_path)

    def require_live(self, folder: Location, listed: Collection[str]) -> None:
        """Raise unless every live file below this folder is among the real paths of its files."""
        start = f"{folder.real_path()}/"
        paths = self._sorted_live
        below = paths[bisect.bisect_left(paths, start) : bisect.bisect_left(paths, f"{start}\U0010ffff")]
        if missing := [path.removeprefix(start) for path in below if path not in listed]:
            raise DataError(
                f"The log of a Delta table lists files that {folder} lacks: {some_of(missing, 3)}",
                "Restore them, or copy the table again.",
            )


def is_log_file(path: str) -> bool:
    folder, name = posixpath.split(path)
    return any(posixpath.basename(folder) == kind.log_folder and re.fullmatch(kind.log_file, name) for kind in _KINDS)


def _possible_tables(root: Location, data: Collection[str]) -> Iterator[_Suspect]:
    """Yield each folder above the files, with each kind of table that would keep its files there."""
    examples = {(posixpath.dirname(path), posixpath.splitext(path)[1]): path for path in data}.values()
    # A link may lead into a table.
    for path in dict.fromkeys([*examples, *root.real_paths(examples).values()]) if root.is_local else examples:
        parts = path.split("/")
        for depth in range(len(parts) - 1, 0, -1):
            # The scheme of a web address is no folder.
            if parts[depth - 1] and not (depth == 1 and parts[0].endswith(":")):
                folder, below = "/".join(parts[:depth]), "/".join(parts[depth:])
                yield from ((folder, kind) for kind in _KINDS if re.fullmatch(kind.data_file, below))


def _has_log(folder: Location, kind: _Kind) -> bool:
    unrelated = 0
    # The user may be allowed to list only the input itself.
    with suppress(ConfigError):
        for path, _ in (folder / kind.log_folder).walk(may_be_file=False):
            if re.fullmatch(kind.log_file, name := posixpath.basename(path)):
                return True
            if kind.log_folder in _COMMON_FOLDERS and not _BESIDE_A_LOG.fullmatch(name):
                unrelated += 1
            if unrelated == _UNRELATED_FILES_TO_TRY:
                break
    return False


def _refusal(name: str, folder: Location, reader: str) -> ConfigError:
    dataset = reader or "ray.data.from_arrow(LIVE_ROWS)"
    return ConfigError(
        f"{folder} holds a table ({name}), whose log says which files are live. Reading them all would bring back "
        "deleted rows and repeat rewritten ones. Export the live rows to a new folder, or pass them as a Ray dataset: "
        f"`shardsmith.run({dataset}, OUTPUT, TOKENIZER)`. If every file is live, add --ignore-table-log."
    )
