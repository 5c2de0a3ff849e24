"""Files as people really have them."""

import gzip
import io
import json
import subprocess
import sys

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import shardsmith
from shardsmith.sources import jsonl, jsonl_lines
from shardsmith.sources.columns import Columns
from shardsmith.sources.layout import Part, ReadOptions
from tests.support import GPT2, GPT2_EOS, cli_json, contents, documents, ids, manifest, rejects, rows, write

A, B = [64, GPT2_EOS], [65, GPT2_EOS]
LINES = b'{"id": "x", "text": "a"}\n{"id": "y", "text": "b"}\n'


def sources(out):
    return [row["source"] for row in rows(out)]


def run_on_bytes(tmp_path, data, name="in.jsonl", **options):
    (tmp_path / name).write_bytes(data)
    return shardsmith.run(tmp_path / name, tmp_path / "out", GPT2, **options)


@pytest.mark.slow
@pytest.mark.parametrize(
    "kind",
    [pa.large_string(), pa.string_view(), pa.binary(), pa.large_binary(), pa.dictionary(pa.int8(), pa.string())],
)
def test_every_arrow_type_of_text_is_read(run_on, out, kind):
    assert run_on(pa.array(["a", None, "b"], kind)).rejects == {"empty": 1}
    assert ids(out) == [A, B]


def test_an_all_null_column_beside_a_dictionary_column(tmp_path, out):
    write(tmp_path / "in/0.parquet", pa.nulls(3))
    write(tmp_path / "in/1.parquet", pa.array(["a", "b", "a"]).dictionary_encode())
    write(tmp_path / "in/2.parquet", pa.array([], pa.string()))
    assert shardsmith.run(tmp_path / "in", out, GPT2).rejects == {"empty": 3}
    assert ids(out) == [A, B, A]


@pytest.mark.parametrize("name", ["Text", "content"])
def test_the_text_column_is_found_when_there_is_no_doubt(tmp_path, out, name):
    pq.write_table(pa.table({"url": ["u"], name: ["a"]}), tmp_path / "in.parquet")
    assert shardsmith.run(tmp_path / "in.parquet", out, GPT2).text_columns == [name]
    assert ids(out) == [A]


@pytest.mark.parametrize(
    ("columns", "wanted", "message"),
    [
        ({"Text": ["a"], "content": ["b"]}, None, "holds the text: 'Text', 'content'. Name it with `text_column`"),
        ({"id": ["a"], "url": ["b"]}, None, "holds the text: 'id', 'url'"),
        ({"text": ["a"]}, "txt", "no column 'txt', only 'text'. Did you mean 'text'"),
        ({"text": [1]}, None, "holds int64, not text"),
    ],
)
def test_a_doubtful_text_column_is_an_error_that_lists_the_columns(tmp_path, out, columns, wanted, message):
    pq.write_table(pa.table(columns), tmp_path / "in.parquet")
    with pytest.raises(shardsmith.ConfigError, match=message):
        shardsmith.run(tmp_path / "in.parquet", out, GPT2, text_column=wanted)
    assert not out.exists()


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (pa.array([7, None]), ["7", None]),
        (pa.array([b"\xff\x00", b"ok"]), ["ff00", "ok"]),
        (pa.array([["x"], None]), ["['x']", None]),
    ],
)
def test_ids_of_any_type_are_kept_as_text(tmp_path, out, values, expected):
    shardsmith.run(write(tmp_path / "in.parquet", ["a", "b"], id=values), out, GPT2)
    assert [row["id"] for row in rows(out)] == expected


def test_markers_are_skipped_and_odd_names_are_read(tmp_path, out):
    names = ["_train.parquet", "a/part-0", "b/part-0", "has space.parquet", "license_plates", "x[1].parquet"]
    for name in names:
        write(tmp_path / "in [2]" / name, ["a"])
    write(tmp_path / "in [2]/_temporary/0/part-0.parquet", ["half written"])
    for marker in "_SUCCESS", ".part-0.crc", "a/part-0.crc", "README.md", "LICENSE", ".DS_Store":
        (tmp_path / "in [2]" / marker).write_text("not data")
    result = shardsmith.run(tmp_path / "in [2]", out, GPT2, shard_bytes=1)
    assert sources(out) == names
    assert len({shard["path"] for shard in manifest(out)["shards"]}) == len(names)
    assert len(result.ignored_files) == 7


