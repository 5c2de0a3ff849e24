"""Every command does the same on a disk, on S3, on GCS and on Azure."""

import json

import numpy as np
import pytest

import shardsmith
from shardsmith.storage import multipart, uploading
from tests.support import GPT2, GPT2_EOS, contents, edited, write
from tests.support.large_shards import write_words
from tests.support.migration import adding

HELLO, WORLD, RIVER = 15496, 995, 7850
DOCUMENTS = [[HELLO, WORLD, GPT2_EOS], [HELLO, RIVER, GPT2_EOS], [64, GPT2_EOS]]


def stored_ids(store):
    return [item["input_ids"].tolist() for item in shardsmith.open_dataset(store.url, storage_options=store.options)]


def test_every_command(store, tmp_path):
    source, out, both = store / "in", store / "out", store.reading | store.writing
    source.put("a.parquet", write(tmp_path / "a.parquet", ["Hello world", "Hello river", None]).read_bytes())
    source.put("more/b.jsonl", b'{"text": "a"}\n')

    def run(inputs=source.url):
        return shardsmith.run(inputs, out.url, GPT2, format="megatron", max_reject_share=1, shard_bytes=16, **both)

    first = run()
    assert (first.kept, first.rejects, stored_ids(out)) == (3, {"empty": 1}, DOCUMENTS)
    written = out.contents()
    assert (run().shards_written, run(f"{source.url}/**/*").shards_written) == (0, 0)
    assert out.names() == sorted(written)

    assert shardsmith.verify(out.url, deep=True, **store.reading).tokens == 8
    assert shardsmith.verify(f"{out.url}/shards/*.bin", GPT2, **store.reading).tokens == 8
    [shown] = shardsmith.show(out.url, source="a.parquet", row=1, **store.reading).documents
    assert (shown.source, shown.row) == ("a.parquet", 1)
    assert [reason.name for reason in shardsmith.show(out.url, rejects=True, **store.reading).rejects] == ["empty"]
    assert shardsmith.report(out.url, f"{store.url}/page/report.html", **both).verdict == "complete"
    assert b"a.parquet" in (store / "page").contents()["report.html"]

    shard = json.loads(written["manifest.json"])["shards"][0]["path"]
    shardsmith.repair(f"{out.url}/{shard}", (store / "repaired").url, GPT2, **both)
    assert stored_ids(store / "repaired") == DOCUMENTS[:2]

    shardsmith.pack(out.url, (store / "packed").url, **both)
    assert sorted(stored_ids(store / "packed")) == sorted(DOCUMENTS)
    assert shardsmith.verify((store / "packed").url, **store.reading).tokens == 8

    grown = edited("gpt2", tmp_path / "grown", edit=adding("<|new|>", special=True))
    assert shardsmith.migrate(out.url, (store / "migrated").url, grown, **both).verdict == "metadata"
    assert stored_ids(store / "migrated") == DOCUMENTS

    # A changed input's shard is written below `pending`, and copied into place at the commit.
    source.put("more/b.jsonl", b'{"text": "b"}\n\n')
    assert (run().shards_written, stored_ids(out)) == (1, [*DOCUMENTS[:2], [65, GPT2_EOS]])
    assert len((out / "shards").names()) == 6
    assert [name for name in store.names() if ".shardsmith-" in name or "pending" in name] == []

    out.put(shard, b"\0" + written[shard][1:])
    with pytest.raises(shardsmith.DataError) as caught:
        shardsmith.verify(out.url, **store.reading)
    assert [finding.kind for finding in caught.value.result.findings] == ["checksum_mismatch"]
    with pytest.raises(shardsmith.ConfigError, match="does not exist"):
        run(f"{store.url}/nothing")


def test_the_commands_that_clean(store):
    question = "A tank fills at 12 litres a minute and drains at 5. How long does it take to collect 210 litres?"
    texts, both = ["Hello world", "Hello world", question, "a"], store.reading | store.writing
    lines = [json.dumps({"id": f"d{row}", "text": text}) for row, text in enumerate(texts)]
    store.put("in/a.jsonl", "\n".join(lines).encode())
    store.put("evals/test.jsonl", json.dumps({"question": question}).encode())
    store.put("ids.txt", b"d3\n")
    out, lists = (store / "out").url, [f"{store.url}/{name}" for name in ("copies.parquet", "leaks/", "ids.txt")]
    shardsmith.run((store / "in").url, out, GPT2, **both)

    assert shardsmith.dedup(out, lists[0], **both).dropped == 1
    assert shardsmith.decontaminate(out, lists[1], against=(store / "evals").url, **both).dropped == 1
    assert shardsmith.show(lists[1], **store.reading).drops[0].examples[0].document.id == "d2"
    shardsmith.pack(out, (store / "packed").url, exclude=lists, **both)
    assert stored_ids(store / "packed") == DOCUMENTS[:1]
    assert [name for name in store.names() if ".work" in name] == []


def test_a_large_shard_has_the_same_bytes_everywhere(store, tmp_path, out, monkeypatch):
    """llm.c's header is written last, at the start of the file. With small parts, GCS composes in two rounds."""
    monkeypatch.setattr(uploading, "_PART_BYTES", 5 << 20 if store.url.startswith("s3") else 300_000)
    monkeypatch.setattr(uploading, "_HEAD_PARTS", 1)
    monkeypatch.setattr(multipart, "_S3_COPY_BYTES", 5 << 20)
    ids = write_words(tmp_path / "in.parquet", 3000)
    settings = {"format": "llmc", "dtype": "uint32", "shard_bytes": 1 << 28}
    shardsmith.run(tmp_path / "in.parquet", store.url, GPT2, **settings, **store.writing)
    shardsmith.run(tmp_path / "in.parquet", out, GPT2, **settings)

    stored = store.contents()
    [shard] = json.loads(stored["manifest.json"])["shards"]
    header = np.array([20240801, 7, ids.size] + [0] * 253, "<i4")
    assert stored[shard["path"]] == header.tobytes() + ids.astype("<u4").tobytes()
    local = contents(out)
    assert stored.keys() == local.keys()
    assert [name for name in stored if stored[name] != local[name] and name != "README.md"] == []
    dataset = shardsmith.open_dataset(store.url, storage_options=store.options)
    assert dataset[2999]["input_ids"].tolist() == ids[2999].tolist()
