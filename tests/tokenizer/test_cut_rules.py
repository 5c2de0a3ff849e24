"""The word cache cuts a text only where the library's ids stay the same.

SHARDSMITH_FUZZ=20 makes these tests try about twenty times as many texts.
"""

import itertools
import os
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shardsmith.tokenizer.files import patterns
from shardsmith.tokenizer.vocabulary import BYTE_ALPHABET
from tests.support import MATERIAL, added_token, documents, edited
from tests.support.word_cache import Cached, differing, library_ids, mixtures

EFFORT = int(os.environ.get("SHARDSMITH_FUZZ", 1))
SPACE_FOR_SPACE = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
OLD_STYLE = {"type": "Sequence", "normalizers": [{"type": "Prepend", "prepend": "▁"}, SPACE_FOR_SPACE]}
HARD = [
    *" \n\r\t'.(;1²\xa0aséПх日ि😀▁",
    "  ",
    "   ",
    " " * 17,
    "'s",
    "'re",
    "the",
    ");",
    "\r\n",
    "<s>",
    "<0x41>",
    "<x>",
]
SENTENCEPIECE_DECODER = {
    "type": "Sequence",
    "decoders": [
        {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
    ],
}
BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
SPLIT_RULES = {
    "gpt2": [patterns.split_by(patterns.GPT2)],
    "smollm": [{"type": "Digits", "individual_digits": True}, patterns.split_by(patterns.GPT2)],
    "runs of digits": [{"type": "Digits", "individual_digits": False}, patterns.split_by(patterns.GPT2)],
    "deepseek": list(map(patterns.split_by, patterns.DEEPSEEK)),
} | {
    name: [patterns.split_by(pattern)]
    for name, pattern in zip(["llama3", "qwen2", "o200k", "tekken"], patterns.LIKE_GPT4, strict=True)
}


@pytest.fixture(autouse=True)
def always(monkeypatch):
    monkeypatch.setenv("SHARDSMITH_WORD_CACHE", "always")


def revealing(texts, splits, added=(), **sections):
    """Make a tokenizer that has a token for every part of these texts, so that any wrong cut changes the ids."""
    parts = {text[start:stop] for text in texts for start, stop in itertools.combinations(range(len(text) + 1), 2)}
    spellings = sorted(part.encode().decode("latin-1").translate(BYTE_ALPHABET) for part in parts)
    vocab = {token: id for id, token in enumerate(dict.fromkeys([*BYTE_ALPHABET, *spellings]))}
    numbers = itertools.count(len(vocab))
    return {
        "added_tokens": [token | {"id": vocab.get(token["content"]) or next(numbers)} for token in added],
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [*splits, BYTE_LEVEL]},
        "decoder": BYTE_LEVEL,
        "model": {"type": "BPE", "ignore_merges": True, "vocab": vocab, "merges": []},
        **sections,
    }


def assert_same_ids(spec, texts):
    cached, expected = Cached(spec), library_ids(spec, texts)
    assert cached.backend.cut_rule
    # The first time, the library encodes the words. The second time, they come from the table.
    for _ in range(2):
        assert differing(texts, cached.ids(texts), expected) == []


@pytest.mark.slow
@pytest.mark.parametrize("name", SPLIT_RULES)
def test_every_short_text_is_cut_only_where_the_split_rule_splits_it(name):
    # A cut depends on at most four characters.
    every = map("".join, itertools.product("sB1 \t\n'(/中・\u0301", repeat=4 if EFFORT == 1 else 5))
    # o200k keeps a slash with the line break before it, which takes five characters to show.
    texts = [*every, "(\n/(s", "(\n//s", *mixtures([*patterns.FRAGMENTS, *"  \n(s"], 1000 * EFFORT, longest=5)]
    assert_same_ids(revealing(texts, SPLIT_RULES[name]), texts)


@pytest.mark.parametrize("name", ["gpt2", "smollm", "deepseek", "llama3", "o200k"])
def test_the_library_agrees_on_what_kind_of_character_each_is(name):
    points = [*range(0xD800), *range(0xE000, 0x10000), *range(0x10000, 0x110000, 997)]
    chosen = {*range(0x100), *random.Random(0).sample(points, min(600 * EFFORT**2, len(points)))}
    texts = [f"a{char}a1{char}1"[start : start + 3] for char in map(chr, chosen) for start in (0, 3)]
    texts += [text for char in map(chr, chosen) for text in (f"({char}\n", f"\n{char} ", f"  {char}", f"(({char}")]
    assert_same_ids(revealing(texts, SPLIT_RULES[name]), texts)


@settings(max_examples=30 * EFFORT)
@given(
    st.sampled_from(list(SPLIT_RULES)), st.sampled_from([None, "NFC", "NFKC", "NFD"]), st.randoms(use_true_random=True)
)
def test_any_added_tokens_and_normal_form_give_the_same_ids(name, form, seeded):
    letters = [*"ae1  \n(>é\u0301ﬁ中"]
    contents = {"".join(seeded.choices(letters, k=seeded.randint(2, 3))) for _ in range(3)}
    flags = ["lstrip", "rstrip", "normalized", "special"]
    added = [added_token(text, 0) | {flag: seeded.random() < 0.3 for flag in flags} for text in sorted(contents)]
    texts = mixtures([*letters, *sorted(contents)], 400, longest=5, seed=seeded.random())
    assert_same_ids(revealing(texts, SPLIT_RULES[name], added, normalizer=form and {"type": form}), texts)


