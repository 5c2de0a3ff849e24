"""`verify` finds documents that an origin has lost, and `pack` refuses inputs that hold the same documents."""

import gzip
import json
import os
import shutil
from collections import Counter

import pytest

import shardsmith
from shardsmith.audit import lost_documents
from tests.support import GPT2, cli, contents, faults, manifest, prose, shard_paths
from tests.support.golden import point_at_copy
from tests.support.packing import pieces, stored_rows

A, B, C = prose(30, seed=1), prose(20, seed=2), prose(10, seed=3)


def write_lines(path, texts):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return path


class Corpus:
    """Two source files, and the output that `run` keeps up to date with them."""

    def __init__(self, folder, tokenizer, **options):
        self.folder, self.tokens = folder / "corpus", folder / "tokens"
        self._tokenizer, self._options = tokenizer, options
        self.update(a=A, b=B)

    def update(self, **files):
        for name, texts in files.items():
            if texts is None:
                (self.folder / f"{name}.jsonl").unlink()
            else:
                write_lines(self.folder / f"{name}.jsonl", texts)
        shardsmith.run(self.folder, self.tokens, self._tokenizer, prune=True, **self._options)


@pytest.fixture
def corpus(golden, tmp_path):
    return Corpus(tmp_path, golden / "tokenizers/tiny")


def derive(how, tokens, output):
    tokenizers = tokens.parent / "golden/tokenizers"
    if how == "pack":
        shardsmith.pack(tokens, output, seq_len=64, val_fraction=0.2, shard_tokens=2000)
    elif how == "shuffle":
        shardsmith.pack(tokens, output, format="megatron")
    elif how == "repair":
        shardsmith.repair(tokens, output, tokens, format="olmo", bos=False, eos="<pad>")
    elif how == "migrate":
        shardsmith.migrate(tokens, output, tokenizers / "grown")
    return output


WAYS = ["pack", "shuffle", "repair", "migrate"]
LOSSES = {
    "row removed": ({"a": A[:7] + A[8:]}, 1),
    "row blanked": ({"a": [*A[:7], "", *A[8:]]}, 1),
    "row changed, with as many bytes and tokens": ({"a": [*A[:7], A[7].replace("n7", "n8"), *A[8:]]}, 1),
    "row removed from a file that grew": ({"a": A[:7] + A[8:] + C}, 1),
    "file removed": ({"b": None}, 20),
}


@pytest.mark.slow
@pytest.mark.parametrize("how", WAYS)
@pytest.mark.parametrize("loss", LOSSES)
def test_a_document_that_its_origin_lost_is_a_finding(corpus, out, how, loss):
    derive(how, corpus.tokens, out)
    files, count = LOSSES[loss]
    corpus.update(**files)
    [finding] = faults(out)
    assert (finding.kind, finding.count) == ("origin_changed", count)
    assert str(corpus.tokens) in finding.cause
    if count == 1:
        row = [row for row in stored_rows(out) if row["shard"] == finding.shard][finding.document]
        assert 7 in row["row"] if how == "pack" else row["row"] == 7
        assert finding.cause.endswith(", row 7")


@pytest.mark.slow
@pytest.mark.parametrize("how", WAYS)
def test_an_origin_that_has_only_grown_or_moved_is_fine(corpus, out, tmp_path, how):
    derive(how, corpus.tokens, out)
    os.utime(corpus.folder / "a.jsonl", (5, 5))
    for files in {}, {"c": C}, {"a": [*A, "appended"]}, {"b": ["first", *B[::-1]]}, {"b": None, "renamed": B}:
        corpus.update(**files)
        assert shardsmith.verify(out).notes == []
    corpus.tokens.rename(tmp_path / "elsewhere")
    [note] = shardsmith.verify(out).notes
    assert f"{corpus.tokens} cannot be reached" in note


@pytest.mark.parametrize("how", WAYS)
def test_no_shard_is_read_while_the_origin_has_its_files(corpus, out, monkeypatch, how):
    derive(how, corpus.tokens, out)
    monkeypatch.setattr(lost_documents, "ShardReader", lambda *_: pytest.fail("a shard was read"))
    assert shardsmith.verify(out).ok
    os.utime(corpus.folder / "a.jsonl", (5, 5))
    if how != "migrate":
        corpus.update()
        assert shardsmith.verify(out).ok
    else:
        write_lines(corpus.folder / "c.jsonl", C)
        shardsmith.run(corpus.folder, out, out)
        assert shardsmith.verify(out).ok


def test_a_new_file_in_the_origin_is_seen_from_the_manifests(corpus, out, monkeypatch):
    derive("pack", corpus.tokens, out)
    corpus.update(c=C)
    monkeypatch.setattr(lost_documents, "ShardReader", lambda *_: pytest.fail("a shard was read"))
    assert shardsmith.verify(out).notes == []


