"""The live files of a Delta table, according to the optional library `deltalake`.

The library reads a local copy of the log. So a table may lie on any storage, with no second client or credentials.
"""

import posixpath
import re
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import pyarrow as pa

from shardsmith.core.errors import ConfigError, some_of
from shardsmith.sources.partitions import Partition
from shardsmith.storage import Location, Stat, for_each

LOG_FOLDER = "_delta_log"

_VERSIONED = re.compile(r"(\d{20})\..*")
_LAST_CHECKPOINT = re.compile(rb'"version"\s*:\s*(\d+)')
# With these features, the live rows are still all the rows of the live files, under the names that they have there.
_HARMLESS_FEATURES = {
    "columnMapping",  # Its mode is checked by itself.
    "timestampNtz",
    "typeWidening",
    "typeWidening-preview",
    "v2Checkpoint",
    "vacuumProtocolCheck",
    "variantType",
    "variantType-preview",
}
_NEWEST_READER = 3
_OTHER_WAYS = (
    "You can also export the live rows to a new folder with another reader, or pass them as a Ray dataset: "
    "`shardsmith.run(ray.data.from_arrow(LIVE_ROWS), OUTPUT, TOKENIZER)`."
)


@dataclass(frozen=True)
class Snapshot:
    """One version of a table."""

    folder: Location
    id: str
    version: int
    files: dict[str, Partition]
    """The values of the partition columns, for the path of each live file."""


def read_snapshot(folder: Location) -> Snapshot:
    """Read the latest version of a table. Raise if its live rows are not simply those of its live files."""
    try:
        from deltalake import DeltaTable
        from deltalake.exceptions import DeltaError
    except ImportError:
        raise ConfigError(
            f"{folder} holds a Delta table, whose log says which files are live. "
            "To read it, run `pip install 'shardsmith[delta]'`, which adds `deltalake`."
        ) from None
    with tempfile.TemporaryDirectory() as copy:
        _copy_log(folder / LOG_FOLDER, Path(copy, LOG_FOLDER))
        try:
            table = DeltaTable(copy)
            _refuse_features(table, folder)
            actions = pa.table(table.get_add_actions(flatten=False))
        except (DeltaError, OSError) as error:
            cause = " ".join(str(error).replace(copy, str(folder)).split())[:300].rstrip(".")
            raise ConfigError(
                f"{folder} holds a table (Delta) whose log `deltalake` cannot read ({cause}). If the log is damaged, "
                f"restore it. If it has a newer feature, upgrade `deltalake`. {_OTHER_WAYS}"
            ) from None
        metadata = table.metadata()
        paths = [_path_of(uri, folder) for uri in actions["path"].to_pylist()] if len(actions) else []
        partitions = _partitions(actions, metadata.partition_columns)
        return Snapshot(folder, str(metadata.id), table.version(), dict(zip(paths, partitions, strict=True)))


def _copy_log(log: Location, target: Path) -> None:
    """Copy the last checkpoint and the commits since. A long history is left where it is."""
    # The pointer is read first, so that its checkpoint is in the listing.
    pointer = _LAST_CHECKPOINT.search((log / "_last_checkpoint").read() or b"")
    files = {path.removeprefix(f"{log.path}/"): stat for path, stat in log.walk()}
    first = int(pointer[1]) if pointer else 0
    if not any(name.startswith(f"{first:020}.checkpoint.") for name in files):
        first = 0

    def is_needed(name: str) -> bool:
        if versioned := _VERSIONED.fullmatch(name):
            return "/" not in name and int(versioned[1]) >= first
        return posixpath.dirname(name) == "_sidecars"

    def fetch(item: tuple[str, Stat]) -> None:
        name, stat = item
        Location.of(str(target / name)).write((log / name).chunks(stat.size), durable=False)

    for_each(fetch, [item for item in files.items() if is_needed(item[0])], [log])


def _refuse_features(table: Any, folder: Location) -> None:
    protocol, settings = table.protocol(), table.metadata().configuration
    features = set(protocol.reader_features or ())
    if "deletionVectors" in features or settings.get("delta.enableDeletionVectors", "").lower() == "true":
        raise _refusal(folder, "deletion vectors, which hide rows of its live files")
    if settings.get("delta.columnMapping.mode", "none").lower() != "none":
        raise _refusal(folder, "column mapping, so the columns of its files have other names than its own")
    if unknown := sorted(features - _HARMLESS_FEATURES):
        raise _refusal(folder, f"the feature {some_of(unknown)}")
    if protocol.min_reader_version > _NEWEST_READER:
        raise _refusal(folder, f"version {protocol.min_reader_version} of the protocol")


def _path_of(uri: str, folder: Location) -> str:
    path = unquote(uri)
    if re.match(r"/|[a-z][a-z0-9+.-]*:/", uri) or ".." in path.split("/"):
        raise _refusal(folder, "files outside its folder, as a shallow clone does")
    return (folder / path).path


def _partitions(actions: pa.Table, names: list[str]) -> list[Partition]:
    if not (names and len(actions)):
        return [{}] * len(actions)
    values = actions["partition"].combine_chunks()
    return list(pa.table({name: values.field(name).cast(pa.string()) for name in names}).to_pylist())


def _refusal(folder: Location, feature: str) -> ConfigError:
    return ConfigError(f"The Delta table {folder} uses {feature}, so shardsmith cannot read it. {_OTHER_WAYS}")
