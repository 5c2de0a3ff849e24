"""Real processes meet real faults. After each, a rerun gives the bytes of an undisturbed run, and `verify` passes."""

import itertools
import json
import os
import random
import shlex
import shutil
import signal
import subprocess
import time

import psutil
import pytest

import shardsmith
from tests.support import COMMAND, GPT2, MATERIAL, cli, cli_json, contents, documents, write
from tests.support.chaos import VICTIMS, actors, running, stored, storm
from tests.support.ray_cluster import Cluster, hide_from_one_node
from tests.support.s3 import FAULTS, Proxy

# T5 is slow enough for a run to be caught in the act.
SLOW = ["-t", MATERIAL / "t5", "--max-unknown-share", "1", "--shard-bytes", "500000"]


@pytest.fixture(scope="module")
def cluster(s3):
    with Cluster(s3.env) as started:
        yield started


@pytest.fixture(scope="module")
def large(s3, tmp_path_factory):
    """An input on S3, and the files of its undisturbed output."""
    source = write(tmp_path_factory.mktemp("large") / "in.parquet", [None, *documents(100_000) * 2], group_rows=1000)
    s3.fs.put_file(source, path := f"{s3.bucket()}/in.parquet")
    cli_json(f"s3://{path}", "-o", f"s3://{path}-calm", *SLOW, env=s3.env)
    return f"s3://{path}", stored(s3, f"{path}-calm")


