"""Best-fit-decreasing bin packing, which places all items of one length at a time."""

from bisect import bisect_left, insort

import numpy as np

from shardsmith.core.batch import Offsets, offsets_of


def best_fit(lengths: Offsets, capacity: int) -> Offsets:
    """Return the bin of each item. Among items of one length, earlier items are placed first.

    The fullest bin that fits an item stays the fullest for the next item of that length, until it has no room. So runs
    of bins with equal room are filled alike, and the work depends more on the capacity than on the number of items.
    """
    rooms: list[int] = []
    runs: dict[int, list[tuple[int, int]]] = {}
    """For each amount of free room, the runs of bins that have it, as (first bin, number of bins)."""
    steps = []
    opened = 0

    def keep(room: int, first: int, bins: int) -> None:
        if room and bins:
            if room not in runs:
                insort(rooms, room)
            runs.setdefault(room, []).append((first, bins))

    distinct, counts = np.unique(lengths, return_counts=True)
    for length, items in zip(distinct[::-1].tolist(), counts[::-1].tolist(), strict=True):
        while items:
            if (at := bisect_left(rooms, length)) < len(rooms):
                first, bins = runs[room := rooms[at]].pop()
                if not runs[room]:
                    del runs[room], rooms[at]
            else:
                room, first, bins = capacity, opened, max(items // (capacity // length), 1)
                opened += bins
            each = min(room // length, items)
            used = min(items // each, bins)
            keep(room, first + used, bins - used)
            keep(room - each * length, first, used)
            steps.append((first, each, used * each))
            items -= used * each

    firsts, per_bin, counts = np.array(steps, np.int64).T
    within = np.arange(len(lengths)) - np.repeat(offsets_of(counts)[:-1], counts)
    placed = np.empty(len(lengths), np.int64)
    # NumPy sorts 16-bit keys in linear time.
    order = (capacity - lengths).astype(np.min_scalar_type(capacity)).argsort(kind="stable")
    placed[order] = np.repeat(firsts, counts) + within // np.repeat(per_bin, counts)
    return placed
