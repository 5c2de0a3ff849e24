"""Content that could vanish unseen, and conversations that open in an unusual way."""

import json

import pytest

import shardsmith
from tests.chat.test_rules import END, HI, Chat, said
from tests.support import edited, ids, rows, write_rows
from tests.support.chat import SMOL, talk, write_chat
from tests.support.templates import calling, result

pytestmark = pytest.mark.oracle


@pytest.fixture
def chat(tmp_path):
    return Chat(tmp_path)


def returning(content):
    return [HI, calling(1), result(1) | {"content": content}, said("It is 20 degrees")]


RESULTS = [{"degrees": 20}, 20, True, {}, [], [{"degrees": 20}], [{"text": "20", "url": "u"}], ["2", "0"]]


@pytest.mark.parametrize("template", ["qwen3", "qwen3_5_think"])
def test_a_result_that_is_no_text_becomes_json_if_the_template_writes_only_text(chat, template):
    assert len(chat(template, *map(returning, RESULTS))) == len(RESULTS)
    for text, content in zip(chat.texts, RESULTS, strict=False):
        assert f"<tool_response>\n{json.dumps(content)}\n</tool_response>" in text


def test_a_result_stays_as_it_is_for_a_template_that_writes_json(chat):
    chat("llama3_1", returning({"degrees": 20}), returning([{"degrees": 20}]))
    assert '\n\n{"degrees": 20}<|eot_id|>' in chat.texts[0]
    assert '\n\n[{"degrees": 20}]<|eot_id|>' in chat.texts[1]


def test_a_result_may_still_be_parts(chat):
    chat("qwen3", returning([{"type": "text", "text": "Warm"}]), returning([{"type": "image_url", "image_url": "u"}]))
    assert "<tool_response>\nWarm\n</tool_response>" in chat.texts[0]
    assert [reason for reason, _ in chat.rejects] == ["unsupported_content"]


def test_lost_content_is_not_excused_by_an_answer_that_repeats_it(chat):
    assert chat("qwen3", [{"role": "user", "content": {"number": 20}}, said("20")]) == []
    assert chat.rejects == [("content_lost", "the template leaves out text of message 0 (user)")]


@pytest.mark.parametrize("answer", ["a</think>b", "?! </think> b", "Quote me </think> b"])
def test_an_answer_that_is_cut_at_a_tag_is_rejected_however_little_is_lost(chat, answer):
    assert chat("qwen3", talk("Hi", answer, answer, "Yo")) == []
    assert chat.rejects == [("unproven_turn", "the template leaves out text of message 1 (assistant)")]


def test_an_answer_may_be_a_flag_that_the_template_names(chat):
    # The spelled token sends the row through Jinja.
    assert chat("smollm3", talk(f"What follows {END}?", "/no_think")) == [[f"/no_think{END}"]]


@pytest.mark.parametrize(
    "call",
    [
        {"name": "f", "args": {"a": 1}, "id": "1", "type": "tool_call"},
        {"name": "f", "input": {"a": 1}},
        {"type": "function", "function": {"name": "f", "parameters": {"a": 1}}},
        {"type": "function", "function": {"name": "f", "arguments": json.dumps('{"a": 1}')}},
    ],
)
def test_arguments_are_found_under_their_other_names(chat, call):
    trained = chat("qwen2_5", [HI, said("", tool_calls=[call])])
    assert trained == [[f'<tool_call>\n{{"name": "f", "arguments": {{"a": 1}}}}\n</tool_call>{END}']]


def test_reasoning_may_be_a_list_or_an_object(chat):
    given = [[HI, said("Yo", reasoning=each)] for each in (["One", "Two"], {"content": [{"text": "One\n\nTwo"}]})]
    assert chat("qwen3", *given) == [[f"<think>\nOne\n\nTwo\n</think>\n\nYo{END}"]] * 2


@pytest.mark.parametrize("name", ["in.jsonl", "in.parquet"])
def test_a_call_under_a_role_of_its_own_is_not_left_untrained(chat, name):
    assert chat("llama3", [HI, {"role": "tool_call", "content": '{"name": "f"}'}, said("Yo")], name=name) == []
    detail = "a message has the role 'tool_call'; give the call in `tool_calls` of an assistant's message"
    assert chat.rejects == [("invalid_messages", detail)]


