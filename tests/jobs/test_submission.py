"""jobs/ and docker/: submissions to a real head, the Slurm script's decisions, and the manifests."""

import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import tomllib
from contextlib import suppress
from importlib import metadata
from pathlib import Path

import psutil
import pytest
import yaml
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

import shardsmith
from shardsmith.cli.parser import parse
from shardsmith.commands import COMMANDS
from tests.support import GPT2, GPT2_EOS, MATERIAL, ROOT, contents, documents, ids, write
from tests.support.jobs import UNSHARE, Head, wait_for

SUBMIT = [sys.executable, ROOT / "jobs/submit.py"]
HEAD_SECRET, CLIENT_SECRET = "secret-that-the-head-holds", "secret-that-the-client-holds"


@pytest.fixture(scope="module")
def head():
    if not shutil.which("unshare") or subprocess.run([*UNSHARE, "true"]).returncode:
        assert not os.environ.get("CI"), "CI must submit a real job"
        pytest.skip("needs network namespaces")
    # Ray's sockets need a short path.
    with tempfile.TemporaryDirectory(prefix="ray-", dir="/tmp", ignore_cleanup_errors=True) as folder:
        started = Head(Path(folder), TOKENS_SECRET=HEAD_SECRET)
        try:
            started.wait_until_ready()
            yield started
        finally:
            started.close()


def job_of(stderr):
    return re.search(r"shardsmith-[0-9a-f]{12}", stderr)[0]


def test_a_job_runs_on_the_cluster_it_was_sent_to_and_ray_learns_no_secret(head, tmp_path, out):
    source = write(tmp_path / "in.parquet", [None, *documents(300)], group_rows=100)
    settings = {"inputs": str(source), "tokenizer": str(GPT2), "output_storage_options": {"secret": "${TOKENS_SECRET}"}}
    (tmp_path / "my job.yaml").write_text(yaml.safe_dump(settings))
    client = {"cwd": tmp_path, "env": {"AWS_SECRET_ACCESS_KEY": CLIENT_SECRET}}
    done = head.run(*SUBMIT, "run", "--config", "my job.yaml", "-o", out, **client)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "Complete: " in done.stdout
    shardsmith.run(source, tmp_path / "threads", GPT2, executor="local")
    assert contents(out) == contents(tmp_path / "threads")

    job = head.get(f"/api/jobs/{job_of(done.stderr)}")
    actors = head.get("/api/v0/actors")["data"]["result"]["result"]
    assert any(actor["job_id"] == job["job_id"] and "MapWorker" in actor["class_name"] for actor in actors)
    assert job["runtime_env"]["env_vars"]["RAY_DATA_USAGE_DISABLED"] == "1"
    kept = (json.dumps(job) + done.stdout + done.stderr).encode() + b"".join(contents(head.folder).values())
    for secret in HEAD_SECRET, CLIENT_SECRET, head.env["RAY_AUTH_TOKEN"]:
        assert secret.encode() not in kept


def test_counters_reach_the_clusters_metrics(head, tmp_path, out):
    def counters():
        return re.findall(r'^ray_shardsmith_rejects_total{.*"invalid_utf8".*} (.*)', head.metrics(), re.M)

    source = write(tmp_path / "in.parquet", [b"a", b"\xff", b"\xfe"])
    assert head.run(*SUBMIT, "run", source, "-o", out, "-t", GPT2).returncode == 0
    assert wait_for(counters, 30) == ["2.0"]


def test_the_example_job_filters_tokenizes_and_verifies(head, tmp_path, out):
    source = write(tmp_path / "in.parquet", ["a b", "a", "b c"])
    done = head.run(*SUBMIT, ROOT / "jobs/filter_and_tokenize.py", source, out, GPT2, "--min-characters", 2)
    assert (done.returncode, "Verified 2 documents" in done.stdout) == (0, True), done.stdout + done.stderr
    assert ids(out) == [[64, 275, GPT2_EOS], [65, 269, GPT2_EOS]]


def test_the_exit_code_and_the_message_reach_the_submitter(head, tmp_path, out):
    done = head.run(*SUBMIT, "run", write(tmp_path / "in.parquet", ["a"]), "-o", out, "-t", GPT2, "--pad-too=8")
    assert (done.returncode, "Did you mean '--pad-to'?" in done.stdout) == (2, True), done.stdout + done.stderr


