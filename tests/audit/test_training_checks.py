"""`verify --deep` notes repeated spans and untrained tokens, and can write the former as a drop list."""

import json
import random
import subprocess

import numpy as np
import pyarrow.parquet as pq
import pytest

import shardsmith
from shardsmith.audit.periodic import find_longest_runs
from tests.support import (
    GPT2,
    GPT2_EOS,
    ORACLE_PYTHON,
    ROOT,
    added_token,
    cli,
    contents,
    edited,
    faults,
    shard_paths,
    write,
    write_megatron,
)

# With GPT-2, each of these words is one token.
TEXTS = ["A plain text.", "Look" + " no" * 31, "Look" + " no" * 32 + " end", "So" + " buy it now" * 40, "The end."]
IDS = ["a", "b", "c", "d", "e"]


def planted_documents(rng, count):
    """Make documents with runs on both sides of the rule's limits, often at an edge and often equal to a neighbour."""
    documents = []
    for _ in range(count):
        ids = []
        for _ in range(rng.randint(1, 3)):
            span = rng.choices(range(rng.choice([2, 50])), k=rng.randint(1, 15))
            ids += rng.choices(range(50), k=rng.choice([0, 0, 1, 40]))
            ids += (span * 80)[: len(span) * rng.choice([1, 20, 31, 32, 33, 70]) + rng.choice([-1, 0, 1])] or [7]
        documents += [ids] * rng.choice([1, 1, 3])
    return documents


@pytest.mark.oracle
def test_the_runs_are_those_that_olmo_core_finds():
    documents = planted_documents(random.Random(0), 600)
    command = [ORACLE_PYTHON, ROOT / "tests/support/oracle/periodic.py"]
    answer = subprocess.run(command, input=json.dumps(documents), stdout=subprocess.PIPE, text=True, check=True)
    expected = {
        number: min(runs, key=lambda run: (run[0] - run[1], run[2], run[0]))
        for number, runs in enumerate(json.loads(answer.stdout))
        if runs
    }
    assert 200 < len(expected) < len(documents) - 200

    def find(some):
        runs = find_longest_runs(np.concatenate(some).astype(np.uint16), np.cumsum([0, *map(len, some)]))
        return {number: run for number, *run in np.transpose(runs).tolist()}

    assert find(documents) == expected
    assert [find([ids]).get(0) for ids in documents] == list(map(expected.get, range(len(documents))))


@pytest.mark.parametrize(
    "options", [{}, {"format": "megatron"}, {"max_length": 16}, {"pad_to": 200}, {"format": "olmo", "max_length": 50}]
)
def test_repeated_spans_are_noted_and_listed(tmp_path, out, options):
    write(tmp_path / "in/a.parquet", ["Another file."])
    write(tmp_path / "in/b.parquet", TEXTS, id=IDS)
    shardsmith.run(tmp_path / "in", out, GPT2, shard_bytes=100, **options)
    before = contents(out)
    report = shardsmith.verify(out, deep=True, output=tmp_path / "drops")
    assert (report.repetitive_documents, report.drop_list) == (2, str(tmp_path / "drops"))
    assert "40 times ' buy it now' in b.parquet, row 3; 32 times ' no' in b.parquet, row 2." in " ".join(report.notes)
    entries = pq.read_table(tmp_path / "drops").to_pylist()
    names = "source", "row", "id", "reason", "tokens", "span_start", "span_end", "period", "match_text"
    assert [tuple(entry[name] for name in names) for entry in entries] == [
        ("b.parquet", 2, "c", "repeated_span", 35, 1, 33, 1, " no"),
        ("b.parquet", 3, "d", "repeated_span", 122, 1, 121, 3, " buy it now"),
    ]
    data = shardsmith.open_dataset(out)
    assert [data[entry["sequence"]]["id"] for entry in entries] == ["c", "d"]
    assert contents(out) == before


def test_packed_and_foreign_shards_get_the_note_but_no_list(tmp_path, out, run_on):
    run_on(TEXTS)
    shardsmith.pack(out, tmp_path / "packed", seq_len=16)
    foreign = write_megatron(tmp_path / "old/a", [[464, GPT2_EOS], [464, *[645] * 32, GPT2_EOS]])
    assert shardsmith.verify(tmp_path / "packed", deep=True).repetitive_documents == 2
    (span,) = shardsmith.verify(foreign, GPT2, deep=True).repeated_spans
    assert (span.shard, span.sequence, span.start, span.end, span.text) == ("a.bin", 1, 1, 33, " no")
    for path, options, cause in [
        (tmp_path / "packed", {"deep": True}, "is packed"),
        (foreign, {"deep": True}, "needs one output of shardsmith"),
        (out, {}, "finds the documents for a drop list"),
    ]:
        with pytest.raises(shardsmith.ConfigError, match=cause):
            shardsmith.verify(path, output=tmp_path / "drops", **options)
    assert not (tmp_path / "drops").exists()


def test_a_damaged_output_gets_no_list(tmp_path, out, run_on):
    run_on(TEXTS)
    shard_paths(out)[0].unlink()
    assert faults(out, deep=True, output=tmp_path / "drops")
    assert not (tmp_path / "drops").exists()


def test_the_output_of_a_config_file_is_verified_and_is_no_drop_list(tmp_path, out, run_on):
    run_on(TEXTS)
    (tmp_path / "job.yaml").write_text(f"output: {out}\n")
    done = cli("verify", "--config", tmp_path / "job.yaml", "--deep", "-o", tmp_path / "drops.parquet")
    assert done.returncode == 0
    assert f"drop list  {tmp_path / 'drops.parquet'}, with 2 document(s)" in done.stderr


def test_untrained_ids_are_listed_with_added_tokens_first(tmp_path, out):
    names = ["<|reserved_0|>", "<think>", "<tool>", "<used>"]
    added = [added_token(name, 50257 + at, special=False) for at, name in enumerate(names)]
    tokenizer = edited("gpt2", tmp_path / "tokenizer", edit=lambda spec: spec["added_tokens"].extend(added))
    # The counts add up over the files: " the" (262) occurs 10 times, and " a" (257) 9 times.
    write(tmp_path / "in/a.parquet", [" the a<used>"] * 5)
    write(tmp_path / "in/b.parquet", [" the a<used>"] * 4 + [" the<tool><used>"])
    shardsmith.run(tmp_path / "in", out, tokenizer, shard_bytes=100)
    report = shardsmith.verify(out, deep=True)
    assert (report.shards > 1, report.repetitive_documents) == (True, 0)
    assert report.rare_ids == [50259, 257]
    assert report.unused_ids == [50258, 50257, *(id for id in range(50256) if id not in (257, 262))]
    assert "'<think>' = 50258 (never), '<tool>' = 50259 (1x), '<|reserved_0|>' = 50257 (never)." in report.notes[-2]
    assert "50,254 never occur and 1 occur fewer than 10 times" in report.notes[-1]
    plain = shardsmith.verify(out)
    assert (plain.unused_ids, plain.repetitive_documents) == ([], None)
