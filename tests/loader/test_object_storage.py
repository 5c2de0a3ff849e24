"""`Loader` on a real S3 server: how much it fetches, and what it does when requests fail."""

import itertools
import multiprocessing
import random
import threading

import pytest

from shardsmith import DataError, Loader, StorageError
from shardsmith.loader import loader as loader_module
from tests.support.loading import same_batches
from tests.support.s3 import FAULTS, Proxy


def upload(s3, output):
    s3.fs.put(f"{output}/", f"{(bucket := s3.bucket())}/", recursive=True)
    return f"s3://{bucket}"


def size_of(output):
    return sum(path.stat().st_size for path in output.glob("shards/*"))


def through(proxy, url, *arguments, **options):
    return Loader(url, *arguments, seq_len=2048, storage_options={"endpoint_url": proxy.url}, **options)


@pytest.mark.parametrize(
    ("format", "options"),
    [("parquet", {"seq_len": 2048}), ("parquet", {}), ("olmo", {"seq_len": 2048}), ("datatrove", {})],
    ids=["Parquet rows", "Parquet documents", "OLMo rows", "datatrove documents"],
)
def test_eight_ranks_fetch_little_more_than_the_shards(s3, packed, format, options):
    output = packed("large", format, **options)
    url = upload(s3, output)
    with Proxy(s3) as proxy:
        for rank in range(8):
            pairs = zip(through(proxy, url, 256, rank, 8), Loader(output, 256, rank, 8, seq_len=2048), strict=True)
            assert all(itertools.starmap(same_batches, pairs))
    assert 0.8 < sum(proxy.body_sizes) / size_of(output) < 1.5


def read_every_fourth(loader, worker, expected):
    assert all(same_batches(loader[step], expected[step]) for step in range(worker, len(loader), 4))


@pytest.mark.filterwarnings("ignore:.*use of fork")
def test_forked_workers_that_stride_over_the_steps_fetch_only_their_own(s3, packed):
    output = packed("large", "olmo", seq_len=2048)
    url, expected = upload(s3, output), list(Loader(output, 32))
    with Proxy(s3) as proxy:
        loader = through(proxy, url, 32)
        assert same_batches(loader[0], expected[0])
        start = multiprocessing.get_context("fork").Process
        workers = [start(target=read_every_fourth, args=[loader, number, expected], daemon=True) for number in range(4)]
        for worker in workers:
            worker.start()
        for worker in workers:
            worker.join(120)
        assert [worker.exitcode for worker in workers] == [0] * 4
    assert sum(proxy.body_sizes) < 1.4 * size_of(output)


def test_steps_in_no_order_waste_one_guess_at_most(s3, packed):
    output = packed("large", "olmo", seq_len=2048)
    with Proxy(s3) as proxy:
        loader = through(proxy, upload(s3, output), 32, prefetch=4)
        for step in random.Random(0).sample(range(len(loader)), len(loader)):
            loader[step]
    assert sum(proxy.body_sizes) < 1.4 * size_of(output)


def test_the_next_steps_are_requested_together_before_they_are_asked_for(s3, packed):
    output = packed("large", "olmo", seq_len=2048)
    together, is_held = threading.Barrier(11, timeout=60), threading.Event()
    requests = itertools.count()

    def hold(method, path):
        if is_held.is_set() and path.endswith(".npy") and next(requests) < 10:
            together.wait()

    with Proxy(s3, hold) as proxy:
        loader = through(proxy, upload(s3, output), 32, 1, 2)
        loader[0]
        is_held.set()
        threading.Thread(target=loader.__getitem__, args=[1]).start()
        together.wait()
        assert same_batches(loader[5], Loader(output, 32, 1, 2)[5])


def test_failed_requests_and_bits_that_flip_on_the_way_are_retried(s3, packed):
    output = packed("large", seq_len=2048)
    faults = iter([fault for each in [*FAULTS, "flip"] for fault in (None, None, None, each)])
    with Proxy(s3, lambda method, path: next(faults, None) if "/shards/" in path else None) as proxy:
        pairs = zip(through(proxy, upload(s3, output), 128, prefetch=0), Loader(output, 128), strict=True)
        assert all(itertools.starmap(same_batches, pairs))
    assert set(proxy.faults) == {None, "flip", *FAULTS}


def test_a_loader_outlasts_an_outage_and_stays_usable_after_a_longer_one(s3, packed, monkeypatch, caplog):
    monkeypatch.setattr(loader_module, "_PAUSES", (0, 0, 0, 0))
    output, fails_until = packed("large", "olmo", seq_len=2048), 0
    with Proxy(s3, lambda *_: "expired" if len(caplog.records) < fails_until else None) as proxy:
        loader, local = through(proxy, upload(s3, output), 64), Loader(output, 64)
        fails_until = 2
        assert same_batches(loader[0], local[0])
        fails_until = 100
        with pytest.raises(StorageError, match="The credentials have expired"):
            loader[1]
        assert [record.message[:20] for record in caplog.records] == ["Trying again in 0 s:"] * 6
        fails_until = 0
        assert all(same_batches(loader[step], local[step]) for step in range(1, 5))


def test_an_object_that_is_cut_short_is_damage_and_not_storage_trouble(s3, packed):
    url = upload(s3, packed("large", "olmo", seq_len=2048))
    [path] = s3.fs.glob(f"{url}/shards/*.npy")
    s3.fs.pipe_file(path, s3.fs.cat_file(path, start=0, end=1 << 20))
    with pytest.raises(DataError, match="it has 1,048,576 bytes"):
        Loader(url, 64, storage_options={"endpoint_url": s3.endpoint})[10]
