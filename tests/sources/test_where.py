"""`--where`: the rows that meet a SQL condition are kept, and the others are counted as filtered."""

import os
import random
import sqlite3
import subprocess
import sys

import pyarrow as pa
import pytest

import shardsmith
from tests.support import GPT2, cli, manifest, rejects, rows, write
from tests.support.migration import assert_equals_a_fresh_run
from tests.support.records import save, texts

RECORDS = [
    {"text": "a", "score": 4.5, "meta": {"lang": "en"}, "tags": ["x"], "source": "wiki"},
    {"text": "b", "score": 1.0, "meta": {"lang": "en"}, "tags": [], "source": "web"},
    {"text": "cc", "score": None, "meta": {"lang": "de"}, "tags": None, "source": "web"},
    {"text": "d", "score": 3.5, "meta": None, "tags": ["y", "x"], "source": "wiki"},
]
both_kinds = pytest.mark.parametrize("suffix", ["parquet", "jsonl"])


@both_kinds
@pytest.mark.parametrize(
    ("where", "kept"),
    [
        ("score > 3", [0, 3]),
        ("NOT score > 3", [1]),
        ("score IS NULL OR meta.lang = 'en' -- a comment", [0, 1, 2]),
        ("len(list_filter(tags, lambda tag: tag = 'x')) > 0", [0, 3]),
        ("source = 'web' AND length(text) = 1", [1]),
    ],
)
def test_rows_that_meet_the_condition_are_kept(tmp_path, out, suffix, where, kept):
    result = shardsmith.run(save(tmp_path / f"a.{suffix}", RECORDS), out, GPT2, where=where)
    assert (result.rows, result.kept, result.filtered, result.rejected) == (4, len(kept), 4 - len(kept), 0)
    assert [(row["source"], row["row"]) for row in rows(out)] == [(f"a.{suffix}", number) for number in kept]
    assert texts(out) == [RECORDS[number]["text"] for number in kept]


def test_random_conditions_keep_what_sqlite_keeps(tmp_path):
    seeded = random.Random(7)
    values = [
        (n, seeded.choice([None, 1, 2, 2.5, 3, -4.25]), seeded.choice([None, "en", "de", "é"])) for n in range(300)
    ]
    records = [{"text": f"t{n}", "n": n, "score": score, "lang": lang} for n, score, lang in values]
    save(tmp_path / "in/a.parquet", records)
    save(tmp_path / "in/b.jsonl", [{k: v for k, v in each.items() if v is not None} for each in records])
    database = sqlite3.connect(":memory:")
    database.execute("CREATE TABLE t (n, score, lang)")
    database.executemany("INSERT INTO t VALUES (?, ?, ?)", values)
    tests = ["score >= 2.5", "lang IN ('en', 'é')", "n % 3 = 0", "score IS NULL", "score * 2 BETWEEN 2 AND 5"]
    for number in range(4):
        first, second, third = seeded.sample(tests, 3)
        where = f"({first} {seeded.choice(['AND', 'OR'])} NOT ({second})) OR {third}"
        shardsmith.run(tmp_path / "in", tmp_path / f"out{number}", GPT2, where=where, allow_duplicates=True)
        expected = [n for (n,) in database.execute(f"SELECT n FROM t WHERE {where} ORDER BY n")]
        assert [row["row"] for row in rows(tmp_path / f"out{number}")] == expected * 2


def test_filtered_rows_spend_none_of_the_reject_budget_even_without_a_text(tmp_path, out):
    lines = [{"text": "a", "ok": True}, "{broken", *[{"ok": False}, {"text": 5, "ok": False}, {"text": ""}] * 200]
    done = cli("run", save(tmp_path / "a.jsonl", lines), "-o", out, "-t", GPT2, "--where", "ok")
    assert done.returncode == 0, done.stderr
    assert "filtered   600 rows" in done.stderr
    assert [(each["row"], each["reason"]) for each in rejects(out)] == [(1, "invalid_json")]


