"""The `tokenizers` library. The rest of the package knows only what 1.x offers, and its spelling of a file.

transformers requires 0.x, so that may be what is installed. `older_library` then makes it look like 1.x.
"""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeAlias, cast

import numpy as np
import tokenizers

from shardsmith.batch import Ids, Offsets, flatten, offsets_of
from shardsmith.tokenizer import older_library

VERSION = tokenizers.__version__
MAJOR = int(VERSION.split(".")[0])
IS_OLD = MAJOR < 1

Compiled: TypeAlias = "tokenizers.CompiledTokenizer"


def parse(json: bytes) -> tokenizers.Tokenizer:
    if IS_OLD:
        return cast(tokenizers.Tokenizer, older_library.Tokenizer(json))
    return tokenizers.Tokenizer.from_str(json.decode())


def encode(compiled: Compiled, texts: list[str]) -> tuple[Ids, Offsets]:
    """The texts' ids, with no frame and no special token matched. Other threads run meanwhile."""
    if IS_OLD:
        return flatten(cast(older_library.Compiled, compiled).encode(texts))
    encodings = compiled.encode_batch(
        texts, add_special_tokens=False, encode_special_tokens=True, padding=None, truncation=None
    )
    offsets = offsets_of(list(map(len, encodings)))
    ids = np.empty(offsets[-1], np.int32)
    # The library hands over a copy in 64 bits. One at a time, these stay in the processor's cache.
    for encoding, (start, end) in zip(encodings, itertools.pairwise(offsets.tolist()), strict=True):
        ids[start:end] = np.from_dlpack(encoding.ids_dlpack)
    return ids, offsets


@contextmanager
def threads_per_call(count: int) -> Iterator[None]:
    """Limit the library's own thread pool, which belongs to the whole process."""
    if IS_OLD:
        with older_library.parallelism(count > 1):
            yield
        return
    before = tokenizers.get_max_threads()
    tokenizers.set_max_threads(count)
    try:
        yield
    finally:
        tokenizers.set_max_threads(before)
