"""What `verify` finds, in our outputs and in anyone's shards, and that its remedies work."""

import itertools
import json
import random
import shlex
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xxhash

import shardsmith
from tests.support import (
    GPT2,
    GPT2_EOS,
    LLAMA3,
    LLAMA3_BOS,
    LLAMA3_EOS,
    LLAMA3_PAD,
    MATERIAL,
    cli,
    contents,
    documents,
    edited,
    faults,
    framed,
    joined,
    kinds,
    manifest,
    prose,
    shard_paths,
    write,
    write_datatrove,
    write_flat,
    write_megatron,
    write_rows,
)

E = GPT2_EOS
B3, E3, P3 = LLAMA3_BOS, LLAMA3_EOS, LLAMA3_PAD
TEXTS = prose(60)


@pytest.fixture
def clean(oracle):
    return framed(oracle, "gpt2", TEXTS, E)


@pytest.fixture
def ours(tmp_path, out):
    """Three shards and a reject."""

    def make(**options):
        for number in range(3):
            write(tmp_path / f"in/{number}.parquet", [*TEXTS[number::3], None])
        shardsmith.run(tmp_path / "in", out, GPT2, shard_bytes=7000, **options)
        return shard_paths(out)

    return make


def edit_manifest(output, edit):
    content = manifest(output)
    edit(content)
    (output / "manifest.json").write_text(json.dumps(content))


def vouch_for(output, path):
    """Make the manifest agree with a changed file, as a faulty writer's would."""
    stored = {"bytes": path.stat().st_size, "checksum": f"xxh3-128:{xxhash.xxh3_128_hexdigest(path.read_bytes())}"}
    edit_manifest(output, lambda m: next(s for s in m["shards"] if s["path"].endswith(path.name)).update(stored))


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"pad_to": 16}, {"format": "llmc"}, {"bos": True}, {"pad": "!", "pad_to": 9}])
def test_our_output_passes_wherever_it_is_and_nothing_is_written(ours, out, tmp_path, options):
    ours(**options)
    moved = shutil.move(out, tmp_path / "moved")
    before = contents(tmp_path)
    done = cli("verify", moved, "--json")
    report = json.loads(done.stdout)
    assert (done.returncode, report["ok"], report["documents"], report["findings"]) == (0, True, 60, [])
    assert report["tokens"] == manifest(moved)["counts"]["tokens"]
    assert done.stderr.splitlines()[1].startswith("Passed: ")
    assert shardsmith.verify(moved, GPT2).notes == []
    assert contents(tmp_path) == before


@pytest.mark.slow
@pytest.mark.parametrize("name", ["parquet", "megatron", "datatrove", "olmo", "llmc"])
def test_a_flipped_bit_in_any_file_is_named(ours, out, name):
    ours(format=name)
    stem = manifest(out)["shards"][1]["path"].partition(".")[0]
    for path in *out.glob(f"{stem}.*"), next(out.glob("rejects/*")):
        whole = path.read_bytes()
        for at in 0, len(whole) // 2, len(whole) - 1:
            path.write_bytes(whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :])
            (finding,) = faults(out)
            assert finding.kind == "checksum_mismatch"
            assert path.name in finding.cause
        path.write_bytes(whole)


@pytest.mark.slow
def test_missing_cut_and_stray_shards_are_named_and_a_rerun_mends_them(ours, out):
    first, second, third = ours(format="megatron")
    first.with_suffix(".idx").unlink()
    second.write_bytes(second.read_bytes()[:-2])
    shutil.copy(third, out / "shards/copy.bin")
    done = cli("verify", out)
    assert done.returncode == 1
    for words in (
        f"{first.stem}.idx: the manifest lists it",
        f"{second.name}: it has",
        "copy.bin: the manifest does not",
    ):
        assert words in done.stderr
    (out / "shards/copy.bin").unlink()
    ours(format="megatron")
    assert shardsmith.verify(out).ok


def test_an_output_without_a_sound_manifest_or_tokenizer_fails(ours, out):
    ours()
    edited("gpt2", out / "tokenizer", normalizer={"type": "Lowercase"})
    assert kinds(out) == ["bad_tokenizer"]
    shutil.rmtree(out / "tokenizer")
    assert kinds(out) == ["bad_tokenizer"]
    (out / "shardsmith.json").rename(out / "claim")
    assert kinds(out, GPT2) == ["bad_manifest"]
    (out / "claim").rename(out / "shardsmith.json")
    (out / "manifest.json").write_text('{"format_version": 1')
    assert kinds(out) == ["bad_manifest"]
    (out / "manifest.json").unlink()
    assert kinds(out) == ["incomplete"]


