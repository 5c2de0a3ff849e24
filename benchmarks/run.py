"""Measure shardsmith beside its peers, and print Markdown tables. Run it through `make bench CORPUS=DIR`.

DIR holds Parquet files with the columns `id` and `text`. Linux only.
"""

import argparse
import json
import os
import statistics
import sys
import tempfile
from pathlib import Path

import conversations
import migrations
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import token_shards
from measuring import HERE, MATERIAL, ORACLE, OUTPUT, Command, measure, row, table

LLAMA3 = MATERIAL / "llama3/tokenizer.json"


def shardsmith(source: Path, tokenizer: str | Path, *flags: str) -> Command:
    return [sys.executable, "-m", "shardsmith", "run", source, "-o", OUTPUT, "-t", tokenizer, "--json", *flags]


def race(corpus: Path, megabytes: float, rounds: int, with_datatrove: bool = True) -> None:
    ray = "shardsmith on Ray"
    commands: dict[str, Command] = {
        ray: shardsmith(corpus, LLAMA3, "--executor", "ray"),
        "plain Ray Data script": [sys.executable, HERE / "plain_ray.py", corpus, OUTPUT, LLAMA3, "lists"],
        "the same, tuned": [sys.executable, HERE / "plain_ray.py", corpus, OUTPUT, LLAMA3, "arrays"],
        "shardsmith in threads": shardsmith(corpus, LLAMA3, "--executor", "local"),
    }
    times: dict[str, list[float]] = {name: [] for name in commands}
    # Interleaved, because a shared machine's speed drifts. datatrove takes minutes, so it runs once, midway.
    for number in range(rounds):
        for name, command in commands.items():
            times[name].append(measure(command).seconds)
        if with_datatrove and number == rounds // 2:
            times["datatrove"] = [measure([ORACLE, HERE / "with_datatrove.py", corpus, OUTPUT, LLAMA3]).seconds]
    table("Llama 3", "median s", "range", "MB/s", "time against shardsmith on Ray")
    for name, seconds in times.items():
        median = statistics.median(seconds)
        ratio = median / statistics.median(times[ray])
        row(
            name,
            f"{median:.1f}",
            f"{min(seconds):.1f}-{max(seconds):.1f}",
            f"{megabytes / median:.1f}",
            f"{ratio:.2f}x",
        )


def against_tiktoken(corpus: Path, megabytes: float, rounds: int) -> None:
    one_core: Command = ["taskset", "--cpu-list", str(min(os.sched_getaffinity(0)))]
    table("one core", "shardsmith, MB/s", "tiktoken script, MB/s", "ratio", "its encode calls alone, MB/s", "ratio")
    for name in "cl100k_base", "o200k_base":
        times = []
        for _ in range(rounds):
            theirs = measure([*one_core, sys.executable, HERE / "with_tiktoken.py", corpus, OUTPUT, name])
            ours = measure(one_core + shardsmith(corpus, f"tiktoken:{name}"))
            times.append((ours.seconds, theirs.seconds, float(theirs.stdout)))
        own, *peers = map(statistics.median, zip(*times, strict=True))
        cells = [cell for seconds in peers for cell in (f"{megabytes / seconds:.1f}", f"{seconds / own:.2f}x")]
        row(name, f"{megabytes / own:.1f}", *cells)


def memory(corpus: Path) -> None:
    whole = pq.read_table(corpus).cast(pa.schema({"id": pa.string(), "text": pa.large_string()}))
    table("one file", "text MB", "one thread, peak MB", "largest Ray process, peak MB")
    for name, group_rows in ("row groups of 1,000", 1000), ("a single row group", len(whole)):
        for rows in whole.take(list(range(0, len(whole), 10))), whole:
            with tempfile.TemporaryDirectory() as folder:
                path = Path(folder, "one.parquet")
                pq.write_table(rows, path, row_group_size=group_rows, compression="zstd")
                flags = ("--workers", "1"), ("--executor", "ray")
                peaks = [measure(shardsmith(path, LLAMA3, *pair), watch_memory=True).peak_bytes for pair in flags]
            row(name, f"{text_megabytes(rows):.0f}", *(f"{peak / 1e6:.0f}" for peak in peaks))


def tokenizers(corpus: Path, megabytes: float) -> None:
    table("tokenizer, in threads", "rows", "rejected", "kept after normalization", "MB/s")
    for name in "gpt2", "llama3", "neox", "mistral":
        run = measure(shardsmith(corpus, MATERIAL / name))
        result = json.loads(run.stdout)
        row(name, *(f"{result[key]:,}" for key in ("rows", "rejected", "normalized")), f"{megabytes / run.seconds:.1f}")


def text_megabytes(rows: pa.Table) -> float:
    return pc.sum(pc.binary_length(rows["text"])).as_py() / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument(
        "--only", choices=["race", "ray", "tiktoken", "memory", "tokenizers", "shards", "chat", "migrate"]
    )
    options = parser.parse_args()
    corpus = options.corpus.resolve()
    megabytes = sum(text_megabytes(pq.read_table(path)) for path in corpus.rglob("*.parquet"))
    print(f"{megabytes:.0f} MB of text, {os.cpu_count()} cores")
    if options.only in (None, "race", "ray"):
        race(corpus, megabytes, options.rounds, with_datatrove=options.only != "ray")
    if options.only in (None, "tiktoken"):
        against_tiktoken(corpus, megabytes, options.rounds)
    if options.only in (None, "memory"):
        memory(corpus)
    if options.only in (None, "tokenizers"):
        tokenizers(corpus, megabytes)
    if options.only in (None, "shards"):
        token_shards.main(corpus, options.rounds)
    if options.only in (None, "chat"):
        conversations.main(corpus, options.rounds)
    if options.only in (None, "migrate"):
        migrations.main(corpus, options.rounds)


if __name__ == "__main__":
    main()
