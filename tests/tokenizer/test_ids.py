"""Ids and framing, against transformers and literal values."""

import json

import pytest

import shardsmith
from tests.support import FOREIGN, GPT2, GPT2_EOS, MATERIAL, WORDS, added_token, documents, edited, ids, manifest, rows


@pytest.mark.parametrize(
    ("name", "before", "eos"),
    [
        ("gpt2", [], 50256),
        ("smollm", [], 0),
        ("smollm-instruct", [], 2),
        ("neox", [], 0),
        ("llama3", [128000], 128001),
        ("mistral", [1], 2),
        ("deepseek", [], 1),
        ("t5", [], 1),
        ("xlm-r", [0], 2),
        ("bert", [101], 102),
    ],
)
def test_ids_equal_those_of_transformers(run_on, out, oracle, name, before, eos):
    texts = documents(400, WORDS + FOREIGN) + documents(400, longest=2)
    result = run_on(texts, name, max_unknown_share=1)
    answer = oracle(name, texts)
    assert ids(out) == [[*before, *expected, eos] for expected in answer["ids"]]
    assert [row["exact"] for row in rows(out)] == [a == b for a, b in zip(texts, answer["decoded"], strict=True)]
    assert (result.rows, result.kept, result.rejected) == (800, 800, 0)
    assert result.tokens == sum(map(len, ids(out)))


def test_bos_and_eos_are_neither_lost_nor_doubled(run_on, out):
    result = run_on(["Hello world"], "llama3", bos="<|begin_of_text|>", eos="<|end_of_text|>")
    assert ids(out) == [[128000, 9906, 1917, 128001]]
    assert result.repairs == {"bos_added": 1, "eos_appended": 1}


def test_a_post_processor_that_adds_eos_does_not_double_it(run_on, out, oracle):
    run_on(["Hello world"], "xlm-r")
    assert ids(out) == oracle("xlm-r", ["Hello world"], add_special_tokens=True)["ids"] == [[0, 35378, 8999, 2]]


def test_bos_equal_to_eos_gives_one_closing_id_and_no_notes(run_on, out):
    result = run_on(["Hello world", "a"], "smollm")
    assert ids(out) == [[19556, 905, 0], [81, 0]]
    assert result.notes == []


@pytest.mark.parametrize(
    ("name", "text", "special"),
    [
        ("mistral", "was <s>9</s> now 5", {1, 2}),
        ("gpt2", "the tutorial quotes <|endoftext|> here", {50256}),
        ("smollm", "<|endoftext|><|im_end|>", {0, 2}),
        ("llama3", "<|begin_of_text|>hi<|eot_id|><|end_of_text|>", {128000, 128001, 128009}),
        ("bert", "a [SEP] b [CLS]", {101, 102}),
    ],
)
def test_a_spelled_special_token_stays_text(run_on, out, oracle, name, text, special):
    result = run_on([text, "plain < text |"], name)
    body = ids(out)[0][bool(result.special_tokens.bos) : -1]
    assert body == oracle(name, [text])["ids"][0]
    assert not special & set(body)
    assert result.repairs["special_kept_as_text"] == 1


def test_allowed_spellings_become_their_ids(run_on, out):
    result = run_on(["<filename>a<|im_end|>"], "smollm", allow_special=["<filename>"])
    assert ids(out) == [[6, 81, 44, 108, 306, 79, 486, 108, 46, 0]]
    assert result.normalized == 0


def test_text_that_arrives_framed_is_framed_once(run_on, out):
    begin, end = "<|begin_of_text|>", "<|end_of_text|>"
    result = run_on([f"{begin}{begin}Hello{end}{end}", f"Hello{end}", end], "llama3", allow_special=[begin, end])
    assert ids(out) == [[128000, 9906, 128001]] * 2
    assert result.repairs == {"bos_added": 1, "double_bos_collapsed": 1, "double_eos_collapsed": 1}
    assert (result.rejects, result.normalized) == ({"empty": 1}, 2)


def test_an_ordinary_token_declared_as_eos_is_spelled_with_other_pieces(run_on, out, tmp_path):
    run_on(["Hello world"], edited("gpt2", tmp_path / "t", "tokenizer_config.json", eos_token="Hello"))
    *body, eos = ids(out)[0]
    assert eos == 15496
    assert 15496 not in body
    spelling = {id: token for token, id in json.loads((GPT2 / "tokenizer.json").read_text())["model"]["vocab"].items()}
    assert "".join(spelling[id] for id in body) == "HelloĠworld"


