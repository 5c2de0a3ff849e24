"""The random order in which a source gives its documents. Every budget takes a start of it, so budgets nest.

Each document has a random key, and the first bits of the key are its bucket. Documents are ordered by their bucket,
then by the random rank of their shard, and then by their key. So the tokens in each bucket of each shard tell where a
budget runs out, and only that one shard must be looked at document by document.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from shardsmith.core.batch import Offsets
from shardsmith.dataset.document_hashes import Hashes
from shardsmith.shuffle.partitioning import InputShard
from shardsmith.shuffle.rng import hash_key, scramble

_KEY_BITS = 62
KEYS = 1 << _KEY_BITS
# A run is what one shard has in one bucket. Its documents follow each other in the order, so a budget or a phase is a
# fair sample only if it spans many runs. The driver keeps 16 bytes for each run.
_LEAST_RUNS, _MOST_RUN_TOKENS = 1 << 18, 1 << 22
_FEWEST_BITS, _MOST_BITS = 6, 14


def order_keys(row_hashes: Hashes, seed: int, where: str | None, twins: int) -> Offsets:
    """Give each document its key. Two selections from one input have unrelated orders.

    `twins` counts the earlier sources that read this input with the same condition.
    """
    salt = hash_key(seed, where or "", "twin", twins) if twins else hash_key(seed, where or "")
    return (scramble(row_hashes ^ np.uint64(salt)) >> np.uint64(64 - _KEY_BITS)).astype(np.int64)


class Buckets(NamedTuple):
    """The division of one source's keys into equal ranges."""

    bits: int

    @classmethod
    def for_shards(cls, shards: Sequence[InputShard]) -> "Buckets":
        """Only the source's own shards decide, so that budgets nest whatever else the mixture holds."""
        runs = max(_LEAST_RUNS, sum(shard.tokens for shard in shards) // _MOST_RUN_TOKENS)
        bits = (runs // max(len(shards), 1)).bit_length() - 1
        return cls(min(max(bits, _FEWEST_BITS), _MOST_BITS))

    @property
    def size(self) -> int:
        return 1 << self.bits

    def of(self, keys: Offsets) -> Offsets:
        return keys >> _KEY_BITS - self.bits

    def keys(self, bucket: int) -> range:
        width = KEYS >> self.bits
        return range(bucket * width, (bucket + 1) * width)

    def count_below(self, key: int) -> int:
        """Count the buckets that may hold a smaller key."""
        return -(-key * self.size // KEYS)


def shard_rank(shard: InputShard, seed: int) -> tuple[int, int]:
    # The tokens tell the shards of different inputs apart, and do not change with the order of the inputs.
    return hash_key(seed, "shard", shard.number, shard.tokens), shard.origin


class Cut(NamedTuple):
    """A point between two documents of a source: after some whole epochs, and before a place in the order."""

    epochs: int = 0
    bucket: range = range(0)
    """The keys of the bucket in which the cut lies."""
    rank: tuple[int, int] = (0, 0)
    key: int = 0

    def key_limit(self, rank: tuple[int, int]) -> int:
        """Return the key below which a document of the shard with this rank comes before the cut."""
        if rank == self.rank:
            return self.key
        return self.bucket.stop if rank < self.rank else self.bucket.start

    def copies_before(self, keys: Offsets, rank: tuple[int, int]) -> Offsets:
        """Count how often the source has given each of these documents when it reaches the cut."""
        return self.epochs + (keys < self.key_limit(rank)).astype(np.int64)
