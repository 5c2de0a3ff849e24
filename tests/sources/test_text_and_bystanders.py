"""Plain text files, and the files that only accompany a corpus."""

import json
import lzma
import os

import pyarrow.parquet as pq
import pytest

import shardsmith
from tests.support import GPT2, MATERIAL, rejects, rows, write
from tests.support.files import lines, put, tar, texts

BYSTANDERS = {
    "notes.txt": "a note",
    "sample.csv": "text\na sample\n",
    "sample.tsv": "text\na sample\n",
    "samples.json": '[{"text": "a sample"}]',
    "example.json": '{"text": "a sample"}\n',
    "counts.json": json.dumps({"rows": 1}, indent=2),
}
MARKERS = [
    "README.md",
    "LICENSE.txt",
    "SHA256SUMS",
    "checksums.txt",
    "a.md5",
    "hashes.txt",
    "dataset_info.json",
    "a.txt.bak",
]


def test_a_text_file_is_one_document_however_it_was_saved(tmp_path, out):
    saved = {"a.txt": "1\n\n2\n", "b.TXT": "\ufeff1\r\n\r\n2\r\n", "c.md.xz": lzma.compress(b"1\n\n2\n")}
    for name, data in (saved | {"mixed.txt": "1\r\n2\n", "x-empty.txt": "", "y-latin.txt": b"caf\xe9"}).items():
        put(tmp_path / "in" / name, data)
    assert shardsmith.run(tmp_path / "in", out, GPT2).input_formats == ["text"]
    assert texts(out) == ["1\n\n2\n"] * 3 + ["1\r\n2\n"]
    assert [(row["source"], row["row"]) for row in rows(out)] == [(name, 0) for name in (*saved, "mixed.txt")]
    assert [(row["source"], row["reason"]) for row in rejects(out)] == [
        ("x-empty.txt", "empty"),
        ("y-latin.txt", "invalid_utf8"),
    ]
    assert shardsmith.migrate(out, tmp_path / "neox", MATERIAL / "neox").kept == 4


def test_text_files_take_a_template_and_the_keys_of_their_folders(tmp_path, out):
    for name in "lang=de/a.txt", "lang=de/b.txt", "lang=en/c.txt":
        put(tmp_path / "in" / name, name[-5])
    shardsmith.run(tmp_path / "in", out, GPT2, keep_columns=["lang"], text_template="{lang}: {text}")
    assert (texts(out), [row["lang"] for row in rows(out)]) == (["de: a", "de: b", "en: c"], ["de", "de", "en"])


def test_evaluation_files_may_be_of_any_kind(tmp_path, out):
    items = [f"item {word} asks which of the many old rivers runs past the quiet {word} mill today" for word in "abcd"]
    shardsmith.run(write(tmp_path / "in.parquet", [*items, "clean"]), out, GPT2)
    put(tmp_path / "eval/a.csv", f"question,answer\n{items[0]},7\n")
    put(tmp_path / "eval/b.txt", items[1])
    put(tmp_path / "eval/c.json", json.dumps([{"q": items[2]}]))
    put(tmp_path / "eval/d.tar.gz", tar({"d.jsonl": lines(items[3:])}, "w:gz"))
    shardsmith.decontaminate(out, output=tmp_path / "drops.parquet", against=[tmp_path / "eval"])
    assert pq.read_table(tmp_path / "drops.parquet")["row"].to_pylist() == [0, 1, 2, 3]


def test_a_text_file_that_is_too_large_is_rejected_and_never_cut(tmp_path, out):
    put(tmp_path / "in/a.txt", "a")
    put(tmp_path / "in/b.txt", "\r\n" * 100_000 + "b")
    shardsmith.run(tmp_path / "in", out, GPT2, max_document_bytes=70_000)
    assert [(row["reason"], "a text file is one document" in row["detail"]) for row in rejects(out)] == [
        ("too_large", True)
    ]


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-be", "utf-32"])
def test_text_in_utf16_is_refused(tmp_path, out, encoding):
    with pytest.raises(shardsmith.DataError, match=r"a\.txt: .*UTF-16"):
        shardsmith.run(put(tmp_path / "a.txt", "some text".encode(encoding)), out, GPT2)


def test_json_lines_that_are_named_like_text_are_still_rows(tmp_path, out):
    shardsmith.run(put(tmp_path / "data.txt", lines("ab")), out, GPT2)
    assert texts(out) == ["a", "b"]


def test_text_files_are_exempt_from_the_rules_on_copies_and_on_words_in_names(tmp_path, out):
    names = ["how-to-train.txt", "license_plates.txt", "same.txt", "test.txt"]
    for name in names + MARKERS:
        put(tmp_path / "in" / name, "equal")
    put(tmp_path / "in/metadata.csv", "file,author\nsame.txt,nobody\n")
    os.link(tmp_path / "in/same.txt", tmp_path / "in/z.txt")
    result = shardsmith.run(tmp_path / "in", out, GPT2)
    assert [row["source"] for row in rows(out)] == [*names, "z.txt"]
    assert result.ignored_files == sorted([*MARKERS, "metadata.csv"])


