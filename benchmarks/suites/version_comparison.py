"""Time this checkout beside another installed version of shardsmith, to see what a change costs.

python -m benchmarks.suites.version_comparison CORPUS OTHER/.venv/bin/python [--rounds 7] [--only s3 disk ...]
"""

import argparse
import gzip
import json
import statistics
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from benchmarks.harness import corpora
from benchmarks.harness.measuring import MATERIAL, OUTPUT, Command, measure, take_turns
from benchmarks.harness.results import add_save_option, recording, row, table
from benchmarks.harness.s3_server import seaweedfs
from benchmarks.suites.operations import tiny_files

_Arguments = Iterator[Callable[[], Command]]
"""A job yields a function that gives the arguments of one run."""


def s3(corpus: Path, scratch: Path) -> _Arguments:
    with seaweedfs() as server:
        bucket = server.bucket()
        server.fs.put(f"{corpus}/", f"{bucket}/in/", recursive=True)
        yield lambda: [f"s3://{bucket}/in", "-o", f"s3://{server.bucket()}/out", "--executor", "ray"]


def disk(corpus: Path, scratch: Path) -> _Arguments:
    yield lambda: [corpus, "-o", OUTPUT, "--format", "megatron"]


def gzipped(corpus: Path, scratch: Path) -> _Arguments:
    for number, path in enumerate(corpora.files(corpus)):
        with gzip.open(scratch / f"{number}.jsonl.gz", "wt", 1) as file:
            file.writelines(json.dumps(record) + "\n" for record in pq.read_table(path).to_pylist())
    yield lambda: [scratch, "-o", OUTPUT]


def short(corpus: Path, scratch: Path) -> _Arguments:
    for number, path in enumerate(corpora.files(corpus)[:8]):
        lines = pc.list_flatten(pc.split_pattern(pq.read_table(path)["text"], "\n"))
        pq.write_table(pa.table({"text": lines.filter(pc.greater(pc.utf8_length(lines), 20))}), scratch / str(number))
    yield lambda: [scratch, "-o", OUTPUT]


def tiny(corpus: Path, scratch: Path) -> _Arguments:
    folder = tiny_files(corpus, scratch / "in")
    yield lambda: [folder, "-o", OUTPUT]


JOBS = {"s3": s3, "disk": disk, "gzip": gzipped, "short": short, "tiny": tiny}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("other", help="the Python of the other version's environment")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--only", nargs="+", choices=JOBS, default=list(JOBS))
    add_save_option(parser)
    given = parser.parse_args()
    with recording("version_comparison", given.save):
        compare(given)


def compare(given: argparse.Namespace) -> None:
    table("job", "other, s", "range", "this checkout, s", "range", "change")
    for name in given.only:
        times: dict[str, list[float]] = {given.other: [], sys.executable: []}
        with tempfile.TemporaryDirectory() as scratch, contextmanager(JOBS[name])(given.corpus, Path(scratch)) as words:
            for python in take_turns(list(times), given.rounds):
                command = [python, "-m", "shardsmith", "run", *words(), "-t", MATERIAL / "llama3"]
                times[python].append(measure(command).seconds)
        before, after = map(statistics.median, times.values())
        ranges = [f"{min(each):.1f}-{max(each):.1f}" for each in times.values()]
        row(name, f"{before:.2f}", ranges[0], f"{after:.2f}", ranges[1], f"{after / before - 1:+.1%}")


if __name__ == "__main__":
    main()
