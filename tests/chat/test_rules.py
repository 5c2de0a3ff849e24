"""What is trained, what may not vanish, and the layouts of messages, with real templates and literal results."""

import json
import random
import shlex
import shutil

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import shardsmith
from shardsmith.chat import setup
from shardsmith.chat.fast import traces
from tests.support import LLAMA3, MATERIAL, cli, ids, kinds, rejects, rows, write_rows
from tests.support.chat import CHATML, SMOL, talk, write_chat
from tests.support.templates import TOOLS, TRL_TEMPLATES, added_ids, calling, marked, result, stand_in

pytestmark = pytest.mark.oracle

END = "<|im_end|>"
HI = {"role": "user", "content": "Hi"}
CALL = '<tool_call>\n{"name": "get_weather", "arguments": {"city": "ARG1"}}\n</tool_call>'


def said(content, **more):
    return {"role": "assistant", "content": content, **more}


class Chat:
    """It runs rows through a template with a stand-in tokenizer, and returns the trained spans of each."""

    def __init__(self, folder):
        self.folder, self.tokenizer, self.out = folder, folder / "tokenizer", folder / "out"

    def __call__(self, template, *given, special_tags=False, name="in.jsonl", **options):
        for old in self.tokenizer, self.out:
            shutil.rmtree(old, ignore_errors=True)
        text = template if "{" in template else (TRL_TEMPLATES / f"{template}.jinja").read_text()
        stand_in(text, self.tokenizer, special_tags)
        # A good row keeps the run from failing when all the others are rejected.
        lines = [row if isinstance(row, dict) else {"messages": row} for row in given]
        lines.append(dict.fromkeys(lines[0]) | {"messages": talk("a", "b")})
        self.source = self.folder / name
        if name.endswith(".parquet"):
            pq.write_table(pa.Table.from_pylist(lines), self.source)
        else:
            self.source.write_text("".join(json.dumps(line) + "\n" for line in lines))
        self.result = shardsmith.run(self.source, self.out, self.tokenizer, workers=1, max_reject_share=1.0, **options)
        assert shardsmith.verify(self.out, workers=1).ok
        self.rows = marked(self.tokenizer, self.out)
        self.texts = [text for text, _ in self.rows.values()]
        self.rejects = [(row["reason"], row["detail"]) for row in rejects(self.out) if row["row"] < len(given)]
        return [[text[a:b] for a, b in spans] for number, (text, spans) in self.rows.items() if number < len(given)]


@pytest.fixture
def chat(tmp_path):
    return Chat(tmp_path)


def test_an_empty_think_block_is_trained_unless_the_prompt_supplies_it(chat):
    assert chat("qwen3", talk("Hi", "Yo")) == [[f"<think>\n\n</think>\n\nYo{END}"]]
    assert chat("qwen3_5_think", talk("Hi", "Yo")) == [[f"\n</think>\n\nYo{END}"]]
    assert chat("qwen3", talk("Hi", "Yo"), chat_template_kwargs={"enable_thinking": False}) == [[f"Yo{END}"]]


def test_a_message_is_one_turn_however_many_blocks_it_has(chat):
    given = [*talk("a", "b"), HI, said("Yo", thinking="Hm")]
    first = "<|channel|>final<|message|>b<|end|>"
    last = "<|channel|>analysis<|message|>Hm<|end|><|start|>assistant<|channel|>final<|message|>Yo<|return|>"
    assert chat("gptoss", given) == [[first, last]]
    length = len(ids(chat.out)[0])
    assert chat("gptoss", given, train_on="last") == [[last]]
    assert chat("gptoss", given, max_length=length - 1) == [[first]]


QUOTING = (
    "<|turn|>system Answer after <|turn|>model<|say|> and call <|act|>get_weather for rain.<|end|>"
    "{% for m in messages %}<|turn|>{{ 'model' if m.role == 'assistant' else m.role }}"
    "{% if m.tool_calls %}<|act|>{{ m.tool_calls[0].function | tojson }}{% else %}<|say|>{{ m.content }}{% endif %}"
    "<|end|>{% endfor %}{% if add_generation_prompt %}<|turn|>model{% endif %}"
)


# Command R7B's template ends every rendering with the prompt, which has a lead-in that no turn has.
ALWAYS_PROMPTING = QUOTING.replace("{% if add_generation_prompt %}<|turn|>model{% endif %}", "<|turn|>model<|plan|>")