@pytest.mark.parametrize(
    "edit",
    [
        lambda m: m["counts"].update(tokens=1),
        lambda m: m["counts"].update(rejected=0, rows=60),
        lambda m: [m["shards"][at].update(tokens=m["shards"][at]["tokens"] + by) for at, by in ((0, 1), (1, -1))],
        lambda m: m["shards"].append(m["shards"][0]),
    ],
)
def test_counts_are_checked_against_the_shards(ours, out, edit):
    ours()
    edit_manifest(out, edit)
    assert set(kinds(out)) == {"wrong_count"}


@pytest.mark.parametrize(
    ("column", "at", "value", "kind"),
    [
        ("input_ids", 1, E, "special_token_inside"),
        ("input_ids", 1, E + 1, "id_out_of_range"),
        ("input_ids", -1, 0, "wrong_padding"),
        ("attention_mask", -1, 1, "invalid_mask"),
    ],
)
def test_the_rules_are_checked_on_the_stored_ids(ours, out, column, at, value, kind):
    path = ours(pad_to=256)[2]
    table = pq.read_table(path)
    stored = table.to_pylist()
    stored[4][column][at] = value
    pq.write_table(pa.Table.from_pylist(stored, table.schema), path)
    vouch_for(out, path)
    found = {finding.kind: finding for finding in faults(out)}
    assert found[kind].shard == f"shards/{path.name}"
    assert {finding.document for finding in found.values()} == {4}


@pytest.mark.parametrize(
    "edit",
    [
        lambda m: m["shards"][0].update(checksum=""),
        lambda m: m["recipe"].update(format="other"),
        lambda m: m["recipe"].update(shard_bytes=0),
        lambda m: m["recipe"].update(tokenizer={}),
        lambda m: m["special_tokens"]["eos"].update(text=""),
        lambda m: m["special_tokens"]["pad"].update(id=1 << 40),
    ],
)
def test_an_edited_manifest_fails(ours, out, edit):
    ours()
    edit_manifest(out, edit)
    assert kinds(out) in (["bad_manifest"], ["checksum_mismatch"])


def test_another_tools_manifest_is_not_ours(tmp_path, clean):
    write_megatron(tmp_path / "a", clean)
    (tmp_path / "manifest.json").write_text('{"format_version": 2}')
    assert shardsmith.verify(tmp_path, GPT2).ignored_files == ["manifest.json"]


def test_windows_that_join_documents_or_double_their_eos_get_a_note(tmp_path, clean):
    for stream, note in (
        (joined(ids[:-1] for ids in clean), "No row holds an EOS"),
        (joined([*ids, E] for ids in clean), "two EOS"),
    ):
        windows = [stream[start : start + 128] for start in range(0, len(stream) - 128, 128)]
        path = write_rows(tmp_path / "a", [ids for ids in windows if E not in (ids[0], ids[-1])])
        assert "wrong_tokenizer" not in kinds(path, GPT2)
        assert note in " ".join(shardsmith.verify(path, GPT2, windows=True).notes)


def test_rows_that_are_all_rejected_get_no_note_on_their_eos(tmp_path, clean):
    path = tmp_path / "shifted.parquet"
    pq.write_table(pa.table({"input_ids": clean, "labels": [[*ids[1:], -100] for ids in clean]}), path)
    with pytest.raises(shardsmith.DataError) as failure:
        shardsmith.verify(path, GPT2)
    assert failure.value.result.notes == []


def test_foreign_shards_need_a_tokenizer(tmp_path, clean):
    done = cli("verify", write_megatron(tmp_path / "a", clean))
    assert (done.returncode, "with -t" in done.stderr) == (2, True)


