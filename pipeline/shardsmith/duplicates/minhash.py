"""Give similar documents a key in common, by MinHash and locality-sensitive hashing. A key proves nothing."""

import numpy as np

from shardsmith.core.batch import Offsets
from shardsmith.duplicates.compiled.layout import BINS
from shardsmith.duplicates.content import Ngrams, compiled_loops
from shardsmith.shuffle.rng import random_bits

# Two documents of just the wanted similarity share a key at least this often. More similar ones nearly always do.
_LEAST_CHANCE = 0.98
_MOST_ROWS = 16
_WEIGHTS = random_bits(BINS, "bands").view(np.int64) | 1


def choose_rows(similarity: float) -> int:
    """Return how many MinHash values make a band. With more, fewer unlike documents share one by chance."""
    for rows in range(_MOST_ROWS, 1, -1):
        if 1 - (1 - similarity**rows) ** (BINS // rows) >= _LEAST_CHANCE:
            return rows
    return 1


def sign(ngrams: Ngrams) -> Offsets:
    """Return a row of MinHash values for each document. Two rows agree in about their Jaccard similarity."""
    signatures = np.empty((len(ngrams.bounds) - 1, BINS), np.int64)
    compiled_loops()["sign_documents"](*ngrams, len(signatures), signatures)
    return signatures


def hash_bands(signatures: Offsets, rows: int) -> Offsets:
    """Return a row of keys for each document: one key for each band of `rows` values."""
    bands = BINS // rows
    weighted = (signatures * _WEIGHTS)[:, : bands * rows]
    keys: Offsets = weighted.reshape(len(signatures), bands, rows).sum(axis=2)
    return keys