def test_equal_names_under_two_inputs_stay_distinct_and_overlaps_do_not_double(tmp_path, out):
    write(tmp_path / "a/part-0", ["a"])
    write(tmp_path / "b/part-0", ["b"])
    shardsmith.run([tmp_path / "a", tmp_path / "b", tmp_path / "a/part-0", tmp_path / "[ab]/*"], out, GPT2)
    assert sources(out) == ["part-0", "b/part-0"]
    assert ids(out) == [A, B]


def test_files_that_a_shell_expanded_keep_the_folder_that_tells_them_apart(tmp_path, out):
    shardsmith.run([write(tmp_path / year / "data/p", ["a"]) for year in ("2024", "2025", "2026")], out, GPT2)
    assert sources(out) == ["p", "2025/data/p", "2026/data/p"]


def test_a_glob_names_sources_from_its_fixed_part(tmp_path, out):
    for name in "2025/x.parquet", "2026/x.parquet", "2026/y.other":
        write(tmp_path / "in" / name, ["a"])
    shardsmith.run(f"{tmp_path}/in/20*/*.parquet", out, GPT2)
    assert sources(out) == ["2025/x.parquet", "2026/x.parquet"]


def test_links_are_followed_and_a_broken_one_is_named(tmp_path, out):
    write(tmp_path / "elsewhere/x.parquet", ["a"])
    write(tmp_path / "blob", ["b"])
    (tmp_path / "in").mkdir()
    for name, target in {"folder": "elsewhere", "y.parquet": "blob", "loop": "in", "z.jsonl": "gone"}.items():
        (tmp_path / "in" / name).symlink_to(tmp_path / target)
    with pytest.raises(shardsmith.DataError, match=r"z\.jsonl"):
        shardsmith.run(tmp_path / "in", out, GPT2)
    (tmp_path / "in/z.jsonl").unlink()
    shardsmith.run(tmp_path / "in", out, GPT2)
    assert sources(out) == ["folder/x.parquet", "y.parquet"]


@pytest.mark.parametrize("pattern", ["", "/*", "/*/*.parquet", "/**/*.parquet"])
def test_globs_follow_links_and_read_each_file_once(tmp_path, out, pattern):
    write(tmp_path / "in[1]/v2/x.parquet", ["a"])
    write(tmp_path / "in1/v2/x.parquet", ["not this one"])
    write(tmp_path / "elsewhere/y.parquet", ["b"])
    (tmp_path / "in[1]/latest").symlink_to("v2")
    (tmp_path / "in[1]/web").symlink_to("../elsewhere")
    shardsmith.run(f"{tmp_path}/in[1]{pattern}", out, GPT2)
    assert (sources(out), ids(out)) == (["v2/x.parquet", "web/y.parquet"], [A, B])


def arrow_stream(text):
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, pa.schema({"text": text.type})) as writer:
        writer.write_table(pa.table({"text": text}))
    return sink.getvalue().to_pybytes()


@pytest.mark.parametrize("damage", [lambda data: data[:-8], lambda data: data[:-8] + bytes(64), lambda data: data * 2])
def test_an_arrow_stream_must_end_with_its_file(tmp_path, damage):
    with pytest.raises(shardsmith.DataError, match="does not end where the file does"):
        run_on_bytes(tmp_path, damage(arrow_stream(pa.array(["a"]))), "in.arrow")


def test_bad_utf8_in_an_arrow_dictionary_costs_one_row(tmp_path):
    text = pa.DictionaryArray.from_arrays([0, 1], pa.array([b"a", b"\xff"]).view(pa.string()), safe=False)
    assert run_on_bytes(tmp_path, arrow_stream(text), "in.arrow").rejects == {"invalid_utf8": 1}


@pytest.mark.slow
def test_large_rows_behind_a_small_dictionary_are_decoded_a_few_at_a_time(tmp_path, out):
    text = pa.DictionaryArray.from_arrays([0] * 1000, ["a" * 1_000_000])
    pq.write_table(pa.table({"text": text}), tmp_path / "in.parquet", store_schema=False)
    program = """
import sys, pyarrow, shardsmith
try:
    shardsmith.run(*sys.argv[1:], max_document_bytes=1000)
except shardsmith.DataError as error:
    print(error.result.rejected, pyarrow.default_memory_pool().max_memory())
"""
    printed = subprocess.check_output([sys.executable, "-c", program, tmp_path / "in.parquet", out, GPT2])
    rejected, peak = map(int, printed.split())
    assert rejected == 1000
    assert peak < 100_000_000


