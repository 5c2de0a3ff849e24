"""Tar archives. The rules for a folder hold for their members too."""

import gzip
import json
import lzma

import pyarrow as pa
import pytest

import shardsmith
from shardsmith.sources import tar_members
from tests.support import GPT2, MATERIAL, documents, rejects, rows, write
from tests.support.files import lines, put, tar, texts

TEXTS = documents(150)
PARTS = {f"corpus/part{number}.jsonl": lines(TEXTS[50 * number : 50 * number + 50]) for number in range(3)}


def places(out):
    return [(row["source"], row["row"], row["tar_member"], row["tar_row"]) for row in rows(out)]


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("in.tar", tar(PARTS)),
        ("in.tgz", tar(PARTS, "w:gz")),
        ("in.tar.bz2", tar(PARTS, "w:bz2")),
        ("in.tar.zst", pa.compress(tar(PARTS), "zstd", asbytes=True)),
        ("unnamed.xz", tar(PARTS, "w:xz")),
        ("joined.tar", b"".join(tar([member]) for member in PARTS.items())),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_every_row_is_traced_to_its_member(tmp_path, out, name, data):
    assert shardsmith.run(put(tmp_path / name, data), out, GPT2).input_formats == ["tar"]
    assert texts(out) == TEXTS
    assert places(out) == [(name, row, f"corpus/part{row // 50}.jsonl", row % 50) for row in range(150)]


@pytest.mark.parametrize("mode", ["w", "w:gz"])
@pytest.mark.parametrize("small_bytes", [1 << 20, 10])
def test_members_may_be_of_any_kind_and_size(tmp_path, monkeypatch, mode, small_bytes):
    monkeypatch.setattr(tar_members, "_STEP_BYTES", small_bytes * 7)
    many = documents(3000, seed=1)
    archives = {
        "shards": {
            "a.parquet": write(tmp_path / "a.parquet", TEXTS, group_rows=40).read_bytes(),
            "b.jsonl.gz": gzip.compress(lines("a")),
            "c.jsonl": lines(many),
            "d.jsonl": "",
        },
        "tables": {"a.csv": "content\na\n", "b.json": json.dumps([{"text": "b"}], indent=1), "c.tsv": "text\tid\nc\t1"},
        "texts": {"a.txt": "\ufeffa\r\n", "b.txt.xz": lzma.compress(b"b"), "in.xz": tar({"c.txt": "c" * 99}, "w:xz")},
    }
    expected = {"shards": [*TEXTS, "a", *many], "tables": list("abc"), "texts": ["a\n", "b", "c" * 99]}
    for name, members in archives.items():
        shardsmith.run(put(tmp_path / f"{name}.tar", tar(members, mode)), tmp_path / name, GPT2, shard_bytes=9000)
        assert texts(tmp_path / name) == expected[name]
    assert places(tmp_path / "texts")[-1] == ("texts.tar", 2, "in.xz/c.txt", 0)


def test_a_reject_names_its_member_and_columns_are_kept(tmp_path, out):
    members = {"a.jsonl": '{"text": "a", "stars": 1}\n', "b.jsonl": '{"text": "b", "stars": 2.5}\n{"text": \n'}
    shardsmith.run(put(tmp_path / "in.tar", tar(members)), out, GPT2, keep_columns=["stars"])
    assert [row["stars"] for row in rows(out)] == [1.0, 2.5]
    [reject] = rejects(out)
    assert (reject["row"], reject["detail"][:30]) == (2, "member b.jsonl, row 1: line 2:")


@pytest.mark.parametrize("suffix", ["txt", "jsonl"])
def test_the_folders_of_members_give_partition_keys(tmp_path, out, suffix):
    members = {f"lang={key}/0.{suffix}": key if suffix == "txt" else lines([key]) for key in ("de", "en", "fr")}
    path = put(tmp_path / "year=2024/in.tar", tar(members))
    result = shardsmith.run(path, out, GPT2, keep_columns=["lang", "year"], where="lang <> 'en' AND year > 2000")
    assert [(row["lang"], row["year"]) for row in rows(out)] == [("de", 2024), ("fr", 2024)]
    assert (texts(out), result.filtered) == (["de", "fr"], 1)


