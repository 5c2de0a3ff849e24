"""Delta tables, written and changed by `deltalake` itself."""

import json
import shutil
import sys

import deltalake
import pyarrow as pa
import pytest

import shardsmith
from tests.support import GPT2, MATERIAL, contents, manifest, rows, write
from tests.support.files import put, texts


def append(table, texts, partition_by=None, **columns):
    rows = pa.table({"text": list(texts), **columns})
    deltalake.write_deltalake(table, rows, mode="append", partition_by=partition_by)


def commit(table, *actions):
    version = deltalake.DeltaTable(table).version() + 1
    put(table / f"_delta_log/{version:020}.json", "\n".join(map(json.dumps, actions)))


@pytest.fixture
def table(tmp_path):
    """Its live rows are a, c and d. A file with a, b and c is still there."""
    append(table := tmp_path / "lake/table", "abc", ["day"], day=[1, 1, 1])
    append(table, "d", day=[2])
    deltalake.DeltaTable(table).delete("text = 'b'")
    return table


def test_only_live_rows_are_read_however_the_table_is_named(table, tmp_path):
    (tmp_path / "link").symlink_to(table)
    ways = [table, table.parent, tmp_path / "link", f"{table}/**/*.parquet", sorted(table.glob("*/*.parquet"))]
    for number, inputs in enumerate([*ways, sorted(table.iterdir())]):
        shardsmith.run(inputs, out := tmp_path / f"out-{number}", GPT2)
        assert sorted(texts(out)) == list("acd")
        assert [(each["format"], each["version"]) for each in manifest(out)["tables"]] == [("delta", 2)]
    assert shardsmith.run(table / "day=1", tmp_path / "day", GPT2).kept == 2
    assert shardsmith.run(table, tmp_path / "all", GPT2, ignore_table_log=True).kept == 6


def test_a_rerun_takes_in_only_what_changed(table, out):
    shardsmith.run(table, out, GPT2, shard_bytes=1)
    assert shardsmith.run(table, out, GPT2).shards_written == 0
    append(table, "e", day=[2])
    result = shardsmith.run(table, out, GPT2)
    assert (result.shards_written, result.shards_skipped, manifest(out)["tables"][0]["version"]) == (1, 2, 3)
    assert f"The Delta table {table} was read at version 3" in result.notes
    deltalake.DeltaTable(table).optimize.compact()
    assert shardsmith.run(table, out, GPT2).shards_skipped == 1
    assert sorted(texts(out)) == list("acde")
    deltalake.DeltaTable(table).delete("day = 1")
    deltalake.DeltaTable(table).vacuum(0, dry_run=False, enforce_retention_duration=False)
    assert shardsmith.run(table, out, GPT2).shards_written == 0
    assert sorted(texts(out)) == list("de")
    assert len(list(out.glob("shards/*"))) == 1


def test_files_that_left_after_an_unfinished_run_are_pruned_too(table, out):
    shardsmith.run(table, out, GPT2)
    (out / "manifest.json").unlink()
    deltalake.DeltaTable(table).delete("text = 'a'")
    shardsmith.run(table, out, GPT2)
    assert sorted(texts(out)) == list("cd")


def test_other_missing_inputs_still_need_a_decision_and_cannot_be_kept(table, tmp_path, out):
    other = write(tmp_path / "other.parquet", ["x"])
    shardsmith.run([table, other], out, GPT2)
    before = contents(out)
    with pytest.raises(shardsmith.ConfigError, match=r"no longer among the inputs: other\.parquet"):
        shardsmith.run(table, out, GPT2)
    with pytest.raises(shardsmith.ConfigError, match="no longer among the inputs: day=2/"):
        shardsmith.run([f"{table}/*1/*.parquet", other], out, GPT2)
    with pytest.raises(shardsmith.ConfigError, match=r"keep_missing.* a compaction would double rows"):
        shardsmith.run([table, other], out, GPT2, keep_missing=True)
    assert contents(out) == before


def test_partition_values_come_from_the_log_also_in_a_migration(tmp_path, out):
    append(table := tmp_path / "table", "abc", ["topic", "year"], topic=["a b/%é", None, "x"], year=[2024, 2025, 1999])
    # A writer may put its files anywhere in the table's folder.
    write(table / "_q7.parquet", ["d"])
    add = {"path": "_q7.parquet", "partitionValues": {"topic": "007", "year": "2026"}, "size": 1}
    commit(table, {"add": add | {"modificationTime": 1, "dataChange": True}})
    shardsmith.run(table, out, GPT2, keep_columns=["topic", "year"], where="year > 2000")
    expected = [(2024, "a b/%é"), (2025, None), (2026, "007")]
    assert sorted((row["year"], row["topic"]) for row in rows(out)) == expected
    shardsmith.migrate(out, tmp_path / "neox", MATERIAL / "neox")
    assert sorted((row["year"], row["topic"]) for row in rows(tmp_path / "neox")) == expected
    assert manifest(tmp_path / "neox")["tables"] == manifest(out)["tables"]


