"""A path on any file system, and what can be done with it."""

import fcntl
import inspect
import io
import os
import re
import tempfile
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path
from typing import Any, TypeVar

from fsspec.implementations.local import LocalFileSystem

from shardsmith.core.digests import digest
from shardsmith.core.errors import ConfigError, DataError, ShardsmithError, StorageError
from shardsmith.core.redaction import redact_url
from shardsmith.storage import listing
from shardsmith.storage.failures import NoConditionalWrites, describe_cause, display_name, is_unsupported, translating
from shardsmith.storage.hub import HubFileSystem, is_hub_repository
from shardsmith.storage.listing import Entries, Stat, is_s3
from shardsmith.storage.metering import request
from shardsmith.storage.multipart import abort_uploads, copy_on_server, upload_class
from shardsmith.storage.ranges import RangeStream, ReadAhead
from shardsmith.storage.scratch import UPLOAD_MARKER, ScratchFile, is_scratch, remove_abandoned, scratch_name
from shardsmith.storage.uploading import UploadingFile
from shardsmith.storage.urls import open_url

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
        return cls(*open_url(url, options or {}))

    @classmethod
    def of_all(cls, urls: Iterable[str], options: Mapping[str, Any] | None = None) -> list["Location"]:
        """Open several URLs. Those in one repository of the Hub share its commit and its listings."""
        locations = [cls.of(url, options) for url in urls]
        hubs = {each.fs.root: each.fs for each in locations if each.is_immutable}
        return [cls(hubs[each.fs.root], each.path) if each.is_immutable else each for each in locations]

    @classmethod
    def of_output(cls, url: str, options: Mapping[str, Any] | None = None) -> "Location":
        """Open a URL that is to be written to."""
        if any(map(is_hub_repository, url.split("::"))):
            raise ConfigError(
                f"{redact_url(url)} lies in a repository of the Hub, where every write would be a commit, so it "
                "cannot be the output. Write to a disk or an object store, then upload the result with `hf upload`."
            )
        return cls.of(url, options)

    def __str__(self) -> str:
        return display_name(self.fs, self.path)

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

    @property
    def is_immutable(self) -> bool:
        """Whether the files here cannot change, because they are read at a pinned commit."""
        return isinstance(self.fs, HubFileSystem)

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

    def walk(self, may_be_file: bool = True) -> Entries:
        """Yield the items of `files` one at a time. Without `may_be_file`, S3 is asked only for a folder."""
        with self._translating("list"):
            if self.is_local:
                yield from listing.local_files(self.path)
            else:
                yield from listing.remote_files(self.fs, self.path, may_be_file)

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
            # The releases of s3fs that have this option would otherwise ask for the size first.
            if is_s3(self.fs) and "max_concurrency" in inspect.signature(self.fs._cat_file).parameters:
                return bytes(self._request("read", "cat_file", max_concurrency=1))
            return bytes(self._request("read", "cat_file"))
        return None

    def read_range(self, start: int, end: int) -> bytes:
        if self.is_local:
            try:
                return _read_at(self.path, start, end - start)
            except OSError:
                # Entering this block costs as much as reading a small file, so only a failure does.
                with self._translating("read", DataError):
                    raise
        with self._translating("read", DataError):
            data = bytes(self._request("read", "cat_file", start=start, end=end))
        if len(data) > end - start:
            raise DataError(f"The server of {self} does not send parts of a file", "Copy it to other storage.")
        return data

    def _read_into(self, start: int, buffer: memoryview) -> int:
        if not self.is_local:
            return self._copy_into(start, buffer)
        with self._translating("read", DataError), _open_at(self.path, start) as file:
            return file.readinto(buffer)

    def _copy_into(self, start: int, buffer: memoryview) -> int:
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

    def read_through(self, read_range: Callable[[int, int], bytes]) -> "Location":
        """Return this file as a location whose every read is served by `read_range`."""
        return _ReadThrough(self.fs, self.path, read_range)

    def open(self, size: int, buffer_bytes: int) -> io.BufferedReader:
        # The Hub limits the number of requests, and each takes long.
        read_into = ReadAhead(self.read_range, size).read_into if self.is_immutable else self._read_into
        return io.BufferedReader(RangeStream(read_into, size), buffer_bytes)

    @contextmanager
    def spool(self, durable: bool = True) -> Iterator[ScratchFile]:
        """Open a scratch file for this folder. It is discarded at the end of the block, unless it was published.

        A file that is not `durable` may be empty after a power cut, so a rerun must be able to make it again.
        """
        name = scratch_name()
        folder = self.path if self.is_local else tempfile.gettempdir()
        make: Callable[[str], ScratchFile] = partial(ScratchFile, durable=durable and self.is_local)
        if not self.is_local:
            remove_abandoned(Path(folder))
            if kind := upload_class(self.fs):
                make = partial(UploadingFile, fs=self.fs, hidden_path=(self / name).path, kind=kind)
        with self.spooling():
            scratch = _create(f"{folder}/{name}", make)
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
        if self.is_local:
            with self._translating("write"):
                _create(self.path, partial(os.replace, scratch.name))
            return
        if isinstance(scratch, UploadingFile) and scratch.is_uploaded:
            with self._translating("write", StorageError):
                copy_on_server(self.fs, scratch.hidden_path, self.path, scratch.size)
        else:
            with self._translating("write"):
                request(self.fs, f"Cannot write {self}", "put_file", scratch.name, self.path)
        scratch.discard()

    def create(self, data: bytes) -> bool:
        """Write a remote file unless it exists. Return whether this call wrote it, or raise `NoConditionalWrites`."""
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
            if not is_unsupported(failure):
                raise failure
        # If a plain write fails too, then the condition was not the trouble, and that error says what is.
        probe = self.parent / scratch_name()
        probe.write(data)
        probe.remove()
        raise NoConditionalWrites(describe_cause(failure, self.path, self.fs.storage_options))

    def link_to(self, source: "Location") -> None:
        """Give this name to a file on the same storage too, by a hard link if possible and otherwise by a copy."""
        if self.is_local:
            with suppress(OSError):
                _create(self.path, partial(os.link, source.path))
                return
        self.copy_from(source)

    def copy_from(self, source: "Location") -> None:
        """Copy a file here. If both locations are on one server, the server makes the copy."""
        size = source.stat().size
        if not self.is_local and self.fs == source.fs:
            with self._translating("write"):
                copy_on_server(self.fs, source.path, self.path, size)
        else:
            self.write(source.chunks(size))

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
        """Remove this file if it exists. If it is the marker of an unfinished upload, abort that upload first."""
        with self._translating("remove"), suppress(FileNotFoundError):
            if is_scratch(self.path) and self.path.endswith(UPLOAD_MARKER) and (target := self.read()):
                abort_uploads(self.fs, (self.parent / target.decode(errors="replace")).path)
            self._request("remove", "rm_file")

    def _translating(self, verb: str, refused: type[ShardsmithError] = ConfigError) -> AbstractContextManager[None]:
        return translating(self.fs, self.path, verb, refused)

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


