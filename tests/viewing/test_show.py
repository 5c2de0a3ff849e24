"""`show`: which documents it finds, and what reaches the terminal."""

import json
import os
import pty
import random
import re
import shutil
import subprocess
import unicodedata
from contextlib import suppress

import numpy as np
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import shardsmith
from tests.support import (
    COMMAND,
    GPT2,
    GPT2_EOS,
    cli,
    documents,
    edited,
    framed,
    joined,
    manifest,
    shard_paths,
    write,
    write_rows,
)
from tests.support.chat import SMOL, talk, write_chat

FORMATS = ["parquet", "megatron", "datatrove", "olmo", "llmc"]
HOSTILE = "a\x1b[2Jb\x1b]0;title\x07c\rd\x08e\x9b31mf\u202eg\u2066h\u2028i\x7fj\x00k\nl"
TEXTS = {"a.parquet": documents(60), "deep/b.parquet": documents(30, seed=1)}
TEXTS["a.parquet"][7] = ""


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    folder = tmp_path_factory.mktemp("corpus")
    for name, texts in TEXTS.items():
        write(folder / name, texts, group_rows=10, id=[f"{name[-9]}{row}" for row in range(len(texts))])
    return folder


@pytest.fixture(scope="module")
def kept(oracle):
    """Source, row and ids of each document, in input order."""
    return [
        (name, row, ids)
        for name, texts in TEXTS.items()
        for row, ids in enumerate(framed(oracle, "gpt2", texts, GPT2_EOS))
        if texts[row]
    ]


@pytest.fixture(scope="module")
def made(corpus, tmp_path_factory):
    outputs = {}

    def output(**options):
        if (key := str(options)) not in outputs:
            outputs[key] = tmp_path_factory.mktemp("made") / "out"
            shardsmith.run(corpus, outputs[key], GPT2, shard_bytes=5000, **options)
        return outputs[key]

    return output


def one(output, **options):
    [document] = shardsmith.show(output, **options).documents
    return document


def shown(document, field="ids"):
    return joined(getattr(stretch, field) for stretch in document.stretches)


def places(output, **options):
    return [(document.source, document.row) for document in shardsmith.show(output, **options).documents]


def printed(*arguments, **variables):
    done = cli("show", *arguments, env=os.environ | {"COLUMNS": "120"} | variables)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


