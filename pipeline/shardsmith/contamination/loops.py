"""The compiled loops that index the items and scan documents. They follow the rules of `tokenizer.kernels.compiled`.

An entry of the index is one number: the hash of a window in its high bits, and the window's position in the items'
letters in its low bits. So sorting the entries brings equal windows together, in the order of their items.
"""

from shardsmith.contamination.layout import (
    DOCUMENT,
    DOCUMENT_START,
    ITEM,
    ITEM_START,
    LENGTH,
    RECENT_RUNS,
    REPEATED,
    RUN_FIELDS,
    STRIDE,
    WINDOW,
)
from shardsmith.tokenizer.kernels.compiled.layout import Bytes, Ints, Longs
from shardsmith.tokenizer.kernels.compiled.primitives import inlined, load64, prefetch

# 2**64 divided by the golden ratio, as a signed number.
_MULTIPLIER = -0x61C8864680B583EB
# The filters of a large benchmark do not fit the CPU's cache, so each is requested this many bytes before it is needed.
_AHEAD = 16 * STRIDE


@inlined
def _stir(value: int) -> int:
    product = value * _MULTIPLIER
    return product ^ (product >> 32 & 0xFFFFFFFF)


@inlined
def _hash_window(letters: Bytes, at: int) -> int:
    """Return a hash of 63 bits."""
    value = _stir(_stir(_stir(load64(letters, at)) ^ load64(letters, at + 8)) ^ load64(letters, at + 16))
    return value * _MULTIPLIER & 0x7FFFFFFFFFFFFFFF


@inlined
def _filter_bits(short_hash: int) -> int:
    """Return the three bits that a window sets in the Bloom filter of its bucket."""
    return 1 << (short_hash & 63) | 1 << (short_hash >> 6 & 63) | 1 << (short_hash >> 12 & 63)


@inlined
def _find_item(starts: Longs, items: int, position: int) -> int:
    low, high = 0, items
    while high - low > 1:
        middle = (low + high) >> 1
        if starts[middle] <= position:
            low = middle
        else:
            high = middle
    return low


def hash_windows(letters: Bytes, starts: Longs, items: int, position_bits: int, entries: Longs) -> int:
    """Write an entry for each window of each item, and return their number."""
    count = 0
    for item in range(items):
        for at in range(starts[item], starts[item + 1] - WINDOW):
            entries[count] = _hash_window(letters, at) >> position_bits << position_bits | at
            count += 1
    return count


def count_sharers(entries: Longs, count: int, position_bits: int, item_at: Ints, rows: Longs, sharers: Bytes) -> int:
    """For each window of the sorted entries that occurs more than once, write how many rows hold it."""
    mask = (1 << position_bits) - 1
    first = 0
    while first < count:
        stop = first + 1
        while stop < count and entries[stop] >> position_bits == entries[first] >> position_bits:
            stop += 1
        if stop - first > 1:
            holders = 1
            for entry in range(first + 1, stop):
                holders += rows[item_at[entries[entry] & mask]] != rows[item_at[entries[entry - 1] & mask]]
            for entry in range(first, stop):
                at = entries[entry] & mask
                is_repeat = entry > first and item_at[at] == item_at[entries[entry - 1] & mask]
                sharers[at] = REPEATED if is_repeat else min(holders, REPEATED - 1)
        first = stop
    return 0


def clear_shared(starts: Longs, items: int, sharers: Bytes, too_many: int, weights: Bytes) -> int:
    """Set the weight of each letter in a shared window to 0.

    Then mark `STRIDE` windows around each item's rarest as its own, so that a whole copy of any item can be found.
    """
    for item in range(items):
        first, stop = starts[item], starts[item + 1] - WINDOW
        rarest = cleared = first
        for at in range(first, stop):
            if sharers[at] < sharers[rarest]:
                rarest = at
            if sharers[at] >= too_many:
                for letter in range(max(at, cleared), at + WINDOW):
                    weights[letter] = 0
                cleared = at + WINDOW
        own = min(rarest, stop - STRIDE)
        for at in range(own, own + STRIDE):
            sharers[at] = 1
    return 0


def fill_buckets(
    entries: Longs,
    count: int,
    position_bits: int,
    sharers: Bytes,
    too_many: int,
    bucket_bits: int,
    filters: Longs,
    bucket_sizes: Ints,
) -> int:
    """Remove the entries of shared windows, enter the others in their buckets, and return how many are left."""
    kept = 0
    for number in range(count):
        entry = entries[number]
        if sharers[entry & (1 << position_bits) - 1] < too_many:
            bucket = entry >> 63 - bucket_bits
            filters[bucket] |= _filter_bits(entry >> position_bits)
            bucket_sizes[bucket] += 1
            entries[kept] = entry
            kept += 1
    return kept


@inlined
def _follow_run(text: Bytes, first: int, stop: int, at: int, letters: Bytes, shift: int) -> tuple[int, int]:
    """Return the start and the end of the whole characters around `text[at]` that equal those `shift` bytes on."""
    start = end = at
    while end < stop and text[end] == letters[end + shift]:
        end += 1
    while start > first and text[start - 1] == letters[start - 1 + shift]:
        start -= 1
    while end > start and letters[end + shift] & 0xC0 == 0x80:
        end -= 1
    while start < end and letters[start + shift] & 0xC0 == 0x80:
        start += 1
    return start, end


def find_runs(
    text: Bytes,
    bounds: Longs,
    documents: int,
    letters: Bytes,
    starts: Longs,
    items: int,
    shortest_runs: Longs,
    entries: Longs,
    position_bits: int,
    bucket_bits: int,
    filters: Longs,
    bucket_starts: Ints,
    recent: Longs,
    runs: Longs,
    room: int,
) -> int:
    """Write the runs that the documents have in common with items. Return their number, or -1 if room is short.

    A hash only says where to look: each run is compared byte by byte. `recent` holds `2 * RECENT_RUNS` zeros.
    A run may be written more than once.
    """
    count, last_window = 0, bounds[documents] - WINDOW
    for document in range(documents):
        first, stop = bounds[document], bounds[document + 1]
        for at in range(first, stop - WINDOW + 1, STRIDE):
            prefetch(filters, _hash_window(text, min(at + _AHEAD, last_window)) >> 63 - bucket_bits)
            value = _hash_window(text, at)
            bucket, wanted = value >> 63 - bucket_bits, _filter_bits(value >> position_bits)
            if filters[bucket] & wanted != wanted:
                continue
            for number in range(bucket_starts[bucket], bucket_starts[bucket + 1]):
                if entries[number] >> position_bits != value >> position_bits:
                    continue
                shift = (entries[number] & (1 << position_bits) - 1) - at
                slot = 2 * (shift & RECENT_RUNS - 1)
                if recent[slot] == shift and at + WINDOW <= recent[slot + 1]:
                    continue
                start, end = _follow_run(text, first, stop, at, letters, shift)
                recent[slot], recent[slot + 1] = shift, end
                item = _find_item(starts, items, at + shift)
                if end - start < shortest_runs[item]:
                    continue
                if count == room:
                    return -1
                run = count * RUN_FIELDS
                runs[run + DOCUMENT], runs[run + ITEM], runs[run + LENGTH] = document, item, end - start
                runs[run + DOCUMENT_START], runs[run + ITEM_START] = start - first, start + shift
                count += 1
    return count


LOOPS = (hash_windows, count_sharers, clear_shared, fill_buckets, find_runs)
