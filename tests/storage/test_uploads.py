"""A large file goes to S3 in parts while it is written, and leaves nothing behind however its run ends."""

import signal
import subprocess
import tracemalloc
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

import numpy as np
import pytest
import xxhash

import shardsmith
from shardsmith.storage import Location, multipart, uploading
from tests.support import COMMAND, GPT2
from tests.support.injection import injected
from tests.support.large_shards import write_words
from tests.support.s3 import Proxy
from tests.support.stores import Store

MIB = 1 << 20
SMALL_PARTS = "from shardsmith.storage import multipart as m, uploading as u; u._HEAD_PARTS = 1; "
SMALL_PARTS += "u._PART_BYTES = m._S3_COPY_BYTES = 5 << 20"


@pytest.fixture
def small_parts(monkeypatch):
    monkeypatch.setattr(uploading, "_PART_BYTES", 5 * MIB)
    monkeypatch.setattr(uploading, "_HEAD_PARTS", 1)
    monkeypatch.setattr(multipart, "_S3_COPY_BYTES", 5 * MIB)


def unfinished(s3, bucket):
    return [upload["Key"] for upload in s3.fs.call_s3("list_multipart_uploads", Bucket=bucket).get("Uploads", [])]


def test_memory_and_scratch_space_do_not_grow_with_the_file(s3, small_parts):
    bucket, chunk, whole = s3.bucket(), np.random.default_rng(0).bytes(MIB + 1), xxhash.xxh3_128()
    folder = Location.of(f"s3://{bucket}/out", {"endpoint_url": s3.endpoint})
    folder.files()
    tracemalloc.start()
    with folder.spool() as file:
        for _ in range(120):
            file.write(chunk)
            whole.update(chunk)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert (Path(file.name).stat().st_size, len(unfinished(s3, bucket))) == (5 * MIB, 1)
        assert [name for name in s3.fs.find(bucket) if "/.shardsmith-" not in name] == []
        assert file.measure() == (120 * len(chunk), f"xxh3-128:{whole.hexdigest()}")
        (folder / "whole").publish(file)
    assert peak < 60 * MIB
    assert (s3.fs.find(bucket), unfinished(s3, bucket)) == ([f"{bucket}/out/whole"], [])
    assert xxhash.xxh3_128(s3.fs.cat_file(f"{bucket}/out/whole")).digest() == whole.digest()


@pytest.mark.parametrize("target", ["/.shardsmith-", "/whole"], ids=["upload", "copy"])
def test_a_refused_part_aborts_the_upload(s3, small_parts, target):
    def fault(method, path):
        return "refuse" if target in path and parse_qs(urlsplit(path).query).get("partNumber") == ["2"] else None

    bucket = s3.bucket()
    with Proxy(s3, fault) as proxy, pytest.raises(shardsmith.StorageError, match="Cannot write s3://"):
        Location.of(f"s3://{bucket}/out/whole", {"endpoint_url": proxy.url}).write(bytes(11 * MIB))
    assert (s3.fs.find(bucket), unfinished(s3, bucket)) == ([], [])


@pytest.mark.parametrize("request_of", ["?uploads", "partNumber=2"])
def test_a_lost_answer_leaves_no_second_upload(s3, small_parts, request_of):
    lost = set()

    def fault(method, path):
        if method != "GET" and request_of in path and path not in lost:
            lost.add(path)
            return "cut_after"
        return None

    bucket, data = s3.bucket(), np.random.default_rng(0).bytes(11 * MIB)
    with Proxy(s3, fault) as proxy:
        Location.of(f"s3://{bucket}/out/whole", {"endpoint_url": proxy.url}).write(data)
    assert (len(lost), s3.fs.find(bucket), unfinished(s3, bucket)) == (2, [f"{bucket}/out/whole"], [])
    assert s3.fs.cat_file(f"{bucket}/out/whole") == data


