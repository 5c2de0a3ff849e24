"""`verify` checks every file that a trainer or a loader reads, and the docs' own snippet reads the right data."""

import json
import re
import shutil
import subprocess
import sys

import datasets
import pytest
import yaml

import shardsmith
from tests.support import MATERIAL, ROOT, cli, contents, edited, faults, manifest, prose, shard_paths, write
from tests.support.golden import ANSWERS, TEXTS, spell
from tests.support.packing import stored_rows


def found(output):
    return [(finding.kind, finding.shard) for finding in faults(output)]


def edit_card(output, edit):
    """Change the card's YAML, and write it in another layout than shardsmith's."""
    _, front, text = (output / "README.md").read_text().split("---\n", 2)
    metadata = yaml.safe_load(front)
    edit(metadata)
    (output / "README.md").write_text(f"---\n{yaml.safe_dump(metadata)}---\n{text}")


def config(card):
    return card["configs"][0]


def train(card):
    return config(card)["data_files"][0]["path"]


def features(card):
    return card["dataset_info"]["features"]


def loaded(output):
    """Return what `datasets` loads, or None if it fails."""
    try:
        splits = datasets.load_dataset(str(output), cache_dir=str(output.parent / "cache"))
    except Exception:
        return None
    return {name: split.to_list() for name, split in splits.items()}


def stored_splits(output):
    return {
        name: [{key: value for key, value in row.items() if key != "shard"} for row in stored_rows(output, split)]
        for name, split in (("train", "train"), ("validation", "val"))
    }


WRONG_CARDS = {
    "omits": lambda card: train(card).pop(),
    "repeats": lambda card: train(card).append(train(card)[0]),
    "another order": lambda card: train(card).reverse(),
    "adds shards/val": lambda card: train(card).append("shards/val/*.parquet"),
    "adds ../chat": lambda card: train(card).append("../chat/shards/talk-0000000000-3c2b13631930a03a.parquet"),
    "has the splits train,": lambda card: config(card)["data_files"].pop(),
    "has the splits train, test": lambda card: config(card)["data_files"][1].update(split="test"),
    "has the splits train, and": lambda card: config(card).update(data_files="shards/**/*.parquet"),
    "adds old/": lambda card: config(card).update(data_dir="old"),
    "columns in labels": lambda card: features(card).pop(2),
    "columns in input_ids": lambda card: features(card)[0].update(list="int8"),
    "leave data out": lambda card: config(card).update(columns=["input_ids"]),
    "numbers of rows": lambda card: card["dataset_info"].update(splits=[{"name": "train", "num_examples": 3}]),
    "one default config": lambda card: card["configs"].append({"config_name": "other", "default": True}),
    "YAML is damaged": lambda card: card.update(configs="none"),
}


@pytest.mark.parametrize("cause", WRONG_CARDS)
def test_a_card_that_loads_other_data_is_a_finding(golden, cause):
    output = golden / "outputs/packed"
    edit_card(output, WRONG_CARDS[cause])
    assert loaded(output) != stored_splits(output)
    [finding] = faults(output)
    assert (finding.kind, finding.shard) == ("bad_card", "README.md")
    assert cause in finding.cause


def respell_features(card):
    for feature in features(card):
        feature["sequence"] = {"dtype": feature.pop("list")}


HARMLESS_CARDS = [
    lambda card: card.update(license="mit", tags=["tokens"]),
    lambda card: config(card)["data_files"][0].update(path="./shards/train/*.parquet"),
    lambda card: card["configs"].append({"config_name": "first", "data_files": train(card)[0]}),
    lambda card: card.pop("dataset_info"),
    respell_features,
]


@pytest.mark.parametrize("edit", HARMLESS_CARDS)
def test_a_card_that_loads_the_same_data_passes(golden, edit):
    output = golden / "outputs/packed"
    edit_card(output, edit)
    card = output / "README.md"
    card.write_bytes(f"{card.read_text()}\n## Notes\n\n---\nOur own words.\n---\n".replace("\n", "\r\n").encode())
    assert loaded(output) == stored_splits(output)
    assert shardsmith.verify(output).ok


