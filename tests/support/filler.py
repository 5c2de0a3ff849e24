"""Token files as other tools write them, and a seeded maker of files with headers, filler and padding."""

import io
import json
import struct
from typing import NamedTuple

import numpy as np

from tests.support import joined, write_datatrove, write_flat, write_llmc, write_megatron, write_rows


class Model(NamedTuple):
    """A tokenizer's special ids, and the type in which its ids are stored."""

    name: str
    bos: int | None
    eos: int
    dtype: str
    fillers: list[int]
    """Ids to fill with: 0, EOS, other special tokens, a word, and one outside the vocabulary."""


MODELS = {
    "gpt2": Model("gpt2", None, 50256, "<u2", [0, 0, 50256, 1, 1234, 65535]),
    "llama3": Model("llama3", 128000, 128001, "<u4", [0, 128000, 128001, 128004, 128010, 220, 1234, 2**32 - 1]),
    "mistral": Model("mistral", 1, 2, "<u2", [0, 1, 2, 13, 1234, 65535]),
    "smollm": Model("smollm", None, 0, "<u2", [0, 0, 5, 1234, 65535]),
}

RUNS = [
    "=" * 6000,
    "!" * 3000 + " wow",
    "Title\n" + "=" * 700 + "\nbody\n" + "-" * 900,
    " " * 2500 + "x = 1",
    "\t" * 300 + "return",
    "\n" * 1200 + "after the gap" + "\n" * 700,
    "0 " * 1500,
    "0," * 900 + "\n" + "0\t" * 400,
    "0" * 2000,
    "table = [\n" + ("    " + "0.0, " * 40 + "\n") * 20 + "]",
    "!important rule",
    "! ! ! " * 200,
    "." * 1000 + " 17",
    "#" * 800 + "\n# Section\n" + "#" * 800,
    "a" * 4000,
    "He said " + "no " * 600 + "and left.",
    "─" * 500,
    "哈" * 400,
    "\0" * 300 + "binary",
    *(" " * (4 * depth) + f"if depth > {depth}:\n" + " " * (4 * depth + 4) + "pass" for depth in range(1, 9)),
]
"""Real text with long runs of one token."""


def write_litgpt(path, ids, dtype="<u2"):
    header = b"LITPKDS" + struct.pack("<QBQ", 1, {"<u2": 8, "<u4": 4}[dtype], len(ids))
    return write_flat(path, ids, dtype, header)


def write_litdata(path, items):
    offsets = 4 * (len(items) + 2) + np.cumsum([0, *map(len, items)])
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(np.array([len(items), *offsets], "<u4").tobytes() + b"".join(items))
    return path


def unknown_headers(lists, dtype):
    """Return headers that belong to no supported format, by name."""
    lengths, width = np.array([len(ids) for ids in lists]), np.dtype(dtype).itemsize
    count, ends = int(lengths.sum()), np.cumsum([0, *lengths])
    described = json.dumps({"dtype": dtype, "tokens": count}).encode().ljust(64)
    return {
        "magic": b"TOKS" + struct.pack("<IQ", 1, count),
        "count": struct.pack("<I", count),
        "wide count": struct.pack("<Q", count),
        "fields": struct.pack("<4I", 4242, 1, count, width),
        "padded fields": struct.pack("<3i1012x", 777, 3, count),
        "json": described,
        "sized json": struct.pack("<I", 64) + described,
        "offsets": np.array([len(lists), *ends], "<u4").tobytes(),
        "byte offsets": np.array(ends * width, "<u8").tobytes(),
        "lengths": np.array(lengths, "<u4").tobytes(),
    }


def saved_array(ids, dtype):
    np.save(buffer := io.BytesIO(), np.array(ids, dtype))
    return buffer.getvalue()


PLACES = ["head", "middle", "tail", "each", "rows", "hole"]
CONTAINERS = ["flat", "flat", "flat", "npy", "saved", "llmc", "litgpt", "header", "megatron", "datatrove", "parquet"]


def write_faulty(folder, lists, model, seeded):
    """Write these documents with filler in a random place and container. Return the path and what was done."""
    id, container, place = (seeded.choice(each) for each in (model.fillers, CONTAINERS, PLACES))
    # A few words before a document are text, for all that anyone can tell.
    run = [id] * seeded.choice([300, 5000] if id == 1234 else [3, 20, 300, 5000])
    filled, at = [list(ids) for ids in lists], seeded.randrange(len(lists) - 1)
    if container == "header" and seeded.random() < 0.7:
        place = "nowhere"
    if place == "hole" and (id in (model.eos, 13, 220, 1234) or len(run) < 20):
        place = "middle"
    if place == "head":
        filled[0] = run + filled[0]
    elif place == "middle":
        filled[at] += run
    elif place == "tail":
        filled[-1] += run
    elif place == "hole":
        filled[at][3:3] = run
    elif place == "each":
        filled = [ids + [id] * seeded.randrange(12) for ids in filled]
    elif place == "rows":
        length = max(map(len, filled)) + seeded.randrange(3)
        filled = [ids + [id] * (length - len(ids)) for ids in filled]
    if seeded.random() < 0.5:
        filled = [joined(filled[row : row + 2]) for row in range(0, len(filled), 2)]
    stream, dtype = joined(filled), model.dtype
    if container == "header":
        container, header = seeded.choice(sorted(unknown_headers(filled, dtype).items()))
        path = write_flat(folder / "a.bin", stream, dtype, header)
    elif container == "saved":
        path = write_flat(folder / "a.bin", [], dtype, saved_array(stream, dtype))
    elif container == "megatron":
        signed = [np.array(ids, dtype).view("<i4").tolist() for ids in filled] if dtype == "<u4" else filled
        path = write_megatron(folder / "a", signed, dtype.replace("u4", "i4"))
    elif container == "datatrove":
        path = write_datatrove(folder / "a.ds", filled, dtype)
    elif container == "parquet":
        path = write_rows(folder / "a.parquet", filled)
    else:
        write = {"llmc": write_llmc, "litgpt": write_litgpt}.get(container, write_flat)
        path = write(folder / ("a.npy" if container == "npy" else "a.bin"), stream, dtype)
    return path, f"{model.name}: {container}, id {id} x {len(run)} at {place}"