def test_bystanders_are_passed_over_and_listed_by_every_run(tmp_path, out):
    before = {"README.md": "no data", "corpus/._part0.jsonl": b"\0\5", "files.txt": "a list"}
    after = {"corpus/part0.jsonl.bak": lines("x"), "sample.csv": "text\nx"}
    path = put(tmp_path / "in.tar.gz", tar(before | PARTS | after, "w:gz"))
    for _ in range(2):
        assert shardsmith.run(path, out, GPT2).ignored_files == sorted(f"in.tar.gz/{name}" for name in before | after)
    assert texts(out) == TEXTS


def test_splits_inside_an_archive_need_a_choice_which_migrate_repeats(tmp_path, out):
    path = put(tmp_path / "in.tar", tar({"d/train.jsonl": lines("a"), "d/test.jsonl": lines("b")}))
    with pytest.raises(
        shardsmith.ConfigError, match=r"test \(d/test\.jsonl\), train \(d/train\.jsonl\).*split='train'"
    ):
        shardsmith.run(path, out, GPT2)
    for split, expected in ("all", ["a", "b"]), ("train", ["a"]), ("test", ["b"]):
        shardsmith.run(path, out, GPT2, split=split)
        assert texts(out) == expected
    assert shardsmith.migrate(out, tmp_path / "neox", MATERIAL / "neox").changed_sources == []
    assert places(tmp_path / "neox") == [("in.tar", 0, "d/test.jsonl", 0)]


@pytest.mark.parametrize(
    "files",
    [
        {"a.tar": tar({"train/x.jsonl": lines("a")}), "b.tar": tar({"test/x.jsonl": lines("b")})},
        {"train.jsonl": lines("a"), "b.tar": tar({"test/x.jsonl": lines("b")})},
        {"a.tar": tar({"train/x.jsonl": lines("a")}), "test.jsonl": lines("b")},
    ],
    ids=["two archives", "a training file", "a test file"],
)
def test_splits_of_an_archive_and_of_another_input_need_a_choice(tmp_path, out, files):
    for name, data in files.items():
        put(tmp_path / "in" / name, data)
    with pytest.raises(shardsmith.ConfigError, match="the other inputs may hold another"):
        shardsmith.run(tmp_path / "in", out, GPT2)
    shardsmith.run(tmp_path / "in", out, GPT2, split="train")
    assert texts(out) == ["a"]


def test_archives_of_training_data_alone_need_no_choice(tmp_path, out):
    for name in "ab":
        put(tmp_path / f"in/{name}.tar", tar({"train/x.jsonl": lines(name)}))
    assert shardsmith.run(tmp_path / "in", out, GPT2).kept == 2


def test_copies_inside_and_beside_an_archive_are_refused(tmp_path, out):
    path = put(tmp_path / "twice.tar", tar({"x.jsonl": lines(TEXTS), "y.jsonl.gz": gzip.compress(lines(TEXTS))}))
    with pytest.raises(shardsmith.ConfigError, match=r"x\.jsonl and y\.jsonl\.gz of .* hold the same documents"):
        shardsmith.run(path, out, GPT2)
    assert shardsmith.run(path, out, GPT2, allow_duplicates=True).kept == 300
    put(tmp_path / "in/all.tar", tar(PARTS))
    shardsmith.run(tmp_path / "in", tmp_path / "second", GPT2)
    for name, data in PARTS.items():
        put(tmp_path / "in" / name, data)
    with pytest.raises(shardsmith.ConfigError, match=r"part0\.jsonl seems to be extracted from .*all\.tar"):
        shardsmith.run(tmp_path / "in", tmp_path / "second", GPT2)


