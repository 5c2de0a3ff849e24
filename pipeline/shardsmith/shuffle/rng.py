"""The random choices of `pack`: the order of documents, and the validation split."""

import itertools

import numpy as np
import xxhash
from numpy.typing import NDArray

from shardsmith.core.batch import Batch, Flags, Offsets
from shardsmith.core.digests import digest


def random_bits(count: int, *key: object) -> NDArray[np.uint64]:
    """Draw 64-bit values from a key. Only a generator's raw stream is the same in every release of NumPy."""
    return np.random.PCG64(int(digest(" ".join(map(str, key)).encode()), 16)).random_raw(count)


def permutation(count: int, *key: object) -> Offsets:
    # Each value carries its index in its low bits, so no two tie, and `sort` can replace the slower `argsort`.
    low = np.uint64((1 << count.bit_length()) - 1)
    order: Offsets = (np.sort(random_bits(count, *key) & ~low | np.arange(count, dtype=np.uint64)) & low).view(np.int64)
    return order


def is_held_out(documents: Batch, fraction: float) -> Flags:
    """Flag the validation documents by a hash of their ids, so that the seed, format and corpus do not matter."""
    if not fraction:
        return np.zeros(len(documents), bool)
    data = documents.ids.astype("<u4").data
    hashes = (xxhash.xxh3_64_intdigest(data[a:b]) for a, b in itertools.pairwise(documents.offsets.tolist()))
    return np.fromiter(hashes, np.uint64, len(documents)) < np.uint64(int(fraction * 2**64))
