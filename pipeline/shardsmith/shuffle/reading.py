"""Read an input shard of `pack`, and make sure that it is what its manifest lists."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import pyarrow as pa

from shardsmith.core.batch import Batch, offsets_of
from shardsmith.core.errors import DataError
from shardsmith.core.inherited import swap_places
from shardsmith.dataset.damage import check_sum, damaged, open_parquet
from shardsmith.dataset.shard_reader import ShardReader
from shardsmith.shuffle.partitioning import InputShard
from shardsmith.sources.reading import check_unchanged

_ROWS_AT_A_TIME = 1 << 16


def read_documents(shard: InputShard) -> Iterator[Batch]:
    with _naming(shard):
        yield from _counted(ShardReader.checked(shard.file, shard.recipe).documents(), shard)


def read_lengths(shard: InputShard) -> Iterator[Batch]:
    """Yield the documents of a flat shard from its provenance alone. Their ids all read as 0, and take no memory."""
    with _naming(shard):
        yield from _counted(_listed_documents(shard), shard)


def _listed_documents(shard: InputShard) -> Iterator[Batch]:
    file = shard.file.held().files["provenance"]
    check_sum(file, shard.file.checksums.get(file.name))
    with open_parquet(file) as parquet:
        rows = swap_places(pa.concat_batches(parquet.read(use_threads=False).to_batches()))
    # Unless a shard is packed, the pieces of a document follow each other.
    firsts = np.flatnonzero(rows["piece"].to_numpy() == 0) if "piece" in rows.schema.names else np.arange(len(rows))
    offsets = offsets_of(rows["tokens"].to_numpy())[np.append(firsts, len(rows))]
    documents = Batch(rows.take(firsts), np.broadcast_to(np.int32(0), int(offsets[-1])), offsets)
    documents = documents.with_column("sequence", firsts)
    for start in range(0, len(documents), _ROWS_AT_A_TIME):
        yield documents.slice(start, _ROWS_AT_A_TIME)


def _counted(batches: Iterator[Batch], shard: InputShard) -> Iterator[Batch]:
    tokens = 0
    for batch in batches:
        tokens += len(batch.ids)
        yield batch
    check_unchanged(shard.file)
    if tokens != shard.tokens:
        raise damaged(f"it holds {tokens:,} tokens, and the manifest lists {shard.tokens:,}", "wrong_count")


@contextmanager
def _naming(shard: InputShard) -> Iterator[None]:
    try:
        yield
    except DataError as error:
        raise DataError(f"Cannot pack {shard.file.location}: {error}") from None
