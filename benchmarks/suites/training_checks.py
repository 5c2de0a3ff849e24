"""Time `verify --deep` beside a checkout that has no checks for repeated spans and untrained tokens.

python -m benchmarks.suites.training_checks CORPUS OTHER_CHECKOUT [--every 6] [--rounds 3] [--save]
"""

import argparse
import json
import statistics
import tempfile
from pathlib import Path

import pyarrow.parquet as pq

from benchmarks.harness import corpora
from benchmarks.harness.measuring import MATERIAL, ROOT, Command, Measured, measure, shardsmith, take_turns
from benchmarks.harness.results import add_save_option, recording, row, table

_SMALL_ROWS = 100


def compare(name: str, output: Path, other: Path, rounds: int) -> None:
    commands: dict[str, Command] = {
        version: ["env", f"PYTHONPATH={checkout / 'pipeline'}", *shardsmith("verify", output, "--deep")]
        for version, checkout in {"other": other, "this": ROOT}.items()
    }
    runs: dict[str, list[Measured]] = {version: [] for version in commands}
    for version in take_turns(list(commands), rounds):
        runs[version].append(measure(commands[version]))
    before, after = (statistics.median(run.seconds for run in runs[version]) for version in commands)
    cpu_before, cpu_after = (statistics.median(run.cpu_seconds for run in runs[version]) for version in commands)
    tokens = json.loads(runs["this"][0].stdout)["tokens"]
    changes = f"{after / before - 1:+.0%}", f"{cpu_after / cpu_before - 1:+.0%}"
    row(name, f"{tokens / 1e6:.1f}", f"{before:.2f}", f"{after:.2f}", *changes, "+25%")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("other", type=Path, help="the root of the other checkout, which runs in this environment")
    parser.add_argument("--every", type=int, default=6, help="use every Nth file of the corpus")
    parser.add_argument("--rounds", type=int, default=3)
    add_save_option(parser)
    given = parser.parse_args()
    files = corpora.files(given.corpus)[:: given.every]
    with tempfile.TemporaryDirectory() as scratch, recording("training_checks", given.save):
        small = Path(scratch, "small.parquet")
        pq.write_table(pq.read_table(files[0]).slice(0, _SMALL_ROWS), small)
        jobs: dict[str, Command] = {
            "Megatron": [*files, "--format", "megatron"],
            "Parquet": [*files],
            "Parquet, --max-length 2048": [*files, "--max-length", "2048"],
            f"Parquet, {_SMALL_ROWS} documents": [small],
        }
        table("verify --deep, Llama 3", "M tokens", "without the checks, s", "with, s", "time", "CPU time", "target")
        for number, (name, arguments) in enumerate(jobs.items()):
            output = Path(scratch, str(number))
            measure(shardsmith("run", *arguments, "-o", output, "-t", MATERIAL / "llama3"))
            compare(name, output, given.other.resolve(), given.rounds)


if __name__ == "__main__":
    main()
