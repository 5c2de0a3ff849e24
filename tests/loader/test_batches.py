"""`Loader` gives the stored sequences in order, and says where they came from."""

import pickle
import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import shardsmith
from shardsmith import ConfigError, Loader
from shardsmith.formats import flat
from shardsmith.loader.spans import Layout, Span, build_arrays
from tests.support import GPT2, GPT2_EOS, gpt2_words, manifest, shard_paths, write, write_rows
from tests.support.loading import NAMES, assert_batch, expected_sequences, same_batches

SMALL_SHARDS = {"shard_tokens": 3000}
CASES = {
    "best fit": ("text", "parquet", {"seq_len": 32}),
    "concatenated": ("text", "parquet", {"seq_len": 32, "strategy": "concatenate"}),
    "uint16 in Parquet": ("text", "parquet", {"seq_len": 32, "dtype": "uint16"}),
    "OLMo rows": ("text", "olmo", {"seq_len": 32}),
    "32-bit Megatron": ("text", "megatron", {"dtype": "int32"}),
    **{f"{name} documents": ("text", name, {}) for name in ("parquet", "megatron", "datatrove", "olmo", "llmc")},
    **{f"{name} chat rows": ("chat", name, {"seq_len": 32}) for name in ("parquet", "olmo")},
    **{f"{name} conversations": ("chat", name, {}) for name in ("parquet", "olmo", "datatrove")},
}


def test_a_batch_has_the_literal_ids_labels_and_positions(tmp_path):
    shardsmith.run(write(tmp_path / "a.parquet", ["Hello world", "Hi"], id=["x", "y"]), tmp_path / "tokens", GPT2)
    shardsmith.pack(tmp_path / "tokens", tmp_path / "packed", seq_len=7)
    loader = Loader(tmp_path / "packed", global_batch=1)
    [batch] = loader
    end = GPT2_EOS
    # GPT-2 pads with EOS, and only the EOS of a document is trained.
    assert {name: values.tolist() for name, values in batch.items()} == {
        "input_ids": [[17250, end, 15496, 995, end, end, end]],
        "labels": [[-100, end, -100, 995, end, -100, -100]],
        "position_ids": [[0, 1, 0, 1, 2, 0, 1]],
    }
    whole = {"piece": 0, "starts_document": True, "ends_document": True, "exact": True, "is_chat": False}
    shared = {"origin": str(tmp_path / "tokens"), "source": "a.parquet", "sequence": 0} | whole
    assert loader.documents(0) == [
        {"row": 1, "id": "y", "offset": 0, "tokens": 2} | shared,
        {"row": 0, "id": "x", "offset": 2, "tokens": 3} | shared,
    ]


def check_epoch(output, global_batch, world_size, seq_len=None, split="train"):
    expected, size = expected_sequences(output, seq_len, split), global_batch // world_size
    for rank in range(world_size):
        loader = Loader(output, global_batch, rank, world_size, seq_len=seq_len, split=split)
        assert len(loader) == len(expected) // global_batch > 0
        for step, batch in enumerate(loader):
            sequences = expected[step * global_batch + rank * size :][:size]
            assert_batch(batch, sequences)
            keys = ("sequence", "source", "row", "offset", "tokens")
            assert [tuple(map(piece.get, keys)) for piece in loader.documents(step)] == [
                (number, *piece[1:]) for number, sequence in enumerate(sequences) for piece in sequence["pieces"]
            ]


@pytest.mark.parametrize("case", CASES)
def test_every_format_gives_its_stored_rows_on_any_number_of_ranks(packed, case):
    kind, format, options = CASES[case]
    output = packed(kind, format, **options, **SMALL_SHARDS)
    assert len(shard_paths(output)) > 1
    for world_size in 1, 3:
        check_epoch(output, 12, world_size, seq_len=32)


