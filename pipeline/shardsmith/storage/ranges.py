"""A seekable stream that reads its file with ranged requests."""

import io
import os
from collections.abc import Callable
from typing import Any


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