def test_a_lost_overridden_or_incomplete_card_is_a_finding_and_a_rerun_mends_it(golden):
    output = golden / "outputs/parquet"
    # Only one of its two shards has the column `id`.
    edit_card(output, lambda card: card.pop("dataset_info"))
    assert found(output) == [("bad_card", "README.md")]
    (output / "README.md").write_bytes(b"\xff\xfe")
    assert found(output) == [("bad_card", "README.md")]
    (output / "README.md").unlink()
    done = cli("verify", output)
    assert (done.returncode, "the card is missing" in done.stderr) == (1, True)
    shardsmith.run(golden / "inputs/text", output, golden / "tokenizers/tiny")
    assert shardsmith.verify(output).ok
    (output / ".huggingface.yaml").write_text("configs: [{config_name: default, data_files: shards/a-*}]")
    assert len(loaded(output)["train"]) == 4
    assert ".huggingface.yaml" in faults(output)[0].remedy
    (output / ".huggingface.yaml").rename(output / "state.json")
    assert (loaded(output), found(output)) == (None, [("bad_card", "state.json")])
    # No trainer reads the card of binary shards.
    (golden / "outputs/olmo/README.md").unlink()
    assert shardsmith.verify(golden / "outputs/olmo").ok


@pytest.fixture
def megatron(golden, out):
    shardsmith.pack(golden / "outputs/megatron", out, seed=1, shard_tokens=80, val_fraction=0.3)
    return out


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda lines: lines[:1], "omits shards/train/train-0000000001"),
        (lambda lines: [], "omits"),
        (lambda lines: [*lines, lines[0]], "repeats shards/train/train-0000000000"),
        (lambda lines: [*lines, "5 /data/other/shards/x"], "adds /data/other/shards/x"),
        (lambda lines: [f"1 {line.split()[1]}" for line in lines], "not in proportion"),
        (lambda lines: [f"0 {line.split()[1]}" for line in lines], "not in proportion"),
        (lambda lines: [line.replace("/out/", "/golden/outputs/megatron/") for line in lines], "missing or differ"),
    ],
)
def test_a_blend_that_reads_other_data_is_a_finding(megatron, edit, cause):
    blend = megatron / "blend.txt"
    blend.write_text("\n".join(edit(blend.read_text().splitlines())))
    [finding] = faults(megatron)
    assert (finding.kind, finding.shard) == ("bad_blend", "blend.txt")
    assert cause in finding.cause


def test_the_blend_of_each_split_is_checked(megatron):
    path = megatron / "blend-per-split.json"
    blends = json.loads(path.read_text())
    leaked = blends | {"train": blends["train"] + blends["valid"]}
    for wrong in leaked, blends | {"valid": None}, blends | {"test": blends["train"]}, {"train": blends["train"]}, []:
        path.write_text(json.dumps(wrong))
        assert found(megatron) == [("bad_blend", path.name)]
    path.unlink()
    (megatron / "blend.txt").unlink()
    assert found(megatron) == [("bad_blend", "blend.txt"), ("bad_blend", path.name)]


def test_a_blend_with_the_same_meaning_passes(megatron, tmp_path):
    words = (megatron / "blend.txt").read_text().split()
    (tmp_path / "link").symlink_to(megatron)
    scaled = [str(int(words[2]) / 202), words[3], str(int(words[0]) / 202), words[1].replace("/out/", "/link/")]
    for same in scaled, words[1::2]:
        (megatron / "blend.txt").write_text(" ".join(same))
        assert not [note for note in shardsmith.verify(megatron).notes if "blend" in note]


def test_a_copy_passes_until_its_blend_would_read_other_files(megatron, tmp_path):
    copy = shutil.copytree(megatron, tmp_path / "copy")
    assert f"blend.txt names the copies of these shards in {megatron}" in " ".join(shardsmith.verify(copy).notes)
    shard = shard_paths(megatron)[0]
    shard.write_bytes(shard.read_bytes()[::-1])
    assert found(copy) == [("bad_blend", "blend.txt"), ("bad_blend", "blend-per-split.json")]
    shutil.rmtree(megatron)
    assert f"blend.txt names these shards in {megatron}, which is gone" in " ".join(shardsmith.verify(copy).notes)


