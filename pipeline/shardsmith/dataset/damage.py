"""Find out whether the files of a shard are still those that the manifest lists."""

import math
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import replace

import pyarrow as pa
import pyarrow.parquet as pq

from shardsmith.core.digests import BLOCK_BYTES, BLOCK_CHECKSUM_BYTES, block_checksum, checksum
from shardsmith.core.errors import ConfigError, StorageError
from shardsmith.core.lazy import lazy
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


def check_sum(file: File, expected: str | None) -> None:
    if expected is not None and checksum(file.location.chunks(file.size)) != expected:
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
            blocks = _CheckedBlocks(file, *shard.block_lists[file.name])
            files[role] = File(file.location.read_through(blocks.read_range), file.stat)
    return replace(shard, location=files.pop("data").location, sides=files)


class _CheckedBlocks:
    """Reads a file in whole blocks and checks them. It keeps the last block, in which the next read often starts."""

    def __init__(self, file: File, block_list: Location, list_checksum: str) -> None:
        self._file, self._list, self._list_checksum = file, block_list, list_checksum
        self._last = 0, b""

    @lazy
    def _checksums(self) -> bytes:
        if (data := self._list.read()) is None:
            raise damaged(f"{self._list} is missing", "missing_shard")
        if checksum([data]) != self._list_checksum:
            raise damaged(f"{self._list} does not have the checksum that the manifest lists")
        return data

    def read_range(self, start: int, end: int) -> bytes:
        kept_start, kept = self._last
        known = kept[start - kept_start : end - kept_start] if kept_start <= start <= end else b""
        start, end = start + len(known), min(end, self._file.size)
        if start >= end:
            return known
        first = start // BLOCK_BYTES * BLOCK_BYTES
        stop = min(math.ceil(end / BLOCK_BYTES) * BLOCK_BYTES, self._file.size)
        data = self._file.location.read_range(first, stop)
        if len(data) != stop - first:
            raise damaged(f"{self._file.location} is shorter than the manifest says", "wrong_size")
        for at in range(0, len(data), BLOCK_BYTES):
            self._check(first + at, memoryview(data)[at : at + BLOCK_BYTES])
        self._last = first + at, data[at:]
        return known + data[start - first : end - first]

    def _check(self, start: int, block: memoryview) -> None:
        at = start // BLOCK_BYTES * BLOCK_CHECKSUM_BYTES
        if block_checksum(block) != self._checksums[at : at + BLOCK_CHECKSUM_BYTES]:
            raise damaged(
                f"{self._file.name} does not have the checksum that the manifest lists, "
                f"in its bytes {start:,} to {start + len(block) - 1:,}"
            )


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
