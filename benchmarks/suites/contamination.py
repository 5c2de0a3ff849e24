"""Measure `decontaminate` beside allenai/decon: planted items found, false hits, speed and memory.

python -m benchmarks.suites.contamination CORPUS DECON/bundled-evals

DECON is a clone of allenai/decon, which bundles GSM8K, MMLU and AGIEval. The corpus must have the folder `prose`.
"""

import argparse
import gzip
import json
import os
import random
import re
import shutil
import statistics
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.harness import corpora
from benchmarks.harness.measuring import MATERIAL, OUTPUT, ROOT, Command, Measured, measure, shardsmith
from benchmarks.harness.results import add_save_option, recording, row, table

PEER = ROOT / ".cache/decon-peer/bin/python"
BENCHMARKS = {"GSM8K": "gsm8k_test", "MMLU": "mmlu_test", "AGIEval": "agi_eval_train"}
_DECON = "decon, JSON Lines"
_PLANTED = "planted"
_PLANTS = 100

Row = dict[str, Any]
Hit = tuple[str, int]
"""The name of a corpus file without its suffixes, and a row of that file."""


def whole(item: Row) -> str:
    return "\n".join(item[name] for name in ("passage", "question", "answer") if item.get(name))


def change_a_word(item: Row) -> str:
    words = item["question"].split(" ")
    words[len(words) // 2] = "something"
    return whole(item | {"question": " ".join(words)})


FORMS: dict[str, Callable[[Row], str]] = {
    "as it is": whole,
    "in capitals": lambda item: whole(item).upper(),
    "other spacing": lambda item: whole(item).replace(" ", "  ").replace(",  ", ",\n"),
    "no punctuation": lambda item: re.sub(r"[^\w\s]", "", whole(item)),
    "one word changed": change_a_word,
    "without its answer": lambda item: whole(item | {"answer": None}),
}


def read_benchmark(bundle: Path, name: str) -> list[Row]:
    """The bundle has a row for each choice of a question. Keep one row, with the right answer."""
    rows: dict[tuple[str, int], Row] = {}
    for path in sorted(bundle.glob(f"{name}-*.jsonl.gz")):
        for item in map(json.loads, gzip.decompress(path.read_bytes()).splitlines()):
            if (key := (item["config"], item["eval_instance_index"])) not in rows or item.get("is_correct"):
                rows[key] = item
    return list(rows.values())


def write_lines(path: Path, rows: list[Row]) -> None:
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(msgspec.json.Encoder().encode_lines(rows))


def plant(corpus: Path, benchmarks: dict[str, list[Row]]) -> pa.Table:
    """Put items, drawn from all rows, between lines of prose. The `id` of each document is the item's form."""
    seeded = random.Random(0)
    hosts = [text for text in corpora.load(corpus / "prose")["text"].to_pylist() if len(text) > 4000]
    documents = []
    for form, disguise in FORMS.items():
        for rows in benchmarks.values():
            for item in seeded.sample(rows, _PLANTS):
                host, cut = seeded.choice(hosts)[:4000], seeded.randrange(4000)
                documents.append({"id": form, "text": f"{host[:cut]}\n{disguise(item)}\n{host[cut:]}"})
    return pa.Table.from_pylist(documents, corpora.SCHEMA)


def prepare(corpus: Path, planted: pa.Table, scratch: Path) -> float:
    """Write the same documents as token shards and as plain JSON Lines. Return their megabytes of text."""
    (scratch / "text").mkdir()
    pq.write_table(planted, scratch / "text" / f"{_PLANTED}.parquet")
    for number, path in enumerate(corpora.files(corpus)):
        (scratch / "text" / f"{number}.parquet").symlink_to(path)
    megabytes = 0.0
    for path in corpora.files(scratch / "text"):
        rows = pq.read_table(path, columns=["text"])
        write_lines(scratch / "lines" / f"{path.stem}.jsonl", rows.to_pylist())
        megabytes += corpora.text_megabytes(rows)
    for format in "megatron", "parquet":
        measure(
            shardsmith("run", scratch / "text", "-o", scratch / format, "-t", MATERIAL / "llama3", "--format", format)
        )
    return megabytes


def read_hits(output: Path) -> set[Hit]:
    if output.is_file():
        found = [(each["source"], each["row"]) for each in pq.read_table(output, columns=["source", "row"]).to_pylist()]
    else:
        lines = (json.loads(line) for path in output.rglob("*.jsonl") for line in path.read_bytes().splitlines())
        found = [(each["training_file"], each["training_line"]) for each in lines]
    return {(Path(file).name.partition(".")[0], number) for file, number in found}


def decontaminate(evals: Path, *outputs: Path) -> Command:
    return shardsmith("decontaminate", *outputs, "--against", evals, "-o", OUTPUT, "--executor", "local")


def race(scratch: Path, evals: Path, megabytes: float) -> dict[str, set[Hit]]:
    """decon takes most of a minute, so it runs once, between two runs of each of the others."""
    peer = [PEER, ROOT / "benchmarks/peers/decon_detect.py", scratch / "lines", evals, OUTPUT]
    ours = {f"shardsmith, {name}": decontaminate(evals, scratch / name.lower()) for name in ("Megatron", "Parquet")}
    commands = {_DECON: peer} | ours
    runs: dict[str, list[Measured]] = {tool: [] for tool in commands}
    hits: list[set[Hit]] = []
    order = [*ours, _DECON, *ours]
    for tool in order:
        runs[tool].append(measure(commands[tool], watch_memory=True, inspect=lambda out: hits.append(read_hits(out))))
    table("tool and input", "s", "MB of text a second", "speed-up", "peak MB")
    for tool, own in runs.items():
        seconds, peak = statistics.mean(run.seconds for run in own), max(run.peak_bytes for run in own)
        speed_up = runs[_DECON][0].seconds / seconds
        row(tool, f"{seconds:.1f}", f"{megabytes / seconds:.0f}", f"{speed_up:.1f}x", f"{peak / 1e6:.0f}")
    return dict(zip(order, hits, strict=True))


def print_accuracy(planted: pa.Table, hits: dict[str, set[Hit]]) -> None:
    tools = hits[_DECON], hits["shardsmith, Megatron"]
    table("documents", "count", "listed by decon", "listed by shardsmith")
    for form in FORMS:
        own = {(_PLANTED, number) for number, id in enumerate(planted["id"].to_pylist()) if id == form}
        row(f"planted, {form}", str(len(own)), *(f"{len(own & found) / len(own):.1%}" for found in tools))
    row("the corpus itself", "all", *(str(sum(file != _PLANTED for file, _ in found)) for found in tools))


def print_memory(scratch: Path, evals: Path) -> None:
    copies = [shutil.copytree(scratch / "megatron", scratch / f"copy-{n}", copy_function=os.link) for n in range(10)]
    table("shardsmith, Megatron", "s", "peak MB")
    for name, outputs in ("the corpus", copies[:1]), ("ten times the corpus", copies):
        run = measure(decontaminate(evals, *outputs), watch_memory=True)
        row(name, f"{run.seconds:.1f}", f"{run.peak_bytes / 1e6:.0f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("bundle", type=Path, help="the folder bundled-evals of allenai/decon")
    add_save_option(parser)
    given = parser.parse_args()
    benchmarks = {name: read_benchmark(given.bundle, stem) for name, stem in BENCHMARKS.items()}
    planted = plant(given.corpus, benchmarks)
    with recording("contamination", given.save), tempfile.TemporaryDirectory() as folder:
        scratch, evals = Path(folder), Path(folder, "evals")
        for name, rows in benchmarks.items():
            write_lines(evals / f"{name}.jsonl", rows)
        megabytes = prepare(given.corpus.resolve(), planted, scratch)
        print(f"{megabytes:.0f} MB of text; {sum(map(len, benchmarks.values())):,} rows of benchmarks")
        # A user's first job compiles the loops.
        measure(decontaminate(evals, scratch / "megatron"))
        print_accuracy(planted, race(scratch, evals, megabytes))
        print_memory(scratch, evals)


if __name__ == "__main__":
    main()