def test_an_output_with_a_space_in_its_path_passes(golden, tmp_path):
    shardsmith.run(golden / "inputs/text", tmp_path / "my out", golden / "tokenizers/tiny", format="megatron")
    assert shardsmith.verify(tmp_path / "my out").notes == []


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "stray"),
    [
        *((name, "shards/old/{}") for name in ("parquet", "megatron", "datatrove", "olmo", "llmc")),
        ("parquet", "shards/old/{}.bak"),
        ("packed", "shards/train/a/b/{}"),
        ("datatrove", "shards/.old/{}"),
        ("olmo", "shards/old/extra.mask"),
    ],
)
def test_a_stray_shard_is_found_at_any_depth(golden, tmp_path, name, stray):
    output = golden / "outputs" / name
    shard = shard_paths(output)[0]
    stray = stray.format(shard.name)
    (output / stray).parent.mkdir(parents=True)
    shutil.copy(shard, output / stray)
    assert found(output) == [("stray_shard", stray)]
    assert stray in shardsmith.report(output, tmp_path / "page.html").notes[0]


@pytest.mark.parametrize(("name", "guide"), [("parquet", "README.md"), ("megatron", "blend.txt"), ("olmo", None)])
def test_a_shard_that_is_still_pending_must_be_where_its_trainer_looks(golden, name, guide):
    output = golden / "outputs" / name
    (output / "pending/shards").mkdir(parents=True)
    for path in output.glob("shards/b-*"):
        path.rename(output / "pending/shards" / path.name)
    for path in output / "manifest.json", output / (guide or "README.md"):
        path.write_text(path.read_text().replace("shards/b-", "pending/shards/b-"))
    if guide:
        assert shardsmith.verify(output).documents == 8
    else:
        assert found(output) == [("incomplete", manifest(output)["shards"][1]["path"])]


def test_files_that_no_trainer_reads_are_no_strays(golden):
    prefix = manifest(golden / "outputs/megatron")["shards"][0]["path"].removesuffix(".bin")
    caches = [
        f"{prefix}/cache/GPTDataset_indices/0a-GPTDataset-train-document_index.npy",
        f"{prefix}/cache/GPTDataset_indices/0a-GPTDataset-train-description.txt",
        f"{prefix}_train_indexmap_10ns_16sl_1234s_doc_idx.npy",
        "shards/index-cache/0a_sample_idx.npy",
    ]
    others = ["train.log", "shards/.DS_Store", "shards/old/notes.txt", "backup/x.parquet", "tokenizer/LICENSE"]
    for name, paths in ("megatron", caches + others), ("parquet", others):
        for path in (golden / "outputs" / name / each for each in paths):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text("no tokens")
        assert shardsmith.verify(golden / "outputs" / name).ok


def change_json(path, **changes):
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | changes))


TRUNCATION = {"direction": "Right", "max_length": 8, "strategy": "LongestFirst", "stride": 0}


@pytest.mark.parametrize(
    ("file", "changes"),
    [
        ("tokenizer_config.json", {"eos_token": "<pad>"}),
        ("tokenizer_config.json", {"pad_token": None}),
        ("tokenizer_config.json", {"tokenizer_class": "LlamaTokenizer"}),
        ("tokenizer_config.json", None),
        ("tokenizer.json", {"post_processor": None}),
        ("tokenizer.json", {"truncation": TRUNCATION}),
        ("special_tokens_map.json", {"eos_token": "<pad>"}),
        ("added_tokens.json", {"<new>": 268}),
        ("additional_chat_templates/rag.jinja", {}),
    ],
)
def test_a_changed_tokenizer_file_is_a_finding_even_without_digests(golden, file, changes):
    output = golden / "outputs/parquet"
    path = output / "tokenizer" / file
    path.parent.mkdir(exist_ok=True)
    if changes is None:
        path.unlink()
    else:
        change_json(path, **changes)
    assert found(output) == [("bad_tokenizer", f"tokenizer/{file}")]


@pytest.mark.parametrize("name", ["chat", "packed"])
def test_conversations_need_the_template_that_rendered_them(golden, name):
    output = golden / "outputs" / name
    template = output / "tokenizer/chat_template.jinja"
    template.write_text(template.read_text().replace("{{ bos_token }}", "{{ bos_token }}Today: "))
    assert ("bad_tokenizer", "tokenizer") in found(output)
    template.unlink()
    assert ("bad_tokenizer", "tokenizer") in found(output)


