"""CSV and TSV, as libraries, spreadsheets and scripts save them."""

import csv
import gzip
import io

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import shardsmith
from shardsmith.sources import csv_rows
from tests.support import GPT2, documents, rejects, rows
from tests.support.files import lines, put, texts

TEXTS = ["NA", "007", "null", 'She said "no", twice', "one\ntwo\r\n\r\nthree", "a;b\tc", '"quoted"', *documents(200)]


def saved(table, **dialect):
    csv.writer(buffer := io.StringIO(), **dialect).writerows(table)
    return buffer.getvalue()


TABLE = [["id", "text"], *([f"{number:03}", text] for number, text in enumerate(TEXTS))]
SAVED = {
    "plain.csv": saved(TABLE),
    "excel.CSV": "\ufeff" + saved(TABLE) + "\r\n\r\n",
    "semicolons.csv": saved(TABLE, delimiter=";"),
    "stated.csv": "\ufeffsep=|\r\n" + saved(TABLE, delimiter="|"),
    "all-quoted.csv": "\ufeff" + saved(TABLE, quoting=csv.QUOTE_ALL).rstrip(),
    "old-mac.csv": saved(TABLE, lineterminator="\r", quoting=csv.QUOTE_ALL),
    "pandas.csv.gz": gzip.compress(saved([[number or "", *row] for number, row in enumerate(TABLE)]).encode()),
    "untidy-header.csv": saved([[" id ", "text ", "", ""], *TABLE[1:]]),
    "tabs.csv": saved(TABLE, delimiter="\t"),
    "quoted.tsv": saved(TABLE, delimiter="\t"),
}


@pytest.mark.parametrize("name", SAVED)
def test_a_table_gives_its_cells_however_it_was_saved(tmp_path, out, name):
    assert shardsmith.run(put(tmp_path / name, SAVED[name]), out, GPT2).rejected == 0
    assert texts(out) == TEXTS
    assert [(row["row"], row["id"]) for row in rows(out)] == [(at, f"{at:03}") for at in range(len(TEXTS))]


@pytest.mark.parametrize(
    "cells",
    [
        ['"Hello," she said', "plain", 'a 5" nail'],
        ['"never closed', "plain", "more"],
        ['"opens here', "plain", 'and closes here"'],
    ],
)
@pytest.mark.parametrize("rows_before", [0, 2000])
def test_stray_quotes_in_a_tsv_file_are_text(tmp_path, out, cells, rows_before):
    cells = ["filler"] * rows_before + cells
    data = "id\ttext\n" + "".join(f"{number}\t{text}\n" for number, text in enumerate(cells))
    shardsmith.run(put(tmp_path / "in.tsv", data), out, GPT2)
    assert texts(out) == cells


def test_a_tsv_file_that_fits_both_readings_is_decided_by_its_first_column_or_refused(tmp_path, out):
    put(tmp_path / "in/a.tsv", 'id\ttext\n1\t"Hello\n2\tshe said"\n3\ttoo\tmany\n')
    put(tmp_path / "in/b.tsv", 'id\ttext\n1\t"def f():\n\treturn 1"\n2\tplain\n')
    assert shardsmith.run(tmp_path / "in", out, GPT2).rejects == {"invalid_csv": 1}
    assert texts(out) == ['"Hello', 'she said"', "def f():\n\treturn 1", "plain"]
    with pytest.raises(shardsmith.DataError, match="not clear whether those lines are one row"):
        shardsmith.run(put(tmp_path / "c.tsv", 'id\ttext\nx\t"a\ny\tb"\n'), tmp_path / "other", GPT2)


@pytest.mark.parametrize("columns", [["text"], ["id", "text"]])
@pytest.mark.parametrize(("count", "length"), [(3000, 60), (2, 180_000)])
def test_a_quoted_tsv_file_is_recognized_from_a_sample_that_ends_inside_a_cell(tmp_path, out, columns, count, length):
    cells = ["\n".join(f"line {line} of the document {number}" for line in range(length)) for number in range(count)]
    table = [columns, *([number, text][-len(columns) :] for number, text in enumerate(cells))]
    shardsmith.run(put(tmp_path / "in.tsv", saved(table, delimiter="\t")), out, GPT2)
    assert texts(out) == cells


@pytest.mark.parametrize("ending", ['"cut\nshort', '"a 5" nail\nby hand"\n'])
def test_a_damaged_tsv_file_of_one_quoted_column_is_not_read_line_by_line(tmp_path, out, ending):
    source = put(tmp_path / "in.tsv", "text\n" + '"one\ntwo"\n' * 3 + ending)
    with pytest.raises(shardsmith.DataError, match="line 8 has a quote that is out of place or is never closed"):
        shardsmith.run(source, out, GPT2)


def test_the_header_of_an_appended_file_is_no_document(tmp_path, out):
    result = shardsmith.run(put(tmp_path / "in.csv", SAVED["excel.CSV"] * 2), out, GPT2)
    assert (texts(out), result.rejects) == (TEXTS * 2, {"invalid_csv": 1})


def test_a_float_column_changes_no_hash_and_no_long_integer(tmp_path, out):
    path = put(tmp_path / "in.csv", "text,hash,count,rate\na,12e34,123456789012345678,1e-05\nb,7,1.5,2.5E3\n")
    shardsmith.run(path, out, GPT2, keep_columns=["hash", "count", "rate"])
    assert [rows(out)[0][name] for name in ("hash", "count", "rate")] == ["12e34", "123456789012345678", 1e-05]


