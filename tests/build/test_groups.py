"""Small files share a unit and a shard. A change redoes only its own group, and loses no row."""

import json
import random
from pathlib import Path

import pyarrow.parquet as pq
import pytest

import shardsmith
from shardsmith.build.units import default_shard_bytes
from shardsmith.core.recipe import PackRecipe
from shardsmith.shuffle.partitioning import InputShard, ShufflePlan, default_shard_tokens
from tests.support import GPT2, GPT2_EOS, MATERIAL, contents, manifest, rejects, write, write_rows

# GPT-2's ids for " one", " two", " three" and " four".
WORDS = {" one": 530, " two": 734, " three": 1115, " four": 1440}
SMALL = {"shard_bytes": 1000, "allow_duplicates": True}


def make(folder, name, seed=0):
    """Write a file of three texts and an empty row, and return the ids of its documents by row."""
    seeded = random.Random(f"{name} {seed}")
    words = {row: seeded.choices(list(WORDS), k=12) for row in (0, 1, 3)}
    folder.mkdir(exist_ok=True)
    (folder / name).write_text("".join(json.dumps({"text": "".join(words.get(row, ""))}) + "\n" for row in range(4)))
    return {row: [*map(WORDS.get, own), GPT2_EOS] for row, own in words.items()}


@pytest.fixture
def corpus(tmp_path):
    return {name: make(tmp_path / "in", name) for name in (f"{number:02}0.jsonl" for number in range(20))}


def held(output):
    return [(row["source"], row["row"], row["input_ids"].tolist()) for row in shardsmith.open_dataset(output)]


def assert_holds(output, corpus, order=sorted):
    assert order(held(output)) == order([(name, row, ids) for name in corpus for row, ids in corpus[name].items()])
    assert sorted((row["source"], row["row"]) for row in rejects(output)) == [(name, 2) for name in sorted(corpus)]
    assert {
        each["source"]: (each["rows"], each["kept"], each["tokens"]) for each in manifest(output)["inputs"]
    } == dict.fromkeys(corpus, (4, 3, 39))
    assert manifest(output)["counts"]["repairs"] == {"eos_appended": 3 * len(corpus)}
    assert shardsmith.verify(output, deep=True).documents == 3 * len(corpus)


@pytest.mark.parametrize("format", ["parquet", "megatron", "olmo"])
def test_small_files_share_a_shard_and_keep_their_rows(tmp_path, out, corpus, format):
    assert shardsmith.run(tmp_path / "in", out, GPT2, format=format).shards_written == 1
    assert_holds(out, corpus, order=list)
    [document] = shardsmith.show(out, source="070.jsonl", row=3).documents
    assert document.stretches[0].ids == corpus["070.jsonl"][3]
    assert {each.source for each in shardsmith.show(out, source="070.jsonl", random=True).documents} == {"070.jsonl"}
    [reason] = shardsmith.show(out, rejects=True, source="070.jsonl").rejects
    assert (reason.count, [(each.source, each.row) for each in reason.examples]) == (1, [("070.jsonl", 2)])


def test_a_new_or_edited_file_redoes_only_its_own_group(tmp_path, out, corpus):
    assert shardsmith.run(tmp_path / "in", out, GPT2, **SMALL).shards_written == 5
    for name, skipped in ("055.jsonl", 4), ("170.jsonl", 5), ("999.jsonl", 6), ("000-.jsonl", 7):
        corpus[name] = make(tmp_path / "in", name, seed=1)
        assert shardsmith.run(tmp_path / "in", out, GPT2, allow_duplicates=True).shards_skipped == skipped
        assert_holds(out, dict(sorted(corpus.items())), order=list)
    assert manifest(out)["recipe"]["shard_bytes"] == 1000


def test_a_resumed_run_cuts_where_a_calm_one_does(tmp_path, out, corpus):
    shardsmith.run(tmp_path / "in", out, GPT2, **SMALL)
    calm = contents(out)
    for path in *sorted(out.glob("records/*"))[1:4:2], out / "manifest.json", out / "records.json":
        path.unlink()
    assert shardsmith.run(tmp_path / "in", out, GPT2, **SMALL).shards_written == 2
    assert contents(out) == calm


