"""Filler and padding in other tools' shards never become tokens, and text with long runs is never taken for them."""

import inspect
import random
import textwrap

import pytest

import shardsmith
from shardsmith.audit import verify
from shardsmith.build import text_pipeline
from tests.support import (
    CLEAN_TEXTS,
    GPT2,
    GPT2_EOS,
    LLAMA3,
    LLAMA3_BOS,
    LLAMA3_EOS,
    LLAMA3_PAD,
    MATERIAL,
    faults,
    framed,
    ids,
    joined,
    kinds,
    prose,
    rows,
    write_flat,
    write_llmc,
    write_megatron,
    write_rows,
)
from tests.support.filler import MODELS, RUNS, write_faulty, write_litgpt

E = GPT2_EOS
B3, E3, P3 = LLAMA3_BOS, LLAMA3_EOS, LLAMA3_PAD
CODE = [block for block in inspect.getsource(textwrap).split("\n\n") if len(block) > 40 and "<" not in block]


@pytest.fixture
def one_tokenizer(monkeypatch):
    """Load the tokenizer once in a test of many calls, because loading is what takes time."""
    loaded, load = [], text_pipeline.load

    def load_once(settings):
        if not loaded:
            loaded.append(load(settings))
        return loaded[0]

    for module in text_pipeline, verify:
        monkeypatch.setattr(module, "load", load_once)
    monkeypatch.setattr(verify, "load_frozen", lambda output: loaded[0])


@pytest.mark.usefixtures("one_tokenizer")
@pytest.mark.parametrize("model", MODELS.values(), ids=MODELS)
def test_repair_refuses_or_writes_exactly_the_documents_that_went_in(tmp_path, oracle, model):
    pool, tokenizer = framed(oracle, model.name, CLEAN_TEXTS + CODE, model.eos, model.bos), MATERIAL / model.name
    pool, written = [row for row in pool if len(row) > 8], 0
    for seed in range(60):
        seeded, folder = random.Random(seed), tmp_path / str(seed)
        lists = seeded.sample(pool, seeded.choice([16, 40]))
        path, fault = write_faulty(folder / "in", lists, model, seeded)
        assert faults(path, tokenizer), fault
        try:
            shardsmith.repair(path, folder / "out", tokenizer)
        except (shardsmith.ConfigError, shardsmith.DataError):
            assert not (folder / "out/manifest.json").exists(), fault
            continue
        assert joined(ids(folder / "out")) == joined(lists), fault
        assert shardsmith.verify(folder / "out", deep=True).ok, fault
        written += 1
    assert written >= 20


@pytest.mark.usefixtures("one_tokenizer")
@pytest.mark.parametrize("model", MODELS.values(), ids=MODELS)
def test_text_with_long_runs_of_one_token_is_accepted(tmp_path, oracle, model):
    runs, others = (framed(oracle, model.name, texts, model.eos, model.bos) for texts in (RUNS, CLEAN_TEXTS + CODE))
    tokenizer, seeded = MATERIAL / model.name, random.Random(0)
    writers = [
        lambda path, lists: write_flat(path, joined(lists), model.dtype),
        lambda path, lists: write_litgpt(path, joined(lists), model.dtype),
        lambda path, lists: write_megatron(path, lists, "<i4"),
        lambda path, lists: write_llmc(
            path, joined([model.bos or model.eos, *row[bool(model.bos) : -1]] for row in lists), model.dtype
        ),
    ]
    # Each text with a run opens one file and closes another.
    for number, run in enumerate(runs):
        lists = [run, *seeded.sample(others + runs, 25), runs[number - 1]]
        path = writers[number % 4](tmp_path / f"{number}/a.bin", lists)
        assert shardsmith.verify(path, tokenizer, deep=True).documents == 27
        assert shardsmith.repair(path, tmp_path / f"out{number}", tokenizer).rejected == 0
        assert ids(tmp_path / f"out{number}") == lists


@pytest.mark.parametrize(
    ("name", "eos", "bos", "filler"),
    [("gpt2", E, None, 0), ("gpt2", E, None, 220), ("mistral", 2, 1, 1), ("mistral", 2, 1, 0), ("smollm", 0, None, 9)],
)
def test_a_filled_tail_fails_and_is_dropped(tmp_path, out, oracle, name, eos, bos, filler):
    lists = framed(oracle, name, CLEAN_TEXTS, eos, bos)
    path = write_flat(tmp_path / "train.bin", joined(lists) + [filler] * 3_000_000)
    assert [(each.kind, each.document) for each in faults(path, MATERIAL / name)] == [("padding_unmasked", 29)]
    result = shardsmith.repair(path, out, MATERIAL / name)
    assert (ids(out), result.repairs, result.rejects) == (lists, {"padding_stripped": 1}, {})


