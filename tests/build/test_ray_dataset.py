"""A Ray Data dataset as the input. The functions that are no tests run inside the cluster's own session."""

import os
from pathlib import Path

import pyarrow as pa
import pytest

import shardsmith
from tests.support import GPT2, GPT2_EOS, MATERIAL, contents, documents, framed, ids, manifest, rejects, rows, write

CHAT = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]


def dataset_of(*blocks):
    import ray.data

    return ray.data.from_arrow([pa.table(block) for block in blocks])


def refusal(function, *arguments, **options):
    with pytest.raises(shardsmith.ShardsmithError) as caught:
        function(*arguments, **options)
    return caught.value


def tokenize_and_use_twice(source, trace):
    import ray.data

    def noted(block):
        with Path(trace).open("a") as file:
            file.write("." * len(block))
        return block

    before = dict(os.environ), repr(ray.data.DataContext.get_current())
    dataset = ray.data.read_parquet(str(source)).map_batches(noted, batch_format="pyarrow", batch_size=None)
    context = repr(dataset.context)
    tokenized = shardsmith.tokenize(dataset, tokenizer=GPT2)
    assert (context, *before) == (repr(dataset.context), dict(os.environ), repr(ray.data.DataContext.get_current()))
    assert (tokenized.rows.count(), tokenized.rejects.count()) == (tokenized.counts.kept, tokenized.counts.rejected)
    return tokenized.rows.take_all(), tokenized.rejects.take_all(), tokenized.counts


def test_tokenize_gives_rows_and_rejects_and_computes_each_row_once(cluster, oracle, tmp_path):
    texts = [*documents(50), "a <|endoftext|> b"]
    write(tmp_path / "in/a.parquet", [None, *texts[:20]], source=["web"] * 21, id=list(range(21)))
    write(tmp_path / "in/b.parquet", [*texts[20:], " "], source=["books"] * 32, id=list(range(21, 53)))
    rows, dropped, counts = cluster.call(tokenize_and_use_twice, tmp_path / "in", tmp_path / "trace")
    expected = [*framed(oracle, "gpt2", texts[:50], GPT2_EOS), [64, 1279, 91, 437, 1659, 5239, 91, 29, 275, GPT2_EOS]]
    assert [list(row["input_ids"]) for row in rows] == expected
    assert {name: rows[20][name] for name in list(rows[20])[1:]} == {"exact": True, "source": "books", "id": 21}
    why = {"reject_reason": "empty", "reject_detail": "null or blank"}
    assert dropped == [{"text": None, "source": "web", "id": 0} | why, {"text": " ", "source": "books", "id": 52} | why]
    assert (counts.rows, counts.kept, counts.tokens) == (53, 51, sum(map(len, expected)))
    assert len((tmp_path / "trace").read_text()) == 53


def tokenized_rows(blocks, tokenizer, options):
    tokenized = shardsmith.tokenize(dataset_of(*blocks), tokenizer, **options)
    return tokenized.rows.take_all(), tokenized.rejects.take_all()


def test_tokenize_splits_and_pads(cluster):
    blocks = [{"text": ["a b c d"], "url": ["u"]}, {"text": [""], "url": ["v"]}]
    rows, _ = cluster.call(tokenized_rows, blocks, GPT2, {"pad_to": 3})
    assert [(list(row["input_ids"]), list(row["attention_mask"]), row["piece"], row["url"]) for row in rows] == [
        ([64, 275, 269], [1, 1, 1], 0, "u"),
        ([288, GPT2_EOS, GPT2_EOS], [1, 1, 0], 1, "u"),
    ]


def counted_in_cut_blocks():
    dataset = dataset_of({"text": ["a", None] * 3000})
    dataset.context.target_max_block_size = 100_000
    tokenized = shardsmith.tokenize(dataset, GPT2, pad_to=64)
    return tokenized.rows.count(), tokenized.rejects.count(), tokenized.rows.materialize().num_blocks() > 1


def test_tokenize_keeps_rows_and_rejects_apart_when_ray_cuts_its_blocks(cluster):
    assert cluster.call(counted_in_cut_blocks) == (3000, 3000, True)


def test_tokenize_masks_conversations(cluster):
    (row,), _ = cluster.call(tokenized_rows, [{"messages": [CHAT]}], MATERIAL / "smollm-instruct", {})
    assert [label for label in row["labels"] if label != -100] == [19556, 2]


