"""List the input files and give each its source name."""

import itertools
import json
import os
import posixpath
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from shardsmith.core.digests import digest
from shardsmith.core.errors import ConfigError, DataError
from shardsmith.core.redaction import redact_url
from shardsmith.formats import foreign
from shardsmith.formats.base import File, Files
from shardsmith.sources.bystander_search import bystanders_of_a_shell_glob, find_bystanders
from shardsmith.sources.bystanders import is_marker
from shardsmith.sources.delta import LOG_FOLDER
from shardsmith.sources.kinds import MAGIC_BYTES
from shardsmith.sources.partitions import Partition
from shardsmith.sources.shards import grouping
from shardsmith.sources.tables import TableFinder
from shardsmith.storage import Location, Stat
from shardsmith.storage.location import SMALL_FILE_BYTES

_DELTA_LOG = re.compile(rf"([^./][^/]*/)*{LOG_FOLDER}/.*")


@dataclass(frozen=True, slots=True)
class InputFile:
    """A file that a command reads, with its side files."""

    source: str
    """The path from its input's root, so that a moved corpus is the same corpus."""
    location: Location
    stat: Stat
    sides: Files = field(default_factory=dict)
    checksums: dict[str, str] = field(default_factory=dict)
    """For a shard of our own, the checksum of each of its files by name."""
    block_lists: dict[str, tuple[Location, str, int]] = field(default_factory=dict)
    """For each large file of a shard of our own: its list of block checksums, the list's checksum, the block size."""
    beside_shards: bool = False
    is_chat: bool = False
    """Whether it is a shard of ours that holds conversations."""
    root: int | None = 0
    """The number of the input that holds it. None if the file is gone, and only its shards are kept."""
    prefix: str = ""
    """What its source has in front, to set it apart from the files of earlier inputs."""
    former_place: str | None = None
    """The `place` that the file had, if it is no longer there."""
    saved_split: str | None = None
    """The split that it belongs to, if it lies in a saved `DatasetDict`."""
    is_snapshot: bool = False
    """Whether all its files are in memory, and were as listed when they were fetched."""
    split: str | None = None
    """For a tar archive, the split whose members are to be read."""
    splits_beside: frozenset[str] = frozenset()
    """For a tar archive that is read without a chosen split, the splits that the other inputs may hold."""
    may_hold_copies: bool = True
    """For a tar archive, whether two members may hold the same documents."""
    table: str | None = None
    """The id of the Delta table that it is a live file of."""
    partition: Partition | None = None
    """The values of its partition columns, if the log of a table gives them."""

    @property
    def files(self) -> Files:
        return {"data": File(self.location, self.stat), **self.sides}

    def held(self, most_bytes: int = SMALL_FILE_BYTES) -> "InputFile":
        """Return a copy that holds its small files in memory, so that a reader makes only one request for each."""
        files = {role: File(f.location.cache_if_small(f.size, most_bytes), f.stat) for role, f in self.files.items()}
        return replace(self, location=files.pop("data").location, sides=files)

    @property
    def fingerprint(self) -> str:
        versions = " ".join(file.stat.fingerprint for file in self.files.values())
        # Another split of an archive gives other rows.
        return f"{versions} split={self.split}" if self.split and not self.former_place else versions

    @property
    def place(self) -> str:
        """A digest of the full path, which tells an edited file from one that is somewhere else."""
        return self.former_place or place_of(self.location)


ShardsOf = Callable[[Location], list[InputFile]]


def place_of(location: Location) -> str:
    return digest(os.fsencode(str(location)))[:16]


