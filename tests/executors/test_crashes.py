"""Documents that crash their process. The words that do so are in poison/sitecustomize.py."""

import os
import signal

import pytest

import shardsmith
from tests.support import GPT2, cli, cli_json, contents, ids, rejects, write
from tests.support.ray_cluster import poisoned

ENV = poisoned(dict(os.environ))


@pytest.mark.ray
def test_a_document_that_always_kills_its_worker_is_a_reject_on_either_executor(tmp_path, out):
    texts = ["a"] * 700
    texts[300], texts[699] = "b SEGFAULT-HERE", "KILLED-HERE"
    write(tmp_path / "in/bad.parquet", texts, id=list(range(700)))
    write(tmp_path / "in/good.parquet", ["b"])
    result = cli_json(tmp_path / "in", "-o", out, "-t", GPT2, "--executor", "ray", env=ENV)
    assert (result["kept"], result["rejects"]) == (699, {"worker_crash": 2})
    assert ids(out) == [[64, 50256]] * 698 + [[65, 50256]]
    assert [(row["source"], row["row"], row["id"], row["detail"], row["excerpt"]) for row in rejects(out)] == [
        ("bad.parquet", 300, "300", "it alone crashed a fresh process twice (segmentation fault)", "b SEGFAULT-HERE"),
        ("bad.parquet", 699, "699", "it alone crashed a fresh process twice (killed)", "KILLED-HERE"),
    ]
    assert shardsmith.verify(out).ok

    # A thread takes its process with it, so it is the next run that finds the document.
    arguments = tmp_path / "in", "-o", tmp_path / "threads", "-t", GPT2
    assert cli("run", *arguments, env=ENV).returncode == -signal.SIGSEGV
    cli_json(*arguments, env=ENV)
    assert contents(tmp_path / "threads") == contents(out)


@pytest.mark.slow
def test_a_document_that_exhausts_memory_costs_only_itself(tmp_path, out):
    source = write(tmp_path / "in.parquet", ["a", "EXHAUSTS-MEMORY", "b"])
    assert cli_json(source, "-o", out, "-t", GPT2, env=ENV)["rejects"] == {"worker_crash": 1}
    assert (ids(out), rejects(out)[0]["detail"].endswith("(out of memory)")) == ([[64, 50256], [65, 50256]], True)


@pytest.mark.slow
def test_a_crash_that_no_document_causes_alone_rejects_nothing(tmp_path, out):
    arguments = write(tmp_path / "in.parquet", ["ONLY-TOGETHER", "a", "ONLY-TOGETHER"]), "-o", out, "-t", GPT2
    assert cli("run", *arguments, env=ENV).returncode == -signal.SIGABRT
    error = cli_json(*arguments, env=ENV, code=3)["error"]
    assert "in.parquet keeps crashing its process (aborted), and no single document does so" in error
    assert rejects(out) == []
    assert cli_json(*arguments)["kept"] == 3
