"""A refusal by a server gets the exit code and the remedy of its cause."""

import itertools
import json
from contextlib import suppress

import pytest

import shardsmith
from shardsmith.storage import Location
from tests.support import GPT2, cli, cli_json, documents, edited, write
from tests.support.migration import adding
from tests.support.s3 import Proxy
from tests.support.stores import Store
from tests.support.web import Web


@pytest.fixture(autouse=True)
def no_pauses(monkeypatch):
    monkeypatch.setattr("shardsmith.executors.retry._PAUSES", (0, 0))


@pytest.mark.parametrize(
    ("fault", "remedy"),
    [("expired", "Renew them"), ("skewed", "Correct the clock"), ("unknown_key", "credentials are still valid")],
)
@pytest.mark.parametrize("begins", ["probe", "read", "check"])
def test_credentials_that_fail_in_mid_run_blame_no_input(s3, tmp_path, out, fault, remedy, begins):
    source = Store(f"s3://{s3.bucket()}/in", {"endpoint_url": s3.endpoint})
    source.put("a.parquet", write(tmp_path / "a.parquet", documents(20)).read_bytes())

    def refuse(method, path):
        has_begun = {"probe": True, "read": (out / "shardsmith.json").exists(), "check": method == "HEAD"}
        return fault if path.endswith("a.parquet") and has_begun[begins] else None

    with Proxy(s3, refuse) as proxy, pytest.raises(shardsmith.StorageError) as caught:
        shardsmith.run(source.url, out, GPT2, input_storage_options={"endpoint_url": proxy.url})
    # An answer to HEAD has no body, so it cannot name the cause.
    assert ("then run again" if begins == "check" else remedy) in str(caught.value)
    assert shardsmith.run(source.url, out, GPT2, **source.reading).kept == 20


def test_a_token_that_expires_during_a_write_exits_3(s3, tmp_path):
    with Proxy(s3, lambda method, path: "expired" if method == "PUT" and "/tokenizer/" in path else None) as proxy:
        source = write(tmp_path / "a.parquet", ["a"])
        error = cli_json(source, "-o", f"s3://{s3.bucket()}/out", "-t", GPT2, env=proxy.env, code=3)["error"]
    assert "The credentials have expired" in error


def test_one_forbidden_object_is_still_named(s3, out):
    source = Store(f"s3://{s3.bucket()}/in", {"endpoint_url": s3.endpoint})
    source.put("a.jsonl", b'{"text": "a"}\n')
    with (
        Proxy(s3, lambda _, path: "denied" if path.endswith("a.jsonl") else None) as proxy,
        pytest.raises(shardsmith.DataError, match=r"a\.jsonl"),
    ):
        shardsmith.run(source.url, out, GPT2, input_storage_options={"endpoint_url": proxy.url})


def test_a_store_without_conditional_writes_needs_a_single_writer(s3, tmp_path):
    source, bucket = write(tmp_path / "a.parquet", ["a", "b"]), s3.bucket()
    url = f"s3://{bucket}"
    with Proxy(s3, has_conditions=False) as proxy:
        done = cli("run", source, "-o", f"{url}/out", "-t", GPT2, env=proxy.env)
        assert done.returncode == 2
        assert "has no conditional writes" in done.stderr
        assert "--single-writer" in done.stderr
        assert s3.fs.find(bucket) == []

        store = Store(url, {"endpoint_url": proxy.url})
        options = {"single_writer": True, **store.reading, **store.writing}
        grown = edited("gpt2", tmp_path / "grown", edit=adding("<|new|>", special=True))
        shardsmith.run(source, f"{url}/out", GPT2, **options)
        shardsmith.repair(f"{url}/out", f"{url}/repaired", GPT2, **options)
        shardsmith.migrate(f"{url}/repaired", f"{url}/migrated", grown, **options)
        shardsmith.pack(f"{url}/migrated", f"{url}/packed", **options)
        assert shardsmith.verify(f"{url}/packed", **store.reading).documents == 2


def test_a_store_that_refuses_every_write_is_not_said_to_lack_conditions(s3, tmp_path):
    with (
        Proxy(s3, lambda method, _: "refuse" if method == "PUT" else None) as proxy,
        pytest.raises(shardsmith.StorageError, match="Cannot write"),
    ):
        options = {"output_storage_options": {"endpoint_url": proxy.url}}
        shardsmith.run(write(tmp_path / "a.parquet", ["a"]), f"s3://{s3.bucket()}/out", GPT2, **options)


@pytest.mark.parametrize("path", ["x.parquet", "x.parquet?a=b", "folder/", "*.parquet", "**/*.parquet"])
@pytest.mark.parametrize("command", ["run", "verify", "show"])
def test_a_refused_connection_may_be_retried(command, path, out):
    arguments = {"run": [out, GPT2], "verify": [GPT2], "show": []}[command]
    with pytest.raises(shardsmith.StorageError, match=r"127\.0\.0\.1:9"):
        getattr(shardsmith, command)(f"http://127.0.0.1:9/{path}", *arguments)


@pytest.mark.parametrize(("status", "error"), [(503, shardsmith.StorageError), (404, shardsmith.ConfigError)])
def test_a_failing_web_server_is_no_missing_file(status, error, out):
    with Web({}, refusal=status) as web, pytest.raises(error):
        shardsmith.run(f"{web.url}/t.jsonl", out, GPT2)


@pytest.mark.parametrize("failing", range(3))
def test_one_failed_request_does_not_make_a_file_missing(failing):
    class Files(dict):
        requests = itertools.count()

        def get(self, path):
            return b"ids" if path == "/t.bin" and next(self.requests) != failing else None

    with Web(Files(), refusal=503) as web, suppress(shardsmith.StorageError):
        assert [stat.size for stat in Location.of(f"{web.url}/t.bin").files().values()] == [3]


@pytest.mark.parametrize("pattern", ["**", "*/*.bin"])
def test_a_folder_whose_page_is_cut_off_is_not_passed_over(pattern):
    files = {"/d": b'<a href="a/">a</a> <a href="b/">b</a> <a href="gone/">gone</a>'}
    for name in "ab":
        files |= {f"/d/{name}": b'<a href="t.bin">t</a>', f"/d/{name}/t.bin": b"ids"}
    with Web(files) as web:
        folder = Location.of(f"{web.url}/d")
        assert list(folder.matches(pattern)) == [f"{web.url}/d/a/t.bin", f"{web.url}/d/b/t.bin"]
        web.resets = {"/d/b"}
        with pytest.raises(shardsmith.StorageError, match="Cannot list"):
            folder.matches(pattern)


@pytest.mark.parametrize("private", ["#hunter2", "#access_token=hunter2", "?a=b#hunter2"])
def test_a_fragment_is_neither_printed_nor_stored(private, out):
    with Web({"/t.jsonl" + private.partition("#")[0]: b'{"text": "a"}\n'}) as web:
        with pytest.raises(shardsmith.ConfigError, match=r"missing\.jsonl") as caught:
            shardsmith.run(f"{web.url}/missing.jsonl{private}", out, GPT2)
        result = shardsmith.run(f"{web.url}/t.jsonl{private}", out, GPT2)
    assert [each["source"] for each in json.loads((out / "manifest.json").read_text())["inputs"]] == ["t.jsonl"]
    stored = b"".join(path.read_bytes() for path in out.glob("**/*.*") if "tokenizer" not in path.parts)
    assert "hunter2" not in f"{caught.value} {result} {stored}"
