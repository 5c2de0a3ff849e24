"""Chosen rows of a unit's source, which is read only if one is asked for."""

from collections.abc import Callable, Iterator

import numpy as np

from shardsmith.core.batch import Batch, Offsets


class SourceRows:
    def __init__(self, read: Callable[[], Iterator[Batch]]) -> None:
        self._read = read
        self._batches: Iterator[Batch] | None = None
        self._current: Batch | None = None

    def take(self, numbers: Offsets) -> list[Batch]:
        """The numbers must ascend, from call to call too."""
        found = []
        while len(numbers):
            self._batches = self._batches or self._read()
            if self._current is None or self._current.rows["row"][-1].as_py() < numbers[0]:
                self._current = next(batch for batch in self._batches if len(batch))
                continue
            rows = self._current.rows["row"].to_numpy()
            found.append(self._current.filter(np.isin(rows, numbers)))
            numbers = numbers[numbers > rows[-1]]
        return found

    @property
    def was_read(self) -> bool:
        return self._batches is not None
