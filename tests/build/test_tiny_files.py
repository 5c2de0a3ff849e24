"""Many tiny files give the documents, rejects and counts that each file gives in a unit of its own."""

import json
import random

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import shardsmith
from tests.support import (
    GPT2,
    GPT2_EOS,
    LLAMA3,
    LLAMA3_BOS,
    LLAMA3_EOS,
    LLAMA3_PAD,
    MATERIAL,
    documents,
    faults,
    framed,
    ids,
    manifest,
    prose,
    rejects,
    shard_paths,
    write,
    write_megatron,
    write_rows,
)

FILES = 48


def assert_same_content(one, other):
    def content(output):
        rows = [
            {"id": None} | {name: np.asarray(value).tolist() for name, value in row.items()}
            for row in shardsmith.open_dataset(output)
        ]
        logs = [
            [row for file in manifest(output)[name] for row in pq.read_table(output / file["path"]).to_pylist()]
            for name in ("rejects", "repairs")
        ]
        return rows, logs, manifest(output)["counts"], manifest(output)["inputs"]

    assert content(one) == content(other)


def odd_texts(folder):
    seeded = random.Random(0)
    for number in range(FILES):
        texts = [*documents(seeded.randrange(6), seed=number), None, " ", "a\x04b", "say <|endoftext|>", "x" * 3000]
        texts = seeded.sample(texts, seeded.randrange(len(texts)))
        if number % 3:
            columns = {"id": list(range(len(texts)))} if number % 2 else {}
            write(folder / f"{number}.parquet", pa.array(texts, pa.string()), **columns)
        else:
            lines = [json.dumps({"text": text}) for text in ["first", *texts]] + ["{broken"] * (number % 2)
            folder.mkdir(exist_ok=True)
            (folder / f"{number}.jsonl").write_text("\n".join(lines))
    return folder


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "options"),
    [("smollm", {}), ("mistral", {"format": "megatron"}), ("gpt2", {"pad_to": 32}), ("t5", {"max_length": 20})],
)
def test_text_gives_what_it_gives_alone(tmp_path, name, options):
    source, options = (
        odd_texts(tmp_path / "in"),
        options | {"max_document_bytes": 2000, "workers": 1, "allow_duplicates": True},
    )
    result = shardsmith.run(source, tmp_path / "a", MATERIAL / name, **options)
    shardsmith.run(source, tmp_path / "b", MATERIAL / name, shard_bytes=1, **options)
    assert result.rejects.keys() >= {"empty", "invalid_json", "too_large"}
    assert_same_content(tmp_path / "a", tmp_path / "b")


def test_each_document_and_reject_keeps_its_own_file_and_row(tmp_path, out, oracle):
    texts = [prose(3, seed=number) for number in range(10, 10 + FILES)]
    for number, own in enumerate(texts):
        write(tmp_path / f"in/{number:02}.parquet", [*own[: number % 4], "", *own[number % 4 :]])
    shardsmith.run(tmp_path / "in", out, GPT2, workers=1)
    assert ids(out) == framed(oracle, "gpt2", [text for own in texts for text in own], GPT2_EOS)
    assert [(row["source"], row["row"]) for row in rejects(out)] == [(f"{n:02}.parquet", n % 4) for n in range(FILES)]


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_token_rows_give_what_they_give_alone(tmp_path, seed):
    seeded, source = random.Random(seed), tmp_path / "in"
    choices = [5, 6, 7, 198, LLAMA3_BOS, LLAMA3_EOS, LLAMA3_EOS, LLAMA3_PAD, LLAMA3_PAD, 200_000]
    for number in range(FILES):
        lists = [[300 + row, *seeded.choices(choices, k=seeded.randrange(9))] for row in range(seeded.randint(1, 3))]
        lists[0] = [LLAMA3_EOS] * (number % 4 == 1) + lists[0]
        if number % 3 == 1:
            write_rows(source / f"{number}.parquet", lists)
        elif number % 3 == 2:
            texts = pa.array([seeded.choice([None, None, "text"]) for _ in lists], pa.string())
            write_rows(source / f"{number}.parquet", lists, text=texts)
        else:
            write_megatron(source / str(number), lists, "<i4")
    options = {"workers": 1, "input_pad_id": "none"}
    result = shardsmith.repair(source, tmp_path / "a", LLAMA3, **options)
    shardsmith.repair(source, tmp_path / "b", LLAMA3, shard_bytes=1, **options)
    assert result.rejected and result.repairs.keys() >= {"bos_added", "eos_appended", "padding_stripped"}
    assert_same_content(tmp_path / "a", tmp_path / "b")


def test_verify_names_the_one_shard_of_another_tokenizer(tmp_path, oracle):
    for number in range(FILES):
        lists = framed(oracle, "gpt2", prose(4, seed=number), GPT2_EOS)
        if number == 17:
            # "the" over and over, a letter at a time.
            lists[2] = [83, 71, 68, 220] * 40 + [GPT2_EOS]
        write_rows(tmp_path / f"in/{number}.parquet", lists)
    findings = faults(tmp_path / "in", GPT2, workers=1)
    assert [(finding.kind, finding.shard) for finding in findings] == [("wrong_tokenizer", "17.parquet")]


def test_one_damaged_file_costs_its_neighbours_nothing(tmp_path, out):
    for number in range(FILES):
        write(tmp_path / f"in/{number}.parquet", prose(2, seed=number))
    shardsmith.run(tmp_path / "in", out, GPT2, workers=1, shard_bytes=1)
    data = bytearray((victim := shard_paths(out)[5]).read_bytes())
    data[40] ^= 1
    victim.write_bytes(data)
    findings = faults(out, workers=1)
    assert [(finding.kind, finding.shard) for finding in findings] == [("checksum_mismatch", f"shards/{victim.name}")]
