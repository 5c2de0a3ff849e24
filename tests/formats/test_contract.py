"""The contract of a format that can be written: every command works on it. A new format needs no change here."""

import pytest

import shardsmith
from shardsmith.formats import FORMATS, flat, megatron
from shardsmith.sources.shards import probing
from tests.support import GPT2, MATERIAL, contents, ids, kinds, manifest, rows, shard_paths, write

DOCUMENTS = [[15496, 995, 50256], [64, 2420, 50256]]


def read(output):
    return [row["input_ids"].tolist() for row in shardsmith.open_dataset(output)]


@pytest.fixture(params=[name for name, format in FORMATS.items() if format.writer])
def output(request, tmp_path):
    """An output in each format, in a folder that has the format's name."""
    source = write(tmp_path / "a.parquet", ["Hello world", "a text"])
    shardsmith.run(source, tmp_path / request.param, GPT2, format=request.param)
    return tmp_path / request.param


def test_each_format_is_registered_under_its_own_name():
    assert [format.name for format in FORMATS.values()] == list(FORMATS)


def test_every_command_reads_what_the_format_wrote(output, tmp_path):
    assert read(output) == DOCUMENTS
    assert shardsmith.verify(output, deep=True).ok
    assert "a text" in str(shardsmith.show(output, row=1))
    shardsmith.pack(output, tmp_path / "packed")
    assert manifest(tmp_path / "packed")["recipe"]["format"] == output.name
    assert sorted(read(tmp_path / "packed")) == sorted(DOCUMENTS)
    shardsmith.migrate(output, tmp_path / "migrated", MATERIAL / "llama3")
    assert read(tmp_path / "migrated") == [[128000, 9906, 1917, 128001], [128000, 64, 1495, 128001]]


def test_a_shard_is_detected_without_its_manifest_or_its_provenance(output, tmp_path):
    shards = (output / "shards").rename(tmp_path / "loose")
    for path in shards.glob("*.provenance.parquet"):
        path.unlink()
    assert shardsmith.repair(shards, tmp_path / "repaired", GPT2).input_formats == [output.name]
    assert ids(tmp_path / "repaired") == DOCUMENTS


def test_a_stray_shard_and_a_damaged_one_are_found(output):
    [shard] = shard_paths(output)
    data = shard.read_bytes()
    shard.with_stem("stray").write_bytes(data)
    shard.write_bytes(data[:-3] + bytes([data[-3] ^ 1]) + data[-2:])
    assert sorted(kinds(output)) == ["checksum_mismatch", "stray_shard"]


@pytest.mark.parametrize("name", [name for name, format in FORMATS.items() if format.writer and format.is_flat])
def test_an_index_that_is_written_and_read_in_pieces_is_the_same(tmp_path, monkeypatch, name):
    source = write(tmp_path / "a.parquet", ["Hello world", "a text", "a"] * 5, id=range(15))
    shardsmith.run(source, tmp_path / "whole", GPT2, format=name)
    monkeypatch.setattr(flat, "_GROUP_ROWS", 4)
    monkeypatch.setattr(megatron, "INDEX_ROWS", 3)
    monkeypatch.setattr(megatron, "_SPOOLED_BYTES", 5)
    monkeypatch.setattr(probing, "INDEX_ROWS", 3)
    shardsmith.run(source, tmp_path / "pieces", GPT2, format=name)
    for pattern in "*.bin", "*.idx", "*.index", "*.metadata":
        whole, pieces = (list(contents(tmp_path / each / "shards", pattern).values()) for each in ("whole", "pieces"))
        assert whole == pieces
    shardsmith.repair(tmp_path / "pieces", tmp_path / "repaired", GPT2, shard_bytes=60)
    expected = [(str(number), ids) for number, ids in enumerate([*DOCUMENTS, [64, 50256]] * 5)]
    assert [(row["id"], row["input_ids"]) for row in rows(tmp_path / "repaired")] == expected
