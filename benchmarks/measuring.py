"""Time whole processes, and print Markdown tables. Linux only."""

import os
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

HERE = Path(__file__).parent
MATERIAL = HERE.parent / ".cache/material"
ORACLE = HERE.parent / ".venv-oracle/bin/python"
OUTPUT = "<a fresh folder>"

Command = list[str | Path]


@dataclass
class Measured:
    seconds: float
    stdout: str
    peak_bytes: int


def measure(command: Command, *, watch_memory: bool = False, codes: tuple[int, ...] = (0,)) -> Measured:
    """Time a whole process. The peak is that of its largest process."""
    with tempfile.TemporaryDirectory() as folder, Path(folder, "out").open("w+") as out:
        words = [f"{folder}/output" if word == OUTPUT else word for word in command]
        environment = os.environ | {"TIKTOKEN_CACHE_DIR": str(MATERIAL / "tiktoken")}
        os.sync()
        peak = 0
        started = time.perf_counter()
        with Path(folder, "log").open("w") as log:
            process = psutil.Popen(words, stdout=out, stderr=log, env=environment)
        while watch_memory and process.poll() is None:
            with suppress(psutil.Error, OSError, IndexError):
                for member in process, *process.children(recursive=True):
                    status = Path(f"/proc/{member.pid}/status").read_text()
                    peak = max(peak, int(status.split("VmHWM:")[1].split()[0]) * 1024)
            time.sleep(0.05)
        if process.wait() not in codes:
            sys.exit(f"{words} failed:\n{Path(folder, 'log').read_text()[-2000:]}")
        seconds = time.perf_counter() - started
        out.seek(0)
        return Measured(seconds, out.read(), peak)


def table(*headings: str) -> None:
    print()
    row(*headings)
    row(*["---"] * len(headings))


def row(*cells: str) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)
