"""The words that a process has seen, with their proven ids."""

import threading
from typing import NamedTuple

import numpy as np

from shardsmith.core.batch import Ids
from shardsmith.tokenizer.kernels.compiled.layout import ENTRY_FIELDS, Bytes, Ints, Longs
from shardsmith.tokenizer.kernels.native import Loops

# The table takes 128 MB, and the stores for long words and their ids grow to 32 MB and 64 MB.
_SLOTS = 1 << 22
_MOST_LOAD = 0.625
_BYTES_PER_SLOT, _IDS_PER_SLOT = 8, 4
_CACHE_LINE = 64


class Arrays(NamedTuple):
    """A table as the compiled loops take it. `compiled.table` describes the entries."""

    table: Longs
    slots: int
    long_words: Bytes
    long_ids: Ints


class WordTable:
    """A table of fixed size that all threads share. Readers take no lock, so a full table is replaced, not emptied."""

    def __init__(self, loops: Loops) -> None:
        self._insert = loops["insert"]
        self._lock = threading.Lock()
        self._replace()

    def _replace(self) -> None:
        memory = np.zeros(_SLOTS * ENTRY_FIELDS + _CACHE_LINE, np.int64)
        # No entry may lie across two cache lines.
        table = memory[-memory.ctypes.data % _CACHE_LINE // memory.itemsize :][: _SLOTS * ENTRY_FIELDS]
        long_words, long_ids = np.empty(_SLOTS * _BYTES_PER_SLOT, np.uint8), np.empty(_SLOTS * _IDS_PER_SLOT, np.int32)
        self._room = np.array([int(_SLOTS * _MOST_LOAD), len(long_words), len(long_ids)], np.int64)
        self.arrays = Arrays(table, _SLOTS, long_words, long_ids)

    def add(self, data: Bytes, words: Ints, answers: Ints, ids: Ids) -> None:
        """Store words of `data`. If they do not all fit, start anew: common words are soon learned again."""
        with self._lock:
            if self._insert(*self.arrays, self._room, data, words, len(words), answers, ids) < len(words):
                self._replace()
