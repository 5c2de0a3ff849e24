"""Shards that other tools wrote: clean ones pass `verify`, and `repair` reads the documents that went in."""

import numpy as np
import pytest

import shardsmith
from tests.support import (
    GPT2,
    GPT2_EOS,
    LLAMA3,
    LLAMA3_BOS,
    LLAMA3_EOS,
    faults,
    framed,
    ids,
    joined,
    kinds,
    prose,
    rows,
    write_flat,
    write_llmc,
)

E, END = GPT2_EOS, "<|endoftext|>"
TEXTS = prose(80)


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "shards").mkdir()
    return tmp_path / "shards"


@pytest.fixture
def expected(oracle):
    return framed(oracle, "gpt2", TEXTS, E)


@pytest.fixture
def dolma(trainers):
    # By version, as in requirements/oracle.txt, so that a Dolma that is merely missing fails the test.
    if trainers.python_version() >= [3, 13]:
        pytest.skip("Dolma cannot be installed on Python 3.13 or later")


def assert_clean(path, out, expected, tokenizer=GPT2, **options):
    report = shardsmith.verify(path, tokenizer, deep=True, **options)
    assert report.tokens == report.reencoded_tokens == sum(map(len, expected))
    assert shardsmith.repair(path, out, tokenizer, split="all", **options).repairs == {}
    assert sorted(ids(out)) == sorted(expected)
    return report


@pytest.mark.parametrize("dtype", ["uint16", "int32", "int64"])
def test_megatrons_builder(folder, out, trainers, expected, dtype):
    trainers.write_megatron(prefix=folder / "web_text_document", documents=expected, dtype=dtype)
    # Such folders hold the source and logs too.
    (folder / "web.jsonl").write_text('{"text": "a"}\n')
    (folder / "log.txt").write_text("done")
    assert assert_clean(folder, out, expected).ignored_files == ["log.txt", "web.jsonl"]
    for name in "web_text_document", "web_text_document.bin", "web_text_document.idx", "*.bin":
        assert shardsmith.verify(folder / name, GPT2).documents == 80


def test_megatrons_sentences_empty_documents_and_modes(folder, out, trainers, expected):
    sentences = [[ids[:3], ids[3:]] for ids in expected]
    trainers.write_megatron(prefix=folder / "a", documents=[*sentences, []], dtype="uint16", modes=[0] * 160)
    assert "1 document(s) are empty" in assert_clean(folder, out, expected).notes[0]
    shardsmith.repair(folder, out.parent / "parts", GPT2, shard_bytes=1000)
    assert ids(out.parent / "parts") == expected
    assert [row["row"] for row in rows(out.parent / "parts")] == list(range(80))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"save_index": False},
        {"save_final_metadata": False},
        {"shuffle_documents": True, "max_tokens_per_file": 900},
    ],
)
def test_datatrove(folder, out, trainers, expected, options):
    trainers.write_datatrove(folder=folder, texts=TEXTS, tokenizer="gpt2", eos_token=END, **options)
    assert assert_clean(folder, out, expected).formats == ["datatrove"]


def test_datatroves_merger_and_megatron_writer(folder, out, trainers, expected):
    for rank in 0, 1:
        trainers.write_datatrove(folder=folder, texts=TEXTS[rank::2], tokenizer="gpt2", eos_token=END, rank=rank)
    trainers.merge_datatrove(folder=folder, target=out.parent / "merged", shuffle=True)
    assert_clean(out.parent / "merged", out, expected)
    trainers.write_datatrove_megatron(folder=out.parent / "megatron", texts=TEXTS, tokenizer="gpt2", eos_token=END)
    assert_clean(out.parent / "megatron", out.parent / "out2", expected)


def test_datatroves_shuffled_chunks_get_no_eos(folder, out, trainers):
    names = trainers.write_datatrove(folder=folder, texts=TEXTS, tokenizer="gpt2", eos_token=END, shuffle_chunk_size=65)
    assert shardsmith.verify(folder, GPT2, deep=True).ok
    assert shardsmith.repair(folder, out, GPT2).repairs == {}
    assert joined(ids(out)) == np.fromfile(folder / names[0], "<u2").tolist()