def test_tokenize_rejects_a_document_that_crashes_its_actor(cluster):
    rows, (dropped,) = cluster.call(tokenized_rows, [{"text": ["a", "SEGFAULT-HERE"]}], GPT2, {})
    assert ([list(row["input_ids"]) for row in rows], dropped["reject_reason"]) == ([[64, GPT2_EOS]], "worker_crash")


def tokenize_refusals():
    def broken(row):
        raise KeyError("the caller's own")

    with pytest.raises(KeyError):
        shardsmith.tokenize(dataset_of({"text": ["a"]}).map(broken), GPT2)
    errors = [
        refusal(shardsmith.tokenize, dataset_of({"words": ["a"]}), GPT2),
        refusal(shardsmith.tokenize, dataset_of({"text": ["a"], "input_ids": [[1]]}), GPT2),
        refusal(shardsmith.tokenize, dataset_of({"text": [b"a", b"\xff"]}), GPT2, max_reject_rows=0),
    ]
    return [(error.exit_code, str(error)) for error in errors], errors[2].result.rejects.take_all()[0]["text"]


def test_tokenize_refuses_what_run_does(cluster):
    (no_text, taken, too_many), text = cluster.call(tokenize_refusals)
    assert (no_text[0], taken[0], too_many[0], text) == (2, 2, 1, b"\xff")
    assert no_text[1].startswith("Cannot use the dataset: it is not clear which of its columns holds the text: 'words'")
    assert "columns that tokenize writes: input_ids" in taken[1]
    assert "1 of 2 rows (1 invalid_utf8)" in too_many[1]


def tokenize_objects():
    import ray.data

    error = refusal(shardsmith.tokenize, ray.data.from_items([{"text": "a"}, {"text": 1}], override_num_blocks=1), GPT2)
    return error.exit_code, str(error)


def test_tokenize_says_what_to_do_with_text_that_ray_has_pickled(cluster):
    code, message = cluster.call(tokenize_objects)
    assert code == 1
    assert "holds Python objects that Ray could not store as text" in message


def test_tokenize_takes_only_a_dataset():
    assert "For files, use run" in str(refusal(shardsmith.tokenize, "corpus/", GPT2))


def run_on_blocks(blocks, out, tokenizer=GPT2, options=None):
    try:
        return shardsmith.run(dataset_of(*blocks), out, tokenizer, **options or {})
    except shardsmith.ShardsmithError as error:
        return error


def test_run_writes_a_dataset_and_a_rerun_does_only_new_blocks(cluster, out, tmp_path):
    a, b, c = ({"text": [text, None], "id": [text, "none"]} for text in "abc")
    first = cluster.call(run_on_blocks, [a, b, a], out)
    assert (first.complete, first.kept, first.rejects, first.shards_written) == (True, 3, {"empty": 3}, 3)
    assert ids(out) == [[64, GPT2_EOS], [65, GPT2_EOS], [64, GPT2_EOS]]
    assert [(row["row"], row["id"]) for row in rejects(out)] == [(1, "none")] * 3
    sources = [file["source"] for file in manifest(out)["inputs"]]
    assert [row["source"] for row in rows(out)] == sources == [*sources[:2], f"{sources[0]}-2"]
    shardsmith.pack(out, tmp_path / "packed", seq_len=8)
    assert shardsmith.verify(out).documents == shardsmith.verify(tmp_path / "packed").documents == 3

    # Another dataset must not silently take the place of the first.
    before = manifest(out)
    refused = cluster.call(run_on_blocks, [a, c], out)
    assert (refused.exit_code, "prune=True" in str(refused), manifest(out)) == (2, True, before)
    pruned = cluster.call(run_on_blocks, [a, c], out, GPT2, {"prune": True})
    assert (pruned.shards_written, pruned.shards_skipped) == (0, 2)
    cluster.call(run_on_blocks, [a, c], tmp_path / "fresh")
    assert contents(out) == contents(tmp_path / "fresh")
    assert shardsmith.migrate(out, tmp_path / "neox", MATERIAL / "neox").kept == 2


@pytest.mark.parametrize("options", [{"pad_to": 3}, {"format": "megatron"}])
def test_a_repeated_block_is_kept_twice(cluster, out, options):
    blocks = [{"text": ["a b c d", ""]}, {"text": [" "]}] * 2
    result = cluster.call(run_on_blocks, blocks, out, GPT2, options)
    assert (result.tokens, shardsmith.verify(out).tokens, len({row["source"] for row in rejects(out)})) == (10, 10, 4)


