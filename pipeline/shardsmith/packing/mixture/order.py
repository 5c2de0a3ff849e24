"""The random order in which a source gives its documents. Every budget takes a start of it, so budgets nest.

Each document has a random key, and the first bits of the key are its bucket. Documents are ordered by their bucket,
then by the random rank of their shard, and then by their key. So the tokens in each bucket of each shard tell where a
budget runs out, and only that one shard must be looked at document by document.
"""

from typing import NamedTuple

import numpy as np

from shardsmith.core.batch import Offsets
from shardsmith.dataset.document_hashes import Hashes
from shardsmith.shuffle.partitioning import InputShard
from shardsmith.shuffle.rng import hash_key, scramble

BUCKETS = 64
_KEY_BITS, _BUCKET_SHIFT = 62, 56


def order_keys(row_hashes: Hashes, seed: int, where: str | None) -> Offsets:
    """Give each document its key. Two selections from one input have unrelated orders."""
    keys = scramble(row_hashes ^ np.uint64(hash_key(seed, where or "")))
    return (keys >> np.uint64(64 - _KEY_BITS)).astype(np.int64)


def buckets_of(keys: Offsets) -> Offsets:
    return keys >> _BUCKET_SHIFT


def first_key(bucket: int) -> int:
    return bucket << _BUCKET_SHIFT


def shard_rank(shard: InputShard, seed: int) -> tuple[int, int]:
    return hash_key(seed, "shard", shard.number), shard.origin


class Cut(NamedTuple):
    """A point between two documents of a source: after some whole epochs, and before a place in the order."""

    epochs: int = 0
    bucket: int = 0
    rank: tuple[int, int] = (0, 0)
    key: int = 0

    def key_limit(self, rank: tuple[int, int]) -> int:
        """Return the key below which a document of the shard with this rank comes before the cut."""
        if rank == self.rank:
            return self.key
        return first_key(self.bucket + 1 if rank < self.rank else self.bucket)

    def copies_before(self, keys: Offsets, rank: tuple[int, int]) -> Offsets:
        """Count how often the source has given each of these documents when it reaches the cut."""
        return self.epochs + (keys < self.key_limit(rank)).astype(np.int64)
