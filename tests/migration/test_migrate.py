"""A migration must equal a fresh run, and a verdict must never say that ids hold when they do not."""

import base64
import json
import os
import random
import shutil

import pytest

import shardsmith
from tests.support import (
    GPT2,
    GPT2_EOS,
    LLAMA3,
    LLAMA3_BOS,
    LLAMA3_EOS,
    MATERIAL,
    cli,
    contents,
    documents,
    edited,
    faults,
    framed,
    ids,
    manifest,
    prose,
    rejects,
    rows,
    shard_paths,
    write,
    write_megatron,
    write_rows,
)
from tests.support.chat import CHATML, SMOL, conversations, write_chat
from tests.support.migration import (
    adding,
    assert_equals_a_fresh_run,
    merging,
    reordering,
    splitting_digits,
    stored,
    swapping,
    unmerging,
)

E = GPT2_EOS
ODD = ["a\x04b", None, "quoting <|endoftext|> and <|new|>", "shardsmith is a word", "zqzq", "x</s>y", "中文" * 9]
TEXTS = documents(120, longest=12) + ODD


@pytest.fixture
def source(tmp_path):
    write(tmp_path / "in/a.parquet", TEXTS, group_rows=40, id=list(range(len(TEXTS))))
    (tmp_path / "in/b.jsonl").write_text('{"text": "the river shardsmith"}\n{broken\n')
    return tmp_path / "in"


@pytest.fixture
def new(tmp_path):
    return tmp_path / "new"


def with_config(name, folder, edit=None, **config):
    return edited(name, edited(name, folder, edit=edit), "tokenizer_config.json", **config)


CASES = {
    "a copy": ("gpt2", None, {}, "identical"),
    "saved truncation": (
        "gpt2",
        lambda spec: spec.update(truncation=None, padding=None, version="1.0"),
        {},
        "identical",
    ),
    "a new pad": ("gpt2", adding("<|pad|>", True), {"pad_token": "<|pad|>"}, "metadata"),
    "an unused special token": ("llama3", adding("<|new|>", True), {}, "metadata"),
    "a new EOS": ("gpt2", adding("<|new|>", True), {"eos_token": "<|new|>"}, "remap"),
    "another EOS": ("llama3", None, {"eos_token": "<|eot_id|>"}, "remap"),
    "no BOS": ("llama3", lambda spec: spec.update(post_processor=None), {}, "remap"),
    "renumbered": ("gpt2", swapping("Ġthe", "Ġriver"), {}, "remap"),
    "a word": ("gpt2", adding("shardsmith"), {}, "partial"),
    "a word, with spaces": ("mistral", adding("river", lstrip=True, rstrip=True), {}, "partial"),
    "a word that NFC hides": ("neox", adding("e\u0301"), {}, "partial"),
    "a word, in lower case": ("bert", adding("CamelCase", normalized=True), {}, "partial"),
    "a word, for Unigram": ("t5", adding("中文"), {}, "partial"),
    "a piece, for WordPiece": ("bert", lambda spec: spec["model"]["vocab"].update({"##qzq": 30522}), {}, "partial"),
    "a last merge": ("gpt2", merging("z", "q"), {}, "partial"),
    "a first merge": ("gpt2", merging("i", "v", at=0), {}, "partial"),
    "a merge, for Llama": ("llama3", merging("Ġshard", "smith"), {}, "partial"),
    "a merge less": ("gpt2", unmerging(6), {}, "partial"),
    "merges in another order": ("gpt2", reordering(0, 30), {}, "partial"),
    "a byte that was dropped": ("smollm", lambda spec: spec["model"]["vocab"].update({"Ą": 49152}), {}, "partial"),
    "a special token unmarked": ("neox", lambda spec: spec["added_tokens"][1].update(special=False), {}, "partial"),
    "a split rule": ("gpt2", splitting_digits, {}, "retokenize"),
    "a normalizer": ("gpt2", lambda spec: spec.update(normalizer={"type": "NFC"}), {}, "retokenize"),
}


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_the_verdict_and_the_migration(source, tmp_path, out, new, case):
    name, edit, config, verdict = CASES[case]
    tokenizer = with_config(name, tmp_path / "t", edit, **config)
    old = shardsmith.run(source, out, MATERIAL / name, shard_bytes=3000)
    before = contents(out)
    result = shardsmith.migrate(out, new, tokenizer)
    assert result.verdict == verdict, result.changes
    fresh = assert_equals_a_fresh_run(new, source, tokenizer, shard_bytes=3000)
    assert contents(out) == before
    was = {(row["source"], row["row"]): row["input_ids"] for row in rows(out)}
    changed = sum(was.get((row["source"], row["row"])) != row["input_ids"] for row in rows(fresh))
    if verdict in ("identical", "metadata"):
        assert (changed, contents(new / "shards")) == (0, contents(out / "shards"))
    if verdict == "partial":
        assert changed <= result.retokenized
        assert result.retokenized < old.kept or name in ("bert", "t5") or "order" in case
    else:
        assert result.retokenized == (result.kept if verdict == "retokenize" else 0)
    assert (result.text_bytes, result.repairs["eos_appended"]) == (manifest(fresh)["counts"]["text_bytes"], result.kept)