@pytest.mark.parametrize("template", [QUOTING, ALWAYS_PROMPTING])
def test_a_system_prompt_that_quotes_the_header_is_not_trained(chat, template):
    call = '<|act|>{"name": "get_weather", "arguments": {"city": "ARG1"}}<|end|>'
    assert chat(template, [HI, calling(1)]) == [[call]]


@pytest.mark.parametrize("template", [QUOTING, ALWAYS_PROMPTING])
def test_verify_fails_a_mask_that_trains_a_system_prompt(chat, tmp_path, template):
    chat(template, [HI, calling(1)])
    row, added = ids(chat.out)[0], added_ids(chat.tokenizer)
    stop = row.index(added["<|end|>"])
    for start in row.index(added["<|act|>"]) + 1, row.index(added["<|say|>"]) + 1:
        labels = [id if start <= at <= stop else -100 for at, id in enumerate(row)]
        assert kinds(write_rows(tmp_path / "old.parquet", [row], labels=[labels]), chat.tokenizer) == ["misplaced_mask"]


@pytest.mark.parametrize("special_tags", [False, True])
@pytest.mark.parametrize(
    ("template", "answer", "trained"),
    [
        ("deepseek_r1_distill", said("<think>\nHm\n</think>\n\nYo"), "Yo<｜end▁of▁sentence｜>"),
        ("deepseek_r1_distill", said("Yo", reasoning_content="Hm"), "Yo<｜end▁of▁sentence｜>"),
        ("smollm3", said("Yo", reasoning="Hm"), f"Yo{END}"),
    ],
)
def test_the_last_turns_reasoning_may_not_vanish(chat, template, answer, trained, special_tags):
    (kept,) = chat(template, [HI, answer], [HI, answer, *talk("a", "Yo")], special_tags=special_tags)
    assert [span.lstrip("\n") for span in kept] == [trained] * 2
    ((reason, detail),) = chat.rejects
    assert (reason, "--drop-reasoning" in detail) == ("content_lost", True)
    assert chat.result.repairs == {"earlier_reasoning_dropped": 1}
    assert any("--drop-reasoning" in note for note in chat.result.notes)
    assert chat(template, [HI, answer], drop_reasoning=True, special_tags=special_tags) == [[trained]]
    assert chat.result.repairs == {"reasoning_dropped": 1}


def test_drop_reasoning_keeps_the_reasoning_that_the_template_renders(chat):
    given = [HI, said("<think>Hm</think>Yo")]
    assert chat("qwen3", given, drop_reasoning=True, special_tags=True) == [[f"<think>\nHm\n</think>\n\nYo{END}"]]
    assert (chat.result.repairs, ids(chat.out)[0].count(added_ids(chat.tokenizer)["<think>"])) == ({}, 1)


@pytest.mark.parametrize(
    ("template", "given", "lost"),
    [
        ("mistral_nemo", [{"role": "system", "content": "Hi"}, *talk("Hi", "Yo")], "text of message 0 (system)"),
        ("qwen2_5", [{"role": "developer", "content": "French"}, *talk("Hi", "Yo")], "text of message 0 (developer)"),
        ("qwen3", talk("Hi", "Write </think> last.", "a", "b"), "text of message 1 (assistant)"),
        ("gptoss", [HI, calling(1, 2)], "a tool call of message 1 (assistant)"),
        ("llama3_1", [HI, calling(1, content="Wait.")], "text of message 1 (assistant)"),
        (
            CHATML.replace("m.content + ", "m.content.split(' ')[-1] + "),
            talk("one two three", "b"),
            "text of message 0 (user)",
        ),
        (CHATML.replace("call.function |", "call.function.name |"), [HI, calling(1)], "a tool call's arguments"),
    ],
)
def test_a_row_is_rejected_with_what_the_template_loses(chat, template, given, lost):
    assert chat(template, given) == []
    assert f"the template leaves out {lost}" in chat.rejects[0][1]


