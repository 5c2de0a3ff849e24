"""Conversations that are spread over several columns."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import shardsmith
from tests.support import MATERIAL, cli_json, joined, rejects, rows

SMOLLM = MATERIAL / "smollm-instruct"
DEFAULT_SYSTEM = "You are a helpful AI assistant named SmolLM, trained by Hugging Face"


def chatml(user, assistant, system=DEFAULT_SYSTEM):
    return [f"system\n{system}", f"user\n{user}", f"assistant\n{assistant}"]


@pytest.fixture(params=["jsonl", "parquet"])
def save(request, tmp_path):
    def save(records):
        path = tmp_path / f"in.{request.param}"
        if request.param == "jsonl":
            path.write_text("".join(json.dumps(record) + "\n" for record in records))
        else:
            names = dict.fromkeys(name for record in records for name in record)
            pq.write_table(pa.table({name: [record.get(name) for record in records] for name in names}), path)
        return path

    return save


@pytest.fixture
def assert_holds(oracle, out):
    def check(*conversations):
        # Each turn stands between <|im_start|> = 1 and <|im_end|> = 2, and a line break follows it.
        expected = [
            joined([1, *ids, 2, 198] for ids in oracle("smollm-instruct", turns)["ids"]) for turns in conversations
        ]
        assert [row["input_ids"] for row in rows(out)] == expected

    return check


def test_alpaca_is_recognized(save, out, assert_holds):
    records = [
        {"instruction": "Translate.", "input": "chat", "output": "cat", "category": "words"},
        {"instruction": "Greet.", "input": "", "output": "Hi"},
    ]
    assert shardsmith.run(save(records), out, SMOLLM).notes == ["Columns that the output does not have: category"]
    assert_holds(chatml("Translate.\n\nchat", "cat"), chatml("Greet.", "Hi"))


def test_questions_and_answers_are_named_by_options(save, out, assert_holds, tmp_path):
    path = save([{"persona": "Be brief.", "context": "Sums.", "question": "2+2?", "answer": 4}])
    assert "--prompt-column and --completion-column" in cli_json(path, "-o", out, "-t", SMOLLM, code=2)["error"]
    flags = "--prompt-column", "context", "question", "--completion-column", "answer", "--system-column", "persona"
    cli_json(path, "-o", out, "-t", SMOLLM, *flags)
    assert_holds(chatml("Sums.\n\n2+2?", "4", "Be brief."))
    with pytest.raises(shardsmith.ConfigError, match="system_column was 'persona' and is now None"):
        shardsmith.run(path, out, SMOLLM, prompt_column=["context", "question"], completion_column="answer")
    shardsmith.migrate(out, tmp_path / "plain", SMOLLM, chat_template="none")
    assert shardsmith.show(tmp_path / "plain").documents[0].row == 0


def test_a_prompt_column_may_hold_messages(save, out, assert_holds):
    record = {"input": [{"role": "user", "content": "2+2?"}], "output": "4", "system_prompt": "Think."}
    shardsmith.run(save([record]), out, SMOLLM, prompt_column="input", completion_column="output")
    assert_holds(chatml("2+2?", "4", "Think."))


def test_a_system_prompt_column_is_used_wherever_it_first_appears(save, out, assert_holds):
    record = {"conversations": [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Arr"}]}
    shardsmith.run(save([record] * 120 + [record | {"system_prompt": "You are a pirate."}]), out, SMOLLM)
    assert_holds(*[chatml("Hi", "Arr")] * 120, chatml("Hi", "Arr", "You are a pirate."))


def test_a_row_with_an_image_is_rejected(save, out):
    record = {"conversations": [{"from": "human", "value": "<image>\nWhat is it?"}, {"from": "gpt", "value": "Red."}]}
    assert shardsmith.run(save([record | {"image": "coco/1.jpg"}, record]), out, SMOLLM).kept == 1
    assert [(row["row"], row["reason"]) for row in rejects(out)] == [(0, "unsupported_content")]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"prompt_column": "question"}, "needs both"),
        ({"prompt_column": "questoin", "completion_column": "answer"}, "Did you mean 'question'"),
        ({"prompt_column": "question", "completion_column": "answer", "text_column": "answer"}, "Give only one"),
    ],
)
def test_wrong_column_options_are_refused(save, out, options, message):
    with pytest.raises(shardsmith.ConfigError, match=message):
        shardsmith.run(save([{"question": "2+2?", "answer": "4"}]), out, SMOLLM, **options)
