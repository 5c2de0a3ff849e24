"""Decide which runs of letters show that a document holds an item. All lengths are weights of telling letters."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from shardsmith.contamination.index import Index
from shardsmith.contamination.layout import DOCUMENT, DOCUMENT_START, ITEM, ITEM_START, LENGTH
from shardsmith.contamination.letters import ItemLetters
from shardsmith.core.batch import Offsets
from shardsmith.tokenizer.kernels.compiled.layout import Bytes

EXCERPT_LETTERS = 150
"""An unbroken run of about 30 words counts, however long its item is."""
# A copy needs this share of its item, but no less than the floor, so a short item must be there in full.
_COPY_SHARE, _COPY_FLOOR = 0.7, 80
# Each stretch that a copy lacks costs this much more, so that a problem with other numbers in it is another problem.
_GAP_COST = 16
# Runs that lie further apart in a document are no parts of one copy.
_WIDEST_GAP = 400


class Match(NamedTuple):
    """Letters of a document that are those of an item. Positions are in bytes of folded text."""

    document: int
    item: int
    similarity: float
    start: int
    end: int
    excerpt: tuple[int, int] | None = None
    """Where the run lies in the items' letters, if it is only an excerpt."""


class Matcher:
    """Finds copies and excerpts of the items in folded documents. Threads may share it."""

    def __init__(self, items: ItemLetters, least_telling: int) -> None:
        self.items = items
        self._index = index = Index(items, least_telling)
        floors = np.minimum(index.telling, _COPY_FLOOR)
        self._needed = np.maximum(np.ceil(_COPY_SHARE * index.telling).astype(np.int64), floors)

    def find(self, text: Bytes, bounds: Offsets) -> Iterator[Match]:
        """Yield the matches in the order of their documents and items. A pair of those may have several."""
        runs = self._index.find_runs(text, bounds)
        if not len(runs):
            return
        runs = runs[np.lexsort([runs[:, field] for field in (ITEM_START, DOCUMENT_START, ITEM, DOCUMENT)])]
        firsts = _find_groups(runs)
        # No letter weighs more than it has bytes, so most groups are ruled out at once.
        least = np.minimum(self._needed[runs[firsts, ITEM]], EXCERPT_LETTERS)
        is_likely = np.add.reduceat(runs[:, LENGTH], firsts) >= least
        for first, stop in zip(firsts[is_likely], np.append(firsts[1:], len(runs))[is_likely], strict=True):
            yield from self._judge(runs[first:stop].tolist())

    def must_be_whole(self, item: int) -> bool:
        return bool(self._index.is_whole_only[item] or self._needed[item] == self._index.telling[item])

    def _judge(self, runs: list[list[int]]) -> Iterator[Match]:
        """Judge the runs of one item that lie close together in one document."""
        document, item = runs[0][DOCUMENT], runs[0][ITEM]
        start, end = int(self.items.starts[item]), int(self.items.starts[item + 1]) - 1
        if whole := [run for run in runs if run[LENGTH] == end - start]:
            yield from (Match(document, item, 1.0, *_span(run, DOCUMENT_START)) for run in whole)
            return
        telling = int(self._index.telling[item])
        gaps = [self._weigh(*gap) for gap in _find_gaps(start, end, sorted(_span(run, ITEM_START) for run in runs))]
        found = telling - sum(gaps)
        if found - _GAP_COST * sum(map(bool, gaps)) >= self._needed[item]:
            last = max(run[DOCUMENT_START] + run[LENGTH] for run in runs)
            yield Match(document, item, found / telling, runs[0][DOCUMENT_START], last)
            return
        for run in runs:
            if (found := self._weigh(*_span(run, ITEM_START))) >= EXCERPT_LETTERS:
                yield Match(document, item, found / telling, *_span(run, DOCUMENT_START), _span(run, ITEM_START))

    def _weigh(self, start: int, end: int) -> int:
        return int(self._index.weights[start:end].sum())


def _span(run: list[int], start_field: int) -> tuple[int, int]:
    return run[start_field], run[start_field] + run[LENGTH]


def _find_groups(runs: Offsets) -> Offsets:
    """Return the first of each group of sorted runs that have one document and item, and no wide gap between them."""
    is_new_pair = np.append(True, (runs[1:, [DOCUMENT, ITEM]] != runs[:-1, [DOCUMENT, ITEM]]).any(axis=1))
    ends = runs[:, DOCUMENT_START] + runs[:, LENGTH]
    # Each pair is moved far beyond the one before it, so that one running maximum serves all pairs.
    shifts = is_new_pair.cumsum() * (ends.max() + _WIDEST_GAP + 1)
    gaps = (runs[:, DOCUMENT_START] + shifts)[1:] - np.maximum.accumulate(ends + shifts)[:-1]
    return np.flatnonzero(np.append(True, gaps > _WIDEST_GAP))


def _find_gaps(start: int, end: int, spans: list[tuple[int, int]]) -> Iterator[tuple[int, int]]:
    """Yield the stretches from `start` to `end` that none of the sorted spans covers."""
    for span_start, span_end in [*spans, (end, end)]:
        if span_start > start:
            yield start, span_start
        start = max(start, span_end)