@pytest.mark.parametrize("options", [{}, {"format": "megatron"}])
def test_a_vanished_member_keeps_its_rows_until_it_is_pruned(tmp_path, out, corpus, options):
    def run(**more):
        return shardsmith.run(tmp_path / "in", out, GPT2, **SMALL, **options, **more)

    run()
    for name in "040.jsonl", "060.jsonl":
        (tmp_path / "in" / name).unlink()
    with pytest.raises(shardsmith.ConfigError, match=r"no longer among the inputs: 040\.jsonl, 060\.jsonl"):
        run()
    assert run(keep_missing=True).shards_written == 0
    assert_holds(out, corpus, order=list)
    corpus["050.jsonl"] = make(tmp_path / "in", "050.jsonl", seed=1)
    assert run(keep_missing=True).shards_skipped == 4
    assert_holds(out, corpus)
    assert run(keep_missing=True).shards_written == 0
    run(prune=True)
    del corpus["040.jsonl"], corpus["060.jsonl"]
    assert_holds(out, corpus, order=list)


def test_a_vanished_member_keeps_its_repairs(tmp_path, out):
    for number in range(3):
        write_rows(
            tmp_path / f"in/{number}.parquet", [[530] * (number + 1) + [734, GPT2_EOS], [1115, 1440] + [530] * number]
        )
    shardsmith.repair(tmp_path / "in", out, GPT2)
    (tmp_path / "in/1.parquet").unlink()
    (tmp_path / "in/2.parquet").touch()
    assert shardsmith.repair(tmp_path / "in", out, GPT2, keep_missing=True).repairs == {"eos_appended": 3}
    logs = [row for file in manifest(out)["repairs"] for row in pq.read_table(out / file["path"]).to_pylist()]
    assert [(row["source"], row["row"]) for row in logs] == [(f"{number}.parquet", 1) for number in (0, 2, 1)]
    assert held(out)[-2:] == [
        ("1.parquet", 0, [530, 530, 734, GPT2_EOS]),
        ("1.parquet", 1, [1115, 1440, 530, GPT2_EOS]),
    ]
    assert shardsmith.verify(out).documents == 6


@pytest.mark.parametrize("seed", range(4))
def test_any_history_of_changes_keeps_each_row_once(tmp_path, out, corpus, seed):
    seeded = random.Random(seed)
    for step in range(6):
        prunes = seeded.random() < 0.3
        for _ in range(3 if step else 0):
            name = f"{seeded.randrange(20):02}{seeded.choice('05')}.jsonl"
            if (tmp_path / "in" / name).exists() and name in corpus and seeded.random() < 0.6:
                (tmp_path / "in" / name).unlink()
                break
            corpus[name] = make(tmp_path / "in", name, step)
            shardsmith.run(tmp_path / "in", out, GPT2, **SMALL, keep_missing=True)
        shardsmith.run(tmp_path / "in", out, GPT2, **SMALL, prune=prunes, keep_missing=not prunes)
        corpus = {name: rows for name, rows in corpus.items() if not prunes or (tmp_path / "in" / name).exists()}
        assert_holds(out, corpus)


def test_a_file_that_fails_late_costs_its_neighbours_nothing(tmp_path, out):
    for number in range(5):
        write(tmp_path / f"in/{number}.parquet", [f" one {number}", " two" * 40])
    good = (victim := tmp_path / "in/2.parquet").read_bytes()
    victim.write_bytes(good[:4] + bytes(20) + good[24:])
    with pytest.raises(shardsmith.DataError) as caught:
        shardsmith.run(tmp_path / "in", out, GPT2)
    assert (list(caught.value.result.unreadable_files), caught.value.result.kept) == (["2.parquet"], 8)
    victim.write_bytes(good)
    assert shardsmith.run(tmp_path / "in", out, GPT2).shards_skipped == 2
    assert [source for source, _, _ in held(out)] == [f"{number // 2}.parquet" for number in range(10)]


