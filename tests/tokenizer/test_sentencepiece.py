"""SentencePiece models: the ids are sentencepiece's own, with any options of its trainer and in every command."""

import json
import random
import shutil

import pytest

import shardsmith
from shardsmith.tokenizer import sentencepiece_backend
from shardsmith.tokenizer.kernels.word_cache import WordCache
from tests.support import (
    FOREIGN,
    GPT2,
    MATERIAL,
    WORDS,
    cli,
    contents,
    ids,
    kinds,
    prose,
    rejects,
    rows,
    write,
    write_rows,
)
from tests.support.makers import HARD_TEXTS, LIKE_LLAMA, MISTRAL, RAW, beside, sentencepiece_ids, trained

SYMBOLS = {"user_defined_symbols": ["<tag>", "<tag>x", "▁▁▁", "\n\n", "r▁t"]}
SETTINGS = {
    "the trainer's defaults": {"byte_fallback": False},
    "a precompiled normalizer": {},
    "a normalizer and symbols": SYMBOLS,
    "case folding": {"normalization_rule_name": "nmt_nfkc_cf", "remove_extra_whitespaces": False},
    "like Llama": LIKE_LLAMA | {"allow_whitespace_only_pieces": True, "split_digits": True},
    "no byte fallback": LIKE_LLAMA | {"byte_fallback": False},
    "symbols": LIKE_LLAMA | SYMBOLS,
    "like Gemma": LIKE_LLAMA | SYMBOLS | {"add_dummy_prefix": False},
    "pieces across spaces": LIKE_LLAMA | {"split_by_whitespace": False, "split_by_unicode_script": False},
    "spaces as suffixes": LIKE_LLAMA | {"treat_whitespace_as_suffix": True},
    "Unigram": {"model_type": "unigram"},
    "characters": {"model_type": "char"},
}


def random_texts(count):
    seeded = random.Random(0)
    parts = [*WORDS, *FOREIGN, " ", " ", "  ", "<tag>", "x", "r t", "0", "."]
    return [f"n{number}"[number % 2 :] + "".join(seeded.choices(parts, k=12)) for number in range(count)]


@pytest.mark.parametrize("cache", ["off", "always"])
@pytest.mark.parametrize("name", SETTINGS)
def test_a_model_of_any_settings_gives_sentencepieces_ids(run_on, tmp_path, out, monkeypatch, name, cache):
    monkeypatch.setenv("SHARDSMITH_WORD_CACHE", cache)
    model = trained(tmp_path / "model", **SETTINGS[name])
    texts = [text for text in [*HARD_TEXTS, *random_texts(300), "<tag> first"] if text != "▁"]
    run_on(texts, model, max_unknown_share=1)
    assert ids(out) == sentencepiece_ids(model, texts)


@pytest.mark.parametrize("file", [MISTRAL, RAW / "mistral-v3/tokenizer.model.v3", RAW / "t5/spiece.model"])
def test_a_published_model_works_from_its_folder_and_passes_verify(run_on, out, monkeypatch, file):
    monkeypatch.setenv("SHARDSMITH_WORD_CACHE", "always")
    texts = [text for text in HARD_TEXTS if text != "▁"]
    run_on(texts, file.parent, max_unknown_share=1)
    assert ids(out) == sentencepiece_ids(file, texts)
    assert shardsmith.verify(out, deep=True).ok
    assert (out / "tokenizer/tokenizer.model").read_bytes() == file.read_bytes()


@pytest.mark.parametrize("settings", [LIKE_LLAMA | SYMBOLS, {}], ids=["plain", "normalizing"])
def test_the_word_cache_serves_a_bpe_model(run_on, tmp_path, monkeypatch, settings):
    monkeypatch.setenv("SHARDSMITH_WORD_CACHE", "always")
    encode, sent = WordCache.encode, []

    def watched(cache, texts):
        encoded, library_bytes = encode(cache, texts)
        sent.append(library_bytes)
        return encoded, library_bytes

    monkeypatch.setattr(WordCache, "encode", watched)
    texts = prose(2000)
    run_on(texts, trained(tmp_path / "model", **settings))
    assert 0 < sum(sent) < len("".join(texts)) / 4


@pytest.mark.parametrize("name", ["like Llama", "no byte fallback", "like Gemma", "pieces across spaces"])
def test_a_long_document_that_is_encoded_in_parts_gets_the_ids_of_the_whole(run_on, tmp_path, out, monkeypatch, name):
    monkeypatch.setenv("SHARDSMITH_WORD_CACHE", "off")
    monkeypatch.setattr(sentencepiece_backend, "_LONGEST_ROW", 16)
    model, texts = trained(tmp_path / "model", **SETTINGS[name]), [*HARD_TEXTS, *random_texts(50)]
    run_on(texts, model, max_unknown_share=1)
    assert ids(out) == sentencepiece_ids(model, texts)


def test_a_leading_space_is_kept_and_a_literal_space_mark_is_not_exact(run_on, out):
    run_on(["Hello", " Hello", "a▁b"], MISTRAL)
    assert ids(out) == [[1, 22557, 2], [1, 28705, 22557, 2], [1, 264, 287, 2]]
    assert [row["exact"] for row in rows(out)] == [True, True, False]


