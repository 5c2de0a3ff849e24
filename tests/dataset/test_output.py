"""What an output holds, and how reruns treat it."""

import json
import os
import shutil

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xxhash

import shardsmith
from shardsmith.build import text_pipeline
from tests.support import GPT2, GPT2_EOS, MATERIAL, cli, contents, documents, edited, ids, manifest, rows, write


@pytest.fixture
def corpus(tmp_path):
    for number in range(3):
        write(tmp_path / f"in/part-{number}.parquet", [*documents(50, seed=number), None], group_rows=10)
    return tmp_path / "in"


def load_dataset(out):
    return datasets.load_dataset(str(out), split="train", cache_dir=str(out.parent / "cache"))


def test_the_manifest_describes_the_files(corpus, out):
    result = shardsmith.run(corpus, out, GPT2, shard_bytes=5000)
    listed = manifest(out)
    assert listed["format_version"] == 1
    assert listed["libraries"]["tokenizers"].startswith("1.")
    assert [listed["counts"][key] for key in ("rows", "kept", "rejected")] == [153, 150, 3]
    assert len(listed["shards"]) == result.shards_written > 3
    assert {shard["path"] for shard in listed["shards"]} == set(contents(out, "shards/*"))
    for shard in listed["shards"]:
        table = pq.read_table(out / shard["path"])
        assert table.schema.names == ["input_ids", "source", "row", "exact"]
        assert table.schema.field("input_ids").type == pa.list_(pa.int32())
        assert (shard["documents"], shard["tokens"]) == (len(table), sum(map(len, table["input_ids"].to_pylist())))
        assert shard["checksum"] == f"xxh3-128:{xxhash.xxh3_128_hexdigest((out / shard['path']).read_bytes())}"
    in_order = [(f"part-{number}.parquet", row) for number in range(3) for row in range(50)]
    assert [(row["source"], row["row"]) for row in rows(out)] == in_order
    assert not list(out.rglob(".*"))


def test_a_record_holds_a_length_histogram(run_on, out):
    run_on(["a", "a b", "a b c", "a b c d e f g h"])
    [record] = out.glob("records/*")
    assert json.loads(record.read_text())["length_histogram"] == [0, 2, 1, 1]


@pytest.mark.parametrize("options", [{}, {"pad_to": 8, "dtype": "uint16"}])
def test_datasets_loads_the_shards_alone_and_in_order(tmp_path, out, options):
    write(tmp_path / "z/test.parquet", ["a", None])
    write(tmp_path / "y/train.parquet", ["b"], id=[5])
    shardsmith.run([tmp_path / "z", tmp_path / "y"], out, GPT2, split="all", **options)
    loaded = load_dataset(out)
    assert [row[:2] for row in loaded["input_ids"]] == [[64, GPT2_EOS], [65, GPT2_EOS]]
    assert list(loaded["id"]) == [None, "5"]


def test_bytes_do_not_depend_on_the_workers_or_the_place(corpus, tmp_path):
    shardsmith.run(corpus, tmp_path / "one", GPT2, workers=1, shard_bytes=5000)
    shardsmith.run(corpus.rename(tmp_path / "moved"), tmp_path / "five", GPT2, workers=5, shard_bytes=5000)
    assert contents(tmp_path / "one", "*/*") == contents(tmp_path / "five", "*/*")
    assert manifest(tmp_path / "one")["shards"] == manifest(tmp_path / "five")["shards"]


def test_a_rerun_skips_everything_and_changes_nothing(corpus, out, tmp_path):
    first = shardsmith.run(corpus, out, GPT2)
    times = {path: path.stat().st_mtime_ns for path in out.rglob("*")}
    again = shardsmith.run(corpus.rename(tmp_path / "moved"), out, out / "tokenizer", workers=3, text_column="text")
    assert (again.shards_written, again.shards_skipped, again.tokens) == (0, 1, first.tokens)
    assert {path for path in times if path.is_file() and path.stat().st_mtime_ns != times[path]} <= {
        out / "manifest.json"
    }


def test_added_and_changed_inputs_give_the_output_of_a_fresh_run(corpus, out, tmp_path):
    shardsmith.run(corpus, out, GPT2, shard_bytes=1)
    (out / "shards/notes.txt").write_text("mine")
    write(corpus / "part-1.parquet", ["changed"])
    write(corpus / "added.parquet", ["new"])
    result = shardsmith.run(corpus, out, GPT2)
    assert (result.shards_written, result.shards_skipped) == (2, 10)
    assert result.notes == ["Changed inputs, whose shards are replaced: part-1.parquet"]
    shardsmith.run(corpus, tmp_path / "fresh", GPT2, shard_bytes=1)
    assert contents(out) == contents(tmp_path / "fresh") | {"shards/notes.txt": b"mine"}


