"""The tiktoken backend, against tiktoken itself."""

import base64
import json

import pytest
import tiktoken
import yaml
from tiktoken.load import load_tiktoken_bpe

import shardsmith
from shardsmith.tokenizer.files import conversion
from tests.support import FOREIGN, MATERIAL, ROOT, WORDS, cli, cli_json, documents, ids, manifest, rejects, write

TEXTS = [
    *documents(300),
    *(f"{word}{end}" for word in WORDS[:6] + FOREIGN[:5] for end in ("\n  ", " \n\t", "  ", "\r\n \n ")),
    "was <s>9</s> now 5; a tutorial quotes <|endoftext|>",
]


def ranks_file(folder, extra=(), without=b""):
    tokens = [bytes([byte]) for byte in range(256) if byte not in without] + list(extra)
    lines = (f"{base64.b64encode(token).decode()} {rank}\n" for rank, token in enumerate(tokens))
    (folder / "my.tiktoken").write_text("".join(lines))
    return str(folder / "my.tiktoken")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["cl100k_base", "o200k_base", "p50k_base", "p50k_edit", "o200k_harmony"])
def test_named_encodings_are_converted_and_give_tiktokens_ids(run_on, out, name):
    result = run_on(TEXTS, f"tiktoken:{name}")
    encoding = tiktoken.get_encoding(name)
    assert ids(out) == [[*encoding.encode_ordinary(text), encoding.eot_token] for text in TEXTS]
    assert (result.notes, result.repairs["special_kept_as_text"]) == ([], 1)
    assert (out / "tokenizer/tokenizer.json").exists()


def test_the_frozen_encoding_serves_transformers_and_a_rerun(run_on, out, tmp_path, oracle):
    run_on(["hello world"], "tiktoken:cl100k_base")
    answer = oracle(out / "tokenizer", ["hello world"])
    assert (answer["ids"], answer["eos"], answer["pad"]) == ([[15339, 1917]], 100257, 100257)
    assert shardsmith.run(tmp_path / "in.parquet", out, out / "tokenizer").shards_skipped == 1


@pytest.mark.slow
def test_gaps_count_towards_the_id_width(run_on, out):
    with pytest.raises(shardsmith.ConfigError, match="100,276, does not fit in uint16"):
        run_on(["a"], "tiktoken:cl100k_base", dtype="uint16")
    run_on(["a<|endofprompt|>"], "tiktoken:cl100k_base", allow_special=["<|endofprompt|>"])
    assert ids(out) == [[64, 100276, 100257]]
    assert (manifest(out)["vocabulary_size"], manifest(out)["id_bits"]) == (100277, 32)


@pytest.mark.slow
def test_the_example_with_a_named_base(tmp_path, out):
    source = write(tmp_path / "in.parquet", ["<|filename|>a"])
    cli_json(source, "-o", out, "--pad-to", 4, "--config", ROOT / "configs/tiktoken-extended.yaml")
    assert ids(out) == [[100278, 64, 100257, 100277]]


def test_the_example_with_a_ranks_file(tmp_path, out, oracle):
    source = write(tmp_path / "in.parquet", TEXTS)
    result = cli_json(source, "-o", out, "--config", ROOT / "configs/tiktoken-ranks.yaml", cwd=MATERIAL / "llama3")
    assert ids(out) == [[128000, *expected, 128001] for expected in oracle("llama3", TEXTS)["ids"]]
    assert result["notes"] == []


@pytest.mark.parametrize(
    ("pattern", "extra"),
    [
        (r"\p{N}{1,2}+|\s+$|[^\p{N}]", [b"12", b"123", b"  "]),
        # cl100k's pattern with a token that its usual fast form would cut in two.
        (tiktoken.get_encoding("cl100k_base")._pat_str, [b"\n ", b"\n  "]),
    ],
)
def test_what_cannot_be_proven_is_encoded_by_tiktoken(run_on, out, tmp_path, pattern, extra):
    path = ranks_file(tmp_path, extra)
    result = run_on(TEXTS, {"ranks": path, "pattern": pattern, "special_tokens": {"<|endoftext|>": 300}})
    ranks = load_tiktoken_bpe(path)
    encoding = tiktoken.Encoding("mine", pat_str=pattern, mergeable_ranks=ranks, special_tokens={})
    assert ids(out) == [[*encoding.encode_ordinary(text), 300] for text in TEXTS]
    assert "tiktoken itself encodes" in result.notes[0]


