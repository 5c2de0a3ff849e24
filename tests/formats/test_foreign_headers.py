"""Other tools' shards that are not plain ids: they are read as their writer meant, or refused by name."""

import gzip
import io
import json
import os
import pickle
import random
import shutil
import struct
import tarfile
import zipfile

import numpy as np
import pytest

import shardsmith
from tests.support import (
    CLEAN_TEXTS,
    GPT2,
    GPT2_EOS,
    MATERIAL,
    cli,
    faults,
    framed,
    ids,
    joined,
    kinds,
    rejects,
    repaired,
    rows,
    write,
    write_datatrove,
    write_flat,
    write_llmc,
    write_megatron,
    write_rows,
)
from tests.support.filler import saved_array, unknown_headers, write_litdata, write_litgpt

E = GPT2_EOS
MISTRAL = MATERIAL / "mistral"


def test_a_litgpt_header_is_read(tmp_path, out, with_bos):
    path = write_litgpt(tmp_path / "train_0000000000.bin", joined(with_bos))
    assert shardsmith.verify(path, MISTRAL).formats == ["litgpt"]
    assert repaired(path, out, MISTRAL) == with_bos
    path.write_bytes(path.read_bytes()[:-20])
    assert kinds(path, MISTRAL) == ["cut_short"]


@pytest.mark.parametrize("delimiter", ["bos", "eos"])
def test_litgpt_documents_run_on_into_the_next_file_and_the_last_is_filled(tmp_path, out, with_bos, delimiter):
    stream = joined(row[:-1] if delimiter == "bos" else row for row in with_bos)
    # The second file starts with the last id of a document.
    size = len(joined(with_bos[:7])) - 1
    stream += [1 if delimiter == "bos" else 2] * (-len(stream) % size)
    for number, start in enumerate(range(0, len(stream), size)):
        write_litgpt(tmp_path / f"in/train_{number:010}.bin", stream[start : start + size])
    assert joined(repaired(tmp_path / "in", out, MISTRAL)) == joined(with_bos)


@pytest.mark.parametrize("name", ["gpt2", "mistral"])
def test_numbered_files_of_one_size_get_no_eos_inside_a_document(tmp_path, out, clean, with_bos, name):
    stream = joined(clean if name == "gpt2" else with_bos)
    for number, start in enumerate(range(0, len(stream), 300)):
        write_flat(tmp_path / f"in/train_{number:03}.bin", stream[start : start + 300])
    assert joined(repaired(tmp_path / "in", out, MATERIAL / name)) == stream


def test_numbered_files_that_are_each_filled_with_zeros(tmp_path, out, clean):
    for number in range(3):
        stream = joined(clean[10 * number : 10 * number + 10])
        write_flat(tmp_path / f"in/train_{number:03}.bin", stream + [0] * (2000 - len(stream)))
    assert repaired(tmp_path / "in", out) == clean
    assert all(row["starts_document"] and row["ends_document"] for row in rows(out))


@pytest.mark.parametrize("dtype", ["<u2", "<i4", "<i8"])
def test_a_litdata_table_is_the_index(tmp_path, out, clean, dtype):
    path = write_litdata(tmp_path / "in/chunk-0-0.bin", [np.array(row[:-1], dtype).tobytes() for row in clean])
    (tmp_path / "in/index.json").write_text('{"chunks": [], "config": {"item_loader": "TokensLoader"}}')
    assert repaired(tmp_path / "in", out, shard_bytes=1000) == clean
    assert kinds(path.rename(tmp_path / "renamed.bin"), GPT2) == ["missing_eos"]


def test_litdata_chunks_that_hold_objects_or_are_cut_short(tmp_path, clean):
    items = [np.array(row, "<i4").tobytes() for row in clean]
    write_litdata(tmp_path / "chunk-0-0.bin", [struct.pack("<I", len(item)) + item for item in items])
    path = write_litdata(tmp_path / "chunk-0-1.bin", items)
    path.write_bytes(path.read_bytes()[:-40])
    assert kinds(tmp_path, GPT2) == ["other_format", "cut_short"]


