"""Outputs that the release wrote stay usable: every command opens them, and finished work is not done again."""

import hashlib
import json
import re
import shutil
import subprocess
import sys

import pyarrow as pa
import pytest

import shardsmith
from shardsmith.dataset import shard_reader
from shardsmith.formats import parquet
from shardsmith.packing import compatibility
from shardsmith.shuffle import partitioning
from tests.support import ROOT, cli, contents, ids, manifest, rejects, shard_paths, write, write_rows
from tests.support.golden import ANSWERS, CONVERSATIONS, CONVERTED, REPAIRED, TEXTS, documents_of
from tests.support.packing import pieces

# The command, inputs, tokenizer and options of each output that `run` or `repair` continues.
CONTINUED = {
    "parquet": ("run", "inputs/text", "tiny", {}),
    "megatron": ("run", "inputs/text", "tiny", {"format": "megatron"}),
    "datatrove": ("run", "inputs/text", "tiny", {"format": "datatrove"}),
    "olmo": ("run", "inputs/text", "tiny", {"format": "olmo"}),
    "llmc": ("run", "inputs/text", "tiny", {"format": "llmc"}),
    "split": ("run", "inputs/text", "tiny", {"max_length": 16}),
    "padded": ("run", "inputs/text", "tiny", {"pad_to": 32}),
    "chat": ("run", "inputs/chat", "tiny", {}),
    "migrated": ("run", "inputs/text", "grown", {}),
    "repaired": ("repair", "inputs/ids", "tiny", {}),
    "converted": ("repair", "outputs/parquet", "tiny", {"format": "megatron"}),
}
PACKS = {
    "shuffled": (["megatron"], {"seed": 1, "shard_tokens": 80, "val_fraction": 0.3}),
    "packed": (["parquet", "chat"], {"seq_len": 32, "shard_tokens": 100, "val_fraction": 0.3}),
    "concatenated": (["olmo"], {"seq_len": 32, "shard_tokens": 120, "strategy": "concatenate"}),
}
DOCUMENTS = dict.fromkeys([*CONTINUED, *PACKS], TEXTS) | {
    "chat": CONVERSATIONS,
    "repaired": REPAIRED,
    "converted": CONVERTED,
    "packed": TEXTS | CONVERSATIONS,
}


def continue_output(golden, name, like=None):
    command, inputs, tokenizer, options = CONTINUED[like or name]
    call = getattr(shardsmith, command)
    return call(golden / inputs, golden / "outputs" / name, golden / "tokenizers" / tokenizer, **options)


def pack_again(golden, name):
    inputs, options = PACKS[name]
    return shardsmith.pack([golden / "outputs" / each for each in inputs], golden / "outputs" / name, **options)


def work_of(output):
    """Return the bytes and time of each shard and record. A file that is written again gets a new time."""
    paths = [path for folder in ("shards", "records") for path in (output / folder).rglob("*") if path.is_file()]
    return {path: (path.read_bytes(), path.stat().st_mtime) for path in paths}


def lose_shard(output, place=0):
    shard = manifest(output)["shards"][place]
    (output / shard["path"]).unlink()


def leave_unfinished(output):
    """Remove what a `pack` that was killed before its last shard would not have written."""
    last = manifest(output)["shards"][-1]
    for file in last, *last["side_files"]:
        (output / file["path"]).unlink()
    max(output.glob("records/*")).unlink()
    for name in "manifest.json", "records.json":
        (output / name).unlink()


def test_every_stored_output_is_tested_and_has_its_literal_ids(golden):
    assert {path.name for path in (golden / "outputs").iterdir()} == {*DOCUMENTS, "unfinished"}
    assert ids(golden / "outputs/parquet")[4] == [0, 78, 107, 114, 114, 117, 1]
    assert ids(golden / "outputs/migrated")[4] == [0, 78, 107, 268, 117, 1]
    assert documents_of(golden / "outputs/chat", column="labels") == ANSWERS


