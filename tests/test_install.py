"""The package works away from its checkout."""

import re
import shutil
import subprocess
import tomllib
import venv

import pytest
from packaging.requirements import Requirement
from packaging.version import Version

from tests.support import GPT2, GPT2_EOS, ROOT, ids, write


def test_the_lowest_versions_that_are_tested_are_the_declared_floors():
    declared = map(Requirement, tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"])
    floors = {need.name: Version(s.version) for need in declared for s in need.specifier if s.operator == ">="}
    tested = dict(re.findall(r"^(\S+)==(\S+)$", (ROOT / "requirements/lowest.txt").read_text().lower(), re.M))
    tested = {name.replace("_", "-"): Version(version) for name, version in tested.items()}
    # The older tokenizers has tests of its own.
    assert [name for name, floor in floors.items() if tested[name] != floor] == ["tokenizers"]
    assert tested["datasets"] == Version("4.0")


@pytest.mark.ray
def test_the_main_job_runs_from_a_wheel_and_from_a_git_url(tmp_path):
    def run(*command, cwd=tmp_path):
        subprocess.run(command, cwd=cwd, check=True)

    project = tmp_path / "project"
    shutil.copytree(ROOT / "pipeline", project / "pipeline", ignore=shutil.ignore_patterns("__pycache__"))
    for name in "pyproject.toml", "README.md":
        shutil.copy(ROOT / name, project)
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.org", "-c", "commit.gpgsign=false"]
    for words in ["init", "-q"], ["add", "."], [*identity, "commit", "-qm", "All"]:
        run("git", *words, cwd=project)
    venv.create(tmp_path / "env", with_pip=True)
    pip, command = tmp_path / "env/bin/pip", tmp_path / "env/bin/shardsmith"
    run(pip, "wheel", "--quiet", "--no-deps", "--wheel-dir", "dist", project)
    source = write(tmp_path / "in.parquet", ["Hello"])
    for name, target in {"wheel": next(tmp_path.glob("dist/*.whl")), "git": f"git+file://{project}"}.items():
        run(pip, "install", "--quiet", "--no-compile", "--constraint", ROOT / "requirements/constraints.txt", target)
        run(command, "run", source, "-o", name, "-t", GPT2, "--executor", "ray")
        assert ids(tmp_path / name) == [[15496, GPT2_EOS]]
        run(pip, "uninstall", "--quiet", "--yes", "shardsmith")