@pytest.mark.parametrize("folder", ["shards", "rejects", "records"])
@pytest.mark.parametrize("damage", [lambda path: path.unlink(), lambda path: path.write_bytes(b"")])
def test_a_rerun_restores_a_lost_file(corpus, out, folder, damage):
    shardsmith.run(corpus, out, GPT2, shard_bytes=5000)
    before = contents(out)
    damage(min((out / folder).iterdir()))
    assert shardsmith.run(corpus, out, GPT2, shard_bytes=5000).shards_written == 1
    assert contents(out) == before


def test_a_vanished_input_stops_the_run_until_it_is_pruned(corpus, out):
    shardsmith.run(corpus, out, GPT2)
    before = contents(out)
    (corpus / "part-0.parquet").rename(corpus / "renamed.parquet")
    with pytest.raises(shardsmith.ConfigError, match=r"no longer among the inputs: part-0\.parquet.*prune=True"):
        shardsmith.run(corpus, out, GPT2)
    assert contents(out) == before
    assert shardsmith.run(corpus, out, GPT2, prune=True, dry_run=True).notes[0].endswith("removed: part-0.parquet")
    assert shardsmith.run(corpus, out, GPT2, prune=True).kept == 150
    assert set(contents(out, "shards/*")) == {shard["path"] for shard in manifest(out)["shards"]}


def test_the_manifest_guards_shards_whose_records_are_lost(corpus, out):
    shardsmith.run(corpus, out, GPT2)
    shutil.rmtree(out / "records")
    with pytest.raises(shardsmith.ConfigError, match="no longer among the inputs"):
        shardsmith.run(corpus / "part-0.parquet", out, GPT2)


def test_another_corpus_with_the_same_names_does_not_replace_the_first(tmp_path, out):
    first, second = (write(tmp_path / name / "part-0", [text]).parent for name, text in [("a", "a"), ("b", "b")])
    shardsmith.run(first, out, GPT2)
    for inputs in [second], [second, first]:
        with pytest.raises(shardsmith.ConfigError, match="shards of other files named part-0"):
            shardsmith.run(inputs, out, GPT2)
    assert shardsmith.run([first, second], out, GPT2).shards_skipped == 1


def test_reordered_inputs_that_look_alike_are_not_mistaken_for_each_other(tmp_path, out):
    paths = [write(tmp_path / text / "part-0", [text]) for text in "ab"]
    for path in paths:
        os.utime(path, (1, 1))
    shardsmith.run(paths[0], out, GPT2)
    shardsmith.run(paths[::-1], out, GPT2, prune=True)
    assert ids(out) == [[65, GPT2_EOS], [64, GPT2_EOS]]


def test_a_second_run_on_a_local_output_is_turned_away(corpus, out, monkeypatch):
    screen, outcomes = text_pipeline.validate_text, []

    def meanwhile(*arguments, **keywords):
        outcomes.append(cli("run", corpus / "part-0.parquet", "-o", out, "-t", GPT2))
        return screen(*arguments, **keywords)

    monkeypatch.setattr(text_pipeline, "validate_text", meanwhile)
    assert shardsmith.run(corpus / "part-0.parquet", out, GPT2).complete
    assert outcomes[0].returncode == 3
    assert "Another run is writing" in outcomes[0].stderr


def test_a_rerun_restores_a_damaged_tokenizer(corpus, out):
    shardsmith.run(corpus, out, GPT2)
    before = contents(out)
    (out / "tokenizer/tokenizer.json").write_text("x")
    shardsmith.run(corpus, out, GPT2)
    assert contents(out) == before


def test_a_file_that_changes_while_it_is_read_gets_no_record(corpus, out, monkeypatch):
    screen = text_pipeline.validate_text

    def touching(*arguments, **keywords):
        (corpus / "part-1.parquet").touch()
        return screen(*arguments, **keywords)

    monkeypatch.setattr(text_pipeline, "validate_text", touching)
    with pytest.raises(shardsmith.DataError, match=r"part-1\.parquet: it changed while it was read"):
        shardsmith.run(corpus, out, GPT2, shard_bytes=1)
    assert not list(out.glob("records/part-1*"))


@pytest.mark.parametrize(
    ("options", "difference"),
    [
        ({"max_length": 64}, "max_length was None and is now 64"),
        ({"bos": "<|endoftext|>"}, "bos_id was None and is now 50256"),
        ({"tokenizer": MATERIAL / "neox"}, "the tokenizer's vocabulary differs"),
        ({"tokenizer": "tiktoken:p50k_base"}, "library was tokenizers 1 and is now tiktoken 0"),
    ],
)
def test_another_recipe_is_refused_with_the_difference(corpus, out, options, difference):
    shardsmith.run(corpus, out, GPT2)
    (out / "manifest.json").unlink()
    before = contents(out)
    with pytest.raises(shardsmith.ConfigError, match=difference):
        shardsmith.run(corpus, out, **{"tokenizer": GPT2} | options)
    assert contents(out) == before


