"""Find the outputs that an output was made from by `pack`, `repair` or `migrate`. These are its origins."""

import posixpath
import re
from dataclasses import dataclass, field
from typing import Literal

import msgspec

from shardsmith.core.digests import digest
from shardsmith.dataset.schema import SHARD_FOLDER, Input, Manifest, is_ours

_SHARD = re.compile(f"(?P<output>.*)/(?P<shard>{SHARD_FOLDER}/[^/]+)")


@dataclass
class Lineage:
    """What an output took from one origin."""

    command: Literal["pack", "repair", "migrate"]
    path: str
    checksum: str | None = None
    """The checksum that the origin's manifest had. `repair` does not record it."""
    number: int = 0
    """For `pack`: the value of the column `origin` in the documents of this origin."""
    inputs: list[Input] = field(default_factory=list)
    """The entries of the output's own manifest that came from this origin."""
    shards: dict[str, str] = field(default_factory=dict)
    """For `repair`: the path in the origin of the shard that each source stands for."""


def lineages(manifest: Manifest) -> list[Lineage]:
    if manifest.recipe.packing:
        packed = [Lineage("pack", each.path, each.manifest, number) for number, each in enumerate(manifest.origins)]
        for file in manifest.inputs:
            if file.root is not None and file.root < len(packed):
                packed[file.root].inputs.append(file)
        return packed
    if manifest.recipe.token_rows:
        return _repaired_from(manifest)
    if manifest.parent:
        return [Lineage("migrate", manifest.parent.path, manifest.parent.manifest, inputs=manifest.inputs)]
    return []


def _repaired_from(manifest: Manifest) -> list[Lineage]:
    """Find the origins of a repair among its inputs, which are shards. The names of our own shards have a pattern."""
    found: dict[str, Lineage] = {}
    for file in manifest.inputs:
        match = _SHARD.fullmatch(url_of(file, manifest) or "")
        if match and is_ours(match["shard"]):
            lineage = found.setdefault(match["output"], Lineage("repair", match["output"]))
            lineage.inputs.append(file)
            lineage.shards[file.source] = match["shard"]
    return list(found.values())


def url_of(file: Input, manifest: Manifest) -> str | None:
    """Return where an input file was when it was read, or None if it was in none of the inputs by then."""
    if file.root is None or file.root >= len(manifest.asked.inputs):
        return None
    given, name = manifest.asked.inputs[file.root], file.source.removeprefix(file.prefix)
    # The input was a folder, the file itself or a glob. `place`, a digest of the file's path, says which.
    folder = given
    while digest(f"{folder}/{name}".encode())[:16] != file.place:
        if (parent := posixpath.dirname(folder)) == folder:
            return f"{given}/{name}"
        folder = parent
    return f"{folder}/{name}"


def inputs_digest(manifests: list[Manifest]) -> str:
    """Return the digest of the shards that `pack` reads from these outputs. A shard's name covers its content."""
    names = [(origin, shard.path) for origin, manifest in enumerate(manifests) for shard in manifest.shards]
    return digest(msgspec.json.encode(names))[:16]
