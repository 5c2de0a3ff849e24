"""Find long runs of a repeated span, by the rule with which OLMo 2 masks the sequences that cause loss spikes.

A *run* is a stretch of ids in which each id equals the one `period` places later. It counts if the period is 1 to 13
ids, and fits into the run 32 times or more.
"""

from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from shardsmith.core.batch import Flags, Ids, Offsets, offsets_of

LONGEST_PERIOD = 13
FEWEST_REPEATS = 32
# The ids are cut into blocks of this many periods. Any run that counts then covers a whole block and one more period.
_BLOCK_PERIODS = (FEWEST_REPEATS - 1) // 2


class Runs(NamedTuple):
    """Run `i` is `[starts[i]:ends[i]]` of the document `documents[i]`."""

    documents: Offsets
    starts: Offsets
    ends: Offsets
    periods: Offsets


def find_longest_runs(ids: Ids, offsets: Offsets) -> Runs:
    """Return the longest run of each document that has one. Of equally long runs, the shortest period wins."""
    found = [np.empty((len(Runs._fields), 0), np.int64)]
    for period in range(1, min(LONGEST_PERIOD, len(ids) // FEWEST_REPEATS) + 1):
        if len(blocks := _periodic_blocks(ids, period)):
            found.append(np.stack(_cut_at_documents(*_grow(ids, blocks, period), offsets, period)))
    runs = Runs(*np.concatenate(found, axis=1))
    order = np.lexsort([runs.starts, runs.periods, runs.starts - runs.ends, runs.documents])
    longest = order[np.diff(runs.documents[order], prepend=-1) > 0]
    return Runs(*(column[longest] for column in runs))


def _periodic_blocks(ids: Ids, period: int) -> Offsets:
    """Return the start of each block in which every id recurs one period later.

    Such a block starts with the same id as the next block, so for most blocks a single id is read.
    """
    size = _BLOCK_PERIODS * period
    firsts = ids[: len(ids) - period + 1 : size]
    starts = np.flatnonzero(firsts[:-1] == firsts[1:]) * size
    starts = starts[ids[starts + 1] == ids[starts + 1 + period]]
    windows = sliding_window_view(ids, size)
    blocks: Offsets = starts[(windows[starts] == windows[starts + period]).all(axis=1)]
    return blocks


def _grow(ids: Ids, blocks: Offsets, period: int) -> tuple[Offsets, Offsets]:
    """Join neighbouring blocks, and extend them into the blocks on either side. Return the starts and the ends."""
    size = _BLOCK_PERIODS * period
    has_gap = np.diff(blocks) > size
    starts, stops = blocks[np.append(True, has_gap)], blocks[np.append(has_gap, True)] + size
    steps = np.arange(size)
    before = _recurs(ids, starts[:, None] - 1 - steps, period).argmin(axis=1)
    after = _recurs(ids, stops[:, None] + steps, period).argmin(axis=1)
    return starts - before, stops + after + period


def _recurs(ids: Ids, positions: Offsets, period: int) -> Flags:
    is_inside = (positions >= 0) & (positions + period < len(ids))
    recurs: Flags = is_inside & (ids.take(positions, mode="clip") == ids.take(positions + period, mode="clip"))
    return recurs


def _cut_at_documents(starts: Offsets, ends: Offsets, offsets: Offsets, period: int) -> Runs:
    """Divide runs among the documents that they cross, and keep the parts that are long enough."""
    firsts = offsets.searchsorted(starts, "right") - 1
    counts = offsets.searchsorted(ends) - firsts
    documents = np.arange(counts.sum()) + np.repeat(firsts - offsets_of(counts)[:-1], counts)
    starts = np.maximum(np.repeat(starts, counts), offsets[documents]) - offsets[documents]
    ends = np.minimum(np.repeat(ends, counts), offsets[documents + 1]) - offsets[documents]
    is_long = ends - starts >= FEWEST_REPEATS * period
    return Runs(documents[is_long], starts[is_long], ends[is_long], np.full(np.count_nonzero(is_long), period))
