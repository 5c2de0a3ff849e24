"""Encode through the word cache alone, and through the `tokenizers` library alone."""

import itertools
import json
import random

import pyarrow as pa
import tokenizers

from shardsmith.tokenizer.kernels.selection import Kernel
from shardsmith.tokenizer.tokenizers_backend import TokenizersBackend


class Cached:
    """A tokenizer whose texts go through the word cache. The test must set SHARDSMITH_WORD_CACHE to `always`."""

    def __init__(self, spec):
        self.backend = TokenizersBackend(spec if isinstance(spec, bytes) else json.dumps(spec).encode(), [])
        self._vocabulary, self._kernel = self.backend.build_vocabulary(), Kernel(self.backend)

    def encode(self, texts):
        # Sliced, so that other bytes lie on both sides.
        column = pa.array(["before", *texts, "after"], pa.large_string())[1:-1]
        return self._kernel.encode(column, lambda: self._vocabulary)

    def ids(self, texts):
        encoded = self.encode(texts)
        flat = encoded.ids.tolist()
        return [flat[start:stop] for start, stop in itertools.pairwise(encoded.offsets.tolist())]


def library_ids(spec, texts):
    compiled = tokenizers.Tokenizer.from_str(json.dumps(spec)).compile()
    return [each.ids for each in compiled.encode_batch(texts, add_special_tokens=False, encode_special_tokens=True)]


def differing(texts, got, expected):
    return [text for text, ours, theirs in zip(texts, got, expected, strict=True) if ours != theirs][:10]


def mixtures(pieces, count, longest=8, seed=1):
    seeded = random.Random(seed)
    return ["".join(seeded.choices(pieces, k=seeded.randint(0, longest))) for _ in range(count)]
