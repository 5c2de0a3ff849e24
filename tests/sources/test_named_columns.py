"""Options name columns, dotted paths and partition keys. Rows that say where they came from go on saying so."""

import pyarrow.parquet as pq
import pytest

import shardsmith
from tests.support import GPT2, manifest, rejects, rows, write, write_rows
from tests.support.records import save, texts

RECORDS = [
    {"doc": {"text": "One.", "title": "t"}, "meta": {"url": "u0", "lang": "en"}, "id": 7, "score": 1},
    {"doc": {"text": None, "title": "t"}, "meta": {"url": "u1", "lang": "de"}, "id": 8, "score": 2},
    {"doc": {"text": "Three.", "title": "t"}, "meta": None, "id": 9, "score": 3},
]
both_kinds = pytest.mark.parametrize("suffix", ["parquet", "jsonl"])


@both_kinds
def test_dotted_paths_name_the_text_the_id_and_kept_columns(tmp_path, out, suffix):
    source = save(tmp_path / f"a.{suffix}", RECORDS)
    result = shardsmith.run(source, out, GPT2, text_column="doc.text", id_column="meta.url", keep_columns=["meta.lang"])
    assert texts(out) == ["One.", "Three."]
    assert [(row["id"], row["meta.lang"]) for row in rows(out)] == [("u0", "en"), (None, None)]
    assert [(each["id"], each["reason"]) for each in rejects(out)] == [("u1", "empty")]
    assert result.notes == ["Columns that the output does not have: doc.title, id, score"]
    shardsmith.migrate(out, tmp_path / "new", GPT2, bos="<|endoftext|>")
    shardsmith.pack(tmp_path / "new", tmp_path / "packed")
    assert {(row["id"], row["meta.lang"]) for row in rows(tmp_path / "packed")} == {("u0", "en"), (None, None)}


@both_kinds
def test_a_column_with_a_dot_in_its_name_wins_over_a_path(tmp_path, out, suffix):
    records = [{"a.b": "flat", "a": {"b": "nested"}, "c.d": 1, "c": {"d": 2}}]
    shardsmith.run(save(tmp_path / f"a.{suffix}", records), out, GPT2, text_column="a.b", keep_columns=["c.d"])
    assert (texts(out), rows(out)[0]["c.d"]) == (["flat"], 1)


@both_kinds
def test_paragraphs_are_joined_by_a_blank_line(tmp_path, out, suffix):
    lists = [["One.", "Two."], [], None, [None, "Three.", None, "Four."], *[["Five."]] * 100]
    result = shardsmith.run(save(tmp_path / f"a.{suffix}", [{"text": each} for each in lists]), out, GPT2)
    assert (texts(out), result.rejects) == (["One.\n\nTwo.", "Three.\n\nFour.", *["Five."] * 100], {"empty": 2})


@both_kinds
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"text_column": "doc.txt"}, "no column 'doc.txt'.*Did you mean 'doc.text'.*text_column"),
        ({"id_column": "meta.uri"}, "no column 'meta.uri'.*Did you mean 'meta.url'.*id_column"),
        ({"keep_columns": ["meta.nothing"]}, "No input has a column 'meta.nothing'"),
        ({"id_column": "score", "keep_columns": ["id"]}, "a column of its own named 'id'"),
    ],
)
def test_a_name_that_does_not_fit_is_refused_before_any_work(tmp_path, out, suffix, options, message):
    with pytest.raises(shardsmith.ConfigError, match=message):
        shardsmith.run(save(tmp_path / f"a.{suffix}", RECORDS), out, GPT2, **{"text_column": "doc.text"} | options)
    assert not out.exists()


def test_partition_keys_are_kept_unless_the_file_has_such_a_column(tmp_path, out):
    save(tmp_path / "in/lang=en/year=2024/zip=007/a.parquet", [{"text": "a"}])
    save(tmp_path / "in/lang=en/year=2025/zip=8/b.jsonl", [{"text": "b", "lang": "fr"}])
    save(tmp_path / "in/lang=x%3Dy/year=__HIVE_DEFAULT_PARTITION__/zip=9/c.jsonl", [{"text": "c"}])
    shardsmith.run(tmp_path / "in", out, GPT2, keep_columns=["lang", "year", "zip"])
    kept = [(row["lang"], row["year"], row["zip"]) for row in rows(out)]
    assert kept == [("en", 2024, "007"), ("fr", 2025, "8"), ("x=y", None, "9")]
    notes = shardsmith.run(tmp_path / "in", tmp_path / "other", GPT2, keep_columns=["lang"]).notes
    assert notes == ["Columns that the output does not have: year, zip"]


def places(output):
    """Read `source` and `row` of each stored piece with Arrow alone."""
    found = []
    for shard in manifest(output)["shards"]:
        [path] = [file["path"] for file in [shard, *shard["side_files"]] if file["path"].endswith(".parquet")]
        for row in pq.read_table(output / path).to_pylist():
            is_packed = isinstance(row["row"], list)
            found += zip(row["source"], row["row"], strict=True) if is_packed else [(row["source"], row["row"])]
    return found


