"""The word cache changes nothing in what a command does, and stops the run if its ids are not the library's."""

import base64
import json
import random
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tiktoken

import shardsmith
from shardsmith.tokenizer.kernels import cut_rule, library, native, word_table
from shardsmith.tokenizer.kernels.compiled.layout import CUT
from tests.support import GPT2, GPT2_EOS, MATERIAL, contents, documents, framed, ids, prose, rejects, rows, write
from tests.support.chat import SMOL, conversations, write_chat
from tests.support.word_cache import Cached, differing, library_ids

SWITCH = "SHARDSMITH_WORD_CACHE"
GPT2_FILE = GPT2 / "tokenizer.json"
ODD = [" a leading space", "was <s>9</s> <|endoftext|> now", "x².", "a\x04b", "cafe\u0301", "a▁b", "<think> b"]


@pytest.fixture(autouse=True)
def always(monkeypatch):
    monkeypatch.setenv(SWITCH, "always")
    assert native.loader.request(0)


@pytest.fixture
def sent(monkeypatch):
    """The bytes of text in each call to the library."""
    sizes, encode = [], library.encode

    def count_and_encode(compiled, texts):
        sizes.append(sum(len(text.encode()) for text in texts))
        return encode(compiled, texts)

    monkeypatch.setattr(library, "encode", count_and_encode)
    return sizes


def unique_texts(count, seed):
    seeded = random.Random(seed)
    return [base64.b64encode(seeded.randbytes(750)).decode() for _ in range(count)]


@pytest.mark.parametrize("name", ["gpt2", "mistral", "neox", "smollm"])
def test_an_output_has_the_same_bytes_with_and_without_the_cache(tmp_path, out, monkeypatch, name):
    source = write(tmp_path / "in.parquet", [*documents(200), *ODD])
    shardsmith.run(source, out, MATERIAL / name, max_reject_share=1)
    monkeypatch.setenv(SWITCH, "off")
    shardsmith.run(source, tmp_path / "plain", MATERIAL / name, max_reject_share=1)
    assert rows(out) == rows(tmp_path / "plain")
    assert contents(out, "[rst]*/*") == contents(tmp_path / "plain", "[rst]*/*")
    # SmolLM2 drops the byte 0x04.
    assert [row["reason"] for row in rejects(out)] == (["roundtrip_mismatch"] if name == "smollm" else [])


def test_a_lost_first_space_is_kept_but_not_exact(oracle, run_on, out):
    texts = ["plain", " spaced", "  twice", "\nbroken"]
    run_on(texts, "mistral")
    assert ids(out) == framed(oracle, "mistral", texts, 2, 1)
    assert [row["exact"] for row in rows(out)] == [True, False, False, True]


def test_the_library_gets_only_new_words_and_a_sample(oracle, run_on, out, sent):
    texts = prose(3000)
    run_on(texts)
    assert ids(out) == framed(oracle, "gpt2", texts, GPT2_EOS)
    assert sum(sent) < sum(map(len, texts)) / 10


def test_conversations_and_verify_go_through_the_cache(tmp_path, out, sent, monkeypatch):
    talks = conversations(50) * 40
    source = write_chat(tmp_path / "in.parquet", talks)
    size = sum(len(message["content"]) for talk in talks for message in talk)
    shardsmith.run(source, out, SMOL, max_reject_share=1)
    assert shardsmith.verify(out, deep=True).ok
    assert sum(sent) < size / 2
    monkeypatch.setenv(SWITCH, "off")
    shardsmith.run(source, tmp_path / "plain", SMOL, max_reject_share=1)
    assert contents(out, "[rs]*/*") == contents(tmp_path / "plain", "[rs]*/*")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["cl100k_base", "o200k_base"])
def test_a_tiktoken_encoding_keeps_tiktokens_ids(run_on, out, monkeypatch, name):
    monkeypatch.setenv("TIKTOKEN_CACHE_DIR", str(MATERIAL / "tiktoken"))
    texts, encoding = [*documents(300), *ODD, "ends in \n\t", "a;\n/(b"], tiktoken.get_encoding(name)
    run_on(texts, f"tiktoken:{name}")
    assert ids(out) == [[*encoding.encode_ordinary(text), encoding.eot_token] for text in texts]