@pytest.mark.slow
def test_one_truncated_file_among_ten(tmp_path, out):
    paths = [write(tmp_path / f"in/part-{number}.parquet", documents(20, seed=number)) for number in range(10)]
    whole = paths[3].read_bytes()
    paths[3].write_bytes(whole[: len(whole) // 2])
    failed = cli_json(tmp_path / "in", "-o", out, "-t", GPT2, code=1)
    assert (failed["shards_written"], failed["kept"], failed["complete"]) == (2, 180, False)
    assert "part-3.parquet: it is damaged or cut short" in failed["error"]
    assert not (out / "manifest.json").exists()
    paths[3].write_bytes(whole)
    rerun = cli_json(tmp_path / "in", "-o", out, "-t", GPT2)
    assert (rerun["shards_written"], rerun["shards_skipped"], rerun["kept"]) == (1, 2, 200)


def test_a_flipped_byte_is_caught_by_the_page_checksum(tmp_path, out):
    path = tmp_path / "in.parquet"
    options = {"compression": "none", "write_page_checksum": True, "write_statistics": False}
    pq.write_table(pa.table({"text": ["a perfectly good sentence"]}), path, **options)
    path.write_bytes(path.read_bytes().replace(b"good", b"goof"))
    with pytest.raises(shardsmith.DataError, match=r"in\.parquet: it is damaged"):
        shardsmith.run(path, out, GPT2)


def test_outputs_inside_the_input_folder_are_never_read(tmp_path):
    write(tmp_path / "in/x.parquet", ["a", None])
    for inputs in tmp_path / "in", tmp_path / "in", f"{tmp_path}/in/**/*.parquet":
        assert shardsmith.run(inputs, tmp_path / "in/tokens", GPT2).rows == 2
    assert shardsmith.run(tmp_path / "in", tmp_path / "in/other", GPT2).rows == 2
    with pytest.raises(shardsmith.ConfigError, match="is the output or lies inside it"):
        shardsmith.run(tmp_path / "in", tmp_path / "in", GPT2)


@pytest.mark.parametrize(
    "data",
    [
        b"\xef\xbb\xbf" + LINES.replace(b"\n", b"\r\n\r\n  \r\n"),
        LINES.rstrip(),
        LINES.replace(b"\n", b"\r"),
        LINES.replace(b'{"id"', b'\xef\xbb\xbf{"score": NaN, "note": "\xff", "id"'),
        gzip.compress(LINES[:30], mtime=0) + gzip.compress(LINES[30:], mtime=0),
        pa.compress(LINES[:30], "zstd", asbytes=True) + pa.compress(LINES[30:], "zstd", asbytes=True),
    ],
)
def test_json_lines_give_the_same_shard_however_they_were_saved(tmp_path, out, data):
    run_on_bytes(tmp_path, LINES)
    assert [(row["row"], row["id"], row["input_ids"]) for row in rows(out)] == [(0, "x", A), (1, "y", B)]
    clean = contents(out / "shards")
    assert run_on_bytes(tmp_path, data).shards_written == 1
    assert contents(out / "shards") == clean


def test_a_broken_line_is_one_reject_with_its_line(tmp_path, out):
    data = b'\xef\xbb\xbf{"text": "a"}\r\n\r\n{"text": "cut\r\n\r\n{"text": "b"}\r\n'
    assert run_on_bytes(tmp_path, data).rows == 3
    assert ids(out) == [A, B]
    [reject] = rejects(out)
    assert (reject["row"], reject["reason"], reject["excerpt"]) == (1, "invalid_json", '{"text": "cut')
    assert reject["detail"].startswith("line 3: ")


@pytest.mark.slow
def test_blank_lines_and_line_ends_move_no_shard_bound(tmp_path, out):
    data = "".join(json.dumps({"text": text}) + "\n" for text in documents(30_000)).encode()
    assert run_on_bytes(tmp_path, data, shard_bytes=1 << 20).shards_written > 1
    clean = contents(out / "shards")
    run_on_bytes(tmp_path, b"\xef\xbb\xbf" + data.replace(b"\n", b"\r\n \r\n"), shard_bytes=1 << 20)
    assert contents(out / "shards") == clean


@settings(deadline=None)
@given(st.lists(st.sampled_from([b"{", b"a", b" ", b"\n", b"\r\n", b"\xff", b"\x85"])), st.integers(1, 12))
def test_lines_are_those_that_python_finds_at_any_batch_size(pieces, batch_bytes):
    data = b"".join(pieces)
    found = jsonl_lines.batches(io.BufferedReader(io.BytesIO(data)), 1000, batch_bytes)
    expected = [(number, line + b"\n") for number, line in enumerate(data.splitlines(), 1) if line.strip()]
    assert [line for batch in found for line in batch] == expected


def read_lines(lines):
    data = "\n".join(lines).encode()
    options = ReadOptions(None, None, None, part_bytes=1000, max_bytes=1000, bos=None, eos=0, size=1)
    found = jsonl.read(io.BufferedReader(io.BytesIO(data)), Columns("text", "id"), Part(len(data)), options)
    return [row for batch, _ in found for row in batch.to_pylist()]


@pytest.mark.slow
@settings(deadline=None)
@given(
    st.lists(st.tuples(st.text(), st.none() | st.text() | st.integers()), min_size=1, max_size=3),
    st.booleans(),
)
def test_any_text_and_id_come_back_from_json(given_rows, ascii_only):
    found = read_lines(json.dumps({"id": id, "text": text}, ensure_ascii=ascii_only) for text, id in given_rows)
    expected = [(text.encode(), None if id is None else str(id)) for text, id in given_rows]
    assert [(row["text"], row.get("id")) for row in found] == expected


@pytest.mark.parametrize(
    ("lines", "reasons"),
    [
        (['{"text": "a"} {"text": "b"}'], ["invalid_json"]),
        (['{"text":', '"a"}', '{"text": "a"}{"text": "b"}'], ["invalid_json"] * 3),
        (['{"x": {}', ', "text": "a"}', '{"text": "a"}{"text": "b"}'], ["invalid_json"] * 3),
        (['{"text": "a"}', '{"x": {"text": "a"}}'], [None, "missing_text"]),
    ],
)
def test_a_row_is_a_line_even_where_the_objects_would_add_up(lines, reasons):
    assert [row["reason"] for row in read_lines(lines)] == reasons


def test_one_odd_line_among_thousands_keeps_its_place(tmp_path, out):
    lines = [json.dumps({"id": number, "text": "ab"[number % 2]}) for number in range(10_000)]
    lines[5000] = '{"id": 5000, "text": }'
    run_on_bytes(tmp_path, "\n\n".join(lines).encode())
    expected = [(number, str(number), [A, B][number % 2]) for number in range(10_000) if number != 5000]
    assert [(row["row"], row["id"], row["input_ids"]) for row in rows(out)] == expected
    assert [(row["row"], row["detail"]) for row in rejects(out)] == [(5000, "line 10001: Expecting value at column 22")]


def test_whole_numbers_with_a_point_are_ids_and_other_values_are_named(tmp_path, out):
    lines = [
        '{"input_ids": [64.0, 0.0], "attention_mask": [1.0, 0.0]}',
        '{"input_ids": [64.0, 1.5]}',
        '{"input_ids": ["64"]}',
        '{"input_ids": [64], "attention_mask": [NaN]}',
    ]
    (tmp_path / "in.jsonl").write_text("\n".join(lines))
    shardsmith.repair(tmp_path / "in.jsonl", out, GPT2)
    assert ids(out) == [A]
    assert [reject["detail"] for reject in rejects(out)] == [
        "line 2: the field 'input_ids' holds 1.5, which is not an integer",
        "line 3: the field 'input_ids' holds \"64\", which is not an integer",
        "line 4: the field 'attention_mask' holds NaN, which is not an integer",
    ]


def test_each_kind_of_bad_line_has_its_reason(tmp_path, out):
    lines = {
        b"[INFO] starting": "invalid_json",
        b'{"text": null}': "empty",
        b'{"text": 5}': "missing_text",
        b'{"other": "a"}': "missing_text",
        b'"a"': "invalid_json",
        b'{"text": "\\ud800"}': "invalid_utf8",
        b'{"text": "caf\xe9"}': "invalid_utf8",
        b"[" * 100_000: "invalid_json",
        b'{"text": "' + b"a" * (17 << 20) + b'"}': "too_large",
    }
    run_on_bytes(
        tmp_path,
        b"\n".join([*lines, '{"text": "a\u2028b", "id": 12345678901234567890123}'.encode()]),
        max_document_bytes=100,
    )
    assert [reject["reason"] for reject in rejects(out)] == list(lines.values())
    assert [(row["row"], row["id"]) for row in rows(out)] == [(9, "12345678901234567890123")]


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (LINES.decode().encode("utf-16"), "UTF-16"),
        (json.dumps([["a"]], indent=1).encode(), "its rows are not objects"),
        (LINES.replace(b"\n", b",\n"), r"not valid JSON \(line 1: Extra data at column 25\)"),
        (b"\n{'text': 'a'}\n", r"not valid JSON \(line 2: Expecting property name enclosed in double quotes"),
        (b"id,text\n1,a\n", r"not Parquet, Arrow, JSON or a tar archive\. If it is CSV"),
        (gzip.compress(LINES * 10_000)[:-40], "damaged or cut short"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (b"", "empty"),
    ],
)
def test_a_file_that_cannot_be_read_is_named_with_its_cause(tmp_path, out, data, cause):
    with pytest.raises(shardsmith.DataError, match=f"data.bin: .*{cause}"):
        run_on_bytes(tmp_path, data, "data.bin")
    assert not (out / "manifest.json").exists()


def test_a_file_that_cannot_be_divided_rolls_over(tmp_path, out, oracle):
    texts = documents(30_000)
    data = gzip.compress("".join(json.dumps({"text": text}) + "\n" for text in texts).encode(), 1)
    assert run_on_bytes(tmp_path, data, "in.jsonl.gz", shard_bytes=1 << 20).shards_written > 1
    assert [row["row"] for row in rows(out)] == list(range(30_000))
    assert ids(out)[::500] == [[*expected, GPT2_EOS] for expected in oracle("gpt2", texts[::500])["ids"]]


def test_a_saved_dataset_is_read_without_its_cache_files(tmp_path, out):
    datasets.Dataset.from_dict({"text": ["a", "b", "a"]}).save_to_disk(tmp_path / "in", num_shards=2)
    datasets.load_from_disk(tmp_path / "in").map(lambda row: {"text": "cached"})
    assert list((tmp_path / "in").glob("cache-*.arrow"))
    shardsmith.run(tmp_path / "in", out, GPT2)
    assert ids(out) == [A, B, A]
    (tmp_path / "in/data-00001-of-00002.arrow").unlink()
    with pytest.raises(shardsmith.DataError, match=r"data-00001-of-00002\.arrow, which is missing"):
        shardsmith.run(tmp_path / "in", tmp_path / "again", GPT2)


def test_a_long_zstd_window_is_read(tmp_path, out):
    line = b'{"text": "a"}\n'
    # A frame with a window of 2 GiB, and one raw block.
    frame = b"\x28\xb5\x2f\xfd\x00" + bytes([21 << 3]) + (len(line) << 3 | 1).to_bytes(3, "little") + line
    (source := tmp_path / "long.jsonl.zst").write_bytes(frame)
    shardsmith.run(source, out, GPT2)
    assert ids(out) == [A]


def test_an_id_that_python_cannot_hold_costs_no_document(tmp_path, out):
    id = pa.array([{"at": 2**62}], pa.struct({"at": pa.timestamp("us")}))
    shardsmith.run(write(tmp_path / "in.parquet", ["a"], id=id), out, GPT2)
    [row] = rows(out)
    assert str(2**62) in row["id"]


def test_slashes_before_a_glob_cut_no_name(tmp_path, out):
    for name in "a", "data":
        write(tmp_path / f"in/{name}.parquet", [name])
    shardsmith.run(f"{tmp_path}/in///*.parquet", out, GPT2)
    assert [row["source"] for row in rows(out)] == ["a.parquet", "data.parquet"]
