"""The product under tokenizers 0.x, which is what it gets in an environment that has transformers."""

import json
import os
import subprocess
import sys
import tomllib
from importlib.metadata import distributions

import pytest
import tiktoken
from packaging.requirements import Requirement
from tokenizers import Tokenizer

import shardsmith
from tests.support import (
    GPT2,
    GPT2_EOS,
    MATERIAL,
    ORACLE_PACKAGES,
    ROOT,
    added_token,
    contents,
    documents,
    edited,
    framed,
    ids,
    manifest,
    prose,
    rejects,
    rows,
    write,
    write_rows,
)
from tests.support.chat import CHATML, conversations, write_chat
from tests.support.makers import HARD_TEXTS, RAW

pytestmark = pytest.mark.oracle


@pytest.fixture(scope="module")
def old(tmp_path_factory):
    """Calls shardsmith in a process that finds the oracle's tokenizers before ours."""
    folder = tmp_path_factory.mktemp("first")
    for path in ORACLE_PACKAGES.glob("tokenizers*"):
        (folder / path.name).symlink_to(path)
    env = os.environ | {"PYTHONPATH": os.pathsep.join([str(folder), str(ROOT / "pipeline")])}
    # These small inputs then take the path that large ones do.
    env["SHARDSMITH_WORD_CACHE"] = "always"
    command = [sys.executable, ROOT / "tests/support/api_server.py"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=env) as process:

        def call(name, *arguments, **options):
            print(json.dumps([name, arguments, options], default=os.fspath), file=process.stdin, flush=True)
            return json.loads(process.stdout.readline())

        yield call


