"""Undo a file's compression, which its first bytes show."""

import gzip
import io
import re
import sys
import zlib
from collections.abc import Callable
from typing import Any, NamedTuple

SUFFIXES = (".gz", ".zst", ".zstd", ".xz", ".bz2")
HEAD_BYTES = 64 << 10
"""So much of its content is enough to tell what a file holds."""
DAMAGE = (OSError, EOFError, zlib.error)
"""What reading a damaged stream raises."""

_GZIP = b"\x1f\x8b"
_INPUT_BYTES = 128 << 10
# `zstd --long=31`, which the Reddit dumps were made with, needs a window of 2 GiB.
_WINDOW_BITS = 31


class _Codec(NamedTuple):
    new_decompressor: Callable[[], Any]
    error: type[Exception]


def _zstd() -> _Codec:
    if sys.version_info >= (3, 14):
        from compression import zstd
    else:
        from backports import zstd

    options = {int(zstd.DecompressionParameter.window_log_max): _WINDOW_BITS}
    return _Codec(lambda: zstd.ZstdDecompressor(options=options), zstd.ZstdError)


def _xz() -> _Codec:
    import lzma

    return _Codec(lzma.LZMADecompressor, lzma.LZMAError)


def _bzip2() -> _Codec:
    import bz2

    return _Codec(bz2.BZ2Decompressor, OSError)


_CODECS = {
    re.compile(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18"): _zstd,
    re.compile(rb"\xfd7zXZ\0"): _xz,
    re.compile(rb"BZh\d(1AY&SY|\x17\x72\x45\x38\x50\x90)"): _bzip2,
}
_ANY_MAGIC = re.compile(b"|".join([_GZIP, *(magic.pattern for magic in _CODECS)]))


class _Streams(io.RawIOBase):
    """The content of compressed streams that follow each other, as parallel compressors write them.

    `lzma.open` and `bz2.open` take a damaged or padded later stream for the end of the file, and raise nothing.
    """

    def __init__(self, file: io.BufferedReader, codec: _Codec) -> None:
        self._file, self._codec = file, codec
        self._decompressor = codec.new_decompressor()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while (compressed := self._next_input()) is not None:
            try:
                data = self._decompressor.decompress(compressed, len(buffer))
            except self._codec.error as error:
                raise OSError(str(error)) from None
            if data:
                buffer[: len(data)] = data
                return len(data)
        return 0

    def _next_input(self) -> bytes | None:
        """Return the bytes to give the decompressor next, or None at the end of the file."""
        if self._decompressor.eof:
            # Zeros may pad a stream.
            start: bytes = self._decompressor.unused_data.lstrip(b"\0")
            while not start:
                if not (more := self._file.read(_INPUT_BYTES)):
                    return None
                start = more.lstrip(b"\0")
            self._decompressor = self._codec.new_decompressor()
            return start
        if not self._decompressor.needs_input:
            return b""
        if not (compressed := self._file.read1(_INPUT_BYTES)):
            raise EOFError("the file ends inside its compressed data")
        return compressed


def is_compressed(head: bytes) -> bool:
    return _ANY_MAGIC.match(head) is not None


def decompressed(file: io.BufferedReader) -> io.BufferedReader:
    """Return a stream of the file's content, whose `peek` gives the first `HEAD_BYTES`. It leaves the file open."""
    head = file.peek(HEAD_BYTES)
    content: Any = file
    if head.startswith(_GZIP):
        # Unlike Arrow's reader, this one accepts the zeros with which tapes and block devices pad a file.
        content = gzip.GzipFile(fileobj=file)
    elif load_codec := next((load for magic, load in _CODECS.items() if magic.match(head)), None):
        content = io.BufferedReader(_Streams(file, load_codec()), HEAD_BYTES)
    return io.BufferedReader(_Borrowed(content), HEAD_BYTES)


class _Borrowed(io.RawIOBase):
    """Reads another stream, and does not close it."""

    def __init__(self, stream: io.BufferedIOBase) -> None:
        self._stream = stream

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        return self._stream.readinto(buffer)


def read_head(file: io.BufferedReader) -> bytes:
    """Return the start of the file's content, and leave the file at its start."""
    head = file.peek(HEAD_BYTES)[:HEAD_BYTES]
    if is_compressed(head):
        head = decompressed(file).read(HEAD_BYTES)
        file.seek(0)
    return head


def without_suffix(name: str) -> str:
    """Return a name in lower case, and without the suffix of a codec."""
    stem, dot, suffix = name.lower().rpartition(".")
    return stem if dot + suffix in SUFFIXES else name.lower()
