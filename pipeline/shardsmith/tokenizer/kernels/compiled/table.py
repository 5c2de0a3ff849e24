"""The hash table from words to their ids. Any number of threads may read it while one thread adds to it.

An entry has four values, and never changes once its `head` is set:

- `head` and `tail` are the key. A word of up to 15 bytes is its own key: `tail` holds its last 8 bytes, and `head`
  holds the others and the size. A longer word has a hash as its `tail`, and its bytes are in `long_words`.
- The other two hold up to four ids, with their count in the top byte. If the last value is negative, the ids are in
  `long_ids` instead, and the two values hold the places, the count and the proof.
"""

import numpy as np

from shardsmith.tokenizer.kernels.compiled.layout import (
    ANSWER_FIELDS,
    ENTRY_FIELDS,
    FREE_BYTES,
    FREE_ENTRIES,
    FREE_IDS,
    IDS_COUNT,
    IDS_START,
    IS_FIRST,
    LONGEST_WORD,
    PROOF,
    SIZE,
    SPELLS_TEXT,
    START,
    WORD_FIELDS,
    Bytes,
    Ints,
    Longs,
)
from shardsmith.tokenizer.kernels.compiled.primitives import copy, inlined, load64, load_acquire, store64, store_release

SHORT_WORD = 15
# This bounds the time that words with the same hash can cost. A word that finds no place is not stored.
MOST_PROBES = 64
_HEAD, _TAIL, _VALUE, _LAST_VALUE = range(ENTRY_FIELDS)
_IS_LONG, _IS_FIRST = 32, 64
_INLINE_IDS = 4
_LOW_32, _LOW_56, _SIGN = (1 << 32) - 1, (1 << 56) - 1, -1 << 63
# For each size, the bytes that belong to the word among the 16 that end with it.
_TAIL_MASKS = np.array([-1 << 8 * (8 - min(size, 8)) if size else 0 for size in range(17)], np.int64)
_HEAD_MASKS = _TAIL_MASKS[np.clip(np.arange(17) - 8, 0, 7)]


@inlined
def mix(head: int, tail: int) -> int:
    """Return a hash of 32 bits."""
    mixed = np.uint64(tail) ^ np.uint64(head) * np.uint64(0x9E3779B97F4A7C15)
    mixed ^= mixed >> np.uint64(32)
    return int(np.int64(mixed * np.uint64(0xD6E8FEB86659FD93) >> np.uint64(32)))


@inlined
def _load_before(data: Bytes, stop: int) -> int:
    value = 0
    for at in range(max(stop - 8, 0), stop):
        value |= int(np.int64(data[at])) << 8 * (at - stop + 8)
    return value


@inlined
def short_key(data: Bytes, stop: int, size: int) -> tuple[int, int]:
    """Return the key of the word that ends at `stop`. For a long word, the result matches no entry."""
    size = min(size, SHORT_WORD + 1)
    if stop >= 16:
        head, tail = load64(data, stop - 16), load64(data, stop - 8)
    else:
        head, tail = _load_before(data, stop - 8), _load_before(data, stop)
    return head & _HEAD_MASKS[np.uint64(size)] | size, tail & _TAIL_MASKS[np.uint64(size)]


@inlined
def key_of(data: Bytes, start: int, size: int, is_first: int) -> tuple[int, int]:
    head, tail = short_key(data, start + size, size)
    if size > SHORT_WORD:
        head = size << 8 | _IS_LONG
        for at in range(start, start + min(size, LONGEST_WORD) - 8, 8):
            tail ^= mix(load64(data, at), tail) << (at - start & 24)
    return head | _IS_FIRST if is_first else head, tail


@inlined
def same_bytes(first: Bytes, first_start: int, second: Bytes, second_start: int, size: int) -> bool:
    different = 0
    if size < 8:
        for at in range(size):
            different |= first[first_start + at] ^ second[second_start + at]
    else:
        for step in range(0, size, 8):
            at = min(step, size - 8)
            different |= load64(first, first_start + at) ^ load64(second, second_start + at)
    return different == 0


@inlined
def first_entry(head: int, tail: int, slots: int) -> int:
    """Return the index in the table at which the search for a key begins."""
    return (mix(head, tail) & slots - 1) * ENTRY_FIELDS


