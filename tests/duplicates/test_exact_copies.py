"""`dedup` lists each later copy of a document with the first one, whatever the outputs look like."""

import json
import shutil

import numpy as np
import pytest

import shardsmith
from shardsmith.duplicates.content import Contents
from shardsmith.scanning import corpus
from tests.support import GPT2, MATERIAL, cli, contents, manifest, prose, shard_paths, write
from tests.support.chat import talk, write_chat
from tests.support.copies import entries, matches, text, tokenized

TEXTS = prose(40, longest=120)


def places(path):
    return [(e["output_index"], e["row"], e["match_output_index"], e["match_row"]) for e in entries(path)]


def test_the_command_lists_later_copies_and_changes_nothing(tmp_path):
    tokens = tokenized(tmp_path / "tokens", ["one two", "three", "one two", "One two", "three", "one two"])
    before = contents(tokens)
    done = cli("dedup", tokens, "-o", tmp_path / "lists/drops.parquet", "--json")
    assert done.returncode == 0
    assert "3 document(s), 8 tokens (50.0%)" in done.stderr
    result = json.loads(done.stdout)
    counts = "documents", "dropped", "exact_duplicates", "near_duplicates", "dropped_tokens"
    assert [result[name] for name in counts] == [6, 3, 3, 0, 8]
    names = "output", "source", "row", "id", "reason", "tokens", "similarity", "match_row", "match_id"
    assert [tuple(map(entry.get, names)) for entry in entries(tmp_path / "lists/drops.parquet")] == [
        (str(tokens), "in.parquet", 2, "2", "exact_duplicate", 3, 1.0, 0, "0"),
        (str(tokens), "in.parquet", 4, "4", "exact_duplicate", 2, 1.0, 1, "1"),
        (str(tokens), "in.parquet", 5, "5", "exact_duplicate", 3, 1.0, 0, "0"),
    ]
    assert contents(tokens) == before
    assert [path.name for path in (tmp_path / "lists").iterdir()] == ["drops.parquet"]


def test_the_first_input_wins_even_if_it_was_copied_whole(tmp_path):
    one = tokenized(tmp_path / "one", ["a", "b"])
    other = shutil.copytree(one, tmp_path / "other")
    result = shardsmith.dedup([other, one], tmp_path / "drops")
    assert [each.exact_duplicates for each in result.inputs] == [0, 2]
    assert places(tmp_path / "drops") == [(1, 0, 0, 0), (1, 1, 0, 1)]
    assert {(e["output"], e["match_output"]) for e in entries(tmp_path / "drops")} == {(str(one), str(other))}


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    return tokenized(tmp_path_factory.mktemp("first") / "tokens", TEXTS[:30])


@pytest.mark.parametrize(
    "options",
    [
        {"format": "megatron", "max_length": 16},
        {"format": "datatrove", "dtype": "uint32"},
        {"format": "olmo"},
        {"format": "llmc"},
        {"pad_to": 32, "bos": "<|endoftext|>"},
        {"tokenizer": MATERIAL / "smollm", "max_length": 16},
        {"tokenizer": MATERIAL / "mistral"},
    ],
    ids=str,
)
def test_formats_framing_pieces_and_tokenizers_make_no_difference(tmp_path, first, options, monkeypatch):
    # Blocks are so small that a document's pieces lie in several.
    monkeypatch.setattr(corpus, "_SMALL_BLOCK_TOKENS", 40)
    monkeypatch.setattr(corpus, "_LARGE_BLOCK_TOKENS", 40)
    second = tokenized(tmp_path / "second", [*TEXTS[20:], TEXTS[0] + " and more"], **options)
    shardsmith.dedup([first, second], tmp_path / "drops")
    assert places(tmp_path / "drops") == [(1, row, 0, 20 + row) for row in range(10)]
    stored = shardsmith.open_dataset(second)
    for entry in entries(tmp_path / "drops"):
        assert (stored[entry["sequence"]]["row"], stored[entry["sequence"]].get("piece", 0)) == (entry["row"], 0)
    shardsmith.dedup([second, first], tmp_path / "drops")
    assert places(tmp_path / "drops") == [(1, 20 + row, 0, row) for row in range(10)]


