"""Scratch files, in which bytes are finished before they appear under their final name."""

import io
import os
import re
import time
import uuid
from collections.abc import Iterator
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any

from shardsmith.core.digests import BlockChecksums, Checksum

SCRATCH_PREFIX = ".shardsmith-"
UPLOAD_MARKER = ".upload"
"""A scratch file with this suffix holds the name of an object beside it that is being uploaded in parts."""
_ABANDONED_SECONDS = 2 * 24 * 3600
_STEP_BYTES = 1 << 20


class ScratchFile(io.BufferedWriter):
    """A new file that computes its checksums while it is written, so that it need not be read back.

    A `durable` file is written back to the disk as it grows. That shortens the final flush and reuses the same few
    pages of memory, which takes about half the CPU time of filling fresh pages.
    """

    def __init__(self, path: str, durable: bool) -> None:
        super().__init__(io.FileIO(path, "x"))
        self._durable, self._dirty_bytes = durable, 0
        self._sum, self._blocks = Checksum(), BlockChecksums()
        self._is_sequential = True

    def use_blocks_of(self, block_bytes: int) -> None:
        """Choose how many bytes share a block checksum. Call this before the first write."""
        self._blocks = BlockChecksums(block_bytes)

    def write(self, data: Any, /) -> int:
        view = memoryview(data).cast("B")
        self._store(view)
        if self._is_sequential:
            self._sum.add(view)
            self._blocks.add(view)
        return len(view)

    def _store(self, data: memoryview) -> None:
        self._dirty_bytes += super().write(data)
        if self._durable and self._dirty_bytes >= _STEP_BYTES:
            self._start_writeback()

    def seek(self, offset: int, whence: int = os.SEEK_SET, /) -> int:
        self._is_sequential = False
        return super().seek(offset, whence)

    def _start_writeback(self) -> None:
        # This starts the writing of changed pages, and frees those that are written.
        if hasattr(os, "posix_fadvise"):
            os.posix_fadvise(self.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        self._dirty_bytes = 0

    def measure(self) -> tuple[int, str]:
        """Return the size and the checksum of the finished bytes. A file whose writer has sought is read back."""
        if not self._is_sequential:
            self._sum, self._blocks = Checksum(), BlockChecksums(self._blocks.block_bytes)
            for chunk in self._read_back():
                self._sum.add(chunk)
                self._blocks.add(chunk)
            self._is_sequential = True
        return self._blocks.size, str(self._sum)

    def block_checksums(self) -> bytes:
        """Return the checksums of the blocks of the finished bytes."""
        self.measure()
        return bytes(self._blocks)

    def _read_back(self) -> Iterator[bytes]:
        self.flush()
        with open(self.name, "rb") as file:
            yield from iter(partial(file.read, _STEP_BYTES), b"")

    def finish(self) -> None:
        if self._durable:
            self.flush()
            os.fsync(self.fileno())
            if super().seek(0, os.SEEK_END) > _STEP_BYTES:
                self._start_writeback()
        self.close()

    def discard(self) -> None:
        # On a full disk closing fails too, and would hide the first error.
        with suppress(OSError):
            self.close()
        with suppress(OSError):
            os.unlink(self.name)


def scratch_name(hex_digest: str | None = None, suffix: str = ".tmp") -> str:
    return f"{SCRATCH_PREFIX}{hex_digest or uuid.uuid4().hex}{suffix}"


@cache
def remove_abandoned(folder: Path) -> None:
    """Remove the old scratch files that killed workers left, which would fill a machine that runs every night."""
    for path in folder.glob(f"{SCRATCH_PREFIX}*"):
        with suppress(OSError):
            if is_scratch(path.name) and time.time() - path.stat().st_mtime > _ABANDONED_SECONDS:
                path.unlink()


def is_scratch(name: str) -> bool:
    return re.fullmatch(r"(.*/)?\.shardsmith-[0-9a-f]{32}\.(tmp|upload)", name) is not None