def generated_edit(seeded, spec, words):
    merges, kind = spec["model"]["merges"], seeded.randrange(6)
    word = seeded.choice(words)
    start = seeded.randrange(len(word) - 1)
    part = word[start : start + seeded.randint(2, 5)]
    if kind == 0:
        rules = {rule: seeded.random() < 0.3 for rule in ("lstrip", "rstrip", "single_word", "normalized")}
        return adding(seeded.choice(["", " "]) + part, seeded.random() < 0.3, **rules)
    if kind == 1 and part[1:] in spec["model"]["vocab"]:
        return merging(part[0], part[1:], seeded.choice([None, seeded.randrange(len(merges))]))
    if kind == 2:
        return unmerging(seeded.randrange(300))
    if kind == 3:
        return reordering(at := seeded.randrange(300), at + seeded.randint(1, 9))
    if kind == 4:
        return swapping(*seeded.sample("abcdeinost", 2))
    return lambda spec: spec["model"].update(ignore_merges=not spec["model"].get("ignore_merges"))


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(24))
def test_any_edits_migrate_to_a_fresh_run(source, tmp_path, out, new, seed):
    """The tokenizers are cut down to their first merges, so that they load quickly and every edit matters."""
    seeded = random.Random(seed)
    name = seeded.choice(["gpt2", "neox", "smollm", "mistral"])
    words = ["river", "camelCase", "internationalization", "shardsmith", "zqzq", "quoted", "the"]

    def edit_some(spec):
        spec["model"]["merges"] = spec["model"]["merges"][:3000]
        spec["model"]["vocab"] |= {token["content"]: token["id"] for token in spec["added_tokens"]}
        for _ in range(seeded.randint(1, 3)):
            generated_edit(seeded, spec, words)(spec)

    first = edited(name, tmp_path / "first", edit=edit_some)
    second = edited(name, shutil.copytree(first, tmp_path / "second"), edit=edit_some)
    first, second = seeded.sample([first, second], 2)
    options = seeded.choice([{}, {"max_length": 7}, {"pad_to": 9, "bos": True}, {"format": "megatron"}])
    shardsmith.run(source, out, first, **options)
    result = shardsmith.migrate(out, new, second)
    fresh = assert_equals_a_fresh_run(new, source, second, **options)
    assert result.verdict not in ("identical", "metadata") or stored(out) == stored(fresh)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["megatron", "datatrove", "olmo", "llmc"])
def test_every_format_is_copied_widened_and_encoded_again(source, tmp_path, out, name):
    shardsmith.run(source, out, GPT2, format=name, max_length=16)

    def widening(spec):
        spec["model"]["vocab"]["Ġthe"] = 70_000

    for number, edit in enumerate([adding("<|new|>", True), widening, adding("shardsmith")]):
        tokenizer = edited("gpt2", tmp_path / f"t{number}", edit=edit)
        result = shardsmith.migrate(out, new := tmp_path / f"new{number}", tokenizer)
        assert (result.verdict, result.dtype == "uint16") == (["metadata", "remap", "partial"][number], number != 1)
        assert_equals_a_fresh_run(new, source, tokenizer, format=name, max_length=16)
        assert shardsmith.verify(new).ok
        assert all(path.read_text().startswith(f"{tokenizer}|") for path in new.glob("shards/*.metadata"))