@pytest.fixture(scope="module")
def small(s3, tmp_path_factory):
    folder, bucket = tmp_path_factory.mktemp("small"), s3.bucket()
    for number in range(3):
        write(folder / f"{number}.parquet", ["", *documents(300, seed=number)], group_rows=100)
    (folder / "lines.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in documents(300)))
    s3.fs.put(f"{folder}/", f"{bucket}/in/", recursive=True)
    arguments = [f"s3://{bucket}/in", "-t", GPT2, "--shard-bytes", 40_000]
    cli_json(*arguments, "-o", f"s3://{bucket}/calm", env=s3.env)
    return arguments, stored(s3, f"{bucket}/calm")


def assert_undisturbed(s3, output, calm):
    assert stored(s3, output) == calm
    assert shardsmith.verify(f"s3://{output}", input_storage_options={"endpoint_url": s3.endpoint}).ok


def test_kills_at_random_moments_change_nothing(s3, cluster, large):
    (source, calm), output = large, f"{s3.bucket()}/out"
    seen = [0]

    def has_gone_on():
        seen.append(len(s3.fs.find(f"{output}/records")))
        return seen[-1] > seen[-2]

    result, kills, endings = storm([source, "-o", f"s3://{output}", *SLOW], cluster, VICTIMS, 1, 0.2, has_gone_on)
    # A lost actor or node is made up for within the run, and neither is a document's fault.
    assert (list(kills), endings, result["rejects"]) == (list(VICTIMS), [-9, 3, 0], {"empty": 1})
    assert_undisturbed(s3, output, calm)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_stopped_run_leaves_no_process_on_the_cluster(s3, cluster, large, number):
    (source, calm), output = large, f"{s3.bucket()}/out"
    arguments = [source, "-o", f"s3://{output}", *SLOW]
    command = [*COMMAND, "run", *arguments, "--ray-address", cluster.address]
    run = psutil.Popen(command, env=cluster.env, stderr=subprocess.PIPE, text=True, start_new_session=True)
    while not s3.fs.find(f"{output}/records"):
        assert run.poll() is None, run.stderr.read()
        time.sleep(0.05)
    started = run.children(recursive=True) + actors(cluster.process)
    # A terminal sends Ctrl-C to the whole group.
    os.killpg(run.pid, number)
    assert "Interrupted. Finished work is kept" in run.communicate()[1]
    assert (run.returncode, len(started) > 1) == (128 + number, True)
    assert running(psutil.wait_procs(started, timeout=15)[1]) == []
    assert cli_json(*arguments, env=s3.env)["shards_skipped"] > 0
    assert_undisturbed(s3, output, calm)


@pytest.mark.ray
@pytest.mark.parametrize("on_ray", [False, True])
def test_errors_throttling_and_cut_connections_are_outlasted(s3, small, on_ray):
    (arguments, calm), output = small, f"{s3.bucket()}/out"
    seeded, faults, last = random.Random(on_ray), itertools.cycle(FAULTS), set()

    def fault(*request):
        """Every third request or so, but not the same one twice in a row."""
        last.symmetric_difference_update([request] if request in last or seeded.random() < 0.3 else [])
        return next(faults) if request in last else None

    with Proxy(s3, fault) as proxy:
        cli_json(*arguments, "-o", f"s3://{output}", "--executor", "ray" if on_ray else "local", env=proxy.env)
    assert all(proxy.faults[name] for name in FAULTS)
    assert_undisturbed(s3, output, calm)


@pytest.mark.parametrize(("method", "part"), [("PUT", "/shards/1-"), ("PUT", "manifest.json"), ("GET", "/2.parquet")])
def test_an_outage_is_storage_trouble_and_never_the_datas_fault(s3, small, method, part):
    (arguments, calm), output = small, f"{s3.bucket()}/out"
    with Proxy(s3, lambda *request: "500" if request[0] == method and part in request[1] else None) as proxy:
        failed = cli_json(*arguments, "-o", f"s3://{output}", env=proxy.env | {"AWS_MAX_ATTEMPTS": "1"}, code=3)
    assert "run again; finished work is kept" in failed["error"]
    assert not s3.fs.exists(f"{output}/manifest.json")
    cli_json(*arguments, "-o", f"s3://{output}", env=s3.env)
    assert_undisturbed(s3, output, calm)


def test_a_worker_that_dies_just_after_its_write_leaves_no_duplicate(s3, cluster, small):
    (arguments, calm), output = small, f"{s3.bucket()}/out"
    killed = []

    def die_before_the_record(method, path):
        if method == "PUT" and "/records/" in path and not killed:
            killed.extend(actors(cluster.process))
            for actor in killed:
                actor.kill()
            return "cut_before"
        return None

    with Proxy(s3, die_before_the_record) as proxy:
        through = ["--output-storage-options", f"endpoint_url={proxy.env['AWS_ENDPOINT_URL']}"]
        cli_json(*arguments, "-o", f"s3://{output}", *through, "--ray-address", cluster.address, env=cluster.env)
    uploads = [path for method, path in proxy.requests if method == "PUT" and "/shards/" in path]
    assert len(uploads) > len(set(uploads)) == sum(path.startswith("shards/") for path in calm)
    assert_undisturbed(s3, output, calm)


def test_listings_of_more_than_a_thousand_keys(s3, tmp_path):
    bucket = s3.bucket()
    s3.fs.pipe({f"{bucket}/in/{number:04}.jsonl": b'{"text": "a"}\n' for number in range(1003)}, batch_size=4)
    arguments = f"s3://{bucket}/in", "-o", f"s3://{bucket}/out", "-t", GPT2, "--shard-bytes", "1"
    assert cli_json(*arguments, env=s3.env)["tokens"] == 2 * 1003
    s3.fs.pipe_file(f"{bucket}/in/1002.jsonl", b'{"text": "a b"}\n')
    again = cli_json(*arguments, env=s3.env)
    assert (again["shards_written"], again["shards_skipped"], again["tokens"]) == (1, 1002, 2 * 1003 + 1)
    assert len(s3.fs.ls(f"{bucket}/out/shards")) == 1003


@pytest.mark.parametrize("full", ["output", "temporary"])
def test_a_full_disk(s3, tmp_path, full):
    if subprocess.run(["unshare", "--map-root-user", "--mount", "true"]).returncode:
        pytest.skip("needs a mount namespace")
    source, disk, bucket = (
        write(tmp_path / "in.parquet", documents(40_000), group_rows=1000),
        tmp_path / "disk",
        s3.bucket(),
    )
    disk.mkdir()
    output, size = (disk / "out", "4m") if full == "output" else (f"s3://{bucket}/out", "1500k")
    options = ["-t", GPT2, "--format", "olmo", "--shard-bytes", "3000000"]
    run = shlex.join(map(str, [*COMMAND, "run", source, "-o", output, *options]))
    script = f"""
        mount -t tmpfs -o size={size} none {disk}
        {run}; echo $?; ls -A {disk} {disk}/out | grep -c -e shardsmith- -e manifest
        mount -o remount,size=100m {disk}
        {run} 2>/dev/null; echo $?
        cp -r {disk}/out {tmp_path}/out 2>/dev/null
    """
    env = s3.env | ({"TMPDIR": str(disk)} if full == "temporary" else {})
    done = subprocess.run(["unshare", "-rm", "bash", "-c", script], env=env, capture_output=True, text=True)
    assert done.stdout.split() == ["3", "0", "0"], done.stderr
    assert "No space left on device" in done.stderr
    assert "Traceback" not in done.stderr
    cli_json(source, "-o", tmp_path / "calm", *options)
    after = contents(tmp_path / "out") if full == "output" else stored(s3, f"{bucket}/out")
    assert after == contents(tmp_path / "calm")
    assert shardsmith.verify(tmp_path / "calm").ok


def test_the_run_finishes_though_its_tokenizer_vanishes(cluster, tmp_path, out):
    source, tokenizer = write(tmp_path / "in.parquet", ["a b"]), shutil.copytree(GPT2, tmp_path / "tokenizer")
    command = [*COMMAND, "run", source, "-o", out, "-t", tokenizer, "--ray-address", cluster.address]
    run = subprocess.Popen(command, env=cluster.env)
    while not (out / "shardsmith.json").exists() and run.poll() is None:
        time.sleep(0.005)
    shutil.rmtree(tokenizer)
    assert not (out / "shards").exists()
    assert (run.wait(), shardsmith.verify(out).tokens) == (0, 3)


def test_json_logs_are_json_throughout(tmp_path, out):
    source = write(tmp_path / "in\x1b[2J.parquet", ["a", None])
    done = cli("run", source, "-o", out, "-t", GPT2, "--log-format", "json")
    start, result = map(json.loads, done.stderr.splitlines())
    assert (start["event"], start["stage"], result["event"], result["level"]) == (
        "start",
        "tokenizing",
        "result",
        "info",
    )
    assert (result["command"], result["kept"], result["rejects"], done.stdout) == ("run", 1, {"empty": 1}, "")
    (tmp_path / "job.yaml").write_text("log_format: json\n")
    for how in ["--config", tmp_path / "job.yaml"], ["--log-format=json", "--workers", "0"]:
        done = cli("run", source.with_suffix(".gone"), "-o", out, "-t", GPT2, *how)
        (error,) = map(json.loads, done.stderr.splitlines())
        assert (error["event"], error["level"], error["exit_code"], done.returncode) == ("error", "error", 2, 2)
        assert "\x1b" not in done.stderr


# Last, as it leaves the cluster with a node of another kind.
@pytest.mark.parametrize("side", ["input", "output"])
def test_a_disk_that_one_node_lacks_is_refused_before_any_work(cluster, tmp_path, side):
    source = write(tmp_path / "input/in.parquet", documents(100), group_rows=10)
    (tmp_path / "output").mkdir()
    if not cluster.call(hide_from_one_node, tmp_path / side):
        pytest.skip("needs a mount namespace")
    arguments = source, "-o", tmp_path / "output", "-t", GPT2, "--shard-bytes", 1000, "--ray-address", cluster.address
    assert f"cannot see the {side}" in cli_json(*arguments, env=cluster.env, code=2)["error"]
    assert not (tmp_path / "output/shards").exists()