def test_each_fault_names_its_document_and_the_printed_command_mends_it(tmp_path, clean):
    clean[7] = clean[7][:-1]
    clean[9] = clean[9][:-1]
    clean[20] = [*clean[20], E]
    clean[31][2] = 60_000
    write_megatron(tmp_path / "my data/a", clean[:30])
    write_megatron(tmp_path / "my data/b", clean[30:])
    found = faults(tmp_path / "my data", GPT2)
    assert [(each.kind, each.shard, each.document, each.count) for each in found] == [
        ("missing_eos", "a.bin", 7, 2),
        ("double_eos", "a.bin", 20, 1),
        ("id_out_of_range", "b.bin", 1, 1),
    ]
    assert cli(*shlex.split(found[0].remedy)[1:], cwd=tmp_path).returncode == 0
    report = shardsmith.verify(tmp_path / "NEW_OUTPUT")
    assert (report.documents, report.formats) == (59, ["megatron"])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ids", "columns", "expected"),
    [
        ([B3, 5, E3, P3], {"attention_mask": [1, 1, 1, 0], "labels": [B3, 5, E3, -100]}, []),
        ([E3, B3, 5, E3], {"attention_mask": [0, 1, 1, 1]}, []),
        ([B3, 5, E3, P3], {}, ["padding_unmasked"]),
        ([B3, 5, E3, P3], {"attention_mask": [1, 1, 1, 1]}, ["padding_unmasked"]),
        ([B3, 5, E3, 0], {"attention_mask": [1, 1, 1, 0]}, ["wrong_pad_token"]),
        ([B3, 5, E3, P3], {"attention_mask": [1, 1, 1, 0], "labels": [B3, 5, E3, P3]}, ["padding_trained"]),
        ([B3, 5, E3, E3], {"attention_mask": [1, 1, 1, 0], "labels": [B3, 5, -100, -100]}, ["eos_masked"]),
        ([B3, 5, E3], {"labels": [-100] * 3}, ["nothing_trained"]),
        ([B3, B3, 5, E3], {}, ["double_bos"]),
        ([B3, 5, E3], {"text": "other"}, ["text_mismatch"]),
    ],
)
def test_padding_and_labels(tmp_path, ids, columns, expected):
    path = write_rows(tmp_path / "a.parquet", [ids], **{name: [value] for name, value in columns.items()})
    assert (kinds(path, LLAMA3) if expected else shardsmith.verify(path, LLAMA3).findings) == expected


def test_unmasked_padding_with_an_ordinary_id(tmp_path, clean):
    path = write_rows(tmp_path / "a.parquet", [(ids + [0] * 200)[:200] for ids in clean])
    assert "--input-pad-id 0" in faults(path, GPT2)[0].remedy
    assert kinds(path, GPT2, input_pad_id=0) == ["padding_unmasked"]


@pytest.mark.parametrize(("name", "eos", "bos"), [("llama3", E3, B3), ("gpt2", E, E), ("smollm-instruct", 2, 1)])
def test_bos_missing_in_one_shard_of_three(tmp_path, oracle, name, eos, bos):
    for part in range(3):
        write_megatron(
            tmp_path / f"p{part}", framed(oracle, name, TEXTS[part::3], eos, None if part == 1 else bos), "<i4"
        )
    assert [(each.kind, each.shard) for each in faults(tmp_path, MATERIAL / name)] == [("missing_bos", "p1.bin")]


def test_shards_that_stand_out(tmp_path, clean, oracle):
    for part in range(3):
        write_datatrove(tmp_path / f"{part}.ds", clean[part:])
    write_datatrove(tmp_path / "3.ds", framed(oracle, "gpt2", ["한국어 문장입니다 " * 9] * 30, E))
    (note,) = shardsmith.verify(tmp_path, GPT2).notes
    assert note.startswith("In bytes per token")
    assert "3.ds" in note
    write_datatrove(tmp_path / "1.ds", clean[1:], "<u4")
    assert [(each.kind, each.shard) for each in faults(tmp_path, GPT2)] == [("mixed_shards", "1.ds")]


def test_a_pile_up_at_one_length_is_pointed_out(tmp_path, clean):
    path = write_rows(tmp_path / "a.parquet", [ids[:32] for ids in clean])
    pile, missing = faults(path, GPT2)
    assert (pile.kind, missing.kind) == ("pile_up", "missing_eos")
    assert "exactly 32 tokens" in pile.cause
    assert shardsmith.verify(path, GPT2, truncated_at=32).notes == []
    write_rows(path, [[*ids[:-1][:31], E] for ids in clean])
    assert "pile-up at one length" in shardsmith.verify(path, GPT2).notes[0]


def test_another_tokenizer_is_caught_though_every_id_is_in_range(tmp_path, oracle):
    for part, name in enumerate(["gpt2", "smollm", "gpt2"]):
        write_megatron(tmp_path / f"p{part}", framed(oracle, name, documents(20, seed=part), E))
    assert [(each.kind, each.shard) for each in faults(tmp_path, GPT2)] == [("wrong_tokenizer", "p1.bin")]


@pytest.mark.parametrize("name", ["gpt2", "neox"])
def test_another_split_rule_is_caught(tmp_path, oracle, name):
    def split_digits(spec):
        rules = [{"type": "Digits", "individual_digits": True}, spec["pre_tokenizer"]]
        spec["pre_tokenizer"] = {"type": "Sequence", "pretokenizers": rules}

    other = edited(name, tmp_path / "other", edit=split_digits)
    path = write_megatron(tmp_path / "a", framed(oracle, other, TEXTS, E if name == "gpt2" else 0))
    assert shardsmith.verify(path, other).ok
    (finding,) = faults(path, MATERIAL / name)
    assert finding.kind == "wrong_tokenizer"
    assert "'1' '9' '8'" in finding.cause


