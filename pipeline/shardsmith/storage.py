"""The one door to storage, local or remote. Failures leave it as errors that hold no credentials."""

import errno
import fcntl
import glob
import io
import itertools
import os
import re
import tempfile
import time
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from stat import S_ISDIR
from typing import Any, NamedTuple, TypeVar

import fsspec
from fsspec.implementations.local import LocalFileSystem

from shardsmith.errors import ConfigError, DataError, ShardsmithError, StorageError, redact

_Item = TypeVar("_Item")
_Answer = TypeVar("_Answer")

_REMOTE_REQUESTS = 32
_CREATE_TRIES = 3
_ABANDONED_SECONDS = 2 * 24 * 3600
# What tells two versions of a file apart, by the names that file systems use. The first present wins.
_VERSION_KEYS = ("ETag", "etag", "md5Hash", "blob_id", "sha", "CRC", "mtime", "last_modified", "created")
# botocore's errors, by name, so that a local run need not import it.
_SETUP_ERRORS = {"NoCredentialsError", "PartialCredentialsError", "ProfileNotFound", "ParamValidationError"}
_SETUP_ERRNOS = {errno.EROFS, errno.ENOTDIR, errno.EEXIST, errno.EISDIR, errno.ENAMETOOLONG}
_SECRET_OPTION = re.compile("key|secret|token|password|credential|connection_string", re.IGNORECASE)


class Stat(NamedTuple):
    size: int
    fingerprint: str
    """Changes when the file does."""


def _stat(info: Mapping[str, Any]) -> Stat:
    version = next((str(info[key]).strip('"') for key in _VERSION_KEYS if info.get(key)), "")
    return Stat(info["size"] or 0, f"{info['size']}:{version}")


