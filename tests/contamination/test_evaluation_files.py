"""Items come from any kind of file and any field, and a file that cannot be checked stops the command."""

import gzip
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import shardsmith
from shardsmith.commands.summary import summarize_decontamination
from tests.support.contamination import FILLER, OTTERS, TRAIN, entries, questions, tokenized, words, write_lines

CHOICE = words(12, "choice")
NESTED = [
    {"question": OTTERS, "choices": ["Yes", "No"], "meta": {"hint": None, "level": 1}},
    {"question": "Why?", "choices": ["Yes", CHOICE], "meta": {"hint": TRAIN, "level": 2}},
]


@pytest.fixture(scope="module")
def output(tmp_path_factory):
    return tokenized(tmp_path_factory.mktemp("corpus"), [OTTERS, CHOICE, TRAIN, FILLER])


@pytest.fixture
def find(output, tmp_path):
    def find(against, **options):
        shardsmith.decontaminate(output, tmp_path / "drops.parquet", against=against, **options)
        return [(each["row"], each["match_row"], each["match_field"]) for each in entries(tmp_path / "drops.parquet")]

    return find


def write_arrow(path, rows):
    table = pa.Table.from_pylist(rows)
    with pa.ipc.new_stream(path, table.schema) as writer:
        writer.write_table(table)


WRITERS = {
    "eval.jsonl": write_lines,
    "windows.jsonl": lambda path, rows: path.write_text("\r\n\r\n".join(map(json.dumps, rows)), "utf-8-sig"),
    "eval.jsonl.gz": lambda path, rows: path.write_bytes(gzip.compress("\n".join(map(json.dumps, rows)).encode())),
    "eval.parquet": lambda path, rows: pq.write_table(pa.Table.from_pylist(rows), path),
    "eval.arrow": write_arrow,
}


@pytest.mark.parametrize("name", WRITERS)
def test_nested_fields_and_lists_are_text_fields(tmp_path, find, name):
    WRITERS[name](tmp_path / name, NESTED)
    assert find(tmp_path / name) == [(0, 0, "question"), (1, 1, "choices"), (2, 1, "meta.hint")]


def test_a_field_may_first_appear_on_a_late_line(tmp_path, find):
    rows = [{"number": number} for number in range(5000)] + [{"late": OTTERS}]
    assert find(write_lines(tmp_path / "eval.jsonl", rows)) == [(0, 5000, "late")]


@pytest.mark.parametrize(
    ("columns", "rows"), [(["question"], [0]), (["meta"], [2]), (["meta.hint", "choices"], [1, 2])]
)
def test_against_column_chooses_fields(tmp_path, find, columns, rows):
    assert [row for row, *_ in find(write_lines(tmp_path / "eval.jsonl", NESTED), against_column=columns)] == rows


def test_a_misspelled_column_is_refused_even_beside_a_right_one(tmp_path, find):
    with pytest.raises(shardsmith.ConfigError, match=r"has text in the column 'choises'\. Did you mean 'choices'\?"):
        find(write_lines(tmp_path / "eval.jsonl", NESTED), against_column=["question", "choises"])


@pytest.mark.parametrize(
    ("rows", "options", "cause"),
    [
        ([], {}, "holds no rows"),
        (questions(["Why?"]), {}, "yields no item"),
        ([{"system": TRAIN, "question": text} for text in ("Why?", "How?")], {}, "yields no item.*for an instruction"),
        ([{"prompt": TRAIN}], {"against_column": "question"}, "yields no item"),
    ],
)
def test_a_file_without_items_is_refused_even_beside_a_good_one(tmp_path, find, rows, options, cause):
    files = [write_lines(tmp_path / "good.jsonl", NESTED), write_lines(tmp_path / "idle.jsonl", rows)]
    with pytest.raises(shardsmith.ConfigError, match=f"idle.jsonl {cause}"):
        find(files, **options)
    assert not (tmp_path / "drops.parquet").exists()


