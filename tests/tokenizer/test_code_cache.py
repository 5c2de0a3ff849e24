"""When the loops are compiled, where their code is kept, and which files are never loaded."""

import logging
import os
import subprocess
import sys
import tempfile
import threading
import time

import pytest

from shardsmith.tokenizer.kernels import code_cache, native
from tests.support import GPT2, cli, contents, documents, prose, write

LARGE = 1 << 30


@pytest.fixture(scope="module")
def code():
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("SHARDSMITH_WORD_CACHE", "always")
        assert native.Loader().request(0)
    return code_cache.read()


@pytest.fixture
def home(code, tmp_path, monkeypatch):
    """An empty home folder, with the folder for temporary files beside it."""
    for name in "SHARDSMITH_CACHE_DIR", "XDG_CACHE_HOME", "SHARDSMITH_WORD_CACHE":
        monkeypatch.delenv(name, raising=False)
    for name, folder in ("HOME", tmp_path / "home"), ("TMPDIR", tmp_path / "tmp"):
        folder.mkdir()
        monkeypatch.setenv(name, str(folder))
    monkeypatch.setattr(tempfile, "tempdir", None)
    return tmp_path / "home"


def wait_for_compiler():
    for thread in threading.enumerate():
        if thread.name == "shardsmith-compiler":
            thread.join()


def imports_of_a_run(texts, folder):
    source = write(folder / "in.parquet", texts)
    done = cli("run", source, "-o", folder / "out", "-t", GPT2, env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
    assert done.returncode == 0
    return {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}


def test_a_small_job_neither_imports_nor_starts_a_compiler(home, tmp_path):
    assert imports_of_a_run(prose(7000), tmp_path) & {"tokenizers", "numba", "llvmlite"} == {"tokenizers"}
    assert list(home.iterdir()) == []


def test_a_larger_job_that_finds_the_code_loads_it_without_numba(home, code, tmp_path):
    code_cache.write(code)
    assert imports_of_a_run(documents(100) * 200, tmp_path) & {"numba", "llvmlite"} == {"llvmlite"}


@pytest.mark.slow
def test_a_large_job_goes_on_while_the_code_compiles_even_with_nowhere_to_keep_it(home, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("SHARDSMITH_CACHE_DIR", str(tmp_path / "file/folder"))
    monkeypatch.setenv("NUMBA_DISABLE_JIT", "1")
    loader = native.Loader()
    assert loader.request(LARGE) is None
    wait_for_compiler()
    assert "look_up" in loader.request(0)
    assert contents(home) == {}


def test_a_compiler_that_fails_costs_only_a_warning(home, monkeypatch, caplog):
    monkeypatch.setattr(sys, "executable", "/bin/false")
    loader = native.Loader()
    loader.request(LARGE)
    wait_for_compiler()
    assert loader.request(LARGE) is None
    (record,) = [record for record in caplog.records if record.levelno == logging.WARNING]
    assert "cannot be compiled (exit code 1)" in record.getMessage()


def with_numba(source, folder):
    """Return an environment in which a run waits for the compiler, and importing Numba runs this source."""
    (folder / "numba.py").write_text(source)
    return os.environ | {"PYTHONPATH": str(folder), "SHARDSMITH_WORD_CACHE": "always"}


@pytest.mark.slow
def test_the_command_line_says_that_the_compiler_failed(home, tmp_path):
    source, env = write(tmp_path / "in.parquet", ["a"]), with_numba("raise ImportError('too old')", tmp_path)
    done = cli("run", source, "-o", tmp_path / "out", "-t", GPT2, env=env)
    assert done.returncode == 0
    assert "The word cache cannot be compiled (ImportError: too old)" in done.stderr


@pytest.mark.slow
def test_a_terminated_run_leaves_no_compiler_behind(home, tmp_path):
    pid = tmp_path / "pid"
    env = with_numba(f"import os, time\nos.symlink(str(os.getpid()), {str(pid)!r})\ntime.sleep(60)", tmp_path)
    arguments = ["run", write(tmp_path / "in.parquet", ["a"]), "-o", tmp_path / "out", "-t", GPT2]
    run = subprocess.Popen([sys.executable, "-m", "shardsmith", *arguments], env=env, stderr=subprocess.PIPE, text=True)
    while not pid.is_symlink() and run.poll() is None:
        time.sleep(0.05)
    run.terminate()
    assert "word cache" not in run.communicate(timeout=30)[1]
    assert run.returncode == 143
    with pytest.raises(ProcessLookupError):
        os.kill(int(pid.readlink().name), 0)


def test_a_compiler_that_was_interrupted_is_started_again(home, code, tmp_path, monkeypatch, caplog):
    (tmp_path / "numba.py").write_text("raise KeyboardInterrupt")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("SHARDSMITH_WORD_CACHE", "always")
    loader = native.Loader()
    assert loader.request(0) is None
    code_cache.write(code)
    assert "look_up" in loader.request(0)
    assert not [record for record in caplog.records if record.levelno == logging.WARNING]


def test_the_code_is_kept_where_only_its_user_can_read_it(home, code):
    code_cache.write(code)
    (file,) = home.glob(".cache/shardsmith/*")
    assert (file.stat().st_mode & 0o777, file.parent.stat().st_mode & 0o777) == (0o600, 0o700)
    assert code_cache.read() == code


def test_without_a_writable_home_the_code_is_kept_in_a_private_temporary_folder(home, code):
    (home / ".cache").touch()
    code_cache.write(code)
    assert len(list(home.parent.glob(f"tmp/shardsmith-kernels-{os.geteuid()}/*"))) == 1
    assert code_cache.read() == code


def flip_a_bit(file, monkeypatch):
    data = bytearray(file.read_bytes())
    data[len(data) // 2] ^= 1
    file.write_bytes(data)


def link_to_it(file, monkeypatch):
    file.symlink_to(file.rename(file.with_name("elsewhere")))


def be_another_user(file, monkeypatch):
    other = os.geteuid() + 1
    monkeypatch.setattr(os, "geteuid", lambda: other)


def change_the_processor(file, monkeypatch):
    monkeypatch.setattr(code_cache, "_key", lambda _: bytes(32))
    file.rename(file.with_name(f"kernels-{'0' * 32}.bin"))


@pytest.mark.parametrize(
    "spoil",
    [
        flip_a_bit,
        link_to_it,
        be_another_user,
        change_the_processor,
        lambda file, _: file.write_bytes(b""),
        lambda file, _: file.chmod(0o666),
        lambda file, _: file.parent.chmod(0o770),
    ],
)
def test_code_that_may_not_be_ours_is_not_loaded(home, code, monkeypatch, spoil):
    code_cache.write(code)
    spoil(next(home.glob(".cache/shardsmith/*")), monkeypatch)
    assert code_cache.read() is None