def test_one_of_two_equal_documents_that_was_removed_is_a_finding(corpus, out):
    corpus.update(a=[*A, A[0]])
    derive("pack", corpus.tokens, out)
    corpus.update(a=A)
    assert [finding.count for finding in faults(out)] == [1]


def test_a_loss_is_found_through_a_chain_of_outputs(corpus, out, tmp_path):
    converted = derive("repair", corpus.tokens, tmp_path / "converted")
    derive("pack", converted, out)
    corpus.update(a=A[1:])
    done = cli("verify", out)
    assert done.returncode == 1
    assert f"the documents of {converted}, of which 1 document(s) have since been removed" in " ".join(
        done.stderr.split()
    )


@pytest.mark.parametrize("given", ["tokens", "tokens/shards", "tokens/shards/*.parquet", "."])
def test_a_repair_finds_its_origin_however_it_was_named(golden, tmp_path, out, given):
    corpus = Corpus(tmp_path / "made", golden / "tokenizers/tiny", max_length=32)
    corpus.folder = corpus.folder.rename(tmp_path / "corpus")
    shardsmith.repair(f"{tmp_path}/made/{given}".removesuffix("/."), out, corpus.tokens)
    corpus.update(a=["first", *A])
    assert shardsmith.verify(out).ok
    corpus.update(a=A[1:])
    assert [finding.kind for finding in faults(out)] == ["origin_changed"]


def test_a_migrated_output_may_be_newer_than_its_origin(corpus, out):
    derive("migrate", corpus.tokens, out)
    corpus.update(c=C)
    write_lines(corpus.folder / "a.jsonl", [*A, "only in the new output"])
    shardsmith.run(corpus.folder, out, out)
    assert shardsmith.verify(out).notes == []


def test_the_stored_packs_are_compared_with_their_origins(golden):
    outputs, tiny = golden / "outputs", golden / "tokenizers/tiny"
    derived = [outputs / name for name in ("packed", "converted", "migrated")]
    for output in derived:
        point_at_copy(output, golden)
    source = golden / "inputs/text/a.jsonl"
    source.write_text(source.read_text() + '{"id": "a6", "text": "More."}\n')
    shardsmith.run(source.parent, outputs / "parquet", tiny, prune=True)
    assert [shardsmith.verify(output).ok for output in derived] == [True, True, True]
    source.write_text(source.read_text().replace("Rain", "Snow"))
    shardsmith.run(source.parent, outputs / "parquet", tiny)
    assert [[(each.kind, each.count) for each in faults(output)] for output in derived] == [[("origin_changed", 1)]] * 3
    talk = golden / "inputs/chat/talk.jsonl"
    talk.write_text(talk.read_text().splitlines()[0])
    shardsmith.run(talk.parent, outputs / "chat", tiny, prune=True)
    causes = [finding.cause.rpartition("such as ")[2] for finding in faults(outputs / "packed")]
    assert causes == ["a.jsonl, row 1", "talk.jsonl, row 1"]


def test_a_damaged_origin_is_a_note(corpus, out):
    derive("pack", corpus.tokens, out)
    corpus.update(a=A + C)
    shard_paths(corpus.tokens)[0].unlink()
    [note] = shardsmith.verify(out).notes
    assert "cannot be compared" in note


def test_an_origin_on_s3_is_opened_with_the_storage_options(s3, golden, tmp_path, out):
    tokens, options = f"s3://{s3.bucket()}/tokens", {"endpoint_url": s3.endpoint}
    source = write_lines(tmp_path / "a.jsonl", A)
    shardsmith.run(source, tokens, golden / "tokenizers/tiny", output_storage_options=options)
    shardsmith.pack(tokens, out, input_storage_options=options)
    write_lines(source, A[2:])
    shardsmith.run(source, tokens, golden / "tokenizers/tiny", output_storage_options=options)
    assert [finding.count for finding in faults(out, input_storage_options=options)] == [2]


def refused(inputs, out):
    with pytest.raises(shardsmith.ConfigError, match="allow_duplicates=True") as caught:
        shardsmith.pack(inputs, out)
    assert not out.exists()
    return str(caught.value)


def copied(corpus, other):
    shutil.copytree(corpus.tokens, other)


def converted(corpus, other):
    shardsmith.repair(corpus.tokens, other, corpus.tokens, format="megatron")


def converted_twice(corpus, other):
    between = other.with_name("between")
    shardsmith.repair(corpus.tokens, between, corpus.tokens, format="datatrove")
    shardsmith.repair(between, other, between, format="olmo")
    shutil.rmtree(between)


