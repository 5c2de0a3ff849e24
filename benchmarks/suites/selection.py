"""Time `run` with --where, --keep-columns and --text-template, beside the same run without them.

python -m benchmarks.suites.selection CORPUS

The corpus is a folder of Parquet files with the columns `id` and `text`. The other columns are made up.
"""

import argparse
import json
import statistics
from collections import defaultdict
from pathlib import Path

from benchmarks.harness.measuring import CORES, MATERIAL, OUTPUT, ROOT, Measured, measure, shardsmith, take_turns
from benchmarks.harness.results import add_save_option, recording, row, table
from benchmarks.harness.workload_inputs import Shapes

INPUTS = {"Parquet": "labelled", "JSON Lines": "labelled-lines"}
PLAIN = "none"
OPTIONS = {
    PLAIN: [],
    "`--where`, which keeps half": ["--where", "score > 2.5"],
    "`--keep-columns`, three of them": ["--keep-columns", "url", "language", "score"],
    "`--text-template`": ["--text-template", r"{url}\n\n{text}"],
    "`--text-template` with a special token": ["--text-template", r"{url}<|endoftext|>{text}"],
}


def compare(name: str, folder: Path, rounds: int) -> None:
    runs: dict[str, list[Measured]] = defaultdict(list)
    for option in take_turns(list(OPTIONS), rounds):
        runs[option].append(measure(shardsmith("run", folder, "-o", OUTPUT, "-t", MATERIAL / "gpt2", *OPTIONS[option])))
    seconds = {option: statistics.median(run.seconds for run in each) for option, each in runs.items()}
    cpu = {option: statistics.median(run.cpu_seconds for run in each) for option, each in runs.items()}
    for option in OPTIONS:
        counts = json.loads(runs[option][0].stdout)
        ratios = (f"{figures[option] / figures[PLAIN]:.2f}x" for figures in (seconds, cpu))
        row(name, option, f"{counts['kept'] / counts['rows']:.0%}", f"{seconds[option]:.2f}", *ratios)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--scale", type=float, default=1, help="of the 200 MB of text")
    parser.add_argument("--shapes", type=Path, default=ROOT / ".cache/shapes", help="where the inputs are kept")
    add_save_option(parser)
    options = parser.parse_args()
    shapes = Shapes(options.corpus.resolve(), options.shapes, options.scale)
    folders = {name: shapes[shape] for name, shape in INPUTS.items()}
    print(f"{200 * options.scale:g} MB of text, GPT-2, {CORES} cores, {options.rounds} round(s)")
    with recording("selection", options.save):
        table("input", "option", "rows kept", "seconds", "against none", "CPU time against none")
        for name, folder in folders.items():
            compare(name, folder, options.rounds)


if __name__ == "__main__":
    main()