@pytest.mark.parametrize("format", ["parquet", "megatron"])
def test_a_repair_keeps_the_source_and_the_row_and_so_does_all_that_follows(tmp_path, out, format):
    write(tmp_path / "in/a.parquet", ["one", " ", "two three four five"])
    write(tmp_path / "in/b.parquet", ["six"])
    shardsmith.run(tmp_path / "in", out, GPT2, format=format, max_length=3)
    expected = [("a.parquet", 0), ("a.parquet", 2), ("a.parquet", 2), ("b.parquet", 0)]
    shardsmith.repair(out, tmp_path / "once", GPT2, format=format)
    shardsmith.repair(tmp_path / "once", tmp_path / "twice", GPT2, format=format)
    shardsmith.migrate(tmp_path / "twice", tmp_path / "migrated", GPT2)
    assert [places(tmp_path / name) for name in ("once", "twice", "migrated")] == [expected] * 3
    row = shardsmith.open_dataset(tmp_path / "once")[3]
    assert (row["source"], row["input_source"], row["input_row"]) == (
        "b.parquet",
        manifest(out)["shards"][0]["path"],
        3,
    )

    shardsmith.run(write(tmp_path / "c.parquet", ["seven"]), tmp_path / "plain", GPT2, format=format)
    for name, options in ("shuffled", {}), ("packed", {"seq_len": 8, "format": "parquet"}):
        shardsmith.pack([tmp_path / "twice", tmp_path / "plain"], tmp_path / name, **options)
        assert sorted(places(tmp_path / name)) == [*expected, ("c.parquet", 0)]
        assert shardsmith.verify(tmp_path / name).ok


@both_kinds
def test_token_rows_keep_their_own_place_in_shards_and_rejects(tmp_path, out, suffix):
    records = [([64], "web", 41), ([10**6], "web", 42), ([65], None, None), ([66], "web", 41)]
    save(
        tmp_path / f"in/a.{suffix}", [dict(zip(["input_ids", "source", "row"], each, strict=True)) for each in records]
    )
    write_rows(tmp_path / "in/b.parquet", [[67]])
    shardsmith.repair(tmp_path / "in", out, GPT2)
    expected = [("web", 41), (f"a.{suffix}", 2), ("web", 41), ("b.parquet", 0)]
    assert places(out) == expected
    [reject] = rejects(out)
    assert [reject[name] for name in ("source", "row", "input_source", "input_row")] == ["web", 42, f"a.{suffix}", 1]
    # The group is redone, and the rows of the missing file come from its old shard.
    (tmp_path / f"in/a.{suffix}").unlink()
    write_rows(tmp_path / "in/b.parquet", [[68], [69]])
    shardsmith.repair(tmp_path / "in", out, GPT2, keep_missing=True)
    assert sorted(places(out)) == sorted([*expected, ("b.parquet", 1)])
    assert rejects(out) == [reject]


@pytest.mark.parametrize("name", ["a.parquet", "a.jsonl", "a.csv", "source=wiki/a.jsonl", "source=wiki/a.parquet"])
def test_a_column_named_like_one_of_ours_is_kept_with_an_underscore(tmp_path, out, name):
    own = {} if "=" in name else {"source": "wiki"}
    records = [{"text": f"Note {number}.", "tokens": number, **own} for number in range(100)]
    if name.endswith(".csv"):
        lines = [",".join(records[0]), *(",".join(map(str, each.values())) for each in records)]
        (tmp_path / "in").mkdir()
        (tmp_path / "in" / name).write_text("\n".join(lines))
    else:
        save(tmp_path / "in" / name, records)
    with pytest.raises(shardsmith.ConfigError, match="Write 'source_' in"):
        shardsmith.run(tmp_path / "in", out, GPT2, keep_columns=["source"])
    options = {"keep_columns": ["source_", "tokens_"], "where": "source = 'wiki' AND tokens > 97", "format": "megatron"}
    assert shardsmith.run(tmp_path / "in", out, GPT2, **options).notes == []
    shardsmith.migrate(out, tmp_path / "migrated", GPT2, bos="<|endoftext|>")
    shardsmith.repair(out, tmp_path / "repaired", GPT2)
    shardsmith.pack(out, tmp_path / "packed", where="source_ = 'wiki'")
    for folder in out, tmp_path / "migrated", tmp_path / "repaired", tmp_path / "packed":
        kept = sorted((row["source"], row["source_"], row["tokens_"]) for row in shardsmith.open_dataset(folder))
        assert kept == [(name, "wiki", 98), (name, "wiki", 99)]


def test_the_source_of_a_shard_does_not_stand_in_for_a_kept_one(tmp_path, out):
    with_own = save(tmp_path / "a.jsonl", [{"text": "One.", "source": "wiki"}])
    shardsmith.run(with_own, tmp_path / "a", GPT2, keep_columns=["source_"])
    shardsmith.run(save(tmp_path / "b.jsonl", [{"text": "Two."}]), tmp_path / "b", GPT2)
    shardsmith.repair([tmp_path / "a", tmp_path / "b"], out, GPT2)
    assert [(row["source"], row["source_"]) for row in rows(out)] == [("a.jsonl", "wiki"), ("b.jsonl", None)]


@pytest.mark.parametrize("options", [{"keep_columns": ["url"]}, {"where": "url IS NULL"}])
@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.parquet", b"version https://git-lfs.github.com/spec/v1\nsize 3\n", "git lfs pull"),
        ("a.csv", "text,url\na,b\n".encode("utf-16"), "UTF-16"),
    ],
)
def test_an_unreadable_file_is_not_blamed_on_the_name_of_a_column(tmp_path, out, options, name, content, cause):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(shardsmith.DataError, match=f"{name} cannot be read.*{cause}"):
        shardsmith.run(tmp_path / name, out, GPT2, **options)
    assert not out.exists()


def test_a_kept_flag_among_floats_does_not_become_a_number(tmp_path, out):
    source = save(tmp_path / "a.jsonl", [{"text": "a", "score": 1.5}, {"text": "b", "score": True}])
    shardsmith.run(source, out, GPT2, keep_columns=["score"])
    assert [row["score"] for row in rows(out)] == ["1.5", "true"]
