import json

import pytest

import shardsmith
from tests.support import MATERIAL, added_token, cli, edited


def found(tokenizer, **options):
    return {finding.kind: finding for finding in shardsmith.doctor(tokenizer, **options).findings}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "sizes", "kinds"),
    [
        ("gpt2", (50257, 50257, 50257, 50257, 50304, 16), "bos_is_eos pad_is_eos"),
        ("neox", (50254, 50277, 50277, 50304, 50304, 16), "bos_is_eos"),
        ("llama3", (128000, 128256, 128256, None, 128256, 32), "turn_end_differs wide_ids"),
        ("t5", (32100, 32100, 32100, 32128, 32128, 16), "changes_text"),
        ("smollm-instruct", (49152,) * 5 + (16,), "bos_not_added drops_bytes eos_ends_turn pad_is_eos"),
        ("tiktoken:cl100k_base", (100256, 100261, 100277, None, 100352, 32), "gaps pad_is_eos wide_ids"),
    ],
)
def test_real_tokenizers_fit_on_one_screen(name, sizes, kinds):
    done = cli("doctor", name if ":" in name else MATERIAL / name, "--json")
    result = json.loads(done.stdout)
    keys = "base_vocabulary", "with_added_tokens", "vocabulary_size", "embedding_rows", "suggested_rows", "id_bits"
    assert (done.returncode, tuple(result[key] for key in keys)) == (0, sizes)
    assert sorted(finding["kind"] for finding in result["findings"]) == kinds.split()
    assert all(finding["fact"] and finding["risk"] and finding["fix"] for finding in result["findings"])
    lines = done.stderr.splitlines()
    assert (len(lines) <= 24, max(map(len, lines[1:])) <= 120) == (True, True)


def test_the_bytes_that_smollm_drops(oracle):
    dropped = shardsmith.doctor(MATERIAL / "smollm").dropped_bytes
    texts = [f"a{chr(byte)}b" for byte in range(128)]
    decoded = oracle("smollm", texts)["decoded"]
    assert [byte for byte in dropped if byte < 128] == [byte for byte in range(128) if decoded[byte] == "ab"]
    assert dropped[:6] == [0x04, 0x06, 0x13, 0x14, 0x16, 0x1D]


def test_files_that_disagree(tmp_path):
    folder = edited("smollm-instruct", tmp_path / "a", "config.json", eos_token_id=0)
    assert "'<|endoftext|>' (config.json)" in found(folder)["files_disagree"].fact
    edited("smollm-instruct", folder, "config.json", eos_token_id=[0, 2])
    assert "files_disagree" not in found(folder)
    edited("smollm-instruct", folder, "tokenizer_config.json", pad_token="[PAD]", add_bos_token=True)
    assert {"token_missing", "files_disagree"} <= found(folder).keys()


def test_what_stops_a_run_is_explained_and_an_option_settles_it(tmp_path):
    folder = edited("smollm-instruct", tmp_path / "a", "special_tokens_map.json", eos_token="<|endoftext|>")
    done = cli("doctor", folder)
    assert done.returncode == 1
    assert "EOS        not settled" in done.stdout
    assert "The EOS token is ambiguous" in done.stdout
    assert shardsmith.doctor(folder, eos="<|endoftext|>").ok


def test_saved_settings_and_odd_added_tokens(tmp_path):
    truncation = {"direction": "Right", "max_length": 16, "strategy": "LongestFirst", "stride": 0}
    extra = [added_token("<a>", 50257), added_token("<a>", 50258), added_token("", 50259)]
    folder = edited("gpt2", tmp_path / "a", edit=lambda spec: spec["added_tokens"].extend(extra), truncation=truncation)
    findings = found(folder)
    assert findings["saved_truncation"].fact == "tokenizer.json has saved truncation at 16 tokens."
    assert "'<a>'" in findings["repeated_special_token"].fact
    assert "empty_special_token" in findings
    assert "50,304 is the next multiple of 128" in findings["embedding_too_small"].fix


def test_another_models_config(tmp_path):
    (tmp_path / "config.json").write_text('{"vocab_size": 50304, "eos_token_id": 2, "pad_token_id": 0}')
    result = shardsmith.doctor(MATERIAL / "gpt2", model_config=tmp_path)
    errors = [finding.kind for finding in result.findings if finding.severity == "error"]
    assert (result.ok, result.embedding_rows, errors) == (False, 50304, ["model_eos_differs", "model_pad_differs"])


@pytest.mark.slow
def test_a_token_cannot_steer_the_terminal(tmp_path):
    folder = edited("gpt2", tmp_path / "a", "tokenizer_config.json", pad_token="\x1b[2J")
    assert "\x1b" not in cli("doctor", folder).stdout
    assert cli("doctor", tmp_path / "nothing").returncode == 2
