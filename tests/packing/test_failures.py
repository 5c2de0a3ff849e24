"""`pack` with bad input, crashes, Ray and S3; and what the other commands make of a packed output."""

import json
import shutil
import signal
import subprocess
import time

import pytest

import shardsmith
from shardsmith import ConfigError, DataError, StorageError
from shardsmith.packing import reduce_stage
from tests.support import (
    COMMAND,
    GPT2,
    MATERIAL,
    cli,
    contents,
    edited,
    faults,
    ids,
    kinds,
    manifest,
    prose,
    shard_paths,
    write,
)
from tests.support.chat import CHATML, SMOL, talk, write_chat
from tests.support.packing import forge, stored_rows

OPTIONS = {"seq_len": 48, "val_fraction": 0.1, "shard_tokens": 4000, "seed": 3}
FLAGS = [f"--{name.replace('_', '-')}={value}" for name, value in OPTIONS.items()]


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return write(tmp_path_factory.mktemp("source") / "in.parquet", prose(400), group_rows=50)


@pytest.fixture(scope="module")
def tokens(source):
    shardsmith.run(source, source.parent / "tokens", GPT2, shard_bytes=10_000)
    return source.parent / "tokens"


@pytest.fixture(scope="module")
def packed(tokens):
    shardsmith.pack(tokens, tokens.parent / "packed", workers=1, **OPTIONS)
    return tokens.parent / "packed"


@pytest.fixture(scope="module")
def chat(tmp_path_factory):
    folder = tmp_path_factory.mktemp("chat")
    shardsmith.run(write_chat(folder / "in.jsonl", [talk("Hi", "Hello")]), folder / "tokens", SMOL)
    return folder / "tokens"


def refused(error, words, inputs, out, **options):
    with pytest.raises(error, match=words):
        shardsmith.pack(inputs, out, **options)
    assert not out.exists()


@pytest.mark.ray
def test_the_bytes_are_the_same_at_any_worker_count_and_on_ray(tokens, packed, tmp_path):
    shardsmith.pack(tokens, tmp_path / "threads", workers=5, **OPTIONS)
    done = cli("pack", tokens, "-o", tmp_path / "ray", "--executor", "ray", "--workers", 2, *FLAGS, "--json")
    assert json.loads(done.stdout)["executor"] == "ray", done.stderr
    assert contents(tmp_path / "threads") == contents(tmp_path / "ray") == contents(packed)


def test_s3_to_s3_gives_the_bytes_of_a_local_run(s3, tokens, packed):
    bucket = s3.bucket()
    s3.fs.put(str(tokens), f"{bucket}/tokens", recursive=True)
    access = {"endpoint_url": s3.endpoint, "secret": "test-secret-key", "key": "test-access-key"}
    options = OPTIONS | {"input_storage_options": access, "output_storage_options": access}
    shardsmith.pack(f"s3://{bucket}/tokens", f"s3://{bucket}/out", **options)
    stored = {path.removeprefix(f"{bucket}/out/"): s3.fs.cat_file(path) for path in s3.fs.find(f"{bucket}/out")}
    assert b"test-secret-key" not in stored.pop("manifest.json")
    assert stored == {path: data for path, data in contents(packed).items() if path != "manifest.json"}
    assert shardsmith.verify(f"s3://{bucket}/out", input_storage_options=access).documents == 400
    assert shardsmith.pack(f"s3://{bucket}/tokens", f"s3://{bucket}/out", **options).shards_written == 0


@pytest.mark.slow
def test_a_killed_run_is_finished_by_the_next(tokens, tmp_path, out):
    arguments = ["pack", tokens, "--seq-len", "48", "--shard-tokens", "300", "--workers", "1", "-o"]
    with subprocess.Popen([*COMMAND, *arguments, out], stderr=subprocess.DEVNULL) as process:
        while not list(out.glob("records/*.json")) and process.poll() is None:
            time.sleep(0.002)
        process.send_signal(signal.SIGKILL)
    assert list(out.glob(".shardsmith-*"))
    assert kinds(out) == ["incomplete"]
    result = json.loads(cli(*arguments, out, "--json").stdout)
    assert result["shards_written"] > 0 < result["shards_skipped"]
    shardsmith.pack(tokens, tmp_path / "calm", seq_len=48, shard_tokens=300)
    assert contents(out) == contents(tmp_path / "calm")


def test_a_rerun_writes_only_what_is_missing(tokens, packed, out):
    shutil.copytree(packed, out)
    times = {path: path.stat().st_mtime_ns for path in out.rglob("*")}
    assert shardsmith.pack(tokens, out, **OPTIONS).shards_written == 0
    assert times == {path: path.stat().st_mtime_ns for path in out.rglob("*")}
    (out / "manifest.json").unlink()
    assert shardsmith.pack(tokens, out, **OPTIONS).shards_written == 0
    shard_paths(out)[-1].unlink()
    assert shardsmith.pack(tokens, out, **OPTIONS).shards_written == 1
    assert contents(out) == contents(packed)


