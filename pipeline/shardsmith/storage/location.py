"""A path on any file system, and what can be done with it."""

import fcntl
import io
import os
import re
import tempfile
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path
from typing import Any, TypeVar

import fsspec
from fsspec.implementations.local import LocalFileSystem

from shardsmith.core.digests import digest
from shardsmith.core.errors import ConfigError, DataError, ShardsmithError, StorageError, passed_through
from shardsmith.core.redaction import redact_url
from shardsmith.storage import listing
from shardsmith.storage.failures import describe_cause, is_network_trouble, is_storage_failure, translate
from shardsmith.storage.listing import Entries, Stat, is_s3
from shardsmith.storage.metering import metered_options, request
from shardsmith.storage.ranges import RangeStream
from shardsmith.storage.scratch import ScratchFile, remove_abandoned, scratch_name

_Made = TypeVar("_Made")

_CREATE_TRIES = 3
SMALL_FILE_BYTES = 256 << 10


@dataclass(frozen=True, slots=True)
class Location:
    """A path on a file system. It pickles with its options, which is how workers get them."""

    fs: Any = field(repr=False)
    path: str = field(repr=False)

    @classmethod
    def of(cls, url: str, options: Mapping[str, Any] | None = None) -> "Location":
        if re.match(r"s3a?://([^/]*:.*|[^/?]*)@", url):
            raise ConfigError("An S3 URL cannot hold credentials. Use the AWS variables or the storage options.")
        if scheme := re.match(r"(\w\w+):/(?!/)", url):
            raise ConfigError(
                f"A URL starts with {scheme[1]}://, not {scheme[0]}. In Python, give a str and not a Path."
            )
        _refuse_unusable(url)
        options = _with_our_options(url, options or {})
        try:
            fs, path = fsspec.core.url_to_fs(url, **options)
        except Exception as error:
            if not passed_through(error, ["fsspec"]):
                raise
            # Some file systems connect at once, and an archive is read at once.
            attempt = f"Cannot open {redact_url(url)} ({describe_cause(error, url, options)})."
            if is_network_trouble(error):
                raise StorageError(f"{attempt} Check the server, then run again.") from None
            raise ConfigError(f"{attempt} Check the URL and its options.") from None
        return cls(fs, path.rstrip("/") or path)

    def __str__(self) -> str:
        return self.path if self.is_local else redact_url(self.fs.unstrip_protocol(self.path))

    def __truediv__(self, name: str) -> "Location":
        return self.at(f"{self.path.rstrip('/')}/{name}")

    @property
    def parent(self) -> "Location":
        return self.at(self.path.rpartition("/")[0])

    def at(self, path: str) -> "Location":
        return Location(self.fs, path)

    @property
    def is_local(self) -> bool:
        return isinstance(self.fs, LocalFileSystem)

    def real_path(self) -> str:
        """Return a path that is the same for every spelling of this location."""
        return os.path.realpath(self.path) if self.is_local else str(self.fs.unstrip_protocol(self.path))

    def real_paths(self, paths: Iterable[str]) -> dict[str, str]:
        """Map each path to its `real_path`. The links of each local folder are followed only once."""
        if not self.is_local:
            return {path: self.at(path).real_path() for path in paths}
        follow = cache(lambda folder: os.path.realpath(folder).rstrip("/"))
        parts = ((path, *os.path.split(path)) for path in paths)
        return {
            path: os.path.realpath(path) if os.path.islink(path) else f"{follow(folder)}/{name}"
            for path, folder, name in parts
        }

    def names_below(self, folder: str, paths: Iterable[str]) -> dict[str, str]:
        """Return each path's name relative to a folder. The names hold no credentials, and no two are equal."""
        if self.is_local:
            return {path: path[len(folder) :].removeprefix("/") for path in paths}
        start = len(redact_url(folder))
        names = {path: redact_url(path)[start:].removeprefix("/") for path in paths}
        # An object store's path has no scheme. A `?` in a listed key is part of its name, but a typed one is a query.
        if self.path in names and "://" not in self.path and "?" in self.path:
            names[self.path] = str(self).rpartition("/")[2]
        # A web page may link to several files that differ only in their queries.
        repeated = {name for name, count in Counter(names.values()).items() if count > 1}
        for path, name in names.items():
            if name in repeated:
                stem, suffix = re.split(r"(?=\.[^/]*$|$)", name, maxsplit=1)
                names[path] = f"{stem}~{digest(os.fsencode(path))[:12]}{suffix}"
        return names

    def files(self) -> dict[str, Stat]:
        """List this file, or every file below this folder, by full path. The result is empty if nothing is there."""
        return dict(self.walk())

    def walk(self) -> Entries:
        """Yield the items of `files` one at a time."""
        with self._translating("list"):
            yield from listing.local_files(self.path) if self.is_local else listing.remote_files(self.fs, self.path)

    def is_folder(self) -> bool:
        with self._translating("list"):
            return bool(self._request("list", "isdir"))

    def matches(self, pattern: str) -> dict[str, Stat]:
        """List the files that a glob matches below this folder, and every file in the folders that it matches."""
        folder = self.path.rstrip("/")
        with self._translating("list"):
            if self.is_local:
                return dict(listing.local_matches(folder, pattern))
            return dict(listing.remote_matches(self.fs, folder, pattern))

    def stat(self) -> Stat:
        with self._translating("read", DataError):
            if self.is_local:
                return listing.local_stat(os.stat(self.path))
            return listing.stat_of(self._request("read", "info"))

    def modified(self) -> float:
        """Return the time of the last change as a timestamp, or 0 if the file system does not tell it."""
        with suppress(OSError, NotImplementedError):
            return float(self.fs.modified(self.path).timestamp())
        return 0.0

    def read(self) -> bytes | None:
        """Return the whole file, or None if it does not exist."""
        with self._translating("read"), suppress(FileNotFoundError, IsADirectoryError, NotADirectoryError):
            # Otherwise s3fs asks for the size first.
            return bytes(self._request("read", "cat_file", **({"max_concurrency": 1} if is_s3(self.fs) else {})))
        return None

    def read_range(self, start: int, end: int) -> bytes:
        with self._translating("read", DataError):
            if self.is_local:
                with _open_at(self.path, start) as file:
                    return file.read(end - start)
            data = bytes(self._request("read", "cat_file", start=start, end=end))
        if len(data) > end - start:
            raise DataError(f"The server of {self} does not send parts of a file", "Copy it to other storage.")
        return data

    def _read_into(self, start: int, buffer: memoryview) -> int:
        if self.is_local:
            with self._translating("read", DataError), _open_at(self.path, start) as file:
                return file.readinto(buffer)
        data = self.read_range(start, start + len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def cache_if_small(self, size: int, most_bytes: int = SMALL_FILE_BYTES) -> "Location":
        """Fetch a small file once, and return a location that reads it from memory. A large file is left alone."""
        return _CachedLocation(self.fs, self.path, self.read_range(0, size)) if 0 < size <= most_bytes else self

    def chunks(self, size: int) -> Iterator[bytes]:
        """Yield the whole file in chunks. A local chunk fits the CPU's cache, and a remote one is worth a request."""
        step = 1 << 20 if self.is_local else 16 << 20
        return (self.read_range(start, min(start + step, size)) for start in range(0, size, step))

    def open(self, size: int, buffer_bytes: int) -> io.BufferedReader:
        return io.BufferedReader(RangeStream(self._read_into, size), buffer_bytes)

    @contextmanager
    def spool(self, durable: bool = True) -> Iterator[ScratchFile]:
        """Open a scratch file for this folder. It is discarded at the end of the block, unless it was published.

        A file that is not `durable` may be empty after a power cut, so a rerun must be able to make it again.
        """
        folder = self.path if self.is_local else tempfile.gettempdir()
        if not self.is_local:
            remove_abandoned(Path(folder))
        with self.spooling():
            scratch = _create(f"{folder}/{scratch_name()}", partial(ScratchFile, durable=durable and self.is_local))
        try:
            yield scratch
        finally:
            scratch.discard()

    @contextmanager
    def spooling(self) -> Iterator[None]:
        """Translate the errors of writes to this folder's scratch files."""
        with (self if self.is_local else Location.of(tempfile.gettempdir()))._translating("write"):
            yield

    def publish(self, scratch: ScratchFile) -> None:
        """Make a scratch file appear here, whole or not at all."""
        with self.spooling():
            scratch.finish()
        with self._translating("write"):
            if self.is_local:
                _create(self.path, partial(os.replace, scratch.name))
            else:
                request(self.fs, f"Cannot write {self}", "put_file", scratch.name, self.path)
                scratch.discard()

    def create(self, data: bytes) -> bool:
        """Write a remote file unless it exists. Return whether this call wrote it."""
        with self._translating("write"):
            for _ in range(_CREATE_TRIES):
                try:
                    self._request("write", "pipe_file", data, mode="create")
                    return True
                except OSError as error:
                    # Servers word the refusal differently, and a retry may have met its own first try.
                    if (found := self.read()) is not None or isinstance(error, FileExistsError):
                        return found == data
                    failure = error
            raise failure

    def link_to(self, source: "Location") -> None:
        """Give this name to a file on the same storage too, by a hard link if possible and otherwise by a copy."""
        if self.is_local:
            with suppress(OSError):
                _create(self.path, partial(os.link, source.path))
                return
        self.copy_from(source)

    def copy_from(self, source: "Location") -> None:
        """Copy a file here. If both locations are on one server, the server makes the copy."""
        if not self.is_local and self.fs == source.fs:
            with self._translating("write"):
                # A server sends next to nothing while it copies, so this request has no meter.
                self.fs.cp_file(source.path, self.path)
        else:
            self.write(source.chunks(source.stat().size))

    def write(
        self, data: bytes | Iterable[bytes], check: Callable[[], None] = lambda: None, durable: bool = True
    ) -> None:
        """Write a file that appears whole or not at all. `check` is called just before it appears, and may raise."""
        with self.parent.spool(durable) as scratch:
            with self.spooling():
                scratch.writelines([data] if isinstance(data, bytes) else data)
                scratch.flush()
            check()
            self.publish(scratch)

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other runs on this machine out of a local folder, until the block ends or the process dies."""
        with ExitStack() as stack:
            if self.is_local:
                with self._translating("write"):
                    os.makedirs(self.path, exist_ok=True)
                    stack.callback(os.close, descriptor := os.open(self.path, os.O_RDONLY))
                try:
                    fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    raise StorageError(f"Another run is writing {self}. Run again when it has ended.") from None
                except OSError:
                    pass  # Some network file systems have no locks.
            yield

    def remove(self) -> None:
        with self._translating("remove"), suppress(FileNotFoundError):
            self._request("remove", "rm_file")

    @contextmanager
    def _translating(self, verb: str, refused: type[ShardsmithError] = ConfigError) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if not is_storage_failure(error, self.fs):
                raise
            raise translate(error, f"Cannot {verb} {self}", self.fs, self.path, refused) from None

    def _request(self, verb: str, method: str, *arguments: Any, **options: Any) -> Any:
        return request(self.fs, f"Cannot {verb} {self}", method, self.path, *arguments, **options)


@dataclass(frozen=True, slots=True)
class _CachedLocation(Location):
    """A small file whose bytes are already in memory."""

    data: bytes = field(repr=False)

    def read_range(self, start: int, end: int) -> bytes:
        return self.data[start:end]

    def open(self, size: int, buffer_bytes: int) -> io.BufferedReader:
        return io.BufferedReader(io.BytesIO(self.data), min(buffer_bytes, size))


@contextmanager
def _open_at(path: str, start: int) -> Iterator[io.BufferedReader]:
    # A call into fsspec costs more than reading a small local file does.
    with open(path, "rb") as file:
        file.seek(start)
        yield file


def _create(path: str, make: Callable[[str], _Made]) -> _Made:
    """Call `make` on a local path. Its folder nearly always exists, so the folder is made only after a failure."""
    try:
        return make(path)
    except FileNotFoundError:
        os.makedirs(os.path.dirname(path), exist_ok=True)
        return make(path)


def _with_our_options(url: str, given: Mapping[str, Any]) -> dict[str, Any]:
    first, *inner = (fsspec.utils.get_protocol(link + "://") for link in url.split("::"))
    options = metered_options(first, {"use_listings_cache": False, **given})
    # In a chained URL, the options of each inner file system stand under its protocol.
    for protocol in inner:
        if isinstance(own := options.get(protocol, {}), dict) and (metered := metered_options(protocol, own)):
            options[protocol] = metered
    return options


def _refuse_unusable(url: str) -> None:
    try:
        is_usable = b"\0" not in os.fsencode(url)
    except UnicodeEncodeError:
        is_usable = False
    if not is_usable:
        raise ConfigError(f"The path {redact_url(url)!r} holds a character that no path can have. Correct it.")
    # A local path is printed as it is, so one that only looks like a URL with a query must not get that far.
    if not is_remote(url) and redact_url(url) != url and not os.path.lexists(url.partition("://")[2]):
        raise ConfigError(f"{redact_url(url)} is a local path, and cannot have a query or a user. Remove that part.")


def is_remote(url: str) -> bool:
    return fsspec.utils.get_protocol(url) not in LocalFileSystem.protocol
