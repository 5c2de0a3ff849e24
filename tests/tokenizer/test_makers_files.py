"""Meta's ranks, Mistral's tekken.json and vocab.json with merges.txt, and how a tokenizer's files are found."""

import base64
import codecs
import json
import shutil

import pytest
import yaml

import shardsmith
from shardsmith.tokenizer.files import fetching
from tests.support import GPT2, GPT2_EOS, LLAMA3, MATERIAL, contents, ids, manifest, prose, write
from tests.support.makers import HARD_TEXTS, LIKE_LLAMA, MISTRAL, RAW, beside, sentencepiece_ids, trained

HELLO = {"gpt2": [15496, GPT2_EOS], "mistral": [1, 22557, 2], "llama3": [128000, 9906, 128001]}
GPT2_PATTERN = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


@pytest.mark.parametrize(
    ("library", "file", "pad"),
    [
        ("llama3", "llama3/tokenizer.model", 128004),
        ("llama4", "llama4/tokenizer.model", 200018),
        ("tekken", "tekken/tekken.json", 11),
    ],
)
def test_ids_and_special_tokens_are_those_of_the_makers_library(run_on, makers, out, library, file, pad):
    result = run_on(HARD_TEXTS, (RAW / file).parent)
    assert ids(out) == makers(library, RAW / file, HARD_TEXTS)
    stored = json.loads((out / "tokenizer/tiktoken.json").read_text())
    assert stored["special_tokens"] == makers(library, RAW / file, None)
    assert (manifest(out)["special_tokens"]["pad"]["id"], result.notes) == (pad, [])


def test_a_vocabulary_with_merges_gives_transformers_ids_and_is_the_same_tokenizer_as_its_json(
    run_on, makers, tmp_path, out
):
    run_on(HARD_TEXTS, RAW / "gpt2")
    assert ids(out) == makers("gpt2", RAW / "gpt2/vocab.json", HARD_TEXTS)
    assert shardsmith.verify(out, deep=True).ok
    assert shardsmith.run(tmp_path / "in.parquet", out, GPT2).shards_skipped == 1


@pytest.mark.parametrize(
    ("name", "bos"),
    [
        ("mistral", None),
        ("mistral-v3", None),
        ("mistral-v3", False),
        ("t5", None),
        ("tekken", None),
        ("like Gemma", False),
    ],
)
def test_transformers_loads_the_frozen_tokenizer_and_gives_the_ids_of_the_shards(
    run_on, makers, tmp_path, out, name, bos
):
    symbols = {"add_dummy_prefix": False, "user_defined_symbols": ["▁▁▁", "\n\n", "camel"]}
    tokenizer = trained(tmp_path / "model", **LIKE_LLAMA, **symbols) if name == "like Gemma" else RAW / name
    # transformers turns the spelling of a special token into its id.
    texts = [text for text in HARD_TEXTS if "<" not in text and "[" not in text and text != "▁"]
    run_on(texts, tokenizer, bos=bos, max_unknown_share=1)
    if name == "t5":
        texts = [text for text, row in zip(texts, ids(out), strict=True) if 2 not in row]
    expected = [row[:-1] for row in ids(out) if 2 not in row[:-1]]
    assert makers("auto", out / "tokenizer", texts) == expected
    assert (out / "tokenizer/tokenizer.json").exists() == (name not in ("mistral-v3", "t5"))


def test_metas_file_migrates_to_the_hubs_without_encoding_and_keeps_its_choice_of_bos(run_on, tmp_path, out):
    run_on(["Hello"], RAW / "llama3/tokenizer.model", bos=False)
    assert shardsmith.verify(out, deep=True).ok
    assert shardsmith.migrate(out, tmp_path / "new", LLAMA3, bos=True).verdict == "remap"
    assert (ids(out), ids(tmp_path / "new")) == ([HELLO["llama3"][1:]], [HELLO["llama3"]])


def test_metas_file_may_have_other_line_endings_and_a_config_may_rename_its_tokens(run_on, tmp_path, out):
    config = {"added_tokens_decoder": {"128005": {"content": "<|reserved_special_token_2|>", "special": True}}}
    folder = beside("llama3", tmp_path / "model", tokenizer_config=config)
    data = (folder / "tokenizer.model").read_bytes()
    (folder / "tokenizer.model").write_bytes(codecs.BOM_UTF8 + data.replace(b"\n", b"\r\n"))
    run_on(["Hello<|reserved_special_token_2|>"], folder, allow_special=["<|reserved_special_token_2|>"])
    assert ids(out) == [[128000, 9906, 128005, 128001]]


