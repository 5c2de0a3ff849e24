"""Find the bystanders among the files of the inputs, by the tiers that `sources.bystanders` defines."""

import os
import posixpath
import re
from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import partial

from shardsmith.core.errors import ConfigError
from shardsmith.sources.bystanders import Tier, family_of, find_doubt, is_marker, is_named_json, tier_of, tiers_to_read
from shardsmith.sources.compression import DAMAGE, HEAD_BYTES, read_head
from shardsmith.sources.kinds import kind_by_name
from shardsmith.storage import Location, Stat, for_each


@dataclass(frozen=True)
class Bystanders:
    """The files of one input that are not read, because files of a higher tier lie beside them."""

    root: Location
    names: Mapping[str, str]
    found: Mapping[str, Stat]
    tiers: Mapping[str, Tier]
    """The tier of each such file, by its path."""

    def refuse_doubt(self, is_read: Collection[str]) -> None:
        """Raise if those that no other input gives look like a corpus. `is_read` holds real paths."""
        suspects = [path for path, tier in self.tiers.items() if tier != Tier.DESCRIPTION and self.found[path].size]
        real = self.root.real_paths(suspects)
        if not (suspects := [path for path in suspects if real[path] not in is_read]):
            return
        data = [path for path in self.names if path not in self.tiers]
        sizes = [{self.names[path]: self.found[path].size for path in paths} for paths in (suspects, data)]
        if doubt := find_doubt(*sizes):
            raise ConfigError(
                f"The input {self.root} holds {doubt}, and it is not clear whether both are the corpus. Name the "
                f"data with a glob in quotes, such as {self._glob(data[0])}. To read both, also give "
                f"{self._glob(suspects[0])}."
            )

    def _glob(self, path: str) -> str:
        name = self.names[path]
        suffixes = re.search(r"(\.[a-zA-Z]\w*){0,2}$", name)
        folder = self.root.at(path.rsplit("/", name.count("/") + 1)[0])
        return f"'{folder}/{'**/' if '/' in name else ''}*{suffixes[0] if suffixes else ''}'"


def find_bystanders(root: Location, names: Mapping[str, str], found: Mapping[str, Stat]) -> Bystanders:
    """Compare the tiers of one input's files. `names` gives the name of each path within that input."""
    # The largest file of a family speaks for the others.
    families = defaultdict(list)
    for path, name in names.items():
        families[family_of(name)].append(path)
    if len(families) < 2:
        return Bystanders(root, {}, {}, {})
    largest = [max(paths, key=lambda path: found[path].size) for paths in families.values()]
    tiers = for_each(lambda path: _tier(root.at(path), names[path], found[path]), largest, [root])
    wanted = tiers_to_read({tier for path, tier in zip(largest, tiers, strict=True) if found[path].size})
    bystanders = {
        path: tier
        for paths, tier in zip(families.values(), tiers, strict=True)
        if tier not in wanted and tier not in (Tier.SHARD, Tier.JSON_SHARD)
        for path in paths
    }
    if not 0 < len(bystanders) < len(names):
        return Bystanders(root, {}, {}, {})
    return Bystanders(root, names, found, bystanders)


def _tier(file: Location, name: str, stat: Stat) -> Tier:
    def head() -> bytes:
        with file.open(stat.size, HEAD_BYTES) as stream:
            return read_head(stream)

    # An empty partition has no rows, and the run is to report a damaged file.
    if is_named_json(name) and not stat.size:
        return Tier.SHARD
    try:
        return tier_of(name, head)
    except DAMAGE:
        return Tier.SHARD


def bystanders_of_a_shell_glob(roots: list[Location]) -> set[str]:
    """Find the inputs that only accompany the others. A shell turns `corpus/*` into one input for each file."""
    by_folder = defaultdict(list)
    for root in roots:
        if root.is_local:
            by_folder[root.parent.path].append(root)
    named_bystanders: set[str] = set()
    for folder, inputs in by_folder.items():
        if len(inputs) < 2:
            continue
        names = {each.path: posixpath.basename(each.path) for each in inputs}
        markers = {each.path for each in inputs if _is_named_marker(each)}
        if len(markers) < len(names):
            named_bystanders |= markers
            if _visible_entries(folder) == set(names.values()):
                named_bystanders |= _bystanders_in_whole_folder([each for each in inputs if each.path not in markers])
    return named_bystanders


def _is_named_marker(file: Location) -> bool:
    name = posixpath.basename(file.path)
    # A hidden file was not found by a shell's glob. Whether a backup repeats an input is decided elsewhere.
    is_note = kind_by_name(name) == "text" or is_named_json(name) or "." not in name
    return (
        is_note
        and not name.startswith(".")
        and os.path.isfile(file.path)  # noqa: PTH113
        and is_marker(name, partial(file.read_range, 0, HEAD_BYTES))
    )


def _visible_entries(folder: str) -> set[str]:
    try:
        return {name for name in os.listdir(folder or "/") if not name.startswith(".")}  # noqa: PTH208
    except OSError:
        return set()


def _bystanders_in_whole_folder(inputs: list[Location]) -> set[str]:
    """A table that is named outright must have a text column. Nothing would stop a text file, so it is refused."""
    found = {path: stat for each in inputs for path, stat in each.walk()} if _has_loose_file(inputs) else {}
    folder, named = inputs[0].parent, {each.path for each in inputs}
    tiers = find_bystanders(folder, folder.names_below(folder.path, found), found).tiers
    if text := next((path for path, tier in tiers.items() if tier == Tier.TEXT and path in named), None):
        raise ConfigError(
            f"The inputs are everything in {folder}, as a shell's `*` gives it, and {posixpath.basename(text)} may "
            "be a note about the others. To pass over such files, name the folder instead. To read that file too, "
            "name the folder and then the file."
        )
    return {path for path, tier in tiers.items() if tier == Tier.DESCRIPTION and path in named}


def _has_loose_file(inputs: list[Location]) -> bool:
    return any(kind_by_name(each.path) in ("text", "csv", "tsv") or is_named_json(each.path) for each in inputs)