@pytest.mark.slow
@pytest.mark.parametrize("name", DOCUMENTS)
def test_a_stored_output_is_verified_shown_and_reported(golden, tmp_path, name):
    output, expected = golden / "outputs" / name, DOCUMENTS[name]
    before = contents(output)
    assert documents_of(output) == expected
    assert shardsmith.verify(output, deep=True).documents == len(expected)
    for (source, row), text in expected.items():
        [shown] = shardsmith.show(output, source=[source], row=row).documents
        assert "".join(stretch.text for stretch in shown.stretches) == text
    report = shardsmith.report(output, tmp_path / "report.html")
    assert (report.verdict, report.counts.kept) == ("complete", len(expected))
    assert contents(output) == before


def test_stored_rejects_are_shown_by_the_command(golden):
    done = cli("show", golden / "outputs/megatron", "--rejects", "--json")
    found = {
        each["name"]: [reject["row"] for reject in each["examples"]] for each in json.loads(done.stdout)["rejects"]
    }
    assert found == {"empty": [2], "invalid_json": [3]}


@pytest.mark.parametrize("name", CONTINUED)
def test_a_stored_output_is_packed(golden, out, name):
    shardsmith.pack(golden / "outputs" / name, out, seq_len=24, format="parquet")
    assert documents_of(out) == DOCUMENTS[name]
    assert documents_of(out, column="labels") == (ANSWERS if name == "chat" else DOCUMENTS[name])
    assert shardsmith.verify(out, deep=True).ok


@pytest.mark.parametrize("name", [name for name in CONTINUED if name != "migrated"])
def test_a_stored_output_is_migrated(golden, out, name):
    command, inputs, _, _ = CONTINUED[name]
    options = {"source": [str(golden / inputs)]} if command == "run" else {}
    result = shardsmith.migrate(golden / "outputs" / name, out, golden / "tokenizers/grown", **options)
    assert (result.verdict, result.changed_sources, result.missing_sources) == ("partial", [], [])
    assert list(documents_of(out).values()) == list(DOCUMENTS[name].values())
    # The new tokenizer has one more token, `ll`.
    merged = sum(piece["input_ids"].count(268) for piece in pieces(out))
    assert merged == {"chat": 1, "repaired": 0}.get(name, 3)
    assert shardsmith.verify(out, deep=True).ok


def test_a_stored_migration_is_migrated_back_without_its_source(golden, out):
    shardsmith.migrate(golden / "outputs/migrated", out, golden / "tokenizers/tiny")
    assert ids(out) == ids(golden / "outputs/parquet")


@pytest.mark.parametrize("name", PACKS)
def test_a_stored_pack_gets_a_verdict(golden, name):
    verdicts = [shardsmith.migrate(golden / "outputs" / name, tokenizer=golden / "tokenizers/tiny").verdict]
    verdicts.append(shardsmith.migrate(golden / "outputs" / name, tokenizer=golden / "tokenizers/grown").verdict)
    assert verdicts == ["identical", "partial"]


@pytest.mark.parametrize("name", CONTINUED)
def test_a_rerun_does_no_finished_work_again(golden, name):
    output = golden / "outputs" / name
    before = work_of(output)
    result = continue_output(golden, name)
    assert (result.complete, result.shards_written, result.kept) == (True, 0, len(DOCUMENTS[name]))
    assert work_of(output) == before
    assert shardsmith.verify(output).ok


