"""Apply a cut rule to a window of text. The loops over bytes have no branches, as those would be mispredicted."""

import numpy as np

from shardsmith.tokenizer.kernels.compiled.layout import ASTRAL, FIRST_BYTE, LAST_BYTE, Bytes, Shorts
from shardsmith.tokenizer.kernels.compiled.primitives import copy, inlined, load16, load64, store64

_LOW_BITS = 0x0101010101010101
_EACH_SHORT = 0x0001000100010001
# Multiplying by this moves the low bit of each of 8 bytes into the top byte.
_GATHER_BITS = 0x0102040810204080
# For each byte: the numbers of its bits that are set, as 8 shorts, and how many there are.
_BIT_NUMBERS = np.array([sorted(range(8), key=lambda bit: not byte >> bit & 1) for byte in range(256)], np.uint16)
_SET_BITS = _BIT_NUMBERS.view(np.int64).ravel()
_BIT_COUNTS = np.array([byte.bit_count() for byte in range(256)], np.uint8)


@inlined
def read_character(data: Bytes, at: int, stop: int, classes: Bytes) -> tuple[int, int]:
    """Return the class and the size of a character that is not ASCII. A stray byte has class 0, which is never cut."""
    lead = int(data[at])
    size = 2 if lead < 0xE0 else 3 if lead < 0xF0 else 4
    if lead < 0xC0 or at + size > stop:
        return 0, 1
    point = (lead & 0x7F >> size) << 6 | data[at + 1] & 0x3F
    if size == 3:
        point = point << 6 | data[at + 2] & 0x3F
    return int(classes[ASTRAL if size == 4 else point]), size


@inlined
def _write_symbols(data: Bytes, start: int, size: int, classes: Bytes, symbols: Bytes) -> None:
    copy(symbols, 0, data, start, size)
    store64(symbols, size, 0)
    at = 0
    while at < size:
        if symbols[at] >= 0x80:
            kind, width = read_character(symbols, at, size, classes)
            symbols[at] = FIRST_BYTE + kind
            symbols[at + width // 2] = FIRST_BYTE + kind
            symbols[at + (width - 1) // 2] = FIRST_BYTE + kind
            symbols[at + width - 1] = LAST_BYTE + kind
            at += width
        elif load64(symbols, at) >> 7 & _LOW_BITS:
            at += 1
        else:
            at += 8


@inlined
def mark_cuts(
    data: Bytes, start: int, size: int, classes: Bytes, pairs: Bytes, symbols: Bytes, flags: Bytes, marks: Bytes
) -> None:
    """Set `marks[at]` to 1 if there is a cut before `data[start + at]`, and to 0 if not.

    A cut that depends on text outside the window is left out. The last three arrays hold `size + PADDING` items.
    """
    _write_symbols(data, start, size, classes, symbols)
    flags[0] = flags[size] = marks[0] = 0
    for at in range(1, size):
        flags[at] = pairs[load16(symbols, at - 1)]
    for at in range(1, size):
        # Each shift moves one of the flags in `layout` to the lowest bit.
        if_next, if_previous = flags[at] >> 1 & flags[at + 1] >> 3, flags[at] >> 2 & flags[at - 1] >> 4
        marks[at] = (flags[at] | if_next | if_previous) & 1


@inlined
def list_marked(marks: Bytes, size: int, places: Shorts) -> int:
    """Write the places of the ones in `marks[:size]` to `places`, and return their number. This spoils `marks`."""
    store64(marks, size, 0)
    groups = (size + 7) // 8
    for group in range(groups):
        marks[group] = np.uint64(load64(marks, 8 * group)) * np.uint64(_GATHER_BITS) >> np.uint64(56)
    count = 0
    for group in range(groups):
        bits, offsets = np.int64(marks[group]), 8 * group * _EACH_SHORT
        low, high, found = _SET_BITS[2 * bits], _SET_BITS[2 * bits + 1], _BIT_COUNTS[bits]
        store64(places, count, low + offsets)
        store64(places, count + 4, high + offsets)
        count += found
    return count