def test_the_sample_is_seeded_and_deep_finds_one_document_in_many(tmp_path, clean, oracle):
    letters = joined(oracle("gpt2", list("spelled out letter by letter, which is wrong"))["ids"])
    lists = clean * 1000
    lists[54_321] = [*letters, E]
    path = write_megatron(tmp_path / "a", lists)
    sampled = [
        shardsmith.verify(path, GPT2, seed=seed, workers=1 + at).reencoded_tokens for at, seed in enumerate([1, 1, 2])
    ]
    assert sampled[0] == sampled[1] != sampled[2]
    assert 400_000 < sampled[0] < 700_000
    assert [(each.document, each.count) for each in faults(path, GPT2, deep=True)] == [(54_321, 1)]


@pytest.mark.parametrize("name", ["gpt2", "llama3", "mistral", "smollm", "neox", "t5", "xlm-r", "bert"])
def test_windows_cut_mid_word_and_lossy_tokenizers_raise_no_alarm(tmp_path, oracle, name):
    texts = documents(400)
    for row in range(0, 400, 100):
        texts[row] += " inter\x04national and a\x04b"
    answer = oracle(name, texts)
    eos = {"gpt2": E, "bert": 102, "xlm-r": 2}.get(name, answer["eos"])
    whole = [[*ids, eos] for ids in answer["ids"]]
    assert shardsmith.verify(write_rows(tmp_path / "a", whole), MATERIAL / name, deep=True, bos=False).ok
    stream, seeded = joined(whole), random.Random(0)
    cuts = [0, *sorted(seeded.sample(range(1, len(stream)), 600)), len(stream)]
    windows = [stream[start:end] for start, end in itertools.pairwise(cuts)]
    assert shardsmith.verify(write_rows(tmp_path / "a", windows), MATERIAL / name, deep=True, windows=True).ok


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({"vocab_size": 128256, "bos_token_id": B3, "eos_token_id": [128009, E3], "pad_token_id": P3}, []),
        ({"vocab_size": 128002}, []),
        ({"vocab_size": 128001}, ["embedding_too_small"]),
        ({"vocab_size": 128256, "bos_token_id": 1, "eos_token_id": 2}, ["model_eos_differs", "model_bos_differs"]),
        ({"vocab_size": 128256, "pad_token_id": E3}, ["model_pad_differs"]),
    ],
)
def test_the_model_config_is_checked_against_the_data(tmp_path, config, expected):
    path = write_rows(tmp_path / "data/a.parquet", [[B3, 5, E3, P3]], attention_mask=[[1, 1, 1, 0]])
    (tmp_path / "config.json").write_text(json.dumps(config))
    options = {"model_config": tmp_path / "config.json"}
    assert (
        kinds(path, LLAMA3, **options) if expected else shardsmith.verify(path, LLAMA3, **options).findings
    ) == expected


def test_a_numpy_header_would_be_trained_on(tmp_path, clean):
    np.save(tmp_path / "a.npy", np.array(joined(clean), np.uint16))
    assert kinds(tmp_path, GPT2) == ["numpy_header"]


def test_a_jobs_config_verifies_its_output(ours, out, tmp_path):
    ours()
    (tmp_path / "job.yaml").write_text(
        f"inputs: {tmp_path / 'in'}\noutput: {out}\ntokenizer: {GPT2}\nshard_bytes: 99\n"
    )
    assert shardsmith.verify(config=tmp_path / "job.yaml").documents == 60


@pytest.mark.ray
def test_ray_finds_what_threads_find(tmp_path, clean):
    write_megatron(tmp_path / "a", [*clean, [5, 6]])
    write_flat(tmp_path / "flat/b.bin", [5, 6, 7])
    reports = [
        json.loads(cli("verify", tmp_path, "-t", GPT2, "--json", "--executor", on).stdout) for on in ("ray", "local")
    ]
    assert reports[0] | {"seconds": 0} == reports[1] | {"seconds": 0}
    assert [each["kind"] for each in reports[0]["findings"]] == ["no_boundaries", "missing_eos"]


def test_text_that_first_appears_on_a_late_line_is_compared(tmp_path):
    lines = ['{"input_ids": [64, 50256]}'] * 150
    lines += ['{"input_ids": [65, 50256], "text": "b"}', '{"input_ids": [5, 50256], "text": "zzz"}']
    (source := tmp_path / "late.jsonl").write_text("\n".join(lines))
    assert [(each.kind, each.document, each.count) for each in faults(source, GPT2)] == [("text_mismatch", 151, 1)]
    assert shardsmith.verify(source, GPT2, ignore_text=True).documents == 152
