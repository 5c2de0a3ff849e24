"""Good documents are kept however the tokenizer normalizes them, and damaged ones are not."""

import time

import pyarrow as pa
import pytest

from tests.support import GPT2_EOS, edited, ids, rejects, rows


@pytest.mark.parametrize(
    ("name", "text", "exact"),
    [
        ("gpt2", "wait , what ?", True),
        ("gpt2", " a leading space", True),
        ("bert", "wait , what ?", False),
        ("mistral", "no leading space 😀\n\t", True),
        ("mistral", " a leading space", False),
        ("mistral", "a literal ▁ character", False),
        ("neox", "caf\u00e9", True),
        ("neox", "cafe\u0301", False),
        ("t5", "plain words", True),
        ("t5", "two  spaces\nand a ﬁne line\n", False),
        ("xlm-r", "  Ｗide\tand　spaced ", False),
        ("bert", "Héllo WORLD, it's 日本\x07", False),
    ],
)
def test_normalized_text_is_kept_and_marked(run_on, out, oracle, name, text, exact):
    result = run_on([text], name)
    [row] = rows(out)
    assert row["input_ids"][bool(result.special_tokens.bos) : -1] == oracle(name, [text])["ids"][0]
    assert (row["exact"], result.normalized) == (exact, int(not exact))


@pytest.mark.parametrize("byte", "\x04\x06\x13\x14\x16\x1d")
def test_a_byte_that_smollm_drops_is_a_mismatch(run_on, out, byte):
    result = run_on(["before", f"a{byte}b", "after"], "smollm")
    [reject] = rejects(out)
    assert (reject["source"], reject["row"], reject["reason"]) == ("in.parquet", 1, "roundtrip_mismatch")
    assert reject["detail"] == f"at character 1 the text has {byte + 'b'!r}, but the ids give 'b'"
    assert reject["excerpt"] == f"a{byte}b"
    assert [row["row"] for row in rows(out)] == [0, 2]
    assert result.rejects == {"roundtrip_mismatch": 1}


def test_a_loss_is_not_hidden_by_normalization(run_on, out, tmp_path):
    run_on(["cafe\u0301", "cafe\u0301 \x04", "\x04"], edited("smollm", tmp_path / "t", normalizer={"type": "NFC"}))
    assert [(reject["row"], reject["reason"]) for reject in rejects(out)] == [
        (1, "roundtrip_mismatch"),
        (2, "roundtrip_mismatch"),
    ]


def test_a_split_rule_that_removes_digits_is_a_mismatch(run_on, out, tmp_path):
    removal = {"type": "Split", "pattern": {"Regex": r"\d|\s"}, "behavior": "Removed", "invert": False}
    run_on(["no digits", "room 101"], edited("bert", tmp_path / "t", pre_tokenizer=removal))
    assert [(reject["row"], reject["reason"]) for reject in rejects(out)] == [(1, "roundtrip_mismatch")]


@pytest.mark.slow
@pytest.mark.parametrize(("name", "unknown"), [("t5", 2), ("xlm-r", 3), ("bert", 100)])
def test_unknown_tokens_are_counted_and_rejected_past_a_threshold(run_on, out, name, unknown):
    mostly_lost = "some words and then " + "𓀀" * 200
    result = run_on(["a long enough sentence with one 𓀀 in it", mostly_lost, "𓀀"], name)
    [kept] = ids(out)
    assert kept.count(unknown) == result.unknown_tokens == 1
    assert [(reject["row"], reject["reason"]) for reject in rejects(out)] == [
        (1, "unknown_tokens"),
        (2, "unknown_tokens"),
    ]


@pytest.mark.slow
@pytest.mark.parametrize(("name", "bos", "eos"), [("t5", None, 1), ("xlm-r", 0, 2)])
def test_no_eos_lands_inside_a_unigram_document(run_on, out, name, bos, eos):
    result = run_on(["the price was <s>9</s> and is now 5", "full width ＜/s＞ normalizes to it", "a <pad> b"], name)
    assert result.kept == result.repairs["special_kept_as_text"] == 3
    for document in ids(out):
        assert document[-1] == eos
        assert not {0, 1, eos} & set(document[bos is not None : -1])


def test_a_control_character_may_be_the_unknown_token(run_on, out, tmp_path):
    folder = edited("bert", tmp_path / "t", normalizer=None, pre_tokenizer={"type": "Whitespace"})
    run_on(["the \x1c file is"], folder)
    assert ids(out) == [[101, 1996, 100, 5371, 2003, 102]]


def test_a_spelled_unknown_token_is_text(run_on, out):
    assert run_on(["<unk> <unk> born in <unk>"], "xlm-r").unknown_tokens == 0
    assert rows(out)[0]["exact"]


@pytest.mark.parametrize(("name", "text", "added"), [("neox", "a  b", 50276), ("deepseek", "a<｜User｜>b", 128803)])
def test_added_tokens_that_are_not_special_match_in_text(run_on, out, oracle, name, text, added):
    run_on([text], name)
    [row] = rows(out)
    assert added in row["input_ids"]
    assert row["input_ids"][:-1] == oracle(name, [text])["ids"][0]
    assert row["exact"]


def test_null_blank_and_invalid_rows_are_rejected_with_reasons(run_on, out):
    result = run_on(pa.array([b"a", None, b" \n\t", b"\xed\xa0\x80", b"b"]).view(pa.string()))
    assert [(row["row"], row["input_ids"]) for row in rows(out)] == [(0, [64, GPT2_EOS]), (4, [65, GPT2_EOS])]
    assert [(row["row"], row["reason"]) for row in rejects(out)] == [(1, "empty"), (2, "empty"), (3, "invalid_utf8")]
    assert "0xED at offset 0" in rejects(out)[2]["detail"]
    assert (result.rows, result.kept, result.rejected) == (5, 2, 3)


def test_text_that_normalizes_to_nothing_is_empty(run_on):
    assert run_on(["\x00\u200b", "a"], "bert").rejects == {"empty": 1}


def test_a_document_over_the_limit_is_rejected_before_encoding(run_on, out):
    assert run_on(["é" * 5, "é" * 6], max_document_bytes=10).rejects == {"too_large": 1}
    assert rejects(out)[0]["detail"].startswith("12 bytes, over the limit of 10")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gpt2", "llama3", "mistral", "t5", "tiktoken:cl100k_base"])
def test_huge_runs_and_documents_are_kept(run_on, name):
    texts = [" " * 2_000_000 + "a", *("word and " * (megabytes * 111_112) for megabytes in (2, 4, 8))]
    started = time.process_time()
    assert run_on(texts, name).kept == 4
    # Not a benchmark: anything quadratic in these sizes would take hours.
    assert time.process_time() - started < 120
