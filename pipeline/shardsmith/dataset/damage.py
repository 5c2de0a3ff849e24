"""Find out whether the files of a shard are still those that the manifest lists."""

from collections.abc import Iterator
from contextlib import contextmanager

import pyarrow as pa
import pyarrow.parquet as pq

from shardsmith.core.digests import checksum
from shardsmith.core.errors import ConfigError, StorageError
from shardsmith.formats.base import File, ShardFault
from shardsmith.sources.discovery import InputFile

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
    for file in shard.files.values():
        check_sum(file, shard.checksums.get(file.name))


@contextmanager
def explain_damage(shard: InputFile) -> Iterator[None]:
    """If reading a part of a shard fails, check its sizes and checksums, since damage can show as any exception."""
    try:
        yield
    except (ConfigError, StorageError):
        raise
    except Exception:
        for file in shard.files.values():
            check_size(file)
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
