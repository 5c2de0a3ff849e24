"""A reader checks the blocks that it fetches from a large shard."""

import csv
import gzip
import shutil

import numpy as np
import pyarrow.parquet as pq
import pytest
import xxhash

import shardsmith
from shardsmith.dataset import token_dataset
from shardsmith.formats import flat, parquet
from tests.support import GPT2, edited, faults, manifest, shard_paths, write
from tests.support.large_shards import write_words
from tests.support.migration import adding

BLOCK = 64 << 10


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    folder = tmp_path_factory.mktemp("blocks")
    ids = write_words(folder / "in.parquet", 1300)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(parquet, "GROUP_TOKENS", 100_000)
        for name in "megatron", "llmc", "parquet":
            shardsmith.run(folder / "in.parquet", folder / name, GPT2, format=name)
    return folder, ids


@pytest.fixture(params=["megatron", "llmc", "parquet"])
def copy(request, made, out, monkeypatch):
    # A local file below this limit would be checked whole when it is opened.
    monkeypatch.setattr(token_dataset, "_CHECKED_LOCAL_BYTES", BLOCK)
    return shutil.copytree(made[0] / request.param, out)


def flip(path, at):
    data = bytearray(path.read_bytes())
    data[at] ^= 1
    path.write_bytes(data)


def block_list(output):
    [path] = (output / "block-checksums").iterdir()
    return path


def test_the_list_holds_the_checksum_of_each_block(copy):
    [shard], [path] = manifest(copy)["shards"], shard_paths(copy)
    data, listed = path.read_bytes(), block_list(copy)
    assert listed.name == f"{path.name}.xxh3"
    assert listed.read_bytes() == b"".join(
        xxhash.xxh3_64_digest(data[start : start + BLOCK]) for start in range(0, len(data), BLOCK)
    )
    assert shard["block_checksums"] == f"xxh3-128:{xxhash.xxh3_128_hexdigest(listed.read_bytes())}"
    assert all("block_checksums" not in side for side in shard["side_files"])


def test_every_read_of_a_sound_shard_is_right(copy, made):
    dataset, ids = shardsmith.open_dataset(copy), made[1]
    assert np.array_equal([item["input_ids"] for item in dataset], ids)
    order = np.random.default_rng(0).permutation(len(ids))
    assert np.array_equal([dataset[row]["input_ids"] for row in order], ids[order])


def test_a_flipped_bit_is_found_by_whoever_fetches_it(copy, made):
    [path] = shard_paths(copy)
    flip(path, 400_000)
    dataset, message = shardsmith.open_dataset(copy), "in its bytes 393,216 to 458,751"
    assert dataset[1299]["input_ids"].tolist() == made[1][1299].tolist()
    assert len(shardsmith.show(copy, offset=1_299_500).documents) == 1
    # Ids take two bytes in a binary shard, and about one in Parquet.
    rows = range(100, 500, 20)
    reads = [
        lambda: [dataset[row] for row in rows],
        lambda: list(dataset),
        lambda: [shardsmith.show(copy, offset=1000 * row) for row in (200, 300, 400)],
    ]
    for read in reads:
        with pytest.raises(shardsmith.DataError, match=message):
            read()
    assert [(finding.kind, message in str(finding)) for finding in faults(copy)] == [("checksum_mismatch", True)]


@pytest.mark.parametrize("copy", ["megatron"], indirect=True)
def test_a_damaged_or_lost_list_is_found_and_made_again(copy, made):
    listed = block_list(copy)
    sound = listed.read_bytes()
    flip(listed, 9)
    assert [finding.kind for finding in faults(copy)] == ["checksum_mismatch"]
    listed.unlink()
    assert [finding.kind for finding in faults(copy)] == ["missing_shard"]
    with pytest.raises(shardsmith.DataError, match=r"\.xxh3 is missing"):
        shardsmith.open_dataset(copy)[0]
    assert shardsmith.run(made[0] / "in.parquet", copy, GPT2, format="megatron").shards_written == 1
    assert listed.read_bytes() == sound


def test_lists_follow_their_shards(made, tmp_path, out):
    grown = edited("gpt2", tmp_path / "grown", edit=adding("<|new|>", special=True))
    shardsmith.migrate(made[0] / "megatron", tmp_path / "migrated", grown)
    shardsmith.pack(tmp_path / "migrated", tmp_path / "packed")
    for name in "migrated", "packed":
        assert block_list(tmp_path / name).name == f"{shard_paths(tmp_path / name)[0].name}.xxh3"
        assert shardsmith.verify(tmp_path / name).ok
    source = shutil.copy(made[0] / "in.parquet", tmp_path / "in.parquet")
    shardsmith.run(source, out, GPT2, format="megatron")
    write(source, ["a"])
    shardsmith.run(source, out, GPT2, format="megatron")
    assert list(out.glob("block-checksums/*")) == []


def test_provenance_is_written_as_the_shard_grows(run_on, out, monkeypatch):
    monkeypatch.setattr(flat, "_GROUP_ROWS", 4)
    run_on([f" the{' river' * row}" for row in range(10)], format="olmo")
    [provenance], [index] = out.glob("shards/*.parquet"), out.glob("shards/*.csv.gz")
    assert pq.ParquetFile(provenance).num_row_groups == 3
    assert pq.read_table(provenance)["tokens"].to_pylist() == list(range(2, 12))
    lines = list(csv.reader(gzip.decompress(index.read_bytes()).decode().splitlines()))
    assert [int(line[1]) for line in lines] == [2, 5, 9, 14, 20, 27, 35, 44, 54, 65]
    assert [int(line[0]) for line in lines] == [0, 2, 5, 9, 14, 20, 27, 35, 44, 54]
