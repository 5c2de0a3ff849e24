"""Scratch files, in which bytes are finished before they appear under their final name."""

import io
import os
import re
import time
import uuid
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any

from shardsmith.core.digests import Checksum, checksum

SCRATCH_PREFIX = ".shardsmith-"
_ABANDONED_SECONDS = 2 * 24 * 3600
_STEP_BYTES = 1 << 20


class ScratchFile(io.BufferedWriter):
    """A new file that computes its checksum while it is written, so that it need not be read back.

    A `durable` file is written back to the disk as it grows. That shortens the final flush and reuses the same few
    pages of memory, which takes about half the CPU time of filling fresh pages.
    """

    def __init__(self, path: str, durable: bool) -> None:
        super().__init__(io.FileIO(path, "x"))
        self._durable, self._dirty_bytes = durable, 0
        self._sum: Checksum | None = Checksum()

    def write(self, data: Any, /) -> int:
        count = super().write(data)
        if self._sum:
            self._sum.add(data)
            self._dirty_bytes += count
            if self._durable and self._dirty_bytes >= _STEP_BYTES:
                self._start_writeback()
        return count

    def seek(self, offset: int, whence: int = os.SEEK_SET, /) -> int:
        self._sum = None
        return super().seek(offset, whence)

    def _start_writeback(self) -> None:
        # This starts the writing of changed pages, and frees those that are written.
        if hasattr(os, "posix_fadvise"):
            os.posix_fadvise(self.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        self._dirty_bytes = 0

    def measure(self) -> tuple[int, str]:
        """Return the size and the checksum of the file."""
        if self._sum:
            return self.tell(), str(self._sum)
        self.flush()
        with open(self.name, "rb") as file:
            summed = checksum(iter(partial(file.read, _STEP_BYTES), b""))
            return file.tell(), summed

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


def scratch_name(hex_digest: str | None = None) -> str:
    return f"{SCRATCH_PREFIX}{hex_digest or uuid.uuid4().hex}.tmp"


@cache
def remove_abandoned(folder: Path) -> None:
    """Remove the old scratch files that killed workers left, which would fill a machine that runs every night."""
    for path in folder.glob(f"{SCRATCH_PREFIX}*"):
        with suppress(OSError):
            if is_scratch(path.name) and time.time() - path.stat().st_mtime > _ABANDONED_SECONDS:
                path.unlink()


def is_scratch(name: str) -> bool:
    return re.fullmatch(r"(.*/)?\.shardsmith-[0-9a-f]{32}\.tmp", name) is not None