@dataclass(frozen=True, slots=True)
class Location:
    """A path on a file system. It pickles with its options, which is how workers get them."""

    fs: Any = field(repr=False)
    path: str = field(repr=False)

    @classmethod
    def of(cls, url: str, options: Mapping[str, Any] | None = None) -> "Location":
        if re.match(r"s3a?://[^/]*:.*@", url):
            raise ConfigError("An S3 URL cannot hold credentials. Use the AWS variables or the storage options.")
        if scheme := re.match(r"(\w\w+):/(?!/)", url):
            raise ConfigError(
                f"A URL starts with {scheme[1]}://, not {scheme[0]}. In Python, give a str and not a Path."
            )
        try:
            fs, path = fsspec.core.url_to_fs(url, **{"use_listings_cache": False, **(options or {})})
        except (ImportError, OSError, TypeError, ValueError) as error:
            raise ConfigError(redact(f"Cannot open {url} ({error}). Check the URL and its options.")) from None
        return cls(fs, path.rstrip("/") or path)

    def __str__(self) -> str:
        return self.path if self.is_local else redact(self.fs.unstrip_protocol(self.path))

    def __truediv__(self, name: str) -> "Location":
        return self.at(f"{self.path.rstrip('/')}/{name}")

    def at(self, path: str) -> "Location":
        return Location(self.fs, path)

    @property
    def is_local(self) -> bool:
        return isinstance(self.fs, LocalFileSystem)

    def real_path(self) -> str:
        """Equal for two spellings of one place."""
        return os.path.realpath(self.path) if self.is_local else str(self.fs.unstrip_protocol(self.path))

    def files(self) -> dict[str, Stat]:
        """This file, or every file below this folder, by full path. Empty when nothing is there."""
        return dict(self.walk())

    def walk(self) -> Iterator[tuple[str, Stat]]:
        """The items of `files`, without holding them all."""
        with self._explained("list"):
            if self.is_local:
                yield from _local_files(self.path, frozenset()) if os.path.lexists(self.path) else ()
                return
            for path, info in self._s3_files() if self._is_s3 else self.fs.find(self.path, detail=True).items():
                # Some servers keep a folder once it is empty, and list it.
                if info["type"] != "directory" and not path.endswith("/"):
                    yield path, _stat(info)

    @property
    def _is_s3(self) -> bool:
        return "s3" in self.fs.protocol and not getattr(self.fs, "version_aware", True)

    def _s3_files(self) -> Iterator[tuple[str, Mapping[str, Any]]]:
        # s3fs gathers the whole listing first, at a kilobyte for each key.
        bucket, key, _ = self.fs.split_path(self.path)
        request, empty = {"Bucket": bucket, "Prefix": key and f"{key}/", **self.fs.req_kw}, True
        while True:
            page = self.fs.call_s3("list_objects_v2", **request)
            for item in page.get("Contents", []):
                empty = False
                yield f"{bucket}/{item['Key']}", {"type": "file", "size": item["Size"], "ETag": item.get("ETag")}
            if not page.get("IsTruncated"):
                break
            request["ContinuationToken"] = page["NextContinuationToken"]
        if empty and key:
            with suppress(FileNotFoundError):
                head = self.fs.call_s3("head_object", Bucket=bucket, Key=key, **self.fs.req_kw)
                yield self.path, {"type": "file", "size": head["ContentLength"], "ETag": head.get("ETag")}

    def is_folder(self) -> bool:
        with self._explained("list"):
            return bool(self.fs.isdir(self.path))

    def matches(self, pattern: str) -> dict[str, Stat]:
        """The files that a glob matches below this folder, and those in the folders that it matches."""
        whole = f"{glob.escape(self.path.rstrip('/'))}/{pattern}"
        with self._explained("list"):
            if self.is_local:
                # fsspec's own glob passes over linked folders.
                found = {path.rstrip("/"): {"type": None} for path in glob.iglob(whole, recursive=True)}  # noqa: PTH207
            else:
                found = self.fs.glob(whole, detail=True)
        files: dict[str, Stat] = {}
        for path, info in found.items():
            files.update({path: _stat(info)} if info["type"] == "file" else self.at(path).files())
        return files

    def stat(self) -> Stat:
        with self._explained("read", DataError):
            return _stat(self.fs.info(self.path))

    def modified(self) -> float:
        """As a timestamp, or 0 where the file system does not say."""
        with suppress(OSError, NotImplementedError):
            return float(self.fs.modified(self.path).timestamp())
        return 0.0

    def read(self) -> bytes | None:
        """The whole file, or None when there is none."""
        with self._explained("read"), suppress(FileNotFoundError, IsADirectoryError, NotADirectoryError):
            # Otherwise s3fs asks for the size first.
            return bytes(self.fs.cat_file(self.path, **({"max_concurrency": 1} if self._is_s3 else {})))
        return None

    def read_range(self, start: int, end: int) -> bytes:
        with self._explained("read", DataError):
            return bytes(self.fs.cat_file(self.path, start=start, end=end))

    def pieces(self, size: int) -> Iterator[bytes]:
        """The whole file, in pieces that stay in the CPU's cache, or that are worth a request."""
        step = 1 << 20 if self.is_local else 16 << 20
        return (self.read_range(start, min(start + step, size)) for start in range(0, size, step))

    def open(self, size: int, buffer_bytes: int) -> io.BufferedReader:
        return io.BufferedReader(_Ranges(self, size), buffer_bytes)

    @contextmanager
    def spool(self) -> Iterator[Path]:
        """A scratch file in which to finish bytes for this folder, before `publish` shows them."""
        folder = Path(self.path if self.is_local else tempfile.gettempdir())
        scratch = folder / scratch_name()
        if not self.is_local:
            _sweep(folder)
        try:
            with self.at(str(folder)).spooling():
                folder.mkdir(parents=True, exist_ok=True)
                scratch.touch()
            yield scratch
        finally:
            with suppress(OSError):
                scratch.unlink()

    @contextmanager
    def spooling(self) -> Iterator[None]:
        """Explain a failed write to a scratch file."""
        with (self if self.is_local else Location.of(tempfile.gettempdir()))._explained("write"):
            yield

    def publish(self, scratch: Path) -> None:
        """Make a finished scratch file appear here, whole or not at all."""
        with self._explained("write"):
            if self.is_local:
                # Without this, a power cut could leave the new name on a file with no content.
                with scratch.open("rb") as file:
                    os.fsync(file.fileno())
                Path(self.path).parent.mkdir(parents=True, exist_ok=True)
                scratch.replace(self.path)
            else:
                self.fs.put_file(str(scratch), self.path)

    def create(self, data: bytes) -> bool:
        """Write a remote file unless it exists. Whether this call wrote it."""
        with self._explained("write"):
            for _ in range(_CREATE_TRIES):
                try:
                    self.fs.pipe_file(self.path, data, mode="create")
                    return True
                except OSError as error:
                    # Servers word the refusal differently, and a retry may have met its own first try.
                    if (found := self.read()) is not None or isinstance(error, FileExistsError):
                        return found == data
                    failure = error
            raise failure

    def copy_from(self, source: "Location") -> None:
        """On the server, where both are on the same one."""
        if not self.is_local and self.fs == source.fs:
            with self._explained("write"):
                self.fs.cp_file(source.path, self.path)
            return
        with self.at(self.path.rpartition("/")[0]).spool() as scratch:
            with source._explained("copy"):
                source.fs.get_file(source.path, str(scratch))
            self.publish(scratch)

    def write(self, data: bytes | Iterable[bytes], check: Callable[[], None] = lambda: None) -> None:
        """`check` is called just before the file appears, and may raise."""
        with self.at(self.path.rpartition("/")[0]).spool() as scratch:
            with self.spooling(), scratch.open("wb") as file:
                file.writelines([data] if isinstance(data, bytes) else data)
            check()
            self.publish(scratch)

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other runs on this machine out of a local folder. The lock dies with its process."""
        if not self.is_local:
            yield
            return
        with self._explained("write"):
            Path(self.path).mkdir(parents=True, exist_ok=True)
            folder = os.open(self.path, os.O_RDONLY)
        try:
            try:
                fcntl.flock(folder, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise StorageError(f"Another run is writing {self}. Run again when it has ended.") from None
            except OSError:
                pass  # Some network file systems have no locks.
            yield
        finally:
            os.close(folder)

    def remove(self) -> None:
        with self._explained("remove"), suppress(FileNotFoundError):
            self.fs.rm_file(self.path)

    @contextmanager
    def _explained(self, verb: str, refused: type[ShardsmithError] = ConfigError) -> Iterator[None]:
        """Turn a failure into our error. `refused` is for a missing or forbidden file."""
        try:
            yield
        except ShardsmithError:
            raise
        except Exception as error:
            kind: type[ShardsmithError] = refused
            if isinstance(error, FileNotFoundError):
                remedy = "Check the path, or create the bucket." if not self.is_local else "Check the path."
            elif isinstance(error, PermissionError):
                remedy = "Check the permissions." if self.is_local else "Check the key, the secret and their rights."
            elif (
                isinstance(error, TypeError | ValueError)
                or type(error).__name__ in _SETUP_ERRORS
                or (self.is_local and getattr(error, "errno", None) in _SETUP_ERRNOS)
            ):
                kind, remedy = ConfigError, "Check the path, the credentials and the storage options."
            else:
                kind, remedy = StorageError, "Check the storage, then run again; finished work is kept."
            cause = redact(getattr(error, "strerror", None) or str(error) or type(error).__name__).rstrip(".")
            for secret in _secrets(self.fs.storage_options):
                cause = re.sub(rf"(?<!\w){re.escape(secret)}(?!\w)", "***", cause)
            raise kind(f"Cannot {verb} {self}: {' '.join(cause.split())}. {remedy}") from None


def for_each(request: Callable[[_Item], _Answer], items: Iterable[_Item], places: Iterable[Location]) -> list[_Answer]:
    """Make one small request for each item, in order: many at once if any of the places is remote."""
    if all(place.is_local for place in places):
        return list(map(request, items))
    answers: list[_Answer] = []
    waiting = iter(items)
    with ThreadPoolExecutor(_REMOTE_REQUESTS) as pool:
        # A future takes more than a kilobyte.
        while some := list(itertools.islice(waiting, 256 * _REMOTE_REQUESTS)):
            answers += pool.map(request, some)
    return answers


def together(place: Location, *requests: Callable[[], Any]) -> list[Any]:
    """The answers to a few requests that need not wait for each other."""
    return for_each(lambda request: request(), requests, [place])


def is_remote(url: str) -> bool:
    return fsspec.utils.get_protocol(url) not in LocalFileSystem.protocol


def scratch_name() -> str:
    return f".shardsmith-{uuid.uuid4().hex}.tmp"


@cache
def _sweep(folder: Path) -> None:
    """Killed workers leave their scratch files behind, and a machine that runs every night would fill up."""
    for path in folder.glob(".shardsmith-*"):
        with suppress(OSError):
            if is_scratch(path.name) and time.time() - path.stat().st_mtime > _ABANDONED_SECONDS:
                path.unlink()


def _local_files(path: str, above: frozenset[str]) -> Iterator[tuple[str, Stat]]:
    # fsspec's own walk passes over linked folders and folders that it may not read.
    try:
        status = os.stat(path)  # noqa: PTH116 (a Path for each of a million files is slow)
    except FileNotFoundError:
        # Or a scratch file that has just been renamed.
        yield from [(path, Stat(0, "a broken link"))] if os.path.lexists(path) else []
        return
    if not S_ISDIR(status.st_mode):
        yield path, _stat({"size": status.st_size, "mtime": status.st_mtime, "created": status.st_ctime})
    elif (real := os.path.realpath(path)) not in above:
        above |= {real}
        with os.scandir(path) as children:
            for child in children:
                yield from _local_files(child.path, above)


def is_scratch(name: str) -> bool:
    return re.fullmatch(r"(.*/)?\.shardsmith-[0-9a-f]{32}\.tmp", name) is not None


def _secrets(options: Mapping[str, Any]) -> Iterator[str]:
    for name, value in options.items():
        if isinstance(value, Mapping):
            yield from _secrets(value)
        elif isinstance(value, str) and value and _SECRET_OPTION.search(name):
            yield value


class _Ranges(io.RawIOBase):
    """A file read by ranges. Its failures are our errors, so a reader can tell them from bad content."""

    def __init__(self, location: Location, size: int) -> None:
        self._location, self._size, self._position = location, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        end = min(self._position + len(buffer), self._size)
        data = self._location.read_range(self._position, end) if end > self._position else b""
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)
