"""Put an object together from parts, and copy one inside its store, in the way that each object store offers.

fsspec's buffered files cannot do this. They send their parts in order, commit half an object when they are closed
after an error, and leave no trace of an upload that a killed process began.
"""

import itertools
import logging
import math
import posixpath
import time
from abc import ABC, abstractmethod
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

from fsspec.asyn import sync

from shardsmith.storage.metering import request
from shardsmith.storage.scratch import UPLOAD_MARKER, scratch_name

logger = logging.getLogger(__name__)

_S3_MOST_PARTS = 10_000
# S3 copies up to 5 GB in one request, but sends nothing meanwhile, and its client gives up after 15 seconds.
_S3_COPY_BYTES = 128 << 20
_GCS_MOST_SOURCES = 32
_AZURE_POLL_SECONDS = 0.5
_REQUESTS_AT_ONCE = 8


class Upload(ABC):
    """An object that is put together from numbered parts, which may arrive in any order and from any thread.

    Until `close`, a file with a scratch name stands beside the object for everything that the upload has stored.
    Whoever removes the scratch files of a killed run therefore removes its uploads too.
    """

    def __init__(self, fs: Any, path: str) -> None:
        self._fs, self._path = fs, path

    @abstractmethod
    def start(self) -> None: ...

    @abstractmethod
    def put(self, number: int, data: bytes) -> str:
        """Store a part, and return its receipt. The first part has the number 1."""

    @abstractmethod
    def complete(self, receipts: list[str]) -> None:
        """Make the object appear. The receipts are those of all its parts, in order."""

    @abstractmethod
    def close(self) -> None:
        """Free the stored parts. This aborts an upload that is not complete."""

    def _sibling(self, name: str) -> str:
        return f"{posixpath.dirname(self._path)}/{name}"

    def _request(self, method: str, *arguments: Any, **options: Any) -> Any:
        attempt = f"Cannot write {self._fs.unstrip_protocol(self._path)}"
        return request(self._fs, attempt, method, *arguments, **options)


class _S3Upload(Upload):
    """A multipart upload. No listing of files shows one, so a marker file holds the name of its object."""

    def __init__(self, fs: Any, path: str) -> None:
        super().__init__(fs, path)
        bucket, key, _ = fs.split_path(path)
        self._target = {"Bucket": bucket, "Key": key}
        self._marker = self._sibling(scratch_name(suffix=UPLOAD_MARKER))
        self._id: str | None = None

    def start(self) -> None:
        self._request("pipe_file", self._marker, posixpath.basename(self._path).encode())
        self._id = self._request("call_s3", "create_multipart_upload", **self._target)["UploadId"]

    def put(self, number: int, data: bytes) -> str:
        part = {"UploadId": self._id, "PartNumber": number, "Body": data}
        return str(self._request("call_s3", "upload_part", **self._target, **part)["ETag"])

    def put_copy(self, number: int, source: dict[str, str], start: int, end: int) -> str:
        """Store a range of another object as a part, and return its receipt."""
        part = {"PartNumber": number, "CopySource": source, "CopySourceRange": f"bytes={start}-{end - 1}"}
        answer = self._fs.call_s3("upload_part_copy", **self._target, UploadId=self._id, **part)
        return str(answer["CopyPartResult"]["ETag"])

    def complete(self, receipts: list[str]) -> None:
        parts = [{"PartNumber": number, "ETag": tag} for number, tag in enumerate(receipts, 1)]
        # The server sends next to nothing while it joins or copies parts, so those requests have no meter.
        self._fs.call_s3(
            "complete_multipart_upload", **self._target, UploadId=self._id, MultipartUpload={"Parts": parts}
        )
        self._id = None

    def close(self) -> None:
        if self._id:
            with suppress(FileNotFoundError):
                self._request("call_s3", "abort_multipart_upload", **self._target, UploadId=self._id)
        # If the client had to repeat the request in `start`, it began an upload whose id we never learned.
        abort_uploads(self._fs, self._path)
        self._request("rm_file", self._marker)


