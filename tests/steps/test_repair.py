"""Token rows in, clean rows out. The ids are literal: E = EOS, B = BOS, P = pad."""

import json
import random
import tempfile
from pathlib import Path

import datasets
import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import shardsmith
from tests.support import (
    GPT2,
    GPT2_EOS,
    LLAMA3_BOS,
    LLAMA3_EOS,
    LLAMA3_PAD,
    MATERIAL,
    cli,
    contents,
    framed,
    gpt2_words,
    ids,
    joined,
    prose,
    rejects,
    repairs,
    rows,
    write_flat,
    write_megatron,
    write_rows,
)

E = GPT2_EOS
B3, E3, P3, TURN = LLAMA3_BOS, LLAMA3_EOS, LLAMA3_PAD, 128009


@pytest.fixture
def repair(tmp_path, out):
    """Repair one Parquet file into `out`, and check that a second repair changes nothing."""

    def run(input_ids, tokenizer="gpt2", columns=None, **options):
        source = write_rows(tmp_path / "in.parquet", input_ids, **(columns or {}))
        result = shardsmith.repair(source, out, MATERIAL / tokenizer, **options)
        again = shardsmith.repair(out, tmp_path / "again", MATERIAL / tokenizer, **options)
        assert (again.repairs, again.rejects) == ({}, {})
        for name in "input_ids", "attention_mask", "labels":
            assert [row.get(name) for row in rows(tmp_path / "again")] == [row.get(name) for row in rows(out)]
        return result

    return run


def distinct_rows(count, length, seed=0):
    seeded = random.Random(seed)
    return [[seeded.choice(gpt2_words()) for _ in range(length)] for _ in range(count)]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("tokenizer", "given", "expected", "done"),
    [
        ("gpt2", [5, 6, 7], [5, 6, 7, E], "eos_appended"),
        ("gpt2", [5, 6, E, E], [5, 6, E], "double_eos_collapsed"),
        ("gpt2", [5, 0], [5, 0, E], "eos_appended"),
        ("gpt2", [E, 5, E], [5, E], "leading_eos_removed"),
        ("gpt2", [E, E, E, 5, E], [5, E], "padding_stripped"),
        ("gpt2", [5, 6, E, 0, 0, 0], [5, 6, E], "padding_stripped"),
        ("gpt2", [5, E, 6, E], [5, E, 6, E], ""),
        ("llama3", [B3, B3, 5, E3], [B3, 5, E3], "double_bos_collapsed"),
        ("llama3", [5, E3], [B3, 5, E3], "bos_added"),
        ("llama3", [P3, B3, 5, E3, P3], [B3, 5, E3], "padding_stripped"),
        ("llama3", [B3, 5, P3, P3, E3], [B3, 5, E3], "padding_stripped"),
        (
            "llama3",
            [E3, P3, B3, 5, P3, P3, E3, E3, P3],
            [B3, 5, E3],
            "double_eos_collapsed leading_eos_removed padding_stripped",
        ),
        ("llama3", [B3, 5, TURN], [B3, 5, TURN, E3], "eos_appended"),
        ("smollm-instruct", [5, 6, 2, 0, 0, 0], [5, 6, 2], "padding_stripped"),
        ("smollm-instruct", [5, 6, 2, 0], [5, 6, 2], "padding_stripped"),
        ("smollm-instruct", [1, 1, 50, 2], [1, 50, 2], "double_bos_collapsed"),
        ("smollm", [50, 60, 0, 0], [50, 60, 0], "double_eos_collapsed"),
        ("mistral", [0, 0, 1, 500, 2, 0, 0], [1, 500, 2], "padding_stripped"),
        ("t5", [500, 2, 2], [500, 2, 2, 1], "eos_appended"),
    ],
)
def test_framing_and_padding_without_a_mask(repair, out, tokenizer, given, expected, done):
    assert repair([given], tokenizer).repairs == dict.fromkeys(done.split(), 1)
    assert ids(out) == [expected]
    assert sorted(repairs(out)) == [("in.parquet", 0, name) for name in done.split()]


