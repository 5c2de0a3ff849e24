"""The members of a tar archive, in one pass over it. Each member can be opened like a file while it is current."""

import io
import posixpath
import tarfile
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from typing import IO, Any, Self

from shardsmith.sources.compression import HEAD_BYTES, decompressed, is_compressed, read_head
from shardsmith.storage.ranges import RangeStream

_STEP_BYTES = 1 << 20
_IN_MEMORY_BYTES = 32 << 20


class _Header(tarfile.TarInfo):
    @classmethod
    def frombuf(cls, buf: Any, encoding: str, errors: str) -> Self:
        # `tarfile` would skip a damaged header, or end the archive there, and raise nothing.
        try:
            return super().frombuf(buf, encoding, errors)
        except tarfile.HeaderError as error:
            if buf.strip(b"\0"):
                raise OSError(f"the header of a member is broken: {error}") from None
            raise


class _Forward:
    """Lets `tarfile` seek in a decompressed stream, which it only ever does forwards."""

    def __init__(self, stream: io.BufferedReader) -> None:
        self._stream, self._position = stream, 0

    def read(self, size: int) -> bytes:
        data = self._stream.read(size)
        self._position += len(data)
        return data

    def tell(self) -> int:
        return self._position

    def seek(self, position: int) -> None:
        if position < self._position:
            raise OSError("its members overlap")
        while self._position < position and self.read(min(position - self._position, _STEP_BYTES)):
            pass

    def seekable(self) -> bool:
        return True


class _Replay(ExitStack):
    """A stream that can be read only once, as a file that can be read again as far as it has been kept.

    What is kept moves from memory to a temporary file when it grows large.
    """

    def __init__(self, stream: IO[bytes]) -> None:
        super().__init__()
        self._stream = stream
        self._kept = self.enter_context(tempfile.SpooledTemporaryFile(_IN_MEMORY_BYTES))  # noqa: SIM115
        self._kept_bytes = 0
        self.keeps = True
        """Set this to False before the last pass, which then needs no room."""

    def open(self, size: int) -> io.BufferedReader:
        return io.BufferedReader(RangeStream(self._read_into, size), HEAD_BYTES)

    def _keep(self, count: int) -> int:
        self._kept.seek(self._kept_bytes)
        count = self._kept.write(self._stream.read(count))
        self._kept_bytes += count
        return count

    def _read_into(self, start: int, buffer: memoryview) -> int:
        if start >= self._kept_bytes and not self.keeps:
            data = self._stream.read(len(buffer))
        else:
            end = start + len(buffer)
            while self.keeps and end > self._kept_bytes and self._keep(min(end - self._kept_bytes, _STEP_BYTES)):
                pass
            self._kept.seek(start)
            data = self._kept.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)


class Member(ExitStack):
    """A file in an archive."""

    def __init__(self, archive: tarfile.TarFile, header: tarfile.TarInfo, can_seek: bool) -> None:
        super().__init__()
        self.name = posixpath.normpath(f"/{header.name}").lstrip("/")
        self.size = header.size
        self.is_link = not header.isreg()
        self.end = archive.offset
        """Where it ends in the decompressed archive."""
        self.can_seek = can_seek
        self._archive, self._header = archive, header
        self._data: bytes | None = None
        self._replay: _Replay | None = None

    def read(self) -> bytes:
        """Return all of a small member."""
        if self._data is None:
            self._data = self._content().read()
        return self._data

    def read_head(self) -> bytes:
        """Return the start of the member's decompressed content."""
        if self.is_small and not is_compressed(data := self.read()):
            return data[:HEAD_BYTES]
        return read_head(self.open())

    @property
    def is_small(self) -> bool:
        return self.size <= _STEP_BYTES

    def open(self, is_last_pass: bool = False) -> io.BufferedReader:
        """Open the member at its start. The last pass must read it in order."""
        if self.is_small:
            return io.BufferedReader(io.BytesIO(self.read()), min(self.size + 1, HEAD_BYTES))
        if self.can_seek:
            return io.BufferedReader(self._content(), HEAD_BYTES)
        self._replay = self._replay or self.enter_context(_Replay(self._content()))
        self._replay.keeps = not is_last_pass
        return self._replay.open(self.size)

    def _content(self) -> Any:
        return self._archive.extractfile(self._header)


def walk(file: io.BufferedReader, can_seek: bool = True) -> Iterator[Member]:
    """Yield the files and links of an archive. Archives that were joined with `cat` are read as one."""
    can_seek = can_seek and not is_compressed(file.peek(HEAD_BYTES))
    content: Any = file if can_seek else _Forward(decompressed(file))
    options: dict[str, Any] = {"encoding": "utf-8", "errors": "backslashreplace", "ignore_zeros": True}
    end = 0
    with tarfile.TarFile(fileobj=content, tarinfo=_Header, **options) as archive:
        while header := archive.next():
            # `tarfile` keeps every header.
            archive.members.clear()  # type: ignore[attr-defined]
            end = archive.offset
            if not header.isdir():
                with Member(archive, header, can_seek) as member:
                    yield member
        if archive.offset == end:
            raise EOFError("the tar archive lacks its end mark")
