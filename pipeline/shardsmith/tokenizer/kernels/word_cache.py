"""Encode texts by cutting them into words and looking each word up. The library encodes only the words that are new.

A word's ids are proven to spell the word when they are stored, and a lookup compares the word with the text. So the
ids of a document are known to spell it, and need no round trip.
"""

import random
import threading
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardsmith.core.batch import Flags, Ids, Offsets, as_binary, as_texts, raw_bytes
from shardsmith.tokenizer.kernels.compiled.layout import (
    ANSWER_FIELDS,
    BYTES_BEFORE,
    IDS_BEFORE,
    IDS_COUNT,
    IDS_START,
    MISSES_BEFORE,
    PADDING,
    PROOF,
    RECENT_BITS,
    SIZE,
    SPAN_FIELDS,
    UNPROVEN,
    WINDOW,
    WORD_FIELDS,
    Bytes,
    Ints,
)
from shardsmith.tokenizer.kernels.cut_rule import CutRule
from shardsmith.tokenizer.kernels.native import Loops, stop_on_difference
from shardsmith.tokenizer.kernels.symbols import first_symbols
from shardsmith.tokenizer.kernels.word_table import WordTable, allocate_entries
from shardsmith.tokenizer.vocabulary import Vocabulary

Library = Callable[[pa.Array], tuple[Ids, Offsets]]
"""Encodes a column of texts without the cache."""

MOST_BYTES = 1 << 28
"""The loops count in 32 bits, so the library encodes a larger batch."""
_ROW_BYTES = 8192
_SAMPLE_BYTES, _MOST_SAMPLE_SPANS = 4096, 32
# Each thread keeps its buffers for batches of up to this size, because fresh memory costs a page fault for each page.
_KEPT_BYTES = 8 << 20


class Encoded(NamedTuple):
    """The ids of some texts, with what has been proven of them."""

    ids: Ids
    offsets: Offsets
    proofs: Bytes
    """For each text: `SPELLS_TEXT`, `SPELLS_SPACE_AND_TEXT` or `UNPROVEN`."""


def concatenate(first: Encoded, second: Encoded) -> Encoded:
    offsets = np.concatenate([first.offsets, second.offsets[1:] + len(first.ids)])
    return Encoded(np.concatenate([first.ids, second.ids]), offsets, np.concatenate([first.proofs, second.proofs]))


class _Buffers:
    """What `look_up` writes to, for a batch whose bytes and documents add up to `size`."""

    def __init__(self, size: int) -> None:
        self.symbols, self.flags, self.marks = np.empty((3, WINDOW + PADDING), np.uint8)
        self.cuts, self.pending = np.empty((2, WINDOW + PADDING), np.uint16)
        self.keys, self.values = np.empty((2, 2 * (WINDOW + PADDING)), np.int64)
        self.recent = allocate_entries(1 << RECENT_BITS)
        self.recent.fill(0)
        self.ids = np.empty(size + PADDING, np.int32)
        self.misses = np.empty((size, WORD_FIELDS), np.int32)


