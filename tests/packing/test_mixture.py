"""Mixtures: shares, repeats, phases and the validation split, as plain readers find them in the shards."""

import itertools
import json
from collections import Counter

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xxhash
from hypothesis import given, settings
from hypothesis import strategies as st

import shardsmith
from shardsmith.shuffle import partitioning
from tests.support import GPT2, GPT2_EOS, cli, contents, gpt2_words, manifest, prose, write, write_datatrove
from tests.support.chat import SMOL, talk, write_chat
from tests.support.packing import copies, stored_rows, unpacked

CONFIG = """
sources:
  plain: {{inputs: {web}, where: score < 3}}
  best: {{inputs: {web}, where: score >= 3, max_epochs: 2}}
  code: {code}
phases:
  - {{name: main, tokens: 6K, weights: {{plain: 4, best: 1, code: 1}}}}
  - {{name: anneal, tokens: 8000, weights: {{best: 0.9, code: 0.1}}}}
val_fraction: 0.1
shard_tokens: 2500
"""


def tokens_by(found, column):
    sums = Counter()
    for copy in found:
        sums[copy[column]] += len(copy["input_ids"])
    return sums


def times(found):
    return Counter(copy["key"] for copy in found)


@pytest.mark.parametrize(
    ("name", "seq_len"),
    [("parquet", None), ("parquet", 64), ("megatron", None), ("datatrove", None), ("olmo", 64), ("llmc", None)],
)
def test_each_source_lands_within_a_document_of_its_share(mix, out, name, seq_len):
    result = shardsmith.pack(
        mix.inputs, out, format=name, seq_len=seq_len, weights=[1, 3], tokens="12K", max_epochs=3, shard_tokens=5000
    )
    found = copies(out)
    assert all(copy["input_ids"] == mix.ids[copy["key"]] for copy in found)
    held = tokens_by(found, "origin")
    assert abs(held[0] - 3000) <= mix.longest / 2 >= abs(held[1] - 9000)
    for source, origin, target in zip(result.mixture.sources, (0, 1), (3000, 9000), strict=True):
        assert (source.available_tokens, source.target_tokens) == (mix.tokens[origin], target)
        assert (source.tokens, source.epochs) == (held[origin], held[origin] / mix.tokens[origin])
    further = len(found) - len(times(found))
    assert (result.kept, result.filtered, result.rows) == (len(found), 520 - len(times(found)), 520 + further)
    assert shardsmith.verify(out, deep=True).documents == len(found)


@pytest.mark.parametrize("two_rounds", [False, True])
def test_repeats_are_even_spread_over_the_run_and_never_in_one_row(mix, out, monkeypatch, two_rounds):
    if two_rounds:
        monkeypatch.setattr(partitioning, "_MOST_PARTITIONS", 2)
    shardsmith.pack(mix.web, out, tokens=int(2.5 * mix.tokens[0]), max_epochs=2.5, seq_len=512)
    found = copies(out)
    counts = times(found)
    assert (len(counts), set(counts.values())) == (400, {2, 3})
    for third in np.array_split([copy["row"] for copy in found if counts[copy["key"]] == 3], 3):
        assert len(set(third)) == len(third)
    for key, count in counts.items():
        assert [copy["mix_repeat"] for copy in found if copy["key"] == key] == list(range(count))
    assert all(len(set(row["row"])) == len(row["row"]) for row in stored_rows(out))


def test_every_shard_has_the_mixture(mix, out):
    shardsmith.pack(mix.inputs, out, weights=[0.8, 0.2], tokens=12_000, shard_tokens=2000)
    by_shard = tokens_by([copy for copy in copies(out) if copy["origin"] == 1], "shard")
    assert len(by_shard) >= 6
    assert max(by_shard.values()) - min(by_shard.values()) <= 2 * mix.longest


@pytest.mark.parametrize("epochs", [1, 2])
def test_without_a_budget_the_scarcest_source_is_used_up(mix, out, epochs):
    shardsmith.pack(mix.inputs, out, weights=[0.4, 0.6], max_epochs=epochs)
    found = copies(out)
    assert {key: count for key, count in times(found).items() if key[0]} == {key: epochs for key in mix.ids if key[0]}
    assert abs(tokens_by(found, "origin")[0] - epochs * mix.tokens[1] * 2 / 3) <= mix.longest