def test_an_eos_that_was_masked_as_padding_is_trained(repair, out):
    columns = {
        "attention_mask": [[1, 1, 0, 0], [1, 0, 0, 0], [1, 0, 1, 0], [1, 1, 1, 1]],
        "labels": [[5, -100, -100, -100], [5, -100, -100, -100], [5, -100, 6, -100], [-100, 6, -100, -100]],
    }
    result = repair([[5, E, E, E], [5, E, E, E], [5, E, 6, E], [5, 6, 7, E]], columns=columns)
    assert ids(out) == [[5, E], [5, E], [5, E, 6, E], [5, 6, 7, E]]
    # The last EOS follows untrained text, so it was not masked by mistake.
    assert [row["labels"] for row in rows(out)] == [[5, E], [5, E], [5, E, 6, E], [-100, 6, -100, -100]]
    assert [row for _, row, name in repairs(out) if name == "eos_unmasked"] == [0, 2]
    assert result.eos_inside == 1


def test_a_mask_is_evidence_of_padding_whatever_its_id(repair, out):
    masks = [[0, 0, 1, 1], [1, 1, 0, 0], [1, 1, 0, 0], [1, 0, 1, 1], [0, 0, 0, 0], None]
    given = [[0, 0, 5, 6], [5, 0, 0, 0], [5, 6, -1, -1], [5, 6, 7, 8], [5, 6, 7, 8], [5, 0]]
    result = repair(given, columns={"attention_mask": masks})
    assert ids(out) == [[5, 6, E], [5, 0, E], [5, 6, E], [5, 0, E]]
    assert [(row["row"], row["reason"]) for row in rejects(out)] == [(3, "invalid_mask"), (4, "empty")]
    assert result.repairs == {"eos_appended": 4, "padding_stripped": 3}


@pytest.mark.slow
def test_rows_are_padded_anew_with_the_right_token(repair, out):
    given = [[B3, 5, E3, 0, 0], [B3, 5, E3, P3, P3]]
    columns = {"attention_mask": [[1, 1, 1, 0, 0]] * 2, "labels": [given[0], [B3, 5, E3, -100, -100]]}
    repair(given, "llama3", columns, pad_to=5)
    for row in rows(out):
        assert (row["input_ids"], row["attention_mask"]) == ([B3, 5, E3, P3, P3], [1, 1, 1, 0, 0])
        assert row["labels"] == [B3, 5, E3, -100, -100]
    assert repairs(out) == [("in.parquet", 0, "padded"), ("in.parquet", 0, "padding_stripped")]
    assert shardsmith.verify(out).ok
    assert datasets.load_dataset(str(out), split="train", cache_dir=out.parent / "cache")[0]["labels"][-1] == -100


@pytest.mark.slow
@pytest.mark.parametrize("left", [False, True])
def test_runs_of_an_ordinary_id_need_an_option(repair, tmp_path, out, left):
    bodies = [[0, 5, 6, 7, 8, 9][left:][: 2 + row % 4] for row in range(12)]
    given = [([0] * (5 - len(body)) + body if left else body + [0] * (5 - len(body))) for body in bodies]
    done = cli("repair", write_rows(tmp_path / "in.parquet", given), "-o", out, "-t", GPT2)
    assert done.returncode == 2
    assert "--input-pad-id 0" in done.stderr
    assert not out.exists()
    assert cli("repair", tmp_path / "in.parquet", "-o", out / "a", "-t", GPT2, "--input-pad-id", "none").returncode == 0
    assert ids(out / "a") == [[*row, E] for row in given]
    repair(given, input_pad_id=0)
    assert ids(out) == [[*body, E] for body in bodies]