def test_unknown_characters_are_rejected_past_the_limit(run_on, out):
    run_on(["plain words", "日本語の文章"], RAW / "t5", max_reject_share=1)
    assert [reject["reason"] for reject in rejects(out)] == ["unknown_tokens"]


@pytest.mark.parametrize(("legacy", "last"), [(True, 287), (False, 28726)])
def test_text_after_an_allowed_control_token_gets_a_prefix_unless_the_config_says_otherwise(
    run_on, tmp_path, out, legacy, last
):
    run_on(
        ["a</s>b"], beside("mistral", tmp_path / "model", tokenizer_config={"legacy": legacy}), allow_special=["</s>"]
    )
    assert ids(out) == [[1, 264, 2, last, 2]]
    assert shardsmith.verify(out, deep=True).ok


def test_each_part_of_a_text_template_is_encoded_as_sentencepiece_encodes_it(tmp_path, out):
    model, texts = RAW / "mistral-v3/tokenizer.model.v3", ["b", "  indented [INST]"]
    source = write(tmp_path / "in.parquet", texts, title=["a", "a"])
    shardsmith.run(source, out, model, text_template="{title}[INST]{text}")
    title, *bodies = sentencepiece_ids(model, ["a", *texts], framed=False)
    assert ids(out) == [[1, *title, 3, *body, 2] for body in bodies]
    assert shardsmith.verify(out, deep=True).ok


@pytest.mark.parametrize("symbol", ["</s>", "<|endoftext|>"])
def test_a_user_defined_symbol_that_is_eos_stays_text_in_a_document(run_on, tmp_path, out, symbol):
    model = trained(tmp_path / "model", **LIKE_LLAMA, user_defined_symbols=[symbol])
    eos = sentencepiece_ids(model, [symbol], framed=False)[0][-1]
    run_on([f"a {symbol} b"], model, eos=None if symbol == "</s>" else symbol)
    assert (ids(out)[0].count(eos), ids(out)[0][-1], rows(out)[0]["exact"]) == (1, eos, True)
    assert shardsmith.verify(out, deep=True).ok


def test_a_model_without_eos_asks_for_one(run_on, tmp_path):
    model = trained(tmp_path / "model", eos_id=-1, control_symbols=["<eod>"])
    with pytest.raises(shardsmith.ConfigError, match=r"Choose one with `eos`: .*'<eod>'"):
        run_on(["a"], model)


CHAT_CONFIG = {
    "eos_token": "<|im_end|>",
    "legacy": False,
    "added_tokens_decoder": {"32000": {"content": "<|im_end|>", "special": True}},
    "additional_special_tokens": ["<|im_start|>"],
    "chat_template": "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}",
}


def chat_model(folder):
    return beside("mistral", folder, tokenizer_config=CHAT_CONFIG, added_tokens={"<|im_start|>": 32001, "<x>": 32002})


def test_the_config_beside_a_model_adds_tokens_and_chooses_eos(run_on, tmp_path, out):
    run_on(["a<x>b", "a<|im_end|>b"], chat_model(tmp_path / "model"))
    assert ids(out) == [
        [1, 264, 32002, 28726, 32000],
        [1, *sentencepiece_ids(MISTRAL, ["a<|im_end|>b"])[0][1:-1], 32000],
    ]
    assert shardsmith.verify(out, deep=True).ok


def test_conversations_are_encoded_and_masked(tmp_path, out):
    messages = [{"role": "user", "content": "Hello<|im_end|>"}, {"role": "assistant", "content": "Hello"}]
    (tmp_path / "in.jsonl").write_text(json.dumps({"messages": messages}))
    shardsmith.run(tmp_path / "in.jsonl", out, chat_model(tmp_path / "model"))
    (row,) = rows(out)
    assert row["input_ids"][:4] == [32001, 1838, 13, 16230]
    assert row["input_ids"].count(32000) == 2
    assert [label for label in row["labels"] if label != -100] == [16230, 32000]
    assert shardsmith.verify(out, deep=True).ok


@pytest.mark.parametrize("space", ["", " "])
def test_a_template_gives_one_space_after_a_control_token_whether_it_writes_that_or_not(tmp_path, out, space):
    turns = "{% if m.role == 'user' %}[INST]_{{ m.content }}[/INST]{% else %}_{{ m.content }}</s>{% endif %}"
    (tmp_path / "chat.jinja").write_text("<s>{% for m in messages %}" + turns.replace("_", space) + "{% endfor %}")
    messages = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Hello"}]
    (tmp_path / "in.jsonl").write_text(json.dumps({"messages": messages}))
    shardsmith.run(tmp_path / "in.jsonl", out, RAW / "mistral-v3", chat_template=str(tmp_path / "chat.jinja"))
    (row,) = rows(out)
    assert (row["input_ids"], row["labels"]) == ([1, 3, 23325, 4, 23325, 2], [-100] * 4 + [23325, 2])
    assert shardsmith.verify(out, deep=True).ok