def test_a_running_job_is_followed_by_name_and_a_signal_stops_it(head, tmp_path):
    script = tmp_path / "wait.py"
    script.write_text("import sys, time\nprint('got', sys.argv[1:])\ntime.sleep(600)")
    first = head.start(*SUBMIT, "--name", "nightly", script, "two words", "$HOME")
    assert "got ['two words', '$HOME']\n" in first.stdout
    first.kill()
    job = job_of(first.communicate()[1])

    second = head.start(*SUBMIT, "--name", "nightly", script, "other")
    assert f"Following the running job {job}" in second.stderr.readline()
    [running] = head.descendants("shardsmith_job.py")
    second.send_signal(signal.SIGTERM)
    second.communicate()
    assert (second.returncode, head.get(f"/api/jobs/{job}")["status"]) == (143, "STOPPED")
    assert not running.is_running() or running.status() == psutil.STATUS_ZOMBIE


def test_ray_job_stop_leaves_no_process_and_no_half_shard(head, tmp_path, out):
    # One unit that takes long enough to be stopped while it is being written.
    source = write(tmp_path / "in.parquet", documents(20_000) * 20, group_rows=1000)
    options = ["-t", MATERIAL / "t5", "--max-unknown-share", 1, "--shard-bytes", 1 << 30]
    submitter = head.start(*SUBMIT, "run", source, "-o", out, *options)
    job = job_of(submitter.stderr.readline())

    def writers():
        assert submitter.poll() is None, submitter.communicate()
        with suppress(psutil.Error):
            return [actor for actor in head.descendants("MapWorker") if str(out) in str(actor.open_files())]

    processes = [*wait_for(writers), *head.descendants("bin/shardsmith"), *head.descendants("ray.driver")]
    assert len(processes) >= 3
    assert head.run("ray", "job", "stop", "--address", "http://127.0.0.1:8265", job).returncode == 0
    submitter.communicate()
    assert submitter.returncode == 143
    _, alive = psutil.wait_procs(processes, timeout=20)
    assert [process for process in alive if process.status() != psutil.STATUS_ZOMBIE] == []
    assert not (out / "manifest.json").exists()
    assert contents(out, "shards/*") == {}

    # Ray kills the actor, so its hidden scratch file is for the next run to remove.
    write(source, ["Hello"])
    shardsmith.run(source, out, MATERIAL / "t5", max_unknown_share=1, shard_bytes=1 << 30)
    assert contents(out, ".*.tmp") == {}


@pytest.mark.parametrize(
    ("flags", "env", "code", "message"),
    [
        ([], {"RAY_AUTH_TOKEN": "wrong"}, 2, "RAY_AUTH_TOKEN"),
        (["--address", "http://127.0.0.1:9"], {"RAY_ADDRESS": "http://127.0.0.1:8265"}, 3, "Failed to connect"),
    ],
)
def test_only_a_cluster_that_does_not_answer_is_worth_a_retry(head, flags, env, code, message):
    done = head.run(*SUBMIT, *flags, "verify", "/tokens", env=env)
    assert (done.returncode, message in done.stderr) == (code, True), done.stderr


@pytest.mark.parametrize(
    ("words", "file", "message"),
    [
        ("run in --output-storage-options secret=hunter2", "", "credential"),
        ("""run in '--input-storage-options=client_kwargs={"aws_session_token": "hunter2"}'""", "", "credential"),
        ("run https://me:hunter2@example.org/in", "", "credential"),
        (f"run in --eos {CLIENT_SECRET}", "", "the value of HF_TOKEN"),
        ("run --config file", "output_storage_options: {key: hunter2}", "credential"),
        ("--runtime-env file run in", "env_vars: {AWS_SECRET_ACCESS_KEY: hunter2}", "AWS_SECRET_ACCESS_KEY"),
        ("run --config file", "secret: [hunter2", "not a YAML mapping"),
        ("run --config missing", "", "Cannot read missing"),
        ("run in -o tokens", "", "a folder that Ray deletes"),
        ("run --config=file", "output: tokens", "a folder that Ray deletes"),
        ("--address auto run in", "", "Jobs API"),
    ],
)
def test_what_must_not_be_submitted_is_refused(tmp_path, words, file, message):
    (tmp_path / "file").write_text(file)
    env = os.environ | {"RAY_API_SERVER_ADDRESS": "http://127.0.0.1:9", "HF_TOKEN": CLIENT_SECRET}
    done = subprocess.run([*SUBMIT, *shlex.split(words)], cwd=tmp_path, env=env, capture_output=True, text=True)
    assert (done.returncode, message in done.stderr) == (2, True), done.stderr
    assert "hunter2" not in done.stderr
    assert CLIENT_SECRET not in done.stderr


