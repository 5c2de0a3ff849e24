"""The words that a process has seen, with their proven ids."""

import threading
from typing import NamedTuple

import numpy as np

from shardsmith.core.batch import Ids
from shardsmith.tokenizer.kernels.compiled.layout import ENTRY_FIELDS, Bytes, Ints, Longs
from shardsmith.tokenizer.kernels.native import Loops

# The index takes 16 MB. The entries grow to 96 MB, the bytes of long words to 32 MB, and their ids to 64 MB.
_SLOTS = 1 << 22
_MOST_LOAD = 0.75
_BYTES_PER_SLOT, _IDS_PER_SLOT = 8, 4
_CACHE_LINE = 64


def allocate_entries(count: int) -> Longs:
    """Return uninitialized memory in which no entry lies across two cache lines."""
    memory = np.empty(count * ENTRY_FIELDS + _CACHE_LINE, np.int64)
    return memory[-memory.ctypes.data % _CACHE_LINE // memory.itemsize :][: count * ENTRY_FIELDS]


class Arrays(NamedTuple):
    """A table as the compiled loops take it. `compiled.table` describes the entries."""

    hash_index: Ints
    slots: int
    entries: Longs
    long_words: Bytes
    long_ids: Ints


class WordTable:
    """A table of fixed size that all threads share. Readers take no lock, so a full table is replaced, not emptied."""

    def __init__(self, loops: Loops) -> None:
        self._insert = loops["insert"]
        self._lock = threading.Lock()
        self._replace()

    def _replace(self) -> None:
        capacity = int(_SLOTS * _MOST_LOAD)
        long_words, long_ids = np.empty(_SLOTS * _BYTES_PER_SLOT, np.uint8), np.empty(_SLOTS * _IDS_PER_SLOT, np.int32)
        self._room = np.array([capacity, len(long_words), len(long_ids)], np.int64)
        self.arrays = Arrays(np.zeros(_SLOTS, np.int32), _SLOTS, allocate_entries(capacity), long_words, long_ids)

    def add(self, data: Bytes, words: Ints, answers: Ints, ids: Ids) -> None:
        """Store words of `data`. If they do not all fit, start anew: common words are soon learned again."""
        with self._lock:
            if self._insert(*self.arrays, self._room, data, words, len(words), answers, ids) < len(words):
                self._replace()