class _GcsUpload(Upload):
    """Each part is an object with a scratch name, and the server composes them."""

    def start(self) -> None:
        self._objects: list[str] = []

    def _new_object(self) -> str:
        self._objects.append(path := self._sibling(scratch_name()))
        return path

    def put(self, number: int, data: bytes) -> str:
        self._request("pipe_file", path := self._new_object(), data)
        return path

    def complete(self, receipts: list[str]) -> None:
        while len(receipts) > _GCS_MOST_SOURCES:
            groups = [receipts[at : at + _GCS_MOST_SOURCES] for at in range(0, len(receipts), _GCS_MOST_SOURCES)]
            receipts = [self._new_object() for _ in groups]
            for path, group in zip(receipts, groups, strict=True):
                self._request("merge", path, group)
        self._request("merge", self._path, receipts)

    def close(self) -> None:
        def remove(path: str) -> None:
            with suppress(FileNotFoundError):
                self._request("rm_file", path)

        with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as pool:
            list(pool.map(remove, self._objects))


class _AzureUpload(Upload):
    """The parts are uncommitted blocks of a blob. The blob exists from the start, and removing it frees them."""

    def start(self) -> None:
        self._request("pipe_file", self._path, b"")

    def put(self, number: int, data: bytes) -> str:
        _call_blob(self._fs, self._path, "stage_block", block := f"{number:06}", data)
        return block

    def complete(self, receipts: list[str]) -> None:
        _call_blob(self._fs, self._path, "commit_block_list", receipts)

    def close(self) -> None:
        pass


_UPLOADS: dict[str, type[Upload]] = {"s3": _S3Upload, "gs": _GcsUpload, "abfs": _AzureUpload}


def _store_of(fs: Any) -> str | None:
    protocols = [fs.protocol] if isinstance(fs.protocol, str) else fs.protocol
    return next((name for name in protocols if name in _UPLOADS), None)


def upload_class(fs: Any) -> type[Upload] | None:
    """Return the kind of upload that a file system takes, or None if it takes only whole files."""
    return _UPLOADS.get(_store_of(fs) or "")


def abort_uploads(fs: Any, path: str) -> None:
    """Abort every unfinished S3 upload to this path."""
    bucket, key, _ = fs.split_path(path)
    attempt = f"Cannot abort the uploads to {fs.unstrip_protocol(path)}"
    try:
        listed = request(fs, attempt, "call_s3", "list_multipart_uploads", Bucket=bucket, Prefix=key)
        for upload in listed.get("Uploads", []):
            if upload["Key"] == key:
                with suppress(FileNotFoundError):
                    target = {"Bucket": bucket, "Key": key, "UploadId": upload["UploadId"]}
                    request(fs, attempt, "call_s3", "abort_multipart_upload", **target)
    except PermissionError:
        logger.warning("%s. Allow s3:ListBucketMultipartUploads and s3:AbortMultipartUpload.", attempt)


def copy_on_server(fs: Any, source: str, target: str, size: int) -> None:
    """Copy an object of any size, and return once the copy is whole."""
    store = _store_of(fs)
    if store == "s3" and size > _S3_COPY_BYTES:
        _copy_in_parts(fs, source, target, size)
        return
    # A server sends next to nothing while it copies, so this request has no meter.
    fs.cp_file(source, target)
    if store == "abfs":
        # adlfs only starts the copy.
        while (copy := _call_blob(fs, target, "get_blob_properties").copy).status == "pending":
            time.sleep(_AZURE_POLL_SECONDS)
        if copy.status != "success":
            raise OSError(f"the copy ended as {copy.status} ({copy.status_description})")


def _copy_in_parts(fs: Any, source: str, target: str, size: int) -> None:
    # s3fs would copy one part at a time, exceed the limit on parts at 500 GB, and not abort after an error.
    bucket, key, _ = fs.split_path(source)
    step = max(_S3_COPY_BYTES, math.ceil(size / _S3_MOST_PARTS))
    upload = _S3Upload(fs, target)

    def copy_part(number: int, start: int) -> str:
        return upload.put_copy(number, {"Bucket": bucket, "Key": key}, start, min(start + step, size))

    try:
        upload.start()
        with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as pool:
            receipts = list(pool.map(copy_part, itertools.count(1), range(0, size, step)))
        upload.complete(receipts)
    except BaseException:
        # A failure to clean up must not hide the first error. The marker stays, so the next commit tries again.
        with suppress(Exception):
            upload.close()
        raise
    upload.close()


def _call_blob(fs: Any, path: str, method: str, *arguments: Any) -> Any:
    """Call a method of Azure's own client for one blob, on the event loop of adlfs."""

    async def call() -> Any:
        container, blob, _ = fs.split_path(path)
        async with fs.service_client.get_blob_client(container, blob) as client:
            return await getattr(client, method)(*arguments)

    return sync(fs.loop, call)