def test_a_numpy_header_in_a_bin_file(tmp_path, out, clean):
    (path := tmp_path / "train.bin").write_bytes(saved_array(joined(clean), "<u2"))
    assert kinds(path, GPT2) == ["numpy_header"]
    assert repaired(path, out) == clean


def as_zip(data):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        archive.writestr("archive/data/0", data)
    return buffer.getvalue()


def as_tar(data):
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w") as archive:
        (member := tarfile.TarInfo("000001.npy")).size = len(data)
        archive.addfile(member, io.BytesIO(data))
    return buffer.getvalue()


def as_mds(data):
    columns = b'{"column_encodings": ["bytes"], "column_names": ["tokens"]}'
    return struct.pack("<3I", 1, 12 + len(columns), 12 + len(columns) + len(data)) + columns + data


def as_safetensors(data):
    header = json.dumps({"ids": {"dtype": "U16", "shape": [len(data) // 2], "data_offsets": [0, len(data)]}}).encode()
    return struct.pack("<Q", len(header)) + header + data


def test_other_formats_under_a_token_suffix_are_named(tmp_path, out, clean):
    data = np.array(joined(clean), "<u2").tobytes()
    files = {
        "zip": as_zip(data),
        "pickle": pickle.dumps(np.frombuffer(data, "<u2")),
        "safetensors": as_safetensors(data),
        "GGUF": b"GGUF\3\0\0\0" + data,
        "tar": as_tar(data),
        "MDS": as_mds(data),
        "gzip": gzip.compress(data),
    }
    (tmp_path / "in").mkdir()
    for name, content in files.items():
        (tmp_path / f"in/{name}.bin").write_bytes(content)
    found = faults(tmp_path / "in", GPT2)
    assert {each.shard: (each.kind, each.shard[:-4] in each.cause) for each in found} == {
        f"{name}.bin": ("other_format", True) for name in files
    }
    with pytest.raises(shardsmith.DataError, match="7 input file"):
        shardsmith.repair(tmp_path / "in", out, GPT2)
    assert not out.exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "words"), [("shard.00000.mds", "MDS"), ("shard.00000.mds.zstd", "MDS"), ("shard-000000.tar", "WebDataset")]
)
def test_mds_and_webdataset_folders_are_named(tmp_path, out, name, words):
    (folder := tmp_path / "in").mkdir()
    (folder / name).write_bytes((as_mds if words == "MDS" else as_tar)(b"\5\0\6\0"))
    (folder / "index.json").write_text('{"shards": [], "version": 2}')
    done = cli("repair", folder, "-o", out, "-t", GPT2)
    assert (done.returncode, words in done.stderr, "--ids-column" in done.stderr) == (2, True, False)
    with pytest.raises(shardsmith.ConfigError, match=words):
        shardsmith.verify(folder, GPT2)


def test_an_mds_folder_is_named_by_run_too(tmp_path, out):
    (folder := tmp_path / "in").mkdir()
    (folder / "shard.00000.mds").write_bytes(as_mds(b"some text"))
    (folder / "index.json").write_text('{"shards": [], "version": 2}')
    with pytest.raises(shardsmith.ConfigError, match="MosaicML Streaming"):
        shardsmith.run(folder, out, GPT2)


@pytest.mark.parametrize(
    ("name", "eos", "bos", "dtype"),
    [("gpt2", E, None, "<u2"), ("gpt2", E, None, "<u4"), ("mistral", 2, 1, "<u2"), ("smollm", 0, None, "<u2")],
)
def test_unknown_headers_are_refused_until_their_size_is_given(tmp_path, out, oracle, name, eos, bos, dtype):
    lists = framed(oracle, name, CLEAN_TEXTS, eos, bos)
    headers = unknown_headers(lists, dtype)
    for kind, header in headers.items():
        write_flat(tmp_path / f"in/{kind}.bin", joined(lists), dtype, header)
    found = faults(tmp_path / "in", MATERIAL / name)
    assert {each.shard: each.kind for each in found} == {f"{kind}.bin": "unknown_header" for kind in headers}
    path = tmp_path / "in/offsets.bin"
    with pytest.raises(shardsmith.DataError, match="header_bytes=N"):
        shardsmith.repair(path, out, MATERIAL / name)
    assert repaired(path, out, MATERIAL / name, header_bytes=len(headers["offsets"])) == lists


@pytest.mark.parametrize("footer", ["offsets", "json", "magic"])
def test_a_footer_is_no_last_document(tmp_path, out, clean, footer):
    path = write_flat(tmp_path / "a.bin", joined(clean))
    size = path.stat().st_size
    path.write_bytes(path.read_bytes() + unknown_headers(clean, "<u2")[footer])
    assert kinds(path, GPT2) == ["unknown_footer"]
    with pytest.raises(shardsmith.DataError, match=f"truncate -s {size}"):
        shardsmith.repair(path, out, GPT2)


def test_a_stream_with_only_bos_is_divided_there(tmp_path, out, with_bos):
    path = write_flat(tmp_path / "train.bin", joined(row[:-1] for row in with_bos))
    assert shardsmith.verify(path, MISTRAL).documents == 30
    assert repaired(path, out, MISTRAL) == with_bos


def test_an_eos_that_a_text_spelled_does_not_divide_a_stream_with_only_bos(tmp_path, out, with_bos):
    with_bos[3].insert(2, 2)
    path = write_flat(tmp_path / "train.bin", joined(row[:-1] for row in with_bos))
    assert repaired(path, out, MISTRAL) == with_bos


@pytest.mark.parametrize("name", ["a_label_document", "a_text_label_document"])
def test_gpt_neox_labels_are_the_mask(tmp_path, out, clean, name):
    labels = [[-100] * (number % 3) + row[number % 3 :] for number, row in enumerate(clean)]
    write_megatron(tmp_path / "in/a_text_document", clean, "<i4")
    write_megatron(tmp_path / "in" / name, labels, "<i4")
    assert shardsmith.verify(tmp_path / "in", GPT2).documents == 30
    assert repaired(tmp_path / "in/a_text_document", out, shard_bytes=2000) == clean
    assert [row["labels"] for row in rows(out)] == labels
    with pytest.raises(shardsmith.ConfigError, match="holds no loss mask"):
        shardsmith.repair(tmp_path / "in", tmp_path / "unmasked", GPT2, format="megatron")
    assert kinds(tmp_path / "in" / name, GPT2) == ["label_shard"]
    write_megatron(tmp_path / "in" / name, [[*row[1:], -100] for row in clean], "<i4")
    assert kinds(tmp_path / "in", GPT2) == ["bad_mask"]
    write_megatron(tmp_path / "in" / name, labels[1:], "<i4")
    assert kinds(tmp_path / "in", GPT2) == ["bad_mask"]


def test_labels_under_another_name_are_no_documents(tmp_path, out, clean):
    write_flat(tmp_path / "in/train.bin", joined(clean), "<i4")
    write_flat(tmp_path / "in/train_labels.bin", joined([-100, -100, *row[2:]] for row in clean), "<i4")
    with pytest.raises(shardsmith.DataError, match=r"train_labels\.bin: it holds runs of -100"):
        shardsmith.repair(tmp_path / "in", out, GPT2)


@pytest.mark.parametrize(
    ("name", "write_as"),
    [("b.bin", write_megatron), ("b.bin", write_llmc), ("b.bin", write_flat), ("b.npy", write_flat)],
)
def test_an_empty_shard_is_named_and_repair_leaves_it_out(tmp_path, out, clean, name, write_as):
    write_megatron(tmp_path / "in/a", clean)
    path = write_as(tmp_path / "in" / name, [])
    if write_as is write_megatron:
        path.with_suffix(".idx").write_bytes(b"MMIDIDX\0\0" + struct.pack("<QBQQq", 1, 8, 0, 1, 0))
    assert [(each.kind, each.shard) for each in faults(tmp_path / "in", GPT2)] == [("empty_shard", name)]
    assert repaired(tmp_path / "in", out) == clean


def test_a_shard_that_repeats_another_is_found_by_its_documents(tmp_path, clean):
    first = write_flat(tmp_path / "a.bin", joined(clean))
    shutil.copy(first, tmp_path / "copy.bin")
    os.link(first, tmp_path / "link.bin")
    write_datatrove(tmp_path / "other/shuffled.ds", clean[::-1], "<u4")
    write_rows(tmp_path / "other/table.parquet", clean)
    found = faults(tmp_path, GPT2)
    assert [(each.kind, each.shard) for each in found] == [
        ("duplicate_shard", name) for name in ("copy.bin", "link.bin", "other/shuffled.ds", "other/table.parquet")
    ]
    assert "the same 30 documents as a.bin" in found[0].cause
    assert shardsmith.verify(tmp_path, GPT2, allow_duplicates=True).documents == 150


def test_shards_that_differ_in_one_id_or_hold_one_document_are_no_copies(tmp_path):
    write_megatron(tmp_path / "a", [[262, 286, 290, 287, E], [286, E]])
    write_megatron(tmp_path / "b", [[286, 262, 290, 287, E], [286, E]])
    for name in "cd":
        write_megatron(tmp_path / name, [[262, E]])
    assert shardsmith.verify(tmp_path, GPT2).documents == 6


def test_an_output_of_ours_may_hold_the_same_documents_from_two_sources(tmp_path, out):
    for name in "ab":
        write(tmp_path / f"in/{name}.parquet", CLEAN_TEXTS)
    shardsmith.run(tmp_path / "in", out, GPT2, allow_duplicates=True)
    assert shardsmith.verify(out).documents == 60


def test_another_tokenizers_ids_are_not_written(tmp_path, out, oracle):
    path = write_megatron(tmp_path / "a", framed(oracle, "smollm", CLEAN_TEXTS, E))
    done = cli("repair", path, "-o", out, "-t", GPT2)
    assert (done.returncode, "another tokenizer's" in done.stderr, "--from-tokenizer" in done.stderr) == (1, True, True)
    assert not (out / "manifest.json").exists()


def test_one_noncanonical_row_stops_a_repair_until_it_is_dropped_or_kept(tmp_path, out, clean):
    # "the" over and over, a letter at a time.
    given = [*clean[:20], [83, 71, 68, 220] * 40 + [E], *clean[20:]]
    path = write_megatron(tmp_path / "a", given)
    with pytest.raises(shardsmith.DataError, match=r"In document 20, .* noncanonical='drop'"):
        shardsmith.repair(path, out, GPT2)
    shardsmith.repair(path, out, GPT2, noncanonical="drop")
    assert (ids(out), [(row["row"], row["reason"]) for row in rejects(out)]) == (clean, [(20, "wrong_tokenizer")])
    assert repaired(path, tmp_path / "kept", noncanonical="keep") == given
    assert "1 document(s) re-encode differently" in shardsmith.verify(path, GPT2, noncanonical="keep").notes[0]


def test_garbage_deep_in_a_large_file_and_in_one_tiny_file_of_many(tmp_path, out, clean):
    garbage = [*random.Random(0).choices(range(300, 50_000), k=17_000), E]
    write_megatron(tmp_path / "in/large", [*clean * 3000, garbage, *clean * 300], "<i4")
    for number in range(40):
        write_megatron(tmp_path / f"in/tiny{number}", [clean[number % 30], garbage[-200:]][: 1 + (number == 7)])
    assert (tmp_path / "in/large.bin").stat().st_size > 16 << 20
    with pytest.raises(shardsmith.DataError) as caught:
        shardsmith.repair(tmp_path / "in", out, GPT2, format="megatron", allow_duplicates=True)
    assert sorted(caught.value.result.unreadable_files) == ["large.bin", "tiny7.bin"]