def test_a_log_is_read_from_its_last_checkpoint(table, out):
    deltalake.DeltaTable(table).create_checkpoint()
    append(table, "e", day=[3])
    put(table / "_delta_log/00000000000000000000.json", "no longer needed")
    shardsmith.run(table, out, GPT2)
    assert sorted(texts(out)) == list("acde")


def needs(feature):
    features = {"readerFeatures": [feature], "writerFeatures": [feature]}
    return {"protocol": {"minReaderVersion": 3, "minWriterVersion": 7, **features}}


CLONED = {"path": "s3://elsewhere/a.parquet", "partitionValues": {"day": "1"}, "size": 1, "modificationTime": 1}


@pytest.mark.parametrize(
    ("action", "words"),
    [
        (needs("deletionVectors"), "deletion vectors"),
        (needs("futureFeature"), "futureFeature"),
        ({"add": CLONED | {"dataChange": True}}, "files outside its folder"),
    ],
)
def test_a_feature_that_cannot_be_honoured_is_refused(table, out, action, words):
    commit(table, action)
    with pytest.raises(shardsmith.ConfigError, match=f"{words}.*Ray dataset"):
        shardsmith.run(table, out, GPT2)


def test_column_mapping_is_refused(table, out):
    lines = (table / "_delta_log/00000000000000000000.json").read_text().splitlines()
    [metadata] = [action["metaData"] for action in map(json.loads, lines) if "metaData" in action]
    schema = json.loads(metadata["schemaString"])
    for number, field in enumerate(schema["fields"], 1):
        field["metadata"] = {"delta.columnMapping.id": number, "delta.columnMapping.physicalName": field["name"]}
    settings = {"delta.columnMapping.mode": "name", "delta.columnMapping.maxColumnId": "2"}
    metadata |= {"schemaString": json.dumps(schema), "configuration": settings}
    commit(table, {"protocol": {"minReaderVersion": 2, "minWriterVersion": 5}}, {"metaData": metadata})
    with pytest.raises(shardsmith.ConfigError, match="column mapping"):
        shardsmith.run(table, out, GPT2)


def test_a_missing_live_file_and_a_broken_log_are_named(table, out):
    shutil.rmtree(table / "day=2")
    with pytest.raises(shardsmith.DataError, match=r"lists files that .* lacks: day=2/part-"):
        shardsmith.run(table, out, GPT2)
    put(table / "_delta_log/00000000000000000002.json", '{"add": ')
    with pytest.raises(shardsmith.ConfigError, match="whose log `deltalake` cannot read"):
        shardsmith.run(table, out, GPT2)


def test_a_gap_in_the_log_is_refused(table, out):
    (table / "_delta_log/00000000000000000001.json").unlink()
    with pytest.raises(shardsmith.ConfigError, match="whose log `deltalake` cannot read"):
        shardsmith.run(table, out, GPT2)


def test_without_the_extra_the_message_names_it(table, out, monkeypatch):
    monkeypatch.setitem(sys.modules, "deltalake", None)
    with pytest.raises(shardsmith.ConfigError, match=r"pip install 'shardsmith\[delta\]'"):
        shardsmith.run(table, out, GPT2)


def test_a_table_on_s3(s3, table, tmp_path, out):
    bucket = s3.bucket()
    options = {"input_storage_options": {"endpoint_url": s3.endpoint}}

    def upload():
        for name, data in contents(table).items():
            s3.fs.pipe_file(f"{bucket}/t/{name}", data)

    upload()
    assert shardsmith.run(f"s3://{bucket}/t/day=1", tmp_path / "day", GPT2, **options).kept == 2
    assert shardsmith.run(f"s3://{bucket}/*/*/*.parquet", tmp_path / "glob", GPT2, **options).kept == 3
    shardsmith.run(f"s3://{bucket}/t", out, GPT2, **options)
    deltalake.DeltaTable(table).delete("text = 'a'")
    upload()
    shardsmith.run(f"s3://{bucket}/t", out, GPT2, **options)
    assert sorted(texts(out)) == list("cd")
