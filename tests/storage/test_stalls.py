"""A server that is silent, stalls or trickles is given up at a stated limit. One that is only slow is not."""

import gc
import json
import os
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import pytest
import requests
import tiktoken.load
import tiktoken.registry

import shardsmith
from shardsmith.storage import Location
from tests.support import GPT2, MATERIAL, cli, ids, write
from tests.support.web import Web

LINES = b'{"text": "a"}\n' * 9000
MANNERS = ["silent", "stalling", "trickling"]
STATED = "timed out, as the server sent nothing, or less than 1 kB/s, for 1 seconds"


@pytest.fixture(autouse=True)
def short_limit(monkeypatch):
    monkeypatch.setenv("SHARDSMITH_STALL_SECONDS", "1")


def assert_given_up(function, *arguments, **options):
    started = time.monotonic()
    with pytest.raises(shardsmith.StorageError, match=STATED) as caught:
        function(*arguments, **options)
    assert time.monotonic() - started < 15
    return str(caught.value)


@pytest.mark.slow
@pytest.mark.parametrize("manner", MANNERS)
def test_an_input_on_a_bad_server(manner, out):
    with Web({"*": LINES}, manner) as web:
        message = assert_given_up(shardsmith.run, f"{web.url}/t.jsonl?sig=SECRET", out, GPT2)
    assert f"{web.url}/t.jsonl: timed out" in message
    assert not (out / "manifest.json").exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("setting", "manner"),
    [("tokenizer", "silent"), ("ranks", "trickling"), ("chat_template", "stalling"), ("model_config", "trickling")],
)
def test_the_files_of_a_tokenizer_on_a_bad_server(setting, manner):
    with Web({"*": LINES}, manner) as web:
        url = f"{web.url}/file.json"
        options = {"tokenizer": {"ranks": url, "pattern": "."}} if setting == "ranks" else {setting: url}
        assert_given_up(shardsmith.doctor, **{"tokenizer": GPT2} | options)


@pytest.mark.slow
@pytest.mark.parametrize("manner", MANNERS)
def test_a_bad_s3_endpoint(manner, out):
    with Web({"*": LINES}, manner) as web:
        assert_given_up(shardsmith.run, "s3://b/in", out, GPT2, input_storage_options={"endpoint_url": web.url})


@pytest.mark.slow
def test_an_s3_client_that_times_out_and_starts_again_makes_no_headway():
    with Web({"*": LINES}, "stalling") as web:
        # The client's own limit is below ours, as it is by default. Ours becomes 5 seconds more than the client's.
        place = Location.of("s3://b/k", {"endpoint_url": web.url, "config_kwargs": {"read_timeout": 5.5}})
        started = time.monotonic()
        with pytest.raises(shardsmith.StorageError, match=r"for 10\.5 seconds"):
            place.read()
    assert time.monotonic() - started < 20


@pytest.mark.slow
def test_a_silent_s3_endpoint_as_the_output(tmp_path):
    source = write(tmp_path / "in.parquet", ["a"])
    with Web({}, "silent") as web:
        assert_given_up(shardsmith.run, source, "s3://b/out", GPT2, output_storage_options={"endpoint_url": web.url})
        assert_given_up(Location.of("s3://b/k", {"endpoint_url": web.url}).write, b"data")


@pytest.mark.slow
@pytest.mark.parametrize("manner", MANNERS)
def test_a_bad_server_inside_a_chained_url(manner, tmp_path, out):
    # A session that an earlier test has left in fsspec's cache would have another limit.
    options = {"http": {"skip_instance_cache": True}, "cache_storage": str(tmp_path / "cache")}
    started = time.monotonic()
    with Web({"*": LINES}, manner) as web, pytest.raises(shardsmith.StorageError):
        shardsmith.run(f"simplecache::{web.url}/t.jsonl", out, GPT2, input_storage_options=options)
    assert time.monotonic() - started < 15


@pytest.mark.slow
def test_a_slow_transfer_may_take_longer_than_the_limit(out):
    with Web({"*": LINES}, "slow") as web:
        started = time.monotonic()
        assert Location.of("s3://b/k", {"endpoint_url": web.url}).read() == LINES
        assert time.monotonic() - started > 3
        shardsmith.run(f"{web.url}/t.jsonl", out, GPT2)
    assert ids(out) == [[64, 50256]] * 9000


@pytest.mark.slow
def test_a_slow_upload_may_take_longer_than_the_limit(monkeypatch):
    monkeypatch.setenv("SHARDSMITH_STALL_SECONDS", "2")
    with Web({"*": b""}) as web:
        started = time.monotonic()
        Location.of("s3://b/k", {"endpoint_url": web.url}).write(bytes(32_000_000))
    assert time.monotonic() - started > 4


