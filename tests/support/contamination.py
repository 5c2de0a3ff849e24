"""Made-up benchmarks, and corpora that hold their items."""

import json
import random

import pyarrow.parquet as pq

import shardsmith
from tests.support import GPT2, write

OTTERS = "Zoë’s otters find 16 shells a day, and she doesn't keep them. What will she earn at the “sailors’ market”?"
TRAIN = "A well-known train leaves Málaga at noon and covers 1,250 kilometres before dusk. What is its average speed?"
FILLER = "Nothing of note happened in the village that week."


def words(count, seed):
    """Make a text of six-letter words that no other seed gives."""
    seeded = random.Random(seed)
    return " ".join(
        "".join(seeded.choice("bdfgklmnprst") + seeded.choice("aeiou") for _ in range(3)) for _ in range(count)
    )


def write_lines(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    return path


def questions(texts):
    return [{"question": text, "answer": "42"} for text in texts]


def tokenized(folder, texts, tokenizer=GPT2, name="tokens", **options):
    shardsmith.run(write(folder / f"{name}.parquet", texts), folder / name, tokenizer, **options)
    return folder / name


def entries(path):
    return pq.read_table(path).to_pylist()


def check(folder, texts, rows, tokenizer=GPT2, **options):
    """Tokenize the texts and check them against the rows. Return the result, and each entry's two row numbers."""
    benchmark = write_lines(folder / "eval.jsonl", rows)
    output = tokenized(folder, texts, tokenizer)
    result = shardsmith.decontaminate(output, folder / "drops.parquet", against=benchmark, **options)
    return result, [(entry["row"], entry["match_row"]) for entry in entries(folder / "drops.parquet")]