@pytest.mark.parametrize("format", FORMATS)
def test_every_format_gives_the_documents_and_leads_from_an_offset_to_its_row(made, kept, format):
    output = made(format=format, max_length=50)
    everything = shardsmith.show(output, count=1000, max_tokens=0).documents
    assert [(each.source, each.row, shown(each)) for each in everything] == kept
    assert ["".join(shown(each, "tokens")) for each in everything] == [
        TEXTS[source][row] + "<|endoftext|>" for source, row, _ in kept
    ]
    assert [each.pieces for each in everything] == [-(-len(ids) // 50) for _, _, ids in kept]
    offset = sum(len(ids) for _, _, ids in kept[:70]) + 3
    document = one(output, offset=offset)
    assert (document.source, document.row, document.id) == ("deep/b.parquet", 11, "b11")
    assert (document.mark.position, document.mark.id) == (3, kept[70][2][3])
    before = sum(shard["tokens"] for shard in manifest(output)["shards"][: document.place])
    assert (document.mark.offset, document.place > 0) == (offset - before, True)


@settings(max_examples=12)
@given(st.data())
def test_any_offset_is_marked_inside_its_context(made, kept, data):
    pad_to = data.draw(st.sampled_from([None, 32]))
    stream = [
        (source, row, ids, position if position < len(ids) else None)
        for source, row, ids in kept
        for position in range(len(ids) + (-len(ids) % pad_to if pad_to else 0))
    ]
    offset, most = data.draw(st.integers(0, len(stream) - 1)), data.draw(st.integers(1, 80))
    source, row, ids, position = stream[offset]
    document = one(made(pad_to=pad_to), offset=offset, max_tokens=most)
    assert (document.source, document.row, document.length, document.mark.position) == (source, row, len(ids), position)
    start = document.stretches[0].position
    assert shown(document) == ids[start : start + most]
    assert len(shown(document)) == min(most, len(ids))
    assert start <= (len(ids) - 1 if position is None else position) < start + most
    assert "\\x" not in "".join(shown(document, "tokens"))


def test_a_shard_goes_by_its_place_its_name_its_path_or_its_prefix(made):
    output = made(format="megatron", max_length=50)
    path = shard_paths(output)[1]
    first = int(path.name.split("-")[1])
    assert places(output, shard="1", count=2) == [("a.parquet", first), ("a.parquet", first + 1)]
    for name in path.name, f"shards/{path.name}", str(path), str(path.with_suffix("")), path.with_suffix(".idx").name:
        assert places(output, shard=name, offset=0) == [("a.parquet", first)]
    last = one(output, shard="0", offset=path.with_name(shard_paths(output)[0].name).stat().st_size // 2 - 1)
    assert (last.row, last.mark.id, last.mark.token) == (first - 1, GPT2_EOS, "<|endoftext|>")


def test_a_row_is_found_without_any_other_shard(made, corpus, kept, out):
    shutil.copytree(made(pad_to=None), out)
    [holder] = [path for path in shard_paths(out) if {"source": "a.parquet", "row": 45} in origins(path)]
    for path in set(shard_paths(out)) - {holder}:
        path.unlink()
    for name in "a.parquet", str(corpus / "a.parquet"):
        assert ("a.parquet", 45, shown(one(out, source=name, row=45, max_tokens=0))) in kept
    with pytest.raises(shardsmith.DataError, match=r"Cannot read .*deep-b"):
        shardsmith.show(out, source="b.parquet", row=0)


def origins(path):
    return pq.read_table(path, columns=["source", "row"]).to_pylist()


def test_documents_by_source_by_id_and_at_random(made):
    output = made(pad_to=None)
    assert places(output, source="b.parquet") == [("deep/b.parquet", row) for row in range(3)]
    assert places(output, source=list(TEXTS), row=29) == [("a.parquet", 29), ("deep/b.parquet", 29)]
    assert places(output, id="b17") == [("deep/b.parquet", 17)]
    assert places(output) == places(output, random=True, seed=0) != places(output, seed=1)
    some = places(output, source="b.parquet", random=True, count=20)
    assert len(set(some)) == 20 and {source for source, _ in some} == {"deep/b.parquet"}
    assert max(row for _, row in some) > 20


def test_a_long_document_shows_both_ends(run_on, out):
    run_on(["a" + " b" * 98])
    assert printed(out, "--max-tokens", 8).splitlines()[2:] == [
        "in.parquet, row 0",
        f"  100 tokens; shard 0, {manifest(out)['shards'][0]['path']}",
        "  sequence 0, offset 0:",
        "    a│ b│ b│ b│ b│ b",
        "  … 92 tokens not shown",
        "  sequence 0, offset 98:",
        "     b│⟨<|endoftext|>⟩",
    ]


@pytest.mark.slow
def test_pieces_and_padding_are_told_from_a_real_eos(run_on, out):
    run_on(["a b c d e"], pad_to=4)
    assert printed(out, "--offset", 7).splitlines()[4:] == [
        "  ▶ offset 7 of the shard is padding after this document, and is not trained",
        "  piece 0, sequence 0, offset 0:",
        "    a│ b│ c│ d",
        "  piece 1, sequence 1, offset 4:",
        "     e│⟨<|endoftext|>⟩│▶⟨padding: 2 × <|endoftext|>⟩◀",
    ]
    text = printed(out, "--offset", 5)
    assert "is token 5 of the document: id 50256, '<|endoftext|>', trained" in text
    assert " e│▶⟨<|endoftext|>⟩◀│⟨padding: 2 × <|endoftext|>⟩" in text


def test_a_shard_of_several_blocks_is_entered_in_the_middle(tmp_path):
    source = write_rows(tmp_path / "in.parquet", [[100 + row] * 600_000 + [GPT2_EOS] for row in range(5)])
    for format in "parquet", "llmc":
        options = {"max_length": 400_000, "shard_bytes": 1 << 30, "input_pad_id": "none", "noncanonical": "keep"}
        shardsmith.repair(source, tmp_path / format, GPT2, format=format, **options)
        assert len(shard_paths(tmp_path / format)) == 1
        document = one(tmp_path / format, offset=3 * 600_001 + 400_000, max_tokens=4)
        assert (document.row, document.length, document.mark.position) == (3, 600_001, 400_000)
        assert [(each.sequence, each.ids) for each in document.stretches] == [(6, [103, 103]), (7, [103, 103])]


@pytest.mark.parametrize(
    "options",
    [
        {"seq_len": 64},
        {"seq_len": 64, "strategy": "concatenate"},
        {"seq_len": 64, "format": "olmo"},
        {"format": "megatron"},
    ],
    ids=str,
)
def test_a_packed_output_leads_back_to_the_original_rows(made, kept, out, options):
    origin = made(pad_to=None)
    shardsmith.pack(origin, out, val_fraction=0.2, shard_tokens=4000, **options)
    everything = shardsmith.show(out, count=1000, max_tokens=0).documents
    assert sorted((each.source, each.row, shown(each)) for each in everything) == kept
    assert {(each.origin, each.split, each.shard.split("/")[1]) for each in everything} == {
        (str(origin), split, split) for split in ("train", "val")
    }
    # Each stored id is shown once, at its own offset, or else is counted as padding.
    stored = [
        joined(pq.read_table(path)["input_ids"].to_pylist())
        if path.suffix == ".parquet"
        else np.fromfile(path, "<u2").tolist()
        for path in shard_paths(out)
    ]
    owners = [[None] * len(ids) for ids in stored]
    for each in everything:
        for stretch in each.stretches:
            end = stretch.offset + len(stretch.ids)
            assert (
                stored[each.place][stretch.offset : end + stretch.padding] == stretch.ids + [GPT2_EOS] * stretch.padding
            )
            positions = [*range(stretch.position, stretch.position + len(stretch.ids)), *[None] * stretch.padding]
            owners[each.place][stretch.offset : end + stretch.padding] = [
                (each.source, each.row, at) for at in positions
            ]
    flat = joined(owners)
    assert None not in flat and len(flat) == len(joined(stored))
    pads = [offset for offset, owner in enumerate(flat) if owner[2] is None]
    assert bool(pads) == ("seq_len" in options)
    for offset in *random.Random(0).sample(range(len(flat)), 2), *pads[:1]:
        document = one(out, offset=offset, max_tokens=10)
        assert (document.source, document.row, document.mark.position) == flat[offset]
    first_held_out = next(place for place, path in enumerate(shard_paths(out)) if path.parent.name == "val")
    assert places(out, shard="val", offset=0) == [owners[first_held_out][0][:2]]


def test_a_packed_output_is_searched_by_row_and_id_and_has_no_rejects(made, kept, tmp_path, out):
    shardsmith.run(write(tmp_path / "a.parquet", ["other"]), tmp_path / "more", GPT2)
    shardsmith.pack([made(pad_to=None), tmp_path / "more"], out, seq_len=64, shard_tokens=2000)
    assert ("a.parquet", 59, shown(one(out, source="a.parquet", row=59, max_tokens=0))) in kept
    assert places(out, id="b17") == [("deep/b.parquet", 17)]
    namesakes = shardsmith.show(out, source="a.parquet", row=0).documents
    assert {each.origin: each.id for each in namesakes} == {str(made(pad_to=None)): "a0", str(tmp_path / "more"): None}
    assert {source for source, _ in places(out, source="b.parquet", random=True, count=9)} == {"deep/b.parquet"}
    with pytest.raises(shardsmith.ConfigError, match=r"is from row 7\. Rejects stay in the outputs that were packed"):
        shardsmith.show(out, source="a.parquet", row=7)
    assert printed(out, "--rejects").startswith("Rejects stay in the outputs that were packed")


@pytest.mark.slow
def test_a_packed_conversation_keeps_its_mask(tmp_path, out):
    write_chat(tmp_path / "in.jsonl", [talk("Hi", "Hello there"), talk("And?", "Nothing")])
    shardsmith.run(tmp_path / "in.jsonl", tmp_path / "chat", SMOL)
    shardsmith.pack(tmp_path / "chat", out, seq_len=256)
    text = printed(out)
    assert sorted(re.findall("⟦(.*?)⟧", text)) == ["Hello│ there│⟨<|im_end|>⟩", "Nothing│⟨<|im_end|>⟩", "trained"]
    assert text.count("⟨padding: ") == 1 and text.count(f"packed from {tmp_path / 'chat'}") == 2


@pytest.mark.slow
@pytest.mark.parametrize("format", ["parquet", "datatrove"])
def test_the_loss_mask_shows_with_and_without_colour(tmp_path, out, format):
    write_chat(tmp_path / "in.jsonl", [[{"role": "system", "content": "Be"}, *talk("Hi", "Hello there")]])
    shardsmith.run(tmp_path / "in.jsonl", out, SMOL, format=format)
    document = one(out)
    trained = [token for token, flag in zip(shown(document, "tokens"), shown(document, "trained"), strict=True) if flag]
    assert trained == ["Hello", " there", "<|im_end|>"]
    assert re.findall("⟦(.*?)⟧", printed(out)) == ["trained", "Hello│ there│⟨<|im_end|>⟩"]
    styles = {
        text: style for style, text in re.findall("\x1b\\[([\\d;]+)m(.*?)\x1b\\[0m", printed(out, "--color", "always"))
    }
    assert len({styles[text] for text in ("Hi", "Hello", " there", "<|im_start|>", "<|im_end|>")}) == 5


@pytest.mark.slow
@pytest.mark.parametrize(
    ("tokenizer", "text", "line"),
    [
        ("gpt2", "日本 <|endoftext|>", "◌│日│◌│本│ <│|│end│of│text│|│>│⟨<|endoftext|>⟩"),
        ("tiktoken:cl100k_base", "Hello 😀", "Hello│ 😀│⟨<|endoftext|>⟩"),
        ("mistral", "Hello 🦜", "⟨<s>⟩│ Hello│ │◌│◌│◌│🦜│⟨</s>⟩"),
        ("t5", "Hello world and 日", " Hello│ world│ and│ │⟨<unk>⟩│⟨</s>⟩"),
        ("bert", "Tokenizing works", "⟨[CLS]⟩│token│##izing│works│⟨[SEP]⟩"),
    ],
)
def test_each_kind_of_tokenizer_is_spelled(run_on, out, tokenizer, text, line):
    run_on([text], tokenizer)
    assert printed(out).splitlines()[-1] == f"    {line}"


def test_bytes_that_make_no_character_are_escaped(tmp_path, out):
    # 33768 is the first two bytes of 日, and 98 its third.
    shardsmith.repair(write_rows(tmp_path / "in.parquet", [[98, 64, 33768, GPT2_EOS]]), out, GPT2)
    assert shown(one(out), "tokens") == ["\\xa5", "a", "\\xe6\\x97", "<|endoftext|>"]


def test_an_id_outside_the_vocabulary_is_named(run_on, out):
    run_on(["a b"], format="megatron")
    with shard_paths(out)[0].open("r+b") as file:
        file.write(b"\xff\xff")
    assert shown(one(out), "tokens") == ["<no token has the id 65535>", " b", "<|endoftext|>"]


def unseen(text):
    return {char for char in text if unicodedata.category(char) in ("Cc", "Cf", "Zl", "Zp")} - {"\n"}


@pytest.mark.slow
def test_no_control_character_reaches_the_terminal(tmp_path, out):
    name = HOSTILE.replace("\x00", "")
    write(tmp_path / f"in/{name}.parquet", [HOSTILE + "│⟦▶", HOSTILE * 99], id=[HOSTILE, HOSTILE + "2"])
    shardsmith.run(tmp_path / "in", output := out / name, GPT2, max_document_bytes=500)
    for arguments in ["--offset", 1], ["--rejects"], ["--json"], ["--rejects", "--json"]:
        assert not unseen(text := printed(output, *arguments))
        assert "\\u202e" in text and not re.search("^l", text, re.MULTILINE)
        assert not unseen(re.sub("\x1b\\[[\\d;]+m", "", printed(output, *arguments, "--color", "always")))
    assert "\\u2502" in (text := printed(output)) and "⟦" not in text and "▶" not in text
    assert not unseen(cli("show", output, "--source", "x\x1b[2J").stderr)
    assert printed(output, PYTHONIOENCODING="ascii").isascii()
    assert json.loads(printed(output, "--json"))["documents"][0]["id"] == HOSTILE


@pytest.mark.slow
@settings(max_examples=3)
@given(st.lists(st.text(min_size=1).filter(str.strip), min_size=20, max_size=20))
def test_any_text_comes_back_from_its_tokens_and_prints_inert(tmp_path_factory, texts):
    folder = tmp_path_factory.mktemp("any")
    shardsmith.run(write(folder / "in.parquet", texts, id=texts), folder / "out", GPT2, max_length=3)
    found = shardsmith.show(folder / "out", count=20, max_tokens=0).documents
    assert ["".join(stretch.text for stretch in each.stretches) for each in found] == [
        f"{text}<|endoftext|>" for text in texts
    ]
    assert not unseen(printed(folder / "out", "--count", 20))


@pytest.mark.slow
@pytest.mark.parametrize(("variables", "has_colour"), [({}, True), ({"NO_COLOR": "1"}, False)])
def test_a_terminal_gets_colour_unless_it_is_declined(made, variables, has_colour):
    reading, writing = pty.openpty()
    environment = os.environ | {"TERM": "xterm", "NO_COLOR": ""} | variables
    seen = b""
    with subprocess.Popen([*COMMAND, "show", made(pad_to=None)], stdout=writing, env=environment) as process:
        os.close(writing)
        with suppress(OSError):
            while data := os.read(reading, 1 << 16):
                seen += data
    os.close(reading)
    assert (process.returncode, b"\x1b[" in seen, "│".encode() in seen) == (0, has_colour, not has_colour)


def test_a_closed_pipe_is_no_error(made):
    command = [*COMMAND, "show", made(pad_to=None), "--count", "99", "--color", "always"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert process.stdout.readline().startswith(b"Key: ")
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 0)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"offset": 0, "row": 0}, "`offset` and `row` choose different things"),
        ({"id": "a1", "random": True}, "`id` and random=True"),
        ({"rejects": True, "shard": "0"}, "rejects=True and `shard`"),
        ({"offset": 10**9}, r"past the end of the output, which has [\d,]+ tokens\. Give an offset from 0 to"),
        ({"shard": "99"}, "no shard '99'. Give a place from 0 to"),
        ({"shard": "val"}, "no shard 'val'"),
        ({"source": "a.parqet"}, "no source 'a.parqet'. Did you mean 'a.parquet'"),
        ({"row": 3}, "2 sources, so `row` needs a `source`"),
        ({"source": "a.parquet", "row": 60}, "no row 60 in 'a.parquet', which has 60 rows"),
        ({"id": "c1"}, "No document of the output has the id 'c1'"),
        ({"id": "\udcff"}, "not UTF-8|not valid"),
        ({"shard": "0", "source": "b.parquet"}, "No document of that shard is from 'deep/b.parquet'"),
        ({"reason": "emty"}, "No row was rejected as 'emty'. Did you mean 'empty'"),
        ({"rejects": True, "row": 8}, "No reject has that `row`"),
    ],
)
def test_a_selector_that_conflicts_or_matches_nothing_is_refused(made, options, words):
    with pytest.raises(shardsmith.ConfigError, match=words):
        shardsmith.show(made(pad_to=None), **options)


