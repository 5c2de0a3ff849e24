import functools
import http.server
import json
import os
import shutil
import socket
import subprocess
import sys
import threading
import time
import uuid
from contextlib import ExitStack
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

import shardsmith
from support import GPT2, MATERIAL, ROOT, write

settings.register_profile("seeded", derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
settings.load_profile("seeded")

# No test may reach a real cloud or cluster, whatever the developer's shell holds.
for name in [name for name in os.environ if name.startswith(("AWS_", "RAY_", "FSSPEC_"))]:
    del os.environ[name]
os.environ.update(
    AWS_ACCESS_KEY_ID="test-access-key",
    AWS_SECRET_ACCESS_KEY="test-secret-key",
    AWS_ENDPOINT_URL="http://127.0.0.1:9",
    AWS_DEFAULT_REGION="us-east-1",
    AWS_EC2_METADATA_DISABLED="true",
    TIKTOKEN_CACHE_DIR=str(MATERIAL / "tiktoken"),
)


def pytest_sessionstart():
    if not (MATERIAL / "ready").exists():
        pytest.exit("The test tokenizers are missing. Run `make test`, which fetches them.", 1)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def run_on(tmp_path, out):
    """Run on one Parquet file of these texts, into `out`."""

    def run(texts, tokenizer=GPT2, **options):
        named = isinstance(tokenizer, str) and ":" not in tokenizer
        source = write(tmp_path / "in.parquet", texts)
        return shardsmith.run(source, out, MATERIAL / tokenizer if named else tokenizer, **options)

    return run


@pytest.fixture(scope="session")
def oracle():
    """transformers, with its own older tokenizers, in another environment."""
    command = [ROOT / ".venv-oracle/bin/python", ROOT / "tests/oracle/encode.py"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:

        def ask(folder, texts, add_special_tokens=False):
            print(json.dumps([str(MATERIAL / folder), texts, add_special_tokens]), file=process.stdin, flush=True)
            return json.loads(process.stdout.readline())

        yield ask


@pytest.fixture(scope="session")
def trainers(tmp_path_factory):
    """The functions of oracle/trainers.py, by keyword. What a tool raises there is a RuntimeError here."""
    script = ROOT / "tests/oracle/trainers.py"
    command = [ROOT / ".venv-oracle/bin/python", script, MATERIAL, tmp_path_factory.mktemp("trainers")]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:

        def ask(name, /, **arguments):
            print(json.dumps([name, arguments], default=os.fspath), file=process.stdin, flush=True)
            if not (line := process.stdout.readline()):
                pytest.fail(f"The oracle process died in {name} with status {process.wait()}")
            answer = json.loads(line)
            if "error" in answer:
                raise RuntimeError(answer["error"])
            return answer["result"]

        class Trainers:
            def __getattr__(self, name):
                if name.startswith("_"):
                    raise AttributeError(name)
                return functools.partial(ask, name)

        yield Trainers()


def free_ports(count):
    with ExitStack() as stack:
        sockets = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [server.getsockname()[1] for server in sockets]


class S3Server:
    """SeaweedFS where it is installed, else moto."""

    def __init__(self, folder):
        self.checks_keys = bool(weed := shutil.which("weed"))
        assert weed or not os.environ.get("CI"), "CI must test against SeaweedFS"
        names = [f"-{part}.port{kind}" for part in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")]
        ports = free_ports(len(names))
        self.endpoint = f"http://127.0.0.1:{ports[0]}"
        if weed:
            command = [weed, "server", f"-dir={folder}", "-ip=127.0.0.1", "-s3", "-s3.port.iceberg=0"]
            command += ["-master.volumeSizeLimitMB=64", "-volume.max=500"]
            command += [f"{name}={port}" for name, port in zip(names, ports, strict=True)]
        else:
            command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(ports[0])]
        with Path(folder, "log").open("w") as log:
            self.process = subprocess.Popen(command, stdout=log, stderr=log)

    def wait_until_ready(self):
        import s3fs

        self.fs = s3fs.S3FileSystem(endpoint_url=self.endpoint, use_listings_cache=False)
        deadline = time.monotonic() + 90
        while True:
            try:
                return self.fs.pipe_file(f"{self.bucket()}/ready", b"1")
            except Exception:
                if time.monotonic() > deadline or self.process.poll() is not None:
                    raise
                time.sleep(0.5)

    def bucket(self):
        self.fs.mkdir(name := f"bucket-{uuid.uuid4().hex[:12]}")
        return name

    @property
    def env(self):
        return os.environ | {"AWS_ENDPOINT_URL": self.endpoint}


@pytest.fixture(scope="session")
def s3(tmp_path_factory):
    server = S3Server(tmp_path_factory.mktemp("s3"))
    try:
        server.wait_until_ready()
        yield server
    finally:
        server.process.kill()
        server.process.wait()


@pytest.fixture
def hub_without_models(tmp_path):
    """A web server that answers 404 to everything."""
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path / "nothing")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()
