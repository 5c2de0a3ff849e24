"""`--text-template`: the text is built from columns, and only the template's own special tokens become ids."""

import pytest
import tokenizers

import shardsmith
from tests.support import GPT2, GPT2_EOS, MATERIAL, cli, documents, edited, ids, manifest, rejects, write
from tests.support.migration import adding, merging, stored, swapping
from tests.support.records import save, texts

SMOLLM = MATERIAL / "smollm"
CODE = r"<repo_name>{repo}<file_sep>{path}\n{text}"
FILES = [{"repo": f"org/r{n}", "path": "a.py", "text": text} for n, text in enumerate(documents(40))]
both_kinds = pytest.mark.parametrize("suffix", ["parquet", "jsonl"])


def library_ids(folder, joined):
    """Encode texts with the library alone, which turns every spelling of a special token into its id."""
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer
    return [list(each.ids) for each in tokenizer.encode_batch(joined, add_special_tokens=False)]


@both_kinds
def test_the_text_is_built_from_columns(tmp_path, out, suffix):
    records = [
        {"meta": {"title": r"A \n {b}"}, "body": ["One.", "Two."], "n": 1, "score": 3.0, "ok": True},
        {"meta": None, "body": ["Three."], "n": None, "score": 0.25, "ok": False},
        {"meta": {"title": " "}, "body": [], "n": None, "score": None, "ok": None},
    ]
    source, template = save(tmp_path / f"a.{suffix}", records), r"{meta.title}\n\n{body}\t{{{n}}} {score} {ok}\\n\d"
    done = cli("run", source, "-o", out, "-t", GPT2, "--text-template", template)
    assert done.returncode == 0, done.stderr
    assert texts(out) == ["A \\n {b}\n\nOne.\n\nTwo.\t{1} 3.0 true\\n\\d", "\n\nThree.\t{} 0.25 false\\n\\d"]
    assert [(each["row"], each["reason"]) for each in rejects(out)] == [(2, "empty")]


@both_kinds
def test_a_partition_key_is_a_column(tmp_path, out, suffix):
    shardsmith.run(save(tmp_path / f"lang=en/a.{suffix}", [{"text": "a"}]), out, GPT2, text_template="{lang}: {text}")
    assert texts(out) == ["en: a"]


def test_a_bad_line_is_one_reject(tmp_path, out):
    lines = [{"a": "x", "b": "y"}, "{broken", {"c": "z"}, {"a": {"no": "text"}}, {"b": "\ud800"}, {"b": "alone"}]
    shardsmith.run(save(tmp_path / "a.jsonl", lines), out, GPT2, text_template="{a} {b}")
    assert texts(out) == ["x y", " alone"]
    assert [each["reason"] for each in rejects(out)] == ["invalid_json", "missing_text", "missing_text", "invalid_utf8"]


@pytest.mark.parametrize(
    ("name", "template", "opening"),
    [
        ("smollm", CODE, 0),
        ("smollm-instruct", r"<|im_start|>user\n{repo}<|im_end|>\n<|im_start|>assistant\n{text}", 0),
        ("mistral", "{repo}</s>{path} <s> {text}", 1),
        ("t5", "{repo} <extra_id_0> {path}", 0),
    ],
)
def test_ids_are_those_of_the_library_for_the_joined_text(tmp_path, out, name, template, opening):
    result = shardsmith.run(save(tmp_path / "a.parquet", FILES), out, MATERIAL / name, text_template=template)
    joined = [template.replace(r"\n", "\n").format(**record) for record in FILES]
    assert [each[opening:-1] for each in ids(out)] == library_ids(MATERIAL / name, joined)
    assert "special_kept_as_text" not in result.repairs
    assert shardsmith.verify(out, deep=True).ok


@both_kinds
def test_the_same_spelling_in_a_column_stays_text(tmp_path, out, oracle, suffix):
    records = [
        {"a": "x<file_sep>y", "b": "<|endoftext|>"},
        {"a": "<file_", "b": "sep>"},
        {"a": "sep>", "b": "<file_"},
        {"a": "\U0010fffe\U00100000", "b": "a sentinel"},
    ]
    source, template = save(tmp_path / f"a.{suffix}", records), "<file_sep><file_{a}{b}sep>"
    result = shardsmith.run(source, out, SMOLLM, text_template=template)
    as_text = oracle("smollm", [f"<file_{each['a']}{each['b']}sep>" for each in records[:3]])["ids"]
    assert ids(out) == [[5, *each, 0] for each in as_text]
    assert result.repairs["special_kept_as_text"] == 3
    [reject] = rejects(out)
    assert (reject["reason"], reject["excerpt"][:16]) == ("special_token_inside", "<file_sep><file_")
    assert shardsmith.verify(out, deep=True).ok


