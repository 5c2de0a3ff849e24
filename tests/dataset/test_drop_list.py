"""The drop list is plain Parquet that appears whole, names its data and replaces nothing else."""

import shutil

import pyarrow.parquet as pq
import pytest

import shardsmith
from shardsmith.dataset import drop_list
from shardsmith.dataset.reader import DatasetReader
from shardsmith.storage import Location
from tests.support import GPT2, write
from tests.support.drop_lists import entry, save

COPY = entry(0, 2, kept=(0, 0))


@pytest.fixture(scope="module")
def tokens(tmp_path_factory):
    folder = tmp_path_factory.mktemp("drop_list")
    shardsmith.run(write(folder / "in.parquet", ["one", "two", "one"]), folder / "tokens", GPT2)
    return folder / "tokens"


def digest_of(folder):
    return drop_list.content_digest(DatasetReader(Location.of(str(folder))).manifest)


@pytest.mark.parametrize("name", ["drops", "drops.parquet", "new/folder/drops", "folder/"])
def test_any_name_gives_a_list_that_pyarrow_reads(tmp_path, tokens, name):
    save(f"{tmp_path}/{name}", [tokens], [])
    assert pq.read_table(tmp_path / name).num_rows == 0
    save(f"{tmp_path}/{name}", [tokens], [COPY])
    (found,) = pq.read_table(tmp_path / name).to_pylist()
    assert (found["output"], found["source"], found["row"], found["id"]) == (str(tokens), "in.parquet", 2, None)
    assert (found["reason"], found["match_output"]) == ("exact_duplicate", str(tokens))


def test_a_failure_leaves_the_earlier_list(tmp_path, tokens):
    save(tmp_path / "drops", [tokens], [COPY])
    before = (tmp_path / "drops").read_bytes()
    with pytest.raises(AssertionError, match="names the copy that is kept"):
        save(tmp_path / "drops", [tokens], [COPY, entry(0, 0, kept=(0, 0))])
    assert [(path.name, path.read_bytes()) for path in tmp_path.iterdir()] == [("drops", before)]


def test_nothing_else_is_replaced(tmp_path, tokens):
    write(tmp_path / "texts.parquet", ["mine"])
    (tmp_path / "notes").write_text("mine")
    save(tmp_path / "leaks", [tokens], [], "decontaminate")
    for url, cause in {
        tmp_path / "texts.parquet": "is not a drop list",
        tmp_path / "notes": "is not a drop list",
        tmp_path / "leaks": "is the drop list of `decontaminate`",
        tmp_path: "holds other files",
        tokens / "drops.parquet": "stays as it is",
    }.items():
        with pytest.raises(shardsmith.ConfigError, match=cause):
            save(url, [tokens], [])


def test_no_credential_is_stored(tmp_path, tokens):
    url = "https://user:hunter22@example.org/test.jsonl?signature=hunter22"
    save(tmp_path / "drops", [tokens], [entry(0, 1, match_source=url)], settings={"against": [url]})
    table = pq.read_table(tmp_path / "drops")
    assert table["match_source"].to_pylist() == ["https://example.org/test.jsonl"]
    assert b'"against":["https://example.org/test.jsonl"]' in table.schema.metadata[b"shardsmith.drop_list"]


def test_the_digest_follows_the_rows_and_not_the_place(tmp_path, tokens):
    assert digest_of(shutil.copytree(tokens, tmp_path / "copy")) == digest_of(tokens)
    shardsmith.run(write(tmp_path / "in.parquet", ["one", "one", "two"]), tmp_path / "other", GPT2)
    assert digest_of(tmp_path / "other") != digest_of(tokens)