def test_the_end_of_a_shard_counts_its_padding(run_on, out):
    run_on(["a b c d e"], pad_to=4)
    done = cli("show", out, "--shard", 0, "--offset", 8)
    assert (done.returncode, done.stdout) == (2, "")
    assert "past the end of --shard 0, which has 8 tokens, counting padding. Give an offset from 0 to 7." in done.stderr


def test_a_damaged_output_gets_a_clear_error(run_on, out):
    run_on(["a b"])
    edited("gpt2", out / "tokenizer", edit=lambda spec: spec["model"]["merges"].pop())
    with pytest.raises(shardsmith.DataError, match="is not the tokenizer of the recipe"):
        shardsmith.show(out)
    shutil.rmtree(out / "tokenizer")
    with pytest.raises(shardsmith.DataError, match="holds no tokenizer that loads"):
        shardsmith.show(out)
    shard_paths(out)[0].write_bytes(b"PAR1")
    with pytest.raises(shardsmith.DataError, match=f"{shard_paths(out)[0].name} is damaged"):
        shardsmith.show(out)


def test_a_shard_whose_content_makes_no_sense_is_named(run_on, out):
    run_on(["a b"], format="megatron")
    [side] = out.glob("shards/*.provenance.parquet")
    side.write_bytes(side.read_bytes().replace(b"in.parquet", b"\xffn.parquet"))
    with pytest.raises(shardsmith.DataError, match=f"{side.name} does not have the checksum"):
        shardsmith.show(out)