@dataclass(frozen=True, slots=True)
class _ReadThrough(Location):
    """A file that is read by a function of the caller's."""

    reader: Callable[[int, int], bytes] = field(repr=False)

    def read_range(self, start: int, end: int) -> bytes:
        return self.reader(start, end)

    def _read_into(self, start: int, buffer: memoryview) -> int:
        return self._copy_into(start, buffer)


@contextmanager
def _open_at(path: str, start: int) -> Iterator[io.BufferedReader]:
    # A call into fsspec costs more than reading a small local file does.
    with open(path, "rb") as file:
        file.seek(start)
        yield file


def _read_at(path: str, start: int, count: int) -> bytes:
    # A buffered file takes twice as many system calls, which shows when each document is a file.
    descriptor = os.open(path, os.O_RDONLY)
    try:
        data = os.pread(descriptor, count, start)
        while len(data) < count and (more := os.pread(descriptor, count - len(data), start + len(data))):
            data += more
        return data
    finally:
        os.close(descriptor)


def _create(path: str, make: Callable[[str], _Made]) -> _Made:
    """Call `make` on a local path. Its folder nearly always exists, so the folder is made only after a failure."""
    try:
        return make(path)
    except FileNotFoundError:
        os.makedirs(os.path.dirname(path), exist_ok=True)
        return make(path)
