"""List the files below a path, or those that a glob matches, each with its size and version."""

import glob
import itertools
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from stat import S_ISDIR
from typing import Any, NamedTuple

from fsspec import AbstractFileSystem
from fsspec.utils import glob_translate

from shardsmith.core.errors import ConfigError
from shardsmith.core.redaction import redact_url
from shardsmith.storage.failures import web_failure
from shardsmith.storage.hub import HubFileSystem
from shardsmith.storage.metering import request

# File systems tell a file's version under one of these names. The first that is present wins, so tags come first.
_TAG_KEYS = ("ETag", "etag", "md5Hash", "blob_id", "sha", "CRC")
_TIME_KEYS = ("mtime", "last_modified", "created", "Last-Modified")


class Stat(NamedTuple):
    size: int
    fingerprint: str
    """This text changes whenever the file does."""


Entries = Iterator[tuple[str, Stat]]


def stat_of(info: Mapping[str, Any]) -> Stat:
    version = next((str(info[key]).strip('"') for key in _TAG_KEYS + _TIME_KEYS if info.get(key)), "")
    return Stat(info["size"], f"{info['size']}:{version}")


def local_stat(status: os.stat_result) -> Stat:
    return Stat(status.st_size, f"{status.st_size}:{status.st_mtime or status.st_ctime}")


def local_files(path: str, above: frozenset[str] = frozenset()) -> Entries:
    # fsspec's own walk passes over linked folders and folders that it may not read.
    try:
        status = os.stat(path)
    except (FileNotFoundError, NotADirectoryError):
        # A broken link is listed. A scratch file that has just been renamed is not.
        if os.path.lexists(path):
            yield path, Stat(0, "a broken link")
        return
    if not S_ISDIR(status.st_mode):
        yield path, local_stat(status)
    elif (real := os.path.realpath(path)) not in above:
        above |= {real}
        with os.scandir(path) as children:
            for child in children:
                yield from local_files(child.path, above)


def local_matches(folder: str, pattern: str) -> Entries:
    # fsspec's own glob passes over linked folders.
    for path in glob.iglob(f"{glob.escape(folder)}/{pattern}", recursive=True):
        yield from local_files(path.rstrip("/"))


def is_s3(fs: Any) -> bool:
    return "s3" in fs.protocol and not getattr(fs, "version_aware", True)


def _request(fs: Any, path: str, method: str, *arguments: Any, **options: Any) -> Any:
    return request(fs, f"Cannot list {redact_url(fs.unstrip_protocol(path))}", method, *arguments, **options)


def remote_files(fs: Any, path: str, may_be_file: bool = True) -> Entries:
    # fsspec's own `find` takes a failed request for an empty folder or a missing file.
    if "http" in fs.protocol:
        yield from _only_files(fs, dict(sorted(_walked_files(fs, path).items())) or _web_file(fs, path))
        return
    if _finds_by_walking(fs) and _is_folder(fs, path):
        yield from _only_files(fs, dict(sorted(_walked_files(fs, path).items())))
        return
    if not is_s3(fs):
        found = _request(fs, path, "find", path, detail=True)
        # For the path of a file, adlfs returns a list of names even though details were asked for.
        yield from _only_files(fs, {name: {} for name in found} if isinstance(found, list) else found)
        return
    files = _s3_files(fs, path)
    if first := next(files, None):
        yield from itertools.chain([first], files)
    elif may_be_file:
        yield from _s3_object(fs, path)


def remote_matches(fs: Any, folder: str, pattern: str) -> Entries:
    is_walked = "/" in pattern and ("http" in fs.protocol or _finds_by_walking(fs))
    if "**" in pattern or isinstance(fs, HubFileSystem) or is_walked:
        # fsspec would make the same listing, then miss the keys that have two slashes in a row.
        # Where it walks, it would pass over a folder that fails to load.
        wanted = re.compile("|".join(glob_translate(pattern + below) for below in ("", "/**")))
        found = remote_files(fs, folder)
        yield from (file for file in found if wanted.match(re.sub("/+", "/", file[0][len(folder) :]).lstrip("/")))
        return
    matched = _request(fs, folder, "glob", f"{glob.escape(folder)}/{pattern}", detail=True)
    yield from _only_files(fs, matched)
    for path in (path for path, info in matched.items() if info.get("type") == "directory"):
        yield from remote_files(fs, path)
        # A folder hides an object of its own name. If that is empty, it only marks the folder.
        if is_s3(fs):
            yield from ((name, stat) for name, stat in _s3_object(fs, path) if stat.size)


def _finds_by_walking(fs: Any) -> bool:
    """SFTP, FTP, SMB and HDFS have no recursive listing of their own."""
    return not fs.async_impl and type(fs).find is AbstractFileSystem.find


def _is_folder(fs: Any, path: str) -> bool:
    # `isdir` answers False when the request fails.
    try:
        return bool(_request(fs, path, "info", path)["type"] == "directory")
    except FileNotFoundError:
        return False


def _walked_files(fs: Any, path: str) -> dict[str, Mapping[str, Any]]:
    """Return the files of a folder and of the folders below it, with one request for each folder."""
    try:
        entries = _request(fs, path, "ls", path, detail=True)
    except FileNotFoundError:
        return {}
    found: dict[str, Mapping[str, Any]] = {}
    for entry in entries:
        if entry["type"] != "directory":
            found[entry["name"]] = entry
        elif (folder := entry["name"].rstrip("/")) != path.rstrip("/"):
            found |= _walked_files(fs, folder)
    return found


def _web_file(fs: Any, path: str) -> dict[str, Mapping[str, Any]]:
    try:
        return {path: _request(fs, path, "info", path)}
    except FileNotFoundError as error:
        if web_failure(error, fs):
            raise
        return {}


def _only_files(fs: Any, listed: Mapping[str, Mapping[str, Any]]) -> Entries:
    for path, given in listed.items():
        # Some servers list a folder as a file, and a web server's listing has only names.
        if given.get("type") != "directory" and not path.endswith("/"):
            info = _request(fs, path, "info", path) if given.get("size") is None else given
            if info.get("size") is None:
                raise ConfigError(f"The server does not say how large {redact_url(path)} is. Copy it to other storage.")
            yield path, stat_of(info)


def _s3_files(fs: Any, path: str) -> Entries:
    # s3fs gathers the whole listing first, at a kilobyte for each key.
    bucket, key, _ = fs.split_path(path)
    query = {"Bucket": bucket, "Prefix": key and f"{key}/", **fs.req_kw}
    while True:
        page = _request(fs, path, "call_s3", "list_objects_v2", **query)
        for item in page.get("Contents", []):
            if not item["Key"].endswith("/"):
                yield f"{bucket}/{item['Key']}", stat_of({"size": item["Size"], "ETag": item.get("ETag")})
        if not page.get("IsTruncated"):
            return
        if "NextContinuationToken" not in page:
            raise OSError("the server cut its listing short, and did not say where it goes on")
        query["ContinuationToken"] = page["NextContinuationToken"]


def _s3_object(fs: Any, path: str) -> Entries:
    bucket, key, _ = fs.split_path(path)
    with suppress(FileNotFoundError):
        if key:
            head = _request(fs, path, "call_s3", "head_object", Bucket=bucket, Key=key, **fs.req_kw)
            # Some servers keep a folder once it is empty, and answer for it.
            if "ContentLength" not in head:
                raise OSError("the server does not say how large the object is")
            if "directory" not in head.get("ContentType", ""):
                yield path, stat_of({"size": head["ContentLength"], "ETag": head.get("ETag")})