def test_a_budget_alone_samples_all_inputs_evenly(mix, tmp_path):
    taken = []
    for seed in 0, 1:
        shardsmith.pack(mix.inputs, tmp_path / str(seed), tokens=sum(mix.tokens) // 4, seed=seed)
        found = copies(tmp_path / str(seed))
        held = tokens_by(found, "origin")
        assert all(abs(held[origin] - mix.tokens[origin] / 4) <= mix.longest for origin in (0, 1))
        # About 25 documents come from each quarter of the file.
        assert min(np.bincount([copy["row"] // 100 for copy in found if copy["origin"] == 0], minlength=4)) > 12
        taken.append(set(times(found)))
    assert len(taken[0] & taken[1]) < len(taken[0]) / 2


@given(
    lengths=st.lists(st.integers(1, 90), min_size=1, max_size=150),
    shares=st.lists(st.floats(0.01, 3.5), min_size=2, max_size=2),
    window=st.integers(200, 3000),
    seed=st.integers(0, 2**63 - 1),
)
@settings(max_examples=12)
def test_smaller_budgets_nest_in_larger_ones(tmp_path_factory, lengths, shares, window, seed):
    folder, numbers = tmp_path_factory.mktemp("property"), itertools.cycle(gpt2_words())
    lists = [[*itertools.islice(numbers, length), GPT2_EOS] for length in lengths]
    for part in range(min(len(lists), 3)):
        write_datatrove(folder / f"in/{part}.ds", lists[part::3])
    shardsmith.repair(folder / "in", folder / "tokens", GPT2, shard_bytes=1000, allow_duplicates=True)
    whole, smaller = sum(map(len, lists)), Counter()
    for number, share in enumerate(sorted(shares)):
        budget = max(int(share * whole), max(map(len, lists)))
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(partitioning, "WINDOW_TOKENS", window)
            shardsmith.pack(folder / "tokens", folder / str(number), tokens=budget, max_epochs=4, seed=seed)
        found = copies(folder / str(number))
        assert all(copy["input_ids"] == lists[int(copy["source"][0]) :: 3][copy["row"]] for copy in found)
        assert abs(tokens_by(found, "origin")[0] - budget) <= max(map(len, lists)) / 2
        counts = times(found)
        assert {*counts.values(), *[0] * (len(counts) < len(lists))} <= {budget // whole, -(-budget // whole)}
        assert smaller <= counts
        smaller = counts


def test_the_same_documents_are_drawn_from_any_format(mix, tmp_path):
    shardsmith.run(mix.folder / "web.parquet", tmp_path / "olmo", GPT2, format="olmo", shard_bytes=20_000)
    for name, source in ("a", mix.web), ("b", tmp_path / "olmo"):
        shardsmith.pack(source, tmp_path / name, tokens=2000)
    assert times(copies(tmp_path / "a")) == times(copies(tmp_path / "b"))


@pytest.mark.parametrize("budget", [None, 1500])
def test_where_keeps_only_the_documents_that_meet_it(mix, out, budget):
    result = shardsmith.pack(mix.inputs, out, where="score = 4 AND row >= 10", tokens=budget)
    wanted = {key for key in mix.ids if key[2] % 5 == 4 and key[2] >= 10}
    found = copies(out)
    assert result.mixture.unmatched == 520 - len(wanted)
    assert (result.rows, result.filtered, result.rejected) == (520, 520 - len(found), 0)
    if budget:
        assert set(times(found)) < wanted
        assert abs(result.tokens - budget) <= mix.longest
    else:
        assert times(found) == Counter(wanted)
    assert shardsmith.verify(out).ok


@pytest.mark.parametrize(
    ("where", "options"),
    [("score >= 0.7", {}), ("meta.scores[1] > 0.3 AND count // 2 = 1", {"seq_len": 64})],
)
def test_a_condition_is_not_changed_by_the_wider_types_of_another_input(tmp_path, out, where, options):
    for name, kind, whole, more in (
        ("narrow", pa.float32(), pa.int32(), []),
        ("wide", pa.float64(), pa.float64(), [("site", pa.string())]),
    ):
        scores = [0.3, 0.3, 0.7, 0.9]
        columns = {
            "score": pa.array(scores, kind),
            "meta": pa.array([{"scores": [each]} for each in scores], pa.struct([*more, ("scores", pa.list_(kind))])),
            "count": pa.array([2, 2, 2, 2 if more else 3], whole),
        }
        source = write(tmp_path / f"{name}.parquet", [f"{name} {row}" for row in range(4)], **columns)
        shardsmith.run(source, tmp_path / name, GPT2, keep_columns=list(columns))
    shardsmith.pack([tmp_path / "narrow", tmp_path / "wide"], out, where=where, **options)
    stored = pq.read_table(out / "shards").to_pydict()
    assert sorted(zip(np.ravel(stored["origin"]), np.ravel(stored["row"]), strict=True)) == [
        (0, 2),
        (0, 3),
        (1, 2),
        (1, 3),
    ]
    assert shardsmith.verify(out).ok


def test_validation_is_taken_first_and_never_repeats(mix, tmp_path):
    def is_held(ids):
        return xxhash.xxh3_64_intdigest(np.array(ids, "<u4").tobytes()) < 0.2 * 2**64

    held = {key for key, ids in mix.ids.items() if is_held(ids)}
    for name, options in ("small", {"tokens": 1000}), ("large", {"weights": [1, 1], "max_epochs": 3}):
        result = shardsmith.pack(mix.inputs, tmp_path / name, val_fraction=0.2, **options)
        assert times(copies(tmp_path / name, "val")) == Counter(held)
        assert not held & set(times(copies(tmp_path / name)))
        for origin, source in enumerate(result.mixture.sources):
            own = [len(mix.ids[key]) for key in held if key[0] == origin]
            assert (source.val_documents, source.val_tokens) == (len(own), sum(own))
            assert source.available_tokens == mix.tokens[origin] - sum(own)


@pytest.mark.parametrize("column", ["site", "id"])
def test_val_by_survives_another_tokenizer_and_keeps_groups_together(mix, tmp_path, column):
    def value(row):
        return f"site-{row // 4}" if column == "site" else f"web-{row}"

    shardsmith.run(mix.folder / "web.parquet", tmp_path / "smol", SMOL, keep_columns="site", format="datatrove")
    held = {row for row in range(400) if xxhash.xxh3_64_intdigest(value(row).encode()) < 0.1 * 2**64}
    for name, source in ("a", mix.web), ("b", tmp_path / "smol"):
        shardsmith.pack(source, tmp_path / name, val_fraction=0.1, val_by=column)
        assert {row for _, _, row in unpacked(tmp_path / name, "val")} == held
        assert {row for _, _, row in unpacked(tmp_path / name, "train")} == set(range(400)) - held
        assert shardsmith.verify(tmp_path / name).ok


def test_documents_without_a_value_are_no_group(tmp_path, out):
    write(tmp_path / "in.parquet", [f"Text {row}" for row in range(200)], site=[7] + [None] * 199)
    shardsmith.run(tmp_path / "in.parquet", tmp_path / "tokens", GPT2, keep_columns="site")
    result = shardsmith.pack(tmp_path / "tokens", out, val_fraction=0.25, val_by="site")
    assert 30 < result.splits["val"].documents < 70
    assert result.notes[0].startswith("199 document(s) have no value in the column 'site'")


@pytest.fixture(scope="module")
def config(mix):
    (path := mix.folder / "phases.yaml").write_text(CONFIG.format(web=mix.web, code=mix.code))
    return path


def test_each_source_carries_on_from_phase_to_phase(mix, config, out, tmp_path):
    done = cli("pack", "--config", config, "-o", out, "--seq-len", 64)
    assert done.returncode == 0, done.stderr
    shards = manifest(out)["shards"]
    folders = [folder for folder, _ in itertools.groupby(shard["path"].rpartition("/")[0] for shard in shards)]
    assert folders == ["shards/train/main", "shards/train/anneal", "shards/val"]
    assert [name for name, _ in itertools.groupby(shard.get("phase") for shard in shards)] == ["main", "anneal", None]
    found = copies(out)
    for phase, targets in ("main", [4000, 1000, 1000]), ("anneal", [0, 7200, 800]):
        held = tokens_by([copy for copy in found if f"/{phase}/" in copy["shard"]], "mix_source")
        assert all(abs(held[source] - target) <= mix.longest * bool(target) for source, target in enumerate(targets))
    assert all(copy["mix_source"] == (2 if copy["origin"] else copy["row"] % 5 >= 3) for copy in found)

    val = set(times(copies(out, "val")))
    best = times([copy for copy in found if copy["mix_source"] == 1])
    assert set(best) == {key for key in mix.ids if key[0] == 0 and key[2] % 5 >= 3} - val
    assert set(best.values()) == {1, 2}
    assert set(times([copy for copy in found if copy["mix_source"] != 1]).values()) == {1}

    cache = str(tmp_path / "cache")
    anneal = [row["input_ids"] for row in stored_rows(out, "train") if "/anneal/" in row["shard"]]
    assert list(datasets.load_dataset(str(out), "anneal", cache_dir=cache)["train"]["input_ids"]) == anneal
    assert list(datasets.load_dataset(str(out), cache_dir=cache)["train"]["input_ids"])[-len(anneal) :] == anneal
    assert shardsmith.verify(out).ok
    shardsmith.report(out, tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    assert "Phase 2: anneal" in page
    assert "best: score &gt;= 3" in page
    assert '<td class="n">7,200</td>' in page


def test_megatron_gets_a_blend_for_each_phase(config, out):
    shardsmith.pack(config=config, output=out, format="megatron")
    shards = manifest(out)["shards"]
    assert not (out / "blend.txt").exists()
    for phase in "main", "anneal":
        prefixes = [str(out / shard["path"]).removesuffix(".bin") for shard in shards if shard.get("phase") == phase]
        assert (out / "phase-blends" / phase / "blend.txt").read_text().split()[1::2] == prefixes
        assert (
            json.loads((out / "phase-blends" / phase / "blend-per-split.json").read_text())["train"][1::2] == prefixes
        )
    assert shardsmith.verify(out).ok
    before = contents(out)
    assert shardsmith.pack(config=config, output=out, format="megatron").shards_written == 0
    assert contents(out) == before


def test_overlapping_sources_share_one_validation_split(mix, out):
    sources = {"all": mix.web, "best": {"inputs": mix.web, "where": "score = 4"}}
    shardsmith.pack(output=out, sources=sources, val_fraction=0.2, allow_duplicates=True, seq_len=64)
    val, train = times(copies(out, "val")), times(copies(out))
    assert set(val.values()) == {1}
    assert train == {key: 2 if key[2] % 5 == 4 else 1 for key in mix.ids if key[0] == 0 and key not in val}
    assert shardsmith.verify(out).ok


def test_a_dry_run_writes_nothing_and_foretells_the_real_run(mix, out):
    arguments = ["pack", *mix.inputs, "-o", out, "--weights", ".5", "5e-1", "--tokens", "0.01M", "--max-epochs", 2]
    done = cli(*arguments, "--dry-run", "--json")
    assert not out.exists()
    planned, real = json.loads(done.stdout), shardsmith.pack(mix.inputs, out, weights=[1, 1], tokens=1e4, max_epochs=2)
    assert planned["mixture"] == manifest(out)["mixture"]
    assert (planned["kept"], planned["tokens"], planned["complete"]) == (real.kept, real.tokens, False)
    held = tokens_by(copies(out), "origin")
    [line] = [line.split() for line in done.stderr.splitlines() if line.strip().startswith(str(mix.code))]
    assert line[1:4] + line[5:] == [f"{mix.tokens[1]:,}", "5,000", f"{held[1]:,}", f"{held[1] / mix.tokens[1]:.3f}"]


def test_a_dry_run_needs_no_output_and_no_mixture(mix):
    sources = shardsmith.pack(mix.inputs, dry_run=True).mixture.sources
    assert [(source.tokens, source.epochs) for source in sources] == [(mix.tokens[0], 1), (mix.tokens[1], 1)]


def test_repeated_conversations_keep_their_masks(tmp_path, out):
    talks = [talk(f"Is {n} even?", "No." if n % 2 else "Yes.") for n in range(10)]
    shardsmith.run(write_chat(tmp_path / "chat.jsonl", talks), tmp_path / "chat", SMOL)
    shardsmith.run(write(tmp_path / "text.parquet", [f"Text {n}" for n in range(900)]), tmp_path / "text", SMOL)
    result = shardsmith.pack([tmp_path / "chat", tmp_path / "text"], out, weights=[1, 1], max_epochs=2)
    labels = {row["row"]: row["labels"] for row in stored_rows(tmp_path / "chat")}
    chats = [copy for copy in copies(out) if copy["is_chat"]]
    assert len(chats) == manifest(out)["conversations"] == 20
    assert all(copy["labels"] == labels[copy["row"]] for copy in chats)
    assert result.trained_tokens == result.tokens - sum(copy["labels"].count(-100) for copy in chats)
    assert shardsmith.verify(out, deep=True).conversations == 20


@pytest.mark.parametrize("name", ["parquet", "megatron"])
def test_a_repaired_input_is_selected_by_the_places_that_it_inherits(mix, tmp_path, out, name):
    shardsmith.repair(mix.web, tmp_path / "repaired", GPT2, format=name)
    where = "source = 'web.parquet' AND row >= 100"
    result = shardsmith.pack(tmp_path / "repaired", out, where=where, tokens=3000, val_fraction=0.2, val_by="row")
    held = {row for row in range(100, 400) if xxhash.xxh3_64_intdigest(str(row).encode()) < 0.2 * 2**64}
    assert {copy["row"] for copy in copies(out, "val")} == held
    assert all(copy["input_ids"] == mix.ids[copy["key"]] and copy["row"] >= 100 for copy in copies(out))
    assert result.mixture.unmatched == 100
    assert shardsmith.verify(out).ok


@pytest.mark.parametrize("options", [{}, {"max_epochs": 2, "seq_len": 24}, {"val_by": "site"}])
def test_the_pieces_of_a_repaired_document_share_a_split(tmp_path, out, options):
    texts = [f"{row} {text}" for row, text in enumerate(prose(30))]
    write(tmp_path / "in.parquet", texts, site=["a"] + [None] * 29)
    shardsmith.run(tmp_path / "in.parquet", tmp_path / "cut", GPT2, max_length=16, keep_columns=["site"])
    assert shardsmith.repair(tmp_path / "cut", tmp_path / "repaired", GPT2).kept > 60
    shardsmith.pack(tmp_path / "repaired", out, val_fraction=0.4, **options)
    train, val = (
        {row for each in pq.read_table(out / "shards" / split)["row"].to_pylist() for row in np.ravel(each)}
        for split in ("train", "val")
    )
    assert train and val
    assert sorted([*train, *val]) == list(range(30))
    assert shardsmith.verify(out).ok


def test_a_thin_phase_is_a_sample_of_all_inputs_of_its_source(tmp_path, out):
    """Each phase is 1/200 of the source. A run of documents from one shard would fill it."""
    words = gpt2_words()
    for number, name in enumerate("ab"):
        lists = [[words[number], words[row // 100], words[row % 100], GPT2_EOS] for row in range(6000)]
        write_datatrove(tmp_path / f"in/{name}.ds", lists)
        shardsmith.repair(tmp_path / f"in/{name}.ds", tmp_path / name, GPT2)
    phases = [{"name": name, "tokens": 240} for name in ("first", "second", "third")]
    shardsmith.pack(output=out, sources={"both": [tmp_path / "a", tmp_path / "b"]}, phases=phases)
    for phase in phases:
        origins = pq.read_table(out / "shards/train" / phase["name"])["origin"].to_pylist()
        assert len(origins) == 60
        assert 15 <= sum(origins) <= 45


def test_sources_that_select_the_same_documents_sample_them_independently(mix, out):
    shardsmith.pack(mix.web, out, sources={"a": {}, "b": {}}, tokens=mix.tokens[0] // 5, allow_duplicates=True)
    counts = Counter(times(copies(out)).values())
    assert counts[1] > 4 * counts[2]


def test_names_in_a_config_file_are_read_as_they_are_typed(mix, tmp_path):
    (config := tmp_path / "mix.yaml").write_text(f"""
        sources:
          no: {mix.code}
          2023.10: {{inputs: {mix.web}, where: score < 3}}
          2023.1: {{inputs: {mix.web}, where: score >= 3}}
        phases:
          - {{name: 01, tokens: 900, weights: &usual {{no: 1, 2023.10: 2}}}}
          - {{name: off, tokens: 900, weights: {{<<: *usual, "no": 3, 2023.1: 4}}}}
    """)
    mixture = shardsmith.pack(config=config, dry_run=True).mixture
    assert [source.name for source in mixture.sources] == ["no", "2023.10", "2023.1"]
    targets = {phase.name: [share.target_tokens for share in phase.shares] for phase in mixture.phases}
    assert targets == {"01": [300, 600, 0], "off": [300, 200, 400]}


def test_the_order_of_a_mixture_belongs_to_the_version_of_the_shuffle(tmp_path, out):
    """If this order changes, a resumed mixture would lose some documents and repeat others. Raise the version."""
    write_datatrove(tmp_path / "in/x.ds", [[*gpt2_words()[: 5 + row], GPT2_EOS] for row in range(8)])
    shardsmith.repair(tmp_path / "in", tmp_path / "tokens", GPT2)
    phases = [{"name": "a", "tokens": 30}, {"name": "b", "tokens": 100}]
    shardsmith.pack(tmp_path / "tokens", out, phases=phases, max_epochs=2, seed=7)
    orders = {1: [3, 1, 0, 2, 0, 5, 6, 4, 1, 6, 3, 4, 2, 7]}
    assert [row["row"] for row in stored_rows(out)] == orders[partitioning.SHUFFLE_VERSION]
