"""The driver learns the fields of a huge line of JSON without holding the line."""

import gzip
import io
import json
import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st

import shardsmith
from shardsmith.sources import jsonl, jsonl_lines
from shardsmith.sources.layout import ReadOptions
from tests.support import GPT2, rows


@pytest.mark.parametrize(
    "value", [b'"%s"' % (b'a \\"b\\" \\\\ \\u00e9\\n' * 10_000), b"[%s1]" % (b"12345, " * 30_000)], ids=["text", "ids"]
)
def test_probing_takes_far_less_memory_than_one_line(value):
    # Each line is 40 MB long, since the members of a gzip file are read as one.
    middle = gzip.compress(value[1:-1] + (b"," if value.startswith(b"[") else b""), 1) * 200
    line = gzip.compress(b'{"raw": ' + value[:1]) + middle + gzip.compress(value[1:] + b', "content": "a"}\n')
    options = ReadOptions(None, None, None, part_bytes=1, max_bytes=1, bos=None, eos=0, size=1)
    tracemalloc.start()
    try:
        columns, [part] = jsonl.probe(io.BufferedReader(io.BytesIO(line * 3)), options)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert (columns.text, part.has_long_rows) == ("content", True)
    assert peak < 16 << 20


@given(st.text('a"\\é\n😀{,', max_size=300), st.integers(1, 9), st.booleans())
def test_an_outline_keeps_the_fields_and_their_types(text, step, as_ascii):
    row = {"first": "x" * 190 + text, "ids": list(range(500)), "meta": {"tags": [text, text], "n": 0.5}, "last": True}
    line = json.dumps(row, ensure_ascii=as_ascii).encode().decode("latin-1")
    outline = jsonl_lines._outline(line[at : at + step**3] for at in range(0, len(line), step**3))
    found = jsonl_lines.parse(outline.encode("latin-1"))
    assert list(found) == list(row)
    assert (found["first"][:190], found["ids"][-1], len(found["meta"]["tags"])) == ("x" * 190, 499, 2)
    assert (found["meta"]["n"], found["last"]) == (0.5, True)


def test_files_of_long_lines_are_read_whole_and_their_copies_are_found(tmp_path, out):
    lines = [{"html": "<p>" * 500_000, "content": text, "years": [1900]} for text in ("Hello world", "a text")]
    (tmp_path / "in").mkdir()
    (tmp_path / "in/a.jsonl").write_text("\ufeff" + "".join(json.dumps(line) + "\n" for line in lines))
    shardsmith.run(tmp_path / "in", out, GPT2, keep_columns=["years"])
    found = [(row["input_ids"], row["years"]) for row in rows(out)]
    assert found == [([15496, 995, 50256], [1900]), ([64, 2420, 50256], [1900])]
    (tmp_path / "in/b.jsonl.gz").write_bytes(gzip.compress((tmp_path / "in/a.jsonl").read_bytes()))
    with pytest.raises(shardsmith.ConfigError, match="hold the same documents"):
        shardsmith.run(tmp_path / "in", tmp_path / "other", GPT2)
