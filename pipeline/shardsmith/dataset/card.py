"""The files that point a trainer at the manifest's shards and nothing else: the dataset card, and Megatron's blend."""

import json

import pyarrow as pa

from shardsmith.config.options import Split
from shardsmith.dataset.schema import CARD, Manifest, Shard
from shardsmith.formats import FORMATS, megatron, parquet
from shardsmith.formats.base import ShardSpec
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
        train, val = (
            {_blend_root(folder) + shard.path.removesuffix(".bin"): shard.tokens for shard in _of(manifest, split)}
            for split in ("train", "val")
        )
        files[megatron.BLEND] = megatron.blend(train)
        if manifest.recipe.is_split:
            files[megatron.SPLIT_BLEND] = megatron.split_blend(train, val)
    return files


def _of(manifest: Manifest, split: Split) -> list[Shard]:
    return [shard for shard in manifest.shards if shard.split == split]


def notes(format: str, folder: Location) -> list[str]:
    if format == "megatron" and not _blend_root(folder):
        return ["Megatron splits its blend file on spaces, so that lists paths from the output folder."]
    return []


def _blend_root(folder: Location) -> str:
    """What goes before a shard's path in the blend. A path with a space cannot stand there."""
    return f"{folder}/" if len(str(folder).split()) == 1 else ""


def _card(manifest: Manifest, has_id: bool) -> bytes:
    counts, recipe = manifest.counts, manifest.recipe
    usage = FORMATS[recipe.format].usage.format(shards="shards/train" if manifest.recipe.is_split else "shards")
    if recipe.format == "megatron" and manifest.recipe.is_split:
        usage = f"Give Megatron-LM `--per-split-data-args-path {megatron.SPLIT_BLEND}`."
    binary = [f"They are in the {recipe.format} format, as {recipe.dtype}. {usage}"]
    rejects = f"Of {counts.rows:,} input rows, {counts.rejected:,} were rejected; `rejects/` says why."
    lines = [
        *(_front_matter(manifest, has_id) if recipe.format == "parquet" else []),
        "# Token shards",
        "",
        f"{counts.kept:,} documents in {counts.tokens:,} tokens, written and checked by shardsmith.",
        *(binary if recipe.format != "parquet" else []),
        *(_packing(manifest) if recipe.packing else [rejects]),
        "`manifest.json` holds the recipe and the checksums, and `tokenizer/` the tokenizer.",
        "Each run writes this file anew.",
        "",
    ]
    return "\n".join(lines).encode()


def _packing(manifest: Manifest) -> list[str]:
    lines = ["The documents are shuffled."]
    if held_out := sum(shard.documents for shard in _of(manifest, "val")):
        lines.append(f"{held_out:,} of them are held out for validation, in `shards/val`.")
    if length := manifest.recipe.seq_len:
        lines.append(
            f"They are packed into rows of {length:,} tokens. "
            + (
                "For TRL's `SFTTrainer`, set `max_length=None` and leave `packing` off."
                if manifest.recipe.format == "parquet"
                else "Use that as the sequence length. Only the label masks hide the padding."
            )
        )
    return lines


def splits(manifest: Manifest) -> dict[str, list[Shard]]:
    """Return the shards of each split that has any, under the name that `datasets` gives the split."""
    named = {"train": _of(manifest, "train"), "validation": _of(manifest, "val")}
    return {name: shards for name, shards in named.items() if shards}


def features(manifest: Manifest, has_id: bool) -> list[dict[str, str]]:
    """Return the columns of the Parquet shards, as a dataset card states them."""
    return [
        {"name": field.name, "list": str(field.type.value_type)}
        if pa.types.is_list(field.type)
        else {"name": field.name, "dtype": str(field.type)}
        for field in parquet.schema_of(ShardSpec(manifest.recipe, manifest.tokenizer, manifest.masked, has_id))
    ]


def _front_matter(manifest: Manifest, has_id: bool) -> list[str]:
    # Shards are named one by one: a glob would also match those of an unfinished run, in another order.
    # The features are stated, so that shards with and without `id` load together.
    files = []
    for name, shards in splits(manifest).items():
        files += [f"  - split: {name}", "    path:", *(f"    - {shard.path}" for shard in shards)]
    return [
        "---",
        "configs:",
        "- config_name: default",
        "  data_files:",
        *files,
        "dataset_info:",
        f"  features: {json.dumps(features(manifest, has_id))}",
        "---",
        "",
    ]
