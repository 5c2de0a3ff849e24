"""Measure `dedup`: its speed beside its peers, what it finds, and its memory. Run it through `make bench-dedup`."""

import argparse
import json
import os
import random
import re
import shutil
import statistics
import tempfile
import unicodedata
from functools import cached_property
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.harness import corpora
from benchmarks.harness.measuring import CORES, MATERIAL, ORACLE, OUTPUT, ROOT, Command, measure, shardsmith
from benchmarks.harness.results import add_save_option, recording, row, table

PEERS = ROOT / ".cache/dedup-peers/bin/python"
NEAR = "--similarity", "0.8"
SLICE = 12
"""The slice of the corpus has one document in so many."""
PLANTED_PAIRS = 2000
_UNSPACED = "\u0e00-\u0eff\u3005\u3007\u3041-\u3096\u30a1-\u30fa\u3400-\u9fff"
_WORDS = re.compile(f"[{_UNSPACED}]|[^\\s{_UNSPACED}]+")


class Inputs:
    """The corpus and a slice of it, as text and as tokens. Each is made on first use."""

    def __init__(self, corpus: Path, scratch: Path) -> None:
        self.corpus, self.scratch = corpus, scratch

    def tokenize(self, name: str, *texts: Path) -> Path:
        measure(shardsmith("run", *texts, "-o", self.scratch / name, "-t", MATERIAL / "llama3", "--format", "megatron"))
        return self.scratch / name

    def save(self, name: str, rows: pa.Table) -> Path:
        """Write as many files as there are cores, with the rows dealt evenly."""
        (self.scratch / name).mkdir()
        for part in range(CORES):
            own = rows.take(np.arange(part, len(rows), CORES))
            pq.write_table(own, self.scratch / name / f"{part}.parquet", row_group_size=1000, compression="zstd")
        return self.scratch / name

    @cached_property
    def rows(self) -> pa.Table:
        return corpora.load(self.corpus)

    @cached_property
    def tokens(self) -> Path:
        return self.tokenize("tokens", self.corpus)

    @cached_property
    def slice_tokens(self) -> Path:
        return self.tokenize("slice", self.save("slice-text", self.rows.take(np.arange(0, len(self.rows), SLICE))))


def dedup(*words: str | Path) -> Command:
    return shardsmith("dedup", *words, "-o", OUTPUT)


def race(inputs: Inputs, peers: dict[str, Command]) -> None:
    """Each peer runs once, between two runs of `dedup` on the same documents."""
    ours, megabytes = dedup(inputs.tokens, *NEAR), corpora.text_megabytes(inputs.rows)
    measure(dedup(inputs.slice_tokens, *NEAR))  # This compiles the loops, as a user's first job does.
    table("near copies", "text, MB", "peer, s", "dedup, s", "ratio", "ratio of CPU time", "peer drops", "dedup drops")
    before = measure(ours)
    for name, command in peers.items():
        peer, after = measure(command), measure(ours)
        seconds, cpu_seconds = (before.seconds + after.seconds) / 2, (before.cpu_seconds + after.cpu_seconds) / 2
        ratios = f"{peer.seconds / seconds:.1f}", f"{peer.cpu_seconds / cpu_seconds:.1f}"
        drops = (f"{json.loads(run.stdout)['dropped']:,}" for run in (peer, after))
        row(name, f"{megabytes:.0f}", f"{peer.seconds:.1f}", f"{seconds:.2f}", *ratios, *drops)
        before = after


def libraries(inputs: Inputs) -> None:
    names = {
        "rensa, given n-grams as strings": "rensa",
        "rensa, given hashes from NumPy": "rensa-numpy",
        "marin-dupekit": "dupekit",
    }
    command: Command = [PEERS, "-m", "benchmarks.peers.minhash_libraries"]
    race(inputs, {name: [*command, peer, inputs.corpus] for name, peer in names.items()})


def datatrove(inputs: Inputs) -> None:
    race(inputs, {"datatrove": [ORACLE, "-m", "benchmarks.peers.datatrove_minhash", inputs.corpus, OUTPUT]})


