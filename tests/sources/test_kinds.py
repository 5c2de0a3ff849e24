"""The contract of an input kind. A new kind needs only a way to write its files here."""

import json

import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest

import shardsmith
from shardsmith.sources.kinds import KINDS
from tests.support import GPT2, rejects, rows, shard_paths

TABLE = pa.table({"id": ["a", "b", "c"], "text": ["Hello world", " ", "a text"], "stars": [5, 4, None]})


def write_arrow(table, path):
    with pa.ipc.new_stream(str(path), table.schema) as stream:
        stream.write_table(table)


WRITERS = {
    "parquet": pq.write_table,
    "arrow": write_arrow,
    "jsonl": lambda table, path: path.write_text("".join(json.dumps(row) + "\n" for row in table.to_pylist())),
    "json": lambda table, path: path.write_text(json.dumps(table.to_pylist())),
    "csv": pyarrow.csv.write_csv,
    "tsv": lambda table, path: pyarrow.csv.write_csv(table, path, pyarrow.csv.WriteOptions(delimiter="\t")),
}


@pytest.fixture(params=[kind for kind in KINDS if kind != "text"])
def path(request, tmp_path):
    """A file of each kind that has columns, which has the kind's name as its stem."""
    path = tmp_path / (request.param + KINDS[request.param].SUFFIXES[0])
    WRITERS[request.param](TABLE, path)
    return path


def test_rows_come_in_order_with_their_ids_and_kept_columns(path, tmp_path):
    result = shardsmith.run(path, tmp_path / "out", GPT2, keep_columns=["stars"])
    assert result.input_formats == [path.stem]
    assert [(row["row"], row["id"], row["input_ids"], row["stars"]) for row in rows(tmp_path / "out")] == [
        (0, "a", [15496, 995, 50256], 5),
        (2, "c", [64, 2420, 50256], None),
    ]
    assert [(row["row"], row["id"], row["reason"]) for row in rejects(tmp_path / "out")] == [(1, "b", "empty")]
    assert shard_paths(tmp_path / "out")[0].name.startswith(f"{path.stem}-0000000000-")


def test_a_missing_column_names_the_file_and_its_columns(path, tmp_path):
    with pytest.raises(shardsmith.ShardsmithError, match=f"{path.name}.*no column 'body', only 'id', 'text', 'stars'"):
        shardsmith.run(path, tmp_path / "out", GPT2, text_column="body")


def test_a_kind_with_magic_bytes_is_known_under_any_name_and_refused_when_cut_short(path, tmp_path):
    data = path.read_bytes()
    assert bool(KINDS[path.stem].MAGIC) == data.startswith(KINDS[path.stem].MAGIC)
    if KINDS[path.stem].MAGIC:
        (tmp_path / "misnamed.jsonl").write_bytes(data)
        assert shardsmith.run(tmp_path / "misnamed.jsonl", tmp_path / "out", GPT2).input_formats == [path.stem]
        path.write_bytes(data[:-9])
        with pytest.raises(shardsmith.DataError, match="damaged or cut short"):
            shardsmith.run(path, tmp_path / "other", GPT2)
