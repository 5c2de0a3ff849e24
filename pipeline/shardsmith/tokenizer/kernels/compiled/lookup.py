"""The two passes over a batch: write the ids of the words that the table has, then add the ids of the others."""

import numpy as np

from shardsmith.tokenizer.kernels.compiled.layout import (
    ANSWER_FIELDS,
    BYTES_BEFORE,
    DOCUMENT,
    ENTRY_FIELDS,
    IDS_BEFORE,
    IDS_COUNT,
    IDS_START,
    IS_FIRST,
    MISSES_BEFORE,
    PADDING,
    POSITION,
    PROOF,
    RECENT_BITS,
    SIZE,
    SPAN_FIELDS,
    START,
    WINDOW,
    WORD_FIELDS,
    Bytes,
    Ints,
    Longs,
    Shorts,
)
from shardsmith.tokenizer.kernels.compiled.primitives import copy, inlined, load64, prefetch
from shardsmith.tokenizer.kernels.compiled.scanning import list_marked, mark_cuts
from shardsmith.tokenizer.kernels.compiled.table import (
    HEAD,
    LAST_VALUE,
    TAIL,
    VALUE,
    find_entry,
    find_slot,
    key_of,
    mix,
    short_key,
    write_inline_ids,
    write_long_ids,
)

# No entry has this as its last value.
_MISSING = -1


@inlined
def _recent_entry(head: int, tail: int) -> int:
    mixed = np.uint64(head ^ tail) * np.uint64(0x9E3779B97F4A7C15)
    return int(np.int64(mixed >> np.uint64(64 - RECENT_BITS))) * ENTRY_FIELDS


@inlined
def _read_recent(text: Bytes, start: int, cuts: Shorts, count: int, recent: Longs, values: Longs, marks: Bytes) -> None:
    """Copy each word's two values from `recent`, and mark the words whose entry is not there.

    `text` holds the window after `PADDING` other bytes. The first word begins at `start`, which may be before it.
    """
    for word in range(count):
        stop = int(np.int64(cuts[word]))
        head, tail = short_key(load64(text, stop), load64(text, stop + 8), stop - start)
        # The key waits in the place of its values while its entry is loaded.
        values[2 * word], values[2 * word + 1] = head, tail
        prefetch(recent, _recent_entry(head, tail))
        start = stop
    for word in range(count):
        head, tail = values[2 * word], values[2 * word + 1]
        entry = _recent_entry(head, tail)
        marks[word] = (recent[entry + HEAD] ^ head | recent[entry + TAIL] ^ tail) != 0
        copy(values, 2 * word, recent, entry + VALUE, 2)


@inlined
def _write_inline_words(values: Longs, word: int, ids: Ints, id_count: int) -> tuple[int, int]:
    """Write the ids of words up to the first whose values are no ids. Return that word, and the new count of ids."""
    while values[2 * word + 1] >= 0:
        id_count += write_inline_ids(values[2 * word], values[2 * word + 1], ids, id_count)
        word += 1
    return word, id_count


@inlined
def _bounds_of(word: int, start: int, window: int, cuts: Shorts) -> tuple[int, int]:
    """Return where a word of this window starts, and its size."""
    if word:
        start = window + cuts[word - 1]
    return start, window + cuts[word] - start


@inlined
def _start_span(spans: Ints, span: int, bytes_before: int, ids_before: int, misses_before: int) -> None:
    spans[span * SPAN_FIELDS + BYTES_BEFORE] = bytes_before
    spans[span * SPAN_FIELDS + IDS_BEFORE] = ids_before
    spans[span * SPAN_FIELDS + MISSES_BEFORE] = misses_before