def test_a_new_pad_matters_only_in_padded_rows_and_options_carry_over(source, tmp_path, out, new):
    tokenizer = with_config("gpt2", tmp_path / "t", adding("<|pad|>", True), pad_token="<|pad|>")
    shardsmith.run(source, out, GPT2, pad_to=32, bos=True)
    assert shardsmith.migrate(out, new, tokenizer).verdict == "remap"
    assert_equals_a_fresh_run(new, source, tokenizer, pad_to=32, bos=True)
    assert shardsmith.migrate(new, tokenizer=tokenizer, bos=False).changes == [
        "BOS was '<|endoftext|>' = 50256 and is none"
    ]


def test_text_that_spelled_the_frame(tmp_path, out, new):
    source = write(tmp_path / "in.parquet", ["a<|endoftext|>", "b<|im_end|>", "c"])
    options = {"allow_special": ["<|endoftext|>", "<|im_end|>"]}
    shardsmith.run(source, out, MATERIAL / "smollm", **options)
    assert shardsmith.migrate(out, new, MATERIAL / "smollm", eos="<|im_end|>").retokenized == 2
    assert_equals_a_fresh_run(new, source, MATERIAL / "smollm", eos="<|im_end|>", **options)


@pytest.mark.slow
def test_another_backend_is_identical(source, tmp_path, out):
    shardsmith.run(source, out, GPT2)
    vocabulary = json.loads((GPT2 / "tokenizer.json").read_text())["model"]["vocab"]
    plain = [byte for byte in range(256) if chr(byte).isprintable() and byte != 32]
    byte_of = {chr(byte): byte for byte in plain} | {
        chr(256 + at): byte for at, byte in enumerate(sorted(set(range(256)) - set(plain)))
    }
    lines = (
        b"%s %d\n" % (base64.b64encode(bytes(map(byte_of.get, text))), id) for text, id in vocabulary.items() if id != E
    )
    (tmp_path / "ranks").write_bytes(b"".join(lines))
    pattern = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
    ranks = {"ranks": str(tmp_path / "ranks"), "pattern": pattern, "special_tokens": {"<|endoftext|>": E}}
    assert shardsmith.migrate(out, tokenizer=ranks).verdict == "identical"
    assert shardsmith.migrate(out, tokenizer=ranks | {"pattern": pattern.replace("'s|", "")}).verdict == "retokenize"
    assert shardsmith.migrate(out, tmp_path / "p50k", "tiktoken:p50k_base").verdict == "partial"
    assert_equals_a_fresh_run(tmp_path / "p50k", source, "tiktoken:p50k_base")


@pytest.mark.slow
def test_exit_codes_words_and_examples(source, tmp_path, out):
    shardsmith.run(source, out, GPT2)
    tokenizer = edited("gpt2", tmp_path / "t", edit=adding("shardsmith"))
    done = cli("migrate", out, "-t", tokenizer, "--json")
    result = json.loads(done.stdout)
    assert (done.returncode, result["verdict"], result["changed_documents"]) == (1, "partial", 2)
    assert result["examples"][0] == {
        "source": "a.parquet",
        "row": 123,
        "before": ["sh", "ards", "mith", " is", " a"],
        "after": ["shardsmith", " is", " a", " word"],
    }
    assert "1 added token(s) are now matched in text: 'shardsmith'" in done.stderr
    (finding,) = faults(out, tokenizer)
    assert (finding.kind, finding.remedy) == (
        "tokenizer_changed",
        f"shardsmith migrate {out} -o NEW_OUTPUT -t {tokenizer}",
    )
    padded = edited("gpt2", tmp_path / "p", edit=adding("<|pad|>", True))
    assert shardsmith.verify(out, padded).verdict == "metadata"
    shutil.rmtree(out / "shards")
    whole = (out / "manifest.json").read_text()
    (out / "manifest.json").write_text(whole[: whole.index('"shards"')])
    assert shardsmith.migrate(out, tokenizer=padded).holds
    (out / "manifest.json").write_text(whole)
    assert cli("migrate", out, "-t", padded).returncode == 0
    assert cli("migrate", out, "-t", padded, "-o", tmp_path / "new").returncode == 1
    for arguments in [source, "-t", padded], [out, "-t", padded, "-o", out / "inside"]:
        assert cli("migrate", *arguments).returncode == 2


