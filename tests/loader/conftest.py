"""Packed outputs that the loader's tests share. No test changes them."""

import functools

import numpy as np
import pyarrow as pa
import pytest

import shardsmith
from tests.support import GPT2, GPT2_EOS, gpt2_words, prose, write, write_rows
from tests.support.chat import SMOL, talk, write_chat


@pytest.fixture(scope="session")
def packed(tmp_path_factory):
    """A function that packs "text", "chat" or "large" with some options, once, and returns the folder."""
    root = tmp_path_factory.mktemp("loader")

    @functools.cache
    def tokenize(kind, format):
        output = root / f"{kind}-{format}"
        if kind == "text":
            write(root / "in/a.parquet", prose(150, seed=1), id=[f"a-{row}" for row in range(150)], stars=range(150))
            write(root / "in/b.parquet", prose(100, seed=2), id=[f"b-{row}" for row in range(100)], stars=range(100))
            shardsmith.run(root / "in", output, GPT2, keep_columns=["stars"])
        elif kind == "chat":
            talks = [talk(*prose(4, seed=number, longest=12)) for number in range(60)]
            # OLMo needs an EOS that ends no turn.
            shardsmith.run(write_chat(root / "chat.jsonl", talks), output, SMOL, format=format, eos="<|endoftext|>")
        else:
            shardsmith.repair(_write_large(root / "large.parquet"), output, GPT2, format=format)
        return output

    @functools.cache
    def pack(kind, format="parquet", **options):
        # Only an input that is in OLMo's format already may bring a loss mask to it.
        tokens = tokenize(kind, "olmo" if format == "olmo" and kind != "text" else "parquet")
        output = tmp_path_factory.mktemp("packed")
        shardsmith.pack(tokens, output, format=format, **options)
        return output

    return pack


def _write_large(path):
    """Write 2.7 M random tokens with a loss mask. That takes several row groups, and files with block checksums."""
    rng = np.random.default_rng(0)
    offsets = np.append(0, rng.integers(50, 1300, 4000).cumsum()).astype(np.int32)
    ids = rng.choice(np.array(gpt2_words(), np.int32), offsets[-1])
    ids[offsets[1:] - 1] = GPT2_EOS
    is_prompt = np.arange(len(ids)) - np.repeat(offsets[:-1], np.diff(offsets)) < 20
    labels = pa.ListArray.from_arrays(offsets, np.where(is_prompt, -100, ids))
    return write_rows(path, pa.ListArray.from_arrays(offsets, ids), labels=labels)
