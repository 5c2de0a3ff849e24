"""Peers: rensa and marin-dupekit, with one process for each core. Neither verifies what it finds.

python -m benchmarks.peers.minhash_libraries {rensa,rensa-numpy,dupekit} CORPUS
"""

import json
import os
import string
import sys
from multiprocessing import Pool
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

_PERMUTATIONS, _BANDS, _NGRAM = 128, 16, 5
_PUNCTUATION = bytes.maketrans(string.punctuation.encode(), b" " * len(string.punctuation))
_WEIGHTS = np.random.default_rng(0).integers(0, 1 << 63, _PERMUTATIONS, np.uint64) | np.uint64(1)


def split_words(texts: pa.Array) -> list[list[bytes]]:
    """Fold only ASCII, which is the fastest way that Python has."""
    return [text.lower().translate(_PUNCTUATION).split() for text in texts.cast(pa.large_binary()).to_pylist()]


def hash_bands(matrix: Any) -> Any:
    signatures = np.array(matrix.to_rows(), np.uint64)
    return (signatures * _WEIGHTS).reshape(len(signatures), _BANDS, -1).sum(axis=2)


def with_rensa(texts: pa.Array) -> Any:
    """Give rensa's full sketch the n-grams as strings."""
    from rensa import RMinHash

    shifted = ([words[shift:] for shift in range(_NGRAM)] for words in split_words(texts))
    ngrams = [list(map(b" ".join, zip(*lists, strict=False))) or [b" ".join(lists[0])] for lists in shifted]
    return hash_bands(RMinHash.digest_matrix_from_token_byte_sets(ngrams, _PERMUTATIONS, 42))


def with_rensa_and_numpy(texts: pa.Array) -> Any:
    """Hash the n-grams with NumPy, and give rensa only their hashes."""
    from rensa import RMinHash

    ngrams = []
    for words in split_words(texts):
        words += [b""] * (_NGRAM - len(words))
        hashes, count = np.fromiter(map(hash, words), np.int64, len(words)).view(np.uint64), len(words) - _NGRAM + 1
        ngrams.append(sum(hashes[shift : shift + count] * _WEIGHTS[shift] for shift in range(_NGRAM)))
    offsets = np.cumsum([0, *map(np.size, ngrams)]).tolist()
    return hash_bands(RMinHash.digest_matrix_from_flat_token_hashes(np.hstack(ngrams), offsets, _PERMUTATIONS, 42))


def with_dupekit(texts: pa.Array) -> Any:
    """dupekit cleans the text itself, and its n-grams are of characters."""
    from dupekit import Transformation, transform

    steps = [
        Transformation.CleanText("text", "clean"),
        Transformation.MinHash("clean", "signature", _PERMUTATIONS, _NGRAM, 42),
        Transformation.MinHashLSH("signature", "bands", _BANDS),
    ]
    bands = transform(pa.record_batch({"text": texts.cast(pa.string())}), steps)["bands"]
    return bands.flatten().to_numpy().reshape(-1, _BANDS)


_PEERS = {"rensa": with_rensa, "rensa-numpy": with_rensa_and_numpy, "dupekit": with_dupekit}


def sign_file(peer: str, path: Path) -> Any:
    batches = pq.ParquetFile(path).iter_batches(64, columns=["text"], use_threads=False)
    return np.concatenate([_PEERS[peer](batch["text"]) for batch in batches])


if __name__ == "__main__":
    peer, corpus = sys.argv[1:]
    os.environ["RAYON_NUM_THREADS"] = "1"
    with Pool(len(os.sched_getaffinity(0))) as pool:
        keys = np.concatenate(
            pool.starmap(sign_file, [(peer, each) for each in sorted(Path(corpus).rglob("*.parquet"))], 1)
        )
    # A document is a copy if an earlier one has one of its keys.
    is_copy = np.zeros(len(keys), bool)
    for band in keys.T:
        _, firsts, groups = np.unique(band, return_index=True, return_inverse=True)
        is_copy |= firsts[groups] < np.arange(len(keys))
    print(json.dumps({"dropped": int(is_copy.sum())}))
