"""A filter or a command is one new module and one new line. Each test adds one to a copy of the package."""

import json
import os
import re
import shutil
import subprocess
import sys

import pytest

from tests.support import GPT2, GPT2_EOS, ROOT, ids, manifest, write

COMMAND = '''
from attrs import field, frozen
from typing import Annotated

import shardsmith
from shardsmith.commands import CommandLine, command
from shardsmith.config.groups import InputConfig
from shardsmith.config.options import Help, Paths, to_list


@frozen(slots=False)
class LongestConfig(InputConfig):
    inputs: Annotated[Paths, Help("an output", "OUTPUT", required=True)] = field(default=None, converter=to_list)
    split: Annotated[str, Help("the split to read", "NAME")] = field(default="train", kw_only=True)


@command(LongestConfig, CommandLine("OUTPUT", "the longest row", "Find the longest row.", "{0[tokens]} tokens".format))
def longest(config: LongestConfig) -> dict[str, int]:
    """Find the length of the longest row."""
    rows = shardsmith.open_dataset(config.inputs[0], split=config.split)
    return {"tokens": max(len(row["input_ids"]) for row in rows)}
'''


@pytest.fixture
def package(tmp_path):
    return shutil.copytree(ROOT / "pipeline/shardsmith", tmp_path / "extended/shardsmith")


def add_line(path, after, line):
    before, found, rest = path.read_text().partition(after)
    assert found
    path.write_text(f"{before}{found}\n{line}{rest}")


def python(package, *arguments):
    env = os.environ | {"PYTHONPATH": str(package.parent)}
    return subprocess.run([sys.executable, *map(str, arguments)], env=env, capture_output=True, text=True)


@pytest.mark.slow
def test_the_filter_of_the_manual(package, tmp_path, out):
    module, line = re.findall(r"```python\n#[^\n]*\n(.*?)```", (ROOT / "docs/architecture.md").read_text(), re.DOTALL)
    (package / "steps/filters/min_bytes.py").write_text(module)
    add_line(package / "config/groups.py", 'heading: ClassVar[str] = "filters"', f"    {line}")
    source = write(tmp_path / "in.parquet", ["a b c", *["a"] * 500, " " * 9, "a b"])
    run = "-m", "shardsmith", "run", source, "-o", out, "-t", GPT2

    done = python(package, *run, "--min-bytes", 3, "--json")
    counts = {"rows": 503, "kept": 2, "rejected": 1, "filtered": 500}
    assert counts.items() <= json.loads(done.stdout).items(), done.stderr
    assert "filtered   500 rows" in done.stderr
    assert ids(out) == [[64, 275, 269, GPT2_EOS], [64, 275, GPT2_EOS]]
    assert "filters was {'min_bytes': 3} and is now {}" in python(package, *run).stderr

    script = """if True:
        import sys, shardsmith
        out, new, page = sys.argv[1:]
        shardsmith.migrate(out, new, out + "/tokenizer", bos="<|endoftext|>")
        shardsmith.verify(new, deep=True)
        shardsmith.report(new, page)
        shardsmith.verify(shardsmith.pack(new, new + "-packed").output)
    """
    done = python(package, "-c", script, out, tmp_path / "new", tmp_path / "page.html")
    assert done.returncode == 0, done.stderr
    assert counts.items() <= manifest(tmp_path / "new")["counts"].items()
    assert manifest(tmp_path / "new")["recipe"]["filters"] == {"min_bytes": 3}
    assert "2 kept + 1 rejected + 500 filtered" in (tmp_path / "page.html").read_text()


def test_a_new_command(package, run_on, out):
    (package / "lengths.py").write_text(COMMAND)
    add_line(package / "__init__.py", "import open_dataset", "from shardsmith.lengths import longest")
    run_on(["a b c", "a"])
    done = python(package, "-m", "shardsmith", "longest", out, "--split", "train", "--json")
    assert (done.returncode, json.loads(done.stdout), done.stderr) == (0, {"tokens": 4}, "4 tokens\n")
    assert (
        python(package, "-c", f"import shardsmith; print(shardsmith.longest({str(out)!r}))").stdout == "{'tokens': 4}\n"
    )
