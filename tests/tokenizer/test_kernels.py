"""The faster ways to encode give the library's own ids, and are not taken where they might not."""

import json
import random

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import shardsmith
from shardsmith.tokenizer import tokenizers_backend
from shardsmith.tokenizer.kernels import engine, library
from shardsmith.tokenizer.tokenizers_backend import TokenizersBackend
from tests.support import MATERIAL, added_token, contents, documents, edited, framed, ids, rows, write

SPACE_FOR_SPACE = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
OLD_STYLE = {"type": "Sequence", "normalizers": [{"type": "Prepend", "prepend": "▁"}, SPACE_FOR_SPACE]}
HARD = [*" \n\r\t'.(;1²\xa0aséПх日ि😀", "  ", "   ", " " * 17, "'s", "'re", "the", ");", "\r\n", "<s>", "<0x41>", "<x>"]
STAND_INS = [*"\x00\x01\x02\x03\x04\x05ƿ▁"]


@pytest.fixture(autouse=True)
def at_once(monkeypatch):
    monkeypatch.setattr(engine, "_ROWS_BEFORE_JOINING", 0)
    monkeypatch.setattr(tokenizers_backend, "_BYTES_BEFORE_SHORTCUT", 0)


@pytest.fixture
def sent(monkeypatch):
    """The texts of each call to the library."""
    calls, encode = [], library.encode
    monkeypatch.setattr(library, "encode", lambda compiled, texts: calls.append(texts) or encode(compiled, texts))
    return calls


def backend_of(folder):
    return TokenizersBackend((MATERIAL / folder / "tokenizer.json").read_bytes(), [])


def encoded(backend, texts):
    flat, offsets = backend.encode_column(pa.array(["sliced off", *texts], pa.large_string())[1:])
    return [each.tolist() for each in np.split(flat, offsets[1:])[:-1]]


def mixtures(pieces, count):
    seeded = random.Random(1)
    return ["".join(seeded.choices(pieces, k=seeded.randrange(9))) for _ in range(count)]


def runs_last(spec):
    """As in the files of Llama 2 and Mistral 7B."""
    spec["model"]["merges"].sort(key=lambda merge: not "".join(merge).strip("▁"))
    spec.update(normalizer=OLD_STYLE, pre_tokenizer=None)


def with_merge(left, right):
    def edit(spec):
        spec["model"]["vocab"][left + right] = len(spec["model"]["vocab"])
        spec["model"]["merges"].insert(0, [left, right])

    return edit


def with_token(content, **flags):
    return lambda spec: spec["added_tokens"].append(added_token(content, len(spec["model"]["vocab"]), False) | flags)


SENTENCEPIECE = {
    "as it is": (None, True),
    "runs last": (runs_last, True),
    "no prefix": (lambda spec: spec["pre_tokenizer"].update(prepend_scheme="never"), True),
    "a merge across words": (with_merge("s", "▁"), True),
    "a merge of a space and a digit": (with_merge("▁", "1"), True),
    "an added token": (with_token("<x>", lstrip=True), True),
    "an added token of spaces": (with_token("   "), False),
    "a merge of a byte": (with_merge(";", "<0x0A>"), False),
    "whole words": (lambda spec: spec["model"].update(ignore_merges=True), False),
    "a normalizer": (lambda spec: spec.update(normalizer={"type": "Lowercase"}), False),
}


@pytest.mark.parametrize("name", SENTENCEPIECE)
def test_sentencepiece_is_cut_into_words_only_where_that_keeps_the_ids(oracle, tmp_path, sent, name):
    edit, is_cut = SENTENCEPIECE[name]
    folder = edited("mistral", tmp_path / "t", edit=edit)
    backend = backend_of(folder)
    for texts in mixtures(HARD, 4000), mixtures(HARD + STAND_INS, 1000), documents(100, longest=400), [""], ["\x01"]:
        assert encoded(backend, texts) == oracle(folder, texts)["ids"]
    encoded(backend, ["a   b"])
    assert ("a   b" not in sent[-1][0]) == is_cut


@pytest.mark.slow
@settings(max_examples=25)
@given(st.integers(0, 1 << 30))
def test_any_merges_give_the_same_ids_when_cut(seed):
    seeded, letters = random.Random(seed), [*"▁▁▁ast'.\r1é"]
    tokens, merges = [*letters], []
    while len(merges) < 14:
        left, right = seeded.choices(tokens, k=2)
        if left + right not in tokens and (left[-1] in ("▁", right[0]) or seeded.random() < 0.3):
            tokens.append(left + right)
            merges.append([left, right])
    seeded.shuffle(merges)
    vocab = {token: id for id, token in enumerate(dict.fromkeys([*tokens, *(f"<0x{n:02X}>" for n in range(256))]))}
    model = {"type": "BPE", "byte_fallback": True, "vocab": vocab, "merges": merges}
    backend = TokenizersBackend(json.dumps({"normalizer": OLD_STYLE, "model": model}).encode(), [])
    texts = mixtures([*"    ast'.\r1é\n", "  "], 500)
    # With its own probes off, so that the reasoning alone must be right.
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tokenizers_backend.sentencepiece, "agree", lambda *_: True)
        assert encoded(backend, texts) == [each.tolist() for each in backend.encode(texts)]


@pytest.mark.parametrize("name", ["gpt2", "smollm", "neox", "deepseek", "t5", "bert"])
def test_short_rows_are_joined_and_keep_their_own_ids(oracle, sent, name):
    backend, texts = backend_of(name), mixtures([*HARD, "\u0301", "<|endoftext|>"], 2000)
    assert encoded(backend, texts) == oracle(name, texts)["ids"]
    assert len(sent[-1]) < 10
    holding = [*texts[:20], f"a{engine.SEPARATOR}b"]
    assert encoded(backend, holding) == oracle(name, holding)["ids"]


@pytest.mark.parametrize("flag", ["lstrip", "rstrip", "single_word", "normalized"])
def test_an_added_token_at_the_edge_of_a_row_does_not_reach_into_the_next(oracle, tmp_path, flag):
    folder = edited("gpt2", tmp_path / "t", edit=with_token("zork", **{flag: True}))
    texts = mixtures(["zork", " ", "\n", "a", "."], 500)
    assert encoded(backend_of(folder), texts) == oracle(folder, texts)["ids"]


def test_a_shortcut_changes_nothing_in_an_output(oracle, tmp_path, out, monkeypatch):
    texts = [*documents(200), " a leading space", "was <s>9</s> now", "x²."]
    source = write(tmp_path / "in.parquet", texts)
    shardsmith.run(source, out, MATERIAL / "mistral")
    assert ids(out) == framed(oracle, "mistral", texts, 2, 1)
    monkeypatch.undo()
    shardsmith.run(source, tmp_path / "plain", MATERIAL / "mistral")
    assert rows(out) == rows(tmp_path / "plain")
    assert contents(out, "[rst]*/*") == contents(tmp_path / "plain", "[rst]*/*")
