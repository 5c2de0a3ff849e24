"""Recognize the splits of a dataset by the names that `datasets` uses, and keep held-out data out of training."""

import os
import re
from collections import defaultdict

from shardsmith.errors import ConfigError, some_of
from shardsmith.inputs.listing import InputFile

_SPLITS = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["validation", "valid", "dev", "val"], "validation"),
    **dict.fromkeys(["test", "testing", "eval", "evaluation"], "test"),
}
_BETWEEN_WORDS = re.compile(r"[-._ 0-9=]+")
# The Hub's own layout, in which a split may have any name: `train_sft-00000-of-00003.parquet`.
_SHARD_OF_SPLIT = re.compile(r"(\w+)-\d{5}-of-\d{5}\b.*")


def choose_split(files: list[InputFile], wanted: str | None) -> tuple[list[InputFile], list[str]]:
    """Return the files to read, and the sources that belong to other splits.

    Without a `wanted` split, training and held-out files must not occur together.
    """
    if wanted == "all":
        return files, []
    names = _split_names(files)
    by_split: dict[str, list[str]] = defaultdict(list)
    for file in files:
        if name := names.get(file.source):
            by_split[name].append(file.source)
    if wanted is None:
        roles = set(map(_usual_split, by_split))
        if "train" in roles and roles & {"validation", "test"}:
            example = next(name for name in by_split if _usual_split(name) == "train")
            raise ConfigError(
                f"The inputs hold training and held-out splits together: {_describe(by_split)}. "
                f"Choose one, as in --split {example}; or add --split all to train on every one."
            )
        return files, []

    chosen = {name for name in by_split if _SPLITS.get(name, name) == _SPLITS.get(wanted.lower(), wanted.lower())}
    if not chosen:
        remedy = f"They have {_describe(by_split)}. Choose one." if by_split else "They have none, so drop --split."
        raise ConfigError(f"The inputs have no split {wanted!r}. {remedy}")
    # An input that lacks the split may be a plain folder, in which a name like `part-00000-of-00010` means nothing.
    divided = {file.root for file in files if names.get(file.source) in chosen}

    def is_read(file: InputFile) -> bool:
        name = names.get(file.source)
        return name in chosen or not (file.root in divided or file.saved_split or (name and _usual_split(name)))

    return list(filter(is_read, files)), [file.source for file in files if not is_read(file)]


def held_out_sources(files: list[InputFile]) -> list[str]:
    """The sources that are named like a validation or test split."""
    return [source for source, name in _split_names(files).items() if _usual_split(name) in ("validation", "test")]


def _describe(by_split: dict[str, list[str]]) -> str:
    return some_of(f"{name} ({some_of(sources, 1)})" for name, sources in sorted(by_split.items()))


def _split_names(files: list[InputFile]) -> dict[str, str]:
    """Map the source of each file that has a split to its name, in lower case."""
    # The shards of an output are named after their sources, but they are one dataset.
    files = [file for file in files if not file.checksums]
    # Folders that all the files share cannot tell their splits apart.
    shared = os.path.commonprefix([file.location.path for file in files]).rfind("/") + 1  # noqa: RUF071
    names = {}
    for file in files:
        if name := file.saved_split or _split_name(file.location.path[shared:].lower().split("/")):
            names[file.source] = name.lower()
    return names


def _split_name(parts: list[str]) -> str | None:
    *folders, file_name = parts
    for folder in folders:
        if (value := folder.removeprefix("split=")) in _SPLITS:
            return _SPLITS[value]
    shard = _SHARD_OF_SPLIT.fullmatch(file_name)
    if shard and _usual_split(shard[1]):
        return shard[1]
    usual = next(filter(None, map(_usual_split, [file_name, *reversed(folders)])), None)
    return usual or (shard[1] if shard else None)


def _usual_split(name: str) -> str | None:
    """Return `train`, `validation` or `test` if the words of the name point at just one of them."""
    found = {_SPLITS[word] for word in _BETWEEN_WORDS.split(name) if word in _SPLITS}
    return found.pop() if len(found) == 1 else None
