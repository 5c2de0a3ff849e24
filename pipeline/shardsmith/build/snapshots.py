"""What a run records about the Delta tables that it reads, and which inputs have left them since the last run."""

import posixpath
import re
from collections.abc import Sequence

from shardsmith.core.errors import ConfigError
from shardsmith.dataset.schema import Table
from shardsmith.dataset.writer import Committed
from shardsmith.sources.delta import Snapshot
from shardsmith.sources.discovery import place_of

_WRITTEN_BY_A_TABLE = re.compile(r".*[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}.*\.parquet")


def describe(snapshots: Sequence[Snapshot]) -> list[Table]:
    return [Table(path=str(each.folder), format="delta", id=each.id, version=each.version) for each in snapshots]


def refuse_keeping(snapshots: Sequence[Snapshot]) -> None:
    if snapshots:
        raise ConfigError(
            f"--keep-missing cannot be used with the Delta table {snapshots[0].folder}: deleted rows would stay, and "
            "a compaction would double rows. Drop that option, or give the table an output of its own."
        )


def left_tables(gone: Sequence[str], manifest: Committed | None, snapshots: Sequence[Snapshot]) -> set[str]:
    """Find the sources that are gone because a table among the inputs no longer lists them.

    A live file that a narrower glob leaves out is not among them, and neither is a file of another input.
    """
    if not (gone and snapshots):
        return set()
    committed = {old.source: old for old in manifest.inputs} if manifest else {}
    ids, paths = {each.id for each in snapshots}, {str(each.folder) for each in snapshots}
    # A table that was made anew in its old place has another id.
    ids |= {old.id for old in (manifest.tables or () if manifest else ()) if old.path in paths}
    live_places = {place_of(each.folder.at(path)) for each in snapshots for path in each.files}
    live_names = {posixpath.basename(path) for each in snapshots for path in each.files}

    def has_left(source: str) -> bool:
        if old := committed.get(source):
            return old.table in ids and old.place not in live_places
        # An unfinished run has recorded only the names of its files.
        return bool(_WRITTEN_BY_A_TABLE.fullmatch(source)) and posixpath.basename(source) not in live_names

    return set(filter(has_left, gone))