def test_one_column_has_no_delimiter_and_a_padded_table_loses_its_padding(tmp_path, out):
    put(tmp_path / "in/a.csv", 'text\nyes, and no\n"two\nlines"\n')
    put(tmp_path / "in/b.csv", 'id, text\n1, "a, b"\n2, a 5" nail\n')
    shardsmith.run(tmp_path / "in", out, GPT2)
    assert texts(out) == ["yes, and no", "two\nlines", "a, b", 'a 5" nail']


def test_a_bad_row_is_one_reject_with_its_line(tmp_path, out):
    data = b'id,text\n1,"a\nb"\n\n2,too,many\n3\n4,caf\xe9\n5,\n6,c,,\n'
    shardsmith.run(put(tmp_path / "in.csv", data), out, GPT2)
    assert [(row["row"], text) for row, text in zip(rows(out), texts(out), strict=True)] == [(0, "a\nb"), (5, "c")]
    assert [(row["row"], row["reason"], row["detail"]) for row in rejects(out)] == [
        (1, "invalid_csv", "line 5: 3 cell(s), and the header has 2"),
        (2, "invalid_csv", "line 6: 1 cell(s), and the header has 2"),
        (3, "invalid_utf8", "byte 0xE9 at offset 3: unexpected end of data"),
        (4, "empty", "null or blank"),
    ]


def test_bad_rows_spend_the_reject_budget(tmp_path, out):
    with pytest.raises(shardsmith.DataError, match=r"Too many rejects in in\.csv: 200 of 201 rows"):
        shardsmith.run(put(tmp_path / "in.csv", "id,text\n1,a\n" + "2,unquoted, with commas\n" * 200), out, GPT2)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        ("id,text\n" + "1,a\n" * 5000 + '2,"never closed\n3,b\n', "line 5,002 has a quote"),
        ("id,text\n" + "1,a\n" * 5000 + '2,"Hello," she said\n', "line 5,002 has a quote"),
        ("id,text\n1,a\n".encode("utf-16"), "it is UTF-16"),
        ("id,text\n1,a\n".encode("utf-16-le"), "UTF-16"),
        ("My corpus\nid,text\n1,a\n", "The first row of a CSV or TSV file must name its columns"),
        ("text,text\na,b\n", "two columns named 'text'"),
    ],
    ids=range(6),
)
def test_a_file_that_would_take_a_guess_is_refused_with_its_cause(tmp_path, out, data, cause):
    with pytest.raises(shardsmith.ShardsmithError, match=rf"in\.csv: .*{cause}"):
        shardsmith.run(put(tmp_path / "in.csv", data), out, GPT2)
    assert not (out / "manifest.json").exists()


def test_kept_columns_are_numbers_only_if_that_changes_no_cell(tmp_path, out):
    path = put(tmp_path / "in.csv", "text,count,score,code,ok,country\na,1,2,007,true,NA\nb,,3.5,8,FALSE,DE\n")
    names = ["count", "score", "code", "ok", "country"]
    shardsmith.run(path, out, GPT2, keep_columns=names)
    assert [[row[name] for name in names] for row in rows(out)] == [
        [1, 2.0, "007", True, "NA"],
        [None, 3.5, "8", False, "DE"],
    ]


def test_a_kept_column_is_text_if_one_file_needs_that(tmp_path, out):
    put(tmp_path / "in/a.csv", "text,zip\na,12\n")
    put(tmp_path / "in/b.csv", "text,zip\nb,007\n")
    shardsmith.run(tmp_path / "in", out, GPT2, keep_columns=["zip"])
    assert [row["zip"] for row in rows(out)] == ["12", "007"]


def test_a_condition_reads_numbers_and_hides_no_broken_row(tmp_path, out):
    path = put(tmp_path / "in.csv", "key,score,text\n007,10,a\n1.50,3.5,b\n8,2,c\n9,,d\n10,9,too,many\n")
    result = shardsmith.run(path, out, GPT2, where="score > 3", id_column="key", keep_columns=["score"])
    assert [(row["id"], row["score"]) for row in rows(out)] == [("007", 10.0), ("1.50", 3.5)]
    assert (result.filtered, result.rejects) == (2, {"invalid_csv": 1})


def test_a_csv_copy_of_json_lines_is_refused(tmp_path, out):
    inputs = [put(tmp_path / "a/x.jsonl", lines(TEXTS)), put(tmp_path / "b/other.csv", saved(TABLE))]
    with pytest.raises(shardsmith.ConfigError, match="hold the same documents"):
        shardsmith.run(inputs, out, GPT2)


CELLS = st.text(st.sampled_from('a ,"\n\r\té\0\ufeff'), max_size=6)


@settings(deadline=None, derandomize=True)
@given(st.lists(st.tuples(CELLS, CELLS), max_size=12), st.integers(1, 60), st.sampled_from([0, 1000]))
def test_both_parsers_give_what_was_written_at_any_block_size(table, block_bytes, few_bytes):
    file = io.BufferedReader(io.BytesIO(saved([("first", "second"), *table]).encode()))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(csv_rows, "_FEW_BYTES", few_bytes)
        blocks = list(csv_rows.RowReader(file, ",").blocks(["first", "second"], block_bytes))
    assert [
        (row["first"].decode(), row["second"].decode()) for cells, _ in blocks for row in cells.to_pylist()
    ] == table


def test_commas_in_the_header_of_a_tsv_file_do_not_divide_it(tmp_path, out):
    shardsmith.run(put(tmp_path / "a.tsv", "text\tsize (w, h, d)\nhello, you\t3\n"), out, GPT2)
    assert texts(out) == ["hello, you"]
