"""Time `show` and `report` on a corpus, on its packed form, and on an output of 10,000 shards."""

import json
import statistics
import sys
import tempfile
from itertools import cycle
from pathlib import Path

import pyarrow.compute as pc
import pyarrow.parquet as pq

from benchmarks.harness.measuring import MATERIAL, Command, measure
from benchmarks.harness.results import row, table

SHARDS = 10_000
SMALL_ROWS, SMALL_CHARACTERS = 4, 1000


def shardsmith(*words: str | Path) -> Command:
    return [sys.executable, "-m", "shardsmith", *words]


def scatter(corpus: Path, folder: Path) -> Path:
    """Write small files that each become a shard. Every tenth file has a row to reject."""
    rows = pq.read_table(next(corpus.rglob("*.parquet")), columns=["id", "text"]).slice(0, 1000)
    texts = cycle(pc.utf8_slice_codeunits(rows["text"], 0, SMALL_CHARACTERS).to_pylist())
    folder.mkdir()
    for number in range(SHARDS):
        lines = [{"id": f"{number}-{at}", "text": next(texts)} for at in range(SMALL_ROWS)]
        lines += [{"id": f"{number}-empty", "text": ""}] * (number % 10 == 0)
        (folder / f"{number:05}.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    return folder


def commands(output: Path) -> dict[str, Command]:
    """Return the commands to time. The searches ask for the output's last document, which is their worst case."""
    tokens = json.loads((output / "manifest.json").read_text())["counts"]["tokens"]
    offset = ["--offset", str(tokens - 1)]
    [last] = json.loads(measure(shardsmith("show", output, *offset, "--json")).stdout)["documents"]
    return {
        "report": shardsmith("report", output, "-o", output.with_suffix(".html")),
        "show": shardsmith("show", output),
        "--offset": shardsmith("show", output, *offset),
        "--source --row": shardsmith("show", output, "--source", last["source"], "--row", str(last["row"])),
        "--id": shardsmith("show", output, "--id", last["id"]),
        "--rejects": shardsmith("show", output, "--rejects"),
    }


def main(corpus: Path, rounds: int) -> None:
    with tempfile.TemporaryDirectory() as name:
        whole, packed, many = (Path(name, each) for each in ("corpus", "packed", "scattered"))
        for source, output in (corpus, whole), (scatter(corpus, Path(name, "small")), many):
            measure(shardsmith("run", source, "-o", output, "-t", MATERIAL / "llama3", "--executor", "local"))
        measure(shardsmith("pack", whole, "-o", packed, "--seq-len", "2048", "--executor", "local"))
        for output in whole, packed, many:
            timed = commands(output)
            if output == whole:
                table("Llama 3, median s", "shards", "M tokens", *timed, "page, kB")
            # A search by id opens every shard, so it runs once.
            seconds = [
                statistics.median(measure(command).seconds for _ in range(1 if kind == "--id" else rounds))
                for kind, command in timed.items()
            ]
            manifest = json.loads((output / "manifest.json").read_text())
            row(
                output.name,
                f"{len(manifest['shards']):,}",
                f"{manifest['counts']['tokens'] / 1e6:,.0f}",
                *(f"{each:.2f}" for each in seconds),
                f"{output.with_suffix('.html').stat().st_size / 1e3:,.0f}",
            )