@settings(max_examples=15)
@given(st.sampled_from(["parquet", "llmc"]), st.integers(1, 3), st.integers(1, 4), st.integers(20, 700))
def test_windows_of_any_length_run_on_across_shards(packed, format, world_size, size, seq_len):
    check_epoch(packed("text", format, **SMALL_SHARDS), world_size * size, world_size, seq_len)


@pytest.mark.parametrize("seq_len", [256, 257, 65536, 65537])
def test_positions_are_right_at_the_limits_of_narrow_types(seq_len):
    layout = Layout(np.array([0, seq_len + 3, 2 * seq_len, 3 * seq_len]), np.zeros(3, bool))
    batch = build_arrays(Span(np.ones(3 * seq_len, np.uint16), None, layout), seq_len)
    whole = list(range(seq_len))
    assert batch["position_ids"].tolist() == [whole, [0, 1, 2, *whole[:-3]], whole]


def test_each_split_is_read_alone(packed):
    output = packed("text", seq_len=32, val_fraction=0.2)
    check_epoch(output, 4, 2)
    check_epoch(output, 4, 2, split="val")


def test_documents_have_their_ids_and_kept_columns(packed):
    pieces = Loader(packed("text", "megatron", **SMALL_SHARDS), 16, seq_len=32).documents(3)
    assert len(pieces) > 16
    assert all(
        (piece["id"], piece["stars"]) == (f"{piece['source'][0]}-{piece['row']}", piece["row"]) for piece in pieces
    )


@pytest.mark.parametrize("options", [{"seq_len": 2048}, {}], ids=["rows", "documents"])
def test_pages_hold_what_arrow_reads_from_the_row_groups(packed, options):
    output = packed("large", **options)
    [path] = shard_paths(output)
    table = pq.read_table(path)
    assert pq.read_metadata(path).num_row_groups > 1
    batches = list(Loader(output, 7, seq_len=2048))
    ids, labels, positions = (np.concatenate([batch[name].ravel() for batch in batches]) for name in NAMES)
    stored = {name: table[name].combine_chunks().flatten().to_numpy()[: len(ids)] for name in ("input_ids", "labels")}
    lengths = (
        table["seq_lengths"].combine_chunks().flatten() if options else table["labels"].combine_chunks().value_lengths()
    )
    starts = np.union1d(np.cumsum(lengths), np.arange(0, len(ids), 2048))
    assert np.array_equal(np.flatnonzero(positions == 0), starts[starts < len(ids)])
    assert np.array_equal(ids, stored["input_ids"])
    assert np.array_equal(labels, np.where(positions == 0, -100, stored["labels"]))


def test_the_page_of_a_long_document_is_fetched_once_for_all_its_steps(tmp_path, out):
    words = random.Random(0).choices(gpt2_words(), k=200_000)
    shardsmith.repair(write_rows(tmp_path / "rows.parquet", [[*words, GPT2_EOS]]), tmp_path / "tokens", GPT2)
    shardsmith.pack(tmp_path / "tokens", out)
    loader = Loader(out, 4, seq_len=2048, prefetch=0)
    first = loader[0]
    shard_paths(out)[0].unlink()
    ids = np.concatenate([batch["input_ids"].ravel() for batch in [first, *list(loader)[1:]]])
    assert ids.tolist() == words[: 24 * 8192]


@pytest.mark.parametrize("options", [{"seq_len": 32}, {}], ids=["rows", "documents"])
def test_provenance_in_several_row_groups_is_followed(packed, monkeypatch, options):
    monkeypatch.setattr(flat, "_GROUP_ROWS", 17)
    output = packed("text", "olmo", seed=17, **options)
    assert pq.read_metadata(next(output.glob("shards/*.parquet"))).num_row_groups > 10
    check_epoch(output, 10, 2, seq_len=32)


@pytest.mark.parametrize("name", ["packed", "shuffled"])
def test_the_outputs_of_the_release_are_read(golden, name):
    output = golden / "outputs" / name
    check_epoch(output, 2, 2, seq_len=manifest(output)["recipe"]["packing"]["seq_len"] or 5)