def test_a_special_id_that_commonly_pads_is_stripped_even_alone(repair, out):
    repair([[50, 0, 0, 0], [50, 60, 0, 0], [50, 60, 70, 0]], "smollm-instruct")
    assert ids(out) == [[50, 2], [50, 60, 2], [50, 60, 70, 2]]


def test_windows_of_indented_code_are_not_taken_for_padded(repair, oracle, out):
    (code,) = oracle("gpt2", ["".join(f"{' ' * (4 + row % 9)}x{row} = 1\n" for row in range(400))])["ids"]
    given = [code[start : start + 64] for start in range(0, len(code) - 64, 64)]
    assert repair(given, windows=True).repairs == {}
    assert ids(out) == given
    cuts = np.cumsum(np.random.default_rng(0).integers(18, 22, len(code) // 22))
    source = write_rows(out.parent / "short.parquet", np.split(np.array(code), cuts)[:-1])
    assert shardsmith.repair(source, out.parent / "short", GPT2, windows=False).rejected == 0


def test_ids_out_of_range_are_rejected_before_any_cast(repair, out):
    bad = [-1, -100, E + 1, (1 << 16) + 5, (1 << 32) + 5, -(1 << 63)]
    result = repair([[5, id, 6] for id in bad] + [[5, E]], dtype="uint16")
    assert (result.rejects, result.repairs, ids(out)) == ({"id_out_of_range": 6}, {}, [[5, E]])
    assert rejects(out)[4]["detail"] == "id 4294967301 at token 1 is not in the vocabulary"
    assert rejects(out)[4]["excerpt"] == "5 4294967301 6"


@pytest.mark.slow
def test_an_id_in_a_gap_is_rejected(tmp_path, out):
    source = write_rows(tmp_path / "in.parquet", [[5, 100256], [5, 100261], [5]])
    assert shardsmith.repair(source, out, "tiktoken:cl100k_base").rejects == {"id_out_of_range": 2}
    assert ids(out) == [[5, 100257]]


def test_sixteen_bit_ids_get_an_eos_that_needs_more(tmp_path, out):
    source = write_rows(tmp_path / "in.parquet", pa.array([[5, 6]], pa.list_(pa.uint16())))
    shardsmith.repair(source, out, MATERIAL / "llama3")
    assert ids(out) == [[B3, 5, 6, E3]]


def test_ids_must_spell_their_text(repair, out):
    texts = ["Hello", "Goodbye", None, "Hello<|endoftext|>", "a<|endoftext|>a", "Hello world"]
    repair([[15496], [15496], [15496], [15496, E], [64, E, 64], [15496]], columns={"text": texts})
    assert [(row["row"], row["exact"]) for row in rows(out)] == [(0, True), (2, None), (3, False), (4, True)]
    assert [(row["row"], row["reason"]) for row in rejects(out)] == [(1, "text_mismatch"), (5, "text_mismatch")]
    assert "the text has 'Goodbye', but the ids give 'Hello'" in rejects(out)[0]["detail"]


@pytest.mark.parametrize("name", ["mistral", "t5", "bert", "neox"])
def test_text_that_a_tokenizer_normalizes_is_no_mismatch(repair, oracle, name):
    texts = [" Leading space", "cafe\u0301  Two\nlines", *prose(10)]
    assert repair(oracle(name, texts, True)["ids"], name, {"text": texts}).kept == 12


def test_text_of_cut_rows_and_text_that_is_to_be_ignored(repair, tmp_path, out):
    columns = {"text": ["a b c d", "x b c d", "a b"]}
    repair([[64, 275, 269], [64, 275, 269], [64, 275]], columns=columns, truncated_at=3)
    assert ids(out) == [[64, 275, 269], [64, 275, E]]
    assert shardsmith.repair(tmp_path / "in.parquet", tmp_path / "all", GPT2, ignore_text=True).kept == 3


def test_labels_that_cannot_be_right_are_rejected(repair, out):
    labels = [[-100, -100, -100], [5, 6], [6, E, -100], [5, -100, -100], [-100, 6, E], None, [5, None, E]]
    repair([[5, 6, E]] * 7, columns={"labels": labels})
    reasons = ["nothing_trained", "length_mismatch", "labels_mismatch", "nothing_trained", "invalid_ids"]
    assert [row["reason"] for row in rejects(out)] == reasons
    assert "must not be shifted" in rejects(out)[2]["detail"]
    assert [row["labels"] for row in rows(out)] == [[-100, 6, E], [5, 6, E]]


def test_trl_masks_become_labels_and_other_lists_are_named(repair, out):
    result = repair([[5, 6, 7]], columns={"completion_mask": [[0, 1, 1]], "position_ids": [[0, 1, 2]], "labels": [3]})
    assert rows(out)[0]["labels"] == [-100, 6, 7, E]
    assert result.notes == ["Columns that the output does not have: position_ids"]


def test_a_pile_up_at_one_length_needs_an_option(repair, tmp_path, out):
    given = [*distinct_rows(6, 128), *(row[: 20 + number] for number, row in enumerate(distinct_rows(30, 60)))]
    source = write_rows(tmp_path / "in.parquet", given)
    with pytest.raises(shardsmith.ConfigError, match=r"6 of 36 rows.*windows=True.*truncated_at=128"):
        shardsmith.repair(source, out, GPT2)
    assert not out.exists()
    assert shardsmith.repair(source, tmp_path / "whole", GPT2, windows=False).repairs == {"eos_appended": 36}
    repair(given, truncated_at=128)
    assert ids(out) == given[:6] + [[*row, E] for row in given[6:]]
    assert [row["ends_document"] for row in rows(out)] == [False] * 6 + [True] * 30


@pytest.mark.parametrize("length", [32, 128])
def test_a_pile_up_shows_through_padding_with_eos(repair, out, length):
    short = [row[: 5 + number % 20] for number, row in enumerate(distinct_rows(100, 30))]
    given = distinct_rows(20, length) + [row + [E] * (length - len(row)) for row in short]
    with pytest.raises(shardsmith.ConfigError, match=f"truncated_at={length}"):
        repair(given)
    repair(given, truncated_at=length)
    assert ids(out) == given[:20] + [[*row, E] for row in short]


@pytest.mark.parametrize(("length", "options"), [(131_072, {}), (4096, {"shard_bytes": 32_768})])
def test_a_pile_up_of_few_long_rows_is_seen_however_the_file_is_divided(tmp_path, out, length, options):
    source = write_megatron(tmp_path / "a", np.random.default_rng(0).integers(300, 30_000, (12, length)).tolist())
    with pytest.raises(shardsmith.ConfigError, match="pile-up"):
        shardsmith.repair(source, out, GPT2, **options)


def test_lengths_that_meet_by_chance_are_no_pile_up(tmp_path, out):
    seeded, words = np.random.default_rng(0), np.array(gpt2_words())
    for number in range(60):
        write_megatron(tmp_path / f"in/{number}", [seeded.choice(words, n) for n in seeded.integers(20, 200, 150)])
    assert shardsmith.repair(tmp_path / "in", out, GPT2, format="megatron").repairs == {"eos_appended": 9000}


def test_padding_that_is_rare_or_starts_late_is_not_taken_for_text(tmp_path, out):
    whole = [[*row, E] for row in distinct_rows(200, 127)]
    padded = [row[: 9 + number] + [0] * (119 - number) for number, row in enumerate(whole[:8])]
    with pytest.raises(shardsmith.ConfigError, match="input_pad_id=0"):
        shardsmith.repair(write_megatron(tmp_path / "a", whole + padded), out, GPT2)
    with pytest.raises(shardsmith.DataError, match="input_pad_id=0"):
        shardsmith.repair(write_megatron(tmp_path / "a", whole * 20 + padded), out, GPT2)


def test_a_piece_that_is_all_prompt_survives_every_repair(tmp_path):
    source = write_rows(tmp_path / "in", [[*range(500, 506), E]], loss_mask=[[False] * 5 + [True] * 2])
    for number, options in enumerate([{"max_length": 4}, {}, {}]):
        result = shardsmith.repair(source, source := tmp_path / f"out{number}", GPT2, **options)
        assert (result.tokens, result.trained_tokens, shardsmith.verify(source).ok) == (7, 2, True)


def test_a_tokenizer_that_closes_the_rows_that_it_cuts(repair, oracle):
    texts = prose(12, longest=30)
    cut = [[*ids[:15], 1] for ids in oracle("t5", texts)["ids"]]
    assert repair(cut, "t5", {"text": texts}, truncated_at=16).kept == 12


def test_windows_get_no_bos_and_no_eos(repair, out):
    given = [
        [B3, 5, 6, 7],
        [8, 9, E3, B3],
        [5, 6, 7, 8],
        [E3, B3, 5, 6],
        [7, E3, E3, E3],
        [5, 6, P3, P3],
        [5, P3, P3, E3],
    ]
    repair(given, "llama3", windows=True)
    assert ids(out) == [*given[:4], [7, E3], [5, 6], [5, E3]]


def test_rows_that_end_in_another_special_token_need_eos_to_be_named(repair, out):
    given = [[50 + row, 60, 0] for row in range(10)]
    with pytest.raises(shardsmith.ConfigError, match=r"Add eos='<\|endoftext\|>' to keep that ending"):
        repair(given, "smollm-instruct")
    assert repair(given, "smollm-instruct", eos="<|endoftext|>").repairs == {}


def test_json_lines_and_a_saved_dataset(tmp_path, out):
    lines = [
        {"input_ids": [5, 6, 0], "attention_mask": [1, 1, 0], "id": 7},
        *({"input_ids": value} for value in ([5, 1.5], "5 6", [5, None], [[5]], [1 << 70], [], None)),
        {"other": 1},
        {"input_ids": [8, E], "attention_mask": [True, True]},
    ]
    (tmp_path / "in.jsonl").write_bytes(("\ufeff" + "\r\n".join([*map(json.dumps, lines), "{broken"])).encode())
    result = shardsmith.repair(tmp_path / "in.jsonl", out, GPT2)
    assert [(row["input_ids"], row["row"], row["id"]) for row in rows(out)] == [([5, 6, E], 0, "7"), ([8, E], 9, None)]
    assert result.rejects == {"empty": 2, "id_out_of_range": 1, "invalid_ids": 5, "invalid_json": 1}
    saved = datasets.Dataset.from_dict({"input_ids": [[5, 6, 0]], "attention_mask": [[1, 1, 0]], "text": ["&'"]})
    saved.save_to_disk(tmp_path / "saved")
    shardsmith.repair(tmp_path / "saved", tmp_path / "out2", GPT2)
    assert ids(tmp_path / "out2") == [[5, 6, E]]


def test_labels_that_first_appear_late_are_never_lost(tmp_path, out):
    lines = [{"input_ids": [5, 6]}] * 200 + [{"input_ids": [5, 6, 7], "labels": [-100, -100, 7]}]
    (tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, lines)))
    with pytest.raises(shardsmith.DataError, match="has labels on later lines"):
        shardsmith.repair(tmp_path / "in.jsonl", out, GPT2)


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"text": ["a"]}, "`run` takes text"),
        ({"input_ids": [[1.0]]}, "not lists of integers"),
        ({"input_ids": [[[5, 6]]]}, "without return_tensors"),
        ({"input_ids": [[5]], "text": [1]}, "ignore_text=True"),
    ],
)
def test_columns_that_hold_no_ids(tmp_path, out, columns, message):
    pa.parquet.write_table(pa.table(columns), tmp_path / "in.parquet")
    with pytest.raises(shardsmith.ConfigError, match=message):
        shardsmith.repair(tmp_path / "in.parquet", out, GPT2)


