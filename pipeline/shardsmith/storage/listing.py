"""The files below a path, each with its size and version."""

import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from stat import S_ISDIR
from typing import Any, NamedTuple

# What tells two versions of a file apart, by the names that file systems use. The first present wins.
_VERSION_KEYS = ("ETag", "etag", "md5Hash", "blob_id", "sha", "CRC", "mtime", "last_modified", "created")


class Stat(NamedTuple):
    size: int
    fingerprint: str
    """Changes when the file does."""


def stat_of(info: Mapping[str, Any]) -> Stat:
    version = next((str(info[key]).strip('"') for key in _VERSION_KEYS if info.get(key)), "")
    return Stat(info["size"] or 0, f"{info['size']}:{version}")


def local_files(path: str, above: frozenset[str]) -> Iterator[tuple[str, Stat]]:
    # fsspec's own walk passes over linked folders and folders that it may not read.
    try:
        status = os.stat(path)  # noqa: PTH116 (a Path for each of a million files is slow)
    except FileNotFoundError:
        # Or a scratch file that has just been renamed.
        yield from [(path, Stat(0, "a broken link"))] if os.path.lexists(path) else []
        return
    if not S_ISDIR(status.st_mode):
        yield path, stat_of({"size": status.st_size, "mtime": status.st_mtime, "created": status.st_ctime})
    elif (real := os.path.realpath(path)) not in above:
        above |= {real}
        with os.scandir(path) as children:
            for child in children:
                yield from local_files(child.path, above)


def s3_files(fs: Any, path: str) -> Iterator[tuple[str, Mapping[str, Any]]]:
    # s3fs gathers the whole listing first, at a kilobyte for each key.
    bucket, key, _ = fs.split_path(path)
    request, empty = {"Bucket": bucket, "Prefix": key and f"{key}/", **fs.req_kw}, True
    while True:
        page = fs.call_s3("list_objects_v2", **request)
        for item in page.get("Contents", []):
            empty = False
            yield f"{bucket}/{item['Key']}", {"type": "file", "size": item["Size"], "ETag": item.get("ETag")}
        if not page.get("IsTruncated"):
            break
        request["ContinuationToken"] = page["NextContinuationToken"]
    if empty and key:
        with suppress(FileNotFoundError):
            head = fs.call_s3("head_object", Bucket=bucket, Key=key, **fs.req_kw)
            yield path, {"type": "file", "size": head["ContentLength"], "ETag": head.get("ETag")}