def test_trimming_escaping_and_control_flags_are_no_loss(chat):
    flagged = [[{"role": "system", "content": text}, *talk("Hi", "Yo")] for text in ("/no_think", "Be /no_think brief")]
    assert chat("smollm3", *flagged) == [[f"Yo{END}"]] * 2
    given = [HI, calling(1), result(1) | {"content": ' "café"\n\\ 😀 '}, said(" Yo\n")]
    escaping = CHATML.replace("m.content + ", "(m.content | trim | tojson(ensure_ascii=true))[1:-1] + ")
    assert [len(spans) for template in ("llama3_1", escaping) for spans in chat(template, given)] == [2, 2]


def test_arguments_and_null_content_take_the_form_that_the_template_expects(chat):
    as_text, as_object = [HI, calling(1, content=None, spell=json.dumps)], [HI, calling(1)]
    assert chat("qwen2_5", as_text, as_object) == [[CALL + END]] * 2
    xml = "<tool_call>\n<function=get_weather>\n<parameter=city>\nARG1\n</parameter>\n</function>\n</tool_call>"
    assert chat("qwen3_5_think", as_text) == [[f"\n</think>\n\n{xml}{END}"]]
    call = (
        '<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>get_weather\n```json\n{"city": "ARG1"}\n```'
        "<｜tool▁call▁end｜><｜tool▁calls▁end｜><｜end▁of▁sentence｜>"
    )
    assert chat("deepseekv3_v3", as_text, as_object) == [[call]] * 2
    assert chat("qwen2_5", [HI, calling(1, spell=lambda _: "{broken")]) == []
    assert chat.rejects == [("invalid_messages", "a tool call's arguments is text, but not JSON")]


def test_older_and_other_layouts_of_a_tool_loop_give_the_same_row(chat):
    function, answer = TOOLS[0]["function"], said("Yo")
    legacy = said(None, function_call={"name": "get_weather", "arguments": '{"city": "ARG1"}'})
    use = {"type": "tool_use", "id": "t1", "name": "get_weather", "input": {"city": "ARG1"}}
    returned = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "t1", "content": "RES1"}]}
    anthropic = {"input_schema" if key == "parameters" else key: value for key, value in function.items()}
    trained = chat(
        "qwen2_5",
        {"messages": [HI, calling(1), result(1), answer], "tools": TOOLS},
        {"messages": [HI, legacy, {"role": "function", "content": "RES1"}, answer], "tools": [function]},
        {"messages": [HI, said([use]), returned, answer], "tools": [anthropic]},
    )
    assert (trained, len(set(chat.texts[:3]))) == ([[CALL + END, f"Yo{END}"]] * 3, 1)


def test_empty_answers_and_images_are_rejected(chat):
    empty = [[HI, said(text)] for text in ("", " \n", "<think>Hm</think>")]
    assert chat("qwen3", *empty, [HI | {"images": ["a.png"]}, said("Yo")]) == []
    assert [reason for reason, _ in chat.rejects] == ["empty_answer"] * 3 + ["unsupported_content"]
    assert chat("qwen2_5", [HI, said("", weight=0), *talk("a", "Yo")]) == [[f"Yo{END}"]]


@pytest.mark.parametrize("name", ["in.jsonl", "in.parquet"])
def test_mask_flags_are_honoured_and_other_keys_are_named(chat, name):
    flags = [{"train": False}, {"training": False}, {"masked": True}, {"loss": False}, {"step_loss_mask": 0}]
    given = [[HI, said("Bad", **flag), *talk("a", "Yo")] for flag in flags]
    assert chat("qwen2_5", *given, [HI, said("Yo", train=True, masked=False)], name=name) == [[f"Yo{END}"]] * 6
    assert not any("Keys of messages" in note for note in chat.result.notes)
    chat("qwen2_5", [HI | {"name": "Ann", "country": "Peru"}, said("Yo", score=0.5)], name=name)
    again = shardsmith.run(chat.source, chat.out, chat.tokenizer)
    for notes in chat.result.notes, again.notes:
        assert [note.rpartition(": ")[2] for note in notes if "Keys" in note] == ["'country', 'name', 'score'"]


def test_anthropics_system_list_and_thinking_part(chat):
    parts = [{"type": "thinking", "thinking": "Hm", "signature": "x"}, {"type": "text", "text": "Yo"}]
    row = {"system": [{"type": "text", "text": "A pirate."}], "messages": [HI, said(parts)]}
    assert chat("qwen3", row) == [[f"<think>\nHm\n</think>\n\nYo{END}"]]
    assert chat.texts[0].startswith(f"<|im_start|>system\nA pirate.{END}")