def test_sharegpt_speakers_may_have_hyphens(chat):
    turns = {"human": "Hi", "function-call": '{"name": "f"}', "function-response": "R", "gpt": "Yo"}
    trained = chat("qwen2_5", [{"from": speaker, "value": text} for speaker, text in turns.items()])
    assert trained == [[f'<tool_call>\n{{"name": "f", "arguments": {{}}}}\n</tool_call>{END}', f"Yo{END}"]]


@pytest.mark.parametrize(("template", "stop"), [("smollm3", END), ("mistral_medium_3_5", "<|eos|>")])
def test_the_assistant_may_speak_first(chat, template, stop):
    given = [{"role": "system", "content": "Greet"}, said("Hello"), HI, said("Yo")]
    assert chat(template, given) == [[f"Hello{stop}", f"Yo{stop}"]]


OPENS_WITH_EOS = (
    "{{ eos_token }}{% for m in messages %}<|{{ m.role }}|>\n{{ m.content }}"
    "{{ eos_token if m.role == 'assistant' }}{{ '\n' if not loop.last }}{% endfor %}"
    "{{ '\n<|assistant|>\n' if add_generation_prompt }}"
)
EOS = 50256


@pytest.fixture
def opened(tmp_path):
    """Return a tokenizer whose template writes EOS first, and an output that was made with it."""
    tokenizer = edited("gpt2", tmp_path / "tokenizer", "tokenizer_config.json", chat_template=OPENS_WITH_EOS)
    source = write_chat(tmp_path / "in.jsonl", [talk("Hi", "Yo"), talk("One", "Two", "Three", "Four")])
    shardsmith.run(source, tmp_path / "out", tokenizer, workers=1)
    return tokenizer, tmp_path / "out"


def test_the_eos_with_which_a_template_opens_passes_verify_and_survives_repair(opened, tmp_path):
    tokenizer, out = opened
    assert [row[0] for row in ids(out)] == [EOS, EOS]
    assert shardsmith.verify(out, workers=1).ok
    foreign = write_rows(tmp_path / "rows.parquet", ids(out), labels=[row["labels"] for row in rows(out)])
    assert shardsmith.verify(foreign, tokenizer, workers=1).ok
    shardsmith.repair(foreign, tmp_path / "repaired", tokenizer, workers=1)
    assert ids(tmp_path / "repaired") == ids(out)


def test_padding_before_the_templates_own_eos_is_stripped(opened, tmp_path):
    tokenizer, out = opened
    padded, labels = [[EOS] * 3 + row for row in ids(out)], [[-100] * 3 + row["labels"] for row in rows(out)]
    foreign = write_rows(tmp_path / "rows.parquet", padded, labels=labels)
    shardsmith.repair(foreign, tmp_path / "repaired", tokenizer, workers=1)
    assert ids(tmp_path / "repaired") == ids(out)


@pytest.mark.parametrize(("trailer", "last_ids"), [("\n<|im_end|>", [2, 198, 2]), ("<|im_start|>", [2, 1])])
def test_what_a_template_writes_after_the_last_eos_passes_verify(tmp_path, trailer, last_ids):
    template = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{% endfor %}"
    template += f"{{{{ '<|im_start|>assistant\n' if add_generation_prompt else '{trailer}' }}}}"
    source = write_chat(tmp_path / "in.jsonl", [talk("Hi", "Yo"), talk("One", "Two", "Three", "Four")])
    shardsmith.run(source, tmp_path / "out", SMOL, workers=1, chat_template=template)
    assert [row[-len(last_ids) :] for row in ids(tmp_path / "out")] == [last_ids] * 2
    assert shardsmith.verify(tmp_path / "out", workers=1).ok


def test_what_follows_a_prompt_that_is_always_written_is_trained(chat):
    template = (
        "{% for m in messages %}<|turn|>{{ '<|bot|><|response|>' if m.role == 'assistant' else '<|human|>' }}"
        "{{ m.content }}<|end|>{% endfor %}<|turn|><|bot|>"
    )
    assert chat(template, talk("a", "b", "c", "d")) == [["<|response|>b<|end|>", "<|response|>d<|end|>"]]


def test_calls_in_two_layouts_are_all_trained_once(chat):
    first, second = ({"name": name, "arguments": {"n": 1}} for name in ("first", "second"))
    message = {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": first}]}
    part = {"type": "tool_use", "name": "second", "input": {"n": 1}}
    others = {"function_call": second}, {"content": [part]}, {"function_call": first}
    chat("qwen3", *([HI, message | other] for other in others))
    assert [(text.count('"first"'), text.count('"second"')) for text in chat.texts[:3]] == [(1, 1), (1, 1), (1, 0)]