def test_one_ruined_file_does_not_hide_in_its_group(tmp_path, out):
    for number in range(4):
        write(tmp_path / f"in/{number}.parquet", [f"{number} {row}" for row in range(2000)])
    (tmp_path / "in/15.jsonl").write_text('{"text": "a"}\n' + "{broken\n" * 150)
    with pytest.raises(shardsmith.DataError, match=r"Too many rejects in 15\.jsonl: 150 of 151 rows"):
        shardsmith.run(tmp_path / "in", out, GPT2)


@pytest.mark.parametrize("change", [{"pad": "!"}, {"bos": "<|endoftext|>"}, {"tokenizer": MATERIAL / "smollm"}])
def test_a_migration_of_groups_gives_what_a_fresh_run_does(tmp_path, out, corpus, change):
    shardsmith.run(tmp_path / "in", out, GPT2, **SMALL)
    make(tmp_path / "in", "050.jsonl", seed=1)
    shardsmith.run(tmp_path / "in", tmp_path / "fresh", **SMALL, **{"tokenizer": GPT2} | change)
    (tmp_path / "in/130.jsonl").unlink()
    result = shardsmith.migrate(out, tmp_path / "new", **{"tokenizer": GPT2} | change)
    assert (result.changed_sources, result.missing_sources) == (["050.jsonl"], ["130.jsonl"])
    assert held(tmp_path / "new") == held(tmp_path / "fresh")
    assert manifest(tmp_path / "new")["counts"] == manifest(tmp_path / "fresh")["counts"]
    assert shardsmith.verify(tmp_path / "new").documents == 60


@pytest.mark.parametrize("change", [{"bos": "<|endoftext|>"}, {"tokenizer": MATERIAL / "smollm"}])
@pytest.mark.parametrize("action", [Path.unlink, Path.touch])
def test_scattered_changes_do_not_shatter_a_migrated_group(tmp_path, out, corpus, change, action):
    shardsmith.run(tmp_path / "in", out, GPT2)
    shardsmith.run(tmp_path / "in", tmp_path / "fresh", **{"tokenizer": GPT2} | change)
    for name in list(corpus)[1::2]:
        action(tmp_path / "in" / name)
    assert shardsmith.migrate(out, tmp_path / "new", **{"tokenizer": GPT2} | change).shards_written == 1
    assert held(tmp_path / "new") == held(tmp_path / "fresh")
    assert manifest(tmp_path / "new")["counts"] == manifest(tmp_path / "fresh")["counts"]


def test_a_migration_names_the_members_whose_sources_it_needs(tmp_path, out):
    for number in range(12):
        write(tmp_path / f"in/{number:02}.parquet", [f"text {number}", "Upper case" if number in (2, 5, 9) else "low"])
    shardsmith.run(tmp_path / "in", out, MATERIAL / "bert", allow_duplicates=True)
    for number in range(1, 12, 2):
        (tmp_path / f"in/{number:02}.parquet").unlink()
    with pytest.raises(shardsmith.DataError, match=r"^2 document.* not there: 05\.parquet, 09\.parquet\."):
        shardsmith.migrate(out, tmp_path / "new", GPT2)
    assert shardsmith.migrate(out, tmp_path / "new", GPT2, accept_decoded=True).needs_source == 2
    ids = {source: ids for source, row, ids in held(tmp_path / "new") if row == 1}
    assert (ids["02.parquet"], ids["05.parquet"]) == ([52, 2848, 1339, GPT2_EOS], [45828, 1339, GPT2_EOS])


@pytest.mark.parametrize(
    ("row", "options", "cause"),
    [({"prompt": "Hi", "completion": "Yes"}, {"train_on": "all"}, "`train_on` changed"), ({"text": "Hi"}, {}, "none")],
)
def test_the_rows_of_a_vanished_member_do_not_mix_with_other_masks(tmp_path, out, row, options, cause):
    (folder := tmp_path / "in").mkdir()
    for name in "ab":
        (folder / f"{name}.jsonl").write_text(json.dumps(row))
    shardsmith.run(folder, out, MATERIAL / "smollm-instruct")
    (folder / "a.jsonl").unlink()
    (folder / "b.jsonl").write_text(json.dumps({"prompt": "Hello", "completion": "No"}))
    with pytest.raises(shardsmith.ConfigError, match=cause):
        shardsmith.run(folder, out, MATERIAL / "smollm-instruct", keep_missing=True, **options)


