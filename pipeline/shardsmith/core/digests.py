"""Content hashes: a digest for a name or an identity, and the checksum that a manifest lists for a file."""

from collections.abc import Iterable
from typing import Any

import xxhash

BLOCK_BYTES = 64 << 10
BLOCK_CHECKSUM_BYTES = 8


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


def block_checksum(block: bytes | memoryview) -> bytes:
    return xxhash.xxh3_64_digest(block)


class BlockChecksums:
    """Computes the `block_checksum` of every `BLOCK_BYTES` of a stream. The last block may be shorter."""

    def __init__(self) -> None:
        self.size = 0
        self._finished = bytearray()
        self._state = xxhash.xxh3_64()

    def add(self, data: bytes | memoryview) -> None:
        rest = memoryview(data)
        while rest:
            taken = rest[: BLOCK_BYTES - self.size % BLOCK_BYTES]
            self._state.update(taken)
            self.size += len(taken)
            rest = rest[len(taken) :]
            if self.size % BLOCK_BYTES == 0:
                self._finished += self._state.digest()
                self._state.reset()

    def __bytes__(self) -> bytes:
        return bytes(self._finished) + (self._state.digest() if self.size % BLOCK_BYTES else b"")
