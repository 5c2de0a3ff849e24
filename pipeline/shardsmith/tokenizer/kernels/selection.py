"""Choose, for each batch, between the word cache and the library alone. The ids are the same either way."""

import threading
from collections.abc import Callable

import numpy as np
import pyarrow as pa

from shardsmith.core.batch import raw_bytes
from shardsmith.tokenizer.backend import Backend
from shardsmith.tokenizer.failures import LibraryError
from shardsmith.tokenizer.kernels import native
from shardsmith.tokenizer.kernels.compiled.layout import UNPROVEN
from shardsmith.tokenizer.kernels.word_cache import MOST_BYTES, Encoded, WordCache, concatenate
from shardsmith.tokenizer.vocabulary import Vocabulary

# Work is counted as in `native`, in bytes of text for the fastest library. A row costs that library 200 of them.
_ROW_WORK = 200
# What the cache itself costs for each byte of text, and for each byte that it passes on to the library.
_LOOKUP_WORK, _MISS_WORK = 0.2, 0.5
_LEAST_BATCH_WORK = 32 << 10
_TRIAL_BYTES = 256 << 10
_LONGEST_PAUSE = 16


class _Record(threading.local):
    """How the cache has done lately. Each thread has its own record, because each reads its own file."""

    is_winning = False
    batches_to_skip = 0
    next_pause = 0


class Kernel:
    """Encodes columns of text with one tokenizer, in the fastest way that is safe for it."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._lock = threading.Lock()
        self._work = 0
        self._cache: WordCache | None = None
        self._record = _Record()

    def encode(self, texts: pa.Array, get_vocabulary: Callable[[], Vocabulary]) -> Encoded:
        bounds, record = raw_bytes(texts)[1], self._record
        work, is_forced = self._work_of(texts), native.mode() == "always"
        cache = self._cache or self._prepare(native.WORK_BEFORE_LOADING if is_forced else work, get_vocabulary)
        if cache is None or bounds[-1] > MOST_BYTES or (work < _LEAST_BATCH_WORK and not is_forced):
            return self._use_library(texts)
        if record.is_winning or is_forced:
            return self._use_cache(cache, texts)
        if record.batches_to_skip:
            record.batches_to_skip -= 1
            return self._use_library(texts)
        # Text that hardly repeats is slower with the cache, so the start of the batch is a trial.
        rows = int(bounds.searchsorted(_TRIAL_BYTES))
        if rows >= len(texts):
            return self._use_cache(cache, texts)
        trial, rest = self._use_cache(cache, texts[:rows]), texts[rows:]
        return concatenate(trial, self._use_cache(cache, rest) if record.is_winning else self._use_library(rest))

    def _work_of(self, texts: pa.Array) -> int:
        return len(raw_bytes(texts)[0]) * self._backend.slowness + len(texts) * _ROW_WORK

    def _prepare(self, work: int, get_vocabulary: Callable[[], Vocabulary]) -> WordCache | None:
        with self._lock:
            self._work += work
            if self._cache or self._work < native.WORK_BEFORE_LOADING:
                return self._cache
            work, self._work = self._work, 0
            rule = self._backend.cut_rule
            if rule and (loops := native.loader.request(work)):
                found = [
                    *map(self._backend.added.get, rule.far_reaching),
                    *map(self._backend.token_to_id, rule.far_reaching),
                ]
                far_ids = [id for id in found if id is not None]
                self._cache = WordCache(self._backend.encode_column, rule, get_vocabulary(), far_ids, loops)
            return self._cache

    def _use_library(self, texts: pa.Array) -> Encoded:
        return Encoded(*self._backend.encode_column(texts), np.full(len(texts), UNPROVEN, np.uint8))

    def _use_cache(self, cache: WordCache, texts: pa.Array) -> Encoded:
        try:
            encoded, library_bytes = cache.encode(texts)
        except LibraryError:
            # Only the library, on whole texts, decides that a text cannot be encoded.
            return self._use_library(texts)
        record = self._record
        cost = len(raw_bytes(texts)[0]) * _LOOKUP_WORK + library_bytes * (self._backend.slowness + _MISS_WORK)
        record.is_winning = cost < self._work_of(texts)
        if record.is_winning:
            record.next_pause = 0
        else:
            record.batches_to_skip, record.next_pause = (
                record.next_pause,
                min(2 * record.next_pause + 1, _LONGEST_PAUSE),
            )
        return encoded
