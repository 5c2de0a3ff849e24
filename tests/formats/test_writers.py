"""Our writers, read back by each trainer's own code or compared with literal bytes."""

import csv
import gzip
import shutil

import numpy as np
import pyarrow.parquet as pq
import pytest

import shardsmith
from tests.support import (
    GPT2,
    GPT2_EOS,
    LLAMA3_BOS,
    LLAMA3_EOS,
    cli,
    contents,
    documents,
    framed,
    ids,
    joined,
    manifest,
    shard_paths,
    write,
    write_rows,
)

E = GPT2_EOS
BINARY = ["megatron", "datatrove", "olmo", "llmc"]
TEXTS = documents(60)
both_widths = pytest.mark.parametrize(("name", "eos", "bos"), [("gpt2", E, None), ("llama3", LLAMA3_EOS, LLAMA3_BOS)])


def windows(tokens, length):
    return [tokens[start : start + length] for start in range(0, len(tokens) - length + 1, length)]


@both_widths
def test_megatron_reads_our_shards(run_on, out, oracle, trainers, name, eos, bos):
    run_on(TEXTS, name, format="megatron")
    read = trainers.read_megatron(prefix=shard_paths(out)[0].with_suffix(""))
    assert read["sequences"] == framed(oracle, name, TEXTS, eos, bos)
    assert read["document_indices"] == list(range(len(TEXTS) + 1))
    assert read["dtype"] == ("int32" if bos else "uint16")


def test_megatron_trains_from_the_blend_and_its_cache_is_no_stray(tmp_path, out, oracle, trainers):
    source = write(tmp_path / "in.parquet", TEXTS, group_rows=20)
    shardsmith.run(source, out, GPT2, format="megatron", shard_bytes=2000)
    shards = manifest(out)["shards"]
    assert len(shards) == 3
    assert (out / "blend.txt").read_text().split() == joined(
        [str(shard["tokens"]), str(out / shard["path"])[:-4]] for shard in shards
    )
    samples = trainers.sample_megatron_blend(blend_file=out / "blend.txt", seq_len=16, eos=E, samples=30)
    # Megatron shuffles documents, so a sample is made of their pieces.
    whole = [" ".join(map(str, ["", *ids, ""])) for ids in framed(oracle, "gpt2", TEXTS, E)]
    for sample in samples:
        for piece in " ".join(map(str, sample)).split(str(E)):
            assert any(piece in document for document in whole)
    assert len(samples) == 30
    assert shardsmith.verify(out).ok
    assert shardsmith.verify(out / "shards", GPT2).shards == 3


def test_a_blend_cannot_hold_a_space(tmp_path):
    result = shardsmith.run(write(tmp_path / "in.parquet", ["a"]), tmp_path / "my out", GPT2, format="megatron")
    assert (tmp_path / "my out/blend.txt").read_text().startswith("2 shards/in-")
    assert "splits its blend file on spaces" in result.notes[0]


@both_widths
def test_datatrove_reads_our_shards(run_on, out, oracle, trainers, name, eos, bos):
    run_on(TEXTS, name, format="datatrove")
    expected, width, path = framed(oracle, name, TEXTS, eos, bos), 4 if bos else 2, shard_paths(out)[0]
    assert trainers.read_datatrove_documents(path=path, token_size=width) == expected
    read = trainers.read_datatrove(folder=out / "shards", seq_len=31, token_size=width)
    assert read["windows"] == windows(joined(expected), 32)
    assert read["positions"][0][: len(expected[0])] == list(range(len(expected[0])))[:32]
    # Its merger takes the width from our metadata, and writes the same metadata for the same tokens.
    trainers.merge_datatrove(folder=out / "shards", target=out.parent / "merged")
    assert (out.parent / "merged/000_merged.ds").read_bytes() == path.read_bytes()
    assert (out.parent / "merged/000_merged.ds.metadata").read_text() == path.with_suffix(".ds.metadata").read_text()
    if not bos:
        assert trainers.check_datatrove(folder=out / "shards", tokenizer_json="gpt2", eos="<|endoftext|>")


