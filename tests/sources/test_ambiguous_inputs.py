"""Inputs whose plain reading would give other documents than the user meant."""

import gzip
import json
import os
import shutil
import subprocess
import sys
import zipfile
from operator import itemgetter

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import shardsmith
from shardsmith.sources.columns import Columns
from shardsmith.sources.selecting import select
from shardsmith.storage import Location
from tests.support import GPT2, GPT2_EOS, LLAMA3, MATERIAL, cli, contents, documents, ids, rows, write, write_flat
from tests.support.web import Web

A, B, C = ([id, GPT2_EOS] for id in (64, 65, 66))


def lines(texts):
    return "".join(json.dumps({"text": text}) + "\n" for text in texts).encode()


def put(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)
    return path


def sources(out):
    return list(dict.fromkeys(row["source"] for row in rows(out)))


def refusal(inputs, out, tokenizer=GPT2, command=shardsmith.run, **options):
    """The message of a refusal that comes before any work."""
    before = contents(out)
    with pytest.raises(shardsmith.ConfigError) as caught:
        command(inputs, out, tokenizer, **options)
    assert contents(out) == before
    return str(caught.value)


TABLES = {
    # A Delta table is refused only if its log cannot be read.
    "Delta": ("_delta_log/00000000000000000000.json", "day=1/part-0.parquet"),
    "Iceberg": ("metadata/00001-ab.metadata.json", "data/day=1/00000-0.parquet"),
    "Hudi": (".hoodie/hoodie.properties", "europe/paris/a_0-1_2026.parquet"),
    "Paimon": ("snapshot/snapshot-1", "bucket-0/data-1.parquet"),
    "Spark streaming": ("_spark_metadata/0", "day=1/part-0.parquet"),
    "DuckLake": ("_notes", "main/ducklake-0196ae4c-8b1e-7d40-9e5b-0123456789ab.parquet"),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", TABLES)
def test_a_table_is_refused_however_it_is_named(tmp_path, out, name):
    table = tmp_path / "lake/version=1"
    put(table / TABLES[name][0], b"{}")
    data = write(table / TABLES[name][1], ["a"])
    (tmp_path / "link").symlink_to(data.parent)
    for inputs in table, table.parent, data, data.parent, f"{table.parent}/**/*.parquet", tmp_path / "link":
        assert f"holds a table ({name})" in refusal(inputs, out)
    assert "pass them as a Ray dataset: `shardsmith.run(ray.data." in refusal(table, out)
    assert shardsmith.run(data.parent, out, GPT2, ignore_table_log=True).kept == 1


@pytest.mark.parametrize(
    ("name", "other"), [("Delta", ".{}.json.crc"), ("Iceberg", "0-{}-m0.avro"), ("Spark streaming", ".{}.crc")]
)
def test_a_log_is_found_behind_the_files_that_are_listed_before_it(tmp_path, out, monkeypatch, name, other):
    log = put(tmp_path / "table" / TABLES[name][0], b"{}")
    for number in range(150):
        put(log.with_name(other.format(number)), b"x")
    # An object store lists its keys in order.
    walk = Location.walk
    monkeypatch.setattr(Location, "walk", lambda self, **how: iter(sorted(walk(self, **how), key=itemgetter(0))))
    assert f"holds a table ({name})" in refusal(write(tmp_path / "table" / TABLES[name][1], ["a"]), out)


def test_a_table_on_s3_is_refused(s3, tmp_path, out):
    bucket = s3.bucket()
    s3.fs.pipe_file(f"{bucket}/t/.hoodie/hoodie.properties", b"{}")
    for path in "t/day=1/part-0.parquet", "plain/part-0.parquet":
        s3.fs.pipe_file(f"{bucket}/{path}", write(tmp_path / "x.parquet", ["a"]).read_bytes())
    options = {"input_storage_options": {"endpoint_url": s3.endpoint}}
    for path in "t", "t/day=1", "*/*/*.parquet":
        assert "(Hudi)" in refusal(f"s3://{bucket}/{path}", out, **options)
    for path in ".hoodie/hoodie.properties", "day=1/part-0.parquet":
        s3.fs.pipe_file(f"{bucket}/v=1/{path}", s3.fs.cat_file(f"{bucket}/t/{path}"))
    for path in "v=1/day=1", "v=1/*/*.parquet", "v*/*/*.parquet", "v=1/day=1/part-0.parquet":
        assert "(Hudi)" in refusal(f"s3://{bucket}/{path}", out, **options)
    assert shardsmith.run(f"s3://{bucket}/plain", out, GPT2, **options).kept == 1


def test_a_table_on_a_web_server_is_refused(tmp_path, out):
    files = {
        "/t": b'<a href="_delta_log/">log</a> <a href="a.parquet">a</a>',
        "/t/_delta_log": b'<a href="0.json">0</a>',
        "/t/_delta_log/0.json": b"{}",
        "/t/a.parquet": write(tmp_path / "a.parquet", ["a"]).read_bytes(),
    }
    with Web(files | {"/t/": files["/t"]}) as web:
        for path in "t", "t/*.parquet":
            assert "holds a table (Delta)" in refusal(f"{web.url}/{path}", out)


def test_folders_named_data_and_metadata_are_no_table(tmp_path, out):
    write(tmp_path / "in/data/a.parquet", ["a"])
    put(tmp_path / "in/metadata/stats.json", b"{}")
    assert shardsmith.run(tmp_path / "in/data", out, GPT2).kept == 1


@pytest.mark.parametrize(
    ("train", "held_out", "name"),
    [
        ("data/train-00000-of-00001.parquet", "data/test-00000-of-00001.parquet", "test"),
        ("en/c4-train.00000-of-01024.parquet", "en/c4-validation.00000-of-00008.parquet", "validation"),
        ("train/en/part-00000-of-00001.parquet", "dev/en/part-00000-of-00001.parquet", "dev"),
        ("split=train/0.parquet", "split=val/0.parquet", "validation"),
        ("train_test_split/Training1.parquet", "train_test_split/my eval.parquet", "test"),
    ],
)
def test_training_and_held_out_splits_are_not_mixed(tmp_path, out, train, held_out, name):
    paths = [write(tmp_path / "in" / train, ["a"]), write(tmp_path / "in" / held_out, ["b"])]
    for inputs in tmp_path / "in", f"{tmp_path}/in/**/*.parquet", paths:
        message = refusal(inputs, out)
        assert "train (" in message
        assert "split='train'" in message
    assert shardsmith.run(tmp_path / "in", out, GPT2, split="train").ignored_files == [held_out]
    shardsmith.run(tmp_path / "in", tmp_path / "held", GPT2, split=name)
    shardsmith.run(tmp_path / "in", tmp_path / "all", GPT2, split="all")
    assert (ids(out), ids(tmp_path / "held"), sorted(ids(tmp_path / "all"))) == ([A], [B], [A, B])


@pytest.mark.slow
def test_a_saved_dataset_dict_needs_a_split(tmp_path, out):
    splits = {"train": ["a"], "test": ["b"], "unsupervised": ["c"]}
    saved = datasets.DatasetDict({name: datasets.Dataset.from_dict({"text": text}) for name, text in splits.items()})
    saved.save_to_disk(tmp_path / "in")
    done = cli("run", tmp_path / "in", "-o", out, "-t", GPT2)
    assert (done.returncode, "--split" in done.stderr, all(name in done.stderr for name in splits)) == (2, True, True)
    assert "no split 'trian'. They have test" in refusal(tmp_path / "in", out, split="trian")
    assert cli("run", tmp_path / "in", "-o", out, "-t", GPT2, "--split", "unsupervised").returncode == 0
    assert ids(out) == [C]
    assert shardsmith.run(tmp_path / "in/train", tmp_path / "train", GPT2).kept == 1


def test_a_split_with_its_own_name_and_a_plain_second_input(tmp_path, out):
    for name, text in ("train_sft", "a"), ("train_gen", "x"), ("test_sft", "y"):
        write(tmp_path / f"chat/data/{name}-00000-of-00001.parquet", [text])
    write(tmp_path / "books/part-00000-of-00001.parquet", ["b"])
    assert "train_gen (" in refusal(tmp_path / "chat", out)
    shardsmith.run([tmp_path / "chat", tmp_path / "books"], out, GPT2, split="train_sft")
    assert ids(out) == [A, B]


@pytest.mark.parametrize(
    "names",
    [
        ["train-00000-of-00002", "train-00001-of-00002"],
        ["contest", "constraint", "latest", "trains", "devices", "medieval"],
        ["test-00000-of-00001", "validation-00000-of-00001"],
        ["train/unit_test", "train/dev.to", "web"],
    ],
)
def test_ordinary_names_need_no_split(tmp_path, out, names):
    for name in names:
        write(tmp_path / f"dev/test/{name}.parquet", [name])
    assert shardsmith.run(tmp_path / "dev/test", out, GPT2).kept == len(names)


def test_files_with_no_split_are_training_data(tmp_path, out):
    for name, text in {"web/0": "a", "train/wiki/train": "b", "train/mmlu/test": "x", "holdout": "y"}.items():
        write(tmp_path / f"in/{name}.parquet", [text])
    shardsmith.run(tmp_path / "in", out, GPT2, split="train")
    assert ids(out) == [B, A]
    assert shardsmith.run(tmp_path / "in", tmp_path / "test", GPT2, split="test").kept == 2


def test_the_folders_above_unrelated_inputs_are_no_splits(tmp_path, out):
    inputs = [write(tmp_path / f"{name}/0.parquet", [name]).parent for name in ("training-data/web", "dev/books")]
    assert shardsmith.run(inputs, out, GPT2).kept == 2


def test_what_datasets_leaves_behind_is_not_read(tmp_path, out):
    parts = {name: datasets.Dataset.from_dict({"text": [text]}) for name, text in [("web", "a"), ("books", "b")]}
    datasets.DatasetDict(parts).save_to_disk(tmp_path / "in")
    datasets.DatasetDict(web=parts["web"]).save_to_disk(tmp_path / "in")
    datasets.load_from_disk(tmp_path / "in").map(lambda row: {"text": "cached"})
    shardsmith.run(tmp_path / "in", out, GPT2)
    shardsmith.run(f"{tmp_path}/in/web/*.arrow", tmp_path / "globbed", GPT2)
    assert ids(out) == ids(tmp_path / "globbed") == [A]


def test_repair_keeps_a_validation_file_out_of_training(tmp_path, out):
    write_flat(tmp_path / "in/train.bin", A + C)
    write_flat(tmp_path / "in/val.bin", B)
    assert "split='train'" in refusal(tmp_path / "in", out, command=shardsmith.repair)
    shardsmith.repair(tmp_path / "in", out, GPT2, split="train")
    assert ids(out) == [A, C]


def test_a_hard_link_is_read_once(tmp_path, out):
    os.link(write(tmp_path / "in/a.parquet", ["a", "b"]), tmp_path / "in/b.parquet")
    assert shardsmith.run(tmp_path / "in", out, GPT2).ignored_files == ["b.parquet"]
    assert ids(out) == [A, B]


TEXTS = documents(200)
COPIES = {
    "backup/x.jsonl": lambda path: put(path, lines(TEXTS)),
    "x (1).jsonl": lambda path: put(path, lines(TEXTS)),
    "x.jsonl.gz": lambda path: put(path, gzip.compress(lines(TEXTS))),
    "renamed.jsonl.zst": lambda path: put(path, pa.compress(lines(TEXTS), "zstd", asbytes=True)),
    "compact.jsonl": lambda path: put(path, lines(TEXTS).replace(b'": "', b'":"')),
    "x.jsonl.1": lambda path: put(path, lines(TEXTS[:-5])),
    "x.snappy.parquet": lambda path: write(path, [*TEXTS[:50], "an edited text", *TEXTS[51:]]),
    "x.parquet": lambda path: write(path, TEXTS, group_rows=7),
    "converted/x.parquet": lambda path: write(path, TEXTS),
}


@pytest.mark.parametrize("name", COPIES)
def test_a_copy_is_refused_with_both_names(tmp_path, out, name):
    put(tmp_path / "in/x.jsonl", lines(TEXTS))
    COPIES[name](tmp_path / "in" / name)
    message = refusal(tmp_path / "in", out)
    assert all(words in message for words in ("in/x.jsonl ", f"in/{name} ", "allow_duplicates=True"))
    assert shardsmith.run(tmp_path / "in", out, GPT2, allow_duplicates=True).kept >= 395


def test_a_copy_of_a_finished_input_is_refused(tmp_path, out):
    first = write(tmp_path / "in/a.parquet", TEXTS)
    shardsmith.run(tmp_path / "in", out, GPT2)
    pq.write_table(pq.read_table(first), tmp_path / "in/b.parquet", compression="zstd")
    assert "hold the same documents" in refusal(tmp_path / "in", out)
    shutil.copy(first, tmp_path / "in/b.parquet")
    first.unlink()
    assert "a copy of the missing input a.parquet" in refusal(tmp_path / "in", out, keep_missing=True)


def test_files_that_only_look_alike_are_all_read(tmp_path, out):
    texts = [f"document {number:05}" for number in range(3000)]
    put(tmp_path / "in/a.jsonl", lines(texts))
    put(tmp_path / "in/b.jsonl", lines([*texts[:2], *(text.upper() for text in texts[2:2000]), *texts[2000:]]))
    write(tmp_path / "in/a.parquet", ["a", "b"])
    for number in range(2):
        write(tmp_path / f"in/one-{number}.parquet", ["the same single document"])
        put(tmp_path / f"in/one-{number}.jsonl", lines(["the same single document"]))
        put(tmp_path / f"in/empty-{number}.jsonl", b"")
    for _ in range(2):
        assert shardsmith.run(tmp_path / "in", out, GPT2).kept == 6006


def test_backups_are_passed_over_and_listed(tmp_path, out):
    names = ["x.jsonl.bak", "x.jsonl.bak.20260101", "x.jsonl.old.gz", "x.jsonl.orig", "x.jsonl.tmp", "x.jsonl~"]
    for name in names:
        put(tmp_path / "in" / name, lines(["older"]))
    for name in "bak.jsonl", "corpus.part", "x.jsonl", "x.old.jsonl":
        put(tmp_path / "in" / name, lines([name]))
    for inputs in tmp_path / "in", sorted((tmp_path / "in").iterdir()):
        assert shardsmith.run(inputs, out, GPT2).ignored_files == names
        assert sources(out) == ["bak.jsonl", "corpus.part", "x.jsonl", "x.old.jsonl"]
    assert shardsmith.run(tmp_path / "in/x.jsonl.bak", tmp_path / "named", GPT2).kept == 1


def test_a_zip_archive_is_refused(tmp_path, out):
    with zipfile.ZipFile(path := tmp_path / "corpus.zip", "w") as archive:
        archive.writestr("a.jsonl", lines(TEXTS))
    with pytest.raises(shardsmith.DataError, match="it is a zip archive"):
        shardsmith.run(path, out, GPT2)


@pytest.mark.parametrize(
    "data",
    [
        b'{"id":"x",\r"text":"a"}\n{"text":\r"b"\r}\n{"text": "c"}\n',
        b'{"text": "a"}\r{"text": "b"}\r\n{"text": "c"}\r',
        gzip.compress(lines("abc")) + bytes(512),
    ],
)
def test_lone_carriage_returns_and_padded_gzip_lose_no_row(tmp_path, out, data):
    assert shardsmith.run(put(tmp_path / "in.jsonl", data), out, GPT2).rows == 3
    assert ids(out) == [A, B, C]


def test_empty_partitions_need_no_columns(tmp_path, out):
    put(tmp_path / "in/a.jsonl", lines("abc"))
    put(tmp_path / "in/b.jsonl.gz", gzip.compress(b""))
    pq.write_table(pa.table({}), tmp_path / "in/c.parquet")
    pq.write_table(pa.table({"other": pa.array([], pa.int64())}), tmp_path / "in/d.parquet")
    with pa.ipc.new_stream(tmp_path / "in/e.arrow", pa.schema({})):
        pass
    assert shardsmith.run(tmp_path / "in", out, GPT2).rows == 3
    assert ids(out) == [A, B, C]


def test_texts_that_end_in_the_spelling_of_eos_are_refused(tmp_path, out):
    write(tmp_path / "in/clean.parquet", TEXTS)
    write(tmp_path / "in/marked.parquet", ["a<|endoftext|>"] * 19 + ["a<|endoftext|>\n", "b"])
    message = refusal(tmp_path / "in", out)
    assert all(
        words in message for words in ("marked.parquet", "allow_special='<|endoftext|>'", "keep_special_text=True")
    )
    shardsmith.run(tmp_path / "in", out, GPT2, allow_special="<|endoftext|>")
    assert ids(out)[200] == A
    shardsmith.run(tmp_path / "in", tmp_path / "text", GPT2, keep_special_text=True)
    assert ids(tmp_path / "text")[200] == [64, 27, 91, 437, 1659, 5239, 91, 29, GPT2_EOS]
    assert shardsmith.migrate(tmp_path / "text", tmp_path / "neox", MATERIAL / "neox").kept == 221


@pytest.mark.slow
@pytest.mark.parametrize(
    ("text", "words"),
    [("<|begin_of_text|>{}", "starts with '<|begin_of_text|>'"), ("{} </s>", "another model's token")],
)
def test_other_spelled_framing_is_refused_in_tiny_files_too(tmp_path, out, text, words):
    for number in range(10):
        write(tmp_path / f"in/{number}.parquet", [text.format(number), text.format(-number)])
    assert words in refusal(tmp_path / "in", out, LLAMA3)


def test_a_worker_checks_the_files_that_the_preview_leaves_out(tmp_path, out):
    for number in range(100):
        write(tmp_path / f"in/{number:03}.parquet", [f"{number}<|endoftext|>" if number == 1 else str(number)] * 8)
    with pytest.raises(shardsmith.ConfigError, match=r"Nearly every text of .*001\.parquet ends"):
        shardsmith.run(tmp_path / "in", out, GPT2)
    assert not (out / "manifest.json").exists()


def test_some_texts_may_spell_eos(run_on):
    assert run_on(["a<|endoftext|>"] * 40 + TEXTS).repairs["special_kept_as_text"] == 40


@pytest.mark.parametrize("value", ["https://example.org/{}?key=1", "scans/{}.pdf", "0196ae4c-8b1e-7d40-9e5b-{:012}"])
def test_a_guessed_column_of_references_is_refused(tmp_path, out, value):
    path = tmp_path / "in.parquet"
    pq.write_table(pa.table({"document": [value.format(number) for number in range(3)], "words": list("abc")}), path)
    assert "The column 'document'" in refusal(path, out)
    assert shardsmith.run(path, out, GPT2, text_column="document").kept == 3


def test_a_guessed_column_of_text_without_spaces_is_read(tmp_path, out):
    pq.write_table(
        pa.table({"document": ["日本語の文章。", "See https://example.org", "ACGT"]}), tmp_path / "in.parquet"
    )
    assert shardsmith.run(tmp_path / "in.parquet", out, GPT2).kept == 3


def test_migrate_refuses_an_unrelated_source_with_the_same_names(tmp_path, out):
    for folder, text in ("in", "a"), ("other", "b"):
        write(tmp_path / folder / "part-0.parquet", [text])
    shardsmith.run(tmp_path / "in", tmp_path / "old", GPT2)
    arguments = tmp_path / "old", out, MATERIAL / "neox", shardsmith.migrate
    assert "other/part-0.parquet" in refusal(*arguments, source=tmp_path / "other")
    shutil.copytree(tmp_path / "in", tmp_path / "moved", copy_function=shutil.copy)
    assert shardsmith.migrate(*arguments[:3], source=tmp_path / "moved").kept == 1


@pytest.mark.slow
@pytest.mark.parametrize(("short_rows", "as_dictionary"), [(8, False), (8, True), (100_000, False)])
def test_short_rows_before_repeats_of_a_large_text_take_the_usual_memory(tmp_path, out, short_rows, as_dictionary):
    text = pa.DictionaryArray.from_arrays([0] * short_rows + [1] * 300, ["a", "b" * 4_000_000])
    options = {"store_schema": as_dictionary, "dictionary_pagesize_limit": 1 << 30}
    pq.write_table(pa.table({"text": text}), tmp_path / "in.parquet", **options)
    program = """
import sys, pyarrow, shardsmith
result = shardsmith.run(*sys.argv[1:], max_document_bytes=1000, max_reject_share=1, workers=1)
print(result.kept, result.rejected, pyarrow.default_memory_pool().max_memory())
"""
    printed = subprocess.check_output([sys.executable, "-c", program, tmp_path / "in.parquet", out, GPT2])
    kept, rejected, peak = map(int, printed.split())
    assert (kept, rejected) == (short_rows, 300)
    assert peak < 400_000_000


def test_repeats_of_a_large_message_are_decoded_a_few_at_a_time():
    content = pa.DictionaryArray.from_arrays([0] * 100, ["a" * 1_000_000])
    messages = pa.ListArray.from_arrays(range(101), pa.StructArray.from_arrays([content], ["content"]))
    pieces = list(select(pa.record_batch({"messages": messages}), Columns(None, None, chat={"messages": "messages"})))
    assert sum(map(len, pieces)) == 100
    assert all(1_000_000 <= piece.nbytes < 10_000_000 for piece in pieces)
