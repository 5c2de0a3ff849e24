"""Helpers that write inputs, run shardsmith, and read an output without shardsmith's own code."""

import functools
import json
import random
import re
import shutil
import struct
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import shardsmith

ROOT = Path(__file__).parents[2]
MATERIAL = ROOT / ".cache/material"
ORACLE_PYTHON = ROOT / ".venv-oracle/bin/python"
# Test files must import without the oracle environment, so a missing folder is no error here.
ORACLE_PACKAGES = next(ROOT.glob(".venv-oracle/lib/python*/site-packages"), ROOT / ".venv-oracle/lib")
COMMAND = [sys.executable, "-m", "shardsmith"]
GPT2 = MATERIAL / "gpt2"
GPT2_EOS = 50256
LLAMA3 = MATERIAL / "llama3"
LLAMA3_BOS, LLAMA3_EOS, LLAMA3_PAD = 128000, 128001, 128004


def write(path, texts, group_rows=None, **columns):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table({"text": texts, **columns}), path, row_group_size=group_rows)
    return path


def cli(*arguments, **options):
    """Run the command in a new process, and assert that it prints no traceback."""
    done = subprocess.run([*COMMAND, *map(str, arguments)], capture_output=True, text=True, timeout=300, **options)
    assert "Traceback" not in done.stderr, done.stderr
    return done


def cli_json(*arguments, code=0, **options):
    done = cli("run", *arguments, "--json", **options)
    assert done.returncode == code, done.stderr
    return json.loads(done.stdout)


def manifest(output):
    return json.loads((output / "manifest.json").read_text())


def rows(output):
    return [row for shard in manifest(output)["shards"] for row in pq.read_table(output / shard["path"]).to_pylist()]


def ids(output):
    return [row["input_ids"] for row in rows(output)]


def rejects(output):
    return [row for path in sorted(output.glob("rejects/*.parquet")) for row in pq.read_table(path).to_pylist()]


def contents(folder, pattern="**/*"):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.glob(pattern) if path.is_file()}


def edited(name, folder, file="tokenizer.json", edit=None, **changes):
    """Copy a real tokenizer to `folder`, and change one of its JSON files."""
    if not folder.exists():
        shutil.copytree(MATERIAL / name, folder)
    content = json.loads((folder / file).read_text()) | changes
    if edit:
        edit(content)
    (folder / file).write_text(json.dumps(content))
    return folder


def added_token(content, id, special=True):
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    return {"id": id, "content": content, "special": special, **flags}


WORDS = [
    *["the", "river", "It's", "we'll", "DON'T", "camelCase", "snake_case", "3.14159", "1234567", "x=y+1;", "(see)"],
    *["naïve", "Straße", "cafe\u0301", "wait , what ?", "—", "“quoted”", "http://example.org/a?b=c", "\n", "\n\n"],
    *["\t", "   ", "\r\n", "internationalization", "#" * 70, " " * 40],
]
FOREIGN = ["Привет", "日本語の文章", "한국어", "مرحبا", "नमस्ते", "😀", "👩‍💻", "\u00a0", "ﬁ", "½"]


def documents(count, words=WORDS + FOREIGN, seed=0, longest=60):
    """Make distinct texts of up to `longest` words that are hard to tokenize."""
    seeded = random.Random(seed)
    return [
        seeded.choice(["", " ", "\n"]) + " ".join([f"n{number}", *seeded.choices(words, k=seeded.randint(1, longest))])
        for number in range(count)
    ]


PROSE = ["the", "river", "runs", "past", "an", "old", "mill,", "and", "It's", "quiet.", "1987", "naïve", "(see)", "\n"]


def prose(count, seed=0, longest=60):
    """Make texts that no tokenizer or tool changes. They have no outer whitespace, which Dolma would strip."""
    return [f"{text.strip()} end" for text in documents(count, PROSE, seed, longest)]


CLEAN_TEXTS = prose(30)


@functools.cache
def gpt2_words():
    """Return GPT-2's ids of whole words with a leading space. Any sequence of these ids survives a round trip."""
    vocabulary = json.loads((GPT2 / "tokenizer.json").read_text())["model"]["vocab"]
    return sorted(id for piece, id in vocabulary.items() if re.fullmatch("Ġ[a-z]{3,}", piece))


def framed(oracle, name, texts, eos, bos=None):
    """Return the oracle's ids for each text, between BOS and EOS."""
    opening = [] if bos is None else [bos]
    return [[*opening, *ids, eos] for ids in oracle(name, texts)["ids"]]


def write_rows(path, input_ids, **columns):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table({"input_ids": input_ids, **columns}), path)
    return path


def joined(lists):
    return [item for items in lists for item in items]


def write_flat(path, ids, dtype="<u2", header=b""):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(header + np.array(ids, dtype).tobytes())
    return path


def write_llmc(path, ids, dtype="<u2"):
    magic, version = {"<u2": (20240520, 1), "<u4": (20240801, 7)}[dtype]
    return write_flat(path, ids, dtype, np.array([magic, version, len(ids)] + [0] * 253, "<i4").tobytes())


def megatron_index(lengths, pointers, code=8, bounds=None):
    bounds = range(len(lengths) + 1) if bounds is None else bounds
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, code, len(lengths), len(bounds))
    return header + b"".join(
        np.array(*part).tobytes() for part in ((lengths, "<i4"), (pointers, "<i8"), (bounds, "<i8"))
    )


def write_megatron(prefix, lists, dtype="<u2"):
    lengths = [len(ids) for ids in lists]
    pointers = np.cumsum([0, *lengths[:-1]]) * np.dtype(dtype).itemsize
    path = write_flat(prefix.with_suffix(".bin"), joined(lists), dtype)
    path.with_suffix(".idx").write_bytes(megatron_index(lengths, pointers, {"<u2": 8, "<i4": 4}[dtype]))
    return path


def write_datatrove(path, lists, dtype="<u2"):
    write_flat(path, joined(lists), dtype)
    write_flat(path.with_suffix(".ds.index"), np.cumsum([len(ids) for ids in lists]), "<u8")
    return path


def shard_paths(output):
    return [output / shard["path"] for shard in manifest(output)["shards"]]


def repairs(output):
    files = manifest(output)["repairs"]
    return [tuple(row.values()) for file in files for row in pq.read_table(output / file["path"]).to_pylist()]


def repaired(path, out, tokenizer=GPT2, **options):
    """Repair `path`, assert that no row is rejected and that `verify --deep` passes, and return the ids."""
    assert shardsmith.repair(path, out, tokenizer, **options).rejected == 0
    assert shardsmith.verify(out, deep=True).ok
    return ids(out)


def faults(*arguments, **options):
    """Run `verify`, assert that it fails, and return its findings."""
    with pytest.raises(shardsmith.DataError) as caught:
        shardsmith.verify(*arguments, **options)
    return caught.value.result.findings


def kinds(*arguments, **options):
    return [finding.kind for finding in faults(*arguments, **options)]
