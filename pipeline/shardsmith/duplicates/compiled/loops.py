"""The loops over n-grams. They follow the rules of `tokenizer.kernels.compiled`."""

from shardsmith.duplicates.compiled.layout import (
    ANCHOR_BITS,
    BINS,
    COUNTS,
    LONGEST_RUN,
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


def compare_ngrams(
    own: Longs,
    own_bounds: Longs,
    kinds: Bytes,
    matches: Longs,
    match_bounds: Longs,
    pairs: Longs,
    pair_count: int,
    n: int,
    table: Longs,
    counts: Longs,
) -> int:
    """Count the distinct n-grams of pairs of documents. `counts` starts as zeros, and has `COUNTS` for each pair.

    `pairs` holds the number of an own document and of a match in turn. A shared n-gram counts as of the kind of the
    last shared anchor, and as `UNSAMPLED` before the first. `LONGEST_RUN` is the most own words in a row that lie in
    no shared n-gram. `table` has room for four times the n-grams of any pair.
    """
    for pair in range(pair_count):
        start, end = own_bounds[pairs[2 * pair]], own_bounds[pairs[2 * pair] + 1]
        match_start, match_end = match_bounds[pairs[2 * pair + 1]], match_bounds[pairs[2 * pair + 1] + 1]
        size = 1
        while size < 2 * (end - start + match_end - match_start):
            size *= 2
        for slot in range(size):
            table[slot] = 0
        union = 0
        for at in range(match_start, match_end):
            union += _enter(table, size, matches[at], _IN_MATCH) == 0
        first, kind = pair * COUNTS, UNSAMPLED
        # A run of k words is missing from k + n - 1 n-grams, and from n - 1 fewer at an edge of the document.
        run = longest = n - 1
        for at in range(start, end):
            flags = _enter(table, size, own[at], _IN_OWN)
            union += flags == 0
            if flags & _IN_MATCH:
                kind = kind if kinds[at] == UNSAMPLED else kinds[at]
                counts[first + kind] += flags == _IN_MATCH
                run = 0
            else:
                run += 1
                longest = max(longest, run)
        counts[first + UNION] = union
        counts[first + LONGEST_RUN] = max(longest, run + n - 1) - (n - 1)
    return 0


LOOPS = (hash_ngrams, sign_documents, list_anchors, compare_ngrams)
