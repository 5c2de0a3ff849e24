"""`--keep-columns`: the user's columns stay with their documents through every command."""

import datetime
import decimal
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import shardsmith
from tests.support import GPT2, MATERIAL, contents, manifest, rows, write, write_rows
from tests.support.chat import LLAMA

TEXTS = ["one two three four five six seven", "   ", "short", "a text of middle length"]
KEPT = {"url": ["u0", "u1", None, "u3"], "tags": [["a", "b"], [], None, ["c"]], "meta": [{"n": n} for n in range(4)]}
EXPECTED = {0: ["u0", ["a", "b"], {"n": 0}], 2: [None, None, {"n": 2}], 3: ["u3", ["c"], {"n": 3}]}


def write_lines(path, lines):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join((line if isinstance(line, str) else json.dumps(line)) + "\n" for line in lines))
    return path


def stored(output):
    """Read the table of each shard with Arrow alone, and return a dictionary for each piece of a document."""
    pieces = []
    for shard in manifest(output)["shards"]:
        [path] = [file["path"] for file in [shard, *shard["side_files"]] if file["path"].endswith(".parquet")]
        for row in pq.read_table(output / path).to_pylist():
            if isinstance(row["row"], list):
                names = [name for name in row if len(row[name] if name != "tokens" else []) == len(row["row"])]
                pieces += [{name: row[name][at] for name in names} for at in range(len(row["row"]))]
            else:
                pieces.append(row)
    return pieces


def assert_kept(output, by="row"):
    """Every piece has the values of its input row. A repair numbers rows anew, so there the id tells."""
    pieces = stored(output)
    assert {int(piece[by]) for piece in pieces} == {0, 2, 3}
    for piece in pieces:
        assert [piece[name] for name in KEPT] == EXPECTED[int(piece[by])]
    assert shardsmith.verify(output).ok


@pytest.fixture
def source(tmp_path):
    return write(tmp_path / "in/a.parquet", TEXTS, id=range(4), dropped=range(4), **KEPT)


@pytest.mark.parametrize("format", ["parquet", "megatron", "datatrove", "olmo", "llmc"])
def test_columns_are_stored_in_every_format_and_survive_a_repair(source, tmp_path, format):
    shardsmith.run(source, tmp_path / "out", GPT2, format=format, keep_columns=list(KEPT), max_length=4)
    assert_kept(tmp_path / "out")
    assert "dropped" not in stored(tmp_path / "out")[0]
    assert shardsmith.open_dataset(tmp_path / "out")[0]["tags"] == ["a", "b"]
    shardsmith.repair(tmp_path / "out", tmp_path / "repaired", GPT2, format=format)
    assert_kept(tmp_path / "repaired", by="id")


@pytest.mark.parametrize("options", [{}, {"seq_len": 6}, {"seq_len": 6, "format": "olmo"}, {"format": "megatron"}])
def test_columns_survive_padding_and_pack(source, tmp_path, options):
    shardsmith.run(source, tmp_path / "out", GPT2, keep_columns=list(KEPT), pad_to=4)
    shardsmith.pack(tmp_path / "out", tmp_path / "packed", **options)
    assert_kept(tmp_path / "packed")


@pytest.mark.slow
@pytest.mark.parametrize("has_source", [True, False])
def test_columns_survive_a_migration(source, tmp_path, has_source):
    shardsmith.run(source, tmp_path / "out", GPT2, keep_columns=list(KEPT), max_length=4)
    if not has_source:
        source.unlink()
    shardsmith.migrate(tmp_path / "out", tmp_path / "new", MATERIAL / "llama3")
    assert_kept(tmp_path / "new")


def test_columns_of_token_rows_survive_a_change_of_tokenizer(tmp_path):
    path = write_rows(tmp_path / "a.parquet", [[505, 734], [], [19509], [64, 2420]], **KEPT)
    result = shardsmith.repair(path, tmp_path / "out", GPT2, keep_columns=list(KEPT))
    assert result.notes == []
    shardsmith.migrate(tmp_path / "out", tmp_path / "new", MATERIAL / "llama3")
    assert [[row[name] for name in KEPT] for row in rows(tmp_path / "new")] == list(EXPECTED.values())


@pytest.mark.slow
@pytest.mark.parametrize("suffix", ["parquet", "jsonl"])
def test_a_conversation_keeps_its_columns_and_even_its_messages(tmp_path, suffix):
    turns = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
    lines = [{"messages": turns, "topic": "x"}, {"messages": [], "topic": "y"}, {"messages": turns * 9, "topic": "z"}]
    write_lines(tmp_path / "a.jsonl", lines)
    pq.write_table(pa.Table.from_pylist(lines), tmp_path / "a.parquet")
    options = {"keep_columns": ["topic", "messages"], "chat_template": LLAMA, "max_length": 60}
    result = shardsmith.run(tmp_path / f"a.{suffix}", tmp_path / "out", MATERIAL / "llama3", **options)
    assert [(row["topic"], row["messages"]) for row in rows(tmp_path / "out")] == [("x", turns), ("z", turns * 9)]
    assert not any("topic" in note for note in result.notes)
    assert shardsmith.verify(tmp_path / "out").ok


