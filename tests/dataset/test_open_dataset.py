"""`shardsmith.open_dataset`, against readers that use none of shardsmith's code."""

import gc
import json
import multiprocessing
import pickle
import random
import shutil
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import shardsmith
from shardsmith import ConfigError, DataError, open_dataset
from shardsmith.dataset import token_dataset
from shardsmith.storage import Location
from tests.support import GPT2, GPT2_EOS, ROOT, documents, manifest, shard_paths, write
from tests.support.golden import ANSWERS, TEXTS, spell
from tests.support.packing import stored_rows
from tests.support.web import Web

GOLDEN = ROOT / "tests/golden/format-1/outputs"
COMPLETE = sorted(path.name for path in GOLDEN.iterdir() if path.name != "unfinished")


def plain(item):
    return {name: value.tolist() if isinstance(value, np.ndarray) else value for name, value in item.items()}


def expected_items(output, split="train"):
    rows = stored_rows(output, split)
    for row in rows:
        del row["shard"]
        row.pop("tokens", None)
        if "seq_lengths" in row and "attention_mask" not in row:
            content = sum(row["seq_lengths"][: len(row["row"])])
            row["attention_mask"] = [1] * content + [0] * (len(row["input_ids"]) - content)
    return rows


def serve(output):
    return Web({f"/{path.relative_to(output)}": path.read_bytes() for path in output.rglob("*") if path.is_file()})


def flip(path, at):
    data = bytearray(path.read_bytes())
    data[at] ^= 1
    path.write_bytes(data)


@pytest.fixture(scope="module", params=["parquet", "olmo"])
def large(request, tmp_path_factory):
    """One shard of several blocks, and two small shards."""
    folder = tmp_path_factory.mktemp("large")
    write(folder / "in/a.parquet", documents(3000, longest=300), group_rows=500)
    write(folder / "in/b.parquet", ["Hello world"])
    write(folder / "in/c.parquet", documents(5, seed=1))
    shardsmith.run(folder / "in", folder / "out", GPT2, format=request.param, executor="local")
    assert manifest(folder / "out")["shards"][0]["tokens"] > 2_000_000
    return folder / "out"


@pytest.mark.parametrize("name", COMPLETE)
def test_each_released_output_gives_its_stored_rows(name):
    for split in {shard["split"] for shard in manifest(GOLDEN / name)["shards"]}:
        data, expected = open_dataset(GOLDEN / name, split), expected_items(GOLDEN / name, split)
        assert len(data) == len(expected)
        assert list(map(plain, data)) == expected
        assert [plain(data[index]) for index in reversed(range(len(data)))] == expected[::-1]


@pytest.mark.parametrize("name", ["parquet", "megatron", "datatrove", "olmo", "llmc"])
def test_an_item_is_a_document_with_its_source_and_row(name):
    data = open_dataset(GOLDEN / name)
    assert {(item["source"], item["row"]): spell(item["input_ids"], GOLDEN / name) for item in data} == TEXTS
    item = data[1]
    assert item.pop("input_ids").dtype == np.int64
    assert json.dumps(item) == '{"source": "a.jsonl", "row": 1, "id": "a1", "exact": true}'


def test_labels_hide_all_but_the_answers():
    trained = {
        (item["source"], item["row"]): item["labels"][item["labels"] != -100] for item in open_dataset(GOLDEN / "chat")
    }
    assert {key: spell(ids, GOLDEN / "chat") for key, ids in trained.items()} == ANSWERS


def test_indices_work_as_those_of_a_list():
    data = open_dataset(GOLDEN / "megatron")
    assert [data[index]["row"] for index in (-1, -8, np.int64(2), np.uint8(7), np.int8(-5))] == [3, 0, 4, 3, 5]
    assert [item["row"] for item in data[2:100:2]] == [4, 0, 2]
    for index in 8, -9:
        with pytest.raises(IndexError, match=f"no sequence {index} in the train split, which has 8"):
            data[index]
    for index in 1.0, "input_ids":
        with pytest.raises(TypeError):
            data[index]


