"""Mixtures that cannot be made, that are cut short, that run elsewhere, or that are not what their manifest says."""

import json
import re
import shutil

import pytest

import shardsmith
from shardsmith import ConfigError, DataError
from shardsmith.packing import reduce_stage
from tests.support import GPT2, cli, contents, faults, manifest, prose, write
from tests.support.packing import copies, forge

PHASES = [{"name": "main", "tokens": 3000, "weights": [1, 1]}, {"name": "end", "tokens": "8k", "weights": [0, 1]}]
OPTIONS = {"phases": PHASES, "max_epochs": 4, "val_fraction": 0.1, "where": "score > 0", "shard_tokens": 2000}


@pytest.fixture(scope="module")
def packed(mix, tmp_path_factory):
    shardsmith.pack(mix.inputs, folder := tmp_path_factory.mktemp("packed") / "out", workers=1, **OPTIONS)
    return folder


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"weights": [1]}, "has 1 weight(s) for 2 input(s)"),
        ({"weights": [0, 0]}, "gives every input the weight 0"),
        ({"weights": [1, -1]}, "'weights' is not valid"),
        ({"weights": [1, float("nan")]}, "'weights' is not valid"),
        ({"weights": [".7,.3"]}, "'.7,.3' are not all numbers"),
        ({"weights": {"web": 1}}, "give each source a `weight`"),
        ({"tokens": "10GB"}, "'10GB' is not a number of tokens"),
        ({"tokens": "1.5"}, "'1.5' is not a number of tokens"),
        ({"tokens": 0}, "'tokens' is not valid"),
        ({"tokens": 1}, "too small for one document"),
        ({"tokens": "1T", "max_epochs": 10_000}, "The budget needs"),
        ({"tokens": "1M", "val_fraction": 0.1}, "The budget needs"),
        ({"max_epochs": 0}, "'max_epochs' is not valid"),
        ({"where": "scor > 1"}, "Did you mean 'score'?"),
        ({"where": "score > 9"}, "No document is left to train on"),
        ({"where": "id LIKE 'web%'", "weights": [1, 1]}, "has a weight, but no document"),
        ({"val_by": "site"}, "Add `val_fraction`"),
        ({"val_by": "url", "val_fraction": 0.1}, "reads a column 'url'"),
        ({"sources": {"a": {"were": "score > 1"}}}, "unknown field `were`"),
        (
            {"sources": {"a": {"where": "score > 1"}, "b": {"where": "score > 3"}}},
            "'a' and 'b' both select web.parquet",
        ),
        ({"sources": {"a": {"weight": 1}, "b": {}}}, "but not b"),
        ({"sources": {"a": {"where": "score"}}}, "In the source 'a'"),
        ({"sources": {"web": {}}, "phases": [{"name": "a", "tokens": 9, "weights": {"wab": 1}}]}, "mean 'web'?"),
        ({"phases": [{"name": "../a", "tokens": 900}]}, "names a folder"),
        ({"phases": [{"name": "a", "tokens": 900}, {"name": "A", "tokens": 900}]}, "'A' is taken"),
        ({"sources": {"a": {}, "b": {"weight": "70%"}}}, "The source 'b' is not valid"),
        ({"phases": PHASES, "weights": [1, 2]}, "would change nothing"),
        ({"phases": [{"name": "a"}]}, "missing required field `tokens`"),
        ({"phases": [{"name": "a", "tokens": 900}], "tokens": 900}, "Each phase has its own"),
    ],
)
def test_a_mixture_that_cannot_be_made_leaves_nothing_behind(mix, out, options, words):
    with pytest.raises(ConfigError, match=re.escape(words)):
        shardsmith.pack(mix.inputs, out, **options)
    assert not out.exists()


def test_a_budget_that_needs_more_epochs_exits_2_and_names_the_largest(mix, out):
    done = cli("pack", *mix.inputs, "-o", out, "--weights", 1, 1, "--tokens", 3 * mix.tokens[1])
    assert (done.returncode, out.exists()) == (2, False)
    assert f"needs 1.50 epochs of {mix.code}" in done.stderr
    assert f"Raise --max-epochs to 1.50, lower --tokens to {2 * mix.tokens[1]:_}," in done.stderr
    shardsmith.pack(mix.inputs, out, weights=[1, 1], tokens=f"{2 * mix.tokens[1]:_}")


def test_an_input_without_the_column_is_not_silently_left_out(mix, tmp_path, out):
    shardsmith.run(write(tmp_path / "in.parquet", prose(5)), tmp_path / "bare", GPT2)
    for options, words in [
        ({"where": "score > 1"}, "bare has only 'source', 'row', 'id'"),
        ({"val_by": "id", "val_fraction": 0.5}, "bare has a value in the column 'id'"),
        ({"sources": {"web": mix.web}}, "None of the `sources` reads the input"),
    ]:
        with pytest.raises(ConfigError, match=words):
            shardsmith.pack([mix.web, tmp_path / "bare"], out, **options)
    with pytest.raises(DataError, match=r"Cannot select web.parquet, row \d+"):
        shardsmith.pack(mix.web, out, where="CAST(site AS INTEGER) > 1")
    assert not out.exists()


def test_another_mixture_is_another_recipe(mix, tmp_path, out):
    shardsmith.pack(mix.inputs, out, tokens=1000)
    with pytest.raises(ConfigError, match=r"recipe: tokens was 1000 and is now 2000\. Shards"):
        shardsmith.pack(mix.inputs, out, tokens=2000)
    with pytest.raises(ConfigError, match=r"recipe: tokens was 1000 and is now None\. Shards"):
        shardsmith.pack(mix.inputs, out)


