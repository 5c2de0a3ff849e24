"""Packed outputs in the trainers' own code."""

import json
import math

import datasets
import pytest

import shardsmith
from tests.support import GPT2, GPT2_EOS, joined, prose, write
from tests.support.chat import SMOL, talk, write_chat
from tests.support.packing import stored_rows, unpacked


@pytest.fixture(scope="module")
def tokens(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokens")
    shardsmith.run(write(folder / "in.parquet", prose(200, longest=20)), folder / "out", GPT2)
    return folder / "out"


def test_a_tiny_model_learns_from_packed_rows_through_trl(tmp_path, out, trainers):
    talks = [talk(f"Is {n} even?", "No." if n % 2 else "Yes.") for n in range(10)]
    shardsmith.run(write_chat(tmp_path / "chat.jsonl", talks), tmp_path / "chat", SMOL)
    shardsmith.run(write(tmp_path / "text.parquet", prose(40, longest=20)), tmp_path / "text", SMOL)
    shardsmith.pack([tmp_path / "text", tmp_path / "chat"], out, seq_len=64, val_fraction=0.1)
    seen = trainers.train_with_trl(folder=out, steps=12)
    assert all(map(math.isfinite, [*seen["losses"], seen["val_loss"]]))
    assert max(*seen["losses"][-3:], seen["val_loss"]) < seen["losses"][0] - 1

    rows = {tuple(row["input_ids"]): row for row in stored_rows(out, "train")}
    trained_eos = padding = 0
    for ids, labels, positions in seen["rows"]:
        row = rows[tuple(ids)]
        assert positions == joined(map(range, row["seq_lengths"]))
        assert labels == [label if position else -100 for label, position in zip(row["labels"], positions, strict=True)]
        # EOS and pad are both id 2.
        trained_eos += labels.count(2)
        padding += row["attention_mask"].count(0)
    assert trained_eos >= len(seen["rows"]) == 24
    assert padding


def test_the_card_keeps_validation_apart(tokens, out, tmp_path):
    shardsmith.pack(tokens, out, seq_len=32, val_fraction=0.2, shard_tokens=1500)
    loaded = datasets.load_dataset(str(out), cache_dir=str(tmp_path / "cache"))
    for name, split in ("train", "train"), ("validation", "val"):
        assert list(loaded[name]["input_ids"]) == [row["input_ids"] for row in stored_rows(out, split)] != []
    assert not list(out.glob("shards/*.parquet"))


def test_megatrons_blends_keep_validation_apart(tokens, out, trainers):
    shardsmith.pack(tokens, out, format="megatron", val_fraction=0.2, shard_tokens=1500)
    blends = json.loads((out / "blend-per-split.json").read_text())
    assert (blends["train"], blends["test"]) == ((out / "blend.txt").read_text().split(), None)
    for name, split in ("train", "train"), ("valid", "val"):
        read = joined(trainers.read_megatron(prefix=prefix)["sequences"] for prefix in blends[name][1::2])
        assert read == list(unpacked(out, split).values())


def test_datatrove_reads_the_training_folder(tokens, out, trainers):
    shardsmith.pack(tokens, out, format="datatrove", val_fraction=0.2)
    assert "the folder `shards/train`" in (out / "README.md").read_text()
    windows = trainers.read_datatrove(folder=out / "shards/train", seq_len=9, token_size=2)["windows"]
    stream = joined(unpacked(out, "train").values())
    assert joined(windows) == stream[: len(stream) // 10 * 10]


def test_olmos_windows_are_the_packed_rows(tokens, out, trainers):
    shardsmith.pack(tokens, out, format="olmo", seq_len=40)
    [path] = out.glob("shards/*.npy")
    ids = {"eos": GPT2_EOS, "pad": GPT2_EOS, "vocab_size": 50257}
    read = trainers.read_olmo(
        paths=[path], seq_len=40, dtype="uint16", label_mask_paths=[path.with_suffix(".mask")], **ids
    )
    rows = stored_rows(out)
    assert read["windows"] == [row["input_ids"] for row in rows]
    real = [sum(row["seq_lengths"][: len(row["row"])]) for row in rows]
    assert read["label_masks"] == [[True] * count + [False] * (40 - count) for count in real]