@pytest.mark.parametrize("pad", [0, 220, 1234])
@pytest.mark.parametrize("widths", ["fixed", "one", "three"])
def test_padding_after_each_eos_of_a_flat_file_is_stripped_once_it_is_named(tmp_path, out, clean, pad, widths):
    clean = [row for row in clean if row[0] != pad]
    length = max(map(len, clean)) + 2
    counts = [{"fixed": length - len(row), "one": 1, "three": 3}[widths] for row in clean]
    counts[-1] = max(counts[-1], 2)
    path = write_flat(tmp_path / "a.bin", joined(row + [pad] * count for row, count in zip(clean, counts, strict=True)))
    with pytest.raises(shardsmith.ConfigError, match=f"input_pad_id={pad}"):
        shardsmith.repair(path, out, GPT2, format="megatron")
    assert not out.exists()
    assert kinds(path, GPT2)[0] == "padding_suspected"
    shardsmith.repair(path, out, GPT2, input_pad_id=pad)
    assert ids(out) == clean


def test_a_row_that_was_cut_in_a_flat_file_is_not_joined_with_the_next(tmp_path, out, clean):
    cut = [row[:48] for row in clean]
    path = write_flat(tmp_path / "a.bin", joined(row + [E] * (48 - len(row)) for row in cut))
    with pytest.raises(shardsmith.DataError, match=r"padded rows of 48 ids.* truncated_at=48"):
        shardsmith.repair(path, out, GPT2)
    shardsmith.repair(path, out, GPT2, truncated_at=48)
    assert ids(out) == cut
    assert [row["ends_document"] for row in rows(out)] == [len(row) <= 48 for row in clean]


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ([B3, 5, E3, P3, P3, B3, 6, E3, P3], [B3, 5, E3, B3, 6, E3]),
        ([B3, 5, E3, P3, B3, 6, E3], [B3, 5, E3, B3, 6, E3]),
        ([B3, 5, E3, E3, E3, B3, 6, E3, E3], [B3, 5, E3, B3, 6, E3]),
        ([B3, 5, E3, B3, B3, B3, 6, E3], [B3, 5, E3, B3, 6, E3]),
        ([B3, 5, E3, 0, 0, B3, 6, E3], [B3, 5, E3, B3, 6, E3]),
        ([B3, 5, P3, P3, E3, B3, P3, P3, 6, E3], [B3, 5, E3, B3, 6, E3]),
    ],
)
@pytest.mark.usefixtures("one_tokenizer")
def test_padding_between_the_documents_of_a_row_is_stripped(tmp_path, out, given, expected):
    path = write_megatron(tmp_path / "a", [given], "<i4")
    assert "padding_unmasked" in kinds(path, LLAMA3)
    assert shardsmith.repair(path, out, LLAMA3).repairs["padding_stripped"] == 1
    assert ids(out) == [expected]


def test_labels_stay_with_their_ids_when_padding_between_documents_goes(tmp_path, out):
    path = write_rows(tmp_path / "a.parquet", [[5, 6, E, E, E, 7, 8, E]], labels=[[-100, 6, E, -100, -100, -100, 8, E]])
    shardsmith.repair(path, out, GPT2)
    assert (ids(out), rows(out)[0]["labels"]) == ([[5, 6, E, 7, 8, E]], [-100, 6, E, -100, 8, E])


def test_a_row_of_nothing_but_padding_fails_unless_a_mask_hides_it(tmp_path, clean):
    given = [*clean, [E] * 50, [E]]
    assert [(each.kind, each.document) for each in faults(write_rows(tmp_path / "a.parquet", given), GPT2)] == [
        ("padding_unmasked", 30)
    ]
    masks = [[int(len(row) != 50 or row[0] != E)] * len(row) for row in given]
    assert shardsmith.verify(write_rows(tmp_path / "a.parquet", given, attention_mask=masks), GPT2).ok


def test_a_hole_of_zeros_late_in_a_large_file_is_never_closed_over(tmp_path, out, clean):
    stream = joined(clean) * 1500
    stream[1_500_000:1_500_040] = [0] * 40
    path = write_flat(tmp_path / "a.bin", stream)
    assert kinds(path, GPT2) == ["filler"]
    for options in {}, {"input_pad_id": 0}:
        with pytest.raises(shardsmith.DataError, match=r"a run of 40 times id 0 .* overwritten"):
            shardsmith.repair(path, out, GPT2, **options)


def test_two_indented_rows_of_one_length_are_not_taken_for_padded(tmp_path, oracle):
    texts = [" " * 9 + "return x", " " * 7 + "return x + y", *prose(8)]
    lists = framed(oracle, "gpt2", texts, E)
    assert len(lists[0]) == len(lists[1])
    assert shardsmith.verify(write_megatron(tmp_path / "a", lists), GPT2).documents == 10


def test_a_file_that_is_nearly_one_run_keeps_its_width(tmp_path, out, oracle):
    lists = framed(oracle, "smollm", ["─" * 500], 0)
    shardsmith.repair(write_flat(tmp_path / "a.bin", joined(lists)), out, MATERIAL / "smollm")
    assert ids(out) == lists