def test_without_the_source_exact_documents_are_recovered_and_the_others_counted(source, tmp_path, out, new):
    old = shardsmith.run(source, out, MATERIAL / "neox")
    fresh = shardsmith.run(source, tmp_path / "fresh", GPT2)
    moved = source.rename(tmp_path / "moved")
    with pytest.raises(shardsmith.DataError, match=rf"^{old.normalized} document\(s\) need their source") as caught:
        shardsmith.migrate(out, new, GPT2)
    assert (caught.value.result.needs_source, (new / "manifest.json").exists()) == (old.normalized, False)
    assert old.normalized > 0

    accepted = shardsmith.migrate(out, tmp_path / "accepted", GPT2, accept_decoded=True)
    assert (accepted.kept, accepted.normalized, accepted.missing_sources) == (
        fresh.kept,
        old.normalized,
        ["a.parquet", "b.jsonl"],
    )
    for got, expected in zip(rows(tmp_path / "accepted"), rows(tmp_path / "fresh"), strict=True):
        assert got["exact"] == (got["input_ids"] == expected["input_ids"])
    shardsmith.run(moved, tmp_path / "accepted", GPT2)
    assert rows(tmp_path / "accepted") == rows(tmp_path / "fresh")

    shardsmith.migrate(out, new, GPT2, source=moved)
    assert rows(new) == rows(tmp_path / "fresh")


def test_a_changed_source_is_noticed_and_later_runs_continue(source, tmp_path, out, new):
    shardsmith.run(source, out, GPT2, shard_bytes=1)
    (source / "b.jsonl").write_text('{"text": "edited"}\n')
    tokenizer = edited("gpt2", tmp_path / "t", edit=swapping("a", "b"))
    result = shardsmith.migrate(out, new, tokenizer)
    assert (result.changed_sources, result.retokenized, "b.jsonl" in result.notes[0]) == (["b.jsonl"], 1, True)
    assert_equals_a_fresh_run(new, source, tokenizer, shard_bytes=1)
    assert shardsmith.migrate(out, new, tokenizer).shards_written == 0

    write(source / "c.parquet", ["more"])
    later = shardsmith.run(source, new, tokenizer)
    assert (later.shards_written, later.shards_skipped) == (1, 5)
    parent = manifest(new)["parent"]
    assert (parent["path"], parent["verdict"], parent["tokenizer"]) == (str(out), "remap", str(GPT2))


def test_inputs_with_equal_file_names_are_never_taken_for_each_other(tmp_path, out, new):
    inputs = [write(tmp_path / name / "train.parquet", [f"{name} cafe\u0301"]).parent for name in ("en", "de")]
    shardsmith.run(inputs, out, MATERIAL / "neox")
    shardsmith.run(inputs, tmp_path / "fresh", GPT2)
    english = inputs[0].rename(tmp_path / "en2")
    result = shardsmith.migrate(out, tmp_path / "copy", MATERIAL / "neox")
    assert (result.missing_sources, result.changed_sources) == (["train.parquet"], [])
    assert rows(tmp_path / "copy") == rows(out)
    german = inputs[1].rename(tmp_path / "de2")
    with pytest.raises(shardsmith.ConfigError, match="The old run had 2 input"):
        shardsmith.migrate(out, new, GPT2, source=german)
    shardsmith.migrate(out, new, GPT2, source=[english, german])
    assert rows(new) == rows(tmp_path / "fresh")
    with pytest.raises(shardsmith.ConfigError, match="already holds another output"):
        shardsmith.migrate(out, tmp_path / "fresh", GPT2)


