"""Write and check Megatron's blend files, which name each shard of the manifest once, with its tokens as its weight.

A blend holds absolute paths, so the blend of an output that was moved or copied names another folder. That is a
fault only if Megatron would find other files there.
"""

import json
import math
import os
from itertools import chain
from typing import Any

import msgspec

from shardsmith.core.digests import checksum
from shardsmith.core.errors import ShardsmithError, redact, some_of
from shardsmith.formats import provenance
from shardsmith.formats.base import Faults, Guide, ListedShard, Output, ShardFault, compare_listing
from shardsmith.storage import Location, for_each

BLEND = "blend.txt"
SPLIT_BLEND = "blend-per-split.json"
_REWRITE = "Repeat the command that made this output, which writes the blend anew."


class _SplitBlends(msgspec.Struct):
    train: list[str | float] | None
    valid: list[str | float] | None
    test: list[str | float] | None


def make_guide(output: Output) -> Guide:
    # A path with a space cannot stand in a blend.
    root = f"{output.folder}/" if len(str(output.folder).split()) == 1 else ""
    notes = [] if root else ["Megatron splits its blend file on spaces, so that lists paths from the output folder."]
    # The weights are tokens, so that every token is as likely to be seen.
    train, val = (
        [(str(shard.tokens), root + shard.path.removesuffix(".bin")) for shard in output.shards_of(split)]
        for split in ("train", "val")
    )
    files = {BLEND: "".join(f"{weight} {prefix}\n" for weight, prefix in train).encode(errors="surrogateescape")}
    if not output.spec.recipe.is_split:
        return Guide(f"Give Megatron-LM `--data-args-path {BLEND}` and a `--split`.", files=files, notes=notes)
    splits = {"train": list(chain(*train)), "valid": list(chain(*val)) or None, "test": None}
    files[SPLIT_BLEND] = json.dumps(splits, indent=1).encode()
    return Guide(f"Give Megatron-LM `--per-split-data-args-path {SPLIT_BLEND}`.", files=files, notes=notes)


def check_blends(output: Output, storage_options: dict[str, object], _: set[bool]) -> tuple[Faults, list[str]]:
    folder, faults, notes = output.folder, [], []
    for name in BLEND, SPLIT_BLEND:
        data = (folder / name).read()
        if data is None and name == SPLIT_BLEND and not output.spec.recipe.is_split:
            continue
        try:
            for root, shards in _shards_by_root(name, data, output).items():
                if note := _check_root(root, shards, folder, storage_options):
                    notes.append(f"{name} {note}. A rerun writes it anew.")
        except ShardFault as fault:
            faults.append((name, fault))
    return faults, notes


def _wrong(cause: str) -> ShardFault:
    return ShardFault("bad_blend", cause, _REWRITE)


def _shards_by_root(name: str, data: bytes | None, output: Output) -> dict[str, list[ListedShard]]:
    """Check the shards and weights of a blend file, and group the shards by the folder that it puts them in."""
    if data is None:
        raise _wrong("the blend is missing")
    blends = {"train": os.fsdecode(data).split()}
    if name == SPLIT_BLEND:
        try:
            stated = msgspec.json.decode(data, type=_SplitBlends)
        except ValueError as error:
            raise _wrong(f"the blend is damaged ({error})") from None
        lists = {"train": stated.train, "val": stated.valid, "test": stated.test}
        blends = {split: list(map(str, words or [])) for split, words in lists.items()}
    by_root: dict[str, list[ListedShard]] = {}
    for split, words in blends.items():
        for root, shard in _match(words, output.shards_of(split), split):
            by_root.setdefault(root, []).append(shard)
    return by_root


def _match(words: list[str], shards: list[ListedShard], split: str) -> list[tuple[str, ListedShard]]:
    """Return the shard that each prefix of a blend names, with the text that stands before the shard's own path."""
    weights, prefixes = _parse(words)
    by_name = {shard.path.removesuffix(".bin").rpartition("/")[2]: shard for shard in shards}
    matched, foreign = [], []
    for prefix in prefixes:
        shard = by_name.get(prefix.rpartition("/")[2])
        if shard and f"/{prefix}.bin".endswith(f"/{shard.path}"):
            matched.append((f"{prefix}.bin".removesuffix(shard.path), shard))
        else:
            foreign.append(redact(prefix))
    if differences := compare_listing([shard.path for _, shard in matched] + foreign, shards):
        raise _wrong(f"the {split} blend {differences}")
    # Without weights, Megatron weights each shard by its length. With weights, only their ratios matter.
    if weights:
        per_token = [weight / shard.tokens for weight, (_, shard) in zip(weights, matched, strict=True)]
        if not all(0 < each < math.inf and math.isclose(each, per_token[0], rel_tol=1e-9) for each in per_token):
            raise _wrong(f"the weights of the {split} blend are not in proportion to the tokens of the shards")
    return matched


def _parse(words: list[str]) -> tuple[list[float], list[str]]:
    """Megatron takes either `weight prefix` pairs or prefixes alone."""
    if len(words) % 2:
        return [], words
    try:
        return [float(word) for word in words[::2]], words[1::2]
    except ValueError:
        return [], words


def _check_root(
    root: str, shards: list[ListedShard], folder: Location, storage_options: dict[str, object]
) -> str | None:
    """Raise a fault if Megatron would read other files under this root. Otherwise return a note, if one is due."""
    # A relative path starts at the output folder. A path with a space cannot stand in a blend.
    if root in ("", "./"):
        return "holds paths that start at the output folder" if len(str(folder).split()) == 1 else None
    if root == f"{folder}/":
        return None
    shown = redact(root).rstrip("/")
    try:
        there = Location.of(root, storage_options) if root.startswith("/") or "://" in root else folder / root
        if there.real_path() == folder.real_path():
            return None
        if next(there.walk(), None) is None:
            return f"names these shards in {shown}, which is gone"
        files = [file for shard in shards for file in shard.files if not file.path.endswith(provenance.SUFFIX)]
        alike = for_each(lambda file: _holds(there, file), files, [there])
    except ShardsmithError:
        return f"names these shards in {shown}, which cannot be reached"
    if different := [file.path for file, is_alike in zip(files, alike, strict=True) if not is_alike]:
        raise _wrong(f"the blend points at {shown}, where these files are missing or differ: {some_of(different, 2)}")
    return f"names the copies of these shards in {shown}"


def _holds(folder: Location, file: Any) -> bool:
    place = folder / file.path
    stat = place.files().get(place.path)
    return stat is not None and stat.size == file.bytes and checksum(place.chunks(file.bytes)) == file.checksum
