"""Binary shards whose files contradict each other: a quick error with the cause, and never a crash."""

import gzip
import shutil
import struct
import tracemalloc

import numpy as np
import pytest

import shardsmith
from tests.support import (
    GPT2,
    GPT2_EOS,
    cli,
    faults,
    framed,
    ids,
    joined,
    kinds,
    megatron_index,
    prose,
    write,
    write_datatrove,
    write_flat,
    write_llmc,
    write_megatron,
)

E = GPT2_EOS


@pytest.fixture
def clean(oracle):
    lists = framed(oracle, "gpt2", prose(20), E)
    assert len(joined(lists)) > 256
    return lists


def starts(lengths):
    return np.cumsum([0, *lengths[:-1]])


@pytest.mark.parametrize("declared", ["index", "index and pointers", "metadata", "option", "header"])
def test_sixteen_bit_ids_declared_as_thirty_two(tmp_path, out, clean, declared):
    options, lengths = {}, [len(row) for row in clean]
    if declared.startswith("index"):
        path = write_megatron(tmp_path / "in/a", clean)
        path.with_suffix(".idx").write_bytes(megatron_index(lengths, starts(lengths) * (2, 4)[" " in declared], code=4))
    elif declared == "metadata":
        path = write_datatrove(tmp_path / "in/a.ds", clean)
        path.with_suffix(".ds.metadata").write_text(f"gpt2|4\n{sum(lengths)}\n")
    elif declared == "header":
        path = write_flat(
            tmp_path / "in/a.bin", joined(clean), header=struct.pack("<3i1012x", 20240801, 7, sum(lengths))
        )
    else:
        path, options = write_flat(tmp_path / "in/a.npy", joined(clean)), {"input_dtype": "uint32"}
    (finding,) = faults(path, GPT2, **options)
    assert (finding.kind, "likely 16-bit" in finding.cause) == ("wrong_width", True)
    with pytest.raises(shardsmith.DataError, match="input_dtype='uint16'"):
        shardsmith.repair(path, out, GPT2, **options)
    shardsmith.repair(path, out, GPT2, input_dtype="uint16")
    assert ids(out) == clean


def test_thirty_two_bit_ids_declared_as_sixteen(tmp_path, clean):
    path = write_flat(tmp_path / "a.npy", joined(clean), "<u4")
    assert shardsmith.verify(path, GPT2).documents == 20
    assert "likely 32-bit" in faults(path, GPT2, input_dtype="uint16")[0].cause


def test_ids_that_have_wrapped_around_in_sixteen_bits(tmp_path, oracle):
    wrapped = [np.array(row).astype(np.uint16) for row in framed(oracle, "llama3", prose(5), 128001, 128000)]
    assert "wrapped around" in faults(write_megatron(tmp_path / "a", wrapped), GPT2.parent / "llama3")[0].cause


@pytest.mark.parametrize("write_as", [write_flat, write_llmc])
def test_a_flat_file_with_no_eos_fails(tmp_path, out, clean, write_as):
    path = write_as(tmp_path / "train.bin", [id for id in joined(clean) if id != E])
    done = cli("repair", path, "-o", out, "-t", GPT2)
    assert (done.returncode, "nothing says where its documents end" in done.stderr) == (1, True)
    assert not out.exists()
    assert kinds(path, GPT2) == ["no_boundaries"]


