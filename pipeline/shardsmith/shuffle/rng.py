"""The two lotteries of `pack`: the order of documents, and which of them are held out."""

import itertools

import numpy as np
import xxhash
from numpy.typing import NDArray

from shardsmith.core.batch import Batch, Flags, Offsets
from shardsmith.core.digests import digest


def random_bits(count: int, *key: object) -> NDArray[np.uint64]:
    """NumPy keeps the raw stream of a generator the same in every release, and nothing that is built on it."""
    return np.random.PCG64(int(digest(" ".join(map(str, key)).encode()), 16)).random_raw(count)


def permutation(count: int, *key: object) -> Offsets:
    # With its place in the low bits no two values tie, and sorting values is much faster than sorting places.
    low = np.uint64((1 << count.bit_length()) - 1)
    order: Offsets = (np.sort(random_bits(count, *key) & ~low | np.arange(count, dtype=np.uint64)) & low).view(np.int64)
    return order


def is_held_out(documents: Batch, fraction: float) -> Flags:
    """Only a document's ids decide, so neither the seed, nor the format, nor the rest of the corpus does."""
    if not fraction:
        return np.zeros(len(documents), bool)
    data = documents.ids.astype("<u4").data
    hashes = (xxhash.xxh3_64_intdigest(data[a:b]) for a, b in itertools.pairwise(documents.offsets.tolist()))
    return np.fromiter(hashes, np.uint64, len(documents)) < np.uint64(int(fraction * 2**64))