@pytest.mark.parametrize("text", ["together", "an other"])
def test_an_unsafe_cut_stops_the_run(run_on, out, monkeypatch, text):
    def cuts_everywhere():
        pairs = safe_cuts()
        pairs[ord("o"), ord("g")] = pairs[ord(" "), ord("o")] = CUT
        return pairs

    safe_cuts = cut_rule._cuts_like_gpt2
    monkeypatch.setattr(cut_rule, "_cuts_like_gpt2", cuts_everywhere)
    with pytest.raises(shardsmith.ConfigError, match=f"disagrees with the tokenizer's library.*{SWITCH}=off"):
        run_on([text])
    assert not (out / "manifest.json").exists()


def test_the_sample_of_a_batch_finds_wrong_ids_that_spell_the_right_text(monkeypatch):
    cached = Cached(GPT2_FILE.read_bytes())
    encode = library.encode

    def encode_by_letters(compiled, texts):
        letters, _ = encode(compiled, list("".join(texts)))
        return letters, np.cumsum([0, *map(len, texts)])

    # The table learns the word from a library that misbehaves once.
    answers = iter([encode_by_letters])
    monkeypatch.setattr(library, "encode", lambda *given: next(answers, encode)(*given))
    with pytest.raises(shardsmith.ConfigError, match="disagrees"):
        cached.ids([" river" * 5000])


def test_threads_share_a_table_that_keeps_filling_up(monkeypatch):
    monkeypatch.setattr(word_table, "_SLOTS", 1 << 12)
    cached, spec = Cached(GPT2_FILE.read_bytes()), json.loads(GPT2_FILE.read_text())
    batches = [[*documents(30, seed=seed), *unique_texts(2, seed % 20)] for seed in range(60)]
    with ThreadPoolExecutor(6) as pool:
        got = [each for batch in pool.map(cached.ids, batches) for each in batch]
    texts = [text for batch in batches for text in batch]
    assert differing(texts, got, library_ids(spec, texts)) == []


def test_memory_stays_bounded_on_text_that_never_repeats(monkeypatch):
    monkeypatch.setattr(word_table, "_SLOTS", 1 << 14)
    cached, held = Cached(GPT2_FILE.read_bytes()), []
    cached.encode(["a"])
    tracemalloc.start()
    try:
        for seed in range(30):
            cached.encode(unique_texts(40, seed))
            held.append(tracemalloc.get_traced_memory()[0])
    finally:
        tracemalloc.stop()
    # A table of this size takes 0.9 MB, and the text is 1.2 MB.
    assert max(held) < 1_200_000


def test_the_cache_is_seldom_tried_on_text_that_never_repeats_and_comes_back_on_prose(monkeypatch):
    cached = Cached(GPT2_FILE.read_bytes())
    cached.encode(["a"])
    monkeypatch.setenv(SWITCH, "auto")

    def is_cached(texts):
        return not cached.encode(texts).proofs.any()

    assert sum(is_cached(unique_texts(40, seed)) for seed in range(40)) <= 7
    assert [is_cached(prose(300)) for _ in range(40)][-5:] == [True] * 5


def test_a_batch_that_starts_with_a_trial_keeps_its_ids(monkeypatch):
    cached, spec = Cached(GPT2_FILE.read_bytes()), json.loads(GPT2_FILE.read_text())
    cached.encode(unique_texts(1, 0))
    monkeypatch.setenv(SWITCH, "auto")
    for texts, is_rest_cached in (unique_texts(400, 1), False), (prose(3000), True):
        encoded = cached.encode(texts)
        assert (encoded.proofs[0], encoded.proofs[-1] == 0) == (0, is_rest_cached)
        assert [ids.tolist() for ids in np.split(encoded.ids, encoded.offsets[1:-1])] == library_ids(spec, texts)
        if not is_rest_cached:
            # This batch falls into the pause after the second loss.
            cached.encode(prose(300))


def test_an_unknown_mode_is_refused(run_on, monkeypatch):
    monkeypatch.setenv(SWITCH, "yes")
    with pytest.raises(shardsmith.ConfigError, match="Set it to auto, always or off"):
        run_on(["a"])


@pytest.mark.ray
def test_ray_actors_use_the_cache(oracle, run_on, out, tmp_path, monkeypatch):
    texts = documents(100)
    # This process has its code already, so only an actor can fill the new folder.
    monkeypatch.setenv("SHARDSMITH_CACHE_DIR", str(tmp_path / "code"))
    run_on(texts, executor="ray", workers=1)
    assert ids(out) == framed(oracle, "gpt2", texts, GPT2_EOS)
    assert len(contents(tmp_path / "code")) == 1
