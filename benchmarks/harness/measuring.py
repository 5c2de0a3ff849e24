"""Measure the time and memory of whole processes. This works only on Linux."""

import compileall
import os
import select
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

ROOT = Path(__file__).parents[2]
MATERIAL = ROOT / ".cache/material"
ORACLE = ROOT / ".venv-oracle/bin/python"
OUTPUT = "<a fresh folder>"
CORES = len(os.sched_getaffinity(0))

Command = list[str | Path]

# One look at a process tree takes a few milliseconds of a core that the contender could use.
_WATCH_SECONDS = 0.2
_MEMORY_FIELDS = ("VmHWM", "RssAnon", "RssFile", "RssShmem")
_OFFLINE = {"TIKTOKEN_CACHE_DIR": str(MATERIAL / "tiktoken"), "HF_HUB_OFFLINE": "1"}


@dataclass
class Measured:
    seconds: float
    stdout: str
    peak_bytes: int
    """The peak memory of the largest process."""
    tree_bytes: int
    """The peak memory of all the command's processes together."""
    cpu_seconds: float
    """The CPU time of the process, and of the children that it waited for."""


# Compile the source as `pip install` does. Where Python may not cache bytecode, an editable install would
# otherwise compile it at each start.
compileall.compile_dir(ROOT / "pipeline", quiet=1)
# Compile the word cache's code as a user's first large job does. The suite `word_cache` times that first job.
subprocess.run([sys.executable, "-m", "shardsmith.tokenizer.kernels.compiled"], stdout=subprocess.DEVNULL, check=True)


def shardsmith(*words: str | Path) -> Command:
    return [sys.executable, "-m", "shardsmith", *words, "--json"]


def measure(
    command: Command,
    *,
    watch_memory: bool = False,
    codes: tuple[int, ...] = (0,),
    inspect: Callable[[Path], object] | None = None,
) -> Measured:
    """Time a whole process. Once the clock has stopped, `inspect` is given the folder that `OUTPUT` stood for."""
    with tempfile.TemporaryDirectory() as folder, Path(folder, "out").open("w+") as out:
        output = Path(folder, "output")
        words = [str(output if word == OUTPUT else word) for word in command]
        environment = os.environ | _OFFLINE
        os.sync()
        largest = together = 0
        cpu_before, started = _cpu_of_children(), time.perf_counter()
        with Path(folder, "log").open("w") as log:
            process = psutil.Popen(words, stdout=out, stderr=log, env=environment)
        # Unlike a sleep, waiting on this descriptor ends the moment that the process does.
        with os.fdopen(os.pidfd_open(process.pid), "rb") as ended:
            while not select.select([ended], [], [], _WATCH_SECONDS if watch_memory else None)[0]:
                one, whole = _resident(process)
                largest, together = max(largest, one), max(together, one, whole)
        seconds = time.perf_counter() - started
        if process.wait() not in codes:
            sys.exit(f"{words} failed:\n{Path(folder, 'log').read_text()[-2000:]}")
        cpu_seconds = _cpu_of_children() - cpu_before
        if inspect:
            inspect(output)
        out.seek(0)
        return Measured(seconds, out.read(), largest, together, cpu_seconds)


def _cpu_of_children() -> float:
    times = os.times()
    return times.children_user + times.children_system


def _resident(root: psutil.Process) -> tuple[int, int]:
    """Return the peak memory of the largest process in a tree, and the present memory of the whole tree."""
    sizes: dict[str, list[int]] = {name: [0] for name in _MEMORY_FIELDS}
    with suppress(psutil.Error):
        for member in root, *root.children(recursive=True):
            with suppress(OSError):
                for line in Path(f"/proc/{member.pid}/status").read_text().splitlines():
                    name, _, value = line.partition(":")
                    if name in sizes:
                        sizes[name].append(int(value.split()[0]) * 1024)
    # Libraries and Ray's object store are mapped by many processes, and held once.
    return max(sizes["VmHWM"]), sum(sizes["RssAnon"]) + max(sizes["RssFile"]) + max(sizes["RssShmem"])


def take_turns(versions: list[str], rounds: int) -> list[str]:
    """Return the order of the runs. Each version runs once in a round, and they take turns at going first."""
    return [version for number in range(rounds) for version in sorted(versions, reverse=number % 2 == 1)]
