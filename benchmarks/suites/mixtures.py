"""Measure `pack --seq-len` beside TRL, and a mixture of a tenth of the corpus beside packing all of it.

python -m benchmarks.suites.mixtures CORPUS

The corpus holds one folder for each kind of text, and each becomes one source. Shards are local and in the page cache.
"""

import argparse
import json
import os
import tempfile
from pathlib import Path

from benchmarks.harness.measuring import ORACLE, OUTPUT, Command, measure, shardsmith
from benchmarks.harness.results import add_save_option, recording, row, table
from benchmarks.suites.packing import GPT2, race

SEQ_LEN = "2048"
INPUT_FORMATS = "parquet", "megatron"


def compare(corpus: Path, work: Path, rounds: int) -> None:
    kinds = [path for path in sorted(corpus.iterdir()) if path.is_dir()]
    sources = {name: [work / name / kind.name for kind in kinds] for name in INPUT_FORMATS}
    tokens = dict.fromkeys(INPUT_FORMATS, 0)
    for name, outputs in sources.items():
        for kind, output in zip(kinds, outputs, strict=True):
            made = measure(shardsmith("run", kind, "-o", output, "-t", GPT2, "--format", name))
            tokens[name] += json.loads(made.stdout)["tokens"]
    # TRL takes one folder of shards.
    (together := work / "together").mkdir()
    for shard in (work / "parquet").glob("*/shards/*.parquet"):
        os.link(shard, together / f"{shard.parents[1].name}-{shard.name}")

    def pack(given: str, written: str, *more: str) -> Command:
        return shardsmith("pack", *sources[given], "-o", OUTPUT, "--seq-len", SEQ_LEN, "--format", written, *more)

    commands: dict[str, Command] = {
        "TRL": [ORACLE, "-m", "benchmarks.peers.trl_pack", together, OUTPUT, SEQ_LEN],
        "OLMo": pack("parquet", "olmo"),
    }
    for name in INPUT_FORMATS:
        commands[name] = pack(name, "parquet")
        commands[f"a tenth of {name}"] = pack(name, "parquet", "--tokens", str(tokens[name] // 10))
    seen = dict(zip(commands, race(list(commands.values()), rounds), strict=True))

    trl = seen["TRL"]
    table("Parquet to rows of 2,048", "pack, s", "TRL, s", "without its imports, s", "ratio without them", "target")
    for label, own in ("as Parquet", seen["parquet"]), ("as OLMo", seen["OLMo"]):
        times = (f"{seconds:.1f}" for seconds in (own["process"], trl["process"], trl["work"]))
        row(label, *times, f"{trl['work'] / own['process']:.1f}x", "2x")
    table("inputs", "all of them, s", "a mixture of 10%, s", "ratio", "target")
    for name in INPUT_FORMATS:
        whole, tenth = seen[name]["process"], seen[f"a tenth of {name}"]["process"]
        row(name, f"{whole:.1f}", f"{tenth:.1f}", f"{whole / tenth:.1f}x", "3x")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("--rounds", type=int, default=2)
    add_save_option(parser)
    given = parser.parse_args()
    with recording("mixtures", given.save), tempfile.TemporaryDirectory() as work:
        compare(given.corpus.resolve(), Path(work), given.rounds)


if __name__ == "__main__":
    main()
