"""`pack`: the shuffle, the split and the rows, against transformers' ids and textbook best fit."""

import itertools
import json
import shutil
import tracemalloc
from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import shardsmith
from shardsmith.dataset.reader import DatasetReader
from shardsmith.dataset.shard_reader import ShardReader
from shardsmith.packing.best_fit import best_fit
from shardsmith.shuffle import partitioning
from shardsmith.storage import Location
from tests.support import (
    GPT2,
    GPT2_EOS,
    LLAMA3,
    LLAMA3_BOS,
    LLAMA3_EOS,
    LLAMA3_PAD,
    cli,
    contents,
    framed,
    gpt2_words,
    manifest,
    prose,
    write,
    write_datatrove,
)
from tests.support.chat import SMOL, talk, write_chat
from tests.support.packing import pieces, stored_rows, textbook_rows, unpacked

FORMATS = ["parquet", "megatron", "datatrove", "olmo", "llmc"]
TEXTS = {"a.parquet": prose(300, seed=1), "b.parquet": prose(200, seed=2)}
# Of the documents [1000 + n, EOS] for n below 40, those that a fraction of 0.25 holds out.
KNOWN = [1, 6, 8, 11, 13, 16, 20, 23, 24, 30, 31, 34, 36]


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    folder = tmp_path_factory.mktemp("corpus")
    write(folder / "a.parquet", TEXTS["a.parquet"], group_rows=20, id=[f"a-{row}" for row in range(300)])
    write(folder / "b.parquet", TEXTS["b.parquet"], group_rows=20)
    return folder


@pytest.fixture(scope="module")
def tokens(corpus, tmp_path_factory):
    """An output of many tiny shards."""
    shardsmith.run(corpus, folder := tmp_path_factory.mktemp("tokens"), GPT2, shard_bytes=4000)
    return folder


@pytest.fixture(scope="module")
def expected(oracle):
    lists = {source: framed(oracle, "gpt2", texts, GPT2_EOS) for source, texts in TEXTS.items()}
    return {(0, source, row): ids for source, each in lists.items() for row, ids in enumerate(each)}