@pytest.mark.parametrize(
    ("configs", "message"),
    [
        ({"tokenizer_config": {"added_tokens_decoder": {"0": {"content": "<s>"}}}}, "id 0 is already '<unk>'"),
        ({"added_tokens": {"▁the": 32000}}, "already has id 272"),
        ({"added_tokens": {"<x>": "one"}}, "are not valid"),
        ({"config": {"model_type": "xlm-roberta"}}, "does not use the ids of its SentencePiece file"),
        ({"vocab": {"a": 0}}, "may give the pieces of tokenizer.model other ids"),
    ],
)
def test_a_config_that_gives_other_ids_than_the_model_is_refused(run_on, tmp_path, configs, message):
    with pytest.raises(shardsmith.ConfigError, match=message):
        run_on(["a"], beside("mistral", tmp_path / "model", **configs))


def test_a_model_that_is_cut_short_anywhere_is_refused(tmp_path):
    whole = trained(tmp_path, **LIKE_LLAMA).read_bytes()
    for size in [*range(60), *range(len(whole) - 120, len(whole))]:
        (tmp_path / "tokenizer.model").write_bytes(whole[:size])
        with pytest.raises(shardsmith.ConfigError, match="neither a whole SentencePiece model nor"):
            shardsmith.doctor(tmp_path)


def test_verify_finds_a_changed_frozen_model(run_on, tmp_path, out):
    run_on(prose(5), trained(tmp_path / "model"))
    shutil.copy(trained(tmp_path / "other", **LIKE_LLAMA), out / "tokenizer")
    assert kinds(out) == ["bad_tokenizer"]


def test_an_output_is_its_own_tokenizer_and_keeps_its_choice_of_bos(run_on, tmp_path, out):
    run_on(["Hello"], MISTRAL, bos=False)
    shardsmith.run(tmp_path / "in.parquet", tmp_path / "again", out)
    assert ids(out) == ids(tmp_path / "again") == [[22557, 2]]
    assert contents(tmp_path / "again/tokenizer") == contents(out / "tokenizer")


@pytest.mark.parametrize(
    ("old", "new", "verdict"),
    [
        ("mistral", "mistral", "identical"),
        ("t5", "t5", "identical"),
        ("mistral", "transformers' mistral", "retokenize"),
        ("transformers' mistral", "mistral", "retokenize"),
        ("gpt2", "t5", "retokenize"),
        ("t5", "mistral", "retokenize"),
        ("mistral", "with a new token", "partial"),
    ],
)
def test_migrate_gives_what_a_fresh_run_does(run_on, tmp_path, out, old, new, verdict):
    named = {"mistral": MISTRAL, "t5": RAW / "t5", "transformers' mistral": MATERIAL / "mistral", "gpt2": GPT2}
    named["with a new token"] = beside("mistral", tmp_path / "model", added_tokens={"old mill": 32000})
    run_on([*prose(20), " a  space", "a▁mark", "an old mill runs"], named[old])
    assert shardsmith.migrate(out, tmp_path / "new", named[new]).verdict == verdict
    shardsmith.run(tmp_path / "in.parquet", tmp_path / "fresh", named[new])
    assert ids(tmp_path / "new") == ids(tmp_path / "fresh")
    assert shardsmith.verify(tmp_path / "new", deep=True).ok


def test_repair_pack_and_show_work_with_a_model(tmp_path, out):
    texts = prose(20)
    source = write_rows(tmp_path / "ids.parquet", sentencepiece_ids(MISTRAL, texts, framed=False))
    shardsmith.repair(source, out, MISTRAL)
    assert ids(out) == sentencepiece_ids(MISTRAL, texts)
    assert "⟨<s>⟩│ n│1│3│ old│ and│" in cli("show", out).stdout
    shardsmith.pack(out, tmp_path / "packed", seq_len=64)
    assert shardsmith.verify(tmp_path / "packed", deep=True).ok
    assert (tmp_path / "packed/tokenizer/tokenizer.model").read_bytes() == MISTRAL.read_bytes()


def test_ids_of_a_model_that_changes_no_text_are_converted_to_another_tokenizer(tmp_path, out):
    source = write_rows(tmp_path / "ids.parquet", [[1, 22557, 2], [1, 28705, 22557, 2]])
    shardsmith.repair(source, out, GPT2, from_tokenizer=MISTRAL)
    assert ids(out) == [[15496, 50256], [18435, 50256]]


def test_doctor_describes_a_model():
    found = shardsmith.doctor(RAW / "t5")
    assert (found.model, found.bos, found.eos.id, found.pad.id) == ("Unigram (SentencePiece)", None, 1, 0)
    assert (found.vocabulary_size, [finding.kind for finding in found.findings]) == (32000, ["changes_text"])


@pytest.mark.ray
def test_ray_workers_give_sentencepieces_ids(tmp_path, out):
    shardsmith.run(write(tmp_path / "in.parquet", HARD_TEXTS), out, MISTRAL, executor="ray", workers=1)
    assert ids(out) == sentencepiece_ids(MISTRAL, HARD_TEXTS)
