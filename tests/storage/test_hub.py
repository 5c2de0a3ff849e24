"""`hf://` inputs, against a mock of the Hub."""

import json
import pickle
import signal
import subprocess
import time

import numpy as np
import pytest

import shardsmith
from shardsmith.storage import Location, hub
from tests.support import COMMAND, GPT2, GPT2_EOS, cli, cli_json, ids, manifest, write
from tests.support.hub import REPO, Hub
from tests.support.large_shards import write_words

URL = f"hf://{REPO}"
A, B, C = ([id, GPT2_EOS] for id in (64, 65, 66))


def line(text):
    return json.dumps({"text": text}).encode() + b"\n"


FILES = {
    "README.md": b"# A corpus",
    ".gitattributes": b"*",
    "data/a.jsonl": line("a"),
    "data/x [1]/b#.jsonl": line("b"),
}


@pytest.fixture
def server():
    with Hub(FILES, token="hf_secret_token") as running:
        yield running


@pytest.fixture
def run(server, out):
    return lambda url, **options: shardsmith.run(url, out, GPT2, input_storage_options=server.options, **options)


@pytest.mark.parametrize(
    ("path", "sources"),
    [
        ("", ["data/a.jsonl", "data/x [1]/b#.jsonl"]),
        ("/data/", ["a.jsonl", "x [1]/b#.jsonl"]),
        ("/data/*.jsonl", ["a.jsonl"]),
        ("/d*/**/*.jsonl", ["data/a.jsonl", "data/x [1]/b#.jsonl"]),
        ("/data/x [1]", ["b#.jsonl"]),
        ("/data/a.jsonl", ["a.jsonl"]),
        ("@refs/convert/parquet/data", ["c.jsonl"]),
        ("@refs%2Fconvert%2Fparquet", ["data/c.jsonl"]),
        (f"@{1:040x}/data/*.jsonl", ["a.jsonl"]),
    ],
)
def test_a_repository_is_listed_once(server, run, out, path, sources):
    server.push({"data/c.jsonl": line("c")}, "refs/convert/parquet")
    assert run(URL + path).kept == len(sources)
    assert [each["source"] for each in manifest(out)["inputs"]] == sources
    listed = [path for kind, path in server.requests if kind == "tree"]
    assert server.count("revision") == 1
    assert len(listed) == len(set(listed)) <= 2


def test_a_push_in_mid_run_is_not_seen_until_the_next_run(server, run, out):
    def push_once(kind):
        if kind == "tree" and len(server.commits) == 1:
            server.push(FILES | {"data/x [1]/b#.jsonl": line("c")})

    server.interfere = push_once
    inputs = [f"{URL}/data/a.jsonl", f"{URL}/data/x [1]"]
    run(inputs, shard_bytes=16)
    assert (ids(out), server.count("revision")) == ([A, B], 1)
    rerun = run(inputs, shard_bytes=16)
    assert (ids(out), rerun.shards_written, rerun.shards_skipped) == ([A, C], 1, 1)


def test_a_worker_gets_the_commit_and_no_listing():
    with Hub({f"data/{number:05}.jsonl": line("a") for number in range(2500)}) as server:
        root = Location.of(URL, server.options)
        assert (len(root.files()), server.count("tree")) == (2500, 3)
        sent = pickle.dumps(root / "data/02499.jsonl")
        assert len(sent) < 400
        server.push({})
        server.requests.clear()
        assert pickle.loads(sent).read_range(0, 14) == line("a")
        assert [kind for kind, _ in server.requests] == ["resolve", "download"]


@pytest.mark.ray
def test_ray_workers_list_nothing(server, out):
    options = [f"--input-storage-options={name}={value}" for name, value in server.options.items()]
    assert cli_json(URL, "-o", out, "-t", GPT2, "--executor=ray", "--workers=1", *options)["kept"] == 2
    assert (ids(out), server.count("revision"), server.count("tree")) == ([A, B], 1, 1)


def test_many_row_groups_take_few_requests(server, run, tmp_path, out):
    noise = [np.random.default_rng(row).bytes(4000) for row in range(1500)]
    expected = write_words(path := tmp_path / "a.parquet", 1500, 200, group_rows=5, image=noise)
    server.push({"a.parquet": path.read_bytes()})
    run(URL)
    assert ids(out) == expected.tolist()
    assert server.count("resolve") == 1
    # The file has 300 row groups, and its start is read once more for a preview.
    assert server.count("download") < 25


def test_an_expired_link_is_resolved_again(server, run, out):
    def expire(kind):
        if (out / "shardsmith.json").exists():
            server.signature = "second"

    server.interfere = expire
    run(f"{URL}/data")
    assert (ids(out), server.count("resolve")) == ([A, B], 4)


