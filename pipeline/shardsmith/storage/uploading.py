"""A scratch file for an object store, which needs the same memory and scratch space however large it grows."""

import io
import logging
import os
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, suppress
from typing import Any

from shardsmith.core.errors import ShardsmithError, StorageError
from shardsmith.storage.failures import translating
from shardsmith.storage.metering import request
from shardsmith.storage.multipart import Upload
from shardsmith.storage.scratch import ScratchFile

logger = logging.getLogger(__name__)

_PART_BYTES = 16 << 20
_HEAD_PARTS = 4
_PARTS_IN_FLIGHT = 3
# S3 takes 10,000 parts, and the size of a file is not known in advance. Some servers want equal parts, so parts
# start to grow only after 78 GiB. They then double at every 500th, which reaches 3.9 TiB before they exceed 5 GiB.
_EQUAL_PARTS, _PARTS_PER_DOUBLING = 5000, 500


def part_size(number: int) -> int:
    """Return the size of the part with this number. The first part has the number 1."""
    if number <= _EQUAL_PARTS:
        return _PART_BYTES
    return _PART_BYTES << (1 + (number - _EQUAL_PARTS - 1) // _PARTS_PER_DOUBLING)


class UploadingFile(ScratchFile):
    """Keeps its head in local scratch space, and uploads all later bytes to a hidden object as they are written.

    The head is uploaded last, so a writer may seek back to fill in a header. A file that never outgrows its head
    makes no request, and is published like any other scratch file.
    """

    def __init__(self, path: str, fs: Any, hidden_path: str, kind: type[Upload]) -> None:
        super().__init__(path, durable=False)
        self.hidden_path = hidden_path
        self._fs, self._kind = fs, kind
        self._head_bytes = _HEAD_PARTS * _PART_BYTES
        self._position = self.size = 0
        self._unsent = io.BytesIO()
        self._upload: Upload | None = None
        self._pool = ThreadPoolExecutor(_PARTS_IN_FLIGHT)
        self._parts: dict[int, Future[str]] = {}

    @property
    def is_uploaded(self) -> bool:
        """Whether the file has outgrown its head, so that `finish` leaves it at `hidden_path`."""
        return self.size > self._head_bytes

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = os.SEEK_SET, /) -> int:
        position = offset + (0, self._position, self.size)[whence]
        super().seek(min(position, self._head_bytes))
        self._position = position
        return position

    def _store(self, data: memoryview) -> None:
        in_head = data[: max(self._head_bytes - self._position, 0)]
        rest = data[len(in_head) :]
        if rest and self._position + len(in_head) != max(self.size, self._head_bytes):
            raise ValueError("Beyond its head, an uploading file can only be appended to")
        super()._store(in_head)
        self._position += len(data)
        self.size = max(self.size, self._position)
        while rest:
            size = part_size(_HEAD_PARTS + len(self._parts) + 1)
            rest = rest[self._unsent.write(rest[: size - self._unsent.tell()]) :]
            if self._unsent.tell() == size:
                self._send_unsent()

    def _send_unsent(self) -> None:
        data, self._unsent = self._unsent.getvalue(), io.BytesIO()
        self._send(_HEAD_PARTS + len(self._parts) + 1, data)

    def _send(self, number: int, data: bytes) -> None:
        with self._translating():
            if self._upload is None:
                self._upload = self._kind(self._fs, self.hidden_path)
                self._upload.start()
            self._parts[number] = self._pool.submit(self._upload.put, number, data)
            # Waiting for an earlier part bounds the memory, and shows a failure soon.
            if len(self._parts) > _PARTS_IN_FLIGHT:
                list(self._parts.values())[-1 - _PARTS_IN_FLIGHT].result()

    def finish(self) -> None:
        if self.closed:
            return
        super().finish()
        if not self.is_uploaded:
            return
        if self._unsent.tell():
            self._send_unsent()
        with open(self.name, "rb") as head:
            for number in range(1, _HEAD_PARTS + 1):
                self._send(number, head.read(_PART_BYTES))
        assert self._upload
        with self._translating():
            self._upload.complete([self._parts[number].result() for number in range(1, len(self._parts) + 1)])

    def _read_back(self) -> Iterator[bytes]:
        if not self.is_uploaded:
            yield from super()._read_back()
            return
        self.finish()
        with self._translating():
            for start in range(0, self.size, _PART_BYTES):
                end = min(start + _PART_BYTES, self.size)
                yield request(self._fs, self._attempt, "cat_file", self.hidden_path, start=start, end=end)

    def discard(self) -> None:
        super().discard()
        self._pool.shutdown(cancel_futures=True)
        upload, self._upload, self._unsent = self._upload, None, io.BytesIO()
        if upload is None:
            return
        try:
            with self._translating():
                upload.close()
                with suppress(FileNotFoundError):
                    request(self._fs, self._attempt, "rm_file", self.hidden_path)
        except ShardsmithError as error:
            logger.warning("The next commit will remove the rest of an upload. %s", error)

    @property
    def _attempt(self) -> str:
        return f"Cannot write {self._fs.unstrip_protocol(self.hidden_path)}"

    def _translating(self) -> AbstractContextManager[None]:
        # The run has written here before. So if a part is missing, the commit of another run has removed it.
        return translating(self._fs, self.hidden_path, "write", StorageError)