def test_two_packings_never_mix(source, tokens, packed, tmp_path, out):
    shutil.copytree(packed, out)
    (out / "manifest.json").unlink()
    before = contents(out)
    shardsmith.run(write(tmp_path / "more.parquet", ["more"]), tmp_path / "more", GPT2)
    with pytest.raises(ConfigError, match="seed was 3 and is now 4"):
        shardsmith.pack(tokens, out, **OPTIONS | {"seed": 4})
    with pytest.raises(ConfigError, match="the inputs have changed"):
        shardsmith.pack([tokens, tmp_path / "more"], out, **OPTIONS)
    with pytest.raises(ConfigError, match="the command was 'pack' and is now 'run'"):
        shardsmith.run(source, out, GPT2)
    with pytest.raises(ConfigError, match="the command was 'run' and is now 'pack'"):
        shardsmith.pack(tokens, tmp_path / "more")
    assert contents(out) == before


def test_a_changed_scratch_file_is_never_packed(tokens, packed, out, monkeypatch):
    process = reduce_stage.ReduceTask.process

    def after_damage(*arguments):
        for path in out.glob(".shardsmith-*"):
            path.write_bytes(bytes(2) + path.read_bytes()[2:])
        return process(*arguments)

    with monkeypatch.context() as patch, pytest.raises(StorageError, match="was removed or changed"):
        patch.setattr(reduce_stage.ReduceTask, "process", after_damage)
        shardsmith.pack(tokens, out, workers=1, **OPTIONS)
    assert not list(out.glob(".shardsmith-*"))
    shardsmith.pack(tokens, out, **OPTIONS)
    assert contents(out) == contents(packed)


@pytest.mark.slow
def test_inputs_that_do_not_go_together_are_refused(source, tokens, chat, tmp_path, out):
    done = cli("pack", tokens, chat, "-o", out)
    assert (done.returncode, out.exists()) == (2, False)
    assert "were made with different tokenizers" in done.stderr
    shardsmith.run(source, tmp_path / "bos", GPT2, bos="<|endoftext|>")
    refused(ConfigError, "different BOS ids, None and 50256", [tokens, tmp_path / "bos"], out)
    shardsmith.run(source, tmp_path / "pad", SMOL, pad="<|endoftext|>")
    refused(ConfigError, "different PAD ids, 2 and 0. Choose one", [chat, tmp_path / "pad"], out, seq_len=8)
    shardsmith.run(chat.parent / "in.jsonl", tmp_path / "template", SMOL, chat_template=CHATML)
    refused(ConfigError, "different chat templates", [chat, tmp_path / "template"], out)
    shardsmith.run(source, tmp_path / "allowing", SMOL, allow_special=["<file_sep>"])
    refused(ConfigError, "takes '<file_sep>' in a text for a special token", [chat, tmp_path / "allowing"], out)
    refused(ConfigError, "is given twice", [tokens, tokens / "../tokens"], out)
    refused(ConfigError, "must lie outside", tokens, tokens / "packed")
    refused(ConfigError, "is not an output of shardsmith", source, out)
    refused(ConfigError, "is not an output of shardsmith", tmp_path / "nothing", out)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        *(({"format": name, "seq_len": 8}, "cuts its own windows") for name in ("megatron", "datatrove", "llmc")),
        ({"format": "megatron"}, "holds no loss mask"),
        ({"format": "olmo"}, "finds documents by EOS"),
        ({"strategy": "concatenate"}, "Without `seq_len`"),
        ({"pad": "<|im_end|>"}, "Without `seq_len`"),
        ({"seq_len": 8, "pad": "<nothing>"}, "<nothing>"),
        ({"seq_len": 8, "strategy": "first-fit"}, "Use one of best-fit, concatenate"),
        ({"val_fraction": 1}, "val_fraction"),
    ],
)
def test_settings_that_would_harm_are_refused(chat, out, options, words):
    refused(ConfigError, words, chat, out, **options)


def test_a_split_that_leaves_nothing_to_train_on_is_refused(chat, out):
    refused(DataError, "Every document is held out", chat, out, val_fraction=0.999999)


