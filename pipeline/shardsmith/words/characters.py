"""Say what each character folds to."""

import enum
import functools
import unicodedata

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardsmith.core.batch import Offsets, raw_bytes
from shardsmith.tokenizer.kernels.compiled.layout import Bytes
from shardsmith.words.layout import CODE_POINTS


class Style(enum.Enum):
    """How much of a text is folded. Every style folds case, and compatibility forms such as ligatures."""

    LETTERS = enum.auto()
    """Only letters and digits are left, without their accents: "Café, 5 €" becomes "cafe5"."""
    WORDS = enum.auto()
    """Accents are removed, and punctuation parts words as a space does: "cafe 5"."""
    SPACED_WORDS = enum.auto()
    """Accents and punctuation stay, and only white space parts words: "café, 5 €"."""


# These scripts are written without spaces, so each character counts as a word.
_UNSPACED = r"([\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}])"
# Accents, Hebrew and Arabic vowel points, and variation selectors. In other scripts a mark is part of the spelling.
_ACCENTS = r"\x{300}-\x{36f}\x{591}-\x{5bd}\x{64b}-\x{65f}\x{fe00}-\x{fe0f}"
# Unicode counts these apostrophes as letters, and the Arabic stroke that only stretches a word too.
_FALSE_LETTERS = r"\x{2b9}-\x{2bf}\x{640}"
# Each style's patterns, with their replacements. U+2581 is how SentencePiece spells a space.
_RULES = {
    Style.LETTERS: [(rf"[^\pL\pN]|[{_FALSE_LETTERS}]", "")],
    Style.WORDS: [(rf"[\p{{Cf}}{_ACCENTS}]", ""), (rf"[^\pL\pN\pM]|[{_FALSE_LETTERS}]", " "), (_UNSPACED, r" \1 ")],
    Style.SPACED_WORDS: [(r"[\pZ\t-\r\x1c-\x1f\x85\x{2581}]", " "), (_UNSPACED, r" \1 ")],
}


@functools.cache
def _without_case() -> pa.Array:
    """Return each code point in lower case and decomposed. One long string is far faster than a call for each."""
    points = np.arange(CODE_POINTS, dtype="<u4")
    points[0] = points[0xD800:0xE000] = ord(" ")
    joined = np.column_stack([points, np.zeros_like(points)]).tobytes().decode("utf-32-le")[:-1]
    # Going through upper case makes the dotless i of Turkish equal to the I that it becomes in capitals.
    folded = unicodedata.normalize("NFKD", unicodedata.normalize("NFKD", joined).upper().casefold())
    return pc.split_pattern(pa.array([folded], pa.large_string()), "\0").flatten()


@functools.cache
def fold_characters(style: Style) -> tuple[Bytes, Offsets]:
    """Return the folded UTF-8 of all code points below `CODE_POINTS`, and where each one's starts."""
    characters = _without_case()
    for pattern, replacement in _RULES[style]:
        characters = pc.replace_substring_regex(characters, pattern, replacement)
    data, starts = raw_bytes(characters)
    return data.copy(), starts
