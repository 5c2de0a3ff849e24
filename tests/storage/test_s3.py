"""Object storage, against a real S3 server."""

import gzip
import os
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import shardsmith
from shardsmith.build import text_pipeline
from shardsmith.dataset import lease
from shardsmith.storage import Location
from tests.support import GPT2, MATERIAL, ROOT, cli, cli_json, contents, documents, edited, shard_paths, write
from tests.support.migration import adding


@pytest.fixture
def corpus(tmp_path):
    write(tmp_path / "in/big [1].parquet", [*documents(2000), None], group_rows=100)
    write(tmp_path / "in/deep/part-0", documents(10, seed=1))
    (tmp_path / "in/lines.jsonl.gz").write_bytes(gzip.compress(b'{"text": "a"}\n{broken\n'))
    (tmp_path / "in/_SUCCESS").touch()
    return tmp_path / "in"


def uploaded(s3, folder):
    bucket = s3.bucket()
    for name, data in contents(folder).items():
        s3.fs.pipe_file(f"{bucket}/in/{name}", data)
    return bucket


def stored(s3, prefix):
    return {path.removeprefix(f"{prefix}/"): s3.fs.cat_file(path) for path in s3.fs.find(prefix)}


@pytest.mark.ray
@pytest.mark.parametrize("executor", ["local", "ray"])
def test_s3_to_s3_gives_the_bytes_of_a_local_run(s3, corpus, out, executor):
    bucket = uploaded(s3, corpus)
    arguments = [f"s3://{bucket}/in/", "-o", f"s3://{bucket}/in/out", "-t", GPT2, "--shard-bytes", 200_000]
    result = cli_json(*arguments, "--executor", executor, env=s3.env)
    assert (result["rows"], result["kept"], result["rejects"]) == (2013, 2011, {"empty": 1, "invalid_json": 1})
    shardsmith.run(corpus, out, GPT2, shard_bytes=200_000)
    for folder in "shards", "rejects", "tokenizer":
        assert stored(s3, f"{bucket}/in/out/{folder}") == contents(out / folder)
    rerun = cli_json(*arguments, env=s3.env)
    assert (rerun["shards_written"], rerun["shards_skipped"]) == (0, result["shards_written"])


def test_a_replaced_object_is_done_again(s3, tmp_path):
    (tmp_path / "in").mkdir()
    (tmp_path / "in/x.jsonl").write_text('{"text": "a"}')
    bucket = uploaded(s3, tmp_path / "in")
    options = {f"{side}_storage_options": {"endpoint_url": s3.endpoint} for side in ("input", "output")}
    shardsmith.run(f"s3://{bucket}/in/*.jsonl", f"s3://{bucket}/out", GPT2, **options)
    old = s3.fs.find(f"{bucket}/out/shards")
    s3.fs.pipe_file(f"{bucket}/in/x.jsonl", b'{"text": "b"}')
    shardsmith.run(f"s3://{bucket}/in/*.jsonl", f"s3://{bucket}/out", GPT2, **options)
    [new] = s3.fs.find(f"{bucket}/out/shards")
    assert [new] != old


@pytest.mark.ray
def test_input_and_output_have_their_own_options_and_no_secret_is_stored(s3, corpus):
    bucket = uploaded(s3, corpus)
    key, secret = os.environ["AWS_ACCESS_KEY_ID"], os.environ["AWS_SECRET_ACCESS_KEY"]
    # The usual variables lead nowhere, so only the options can make this work.
    env = os.environ | {"AWS_SECRET_ACCESS_KEY": "wrong", "TOKENS_ENDPOINT": s3.endpoint}
    env |= {"TOKENS_KEY": key, "TOKENS_SECRET": secret}
    config = corpus.parent / "c.yaml"
    config.write_text((ROOT / "configs/s3.yaml").read_text().replace("ray_address: auto", "executor: ray"))
    options = [
        f"--input-storage-options={pair}" for pair in (f"endpoint_url={s3.endpoint}", f"key={key}", f"secret={secret}")
    ]
    done = cli("run", f"s3://{bucket}/in", "-o", f"s3://{bucket}/out", "--config", config, "--json", *options, env=env)
    assert done.returncode == 0, done.stderr
    for data in done.stdout.encode(), done.stderr.encode(), *stored(s3, f"{bucket}/out").values():
        assert key.encode() not in data
        assert secret.encode() not in data


@pytest.mark.parametrize("side", ["input", "output"])
def test_a_missing_bucket_is_named_and_not_created(s3, corpus, out, side):
    places = ["s3://no-such-bucket/in", "-o", out] if side == "input" else [corpus, "-o", "s3://no-such-bucket/out"]
    error = cli_json(*places, "-t", GPT2, env=s3.env, code=2)["error"]
    assert "s3://no-such-bucket" in error
    assert "bucket does not exist" in error
    assert not s3.fs.exists("no-such-bucket")


@pytest.mark.parametrize("variable", ["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"])
def test_a_wrong_key_gets_one_message(s3, out, variable):
    if not s3.checks_keys:
        pytest.skip("moto accepts any key")
    done = cli("run", f"s3://{s3.bucket()}/in", "-o", out, "-t", GPT2, env=s3.env | {variable: "hunter2"})
    [line] = done.stderr.splitlines()
    assert done.returncode == 2
    assert "Check the key" in line
    assert "hunter2" not in line


def test_a_mistyped_storage_option_is_the_calls_fault(s3, out):
    flags = ["-o", out, "-t", GPT2, "--input-storage-options", "endpoint=x"]
    assert "'endpoint'" in cli_json("s3://bucket/in", *flags, env=s3.env, code=2)["error"]