def exact(inputs: Inputs) -> None:
    table("exact copies, Megatron shards", "M tokens", "s", "M tokens/s")
    cases = {
        "the corpus": [inputs.tokens],
        "the corpus, and a twelfth of it again": [inputs.tokens, inputs.slice_tokens],
    }
    for name, outputs in cases.items():
        runs = [measure(dedup(*outputs)) for _ in range(3)]
        seconds, millions = statistics.median(run.seconds for run in runs), json.loads(runs[0].stdout)["tokens"] / 1e6
        row(name, f"{millions:.0f}", f"{seconds:.2f}", f"{millions / seconds:.0f}")


def jaccard(one: str, other: str) -> float:
    """Compare the 5-grams of the lower-case words of two texts, with no code of shardsmith."""
    sets = []
    for text in one, other:
        words = _WORDS.findall(unicodedata.normalize("NFKC", text).lower())
        sets.append(set(zip(*(words[shift:] for shift in range(5)), strict=False)) or {tuple(words)})
    return len(sets[0] & sets[1]) / len(sets[0] | sets[1])


def plant_copies(rows: pa.Table) -> pa.Table:
    """Replace random words in random documents, and keep the copies whose similarity lies from 0.9 to below 1."""
    seeded = random.Random(0)
    copies: list[dict[str, str]] = []
    for number in seeded.sample(range(len(rows)), len(rows)):
        (original,) = rows.slice(number, 1).to_pylist()
        text = original["text"]
        spans = [word.span() for word in _WORDS.finditer(text)]
        for start, end in sorted(seeded.sample(spans, round(len(spans) * seeded.uniform(0.002, 0.011))), reverse=True):
            text = f"{text[:start]}x{seeded.randrange(10**6)}{text[end:]}"
        if 0.9 <= jaccard(text, original["text"]) < 1:
            copies.append({"id": f"copy of {original['id']}", "text": text})
        if len(copies) == PLANTED_PAIRS:
            break
    return pa.Table.from_pylist(copies, corpora.SCHEMA)


def accuracy(inputs: Inputs) -> None:
    copies = plant_copies(inputs.rows)
    planted, drops = inputs.tokenize("planted", inputs.save("planted-text", copies)), inputs.scratch / "drops.parquet"
    measure(shardsmith("dedup", inputs.tokens, planted, "-o", drops, *NEAR))
    rows, entries = pa.concat_tables([inputs.rows, copies]), pq.read_table(drops).to_pylist()
    numbers = {id: number for number, id in enumerate(rows["id"].to_pylist())}
    lowest = [jaccard(*(rows["text"][numbers[each[name]]].as_py() for name in ("id", "match_id"))) for each in entries]
    dropped = {entry["id"] for entry in entries}
    found = sum(id in dropped for id in copies["id"].to_pylist())
    table("with --similarity 0.8", "result")
    row("entries", f"{len(entries):,}")
    row("entries below 0.8 by the independent check", f"{sum(each < 0.8 for each in lowest):,}")
    row("entries whose match is listed too", f"{sum(entry['match_id'] in dropped for entry in entries):,}")
    row("planted copies found", f"{found:,} of {len(copies):,} ({found / len(copies):.1%})")


def memory(inputs: Inputs) -> None:
    """A slice with a hard-linked copy of itself has as many copies as originals, so every stage has work."""
    tokens = inputs.slice_tokens
    links = [shutil.copytree(tokens, inputs.scratch / f"link-{n}", copy_function=os.link) for n in range(19)]
    table("peak MB", "a twelfth of the corpus", "the corpus", "the twelfth, twice", "the twelfth, 20 times")
    sizes = [tokens], [inputs.tokens], [tokens, links[0]], [tokens, *links]
    for name, options in ("exact", ()), ("near", NEAR):
        peaks = (measure(dedup(*outputs, *options), watch_memory=True).peak_bytes for outputs in sizes)
        row(name, *(f"{peak / 1e6:.0f}" for peak in peaks))


SECTIONS = {section.__name__: section for section in (exact, libraries, datatrove, accuracy, memory)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("--only", nargs="+", choices=SECTIONS, default=list(SECTIONS))
    parser.add_argument("--every", type=int, default=1, metavar="N", help="use only every Nth document, to save time")
    add_save_option(parser)
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        inputs = Inputs(given.corpus.resolve(), Path(scratch))
        if given.every > 1:
            part = inputs.save("part", inputs.rows.take(np.arange(0, len(inputs.rows), given.every)))
            inputs = Inputs(part, inputs.scratch)
        for name in given.only:
            with recording(f"duplicates_{name}", given.save):
                SECTIONS[name](inputs)


if __name__ == "__main__":
    main()