def test_an_upload_that_another_commit_removed_may_be_retried(s3, small_parts):
    folder = Location.of(f"s3://{s3.bucket()}/out", {"endpoint_url": s3.endpoint})
    with folder.spool() as file:
        file.write(bytes(11 * MIB))
        file.finish()
        for path in folder.files():
            folder.at(path).remove()
        with pytest.raises(shardsmith.StorageError):
            (folder / "whole").publish(file)
    assert folder.files() == {}


def test_an_error_of_the_writer_aborts_the_upload(s3, small_parts):
    def chunks():
        yield bytes(11 * MIB)
        raise shardsmith.DataError("Bad input")

    bucket = s3.bucket()
    with pytest.raises(shardsmith.DataError, match="Bad input"):
        Location.of(f"s3://{bucket}/out/whole", {"endpoint_url": s3.endpoint}).write(chunks())
    assert (s3.fs.find(bucket), unfinished(s3, bucket)) == ([], [])


@pytest.mark.parametrize(("dies_in", "key"), [("complete", "out/.shardsmith-"), ("put_copy", "out/shards/in-")])
@pytest.mark.slow
def test_the_next_commit_removes_what_a_killed_run_left(s3, tmp_path, dies_in, key):
    ids = write_words(source := tmp_path / "in.parquet", 1500)
    bucket = s3.bucket()
    out = Store(f"s3://{bucket}/out", {"endpoint_url": s3.endpoint})
    dying = f"{SMALL_PARTS}; m._S3Upload.{dies_in} = lambda *_: os.kill(os.getpid(), signal.SIGKILL)"
    env = injected(tmp_path, "storage.location:Location.spool", dying)
    env |= {"AWS_ENDPOINT_URL": s3.endpoint, "TMPDIR": str(tmp_path)}
    command = [*COMMAND, "run", source, "-o", out.url, "-t", GPT2, "--format=megatron", "--dtype=int32"]
    assert subprocess.run([*command, "--executor=local"], env=env, check=False).returncode == -signal.SIGKILL
    [left] = unfinished(s3, bucket)
    assert left.startswith(key)
    assert [name for name in out.names() if name.endswith(".bin")] == []

    shardsmith.run(source, out.url, GPT2, format="megatron", dtype="int32", **out.writing)
    assert ([name for name in out.names() if ".shardsmith-" in name], unfinished(s3, bucket)) == ([], [])
    assert shardsmith.verify(out.url, **out.reading).tokens == ids.size


def test_parts_keep_within_the_limits_of_s3():
    sizes = [uploading.part_size(number) for number in range(1, 10_001)]
    allowed = [size for size in sizes if 5 * MIB <= size <= 5 << 30]
    assert allowed == sizes[: len(allowed)]
    assert sum(allowed) > 3.9 * 2**40
    assert max(sizes[:5000]) == 16 * MIB


@pytest.mark.parametrize("size", [5 * 10**9 + 1, 5 << 40])
def test_a_huge_object_is_copied_within_the_limits_of_s3(size):
    ranges, completed = {}, []

    class RecordingS3:
        protocol, storage_options = "s3", {}

        def split_path(self, path):
            return *path.split("/", 1), None

        def call_s3(self, method, **request):
            if method == "upload_part_copy":
                ranges[request["PartNumber"]] = tuple(map(int, request["CopySourceRange"][6:].split("-")))
            if method == "complete_multipart_upload":
                completed.extend(part["PartNumber"] for part in request["MultipartUpload"]["Parts"])
            return {"UploadId": "1", "CopyPartResult": {"ETag": "tag"}}

        pipe_file = rm_file = unstrip_protocol = lambda self, path, *_: path

    multipart.copy_on_server(RecordingS3(), "bucket/a", "bucket/b", size)
    assert completed == sorted(ranges) == list(range(1, len(ranges) + 1))
    assert len(ranges) <= 10_000
    starts, lasts = np.array([ranges[number] for number in completed]).T
    assert starts.tolist() == [0, *(lasts[:-1] + 1)]
    assert lasts[-1] == size - 1
    assert (lasts - starts).max() < 5 * 10**9
