"""Group the files of binary token shards: each token file with its side files."""

import itertools
import posixpath
import re

from shardsmith.formats import FORMATS, foreign, provenance
from shardsmith.formats.base import File, Files
from shardsmith.storage import Location, Stat, for_each

_FLAT = [each for each in FORMATS.values() if each.is_flat]
_SUFFIXES = tuple({each.suffix for each in _FLAT})
_OWNERS = {side: each.suffix for each in _FLAT for side in each.side_suffixes}
_TRAINER_CACHE = re.compile("|".join(each.cache_pattern for each in _FLAT if each.cache_pattern))
_LABELS = re.compile(r"(?<![a-z])(labels?|targets?)(?![a-z])", re.IGNORECASE)
_ROLE_WORDS = re.compile(r"labels?|targets?|tokens?|inputs?|ids|data|text|[_.-]", re.IGNORECASE)
_NUMPY_HEADER_BYTES = 128
_NUMBERED = re.compile(r"(.*?)(?:_(?:train|val))?_?(\d{1,18})\.bin")


def is_token_file(path: str) -> bool:
    return path.endswith(_SUFFIXES) and not is_trainer_cache(path)


def is_trainer_cache(path: str) -> bool:
    return _TRAINER_CACHE.search(path) is not None


def token_file_of(path: str) -> str | None:
    return next((path.removesuffix(side) + main for side, main in _OWNERS.items() if path.endswith(side)), None)


def side_names(path: str) -> dict[str, str]:
    """Map each path that a side file of this token file may have to its role."""
    folder, name = posixpath.split(path)
    names = {name.rpartition(".")[0] + provenance.SUFFIX: "provenance"}
    for each in _FLAT:
        names |= each.side_files(name) if name.endswith(each.suffix) else {}
    return {posixpath.join(folder, side): role for side, role in names.items()}


def resolve_prefix(root: Location) -> Location:
    """If this is the path of a shard without its suffix, return the token file."""
    for each in _FLAT:
        suffixes = *each.side_suffixes, each.suffix
        if each.named_by_prefix and all(root.at(root.path + suffix).files() for suffix in suffixes):
            return root.at(root.path + each.suffix)
    return root


def with_companions(root: Location, found: dict[str, Stat]) -> dict[str, Stat]:
    """Add the other files of their shards to files that were named one by one, or by a glob."""
    owners = {owner for path in found if (owner := token_file_of(path))}
    mains = owners | set(filter(is_token_file, found))
    missing = sorted((owners | {side for path in mains for side in side_names(path)}) - found.keys())
    listings = for_each(lambda path: root.at(path).files(), missing, [root])
    return found | {path: files[path] for path, files in zip(missing, listings, strict=True) if path in files}


def group(root: Location, paths: list[str], found: dict[str, Stat]) -> tuple[dict[str, Files], set[str]]:
    """Map each token file to its side files by role. Also return the paths of all the side files."""

    # Beside binary shards, a file of another format is only passed over.
    if not any(map(is_token_file, paths)):
        foreign.refuse_by_name(root, paths, of_tokens=True)

    def file(path: str) -> File:
        return File(root.at(path), found[path])

    sides = {
        path: {side: role for side, role in side_names(path).items() if side in found}
        for path in filter(is_token_file, paths)
    }
    taken = {side for names in sides.values() for side in names}
    shards = {
        path: {role: file(side) for side, role in names.items()} for path, names in sides.items() if path not in taken
    }
    # Some writers let a document run on from one numbered file into the next.
    numbered = {
        (match[1], int(match[2])): path for path in shards if not shards[path] and (match := _NUMBERED.fullmatch(path))
    }
    for (prefix, number), path in numbered.items():
        if following := numbered.get((prefix, number + 1)):
            shards[path]["next"], shards[following]["previous"] = file(following), file(path)
    bare = {path: found[path].size for path in sides if path in shards and not sides[path]}
    for path, tokens in _labelled(bare).items():
        shards[path]["labelled"] = file(tokens)
    return shards, taken


def _labelled(sizes: dict[str, int]) -> dict[str, str]:
    """Map each file that is named like labels to a file of an otherwise equal name that has as many numbers."""
    labels = {path for path in sizes if _LABELS.search(posixpath.basename(path))}
    others = {(_ROLE_WORDS.sub("", path), size): path for path, size in sizes.items() if path not in labels}
    pairs = {}
    for path in labels:
        for header, ratio in itertools.product((0, _NUMPY_HEADER_BYTES), (1, 2, 4)):
            size, rest = divmod(sizes[path] - header, ratio)
            if size > 0 and not rest and (tokens := others.get((_ROLE_WORDS.sub("", path), size + header))):
                pairs[path] = tokens
    return pairs
