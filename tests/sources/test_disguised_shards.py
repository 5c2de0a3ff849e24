"""Numbers that pass for ids and are no text, and clean files whose shape resembles a fault."""

import struct

import numpy as np
import pytest

import shardsmith
from tests.support import (
    CLEAN_TEXTS,
    GPT2,
    GPT2_EOS,
    MATERIAL,
    faults,
    framed,
    joined,
    kinds,
    repaired,
    write_flat,
    write_megatron,
    write_rows,
)
from tests.support.filler import write_litdata

E = GPT2_EOS
MISTRAL = MATERIAL / "mistral"


def kinds_by_shard(*arguments):
    return {finding.shard: finding.kind for finding in faults(*arguments)}


@pytest.mark.parametrize(("name", "eos"), [("gpt2", E), ("neox", 0)])
def test_numbers_before_between_and_after_documents(tmp_path, out, oracle, name, eos):
    lists = framed(oracle, name, CLEAN_TEXTS, eos)
    records = [np.array(row, "<u2").tobytes() for row in lists]
    data = b"".join(records)
    files = {
        "documents.bin": (struct.pack("<I", 30) + data, "unknown_header"),
        "big-endian-count.bin": (struct.pack(">I", len(data) // 2) + data, "unknown_header"),
        "line.bin": (b"#tokens v1\n\n" + data, "unknown_header"),
        "documents-last.bin": (data + struct.pack("<I", 30), "unknown_footer"),
        "count-last.bin": (data + struct.pack("<Q", len(data) // 2), "unknown_footer"),
        "short-lengths.bin": (b"".join(struct.pack("<H", len(each) // 2) + each for each in records), "other_format"),
        "lengths.bin": (b"".join(struct.pack("<I", len(each) // 2) + each for each in records), "other_format"),
        "sizes.bin": (b"".join(struct.pack("<Q", len(each)) + each for each in records), "other_format"),
        "swapped.bin": (np.array(joined(lists), ">u2").tobytes(), "other_format"),
    }
    if eos == 0:
        files["offsets.bin"] = np.cumsum([0, *map(len, lists)], dtype="<i8").tobytes(), "other_format"
        files["fields.bin"] = struct.pack("<2I", 50257, 1024) + data, "unknown_header"
    for file, (content, _) in files.items():
        write_flat(tmp_path / "in" / file, [], header=content)
    assert kinds_by_shard(tmp_path / "in", MATERIAL / name) == {file: kind for file, (_, kind) in files.items()}
    with pytest.raises(shardsmith.DataError, match="start with their length in 4 bytes"):
        shardsmith.repair(tmp_path / "in/lengths.bin", out, MATERIAL / name)


def test_a_first_document_that_reads_as_a_small_number_is_text(tmp_path, out, oracle):
    lists = framed(oracle, "gpt2", ["5! is 120.", *CLEAN_TEXTS], E)
    assert lists[0][:2] == [20, 0]
    assert repaired(write_flat(tmp_path / "a.bin", joined(lists)), out) == lists


def test_litdata_items_that_are_long_lists(tmp_path, clean):
    items = [np.full(len(row), 8, "<u4").tobytes() + np.array(row, "<i8").tobytes() for row in clean]
    assert kinds(write_litdata(tmp_path / "chunk-0-0.bin", items), GPT2) == ["other_format"]


def test_shifted_labels_beside_their_tokens(tmp_path, out, clean):
    stream = joined(clean)
    write_flat(tmp_path / "in/train.bin", stream)
    labels = write_flat(tmp_path / "in/train_labels.bin", [*stream[1:], E], "<i4")
    assert kinds_by_shard(tmp_path / "in", GPT2) == {"train_labels.bin": "label_shard"}
    with pytest.raises(shardsmith.DataError, match=r"labels of train\.bin"):
        shardsmith.repair(tmp_path / "in", out, GPT2)
    write_flat(labels, joined(clean[:7]))
    assert shardsmith.verify(tmp_path / "in", GPT2).ok


@pytest.mark.parametrize("name", ["gpt2", "mistral"])
def test_a_document_goes_on_in_the_second_of_two_files(tmp_path, out, clean, with_bos, name):
    lists = clean if name == "gpt2" else with_bos
    # With a BOS, the sizes do not matter.
    stream, cut = joined(lists), len(joined(lists[: 20 if name == "gpt2" else 5])) + 7
    write_flat(tmp_path / "in/train_0.bin", stream[:cut])
    write_flat(tmp_path / "in/train_1.bin", stream[cut:])
    assert shardsmith.verify(tmp_path / "in", MATERIAL / name).ok
    assert joined(repaired(tmp_path / "in", out, MATERIAL / name)) == stream


def test_two_files_that_only_separate_their_documents_are_not_joined(tmp_path, out):
    write_flat(tmp_path / "in/train_0.bin", [15496, 995, E, 464, 3290, 13])
    write_flat(tmp_path / "in/train_1.bin", [32, 3797, E, 3666, 1438])
    assert repaired(tmp_path / "in", out) == [[15496, 995, E], [464, 3290, 13, E], [32, 3797, E], [3666, 1438, E]]


@pytest.mark.parametrize("pad", [13, 272])
def test_rows_that_were_padded_before_they_got_their_eos(tmp_path, out, with_bos, pad):
    length = max(map(len, with_bos)) + 3
    path = write_megatron(tmp_path / "a", [[*row[:-1], *[pad] * (length - len(row)), 2] for row in with_bos])
    assert kinds(path, MISTRAL) == ["padding_suspected"]
    assert repaired(path, out, MISTRAL, input_pad_id=pad) == with_bos


def test_a_few_zeros_before_an_eos_and_a_row_of_spaces(tmp_path, clean):
    write_megatron(tmp_path / "in/zeros", [*clean[:9], [*clean[9][:-1], 0, 0, 0, 0, E]])
    write_megatron(tmp_path / "in/spaces", [*clean[10:], [220] * 300])
    found = {each.shard for each in faults(tmp_path / "in", GPT2) if each.kind == "padding_suspected"}
    assert found == {"zeros.bin", "spaces.bin"}


def test_joined_rows_that_are_padded_with_spaces(tmp_path, out, clean):
    length = max(map(len, clean)) + 20
    padded = [row + [220] * (length - len(row)) for row in clean]
    path = write_rows(tmp_path / "a.parquet", [joined(padded[row : row + 2]) for row in range(0, 30, 2)])
    with pytest.raises(shardsmith.ConfigError, match="input_pad_id=220"):
        shardsmith.repair(path, out, GPT2)
    assert joined(repaired(path, out, input_pad_id=220)) == joined(clean)


def test_a_run_of_text_that_spans_windows_is_no_padding(tmp_path, out, oracle):
    stream = joined(framed(oracle, "gpt2", [CLEAN_TEXTS[0], "He said" + " no" * 300 + " and left.", CLEAN_TEXTS[1]], E))
    windows = [stream[start : start + 32] for start in range(0, len(stream), 32)]
    assert repaired(write_rows(tmp_path / "a.parquet", windows), out, windows=True) == windows


def test_a_tiny_file_of_small_ids_keeps_its_width(tmp_path, out):
    assert repaired(write_flat(tmp_path / "a.bin", [3, 2, 1]), out, MATERIAL / "t5") == [[3, 2, 1]]


def test_a_merged_shard_beside_its_parts(tmp_path, out, clean):
    for name, lists in {"a": clean[:12], "b": clean[12:], "merged": clean}.items():
        write_megatron(tmp_path / "in" / name, lists)
    assert kinds_by_shard(tmp_path / "in", GPT2) == {"merged.bin": "duplicate_shard"}
    with pytest.raises(shardsmith.ConfigError, match=r"merged\.bin seems to be merged"):
        shardsmith.repair(tmp_path / "in", out, GPT2)
    assert repaired(tmp_path / "in", out, allow_duplicates=True) == clean + clean
