"""The dataset card, which points `datasets.load_dataset` at the manifest's shards and nothing else."""

import json

import pyarrow as pa

from shardsmith.formats import parquet
from shardsmith.output.schema import Manifest

UNFINISHED = b"""---
configs:
- config_name: default
  data_files: this-shardsmith-output-is-not-complete
---

# Unfinished token shards

No run has completed this output. Run the same `shardsmith run` command again to finish it.
"""


def card(manifest: Manifest, has_id: bool) -> bytes:
    # Shards are named one by one: a glob would also match those of an unfinished run, in another order.
    # The features are stated, so that shards with and without `id` load together.
    features = [
        {"name": field.name, "list": str(field.type.value_type)}
        if pa.types.is_list(field.type)
        else {"name": field.name, "dtype": str(field.type)}
        for field in parquet.schema_of(manifest.recipe, has_id)
    ]
    counts = manifest.counts
    lines = [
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
        "# Token shards",
        "",
        f"{counts.kept:,} documents in {counts.tokens:,} tokens, written and checked by shardsmith.",
        f"Of {counts.rows:,} input rows, {counts.rejected:,} were rejected; `rejects/` says why.",
        "`manifest.json` holds the recipe and the checksums, and `tokenizer/` the tokenizer.",
        "Each run writes this file anew.",
        "",
    ]
    return "\n".join(lines).encode()