def test_files_with_other_types_or_without_the_column_get_one_schema(tmp_path):
    write(tmp_path / "in/a.parquet", ["a"], score=pa.array([1], pa.int32()), meta=[{"x": 1}])
    write(tmp_path / "in/b.parquet", ["b"], lang=pa.array(["en"]).dictionary_encode())
    lines = [{"text": "c", "score": 0.5, "meta": {"y": "z"}, "odd": 1}, "{broken", {"text": "d", "odd": ["x"]}]
    write_lines(tmp_path / "in/c.jsonl", lines)
    names = ["score", "meta", "lang", "odd"]
    shardsmith.run(tmp_path / "in", tmp_path / "out", GPT2, keep_columns=names)
    assert [[row[name] for name in names] for row in rows(tmp_path / "out")] == [
        [1.0, {"x": 1, "y": None}, None, None],
        [None, None, "en", None],
        [0.5, {"x": None, "y": "z"}, None, "1"],
        [None, None, None, '["x"]'],
    ]
    assert len({str(pq.read_schema(path)) for path in (tmp_path / "out/shards").iterdir()}) == 1


def test_datasets_loads_columns_of_many_types(tmp_path):
    datasets = pytest.importorskip("datasets")
    moment = datetime.datetime(2024, 5, 6, 7, 8, 9, tzinfo=datetime.UTC)
    columns = {
        "at": pa.array([moment], pa.timestamp("s", "UTC")),
        "day": pa.array([moment.date()], pa.date64()),
        "price": pa.array([decimal.Decimal("1.50")]),
        "flag": pa.array([True]),
        "raw": pa.array([b"\xff\0"], pa.binary(2)),
        "view": pa.array(["v"], pa.string_view()),
        "vector": pa.array([[0.5, 1.0]], pa.list_(pa.float32(), 2)),
        "spans": pa.array([[{"from": 1, "kinds": [["k"]]}]]),
        "nothing": pa.nulls(1),
    }
    expected = {name: values[0].as_py() for name, values in columns.items()} | {"pairs": [{"key": "k", "value": 1}]}
    columns["pairs"] = pa.array([[("k", 1)]], pa.map_(pa.string(), pa.int8()))
    write(tmp_path / "a.parquet", ["text"], **columns)
    shardsmith.run(tmp_path / "a.parquet", tmp_path / "out", GPT2, keep_columns=list(columns))
    shardsmith.pack(tmp_path / "out", tmp_path / "packed", seq_len=4)
    for name, values in ("out", expected), ("packed", {name: [value] for name, value in expected.items()}):
        [row] = datasets.load_dataset(str(tmp_path / name), split="train", cache_dir=str(tmp_path / "cache"))
        assert {name: row[name] for name in values} == values
        assert shardsmith.verify(tmp_path / name).ok


def test_pack_joins_outputs_with_different_columns(tmp_path):
    for name, columns in ("a", {"n": [1], "url": ["u"]}), ("b", {"n": [0.5]}), ("c", {"n": ["x"]}):
        path = write(tmp_path / f"{name}.parquet", [name], **columns)
        shardsmith.run(path, tmp_path / name, GPT2, keep_columns=list(columns))
    shardsmith.pack([tmp_path / "a", tmp_path / "b"], tmp_path / "packed")
    assert sorted((row["n"], row["url"]) for row in rows(tmp_path / "packed")) == [(0.5, None), (1.0, "u")]
    with pytest.raises(shardsmith.ConfigError, match=r"'n' holds int64 in .*a, and string in .*c\."):
        shardsmith.pack([tmp_path / "a", tmp_path / "c"], tmp_path / "other")


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("urll", "No input has a column 'urll'.*Did you mean 'url'"),
        ("source", "a column of its own named 'source'"),
        ("Row", "a column of its own named 'Row'"),
        ("text", "a column of its own named 'text'"),
        ("url", r"'url' holds string in .*a\.parquet, and int64 in .*b\.parquet"),
    ],
)
def test_a_column_that_cannot_be_kept_is_refused_before_any_work(source, tmp_path, name, message):
    write(tmp_path / "in/b.parquet", ["b"], url=[1], source=["web"])
    with pytest.raises(shardsmith.ConfigError, match=message):
        shardsmith.run(tmp_path / "in", tmp_path / "out", GPT2, keep_columns=[name])
    assert not (tmp_path / "out").exists()


def test_an_output_keeps_its_columns_and_their_types(tmp_path):
    inputs, out = tmp_path / "in", tmp_path / "out"
    write(inputs / "a.parquet", ["a"], n=[1])
    shardsmith.run(inputs, out, GPT2, keep_columns=["n"])
    write_lines(inputs / "b.jsonl", [{"text": "b", "n": 2}])
    assert shardsmith.run(inputs, out, GPT2, keep_columns=["n"]).shards_written == 1
    before = contents(out)
    with pytest.raises(shardsmith.ConfigError, match=r"keep_columns was \['n: int64'\] and is now \[\]"):
        shardsmith.run(inputs, out, GPT2)
    write_lines(inputs / "c.jsonl", [{"text": "c", "n": 2.5}])
    with pytest.raises(shardsmith.DataError, match=r"c\.jsonl.*'n' holds double, which does not fit the type int64"):
        shardsmith.run(inputs, out, GPT2, keep_columns=["n"])
    assert contents(out) == before
    assert [row["n"] for row in rows(out)] == [1, 2]


def test_the_far_dates_of_a_spark_table_do_not_wrap_round(tmp_path, out):
    dates = [datetime.datetime.fromisoformat(day) for day in ("9999-12-31", "1600-01-01", "2024-05-06")]
    table = pa.table({"text": ["a", "b", "c"], "until": dates})
    pq.write_table(table, tmp_path / "in.parquet", use_deprecated_int96_timestamps=True, store_schema=False)
    shardsmith.run(tmp_path / "in.parquet", out, GPT2, keep_columns=["until"], where="until > '2000-01-01'")
    assert [row["until"] for row in rows(out)] == [dates[0], dates[2]]
