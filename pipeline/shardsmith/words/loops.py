"""The compiled loops that fold ids and hash words. They follow the rules of `tokenizer.kernels.compiled`."""

from shardsmith.tokenizer.kernels.compiled.layout import WINDOW, Bytes, Ints, Longs, Shorts
from shardsmith.tokenizer.kernels.compiled.primitives import copy, inlined, load64
from shardsmith.tokenizer.kernels.compiled.scanning import list_marked
from shardsmith.words.layout import CODE_POINTS, ROW, SPACE, UNLISTED

# Odd multipliers from SplitMix64, as signed numbers.
_FIRST_MULTIPLIER, _SECOND_MULTIPLIER = -0x40A7B892E31B1A47, -0x6B2FB644ECCEEE15
_FIRST_INVISIBLE = 0xE0000


@inlined
def mix(value: int) -> int:
    """Spread each bit of a value over all 64."""
    value = (value ^ ((value >> 30) & 0x3FFFFFFFF)) * _FIRST_MULTIPLIER
    value = (value ^ ((value >> 27) & 0x1FFFFFFFFF)) * _SECOND_MULTIPLIER
    return value ^ ((value >> 31) & 0x1FFFFFFFF)


@inlined
def _write_character(point: int, characters: Bytes, starts: Longs, is_spaced: int, text: Bytes, size: int) -> int:
    """Append the folded form of a code point to the text, and return the text's new size."""
    if point < CODE_POINTS:
        for at in range(starts[point], starts[point + 1]):
            text[size] = characters[at]
            size += 1
    elif point < _FIRST_INVISIBLE:
        text[size] = SPACE
        size += is_spaced
        text[size] = 0xF0 | point >> 18
        text[size + 1] = 0x80 | point >> 12 & 0x3F
        text[size + 2] = 0x80 | point >> 6 & 0x3F
        text[size + 3] = 0x80 | point & 0x3F
        text[size + 4] = SPACE
        size += 4 + is_spaced
    return size


def fold_ids(
    ids: Ints,
    offsets: Longs,
    sequences: int,
    rows: Bytes,
    pieces: Bytes,
    piece_starts: Longs,
    vocabulary_size: int,
    characters: Bytes,
    character_starts: Longs,
    is_spaced: int,
    is_one_text: int,
    text: Bytes,
    room: int,
    bounds: Longs,
) -> int:
    """Write the folded text of each sequence, and its end to `bounds[1:]`. Return the size, or -1 if room is short.

    `text` holds `room + LONGEST_CHARACTER` bytes. An id outside the vocabulary spells nothing, and so do bytes that
    are not UTF-8. With `is_one_text`, a character may go on in the next sequence, and then counts for that one.
    """
    size = 0
    # A character may be spread over several ids. These hold its bits so far, and how many bytes it still lacks.
    point = lacking = 0
    for sequence in range(sequences):
        if not is_one_text:
            lacking = 0
        for position in range(offsets[sequence], offsets[sequence + 1]):
            id: int = ids[position]
            if id < 0 or id >= vocabulary_size:
                continue
            if size > room:
                return -1
            listed: int = rows[id * ROW + ROW - 1]
            if listed != UNLISTED:
                copy(text, size, rows, id * ROW, ROW)
                size += listed
                lacking = 0
                continue
            for at in range(piece_starts[id], piece_starts[id + 1]):
                byte: int = pieces[at]
                if byte < 0x80:
                    point, lacking = byte, 0
                elif byte >= 0xC0:
                    lacking = 1 + (byte >= 0xE0) + (byte >= 0xF0)
                    point = byte & (0x3F >> lacking)
                elif lacking:
                    point, lacking = point << 6 | byte & 0x3F, lacking - 1
                else:
                    continue
                if size > room:
                    return -1
                if not lacking:
                    size = _write_character(point, characters, character_starts, is_spaced, text, size)
        bounds[sequence + 1] = size
    return size


@inlined
def _bytes_before_space(chunk: int) -> int:
    """Return a mask of the bytes that come before the first space among these eight. It is -1 if there is no space."""
    others = chunk ^ 0x2020202020202020
    spaces = ((others - 0x0101010101010101) & ~others) >> 7 & 0x0101010101010101
    return (spaces & -spaces) - 1


@inlined
def _hash_word(text: Bytes, at: int, end: int) -> int:
    """Hash the word that starts here, and ends at a space or at `end`."""
    value = 0
    while True:
        chunk = load64(text, at)
        mask = _bytes_before_space(chunk)
        if end - at < 8:
            mask &= (1 << 8 * (end - at)) - 1
        value = mix(value ^ (chunk & mask))
        at += 8
        if mask != -1 or at >= end or text[at] == SPACE:
            return value


def hash_words(
    text: Bytes, bounds: Longs, sequences: int, marks: Bytes, places: Shorts, hashes: Longs, offsets: Longs
) -> int:
    """Write a hash of each word, and the end of each sequence's hashes to `offsets[1:]`. Return the number of words.

    `text` has 8 spare bytes at its end, and `hashes` has room for a word in every second byte of each sequence.
    `marks` and `places` hold `WINDOW + PADDING` items. Listing a window's words first lets their hashing overlap.
    """
    count = 0
    for sequence in range(sequences):
        first, end = bounds[sequence], bounds[sequence + 1]
        for start in range(first, end, WINDOW):
            size = min(WINDOW, end - start)
            marks[0] = text[start] != SPACE and (start == first or text[start - 1] == SPACE)
            for at in range(1, size):
                marks[at] = (text[start + at] != SPACE) & (text[start + at - 1] == SPACE)
            for word in range(list_marked(marks, size, places)):
                hashes[count] = _hash_word(text, start + places[word], end)
                count += 1
        offsets[sequence + 1] = count
    return count


LOOPS = (fold_ids, hash_words)
