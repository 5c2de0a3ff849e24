"""Counts for each file of a unit.

A unit may be a group of many small files. While its rows are on their way to the shard, their column `row` holds a key:
the file's place in the group in the high bits, and the row's number in that file in the low bits. Keys ascend through
the unit. In a unit of one file, a key is simply the row's number.
"""

from collections import Counter, defaultdict
from typing import Any

import numpy as np

from shardsmith.core.batch import Offsets
from shardsmith.core.results import Counts

_ROW_BITS = 40


def row_keys(files: Offsets | int, rows: Offsets | int = 0) -> Any:
    return (files << _ROW_BITS) + rows


def file_of(keys: Offsets | int) -> Any:
    return keys >> _ROW_BITS


def row_of(keys: Offsets | int) -> Any:
    return keys & ((1 << _ROW_BITS) - 1)


class Tally:
    """Sums by file and by name. A name is a field of `Counts`, `rejects/REASON` or `repairs/REPAIR`."""

    def __init__(self) -> None:
        self.sums: Counter[tuple[int, str]] = Counter()

    def add(self, name: str, keys: Offsets, amounts: Offsets | None = None) -> None:
        """Add one for each of these rows, or else its amount."""
        if not file_of(int(keys.max(initial=0))):
            self.sums[0, name] += len(keys) if amounts is None else int(amounts.sum())
            return
        files, places = np.unique(file_of(keys), return_inverse=True)
        for file, amount in zip(files.tolist(), np.bincount(places, amounts).tolist(), strict=True):
            self.sums[file, name] += int(amount)

    def counts(self) -> defaultdict[int, Counts]:
        counts: defaultdict[int, Counts] = defaultdict(Counts)
        for (file, name), amount in sorted(self.sums.items()):
            field, _, kind = name.partition("/")
            if kind and amount > 0:
                getattr(counts[file], field)[kind] = amount
            elif not kind:
                setattr(counts[file], field, amount)
        return counts
