"""`show --step`, and the steps that `show` gives for a document."""

from collections import defaultdict
from itertools import groupby

import pytest

import shardsmith
from shardsmith import ConfigError
from shardsmith.viewing import training_steps
from tests.support import cli, manifest
from tests.support.loading import assert_batch, expected_sequences

CASES = {
    "rows": ("text", "parquet", {"seq_len": 32}),
    "concatenated": ("text", "parquet", {"seq_len": 32, "strategy": "concatenate"}),
    "windows": ("text", "megatron", {}),
    "chat": ("chat", "olmo", {"seq_len": 32}),
}


@pytest.mark.parametrize("case", CASES)
def test_a_step_shows_each_piece_at_its_place_in_its_document(packed, monkeypatch, case):
    monkeypatch.setattr(training_steps, "_FIRST_REACH", 2)
    kind, format, options = CASES[case]
    output = packed(kind, format, **options, shard_tokens=3000)
    tokens = shardsmith.open_dataset(manifest(output)["origins"][0]["path"])
    whole = {(item["source"], item["row"]): item for item in tokens}
    # This step holds the end of the first shard.
    step = manifest(output)["shards"][0]["tokens"] // (40 * 32)
    shown = shardsmith.show(output, step=step, global_batch=40, seq_len=32, max_tokens=0).documents
    sequences = expected_sequences(output, 32)[step * 40 :][:40]
    pieces = [(number, *piece) for number, sequence in enumerate(sequences) for piece in sequence["pieces"]]
    for document, (number, _, source, row, offset, length) in zip(shown, pieces, strict=True):
        [stretch], original = document.stretches, whole[source, row]
        assert (document.source, document.row, document.batch_sequence, document.steps) == (source, row, number, [step])
        assert stretch.ids == sequences[number]["input_ids"][offset : offset + length]
        span = slice(stretch.position, stretch.position + length)
        assert (stretch.ids, document.length) == (original["input_ids"][span].tolist(), len(original["input_ids"]))
        assert stretch.trained == (original.get("labels", original["input_ids"])[span] != -100).tolist()
        is_last = sequences[number]["pieces"][-1][3] == offset
        assert stretch.padding == (32 - offset - length if is_last else 0)
    last = shown[-1]
    [found] = shardsmith.show(output, shard=last.place, offset=last.stretches[0].offset).documents
    assert (found.row, found.pieces, found.mark.sequence) == (last.row, last.pieces, last.stretches[0].sequence)


@pytest.mark.parametrize("case", ["rows", "windows"])
def test_a_document_names_the_steps_that_saw_it(packed, case):
    kind, format, options = CASES[case]
    output = packed(kind, format, **options, shard_tokens=3000)
    sequences, steps = expected_sequences(output, 32), defaultdict(set)
    for number, sequence in enumerate(sequences[: len(sequences) // 3 * 3]):
        for _, source, row, *_ in sequence["pieces"]:
            steps[source, row].add(number // 3)
    shown = shardsmith.show(output, count=250, global_batch=3, seq_len=32, max_tokens=1).documents
    assert len(shown) == 250
    assert all(document.steps == sorted(steps[document.source, document.row]) for document in shown)
    [document] = shardsmith.show(output, id="a-7", global_batch=3, seq_len=32).documents
    assert document.steps == sorted(steps["a.parquet", 7])


@pytest.mark.parametrize("options", [{"seq_len": 32}, {"format": "megatron"}], ids=["rows", "windows"])
def test_a_mixture_is_read_phase_by_phase_and_each_copy_has_its_steps(packed, out, options):
    tokens = manifest(packed("text", "megatron", shard_tokens=3000))["origins"][0]["path"]
    sources = {name: {"inputs": tokens, "where": f"source = '{name}.parquet'"} for name in "ab"}
    phases = [
        {"name": "main", "tokens": 18_000, "weights": {"a": 1}},
        {"name": "end", "tokens": 3000, "weights": {"b": 1}},
    ]
    shardsmith.pack(output=out, sources=sources, phases=phases, max_epochs=4, **options)
    loader, sequences = shardsmith.Loader(out, 5, seq_len=32), expected_sequences(out, 32)
    names, steps = [], defaultdict(set)
    for step, batch in enumerate(loader):
        assert_batch(batch, sequences[5 * step :][:5])
        for piece in loader.documents(step):
            names.append((piece["mix_phase"], piece["mix_source"], piece["source"]))
            if piece["id"] == "a-7":
                steps[piece["mix_repeat"]].add(step)
    assert [name for name, _ in groupby(names)] == [("main", "a", "a.parquet"), ("end", "b", "b.parquet")]
    assert len(steps) > 1
    for choice in {"id": "a-7"}, {"source": "a.parquet", "row": 7}:
        copies = shardsmith.show(out, global_batch=5, seq_len=32, **choice).documents
        assert {copy.mix_repeat: set(copy.steps) for copy in copies} == steps
        assert {(copy.mix_source, copy.mix_phase) for copy in copies} == {("a", "main")}


def test_the_terminal_names_steps_and_says_why_a_document_has_none(packed):
    output = packed("text", seq_len=32, val_fraction=0.2)
    [(_, source, row, *_), *_] = expected_sequences(output)[8]["pieces"]
    printed = cli("show", output, "--step", 2, "--global-batch", 4, "--count", 1).stdout
    assert printed.startswith("Training step 2 of ")
    assert f"{source}, row {row}, id " in printed
    assert printed.count(" of training step 2\n") == printed.count("  in sequence 0 of") == 1
    printed = cli("show", output, "--shard", "val", "--global-batch", 4).stdout
    assert printed.count("  in no training step, as it is held out\n") == 3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"step": 1}, "needs `global_batch`"),
        ({"step": 1, "global_batch": 4}, "Give `seq_len`"),
        ({"step": 999, "global_batch": 4, "seq_len": 32}, "There is no step 999"),
        ({"step": 0, "global_batch": 4, "id": "a-1"}, "choose different things"),
        ({"rejects": True, "global_batch": 4}, "choose different things"),
    ],
)
def test_unclear_requests_are_refused(packed, options, message):
    with pytest.raises(ConfigError, match=message):
        shardsmith.show(packed("text", "megatron", shard_tokens=3000), **options)