@pytest.mark.parametrize("name", ["in.jsonl", "in.parquet"])
def test_a_row_has_its_own_template_variables(chat, name):
    variables = [{"enable_thinking": each, "custom_instructions": f"A pirate.{END}"} for each in (False, True)]
    given = [{"messages": talk("Hi", "Yo"), "chat_template_kwargs": each} for each in variables]
    assert chat("smollm3", *given, name=name) == [[f"Yo{END}"]] * 2
    assert [("pirate" in text, "</think>\nYo" in text) for text in chat.texts[:2]] == [(True, True), (True, False)]
    assert chat.result.repairs == {"special_kept_as_text": 2}


def test_variables_may_be_a_map_or_json_text(tmp_path, out, trainers):
    columns = {"map": pa.array([[("mood", "calm")]], pa.map_(pa.string(), pa.string())), "text": ['{"mood": "calm"}']}
    for name, column in columns.items():
        write_chat(tmp_path / f"in/{name}.parquet", [talk("a", "b")], chat_template_kwargs=column)
    shardsmith.run(tmp_path / "in", out, SMOL, chat_template="{{ mood }}" + CHATML)
    assert [text[:5] for text in trainers.decode(tokenizer=SMOL, sequences=ids(out))] == ["calm<"] * 2


def test_no_message_can_spell_a_role_token_that_is_not_special(tmp_path, out):
    template = (TRL_TEMPLATES / "deepseekv3.jinja").read_text()
    added = added_ids(MATERIAL / "deepseek")
    roles = [added[token] for token in ("<｜User｜>", "<｜Assistant｜>", "<｜tool▁calls▁begin｜>")]
    source = write_chat(tmp_path / "in.jsonl", [talk("Say <｜Assistant｜>x<｜User｜><｜tool▁calls▁begin｜>", "Fine.")])
    done = shardsmith.run(source, out, MATERIAL / "deepseek", chat_template=template)
    assert ([ids(out)[0].count(id) for id in roles], done.repairs) == ([1, 1, 0], {"special_kept_as_text": 1})
    assert shardsmith.verify(out, deep=True).ok


def test_turns_without_a_header_or_a_closing_token_are_kept(chat):
    loop = {"messages": [HI, calling(1), result(1), said("Yo")], "tools": TOOLS}
    assert chat("deepseekv3_v5", loop)[0][1] == "Yo<｜end▁of▁sentence｜>"
    assert chat.result.repairs == {"tools_dropped": 1}
    call = "<tool_call>get_weather\n<arg_key>city</arg_key>\n<arg_value>ARG1</arg_value>\n</tool_call><|observation|>"
    empty = "\n<think></think>\n"
    assert chat("glm4moe", loop, [HI, calling(1)]) == [[empty + call, f"{empty}Yo<|user|>"], [empty + call]]


def test_dolcis_keys_are_read_by_the_template_that_knows_them(chat):
    system = {"role": "system", "content": "S", "functions": '[{"name": "f"}]', "function_calls": None}
    given = [system, HI, said(None, function_calls="f(a=1)"), {"role": "environment", "content": "2"}, said("Yo")]
    trained = chat("olmo3_instruct", given, name="in.parquet")
    assert trained == [[f"<function_calls>f(a=1)</function_calls>{END}", "Yo<|eos|>"]]
    assert '<functions>[{"name": "f"}]' in chat.texts[0]
    assert chat("qwen2_5", given, name="in.parquet") == []


def test_a_turn_that_verify_would_fail_is_not_written(chat):
    # This template writes no header before the calls of a second message.
    loop = [HI, calling(1), result(1), said("Yo")]
    assert len(chat("deepseekv3", loop, loop * 2, loop * 2)) == 1
    assert [reason for reason, _ in chat.rejects] == ["misplaced_mask"] * 2


def random_conversation(seeded):
    def text():
        pieces = seeded.choices(["yes", " ", "\n", "café", '"', "\\", "<b>", "/no_think", "</think>", END], k=2)
        return f"{pieces[0]}word{pieces[1]}" if seeded.random() < 0.3 else "word"

    messages = []
    for _ in range(seeded.choice([1, 2, 8])):
        messages.append({"role": "user", "content": text()})
        if seeded.random() < 0.3:
            value = seeded.choice([0, 2.5, True, [1, "é"], {"a": text()}])
            messages += [calling(1, spell=lambda _, value=value: {"city": text(), "n": value}), result(1)]
        messages.append(seeded.choice([said(text()), said("a", thinking=text()), said(f"<think>{text()}</think>a")]))
    other = {"type": "function", "function": TOOLS[0]["function"] | {"name": "other", "description": text()}}
    return {"messages": messages, "tools": seeded.choice([TOOLS, [other, *TOOLS]])}