@pytest.mark.parametrize(
    ("limited", "headers"),
    [
        ("revision", {"Retry-After": "0"}),
        ("tree", {"RateLimit": '"api";r=0;t=0'}),
        ("resolve", {"RateLimit": '"resolvers";r=0;t=1'}),
    ],
)
def test_a_rate_limit_is_waited_out(server, run, out, monkeypatch, caplog, limited, headers):
    # The wait is longer than a transfer may stall.
    monkeypatch.setenv("SHARDSMITH_STALL_SECONDS", "1.4" if limited == "resolve" else "20")
    times = []

    def limit(kind):
        if kind == limited:
            times.append(time.monotonic())
            return (429, headers, b"") if len(times) == 1 else None
        return None

    server.interfere = limit
    run(f"{URL}/data/*.jsonl")
    assert ids(out) == [A]
    assert times[1] - times[0] > (1 if limited == "resolve" else 0.4)
    assert caplog.text.count("rate limit") == 1


@pytest.mark.slow
def test_the_wait_is_announced_and_can_be_interrupted(server, out):
    server.interfere = lambda kind: (429, {"Retry-After": "200"}, b"") if kind == "resolve" else None
    options = [f"--input-storage-options={name}={value}" for name, value in server.options.items()]
    command = [*COMMAND, "run", f"{URL}/data", "-o", out, "-t", GPT2, *options]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            warning = process.stderr.readline()
            process.send_signal(signal.SIGINT)
            assert process.wait(60) == 130
        finally:
            process.kill()
    assert warning == "shardsmith: warning: The Hub's rate limit is reached. Waiting 200 seconds.\n"


@pytest.mark.parametrize("failing", ["revision", "tree", "resolve", "download"])
def test_a_failing_hub_blames_no_input(server, run, monkeypatch, failing):
    monkeypatch.setattr(hub, "_PAUSES", (0, 0))
    server.interfere = lambda kind: (503, {}, b"") if kind == failing else None
    with pytest.raises(shardsmith.StorageError, match="answered 503"):
        run(URL)
    answers = [(503, {}, b"")]
    server.interfere = lambda kind: answers.pop() if kind == failing and answers else None
    assert run(URL).kept == 2


@pytest.mark.parametrize(
    ("url", "options", "error", "message"),
    [
        (URL, {"token": False}, shardsmith.ConfigError, "needs an HF_TOKEN"),
        (f"{URL}@gone", {}, shardsmith.ConfigError, "Check the name and the revision"),
        (f"{URL}/nothing/here", {}, shardsmith.ConfigError, "does not exist"),
        ("hf://datasets/corpus", {}, shardsmith.ConfigError, "hf://datasets/OWNER/NAME"),
        (URL, {"tokn": "x"}, shardsmith.ConfigError, "no storage option 'tokn'"),
        (URL, {"endpoint": "http://127.0.0.1:9"}, shardsmith.StorageError, "refused"),
    ],
)
def test_a_wrong_call_is_explained(server, out, monkeypatch, url, options, error, message):
    monkeypatch.setattr(hub, "_PAUSES", ())
    with pytest.raises(error, match=message):
        shardsmith.run(url, out, GPT2, input_storage_options=server.options | options)


def test_an_output_that_was_uploaded_can_be_read(server, tmp_path, out):
    shardsmith.run(write(tmp_path / "a.parquet", ["a", "b"]), out, GPT2, format="megatron")
    server.push({f"tokens/{path.relative_to(out)}": path.read_bytes() for path in out.rglob("*") if path.is_file()})
    assert shardsmith.verify(f"{URL}/tokens", input_storage_options=server.options).tokens == 4
    dataset = shardsmith.open_dataset(f"{URL}/tokens", storage_options=server.options)
    assert [item["input_ids"].tolist() for item in dataset] == [A, B]


def test_a_repository_is_refused_as_the_output(server, tmp_path, out):
    source, options = write(tmp_path / "a.parquet", ["a"]), {"output_storage_options": server.options}
    shardsmith.run(source, out, GPT2)
    calls = [
        lambda: shardsmith.run(source, URL, GPT2, **options),
        lambda: shardsmith.repair(out, URL, GPT2, **options),
        lambda: shardsmith.migrate(out, URL, GPT2, **options),
        lambda: shardsmith.pack(out, URL, **options),
        lambda: shardsmith.report(out, f"{URL}/page.html", **options),
    ]
    for call in calls:
        with pytest.raises(shardsmith.ConfigError, match="cannot be the output"):
            call()
    done = cli("run", source, "-o", URL, "-t", GPT2, f"--output-storage-options=endpoint={server.url}")
    assert (done.returncode, server.requests) == (2, [])
