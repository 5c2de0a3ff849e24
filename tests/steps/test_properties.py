"""Seeded property tests. Each compares the vectorized code with a plain Python statement of its rule."""

import itertools
import json
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
import tiktoken
from hypothesis import given, settings
from hypothesis import strategies as st

import shardsmith
from shardsmith.core.batch import Batch, flatten
from shardsmith.core.ledger import Ledger
from shardsmith.steps import padding, tokens
from shardsmith.tokenizer.files import conversion
from shardsmith.tokenizer.files.ranks import Definition
from shardsmith.tokenizer.tokenizers_backend import TokenizersBackend
from tests.support import GPT2, GPT2_EOS, MATERIAL, rejects, rows, write

BOS, EOS, PAD = 1, 2, 0


def sequences(ids, min_size=0):
    return st.lists(st.lists(ids, min_size=min_size, max_size=8), max_size=8)


def batch_of(lists):
    origin = pa.record_batch({"source": pa.repeat("s", len(lists)), "row": np.arange(len(lists))})
    ids, offsets = flatten([np.array(ids, np.int64) for ids in lists])
    return Batch(origin, ids, offsets, mask=ids != 3)


def lists_of(batch):
    return [batch.sequence(row).tolist() for row in range(len(batch))]


@given(sequences(st.integers(1, 4)), st.sampled_from([None, BOS, EOS]))
def test_framing_gives_one_bos_and_one_eos_and_is_idempotent(lists, bos):
    expected = []
    for ids in lists:
        body = list(itertools.dropwhile(lambda id: id == bos, ids))
        while body and body[-1] == EOS:
            body.pop()
        if body:
            expected.append([bos] * (bos is not None) + body + [EOS])
    ledger, again = Ledger(), Ledger()
    framed = tokens.add_bos_eos(batch_of(lists), bos, EOS, ledger)
    assert lists_of(framed) == expected
    assert framed.mask[np.isin(framed.ids, [3, 4])].tolist() == [id == 4 for ids in expected for id in ids if id > 2]
    assert len(expected) + len(ledger.settle().rejects or ()) == len(lists)
    assert lists_of(tokens.add_bos_eos(framed, bos, EOS, again)) == expected
    assert not again.settle().repairs


@given(sequences(st.integers(-2, 11)))
def test_ids_outside_the_vocabulary_or_in_a_gap_are_dropped(lists):
    kept = tokens.check_range(batch_of(lists), 10, np.array([5, 7], np.int32), Ledger())
    assert lists_of(kept) == [ids for ids in lists if set(ids) <= {0, 1, 2, 3, 4, 6, 8, 9}]


@given(sequences(st.integers(0, 4), min_size=1), st.integers(1, 6))
def test_splitting_and_padding_lose_nothing(lists, length):
    pieces = [ids[start : start + length] for ids in lists for start in range(0, len(ids), length)]
    padded = padding.pad(tokens.split(batch_of(lists), length, Ledger()), length, PAD, Ledger())
    assert lists_of(padded) == [piece + [PAD] * (length - len(piece)) for piece in pieces]
    assert padded.mask.tolist() == [at < len(piece) and piece[at] != 3 for piece in pieces for at in range(length)]


@given(
    st.lists(st.text("ab ", min_size=2, max_size=5), unique=True, max_size=25), st.lists(st.text("ab ", max_size=40))
)
def test_any_ranks_convert_to_tiktokens_ids(extra, texts):
    pattern = tiktoken.get_encoding("p50k_base")._pat_str
    ranks = {
        token: rank for rank, token in enumerate([bytes([byte]) for byte in range(256)] + [t.encode() for t in extra])
    }
    converted = TokenizersBackend(conversion.convert(Definition(ranks, pattern, {}, True)), [])
    encoding = tiktoken.Encoding("made up", pat_str=pattern, mergeable_ranks=ranks, special_tokens={})
    assert [ids.tolist() for ids in converted.encode(texts)] == [encoding.encode_ordinary(text) for text in texts]


@settings(max_examples=25)
@given(
    st.lists(st.none() | st.binary(max_size=4) | st.text().map(str.encode), max_size=30),
    st.integers(1, 10),
    st.integers(1, 200),
)
def test_every_row_is_accounted_for(oracle, values, group_rows, shard_bytes):
    values = [b"kept", *values]
    with tempfile.TemporaryDirectory() as folder:
        out = Path(folder, "out")
        shardsmith.run(write(Path(folder, "in"), values, group_rows), out, GPT2, shard_bytes=shard_bytes)
        kept, rejected = rows(out), rejects(out)
    valid = {row: value.decode(errors="ignore") for row, value in enumerate(values) if value}
    good = {row: text for row, text in valid.items() if text.encode() == values[row] and text.strip()}
    expected = [[*ids, GPT2_EOS] for ids in oracle("gpt2", list(good.values()))["ids"]]
    assert [(row["row"], row["input_ids"]) for row in kept] == list(zip(good, expected, strict=True))
    assert sorted(row["row"] for row in kept + rejected) == list(range(len(values)))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["llama3", "neox", "mistral", "deepseek", "t5", "xlm-r", "bert"])
def test_odd_text_is_never_a_mismatch(run_on, out, name):
    seeded = np.random.default_rng(0)
    points = [*range(0x3100), *range(0xFE00, 0x10000), *range(0x1F300, 0x1F700)]
    special = [
        token["content"] for token in json.loads((MATERIAL / name / "tokenizer.json").read_text())["added_tokens"]
    ]
    pieces = [chr(point) for point in seeded.choice(points, 3000)] + [
        " ",
        "\n",
        "▁",
        "##",
        "<0x41>",
        *special[:20],
    ] * 30
    texts = ["a" + "".join(pieces[i] for i in seeded.integers(len(pieces), size=6)) for _ in range(3000)]
    result = run_on(texts, name, max_unknown_share=1, max_reject_share=1)
    assert result.kept == 3000, rejects(out)[:5]
