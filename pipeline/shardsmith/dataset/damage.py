"""Find out whether the files of a shard are still those that the manifest lists."""

import math
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import pyarrow as pa
import pyarrow.parquet as pq

from shardsmith.core.digests import BLOCK_CHECKSUM_BYTES, BlockChecksums, Checksum, block_checksums, checksum
from shardsmith.core.errors import ConfigError, StorageError
from shardsmith.core.lazy import lazy
from shardsmith.dataset.schema import UNLISTED_BYTES
from shardsmith.formats.base import File, ShardFault
from shardsmith.sources.discovery import InputFile
from shardsmith.storage import Location

_BUFFER_BYTES = 1 << 16


def damaged(cause: str, kind: str = "checksum_mismatch") -> ShardFault:
    remedy = "Remove the file if it is there, then repeat the `run`, `repair` or `pack` that made this output."
    return ShardFault(kind, cause, remedy)


def check_size(file: File) -> None:
    found = file.location.files().get(file.location.path)
    if found is None:
        raise damaged(f"Cannot read {file.location}: it is missing", "missing_shard")
    if found.size != file.size:
        cause = f"{file.location} is damaged: it has {found.size:,} bytes, and the manifest lists {file.size:,}"
        raise damaged(cause, "wrong_size")


def check_sum(file: File, expected: str | None, on_chunk: Callable[[bytes], None] = lambda chunk: None) -> None:
    if expected is None:
        return
    found = Checksum()
    for chunk in file.location.chunks(file.size):
        found.add(chunk)
        on_chunk(chunk)
    if str(found) != expected:
        raise damaged(f"{file.name} does not have the checksum that the manifest lists")


def check_sums(shard: InputFile) -> None:
    """Read every file of a shard of ours, so that a flipped bit does not pass or get a new checksum."""
    for file in check_reads(shard).files.values():
        check_sum(file, shard.checksums.get(file.name))


def check_reads(shard: InputFile, already_checked: Collection[str] = ()) -> InputFile:
    """Return a shard of ours on which every read of a file that has block checksums checks the blocks it fetches."""
    if not shard.block_lists:
        return shard
    files = shard.files
    for role, file in files.items():
        if file.name in shard.block_lists and file.name not in already_checked:
            block_list, list_checksum, block_bytes = shard.block_lists[file.name]
            read_checksums = partial(_read_block_list, block_list, list_checksum)
            files[role] = CheckedFile(file, read_checksums, block_bytes).as_file()
    return replace(shard, location=files.pop("data").location, sides=files)


def open_checked(shard: InputFile, role: str) -> "CheckedFile":
    """Open any file of a shard of ours. One without block checksums is read whole now, to check it and compute them."""
    file = shard.files[role]
    if file.name in shard.block_lists:
        block_list, list_checksum, block_bytes = shard.block_lists[file.name]
        listed = _read_block_list(block_list, list_checksum)
    else:
        file, blocks = File(file.location.cache_if_small(file.size, UNLISTED_BYTES), file.stat), BlockChecksums()
        check_sum(file, shard.checksums[file.name], blocks.add)
        listed, block_bytes = bytes(blocks), blocks.block_bytes
    return CheckedFile(file, lambda: listed, block_bytes)


def _read_block_list(block_list: Location, expected: str) -> bytes:
    if (data := block_list.read()) is None:
        raise damaged(f"{block_list} is missing", "missing_shard")
    if checksum([data]) != expected:
        raise damaged(f"{block_list} does not have the checksum that the manifest lists")
    return data


class CheckedFile:
    """A file that is fetched in whole blocks, which are checked. Threads may share it."""

    def __init__(self, file: File, read_checksums: Callable[[], bytes], block_bytes: int) -> None:
        self._file, self._read_checksums, self._block_bytes = file, read_checksums, block_bytes
        self.size = file.size
        self._last = 0, b""

    def read(self, start: int, end: int) -> memoryview:
        """Return these bytes, with one request and no copy."""
        first = start // self._block_bytes * self._block_bytes
        return memoryview(self._fetch(first, end))[start - first : end - first]

    def as_file(self) -> File:
        """Return a file for a parser that makes many small reads. It keeps the block in which the last one ended."""
        return File(self._file.location.read_through(self._read_on), self._file.stat)

    def _read_on(self, start: int, end: int) -> bytes:
        (kept_start, kept), size = self._last, self._block_bytes
        known = kept[start - kept_start : end - kept_start] if kept_start <= start <= end else b""
        start, end = start + len(known), min(end, self.size)
        if start >= end:
            return known
        first = start // size * size
        data = self._fetch(first, end)
        last = (len(data) - 1) // size * size
        self._last = first + last, data[last:]
        return known + memoryview(data)[start - first : end - first]

    @lazy
    def _checksums(self) -> bytes:
        return self._read_checksums()

    def _fetch(self, first: int, end: int) -> bytes:
        """Return the blocks from the one that starts at `first` to the one that holds the last byte before `end`."""
        size, width = self._block_bytes, BLOCK_CHECKSUM_BYTES
        stop = min(math.ceil(end / size) * size, self.size)
        data = self._file.location.read_range(first, stop)
        if len(data) != stop - first:
            raise damaged(f"{self._file.location} is shorter than the manifest says", "wrong_size")
        found, at = block_checksums(data, size), first // size * width
        listed = self._checksums[at : at + len(found)]
        if found != listed:
            wrong = next(at for at in range(0, len(found), width) if found[at : at + width] != listed[at : at + width])
            start = first + wrong // width * size
            raise damaged(
                f"{self._file.name} does not have the checksum that the manifest lists, "
                f"in its bytes {start:,} to {min(start + size, stop) - 1:,}"
            )
        return data


@contextmanager
def explain_damage(shard: InputFile) -> Iterator[None]:
    """If reading a part of a shard fails, check its sizes and checksums, since damage can show as any exception."""
    try:
        yield
    except (ConfigError, StorageError):
        raise
    except Exception as error:
        for file in shard.files.values():
            check_size(file)
            # After a mismatch, reading a large file whole would tell nothing new.
            if not (isinstance(error, ShardFault) and error.kind == "checksum_mismatch"):
                check_sum(file, shard.checksums.get(file.name))
        raise


@contextmanager
def open_parquet(file: File, footer: pq.FileMetaData | None = None) -> Iterator[pq.ParquetFile]:
    """Open a Parquet file of an output, to read it by ranges. A known `footer` saves a request."""
    try:
        with file.location.open(file.size, _BUFFER_BYTES) as stream:
            yield pq.ParquetFile(stream, metadata=footer)
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        raise damaged(f"{file.location} is damaged ({' '.join(str(error).split())[:120]})", "unreadable") from None
