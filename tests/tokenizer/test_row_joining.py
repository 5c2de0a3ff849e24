"""Short rows of a tokenizer that has no word cache are encoded together, and keep their own ids."""

import pytest

import shardsmith
from shardsmith.tokenizer.kernels import library, row_joining
from tests.support import MATERIAL, added_token, edited
from tests.support.word_cache import Cached, mixtures

HARD = [*" \n\r\t'.(;1²\xa0aséПх日ि😀\u0301", "  ", " " * 17, "'s", "the", ");", "\r\n", "<s>", "<|endoftext|>"]


@pytest.fixture
def rows_sent(monkeypatch):
    """The number of rows in each call to the library."""
    monkeypatch.setattr(row_joining, "_ROWS_BEFORE_JOINING", 0)
    counts, encode = [], library.encode
    monkeypatch.setattr(library, "encode", lambda compiled, texts: counts.append(len(texts)) or encode(compiled, texts))
    return counts


@pytest.mark.parametrize("name", ["t5", "bert"])
def test_short_rows_are_joined_and_keep_their_own_ids(oracle, rows_sent, name):
    tokenizer, texts = Cached((MATERIAL / name / "tokenizer.json").read_bytes()), mixtures(HARD, 2000)
    assert tokenizer.ids(texts) == oracle(name, texts)["ids"]
    assert sum(rows_sent[-33:]) < 42
    holding = [*texts[:20], f"a{row_joining.SEPARATOR}b"]
    assert tokenizer.ids(holding) == oracle(name, holding)["ids"]


@pytest.mark.parametrize("flag", ["lstrip", "rstrip", "single_word", "normalized"])
def test_an_added_token_at_the_edge_of_a_row_does_not_reach_into_the_next(oracle, tmp_path, rows_sent, flag):
    def edit(spec):
        spec["added_tokens"].append(added_token("zork", len(spec["model"]["vocab"]), False) | {flag: True})

    folder = edited("gpt2", tmp_path / "t", edit=edit, normalizer={"type": "Lowercase"})
    texts = mixtures(["zork", " ", "\n", "a", "."], 500)
    assert Cached((folder / "tokenizer.json").read_bytes()).ids(texts) == oracle(folder, texts)["ids"]
    assert rows_sent[-33:] == [1] * 33


def test_a_difference_from_the_library_stops_the_run_until_joining_is_off(oracle, rows_sent, monkeypatch):
    tokenizer, texts = Cached((MATERIAL / "bert" / "tokenizer.json").read_bytes()), ["one two", "three"] * 50
    expected = oracle("bert", texts)["ids"]
    assert tokenizer.ids(texts) == expected
    encode_joined = row_joining._encode_joined

    def swap_ids(compiled, rows):
        ids, offsets = encode_joined(compiled, rows)
        return ids[::-1], offsets

    monkeypatch.setattr(row_joining, "_encode_joined", swap_ids)
    with pytest.raises(shardsmith.ConfigError, match=r"Joining short rows disagrees.*SHARDSMITH_WORD_CACHE=off"):
        tokenizer.ids(texts)
    monkeypatch.setenv("SHARDSMITH_WORD_CACHE", "off")
    assert tokenizer.ids(texts) == expected