def test_a_row_that_was_rejected_says_why(made):
    for options in {"source": "a.parquet", "row": 7}, {"id": "a7"}, {"id": "a7", "rejects": True}:
        result = shardsmith.show(made(pad_to=None), **options)
        [reason] = result.rejects
        assert (result.documents, reason.name, [each.row for each in reason.examples]) == ([], "empty", [7])


def counts(output, **options):
    return {reason.name: reason.count for reason in shardsmith.show(output, rejects=True, **options).rejects}


def test_rejects_are_listed_by_reason(tmp_path, out):
    write(tmp_path / "in/a.parquet", ["kept", "x" * 30, "", None], id=list("abcd"))
    write(tmp_path / "in/b.parquet", ["", "", "kept"])
    shardsmith.run(tmp_path / "in", out, GPT2, max_document_bytes=20)
    lines = printed(out, "--rejects").splitlines()
    assert [line.partition(":")[0] for line in lines] == [
        *["empty", "  a.parquet, row 2, id c", "  a.parquet, row 3, id d", "  b.parquet, row 0"],
        *["  … 1 more; --count shows them", "", "too_large", "  a.parquet, row 1, id b", "    " + "x" * 30],
    ]
    assert (lines[0], lines[6]) == ("empty: 4 rows", "too_large: 1 row")
    assert counts(out, reason="too_large") == {"too_large": 1}
    assert counts(out, source="b.parquet") == {"empty": 2}
    assert counts(out, row=1) == {"too_large": 1, "empty": 1}


