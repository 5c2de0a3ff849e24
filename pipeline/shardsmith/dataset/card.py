"""The files that point a trainer at the manifest's shards: the dataset card, and those that the format adds."""

import shlex

from shardsmith.dataset.schema import CARD, Manifest
from shardsmith.formats import FORMATS
from shardsmith.formats.base import LONG_SEQUENCE, Output, ShardSpec
from shardsmith.storage import Location

UNFINISHED = b"""---
configs:
- config_name: default
  data_files: this-shardsmith-output-is-not-complete
---

# Unfinished token shards

No run has completed this output. Run the same `shardsmith` command again to finish it.
"""


def as_output(manifest: Manifest, folder: Location, has_id: bool) -> Output:
    return Output(folder, ShardSpec(manifest.recipe, manifest.tokenizer, manifest.masked, has_id), manifest.shards)


def guides(manifest: Manifest, folder: Location, has_id: bool) -> tuple[dict[str, bytes | None], list[str]]:
    """Return the content of the card and of the trainer's files by their paths, and the notes for the summary."""
    counts, recipe, output = manifest.counts, manifest.recipe, as_output(manifest, folder, has_id)
    guide = FORMATS[recipe.format].guide(output)
    lines = ["# Token shards", ""]
    lines.append(f"{counts.kept:,} documents in {counts.tokens:,} tokens, written and checked by shardsmith.")
    if guide.usage:
        lines.append(f"They are in the {recipe.format} format, as {recipe.dtype}. {guide.usage}")
    if recipe.packing:
        lines.append("The documents are shuffled.")
    else:
        lines.append(f"Of {counts.rows:,} input rows, {counts.rejected:,} were rejected; `rejects/` says why.")
    if output.phases:
        names = ", ".join(f"`{name}`" for name in output.phases)
        lines.append(f"PHASE stands for each phase of the mixture. Train on them in this order: {names}.")
    if held_out := sum(shard.documents for shard in manifest.shards if shard.split == "val"):
        lines.append(f"{held_out:,} of them are held out for validation, in `shards/val`.")
    if recipe.seq_len:
        lines.append(f"They are packed into rows of {recipe.seq_len:,} tokens. {guide.packed_usage}")
    notes = list(guide.notes)
    if guide.needs_pack:
        # The card names no path, so that its bytes are the same wherever the output lies.
        lines.append(f"{guide.needs_pack} {_pack_advice(manifest, '.', '../packed', guide.pack_flags)}")
        if counts.tokens >= LONG_SEQUENCE:
            notes.append(f"{guide.needs_pack} {_pack_advice(manifest, str(folder), 'PACKED', guide.pack_flags)}")
    lines.append("`manifest.json` holds the recipe and the checksums, and `tokenizer/` the tokenizer.")
    lines.append("Each run writes this file anew.\n")
    return {CARD: (guide.front_matter + "\n".join(lines)).encode(), **guide.files}, notes


def _pack_advice(manifest: Manifest, folder: str, target: str, flags: str) -> str:
    if manifest.recipe.packing:
        change = f"`{flags}`" if flags else "a larger `--shard-tokens`"
        return f"Pack the inputs again into a new folder, with {change}."
    return f"Train on the output of `{shlex.join(['shardsmith', 'pack', folder, '-o', target, *flags.split()])}`."
