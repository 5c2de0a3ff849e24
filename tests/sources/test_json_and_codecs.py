"""JSON that is not one object on each line, and every codec."""

import bz2
import gzip
import io
import json
import lzma
import tracemalloc

import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import shardsmith
from shardsmith.sources import json_values, jsonl_lines
from tests.support import GPT2, documents, rejects, rows, write
from tests.support.files import lines, put, texts

TEXTS = documents(300)
ROWS = [{"id": f"{number:03}", "text": text, "more": {"tags": [{}, "]}"]}} for number, text in enumerate(TEXTS)]
CODECS = {
    "gz": gzip.compress,
    "zst": lambda data: pa.compress(data, "zstd", asbytes=True),
    "xz": lzma.compress,
    "bz2": bz2.compress,
}
SAVED = {
    "one line": json.dumps(ROWS),
    "indented": json.dumps(ROWS, indent=2, ensure_ascii=False),
    "Windows": "\ufeff" + json.dumps(ROWS, indent="\t").replace("\n", "\r\n") + "\r\n\r\n",
    "a last comma": "[\n" + "".join(json.dumps(row) + ",\n" for row in ROWS) + "]",
    "jq": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "NaN": json.dumps([row | {"score": float("nan")} for row in ROWS]),
}


@pytest.mark.parametrize("way", SAVED)
def test_json_gives_its_rows_however_it_was_saved(tmp_path, out, way):
    result = shardsmith.run(put(tmp_path / "in.json", SAVED[way]), out, GPT2)
    assert (result.input_formats, texts(out)) == (["json"], TEXTS)
    assert [(row["row"], row["id"]) for row in rows(out)] == [(number, f"{number:03}") for number in range(300)]


def test_an_array_of_strings_is_documents_and_an_empty_array_has_no_rows(tmp_path, out):
    put(tmp_path / "in/0.json", '["a", "b"]')
    put(tmp_path / "in/1.json", "[ ]\n")
    assert shardsmith.run(tmp_path / "in", out, GPT2).files == 2
    assert texts(out) == ["a", "b"]


def test_a_list_of_names_is_passed_over_and_a_table_of_columns_is_refused(tmp_path, out):
    put(tmp_path / "in/a.json", '[{"text": "a"}]')
    put(tmp_path / "in/shards.json", '["a.json"]')
    assert shardsmith.run(tmp_path / "in", out, GPT2).ignored_files == ["shards.json"]
    with pytest.raises(shardsmith.DataError, match="a list for each column"):
        shardsmith.run(put(tmp_path / "b.json", '{"text": ["a", "b"], "id": [1, 2]}'), tmp_path / "other", GPT2)


def test_a_bad_item_is_one_reject_with_its_line(tmp_path, out):
    data = b'[\n{"text": "a"},\n7,\n{"text":\n"caf\xe9"},\n{"text": "\\ud800"},\n{"text": "b"}]'
    shardsmith.run(put(tmp_path / "in.json", data), out, GPT2)
    assert texts(out) == ["a", "b"]
    assert [(row["row"], row["reason"], row["detail"][:7]) for row in rejects(out)] == [
        (1, "invalid_json", "line 3:"),
        (2, "invalid_utf8", "line 4:"),
        (3, "invalid_utf8", "line 6:"),
    ]


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        ('[{"text": "a"},\n{"text": "b"}', "line 2, byte 30: it ends before its array does"),
        ('[{"text": "a"},\n{"text": "b', "line 2, byte 26: Unterminated string"),
        ('[{"text": "a"}\n{"text": "b"}]', "line 2, byte 16: expecting ',' or ']'"),
        ('[{"content": "a"}]\n[{"content": "b"}]', "line 2, byte 20: more follows the end of the array"),
    ],
)
def test_broken_json_is_refused_with_its_place(tmp_path, out, data, cause):
    with pytest.raises(shardsmith.DataError, match=rf"in\.json: it is not valid JSON \({cause}"):
        shardsmith.run(put(tmp_path / "in.json", data), out, GPT2)


VALUES = st.recursive(
    st.none() | st.floats() | st.integers() | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=3),
    max_leaves=6,
).filter(lambda value: not isinstance(value, str))


@settings(deadline=None, derandomize=True, max_examples=60)
@given(st.lists(VALUES, max_size=5), st.integers(3, 40), st.booleans())
def test_values_are_found_wherever_the_stream_is_cut(values, step, ascii_only):
    items = [json.dumps(value, ensure_ascii=ascii_only, indent=1).encode() for value in values]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_values, "_STEP_BYTES", step)
        found = json_values.read_values(io.BytesIO(b" [ " + b" ,\n".join(items) + b" ] "), 1000)
        assert [text.encode("latin-1") for _, text in found] == items


def test_a_large_array_is_never_held_whole():
    file = io.BufferedReader(io.BytesIO(json.dumps([{"text": "a" * 100_000}] * 600).encode()))
    tracemalloc.start()
    try:
        assert sum(map(len, jsonl_lines.batches(file, 1 << 30))) == 600
        assert tracemalloc.get_traced_memory()[1] < 30_000_000
    finally:
        tracemalloc.stop()


def test_a_value_past_the_limit_is_refused(monkeypatch):
    monkeypatch.setattr(json_values, "_LARGEST_VALUE", 1 << 20)
    data = json.dumps({"data": [{"text": "a" * 1000}] * 4000}, indent=1).encode()
    with pytest.raises(shardsmith.DataError, match="starts in line 1 has over 1,048,576 bytes"):
        list(json_values.read_values(io.BytesIO(data), 0))


@pytest.mark.parametrize("codec", CODECS)
def test_every_stream_of_a_compressed_file_is_read(tmp_path, out, codec):
    data, compress = lines(TEXTS), CODECS[codec]
    path = put(tmp_path / f"in.jsonl.{codec}", compress(data[:999]) + bytes(8) + compress(data[999:]) + bytes(512))
    shardsmith.run(path, out, GPT2)
    assert texts(out) == TEXTS


@pytest.mark.parametrize("codec", CODECS)
@pytest.mark.parametrize("damage", [lambda data: data[:-9], lambda data: b"?" + data[1:]], ids=["cut", "header"])
def test_a_damaged_second_stream_is_not_taken_for_the_end(tmp_path, out, codec, damage):
    data = CODECS[codec](lines(TEXTS[:200] * 20)) + damage(CODECS[codec](lines(TEXTS[200:])))
    with pytest.raises(shardsmith.DataError, match="damaged or cut short"):
        shardsmith.run(put(tmp_path / f"in.jsonl.{codec}", data), out, GPT2)


def test_parquet_inside_gzip_is_refused_with_its_remedy(tmp_path, out):
    path = put(tmp_path / "in.parquet.gz", gzip.compress(write(tmp_path / "plain", ["a"]).read_bytes()))
    with pytest.raises(shardsmith.DataError, match=r"a Parquet file that was compressed as a whole\. Decompress"):
        shardsmith.run(path, out, GPT2)