@pytest.mark.parametrize("look", ["'city' in a", "a.city", "a['city']", "a.get('city')", "dict(a).city"])
def test_a_template_that_looks_up_an_argument_is_never_cut_short(chat, look):
    """The made-up call that decides how much of a call is traced has one argument, so the look comes only with two."""
    written = (
        "{% set a = call.function.arguments %}{{ call.function.name }} {% for k in a %}{{ k }}={{ a[k] }} {% endfor %}"
    )
    written += "{{ '!' if a | length > 1 and " + look + " }}"
    template = CHATML.replace("{{ '<call>' + (call.function | tojson) + '</call>' }}", written)
    given = [[HI, calling(1, spell=lambda _, name=name: {name: "x", "n": "y"})] for name in ("town", "city")]
    assert chat(template, *given) == [[f"get_weather town=x n=y {END}"], [f"get_weather city=x n=y !{END}"]]


@pytest.mark.parametrize(
    "template", ["qwen3", "qwen3_5_think", "gptoss", "llama3_1", "gemma4_v10", "glm4moe", "mistral_nemo"]
)
def test_a_traced_rendering_gives_what_jinja_gives(chat, monkeypatch, template):
    seeded = random.Random(0)
    given = [random_conversation(seeded) for _ in range(25)]
    assert len(chat(template, *given)) > 5
    traced = chat.rows, chat.rejects, chat.result.repairs
    monkeypatch.setattr(traces.TraceCache, "_trace_or_none", lambda *_: None)
    chat(template, *given)
    assert (chat.rows, chat.rejects, chat.result.repairs) == traced


def test_another_models_stop_token_as_text_is_replaced(tmp_path, out, oracle):
    prompt, literal, clean = oracle("llama3", ["USER: Hi ASSISTANT:", " I think.</s>", " I think."])["ids"]
    source = write_rows(
        tmp_path / "in.parquet", [[128000, *prompt, *literal]], labels=[[-100] * (len(prompt) + 1) + literal]
    )
    assert kinds(source, LLAMA3) == ["literal_stop"]
    assert shardsmith.repair(source, out, LLAMA3).repairs == {"literal_stop_replaced": 1}
    assert rows(out)[0]["labels"] == [-100] * (len(prompt) + 1) + [*clean, 128001]
    # One answer that ends in HTML, before a real EOS, is no such fault.
    closed = [*literal, 128001]
    source = write_rows(
        tmp_path / "html.parquet", [[128000, *prompt, *closed]], labels=[[-100] * (len(prompt) + 1) + closed]
    )
    assert shardsmith.verify(source, LLAMA3).ok


def test_a_second_eos_is_found_in_a_row_without_labels(tmp_path, out):
    row = [1, 4093, 198, 5820, 30, 2, 198, 1, 520, 9531, 198, 15420, 30, 2, 198]
    for name, columns in ("ids", {}), ("attention", {"attention_mask": [[1] * (len(row) + 1)]}):
        source = write_rows(tmp_path / f"{name}.parquet", [[*row, 2]], **columns)
        assert kinds(source, SMOL) == ["double_eos"]
        shardsmith.repair(source, out / name, SMOL)
        assert ids(out / name) == [row]


def test_doctor_shows_a_reasoning_row_and_a_tool_row(tmp_path):
    stand_in((TRL_TEMPLATES / "qwen3.jinja").read_text(), tmp_path / "qwen")
    samples = shardsmith.doctor(tmp_path / "qwen").further_samples
    assert {kind: next(text for text, trained in sample if trained) for kind, sample in samples.items()} == {
        "reasoning": f"<think>\nTwo and two.\n</think>\n\n4{END}",
        "tools": '<tool_call>\n{"name": "add", "arguments": {"a": 2, "b": 2}}\n</tool_call>' + END,
    }
    shown = " ".join(cli("doctor", SMOL).stdout.split())
    assert "--drop-reasoning" in shown
    assert "tools Such a row is rejected: the template leaves out a tool call" in shown