def test_an_eos_at_the_end_of_the_template_is_not_doubled(tmp_path, out):
    source = write(tmp_path / "a.parquet", ["a"] * 9)
    result = shardsmith.run(source, out, GPT2, text_template="{text}<|endoftext|>")
    assert (ids(out), result.notes) == ([[64, GPT2_EOS]] * 9, [])
    notes = shardsmith.run(source, tmp_path / "other", GPT2, text_template="<b>{text}<file_sep>").notes
    assert notes == ["In --text-template, but no token of the tokenizer, and so plain text: <file_sep>"]


def test_the_output_packs_with_plain_text(tmp_path, out):
    shardsmith.run(write(tmp_path / "plain.parquet", ["a <file_sep> b"]), tmp_path / "plain", SMOLLM)
    shardsmith.run(save(tmp_path / "a.parquet", FILES), out, SMOLLM, text_template=CODE)
    shardsmith.pack([tmp_path / "plain", out], tmp_path / "packed", seq_len=64)
    assert sum(row.count(5) for row in ids(tmp_path / "packed")) == len(FILES)
    checked = shardsmith.verify(tmp_path / "packed", tokenizer=SMOLLM, deep=True)
    assert (checked.ok, checked.verdict) == (True, "identical")


def without_file_sep(spec):
    [token] = [token for token in spec["added_tokens"] if token["content"] == "<file_sep>"]
    token["content"] = "<unused>"
    spec["model"]["vocab"]["<unused>"] = spec["model"]["vocab"].pop("<file_sep>")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("edit", "verdict", "needs_source"),
    [
        (swapping("a", "b"), "remap", False),
        (merging("or", "g", 0), "partial", False),
        (adding("<path>", special=True), "retokenize", True),
        (without_file_sep, "retokenize", True),
    ],
)
def test_a_migration_gives_what_a_fresh_run_would(tmp_path, out, edit, verdict, needs_source):
    records = [*FILES, {"repo": "org<file_sep>", "path": "<path>", "text": "x"}, {"repo": "", "path": "", "text": ""}]
    source, new = save(tmp_path / "a.parquet", records), edited("smollm", tmp_path / "tokenizer", edit=edit)
    options = {"text_template": CODE + "<path>", "where": "repo <> 'org/r3'", "id_column": "repo"}
    shardsmith.run(source, out, SMOLLM, keep_columns=["path"], **options)
    moved = source.rename(tmp_path / "moved")
    if needs_source:
        with pytest.raises(shardsmith.DataError, match="only the sources show"):
            shardsmith.migrate(out, tmp_path / "new", new, accept_decoded=True)
        moved.rename(source)
    assert shardsmith.migrate(out, tmp_path / "new", new).verdict == verdict
    if not needs_source:
        moved.rename(source)
    fresh = tmp_path / "fresh"
    shardsmith.run(source, fresh, new, keep_columns=["path"], **options)
    assert stored(tmp_path / "new") == stored(fresh)
    assert manifest(tmp_path / "new")["counts"] == manifest(fresh)["counts"]
    assert manifest(tmp_path / "new")["recipe"] == manifest(fresh)["recipe"]


@both_kinds
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"text_template": "{titel}"}, "no column 'titel'.*Did you mean 'title'"),
        ({"text_template": "{title} {meta}"}, "'meta' holds struct"),
        ({"text_template": "{title} {"}, "'{' at character 9"),
        ({"text_template": "title"}, "names no column"),
        ({"text_template": "{title}", "text_column": "title"}, "drop `text_column`"),
    ],
)
def test_a_bad_template_is_refused_before_any_work(tmp_path, out, suffix, options, message):
    with pytest.raises(shardsmith.ConfigError, match=message):
        shardsmith.run(save(tmp_path / f"a.{suffix}", [{"title": "t", "meta": {"a": 1}}]), out, GPT2, **options)
    assert not out.exists()
