"""`Loader` never returns a damaged byte."""

import json
import shutil

import numpy as np
import pyarrow.parquet as pq
import pytest

from shardsmith import DataError, Loader, verify
from tests.support import manifest, shard_paths
from tests.support.loading import count_refused, flip_bit, same_batches


def copy_of(output, tmp_path, global_batch=64, seq_len=2048):
    return shutil.copytree(output, tmp_path / "copy"), list(Loader(output, global_batch, seq_len=seq_len))


def test_a_flipped_bit_in_each_part_of_a_parquet_shard_stops_the_steps_that_need_it(packed, tmp_path):
    output, clean = copy_of(packed("large", seq_len=2048), tmp_path)
    [path] = shard_paths(output)
    footer = pq.read_metadata(path)
    ids, _, labels, lengths = (footer.row_group(0).column(number) for number in range(4))
    index_start, _ = json.loads(footer.metadata[b"shardsmith.page_index"])[0]
    # A row group has 512 sequences, and so 8 steps.
    for at, refused in [
        (ids.data_page_offset + 100, 1),
        (labels.data_page_offset + 10_000, 1),
        (lengths.data_page_offset + lengths.total_compressed_size - 1, 8),
        (index_start + 10, 8),
        (-100, len(clean)),
    ]:
        flip_bit(path, at)
        assert count_refused(output, clean) in (refused, refused + 1), at
        flip_bit(path, at)


@pytest.mark.parametrize(
    ("pattern", "stops_all"),
    [("shards/*.npy", False), ("shards/*.mask", False), ("shards/*.parquet", True), ("block-checksums/*.mask.*", True)],
)
def test_each_file_of_a_binary_shard_is_checked(packed, tmp_path, pattern, stops_all):
    output, clean = copy_of(packed("large", "olmo", seq_len=2048), tmp_path)
    [path] = output.glob(pattern)
    flip_bit(path, -100 if stops_all else 20_000)
    assert count_refused(output, clean) == (len(clean) if stops_all else 1)
    path.write_bytes(path.read_bytes()[:10])
    with pytest.raises(DataError, match=path.name):
        Loader(output, 64)[3]
    path.unlink()
    with pytest.raises(DataError, match=f"{path.name}.* is missing"):
        Loader(output, 64)[3]


@pytest.mark.parametrize("format", ["parquet", "datatrove"])
def test_a_small_shard_is_checked_whole_and_the_others_can_be_read(packed, tmp_path, format):
    output, clean = copy_of(packed("chat", format, shard_tokens=3000), tmp_path, 4, 32)
    flip_bit(shard_paths(output)[0], 50)
    assert count_refused(output, clean, 32) == np.ceil(manifest(output)["shards"][0]["tokens"] / 128) < len(clean)


def test_a_large_shard_without_block_checksums_is_checked_before_and_after_it_is_opened(packed, tmp_path):
    output, clean = copy_of(packed("large", "olmo", seq_len=2048), tmp_path)
    listed = manifest(output)
    for file in listed["shards"][0], *listed["shards"][0]["side_files"]:
        file.pop("block_checksums", None)
    (output / "manifest.json").write_text(json.dumps(listed))
    opened = Loader(output, 64, prefetch=0)
    assert same_batches(opened[5], clean[5])
    flip_bit(shard_paths(output)[0], 100_000)
    for loader, step in (opened, 0), (Loader(output, 64), 5):
        with pytest.raises(DataError, match="checksum"):
            loader[step]


@pytest.mark.parametrize(("key", "message"), [("tokens", "manifest is damaged"), ("sequences", "the manifest lists")])
def test_a_wrong_count_in_the_manifest_is_refused(packed, tmp_path, key, message):
    output = shutil.copytree(packed("text", seq_len=32, shard_tokens=3000), tmp_path / "copy")
    listed = manifest(output)
    listed["shards"][0][key] += 1
    (output / "manifest.json").write_text(json.dumps(listed))
    with pytest.raises(DataError, match=message):
        Loader(output, 4)[0]


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda listed: listed.update(masked=False), "says that there is no loss mask"),
        (lambda listed: listed["shards"][-1].pop("split"), "val-0000000000-.* as a shard of 'train'"),
        (lambda listed: listed["shards"][0].update(phase="main"), "as a shard of 'train/main'"),
        (lambda listed: listed["shards"].insert(0, listed["shards"].pop(1)), "train-0000000000-.* out of order"),
    ],
)
def test_a_manifest_that_would_change_what_is_trained_is_refused(packed, tmp_path, edit, message):
    output = shutil.copytree(packed("chat", "datatrove", shard_tokens=3000, val_fraction=0.2), tmp_path / "copy")
    listed = manifest(output)
    edit(listed)
    (output / "manifest.json").write_text(json.dumps(listed))
    with pytest.raises(DataError, match=message):
        Loader(output, 4, seq_len=32)
    with pytest.raises(DataError) as refusal:
        verify(output)
    assert "bad_manifest" in repr(refusal.value.result)


def test_an_output_that_is_packed_anew_is_told_from_the_old_one(packed, tmp_path):
    old, new = packed("chat", "datatrove", shard_tokens=3000), packed("chat", "datatrove", shard_tokens=3000, seed=1)
    output = shutil.copytree(old, tmp_path / "copy")
    opened = Loader(output, 4, seq_len=32)
    assert opened.fingerprint == Loader(old, 4, 1, 2, seq_len=32).fingerprint
    assert len({Loader(old, size, seq_len=length).fingerprint for size, length in [(4, 32), (8, 32), (4, 16)]}) == 3
    shutil.rmtree(output)
    shutil.copytree(new, output)
    # Grain restores a checkpoint only if the texts are equal.
    assert repr(opened) != repr(Loader(output, 4, seq_len=32))
    for read in opened.__getitem__, opened.documents:
        with pytest.raises(DataError, match="packed anew after this loader was opened"):
            read(0)
