"""The options as a Python caller meets them: in signatures, in errors and in the log."""

import inspect
import logging
import pydoc
import re

import numpy as np
import pytest

import shardsmith
from tests.support import GPT2, cli, write

FUNCTIONS = ["run", "repair", "verify", "doctor", "migrate", "pack", "show", "report"]


@pytest.mark.parametrize("name", FUNCTIONS)
def test_every_flag_is_a_real_keyword(name):
    function = getattr(shardsmith, name)
    parameters = inspect.signature(function).parameters
    flags = set(re.findall(r"^  (?:-\w \S+, |-\w, )?--([a-z-]+)", cli(name, "--help").stdout, re.MULTILINE))
    keywords = {flag.replace("-", "_") for flag in flags - {"help", "json", "no-bos", "no-windows"}}
    assert "config" in keywords
    assert keywords <= parameters.keys()
    assert not [each for each in parameters.values() if each.kind in (each.VAR_KEYWORD, each.VAR_POSITIONAL)]
    assert "--" not in pydoc.plain(pydoc.render_doc(function))


def test_the_signature_has_the_order_and_the_defaults_of_the_manual():
    parameters = inspect.signature(shardsmith.run).parameters
    positional = [name for name, each in parameters.items() if each.kind is each.POSITIONAL_OR_KEYWORD]
    assert positional == ["inputs", "output", "tokenizer"]
    assert (parameters["max_reject_rows"].default, parameters["format"].default) == (100, "parquet")
    assert list(inspect.signature(shardsmith.migrate).parameters)[:3] == ["path", "output", "tokenizer"]


def test_help_lists_the_common_options_first():
    text = cli("run", "--help").stdout
    common, others = re.split(r"\n\n(?=\w)", text.partition("common options:\n")[2], maxsplit=1)
    assert all(flag in common for flag in ("--output", "--tokenizer", "--format", "--max-length"))
    assert "--chat-date" in others.partition("conversations:\n")[2].partition("\n\n")[0]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"prune": True, "keep_missing": True}, "removed (prune=True) or kept (keep_missing=True). Drop one."),
        ({"pad_to": 8, "format": "megatron"}, "Drop `pad_to`, or use format='parquet'."),
        ({"pad_to": 4, "max_length": 8}, "Lower `max_length`, or leave it out to split at `pad_to`."),
        ({"text_column": "--prune"}, "it has no column '--prune', only 'text'. Correct `text_column`."),
        ({"output": None}, "Give output=OUTPUT, or put it in the config file."),
    ],
)
def test_an_error_names_keywords(options, message, tmp_path, out):
    with pytest.raises(shardsmith.ConfigError) as caught:
        shardsmith.run(write(tmp_path / "in.parquet", ["a"]), tokenizer=GPT2, **{"output": out} | options)
    assert message in str(caught.value)


@pytest.mark.parametrize("collect", [set, np.array, lambda paths: dict.fromkeys(paths).keys()])
def test_inputs_may_be_any_collection_and_numbers_may_be_numpys(tmp_path, out, collect):
    paths = [tmp_path / f"{number}.parquet" for number in range(6)]
    for path in paths:
        write(path, [path.name])
    shardsmith.run(collect(paths), out, GPT2, max_reject_share=np.float32(0.5), prune=np.False_, workers=np.int8(1))
    assert [item["source"] for item in shardsmith.open_dataset(out)] == [path.name for path in paths]


def test_files_are_no_dataset(tmp_path, out):
    with pytest.raises(shardsmith.ConfigError, match="Give files as `inputs`"):
        shardsmith.run(dataset=tmp_path, output=out, tokenizer=GPT2)


def test_show_takes_the_config_of_a_migration(tmp_path, out):
    write(tmp_path / "in/a.parquet", ["one"])
    shardsmith.run(tmp_path / "in", out, GPT2)
    (job := tmp_path / "job.yaml").write_text(f"inputs: old\noutput: {out}\nsource: {tmp_path / 'in'}")
    assert [document.source for document in shardsmith.show(config=job).documents] == ["a.parquet"]


def test_a_run_logs_its_stages_and_prints_nothing(run_on, caplog, capfd):
    with caplog.at_level(logging.DEBUG, "shardsmith"):
        run_on(["a b c"])
    assert {record.name.partition(".")[0] for record in caplog.records} == {"shardsmith"}
    [start] = [record for record in caplog.records if getattr(record, "event", None) == "start"]
    assert start.fields["stage"] == "tokenizing"
    assert capfd.readouterr() == ("", "")