class WordCache:
    """Gives the library's ids for a tokenizer that has a cut rule. Any number of threads may use it at once."""

    def __init__(
        self, library: Library, rule: CutRule, vocabulary: Vocabulary, far_ids: list[int], loops: Loops
    ) -> None:
        """`far_ids` are the ids of the rule's far-reaching tokens."""
        self._library, self._rule, self._loops = library, rule, loops
        self._pieces = vocabulary.pieces
        self._piece_spans = np.column_stack([vocabulary.starts[:-1], vocabulary.sizes]).astype(np.int32)
        # An id of no size is never proven, so the library encodes any document that has one.
        self._piece_spans[far_ids] = 0
        self._table = WordTable(loops)
        self._local = threading.local()

    def encode(self, texts: pa.Array) -> tuple[Encoded, int]:
        """Encode a column of large strings that has no nulls, and at most `MOST_BYTES` bytes.

        Also return how many bytes the library had to encode.
        """
        data, bounds = raw_bytes(texts)
        rule, own = self._rule, self._buffers(len(data) + len(texts))
        spans = np.empty((len(texts) + len(data) // WINDOW + 1, SPAN_FIELDS), np.int32)
        first_spans, proofs = np.empty(len(bounds), np.int64), np.zeros(len(texts), np.uint8)
        span_count = self._loops["look_up"](
            *(data, bounds, len(texts), rule.classes, rule.pairs, rule.adds_space, *self._table.arrays),
            *(own.symbols, own.flags, own.marks, own.cuts, own.pending, own.keys, own.values, own.recent),
            *(own.ids, own.misses, spans, first_spans, proofs),
        )
        spans = spans[: span_count + 1]
        misses = own.misses[: spans[-1, MISSES_BEFORE]]

        words, distinct_of = self._find_distinct(data, misses)
        answers, answer_ids, library_bytes = self._learn(data, words)
        ids = np.empty(spans[-1, IDS_BEFORE] + answers[:, IDS_COUNT].take(distinct_of).sum(), np.int32)
        self._loops["splice"](own.ids, misses, distinct_of, answers, answer_ids, spans, span_count, proofs, ids)

        is_unproven = proofs >= UNPROVEN
        self._check_sample(texts, ids, spans, first_spans, is_unproven)
        offsets = spans[first_spans, IDS_BEFORE].astype(np.int64)
        if not is_unproven.any():
            return Encoded(ids, offsets, proofs), library_bytes
        unproven = texts.filter(is_unproven)
        rows = pc.replace_with_mask(as_binary(ids, offsets), is_unproven, as_binary(*self._library(unproven)))
        id_bytes, byte_offsets = raw_bytes(rows)
        library_bytes += len(raw_bytes(unproven)[0])
        return Encoded(id_bytes.view(np.int32), byte_offsets // 4, np.minimum(proofs, UNPROVEN)), library_bytes

    def _buffers(self, size: int) -> _Buffers:
        if size > _KEPT_BYTES:
            return _Buffers(size)
        if not hasattr(self._local, "buffers"):
            self._local.buffers = _Buffers(_KEPT_BYTES)
        buffers: _Buffers = self._local.buffers
        return buffers

    def _find_distinct(self, data: Bytes, misses: Ints) -> tuple[Ints, Ints]:
        """Return the different words among the misses, and for each miss the number of its word."""
        seen = np.zeros(2 << len(misses).bit_length(), np.int32)
        words, distinct_of = np.empty_like(misses), np.empty(len(misses), np.int32)
        count = self._loops["find_distinct"](data, misses, len(misses), seen, len(seen), words, distinct_of)
        return words[:count], distinct_of

    def _learn(self, data: Bytes, words: Ints) -> tuple[Ints, Ids, int]:
        """Get the words' ids from the library, and store them. Return the answers, their ids, and the bytes sent."""
        answers, ids, sent = self._ask_library(data, words, _ROW_BYTES)
        # One word that the tokenizer changes fails the proof of its whole row, so those words are tried one by one.
        failed = np.flatnonzero(answers[:, PROOF] == UNPROVEN)
        if len(failed):
            again, more_ids, more_sent = self._ask_library(data, words[failed], 0)
            again[:, IDS_START] += len(ids)
            answers[failed] = again
            ids, sent = np.concatenate([ids, more_ids]), sent + more_sent
        self._table.add(data, words, answers, ids)
        return answers, ids, sent

    def _ask_library(self, data: Bytes, words: Ints, row_bytes: int) -> tuple[Ints, Ids, int]:
        rule, count = self._rule, len(words)
        text, places = np.empty(words[:, SIZE].sum() + 3 * count, np.uint8), np.empty(count, np.int32)
        row_bounds, first_words = np.empty(count + 1, np.int64), np.empty(count + 1, np.int32)
        rows = self._loops["join_words"](
            *(data, words, count, row_bytes, rule.classes, rule.pairs, rule.adds_space),
            *(rule.guards_before, rule.guards_after, text, row_bounds, first_words, places),
        )
        ids, id_bounds = self._library(as_texts(text, row_bounds[: rows + 1]))
        answers = np.empty((count, ANSWER_FIELDS), np.int32)
        wrong_row = self._loops["prove_words"](
            *(text, row_bounds, first_words, rows, words, places, rule.adds_space, ids, id_bounds),
            *(self._pieces, self._piece_spans, len(self._piece_spans), answers),
        )
        if wrong_row >= 0:
            stop_on_difference("The word cache", text[row_bounds[wrong_row] : row_bounds[wrong_row + 1]].tobytes())
        return answers, ids, int(row_bounds[rows])

    def _check_sample(self, texts: pa.Array, ids: Ids, spans: Ints, first_spans: Offsets, is_unproven: Flags) -> None:
        """Compare the ids of some spans with those that the library gives for the same text."""
        data, span_count = raw_bytes(texts)[0], len(spans) - 1
        # Short documents are a span each, so more of them make up the same amount of text.
        wanted = min(_SAMPLE_BYTES * span_count // max(len(data), 1) + 1, _MOST_SAMPLE_SPANS, span_count)
        chosen = np.array(random.Random(len(data)).sample(range(span_count), wanted), np.int64)
        documents = first_spans.searchsorted(chosen, "right") - 1
        samples, results = [], []
        for span, document in zip(chosen.tolist(), documents.tolist(), strict=True):
            if is_unproven[document]:
                continue
            text = data[spans[span, BYTES_BEFORE] : spans[span + 1, BYTES_BEFORE]].tobytes()
            if self._rule.adds_space and span != first_spans[document]:
                symbol = first_symbols(text[:4].decode(errors="replace"), self._rule.classes)[0]
                text = bytes([self._rule.guards_before[symbol]]) + text
            samples.append(text)
            results.append((document, ids[spans[span, IDS_BEFORE] : spans[span + 1, IDS_BEFORE]]))
        expected, offsets = self._library(pa.array(samples, pa.large_binary()).view(pa.large_string()))
        for row, (document, result) in enumerate(results):
            # Both spell the same text, so only the ids of a guard can come before the span's.
            if np.array_equal(expected[offsets[row] : offsets[row + 1]][-len(result) :], result):
                continue
            # A guard that the tokenizer drops, or matches as an added token, moves the space onto the span.
            # So where guards are used, the whole document decides.
            start, stop = spans[first_spans[document : document + 2], IDS_BEFORE]
            whole = texts[document : document + 1]
            if not (self._rule.adds_space and np.array_equal(self._library(whole)[0], ids[start:stop])):
                stop_on_difference("The word cache", samples[row])
