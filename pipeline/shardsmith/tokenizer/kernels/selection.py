"""Choose, for each batch, between the word cache and the library alone. The ids are the same either way."""

import threading
from collections.abc import Callable
from contextlib import suppress

import numpy as np
import pyarrow as pa

from shardsmith.core.batch import raw_bytes
from shardsmith.tokenizer.backend import Backend
from shardsmith.tokenizer.failures import LibraryError
from shardsmith.tokenizer.kernels import native
from shardsmith.tokenizer.kernels.compiled.layout import UNPROVEN
from shardsmith.tokenizer.kernels.word_cache import MOST_BYTES, Encoded, WordCache
from shardsmith.tokenizer.vocabulary import Vocabulary

# Work is counted as in `native`, in bytes of text for the fastest library. A row costs that library 200 of them.
_ROW_WORK = 200
_CACHE_WORK_PER_BYTE = 0.5
_LEAST_BATCH_WORK = 32 << 10
_LONGEST_PAUSE = 32


class _Pause(threading.local):
    """How long a thread goes without the cache. Each thread has its own pause, because each reads its own file."""

    batches_left = 0
    next_length = 0


class Kernel:
    """Encodes columns of text with one tokenizer, in the fastest way that is safe for it."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._lock = threading.Lock()
        self._work = 0
        self._cache: WordCache | None = None
        self._pause = _Pause()

    def encode(self, texts: pa.Array, get_vocabulary: Callable[[], Vocabulary]) -> Encoded:
        size = len(raw_bytes(texts)[0])
        work = size * self._backend.slowness + len(texts) * _ROW_WORK
        is_forced = native.mode() == "always"
        cache = self._cache or self._prepare(native.WORK_BEFORE_LOADING if is_forced else work, get_vocabulary)
        if cache and size <= MOST_BYTES and (is_forced or self._is_worth_trying(work)):
            # Only the library, on whole texts, decides that a text cannot be encoded.
            with suppress(LibraryError):
                encoded = cache.encode(texts)
                self._note_result(encoded.library_bytes * self._backend.slowness + size * _CACHE_WORK_PER_BYTE < work)
                return encoded
        return Encoded(*self._backend.encode_column(texts), np.full(len(texts), UNPROVEN, np.uint8), size)

    def _prepare(self, work: int, get_vocabulary: Callable[[], Vocabulary]) -> WordCache | None:
        with self._lock:
            self._work += work
            if self._cache or self._work < native.WORK_BEFORE_LOADING:
                return self._cache
            work, self._work = self._work, 0
            rule = self._backend.cut_rule
            if rule and (loops := native.loader.request(work)):
                far_ids = [self._backend.added[token] for token in rule.far_reaching if token in self._backend.added]
                self._cache = WordCache(self._backend.encode_column, rule, get_vocabulary(), far_ids, loops)
            return self._cache

    def _is_worth_trying(self, work: int) -> bool:
        if work < _LEAST_BATCH_WORK:
            return False
        self._pause.batches_left -= 1
        return self._pause.batches_left < 0

    def _note_result(self, has_saved_time: bool) -> None:
        """Text that hardly repeats is faster without the cache. The longer that lasts, the rarer is the next try."""
        pause = self._pause
        if has_saved_time:
            pause.next_length = 0
        else:
            pause.batches_left = pause.next_length
            pause.next_length = min(4 * pause.next_length + 2, _LONGEST_PAUSE)
