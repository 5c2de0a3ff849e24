"""Time `migrate` beside a fresh `run` with the new tokenizer."""

import json
import shutil
import statistics
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pyarrow.parquet as pq

from benchmarks.harness.measuring import MATERIAL, OUTPUT, measure, shardsmith
from benchmarks.harness.results import row, table

Spec = dict[str, Any]


def add_token(spec: Spec, text: str, special: bool) -> None:
    number = max(*spec["model"]["vocab"].values(), *(token["id"] for token in spec["added_tokens"])) + 1
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    spec["added_tokens"].append({"id": number, "content": text, "special": special, **flags})


def renumber(spec: Spec) -> None:
    vocabulary = spec["model"]["vocab"]
    ordinary = [text for text in vocabulary if not text.startswith("<|")]
    vocabulary |= dict(zip(ordinary, [vocabulary[text] for text in reversed(ordinary)], strict=True))


EDITS: dict[str, Callable[[Spec], None]] = {
    "metadata": lambda spec: add_token(spec, "<|pad|>", special=True),
    "remap": renumber,
    "partial": lambda spec: add_token(spec, WORD, special=False),
}
# About one document in a hundred has this word.
WORD = "spin_lock_bh"


def edited(tokenizer: Path, verdict: str, folder: Path) -> Path:
    """Copy a tokenizer, and change it so that `migrate` comes to this verdict."""
    shutil.copytree(tokenizer, folder, dirs_exist_ok=True)
    EDITS[verdict](spec := json.loads((folder / "tokenizer.json").read_text()))
    (folder / "tokenizer.json").write_text(json.dumps(spec))
    return folder


def main(corpus: Path, rounds: int) -> None:
    table(
        "migration",
        "encoded again",
        "migrate, s",
        "fresh run, s",
        "start-up of each, s",
        "ratio beyond it",
        "verdict alone, s",
    )
    with tempfile.TemporaryDirectory() as name:
        work = Path(name)
        pq.write_table(pq.read_table(next(corpus.rglob("*.parquet"))).slice(0, 2), work / "tiny.parquet")
        for model, kind in ("llama3", "megatron"), ("llama3", "parquet"), ("gpt2", "megatron"):
            for source, old in (corpus, work / "old"), (work / "tiny.parquet", work / "tiny"):
                shutil.rmtree(old, ignore_errors=True)
                measure(shardsmith("run", source, "-o", old, "-t", MATERIAL / model, "--format", kind))
            for verdict in EDITS:
                new = edited(MATERIAL / model, verdict, work / "new")
                # Start-up is what the same command takes on two documents.
                commands = [shardsmith("migrate", work / old, "-o", OUTPUT, "-t", new) for old in ("old", "tiny")]
                for source in corpus, work / "tiny.parquet":
                    commands.append(shardsmith("run", source, "-o", OUTPUT, "-t", new, "--format", kind))
                runs = [[measure(command) for command in commands] for _ in range(rounds)]
                ours, our_start, fresh, its_start = (
                    statistics.median(run.seconds for run in each) for each in zip(*runs, strict=True)
                )
                result = json.loads(runs[0][0].stdout)
                assert result["verdict"] == verdict
                alone = measure(shardsmith("migrate", work / "old", "-t", new), codes=(0, 1)).seconds
                cells = (
                    f"{ours:.1f}",
                    f"{fresh:.1f}",
                    f"{our_start:.1f}, {its_start:.1f}",
                    f"{(fresh - its_start) / (ours - our_start):.1f}x",
                )
                row(
                    f"{verdict}, {model}, {kind}",
                    f"{result['retokenized'] / result['kept']:.1%}",
                    *cells,
                    f"{alone:.1f}",
                )
