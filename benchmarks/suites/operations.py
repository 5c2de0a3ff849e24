"""Measure what a scheduled job meets: reruns, tiny files, slow storage, and a million units.

python -m benchmarks.suites.operations CORPUS [--only rerun tiny latency stage units]
"""

import argparse
import json
import os
import statistics
import sys
import tempfile
from pathlib import Path
from unittest import mock

import pyarrow.compute as pc
import pyarrow.parquet as pq

from benchmarks.harness import corpora
from benchmarks.harness.measuring import MATERIAL, OUTPUT, measure, shardsmith
from benchmarks.harness.results import add_save_option, recording, row, table
from benchmarks.harness.s3_server import Proxy, seaweedfs

_FILES = 10_000
_ROUNDS = 3
_GPT2 = ["-t", MATERIAL / "gpt2"]


def tiny_files(corpus: Path, folder: Path) -> Path:
    """Write many files that each hold three documents of up to 1,000 characters."""
    rows = corpora.load(corpus)[-3 * _FILES :]
    rows = rows.set_column(1, "text", pc.utf8_slice_codeunits(rows["text"], 0, 1000))
    folder.mkdir()
    for number in range(_FILES):
        pq.write_table(rows.slice(3 * number, 3), folder / f"{number:05}.parquet")
    return folder


def tiny(given: argparse.Namespace, scratch: Path) -> None:
    command = shardsmith("run", tiny_files(given.corpus, scratch / "in"), "-o", OUTPUT, *_GPT2)
    seconds = statistics.median(measure(command).seconds for _ in range(_ROUNDS))
    table("tiny files on local disk", "seconds", "files/s")
    row(f"{_FILES:,}", f"{seconds:.1f}", f"{_FILES / seconds:,.0f}")


def rerun(given: argparse.Namespace, scratch: Path) -> None:
    files = tiny_files(given.corpus, scratch / "in")
    with seaweedfs() as s3:
        bucket = s3.bucket()
        s3.fs.put(f"{files}/", f"{bucket}/in/", recursive=True)
        command = shardsmith("run", f"s3://{bucket}/in", "-o", f"s3://{bucket}/out", *_GPT2)
        first = measure(command).seconds
        command += ["--executor", "ray"]
        seconds = statistics.median(measure(command).seconds for _ in range(_ROUNDS))
        with Proxy(s3) as proxy, mock.patch.dict(os.environ, proxy.env):
            assert json.loads(measure(command).stdout)["shards_skipped"] == _FILES
    table("inputs on S3", "first run, s", "rerun, s", "requests of the rerun")
    row(f"{_FILES:,}", f"{first:.0f}", f"{seconds:.1f}", str(len(proxy.requests)))


def latency(given: argparse.Namespace, scratch: Path) -> None:
    table("executor", "no delay, s", "50 ms on each request, s", "share of the throughput", "requests")
    with seaweedfs() as s3:
        bucket = s3.bucket()
        s3.fs.put(f"{given.corpus}/", f"{bucket}/in/", recursive=True)
        for executor in "local", "ray":
            times: dict[float, list[float]] = {0: [], 0.05: []}
            for delay in [*times] * _ROUNDS:
                places = f"s3://{bucket}/in", "-o", f"s3://{s3.bucket()}/out"
                with Proxy(s3, delay=delay) as proxy, mock.patch.dict(os.environ, proxy.env):
                    command = shardsmith("run", *places, "-t", MATERIAL / "llama3", "--executor", executor)
                    times[delay].append(measure(command).seconds)
            quick, slow = map(statistics.median, times.values())
            row(executor, f"{quick:.1f}", f"{slow:.1f}", f"{quick / slow:.0%}", str(len(proxy.requests)))


def stage(given: argparse.Namespace, scratch: Path) -> None:
    table("in a running Ray session", "seconds")
    done = measure([sys.executable, "-m", "benchmarks.suites.ray_dataset", given.corpus, MATERIAL / "llama3"])
    for name, seconds in json.loads(done.stdout.splitlines()[-1]).items():
        row(name, f"{seconds:.1f}")


def units(given: argparse.Namespace, scratch: Path) -> None:
    from benchmarks.suites.simulated_units import UNITS_IN_A_FILE

    (scratch / "in").mkdir()
    for number in range(given.units // UNITS_IN_A_FILE):
        (scratch / f"in/CC-MAIN-2026-40-{number:06}.parquet").touch()
    table(f"{given.units:,} units", "peak MB", "wall s", "driver CPU, µs a unit", "its Ray session's CPU, µs a unit")
    for name in "first run", "rerun":
        done = measure(
            [
                sys.executable,
                "-m",
                "benchmarks.suites.simulated_units",
                scratch / "in",
                scratch / "out",
                MATERIAL / "gpt2",
            ]
        )
        report = json.loads(done.stdout)
        assert report["complete"] and report["written"] + report["skipped"] == given.units, report
        costs = (f"{report[key] / given.units * 1e6:.0f}" for key in ("cpu", "ray_cpu"))
        row(name, f"{report['peak'] / 1e6:,.0f}", f"{done.seconds:.0f}", *costs)


def main() -> None:
    parts = {part.__name__: part for part in (rerun, tiny, latency, stage, units)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument("--units", type=int, default=1_000_000)
    add_save_option(parser)
    given = parser.parse_args()
    for name in given.only:
        with recording(name, given.save), tempfile.TemporaryDirectory() as scratch:
            parts[name](given, Path(scratch))


if __name__ == "__main__":
    main()