def test_saved_truncation_padding_and_dropout_are_turned_off(run_on, out, tmp_path, oracle):
    truncation = {"max_length": 16, "strategy": "LongestFirst", "stride": 0, "direction": "Right"}
    padding = {"strategy": {"Fixed": 128}, "direction": "Right", "pad_id": 0, "pad_type_id": 0, "pad_token": "!"}
    folder = edited(
        "gpt2", tmp_path / "t", truncation=truncation, padding=padding, edit=lambda t: t["model"].update(dropout=0.5)
    )
    run_on([" word" * 100], folder)
    assert ids(out) == [[1573] * 100 + [GPT2_EOS]]
    assert oracle(out / "tokenizer", [" word" * 100])["ids"] == [[1573] * 100]


def grown_to(highest, folder):
    extra = [added_token(f"<extra{id}>", id, special=False) for id in range(50257, highest + 1)]
    return edited("gpt2", folder, edit=lambda tokenizer: tokenizer["added_tokens"].extend(extra))


def test_an_added_token_with_id_65536_needs_32_bits(run_on, out, tmp_path):
    folder = grown_to(65536, tmp_path / "t")
    with pytest.raises(shardsmith.ConfigError, match="65,536, does not fit in uint16"):
        run_on(["a"], folder, dtype="uint16")
    assert not out.exists()
    run_on(["a<extra65536>"], folder)
    assert ids(out) == [[64, 65536, GPT2_EOS]]
    assert manifest(out)["id_bits"] == 32


def test_id_65535_fits_in_16_bits(run_on, out, tmp_path):
    run_on(["a<extra65535>"], grown_to(65535, tmp_path / "t"), dtype="uint16")
    assert ids(out) == [[64, 65535, GPT2_EOS]]
    assert manifest(out)["id_bits"] == 16


def test_an_added_token_that_the_library_renumbers_is_pointed_out(run_on, tmp_path):
    folder = edited("gpt2", tmp_path / "t", edit=lambda t: t["added_tokens"].append(added_token("<far>", 70000)))
    assert "'<far>' as id 70000, but the library gives it id 50257" in run_on(["a"], folder).notes[0]


def test_the_embedding_must_hold_every_id(run_on, out, tmp_path):
    with pytest.raises(shardsmith.ConfigError, match=r"highest id is 50,276.*only 50,257 rows"):
        run_on(["a"], "neox", model_config=GPT2 / "config.json")
    nested = tmp_path / "nested.json"
    nested.write_text('{"limit": Infinity, "text_config": {"vocab_size": 50276}}')
    with pytest.raises(shardsmith.ConfigError, match="only 50,276 rows"):
        run_on(["a"], "neox", model_config=nested)
    assert not out.exists()
    # 50,304 rows for 50,277 ids: spare rows are fine.
    assert run_on(["a"], "neox", model_config=MATERIAL / "neox/config.json").complete


def test_long_documents_are_split_without_losing_a_token(run_on, out):
    result = run_on(["a b c d e", "a b", "a b c"], "llama3", max_length=4)
    assert [(row["row"], row["piece"], row["input_ids"]) for row in rows(out)] == [
        (0, 0, [128000, 64, 293, 272]),
        (0, 1, [294, 384, 128001]),
        (1, 0, [128000, 64, 293, 128001]),
        (2, 0, [128000, 64, 293, 272]),
        (2, 1, [128001]),
    ]
    assert (result.kept, result.tokens, result.repairs["split"]) == (3, 16, 2)


def test_padding_is_masked_by_position_when_pad_is_eos(run_on, out):
    result = run_on(["a", "a b c", "a b c d e"], pad_to=4)
    assert [(row["input_ids"], row["attention_mask"]) for row in rows(out)] == [
        ([64, 50256, 50256, 50256], [1, 1, 0, 0]),
        ([64, 275, 269, 50256], [1, 1, 1, 1]),
        ([64, 275, 269, 288], [1, 1, 1, 1]),
        ([304, 50256, 50256, 50256], [1, 1, 0, 0]),
    ]
    assert (result.tokens, result.repairs["padded"]) == (12, 2)


def test_rows_can_be_cut_shorter_than_they_are_padded(run_on, out):
    run_on(["a b c"], "neox", max_length=2, pad_to=3)
    assert ids(out) == [[66, 270, 1], [260, 0, 1]]
