"""The outputs that the release wrote (see golden/write.py), and the documents that they must hold."""

import json
import os
import shutil
from collections import defaultdict

from tests.golden.write import MODIFIED, SPECIAL, WORK, byte_characters
from tests.support import ROOT, manifest
from tests.support.packing import pieces

TEXTS = {
    ("a.jsonl", 0): "<s>The river runs past the mill.</s>",
    ("a.jsonl", 1): "<s>Rain in the north.</s>",
    ("a.jsonl", 4): "<s>A naïve café, 日本語 and 😀.</s>",
    ("a.jsonl", 5): "<s>It spells </s> as text.</s>",
    ("b.parquet", 0): "<s>Hello</s>",
    ("b.parquet", 1): "<s>One line.\nAnother line.</s>",
    ("b.parquet", 2): (
        "<s>A longer document, which has to be split because it does not fit in a single row of the shard.</s>"
    ),
    ("b.parquet", 3): "<s>the end</s>",
}
CONVERSATIONS = {
    ("talk.jsonl", 0): "<s><|user|>Hi</s><|assistant|>Hello there.</s>",
    ("talk.jsonl", 1): (
        "<s><|system|>Be brief.</s><|user|>Rain?</s><|assistant|>Yes.</s><|user|>Where?</s><|assistant|>North.</s>"
    ),
}
ANSWERS = {("talk.jsonl", 0): "Hello there.</s>", ("talk.jsonl", 1): "Yes.</s>North.</s>"}
REPAIRED = {
    ("rows.parquet", 0): "<s>Sound.</s>",
    ("rows.parquet", 1): "<s>No EOS.</s>",
    ("rows.parquet", 2): "<s>Two of EOS.</s>",
    ("rows.parquet", 4): "<s>Also sound.</s>",
}
# A repair names the shard that it read, and the row in that shard.
_CONVERTED_FROM = ["shards/a-0000000000-f8f6a2f55091a227.parquet", "shards/b-0000000000-23546ff3dbd52cab.parquet"]
CONVERTED = {(_CONVERTED_FROM[place // 4], place % 4): text for place, text in enumerate(TEXTS.values())}


def copy_golden(folder):
    """Copy the stored files to `folder`, with the modification time that they had when they were read."""
    shutil.copytree(ROOT / "tests/golden/format-1", folder)
    for path in folder.rglob("*"):
        os.utime(path, (MODIFIED, MODIFIED))
    return folder


def point_at_copy(output, golden):
    """Make a stored output name its origins in the copy, as if the release had written it there."""
    path = output / "manifest.json"
    path.write_text(path.read_text().replace(str(WORK), str(golden)))


def spell(ids, output):
    """Decode with the output's frozen vocabulary, and with no tokenizer library."""
    vocabulary = json.loads((output / "tokenizer/tokenizer.json").read_text())["model"]["vocab"]
    tokens = {id: token for token, id in vocabulary.items()}
    bytes_of = {character: byte for byte, character in enumerate(byte_characters())}
    spelled = b""
    for token in (tokens[id] for id in ids):
        spelled += token.encode() if token in SPECIAL else bytes(bytes_of[character] for character in token)
    return spelled.decode()


def documents_of(output, split=None, column="input_ids"):
    """Map the source and row of each document to its text. With `labels`, only the trained text is kept."""
    found = pieces(output, split)
    if not manifest(output)["recipe"]["packing"]:
        found = [_without_padding(piece) for piece in found]
    ids = defaultdict(list)
    for piece in sorted(found, key=lambda piece: piece["piece"]):
        ids[piece["source"], piece["row"]] += [id for id in piece[column] if id != -100]
    return {key: spell(own, output) for key, own in ids.items()}


def _without_padding(row):
    if "attention_mask" not in row:
        return row
    return row | {"input_ids": row["input_ids"][: sum(row["attention_mask"])]}
