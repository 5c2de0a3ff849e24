"""The files that point a trainer at the manifest's shards and nothing else: the dataset card, and Megatron's blend."""

import json

import pyarrow as pa

from shardsmith.formats import FORMATS, megatron, parquet
from shardsmith.formats.base import ShardSpec
from shardsmith.output.schema import CARD, Manifest
from shardsmith.storage import Location

UNFINISHED = b"""---
configs:
- config_name: default
  data_files: this-shardsmith-output-is-not-complete
---

# Unfinished token shards

No run has completed this output. Run the same `shardsmith` command again to finish it.
"""


def guides(manifest: Manifest, folder: Location, has_id: bool) -> dict[str, bytes]:
    files = {CARD: _card(manifest, has_id)}
    if manifest.recipe.format == "megatron":
        prefixes = {blend_root(folder) + shard.path.removesuffix(".bin"): shard.tokens for shard in manifest.shards}
        files[megatron.BLEND] = megatron.blend(prefixes)
    return files


def blend_root(folder: Location) -> str:
    """What goes before a shard's path in the blend. A path with a space cannot stand there."""
    return f"{folder}/" if len(str(folder).split()) == 1 else ""


def _card(manifest: Manifest, has_id: bool) -> bytes:
    counts, recipe = manifest.counts, manifest.recipe
    binary = [f"They are in the {recipe.format} format, as {recipe.dtype}. {FORMATS[recipe.format].usage}"]
    lines = [
        *(_front_matter(manifest, has_id) if recipe.format == "parquet" else []),
        "# Token shards",
        "",
        f"{counts.kept:,} documents in {counts.tokens:,} tokens, written and checked by shardsmith.",
        *(binary if recipe.format != "parquet" else []),
        f"Of {counts.rows:,} input rows, {counts.rejected:,} were rejected; `rejects/` says why.",
        "`manifest.json` holds the recipe and the checksums, and `tokenizer/` the tokenizer.",
        "Each run writes this file anew.",
        "",
    ]
    return "\n".join(lines).encode()


def _front_matter(manifest: Manifest, has_id: bool) -> list[str]:
    # Shards are named one by one: a glob would also match those of an unfinished run, in another order.
    # The features are stated, so that shards with and without `id` load together.
    features = [
        {"name": field.name, "list": str(field.type.value_type)}
        if pa.types.is_list(field.type)
        else {"name": field.name, "dtype": str(field.type)}
        for field in parquet.schema_of(ShardSpec(manifest.recipe, manifest.tokenizer, manifest.masked, has_id))
    ]
    return [
        "---",
        "configs:",
        "- config_name: default",
        "  data_files:",
        "  - split: train",
        "    path:",
        *(f"    - {shard.path}" for shard in manifest.shards),
        "dataset_info:",
        f"  features: {json.dumps(features)}",
        "---",
        "",
    ]
