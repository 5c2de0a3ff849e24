"""`report` counts tokens by a kept column, and `show` finds a document by the source that it inherited."""

import json

import pyarrow.parquet as pq
import pytest

import shardsmith
from tests.support import GPT2, cli, write, write_rows

# With EOS, these texts have 2, 6, 3 and 2 tokens.
TEXTS = ["one", "one two three four five", "one two", "three"]
COLUMNS = {"lang": ["en", "<b>de</b>", "en", None], "meta": [{"ok": True, "score": 0.5}] * 4}
TOKENS = {"lang": {"<b>de</b>": 6, "en": 5, "(null)": 2}, "meta.ok": {"true": 13}}
DOCUMENTS = {"lang": {"<b>de</b>": 1, "en": 2, "(null)": 1}, "meta.ok": {"true": 4}}


@pytest.fixture
def source(tmp_path):
    return write(tmp_path / "a.parquet", TEXTS, **COLUMNS)


def test_the_page_and_the_json_have_the_counts(source, tmp_path, out):
    shardsmith.run(source, out, GPT2, keep_columns=list(COLUMNS))
    result = json.loads(cli("report", out, "-o", tmp_path / "page.html", "--json").stdout)
    assert (result["tokens_by_column"], result["documents_by_column"]) == (TOKENS, DOCUMENTS)
    assert list(result["tokens_by_column"]["lang"]) == ["<b>de</b>", "en", "(null)"]
    page = (tmp_path / "page.html").read_text()
    assert "Tokens by <bdi>lang</bdi>" in page
    assert '<bdi>&lt;b&gt;de&lt;/b&gt;</bdi></td><td class="n">1</td><td class="n">6</td>' in page
    assert "<b>de" not in page


@pytest.mark.parametrize(
    ("options", "packing"),
    [({"pad_to": 4}, None), ({"format": "megatron", "max_length": 4}, None), ({}, {"seq_len": 5})],
)
def test_padding_and_pieces_change_no_count(source, tmp_path, out, options, packing):
    shardsmith.run(source, out, GPT2, keep_columns=list(COLUMNS), **options)
    if packing:
        out = shardsmith.pack(out, tmp_path / "packed", **packing).output
    result = shardsmith.report(out, tmp_path / "page.html")
    assert (result.tokens_by_column, result.documents_by_column) == (TOKENS, DOCUMENTS)


def test_a_column_of_many_values_is_counted_only_if_it_is_named(tmp_path, out):
    source, page = write(tmp_path / "a.parquet", ["a"] * 2001, n=range(2001)), tmp_path / "page.html"
    shardsmith.run(source, out, GPT2, keep_columns=["n"])
    assert shardsmith.report(out, page).tokens_by_column == {}
    assert shardsmith.report(out, page, by="n").tokens_by_column == {"n": {str(n): 2 for n in range(2001)}}
    with pytest.raises(shardsmith.ConfigError, match=r"no column 'lang'\. It keeps 'n'"):
        shardsmith.report(out, page, by="lang")


def test_filtered_rows_are_not_reported_as_lost(source, tmp_path, out):
    write(tmp_path / "b.parquet", ["b"], lang=["en"])
    shardsmith.run(f"{tmp_path}/*.parquet", out, GPT2, where="lang = 'en'")
    assert shardsmith.report(out, tmp_path / "page.html").notes == []


@pytest.mark.parametrize("format", ["parquet", "megatron"])
def test_later_commands_name_the_source_and_row_that_a_document_inherited(tmp_path, out, format):
    places = {"source": ["web/x", "web/y", "web/y", "web/z"], "row": [40, 41, 42, 43]}
    shardsmith.repair(
        write_rows(tmp_path / "a.parquet", [[64], [65], [10**6], [64]], **places), out, GPT2, format=format
    )
    [document] = shardsmith.show(out, source="y", row=41).documents
    assert (document.source, document.row) == ("web/y", 41)
    for options in {"row": 42}, {"rejects": True}:
        [reject] = shardsmith.show(out, source="web/y", **options).rejects[0].examples
        assert (reject.source, reject.row) == ("web/y", 42)
    shardsmith.dedup(out, tmp_path / "drops.parquet")
    [entry] = pq.read_table(tmp_path / "drops.parquet").to_pylist()
    assert [entry[name] for name in ("source", "row", "match_source", "match_row")] == ["web/z", 43, "web/x", 40]
    shardsmith.pack(out, tmp_path / "packed", where="source <> 'web/x'", exclude=tmp_path / "drops.parquet")
    assert [(row["source"], row["row"]) for row in shardsmith.open_dataset(tmp_path / "packed")] == [("web/y", 41)]