def test_a_json_value_is_judged_by_its_own_type_whatever_its_neighbours_are(tmp_path, out):
    scores = [1] * 150 + [4, 3.5, "high", 2**70, [9], None]
    lines = [{"text": f"t{row}", "score": score} for row, score in enumerate(scores)]
    result = shardsmith.run(save(tmp_path / "a.jsonl", lines), out, GPT2, where="score > 3")
    assert ([row["row"] for row in rows(out)], result.filtered) == ([150, 151, 153], 151)
    assert [(each["row"], each["reason"]) for each in rejects(out)] == [(152, "where_failed"), (154, "where_failed")]
    assert "'score' with a number, but that column holds text" in rejects(out)[0]["detail"]


@pytest.mark.parametrize(
    "odd", [None, '{"text": "x", "url": "\\ud800", "score": 9}', '{"text": "x", "url": 5, "score": 9}']
)
def test_kept_and_tested_fields_are_the_same_on_the_fast_and_the_slow_route(tmp_path, out, odd):
    lines = [{"text": "a", "url": f"u{n}", "score": n % 5 + 0.5 if n % 3 else n % 5} for n in range(5000)]
    source = save(tmp_path / "a.jsonl", [*lines, odd or {"text": "no score"}])
    shardsmith.run(source, out, GPT2, where="score >= 4", keep_columns=["url", "score"])
    expected = [(line["url"], line["score"]) for line in lines[4::5]]
    expected += [("5" if ": 5," in odd else "\\ud800", 9)] if odd else []
    assert [(row["url"], row["score"]) for row in rows(out)] == expected


def test_a_cast_that_fails_for_a_late_row_rejects_that_row(tmp_path, out):
    years = ["1999"] * 150_000 + ["2020", "n/a"]
    shardsmith.run(write(tmp_path / "a.parquet", ["a"] * len(years), year=years), out, GPT2, where="year::INT > 2000")
    assert [row["row"] for row in rows(out)] == [150_000]
    [reject] = rejects(out)
    assert (reject["row"], reject["reason"]) == (150_001, "where_failed")
    assert "'n/a'" in reject["detail"]


def test_bad_utf8_in_a_tested_column_is_the_fault_of_one_row(tmp_path, out):
    text = pa.array([b"long enough", b"long and \xff", b"\xff"]).view(pa.string())
    result = shardsmith.run(write(tmp_path / "a.parquet", text), out, GPT2, where="length(text) > 3")
    assert (result.kept, result.rejects, result.filtered) == (1, {"invalid_utf8": 1}, 1)


@both_kinds
@pytest.mark.parametrize(
    ("where", "message"),
    [
        ("scor > 3", "no column 'scor'.*Did you mean 'score'"),
        ("meta.language = 'en'", "no column 'meta.language'.*Did you mean 'meta.lang'"),
        ("scor IS NULL", "No input has a column 'scor'"),
        ('source = "web"', "single quotes"),
        ("source = 3", "'source' with a number, but that column holds text"),
        ("score = 'high'", "Could not convert string 'high'"),
        ("source::INT > 0", "fails for 4 of the first 4 rows"),
        ("score", "not true or false"),
        ("score > avg(score)", "aggregates"),
    ],
)
def test_a_condition_that_does_not_fit_the_input_is_refused_before_any_work(tmp_path, out, suffix, where, message):
    with pytest.raises(shardsmith.ConfigError, match=message):
        shardsmith.run(save(tmp_path / f"a.{suffix}", RECORDS), out, GPT2, where=where)
    assert not out.exists()


@pytest.mark.parametrize(
    ("where", "message"),
    [
        ("", "not a SQL condition"),
        ("score >", "not a SQL condition"),
        ("true; COPY (SELECT 1) TO '{folder}/written'", "not a SQL condition|more than a condition"),
        ("true FROM read_text('{folder}/a.parquet')", "more than a condition"),
        ("text IN (SELECT text FROM '{folder}/a.parquet')", "a subquery"),
        ("row_number() OVER () < 3", "a window function"),
        ("random() < 0.5", "`random`"),
        ("year(now()) > 2000", "`now`"),
        ("current_date > DATE '2000-01-01'", "`current_date`"),
    ],
)
def test_anything_but_a_repeatable_condition_on_one_row_is_refused(tmp_path, out, where, message):
    with pytest.raises(shardsmith.ConfigError, match=message):
        shardsmith.run(save(tmp_path / "a.parquet", RECORDS), out, GPT2, where=where.format(folder=tmp_path))
    assert [path.name for path in tmp_path.iterdir()] == ["a.parquet"]