def test_rejects_of_a_failed_run_are_listed_as_its_inputs_were_last_read(tmp_path, out):
    def fail(name, bad):
        write(tmp_path / "in" / name, ["kept", *["x" * 30] * bad])
        with pytest.raises(shardsmith.DataError, match="Too many rejects"):
            shardsmith.run(tmp_path / "in", out, GPT2, max_document_bytes=20, max_reject_rows=1)

    fail("a.parquet", 5)
    assert printed(out, "--rejects").startswith("The last run did not complete the output.")
    done = cli("show", out)
    assert done.returncode == 1 and "show --rejects" in done.stderr
    fail("a.parquet", 3)
    assert counts(out) == {"too_large": 3}
    shardsmith.run(tmp_path / "in", out, GPT2, max_document_bytes=20)
    assert not shardsmith.show(out, rejects=True).notes
    # The manifest of the last complete run is still there.
    fail("b.parquet", 4)
    assert counts(out) == {"too_large": 7}
    assert shardsmith.show(out, rejects=True).notes
    assert places(out) == [("a.parquet", 0)]


@pytest.mark.parametrize("format", ["parquet", "olmo"])
def test_s3_shows_what_a_local_folder_does(s3, made, format):
    local, remote = made(format=format, max_length=50), f"s3://{s3.bucket()}/out"
    s3.fs.put(str(local), remote, recursive=True)
    for options in {"offset": 5000}, {"id": "b17"}, {"rejects": True}:
        there = shardsmith.show(remote, input_storage_options={"endpoint_url": s3.endpoint}, **options)
        here = shardsmith.show(local, **options)
        assert (there.documents or there.rejects) == (here.documents or here.rejects) != []