def test_run_writes_a_dataset_of_conversations(cluster, out, tmp_path):
    result = cluster.call(run_on_blocks, [{"messages": [CHAT]}], out, MATERIAL / "smollm-instruct")
    assert (result.trained_tokens, shardsmith.verify(out).conversations) == (2, 1)
    before = contents(out)
    other = cluster.call(
        run_on_blocks, [{"messages": [CHAT]}], out, MATERIAL / "smollm-instruct", {"chat_template": "none"}
    )
    assert (other.exit_code, contents(out)) == (2, before)
    refused = cluster.call(run_on_blocks, [{"messages": [CHAT]}], tmp_path / "gpt2")
    assert (refused.exit_code, "has no chat template" in str(refused)) == (2, True)


def test_a_dataset_does_not_replace_the_shards_of_files(cluster, run_on, out):
    run_on(["a"])
    before = contents(out)
    assert "in.parquet" in str(cluster.call(run_on_blocks, [{"text": ["b"]}], out))
    assert contents(out) == before


def test_views_inside_other_columns_pass_through():
    # Under pytest, Ray raises on such a block where it would otherwise fall back on Arrow's own serializer.
    from shardsmith.build.ray_dataset.tokenizing import _take

    view = pa.string_view()
    cases = {pa.list_(view): ["x"], pa.struct({"site": view}): {"site": "y"}, pa.map_(view, view): [("k", "v")]}
    for kind, value in cases.items():
        assert _take(pa.chunked_array([[None, value]], kind), pa.chunked_array([[1]])).to_pylist() == [value]


def run_in_chunks(output):
    shardsmith.run(dataset_of({"text": ["a", "b"]}), output, GPT2)
    return shardsmith.run(dataset_of({"text": pa.chunked_array([["a"], ["b"]])}), output, GPT2, keep_missing=True)


def test_a_block_is_the_same_however_arrow_holds_it(cluster, out):
    assert cluster.call(run_in_chunks, out).rows == 2


def write_with_kept_columns(blocks, output):
    shardsmith.run(dataset_of(*blocks), output, GPT2, keep_columns=["url", "n"])


def test_run_keeps_the_columns_of_a_dataset(cluster, out):
    blocks = [{"text": ["a", ""], "url": ["u", "v"], "n": [1, 2]}, {"text": ["b"], "url": [None], "n": [3]}]
    cluster.call(write_with_kept_columns, blocks, out)
    assert [(row["input_ids"][0], row["url"], row["n"]) for row in rows(out)] == [(64, "u", 1), (65, None, 3)]


def test_rows_of_a_dataset_keep_their_source_and_row_and_are_selected_and_built(cluster, out, tmp_path):
    block = {"title": ["a", "b", "", "c"], "score": [4, 1, 4, 4], "source": ["x.warc"] * 4, "row": [7, 8, 9, 7]}
    options = {"where": "score > 3", "text_template": "{title}<|endoftext|>{title}", "id_column": "title"}
    result = cluster.call(run_on_blocks, [block, block], out, GPT2, options)
    assert (result.filtered, result.notes) == (2, ["Columns that the output does not have: score"])
    assert ids(out) == [[64, GPT2_EOS, 64, GPT2_EOS], [66, GPT2_EOS, 66, GPT2_EOS]] * 2
    places = [(row["source"], row["row"], row["id"], row["input_row"]) for row in rows(out)]
    assert places == [("x.warc", 7, "a", 0), ("x.warc", 7, "c", 3)] * 2
    assert [(row["source"], row["row"]) for row in rejects(out)] == [("x.warc", 9)] * 2
    shardsmith.migrate(out, tmp_path / "new", MATERIAL / "neox")
    shardsmith.pack(tmp_path / "new", tmp_path / "packed", seq_len=3)
    assert shardsmith.verify(tmp_path / "packed", deep=True).documents == 4
    assert {(*row["source"], *row["row"]) for row in rows(tmp_path / "packed") if len(row["row"]) == 1} == {
        ("x.warc", 7)
    }


def test_tokenize_filters_even_a_whole_block(cluster):
    blocks = [{"text": ["a"], "score": [1]}, {"text": ["b", "c"], "score": [4, 2]}]
    kept, dropped = cluster.call(tokenized_rows, blocks, GPT2, {"where": "score > 3"})
    assert ([(list(row["input_ids"]), row["score"]) for row in kept], dropped) == ([([65, GPT2_EOS], 4)], [])