@pytest.mark.parametrize(
    ("pattern", "change", "words"),
    [
        ("manifest.json", None, "no run has completed it"),
        ("manifest.json", lambda data: data.replace(b'"kept": 400', b'"kept": 401'), "manifest is damaged"),
        ("shards/*", None, "is missing or has another size"),
        ("shards/*", lambda data: data[:99] + bytes([data[99] ^ 1]) + data[100:], "does not have the checksum"),
        ("tokenizer/tokenizer.json", lambda data: data[:-9], "holds no tokenizer that loads"),
    ],
)
def test_a_damaged_input_writes_nothing(tokens, tmp_path, out, pattern, change, words):
    path = max(shutil.copytree(tokens, tmp_path / "in").glob(pattern))
    path.write_bytes(change(path.read_bytes())) if change else path.unlink()
    refused(DataError, words, tmp_path / "in", out)


@pytest.mark.slow
def test_other_commands_point_back_to_the_unpacked_output(tokens, packed, tmp_path, out):
    for command in (
        lambda: shardsmith.pack(packed, out),
        lambda: shardsmith.repair(packed, out, GPT2),
        lambda: shardsmith.migrate(packed, out, MATERIAL / "smollm"),
    ):
        with pytest.raises(ConfigError, match=f"is packed.* packed from: {tokens}"):
            command()
    assert not out.exists()
    assert shardsmith.migrate(packed, tokenizer=GPT2).verdict == "identical"
    fewer = edited("gpt2", tmp_path / "fewer", edit=lambda spec: spec["model"]["merges"].pop())
    assert shardsmith.migrate(packed, tokenizer=fewer).verdict == "partial"
    [finding] = faults(packed, fewer)
    assert (finding.kind, "packed from" in finding.remedy) == ("tokenizer_changed", True)


def setting(name, at, value, chosen=lambda row: 0 in row["attention_mask"]):
    def edit(rows):
        row = next(filter(chosen, rows))
        for column in name.split():
            row[column][at] = value

    return edit


def closed(row):
    return row["ends_document"][-1] and 0 not in row["attention_mask"]


@pytest.mark.parametrize(
    ("edit", "kind"),
    [
        (setting("labels", -1, 50256), "padding_trained"),
        (setting("input_ids", -1, 0), "wrong_pad_token"),
        (setting("attention_mask", -1, 1), "wrong_padding"),
        (setting("seq_lengths", 0, 48), "bad_pieces"),
        (setting("labels", 0, 7), "labels_mismatch"),
        (setting("input_ids labels", -1, 13, closed), "missing_eos"),
        (setting("labels", -1, -100, closed), "eos_masked"),
        (setting("input_ids labels", 5, 60000, lambda row: row["seq_lengths"] == [48]), "id_out_of_range"),
        (setting("input_ids labels", 5, 50256, lambda row: row["seq_lengths"] == [48]), "special_token_inside"),
        (lambda rows: rows.append(rows[0]), "bad_pieces"),
        (lambda rows: rows.remove(next(row for row in rows if row["ends_document"] == [False])), "bad_pieces"),
        (lambda rows: rows.remove(next(row for row in rows if any(row["piece"]))), "bad_pieces"),
        (lambda rows: [rows[0][name].pop() for name in ("input_ids", "labels", "attention_mask")], "wrong_length"),
    ],
)
def test_verify_finds_a_wrong_row_behind_a_right_checksum(tokens, out, edit, kind):
    shardsmith.pack(tokens, out, seq_len=48)
    forge(out, edit)
    [finding] = faults(out)
    assert (finding.kind, finding.shard) == (kind, stored_rows(out)[0]["shard"])


def test_verify_finds_shards_on_the_wrong_side(packed, out):
    shutil.copytree(packed, out)
    shutil.copy(shard_paths(out)[-1], out / "shards/train")
    assert kinds(out) == ["stray_shard"]
    listed = manifest(out)
    listed["shards"][-1]["split"] = "train"
    (out / "manifest.json").write_text(json.dumps(listed, indent=1))
    assert kinds(out) == ["stray_shard", "bad_manifest", "wrong_split"]


@pytest.mark.parametrize("strategy", ["best-fit", "concatenate"])
@pytest.mark.parametrize("format", ["parquet", "olmo"])
def test_packed_shards_without_their_manifest_gain_and_lose_no_eos(tokens, tmp_path, out, format, strategy):
    options = {"seq_len": 16, "strategy": strategy}
    shardsmith.pack(tokens, tmp_path / "packed", format=format, **options)
    shardsmith.pack(tokens, tmp_path / "twin", **options)
    stored = [row["input_ids"][: sum(row["attention_mask"])] for row in stored_rows(tmp_path / "twin")]
    assert shardsmith.verify(tmp_path / "packed/shards", GPT2).tokens == sum(map(len, stored))
    assert shardsmith.repair(tmp_path / "packed/shards", out, GPT2).repairs.keys() <= {"padding_stripped"}
    assert ids(out) == stored