@both_kinds
def test_a_file_without_the_column_is_refused_unless_the_condition_provides_for_it(tmp_path, out, suffix):
    save(tmp_path / "in/a.parquet", RECORDS)
    save(tmp_path / f"in/b.{suffix}", [{"text": "e"}])
    with pytest.raises(shardsmith.ConfigError, match=rf"b\.{suffix}: it has no column 'score'.*score IS NULL"):
        shardsmith.run(tmp_path / "in", out, GPT2, where="score > 4")
    shardsmith.run(tmp_path / "in", out, GPT2, where="score IS NULL OR score > 4")
    assert texts(out) == ["a", "cc", "e"]


@pytest.mark.parametrize(
    ("where", "kept"),
    [
        ("score > 3", ["a", "b"]),
        ("score = 3", []),
        ("score * 2 > limit_", ["a", "b"]),
        ("score > limit_", ["a"]),
        ("score IS NULL OR zip = '007'", ["a", "c"]),
        ("length(zip) = 1", ["b"]),
    ],
)
def test_the_cells_of_a_csv_file_are_numbers_where_the_condition_needs_them(tmp_path, out, where, kept):
    (source := tmp_path / "a.csv").write_text("text,score,limit_,zip\na,10,9,007\nb,3.4,4,7\nc,,1,12\nz,0,1,12\n")
    shardsmith.run(source, out, GPT2, where=f"({where}) OR text = 'z'")
    assert texts(out) == [*kept, "z"]


def test_a_cell_that_is_no_number_is_one_reject(tmp_path, out):
    (source := tmp_path / "a.csv").write_text("text,score\na,4\nb,n/a\nc,1\n")
    result = shardsmith.run(source, out, GPT2, where="score > 3")
    assert (result.kept, result.filtered, result.rejects) == (1, 1, {"where_failed": 1})
    assert rejects(out)[0]["detail"].startswith("'score' holds 'n/a', which is no number")


def test_a_cell_is_a_date_where_the_condition_needs_one(tmp_path, out):
    (source := tmp_path / "a.csv").write_text("text,day\na,2024-01-31\nb,2023-05-01\nc,2024-02-31\nd,\n")
    result = shardsmith.run(source, out, GPT2, where="day > DATE '2024-01-01' AND month(day) < 6")
    assert (texts(out), result.filtered, result.rejects) == (["a"], 2, {"where_failed": 1})


@pytest.mark.parametrize(
    ("where", "kept", "failed"),
    [
        ("day >= '2024-01-02'", "abcf", 1),
        ("day <= '2024-01-02 05:00:00'", "abdf", 1),
        ("day = '2024-01-02T05:00:00'", "ab", 1),
        ("day = '3/1/2020' OR day = '2024-01-03'", "ce", 0),
        ("day::VARCHAR >= '2024-01-03'", "cef", 0),
        ("day != 'unknown' AND day >= '2024-01-03'", "cef", 0),
    ],
)
def test_a_cell_beside_a_quoted_date_is_a_time_and_not_a_text(tmp_path, out, where, kept, failed):
    days = [
        "2024-01-02 05:00:00.000000Z",
        "2024-01-02T05:00",
        "2024-01-03",
        "2024-01-02 01:00+02",
        "3/1/2020",
        "20240102",
        "",
    ]
    (source := tmp_path / "a.csv").write_text("text,day\n" + "".join(map("{},{}\n".format, "abcdefg", days)))
    result = shardsmith.run(source, out, GPT2, where=where)
    assert ("".join(texts(out)), result.rejected) == (kept, failed)


@both_kinds
def test_a_partition_key_beside_a_quoted_time_is_a_time(tmp_path, out, suffix):
    for hour in "456":
        save(tmp_path / f"in/hour=2024-01-02 0{hour}%3A00%3A00/a.{suffix}", [{"text": hour}])
    shardsmith.run(tmp_path / "in", out, GPT2, where="hour >= '2024-01-02T05:00:00'")
    assert texts(out) == ["5", "6"]


