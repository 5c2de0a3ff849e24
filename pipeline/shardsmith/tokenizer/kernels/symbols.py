"""Sort characters into the few classes that a cut rule tells apart."""

import functools
import string
import unicodedata

import numpy as np

from shardsmith.core.batch import Flags
from shardsmith.tokenizer.kernels.compiled.layout import ASTRAL, FIRST_BYTE, LAST_BYTE, Bytes

# No rule cuts beside an OPAQUE character. OTHER is known only to be no whitespace. SIGN is punctuation or a symbol.
OPAQUE, OTHER, LETTER, DIGIT, SIGN, BLANK, NEWLINE = range(7)
KINDS = 8
"""A character's class is its kind plus a multiple of this."""

_KIND_OF_CATEGORY = {"L": LETTER, "N": DIGIT, "P": SIGN, "S": SIGN}


@functools.cache
def unicode_kinds() -> Bytes:
    """Return the kind of each code point up to `ASTRAL`.

    A library may know an older or a newer Unicode than Python does. So a character is a letter, a digit or a sign
    only if it has been one since Unicode 3.2.
    """
    kinds = np.full(ASTRAL + 1, OTHER, np.uint8)
    characters = list(map(chr, range(ASTRAL)))
    old, new = (np.array(list(map(data.category, characters)), "S1") for data in (unicodedata.ucd_3_2_0, unicodedata))
    for category, kind in _KIND_OF_CATEGORY.items():
        kinds[:ASTRAL][(old == category.encode()) & (new == category.encode())] = kind
    # Regex engines disagree on whether some of these are whitespace.
    kinds[list(map(ord, [*filter(str.isspace, characters), "\u180e", "\u200b", "\ufeff"]))] = OPAQUE
    for members, kind in (string.punctuation, SIGN), (" \t", BLANK), ("\r\n", NEWLINE):
        kinds[list(members.encode())] = kind
    return kinds


def of_kind(*kinds: int) -> Flags:
    """Return, for each of the 256 symbols, whether it stands for characters of one of these kinds."""
    return np.isin(np.concatenate([unicode_kinds()[:FIRST_BYTE], np.arange(FIRST_BYTE) % KINDS]), kinds)


def among(characters: str) -> Flags:
    """Return, for each of the 256 symbols, whether it is one of these ASCII characters."""
    return np.isin(np.arange(256), list(characters.encode("ascii")))


def points_of(text: str) -> np.typing.NDArray[np.uint32]:
    return np.minimum(np.frombuffer(text.encode("utf-32-le"), np.uint32), np.uint32(ASTRAL))


def first_symbols(text: str, classes: Bytes) -> Bytes:
    """Return the symbol that stands for each character as the right side of a pair."""
    points = points_of(text)
    return np.where(points < FIRST_BYTE, points, FIRST_BYTE + classes[points]).astype(np.uint8)


def last_symbols(text: str, classes: Bytes) -> Bytes:
    """Return the symbol that stands for each character as the left side of a pair."""
    points = points_of(text)
    return np.where(points < FIRST_BYTE, points, LAST_BYTE + classes[points]).astype(np.uint8)
