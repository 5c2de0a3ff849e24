"""Tokenize a corpus with each kind of tokenizer file, and compare digests with those of the makers' own library."""

import os
import subprocess
import sys
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import numpy as np
import xxhash

from benchmarks.harness import corpora, stored_ids
from benchmarks.harness.measuring import MATERIAL, ORACLE, OUTPUT, ROOT, measure, shardsmith
from benchmarks.harness.results import recording, row, table

_KEPT_DIGESTS = ROOT / ".cache/id_agreement"
_ORACLE_SOURCES = ("benchmarks/peers/makers.py", "requirements/makers.txt")


class Case(NamedTuple):
    title: str
    file: str
    loader: str
    """The key in `benchmarks.peers.makers.LOADERS`."""
    oracle: str


CASES = {
    "mistral": Case("SentencePiece BPE (Mistral 7B)", "mistral/tokenizer.model", "sentencepiece", "sentencepiece"),
    "t5": Case("SentencePiece Unigram (T5)", "t5/spiece.model", "sentencepiece", "sentencepiece"),
    "llama3": Case("Meta's Llama 3", "llama3/tokenizer.model", "llama3", "llama-models"),
    "llama4": Case("Meta's Llama 4", "llama4/tokenizer.model", "llama4", "llama-models"),
    "tekken": Case("Mistral's `tekken.json`", "tekken/tekken.json", "tekken", "mistral-common"),
    "gpt2": Case("GPT-2's `vocab.json` and `merges.txt`", "gpt2/vocab.json", "gpt2", "transformers"),
}


def oracle_digests(case: Case, corpus: Path) -> Counter[int]:
    """Count the digests of the oracle's documents. Only the files whose digests are not yet kept are encoded."""
    tokenizer = MATERIAL / "raw" / case.file
    key = xxhash.xxh3_64(b"".join(path.read_bytes() for path in (tokenizer, *(ROOT / p for p in _ORACLE_SOURCES))))
    targets = {
        path: _KEPT_DIGESTS / f"{key.hexdigest()}-{xxhash.xxh3_64_hexdigest(path.read_bytes())}"
        for path in corpora.files(corpus)
    }
    if missing := [path for pair in targets.items() if not pair[1].exists() for path in pair]:
        _KEPT_DIGESTS.mkdir(parents=True, exist_ok=True)
        environment = os.environ | {"PYTHONPATH": str(ROOT / ".cache/makers"), "TOKENIZERS_PARALLELISM": "false"}
        command = [ORACLE, "-m", "benchmarks.peers.makers", case.loader, tokenizer, *missing]
        subprocess.run(command, cwd=ROOT, env=environment, check=True)
    return Counter(digest for target in targets.values() for digest in np.fromfile(target, "<u8").tolist())


def our_digests(case: Case, corpus: Path) -> Counter[int]:
    found: Counter[int] = Counter()
    # T5 has no pieces for much of the corpus. Such documents are kept here, so that they are compared too.
    options = ["--format", "megatron", "--max-unknown-share", "1"]
    command = shardsmith("run", corpus, "-o", OUTPUT, "-t", MATERIAL / "raw" / case.file, *options)
    measure(command, inspect=lambda output: found.update(stored_ids.digests(output.glob("shards/*.bin"))))
    return found


def compare(corpus: Path, names: list[str], save: bool) -> None:
    differing = []
    with recording("id_agreement", save):
        table("tokenizer", "oracle", "the oracle's documents", "shardsmith's", "with equal ids")
        for name in names or CASES:
            if name not in CASES:
                sys.exit(f"There is no tokenizer {name}. Choose from: {', '.join(CASES)}.")
            case = CASES[name]
            expected, found = oracle_digests(case, corpus), our_digests(case, corpus)
            row(case.title, case.oracle, *(f"{each.total():,}" for each in (expected, found, expected & found)))
            if found != expected:
                differing.append(case.title)
    if differing:
        sys.exit(f"The ids differ for: {', '.join(differing)}.")
