"""Content hashes: a digest for a name or an identity, and the checksum that a manifest lists for a file."""

from collections.abc import Iterable
from typing import Any

import xxhash


def digest(data: bytes) -> str:
    return xxhash.xxh3_128_hexdigest(data)


class Checksum:
    """The checksum of data that arrives in pieces."""

    def __init__(self) -> None:
        self._state = xxhash.xxh3_128()

    def add(self, data: Any) -> None:
        self._state.update(data)

    def __str__(self) -> str:
        return f"xxh3-128:{self._state.hexdigest()}"


def checksum(pieces: Iterable[bytes]) -> str:
    state = Checksum()
    for data in pieces:
        state.add(data)
    return str(state)