def losing_merges(monkeypatch):
    convert = conversion.convert

    def damaged(definition):
        if not definition.convert:
            return None
        spec = json.loads(convert(definition))
        spec["model"]["merges"] = spec["model"]["merges"][:100]
        return json.dumps(spec).encode()

    monkeypatch.setattr(conversion, "convert", damaged)


def test_a_wrong_conversion_fails_its_probes(run_on, out, monkeypatch):
    losing_merges(monkeypatch)
    run_on(TEXTS, "tiktoken:p50k_base")
    assert ids(out) == [[*tiktoken.get_encoding("p50k_base").encode_ordinary(text), 50256] for text in TEXTS]


def test_a_wrong_conversion_that_passes_its_probes_is_caught_on_real_text(run_on, out, monkeypatch):
    losing_merges(monkeypatch)
    monkeypatch.setattr(conversion, "probes", lambda _: [])
    with pytest.raises(shardsmith.ConfigError, match=r"disagrees with tiktoken.*convert: false"):
        run_on(["antidisestablishmentarianism"], "tiktoken:p50k_base")
    assert not list(out.glob("shards/*"))
    assert run_on(["antidisestablishmentarianism"], {"base": "p50k_base", "convert": False}).complete
    assert not (out / "tokenizer/tokenizer.json").exists()


def test_a_library_failure_costs_one_row(run_on, out):
    result = run_on(["a", "b", " " * 2_000_000 + "a", "c"], {"base": "cl100k_base", "convert": False})
    assert ids(out) == [[64, 100257], [65, 100257], [66, 100257]]
    assert result.rejects == {"encode_failed": 1}


def test_a_rust_panic_costs_one_row(run_on, out, tmp_path):
    settings = {"ranks": ranks_file(tmp_path, without=b"z"), "pattern": r"\S+|\s", "special_tokens": ["<|endoftext|>"]}
    run_on(["ab", "lazy", "ba"], settings)
    assert ids(out) == [[97, 98, 255], [98, 97, 255]]
    assert [(reject["row"], reject["reason"]) for reject in rejects(out)] == [(1, "encode_failed")]


def test_text_that_the_pattern_skips_is_a_mismatch(run_on, tmp_path):
    settings = {"ranks": ranks_file(tmp_path), "pattern": r"\w+", "special_tokens": ["<|endoftext|>"]}
    assert run_on(["ab", "a b"], settings).rejects == {"roundtrip_mismatch": 1}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("special", "message"),
    [
        ('["<a>", "<a>"]', "'<a>' is repeated"),
        ('{"<a>": 100300, "<a>": 100301}', "'<a>' is repeated"),
        ('["<|endoftext|>"]', "'<|endoftext|>' is repeated"),
        ('{"": 100300}', "'' with id 100300 is empty"),
        ('{"<a>": 64}', "'<a>' has id 64, which belongs to b'a'"),
        ('{"<a>": 100300, "<b>": 100300}', "'<b>' has id 100300, which belongs to '<a>'"),
        ('{"<a>": 4000000000}', "'<a>' has id 4000000000"),
    ],
)
def test_a_bad_special_token_is_named(tmp_path, out, special, message):
    (tmp_path / "c.yaml").write_text(f"tokenizer:\n  base: cl100k_base\n  special_tokens: {special}\n")
    done = cli("run", write(tmp_path / "in.parquet", ["a"]), "-o", out, "--config", tmp_path / "c.yaml")
    assert done.returncode == 2
    assert message in done.stderr
    assert not out.exists()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("{base: cl100k}", "Did you mean 'cl100k_base'"),
        ("{base: cl100k_base, pattern: '('}", "Cannot load the tokenizer"),
        ("{base: cl100k_base, patern: a}", "Did you mean 'pattern'"),
        ("{ranks: missing.tiktoken, pattern: a}", "does not exist"),
        ("{ranks: README.md, pattern: a}", "line 1: not a base64 token"),
        ("{ranks: README.md}", "Add the encoding's `pattern`"),
    ],
)
def test_a_bad_definition_is_explained(run_on, monkeypatch, settings, message):
    monkeypatch.chdir(ROOT)
    with pytest.raises(shardsmith.ConfigError, match=message):
        run_on(["a"], yaml.safe_load(settings))
