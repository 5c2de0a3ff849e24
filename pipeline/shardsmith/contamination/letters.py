"""The folded letters of all items, and how much a letter weighs in each script."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardsmith.contamination.layout import SEPARATOR
from shardsmith.core.batch import Flags, Offsets, raw_bytes
from shardsmith.tokenizer.kernels.compiled.layout import Bytes

LETTERS_PER_WORD = 4
"""A length in words is also required in letters, at this rate, so that ten digits do not pass for a sentence."""

# A character has its weight at its first byte. Kana say about as much as two Latin letters, and Chinese ones as three.
_WEIGHTS = np.ones(256, np.uint8)
_WEIGHTS[SEPARATOR] = _WEIGHTS[0x80:0xC0] = 0
_WEIGHTS[0xE3] = 2
_WEIGHTS[0xE4:0xEA] = _WEIGHTS[0xF0:] = 3


def weigh(letters: Bytes) -> Bytes:
    return np.frombuffer(bytearray(letters.data).translate(_WEIGHTS.data), np.uint8)


def sum_weights(weights: Bytes, starts: Offsets) -> Offsets:
    """Add up the weights from each start to the next. No stretch may be empty."""
    return (
        np.add.reduceat(weights, starts[:-1], dtype=np.uint32).astype(np.int64)
        if len(starts) > 1
        else np.empty(0, np.int64)
    )


@dataclass(frozen=True)
class ItemLetters:
    """All that a worker needs to know of the items. Item `i` is `letters[starts[i] : starts[i + 1] - 1]`.

    An item is followed by its escaped spellings, such as the one that it has inside JSON. The search takes those for
    items of their own.
    """

    letters: Bytes
    starts: Offsets
    rows: Offsets
    """For each item, the first row that holds it, counted through all benchmarks."""
    originals: Offsets
    """For each item, the number that its plain spelling has among the plain ones."""

    @classmethod
    def join(cls, folded: pa.Array, rows: Offsets, originals: Offsets) -> "ItemLetters":
        separator, nothing = (pa.scalar(each, pa.large_binary()) for each in (bytes([SEPARATOR]), b""))
        letters, starts = raw_bytes(pc.binary_join_element_wise(folded, nothing, separator))
        return cls(np.insert(letters, 0, SEPARATOR), starts + 1, rows, originals)

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def is_escaped(self) -> Flags:
        flags: Flags = np.diff(self.originals, prepend=-1) == 0
        return flags
