"""The input files that the settings name."""

import os
import posixpath
import re

from shardsmith.config.commands import WriteConfig
from shardsmith.config.groups import InputConfig
from shardsmith.core.errors import DataError
from shardsmith.dataset.reader import shards_of
from shardsmith.dataset.schema import RECIPE_FILE
from shardsmith.sources.columns import ColumnError
from shardsmith.sources.discovery import InputFile, list_inputs, original_of
from shardsmith.sources.kinds import BINARY_SUFFIXES
from shardsmith.sources.layout import ReadOptions
from shardsmith.sources.reading import probe
from shardsmith.sources.splits import choose_split
from shardsmith.sources.tables import TableFinder
from shardsmith.storage import Location

_MAPPED_ROWS = re.compile(r".*/cache-[0-9a-f]{16}(_\d+_of_\d+)?\.arrow")


def list_sources(
    config: InputConfig, output: Location | None, of_tokens: bool, tables: TableFinder | None = None
) -> tuple[list[InputFile], list[str]]:
    """List every data file of the inputs, and name the other files."""
    roots = Location.of_all(config.inputs, config.input_storage_options)
    return list_inputs(roots, output, RECIPE_FILE, shards_of if of_tokens else None, tables)


def choose_sources(config: WriteConfig, output: Location, of_tokens: bool) -> tuple[list[InputFile], list[str]]:
    """List the files that the user meant to train on, and name the others. Raise where that is in doubt."""
    files, ignored = list_sources(config, output, of_tokens, None if config.ignore_table_log else TableFinder())
    files, other_splits = choose_split(files, config.split)
    # A shell's glob names each file outright, backups too.
    paths = {file.location.path for file in files}
    repeats = {file.source for file in files if original_of(file.location.path) in paths}
    # `datasets` caches the result of `map` beside the rows that it was made from.
    with_rows = {
        posixpath.dirname(path) for path in paths if path.endswith(".arrow") and not _MAPPED_ROWS.fullmatch(path)
    }
    for file in files:
        if _MAPPED_ROWS.fullmatch(file.location.path) and posixpath.dirname(file.location.path) in with_rows:
            repeats.add(file.source)
    if not config.allow_duplicates:
        repeats |= _hard_links([file for file in files if file.source not in repeats])
    return [file for file in files if file.source not in repeats], ignored + other_splits + sorted(repeats)


def _hard_links(files: list[InputFile]) -> set[str]:
    """Find the sources that are only another name for an earlier file."""
    links, seen = set(), set()
    for file in files:
        if file.location.is_local and file.stat.size:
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
