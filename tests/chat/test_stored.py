"""Conversations that another tool has tokenized, under `verify` and `repair`; and what `doctor` says of templates."""

import json

import pytest

import shardsmith
from tests.support import LLAMA3, MATERIAL, cli, edited, faults, ids, kinds, rejects, rows, write_megatron, write_rows
from tests.support.chat import CHATML, INST, LLAMA, SMOL, conversations, llama_instruct, talk


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return llama_instruct(tmp_path_factory.mktemp("tokenizers") / "llama")


def labelled(row):
    return [id if trained else -100 for id, trained in zip(row["ids"], row["mask"], strict=True)]


def write_labelled(path, given):
    return write_rows(path, [row["ids"] for row in given], labels=list(map(labelled, given)))


@pytest.fixture
def smol_row(trainers):
    return trainers.apply_chat_template(
        tokenizer=SMOL, conversations=[talk("One two", "three four five", "six", "seven eight")], template=CHATML
    )[0]


@pytest.mark.parametrize("style", ["chatml", "llama", "inst", "llama without a template"])
def test_clean_rows_pass_and_get_no_second_eos(tmp_path, out, trainers, llama, style):
    tokenizer, template = {"chatml": (SMOL, CHATML), "inst": (MATERIAL / "mistral", INST)}.get(style, (llama, LLAMA))
    given = trainers.apply_chat_template(tokenizer=tokenizer, conversations=conversations(60), template=template)
    options = {"chat_template": template} if style == "inst" else {}
    tokenizer = LLAMA3 if "without" in style else tokenizer
    source = write_labelled(tmp_path / "in.parquet", given)
    assert shardsmith.verify(source, tokenizer, deep=True, **options).conversations == 60
    result = shardsmith.repair(source, out, tokenizer, **options)
    assert (result.repairs, ids(out)) == ({}, [row["ids"] for row in given])
    assert shardsmith.verify(out).ok
    if style in ("chatml", "llama"):
        assert shardsmith.verify(write_megatron(tmp_path / "a", ids(out), "<i4"), tokenizer).conversations == 60


def test_a_second_eos_and_padding_go_and_a_masked_end_of_turn_is_trained(tmp_path, out, smol_row):
    labels = labelled(smol_row)
    by_id = [-100 if label == 2 else label for label in labels]
    source = write_rows(
        tmp_path / "in.parquet", [smol_row["ids"] + [2] * 3, smol_row["ids"]], labels=[labels + [-100] * 3, by_id]
    )
    assert kinds(source, SMOL) == ["double_eos", "eos_masked"]
    assert shardsmith.repair(source, out, SMOL).repairs == {"double_eos_collapsed": 1, "eos_unmasked": 1}
    assert [(row["input_ids"], row["labels"]) for row in rows(out)] == [(smol_row["ids"], labels)] * 2


def test_llamas_bos_is_made_one_and_its_end_of_turn_trained(tmp_path, out, trainers, llama):
    (row,) = trainers.apply_chat_template(tokenizer=llama, conversations=[talk("a", "b", "c", "d")], template=LLAMA)
    doubled = {"ids": [128000, *row["ids"]], "mask": [0, *row["mask"]]}
    lacking = {"ids": row["ids"][1:], "mask": row["mask"][1:]}
    endless = row | {"mask": [trained and id != 128009 for id, trained in zip(*row.values(), strict=True)]}
    source = write_labelled(tmp_path / "in.parquet", [doubled, lacking, endless])
    assert kinds(source, llama) == ["double_bos", "missing_bos", "eos_masked"]
    shardsmith.repair(source, out, llama)
    assert [(each["input_ids"], each["labels"]) for each in rows(out)] == [(row["ids"], labelled(row))] * 3