def test_a_run_that_is_cut_short_is_finished_with_the_same_bytes(mix, packed, out, monkeypatch):
    process = reduce_stage.ReduceTask.process

    def stop_after_two(*arguments):
        if len(list(out.glob("records/*.json"))) == 2:
            raise KeyboardInterrupt
        return process(*arguments)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(reduce_stage.ReduceTask, "process", stop_after_two)
        shardsmith.pack(mix.inputs, out, workers=1, **OPTIONS)
    assert shardsmith.pack(mix.inputs, out, workers=3, **OPTIONS).shards_skipped == 2
    assert contents(out) == contents(packed)
    (out / manifest(out)["shards"][3]["path"]).unlink()
    assert shardsmith.pack(mix.inputs, out, **OPTIONS).shards_written == 1
    assert contents(out) == contents(packed)


@pytest.mark.ray
def test_ray_gives_the_same_bytes(mix, packed, tmp_path, out):
    (config := tmp_path / "mix.yaml").write_text(json.dumps(OPTIONS))
    done = cli("pack", *mix.inputs, "-o", out, "--config", config, "--executor", "ray", "--workers", 2, "--json")
    assert json.loads(done.stdout)["executor"] == "ray", done.stderr
    assert contents(out) == contents(packed)


def test_s3_gives_the_same_shards(s3, mix, packed):
    bucket = s3.bucket()
    for folder in mix.inputs:
        s3.fs.put(str(folder), f"{bucket}/{folder.name}", recursive=True)
    access = {"endpoint_url": s3.endpoint, "secret": "test-secret-key", "key": "test-access-key"}
    options = OPTIONS | {"input_storage_options": access, "output_storage_options": access}
    shardsmith.pack([f"s3://{bucket}/web", f"s3://{bucket}/code"], f"s3://{bucket}/out", **options)
    stored = {path.removeprefix(f"{bucket}/out/"): s3.fs.cat_file(path) for path in s3.fs.find(f"{bucket}/out")}
    assert b"test-secret-key" not in stored.pop("manifest.json")
    assert stored == {path: data for path, data in contents(packed).items() if path != "manifest.json"}
    assert shardsmith.verify(f"s3://{bucket}/out", input_storage_options=access).ok


def relabel(rows):
    next(row for row in rows if row["mix_source"] == 0)["mix_source"] = 1


def repeat_too_often(rows):
    rows[0]["mix_repeat"] = 9


def replace_by_another(rows):
    next(row for row in rows if row["mix_source"] == 1)["row"] = 999


def lower_score(rows):
    rows[0]["score"] = 0


@pytest.mark.parametrize(
    ("edit", "words"),
    [
        (relabel, "from no source"),
        (lower_score, "do not meet its conditions"),
        (repeat_too_often, "repeat evenly"),
        (replace_by_another, "repeat evenly"),
    ],
)
def test_verify_counts_the_mixture_in_the_shards(packed, out, edit, words):
    shutil.copytree(packed, out)
    assert shardsmith.verify(out).ok
    forge(out, edit)
    [finding] = faults(out)
    assert finding.kind == "wrong_mixture"
    assert words in finding.cause


def move_tokens(listed):
    first, second = listed["mixture"]["phases"][0]["shares"]
    first["tokens"], second["tokens"] = first["tokens"] + 1, second["tokens"] - 1


def test_verify_fails_a_manifest_whose_phases_are_out_of_order(packed, out):
    shutil.copytree(packed, out)
    (listed := manifest(out))["shards"].sort(key=lambda shard: shard.get("phase", "z"))
    (out / "manifest.json").write_text(json.dumps(listed, indent=1))
    [finding] = faults(out)
    assert (finding.kind, "out of order" in finding.cause) == ("bad_manifest", True)


@pytest.mark.parametrize(
    ("edit", "words"),
    [
        (move_tokens, "and the shards hold"),
        (lambda listed: listed["mixture"]["phases"][1]["shares"][1].update(target_tokens=5), "asks for 8,000"),
        (lambda listed: listed["mixture"]["sources"][0].update(epochs=1.0), "totals"),
        (lambda listed: listed["mixture"]["phases"][0]["shares"][0].update(weight=0.3), "weights or epochs"),
        (lambda listed: listed["mixture"]["phases"][0]["shares"][0].update(epochs=9.0), "weights or epochs"),
        (lambda listed: listed["mixture"]["phases"].pop(), "does not describe"),
    ],
)
def test_verify_does_not_trust_the_manifests_mixture(packed, out, edit, words):
    shutil.copytree(packed, out)
    edit(listed := manifest(out))
    (out / "manifest.json").write_text(json.dumps(listed, indent=1))
    found = faults(out)
    assert {finding.kind for finding in found} == {"wrong_mixture"}
    assert words in found[0].cause


def test_a_changed_origin_counts_a_repeated_document_once(tmp_path, out):
    texts = [f"Text {row}" for row in range(20)]
    shardsmith.run(write(tmp_path / "in.parquet", texts), tmp_path / "tokens", GPT2)
    shardsmith.pack(tmp_path / "tokens", out, max_epochs=3)
    assert len(copies(out)) == 60
    shardsmith.run(write(tmp_path / "in.parquet", [*texts, "One more"]), tmp_path / "tokens", GPT2)
    assert shardsmith.verify(out).ok
    shardsmith.run(write(tmp_path / "in.parquet", texts[2:]), tmp_path / "tokens", GPT2)
    assert [(finding.kind, finding.count) for finding in faults(out)] == [("origin_changed", 2)]