def list_inputs(
    roots: list[Location],
    output: Location | None,
    output_marker: str,
    shards_of: ShardsOf | None,
    tables: TableFinder | None = None,
    skips_bystanders: bool = True,
) -> tuple[list[InputFile], list[str]]:
    """List the files to read, in input order, and the names of the files that are passed over.

    A folder that holds `output_marker` is an output of shardsmith. It is never read as text.
    To list token shards instead, give `shards_of`, which lists such a folder.
    Without an `output`, the files are being checked, so a link inside an input is listed beside its target, as a
    trainer's glob would list it. With `tables`, only the live files of a table are listed.
    Without `skips_bystanders`, a text, CSV or JSON file is data whatever lies beside it.
    """
    files: dict[str, InputFile] = {}
    ignored: list[tuple[str, str]] = []
    seen: set[str] = set()
    endings: dict[str, str] = {}
    skips_bystanders = skips_bystanders and not shards_of
    named_bystanders = bystanders_of_a_shell_glob(roots) if skips_bystanders else set()
    bystanders = []
    for number, root in enumerate(roots):
        if root.path in named_bystanders:
            ignored.append((_printable(posixpath.basename(root.path)), root.real_path()))
            continue
        listing = _list_input(root, output, output_marker, shards_of, tables)
        chosen, real = listing.chosen, listing.real
        if skips_bystanders:
            bystanders.append(find_bystanders(root, {path: listing.names[path] for path in chosen}, listing.found))
            chosen = {path: file for path, file in chosen.items() if path not in bystanders[-1].tiers}
        unread = listing.names.keys() - chosen.keys() - listing.companions
        ignored += [(name, real[path]) for path, name in listing.names.items() if path in unread]
        # A shell's glob also names the files of a table that are no longer live.
        if not (names := _relative(root, listing.folder, chosen)) and not listing.is_in_table:
            kinds = "token shards, " if shards_of else ""
            raise ConfigError(
                f"The input {root} holds no data files. Give {kinds}Parquet, JSON, CSV, text or a saved dataset."
            )
        # Links and overlapping inputs must not double a file. Its own name wins over a link's.
        for path in sorted(names, key=lambda path: not real[path].endswith(names[path])):
            if real[path] in seen:
                del names[path]
            elif output:
                seen.add(real[path])
        seen.update(real[path] for path in names)
        prefixes = _prefixes(_printable(redact_url(listing.folder)), endings)
        prefix = next(p for p in prefixes if not any(p + name in files for name in names.values()))
        for path, name in names.items():
            file = chosen[path]
            if number or prefix or file.source != name:
                file = replace(file, source=prefix + name, root=number, prefix=prefix)
            files[prefix + name] = file
    if roots and not files:
        raise ConfigError(f"The input {roots[0]} holds no live file of its Delta table. Name a table that has rows.")
    for each in bystanders:
        each.refuse_doubt(is_read=seen)
    # What one input passes over, another may name.
    return list(files.values()), [name for name, real_path in ignored if real_path not in seen]


class _Listing(NamedTuple):
    """The files of one input, by their paths."""

    folder: str
    """The folder that their names are relative to."""
    found: dict[str, Stat]
    real: dict[str, str]
    names: dict[str, str]
    chosen: dict[str, InputFile]
    """The files that are data."""
    companions: set[str]
    """The files that belong to the chosen ones, such as the index of a token shard."""
    is_in_table: bool = False


def _list_input(
    root: Location, output: Location | None, output_marker: str, shards_of: ShardsOf | None, tables: TableFinder | None
) -> _Listing:
    inside_output = (f"{output.real_path()}/",) if output else ()
    if f"{root.real_path()}/".startswith(inside_output):
        raise ConfigError(f"The input {root} is the output or lies inside it. Choose another output folder.")
    folder, found = _expand(root, shards_of is not None)
    real = root.real_paths(found)
    names = _relative(root, folder, (path for path in sorted(found) if not real[path].startswith(inside_output)))
    outputs = _outputs(root, names, output_marker)
    # A file that is named outright is read, whatever it is called.
    passed_over = set() if root.path in found else set(_not_data(root, names, found, outputs, bool(shards_of)))
    chosen = {
        path: InputFile(names[path], root.at(path), found[path], saved_split=_saved_split(path, found))
        for path in names
        if path not in passed_over
    }
    listing = _Listing(folder, found, real, names, chosen, set())
    if tables:
        logs = [path for path in passed_over if _DELTA_LOG.fullmatch(names[path])]
        if tables.find(root, [*chosen, *logs], found if folder == root.path else None):
            # Only a listing that is made after the log was read is sure to have every live file.
            return _list_input(root, output, output_marker, shards_of, tables)
        if tables.snapshots:
            listing = _with_live_files(listing, root, tables)
    if not shards_of:
        foreign.refuse_by_name(root, listing.chosen, of_tokens=False)
        return listing
    chosen, used = _as_shards(root, listing.chosen, found)
    chosen |= {file.location.path: file for path in outputs for file in shards_of(root.at(path.rstrip("/")))}
    return listing._replace(chosen=chosen, companions=used | {path for path in names if path.startswith(outputs)})


def _with_live_files(listing: _Listing, root: Location, tables: TableFinder) -> _Listing:
    """In the folder of a Delta table, the log alone decides which files are data."""
    if listing.folder == root.path:
        tables.require_live(root, set(listing.real.values()))
    chosen, is_in_table = {}, False
    for path in listing.names:
        if live := tables.live(listing.real[path]):
            chosen[path] = InputFile("", root.at(path), listing.found[path], table=live[0], partition=live[1])
        elif tables.holds(root.at(path), listing.real[path]):
            is_in_table = True
        elif path in listing.chosen:
            chosen[path] = listing.chosen[path]
    log_files = {path for path, name in listing.names.items() if _DELTA_LOG.fullmatch(name)}
    return listing._replace(chosen=chosen, companions=log_files, is_in_table=is_in_table)


def _saved_split(path: str, found: dict[str, Stat]) -> str | None:
    dataset, _, split = path.rpartition("/")[0].rpartition("/")
    return split if f"{dataset}/dataset_dict.json" in found else None


