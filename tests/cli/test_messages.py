"""What a person sees: help, messages, progress, exit codes."""

import os
import pty
import re
import signal
import subprocess
import sys
import termios
import time
from contextlib import suppress

import numpy as np
import pytest

import shardsmith
from shardsmith.cli.parser import parse
from shardsmith.commands import COMMANDS
from shardsmith.config.options import options_of
from tests.support import COMMAND, GPT2, MATERIAL, ROOT, cli, cli_json, contents, documents, ids, write


@pytest.fixture
def source(tmp_path):
    return write(tmp_path / "in.parquet", ["a b c", None])


@pytest.fixture(scope="module")
def slow_corpus(tmp_path_factory):
    return write(tmp_path_factory.mktemp("slow") / "in.parquet", documents(40_000), group_rows=1000)


def test_help_loads_no_heavy_library():
    done = subprocess.run(
        [sys.executable, "-X", "importtime", *COMMAND[1:], "run", "--help"], capture_output=True, text=True
    )
    assert "--pad-to N" in done.stdout
    imported = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    assert "msgspec" in imported
    assert not imported & {"numpy", "pyarrow", "ray", "tokenizers", "fsspec", "huggingface_hub"}


def test_a_local_run_does_not_import_ray_and_the_api_prints_nothing(source, out):
    program = "import sys, shardsmith; shardsmith.run(*sys.argv[1:]); assert 'ray' not in sys.modules"
    done = subprocess.run([sys.executable, "-c", program, source, out, GPT2], capture_output=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, b"", b"")


def test_the_summary_goes_to_stderr(source, out):
    done = cli("run", source, "-o", out, "-t", GPT2)
    assert (done.returncode, done.stdout) == (0, "")
    for phrase in "50256, from config.json", "1 of 2 rows", "1 empty", "tokens/s":
        assert phrase in done.stderr
    assert "repair" not in done.stderr
    assert not set(done.stderr) & set("\r\x1b")


def test_json_has_the_promised_keys(source, out):
    expected = {"rows": 2, "kept": 1, "rejected": 1, "tokens": 4, "shards_written": 1, "shards_skipped": 0}
    expected |= {"rejects": {"empty": 1}, "repairs": {"eos_appended": 1}}
    assert expected.items() <= cli_json(source, "-o", out, "-t", GPT2).items()


@pytest.mark.slow
def test_a_terminal_gets_a_bar(slow_corpus, out):
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (24, 100))
    with subprocess.Popen([*COMMAND, "run", slow_corpus, "-o", out, "-t", MATERIAL / "t5"], stderr=theirs):
        os.close(theirs)
        screen = b""
        with suppress(OSError):
            while data := os.read(ours, 4096):
                screen += data
    os.close(ours)
    assert screen.count(b"\rTokenizing") > 1
    assert b"% |" in screen


def test_file_names_do_not_steer_the_terminal(tmp_path, out):
    (tmp_path / "in").mkdir()
    (tmp_path / "in/\x1b[2Jbad.csv").write_text("a,b")
    stderr = cli("run", tmp_path / "in", "-o", out, "-t", GPT2).stderr
    assert "\\x1b[2Jbad.csv" in stderr
    assert "\x1b" not in stderr


@pytest.mark.slow
def test_a_dry_run_estimates_and_writes_nothing(slow_corpus, out):
    plan = cli_json(slow_corpus, "-o", out, "-t", GPT2, "--dry-run")["estimate"]
    assert not out.exists()
    result = shardsmith.run(slow_corpus, out, GPT2)
    assert plan["rows"] == 40_000
    assert plan["tokens"] == pytest.approx(result.tokens, rel=0.1)
    assert plan["shard_bytes"] == pytest.approx(sum(map(len, contents(out / "shards").values())), rel=0.1)
    assert "0 unit(s)" in cli("run", slow_corpus, "-o", out, "-t", GPT2, "--dry-run").stderr


def test_a_dry_run_shows_the_rejects_to_come(source, out):
    assert cli_json(source, "-o", out, "-t", GPT2, "--dry-run")["estimate"]["rejects"] == {"empty": 1}