@pytest.mark.parametrize(
    "names", [("train/0.txt", "test/0.txt"), ("wiki.train.txt", "wiki.valid.txt"), ("train.csv", "test.csv")]
)
def test_splits_are_not_mixed(tmp_path, out, names):
    for name in names:
        put(tmp_path / "in" / name, f"text\n{name}")
    with pytest.raises(shardsmith.ConfigError, match="training and held-out splits together"):
        shardsmith.run(tmp_path / "in", out, GPT2)
    assert shardsmith.run(tmp_path / "in", out, GPT2, split="train").ignored_files == [names[1]]


@pytest.mark.parametrize("shard", ["part-0.parquet", "part-0.jsonl", "data/part-0.parquet"])
def test_files_beside_shards_are_passed_over_and_named(tmp_path, out, shard):
    path = tmp_path / "in" / shard
    write(path, ["a"]) if shard.endswith("parquet") else put(path, lines("a"))
    for name, data in (BYSTANDERS | dict.fromkeys(MARKERS, "no data")).items():
        put(tmp_path / "in" / name, data)
    result = shardsmith.run(tmp_path / "in", out, GPT2)
    assert (texts(out), result.ignored_files) == (["a"], sorted([*BYSTANDERS, *MARKERS]))
    assert any("These may hold text" in note and "notes.txt" in note for note in result.notes)
    result = shardsmith.run([tmp_path / "in", tmp_path / "in/notes.txt"], out, GPT2)
    assert (texts(out), "notes.txt" in result.ignored_files) == (["a", "a note"], False)


def test_json_lines_named_json_are_shards_down_to_the_shortest(tmp_path, out):
    for name, data in {"a.json": lines("ab"), "b.json": lines("c"), "c.json": "", "d.jsonl": lines("d")}.items():
        put(tmp_path / "in" / name, data)
    put(tmp_path / "in/samples.json", BYSTANDERS["samples.json"])
    assert shardsmith.run(tmp_path / "in", out, GPT2).ignored_files == ["samples.json"]
    assert texts(out) == list("abcd")


def test_tables_of_several_kinds_are_read_together(tmp_path, out):
    for name, data in {"a.csv": "text\na", "b.json": '[{"text": "b"}]', "c.tsv": "text\nc", "n.txt": "note"}.items():
        put(tmp_path / "in" / name, data)
    assert shardsmith.run(tmp_path / "in", out, GPT2).ignored_files == ["n.txt"]
    assert texts(out) == list("abc")


@pytest.mark.parametrize(
    ("others", "glob"),
    [
        ({"books/a.txt": "a book"}, "**/*.txt"),
        ({"forum.csv": "text\n" + "a post\n" * 200_000}, "*.csv"),
        ({f"{number}.txt": "a book " * 20 for number in range(10)}, "*.txt"),
    ],
    ids=["a folder apart", "large", "many"],
)
def test_what_may_be_a_second_corpus_stops_the_run(tmp_path, out, others, glob):
    put(tmp_path / "in/web.jsonl", lines("a"))
    for name, data in others.items():
        put(tmp_path / "in" / name, data)
    with pytest.raises(shardsmith.ConfigError, match="not clear whether both are the corpus") as caught:
        shardsmith.run(tmp_path / "in", out, GPT2)
    assert f"such as '{tmp_path}/in/*.jsonl'. To read both, also give '{tmp_path}/in/{glob}'" in str(caught.value)
    both = [tmp_path / "in", f"{tmp_path}/in/{glob}"]
    assert shardsmith.run(both, out, GPT2, dry_run=True).files == 1 + len(others)


def test_a_shell_glob_brings_no_bystander_in(tmp_path, out):
    write(tmp_path / "in/a.parquet", ["a"])
    for name in "README.md", "checksums.txt", "stats.csv":
        put(tmp_path / "in" / name, "text\nno data")
    assert len(shardsmith.run(sorted((tmp_path / "in").iterdir()), out, GPT2).ignored_files) == 3
    assert texts(out) == ["a"]
    put(tmp_path / "in/notes.txt", "a note")
    with pytest.raises(shardsmith.ConfigError, match=r"notes\.txt may be a note"):
        shardsmith.run(sorted((tmp_path / "in").iterdir()), out, GPT2)
    assert shardsmith.run(tmp_path / "in/README.md", tmp_path / "named", GPT2).kept == 1


def test_a_text_may_start_with_the_magic_bytes_of_a_table(tmp_path, out):
    starts = ["ARROW1 is a name.", "PAR1 is a receptor.", "PARENTS are welcome."]
    for number, text in enumerate(starts):
        put(tmp_path / f"in/{number}.txt", text)
    table = put(tmp_path / "table.csv", "PARENT_ID,text\n1,a cell\n")
    archive = put(tmp_path / "in.tar", tar({"a.txt": b"PARENTHESES"}))
    misnamed = write(tmp_path / "x.parquet", ["a row"]).rename(tmp_path / "x.csv")
    shardsmith.run([tmp_path / "in", table, archive, misnamed], out, GPT2)
    assert texts(out) == [*starts, "a cell", "PARENTHESES", "a row"]
