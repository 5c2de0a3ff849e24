"""What a trainer reads never holds a document twice, and an output of a later version is left alone."""

import itertools
import json

import numpy as np
import pytest

import shardsmith
from shardsmith.build import text_pipeline
from shardsmith.storage import Location
from tests.support import GPT2, GPT2_EOS, MATERIAL, contents, manifest, write

A, B, C, D = range(64, 68)


def first_ids(files):
    """The documents in OLMo shards, each of which is one token and EOS."""
    return sorted(int(id) for data in files for id in np.frombuffer(data, "<u2") if id != GPT2_EOS)


def globbed(out):
    return first_ids(contents(out, "shards/*.npy").values())


def listed(out):
    return first_ids((out / shard["path"]).read_bytes() for shard in manifest(out)["shards"])


def run(inputs, out, **options):
    return shardsmith.run(inputs, out, GPT2, format="olmo", **options)


def test_a_failed_rerun_leaves_the_shards_as_they_were(tmp_path, out):
    write(tmp_path / "in/x.parquet", ["a", "b"])
    run(tmp_path / "in", out)
    write(tmp_path / "in/x.parquet", ["a", "b", "c"])
    (tmp_path / "in/y.parquet").write_bytes(b"PAR1 cut short")
    with pytest.raises(shardsmith.DataError):
        run(tmp_path / "in", out)
    assert globbed(out) == [A, B]
    assert shardsmith.verify(out).documents == 2
    (tmp_path / "in/y.parquet").unlink()
    assert run(tmp_path / "in", out).shards_written == 0
    run(tmp_path / "in", tmp_path / "fresh")
    assert contents(out) == contents(tmp_path / "fresh")
    assert not (out / "pending").exists()


def test_an_output_that_never_completed_holds_one_version_of_a_file(tmp_path, out):
    write(tmp_path / "in/x.parquet", ["a"])
    (tmp_path / "in/y.parquet").write_bytes(b"PAR1 cut short")
    for texts in ["a", "b"], ["a", "b", "c"]:
        write(tmp_path / "in/x.parquet", texts)
        with pytest.raises(shardsmith.DataError):
            run(tmp_path / "in", out)
    assert globbed(out) == [A, B, C]


class Killed(BaseException):
    pass


@pytest.mark.slow
def test_a_commit_may_stop_after_any_step(tmp_path, monkeypatch):
    def stop_after(steps, method):
        def counted(*arguments, **options):
            if next(steps) <= 0:
                raise Killed
            return method(*arguments, **options)

        return counted

    for allowed in itertools.count():
        corpus, out = tmp_path / f"in-{allowed}", tmp_path / f"out-{allowed}"
        write(corpus / "x.parquet", ["a"])
        write(corpus / "y.parquet", ["c"])
        run(corpus, out, shard_bytes=1)
        write(corpus / "x.parquet", ["a", "b"])
        write(corpus / "y.parquet", ["c", "d"])
        steps = itertools.count(allowed, -1)
        with monkeypatch.context() as patch:
            for name in "write", "remove", "link_to":
                patch.setattr(Location, name, stop_after(steps, getattr(Location, name)))
            try:
                run(corpus, out, workers=1)
                break
            except Killed:
                pass
        assert len(set(globbed(out))) == len(globbed(out))
        assert listed(out) in ([A, C], [A, B, C, D])
        if globbed(out) != listed(out):
            with pytest.raises(shardsmith.DataError):
                shardsmith.verify(out)
        run(corpus, out)
        assert globbed(out) == listed(out) == [A, B, C, D]
        assert not contents(out, "pending/**/*")
    assert allowed > 20


@pytest.mark.parametrize("is_first_run", [True, False])
def test_the_loser_of_two_runs_on_s3_leaves_no_document_twice(s3, tmp_path, monkeypatch, is_first_run):
    prefix, options = f"{s3.bucket()}/out", {"output_storage_options": {"endpoint_url": s3.endpoint}, "prune": True}
    if not is_first_run:
        run(write(tmp_path / "old.parquet", ["a"]), f"s3://{prefix}", **options)
    screen = text_pipeline.validate_text

    def overtaken(*arguments, **keywords):
        monkeypatch.setattr(text_pipeline, "validate_text", screen)
        run(write(tmp_path / "winner.parquet", ["a", "b", "c"]), f"s3://{prefix}", **options)
        return screen(*arguments, **keywords)

    monkeypatch.setattr(text_pipeline, "validate_text", overtaken)
    with pytest.raises(shardsmith.StorageError, match="Another run has taken over"):
        run(write(tmp_path / "loser.parquet", ["a", "b"]), f"s3://{prefix}", **options)
    assert first_ids(map(s3.fs.cat_file, s3.fs.glob(f"{prefix}/shards/*.npy"))) == [A, B, C]
    assert shardsmith.verify(f"s3://{prefix}", input_storage_options=options["output_storage_options"]).ok


def run_on_blocks(blocks, out, prune):
    import pyarrow as pa
    import ray.data

    try:
        return run(ray.data.from_arrow([pa.table({"text": list(block)}) for block in blocks]), out, prune=prune).kept
    except shardsmith.ConfigError as error:
        return str(error)


def test_a_dataset_that_is_divided_differently_is_not_doubled(cluster, out):
    assert cluster.call(run_on_blocks, ["ab", "cd"], out, False) == 4
    assert "prune=True" in cluster.call(run_on_blocks, ["a", "bcd", "a"], out, False)
    assert globbed(out) == [A, B, C, D]
    assert cluster.call(run_on_blocks, ["a", "bcd"], out, True) == 4
    assert globbed(out) == listed(out) == [A, B, C, D]


@pytest.mark.parametrize(
    ("name", "holder"),
    [
        ("shardsmith.json", lambda stored: stored["recipe"]),
        ("manifest.json", lambda stored: stored),
        ("manifest.json", lambda stored: stored["asked"]),
        ("manifest.json", lambda stored: stored["shards"][0]["side_files"][0]),
    ],
)
def test_a_key_of_a_later_version_is_never_dropped(tmp_path, out, name, holder):
    run(write(tmp_path / "in/x.parquet", ["a", None]).parent, out)
    stored = json.loads((out / name).read_text())
    holder(stored)["from_the_future"] = 1
    (out / name).write_text(json.dumps(stored))
    write(tmp_path / "in/y.parquet", ["b"])
    before = contents(out)
    for write_to in (
        lambda: run(tmp_path / "in", out),
        lambda: shardsmith.pack(out, tmp_path / "packed"),
        lambda: shardsmith.migrate(out, tmp_path / "neox", MATERIAL / "neox"),
    ):
        with pytest.raises(shardsmith.ConfigError, match=r"from_the_future.*Upgrade shardsmith"):
            write_to()
    assert contents(out) == before
    assert shardsmith.show(out, rejects=True).rejects