@inlined
def find_entry(table: Longs, slots: int, long_words: Bytes, data: Bytes, start: int, size: int, is_first: int) -> int:
    """Return the index of a word's entry, or -1."""
    head, tail = key_of(data, start, size, is_first)
    entry = first_entry(head, tail, slots)
    for _ in range(MOST_PROBES):
        stored = load_acquire(table, entry + _HEAD)
        if stored == 0:
            break
        is_same_key = stored == head and table[entry + _TAIL] == tail
        if is_same_key and (
            size <= SHORT_WORD or same_bytes(data, start, long_words, table[entry + _VALUE] >> 32, size)
        ):
            return entry
        entry = entry + ENTRY_FIELDS & slots * ENTRY_FIELDS - 1
    return -1


@inlined
def is_inline_hit(table: Longs, entry: int, head: int, tail: int) -> bool:
    """Return whether this entry has this key, and holds its ids itself."""
    is_same_key = load_acquire(table, entry + _HEAD) == head and table[entry + _TAIL] == tail
    return bool(is_same_key and table[entry + _LAST_VALUE] >= 0)


@inlined
def write_inline_ids(table: Longs, entry: int, ids: Ints, at: int) -> int:
    """Always write four ids, and return how many of them count."""
    last = table[entry + _LAST_VALUE]
    store64(ids, at, table[entry + _VALUE])
    store64(ids, at + 2, last & _LOW_56)
    return int(last >> 56)


@inlined
def write_ids(table: Longs, long_ids: Ints, entry: int, ids: Ints, at: int) -> tuple[int, int]:
    """Write an entry's ids. Return their count and their proof."""
    last = table[entry + _LAST_VALUE]
    if last >= 0:
        return write_inline_ids(table, entry, ids, at), SPELLS_TEXT
    copy(ids, at, long_ids, table[entry + _VALUE] & _LOW_32, last & _LOW_32)
    return last & _LOW_32, last >> 32 & 0xFF


@inlined
def _find_free_entry(table: Longs, slots: int, head: int, tail: int) -> int:
    """Return -1 if there is no place, or if another thread has stored the key meanwhile."""
    entry = first_entry(head, tail, slots)
    for _ in range(MOST_PROBES):
        if table[entry + _HEAD] == 0:
            return entry
        if table[entry + _HEAD] == head and table[entry + _TAIL] == tail:
            break
        entry = entry + ENTRY_FIELDS & slots * ENTRY_FIELDS - 1
    return -1


def insert(
    table: Longs,
    slots: int,
    long_words: Bytes,
    long_ids: Ints,
    room: Longs,
    data: Bytes,
    words: Ints,
    word_count: int,
    answers: Ints,
    ids: Ints,
) -> int:
    """Store words with their answers. Return how many were dealt with, which is fewer once the table is full."""
    for word in range(word_count):
        record, answer = word * WORD_FIELDS, word * ANSWER_FIELDS
        start, size = words[record + START], words[record + SIZE]
        first_id, count, proof = answers[answer + IDS_START], answers[answer + IDS_COUNT], answers[answer + PROOF]
        if size > LONGEST_WORD:
            continue
        if room[FREE_ENTRIES] == 0 or room[FREE_BYTES] < size or room[FREE_IDS] < count:
            return word
        head, tail = key_of(data, start, size, words[record + IS_FIRST])
        entry = _find_free_entry(table, slots, head, tail)
        if entry < 0:
            continue
        room[FREE_ENTRIES] -= 1
        table[entry + _TAIL] = tail
        if size <= SHORT_WORD and count <= _INLINE_IDS and proof == SPELLS_TEXT:
            table[entry + _LAST_VALUE] = np.int64(count) << 56
            for at in range(count):
                table[entry + _VALUE + at // 2] |= np.int64(ids[first_id + at]) << 32 * (at % 2)
        else:
            if size > SHORT_WORD:
                room[FREE_BYTES] -= size
                copy(long_words, room[FREE_BYTES], data, start, size)
            room[FREE_IDS] -= count
            copy(long_ids, room[FREE_IDS], ids, first_id, count)
            table[entry + _VALUE] = room[FREE_BYTES] << 32 | room[FREE_IDS]
            table[entry + _LAST_VALUE] = _SIGN | np.int64(proof) << 32 | count
        store_release(table, entry + _HEAD, head)
    return word_count