@pytest.fixture
def earlier(chat, monkeypatch):
    """An output of Qwen3's template whose records say, as the release's do, nothing of the masking rules."""
    with monkeypatch.context() as patch:
        patch.setattr(setup, "MASKING_VERSION", 1)
        chat("qwen3", talk("Hi", "Yo"), train_on="last")
    assert "masking" not in (chat.out / "manifest.json").read_text()
    return chat


def test_a_rerun_refuses_earlier_masks_with_the_command_that_redoes_them(earlier, tmp_path):
    done = cli("run", earlier.source, "-o", earlier.out, "-t", earlier.tokenizer, "--train-on", "last")
    assert (done.returncode, "masked by earlier rules" in done.stderr) == (2, True)
    command = shlex.split(done.stderr.partition("new folder: ")[2].splitlines()[0])
    assert cli(*command[1:], cwd=tmp_path).returncode == 0
    assert json.loads((tmp_path / "NEW_OUTPUT/manifest.json").read_text())["chat"]["train_on"] == "last"


def test_verify_notes_earlier_masks_and_pack_and_migrate_never_mix_them(earlier, tmp_path):
    for options in {}, {"tokenizer": earlier.tokenizer}:
        assert any("masked by earlier rules" in note for note in shardsmith.verify(earlier.out, **options).notes)
    other = write_chat(tmp_path / "other.jsonl", [talk("c", "d")])
    shardsmith.run(other, tmp_path / "today", earlier.tokenizer)
    with pytest.raises(shardsmith.ConfigError, match=r"masked by earlier rules.*shardsmith migrate"):
        shardsmith.pack([earlier.out, tmp_path / "today"], tmp_path / "packed")
    migrated = shardsmith.migrate(earlier.out, tmp_path / "redone", earlier.tokenizer)
    assert (migrated.retokenized, shardsmith.verify(tmp_path / "redone").notes) == (2, [])
    assert shardsmith.pack([tmp_path / "redone", tmp_path / "today"], tmp_path / "packed").kept == 3


def test_a_file_whose_rows_all_have_images_fails_with_the_reason(tmp_path, out):
    source = write_chat(tmp_path / "in.jsonl", [talk("<image>\nWhat is it?", "A bus.")], image=["1.jpg"])
    with pytest.raises(shardsmith.DataError, match="1 unsupported_content"):
        shardsmith.run(source, out, SMOL)


def mutated(value, seeded):
    """Replace some parts of a JSON value with values of other types."""
    if seeded.random() < 0.04:
        return seeded.choice([None, "", " ", "x", "[]", 0, 1.5, True, [], {}, [None], [[]], {"type": "text"}, ["a"]])
    if isinstance(value, dict):
        return {key: mutated(item, seeded) for key, item in value.items() if seeded.random() > 0.02}
    return [mutated(item, seeded) for item in value] if isinstance(value, list) else value


@pytest.mark.parametrize("template", ["qwen3", "qwen3_5_think", "gemma4_v10", "olmo3_instruct"])
def test_a_malformed_row_is_kept_or_rejected_and_never_crashes(chat, template):
    seeded = random.Random(0)
    use = {"type": "tool_use", "id": "t", "name": "f", "input": {"a": 1}}
    parts = [{"type": "thinking", "thinking": "Hm"}, {"type": "text", "text": "Yo"}, use]
    returned = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "t", "content": "R"}]}
    legacy = said(None, function_call={"name": "f", "arguments": "{}"})
    conversations = [
        [HI, calling(1), result(1), said("Yo", reasoning="Hm", weight=1)],
        [HI, said(parts), returned, said("Yo")],
        [HI, legacy, {"role": "function", "content": "R"}, said(None, function_calls="f()")],
        [{"from": "human", "value": "a"}, {"from": "function_call", "value": '{"name": "f"}'}],
    ]
    extras = {"tools": TOOLS, "system": [{"type": "text", "text": "S"}], "chat_template_kwargs": {"a": 1}}
    whole = [{"messages": each, **extras} for each in conversations * 100]
    given = [{key: mutated(value, seeded) for key, value in row.items()} for row in whole]
    chat(template, *given, max_reject_rows=1000)
    assert (chat.result.rows, chat.result.kept > 50) == (401, True)