@pytest.mark.parametrize("pointers", ["true", "summed", "datatrove", "olmo"])
def test_an_index_whose_lengths_leave_out_the_eos(tmp_path, out, clean, pointers):
    lengths = np.array([len(row) for row in clean])
    if pointers == "datatrove":
        path = write_datatrove(tmp_path / "in/a.ds", clean)
        write_flat(path.with_suffix(".ds.index"), np.cumsum(lengths - 1), "<u8")
    elif pointers == "olmo":
        path = write_flat(tmp_path / "in/a.npy", joined(clean))
        lines = "".join(
            f"{start},{start + length - 1}\n" for start, length in zip(starts(lengths), lengths, strict=True)
        )
        path.with_suffix(".csv.gz").write_bytes(gzip.compress(lines.encode()))
    else:
        path = write_megatron(tmp_path / "in/a", clean)
        path.with_suffix(".idx").write_bytes(megatron_index(lengths - 1, 2 * starts(lengths - (pointers == "summed"))))
    (finding,) = faults(path, GPT2)
    assert ("leave out" in finding.cause, "EOS" in finding.cause) == (True, True)
    assert finding.remedy.endswith("--ignore-index")
    assert shardsmith.repair(path, out, GPT2, ignore_index=True).repairs == {}
    assert ids(out) == clean


def test_pointers_past_two_to_the_31(tmp_path, clean):
    """The file is sparse, and its first two documents are too large to be read."""
    lengths = [1 << 30, 1 << 30, *map(len, clean)]
    with (path := tmp_path / "a.bin").open("wb") as file:
        file.seek(1 << 32)
        file.write(np.array(joined(clean), "<u2").tobytes())
    pointers = 2 * starts(lengths)
    path.with_suffix(".idx").write_bytes(megatron_index(lengths, pointers))
    assert shardsmith.repair(path, tmp_path / "out", GPT2).rejects == {"too_large": 2}
    assert ids(tmp_path / "out") == clean
    path.with_suffix(".idx").write_bytes(megatron_index(lengths, pointers.astype(np.int32)))
    (finding,) = faults(path, GPT2)
    assert (finding.document, "overflowed past 2^31" in finding.cause) == (1, True)


