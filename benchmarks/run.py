"""Measure shardsmith beside its peers, and print Markdown tables. Run it through `make race` or `make bench`.

The corpus is a folder of Parquet files with the columns `id` and `text`. Linux only.
"""

import argparse
import json
import os
import statistics
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import conversations
import corpora
import migrations
import packing
import pyarrow.parquet as pq
import race
import token_shards
import viewing
from measuring import CORES, HERE, MATERIAL, OUTPUT, Command, measure, row, shardsmith, table


def run_command(source: Path, tokenizer: str | Path, *flags: str) -> Command:
    return shardsmith("run", source, "-o", OUTPUT, "-t", tokenizer, *flags)


def against_tiktoken(corpus: Path, megabytes: float, rounds: int) -> None:
    one_core: Command = ["taskset", "--cpu-list", str(min(os.sched_getaffinity(0)))]
    table("one core", "shardsmith, MB/s", "tiktoken script, MB/s", "ratio", "its encode calls alone, MB/s", "ratio")
    for name in "cl100k_base", "o200k_base":
        times = []
        for _ in range(rounds):
            theirs = measure([*one_core, sys.executable, HERE / "with_tiktoken.py", corpus, OUTPUT, name])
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
                peaks = [measure(run_command(path, race.LLAMA3, *pair), watch_memory=True).peak_bytes for pair in flags]
            row(name, f"{corpora.text_megabytes(rows):.0f}", *(f"{peak / 1e6:.0f}" for peak in peaks))


def tokenizers(corpus: Path, megabytes: float) -> None:
    table("tokenizer, in threads", "rows", "rejected", "kept after normalization", "MB/s")
    for name in "gpt2", "llama3", "neox", "mistral":
        run = measure(run_command(corpus, MATERIAL / name))
        result = json.loads(run.stdout)
        row(name, *(f"{result[key]:,}" for key in ("rows", "rejected", "normalized")), f"{megabytes / run.seconds:.1f}")


def main() -> None:
    def run_race() -> None:
        if not race.main(corpus, megabytes, options.rounds, options.contenders):
            sys.exit("The contenders did not write the same ids.")

    sections: dict[str, Callable[[], None]] = {
        "race": run_race,
        "tiktoken": lambda: against_tiktoken(corpus, megabytes, options.rounds),
        "memory": lambda: memory(corpus),
        "tokenizers": lambda: tokenizers(corpus, megabytes),
        "shards": lambda: token_shards.main(corpus, options.rounds),
        "chat": lambda: conversations.main(corpus, options.rounds),
        "migrate": lambda: migrations.main(corpus, options.rounds),
        "pack": lambda: packing.main(corpus, options.rounds),
        "viewing": lambda: viewing.main(corpus, options.rounds),
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", nargs="+", choices=sections, default=list(sections), help="the tables to print")
    parser.add_argument("--contenders", nargs="+", choices=race.NAMES, default=race.NAMES, help="those that race")
    options = parser.parse_args()
    corpus = options.corpus.resolve()
    if not corpora.files(corpus):
        parser.error(f"{corpus} holds no Parquet files")
    megabytes = sum(corpora.text_megabytes(pq.read_table(path)) for path in corpora.files(corpus))
    print(f"{megabytes:.0f} MB of text, {CORES} cores")
    for name in options.only:
        sections[name]()


if __name__ == "__main__":
    main()
