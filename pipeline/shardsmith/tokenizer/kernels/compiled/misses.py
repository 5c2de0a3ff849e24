"""Prepare unknown words for the library, and prove its answers.

The library spends as long on each row as on 200 bytes of text, so many words are joined into one row. Where two
words do not meet at a cut, guards are put between them. A guard is a short text that makes a cut beside a word.
"""

from shardsmith.tokenizer.kernels.compiled.layout import (
    ANSWER_FIELDS,
    CUT,
    FIRST_BYTE,
    IDS_COUNT,
    IDS_START,
    IS_FIRST,
    LAST_BYTE,
    PROOF,
    SIZE,
    SPELLS_SPACE_AND_TEXT,
    SPELLS_TEXT,
    START,
    UNPROVEN,
    WORD_FIELDS,
    Bytes,
    Ints,
    Longs,
)
from shardsmith.tokenizer.kernels.compiled.primitives import copy, inlined
from shardsmith.tokenizer.kernels.compiled.scanning import read_character
from shardsmith.tokenizer.kernels.compiled.table import MOST_PROBES, key_of, mix, same_bytes

_SPACE = 0x20


def find_distinct(
    data: Bytes, misses: Ints, miss_count: int, seen: Ints, slots: int, words: Ints, distinct_of: Ints
) -> int:
    """Copy each different word in `misses` to `words`, and write the number of each miss's copy to `distinct_of`.

    `seen` has `slots` zeros, where `slots` is a power of two. Return the number of words.
    """
    count = 0
    for miss in range(miss_count):
        record = miss * WORD_FIELDS
        start, size, is_first = misses[record + START], misses[record + SIZE], misses[record + IS_FIRST]
        head, tail = key_of(data, start, size, is_first)
        word = count
        for probe in range(MOST_PROBES):
            slot = mix(head, tail) + probe & slots - 1
            if seen[slot] == 0:
                seen[slot] = count + 1
                break
            other = (seen[slot] - 1) * WORD_FIELDS
            is_alike = words[other + SIZE] == size and words[other + IS_FIRST] == is_first
            if is_alike and same_bytes(data, start, data, words[other + START], size):
                word = seen[slot] - 1
                break
        distinct_of[miss] = word
        if word == count:
            copy(words, count * WORD_FIELDS, misses, record, WORD_FIELDS)
            count += 1
    return count


@inlined
def _first_symbol(data: Bytes, start: int, stop: int, classes: Bytes) -> int:
    if data[start] < 0x80:
        return int(data[start])
    return FIRST_BYTE + read_character(data, start, stop, classes)[0]


@inlined
def _last_symbol(data: Bytes, start: int, stop: int, classes: Bytes) -> int:
    at = stop - 1
    if data[at] < 0x80:
        return int(data[at])
    while at > start and data[at] & 0xC0 == 0x80:
        at -= 1
    return LAST_BYTE + read_character(data, at, stop, classes)[0]


def join_words(
    data: Bytes,
    words: Ints,
    word_count: int,
    row_bytes: int,
    classes: Bytes,
    pairs: Bytes,
    adds_space: int,
    guards_before: Bytes,
    guards_after: Bytes,
    text: Bytes,
    row_bounds: Longs,
    first_words: Ints,
    places: Ints,
) -> int:
    """Join words into rows of about `row_bytes` in `text`, and write where each word starts to `places`.

    `text` has room for the words and three more bytes for each. `row_bounds` and `first_words` have an item for
    each word and one more. Return the number of rows.
    """
    rows = at = last = 0
    for word in range(word_count):
        record = word * WORD_FIELDS
        start, size, is_first = words[record + START], words[record + SIZE], words[record + IS_FIRST]
        first = _first_symbol(data, start, start + size, classes)
        starts_row = rows == 0 or is_first or at - row_bounds[rows - 1] >= row_bytes
        needs_guard = not pairs[first << 8 | last] & CUT
        if needs_guard and not (guards_after[2 * last] and guards_before[first]):
            starts_row = True
        if starts_row:
            row_bounds[rows], first_words[rows] = at, word
            rows += 1
            # The guard takes the space that the tokenizer puts before a text.
            needs_guard = bool(adds_space and not is_first)
        elif needs_guard:
            for guard in guards_after[2 * last], guards_after[2 * last + 1]:
                if guard:
                    text[at] = guard
                    at += 1
            needs_guard = not pairs[first << 8 | text[at - 1]] & CUT
        if needs_guard:
            text[at] = guards_before[first]
            at += 1
        places[word] = at
        copy(text, at, data, start, size)
        at += size
        last = _last_symbol(data, start, start + size, classes)
    row_bounds[rows], first_words[rows] = at, word_count
    return rows


@inlined
def _prove_row(
    text: Bytes, start: int, stop: int, ids: Ints, first: int, last: int, pieces: Bytes, spans: Ints, id_limit: int
) -> int:
    """Compare the pieces of `ids[first:last]` with `text[start:stop]`, from the end."""
    for token in range(last - 1, first - 1, -1):
        if not 0 <= ids[token] < id_limit:
            return UNPROVEN
        piece, size = spans[2 * ids[token]], spans[2 * ids[token] + 1]
        if token == first and size == stop - start + 1 and pieces[piece] == _SPACE:
            return SPELLS_SPACE_AND_TEXT if same_bytes(text, start, pieces, piece + 1, size - 1) else UNPROVEN
        stop -= size
        if size == 0 or stop < start or not same_bytes(text, stop, pieces, piece, size):
            return UNPROVEN
    return SPELLS_TEXT if stop == start else UNPROVEN


def prove_words(
    text: Bytes,
    row_bounds: Longs,
    first_words: Ints,
    rows: int,
    words: Ints,
    places: Ints,
    adds_space: int,
    ids: Ints,
    id_bounds: Longs,
    pieces: Bytes,
    piece_spans: Ints,
    id_limit: int,
    answers: Ints,
) -> int:
    """Find each word's ids among the library's `ids` for the rows from `join_words`, and write them to `answers`.

    A word is proven only if its whole row is. `piece_spans` has the start and the size in `pieces` of each id below
    `id_limit`. Return -1, or the number of a row in which a token reaches across a cut.
    """
    for row in range(rows):
        at, token = row_bounds[row], id_bounds[row]
        proof = _prove_row(text, at, row_bounds[row + 1], ids, token, id_bounds[row + 1], pieces, piece_spans, id_limit)
        if proof == SPELLS_SPACE_AND_TEXT:
            at -= 1
            proof = proof if adds_space else UNPROVEN
        for word in range(first_words[row], first_words[row + 1]):
            record, answer = word * WORD_FIELDS, word * ANSWER_FIELDS
            answers[answer + IDS_START], answers[answer + IDS_COUNT], answers[answer + PROOF] = 0, 0, proof
            if proof == UNPROVEN:
                continue
            if not words[record + IS_FIRST]:
                answers[answer + PROOF] = SPELLS_TEXT
                while at < places[word]:
                    at += piece_spans[2 * ids[token] + 1]
                    token += 1
                if at != places[word]:
                    return row
            answers[answer + IDS_START] = token
            while at < places[word] + words[record + SIZE]:
                at += piece_spans[2 * ids[token] + 1]
                token += 1
            if at != places[word] + words[record + SIZE]:
                return row
            answers[answer + IDS_COUNT] = token - answers[answer + IDS_START]
    return -1
