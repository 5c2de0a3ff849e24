"""List the input files and give each its source name."""

import itertools
import json
import os
import posixpath
import re
from collections.abc import Iterator
from dataclasses import dataclass

from shardsmith.errors import ConfigError, DataError, redact
from shardsmith.recipe import digest
from shardsmith.storage import Location, Stat

DATA_SUFFIX = re.compile(r"(\.(parquet|jsonl|ndjson|json|arrow|gz|zstd?))+$", re.IGNORECASE)
_MARKER_FILE = re.compile(r"_(common_)?metadata|.*\.crc|.*_\$folder\$|thumbs\.db|desktop\.ini", re.IGNORECASE)
_LIKELY_MARKER = re.compile(r"_.*|(readme|licen[sc]e|notice)([._-].*)?", re.IGNORECASE)
_HUB_METADATA = {"dataset_info.json", "dataset_infos.json", "dataset_dict.json"}
_MARKER_FOLDERS = {"_temporary", "_delta_log", "_spark_metadata", "__MACOSX", "__pycache__"}


@dataclass(frozen=True)
class InputFile:
    source: str
    """The path from its input's root, so that a moved corpus is the same corpus."""
    location: Location
    stat: Stat
    place: str
    """A digest of the full path, which tells an edited file from one that is somewhere else."""


def list_inputs(roots: list[Location], output: Location, output_marker: str) -> tuple[list[InputFile], list[str]]:
    """The files to read, in input order, and the names of those passed over.

    A folder that holds `output_marker` is an output of shardsmith, and is never read.
    """
    files: dict[str, InputFile] = {}
    ignored: list[str] = []
    seen: set[str] = set()
    endings: dict[str, str] = {}
    inside_output = f"{output.real_path()}/"
    for root in roots:
        if f"{root.real_path()}/".startswith(inside_output):
            raise ConfigError(f"The input {root} is the output or lies inside it. Choose another output folder.")
        folder, found = _expand(root)
        real = {path: root.at(path).real_path() for path in found}
        names = {
            path: _printable(redact(path)[len(redact(folder)) :].lstrip("/"))
            for path in sorted(found)
            if not real[path].startswith(inside_output)
        }
        # A file that is named outright is read, whatever it is called.
        if root.path not in found:
            ignored += [names.pop(path) for path in _not_data(root, names, found, output_marker)]
        if not names:
            raise ConfigError(f"The input {root} holds no data files. Give Parquet, JSON Lines or a saved dataset.")
        # Links and overlapping inputs must not double a file. Its own name wins over a link's.
        for path in sorted(names, key=lambda path: not real[path].endswith(names[path])):
            if real[path] in seen:
                del names[path]
            seen.add(real[path])
        prefixes = _prefixes(_printable(redact(folder)), endings)
        prefix = next(p for p in prefixes if not any(p + name in files for name in names.values()))
        for path, name in names.items():
            place = digest(os.fsencode(str(root.at(path))))[:16]
            files[prefix + name] = InputFile(prefix + name, root.at(path), found[path], place)
    return list(files.values()), ignored


def _expand(root: Location) -> tuple[str, dict[str, Stat]]:
    """The folder that names are relative to, and the files. A name such as `a[1]` is tried as it is first."""
    if found := root.files():
        return posixpath.dirname(root.path) if root.path in found else root.path, found
    parts = root.path.split("/")
    for index, part in enumerate(parts):
        if re.search(r"[*?[]", part) and not root.at("/".join(parts[: index + 1])).is_folder():
            folder = "/".join(parts[:index])
            if found := root.at(folder).matches("/".join(parts[index:])):
                return folder, found
            break
    raise ConfigError(f"The input {root} does not exist or holds no files. Check the path.")


def _not_data(root: Location, names: dict[str, str], found: dict[str, Stat], output_marker: str) -> list[str]:
    outputs = tuple(
        path.removesuffix(output_marker)
        for path in names
        if path.endswith(f"/{output_marker}") and b'"format_version"' in (root.at(path).read() or b"")
    )
    saved = {
        folder: _saved_files(root.at(folder), names)
        for folder, last in map(posixpath.split, names)
        if last == "state.json" and f"{folder}/dataset_info.json" in names
    }

    def beside_saved_data(path: str) -> bool:
        # `datasets` leaves cache files beside the data, and they repeat its rows.
        folder, last = posixpath.split(path)
        return folder in saved and last not in saved[folder] and (last.endswith(".arrow") or last == "state.json")

    return [
        path
        for path, name in names.items()
        if path.startswith(outputs) or beside_saved_data(path) or _is_marker(name, root.at(path), found[path])
    ]


def _is_marker(name: str, file: Location, stat: Stat) -> bool:
    *folders, last = parts = name.split("/")
    if any(part.startswith(".") for part in parts) or not _MARKER_FOLDERS.isdisjoint(folders):
        return True
    if last in _HUB_METADATA or _MARKER_FILE.fullmatch(last):
        return True
    if not _LIKELY_MARKER.fullmatch(last) or DATA_SUFFIX.search(last):
        return False
    # Parquet is data whatever its name, even `license_plates`.
    return not stat.size or file.read_range(0, 4) != b"PAR1"


def _saved_files(folder: Location, listed: dict[str, str]) -> set[str]:
    """The data files of a folder that `datasets` saved."""
    state = folder / "state.json"
    try:
        names = {entry["filename"] for entry in json.loads(state.read() or b"")["_data_files"]}
    except (ValueError, KeyError, TypeError):
        raise DataError(f"{state} does not list the dataset's files. Save the dataset again.") from None
    for name in sorted(names):
        if (folder / name).path not in listed:
            raise DataError(f"{state} lists {name}, which is missing. Restore the file, or save the dataset again.")
    return names


def _prefixes(folder: str, endings: dict[str, str]) -> Iterator[str]:
    """What may go before an input's names to keep them distinct from an earlier input's, shortest first.

    `endings` remembers which folder first ended in what, so that 2026/data is not shortened to data.
    """
    parts = folder.strip("/").split("/")
    tails = ["/".join(parts[-count:]) + "/" for count in range(1, len(parts) + 1)]
    own = [tail for tail in tails if endings.setdefault(tail, folder) == folder]
    return itertools.chain([""], own, (f"{parts[-1]}~{number}/" for number in itertools.count(2)))


def _printable(name: str) -> str:
    """Local names may hold bytes that are not UTF-8."""
    return name.encode(errors="surrogateescape").decode(errors="backslashreplace")