def look_up(
    data: Bytes,
    bounds: Longs,
    documents: int,
    classes: Bytes,
    pairs: Bytes,
    adds_space: int,
    index: Ints,
    slots: int,
    entries: Longs,
    long_words: Bytes,
    long_ids: Ints,
    symbols: Bytes,
    flags: Bytes,
    marks: Bytes,
    cuts: Shorts,
    pending: Shorts,
    keys: Longs,
    values: Longs,
    recent: Longs,
    ids: Ints,
    misses: Ints,
    spans: Ints,
    first_spans: Longs,
    proofs: Bytes,
) -> int:
    """Cut documents into words. Write the ids of known words to `ids`, and list the others in `misses`.

    Return the number of spans. One more record follows them, which has the totals. The caller provides:

    - `WINDOW + PADDING` items in each array from `symbols` to `pending`, and twice as many in `keys` and `values`.
    - `2**RECENT_BITS` entries in `recent`, which are zeros or are left from an earlier call with this tokenizer.
    - An id for each byte and each document, and `PADDING` more. A record in `misses` for each byte.
    - A record in `spans` for each document and each `WINDOW` of bytes, and one more.
    - An item in `first_spans` for each bound, and a zero in `proofs` for each document.
    """
    id_count = miss_count = span_count = 0
    for document in range(documents):
        begin, end = bounds[document], bounds[document + 1]
        first_spans[document] = span_count
        # The next word begins at `start`. That is before the window only if the last window had no cut.
        start = window = next_span = begin
        while start < end:
            if start >= next_span:
                _start_span(spans, span_count, start, id_count, miss_count)
                span_count += 1
                next_span = start + WINDOW
            size = min(WINDOW, end - window)
            mark_cuts(data, window, size, classes, pairs, symbols, flags, marks)
            count = list_marked(marks, size, cuts)
            if window + size == end:
                cuts[count] = size
                count += 1
            if count == 0:
                window += size
                continue
            copy(symbols, PADDING, data, window, size)
            _read_recent(symbols, start - window, cuts, count, recent, values, marks)
            starts_text = adds_space and start == begin
            if starts_text:
                # A first word has another key than the one that was just tried.
                marks[0] = 1
            pending_count = list_marked(marks, count, pending)

            # Each loop requests the memory that the next one reads, so that the waits overlap.
            for item in range(pending_count):
                word_start, word_size = _bounds_of(pending[item], start, window, cuts)
                head, tail = key_of(data, word_start, word_size, starts_text and pending[item] == 0)
                keys[2 * item], keys[2 * item + 1] = head, tail
                prefetch(index, mix(head, tail) & slots - 1)
            for item in range(pending_count):
                entry = find_slot(index, slots, mix(keys[2 * item], keys[2 * item + 1]), 0)[1]
                prefetch(entries, max(entry, 0))
            for item in range(pending_count):
                word, head, tail = pending[item], keys[2 * item], keys[2 * item + 1]
                word_start, word_size = _bounds_of(word, start, window, cuts)
                entry = find_entry(index, slots, entries, long_words, head, tail, data, word_start, word_size)[1]
                if entry < 0:
                    values[2 * word + 1] = _MISSING
                    continue
                copy(values, 2 * word, entries, entry + VALUE, 2)
                if entries[entry + LAST_VALUE] >= 0:
                    copy(recent, _recent_entry(head, tail), entries, entry, ENTRY_FIELDS)

            values[2 * count + 1] = _MISSING
            word, id_count = _write_inline_words(values, 0, ids, id_count)
            while word < count:
                value, last_value = values[2 * word], values[2 * word + 1]
                if last_value != _MISSING:
                    written, proof = write_long_ids(value, last_value, long_ids, ids, id_count)
                    id_count += written
                    proofs[document] |= proof
                else:
                    record = miss_count * WORD_FIELDS
                    misses[record + START], misses[record + SIZE] = _bounds_of(word, start, window, cuts)
                    misses[record + IS_FIRST] = starts_text and word == 0
                    misses[record + DOCUMENT], misses[record + POSITION] = document, id_count
                    miss_count += 1
                word, id_count = _write_inline_words(values, word + 1, ids, id_count)
            start = window = window + cuts[count - 1]
    first_spans[documents] = span_count
    _start_span(spans, span_count, bounds[documents], id_count, miss_count)
    return span_count


def splice(
    known_ids: Ints,
    misses: Ints,
    distinct_of: Ints,
    answers: Ints,
    answer_ids: Ints,
    spans: Ints,
    span_count: int,
    proofs: Bytes,
    ids: Ints,
) -> int:
    """Merge the ids from `look_up` with the answers for its misses, and update `spans` and `proofs` to match.

    `distinct_of` gives the number of each miss's answer. `ids` must have room for all ids. Return their count.
    """
    copied = written = miss = 0
    for span in range(0, (span_count + 1) * SPAN_FIELDS, SPAN_FIELDS):
        while miss < spans[span + MISSES_BEFORE]:
            record, answer = miss * WORD_FIELDS, distinct_of[miss] * ANSWER_FIELDS
            between = misses[record + POSITION] - copied
            copy(ids, written, known_ids, copied, between)
            copy(ids, written + between, answer_ids, answers[answer + IDS_START], answers[answer + IDS_COUNT])
            copied += between
            written += between + answers[answer + IDS_COUNT]
            proofs[misses[record + DOCUMENT]] |= answers[answer + PROOF]
            miss += 1
        rest = spans[span + IDS_BEFORE] - copied
        copy(ids, written, known_ids, copied, rest)
        copied += rest
        written += rest
        spans[span + IDS_BEFORE] = written
    return written