def test_the_requirements_admit_what_transformers_requires():
    ours = map(Requirement, tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"])
    allowed = {each.name: each.specifier for each in ours}
    transformers = next(distributions(name="transformers", path=[str(ORACLE_PACKAGES)]))
    theirs = {each.name: each.specifier for each in map(Requirement, transformers.requires) if not each.marker}
    assert {"tokenizers", "huggingface-hub", "numpy"} <= allowed.keys() & theirs.keys()
    for name in allowed.keys() & theirs.keys():
        known = [each.version for each in distributions(name=name, path=[*sys.path, str(ORACLE_PACKAGES)])]
        assert any((allowed[name] & theirs[name]).filter(known)), name


@pytest.mark.parametrize("name", ["gpt2", "mistral", "smollm", "neox", "t5", "bert"])
def test_text_gets_the_oracles_ids_and_the_same_shards_as_with_the_newer_library(old, oracle, tmp_path, out, name):
    texts = documents(100)
    source = write(tmp_path / "in.parquet", [*texts, "a </s> b <|endoftext|> [SEP]", "a\x04b"], group_rows=30)
    result = old("run", source, out, MATERIAL / name, workers=2, shard_bytes=2000, max_unknown_share=1)
    assert manifest(out)["recipe"]["tokenizer"]["library"] == "tokenizers 0"
    recipe = manifest(out)["recipe"]
    assert ids(out)[:100] == framed(oracle, name, texts, recipe["eos_id"], recipe["bos_id"])
    assert ["several times slower" in note for note in result["notes"]] == [True]
    newer = shardsmith.run(source, tmp_path / "new", MATERIAL / name, shard_bytes=2000, max_unknown_share=1)
    assert not newer.notes
    assert (rows(out), rejects(out)) == (rows(tmp_path / "new"), rejects(tmp_path / "new"))
    assert contents(out / "tokenizer") == contents(tmp_path / "new/tokenizer")


@pytest.mark.parametrize("name", ["spaced", "mistral", "t5"])
def test_a_file_that_the_newer_library_saved_is_read(old, oracle, tmp_path, out, name):
    folder = edited(name.replace("spaced", "gpt2"), tmp_path / "t")
    if name == "spaced":
        edited("gpt2", folder, edit=lambda spec: spec["pre_tokenizer"].update(add_prefix_space=True))
    texts = documents(50)
    expected = oracle(folder, texts)["ids"]
    Tokenizer.from_file(folder / "tokenizer.json").save(folder / "tokenizer.json")
    old("run", write(tmp_path / "in.parquet", texts), out, folder, max_unknown_share=1)
    assert [each[name == "mistral" : -1] for each in ids(out)] == expected
    assert manifest(out)["recipe"]["bos_id"] == {"mistral": 1}.get(name)


def test_a_pattern_that_could_mean_something_else_is_refused(old, tmp_path):
    spec = json.loads(Tokenizer.from_file(GPT2 / "tokenizer.json").to_str())
    spec["pre_tokenizer"]["pattern"]["Regex"] = {"pattern": r"\p{N}{1,3}+|\D+", "syntax": "fancy_regex"}
    (tmp_path / "tokenizer.json").write_text(json.dumps(spec))
    assert "needs tokenizers 1.x" in old("doctor", tmp_path)["error"]


def test_tiktoken_encodes_by_itself_and_its_outputs_can_be_continued(old, tmp_path, out):
    texts = documents(40)
    write(tmp_path / "in/a.parquet", texts[:20])
    shardsmith.run(tmp_path / "in", out, "tiktoken:p50k_base")
    write(tmp_path / "in/b.parquet", texts[20:])
    result = old("run", tmp_path / "in", out, "tiktoken:p50k_base")
    assert (result["shards_skipped"], len(result["notes"])) == (1, 1)
    assert "tiktoken itself encodes" in result["notes"][0]
    assert ids(out) == [[*tiktoken.get_encoding("p50k_base").encode_ordinary(text), GPT2_EOS] for text in texts]


def test_conversations_get_the_same_ids_and_labels(old, tmp_path, out):
    source = write_chat(tmp_path / "in.parquet", conversations(30))
    assert old("run", source, out, MATERIAL / "smollm-instruct", chat_template=CHATML)["kept"] == 30
    shardsmith.run(source, tmp_path / "new", MATERIAL / "smollm-instruct", chat_template=CHATML)
    assert rows(out) == rows(tmp_path / "new")


def test_repair_and_doctor(old, tmp_path, out):
    old("repair", write_rows(tmp_path / "in.parquet", [[5, 6], [5, GPT2_EOS, GPT2_EOS], [60000]]), out, GPT2)
    assert ids(out) == [[5, 6, GPT2_EOS], [5, GPT2_EOS]]
    folder = edited("smollm", tmp_path / "t", edit=lambda spec: spec["added_tokens"].append(added_token("<x>", 50000)))
    diagnosis = old("doctor", folder)
    assert {"renumbered", "drops_bytes", "old_library"} <= {finding["kind"] for finding in diagnosis["findings"]}
    assert {0x04, 0x06, 0x13, 0x14, 0x16, 0x1D} <= set(diagnosis["dropped_bytes"])


def test_an_output_of_one_major_version_verifies_under_the_other_and_is_never_added_to(old, oracle, tmp_path, out):
    texts = prose(30)
    source, older = write(tmp_path / "in.parquet", texts), tmp_path / "older"
    shardsmith.run(source, out, GPT2)
    old("run", source, older, GPT2)
    assert old("verify", out, tokenizer=GPT2, deep=True)["ok"]
    assert "made with tokenizers 0" in shardsmith.verify(older, tokenizer=GPT2, deep=True).notes[0]
    assert "library was tokenizers 1 and is now tokenizers 0" in old("run", source, out, GPT2)["error"]
    with pytest.raises(shardsmith.ConfigError, match="library was tokenizers 0 and is now tokenizers 1"):
        shardsmith.run(source, older, GPT2)
    assert shardsmith.migrate(older, tmp_path / "again", GPT2).verdict == "retokenize"

    wider = edited("gpt2", tmp_path / "t", edit=lambda t: t["added_tokens"].append(added_token("mill", 17805, False)))
    assert old("migrate", older, tmp_path / "wider", wider)["verdict"] == "partial"
    assert ids(tmp_path / "wider") == framed(oracle, wider, texts, GPT2_EOS)


@pytest.mark.parametrize("name", ["mistral", "gpt2", "tekken"])
def test_a_makers_file_gives_the_same_shards_and_frozen_files_as_with_the_newer_library(old, tmp_path, out, name):
    source = write(tmp_path / "in.parquet", HARD_TEXTS)
    old("run", source, out, RAW / name)
    shardsmith.run(source, tmp_path / "new", RAW / name)
    assert ids(out) == ids(tmp_path / "new")
    assert contents(out / "tokenizer") == contents(tmp_path / "new/tokenizer")