def test_a_flat_file_is_divided_at_its_eos(tmp_path, out):
    source = write_flat(tmp_path / "train.bin", [5, E, E, 6, 7, E, 8])
    assert shardsmith.repair(source, out, GPT2).repairs == {"double_eos_collapsed": 1, "eos_appended": 1}
    assert ids(out) == [[5, E], [6, 7, E], [8, E]]


def test_files_from_np_save_are_read_without_their_header(tmp_path, out, oracle):
    expected = framed(oracle, "gpt2", prose(5), E)
    np.save(tmp_path / "a.npy", np.array(joined(expected), np.int64))
    np.save(tmp_path / "b.npy", np.array([[5, E, E], [6, 7, 8]], np.uint16))
    shardsmith.repair(tmp_path / "*.npy", out, GPT2)
    assert ids(out) == [*expected, [5, E], [6, 7, 8, E]]


def test_a_repair_resumes_leaves_its_input_alone_and_never_mixes_with_a_run(tmp_path, out):
    source = write_rows(tmp_path / "in/a.parquet", [[15496]], text=["Hello"])
    before = contents(tmp_path / "in")
    assert shardsmith.repair(source, out, GPT2, dry_run=True).estimate.tokens == 2
    assert not out.exists()
    shardsmith.repair(source, out, GPT2)
    again = shardsmith.repair(source, out, GPT2)
    assert (again.shards_written, again.shards_skipped, again.repairs) == (0, 1, {"eos_appended": 1})
    assert contents(tmp_path / "in") == before
    with pytest.raises(shardsmith.ConfigError, match="the command was 'repair' and is now 'run'"):
        shardsmith.run(source, out, GPT2)
    with pytest.raises(shardsmith.ConfigError, match="windows was None and is now True"):
        shardsmith.repair(source, out, GPT2, windows=True)
    write_rows(tmp_path / "in/b.parquet", [[5, 6, 7]], labels=[[-100, -100, 7]])
    with pytest.raises(shardsmith.ConfigError, match="New inputs have loss masks"):
        shardsmith.repair(tmp_path / "in", out, GPT2)