def test_masks_from_turn_lengths_that_do_not_add_up_are_rejected(tmp_path, out, smol_row):
    mask = smol_row["mask"]
    start = mask.index(1)
    cases = {
        "right": mask,
        "with the header": [int(any(mask[at : at + 5])) for at in range(len(mask))],
        "with the newline": [int(any(mask[max(at - 1, 0) : at + 1])) for at in range(len(mask))],
        "nothing_trained": [0] * len(mask),
        "unclosed_turn": [*mask[2:], 0, 0],
        "misplaced_mask": [0, *mask[:-1]],
        "misplaced_mask, over the user's turn": [0] * start + [1] * (len(mask) - start),
    }
    source = write_labelled(tmp_path / "in.parquet", [smol_row | {"mask": each} for each in cases.values()])
    shardsmith.repair(source, out, SMOL)
    assert [(row["row"], row["reason"]) for row in rejects(out)] == [
        (number, name.partition(",")[0]) for number, name in enumerate(cases) if "_" in name
    ]
    assert [(each.kind, each.document) for each in faults(source, SMOL)][:2] == [
        ("nothing_trained", 3),
        ("unclosed_turn", 4),
    ]


def test_an_answer_that_was_cut_gets_no_eos(tmp_path, out, smol_row):
    cut = {name: values[:-3] for name, values in smol_row.items()}
    source = write_labelled(tmp_path / "in.parquet", [smol_row, cut])
    assert shardsmith.repair(source, out, SMOL).rejects == {"unclosed_turn": 1}
    shardsmith.repair(source, tmp_path / "kept", SMOL, truncated_at=len(cut["ids"]))
    assert ids(tmp_path / "kept") == [smol_row["ids"], cut["ids"]]


def test_an_answer_that_was_cut_gets_no_eos_when_all_is_trained(tmp_path, out, smol_row):
    source = write_rows(tmp_path / "in.parquet", [smol_row["ids"], smol_row["ids"][:-3]])
    assert shardsmith.repair(source, out, SMOL).rejects == {"unclosed_turn": 1}


def test_trained_spans_must_spell_the_messages_beside_them(tmp_path, out, smol_row):
    messages = [talk("One two", "three four five", "six", answer, "", "") for answer in ("seven eight", "nine eight")]
    source = write_rows(
        tmp_path / "in.parquet", [smol_row["ids"]] * 2, labels=[labelled(smol_row)] * 2, messages=messages
    )
    shardsmith.repair(source, out, SMOL)
    assert [(row["row"], row["reason"]) for row in rejects(out)] == [(1, "text_mismatch")]
    assert shardsmith.verify(source, SMOL, ignore_text=True).ok


def test_a_document_that_quotes_a_header_is_no_conversation(tmp_path, out, oracle):
    (quoting,) = oracle("mistral", ["Prompts look like [INST] hi [/INST] hello"])["ids"]
    source = write_rows(tmp_path / "in.parquet", [quoting])
    assert shardsmith.repair(source, out, MATERIAL / "mistral", chat_template=INST).repairs == {
        "bos_added": 1,
        "eos_appended": 1,
    }


@pytest.mark.slow
def test_doctor_marks_the_trained_tokens():
    sample = shardsmith.doctor(SMOL).sample
    assert [text for text, trained in sample if trained] == ["Hello.<|im_end|>", "4<|im_end|>"]
    assert "⟦4<|im_end|>⟧" in cli("doctor", SMOL).stdout


@pytest.mark.slow
def test_doctor_says_when_generation_does_not_stop_on_the_end_of_a_turn(tmp_path):
    folder = llama_instruct(tmp_path / "llama")
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": 128001}))
    (finding,) = [each for each in shardsmith.doctor(folder).findings if each.severity == "error"]
    assert (finding.kind, finding.fix) == (
        "turn_end_not_a_stop",
        "Add 128009 to eos_token_id in generation_config.json.",
    )
    edited("llama3", folder, "generation_config.json", eos_token_id=[128001, 128009])
    assert shardsmith.doctor(folder).ok
    unclosed = "{% for m in messages %}{{ m.content }}{% endfor %}"
    assert shardsmith.doctor(folder, chat_template=unclosed).findings[0].kind == "template_unusable"
