"""What a flag means when it is repeated, and what type its value has."""

import json

import pytest
import yaml

from shardsmith.cli.parser import parse
from tests.support import GPT2, cli, cli_json, contents, ids, write


@pytest.fixture
def source(tmp_path):
    return write(tmp_path / "in.parquet", ["a"], body=["b"])


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--text-column", "text", "--text-column=body"], "--text-column is given twice, as 'text' and as 'body'"),
        (["--system-column", "a", "--system-column", "b"], "--system-column is given twice"),
        (["--split", "train", "--split", "test"], "--split is given twice"),
        (["--config", "a.yaml", "--config", "b.yaml"], "--config is given twice"),
        (["--no-bos", "--bos", "<|endoftext|>"], "--bos and --no-bos contradict each other"),
        (["--chat-template-kwargs", "n=0", "--chat-template-kwargs", "n=false"], "gives n twice, as 0 and as False"),
    ],
)
def test_two_values_that_may_both_be_meant_are_refused(flags, message, source, out):
    assert message in cli_json(source, "-o", out, "-t", GPT2, *flags, code=2)["error"]
    assert not out.exists()


def test_the_last_way_to_execute_wins_and_a_repeated_value_is_harmless(source, out):
    first = "--executor", "ray", "--workers", 0, "--log-format", "json", "--max-reject-rows", 1, "--text-column", "body"
    last = (
        "--executor",
        "local",
        "--workers",
        1,
        "--log-format",
        "text",
        "--max-reject-rows",
        2,
        "--text-column",
        "body",
    )
    assert cli_json(source, "-o", out, "-t", GPT2, *first, *last)["executor"] == "local"
    assert ids(out) == [[65, 50256]]


def parsed(flag, text):
    return parse(["run", flag, f"name={text}"])[flag[2:].replace("-", "_")]["name"]


@pytest.mark.parametrize(
    "text",
    ["0", "-1", "0.5", "null", "~", "", "False", "no", "[1, a]", '{"a":[0]}', "'0'", '"a\\nb"', "high", "2024-07-26"],
)
def test_a_template_variable_has_the_value_that_it_has_in_yaml(text):
    assert repr(parsed("--chat-template-kwargs", text)) == repr(yaml.safe_load(f"name: {text}")["name"])


@pytest.mark.parametrize("text", ["Note: be brief", "We are #1", "[INST] hi", "a=b", "- item", "'tis", "[a]: b", "*"])
def test_prose_stays_as_it_was_typed(text):
    assert parsed("--chat-template-kwargs", text) == text


@pytest.mark.parametrize("text", ["000123", "123", "1e5", "null", "[x]"])
def test_a_storage_option_stays_text(text):
    assert parsed("--input-storage-options", text) == text


@pytest.mark.slow
def test_a_budget_of_0_is_false_in_a_template(tmp_path):
    source = tmp_path / "in.jsonl"
    messages = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
    source.write_text(json.dumps({"messages": messages}))
    template = (
        "{% if budget %}think{% endif %}{% for m in messages %}{{ m.role }}\n{{ m.content }}<|endoftext|>{% endfor %}"
        "{% if add_generation_prompt %}assistant\n{% endif %}"
    )
    (tmp_path / "job.yaml").write_text("chat_template_kwargs: {budget: 0}")
    for name, how in ("flag", ["--chat-template-kwargs", "budget=0"]), ("yaml", ["--config", tmp_path / "job.yaml"]):
        done = cli("run", source, "-o", tmp_path / name, "-t", GPT2, "--chat-template", template, *how)
        assert done.returncode == 0, done.stderr
    assert ids(tmp_path / "flag") == [[7220, 198, 64, 50256, 562, 10167, 198, 65, 50256]]
    assert contents(tmp_path / "flag") == contents(tmp_path / "yaml")