def test_the_digests_cover_the_other_files_of_the_tokenizer(golden, out):
    tokenizer, frozen = golden / "tokenizers/tiny", out / "tokenizer"
    change_json(tokenizer / "generation_config.json", eos_token_id=1)
    shardsmith.run(golden / "inputs/text", out, tokenizer)
    before = contents(frozen)
    edits = {
        "generation_config.json": lambda path: change_json(path, eos_token_id=2),
        "tokenizer_config.json": lambda path: change_json(path, model_max_length=8),
        "chat_template.jinja": lambda path: path.unlink(),
        "additional_chat_templates/tool_use.jinja": lambda path: path.write_text("{{ tools }}"),
    }
    for file, edit in edits.items():
        (frozen / file).parent.mkdir(exist_ok=True)
        edit(frozen / file)
        assert found(out) == [("bad_tokenizer", f"tokenizer/{file}")]
        shutil.rmtree(frozen)
        assert shardsmith.run(golden / "inputs/text", out, tokenizer).shards_written == 0
        assert contents(frozen) == before
    for path in frozen.glob("*.json"):
        path.write_text(json.dumps(json.loads(path.read_text()), indent=4))
    assert shardsmith.verify(out).ok
    # A rerun may bring the same tokenizer with other files around it.
    (tokenizer / "generation_config.json").unlink()
    change_json(tokenizer / "tokenizer_config.json", model_max_length=4096)
    shardsmith.run(golden / "inputs/text", out, tokenizer)
    assert shardsmith.verify(out).ok


@pytest.mark.slow
def test_the_fast_form_of_a_tiktoken_encoding_is_checked(tmp_path, out, monkeypatch):
    monkeypatch.setenv("TIKTOKEN_CACHE_DIR", str(MATERIAL / "tiktoken"))
    shardsmith.run(write(tmp_path / "in.parquet", prose(3)), out, "tiktoken:cl100k_base")
    assert shardsmith.verify(out).ok
    edited("gpt2", out / "tokenizer", normalizer={"type": "Lowercase"})
    assert found(out) == [("bad_tokenizer", "tokenizer/tokenizer.json")]


def test_a_new_pad_is_no_change_of_a_template_that_names_it(golden, tmp_path, out):
    template = (golden / "tokenizers/tiny/chat_template.jinja").read_text() + "{% if false %}{{ pad_token }}{% endif %}"
    shardsmith.run(golden / "inputs/chat", tmp_path / "chat", golden / "tokenizers/tiny", chat_template=template)
    shardsmith.pack(tmp_path / "chat", out, seq_len=64, pad="</s>")
    assert shardsmith.verify(out).ok


def test_the_snippet_in_the_docs_reads_the_train_split_with_its_masks(golden, s3):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/guides/reading.md").read_text(), re.DOTALL)
    [snippet] = [block for block in blocks if "manifest.json" in block]
    bucket, program = s3.bucket(), ""
    columns = {
        "packed": ["input_ids", "labels", "attention_mask", "seq_lengths"],
        "chat": ["input_ids", "labels"],
        "padded": ["input_ids", "attention_mask"],
        "parquet": ["input_ids"],
    }
    for name in columns:
        for path, data in contents(golden / "outputs" / name).items():
            s3.fs.pipe_file(f"{bucket}/{name}/{path}", data)
        program += snippet.replace("bucket/tokens", f"{bucket}/{name}") + "print(json.dumps(list(shards)))\n"
    environment = s3.env | {"HF_HUB_OFFLINE": "1", "HF_HOME": str(golden / "cache")}
    done = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    read = dict(zip(columns, map(json.loads, done.stdout.splitlines()), strict=True))
    for name, wanted in columns.items():
        rows = stored_rows(golden / "outputs" / name, "train")
        assert read[name] == [{column: row[column] for column in wanted} for row in rows]
    assert (len(read["packed"]), len(stored_rows(golden / "outputs/packed"))) == (8, 10)
    chat = golden / "outputs/chat"
    assert [spell(row["input_ids"], chat) for row in read["parquet"]] == list(TEXTS.values())
    assert [spell([id for id in row["labels"] if id != -100], chat) for row in read["chat"]] == list(ANSWERS.values())