@both_widths
def test_olmo_reads_our_shards(run_on, out, oracle, trainers, name, eos, bos):
    run_on(TEXTS, name, format="olmo")
    expected, dtype = framed(oracle, name, TEXTS, eos, bos), "uint32" if bos else "uint16"
    paths = list(out.glob("shards/*.npy"))
    read = trainers.read_olmo(paths=paths, seq_len=32, dtype=dtype, eos=eos, pad=eos, vocab_size=eos + 1)
    assert read["windows"] == windows(joined(expected), 32)
    ends = np.cumsum([len(ids) for ids in expected]).tolist()
    bounds = [list(pair) for pair in zip([0, *ends], ends, strict=False)]
    found = trainers.olmo_documents(path=paths[0], dtype=dtype, eos=eos, bos=bos)
    assert found == {"sidecar": bounds, "scanned": bounds}


def test_ids_and_names_stay_text_in_olmos_sidecar(tmp_path, out, trainers):
    names = ['a,"b"', "two\nlines\r", "=1+1", None]
    shardsmith.run(write(tmp_path / "in, 1.parquet", ["a"] * 4, id=names), out, GPT2, format="olmo")
    path = shard_paths(out)[0]
    with gzip.open(path.with_suffix(".csv.gz"), "rt") as file:
        assert list(csv.reader(file)) == [
            [str(2 * row), str(2 * row + 2), name, "in, 1.parquet", str(row + 1)]
            for row, name in enumerate(['a,"b"', "two lines ", "'=1+1", ""])
        ]
    assert trainers.olmo_documents(path=path, dtype="uint16", eos=E)["sidecar"] == [[0, 2], [2, 4], [4, 6], [6, 8]]
    assert pq.read_table(path.with_suffix(".provenance.parquet"))["id"].to_pylist() == names


def test_loss_masks_reach_olmo_and_datatrove(tmp_path, trainers):
    source = write_rows(tmp_path / "in.parquet", [[5, 6, 7], [8, 9, 10, E]], labels=[[-100, -100, 7], [8, 9, 10, E]])
    trained = [False, False] + [True] * 6
    shardsmith.repair(source, tmp_path / "olmo", GPT2, format="olmo")
    path = shard_paths(tmp_path / "olmo")[0]
    options = {"seq_len": 8, "dtype": "uint16", "eos": E, "pad": E, "vocab_size": E + 1}
    read = trainers.read_olmo(paths=[path], label_mask_paths=[path.with_suffix(".mask")], **options)
    assert read == {"windows": [[5, 6, 7, E, 8, 9, 10, E]], "label_masks": [trained]}
    shardsmith.repair(tmp_path / "olmo", tmp_path / "ds", GPT2, format="datatrove")
    assert shard_paths(tmp_path / "ds")[0].with_suffix(".ds.loss").read_bytes() == bytes(trained)


@pytest.mark.parametrize("name", ["megatron", "llmc"])
def test_a_format_without_masks_takes_only_rows_that_train_everything(tmp_path, out, name):
    source = write_rows(tmp_path / "in.parquet", [[5, 6, 7]], labels=[[-100, -100, 7]])
    with pytest.raises(shardsmith.ConfigError, match=r"holds no loss mask.*parquet, datatrove, olmo"):
        shardsmith.repair(source, out, GPT2, format=name)
    assert not out.exists()
    write_rows(source, [[5, 6, E, E]], labels=[[5, 6, -100, -100]], attention_mask=[[1, 1, 1, 0]])
    assert shardsmith.repair(source, out, GPT2, format=name).tokens == 3


def test_llmc_bytes(run_on, out):
    run_on(["Hello", "a b"], format="llmc")
    header = bytes.fromhex("88d83401 01000000 05000000").ljust(1024, b"\0")
    assert shard_paths(out)[0].read_bytes() == header + bytes.fromhex("883c 50c4 4000 1301 50c4")
    shutil.rmtree(out)
    run_on(["Hello"], "llama3", format="llmc")
    header = bytes.fromhex("a1d93401 07000000 03000000").ljust(1024, b"\0")
    assert shard_paths(out)[0].read_bytes() == header + bytes.fromhex("00f40100 b2260000 01f40100")


