"""Best-fit-decreasing, for all items of one length at a time."""

from bisect import bisect_left, insort

import numpy as np

from shardsmith.core.batch import Offsets, offsets_of


def best_fit(lengths: Offsets, capacity: int) -> Offsets:
    """For each item, the number of its bin. Among items of one length, earlier ones are placed first.

    The fullest bin that takes an item is then the fullest for the next of that length, until it has no room.
    So runs of bins with equal room are filled alike, and the steps depend on the capacity more than on the items.
    """
    rooms: list[int] = []
    runs: dict[int, list[tuple[int, int]]] = {}
    """Room -> the first bin and the number of bins of each run that has it."""
    steps = []
    opened = 0

    def keep(room: int, first: int, bins: int) -> None:
        if room and bins:
            if room not in runs:
                insort(rooms, room)
            runs.setdefault(room, []).append((first, bins))

    for length, items in zip(*(each[::-1].tolist() for each in np.unique(lengths, return_counts=True)), strict=True):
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