@pytest.mark.parametrize(
    ("name", "edit", "kind", "words"),
    [
        ("m.idx", lambda data: data[:20], "bad_index", "whole Megatron header"),
        ("m.idx", lambda data: data[:-8], "bad_index", "that its header counts take"),
        (
            "m.idx",
            lambda data: data[:18] + struct.pack("<QQ", 1 << 60, 1 << 60) + data[34:],
            "bad_index",
            "counts take",
        ),
        ("m.idx", lambda data: data[:17] + b"\7" + data[18:], "bad_index", "type code 7"),
        ("m.idx", lambda data: data[:34] + struct.pack("<i", -5) + data[38:], "bad_index", "the length -5"),
        ("m.idx", lambda data: data[:-16] + struct.pack("<q", 1 << 62) + data[-8:], "bad_index", "out of order"),
        ("m.bin", lambda data: data[:-11], "cut_short", "cut short"),
        ("m.bin", lambda data: data + b"abcdef", "bad_index", "but the data holds"),
        ("m.bin", lambda data: data + bytes(600), "bad_index", "zeros follow"),
        ("d.ds", lambda data: data[: len(data) // 2], "cut_short", "cut short"),
        ("d.ds.index", lambda data: data[:-3], "bad_index", "8-byte entries"),
        ("d.ds.index", lambda data: data[:-8] + struct.pack("<Q", 1 << 62), "cut_short", "4,611,686,018,427,387,904"),
        ("d.ds.index", lambda data: data[8:16] + data[:8] + data[16:], "bad_index", "has a document from token"),
        ("l.bin", lambda data: data[:500], "bad_header", "inside its llm.c header"),
        ("l.bin", lambda data: data[:-10], "cut_short", "its llm.c header counts"),
        ("l.bin", lambda data: struct.pack("<i", 20240522) + data[4:], "bad_header", "mark no file of tokens"),
        ("f.bin", lambda data: data[:-1], "cut_short", "not a whole number"),
    ],
)
def test_the_cause_is_named_and_little_is_allocated(tmp_path, clean, name, edit, kind, words):
    write_megatron(tmp_path / "m", clean)
    write_datatrove(tmp_path / "d.ds", clean)
    write_llmc(tmp_path / "l.bin", joined(clean))
    write_flat(tmp_path / "f.bin", joined(clean))
    (tmp_path / name).write_bytes(edit((tmp_path / name).read_bytes()))
    tracemalloc.start()
    try:
        (finding,) = faults(tmp_path / name, GPT2)
        assert tracemalloc.get_traced_memory()[1] < 100 << 20
    finally:
        tracemalloc.stop()
    assert (finding.kind, words in finding.cause) == (kind, True), finding


def test_half_a_shard_is_named(tmp_path, clean):
    write_megatron(tmp_path / "a_text_document", clean).with_suffix(".idx").unlink()
    write_megatron(tmp_path / "b", clean).unlink()
    write_datatrove(tmp_path / "c.ds", clean).with_suffix(".ds.loss").write_bytes(b"\1")
    assert kinds(tmp_path, GPT2) == ["bad_index", "missing_shard", "bad_mask"]


def test_one_damaged_shard_costs_only_itself(tmp_path, out, clean):
    for number, name in enumerate("abc"):
        write_megatron(tmp_path / "in" / name, clean[number:] + clean[:number])
    (tmp_path / "in/b.idx").write_bytes(b"")
    with pytest.raises(shardsmith.DataError, match=r"b\.bin: b\.idx does not start") as caught:
        shardsmith.repair(tmp_path / "in", out, GPT2)
    assert caught.value.result.shards_written == 2
    write_megatron(tmp_path / "in/b", clean[::-1])
    assert shardsmith.repair(tmp_path / "in", out, GPT2).shards_written == 1
    # The index is part of the input, so a change to it alone is noticed.
    (tmp_path / "in/c.idx").write_bytes(megatron_index([len(joined(clean))], [0]))
    assert shardsmith.repair(tmp_path / "in", out, GPT2).kept == 41


@pytest.mark.parametrize("name", ["megatron", "datatrove", "olmo", "llmc", "numpy"])
def test_fuzzed_shards_are_read_or_named(tmp_path, clean, name):
    """Many damaged copies go through one call, because loading the tokenizer is what takes time."""
    if name == "numpy":
        (original := tmp_path / "original").mkdir()
        np.save(original / "a.npy", np.array(joined(clean)[:256], np.uint16).reshape(8, 32))
    else:
        shardsmith.run(write(tmp_path / "in.parquet", prose(8, longest=9)), tmp_path / "ours", GPT2, format=name)
        original = tmp_path / "ours/shards"
    seeded = np.random.default_rng(0)
    for number in range(300):
        copy = shutil.copytree(original, tmp_path / f"copies/{number}")
        for path in copy.glob("*.provenance.parquet") if number % 3 else ():
            path.unlink()
        path = seeded.choice(sorted(copy.iterdir()))
        zipped = path.suffix == ".gz" and number % 2
        data = bytearray(gzip.decompress(path.read_bytes()) if zipped else path.read_bytes())
        for at in seeded.integers(min(len(data), seeded.choice([64, 1 << 20])), size=seeded.integers(1, 4)):
            data[at : at + 1] = seeded.choice([b"\0", b"\xff", b"\x7f", b"9", b"", seeded.bytes(1), b"\xff" * 8])
        data = data[: seeded.integers(len(data) + 1)] if number % 5 == 0 else data
        path.write_bytes(gzip.compress(data) if zipped else data)
    found = faults(tmp_path / "copies", GPT2)
    assert len({finding.shard for finding in found}) > 100
    assert all(finding.cause and finding.remedy for finding in found)
    options = {"input_pad_id": "none", "windows": False, "eos": "<|endoftext|>", "max_reject_share": 1}
    with pytest.raises(shardsmith.DataError) as caught:
        shardsmith.repair(tmp_path / "copies", tmp_path / "out", GPT2, allow_duplicates=True, **options)
    result = caught.value.result
    assert result.rows == result.kept + result.rejected
    assert result.kept
