"""Recognize the splits of a dataset by the names that `datasets` uses, and keep held-out data out of training."""

import os
import posixpath
import re
from collections import defaultdict

from shardsmith.core.errors import ConfigError, some_of
from shardsmith.sources.compression import without_suffix
from shardsmith.sources.discovery import InputFile
from shardsmith.sources.kinds import DATA_SUFFIX, TAR, kind_by_name

_SPLITS = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["validation", "valid", "dev", "val"], "validation"),
    **dict.fromkeys(["test", "testing", "eval", "evaluation", "holdout", "heldout"], "test"),
}
_HELD_OUT = {"validation", "test"}
_BETWEEN_NAMES = re.compile(r"[-./=]")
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
    # Only reading an archive shows the splits of its members.
    archives = {file.source for file in files if file.split and file.source not in names}
    is_implied = name == "train" and has_plain_files and "train" not in map(_usual_split, by_split)
    if chosen is None and not (is_implied or archives):
        remedy = f"They have {_describe(by_split)}. Choose one." if by_split else "They have none, so drop --split."
        raise ConfigError(f"The inputs have no split {wanted!r}. {remedy}")
    read = (
        {chosen or name, None}
        if name == "train" or (chosen and _usual_split(name) not in _HELD_OUT)
        else {chosen or name}
    )
    is_read = {file.source: names.get(file.source) in read or file.source in archives for file in files}
    return [file for file in files if is_read[file.source]], [source for source in is_read if not is_read[source]]


def splits_beside_archives(files: list[InputFile]) -> frozenset[str]:
    """Return the usual splits that the files are named like. One archive must take another for training data."""
    names = _split_names(files)
    found = {role for name in set(names.values()) if (role := _usual_split(name))}
    archives = sum(kind_by_name(file.source) == TAR and file.source not in names for file in files)
    return frozenset(found | {"train"} if archives > 1 else found)


class MemberSplits:
    """Applies the rules of `choose_split` to the members of an archive, one at a time."""

    def __init__(self, archive: InputFile) -> None:
        self._archive = archive
        self._wanted = archive.split and _SPLITS.get(archive.split.lower(), archive.split.lower())
        self._own = _split_of(archive.source.lower())
        self._examples: dict[str, str] = {}
        self._names: set[str] = set()
        # For each folder, its text files and whether they were wanted. None once one is named like no split.
        self._texts_in: dict[str, dict[str, bool] | None] = {}

    def wants(self, member: str) -> bool:
        """Return whether a member is to be read. Raise once training and held-out members have both come."""
        if self._wanted == "all":
            return True
        path = member.lower()
        if kind_by_name(path) != "text":
            return self._wants(member, _split_of(path))
        is_wanted = self._wants(member, _exact_split(_without_text_suffix(path)))
        folder, last = posixpath.split(path)
        if (texts := self._texts_in.setdefault(folder, {})) is not None:
            texts[member] = is_wanted
            if not _usual_split(last):
                self._texts_in[folder] = None
        return is_wanted

    def finish(self, reads_texts: bool) -> None:
        """Raise for what shows only at the end of the archive."""
        similar = sorted(name for name in self._names if _usual_split(name) == self._wanted)
        if self._wanted and similar and self._wanted not in similar:
            raise ConfigError(
                f"{self._archive.location} has no split {self._wanted!r}. It has {some_of(similar)}. Choose one."
            )
        if not reads_texts:
            return
        named: dict[str, bool] = {}
        for folder, texts in self._texts_in.items():
            if texts and not _exact_split(f"{folder}/"):
                named |= texts
        roles = {member: _usual_split(posixpath.basename(member).lower()) for member in named}
        if self._wanted:
            is_wrong = any(is_wanted != (roles[member] == self._wanted) for member, is_wanted in named.items())
        else:
            found = {*roles.values(), *self._examples}
            is_wrong = "train" in found and len(found) > 1
        if is_wrong:
            raise ConfigError(
                f"{self._archive.location} holds text files that are named like splits: {some_of(named, 3)}. "
                "Extract the archive, and choose a split of its folder; or add --split all to train on every one."
            )

    def _wants(self, member: str, name: str | None) -> bool:
        if name:
            self._names.add(name)
        if self._wanted:
            if name := name or self._own:
                return name == self._wanted
            return self._wanted == "train" or self._wanted in _BETWEEN_NAMES.split(member.lower())
        if role := name and _usual_split(name):
            self._examples.setdefault(role, member)
            if "train" in self._examples and len(self._examples) > 1:
                found = some_of(f"{split} ({example})" for split, example in sorted(self._examples.items()))
                raise ConfigError(
                    f"{self._archive.location} holds training and held-out splits together: {found}. "
                    "Choose one, as in --split train; or add --split all to train on every one."
                )
            if self._archive.splits_beside & (_HELD_OUT if role == "train" else {"train"}):
                raise ConfigError(
                    f"{self._archive.location} holds the split {role} ({member}), and the other inputs may hold "
                    "another. Choose one, as in --split train; or add --split all to train on every one."
                )
        return True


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
    texts_in: dict[str, dict[str, str]] = defaultdict(dict)
    for file in files:
        path = file.location.path[shared:].lower()
        # A text file is one document, which may well be about a train or a test.
        if kind_by_name(path) == "text":
            folder, _, last = path.rpartition("/")
            texts_in[folder][file.source] = last
            continue
        depth = file.source.removeprefix(file.prefix).count("/") + 2
        if name := file.saved_split or _exact_split(path) or _nearest_split(path.split("/")[-depth:]):
            names[file.source] = name.lower()
        if shard := _SHARD_OF_SPLIT.fullmatch(posixpath.basename(path)):
            shards_in[posixpath.dirname(path)][file.source] = shard[1]
    # A name such as `part-00000-of-00010` is a split only beside shards that have another name.
    for shards in shards_in.values():
        if len(set(shards.values())) > 1:
            names |= {source: name for source, name in shards.items() if source not in names}
    for folder, texts in texts_in.items():
        if name := _exact_split(f"{folder}/"):
            names |= dict.fromkeys(texts, name)
        elif all(map(_usual_split, texts.values())):
            names |= {source: name for source, last in texts.items() if (name := _usual_split(last))}
    return names


def _split_of(path: str) -> str | None:
    return _exact_split(path) or _nearest_split(path.split("/"))


def _without_text_suffix(path: str) -> str:
    return posixpath.splitext(without_suffix(path))[0]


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