def test_a_special_token_of_one_character_that_becomes_ordinary(tmp_path, out, new):
    source = write(tmp_path / "in.parquet", ["snow ☃ man", "rain"])
    shardsmith.run(source, out, edited("gpt2", tmp_path / "a", edit=adding("☃", True)))
    ordinary = edited("gpt2", tmp_path / "b", edit=adding("☃"))
    assert shardsmith.migrate(out, new, ordinary).retokenized == 1
    assert_equals_a_fresh_run(new, source, ordinary)


@pytest.mark.slow
@pytest.mark.parametrize("header", ["'<|' + m.role + '|>'", "'<|%s|>' % m.role", "'<|x|>' | replace('x', m.role)"])
def test_a_template_that_puts_a_new_special_token_together(tmp_path, out, header):
    template = "{% for m in messages %}{{ " + header + " }}{{ m.content }}{{ eos_token }}{% endfor %}"
    shardsmith.run(write_chat(tmp_path / "in.jsonl", conversations(3)), out, GPT2, chat_template=template)
    tokenizer = edited("gpt2", tmp_path / "t", edit=adding("<|user|>", True))
    assert shardsmith.migrate(out, tokenizer=tokenizer).verdict == "retokenize"


def test_a_source_that_only_looks_the_same_is_not_used(tmp_path, out, new):
    (source := tmp_path / "in.jsonl").write_text('{"text": "cafe\u0301 a"}\n')
    shardsmith.run(source, out, MATERIAL / "neox")
    time = source.stat().st_mtime_ns
    source.write_text('{"text": "cafe\u0301 b"}\n')
    os.utime(source, ns=(time, time))
    with pytest.raises(shardsmith.DataError, match="not the file that was tokenized"):
        shardsmith.migrate(out, new, edited("neox", tmp_path / "t", edit=adding("zqzq")))


def test_a_damaged_shard_is_not_migrated_and_the_rest_is_kept(source, tmp_path, out, new):
    shardsmith.run(source, out, GPT2, format="llmc", shard_bytes=1)
    whole = (path := shard_paths(out)[0]).read_bytes()
    path.write_bytes(whole[:-4] + b"\0\0" + whole[-2:])
    tokenizer = edited("gpt2", tmp_path / "t", edit=swapping("a", "b"))
    with pytest.raises(shardsmith.DataError, match="checksum"):
        shardsmith.migrate(out, new, tokenizer)
    path.write_bytes(whole)
    result = shardsmith.migrate(out, new, tokenizer)
    assert (result.shards_written, result.shards_skipped) == (1, 4)


CHAT_CASES = {
    "a new pad": (adding("<|pad|>", True), {"pad_token": "<|pad|>"}, "metadata"),
    "renumbered": (swapping("a", "b"), {}, "remap"),
    "a word": (adding("café"), {}, "partial"),
    "an end of turn that swallows": (lambda spec: spec["added_tokens"][2].update(rstrip=True), {}, "retokenize"),
    "a template": (None, {"chat_template": CHATML}, "retokenize"),
    "a special token that the template writes": (adding("assistant", True), {}, "retokenize"),
}


@pytest.mark.slow
@pytest.mark.parametrize("case", CHAT_CASES)
@pytest.mark.parametrize("options", [{}, {"format": "datatrove", "train_on": "last", "max_length": 64}])
def test_conversations(tmp_path, out, new, case, options):
    edit, config, verdict = CHAT_CASES[case]
    source = write_chat(tmp_path / "in.parquet", conversations(60))
    tokenizer = with_config("smollm-instruct", tmp_path / "t", edit, **config)
    shardsmith.run(source, out, SMOL, **options)
    result = shardsmith.migrate(out, new, tokenizer)
    assert result.verdict == ("retokenize" if options and verdict == "partial" else verdict)
    assert_equals_a_fresh_run(new, source, tokenizer, **options)
    assert shardsmith.verify(new).ok


