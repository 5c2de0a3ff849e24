"""The Ray executor: a private instance, a named cluster, and the caller's own session."""

import os
import re
import shutil
import signal
import subprocess
import sys
import time
from unittest import mock

import psutil
import pytest

import shardsmith
from shardsmith.executors.ray import actor_pool
from tests.support import COMMAND, GPT2, MATERIAL, cli, cli_json, contents, documents, write

pytestmark = pytest.mark.ray


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    folder = tmp_path_factory.mktemp("corpus")
    write(folder / "large.parquet", [None, *documents(3000)], group_rows=100)
    for number in range(20):
        write(folder / f"tiny-{number}.parquet", [f"file {number}"], id=[number])
    return folder


@pytest.fixture(scope="module")
def slow(tmp_path_factory):
    """Arguments for a run that takes some seconds: one file of many row groups."""
    source = write(tmp_path_factory.mktemp("slow") / "in.parquet", documents(160_000), group_rows=1000)
    return [source, "-t", MATERIAL / "t5", "--max-unknown-share", "1", "--shard-bytes", "1000000", "--workers", "2"]


def in_threads(corpus, folder, tokenizer=GPT2, **options):
    shardsmith.run(corpus, folder / "threads", tokenizer, executor="local", shard_bytes=50_000, **options)
    return contents(folder / "threads")


def test_ray_gives_the_bytes_of_threads_without_noise(corpus, out, tmp_path):
    done = cli("run", corpus, "-o", out, "-t", GPT2, "--executor", "ray", "--shard-bytes", 50_000, "--pad-to", 128)
    assert (done.returncode, done.stdout) == (0, "")
    assert all(line.startswith(("Tokenizing", "Complete: ", "  ")) for line in done.stderr.splitlines()), done.stderr
    assert contents(out) == in_threads(corpus, tmp_path, pad_to=128)


def test_the_api_leaves_the_callers_process_alone(corpus, out, tmp_path):
    before = dict(os.environ), signal.getsignal(signal.SIGTERM), psutil.Process().children(recursive=True)
    shardsmith.run(corpus, out, "tiktoken:cl100k_base", executor="ray", workers=3, shard_bytes=50_000)
    assert before == (dict(os.environ), signal.getsignal(signal.SIGTERM), psutil.Process().children(recursive=True))
    assert contents(out) == in_threads(corpus, tmp_path, "tiktoken:cl100k_base")


def test_a_file_that_fails_on_an_actor_is_named(tmp_path, out):
    write(tmp_path / "in/good.parquet", ["a"])
    bad = write(tmp_path / "in/bad.parquet", documents(100))
    bad.write_bytes(b"PAR1" + bytes(200) + bad.read_bytes()[204:])
    result = cli_json(tmp_path / "in", "-o", out, "-t", GPT2, "--executor", "ray", code=1)
    assert (list(result["unreadable_files"]), result["shards_written"]) == (["bad.parquet"], 1)


@pytest.mark.skipif(not shutil.which("strace"), reason="needs strace")
def test_a_private_instance_talks_to_loopback_only(corpus, out, tmp_path):
    trace = [
        "strace",
        "-f",
        "--seccomp-bpf",
        "-o",
        tmp_path / "trace",
        "-e",
        "trace=connect,bind,sendto,execve",
        "-s",
        "200",
    ]
    subprocess.run([*trace, *COMMAND, "run", corpus, "-o", out, "-t", GPT2, "--executor", "ray"], check=True)
    text = (tmp_path / "trace").read_text()
    addresses = set(re.findall(r'(?:inet_addr\(|inet_pton\(AF_INET6, )"([^"]+)"', text))
    assert addresses
    assert addresses <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
    assert "raylet" in text
    assert "dashboard.py" not in text