def test_the_same_ids_of_another_tokenizer_are_no_copy(tmp_path):
    gpt2, neox = tokenized(tmp_path / "gpt2", ["#"]), tokenized(tmp_path / "neox", ["!"], MATERIAL / "neox")
    assert shardsmith.open_dataset(gpt2)[0]["input_ids"][0] == shardsmith.open_dataset(neox)[0]["input_ids"][0] == 2
    assert shardsmith.dedup([gpt2, neox], tmp_path / "drops").dropped == 0


def test_the_cut_ends_of_different_documents_are_no_copies(tmp_path):
    texts = [f"{word * 100} The end." for word in (" one", " two", " one")]
    shardsmith.repair(tokenized(tmp_path / "pieces", texts, max_length=100), tmp_path / "rows", GPT2)
    assert shardsmith.dedup(tmp_path / "rows", tmp_path / "drops").documents == 6
    assert [(entry["sequence"], entry["match_sequence"]) for entry in entries(tmp_path / "drops")] == [(4, 0)]


def test_the_outputs_of_the_first_release_are_read(tmp_path, golden):
    outputs = [path.parent for path in golden.rglob("manifest.json") if not manifest(path.parent)["recipe"]["packing"]]
    assert len(outputs) > 3
    for output in outputs:
        again = shutil.copytree(output, tmp_path / "again" / output.name)
        assert (
            shardsmith.dedup([output, again], tmp_path / "drops").inputs[1].exact_duplicates
            == manifest(output)["counts"]["kept"]
        )


def test_a_hash_alone_removes_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(Contents, "hash", lambda contents: np.zeros(len(contents.sizes()), np.int64))
    assert matches(tmp_path, ["one", "two", "six", "one"], None) == {3: 0}


@pytest.mark.parametrize("similarity", [None, 0.8])
@pytest.mark.parametrize("name", ["parquet", "olmo"])
def test_conversations_must_train_on_the_same_tokens(tmp_path, name, similarity):
    long, short = talk(text(30, 0), text(30, 1), text(30, 2), text(30, 3)), talk("Why?", "Because.")
    source = write_chat(tmp_path / "chat.jsonl", [long, short])
    options = {"format": name, "eos": "<|endoftext|>"}
    for train_on in "assistant", "last":
        shardsmith.run(source, tmp_path / train_on, MATERIAL / "smollm-instruct", train_on=train_on, **options)
    shardsmith.dedup([tmp_path / "assistant", tmp_path / "last"], tmp_path / "drops", similarity=similarity)
    assert places(tmp_path / "drops") == [(1, 1, 0, 1)]


def test_inputs_that_cannot_be_scanned_are_refused_before_any_work(tmp_path, first):
    shardsmith.pack(first, tmp_path / "packed")
    write(tmp_path / "text/in.parquet", ["one"])
    for inputs, options, cause in [
        ([first, tmp_path / "packed"], {}, "is packed"),
        ([first, f"{first}/../tokens"], {}, "is given twice"),
        ([tmp_path / "text"], {}, "not an output of shardsmith"),
        ([first], {"similarity": 80}, "similarity"),
        ([first], {"similarity": 0}, "similarity"),
    ]:
        with pytest.raises(shardsmith.ConfigError, match=cause):
            shardsmith.dedup(inputs, tmp_path / "lists/drops", **options)
    with pytest.raises(shardsmith.ConfigError, match="stays as it is"):
        shardsmith.dedup(first, first / "drops")
    assert not (tmp_path / "lists").exists()


@pytest.mark.parametrize(("name", "documents"), [("parquet", 2), ("megatron", 2), ("megatron", 300)])
def test_a_flipped_bit_stops_the_command(tmp_path, name, documents):
    tokens = tokenized(tmp_path / "tokens", [text(200, seed) for seed in range(documents)], GPT2, format=name)
    (shard,) = shard_paths(tokens)
    data = bytearray(shard.read_bytes())
    data[len(data) // 2] ^= 1
    shard.write_bytes(data)
    with pytest.raises(shardsmith.DataError, match=f"{shard.name}.*checksum"):
        shardsmith.dedup(tokens, tmp_path / "drops")
    assert not (tmp_path / "drops").exists()
