"""The loops over n-grams. They follow the rules of `tokenizer.kernels.compiled`."""

from shardsmith.duplicates.compiled.layout import (
    ANCHOR_BITS,
    BINS,
    COUNTS,
    TAG_BITS,
    UNION,
    UNSAMPLED,
)
from shardsmith.tokenizer.kernels.compiled.layout import Bytes, Longs
from shardsmith.tokenizer.kernels.compiled.primitives import inlined

# The golden ratio and a multiplier of SplitMix64, as signed numbers.
_STEP, _MULTIPLIER = -0x61C8864680B583EB, -0x40A7B892E31B1A47
_EMPTY_BIN = (1 << 63) - 1
_VALUE_BITS = 40
# The two low bits of an entry of the table say which of the two documents hold the n-gram.
_IN_MATCH, _IN_OWN, _IN_BOTH = 1, 2, 3


@inlined
def _scramble(value: int) -> int:
    value = (value ^ ((value >> 32) & 0xFFFFFFFF)) * _MULTIPLIER
    return value ^ ((value >> 32) & 0xFFFFFFFF)


def hash_ngrams(words: Longs, offsets: Longs, documents: int, n: int, ngrams: Longs, bounds: Longs) -> int:
    """Write a hash of each `n` words in a row, and the end of each document's to `bounds[1:]`. Return their number.

    A document of fewer words has one n-gram, of all of them, and a document without words has none.
    """
    leaving = 1
    for _ in range(n):
        leaving *= _STEP
    count = 0
    for document in range(documents):
        start, end = offsets[document], offsets[document + 1]
        if end > start:
            rolling = 0
            for at in range(start, min(start + n, end)):
                rolling = rolling * _STEP + words[at]
            ngrams[count] = _scramble(rolling)
            count += 1
            for at in range(start + n, end):
                rolling = rolling * _STEP + (words[at] - words[at - n] * leaving)
                ngrams[count] = _scramble(rolling)
                count += 1
        bounds[document + 1] = count
    return count


def sign_documents(ngrams: Longs, bounds: Longs, documents: int, signatures: Longs) -> int:
    """Write `BINS` MinHash values for each document that has an n-gram.

    Each n-gram goes to one bin, which keeps its lowest value. While a bin is empty, all n-grams are dealt again by
    another hash, with values that lose to those of earlier rounds. So a long document costs one step for each n-gram.
    """
    for document in range(documents):
        first = document * BINS
        for at in range(first, first + BINS):
            signatures[at] = _EMPTY_BIN
        round_number = 0
        is_unfinished = bounds[document + 1] > bounds[document]
        while is_unfinished:
            for at in range(bounds[document], bounds[document + 1]):
                hashed = _scramble(ngrams[at] + round_number * _STEP)
                value = round_number << _VALUE_BITS | (hashed >> 8) & ((1 << _VALUE_BITS) - 1)
                place = first + (hashed & (BINS - 1))
                signatures[place] = min(signatures[place], value)
            round_number += 1
            highest = 0
            for at in range(first, first + BINS):
                highest = max(highest, signatures[at])
            is_unfinished = highest == _EMPTY_BIN
    return 0


def list_anchors(ngrams: Longs, bounds: Longs, documents: int, tags: Longs, records: Longs) -> int:
    """Write a record for each anchor, and return their number. `records` has room for all n-grams."""
    count = 0
    for document in range(documents):
        tag = tags[document]
        for at in range(bounds[document], bounds[document + 1]):
            ngram = ngrams[at]
            records[count] = ngram >> TAG_BITS << TAG_BITS | tag
            count += (ngram & ANCHOR_BITS) == 0
    return count


@inlined
def _enter(table: Longs, size: int, ngram: int, flag: int) -> int:
    """Add a flag to an n-gram's entry in a table whose size is a power of two. Return the flags that it had."""
    slot = (ngram >> 8) & (size - 1)
    while table[slot] != 0 and (table[slot] ^ ngram) >> 2 != 0:
        slot = (slot + 1) & (size - 1)
    flags: int = table[slot] & _IN_BOTH
    table[slot] = ngram >> 2 << 2 | flags | flag
    return flags


@inlined
def _fill(table: Longs, ngrams: Longs, start: int, end: int, spare: int) -> tuple[int, int]:
    """Start a table with a match's n-grams and room for `spare` more. Return its size, and the n-grams in it."""
    size = 1
    while size < 2 * (end - start + spare):
        size *= 2
    for slot in range(size):
        table[slot] = 0
    distinct = 0
    for at in range(start, end):
        distinct += _enter(table, size, ngrams[at], _IN_MATCH) == 0
    return size, distinct


def compare_ngrams(
    own: Longs,
    own_bounds: Longs,
    matches: Longs,
    match_bounds: Longs,
    pairs: Longs,
    pair_count: int,
    table: Longs,
    kinds: Bytes,
    counts: Longs,
) -> int:
    """Count the distinct n-grams of pairs of documents. `counts` starts as zeros, and has `COUNTS` for each pair.

    `pairs` holds the number of an own document and of a match in turn. `table` has room for four times the n-grams of
    any pair. A shared n-gram counts as of the kind of the last shared anchor, and as `UNSAMPLED` before the first.
    """
    for pair in range(pair_count):
        start, end, match = own_bounds[pairs[2 * pair]], own_bounds[pairs[2 * pair] + 1], pairs[2 * pair + 1]
        size, union = _fill(table, matches, match_bounds[match], match_bounds[match + 1], end - start)
        kind = UNSAMPLED
        for at in range(start, end):
            flags = _enter(table, size, own[at], _IN_OWN)
            union += flags == 0
            if flags & _IN_MATCH:
                kind = kind if kinds[at] == UNSAMPLED else kinds[at]
                counts[pair * COUNTS + kind] += flags == _IN_MATCH
        counts[pair * COUNTS + UNION] = union
    return 0


def mark_new_words(
    own: Longs,
    own_bounds: Longs,
    matches: Longs,
    match_bounds: Longs,
    pairs: Longs,
    pair_count: int,
    table: Longs,
    marks: Bytes,
) -> int:
    """Mark each word of each pair's own document with 1 if the match has it next to neither of its neighbours.

    The n-grams are of two words. The other parameters are those of `compare_ngrams`.
    """
    count = 0
    for pair in range(pair_count):
        start, end, match = own_bounds[pairs[2 * pair]], own_bounds[pairs[2 * pair] + 1], pairs[2 * pair + 1]
        size, _ = _fill(table, matches, match_bounds[match], match_bounds[match + 1], end - start)
        was_lacking = True
        for at in range(start, end):
            is_lacking = (_enter(table, size, own[at], _IN_OWN) & _IN_MATCH) == 0
            marks[count] = was_lacking and is_lacking
            was_lacking = is_lacking
            count += 1
        marks[count] = was_lacking
        count += 1
    return count


LOOPS = (hash_ngrams, sign_documents, list_anchors, compare_ngrams, mark_new_words)