@pytest.mark.parametrize("name", FORMATS)
def test_a_shuffle_keeps_every_document_in_even_shards(tokens, expected, out, name):
    result = shardsmith.pack(tokens, out, format=name, shard_tokens=5000)
    assert unpacked(out) == expected
    total, sizes = sum(map(len, expected.values())), [shard["tokens"] for shard in manifest(out)["shards"]]
    assert len(sizes) == -(-total // 5000) < len(manifest(tokens)["shards"])
    assert max(sizes) - min(sizes) <= 2 * max(map(len, expected.values()))
    assert (result.rows, result.kept, result.tokens, result.shards_written) == (500, 500, total, len(sizes))
    assert all(row["id"] == (f"a-{row['row']}" if row["source"] == "a.parquet" else None) for row in pieces(out))
    report = shardsmith.verify(out, deep=True)
    assert (report.documents, report.tokens, report.formats) == (500, total, [name])


def test_the_order_is_global_and_follows_the_seed(tokens, expected, tmp_path, monkeypatch):
    monkeypatch.setattr(partitioning, "WINDOW_TOKENS", 2000)
    orders = []
    for seed in 0, 1:
        shardsmith.pack(tokens, tmp_path / str(seed), seed=seed, shard_tokens=5000)
        orders.append([list(expected).index(key) for key in unpacked(tmp_path / str(seed))])
        # By chance, both are 0 +- 0.045.
        assert abs(np.corrcoef(orders[-1], range(500))[0, 1]) < 0.15
        assert abs(np.corrcoef(orders[-1][1:], orders[-1][:-1])[0, 1]) < 0.15
    assert abs(np.corrcoef(np.argsort(orders[0]), np.argsort(orders[1]))[0, 1]) < 0.15


@pytest.mark.parametrize("strategy", ["best-fit", "concatenate"])
@pytest.mark.parametrize("name", ["parquet", "olmo"])
def test_rows_hold_every_token_once_and_hide_their_padding(tokens, expected, out, name, strategy):
    result = shardsmith.pack(tokens, out, format=name, seq_len=64, strategy=strategy, shard_tokens=10_000)
    assert unpacked(out) == unpacked(out, column="labels") == expected
    padding = 0
    for row in stored_rows(out):
        real = sum(row["seq_lengths"][: len(row["row"])])
        assert sum(row["seq_lengths"]) == len(row["input_ids"]) == 64
        assert len(row["seq_lengths"]) == len(row["row"]) + (real < 64)
        # The pad is EOS here, so only the position can tell them apart.
        assert (row["input_ids"][real:], row["labels"][real:]) == ([GPT2_EOS] * (64 - real), [-100] * (64 - real))
        assert name == "olmo" or row["attention_mask"] == [1] * real + [0] * (64 - real)
        padding += 64 - real
    counts = Counter((0, piece["source"], piece["row"]) for piece in pieces(out))
    for piece in pieces(out):
        last = counts[0, piece["source"], piece["row"]] - 1
        assert (piece["starts_document"], piece["ends_document"]) == (piece["piece"] == 0, piece["piece"] == last)
    if strategy == "best-fit":
        assert counts == {key: -(-len(ids) // 64) for key, ids in expected.items()}
    else:
        assert padding < 64 * result.shards_written
    assert (result.padding_tokens, result.cut_documents) == (padding, sum(count > 1 for count in counts.values()))
    assert shardsmith.verify(out, deep=True).documents == 500


@pytest.mark.parametrize("length", [32, 100, 1000])
def test_rows_are_as_full_as_in_textbook_best_fit(tokens, expected, out, length):
    shardsmith.pack(tokens, out, seq_len=length)
    filled = [sum(row["attention_mask"]) for row in stored_rows(out)]
    assert sorted(filled) == textbook_rows(map(len, expected.values()), length)
    longest = [max(row["seq_lengths"][: len(row["row"])]) for row in stored_rows(out)]
    assert longest != sorted(longest, reverse=True)


@given(
    st.integers(2, 40).flatmap(lambda n: st.tuples(st.just(n), st.lists(st.integers(1, n), min_size=1, max_size=90)))
)
@settings(max_examples=300)
def test_best_fit_in_runs_equals_best_fit_one_by_one(case):
    capacity, lengths = case
    filled = np.bincount(best_fit(np.array(lengths), capacity), lengths)
    assert sorted(filled) == textbook_rows(lengths, capacity)


@given(
    lengths=st.lists(st.integers(1, 12) | st.integers(1, 300), min_size=1, max_size=30),
    seq_len=st.none() | st.integers(2, 50),
    strategy=st.sampled_from(["best-fit", "concatenate"]),
    shard_tokens=st.integers(40, 3000),
    window=st.integers(20, 1000),
    seed=st.integers(0, 2**63 - 1),
)
@settings(max_examples=10)
def test_no_token_is_lost_or_repeated(tmp_path_factory, lengths, seq_len, strategy, shard_tokens, window, seed):
    folder, numbers = tmp_path_factory.mktemp("property"), itertools.cycle(gpt2_words())
    lists = [[*itertools.islice(numbers, length), GPT2_EOS] for length in lengths]
    shardsmith.repair(write_datatrove(folder / "in/x.ds", lists), folder / "tokens", GPT2)
    options = {"seq_len": seq_len, "strategy": strategy} if seq_len else {}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(partitioning, "WINDOW_TOKENS", window)
        shardsmith.pack(folder / "tokens", folder / "out", shard_tokens=shard_tokens, seed=seed, **options)
    assert unpacked(folder / "out") == {(0, "x.ds", row): ids for row, ids in enumerate(lists)}


def test_hundreds_of_shards_are_dealt_in_two_rounds(tokens, expected, out):
    done = cli("pack", tokens, "-o", out, "--shard-tokens", 80, "--val-fraction", 0.01)
    assert done.stderr.count("Shuffling") == 2
    assert unpacked(out) == expected
    assert not list(out.glob(".*"))


def test_much_padding_suggests_the_other_strategy(tmp_path, out):
    shardsmith.run(write(tmp_path / "in.parquet", [f"{n}" + " a" * 8 for n in range(10)]), tmp_path / "tokens", GPT2)
    done = cli("pack", tmp_path / "tokens", "-o", out, "--seq-len", 16, "--json")
    assert "37.5% of the ids are padding. --strategy concatenate" in done.stderr
    result = json.loads(done.stdout)
    assert result["splits"] == {"train": {"shards": 1, "documents": 10, "sequences": 10, "tokens": 100}}
    assert (result["padding_tokens"], result["rejected"], result["shards_skipped"]) == (60, 0, 0)
    assert shardsmith.pack(tmp_path / "tokens", tmp_path / "full", seq_len=20).notes == []


def test_a_document_keeps_its_side_and_its_copies_share_it(tokens, expected, tmp_path):
    copies = TEXTS["a.parquet"][::-1] + prose(400, seed=3)
    shardsmith.run(write(tmp_path / "more.parquet", copies), tmp_path / "more", GPT2, format="megatron")
    shardsmith.pack(tokens, tmp_path / "small", val_fraction=0.2)
    shardsmith.pack([tmp_path / "more", tokens], tmp_path / "grown", val_fraction=0.2, seed=5, seq_len=50)
    small, grown = (
        {split: set(map(tuple, unpacked(tmp_path / name, split).values())) for split in ("train", "val")}
        for name in ("small", "grown")
    )
    assert 70 < len(small["val"]) < 130
    assert small["val"] < grown["val"]
    assert small["train"] < grown["train"]
    assert not grown["val"] & grown["train"]
    shardsmith.verify(tmp_path / "grown")


def test_the_sides_of_known_ids_never_change(tmp_path, out):
    """XXH3-64 of the ids as little-endian 32-bit words, over 2^64, is below the fraction."""
    lists = [[1000 + number, GPT2_EOS] for number in range(40)]
    shardsmith.repair(write_datatrove(tmp_path / "in/x.ds", lists), tmp_path / "tokens", GPT2, format="llmc")
    shardsmith.pack(tmp_path / "tokens", out, val_fraction=0.25)
    assert sorted(row for _, _, row in unpacked(out, "val")) == KNOWN


def test_shards_stay_small_when_copies_crowd_one_side(tmp_path, out):
    lists = [[1000 + KNOWN[0], GPT2_EOS]] * 2000 + [[1000 + number, GPT2_EOS] for number in range(40)]
    shardsmith.repair(write_datatrove(tmp_path / "in/x.ds", lists), tmp_path / "tokens", GPT2)
    result = shardsmith.pack(tmp_path / "tokens", out, val_fraction=0.25, shard_tokens=500)
    assert result.splits["val"].documents == 2000 + len(KNOWN)
    assert max(shard["tokens"] for shard in manifest(out)["shards"]) <= 500


def test_an_empty_validation_split_is_named(tokens, out):
    result = shardsmith.pack(tokens, out, val_fraction=1e-9)
    assert result.notes == ["No document was held out, so there is no validation shard. Raise --val-fraction."]
    assert "validation" not in (out / "README.md").read_text()


def test_inputs_of_any_layout_give_whole_documents_that_name_their_origin(corpus, expected, tmp_path, out):
    layouts = [{"pad_to": 24}, {"format": "llmc", "max_length": 10}, {"format": "olmo", "dtype": "uint32"}]
    inputs = [tmp_path / str(number) for number in range(3)]
    for folder, options in zip(inputs, layouts, strict=True):
        shardsmith.run(corpus, folder, GPT2, **options)
    before = contents(tmp_path)
    assert shardsmith.pack(inputs, out, allow_duplicates=True).format == "parquet"
    assert unpacked(out) == {(origin, *key[1:]): ids for origin in range(3) for key, ids in expected.items()}
    assert len(pieces(out)) == 1500
    listed = manifest(out)
    assert [origin["path"] for origin in listed["origins"]] == list(map(str, inputs))
    assert [(each["root"], each["source"]) for each in listed["inputs"]] == list(itertools.product(range(3), TEXTS))
    shardsmith.verify(out)
    assert shardsmith.pack(inputs[1], tmp_path / "same").format == "llmc"
    assert before.items() <= contents(tmp_path).items()


def test_the_pad_is_the_tokenizers_or_the_chosen_one(tmp_path, out):
    shardsmith.run(write(tmp_path / "in.parquet", ["Hello world"]), tmp_path / "tokens", LLAMA3)
    shardsmith.pack(tmp_path / "tokens", out, seq_len=6)
    assert stored_rows(out)[0]["input_ids"] == [LLAMA3_BOS, 9906, 1917, LLAMA3_EOS, LLAMA3_PAD, LLAMA3_PAD]
    shardsmith.pack(tmp_path / "tokens", other := tmp_path / "other", seq_len=5, pad="<|end_of_text|>")
    [row] = stored_rows(other)
    assert row["input_ids"] == [LLAMA3_BOS, 9906, 1917, LLAMA3_EOS, LLAMA3_EOS]
    assert row["labels"] == [LLAMA3_BOS, 9906, 1917, LLAMA3_EOS, -100]
    assert json.loads((other / "tokenizer/tokenizer_config.json").read_text())["pad_token"] == "<|end_of_text|>"
    assert shardsmith.verify(other, other / "tokenizer").verdict == "identical"


@pytest.mark.parametrize(
    "options", [{"format": "datatrove"}, {"seq_len": 200}, {"seq_len": 17}, {"seq_len": 64, "strategy": "concatenate"}]
)
def test_chat_masks_survive_beside_text(tmp_path, out, oracle, options):
    talks = [talk(f"Question {n}?", "Yes. " * (n % 9) + "No.", "Why?", f"Because {n}.") for n in range(40)]
    shardsmith.run(write_chat(tmp_path / "chat.jsonl", talks), tmp_path / "chat", SMOL)
    shardsmith.run(write(tmp_path / "text.parquet", prose(30)), tmp_path / "text", SMOL, format="megatron")
    result = shardsmith.pack([tmp_path / "text", tmp_path / "chat"], out, shard_tokens=2000, **options)
    labels = unpacked(out, column="labels")
    assert [labels[0, "text.parquet", row] for row in range(30)] == framed(oracle, "smollm-instruct", prose(30), 2)
    for row, messages in enumerate(talks):
        answers = framed(oracle, "smollm-instruct", [each["content"] for each in messages[1::2]], 2)
        spans = itertools.groupby(labels[1, "chat.jsonl", row], lambda label: label != -100)
        assert [list(span) for trained, span in spans if trained] == answers
    assert all(piece["is_chat"] == piece["origin"] for piece in pieces(out))
    cut = len({piece["row"] for piece in pieces(out) if piece["is_chat"] and piece["piece"]})
    assert any(note.startswith(f"{cut} conversation(s) go on") for note in result.notes) == bool(cut)
    assert result.trained_tokens == sum(label != -100 for each in labels.values() for label in each)
    report = shardsmith.verify(out, deep=True)
    assert (report.documents, report.conversations) == (70, 40)


def test_windows_keep_their_cut_edges(tmp_path, expected, out):
    stream = [id for ids in expected.values() for id in ids]
    windows = [stream[start : start + 100] for start in range(0, 3000, 100)]
    shardsmith.repair(write_datatrove(tmp_path / "in/x.ds", windows), tmp_path / "tokens", GPT2, windows=True)
    shardsmith.pack(tmp_path / "tokens", out, seq_len=64)
    assert unpacked(out) == {(0, "x.ds", row): ids for row, ids in enumerate(windows)}
    assert not any(piece["starts_document"] for piece in pieces(out))
    shardsmith.verify(out)


@pytest.mark.parametrize("options", [{"seq_len": 64}, {"seq_len": 64, "format": "olmo"}, {"format": "llmc"}])
def test_a_token_offset_leads_to_its_source_row(tokens, expected, out, options):
    shardsmith.pack(tokens, out, **options)
    output = DatasetReader(Location.of(str(out)))
    shard = ShardReader(output.input(output.manifest.shards[0]), output.head.recipe)
    stream = [id for row in stored_rows(out) for id in row["input_ids"]]
    assert output.manifest.shards[0].stored_ids(output.head.recipe) == len(stream)
    for offset in range(0, len(stream), 997):
        found = shard.piece(shard.piece_at(offset))
        [piece], ids = found.rows.to_pylist(), found.ids.tolist()
        end, start = piece["offset"] + len(ids), 64 * piece.get("piece", 0)
        assert piece["offset"] <= offset < end + (-end % 64 if "seq_len" in options else 0)
        assert ids == stream[piece["offset"] : end]
        assert ids == expected[0, piece["source"], piece["row"]][start : start + len(ids)]


@pytest.mark.slow
def test_shards_of_many_row_groups_and_memory_that_does_not_grow(tmp_path, monkeypatch):
    monkeypatch.setattr(partitioning, "WINDOW_TOKENS", 1_500_000)
    random = np.random.default_rng(0)
    # Words with a space before them encode as they are, in any order.
    lists = [
        [*random.choice([262, 286, 290, 7850], length).tolist(), GPT2_EOS] for length in [1_200_000, *[900] * 2000]
    ]
    shardsmith.repair(write_datatrove(tmp_path / "in/x.ds", lists), tmp_path / "0", GPT2, format="megatron")
    shardsmith.pack(tmp_path / "0", tmp_path / "rows", format="parquet", seq_len=2048)
    assert unpacked(tmp_path / "rows") == {(0, "x.ds", row): ids for row, ids in enumerate(lists)}
    assert shardsmith.verify(tmp_path / "rows").tokens == sum(map(len, lists))

    inputs = [tmp_path / "0", *(shutil.copytree(tmp_path / "0", tmp_path / str(copy)) for copy in range(1, 10))]
    peaks = []
    for count in 1, 10:
        tracemalloc.start()
        shardsmith.pack(
            inputs[:count], tmp_path / f"out-{count}", workers=1, shard_tokens=1 << 30, allow_duplicates=True
        )
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.3 * peaks[0] < 2 * 10 * sum(map(len, lists))
