"""The tutorial's own code blocks run, and print what the tutorial shows.

A `console` block holds commands and their output, and a `pycon` block is a doctest. A `python` block is saved under the
name in its first line. An `sh` block only installs packages, so the environments of the tests take its place.
"""

import doctest
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import ROOT

FOLDER_IN_THE_TUTORIAL = "/tmp/tutorial"


def remove_timings(output):
    """Remove the summary's time, and the progress lines that only a slow machine prints."""
    return re.sub(r"^(  time  |\w+: \d+%).*\n", "", output, flags=re.MULTILINE)


def check_commands(block, folder):
    environment = os.environ | {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "HF_DATASETS_CACHE": str(folder / "cache"),
        "HF_HUB_VERBOSITY": "error",
        "OMP_NUM_THREADS": "1",
    }
    for entry in re.split(r"^\$ ", block, flags=re.MULTILINE)[1:]:
        command, _, shown = entry.partition("\n")
        done = subprocess.run(
            command,
            shell=True,
            cwd=folder,
            env=environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        printed = done.stdout.replace(str(folder), FOLDER_IN_THE_TUTORIAL)
        assert (done.returncode, remove_timings(printed)) == (0, remove_timings(shown)), command


def check_session(block):
    session = doctest.DocTestParser().get_doctest(block, {}, "the tutorial", None, 0)
    assert doctest.DocTestRunner(verbose=False).run(session).failed == 0


@pytest.mark.oracle
def test_the_tutorial_prints_what_it_shows(tmp_path, monkeypatch):
    shutil.copy(ROOT / "examples/make_sample.py", tmp_path)
    (tmp_path / "trainer").symlink_to(ROOT / ".venv-oracle")
    monkeypatch.chdir(tmp_path)

    blocks = re.findall(r"^```(\w+)\n(.*?)^```", (ROOT / "docs/tutorial.md").read_text(), re.DOTALL | re.MULTILINE)
    assert {language for language, _ in blocks} == {"sh", "console", "pycon", "python"}
    for language, block in blocks:
        if language == "console":
            check_commands(block, tmp_path)
        elif language == "pycon":
            check_session(block)
        elif language == "python":
            name = block.partition("\n")[0].removeprefix("# ")
            (tmp_path / name).write_text(block)