@pytest.mark.slow
def test_a_request_may_wait_for_a_free_connection():
    with Web({"*": LINES}, "slow") as web, ThreadPoolExecutor(2) as pool:
        place = Location.of("s3://b/k", {"endpoint_url": web.url, "config_kwargs": {"max_pool_connections": 1}})
        assert list(pool.map(Location.read, [place, place])) == [LINES, LINES]


def test_what_was_read_does_not_wait_for_the_garbage_collector():
    with Web({"*": bytes(4_000_000)}) as web:
        place = Location.of(f"{web.url}/t")
        place.read()
        gc.disable()
        tracemalloc.start()
        try:
            for _ in range(10):
                place.read()
            assert tracemalloc.get_traced_memory()[0] < 10_000_000
        finally:
            tracemalloc.stop()
            gc.enable()


def hub(manner, tokenizer):
    commit = "0" * 40
    listing = [{"type": "file", "path": "tokenizer.json", "size": len(tokenizer), "oid": "1" * 40}]
    model = {"id": "org/model", "sha": commit, "siblings": [{"rfilename": "tokenizer.json"}]}
    answers = {
        "/api/models/org/model/revision/main": json.dumps(model).encode(),
        f"/api/models/org/model/tree/{commit}?recursive=true&expand=false": json.dumps(listing).encode(),
    }
    files = answers | {f"/org/model/resolve/{commit}/tokenizer.json": tokenizer}
    return Web(files, manner, headers={"X-Repo-Commit": commit, "ETag": f'"{"1" * 40}"'}, healthy=answers)


def doctor_on_hub(web, home):
    env = os.environ | {"HF_ENDPOINT": web.url, "HF_HOME": str(home), "HF_HUB_OFFLINE": "0"}
    env |= {"HF_HUB_DISABLE_TELEMETRY": "1", "SHARDSMITH_STALL_SECONDS": "2"}
    return cli("doctor", "org/model", "--eos", "</s>", "--json", env=env)


def tiny_tokenizer():
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    added = [{"id": 1, "content": "</s>", "special": True, **flags}]
    model = {"type": "BPE", "vocab": {"a": 0, "</s>": 1}, "merges": []}
    return json.dumps({"version": "1.0", "added_tokens": added, "model": model}).encode().ljust(180_000)


@pytest.mark.slow
@pytest.mark.parametrize("manner", MANNERS)
def test_a_bad_hub(manner, tmp_path):
    with hub(manner, tiny_tokenizer()) as web:
        started = time.monotonic()
        done = doctor_on_hub(web, tmp_path)
    assert (done.returncode, time.monotonic() - started < 20) == (3, True)
    assert "from the Hub: timed out" in json.loads(done.stdout)["error"]


@pytest.mark.slow
def test_a_slow_hub_is_waited_for_and_the_cache_stands_in_for_a_silent_one(tmp_path):
    for manner in "slow", "silent":
        with hub(manner, tiny_tokenizer()) as web:
            done = doctor_on_hub(web, tmp_path)
        assert json.loads(done.stdout).get("vocabulary_size") == 2
        assert done.stderr.startswith("org/model: BPE")


@pytest.mark.slow
@pytest.mark.parametrize("manner", [*MANNERS, "healthy"])
def test_tiktokens_download(manner, tmp_path, monkeypatch):
    ranks = (MATERIAL / "tiktoken/ec7223a39ce59f226a68acc30dc1af2788490e15").read_bytes()
    get, read_file = requests.get, tiktoken.load.read_file
    monkeypatch.setenv("TIKTOKEN_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(tiktoken.registry, "ENCODINGS", {})
    with Web({"*": ranks}, manner) as web:
        monkeypatch.setattr(requests, "get", lambda _, **options: get(web.url, **options))
        if manner == "healthy":
            assert shardsmith.doctor("tiktoken:p50k_base").vocabulary_size == 50281
        else:
            assert "TIKTOKEN_CACHE_DIR" in assert_given_up(shardsmith.doctor, "tiktoken:p50k_base")
    assert tiktoken.load.read_file is read_file


def test_a_limit_that_is_no_number_is_refused(out, monkeypatch):
    monkeypatch.setenv("SHARDSMITH_STALL_SECONDS", "soon")
    with Web({}) as web, pytest.raises(shardsmith.ConfigError, match="SHARDSMITH_STALL_SECONDS is 'soon'"):
        shardsmith.run(f"{web.url}/t.jsonl", out, GPT2)