WHOLE = tar({"a.jsonl": lines("a"), "b.jsonl": lines("b")})
REFUSED = {
    "lacks its end mark": WHOLE[:1024],
    "unexpected end of data": WHOLE[:1540],
    "header of a member is broken": WHOLE[:1024] + b"?" + WHOLE[1025:],
    "two versions of a.jsonl": tar([("a.jsonl", lines("a")), ("a.jsonl", lines("b"))]),
    "member b.png cannot be read": tar({"a.jsonl": lines("a"), "b.png": b"\x89PNG\0"}),
    "it holds a table": tar({"t/a.jsonl": lines("a"), "t/_delta_log/00000000000000000000.json": "{}"}),
    "both text and conversations": tar({"a.jsonl": lines("a"), "b.jsonl": '{"prompt": "a", "completion": "b"}'}),
    "not clear whether both are the corpus": tar({"web/a.jsonl": lines("a"), "books/b.txt": "b"}),
    "after files of another kind": tar({f"{number}.txt": "a" for number in range(300)} | PARTS),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_an_archive_that_cannot_be_read_whole_is_refused(tmp_path, out, cause):
    with pytest.raises(shardsmith.DataError, match=rf"in\.tar: .*{cause}"):
        shardsmith.run(put(tmp_path / "in.tar", REFUSED[cause]), out, GPT2)
    assert not (out / "manifest.json").exists()


def test_an_archive_may_join_an_output_that_began_without_one(tmp_path, out):
    put(tmp_path / "in/a.jsonl", lines("a"))
    shardsmith.run(tmp_path / "in", out, GPT2)
    put(tmp_path / "in/b.tar", tar({"b.jsonl": lines("b")}))
    result = shardsmith.run(tmp_path / "in", out, GPT2)
    assert (texts(out), "has no column `tar_member`" in result.notes[-1]) == (["a", "b"], True)


@pytest.mark.ray
def test_actors_give_the_same_output(tmp_path, out):
    put(tmp_path / "in/a.tar.gz", tar({"README.md": "no data"} | PARTS, "w:gz"))
    inputs = [tmp_path / "in", put(tmp_path / "b.csv", "text\nb"), *(put(tmp_path / f"t/{n}.txt", n) for n in "cd")]
    result = shardsmith.run(inputs, out, GPT2, executor="ray", shard_bytes=100)
    assert (texts(out), result.ignored_files) == ([*TEXTS, "b", "c", "d"], ["a.tar.gz/README.md"])


def test_text_members_that_are_all_named_like_splits_are_never_mixed(tmp_path, out):
    members = {"d/wiki.train.txt": b"a", "d/wiki.valid.txt": b"b"}
    path = put(tmp_path / "in.tar", tar(members))
    for split in None, "train":
        with pytest.raises(shardsmith.ConfigError, match=r"named like splits: d/wiki\.train\.txt"):
            shardsmith.run(path, out, GPT2, split=split)
    assert shardsmith.run(path, out, GPT2, split="all").kept == 2
    # Among other texts they are documents, and beside JSON Lines they are notes.
    assert shardsmith.run(put(path, tar(members | {"d/cat.txt": b"c"})), out, GPT2).kept == 3
    assert shardsmith.run(put(path, tar(members | {"d/x.jsonl": lines(["a longer text"])})), out, GPT2).kept == 1


def test_an_archive_is_not_passed_over_because_its_split_has_a_longer_name(tmp_path, out):
    put(tmp_path / "in/a.jsonl", lines("a"))
    put(tmp_path / "in/b.tar", tar({"train_sft-00000-of-00001.jsonl": lines("b")}))
    with pytest.raises(shardsmith.ConfigError, match=r"no split 'train'\. It has train_sft"):
        shardsmith.run(tmp_path / "in", out, GPT2, split="train")


def test_a_key_of_the_members_is_text_unless_all_its_values_are_integers(tmp_path, out):
    path = put(tmp_path / "in.tar", tar({"k=1/a.txt": b"a", "k=02/b.txt": b"b"}))
    shardsmith.run(path, out, GPT2, keep_columns=["k"])
    assert [row["k"] for row in rows(out)] == ["1", "02"]


def test_a_member_that_is_named_like_the_data_is_not_passed_over(tmp_path, out):
    path = put(tmp_path / "in.tar", tar({"part-1.json": lines("ab"), "part-2.json": b'[{"text": "c"}]'}))
    with pytest.raises(shardsmith.DataError, match=r"part-2\.json is named like the data"):
        shardsmith.run(path, out, GPT2)