@pytest.mark.parametrize("name", ["tokenizer.model", "qwen.tiktoken"])
def test_unknown_ranks_are_refused_with_a_config_that_works_once_it_has_the_pattern(run_on, tmp_path, out, name):
    folder = tmp_path / 'a "model": here'
    folder.mkdir()
    (folder / name).write_bytes(b"".join(b"%s %d\n" % (base64.b64encode(bytes([n])), n) for n in range(256)))
    with pytest.raises(shardsmith.ConfigError, match="not that of Llama 3 or Llama 4") as caught:
        run_on(["Hi"], folder)
    lines = str(caught.value).partition("\n")[2].replace("THE SPLIT PATTERN (pat_str)", GPT2_PATTERN)
    run_on(["Hi"], **yaml.safe_load(lines))
    assert ids(out) == [[72, 105, 256]]


def small_tekken(**changes):
    vocab = [{"rank": n, "token_bytes": base64.b64encode(bytes([n])).decode(), "token_str": None} for n in range(256)]
    vocab += [{"rank": 256, "token_bytes": "SGk=", "token_str": "Hi"}, {"rank": 257, "token_bytes": "SGkh"}]
    special = [{"rank": n, "token_str": text, "is_control": True} for n, text in enumerate(["<unk>", "</s>", "<s>"])]
    config = {"pattern": r"\S+|\s+", "default_vocab_size": 262, "default_num_special_tokens": 5, "version": "v13"}
    return json.dumps({"config": config, "vocab": vocab, "special_tokens": special} | changes).encode()


def test_a_tekken_file_of_any_name_has_its_own_special_tokens_pattern_and_size(run_on, tmp_path, out):
    (tmp_path / "ours.json").write_bytes(codecs.BOM_UTF8 + small_tekken())
    run_on(["Hi!"], tmp_path / "ours.json")
    assert ids(out) == [[2, 256 + 5, ord("!") + 5, 1]]
    assert shardsmith.verify(out, deep=True).ok


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (small_tekken()[:-100], "not a valid tekken.json"),
        (small_tekken(special_tokens=None), "must list its special tokens"),
        (small_tekken(vocab=[]), "does not start with 257 different tokens"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "Git LFS pointer"),
    ],
    ids=["cut", "no special tokens", "no vocabulary", "pointer"],
)
def test_a_damaged_tekken_file_is_refused(run_on, tmp_path, data, message):
    (tmp_path / "tekken.json").write_bytes(data)
    with pytest.raises(shardsmith.ConfigError, match=message):
        run_on(["a"], tmp_path / "tekken.json")


@pytest.mark.parametrize(
    ("vocab", "merges", "given"),
    [
        ("gpt2-vocab.json", "gpt2-merges.txt", "."),
        ("encoder.json", "vocab.bpe", "encoder.json"),
        ("vocab.json", "merges.txt", "merges.txt"),
    ],
)
def test_a_vocabulary_and_merges_are_found_by_their_usual_names_however_they_were_saved(
    run_on, tmp_path, out, vocab, merges, given
):
    (folder := tmp_path / "model").mkdir()
    (folder / vocab).write_bytes(codecs.BOM_UTF8 + (RAW / "gpt2/vocab.json").read_bytes())
    lines = (RAW / "gpt2/merges.txt").read_bytes().splitlines()
    (folder / merges).write_bytes(codecs.BOM_UTF8 + b"\r\n".join(lines[given == "." :]))
    run_on(["Hello", " t ##"], folder / given)
    assert ids(out) == [HELLO["gpt2"], [256, 22492, GPT2_EOS]]


def small_vocabulary(folder, merges, special, **configs):
    """Write a tokenizer with GPT-2's 256 bytes, then a token for each merge, and then the special tokens."""
    tokens = list(json.loads((RAW / "gpt2/vocab.json").read_text()))[:256]
    tokens += [*(merge.replace(" ", "") for merge in merges), *special]
    folder.mkdir()
    (folder / "merges.txt").write_text("\n".join(["#version: 0.2", *merges, ""]))
    return beside(None, folder, vocab={token: id for id, token in enumerate(tokens)}, **configs)


FAMILIES = {
    "Qwen 2": (["1 2", ". a"], ["<|endoftext|>"], {"tokenizer_class": "Qwen2Tokenizer"}, False),
    "RoBERTa": (["1 2"], ["<s>", "<pad>", "</s>", "<unk>", "<mask>"], {"tokenizer_class": "RobertaTokenizer"}, True),
    "OPT": (
        ["1 2"],
        ["</s>", "<|endoftext|>"],
        {"tokenizer_class": "GPT2Tokenizer", "bos_token": "</s>", "eos_token": "</s>", "add_bos_token": True},
        False,
    ),
    "a prefix": (["Ġ x"], ["<|endoftext|>"], {"tokenizer_class": "GPT2Tokenizer", "add_prefix_space": True}, False),
}


