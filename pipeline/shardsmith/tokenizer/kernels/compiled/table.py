"""The hash table from words to their ids. Any number of threads may read it while one thread adds to it.

Entries lie in `entries` in the order in which they were added, so a table uses only as much memory as its words need.
A slot of `index` holds the number of an entry, and some bits of that entry's hash. An entry has four values, which
never change once a slot refers to them:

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
from shardsmith.tokenizer.kernels.compiled.primitives import (
    copy,
    inlined,
    load64,
    load_acquire,
    prefetch,
    store64,
    store_release,
)

SHORT_WORD = 15
# This bounds the time that words with the same hash can cost. A word that finds no place is not stored.
MOST_PROBES = 64
HEAD, TAIL, VALUE, LAST_VALUE = range(ENTRY_FIELDS)
_IS_LONG, _IS_FIRST = 32, 64
_INLINE_IDS = 4
_NUMBER_BITS = 22
_NUMBER_MASK = (1 << _NUMBER_BITS) - 1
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
    if stop >= 8:
        return load64(data, stop - 8)
    value = 0
    for at in range(stop):
        value |= int(np.int64(data[at])) << 8 * (at - stop + 8)
    return value


@inlined
def short_key(head: int, tail: int, size: int) -> tuple[int, int]:
    """Make a word's key from the 16 bytes that end with the word. For a long word, the result matches no entry."""
    size = min(size, SHORT_WORD + 1)
    return head & _HEAD_MASKS[np.uint64(size)] | size, tail & _TAIL_MASKS[np.uint64(size)]


@inlined
def key_of(data: Bytes, start: int, size: int, is_first: int) -> tuple[int, int]:
    head, tail = short_key(_load_before(data, start + size - 8), _load_before(data, start + size), size)
    if size > SHORT_WORD:
        head = size << 8 | _IS_LONG
        for at in range(start, start + min(size, LONGEST_WORD) - 8, 8):
            tail ^= mix(load64(data, at), tail) << (at - start & 24)
    return head | _IS_FIRST if is_first else head, tail


@inlined
def same_bytes(first: Bytes, first_start: int, second: Bytes, second_start: int, size: int) -> bool:
    while size > 8:
        if load64(first, first_start + size - 8) != load64(second, second_start + size - 8):
            return False
        size -= 8
    different = _load_before(first, first_start + size) ^ _load_before(second, second_start + size)
    return bool(different & _TAIL_MASKS[np.uint64(size)] == 0)


@inlined
def _tag_of(mixed: int) -> int:
    return mixed >> 23 << _NUMBER_BITS


@inlined
def find_slot(index: Ints, slots: int, mixed: int, probe: int) -> tuple[int, int]:
    """Search from the `probe`th slot of a hash on, for a slot that is free or has the same bits of the hash.

    Return how many slots were passed in all, and where the slot's entry starts. That place is -1 for a free slot.
    """
    while probe < MOST_PROBES:
        stored = load_acquire(index, mixed + probe & slots - 1)
        if stored == 0:
            break
        if stored & ~_NUMBER_MASK == _tag_of(mixed):
            return probe, ((stored & _NUMBER_MASK) - 1) * ENTRY_FIELDS
        probe += 1
    return probe, -1


@inlined
def find_entry(
    index: Ints, slots: int, entries: Longs, long_words: Bytes, head: int, tail: int, data: Bytes, start: int, size: int
) -> tuple[int, int]:
    """Return the same as `find_slot`, for the slot that has this very word or is free."""
    probe, entry = find_slot(index, slots, mix(head, tail), 0)
    while entry >= 0:
        is_same_key = entries[entry + HEAD] == head and entries[entry + TAIL] == tail
        if is_same_key and (
            size <= SHORT_WORD or same_bytes(data, start, long_words, entries[entry + VALUE] >> 32, size)
        ):
            break
        probe, entry = find_slot(index, slots, mix(head, tail), probe + 1)
    return probe, entry


@inlined
def write_inline_ids(value: int, last_value: int, ids: Ints, at: int) -> int:
    """Always write four ids, and return how many of them count."""
    store64(ids, at, value)
    store64(ids, at + 2, last_value & _LOW_56)
    return last_value >> 56


@inlined
def write_long_ids(value: int, last_value: int, long_ids: Ints, ids: Ints, at: int) -> tuple[int, int]:
    """Write the ids of an entry that does not hold them itself. Return their count and their proof."""
    copy(ids, at, long_ids, value & _LOW_32, last_value & _LOW_32)
    return last_value & _LOW_32, last_value >> 32 & 0xFF


def insert(
    index: Ints,
    slots: int,
    entries: Longs,
    long_words: Bytes,
    long_ids: Ints,
    room: Longs,
    data: Bytes,
    words: Ints,
    word_count: int,
    answers: Ints,
    ids: Ints,
) -> int:
    """Store words with their answers. Return how many were dealt with, which is fewer once the table is full.

    `slots` is a power of two of at most 2**22, and there are fewer entries than slots.
    """
    for record in range(0, word_count * WORD_FIELDS, WORD_FIELDS):
        head, tail = key_of(data, words[record + START], words[record + SIZE], words[record + IS_FIRST])
        prefetch(index, mix(head, tail) & slots - 1)
    for word in range(word_count):
        record, answer = word * WORD_FIELDS, word * ANSWER_FIELDS
        start, size = words[record + START], words[record + SIZE]
        first_id, count, proof = answers[answer + IDS_START], answers[answer + IDS_COUNT], answers[answer + PROOF]
        if size > LONGEST_WORD:
            continue
        if room[FREE_ENTRIES] == 0 or room[FREE_BYTES] < size or room[FREE_IDS] < count:
            return word
        head, tail = key_of(data, start, size, words[record + IS_FIRST])
        probe, entry = find_entry(index, slots, entries, long_words, head, tail, data, start, size)
        # Another thread may have stored the word meanwhile.
        if entry >= 0 or probe == MOST_PROBES:
            continue
        room[FREE_ENTRIES] -= 1
        entry = room[FREE_ENTRIES] * ENTRY_FIELDS
        entries[entry + HEAD], entries[entry + TAIL] = head, tail
        if size <= SHORT_WORD and count <= _INLINE_IDS and proof == SPELLS_TEXT:
            entries[entry + VALUE], entries[entry + LAST_VALUE] = 0, np.int64(count) << 56
            for at in range(count):
                entries[entry + VALUE + at // 2] |= np.int64(ids[first_id + at]) << 32 * (at % 2)
        else:
            if size > SHORT_WORD:
                room[FREE_BYTES] -= size
                copy(long_words, room[FREE_BYTES], data, start, size)
            room[FREE_IDS] -= count
            copy(long_ids, room[FREE_IDS], ids, first_id, count)
            entries[entry + VALUE] = room[FREE_BYTES] << 32 | room[FREE_IDS]
            entries[entry + LAST_VALUE] = _SIGN | np.int64(proof) << 32 | count
        mixed = mix(head, tail)
        store_release(index, mixed + probe & slots - 1, _tag_of(mixed) | room[FREE_ENTRIES] + 1)
    return word_count