@pytest.fixture
def slurm(tmp_path):
    """Starts the script on one node. Stand-ins for Slurm's commands note their calls in `calls`."""
    folder = tmp_path / "bin"
    folder.mkdir()

    def start(*arguments, shardsmith=None, state="RUNNING", **variables):
        programs = {"squeue": f"echo {state}", "scontrol": f'echo "$@" >> {tmp_path}/calls', "ray": "exit 99"}
        for name, body in (programs | ({"shardsmith": shardsmith} if shardsmith else {})).items():
            (folder / name).write_text(f"#!/bin/sh\n{body}\n")
            (folder / name).chmod(0o755)
        path = os.pathsep.join([str(folder), str(Path(sys.executable).parent), os.environ["PATH"]])
        env = os.environ | {"PATH": path, "SLURM_JOB_ID": "7", "SLURM_JOB_NUM_NODES": "1"} | variables
        return psutil.Popen(["bash", ROOT / "jobs/slurm.sbatch", *arguments], env=env, stdout=subprocess.PIPE)

    (tmp_path / "calls").touch()
    start.requeued = lambda: (tmp_path / "calls").read_text() == "requeue 7\n"
    return start


def test_one_slurm_node_needs_no_cluster(slurm, tmp_path, out):
    source = write(tmp_path / "my text.parquet", ["Hello"])
    job = slurm("run", source, "-o", out, "-t", GPT2, "--json", RAY_ADDRESS="127.0.0.1:9")
    assert json.loads(job.communicate()[0])["executor"] == "local"
    assert (job.returncode, ids(out), slurm.requeued()) == (0, [[15496, GPT2_EOS]], False)


@pytest.mark.parametrize(
    ("code", "options", "requeued"),
    [
        (1, {}, False),
        (2, {}, False),
        (4, {}, False),
        (3, {"SLURM_RESTART_COUNT": "4"}, True),
        (3, {"SLURM_RESTART_COUNT": "5"}, False),
        (3, {"state": "COMPLETING"}, False),
    ],
)
def test_slurm_requeues_only_where_that_helps(slurm, code, options, requeued):
    job = slurm("run", shardsmith=f"exit {code}", **options)
    job.communicate()
    assert (job.returncode, slurm.requeued()) == (code, requeued)


@pytest.mark.parametrize(("number", "code", "requeued"), [(signal.SIGUSR1, 3, True), (signal.SIGTERM, 143, False)])
def test_slurms_time_limit_requeues_and_scancel_does_not(slurm, number, code, requeued):
    job = slurm("run", shardsmith="echo $$; exec sleep 600")
    run = psutil.Process(int(job.stdout.readline()))
    job.send_signal(number)
    job.communicate()
    assert (job.returncode, slurm.requeued(), run.is_running()) == (code, requeued, False)


def test_a_ray_head_that_does_not_start_requeues_the_slurm_job(slurm):
    job = slurm("run", shardsmith="echo ran", SLURM_JOB_NUM_NODES="2")
    assert (job.communicate()[0], job.returncode, slurm.requeued()) == (b"", 3, True)


@pytest.mark.skipif(not shutil.which("shellcheck"), reason="needs shellcheck")
def test_the_shell_scripts_pass_shellcheck():
    subprocess.run(["shellcheck", ROOT / "jobs/slurm.sbatch", ROOT / "docker/demo.sh"], check=True)


KUBERNETES = {
    resource["kind"]: resource
    for path in ROOT.glob("jobs/kuberay/*.yaml")
    for resource in yaml.safe_load_all(path.read_text())
}


def test_the_nightly_job_does_not_retry_a_bug():
    rules = KUBERNETES["CronJob"]["spec"]["jobTemplate"]["spec"]["podFailurePolicy"]["rules"]
    final = [code for rule in rules if rule["action"] == "FailJob" for code in rule["onExitCodes"]["values"]]
    assert (4 in final, 3 in final) == (True, False)


@pytest.mark.parametrize(
    ("codes", "tries"),
    [([0], 1), ([1], 1), ([2], 1), ([4], 1), ([143], 1), ([3, 0], 2), ([137, 4], 2), ([3, 3, 3, 0], 3)],
)
def test_the_ray_job_retries_only_what_may_pass(codes, tries, tmp_path):
    job = KUBERNETES["RayJob"]["spec"]
    assert job["backoffLimit"] == 0
    program = tmp_path / "shardsmith"
    program.write_text('#!/bin/sh\necho "$1"\ncode=$(head -n 1 codes)\nsed -i 1d codes\nexit $code\n')
    program.chmod(0o755)
    (tmp_path / "codes").write_text("".join(f"{code}\n" for code in codes))
    env = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "SHARDSMITH_RETRY_SECONDS": "0"}
    command = shlex.split(job["entrypoint"].replace("/opt/shardsmith", str(ROOT)))
    done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (codes[tries - 1], "run\n" * tries)


CLUSTERS = [KUBERNETES["RayJob"]["spec"]["rayClusterSpec"], KUBERNETES["RayCluster"]["spec"]]
SERVICES = yaml.safe_load((ROOT / "docker/compose.yaml").read_text())["services"]
DOCKERFILE = (ROOT / "docker/Dockerfile").read_text()
PINS = {
    canonicalize_name(name): version
    for name, version in re.findall(r"^(\S+)==(\S+)$", (ROOT / "requirements/constraints.txt").read_text(), re.M)
}


