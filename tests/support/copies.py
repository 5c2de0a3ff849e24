"""Texts with planted copies, and a reader and an independent check of what `dedup` makes of them."""

import random
import re

import pyarrow.parquet as pq

import shardsmith
from tests.support import GPT2, write

_SYLLABLES = [consonant + vowel for consonant in "bdfgklmnprstvz" for vowel in "aeiou"]


def words(count, seed):
    seeded = random.Random(f"words {seed}")
    return ["".join(seeded.choices(_SYLLABLES, k=3)) for _ in range(count)]


def text(count, seed):
    return " ".join(words(count, seed))


def changed(original, places, seed=0):
    """Replace the words at these places with new ones."""
    parts = original.split(" ")
    for place, word in zip(places, words(len(places), f"change {seed}"), strict=True):
        parts[place] = word
    return " ".join(parts)


def jaccard(one, other):
    """The documented similarity, for Latin text without accents and of five words or more."""
    indices = []
    for pattern in r"\S+", r"[a-z0-9]+":
        lists = [re.findall(pattern, each.lower()) for each in (one, other)]
        ours, theirs = ({tuple(each[at : at + 5]) for at in range(len(each) - 4)} for each in lists)
        indices.append(len(ours & theirs) / len(ours | theirs))
    return min(indices)


def tokenized(folder, texts, tokenizer=GPT2, **options):
    """Tokenize texts into this folder. Every such output has the source name `in.parquet`."""
    source = write(
        folder.with_name(f"{folder.name}-text") / "in.parquet", texts, 50, id=list(map(str, range(len(texts))))
    )
    assert shardsmith.run(source, folder, tokenizer, **options).kept == len(texts)
    return folder


def entries(path):
    return pq.read_table(path).to_pylist()


def matches(folder, texts, similarity=0.8, **options):
    """Run `dedup` on these texts, and map each dropped row to the row that is kept."""
    shardsmith.dedup(tokenized(folder / "tokens", texts, **options), folder / "drops", similarity=similarity)
    return {entry["row"]: entry["match_row"] for entry in entries(folder / "drops")}