def test_a_tokenizer_is_known_by_its_behaviour_not_its_name_or_layout(corpus, out, tmp_path):
    folder = shutil.copytree(GPT2, tmp_path / "t")
    shardsmith.run(corpus, out, folder)
    edited("gpt2", folder, edit=lambda t: t["model"].update(vocab=dict(reversed(t["model"]["vocab"].items()))))
    assert shardsmith.run(corpus, out, folder).shards_skipped == 1
    edited("gpt2", folder, edit=lambda t: t["pre_tokenizer"].update(use_regex=False))
    with pytest.raises(shardsmith.ConfigError, match=r"recipe: the tokenizer's split rule differs\."):
        shardsmith.run(corpus, out, folder)


def test_a_folder_with_someone_elses_readme_is_refused(corpus, out):
    out.mkdir()
    (out / "README.md").write_text("mine")
    with pytest.raises(shardsmith.ConfigError, match=r"already holds README\.md"):
        shardsmith.run(corpus, out, GPT2)
    assert contents(out) == {"README.md": b"mine"}


def test_a_newer_format_is_refused(corpus, out):
    shardsmith.run(corpus, out, GPT2)
    (out / "shardsmith.json").write_text('{"format_version": 2}')
    with pytest.raises(shardsmith.ConfigError, match="Upgrade shardsmith"):
        shardsmith.run(corpus, out, GPT2)


def test_keeping_nothing_is_a_failure(run_on, out):
    with pytest.raises(shardsmith.DataError, match="No document was kept: 2 empty") as caught:
        run_on([None, " "])
    assert caught.value.result.rejected == 2
    assert not (out / "manifest.json").exists()


def bad_rows(good, bad, empty=0):
    return [b"a"] * good + [b"\xff"] * bad + [None] * empty


@pytest.mark.parametrize("counts", [(40, 100, 500), (1919, 101)])
def test_rejects_must_pass_both_limits_to_fail_a_run(run_on, counts):
    assert run_on(bad_rows(*counts)).complete


def test_too_many_rejects_fail_until_they_are_accepted(tmp_path, out):
    write(tmp_path / "in/bad.parquet", bad_rows(1918, 101))
    write(tmp_path / "in/good.parquet", bad_rows(50_000, 0))
    for _ in range(2):
        with pytest.raises(shardsmith.DataError, match=r"in bad\.parquet: 101 of 2,019 rows"):
            shardsmith.run(tmp_path / "in", out, GPT2)
    with pytest.raises(FileNotFoundError, match="not-complete"):
        load_dataset(out)
    assert shardsmith.run(tmp_path / "in", out, GPT2, max_reject_share=0.1).shards_written == 0
    assert shardsmith.run(tmp_path / "in", out, GPT2).complete


def test_a_look_alike_file_does_not_inherit_accepted_rejects(tmp_path, out):
    for name, line in ("good", b'{"text": "a"}\n'), ("bad", b'{"text": "\xff"}\n'):
        (tmp_path / name).mkdir()
        (tmp_path / name / "x.jsonl").write_bytes(b'{"text": "a"}\n' + line * 200)
        os.utime(tmp_path / name / "x.jsonl", (1, 1))
    shardsmith.run(tmp_path / "good", out, GPT2)
    with pytest.raises(shardsmith.DataError, match="200 of 201 rows"):
        shardsmith.run(tmp_path / "bad", out, GPT2, prune=True)


def test_a_failed_incremental_run_leaves_the_last_output_valid(tmp_path, out):
    write(tmp_path / "in/old.parquet", bad_rows(50_000, 0))
    write(tmp_path / "in/edited.parquet", ["b"])
    shardsmith.run(tmp_path / "in", out, GPT2)
    before = ids(out)
    write(tmp_path / "in/edited.parquet", ["c"])
    for number in range(3):
        write(tmp_path / f"in/new-{number}.parquet", bad_rows(10, 50))
    for _ in range(2):
        with pytest.raises(shardsmith.DataError, match="in this run: 150 of 181 rows"):
            shardsmith.run(tmp_path / "in", out, GPT2)
    assert ids(out) == list(load_dataset(out)["input_ids"]) == before


def test_the_shards_of_a_missing_input_can_be_kept(tmp_path, out):
    first, _ = (write(tmp_path / f"in/{name}.parquet", [name]) for name in "ab")
    shardsmith.run(tmp_path / "in", out, GPT2, shard_bytes=1)
    first.unlink()
    write(tmp_path / "in/c.parquet", ["c"])
    with pytest.raises(shardsmith.ConfigError, match=r"prune=True.*keep_missing=True"):
        shardsmith.run(tmp_path / "in", out, GPT2)
    for written in 1, 0:
        result = shardsmith.run(tmp_path / "in", out, GPT2, keep_missing=True)
        assert (result.shards_written, result.notes) == (written, ["Missing inputs, whose shards are kept: a.parquet"])
    assert [row["input_ids"][0] for row in rows(out)] == [65, 66, 64]
    assert shardsmith.verify(out).documents == 3
    next(out.glob("shards/a-*")).unlink()
    with pytest.raises(shardsmith.DataError, match=r"a\.parquet: it is gone, and so are some of its shards"):
        shardsmith.run(tmp_path / "in", out, GPT2, keep_missing=True)