def metaspace(scheme, split=False):
    return {"pre_tokenizer": {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": split}}


SPACES = [
    {"normalizer": OLD_STYLE},
    {"normalizer": SPACE_FOR_SPACE},
    *map(metaspace, ["first", "always", "never"]),
    metaspace("always", split=True),
]


@settings(max_examples=60 * EFFORT)
@given(st.sampled_from(SPACES), st.randoms(use_true_random=True))
def test_any_merges_give_the_same_ids(spaces, seeded):
    letters = [*"▁▁▁ast'.\r0é中😀"]
    tokens, merges = [*letters], []
    while len(merges) < 14:
        left, right = seeded.choices(tokens, k=2)
        if left + right not in tokens:
            tokens.append(left + right)
            merges.append([left, right])
    seeded.shuffle(merges)
    vocab = {token: id for id, token in enumerate(dict.fromkeys([*tokens, *(f"<0x{n:02X}>" for n in range(256))]))}
    contents = seeded.sample(["<x>", "a\n", "\n ", "▁\n"], seeded.randrange(3))
    added = [
        added_token(text, id, special=seeded.random() < 0.2) | {"normalized": seeded.random() < 0.5}
        for id, text in enumerate(contents, len(vocab))
    ]
    spec = spaces | {
        "added_tokens": added,
        "decoder": SENTENCEPIECE_DECODER,
        "model": {"type": "BPE", "byte_fallback": True, "vocab": vocab, "merges": merges},
    }
    assert_same_ids(spec, mixtures([*"    ast'.\r0é中😀\n文", "  ", *contents], 500, seed=seeded.random()))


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


def with_pattern(pattern):
    rule = {"type": "Sequence", "pretokenizers": [patterns.split_by(pattern), BYTE_LEVEL]}
    return lambda spec: spec.update(pre_tokenizer=rule)


# The tokenizer, an edit to it, and whether it then has a word cache.
REAL = {
    **{name: (name, None, True) for name in ("gpt2", "llama3", "smollm", "neox", "deepseek", "mistral")},
    **{name: (name, None, False) for name in ("t5", "bert")},
    "a prefix space": ("gpt2", lambda spec: spec["pre_tokenizer"].update(add_prefix_space=True), True),
    "an unknown pattern": ("gpt2", with_pattern(r"\S+\s+\S+|."), False),
    **{flag: ("gpt2", with_token("<x>", **{flag: True}), True) for flag in ("lstrip", "rstrip", "normalized")},
    "single_word": ("gpt2", with_token("<x>", single_word=True), False),
    "runs last": ("mistral", runs_last, True),
    "no prefix": ("mistral", lambda spec: spec["pre_tokenizer"].update(prepend_scheme="never"), True),
    "a merge across words": ("mistral", with_merge("s", "▁"), True),
    "a merge of a space and a digit": ("mistral", with_merge("▁", "1"), True),
    "an added token": ("mistral", with_token("<x>", lstrip=True), True),
    "an added token of spaces": ("mistral", with_token("   "), True),
    "a merge of a byte": ("mistral", with_merge(";", "<0x0A>"), False),
    "whole words": ("mistral", lambda spec: spec["model"].update(ignore_merges=True), False),
    "a normalizer": ("mistral", lambda spec: spec.update(normalizer={"type": "Lowercase"}), False),
}


@pytest.mark.parametrize("case", REAL)
def test_real_tokenizers_keep_the_oracles_ids(oracle, tmp_path, case):
    name, edit, has_cache = REAL[case]
    folder = edited(name, tmp_path / "t", edit=edit) if edit else MATERIAL / name
    cached = Cached((folder / "tokenizer.json").read_bytes())
    assert (cached.backend.cut_rule is not None) == has_cache
    hard = [*HARD, "\u0301", "\x04", "<|endoftext|>", "<think>", "<｜User｜>"]
    long = ["".join(mixtures(hard[:12], 3000)), "x" * 5000 + " y", " " * 3000 + "a", "日本語" * 700]
    for texts in mixtures(hard, 3000 * EFFORT), documents(50, longest=400), long, [""], ["\x01"], []:
        assert differing(texts, cached.ids(texts), oracle(folder, texts)["ids"] if texts else []) == []


def test_a_special_token_that_hides_another_is_not_cut():
    # `a1b` hides `b2c`, which would otherwise hide `c3`.
    added = [added_token("a1b", 0), added_token("b2c", 0), added_token("c3", 0, special=False)]
    texts = ["a1b2c3", "b2c3", "1b2c3"]
    assert_same_ids(revealing(["x"], SPLIT_RULES["gpt2"], added), texts)


def test_an_added_token_does_not_hide_that_the_normalizer_changed_a_word():
    added = [added_token(text, 0, special=False) | {"normalized": True} for text in ("ﬁ", "fi(")]
    assert_same_ids(revealing(["x"], SPLIT_RULES["gpt2"], added, normalizer={"type": "NFKC"}), ["ﬁ(", "ﬁ"])


@pytest.mark.parametrize("added", [[], [added_token("0", 4, special=False)]], ids=["dropped", "added"])
def test_a_guard_that_changes_the_text_after_it_does_not_stop_the_run(added):
    spec = metaspace("always") | {
        "added_tokens": added,
        "decoder": {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always"},
        "model": {"type": "BPE", "vocab": {"▁": 0, "A": 1, "C": 2, "▁A": 3}, "merges": [["▁", "A"]]},
    }
    assert Cached(spec).ids(["CA" * 2000]) == [[0, *[2, 1] * 2000]]
    assert Cached(spec).ids(["C" + "A" * 4000]) == [[0, 2, *[1] * 4000]]
