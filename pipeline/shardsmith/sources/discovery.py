"""List the input files and give each its source name."""

import itertools
import json
import os
import posixpath
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace

from shardsmith.core.digests import digest
from shardsmith.core.errors import ConfigError, DataError
from shardsmith.core.redaction import redact_url
from shardsmith.formats import foreign
from shardsmith.formats.base import File, Files
from shardsmith.sources.kinds import MAGIC_BYTES
from shardsmith.sources.outranked import find_outranked, side_files_of_a_shell_glob
from shardsmith.sources.shards import grouping
from shardsmith.sources.side_files import is_marker
from shardsmith.sources.tables import TableFinder
from shardsmith.storage import Location, Stat
from shardsmith.storage.location import SMALL_FILE_BYTES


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
    may_hold_copies: bool = True
    """For a tar archive, whether two members may hold the same documents."""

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
        return self.former_place or digest(os.fsencode(str(self.location)))[:16]


ShardsOf = Callable[[Location], list[InputFile]]


def list_inputs(
    roots: list[Location],
    output: Location | None,
    output_marker: str,
    shards_of: ShardsOf | None,
    tables: TableFinder | None = None,
) -> tuple[list[InputFile], list[str]]:
    """List the files to read, in input order, and the names of the files that are passed over.

    A folder that holds `output_marker` is an output of shardsmith. It is never read as text.
    To list token shards instead, give `shards_of`, which lists such a folder.
    Without an `output`, the files are being checked, so a link inside an input is listed beside its target, as a
    trainer's glob would list it. With `tables`, the files of a table are refused.
    """
    files: dict[str, InputFile] = {}
    ignored: list[tuple[str, str]] = []
    seen: set[str] = set()
    endings: dict[str, str] = {}
    inside_output = (f"{output.real_path()}/",) if output else ()
    side_files = set() if shards_of else side_files_of_a_shell_glob(roots)
    outranked = []
    for number, root in enumerate(roots):
        if root.path in side_files:
            ignored.append((_printable(posixpath.basename(root.path)), root.real_path()))
            continue
        if f"{root.real_path()}/".startswith(inside_output):
            raise ConfigError(f"The input {root} is the output or lies inside it. Choose another output folder.")
        folder, found = _expand(root, shards_of is not None)
        real = root.real_paths(found)
        names = _relative(root, folder, (path for path in sorted(found) if not real[path].startswith(inside_output)))
        outputs = _outputs(root, names, output_marker)
        # A file that is named outright is read, whatever it is called.
        passed_over = set() if root.path in found else set(_not_data(root, names, found, outputs))
        chosen = {
            path: InputFile("", root.at(path), found[path], saved_split=_saved_split(path, found))
            for path in names
            if path not in passed_over
        }
        if tables:
            tables.refuse(root, chosen, found if folder == root.path else None)
        if shards_of:
            chosen, used = _as_shards(root, chosen, found)
            chosen |= {file.location.path: file for path in outputs for file in shards_of(root.at(path.rstrip("/")))}
            passed_over = {path for path in names.keys() - chosen.keys() - used if not path.startswith(outputs)}
        else:
            foreign.refuse_by_name(root, chosen, of_tokens=False)
            outranked.append(find_outranked(root, {path: names[path] for path in chosen}, found))
            passed_over |= outranked[-1].ranks.keys()
            chosen = {path: file for path, file in chosen.items() if path not in passed_over}
        ignored += [(name, real[path]) for path, name in names.items() if path in passed_over]
        if not (names := _relative(root, folder, chosen)):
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
        prefixes = _prefixes(_printable(redact_url(folder)), endings)
        prefix = next(p for p in prefixes if not any(p + name in files for name in names.values()))
        for path, name in names.items():
            files[prefix + name] = replace(chosen[path], source=prefix + name, root=number, prefix=prefix)
    for each in outranked:
        each.refuse_doubt(is_read=seen)
    # What one input passes over, another may name.
    return list(files.values()), [name for name, real_path in ignored if real_path not in seen]


def _saved_split(path: str, found: dict[str, Stat]) -> str | None:
    dataset, split = posixpath.split(posixpath.dirname(path))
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


def _not_data(root: Location, names: dict[str, str], found: dict[str, Stat], outputs: tuple[str, ...]) -> list[str]:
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
        if path.startswith(outputs + stale) or beside_saved_data(path) or _is_marker(name, root.at(path), found[path])
    ]


def _is_marker(name: str, file: Location, stat: Stat) -> bool:
    return is_marker(name, lambda: file.read_range(0, min(MAGIC_BYTES, stat.size)) if stat.size else b"")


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
