"""Write and check Megatron's blend files, which name each shard of the manifest once, with its tokens as its weight.

A blend holds absolute paths, so the blend of an output that was moved or copied names another folder. That is a
fault only if Megatron would find other files there.
"""

import json
import math
import os
from itertools import chain, product
from typing import Any

import msgspec

from shardsmith.core.digests import checksum
from shardsmith.core.errors import ShardsmithError, redact, some_of
from shardsmith.formats import provenance
from shardsmith.formats.base import (
    LONG_SEQUENCE,
    MOST_LOSS,
    Faults,
    Guide,
    ListedShard,
    Output,
    ShardFault,
    compare_listing,
)
from shardsmith.storage import Location, for_each

BLEND = "blend.txt"
SPLIT_BLEND = "blend-per-split.json"
PHASE_BLENDS = "phase-blends"
# Megatron numbers the prefixes of a blend in 16 bits.
_MOST_PREFIXES = 32_766
# Measured with megatron-core 0.16.1, for a prefix that serves two splits. The spares are for the rest of a trainer.
_FILES_PER_PREFIX, _SPARE_FILES, _USUAL_FILES = 9, 256, 1024
_MAPS_PER_PREFIX, _SPARE_MAPS, _USUAL_MAPS = 8, 10_000, 65_530
_REMOTE_SCHEMES = ("s3://", "msc://")
_REWRITE = "Repeat the command that made this output, which writes the blend anew."


class _SplitBlends(msgspec.Struct):
    train: list[str | float] | None
    valid: list[str | float] | None
    test: list[str | float] | None


def _parts(output: Output) -> dict[str, Output]:
    """Map the folder of each blend to its shards. Megatron shuffles a blend, so each phase has its own."""
    return {f"{PHASE_BLENDS}/{name}/": part for name, part in output.phases.items()} or {"": output}


def make_guide(output: Output) -> Guide:
    shown = f"{PHASE_BLENDS}/PHASE/" if output.phases else ""
    guides = {folder: _guide_to(part, shown) for folder, part in _parts(output).items()}
    files = {folder + name: data for folder, guide in guides.items() for name, data in guide.files.items()}
    # The phase with the most shards has the highest needs.
    largest = max(_parts(output).items(), key=lambda item: len(item[1].shards))[0]
    return guides[largest]._replace(files=files)


def _guide_to(output: Output, folder: str) -> Guide:
    is_split, count = output.spec.recipe.is_split, len(output.shards)
    if _is_too_large(output):
        cause = f"Megatron takes at most {_MOST_PREFIXES:,} shards and this output has {count:,}, so it has no blend."
        absent = [BLEND, SPLIT_BLEND] if is_split else [BLEND]
        return Guide("Megatron-LM cannot read them as they are.", files=dict.fromkeys(absent), needs_pack=cause)
    root, notes = _blend_root(output.folder)
    # The weights are tokens, so that every token is as likely to be seen.
    train, val = (
        [(str(shard.tokens), root + shard.path.removesuffix(".bin")) for shard in output.shards_of(split)]
        for split in ("train", "val")
    )
    files = {BLEND: "".join(f"{weight} {prefix}\n" for weight, prefix in train).encode(errors="surrogateescape")}
    if is_split:
        splits = {"train": list(chain(*train)), "valid": list(chain(*val)) or None, "test": None}
        files[SPLIT_BLEND] = json.dumps(splits, indent=1).encode()
        usage = [f"Give Megatron-LM `--per-split-data-args-path {folder}{SPLIT_BLEND}`."]
    else:
        # Megatron applies a split to each shard, and never returns if that leaves a split without a document.
        usage = [f"Give Megatron-LM `--data-args-path {folder}{BLEND} --split 100,0,0`."]
        usage.append("Another split can hang on a shard of few documents. `--val-fraction` of `pack` holds some out.")
    usage.append("For `s3://` or `msc://`, add `--no-mmap-bin-files --object-storage-cache-path DIR`.")
    usage.append("Megatron reads no other remote storage.")
    open_files = max(_FILES_PER_PREFIX * count + _SPARE_FILES, _USUAL_FILES)
    maps = max(_MAPS_PER_PREFIX * count + _SPARE_MAPS, _USUAL_MAPS)
    usage.append(
        f"Megatron needs up to {_FILES_PER_PREFIX} open files and {_MAPS_PER_PREFIX} memory maps for each of the "
        f"{count:,} shard(s), so allow at least `ulimit -n {open_files}` and `vm.max_map_count={maps}`."
    )
    if open_files > _USUAL_FILES:
        notes.append(usage[-1])
    return Guide("\n".join(usage), files=files, notes=notes, needs_pack=_why_pack(output, maps))


def _is_too_large(output: Output) -> bool:
    return any(len(output.shards_of(split)) > _MOST_PREFIXES for split in ("train", "val"))


def _blend_root(folder: Location) -> tuple[str, list[str]]:
    """Return what stands before a shard's path in the blend. If that is nothing, also return a note that says why."""
    if not (folder.is_local or str(folder).startswith(_REMOTE_SCHEMES)):
        return "", [
            f"Megatron reads no remote storage but {' and '.join(_REMOTE_SCHEMES)}. Copy or mount the output, and "
            "start Megatron in that folder, from which the blend lists its paths."
        ]
    if len(str(folder).split()) > 1:
        return "", ["Megatron splits its blend file on spaces, so that lists paths from the output folder."]
    return f"{folder}/", []


def _why_pack(output: Output, maps: int) -> str:
    sizes = output.train_sizes
    if maps > _USUAL_MAPS:
        return f"{len(output.shards):,} shards take more memory maps than Linux allows Megatron by default."
    if len(sizes) > 1 and sum(size for size in sizes if size <= LONG_SEQUENCE) > MOST_LOSS * sum(sizes):
        return f"Some shards have at most {LONG_SEQUENCE:,} tokens, and Megatron repeats a shard to fill a sample."
    return ""


def check_blends(output: Output, storage_options: dict[str, object], _: set[bool]) -> tuple[Faults, list[str]]:
    folder, faults, notes = output.folder, [], []
    if any(map(_is_too_large, _parts(output).values())):
        notes.append(f"Megatron takes at most {_MOST_PREFIXES:,} shards, so `pack` this output before you train on it.")
    for (place, part), kind in product(_parts(output).items(), (BLEND, SPLIT_BLEND)):
        name = place + kind
        data = (folder / name).read()
        is_expected = not _is_too_large(part) and (kind == BLEND or output.spec.recipe.is_split)
        if data is None and not is_expected:
            continue
        try:
            for root, shards in _shards_by_root(kind, data, part).items():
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
    if root in ("", "./"):
        return "holds paths that start at the output folder" if _blend_root(folder)[0] else None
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