def test_an_unreachable_endpoint_may_be_retried(out):
    assert "Could not connect" in cli_json("s3://bucket/in", "-o", out, "-t", GPT2, code=3)["error"]


def test_credentials_in_a_url_stay_out_of_messages(out):
    error = cli_json("http://me:hunter2@127.0.0.1:9/x.parquet?token=hunter2", "-o", out, "-t", GPT2, code=3)["error"]
    assert "127.0.0.1:9/x.parquet" in error
    assert "hunter2" not in error


@pytest.mark.parametrize("name", ["megatron", "datatrove", "olmo", "llmc"])
def test_binary_shards_are_written_verified_and_repaired_on_s3(s3, corpus, out, name):
    bucket = s3.bucket()
    options = {"input_storage_options": {"endpoint_url": s3.endpoint}}
    both = options | {"output_storage_options": {"endpoint_url": s3.endpoint}, "format": name}
    shardsmith.run(corpus, f"s3://{bucket}/a", GPT2, format=name, output_storage_options=both["output_storage_options"])
    tokens = shardsmith.run(corpus, out, GPT2, format=name).tokens
    assert stored(s3, f"{bucket}/a/shards") == contents(out / "shards")
    assert shardsmith.verify(f"s3://{bucket}/a", **options).tokens == tokens
    pattern = f"s3://{bucket}/a/shards/*{shard_paths(out)[0].suffix}"
    assert shardsmith.verify(pattern, GPT2, **options).tokens == tokens
    repaired = shardsmith.repair(pattern, f"s3://{bucket}/b", GPT2, shard_bytes=100_000, **both)
    assert (repaired.tokens, repaired.repairs) == (tokens, {})
    assert shardsmith.verify(f"s3://{bucket}/b", **options).tokens == tokens


def test_a_migration_on_s3_copies_on_the_server_and_reads_the_source_there(s3, corpus, tmp_path):
    bucket, endpoint = uploaded(s3, corpus), {"endpoint_url": s3.endpoint}
    options = {"input_storage_options": endpoint, "output_storage_options": endpoint}
    shardsmith.run(f"s3://{bucket}/in", f"s3://{bucket}/old", MATERIAL / "neox", **options)
    padded = edited("neox", tmp_path / "padded", edit=adding("<|new|>", special=True))
    with pytest.MonkeyPatch.context() as patch:
        opened = Location.open
        patch.setattr(Location, "open", lambda at, *how: opened(at, *how) if at.path.endswith("records.json") else None)
        patch.setattr(Location.of(f"s3://{bucket}", endpoint).fs, "get_file", None)
        assert shardsmith.migrate(f"s3://{bucket}/old", f"s3://{bucket}/copy", padded, **options).verdict == "metadata"
    assert stored(s3, f"{bucket}/copy/shards") == stored(s3, f"{bucket}/old/shards")
    worded = edited("neox", tmp_path / "worded", edit=adding("river"))
    shardsmith.migrate(f"s3://{bucket}/copy", f"s3://{bucket}/new", worded, **options)
    fresh = shardsmith.run(corpus, tmp_path / "fresh", worded)
    assert shardsmith.verify(f"s3://{bucket}/new", input_storage_options=endpoint).tokens == fresh.tokens


def test_a_rerun_with_nothing_new_makes_no_request_for_each_file(s3, tmp_path, monkeypatch):
    for number in range(40):
        write(tmp_path / f"in/{number}.parquet", [f"text {number}"])
    bucket, endpoint = uploaded(s3, tmp_path / "in"), {"endpoint_url": s3.endpoint}
    arguments = f"s3://{bucket}/in", f"s3://{bucket}/out", GPT2
    options = {"input_storage_options": endpoint, "output_storage_options": endpoint, "shard_bytes": 1}
    shardsmith.run(*arguments, **options)
    calls, call = [], type(s3.fs)._call_s3

    def counted(self, method, *rest, **named):
        calls.append(method)
        return call(self, method, *rest, **named)

    monkeypatch.setattr(type(s3.fs), "_call_s3", counted)
    result = shardsmith.run(*arguments, **options)
    assert (result.complete, result.shards_skipped) == (True, 40)
    assert 0 < len(calls) < 15
    assert "put_object" not in calls


def test_a_run_that_another_overtakes_removes_nothing(s3, tmp_path, monkeypatch):
    url, options = f"s3://{s3.bucket()}/out", {"output_storage_options": {"endpoint_url": s3.endpoint}}
    first, second = (write(tmp_path / f"{name}.parquet", [name]) for name in "ab")
    screen = text_pipeline.validate_text

    def overtaken(*arguments, **keywords):
        monkeypatch.setattr(text_pipeline, "validate_text", screen)
        shardsmith.run([first, second], url, GPT2, **options)
        return screen(*arguments, **keywords)

    monkeypatch.setattr(text_pipeline, "validate_text", overtaken)
    with pytest.raises(shardsmith.StorageError, match="Another run has taken over"):
        shardsmith.run(first, url, GPT2, **options)
    assert shardsmith.verify(url, input_storage_options=options["output_storage_options"]).documents == 2


def test_leases_exclude_each_other_and_that_of_a_dead_run_expires(s3, monkeypatch):
    monkeypatch.setattr(lease, "DEAD_SECONDS", 4.0)
    output = Location.of(f"s3://{s3.bucket()}/out", {"endpoint_url": s3.endpoint})
    (output / lease.FOLDER / "7").write(b"of a run that was killed")
    inside, most = [], []

    def take_turns(_):
        for _ in range(3):
            with lease.hold_lease(output):
                inside.append(1)
                time.sleep(0.02)
                most.append(len(inside))
                inside.pop()

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(take_turns, range(4)))
    assert (most, output.files()) == ([1] * 12, {})