@pytest.mark.parametrize("name", [name for name in CONTINUED if name != "converted"])
def test_a_rerun_adds_only_a_new_input(golden, name):
    output, new = golden / "outputs" / name, golden / CONTINUED[name][1] / "z.parquet"
    text = "<s>New</s>"
    if name == "chat":
        new = new.with_suffix(".jsonl")
        turns = [{"role": "user", "content": "New?"}, {"role": "assistant", "content": "New."}]
        new.write_text(json.dumps({"messages": turns}))
        text = "<s><|user|>New?</s><|assistant|>New.</s>"
    elif name == "repaired":
        write_rows(new, [[0, 84, 107, 125, 1]])
    else:
        write(new, ["New"])
    before = work_of(output)
    assert continue_output(golden, name).shards_written == 1
    assert work_of(output).items() >= before.items()
    assert documents_of(output) == DOCUMENTS[name] | {(new.name, 0): text}
    assert shardsmith.verify(output, deep=True).ok


def test_an_unfinished_run_is_finished(golden):
    output = golden / "outputs/unfinished"
    before = work_of(output)
    with pytest.raises(shardsmith.DataError) as caught:
        shardsmith.verify(output)
    assert [finding.kind for finding in caught.value.result.findings] == ["incomplete"]
    result = continue_output(golden, "unfinished", like="parquet")
    assert (result.shards_skipped, result.shards_written) == (1, 1)
    assert work_of(output).items() >= before.items()
    assert documents_of(output) == TEXTS
    assert [(each["row"], each["reason"]) for each in rejects(output)] == [(2, "empty"), (3, "invalid_json")]
    assert shardsmith.verify(output, deep=True).ok


@pytest.mark.slow
def test_new_recipe_fields_with_defaults_change_nothing(golden, tmp_path):
    """A copy of the package gets a new field in the recipe and in each of its parts."""
    package = shutil.copytree(ROOT / "pipeline/shardsmith", tmp_path / "later/shardsmith")
    source = (package / "core/recipe.py").read_text()
    header = r"\(msgspec.Struct, frozen=True, kw_only=True.*\):\n"
    source, count = re.subn(header, r"\g<0>    added_later: int = 7\n", source)
    assert count >= 4
    (package / "core/recipe.py").write_text(source)
    script = """if True:
        import shardsmith, shardsmith.core.recipe
        assert "added_later" in shardsmith.core.recipe.Recipe.__struct_fields__
        results = [
            shardsmith.run("inputs/text", "outputs/parquet", "tokenizers/tiny"),
            shardsmith.run("inputs/chat", "outputs/chat", "tokenizers/tiny"),
            shardsmith.repair("inputs/ids", "outputs/repaired", "tokenizers/tiny"),
            shardsmith.pack("outputs/megatron", "outputs/shuffled", seed=1, shard_tokens=80, val_fraction=0.3),
        ]
        print([result.shards_written for result in results])
        shardsmith.migrate("outputs/olmo", "new", "tokenizers/grown", source=["inputs/text"])
        print([shardsmith.verify(f"outputs/{name}").ok for name in ("parquet", "chat", "repaired", "shuffled")])
    """
    program = f"import sys; sys.path.insert(0, {str(package.parent)!r})\n{script}"
    done = subprocess.run([sys.executable, "-c", program], cwd=golden, capture_output=True, text=True)
    assert done.stdout.splitlines() == ["[0, 0, 0, 0]", "[True, True, True, True]"], done.stderr
    assert documents_of(golden / "new") == TEXTS


@pytest.mark.parametrize("name", PACKS)
@pytest.mark.parametrize("damage", [lose_shard, leave_unfinished])
def test_a_stored_pack_is_refilled_with_the_stored_bytes(golden, name, damage):
    output = golden / "outputs" / name
    listed, rows, files = manifest(output), pieces(output), contents(output, "shards/**/*")
    damage(output)
    if listed["recipe"]["packing"]["shuffle_version"] != partitioning.SHUFFLE_VERSION:
        with pytest.raises(shardsmith.ConfigError, match="shuffle"):
            pack_again(golden, name)
        return
    assert pack_again(golden, name).shards_written == 1
    assert [row | {"shard": None} for row in pieces(output)] == [row | {"shard": None} for row in rows]
    if listed["recipe"]["format"] == "parquet":
        # The stored shards have another encoding of the ids, so the one that was written again has other bytes.
        refilled = contents(output, "shards/**/*")
        assert (len(refilled), len(refilled.items() - files.items())) == (len(files), 1)
    elif listed["libraries"]["pyarrow"] == pa.__version__:
        # The provenance file names the version of pyarrow that wrote it.
        assert contents(output, "shards/**/*") == files
    assert shardsmith.verify(output, deep=True).ok


