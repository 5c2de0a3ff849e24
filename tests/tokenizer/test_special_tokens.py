"""Where BOS, EOS and pad come from, and where tokenizers come from."""

import shutil

import pytest
from tokenizers import Tokenizer

import shardsmith
from tests.support import GPT2, GPT2_EOS, MATERIAL, cli_json, contents, edited, ids, write


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "bos", "eos", "eos_origin", "pad"),
    [
        ("gpt2", None, 50256, "config.json", 50256),
        ("smollm", None, 0, "tokenizer_config.json", 0),
        ("smollm-instruct", None, 2, "tokenizer_config.json", 2),
        ("neox", None, 0, "tokenizer_config.json", 1),
        ("llama3", 128000, 128001, "tokenizer_config.json", 128004),
        ("mistral", 1, 2, "tokenizer_config.json", 2),
        ("deepseek", None, 1, "tokenizer_config.json", 2),
        ("t5", None, 1, "tokenizer_config.json", 0),
        ("xlm-r", 0, 2, "config.json", 1),
        ("bert", 101, 102, "the post-processor", 0),
    ],
)
def test_real_tokenizers(run_on, name, bos, eos, eos_origin, pad):
    special = run_on(["a"], name, dry_run=True).special_tokens
    assert (special.bos and special.bos.id, special.eos.id, special.pad.id) == (bos, eos, pad)
    assert special.eos.origin == eos_origin


@pytest.mark.parametrize("declared", ["<|end_of_text|>", "<|begin_of_text|>"])
def test_a_declared_pad_that_is_bos_or_eos_is_replaced(run_on, out, tmp_path, oracle, declared):
    result = run_on(["a"], edited("llama3", tmp_path / "t", "tokenizer_config.json", pad_token=declared), pad_to=4)
    assert ids(out) == [[128000, 64, 128001, 128004]]
    assert f"in place of '{declared}'" in result.special_tokens.pad.origin
    assert oracle(out / "tokenizer", ["a"]) == {"ids": [[64]], "decoded": ["a"], "eos": 128001, "pad": 128004}


def test_a_default_pad_id_of_zero_is_not_believed(run_on, tmp_path):
    assert (
        run_on(["a"], edited("gpt2", tmp_path / "t", "config.json", pad_token_id=0)).special_tokens.pad.id == GPT2_EOS
    )


def test_options_win(run_on, out):
    result = run_on(["a"], "smollm-instruct", bos="<|im_start|>", eos="<|endoftext|>", pad="<reponame>", pad_to=4)
    assert ids(out) == [[1, 81, 0, 4]]
    assert result.special_tokens.eos.origin == "--eos"


@pytest.mark.parametrize(
    ("name", "bos", "expected"),
    [
        ("llama3", "false", [64, 128001]),
        ("gpt2", "true", [50256, 64, 50256]),
        ("tiktoken:cl100k_base", "<|endofprompt|>", [100276, 64, 100257]),
    ],
)
def test_bos_can_be_turned_off_and_on_and_the_frozen_tokenizer_follows(tmp_path, out, oracle, name, bos, expected):
    source = write(tmp_path / "in.parquet", ["a"])
    cli_json(source, "-o", out, "-t", name if ":" in name else MATERIAL / name, "--bos", bos)
    assert ids(out) == [expected]
    assert oracle(out / "tokenizer", ["a"], add_special_tokens=True)["ids"] == [expected[:-1]]
    frozen = contents(out / "tokenizer")
    assert shardsmith.run(source, out, out / "tokenizer").shards_skipped == 1
    assert contents(out / "tokenizer") == frozen


def test_a_tokenizer_saved_in_the_newer_format_is_frozen_with_its_bos(run_on, out, tmp_path):
    Tokenizer.from_file(GPT2 / "tokenizer.json").save(tmp_path / "new.json")
    run_on(["a"], tmp_path / "new.json", bos="<|endoftext|>", eos="<|endoftext|>")
    assert Tokenizer.from_file(out / "tokenizer/tokenizer.json").compile().encode("a").ids == [50256, 64]


def test_an_unknown_eos_is_never_assumed(run_on, out, tmp_path):
    alone = shutil.copy(GPT2 / "tokenizer.json", tmp_path / "mine.json")
    with pytest.raises(shardsmith.ConfigError, match=r"Choose one with `eos`: '<\|endoftext\|>'"):
        run_on(["a"], alone)
    run_on(["a"], alone, eos="<|endoftext|>")
    assert ids(out) == [[64, GPT2_EOS]]


def test_files_that_disagree_on_eos_stop_the_run(run_on, tmp_path):
    folder = edited("smollm", tmp_path / "t", "special_tokens_map.json", eos_token="<|im_end|>")
    with pytest.raises(shardsmith.ConfigError, match=r"ambiguous.*tokenizer_config.json.*im_end.*special_tokens_map"):
        run_on(["a"], folder)


def test_a_list_of_eos_ids_is_ambiguous(run_on, tmp_path):
    with pytest.raises(shardsmith.ConfigError, match=r"ambiguous: '</s>'.*'<mask>'"):
        run_on(["a"], edited("xlm-r", tmp_path / "t", "config.json", eos_token_id=[2, 250001]))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"pad": "[PAD]"}, "not in the vocabulary"),
        ({"eos": "<|endoftxt|>"}, r"Did you mean '<\|endoftext\|>'"),
        ({"bos": "none"}, "ordinary text, and cannot be BOS"),
        ({"eos": "."}, "cannot be EOS"),
        ({"allow_special": ["<filename>"]}, "not a special token"),
    ],
)
def test_a_bad_token_is_refused_before_any_work(run_on, out, options, message):
    with pytest.raises(shardsmith.ConfigError, match=message):
        run_on(["a"], **options)
    assert not out.exists()


def test_a_hub_id_a_revision_a_folder_and_a_file_are_one_tokenizer(tmp_path, run_on, out):
    run_on(["Hello"])
    assert ids(out) == [[15496, GPT2_EOS]]
    for name in "openai-community/gpt2", "openai-community/gpt2@main", MATERIAL / "gpt2/tokenizer.json":
        assert shardsmith.run(tmp_path / "in.parquet", out, name).shards_skipped == 1


@pytest.mark.parametrize("content", ["", "{}", "[1]", '{"model": {"type": "BPE"}}', "<html>"])
def test_a_broken_tokenizer_file_is_named(run_on, tmp_path, content):
    (tmp_path / "tokenizer.json").write_text(content)
    with pytest.raises(shardsmith.ConfigError, match=r"Cannot load the tokenizer .*tokenizer.json"):
        run_on(["a"], tmp_path / "tokenizer.json")