@settings(max_examples=20)
@given(st.data(), st.sampled_from([None, 0, 1, 5]))
def test_a_batch_does_not_depend_on_the_steps_before_it(packed, data, prefetch):
    output = packed("text", seq_len=32, **SMALL_SHARDS)
    clean, loader = Loader(output, 4, prefetch=0), Loader(output, 4, prefetch=prefetch)
    runs = st.tuples(st.integers(0, len(loader) - 1), st.sampled_from([1, 1, 3, -2]), st.integers(1, 12))
    for first, stride, count in data.draw(st.lists(runs, min_size=1, max_size=4)):
        for step in range(len(loader))[first::stride][:count]:
            batch = loader[np.int64(step)]
            assert same_batches(batch, clean[step])
            batch["input_ids"][:] = 0


def test_threads_share_a_loader_and_a_used_one_can_be_pickled(packed, monkeypatch):
    output = packed("text", seq_len=32, **SMALL_SHARDS)
    monkeypatch.chdir(output.parent)
    loader, expected = Loader(output.name, 2), expected_sequences(output)
    with ThreadPoolExecutor(8) as pool:
        for step, batch in enumerate(pool.map(loader.__getitem__, range(len(loader)))):
            assert_batch(batch, expected[2 * step :][:2])
    monkeypatch.undo()
    copy = pickle.loads(pickle.dumps(loader))
    assert same_batches(copy[-1], loader[len(loader) - 1])
    # Grain restores a checkpoint only if the source has the same `repr`.
    arguments = "global_batch=2, rank=0, world_size=1, seq_len=32, split='train'"
    assert repr(copy) == f"Loader('{output}', {arguments}, fingerprint={loader.fingerprint!r})"


def test_using_a_loader_imports_no_heavy_library(packed):
    script = (
        "import shardsmith, sys; loader = shardsmith.Loader(sys.argv[1], 4); list(loader); loader.documents(0);"
        "print(*{name.partition('.')[0] for name in sys.modules})"
    )
    command = [sys.executable, "-c", script, packed("text", seq_len=32, **SMALL_SHARDS)]
    loaded = set(subprocess.run(command, capture_output=True, text=True, check=True).stdout.split())
    assert "numpy" in loaded
    assert not loaded & {"ray", "tokenizers", "tiktoken", "matplotlib", "torch", "grain", "numba", "duckdb"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"global_batch": 0}, "global_batch is 0. Give a whole number of 1 or more"),
        ({"global_batch": 4.0}, "global_batch is 4.0"),
        ({"rank": "1", "world_size": 2}, "rank is '1'"),
        ({"rank": 2, "world_size": 2}, "Give a rank from 0 to 1"),
        ({"world_size": 3}, "cannot be divided equally among a world_size of 3"),
        ({"seq_len": 64}, "holds sequences of 32 ids, so it cannot give ones of 64. Drop seq_len"),
        ({"global_batch": 5000}, "do not fill one batch of 5,000. Lower global_batch"),
        ({"split": "val"}, "has no split 'val'"),
        ({"prefetch": -1}, "prefetch is -1"),
    ],
)
def test_bad_arguments_are_refused_with_a_remedy(packed, options, message):
    with pytest.raises(ConfigError, match=message):
        Loader(packed("text", seq_len=32, **SMALL_SHARDS), **{"global_batch": 4} | options)


def test_an_output_must_be_shuffled_and_have_a_sequence_length(packed):
    output = packed("text", "megatron", **SMALL_SHARDS)
    with pytest.raises(ConfigError, match=r"is not shuffled.*Run `shardsmith pack "):
        Loader(manifest(output)["origins"][0]["path"], 4, seq_len=8)
    with pytest.raises(ConfigError, match=r"holds whole documents of any length\. Give seq_len"):
        Loader(output, 4)
    loader = Loader(output, 4, seq_len=8)
    for read in loader.__getitem__, loader.documents:
        with pytest.raises(IndexError, match=f"There is no step {len(loader)}"):
            read(len(loader))
