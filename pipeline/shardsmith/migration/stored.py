"""The documents of one of our shards as they were before it was written: whole, unpadded, with their source rows."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from shardsmith.core.batch import Batch
from shardsmith.core.columns import CHAT, without_transient
from shardsmith.core.recipe import Recipe
from shardsmith.dataset.shard_reader import ShardReader
from shardsmith.sources.discovery import InputFile
from shardsmith.sources.shards.documents import BATCH_TOKENS


def stored_documents(file: InputFile, recipe: Recipe) -> Iterator[tuple[Batch, float]]:
    """Each batch comes with about the share of the shard that is then read."""
    contents = ShardReader.checked(file, recipe)
    # A Parquet row group may hold more than a batch should.
    for batch in (part for documents in contents.documents() for part in documents.portions(BATCH_TOKENS)):
        share = (batch.rows["sequence"][-1].as_py() + 1) / len(contents.provenance)
        batch = replace(batch, rows=without_transient(batch.rows))
        yield batch.with_column(CHAT, np.ones(len(batch), bool)) if file.is_chat else replace(batch, mask=None), share