def test_a_folder_is_read_with_all_its_splits_and_its_files_without_items_are_named(tmp_path, output):
    for name, text in ("train", OTTERS), ("test", TRAIN), ("labels", "Yes"):
        write_lines(tmp_path / "evals" / f"{name}.jsonl", questions([text]))
    result = shardsmith.decontaminate(output, tmp_path / "drops.parquet", against=tmp_path / "evals")
    assert [leak.leaked_rows for leak in result.benchmarks] == [0, 1, 1]
    assert result.notes == [f"1 evaluation file(s) yield no item and were not checked: {tmp_path}/evals/labels.jsonl."]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b'{"question": "cut sh', "line 3 is not valid JSON"),
        (b"17", "line 3 is not a JSON object"),
        (json.dumps({"question": TRAIN}, ensure_ascii=False).encode("cp1252"), "'question' of row 2 is not UTF-8"),
    ],
)
def test_an_unreadable_row_stops_the_command(tmp_path, find, line, cause):
    path = write_lines(tmp_path / "eval.jsonl", NESTED)
    path.write_bytes(path.read_bytes() + line)
    with pytest.raises(shardsmith.DataError, match=f"eval.jsonl: .*{cause}"):
        find(path)


@pytest.mark.parametrize("name", ["eval.jsonl.gz", "eval.parquet", "eval.arrow"])
def test_a_file_that_is_cut_short_stops_the_command(tmp_path, find, name):
    WRITERS[name](path := tmp_path / name, NESTED)
    path.write_bytes(path.read_bytes()[:-8])
    with pytest.raises(shardsmith.DataError, match=f"{name}: it is damaged or cut short"):
        find(path)


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("lines.txt", f"{OTTERS}\r\n\r\nWhy?\r\n{TRAIN}", [(0, 0, "text"), (2, 2, "text")]),
        ("bare.csv", f'"{OTTERS}",4,4\n"Why?",1,2\n5,"{TRAIN}",6\n', [(0, 0, "0"), (2, 2, "1")]),
        ("named.csv", f'question,answer\n"{OTTERS}",4\n5,"{TRAIN}"\n', [(0, 0, "question"), (2, 1, "answer")]),
        (
            "keyed.json",
            json.dumps({f"k{at}": {"question": text} for at, text in enumerate(["Why?"] * 9 + [TRAIN])}),
            [(2, 9, "question")],
        ),
        (
            "wrapped.json",
            json.dumps({"question": OTTERS, "examples": questions(["Why?"] * 9 + [TRAIN])}, indent=2),
            [(0, 0, "_question"), (2, 9, "question")],
        ),
    ],
)
def test_the_shapes_that_benchmarks_are_published_in(tmp_path, find, name, content, expected):
    (tmp_path / name).write_bytes(content.encode())
    assert find(tmp_path / name) == expected


def test_an_earlier_drop_list_among_the_evaluation_files_is_no_benchmark(tmp_path, find):
    write_lines(tmp_path / "eval.jsonl", questions([TRAIN]))
    assert [find(tmp_path), find(tmp_path)] == [[(2, 0, "question")]] * 2


def test_the_files_that_are_passed_over_are_named(tmp_path, output):
    for name in "a.jsonl", "b.jsonl.tmp":
        write_lines(tmp_path / "evals" / name, questions([TRAIN]))
    result = shardsmith.decontaminate(output, tmp_path / "drops.parquet", against=tmp_path / "evals")
    assert result.ignored_files == ["b.jsonl.tmp"]
    assert "  not data   b.jsonl.tmp" in summarize_decontamination(result).splitlines()


def test_an_output_is_no_evaluation_file(find, output):
    with pytest.raises(shardsmith.ConfigError, match=r"is an output of shardsmith\. To search it, put it before"):
        find(output)


def test_a_note_says_that_cut_rows_may_hide_an_item(tmp_path):
    pieces, against = tokenized(tmp_path, [OTTERS, "Short"], max_length=8), tmp_path / "eval.jsonl"
    write_lines(against, [{"question": OTTERS}])
    whole = shardsmith.decontaminate(pieces, tmp_path / "whole.parquet", against=against)
    assert (whole.dropped, whole.notes) == (1, [])

    rows = shardsmith.repair(pieces, tmp_path / "rows", pieces).kept
    cut = shardsmith.decontaminate(tmp_path / "rows", tmp_path / "cut.parquet", against=against)
    assert [note.partition(",")[0] for note in cut.notes] == [f"{rows - 1} document(s) are only parts of longer texts"]


def test_a_config_file_may_name_the_benchmarks_by_a_variable(find, tmp_path, monkeypatch):
    write_lines(tmp_path / "eval.jsonl", [{"question": OTTERS}])
    (tmp_path / "job.yaml").write_text("against: ${EVALS}/eval.jsonl")
    monkeypatch.setenv("EVALS", str(tmp_path))
    assert find(None, config=tmp_path / "job.yaml") == [(0, 0, "question")]