def test_the_api_takes_a_path_iterator_and_numpy_numbers(source, out):
    shardsmith.run(source.parent.glob("*.parquet"), out, GPT2, max_length=np.int64(3))
    assert ids(out) == [[64, 275, 269], [50256]]


def test_flags_win_over_the_config(source, out, tmp_path):
    config = f"\ufeffinputs: {source}\r\noutput: {out}\r\ntokenizer: {GPT2}\r\npad_to: 9\r\nmax_reject_share: 5e-2\r\n"
    (tmp_path / "c.yaml").write_text(config)
    cli_json("--config", tmp_path / "c.yaml", "--pad-to", 5)
    assert ids(out) == [[64, 275, 269, 50256, 50256]]


def test_the_padding_example(source, out):
    cli_json(source, "-o", out, "--config", ROOT / "configs/padded.yaml")
    assert ids(out) == [[66, 270, 260, 0] + [1] * 2044]


def assert_one_message(done, code, message):
    assert done.returncode == code
    [line] = done.stderr.splitlines()
    assert line.startswith("shardsmith: error: ")
    assert message in line


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--max-lenght", "5"], "Did you mean '--max-length'?"),
        (["--workers", "0"], "'workers' is not valid: Expected `int` >= 1"),
        (["--pad-to", "2k"], "'pad_to' is '2k'. Give a plain number"),
        ([""], "'inputs' is not valid"),
        (["-o", "s3:/bucket/out"], "A URL starts with s3://"),
        (["-t", "cl100k_base"], "Did you mean tiktoken:cl100k_base?"),
        (["--executor", "spark"], "Use one of auto, local, ray"),
        (["--pad-to", "4", "--max-length", "8"], "cannot be padded to 4"),
        (["-t", "./no/such/folder"], "There is no tokenizer at"),
        (["-t", ROOT / "configs"], "has no tokenizer.json"),
        (["-t", "tiktoken:cl100k"], "Did you mean 'cl100k_base'?"),
        (["--config", "missing.yaml"], "Cannot read the config file"),
        (["no-such-input"], "no-such-input does not exist"),
        (["nosuchscheme://a/b"], "Cannot open nosuchscheme://a/b"),
        (["--output-storage-options", "key=a", "secret=b"], "secret=... is not an input"),
        (["nosuchscheme://key:top/secret@a/b"], "Cannot open nosuchscheme://a/b"),
        (["s3://key:top/secret@a/b"], "An S3 URL cannot hold credentials."),
        (["-t", "tiktoken:p50k_base", "--eos", "the"], "cannot be EOS"),
        (["-o", ROOT / "README.md"], "is a file"),
        (["--executor", "ray", "--ray-address", "ray://127.0.0.1:9"], "must be HOST:PORT"),
    ],
)
def test_a_bad_call_gets_one_message(source, out, flags, message):
    assert_one_message(cli("run", source, "-o", out, "-t", GPT2, *flags), 2, message)
    assert not out.exists()


def test_a_missing_setting_is_named_also_as_json(source):
    assert "Give -o OUTPUT" in cli_json(source, "-t", GPT2, code=2)["error"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("max_lenght: 5", "Did you mean 'max_length'?"),
        ("pad_to: 4\npad_to: 8", "line 2: 'pad_to' is repeated"),
        ("pad_to: 4\nformat:\xa0megatron\nworkers: 1", "line 2: a no-break space follows the colon"),
        ("eos: [SEP]", "put a token in quotes"),
        ("input_storage_options:\n  secret: hunter2: x", "line 2: mapping values are not allowed"),
        ("output_storage_options: {key: '${NOT_SET}'}", "'NOT_SET', which is not set"),
        ("eos: !!python/object/apply:os.getcwd []", "could not determine a constructor"),
        ("eos: 2027-13-45", "Put text in quotes"),
        ("allow_special: &loop [*loop]", "'allow_special' is not valid"),
        ("- a list", "does not hold settings"),
    ],
)
def test_a_bad_config_gets_one_message(source, out, tmp_path, text, message):
    (tmp_path / "c.yaml").write_text(text)
    done = cli("run", source, "-o", out, "-t", GPT2, "--config", tmp_path / "c.yaml")
    assert_one_message(done, 2, message)
    assert "hunter2" not in done.stderr


