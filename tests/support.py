"""What the tests share: inputs to write, ways to run, and plain readers of an output."""

import json
import random
import shutil
import subprocess
import sys
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

ROOT = Path(__file__).parent.parent
MATERIAL = ROOT / ".cache/material"
COMMAND = [sys.executable, "-m", "shardsmith"]
GPT2 = MATERIAL / "gpt2"
GPT2_EOS = 50256


def write(path, texts, group_rows=None, **columns):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table({"text": texts, **columns}), path, row_group_size=group_rows)
    return path


def cli(*arguments, **options):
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
    """A copy of a real tokenizer with one file changed."""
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
    seeded = random.Random(seed)
    return [
        seeded.choice(["", " ", "\n"]) + " ".join([f"n{number}", *seeded.choices(words, k=seeded.randint(1, longest))])
        for number in range(count)
    ]