def test_a_new_template_spares_text_and_needs_the_conversations_source(tmp_path, out, new):
    write(tmp_path / "in/a.parquet", prose(10))
    chats = write_chat(tmp_path / "in/b.jsonl", conversations(5))
    shardsmith.run(tmp_path / "in", out, SMOL)
    result = shardsmith.migrate(out, new, SMOL, chat_template=CHATML)
    assert (result.verdict, result.retokenized) == ("partial", 5)
    assert_equals_a_fresh_run(new, tmp_path / "in", SMOL, chat_template=CHATML)
    assert shardsmith.migrate(new, tokenizer=SMOL).verdict == "identical"
    chats.unlink()
    with pytest.raises(shardsmith.DataError, match="5 document"):
        shardsmith.migrate(out, tmp_path / "lost", SMOL, chat_template=CHATML)
    result = shardsmith.migrate(out, tmp_path / "lost", SMOL, chat_template=CHATML, accept_decoded=True)
    assert (result.kept, result.rejects) == (10, {"needs_source": 5})


@pytest.mark.ray
def test_ray_migrates_as_threads_do(source, tmp_path, out):
    shardsmith.run(source, out, MATERIAL / "neox", shard_bytes=3000)
    tokenizer = edited("neox", tmp_path / "t", edit=adding("river"))
    for executor in "ray", "local":
        done = cli("migrate", out, "-o", tmp_path / executor, "-t", tokenizer, "--executor", executor)
        assert (done.returncode, "were encoded again" in done.stderr) == (0, True)
    assert contents(tmp_path / "ray") == contents(tmp_path / "local")


def test_repair_from_another_tokenizer(tmp_path, out, new, oracle):
    texts = [*documents(40), "shardsmith"]
    source = write_megatron(tmp_path / "in/a", oracle("gpt2", texts)["ids"])
    result = shardsmith.repair(source, out, LLAMA3, from_tokenizer=GPT2)
    assert (ids(out), result.retokenized) == (framed(oracle, "llama3", texts, LLAMA3_EOS, LLAMA3_BOS), 41)
    assert {row["exact"] for row in rows(out)} == {None}
    assert shardsmith.verify(out, deep=True).ok
    # An output that was made from ids migrates the same way.
    assert shardsmith.migrate(out, new, GPT2).verdict == "retokenize"
    assert ids(new) == framed(oracle, "gpt2", texts, E)
    tokenizer = edited("gpt2", tmp_path / "t", edit=adding("shardsmith"))
    assert shardsmith.repair(source, tmp_path / "some", tokenizer, from_tokenizer=GPT2).retokenized == 1
    assert ids(tmp_path / "some") == [*ids(new)[:-1], [50257, E]]


def test_repair_keeps_masks_and_inner_eos_in_place_and_rejects_a_token_that_is_gone(tmp_path, out):
    given = [[128000, 9906, 1917, 128001, 9906, 128001], [128000, 9906, 128009, 9906, 128001]]
    source = write_rows(tmp_path / "in.parquet", given, labels=[[-100, -100, *given[0][2:]], given[1]])
    shardsmith.repair(source, out, GPT2, from_tokenizer=LLAMA3)
    assert (ids(out), rows(out)[0]["labels"]) == ([[15496, 995, E, 15496, E]], [-100, 995, E, 15496, E])
    assert rejects(out)[0]["detail"] == "the new tokenizer has no '<|eot_id|>'"


def test_repair_does_not_take_normalized_text_for_the_original(tmp_path, out, oracle):
    given = oracle("neox", ["cafe\u0301"])["ids"]
    with pytest.raises(shardsmith.ConfigError, match="accept_decoded=True"):
        shardsmith.repair(write_rows(tmp_path / "a", given), out, GPT2, from_tokenizer=MATERIAL / "neox")
    shardsmith.repair(
        write_rows(tmp_path / "a", given, text=["cafe\u0301"]), out, GPT2, from_tokenizer=MATERIAL / "neox"
    )
    assert ids(out) == framed(oracle, "gpt2", ["cafe\u0301"], E)
