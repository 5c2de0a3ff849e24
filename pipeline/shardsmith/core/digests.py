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


def block_checksums(data: bytes | memoryview, block_bytes: int) -> bytes:
    """Return the `block_checksum` of each block of the data, back to back. The last block may be shorter."""
    view, hash_block = memoryview(data), xxhash.xxh3_64_digest
    return b"".join([hash_block(view[at : at + block_bytes]) for at in range(0, len(view), block_bytes)])


class BlockChecksums:
    """Computes the `block_checksums` of data that arrives in pieces."""

    def __init__(self, block_bytes: int = BLOCK_BYTES) -> None:
        self.size, self.block_bytes = 0, block_bytes
        self._finished = bytearray()
        self._state = xxhash.xxh3_64()

    def add(self, data: bytes | memoryview) -> None:
        view, size = memoryview(data), self.block_bytes
        missing = -self.size % size
        self.size += len(view)
        self._state.update(view[:missing])
        if len(view) < missing:
            return
        if missing:
            self._finished += self._state.digest()
            self._state.reset()
        end = len(view) - self.size % size
        self._finished += block_checksums(view[missing:end], size)
        self._state.update(view[end:])

    def __bytes__(self) -> bytes:
        return bytes(self._finished) + (self._state.digest() if self.size % self.block_bytes else b"")