@pytest.mark.parametrize("family", FAMILIES)
def test_the_config_beside_a_vocabulary_chooses_its_split_rule_and_framing(run_on, makers, tmp_path, out, family):
    merges, special, config, adds_eos = FAMILIES[family]
    folder = small_vocabulary(tmp_path / "model", merges, special, tokenizer_config=config)
    texts = ["x.a 12", " cafe\u0301"]
    run_on(texts, folder)
    assert [row if adds_eos else row[:-1] for row in ids(out)] == makers("auto", folder, texts)


@pytest.mark.parametrize(
    ("merges", "special", "configs", "message"),
    [
        ([". a"], ["<|endoftext|>"], {}, "not made with GPT-2's split rule"),
        ([], ["<|endoftext|>"], {"tokenizer_config": {"tokenizer_class": "CLIPTokenizer"}}, "names 'CLIPTokenizer'"),
        ([], ["a</w>"], {}, "not a byte-level vocabulary"),
        (["a b c"], [], {}, "line 2: 'a b c' is not two tokens"),
        ([], ["Ġthe", "<|endoftext|>"], {}, "may have been cut short"),
        ([], ["</s>", "<|endoftext|>"], {}, "does not say which token ends a document"),
    ],
)
def test_a_vocabulary_whose_ids_would_be_a_guess_is_refused(run_on, tmp_path, merges, special, configs, message):
    with pytest.raises(shardsmith.ConfigError, match=message):
        run_on(["a"], small_vocabulary(tmp_path / "model", merges, special, **configs))


def test_a_vocabulary_without_merges_is_refused(run_on, tmp_path):
    shutil.copy(RAW / "gpt2/vocab.json", tmp_path)
    with pytest.raises(shardsmith.ConfigError, match=r"Put its merges\.txt beside it"):
        run_on(["a"], tmp_path / "vocab.json")


def test_a_tokenizer_json_comes_before_any_file_beside_it(run_on, tmp_path, out):
    folder = shutil.copytree(MATERIAL / "mistral", tmp_path / "model")
    for file in MISTRAL, *(RAW / "gpt2").iterdir():
        shutil.copy(file, folder)
    (folder / "tekken.json").write_bytes(small_tekken())
    run_on([" Hello"], folder)
    shardsmith.run(tmp_path / "in.parquet", tmp_path / "alone", MATERIAL / "mistral")
    assert ids(out) == [HELLO["mistral"]]
    assert contents(out / "tokenizer") == contents(tmp_path / "alone/tokenizer")
    shardsmith.run(tmp_path / "in.parquet", tmp_path / "named", folder / "tokenizer.model")
    assert ids(tmp_path / "named") == [[1, 28705, 22557, 2]]


def test_a_folder_with_two_tokenizers_is_refused(run_on, tmp_path):
    (beside("mistral", tmp_path / "model") / "tekken.json").write_bytes(small_tekken())
    with pytest.raises(shardsmith.ConfigError, match=r"more than one tokenizer: tokenizer\.model, tekken\.json"):
        run_on(["a"], tmp_path / "model")


@pytest.mark.parametrize("has_json", [True, False])
def test_a_repositorys_model_is_downloaded_only_if_it_has_no_tokenizer_json(
    run_on, tmp_path, out, monkeypatch, has_json
):
    published = beside("mistral", tmp_path / "published")
    if has_json:
        shutil.copy(MATERIAL / "mistral/tokenizer.json", published)

    def download(repo, revision, patterns):
        for file in {file for pattern in patterns for file in published.glob(pattern)}:
            shutil.copy(file, snapshot)
        return str(snapshot)

    (snapshot := tmp_path / "snapshot").mkdir()
    monkeypatch.setattr(fetching, "hub_snapshot", download)
    run_on([" Hello"], "lab/model@a:b", eos="</s>")
    assert ids(out) == [HELLO["mistral"] if has_json else [1, 28705, 22557, 2]]
    assert (snapshot / "tokenizer.model").exists() != has_json


@pytest.mark.parametrize("given", ["memory://makers/model", "memory://makers/model/tokenizer.model"])
def test_a_model_is_read_from_a_url(tmp_path, out, given):
    import fsspec

    fsspec.filesystem("memory").pipe_file("/makers/model/tokenizer.model", MISTRAL.read_bytes())
    shardsmith.run(write(tmp_path / "in.parquet", prose(3)), out, given)
    assert ids(out) == sentencepiece_ids(MISTRAL, prose(3))