def test_changing_an_item_does_not_change_the_dataset():
    data = open_dataset(GOLDEN / "packed")
    before, item = plain(data[0]), data[0]
    for name in "input_ids", "labels", "attention_mask":
        item[name][:] = 7
    item["row"].clear()
    assert plain(data[0]) == before


@pytest.mark.parametrize("format", ["parquet", "olmo"])
def test_kept_columns_are_plain_values_and_are_lists_once_packed(tmp_path, out, format):
    source = write(tmp_path / "in.parquet", ["one", "two words"], tags=[["a", "b"], None], score=[0.5, 2.0])
    shardsmith.run(source, out, GPT2, format=format, keep_columns=["tags", "score"])
    assert [(item["tags"], item["score"]) for item in open_dataset(out)] == [(["a", "b"], 0.5), (None, 2.0)]
    shardsmith.pack(out, tmp_path / "packed", seq_len=8)
    [item] = open_dataset(tmp_path / "packed")
    assert sorted(zip(item["row"], item["score"], item["tags"], strict=True)) == [(0, 0.5, ["a", "b"]), (1, 2.0, None)]
    assert item["attention_mask"].tolist() == [1, 1, 1, 1, 1, 0, 0, 0]


@pytest.mark.parametrize(("name", "split"), [("padded", "train"), ("packed", "validation")])
def test_the_items_are_those_of_datasets(tmp_path, name, split):
    import datasets

    theirs = datasets.load_dataset(str(GOLDEN / name), split=split, cache_dir=tmp_path)
    # `datasets` gives a null `id` to the shards that have none.
    assert [{"id": None} | plain(item) for item in open_dataset(GOLDEN / name, split)] == list(theirs)


def test_threads_read_across_blocks_and_shards_with_a_tiny_cache(large, monkeypatch):
    monkeypatch.setattr(token_dataset, "_CACHE_BYTES", 1)
    data, expected = open_dataset(large), expected_items(large)
    assert data[3000]["input_ids"].tolist() == [15496, 995, GPT2_EOS]
    indices = [*random.Random(0).sample(range(len(data)), 40), 0, 2999, 3000, 3001, -1]
    with ThreadPoolExecutor(4) as pool:
        assert list(map(plain, pool.map(data.__getitem__, indices))) == [expected[index] for index in indices]
    assert list(map(plain, data)) == expected


def test_a_remote_index_fetches_only_its_block(large):
    path = "/" + manifest(large)["shards"][0]["path"]
    fetched = []

    class Counted(bytes):
        def __getitem__(self, span):
            fetched.append(len(part := bytes.__getitem__(self, span)))
            return part

    with serve(large) as web:
        web.files[path] = Counted(web.files[path])
        data, size = open_dataset(web.url), len(web.files[path])
        assert [data[index]["row"] for index in (2999, 2998)] == [2999, 2998]
        assert 0 < sum(fetched) < size * (0.5 if path.endswith(".parquet") else 0.05)
        fetched.clear()
        assert sum(len(item["input_ids"]) for item in data) == manifest(large)["counts"]["tokens"]
        assert sum(fetched) == size


def read_in_fork(data, index):
    context = multiprocessing.get_context("fork")
    answers = context.Queue()
    worker = context.Process(target=lambda: answers.put(plain(data[index])))
    worker.start()
    try:
        return answers.get(timeout=60)
    finally:
        worker.kill()
        worker.join()


def test_a_used_dataset_works_after_pickling_and_forking(large):
    with serve(large) as web:
        for data in open_dataset(large), open_dataset(web.url):
            assert data[0]["row"] == 0
            assert len(pickled := pickle.dumps(data)) < 10_000
            assert pickle.loads(pickled)[2999]["row"] == 2999
            assert read_in_fork(data, 2999)["row"] == 2999


def test_s3_is_read_with_the_storage_options_in_a_forked_worker_too(s3):
    s3.fs.put(str(GOLDEN / "concatenated"), url := f"s3://{s3.bucket()}/out", recursive=True)
    data = open_dataset(url, storage_options={"endpoint_url": s3.endpoint})
    expected = expected_items(GOLDEN / "concatenated")
    assert list(map(plain, data)) == expected
    assert plain(data[0]) == expected[0]
    assert read_in_fork(data, -1) == expected[-1]


