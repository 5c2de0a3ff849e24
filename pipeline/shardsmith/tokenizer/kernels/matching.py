"""Whether ids spell given texts. Comparing each piece where it should stand is faster than joining the pieces."""

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shardsmith.core.batch import Ids, Offsets, offsets_of, raw_bytes

_WORD = 8
# Ids per step. It bounds the memory that a huge document takes.
_STEP = 1 << 17


def _words(data: NDArray[np.uint8], count: int) -> NDArray[np.uint64]:
    """Item `i` is the 8 bytes from byte `i` on. NumPy copies them all faster than it picks from unaligned places."""
    if len(data) < count + _WORD:
        data = np.append(data, np.zeros(_WORD, np.uint8))
    return np.ndarray(count + 1, "<u8", data, strides=1).copy()


class Matcher:
    def __init__(self, pieces: NDArray[np.uint8], starts: Offsets) -> None:
        """The bytes of all pieces by their ids, and where each starts."""
        sizes = np.diff(starts)
        self._sizes = sizes.astype(np.min_scalar_type(sizes.max()))
        self._starts, self._words = starts, _words(pieces, starts[-1])
        self._heads = self._words[starts[:-1]]

    def matches(self, ids: Ids, offsets: Offsets, texts: pa.Array) -> bool:
        """Whether every sequence's pieces are, byte for byte, its text. The ids must be in range."""
        data, bounds = raw_bytes(texts)
        reached = np.zeros(len(offsets), np.int64)
        done = 0
        for start in range(0, len(ids), _STEP):
            step = ids[start : start + _STEP].astype(np.intp)
            sizes = self._sizes.take(step)
            at = offsets_of(sizes)
            if done + at[-1] > len(data) or not self._stand_at(step, sizes, at, _words(data[done:], at[-1])):
                return False
            first, last = offsets.searchsorted([start, start + _STEP], "right")
            reached[first:last] = done + at[offsets[first:last] - start]
            done += at[-1]
        return np.array_equal(reached, bounds)

    def _stand_at(self, ids: Offsets, sizes: Ids, at: Offsets, text: NDArray[np.uint64]) -> bool:
        # The indices are known to be in range, and `wrap` is the mode that spends least on them.
        differing = text.take(at[:-1], mode="wrap")
        differing ^= self._heads.take(ids, mode="wrap")
        # What follows a short piece is shifted out.
        differing <<= (_WORD - np.minimum(sizes, _WORD)) * 8
        if differing.max():
            return False
        long = np.flatnonzero(sizes > _WORD)
        rests = sizes[long].astype(np.int64) - _WORD
        counts = -(-rests // _WORD)
        # A long piece's other words are counted back from its last one, so that none reaches past it.
        skips = np.repeat(rests + _WORD * offsets_of(counts)[:-1], counts) - _WORD * np.arange(counts.sum())
        long = np.repeat(long, counts)
        return np.array_equal(text[at[long] + skips], self._words[self._starts[ids[long]] + skips])
