"""The two passes over a batch: write the ids of the words that the table has, then add the ids of the others."""

from shardsmith.tokenizer.kernels.compiled.layout import (
    ANSWER_FIELDS,
    BYTES_BEFORE,
    DOCUMENT,
    IDS_BEFORE,
    IDS_COUNT,
    IDS_START,
    IS_FIRST,
    MISSES_BEFORE,
    POSITION,
    PROOF,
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
from shardsmith.tokenizer.kernels.compiled.primitives import copy, inlined, prefetch
from shardsmith.tokenizer.kernels.compiled.scanning import find_cuts
from shardsmith.tokenizer.kernels.compiled.table import (
    find_entry,
    first_entry,
    is_inline_hit,
    short_key,
    write_ids,
    write_inline_ids,
)


@inlined
def _prefetch_words(
    data: Bytes, start: int, window: int, cuts: Shorts, count: int, table: Longs, slots: int, keys: Longs
) -> None:
    """Compute each word's key and start to load its entry, so that the waits for memory overlap."""
    for word in range(count):
        stop = window + cuts[word]
        head, tail = short_key(data, stop, stop - start)
        entry = first_entry(head, tail, slots)
        prefetch(table, entry)
        keys[3 * word], keys[3 * word + 1], keys[3 * word + 2] = entry, head, tail
        start = stop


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
    table: Longs,
    slots: int,
    long_words: Bytes,
    long_ids: Ints,
    symbols: Bytes,
    flags: Bytes,
    cuts: Shorts,
    keys: Longs,
    ids: Ints,
    misses: Ints,
    spans: Ints,
    first_spans: Longs,
    proofs: Bytes,
) -> int:
    """Cut documents into words. Write the ids of known words to `ids`, and list the others in `misses`.

    Return the number of spans. One more record follows them, which has the totals. The caller provides:

    - `WINDOW + PADDING` items in `symbols`, `flags` and `cuts`, and three times as many in `keys`.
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
            count = find_cuts(data, window, size, classes, pairs, symbols, flags, cuts)
            if window + size == end:
                cuts[count] = size
                count += 1
            if count == 0:
                window += size
                continue
            _prefetch_words(data, start, window, cuts, count, table, slots, keys)
            if adds_space and start == begin:
                # A first word has another key, so the search below must not find this one.
                keys[1] = -1
            for word in range(count):
                entry = keys[3 * word]
                if is_inline_hit(table, entry, keys[3 * word + 1], keys[3 * word + 2]):
                    id_count += write_inline_ids(table, entry, ids, id_count)
                    continue
                word_start = window + cuts[word - 1] if word else start
                word_size = window + cuts[word] - word_start
                is_first = adds_space and word_start == begin
                entry = find_entry(table, slots, long_words, data, word_start, word_size, is_first)
                if entry >= 0:
                    written, proof = write_ids(table, long_ids, entry, ids, id_count)
                    id_count += written
                    proofs[document] |= proof
                else:
                    record = miss_count * WORD_FIELDS
                    misses[record + START], misses[record + SIZE] = word_start, word_size
                    misses[record + IS_FIRST] = is_first
                    misses[record + DOCUMENT], misses[record + POSITION] = document, id_count
                    miss_count += 1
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
