"""Call the `tokenizers` library. The rest of the package uses only the calls and the file format of version 1.x.

transformers requires 0.x, so that may be what is installed. `older_library` then makes it look like 1.x.
"""

import itertools
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import TypeAlias, cast

import msgspec
import numpy as np
import tokenizers

from shardsmith.core.batch import Ids, Offsets, flatten, offsets_of
from shardsmith.tokenizer.failures import library_errors
from shardsmith.tokenizer.files.tokenizer_json import Sections
from shardsmith.tokenizer.kernels import older_library

VERSION = tokenizers.__version__
MAJOR = int(VERSION.split(".")[0])
IS_OLD = MAJOR < 1

Compiled: TypeAlias = "tokenizers.CompiledTokenizer"


def parse(json: bytes) -> tokenizers.Tokenizer:
    if IS_OLD:
        return cast(tokenizers.Tokenizer, older_library.Tokenizer(json))
    with library_errors():
        # Over half of a saved file is indentation, which would be converted to a string and back under the GIL.
        return tokenizers.Tokenizer.from_str(msgspec.json.format(json, indent=-1).decode())


def compile_parsed(parsed: tokenizers.Tokenizer) -> Compiled:
    with library_errors():
        return parsed.compile()


def compile_spec(spec: Sections) -> Compiled:
    return compile_parsed(parse(msgspec.json.encode(spec)))


def encode(compiled: Compiled, texts: list[str]) -> tuple[Ids, Offsets]:
    """Encode texts without adding or matching special tokens. The library releases the GIL while it works."""
    if IS_OLD:
        return flatten(cast(older_library.Compiled, compiled).encode(texts))
    with library_errors():
        encodings = compiled.encode_batch(
            texts, add_special_tokens=False, encode_special_tokens=True, padding=None, truncation=None
        )
    offsets = offsets_of(list(map(len, encodings)))
    ids = np.empty(offsets[-1], np.int32)
    # The library hands over a copy in 64 bits. One at a time, these stay in the processor's cache.
    for encoding, (start, end) in zip(encodings, itertools.pairwise(offsets.tolist()), strict=True):
        ids[start:end] = np.from_dlpack(encoding.ids_dlpack)
    return ids, offsets


class _OneThread:
    """Keeps the library from using its own thread pool, because our workers already fill the cores.

    That setting belongs to the whole process, and calls of the API may overlap in threads. So the first call
    that enters changes the setting, and the last one that leaves restores it.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._users = 0
        self._restore = ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            if not self._users:
                self._restore.enter_context(older_library.parallelism(False) if IS_OLD else _max_threads(1))
            self._users += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._restore.close()


@contextmanager
def _max_threads(count: int) -> Iterator[None]:
    before = tokenizers.get_max_threads()
    tokenizers.set_max_threads(count)
    try:
        yield
    finally:
        tokenizers.set_max_threads(before)


one_thread = _OneThread()
