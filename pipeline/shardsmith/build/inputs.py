"""The input files that the settings name."""

import os
import posixpath
from dataclasses import replace
from typing import NamedTuple

from shardsmith.build.snapshots import refuse_keeping
from shardsmith.config.commands import WriteConfig
from shardsmith.config.groups import InputConfig
from shardsmith.core.columns import TAR_MEMBER, TAR_ROW
from shardsmith.core.errors import DataError
from shardsmith.dataset.reader import shards_of
from shardsmith.dataset.schema import RECIPE_FILE
from shardsmith.dataset.writer import stored_metadata
from shardsmith.sources.bystanders import MAPPED_ROWS, original_of
from shardsmith.sources.columns import ColumnError
from shardsmith.sources.delta import Snapshot
from shardsmith.sources.discovery import InputFile, list_inputs
from shardsmith.sources.kinds import BINARY_SUFFIXES, TAR, kind_by_name
from shardsmith.sources.layout import ReadOptions
from shardsmith.sources.reading import is_archive, probe
from shardsmith.sources.splits import choose_split, splits_beside_archives
from shardsmith.sources.tables import TableFinder
from shardsmith.storage import Location, for_each


def list_sources(
    config: InputConfig,
    output: Location | None,
    of_tokens: bool,
    tables: TableFinder | None = None,
    skips_bystanders: bool = True,
) -> tuple[list[InputFile], list[str]]:
    """List every data file of the inputs, and name the other files."""
    roots = Location.of_all(config.inputs, config.input_storage_options)
    return list_inputs(roots, output, RECIPE_FILE, shards_of if of_tokens else None, tables, skips_bystanders)


class Sources(NamedTuple):
    files: list[InputFile]
    ignored: list[str]
    """The names of the files that are passed over."""
    snapshots: list[Snapshot]
    """The Delta tables that hold some of the files."""


def choose_sources(config: WriteConfig, output: Location, of_tokens: bool) -> Sources:
    """List the files that the user meant to train on, and name the others. Raise where that is in doubt."""
    tables = TableFinder()
    files, ignored = list_sources(config, output, of_tokens, None if config.ignore_table_log else tables)
    if config.keep_missing:
        refuse_keeping(tables.snapshots)
    files, other_splits = choose_split(_with_rules_for_members(files, config), config.split)
    # A shell's glob names each file outright, backups too.
    paths = {file.location.path for file in files}
    repeats = {file.source for file in files if original_of(file.location.path) in paths}
    # `datasets` caches the result of `map` beside the rows that it was made from.
    with_rows = {
        posixpath.dirname(path) for path in paths if path.endswith(".arrow") and not MAPPED_ROWS.fullmatch(path)
    }
    for file in files:
        if MAPPED_ROWS.fullmatch(file.location.path) and posixpath.dirname(file.location.path) in with_rows:
            repeats.add(file.source)
    if not config.allow_duplicates:
        repeats |= _hard_links([file for file in files if file.source not in repeats])
    files = [file for file in files if file.source not in repeats]
    return Sources(files, ignored + other_splits + sorted(repeats), tables.snapshots)


def _with_rules_for_members(files: list[InputFile], config: WriteConfig) -> list[InputFile]:
    """Tell the archives what the options say about their members, which only reading them will show."""
    has_archives = any(kind_by_name(file.source) == TAR for file in files)
    beside = splits_beside_archives(files) if has_archives and config.split is None else frozenset()

    def apply(file: InputFile) -> InputFile:
        if kind_by_name(file.source) not in (TAR, None):
            return file
        split = config.split if config.split and is_archive(file) else None
        return replace(file, split=split, splits_beside=beside, may_hold_copies=config.allow_duplicates)

    return for_each(apply, files, (file.location for file in files if config.split))


def with_member_columns(names: list[str], files: list[InputFile], output: Location) -> list[str]:
    """Add the columns that trace a document to its archive's member to the columns that are to be kept.

    The first run of an output settles its columns, so later runs follow that one.
    """
    suspects = [file for file in files if kind_by_name(file.source) in (TAR, None)]
    if (stored := stored_metadata(output)) is not None:
        has_members = TAR_MEMBER in stored.names
    else:
        has_members = any(for_each(is_archive, suspects, (file.location for file in suspects)))
    return [*names, TAR_MEMBER, TAR_ROW] if has_members else names


def _hard_links(files: list[InputFile]) -> set[str]:
    """Find the sources that are only another name for an earlier file."""
    links, seen = set(), set()
    for file in files:
        # Equal documents are no mistake of the inputs, and a text file is one document.
        if file.location.is_local and file.stat.size and kind_by_name(file.source) != "text":
            try:
                status = os.stat(file.location.path)  # noqa: PTH116
            except OSError:
                continue  # Reading the file will give the cause.
            # Some network file systems give many files one inode number.
            inode = status.st_dev, status.st_ino, file.fingerprint
            if status.st_nlink > 1 and inode in seen:
                links.add(file.source)
            seen.add(inode)
    return links


def skip_non_token_files(files: list[InputFile], wanted: ReadOptions) -> tuple[list[InputFile], list[str]]:
    """Binary shards often lie beside their source text, scripts and logs. Those are named, and not read."""

    def is_bystander(file: InputFile) -> bool:
        try:
            probe(file, wanted)
        except DataError as error:
            return isinstance(error, ColumnError) or not file.source.endswith(BINARY_SUFFIXES)
        return False

    others = {file.source for file in files if file.beside_shards and is_bystander(file)}
    return [file for file in files if file.source not in others], sorted(others)
