"""A seekable stream that reads its file with ranged requests."""

import io
import os
from collections.abc import Callable
from typing import Any

_READ_AHEAD_BYTES = 8 << 20
_GROWTH = 8


class RangeStream(io.RawIOBase):
    """Serves each read from `read_into`. Its errors pass through, so a parser can tell them from bad content."""

    def __init__(self, read_into: Callable[[int, memoryview], int], size: int) -> None:
        self._read_into, self._size, self._position = read_into, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        wanted = memoryview(buffer)[: max(self._size - self._position, 0)]
        count = self._read_into(self._position, wanted) if wanted else 0
        self._position += count
        return count


class ReadAhead:
    """Turns many small reads near each other, such as those of Parquet's row groups, into a few large requests.

    A read that lies far from the last one fetches only what it asks for, so looking at a footer stays cheap.
    """

    def __init__(self, read_range: Callable[[int, int], bytes], size: int) -> None:
        self._read_range, self._size = read_range, size
        self._start, self._data = 0, b""

    def read_into(self, start: int, buffer: memoryview) -> int:
        """Fill the start of the buffer with at least one byte, and return the count."""
        if not 0 <= start - self._start < len(self._data):
            is_near = abs(start - self._start - len(self._data)) <= _READ_AHEAD_BYTES
            ahead = min(_GROWTH * len(self._data), _READ_AHEAD_BYTES) if is_near else 0
            self._start, self._data = start, self._read_range(start, min(start + max(len(buffer), ahead), self._size))
        found = memoryview(self._data)[start - self._start :][: len(buffer)]
        buffer[: len(found)] = found
        return len(found)