@pytest.mark.parametrize("name", BINARY)
def test_binary_shards_keep_provenance_and_convert_back(tmp_path, out, oracle, name):
    source = write(tmp_path / "in.parquet", [None, *TEXTS], id=[f"d{row}" for row in range(61)])
    shardsmith.run(source, out, GPT2, format=name)
    side = pq.read_table(next(out.glob("shards/*.provenance.parquet"))).to_pylist()
    expected = framed(oracle, "gpt2", TEXTS, E)
    assert side[0] == {"source": "in.parquet", "row": 1, "id": "d1", "exact": True, "tokens": len(expected[0])}
    assert shardsmith.verify(out, deep=True).documents == 60
    assert shardsmith.repair(out, tmp_path / "back", GPT2).repairs == {}
    assert ids(tmp_path / "back") == expected
    assert pq.read_table(tmp_path / "back/shards")["id"][59].as_py() == "d60"


@pytest.mark.parametrize("name", BINARY)
def test_a_rerun_restores_a_side_file_and_sweeps_old_ones(tmp_path, out, name):
    source = write(tmp_path / "in.parquet", TEXTS)
    shardsmith.run(source, out, GPT2, format=name)
    before = contents(out, "shards/*")
    (out / manifest(out)["shards"][0]["side_files"][-1]["path"]).unlink()
    assert shardsmith.run(source, out, GPT2, format=name).shards_written == 1
    assert contents(out, "shards/*") == before
    shardsmith.run(write(source, ["other"]), out, GPT2, format=name)
    assert len(contents(out, "shards/*")) == len(before)
    assert contents(out, "shards/*").keys().isdisjoint(before)


@pytest.mark.parametrize("name", BINARY)
def test_binary_formats_refuse_padding_and_ids_that_do_not_fit(run_on, out, name):
    with pytest.raises(shardsmith.ConfigError, match="would learn the padding"):
        run_on(["a"], format=name, pad_to=8)
    with pytest.raises(shardsmith.ConfigError, match="128,255, does not fit in uint16"):
        run_on(["a"], "llama3", format=name, dtype="uint16")
    assert not out.exists()
    assert run_on(["a"], format=name, dtype="int32").dtype == ("int32" if name == "megatron" else "uint32")
    assert shardsmith.verify(out).ok


@pytest.mark.slow
@pytest.mark.parametrize("name", ["parquet", *BINARY])
@pytest.mark.parametrize("bos", [None, True])
def test_split_documents_stay_as_they_are(run_on, tmp_path, out, name, bos):
    first = run_on(TEXTS, format=name, max_length=5, bos=bos)
    assert shardsmith.verify(out, deep=True).documents == 60
    again = shardsmith.repair(out, tmp_path / "again", GPT2, format=name, max_length=5, bos=bos)
    assert (again.repairs, again.rejects, again.tokens) == ({}, {}, first.tokens)
    assert shardsmith.verify(tmp_path / "again").tokens == first.tokens


@pytest.mark.ray
def test_repair_writes_the_same_bytes_on_ray(tmp_path, out):
    source = write_rows(tmp_path / "in.parquet", [[5 + row, 6, 7] + [E] * (row % 3) for row in range(50)])
    for folder, executor in (out, "ray"), (tmp_path / "local", "local"):
        done = cli("repair", source, "-o", folder, "-t", GPT2, "--format", "olmo", "--executor", executor)
        assert done.returncode == 0, done.stderr
    assert contents(out) == contents(tmp_path / "local")


def test_parquet_has_only_encodings_that_spark_and_fastparquet_read(tmp_path, out):
    shardsmith.run(write(tmp_path / "in.parquet", ["Hello world", "a text"]), tmp_path / "tokens", GPT2)
    shardsmith.pack(tmp_path / "tokens", out, seq_len=8)
    for shard in *shard_paths(tmp_path / "tokens"), *shard_paths(out):
        # The first page header starts with the page's type, which is 0 for a data page of version 1.
        assert shard.read_bytes().startswith(b"PAR1\x15\x00")
        group = pq.read_metadata(shard).row_group(0)
        encodings = {each.path_in_schema: set(each.encodings) for each in map(group.column, range(group.num_columns))}
        assert encodings["input_ids.list.element"] == {"PLAIN", "RLE"}
        assert set().union(*encodings.values()) == {"PLAIN", "RLE", "RLE_DICTIONARY"}