@pytest.mark.parametrize("name", PACKS)
@pytest.mark.parametrize("damage", [lose_shard, leave_unfinished])
def test_a_pack_of_another_shuffle_is_never_refilled(golden, monkeypatch, name, damage):
    output = golden / "outputs" / name
    damage(output)
    before = contents(output)
    monkeypatch.setattr(compatibility, "SHUFFLE_VERSION", partitioning.SHUFFLE_VERSION + 1)
    with pytest.raises(shardsmith.ConfigError, match=r"another version of the shuffle.*new output folder"):
        pack_again(golden, name)
    assert contents(output) == before


def test_a_pack_of_another_shuffle_that_has_no_shard_is_redone_whole(golden, monkeypatch):
    output = golden / "outputs/packed"
    leave_unfinished(output)
    shutil.rmtree(output / "shards")
    monkeypatch.setattr(compatibility, "SHUFFLE_VERSION", partitioning.SHUFFLE_VERSION + 1)
    result = pack_again(golden, "packed")
    assert (result.shards_written, result.shards_skipped) == (3, 0)
    assert documents_of(output) == TEXTS | CONVERSATIONS


# For each version of the shuffle: the sizes that decide where a document lands, and a digest of the order that the
# next test gets. Those of version 1 are the release's. Never change an entry: raise SHUFFLE_VERSION, and add one.
SHUFFLES = {
    1: ((1 << 24, 256, 1 << 20, 1 << 20), ["f83a8e9e1fd79bd4", "ea1d46d814616a2d", "d0eb30fcab05fac8"]),
}


def test_the_shuffle_does_not_change_without_a_new_version(golden, tmp_path, monkeypatch):
    """The stored packs are too small for several windows, spills or rounds, so this test shrinks the sizes."""
    sizes, digests = SHUFFLES[partitioning.SHUFFLE_VERSION]
    assert sizes == (
        partitioning.WINDOW_TOKENS,
        partitioning._MOST_PARTITIONS,
        shard_reader.BLOCK_TOKENS,
        parquet.GROUP_TOKENS,
    )
    for file, count in ("a", 400), ("b", 30), ("c", 30):
        write(tmp_path / f"in/{file}.parquet", [f"{file}{row} " + "x" * (row * 37 % 61) for row in range(count)])
    shardsmith.run(tmp_path / "in", tmp_path / "tokens", golden / "tokenizers/tiny", format="megatron", shard_bytes=1)
    monkeypatch.setattr(partitioning, "WINDOW_TOKENS", 2000)
    monkeypatch.setattr(partitioning, "_MOST_PARTITIONS", 3)
    monkeypatch.setattr(shard_reader, "BLOCK_TOKENS", 700)
    monkeypatch.setattr(shard_reader.ShardReader.__init__, "__defaults__", (700,))
    found = []
    for number, options in enumerate([{}, {"seq_len": 48}, {"seq_len": 48, "strategy": "concatenate"}]):
        packed = tmp_path / f"packed-{number}"
        options |= {"format": "parquet", "seed": 5, "shard_tokens": 5000, "val_fraction": 0.2}
        shardsmith.pack(tmp_path / "tokens", packed, **options)
        shards = [str(path.relative_to(packed)) for path in shard_paths(packed)]
        order = [
            (shards.index(each["shard"]), each["source"], each["row"], each["input_ids"]) for each in pieces(packed)
        ]
        found.append(hashlib.sha256(json.dumps(order).encode()).hexdigest()[:16])
    assert found == digests