def test_a_damaged_output_of_ours_is_not_given_new_checksums(run_on, tmp_path, out):
    run_on(["a b c"], format="megatron")
    write_flat(next(out.glob("shards/*.bin")), [64, 276, 269, E])
    with pytest.raises(shardsmith.DataError, match="does not have the checksum"):
        shardsmith.repair(out, tmp_path / "new", GPT2)


faulty_rows = st.lists(
    st.tuples(st.lists(st.integers(0, 30), min_size=1, max_size=6), *[st.integers(0, 3)] * 4, st.booleans()),
    min_size=1,
    max_size=12,
)


@pytest.mark.slow
@settings(max_examples=15)
@given(faulty_rows, st.sampled_from([None, 4, 20]))
def test_any_framing_and_padding_is_undone(faults, pad_to):
    given, masks = [], []
    for body, bos, eos, left, right, masked in faults:
        real = [1] * bos + [token + 300 for token in body] + [2] * eos
        filler = 77 if masked else 2
        given.append([filler] * left + real + [filler] * right)
        masks.append([0] * left + [1] * len(real) + [0] * right if masked else None)
    with tempfile.TemporaryDirectory() as folder:
        source = write_rows(Path(folder, "in"), given, attention_mask=pa.array(masks, pa.list_(pa.int8())))
        shardsmith.repair(source, Path(folder, "out"), MATERIAL / "mistral", pad_to=pad_to, input_pad_id="none")
        kept = [row["input_ids"][: sum(row.get("attention_mask", [99]))] for row in rows(Path(folder, "out"))]
    assert joined(kept) == joined([1, *(token + 300 for token in body), 2] for body, *_ in faults)
