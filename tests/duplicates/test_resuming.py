"""The drop list has the same bytes however the work is divided, wherever it runs, and after an interruption."""

import json
import random

import pytest

import shardsmith
from shardsmith.dataset import shard_reader
from shardsmith.duplicates import candidates, dedup, verification
from shardsmith.scanning import corpus
from shardsmith.shuffle import exchange, partitioning
from tests.support import cli
from tests.support.copies import changed, entries, text, tokenized
from tests.support.injection import injected


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    """Two outputs of several shards. Of their 300 documents, 50 are exact copies and 50 are near ones."""
    folder = tmp_path_factory.mktemp("inputs")
    texts = [f"{text(30, 'footer')} {text(150, seed)}" for seed in range(200)]
    texts += [*texts[:50], *(changed(each, [90]) for each in texts[50:100])]
    random.Random(0).shuffle(texts)
    return [
        tokenized(folder / "one", texts[:150], shard_bytes=30_000, format="megatron"),
        tokenized(folder / "two", texts[150:], shard_bytes=30_000, max_length=100),
    ]


@pytest.fixture(scope="module")
def expected(inputs, tmp_path_factory):
    path = tmp_path_factory.mktemp("expected") / "drops"
    result = shardsmith.dedup(inputs, path, similarity=0.8, workers=1)
    assert (result.exact_duplicates, result.near_duplicates, result.resumed_units) == (50, 50, 0)
    return path.read_bytes()


def interrupt(inputs, path, monkeypatch, **options):
    """Stop a run when it starts its last stage."""

    def stop(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(verification.VerifyTask, "process", stop)
        shardsmith.dedup(inputs, path, **options)


def test_small_units_windows_and_spills_give_the_same_list(inputs, expected, tmp_path, monkeypatch):
    monkeypatch.setattr(corpus, "UNIT_TOKENS", 1)
    monkeypatch.setattr(corpus, "_SMALL_BLOCK_TOKENS", 5000)
    monkeypatch.setattr(shard_reader, "_LOCAL_GAP_BYTES", 0)
    monkeypatch.setattr(dedup, "_WINDOW_KEYS", 500)
    monkeypatch.setattr(dedup, "_WINDOW_ANCHORS", 4000)
    monkeypatch.setattr(verification, "_PORTION_TOKENS", 2000)
    # With so few partitions, every exchange needs several rounds.
    monkeypatch.setattr(partitioning, "_MOST_PARTITIONS", 2)
    for module in exchange, candidates, verification:
        monkeypatch.setattr(module, "SPILL_BYTES", 8000)
    shardsmith.dedup(inputs, tmp_path / "drops", similarity=0.8, workers=3)
    assert (tmp_path / "drops").read_bytes() == expected


@pytest.mark.slow
def test_a_killed_run_is_finished_by_the_next(inputs, expected, tmp_path):
    arguments = ["dedup", *inputs, "-o", tmp_path / "lists/drops", "--similarity", "0.8", "--json"]
    kill = injected(tmp_path, "duplicates.verification:FetchTask.process", "os.kill(os.getpid(), signal.SIGKILL)")
    assert cli(*arguments, env=kill).returncode == -9
    assert [path.name for path in (tmp_path / "lists").iterdir()] == [".drops.work"]
    fail = injected(tmp_path, "duplicates.candidates:HashTask.process", "os._exit(9)")
    assert json.loads(cli(*arguments, env=fail).stdout)["resumed_units"] == 6
    assert [path.read_bytes() for path in (tmp_path / "lists").iterdir()] == [expected]


def test_work_for_other_settings_or_inputs_is_not_used(inputs, expected, tmp_path, monkeypatch):
    for given, similarity in (inputs, 0.99), (inputs[::-1], 0.8):
        interrupt(given, tmp_path / "drops", monkeypatch, similarity=similarity)
        assert shardsmith.dedup(inputs, tmp_path / "drops", similarity=0.8).resumed_units == 0
        assert [path.read_bytes() for path in tmp_path.iterdir()] == [expected]


def test_scratch_files_that_a_power_cut_emptied_are_made_again(inputs, expected, tmp_path, monkeypatch):
    monkeypatch.setattr("shardsmith.executors.retry._PAUSES", ())
    interrupt(inputs, tmp_path / "drops", monkeypatch, similarity=0.8)
    files = sorted((tmp_path / ".drops.work").iterdir(), key=lambda path: path.stat().st_size)
    files[-1].write_bytes(b"")
    with pytest.raises(shardsmith.StorageError, match="Run again"):
        shardsmith.dedup(inputs, tmp_path / "drops", similarity=0.8)
    interrupt(inputs, tmp_path / "drops", monkeypatch, similarity=0.8)
    for path in (tmp_path / ".drops.work").iterdir():
        path.write_bytes(b"")
    (tmp_path / ".drops.work/mine.txt").write_text("mine")
    assert shardsmith.dedup(inputs, tmp_path / "drops", similarity=0.8).resumed_units == 0
    assert (tmp_path / "drops").read_bytes() == expected
    assert [path.name for path in (tmp_path / ".drops.work").iterdir()] == ["mine.txt"]


@pytest.mark.ray
def test_ray_gives_the_same_list(inputs, expected, tmp_path):
    result = shardsmith.dedup(inputs, tmp_path / "drops", similarity=0.8, executor="ray", workers=1)
    assert result.executor == "ray"
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [expected]


def test_s3_gives_the_same_entries(s3, inputs, expected, tmp_path):
    bucket = s3.bucket()
    for folder in inputs:
        s3.fs.put(str(folder), f"{bucket}/{folder.name}", recursive=True)
    access = {"endpoint_url": s3.endpoint, "secret": "test-secret-key", "key": "test-access-key"}
    urls = [f"s3://{bucket}/{folder.name}" for folder in inputs]
    options = {"input_storage_options": access, "output_storage_options": access}
    shardsmith.dedup(urls, f"s3://{bucket}/lists/drops", similarity=0.8, **options)
    assert s3.fs.find(f"{bucket}/lists") == [f"{bucket}/lists/drops"]
    s3.fs.get(f"{bucket}/lists/drops", str(tmp_path / "remote"))
    (tmp_path / "local").write_bytes(expected)
    paths = {"output": None, "match_output": None}
    remote, local = ([entry | paths for entry in entries(tmp_path / name)] for name in ("remote", "local"))
    assert remote == local
