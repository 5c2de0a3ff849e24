"""Measure `run` on text: its speed beside tiktoken, its speed with each tokenizer, and its memory."""

import json
import os
import statistics
import sys
import tempfile
from pathlib import Path

import pyarrow.parquet as pq

from benchmarks.harness import corpora
from benchmarks.harness.measuring import MATERIAL, OUTPUT, Command, measure, shardsmith
from benchmarks.harness.results import row, table


def run_command(source: Path, tokenizer: str | Path, *flags: str) -> Command:
    return shardsmith("run", source, "-o", OUTPUT, "-t", tokenizer, *flags)


def against_tiktoken(corpus: Path, megabytes: float, rounds: int) -> None:
    one_core: Command = ["taskset", "--cpu-list", str(min(os.sched_getaffinity(0)))]
    table("one core", "shardsmith, MB/s", "tiktoken script, MB/s", "ratio", "its encode calls alone, MB/s", "ratio")
    for name in "cl100k_base", "o200k_base":
        times = []
        for _ in range(rounds):
            theirs = measure(
                [*one_core, sys.executable, "-m", "benchmarks.peers.tiktoken_encode", corpus, OUTPUT, name]
            )
            ours = measure(one_core + run_command(corpus, f"tiktoken:{name}"))
            times.append((ours.seconds, theirs.seconds, float(theirs.stdout)))
        own, *peers = map(statistics.median, zip(*times, strict=True))
        cells = [cell for seconds in peers for cell in (f"{megabytes / seconds:.1f}", f"{seconds / own:.2f}x")]
        row(name, f"{megabytes / own:.1f}", *cells)


def memory(corpus: Path) -> None:
    whole = corpora.load(corpus)
    table("one file", "text MB", "one thread, peak MB", "largest Ray process, peak MB")
    for name, group_rows in ("row groups of 1,000", 1000), ("a single row group", len(whole)):
        for rows in whole.take(list(range(0, len(whole), 10))), whole:
            with tempfile.TemporaryDirectory() as folder:
                path = Path(folder, "one.parquet")
                pq.write_table(rows, path, row_group_size=group_rows, compression="zstd")
                flags = ("--workers", "1"), ("--executor", "ray")
                peaks = [
                    measure(run_command(path, MATERIAL / "llama3", *pair), watch_memory=True).peak_bytes
                    for pair in flags
                ]
            row(name, f"{corpora.text_megabytes(rows):.0f}", *(f"{peak / 1e6:.0f}" for peak in peaks))


def tokenizers(corpus: Path, megabytes: float) -> None:
    table("tokenizer, in threads", "rows", "rejected", "kept after normalization", "MB/s")
    for name in "gpt2", "llama3", "neox", "mistral":
        run = measure(run_command(corpus, MATERIAL / name))
        result = json.loads(run.stdout)
        row(name, *(f"{result[key]:,}" for key in ("rows", "rejected", "normalized")), f"{megabytes / run.seconds:.1f}")
