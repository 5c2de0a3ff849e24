"""The reject budget cannot be diluted, and one bad row or one tiny file never stops a job."""

import json
import os

import pytest

import shardsmith
from tests.support import GPT2, MATERIAL, write

BROKEN = b"{broken\n"


def good(count, name="a"):
    return b"".join(b'{"text": "%s %d"}\n' % (name.encode(), number) for number in range(count))


@pytest.fixture
def corpus(tmp_path):
    (tmp_path / "in").mkdir()
    (tmp_path / "in/large.jsonl").write_bytes(good(50_000))
    return tmp_path / "in"


def failure(corpus, out, **options):
    """The message of a run that fails, and fails again when it is repeated."""
    for _ in range(2):
        with pytest.raises(shardsmith.DataError, match="Too many rejects") as caught:
            shardsmith.run(corpus, out, GPT2, **options)
    return str(caught.value)


def test_a_file_whose_text_is_all_null_fails(corpus, out):
    write(corpus / "other.parquet", [None] * 1000, words=["the text"] * 1000)
    message = failure(corpus, out)
    assert "in other.parquet: 1,000 of 1,000 rows (1,000 empty)" in message
    assert "text_column" in message
    assert shardsmith.run(corpus, out, GPT2, max_reject_share=1).kept == 50_000
    assert shardsmith.migrate(out, out.parent / "neox", MATERIAL / "neox").kept == 50_000


@pytest.mark.parametrize("name", ["in.parquet", "in.jsonl"])
def test_a_row_whose_text_is_in_another_column_is_not_empty(tmp_path, out, name):
    texts, contents = ["a"] * 500 + [None] * 510, [None] * 500 + ["b"] * 500 + [None] * 10
    path = write(tmp_path / name, texts, content=contents)
    if name.endswith(".jsonl"):
        path.write_text("\n".join(json.dumps({"text": a, "content": b}) for a, b in zip(texts, contents, strict=True)))
    assert "500 of 1,000 rows (10 empty, 500 missing_text)" in failure(path, out)


def test_small_files_that_lose_most_rows_count_together(corpus, out):
    for number in range(5):
        (corpus / f"{number}.jsonl").write_bytes(good(40, str(number)) + BROKEN * 60)
    assert "300 of 500 rows" in failure(corpus, out)


def test_small_files_that_lose_nearly_everything_count_together(corpus, out):
    for number in range(5):
        write(corpus / f"{number}.parquet", [None] * 30, id=[number] * 30)
    assert "150 of 150 rows" in failure(corpus, out)


def test_many_blank_rows_are_no_loss(tmp_path, out):
    assert shardsmith.run(write(tmp_path / "in.parquet", ["a", *[""] * 9] * 1000), out, GPT2).kept == 1000


def test_empty_rows_do_not_dilute_the_budget(tmp_path, out):
    write(tmp_path / "in.parquet", [b"a"] * 2000 + [b"\xff"] * 1000 + [None] * 20_000)
    assert "1,000 of 3,000 rows" in failure(tmp_path / "in.parquet", out)


@pytest.mark.parametrize(
    "line",
    [
        good(100_000).replace(b"\n", b""),
        json.dumps([{"text": "a"}] * 200).encode(),
        json.dumps({"data": [{"text": "a"}] * 200}).encode(),
        bytes(3_000_000),
    ],
    ids=["objects", "array", "nested", "zeros"],
)
def test_a_broken_line_counts_for_all_the_rows_that_it_holds(corpus, out, line):
    (corpus / "joined.jsonl").write_bytes(good(5, "b") + line)
    assert "in joined.jsonl" in failure(corpus, out)


def test_a_few_large_rejects_count_by_their_bytes(tmp_path, out):
    write(tmp_path / "in.parquet", [b"a"] * 1000 + [b"\xff" * 500_000] * 10)
    assert "5.0 MB of 5.0 MB (10 invalid_utf8), over both 1.0 MB and 5%" in failure(tmp_path / "in.parquet", out)
    assert shardsmith.run(tmp_path / "in.parquet", out, GPT2, max_reject_rows=1000).complete


@pytest.mark.parametrize("ending", [b'"}\n', b"\n"], ids=["too large", "cut short"])
def test_one_bad_row_never_stops_a_job(corpus, out, ending):
    (corpus / "small.jsonl").write_bytes(good(3, "b") + b'{"text": "' + b"a" * 5_000_000 + ending)
    assert shardsmith.run(corpus, out, GPT2, max_document_bytes=1000).rejected == 1


def test_one_tiny_file_never_stops_a_job(corpus, out):
    write(corpus / "null.parquet", [None] * 20)
    (corpus / "broken.jsonl").write_bytes(good(1, "b") + BROKEN * 50)
    assert shardsmith.run(corpus, out, GPT2).rejected == 70


@pytest.mark.slow
@pytest.mark.parametrize(
    "change",
    [lambda data: data, lambda data: data + good(1, "new"), lambda data: data.partition(b"\n")[2]],
    ids=["touched", "grown", "shortened"],
)
def test_an_accepted_file_does_not_hide_bad_new_files(corpus, out, change):
    shardsmith.run(corpus, out, GPT2)
    large = corpus / "large.jsonl"
    large.write_bytes(change(large.read_bytes()))
    os.utime(large, (1, 1))
    for number in range(50):
        (corpus / f"{number}.jsonl").write_bytes(good(10, str(number)) + BROKEN * 10)
    assert "this run: 500 of 1,00" in failure(corpus, out)


def test_an_accepted_file_does_not_hide_the_bad_rows_that_are_added_to_it(corpus, out):
    shardsmith.run(corpus, out, GPT2)
    (corpus / "large.jsonl").write_bytes(good(50_000) + good(100, "b") + BROKEN * 400)
    assert "in the new rows of large.jsonl: 400 of 500 rows" in failure(corpus, out)


def test_an_accepted_loss_is_not_counted_again(corpus, out):
    lossy = corpus / "lossy.jsonl"
    lossy.write_bytes(good(500, "b") + BROKEN * 500)
    shardsmith.run(corpus, out, GPT2, max_reject_share=0.6)
    os.utime(lossy, (1, 1))
    assert shardsmith.run(corpus, out, GPT2).rejected == 500
    lossy.write_bytes(lossy.read_bytes() + good(10, "c") + BROKEN)
    assert shardsmith.run(corpus, out, GPT2).rejected == 501


def test_a_rewritten_file_is_judged_as_a_new_one(corpus, out):
    shardsmith.run(corpus, out, GPT2)
    (corpus / "large.jsonl").write_bytes(good(49_500, "b") + BROKEN * 500)
    assert shardsmith.run(corpus, out, GPT2).rejected == 500
