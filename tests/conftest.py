"""The fixtures that all folders share, and the hooks that mark and order the tests."""

import compileall
import functools
import gc
import http.server
import json
import os
import subprocess
import threading
from collections import Counter

import pytest
from hypothesis import HealthCheck, settings

import shardsmith
from tests.support import CLEAN_TEXTS, GPT2, GPT2_EOS, MATERIAL, ORACLE_PYTHON, ROOT, framed, write
from tests.support.golden import copy_golden
from tests.support.makers import makers_oracle
from tests.support.ray_cluster import Cluster
from tests.support.s3 import S3Server, keep_off_real_clouds
from tests.support.tokenizer_cache import share_tokenizers

settings.register_profile("seeded", derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
settings.load_profile("seeded")

keep_off_real_clouds()
os.environ["SHARDSMITH_CACHE_DIR"] = str(ROOT / ".cache/kernels")


# A test that uses one of these fixtures gets the marker. pyproject.toml says what each marker means.
_MARKER_OF_FIXTURE = {
    "cluster": "ray",
    "head": "ray",
    "s3": "s3",
    "makers": "oracle",
    "oracle": "oracle",
    "trainers": "oracle",
    "opened": "slow",
}


def pytest_sessionstart():
    if not (MATERIAL / "ready").exists():
        pytest.exit("The test tokenizers are missing. Run `make test-fast` or `make test`, which fetch them.", 1)
    # Where Python may not cache bytecode, each of the many subprocesses would otherwise compile the package again.
    compileall.compile_dir(ROOT / "pipeline", quiet=2)
    # Vocabularies make many objects and no garbage.
    gc.set_threshold(100_000)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        for fixture in _MARKER_OF_FIXTURE.keys() & item.fixturenames:
            item.add_marker(_MARKER_OF_FIXTURE[fixture])
    # The files that start Ray take longest. If they ran last, one process would finish long after the other.
    ray_tests = Counter(item.path for item in items if item.get_closest_marker("ray"))
    items.sort(key=lambda item: -ray_tests[item.path])


def pytest_runtest_setup(item):
    if item.get_closest_marker("oracle") and not ORACLE_PYTHON.exists():
        pytest.fail("This test needs .venv-oracle. Run `make test`, which installs it.", pytrace=False)


@pytest.fixture(scope="session", autouse=True)
def shared_tokenizers():
    with pytest.MonkeyPatch.context() as monkeypatch:
        share_tokenizers(monkeypatch)
        yield


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def golden(tmp_path):
    """A copy of the outputs that the release wrote."""
    return copy_golden(tmp_path / "golden")


@pytest.fixture
def run_on(tmp_path, out):
    """A function that writes texts to one Parquet file, and tokenizes that file into `out`."""

    def run(texts, tokenizer=GPT2, **options):
        named = isinstance(tokenizer, str) and ":" not in tokenizer
        source = write(tmp_path / "in.parquet", texts)
        return shardsmith.run(source, out, MATERIAL / tokenizer if named else tokenizer, **options)

    return run


@pytest.fixture(scope="session")
def oracle():
    """A function that encodes texts with transformers, which runs in the oracle environment."""
    command = [ORACLE_PYTHON, ROOT / "tests/support/oracle/encode.py"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:

        def ask(folder, texts, add_special_tokens=False):
            print(json.dumps([str(MATERIAL / folder), texts, add_special_tokens]), file=process.stdin, flush=True)
            return json.loads(process.stdout.readline())

        yield ask


@pytest.fixture(scope="session")
def makers():
    """A function that encodes texts with the library of a tokenizer's makers, such as llama-models."""
    with makers_oracle() as ask:
        yield ask


@pytest.fixture
def clean(oracle):
    """The GPT-2 ids of each of `CLEAN_TEXTS`, with EOS."""
    return framed(oracle, "gpt2", CLEAN_TEXTS, GPT2_EOS)


@pytest.fixture
def with_bos(oracle):
    """The Mistral ids of each of `CLEAN_TEXTS`, with BOS and EOS."""
    return framed(oracle, "mistral", CLEAN_TEXTS, eos=2, bos=1)


@pytest.fixture(scope="session")
def trainers(tmp_path_factory):
    """A proxy for support/oracle/trainers.py. Calls take keywords, and a tool's error becomes a RuntimeError."""
    script = ROOT / "tests/support/oracle/trainers.py"
    command = [ORACLE_PYTHON, script, MATERIAL, tmp_path_factory.mktemp("trainers")]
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


@pytest.fixture(scope="session")
def s3(tmp_path_factory):
    with S3Server(tmp_path_factory.mktemp("s3")) as server:
        yield server


@pytest.fixture(scope="module")
def cluster():
    with Cluster() as running:
        yield running


@pytest.fixture
def hub_without_models(tmp_path):
    """A web server that answers 404 to everything."""
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path / "nothing")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()
