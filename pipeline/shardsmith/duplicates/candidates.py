"""The first stages: give each document its keys, then pair it with earlier documents that share a key.

A document's *number* is that of its first sequence, counted through all outputs in the order of the inputs.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from shardsmith.core.batch import Batch, Flags, Offsets
from shardsmith.core.columns import ENDS, STARTS
from shardsmith.duplicates import boilerplate, minhash
from shardsmith.duplicates.content import Speller
from shardsmith.duplicates.grouping import group_by_size
from shardsmith.executors.task import Task, Worker
from shardsmith.scanning.corpus import ScanUnit, read_documents
from shardsmith.shuffle.exchange import SPILL_BYTES, Exchange, Share, encode_segments
from shardsmith.words.folding import Style

KEY_WIDTH = 3
"""A key's record holds the key, the document's number and the hash of its content. That hash is also a key."""
CANDIDATE_WIDTH = 3
"""A candidate's record holds a document's number, that of an earlier *match*, and the match's place in their key."""
PAIR_WIDTH = 2
"""A pair's record holds the number of a match, and that of the document to compare with it."""
_MATCHES_PER_KEY = 8
"""A document is paired only with the first few that have its key, so that a large cluster takes linear time."""
_FURTHER_MATCHES = 5
# So many documents are signed at a time, since a signature is larger than a short document.
_SIGNED_DOCUMENTS = 4096
_SHORTEST_FRAGMENT = 64
_COLUMNS = pa.schema({"sequence": pa.int64(), STARTS: pa.bool_(), ENDS: pa.bool_()})


@dataclass(frozen=True)
class HashTask(Task[ScanUnit, pa.RecordBatch]):
    """Sends the keys of a unit's documents. For near copies it also sends their anchors."""

    spellers: list[Speller]
    first_numbers: Offsets
    """For each output, the number of its first sequence."""
    band_rows: int | None
    """None if only exact copies are wanted."""
    keys: Exchange
    anchors: Exchange

    def process(self, unit: ScanUnit, worker: Worker) -> pa.RecordBatch:
        batches = (
            batch.slice(start, _SIGNED_DOCUMENTS)
            for batch in map(_without_scraps, read_documents(unit, worker, _COLUMNS))
            for start in range(0, len(batch), _SIGNED_DOCUMENTS)
        )
        hashed = worker.map(lambda batch: self._hash(batch, unit.output), batches)
        sent_keys, sent_anchors = [], []
        for part, group in enumerate(group_by_size(hashed, lambda each: each[0].nbytes + each[1].nbytes, SPILL_BYTES)):
            keys, anchors = map(np.concatenate, zip(*group, strict=True))
            sent_keys.append(self.keys.send_records(unit.number, part, keys))
            sent_anchors.append(self.anchors.send_records(unit.number, part, anchors[:, None]))
        return encode_segments(keys=sent_keys, anchors=sent_anchors)

    def _hash(self, documents: Batch, output: int) -> tuple[Offsets, Offsets]:
        speller = self.spellers[output]
        numbers = documents.rows["sequence"].to_numpy() + self.first_numbers[output]
        hashes = speller.spell(documents).hash()
        exact = np.column_stack([hashes, numbers, hashes])
        if self.band_rows is None:
            return exact, np.empty(0, np.int64)
        ngrams = speller.decoder.hash_ngrams(documents, Style.WORDS)
        signatures, has_words = minhash.sign(ngrams), np.diff(ngrams.bounds) > 0
        bands = minhash.hash_bands(signatures[has_words], self.band_rows)
        near = np.repeat(exact[has_words], bands.shape[1], axis=0)
        near[:, 0] = bands.ravel()
        return np.concatenate([exact, near]), boilerplate.list_anchors(ngrams, signatures, hashes)


@dataclass(frozen=True)
class PairTask(Task[Share, pa.RecordBatch]):
    """Pairs the documents that share a key of one window, and sends each pair to the unit of its later document."""

    keys: Exchange
    candidates: Exchange

    def process(self, unit: Share, worker: Worker) -> pa.RecordBatch:
        found = _pair_documents(self.keys.receive_records(unit.segments, KEY_WIDTH))
        groups = group_by_size(found, lambda each: each.nbytes, SPILL_BYTES)
        sent = [
            self.candidates.send_records(unit.number, part, np.concatenate(each)) for part, each in enumerate(groups)
        ]
        worker.advance(unit.size, 0)
        return encode_segments(candidates=sent)


