"""Recognize the splits of a dataset by the names that `datasets` uses, and keep held-out data out of training."""

import os
import posixpath
import re
from collections import defaultdict

from shardsmith.core.errors import ConfigError, some_of
from shardsmith.sources.discovery import InputFile
from shardsmith.sources.kinds import DATA_SUFFIX

_SPLITS = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["validation", "valid", "dev", "val"], "validation"),
    **dict.fromkeys(["test", "testing", "eval", "evaluation", "holdout", "heldout"], "test"),
}
_HELD_OUT = {"validation", "test"}
_BETWEEN_WORDS = re.compile(r"[-._ 0-9=]+")
# The Hub's own layout, in which a split may have any name: `train_sft-00000-of-00003.parquet`.
_SHARD_OF_SPLIT = re.compile(r"(\w+)-\d{5}-of-\d{5}\b.*")


def choose_split(files: list[InputFile], wanted: str | None) -> tuple[list[InputFile], list[str]]:
    """Return the files to read, and the sources that belong to other splits.

    Without a `wanted` split, training and held-out files must not occur together. A file that is named like no split
    is training data, so it is left out only if a held-out split is wanted.
    """
    if wanted == "all":
        return files, []
    names = _split_names(files)
    by_split: dict[str, list[InputFile]] = defaultdict(list)
    for file in files:
        if name := names.get(file.source):
            by_split[name].append(file)
    if wanted is None:
        roles = set(map(_usual_split, by_split))
        if "train" in roles and roles & _HELD_OUT:
            example = next(name for name in by_split if _usual_split(name) == "train")
            raise ConfigError(
                f"The inputs hold training and held-out splits together: {_describe(by_split)}. "
                f"Choose one, as in --split {example}; or add --split all to train on every one."
            )
        return files, []

    name = _SPLITS.get(wanted.lower(), wanted.lower())
    aliases = [each for each in by_split if _SPLITS.get(each, each) == name]
    chosen = wanted.lower() if wanted.lower() in by_split else next(iter(aliases), None)
    has_plain_files = len(names) < len(files)
    if chosen is None and not (name == "train" and has_plain_files and "train" not in map(_usual_split, by_split)):
        remedy = f"They have {_describe(by_split)}. Choose one." if by_split else "They have none, so drop --split."
        raise ConfigError(f"The inputs have no split {wanted!r}. {remedy}")
    read = {chosen} if _usual_split(name) in _HELD_OUT else {chosen, None}
    others = [file.source for file in files if names.get(file.source) not in read]
    return [file for file in files if names.get(file.source) in read], others


def held_out_sources(files: list[InputFile]) -> list[str]:
    """Return the sources that are named like a validation or test split."""
    return [source for source, name in _split_names(files).items() if _usual_split(name) in _HELD_OUT]


def _describe(by_split: dict[str, list[InputFile]]) -> str:
    return some_of(f"{name} ({some_of((str(f.location) for f in own), 1)})" for name, own in sorted(by_split.items()))


def _split_names(files: list[InputFile]) -> dict[str, str]:
    """Map the source of each file that has a split to the split's name, in lower case."""
    # The shards of an output are named after their sources, but they are one dataset.
    files = [file for file in files if file.stat.size and not file.checksums]
    # Folders that all the files share cannot tell their splits apart.
    shared = os.path.commonprefix([file.location.path for file in files]).rfind("/") + 1  # noqa: RUF071
    names = {}
    shards_in: dict[str, dict[str, str]] = defaultdict(dict)
    for file in files:
        path = file.location.path[shared:].lower()
        depth = file.source.removeprefix(file.prefix).count("/") + 2
        if name := file.saved_split or _exact_split(path) or _nearest_split(path.split("/")[-depth:]):
            names[file.source] = name.lower()
        if shard := _SHARD_OF_SPLIT.fullmatch(posixpath.basename(path)):
            shards_in[posixpath.dirname(path)][file.source] = shard[1]
    # A name such as `part-00000-of-00010` is a split only beside shards that have another name.
    for shards in shards_in.values():
        if len(set(shards.values())) > 1:
            names |= {source: name for source, name in shards.items() if source not in names}
    return names


def _exact_split(path: str) -> str | None:
    """Find a folder or a file that is named after a split and nothing else. A held-out name wins."""
    *folders, file_name = path.split("/")
    words = [*(folder.removeprefix("split=") for folder in folders), DATA_SUFFIX.sub("", file_name)]
    found = [_SPLITS[word] for word in words if word in _SPLITS]
    if (shard := _SHARD_OF_SPLIT.fullmatch(file_name)) and _usual_split(shard[1]):
        found.append(shard[1])
    held_out = [name for name in found if _usual_split(name) in _HELD_OUT]
    return (held_out or found)[-1] if found else None


def _nearest_split(parts: list[str]) -> str | None:
    """Find a split among the words of a file's name, or else of its folders up to the input's own."""
    return next(filter(None, map(_usual_split, reversed(parts))), None)


def _usual_split(name: str) -> str | None:
    """Return `train`, `validation` or `test` if the words of the name point at just one of them."""
    found = {_SPLITS[word] for word in _BETWEEN_WORDS.split(name) if word in _SPLITS}
    return found.pop() if len(found) == 1 else None
