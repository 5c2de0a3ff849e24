"""The command's drop list, its summary, and the rules that it shares with `dedup`."""

import json

import pytest

import shardsmith
from shardsmith.contamination.scan import ScanTask
from tests.support import GPT2, MATERIAL, cli, contents, write
from tests.support.contamination import FILLER, OTTERS, TRAIN, entries, questions, tokenized, words, write_lines


@pytest.fixture
def benchmark(tmp_path):
    return write_lines(tmp_path / "eval.jsonl", questions([OTTERS, TRAIN, words(20, 0), "Why?"]))


@pytest.fixture
def drops(tmp_path):
    return tmp_path / "drops.parquet"


def test_the_command_line_reports_the_share_and_stores_the_evidence(tmp_path, benchmark, drops):
    source = write(tmp_path / "web.parquet", [FILLER, f"Quiz time: {TRAIN.upper()} Good luck."], id=["a", "b"])
    shardsmith.run(source, tmp_path / "tokens", GPT2)
    before = contents(tmp_path / "tokens")
    done = cli("decontaminate", tmp_path / "tokens", "--against", benchmark, "-o", drops, "--json")
    assert done.returncode == 0
    assert f"{benchmark}: 1 of 4 rows (25.0%); 1 row(s) have no item and were not checked" in done.stderr
    assert json.loads(done.stdout)["benchmarks"] == [
        {"path": str(benchmark), "rows": 4, "checked_rows": 3, "leaked_rows": 1, "share": 0.25}
        | {"fields": ["question"], "items": 3, "leaked_items": 1, "documents": 1}
    ]
    [entry] = entries(drops)
    expected = {"output": str(tmp_path / "tokens"), "source": "web.parquet", "row": 1, "id": "b"}
    expected |= {"reason": "contaminated", "similarity": 1.0, "span_start": 4, "span_text": f" {TRAIN.upper()[:-1]}"}
    expected |= {"match_source": str(benchmark), "match_row": 1, "match_field": "question", "match_text": TRAIN}
    assert {name: entry[name] for name in expected} == expected
    assert contents(tmp_path / "tokens") == before
    assert {path.name for path in tmp_path.iterdir()} == {"web.parquet", "tokens", "eval.jsonl", "drops.parquet"}


def test_a_clean_output_gives_an_empty_list(tmp_path, benchmark, drops):
    result = shardsmith.decontaminate(tokenized(tmp_path, [FILLER]), drops, against=benchmark)
    assert (result.documents, result.dropped, result.benchmarks[0].share, entries(drops)) == (1, 0, 0.0, [])


@pytest.mark.parametrize("format", ["parquet", "megatron", "datatrove", "olmo", "llmc"])
def test_an_item_is_found_across_the_rows_of_a_split_document(tmp_path, benchmark, drops, format):
    output = tokenized(tmp_path, [FILLER * 3, f"{FILLER} {OTTERS}"], format=format, max_length=12)
    shardsmith.decontaminate(output, drops, against=benchmark)
    assert [(each["row"], each["span_text"]) for each in entries(drops)] == [(1, f" {OTTERS[:-2]}")]


def test_outputs_may_have_different_tokenizers_and_benchmarks_may_share_an_item(tmp_path, benchmark, drops):
    outputs = [tokenized(tmp_path, [OTTERS], MATERIAL / name, name) for name in ("gpt2", "mistral")]
    other = write_lines(tmp_path / "other.jsonl", [{"task_id": "t/0", "prompt": OTTERS.lower()}])
    result = shardsmith.decontaminate(outputs, drops, against=[benchmark, other, benchmark])
    found = [(each["output_index"], each["match_field"], each["match_id"]) for each in entries(drops)]
    assert found == [(0, "question", None), (0, "prompt", "t/0"), (1, "question", None), (1, "prompt", "t/0")]
    assert [(leak.share, leak.documents) for leak in result.benchmarks] == [(0.25, 2), (1.0, 2)]
    assert result.dropped == 2


def test_a_packed_output_is_refused(tmp_path, benchmark, drops):
    shardsmith.pack(tokenized(tmp_path, [OTTERS]), tmp_path / "packed")
    with pytest.raises(shardsmith.ConfigError, match="is packed, so `decontaminate` cannot take it"):
        shardsmith.decontaminate(tmp_path / "packed", drops, against=benchmark)


@pytest.fixture
def outputs(tmp_path):
    """Four outputs, which are four units."""
    return [tokenized(tmp_path, [FILLER, f"{number} {OTTERS}", TRAIN], name=f"t{number}") for number in range(4)]


def fail_at_third_unit(monkeypatch):
    process = ScanTask.process

    def fail(self, unit, worker):
        if unit.number == 2:
            raise shardsmith.DataError("The test stops here.")
        return process(self, unit, worker)

    monkeypatch.setattr(ScanTask, "process", fail)


@pytest.mark.parametrize(("items", "resumed"), [([OTTERS, TRAIN], True), ([TRAIN, OTTERS], False)])
def test_a_rerun_resumes_unless_the_items_have_changed(tmp_path, outputs, drops, monkeypatch, items, resumed):
    benchmark = write_lines(tmp_path / "eval.jsonl", questions([OTTERS, TRAIN]))
    with monkeypatch.context() as patch, pytest.raises(shardsmith.DataError):
        fail_at_third_unit(patch)
        shardsmith.decontaminate(outputs, drops, against=benchmark, workers=1)
    assert not drops.exists()
    write_lines(benchmark, questions(items))
    assert (shardsmith.decontaminate(outputs, drops, against=benchmark).resumed_units >= 2) == resumed
    assert [(each["row"], each["match_text"]) for each in sorted(entries(drops), key=lambda each: each["row"])] == [
        *[(1, OTTERS)] * 4,
        *[(2, TRAIN)] * 4,
    ]


@pytest.mark.parametrize("options", [{"workers": 3}, pytest.param({"executor": "ray"}, marks=pytest.mark.ray)])
def test_the_list_is_the_same_at_any_worker_count_and_on_ray(outputs, benchmark, drops, options):
    shardsmith.decontaminate(outputs, drops, against=benchmark, workers=1)
    expected = drops.read_bytes()
    result = shardsmith.decontaminate(outputs, drops, against=benchmark, **options)
    assert (result.executor, result.entries) == (options.get("executor", "local"), 8)
    assert drops.read_bytes() == expected