def every(key, tree):
    """The values of this key, at any depth."""
    if isinstance(tree, dict) and key in tree:
        yield tree[key]
    for branch in tree.values() if isinstance(tree, dict) else tree if isinstance(tree, list) else []:
        yield from every(key, branch)


def test_the_manifests_commands_and_settings_are_valid(tmp_path):
    (tmp_path / "job.yaml").write_text(KUBERNETES["ConfigMap"]["data"]["job.yaml"])
    [[submitter]] = every("containers", KUBERNETES["CronJob"])
    assert submitter["command"][1] == "/opt/shardsmith/jobs/submit.py"
    commands = [submitter["args"], shlex.split(KUBERNETES["RayJob"]["spec"]["entrypoint"])[3:]]
    commands += map(shlex.split, re.findall(r"jobs/submit.py (.*)", SERVICES["demo"]["command"][-1]))
    assert len(commands) == 4
    for words in commands:
        given = parse(words)
        del given["json"]
        file = given.pop("config")
        assert file in (None, "/etc/shardsmith/job.yaml")
        settings = COMMANDS[given.pop("command")].resolve(given | {"config": file and tmp_path / "job.yaml"})
        for [group] in (cluster["workerGroupSpecs"] for cluster in CLUSTERS if file):
            assert settings.workers == group["maxReplicas"] * int(group["rayStartParams"]["num-cpus"])


def test_ray_accepts_every_nodes_flags_and_none_asks_the_cloud():
    nodes = [
        [word.replace("${SHARDSMITH_WORKER_CPUS:-2}", "2") for word in SERVICES[name]["command"][2:]]
        for name in ("head", "worker")
    ]
    for flags in every("rayStartParams", CLUSTERS):
        # As KubeRay writes them for bash.
        nodes.append(shlex.split(" ".join(f"--{name}={value}".removesuffix("=true") for name, value in flags.items())))
    program = """
import json, sys
from ray.scripts.scripts import start
for words in json.load(sys.stdin):
    given = start.make_context("start", words).params
    print(given["num_gpus"], json.loads(given["resources"]), given["disable_usage_stats"])
"""
    parsed = subprocess.check_output([sys.executable, "-c", program], input=json.dumps(nodes), text=True)
    assert parsed.splitlines() == ["0 {'TPU': 0} True"] * 6


def test_nothing_runs_as_root_holds_a_secret_or_is_open_to_others():
    pods = [spec for spec in every("spec", KUBERNETES) if "containers" in spec]
    assert [pod["securityContext"]["runAsUser"] for pod in pods] == [1000] * 6
    assert re.findall(r"^USER (.*)", DOCKERFILE, re.M) == ["1000:1000"]
    assert [cluster["authOptions"]["mode"] for cluster in CLUSTERS] == ["token"] * 2
    assert "Secret" not in KUBERNETES
    assert [port.partition(":")[0] for ports in every("ports", SERVICES) for port in ports] == ["127.0.0.1"] * 2
    for name, service in SERVICES.items():
        wanted = ["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"] + ["RAY_AUTH_TOKEN"] * (name != "seaweedfs")
        assert all(re.fullmatch(r"\$\{\w+:\?.*\}", service["environment"][variable]) for variable in wanted)


def test_the_versions_agree():
    weed = re.search(r"seaweedfs=(\S+)", (ROOT / ".ci/run").read_text())[1]
    image = f"shardsmith:{shardsmith.__version__}"
    assert set(every("image", [KUBERNETES, SERVICES])) == {image, f"chrislusf/seaweedfs:{weed}"}
    assert set(re.findall(r"shardsmith:[\d.]+", DOCKERFILE + (ROOT / "docs/guides/clusters.md").read_text())) == {image}
    assert set(every("rayVersion", CLUSTERS)) == {PINS["ray"]}
    python = re.search(r"^ARG BASE=python:(\d+\.\d+\.\d+)-", DOCKERFILE, re.M)[1]
    assert python in SpecifierSet(tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["requires-python"])


def test_everything_that_the_image_installs_is_pinned():
    wanted = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    waiting, seen = [Requirement(text) for text in [*wanted, re.search(r'"(ray\[.*\])"', DOCKERFILE)[1]]], set()
    while waiting:
        name = canonicalize_name((requirement := waiting.pop()).name)
        for extra in {"", *requirement.extras}:
            if (name, extra) not in seen:
                seen.add((name, extra))
                needs = map(Requirement, metadata.requires(name) or [])
                waiting += [need for need in needs if not need.marker or need.marker.evaluate({"extra": extra})]
    assert {name for name, _ in seen} - PINS.keys() == set()