def test_a_cell_is_a_flag_where_the_condition_is_nothing_else(tmp_path, out):
    (source := tmp_path / "a.csv").write_text("text,ok\na,True\nb,FALSE\nc,\nd,1\ne,maybe\n")
    result = shardsmith.run(source, out, GPT2, where="ok")
    assert (texts(out), result.filtered, result.rejects) == (["a", "d"], 2, {"where_failed": 1})


def test_text_files_are_filtered_by_their_text(tmp_path, out):
    for name in "short", "much longer":
        (tmp_path / f"{name}.txt").write_text(name)
    shardsmith.run(f"{tmp_path}/*.txt", out, GPT2, where="length(text) > 5", text_template="# {text}")
    assert texts(out) == ["# much longer"]


def test_a_json_field_may_first_appear_on_a_late_line(tmp_path, out):
    lines = [*({"text": f"t{n}"} for n in range(500)), {"text": "rare", "flag": True}]
    shardsmith.run(save(tmp_path / "a.jsonl", lines), out, GPT2, where="flag")
    assert texts(out) == ["rare"]


@both_kinds
def test_partition_keys_are_text_or_numbers_as_the_condition_needs(tmp_path, out, suffix):
    for folder in "lang=en/year=999", "lang=en/year=2024", "lang=zh%2FHans/year=2023", "lang=de/year=2024":
        save(tmp_path / f"in/{folder}/part.{suffix}", [{"text": folder}])
    result = shardsmith.run(tmp_path / "in", out, GPT2, where="year > 2000 AND lang IN ('en', 'zh/Hans')")
    assert texts(out) == ["lang=en/year=2024", "lang=zh%2FHans/year=2023"]
    assert result.notes[-1].startswith(f"Inputs whose rows were all filtered: lang=de/year=2024/part.{suffix}, ")


def test_the_condition_is_part_of_the_recipe_and_a_migration_keeps_it(tmp_path, out):
    source, options = save(tmp_path / "a.jsonl", RECORDS), {"where": "score > 3"}
    shardsmith.run(source, out, GPT2, **options)
    with pytest.raises(shardsmith.ConfigError, match="filters was"):
        shardsmith.run(source, out, GPT2, where="score > 4")
    shardsmith.migrate(out, tmp_path / "new", GPT2, bos="<|endoftext|>")
    assert_equals_a_fresh_run(tmp_path / "new", source, GPT2, bos="<|endoftext|>", **options)
    assert manifest(tmp_path / "new")["counts"]["filtered"] == 2


@pytest.mark.parametrize("format", ["parquet", "megatron"])
def test_repair_filters_by_the_columns_that_an_output_keeps(tmp_path, out, format):
    shardsmith.run(save(tmp_path / "a.parquet", RECORDS), out, GPT2, format=format, keep_columns=["score", "meta"])
    options = {"where": "meta.lang = 'en' AND row > 0", "keep_columns": ["meta.lang"]}
    result = shardsmith.repair(out, tmp_path / "repaired", GPT2, **options)
    assert (result.kept, result.filtered, result.notes) == (1, 3, ["Columns that the output does not have: score"])
    shardsmith.migrate(tmp_path / "repaired", tmp_path / "new", GPT2, bos="<|endoftext|>")
    assert [(row["row"], row["meta.lang"]) for row in rows(tmp_path / "new")] == [(1, "en")]


@pytest.mark.slow
def test_duckdb_is_imported_only_for_a_condition_which_ignores_the_time_zone(tmp_path):
    source = write(tmp_path / "a.parquet", ["a", "b"], at=pa.array([0, 10**9], pa.timestamp("s", "UTC")))
    script = """if True:
        import sys, shardsmith
        source, tokenizer = sys.argv[1:]
        shardsmith.run(source, source + "-plain", tokenizer)
        assert "duckdb" not in sys.modules
        assert shardsmith.run(source, source + "-where", tokenizer, where='year("at") = 1970').kept == 1
    """
    subprocess.run([sys.executable, "-c", script, source, GPT2], check=True, env=os.environ | {"TZ": "America/Lima"})