def _relative(root: Location, folder: str, paths: Iterable[str]) -> dict[str, str]:
    return {path: _printable(name) for path, name in root.names_below(folder, paths).items()}


def _as_shards(
    root: Location, files: dict[str, InputFile], found: dict[str, Stat]
) -> tuple[dict[str, InputFile], set[str]]:
    """Attach side files to their token files. Return the files that may hold tokens, and the side files' paths."""
    shards, sides = grouping.group(root, list(files), found)
    return {
        path: replace(file, sides=shards[path])
        if path in shards
        else replace(file, beside_shards=bool(shards) and not grouping.token_file_of(path))
        for path, file in files.items()
        if path not in sides and not grouping.is_trainer_cache(path)
    }, sides


def _expand(root: Location, of_tokens: bool) -> tuple[str, dict[str, Stat]]:
    """Return the folder that names are relative to, and the files of an input."""
    if of_tokens:
        root = grouping.resolve_prefix(root)
    folder, found = _matching(root)
    return folder, grouping.with_companions(root, found) if of_tokens and folder != root.path else found


def _matching(root: Location) -> tuple[str, dict[str, Stat]]:
    """List a file, a folder or a glob. A name such as `a[1]` is tried literally first."""
    if found := root.files():
        return posixpath.dirname(root.path) if root.path in found else root.path, found
    parts = root.path.split("/")
    for index, part in enumerate(parts):
        if re.search(r"[*?[]", part) and not root.at("/".join(parts[: index + 1])).is_folder():
            folder = "/".join(parts[:index]).rstrip("/")
            if found := root.at(folder).matches("/".join(parts[index:])):
                return folder, found
            break
    raise ConfigError(f"The input {root} does not exist or holds no files. Check the path.")


def _outputs(root: Location, names: dict[str, str], output_marker: str) -> tuple[str, ...]:
    folders = [
        path.removesuffix(output_marker)
        for path in names
        if path.endswith(f"/{output_marker}") and b'"format_version"' in (root.at(path).read() or b"")
    ]
    # An output inside another one is no part of it.
    return tuple(path for path in folders if not any(path.startswith(outer) and path != outer for outer in folders))


def _not_data(
    root: Location, names: dict[str, str], found: dict[str, Stat], outputs: tuple[str, ...], of_tokens: bool
) -> list[str]:
    saved = {
        folder: _saved_files(root.at(folder), names)
        for folder, last in map(posixpath.split, names)
        if last == "state.json" and f"{folder}/dataset_info.json" in names
    }

    # A `DatasetDict` that is saved again leaves the folders of the splits that it no longer has.
    stale = tuple(
        f"{folder}/"
        for folder in saved
        if (index := f"{posixpath.dirname(folder)}/dataset_dict.json") in names
        and json.dumps(posixpath.basename(folder)).encode() not in (root.at(index).read() or b"")
    )

    def beside_saved_data(path: str) -> bool:
        # `datasets` leaves cache files beside the data, and they repeat its rows.
        folder, last = posixpath.split(path)
        return folder in saved and last not in saved[folder] and (last.endswith(".arrow") or last == "state.json")

    return [
        path
        for path, name in names.items()
        if path.startswith(outputs + stale)
        or beside_saved_data(path)
        or _is_marker(name, root.at(path), found[path], of_tokens)
    ]


def _is_marker(name: str, file: Location, stat: Stat, of_tokens: bool) -> bool:
    return is_marker(name, lambda: file.read_range(0, min(MAGIC_BYTES, stat.size)) if stat.size else b"", of_tokens)


def _saved_files(folder: Location, listed: dict[str, str]) -> set[str]:
    """Return the data files of a folder that `datasets` saved."""
    state = folder / "state.json"
    try:
        names = {entry["filename"] for entry in json.loads(state.read() or b"")["_data_files"]}
    except (ValueError, KeyError, TypeError):
        raise DataError(f"{state} does not list the dataset's files", "Save the dataset again.") from None
    for name in sorted(names):
        if (folder / name).path not in listed:
            raise DataError(f"{state} lists {name}, which is missing", "Restore the file, or save the dataset again.")
    return names


def _prefixes(folder: str, endings: dict[str, str]) -> Iterator[str]:
    """Yield the prefixes that could set an input's names apart from an earlier input's, shortest first.

    `endings` remembers which folder first ended in what, so that 2026/data is not shortened to data.
    """
    parts = folder.strip("/").split("/")
    tails = ["/".join(parts[-count:]) + "/" for count in range(1, len(parts) + 1)]
    own = [tail for tail in tails if endings.setdefault(tail, folder) == folder]
    return itertools.chain([""], own, (f"{parts[-1]}~{number}/" for number in itertools.count(2)))


def _printable(name: str) -> str:
    """Local names may hold bytes that are not UTF-8."""
    return name.encode(errors="surrogateescape").decode(errors="backslashreplace")