@pytest.mark.parametrize("change", ["add", "prune"])
def test_a_repair_does_not_keep_the_old_shard_of_a_group_beside_its_new_one(tmp_path, out, corpus, change):
    shardsmith.run(tmp_path / "in", out, GPT2)
    shardsmith.repair(out, tmp_path / "copy", GPT2, format="megatron")
    if change == "add":
        make(tmp_path / "in", "055.jsonl")
    else:
        (tmp_path / "in/000.jsonl").unlink()
    shardsmith.run(tmp_path / "in", out, GPT2, prune=True)
    with pytest.raises(shardsmith.ConfigError, match="seems to be a copy of the missing input shards/000-"):
        shardsmith.repair(out, tmp_path / "copy", GPT2, format="megatron", keep_missing=True)


def test_an_unchanged_neighbour_is_not_taken_for_a_renamed_member(tmp_path, out):
    make(tmp_path / "in", "a.jsonl")
    write(tmp_path / "in/a.parquet", ["one", "two"])
    make(tmp_path / "in", "b.jsonl")
    shardsmith.run(tmp_path / "in", out, GPT2)
    (tmp_path / "in/a.jsonl").unlink()
    make(tmp_path / "in", "b.jsonl", seed=1)
    assert shardsmith.run(tmp_path / "in", out, GPT2, keep_missing=True).kept == 8


def test_the_log_of_a_group_has_no_row_group_for_each_file(tmp_path, out):
    for number in range(5):
        write_rows(tmp_path / f"in/{number}.parquet", [[530] * (number + 1) + [734]])
    shardsmith.repair(tmp_path / "in", out, GPT2)
    [log] = (pq.read_metadata(out / file["path"]) for file in manifest(out)["repairs"])
    assert (log.num_rows, log.num_row_groups) == (5, 1)


def test_pack_finds_a_converted_copy_of_files_with_one_document_each(tmp_path, out):
    for number in range(30):
        write(tmp_path / f"in/{number}.parquet", [f"document {number}"])
    shardsmith.run(tmp_path / "in", out, GPT2)
    shardsmith.repair(out, tmp_path / "copy", GPT2, format="megatron")
    with pytest.raises(shardsmith.ConfigError, match="hold the same documents"):
        shardsmith.pack([out, tmp_path / "copy"], tmp_path / "packed")


@pytest.mark.parametrize(("stored", "mebibytes"), [(0, 32), (10**9, 32), (10**11, 512), (3 * 10**13, 8192)])
def test_the_shards_of_a_run_grow_with_its_input(stored, mebibytes):
    assert default_shard_bytes(stored) == mebibytes << 20


@pytest.mark.parametrize(("tokens", "most"), [(10**9, 61), (10**11, 100), (15 * 10**12, 4000)])
def test_pack_plans_few_shards_at_any_size(tokens, most):
    recipe = PackRecipe(
        seq_len=None,
        strategy=None,
        seed=0,
        val_fraction=0.001,
        shard_tokens=default_shard_tokens(tokens),
        inputs="",
        shuffle_version=1,
    )
    plan = ShufflePlan([InputShard(None, None, 0, tokens // 10**6, tokens // 1000)] * 1000, recipe)
    assert most // 2 < sum(split.shards for split in plan._sets.values()) <= most


def test_a_packed_output_keeps_its_shard_size(tmp_path, out, corpus):
    shardsmith.run(tmp_path / "in", out, GPT2)
    assert shardsmith.pack(out, tmp_path / "packed", shard_tokens=200).shards_written == 4
    assert shardsmith.pack(out, tmp_path / "packed").shards_skipped == 4
