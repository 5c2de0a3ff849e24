"""A private instance starts only on releases of Ray that are known to stay on loopback."""

import os
from types import SimpleNamespace

import pytest

from shardsmith.config.groups import ExecutorConfig
from shardsmith.executors.selection import Executors
from tests.support import GPT2, cli_json, write


def pretend_release(folder, release):
    """Return a folder that, first on the path, makes this the installed release of Ray."""
    (info := folder / f"ray-{release}.dist-info").mkdir(parents=True)
    (info / "METADATA").write_text(f"Name: ray\nVersion: {release}\n")
    return str(folder)


@pytest.mark.parametrize("release", ["2.52.0", "2.61.99", "3.0.0.dev0"])
def test_a_private_instance_of_another_release_is_refused_before_any_work(release, tmp_path, out):
    source = write(tmp_path / "in.parquet", ["a"])
    env = os.environ | {"PYTHONPATH": pretend_release(tmp_path / "site", release)}
    error = cli_json(source, "-o", out, "-t", GPT2, "--executor", "ray", env=env, code=2)["error"]
    assert f"private instance of Ray {release}" in error
    assert "--executor local" in error
    assert not out.exists()


@pytest.mark.parametrize(
    ("release", "address", "executor"), [("2.61.0", None, "ray"), ("2.99.0", None, "local"), ("2.99.0", "auto", "ray")]
)
def test_auto_gives_a_large_job_to_threads_if_ray_may_not_start(release, address, executor, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(pretend_release(tmp_path, release))
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    executors, units = Executors(ExecutorConfig(ray_address=address), []), [SimpleNamespace(size=1 << 30)] * 64
    executors.check(units)
    assert executors.choose(units) == executor
