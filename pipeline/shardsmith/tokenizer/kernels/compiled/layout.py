"""The constants and array types that the compiled loops share with their callers."""

from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

Bytes: TypeAlias = NDArray[np.uint8]
Shorts: TypeAlias = NDArray[np.uint16]
Ints: TypeAlias = NDArray[np.int32]
Longs: TypeAlias = NDArray[np.int64]

WINDOW = 2048
"""The number of bytes that are scanned at a time. All that is kept of a window fits in the L1 cache."""
PADDING = 16
"""The spare items at the end of an array that is read or written 16 bytes at a time."""

# A symbol stands for a character in a cut rule. An ASCII character is its own symbol. Any other character has a
# class, and its last byte becomes `LAST_BYTE + class`, while its other bytes become `FIRST_BYTE + class`.
FIRST_BYTE, LAST_BYTE = 128, 192
ASTRAL = 0x10000
"""All code points from this one on share a class."""

# What a cut rule says of two neighbouring symbols.
CUT = 1
CUT_IF_NEXT = 2
"""Cut here if the next pair has `ALLOWS_PREVIOUS`."""
CUT_IF_PREVIOUS = 4
"""Cut here if the previous pair has `ALLOWS_NEXT`."""
ALLOWS_PREVIOUS = 8
ALLOWS_NEXT = 16

# What is known of the ids of a word or a document. The flags of a document are the union of its words' flags.
SPELLS_TEXT = 0
SPELLS_SPACE_AND_TEXT = 1
UNPROVEN = 2

# The fields of a word that the table does not have. `IS_FIRST` is set where the tokenizer may put a space before it.
START, SIZE, IS_FIRST, DOCUMENT, POSITION = range(5)
WORD_FIELDS = 5

# The fields of the library's answer for a word: where its ids are, and their proof.
IDS_START, IDS_COUNT, PROOF = range(3)
ANSWER_FIELDS = 3

# The fields of a span, which is a part of a document that starts at a cut. Each counts what lies before the span.
BYTES_BEFORE, IDS_BEFORE, MISSES_BEFORE = range(3)
SPAN_FIELDS = 3

ENTRY_FIELDS = 4
"""The number of 64-bit values in an entry of the table."""
RECENT_BITS = 15
"""Each thread keeps copies of the 2**15 entries that it has used last. Unlike the table, they stay in its caches."""
LONGEST_WORD = 256
"""A word of more bytes is unlikely to come again, and is not stored."""

# The fields of a table's `room`, which says how much more it can take. Stores are filled from their ends.
FREE_ENTRIES, FREE_BYTES, FREE_IDS = range(3)