def test_ray_still_starts_its_api_server_where_we_stop_it():
    program = """
import inspect
from shardsmith.executors.ray.session import loopback_only
with loopback_only():
    from ray._private import node
source = inspect.getsource(node)
assert source.count("services.start_api_server(") == 1
assert "services.start_api_server(" in inspect.getsource(node.Node.start_api_server)
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def start(arguments, out):
    """A run on Ray that has finished its first unit."""
    process = psutil.Popen([*COMMAND, "run", *arguments, "-o", out, "--executor", "ray"], stderr=subprocess.PIPE)
    while not list(out.glob("records/*.json")):
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.01)
    return process


def actors(process):
    return [child for child in process.children(recursive=True) if "MapWorker" in str(child.as_dict(["cmdline"]))]


def test_one_large_file_uses_every_actor(slow, out):
    process = start(slow, out)
    writers = set()
    while process.poll() is None:
        try:
            writers |= {actor.pid for actor in actors(process) for file in actor.open_files() if str(out) in file.path}
        except psutil.Error:
            continue
    assert (process.returncode, len(writers)) == (0, 2)


def test_a_killed_actor_changes_nothing(slow, out, tmp_path):
    process = start(slow, out)
    actors(process)[0].kill()
    assert process.wait() == 0
    cli_json(*slow, "-o", tmp_path / "calm")
    assert contents(out) == contents(tmp_path / "calm")


def test_two_cores_share_an_actor_for_parquet_text_and_survive_its_death(out, tmp_path):
    source = write(tmp_path / "in.parquet", documents(60_000), group_rows=500)
    arguments = [source, "-t", GPT2, "--shard-bytes", "200000"]
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, sorted(cores)[:2])
    try:
        process = start(arguments, out)
    finally:
        os.sched_setaffinity(0, cores)
    (actor,) = actors(process)
    actor.kill()
    assert process.wait() == 0
    cli_json(*arguments, "-o", tmp_path / "calm")
    assert contents(out) == contents(tmp_path / "calm")


def run_with_two_retries(source, out):
    with mock.patch.object(actor_pool, "_RETRIES", 2), pytest.raises(shardsmith.StorageError) as caught:
        shardsmith.run(source, out, GPT2)
    return str(caught.value)


def test_a_unit_whose_actor_always_dies_is_not_retried_for_ever_and_rejects_nothing(cluster, tmp_path, out):
    source = write(tmp_path / "in.parquet", ["KILLS-ITS-ACTOR"])
    assert "Ray could not finish the job" in cluster.call(run_with_two_retries, source, out)
    assert contents(out, "re*/*") == {}


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_no_process_outlives_a_stopped_run(slow, out, number):
    process = start(slow, out)
    children = process.children(recursive=True)
    process.send_signal(number)
    assert b"Traceback" not in process.communicate()[1]
    _, alive = psutil.wait_procs(children, timeout=5)
    assert [child for child in alive if child.status() != psutil.STATUS_ZOMBIE] == []


def test_a_cluster_that_does_not_answer_is_cluster_trouble(corpus, out):
    assert (
        "No Ray cluster answers"
        in cli_json(corpus, "-o", out, "-t", GPT2, "--ray-address", "127.0.0.1:9", code=3)["error"]
    )


def test_a_named_cluster_is_joined_and_left_running(cluster, corpus, tmp_path):
    expected = in_threads(corpus, tmp_path)
    ways = {"flag": (["--ray-address", cluster.address], {}), "variable": ([], {"RAY_ADDRESS": "auto"})}
    for name, (flags, env) in ways.items():
        result = cli_json(
            corpus, "-o", tmp_path / name, "-t", GPT2, "--shard-bytes", 50_000, *flags, env=cluster.env | env
        )
        assert result["executor"] == "ray"
        assert contents(tmp_path / name) == expected


def run_in_session(corpus, out):
    import ray.data

    result = shardsmith.run(corpus, out, GPT2, shard_bytes=50_000)
    return result.executor, ray.data.range(3).count(), ray.data.DataContext.get_current().enable_progress_bars


def test_the_callers_session_is_used_and_left_as_it_was(cluster, corpus, out, tmp_path):
    assert cluster.call(run_in_session, corpus, out) == ("ray", 3, True)
    assert contents(out) == in_threads(corpus, tmp_path)
