"""Time `run` with a SentencePiece BPE model beside a script on sentencepiece, and check that both give the same ids.

python -m benchmarks.suites.sentencepiece_speed CORPUS [--rounds 1] [--model tokenizer.model]
"""

import argparse
import statistics
import sys
from collections import Counter
from pathlib import Path

from benchmarks.harness import stored_ids
from benchmarks.harness.measuring import CORES, MATERIAL, OUTPUT, Command, Measured, measure, shardsmith, take_turns
from benchmarks.harness.results import add_save_option, recording, row, table


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--model", type=Path, default=MATERIAL / "raw/mistral/tokenizer.model")
    add_save_option(parser)
    options = parser.parse_args()
    corpus, model = options.corpus, options.model
    commands: dict[str, Command] = {
        "script": [sys.executable, "-m", "benchmarks.peers.sentencepiece_encode", corpus, OUTPUT, model],
        "shardsmith": shardsmith("run", corpus, "-o", OUTPUT, "-t", model, "--format", "megatron"),
    }
    runs: dict[str, list[Measured]] = {name: [] for name in commands}
    digests: list[Counter[int]] = []

    def keep_digests(output: Path) -> None:
        digests.append(stored_ids.digests(output.rglob("*.bin")))

    for name in take_turns(list(commands), options.rounds):
        runs[name].append(measure(commands[name], inspect=keep_digests))
    if any(each != digests[0] for each in digests):
        sys.exit("The script and shardsmith gave different ids.")
    with recording("sentencepiece_speed", options.save):
        table(f"{CORES} cores, to Megatron", "sentencepiece script, s", "shardsmith, s", "speed-up", "target")
        for title, field, target in ("elapsed time", "seconds", "5x"), ("CPU time", "cpu_seconds", ""):
            script, ours = (statistics.median(getattr(run, field) for run in runs[name]) for name in commands)
            row(title, f"{script:.1f}", f"{ours:.1f}", f"{script / ours:.1f}x", target)


if __name__ == "__main__":
    main()
