"""A search for a few rare strings in many texts."""

import re

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shardsmith.core.batch import Flags, Offsets, raw_bytes


class MultiPatternSearch:
    """Finds the texts that spell any of some tokens."""

    def __init__(self, tokens: list[str]) -> None:
        self._spelling = re.compile(b"|".join(re.escape(text.encode()) for text in tokens))
        self._openings: dict[int, Flags] = {}
        for text in tokens:
            first, *rest = text.encode()
            self._openings.setdefault(first, np.zeros(256, bool))[rest[0] if rest else slice(None)] = True

    def find_any(self, texts: pa.Array) -> Flags:
        # A search of every text would cost as much as the round trip. The first two bytes of the
        # spellings, sought in the whole buffer at once, leave few texts to search.
        data, starts = raw_bytes(texts)
        spelled = np.zeros(len(texts), bool)
        for first, follows in self._openings.items():
            at = _find_openings(data, first, follows)
            for row in np.unique(starts.searchsorted(at, "right") - 1).tolist():
                spelled[row] = self._spelling.search(data.data, starts[row], starts[row + 1]) is not None
        return spelled


def _find_openings(data: NDArray[np.uint8], first: int, follows: Flags) -> Offsets:
    """Return the places of the byte `first` at which one of the bytes in `follows` comes next."""
    seconds = np.flatnonzero(follows)
    if len(seconds) > 1:
        at = np.flatnonzero(data == first)
        return np.compress(follows[data.take(at + 1, mode="clip")], at)
    # Most tokenizers have one opening, such as `<|`. A pair is far rarer than a byte, and takes half the time to find.
    pair = first | int(seconds[0]) << 8
    even, odd = (part[: len(part) // 2 * 2].view("<u2") for part in (data, data[1:]))
    return np.concatenate([2 * np.flatnonzero(even == pair), 2 * np.flatnonzero(odd == pair) + 1])