@dataclass(frozen=True)
class ChooseTask(Task[Share, pa.RecordBatch]):
    """Chooses the few matches that each document of one unit is compared with, and sends each pair to its match."""

    candidates: Exchange
    pairs: Exchange

    def process(self, unit: Share, worker: Worker) -> pa.RecordBatch:
        chosen = np.empty((0, CANDIDATE_WIDTH), np.int64)
        for segments in unit.portions():
            chosen = _choose(np.concatenate([chosen, self.candidates.receive_records(segments, CANDIDATE_WIDTH)]))
        worker.advance(unit.size, 0)
        return encode_segments(pairs=[self.pairs.send_records(unit.number, 0, chosen[:, [1, 0]])])


def _pair_documents(records: Offsets) -> Iterator[Offsets]:
    """Yield the records of candidates, given those of keys."""
    keys, numbers, hashes = _sort_shared(records).T
    is_first = _starts_run(keys)
    buckets = is_first.cumsum() - 1
    # An exact copy takes no place among a key's matches, and gets just the matches that its original gets.
    by_content = np.lexsort([hashes, buckets])
    is_original = _starts_run(buckets[by_content]) | _starts_run(hashes[by_content])
    originals = np.empty(len(keys), np.int64)
    originals[by_content] = by_content[is_original][is_original.cumsum() - 1]
    matches = np.sort(by_content[is_original])
    first_match = matches.searchsorted(np.flatnonzero(is_first))[buckets]
    earlier_matches = matches.searchsorted(originals) - first_match
    copies = np.flatnonzero((keys == hashes) & (originals != np.arange(len(keys))))
    yield np.column_stack([numbers[copies], numbers[originals[copies]], np.zeros_like(copies)])
    for place in range(_MATCHES_PER_KEY):
        later = np.flatnonzero(earlier_matches > place)
        yield np.column_stack(
            [numbers[later], numbers[matches[first_match[later] + place]], np.full_like(later, place)]
        )


def _choose(candidates: Offsets) -> Offsets:
    """For each document, keep the matches that are the first of some key, and a few others that come soonest."""
    # Numbering the documents anew lets a whole record fit in one integer, which sorts many times faster.
    (laters, later), (matches, match) = (np.unique(candidates[:, column], return_inverse=True) for column in (0, 1))
    packed = np.sort((later * len(matches) + match) * _MATCHES_PER_KEY + candidates[:, 2])
    pair, place = np.divmod(packed[_starts_run(packed // _MATCHES_PER_KEY)], _MATCHES_PER_KEY)
    later, match = np.divmod(pair, len(matches))
    group, match = np.divmod(np.sort((later * _MATCHES_PER_KEY + place) * len(matches) + match), len(matches))
    later, place = np.divmod(group, _MATCHES_PER_KEY)
    ranks = np.arange(len(group)) - group.searchsorted(later * _MATCHES_PER_KEY + 1)
    return np.column_stack([laters[later], matches[match], place]).compress(ranks < _FURTHER_MATCHES, axis=0)


def _without_scraps(documents: Batch) -> Batch:
    """Leave out the short rows that were cut from longer documents. Many documents end alike, and are no copies."""
    is_kept = (documents.flags(STARTS) & documents.flags(ENDS)) | (documents.lengths >= _SHORTEST_FRAGMENT)
    return documents if is_kept.all() else documents.filter(is_kept)


def _sort_shared(records: Offsets) -> Offsets:
    """Return the records whose key another one has too, sorted by key and then by number."""
    order = records[:, 0].argsort()
    is_first = _starts_run(records[order, 0])
    shared: Offsets = records[order[~(is_first & np.append(is_first[1:], True))]]
    return shared.take(np.lexsort([shared[:, 1], shared[:, 0]]), axis=0)


def _starts_run(values: Offsets) -> Flags:
    flags = np.ones(len(values), bool)
    flags[1:] = values[1:] != values[:-1]
    return flags