def migrated(corpus, other):
    shardsmith.migrate(corpus.tokens, other, corpus.tokens, pad="</s>")


def run_again_with_other_settings(corpus, other):
    shardsmith.run(corpus.folder, other, corpus.tokens, pad_to=48)


def run_on_a_renamed_and_compressed_file(corpus, other):
    folder = write_lines(other.with_name("more") / "c.jsonl", C).parent
    (folder / "other.jsonl.gz").write_bytes(gzip.compress((corpus.folder / "b.jsonl").read_bytes()))
    shardsmith.run(folder, other, corpus.tokens)


def run_after_the_file_was_edited(corpus, other):
    shardsmith.run(write_lines(corpus.folder / "a.jsonl", A[3:] + C), other, corpus.tokens)


def converted_before_the_files_grew(corpus, other):
    converted(corpus, other)
    corpus.update(a=A + C, b=[*B, "more"])


@pytest.mark.parametrize(
    "make",
    [
        copied,
        converted,
        converted_twice,
        migrated,
        run_again_with_other_settings,
        run_on_a_renamed_and_compressed_file,
        run_after_the_file_was_edited,
        converted_before_the_files_grew,
    ],
)
@pytest.mark.parametrize("options", [{}, {"max_length": 32}])
def test_inputs_that_hold_the_same_documents_are_refused(golden, tmp_path, out, make, options):
    corpus, other = Corpus(tmp_path, golden / "tokenizers/tiny", **options), tmp_path / "other"
    make(corpus, other)
    assert refused([corpus.tokens, other], out).startswith(f"{corpus.tokens} and {other} hold the same documents")
    assert refused([other, corpus.tokens], out).startswith(f"{other} and {corpus.tokens} hold the same documents")


@pytest.mark.slow
def test_the_option_packs_duplicates(golden, out):
    inputs = [golden / "outputs/parquet", golden / "outputs/converted"]
    done = cli("pack", *inputs, "-o", out)
    assert (done.returncode, "--allow-duplicates" in done.stderr, out.exists()) == (2, True, False)
    assert cli("pack", *inputs, inputs[0], "-o", out, "--allow-duplicates").returncode == 0
    assert list(Counter(tuple(piece["input_ids"]) for piece in pieces(out)).values()) == [3] * 8
    assert shardsmith.verify(out).ok


def test_converted_conversations_are_duplicates_too(golden, tmp_path, out):
    shardsmith.repair(golden / "outputs/chat", tmp_path / "other", golden / "tokenizers/tiny", format="datatrove")
    assert "talk.jsonl" in refused([golden / "outputs/parquet", golden / "outputs/chat", tmp_path / "other"], out)


def test_corpora_that_only_look_alike_are_packed(tmp_path, out):
    """Their files have equal names, sizes, counts and endings, and share a first document and a file of one."""
    ending = prose(12, seed=4, longest=1000)
    for name, word in ("one", "cat"), ("two", "dog"):
        write_lines(tmp_path / name / "part.jsonl", ["Terms of use", *(f"{word} {n}" for n in range(40)), *ending])
        write_lines(tmp_path / name / "first.jsonl", ["A licence"])
        write_lines(tmp_path / name / "second.jsonl", ["Another licence"])
        shardsmith.run(tmp_path / name, tmp_path / f"{name}-tokens", GPT2)
    inputs = [tmp_path / "one-tokens", tmp_path / "two-tokens"]
    traits = [[(each["tail"], each["tokens"]) for each in manifest(output)["inputs"]] for output in inputs]
    assert traits[0] == traits[1]
    assert shardsmith.pack(inputs, out).kept == 110


def test_a_corpus_of_one_document_files_is_not_packed_twice(golden, tmp_path, out):
    for number, text in enumerate(C):
        write_lines(tmp_path / f"in/{number}.jsonl", [text])
    for name in "parquet", "olmo":
        shardsmith.run(tmp_path / "in", tmp_path / name, golden / "tokenizers/tiny", format=name)
    shardsmith.repair(tmp_path / "olmo", tmp_path / "converted", golden / "tokenizers/tiny")
    assert "same documents" in refused([tmp_path / "parquet", tmp_path / "olmo"], out)
    assert "same documents" in refused([tmp_path / "parquet", tmp_path / "converted"], out)


def test_damage_that_the_comparison_meets_is_named(golden, out):
    inputs = [golden / "outputs/parquet", golden / "outputs/megatron"]
    shard = shard_paths(inputs[0])[0]
    shard.write_bytes(shard.read_bytes()[::-1])
    with pytest.raises(shardsmith.DataError, match=f"Cannot pack {shard}: .* checksum"):
        shardsmith.pack(inputs, out)
    assert contents(out) == {}