def test_the_manual_lists_every_setting():
    manual = "".join(page.read_text() for page in ROOT.glob("docs/**/*.md"))
    names = {name for command in COMMANDS.values() for name in options_of(command.config)}
    names -= {"inputs", "output", "tokenizer"}
    assert [name for name in names if not re.search(f"`(--)?{name.replace('_', '[-_]')}[` ]", manual)] == []


def test_a_mistyped_python_option_suggests_the_nearest(source, out):
    with pytest.raises(shardsmith.ConfigError, match="Did you mean 'pad_to'"):
        shardsmith.run(source, out, GPT2, padto=4)


def test_an_unknown_hub_id_is_the_calls_fault_and_a_dead_hub_is_not(source, out, tmp_path, hub_without_models):
    for endpoint, code, message in (hub_without_models, 2, "does not have it"), ("http://127.0.0.1:9", 3, "Try again"):
        env = os.environ | {"HF_ENDPOINT": endpoint, "HF_HOME": str(tmp_path / "hf")}
        assert_one_message(cli("run", source, "-o", out, "-t", "nobody/nothing", env=env), code, message)


@pytest.mark.slow
@pytest.mark.parametrize(("number", "code"), [(signal.SIGINT, 130), (signal.SIGTERM, 143), (signal.SIGKILL, -9)])
def test_an_interrupted_run_resumes_to_the_same_bytes(slow_corpus, out, tmp_path, number, code):
    options = ["-t", MATERIAL / "t5", "--max-unknown-share", "1", "--shard-bytes", "400000"]
    with subprocess.Popen([*COMMAND, "run", slow_corpus, "-o", out, *options], stderr=subprocess.PIPE) as process:
        while process.poll() is None and not list(out.glob("records/*.json")):
            time.sleep(0.005)
        process.send_signal(number)
        assert b"Traceback" not in process.stderr.read()
    assert process.returncode == code
    assert not (out / "manifest.json").exists()
    assert cli_json(slow_corpus, "-o", out, *options)["shards_skipped"] > 0
    cli_json(slow_corpus, "-o", tmp_path / "calm", *options)
    assert contents(out) == contents(tmp_path / "calm")


@pytest.mark.parametrize(
    "call",
    [
        "run --allow-special a corpus",
        "run --keep-columns a corpus",
        "pack --exclude drops.parquet tokens",
        "decontaminate --against evals tokens",
        "report --by language tokens",
    ],
)
def test_a_flag_that_takes_the_inputs_for_its_values_is_named(call):
    with pytest.raises(shardsmith.ConfigError, match=f"No input is left, as {call.split()[1]} takes every word"):
        parse(call.split())


def test_a_percentage_is_told_from_a_share(out):
    with pytest.raises(shardsmith.ConfigError, match=r"'similarity' is 80, which is too high\. Write 5% as 0\.05"):
        shardsmith.dedup("tokens", out, similarity=80)


@pytest.mark.parametrize(("command", "name"), [(shardsmith.pack, "exclude"), (shardsmith.decontaminate, "against")])
def test_a_flag_does_not_undo_the_takedowns_or_benchmarks_of_a_config_file(command, name, tmp_path, out):
    config = tmp_path / "job.yaml"
    config.write_text(f"{name}: [old.txt, both.txt]")
    with pytest.raises(
        shardsmith.ConfigError, match=r"would replace the config file's list, which also has old\.txt\."
    ):
        command(tmp_path / "absent", out, config=config, **{name: ["both.txt", "new.txt"]})
    with pytest.raises(shardsmith.ShardsmithError, match="absent"):
        command(tmp_path / "absent", out, config=config, **{name: ["both.txt", "new.txt", "old.txt"]})