def test_a_forked_worker_leaves_its_parents_client_alone(large):
    with serve(large) as web:
        data = open_dataset(web.url)
        assert data[0]["row"] == 0
        client = weakref.ref(Location.of(web.url).fs)

        def read_and_look():
            data[2999]
            gc.collect()
            sys.exit(client() is None)

        worker = multiprocessing.get_context("fork").Process(target=read_and_look)
        worker.start()
        worker.join(60)
    assert worker.exitcode == 0


def test_a_relative_path_survives_a_change_of_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(GOLDEN)
    data = open_dataset("llmc")
    monkeypatch.chdir(tmp_path)
    assert data[0]["id"] == "a0"


def test_what_cannot_be_opened_is_named(out):
    with pytest.raises(ConfigError, match="is not an output of shardsmith"):
        open_dataset(out)
    with pytest.raises(DataError, match="unfinished is not complete"):
        open_dataset(GOLDEN / "unfinished")
    with pytest.raises(ConfigError, match="has no split 'val', only 'train'"):
        open_dataset(GOLDEN / "parquet", split="val")
    with pytest.raises(ConfigError, match="has no split 'test', only 'train' and 'val'"):
        open_dataset(GOLDEN / "packed", split="test")
    assert len(open_dataset(GOLDEN / "packed", "validation")) == len(stored_rows(GOLDEN / "packed", "val"))
    listed = manifest(shutil.copytree(GOLDEN / "parquet", out))
    (out / "manifest.json").write_text(json.dumps(listed | {"shards": listed["shards"][1:]}, indent=1))
    with pytest.raises(DataError, match="counts 8 documents, but its shards have 4"):
        open_dataset(out)


DAMAGE = {
    "is missing": lambda path: path.unlink(),
    "bytes, and the manifest lists": lambda path: path.write_bytes(path.read_bytes()[:-2]),
    "does not have the checksum": lambda path: flip(path, 20),
}


@pytest.mark.parametrize("words", DAMAGE)
@pytest.mark.parametrize(
    ("name", "suffix"),
    [("parquet", ".parquet"), ("megatron", ".bin"), ("llmc", ".provenance.parquet"), ("concatenated", ".mask")],
)
def test_a_damaged_file_gives_no_item(out, name, suffix, words):
    path = shard_paths(shutil.copytree(GOLDEN / name, out))[0].with_suffix(suffix)
    DAMAGE[words](path)
    with serve(out) as web:
        for data in open_dataset(out), open_dataset(web.url):
            for read in data.__getitem__, data.__getitem__, lambda _: next(iter(data)):  # noqa: B023
                with pytest.raises(DataError, match=f"{path.name}.* {words}"):
                    read(0)
            assert len(data[-1]["input_ids"])


def test_a_large_shard_is_checked_where_that_is_cheap(large, out):
    path = shard_paths(shutil.copytree(large, out))[0]
    flip(path, 1000)
    with pytest.raises(DataError, match="does not have the checksum"):
        open_dataset(out)[2999]
    with serve(out) as web:
        with pytest.raises(DataError, match="does not have the checksum"):
            next(iter(open_dataset(web.url)))
        web.files[f"/shards/{path.name}"] = path.read_bytes()[:-2]
        with pytest.raises(DataError, match="bytes, and the manifest lists"):
            open_dataset(web.url)[0]


def test_reading_loads_no_ray_tokenizer_or_matplotlib():
    script = """
import sys, shardsmith
assert not {"numpy", "pyarrow"} & sys.modules.keys()
for path in sys.argv[1:]:
    data = shardsmith.open_dataset(path)
    data[0], list(data)
heavy = ("ray", "tokenizers", "tiktoken", "transformers", "jinja2", "matplotlib", "shardsmith.tokenizer")
print([name for name in heavy if name in sys.modules])
"""
    command = [sys.executable, "-c", script, *(GOLDEN / name for name in COMPLETE)]
    assert subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout == "[]\n"