def test_datatroves_loss_mask(folder, out, trainers):
    options = {"save_loss_metadata": True, "no_loss_ranges": [[[0, 3]]]}
    trainers.write_datatrove(folder=folder, texts=["a b c d"], tokenizer="gpt2", eos_token=END, **options)
    assert_clean(folder, out, [[64, 275, 269, 288, E]])
    assert rows(out)[0]["labels"] == [-100, -100, 269, 288, E]


def test_datatrove_loses_llamas_bos_and_repair_restores_it(folder, out, trainers, oracle):
    trainers.write_datatrove(folder=folder, texts=TEXTS, tokenizer="llama3", eos_token="<|end_of_text|>")
    (finding,) = faults(folder, LLAMA3)
    assert (finding.kind, finding.count) == ("missing_bos", 80)
    assert "--no-bos" in finding.remedy
    assert shardsmith.verify(folder, LLAMA3, bos=False).ok
    assert shardsmith.repair(folder, out, LLAMA3).repairs == {"bos_added": 80}
    assert ids(out) == framed(oracle, "llama3", TEXTS, LLAMA3_EOS, LLAMA3_BOS)


@pytest.mark.usefixtures("dolma")
@pytest.mark.parametrize(
    ("name", "eos", "bos", "dtype"), [("gpt2", E, None, "uint16"), ("llama3", LLAMA3_EOS, LLAMA3_BOS, "uint32")]
)
def test_dolma(folder, out, trainers, oracle, name, eos, bos, dtype):
    trainers.write_dolma(folder=folder, texts=TEXTS, tokenizer=name, eos=eos, bos=bos, dtype=dtype, max_size=1500)
    expected = framed(oracle, name, TEXTS, eos, bos)
    assert assert_clean(folder, out, expected, GPT2.parent / name).shards > 1
    assert [row["id"] for row in rows(out)] == [f"doc-{number}" for number in range(80)]
    for sidecar in folder.glob("*.csv.gz"):
        sidecar.unlink()
    assert_clean(folder, out.parent / "scanned", expected, GPT2.parent / name)


@pytest.mark.usefixtures("dolma")
def test_dolma_with_eos_as_bos_and_eos_spelled_in_a_text(folder, trainers):
    texts = [*TEXTS, f"quoting {END} in a tutorial"]
    trainers.write_dolma(folder=folder, texts=texts, tokenizer="gpt2", eos=E, bos=E)
    notes = " ".join(shardsmith.verify(folder, GPT2).notes)
    assert "81 document(s) have EOS before them" in notes
    assert "1 document(s) hold an EOS before their end" in notes


@pytest.mark.usefixtures("dolma")
def test_the_zeros_that_dolma_leaves_when_it_has_no_documents(folder, trainers):
    trainers.write_dolma(folder=folder, texts=[" "], tokenizer="gpt2", eos=E, max_size=1000)
    assert kinds(folder, GPT2) == ["bad_index"]


def test_nanogpt(folder, out, expected):
    write_flat(folder / "train.bin", joined(expected[5:]))
    write_flat(folder / "val.bin", joined(expected[:5]))
    (folder / "meta.pkl").write_bytes(b"\x80\x04never unpickled")
    (folder / "prepare.py").write_text("import os\n")
    assert assert_clean(folder, out, expected).formats == ["nanogpt"]


@pytest.mark.parametrize(
    ("name", "eos", "bos", "dtype"), [("gpt2", E, None, "<u2"), ("llama3", LLAMA3_EOS, LLAMA3_BOS, "<u4")]
)
@pytest.mark.parametrize("size", [10_000, 500, 37])
def test_llmc_puts_its_delimiter_first_and_lets_documents_span_files(folder, out, oracle, name, eos, bos, dtype, size):
    stream = joined([bos or eos, *ids] for ids in oracle(name, TEXTS)["ids"])
    for number, start in enumerate(range(0, len(stream), size)):
        write_llmc(folder / f"web_{'train' if number else 'val'}_{number:06}.bin", stream[start : start + size], dtype)
    assert shardsmith.verify(folder, GPT2.parent / name, deep=True).formats == ["llmc"]
    assert shardsmith.repair(folder, out, GPT2.parent / name, split="all").rejected == 0
    in_order = sorted(rows(out), key=lambda row: (row["source"][-10:], row["row"]))
    assert joined(row["input_ids"] for row in in_order) == joined(framed(oracle, name, TEXTS, eos, bos))
    assert shardsmith.verify(out).ok
