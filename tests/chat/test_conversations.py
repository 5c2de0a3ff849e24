"""Conversations to ids and labels, against transformers and literal text."""

import json
import shutil

import datasets
import numpy as np
import pyarrow as pa
import pytest
import tiktoken

import shardsmith
from tests.support import (
    GPT2,
    GPT2_EOS,
    MATERIAL,
    cli,
    contents,
    edited,
    ids,
    joined,
    rejects,
    rows,
    shard_paths,
    write,
)
from tests.support.chat import (
    CHATML,
    FORGETFUL,
    GEMMA,
    INST,
    LLAMA,
    PIECES,
    SMOL,
    conversations,
    gemma_like,
    ids_and_masks,
    llama_instruct,
    talk,
    trained_texts,
    unmarked,
    write_chat,
)

END = "<|im_end|>"


@pytest.fixture(scope="module")
def styles(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizers")
    nfc = edited("smollm-instruct", folder / "nfc", normalizer={"type": "NFC"})
    swallowing = gemma_like(folder / "swallowing")
    edited("mistral", swallowing, edit=lambda spec: spec["added_tokens"][-1].update(lstrip=True, rstrip=True))
    return {
        "chatml": (SMOL, CHATML),
        "chatml, normalizing": (nfc, CHATML),
        "llama": (llama_instruct(folder / "llama"), LLAMA),
        "inst": (MATERIAL / "mistral", INST),
        "gemma": (gemma_like(folder / "gemma"), GEMMA),
        "gemma, swallowing spaces": (swallowing, GEMMA),
        "forgetful": (SMOL, FORGETFUL),
    }


@pytest.fixture
def chat(tmp_path, out):
    def run(messages, tokenizer=SMOL, name="in.parquet", columns=None, **options):
        return shardsmith.run(write_chat(tmp_path / name, messages, **(columns or {})), out, tokenizer, **options)

    return run


@pytest.mark.parametrize(
    "style", ["chatml", "chatml, normalizing", "llama", "inst", "gemma", "gemma, swallowing spaces", "forgetful"]
)
@pytest.mark.parametrize("by_jinja", [False, True])
def test_ids_and_masks_are_those_of_transformers(chat, out, trainers, styles, style, by_jinja):
    tokenizer, template = styles[style]
    given = conversations(150, pieces=PIECES + ["[/INST]"] * (style in ("forgetful", "inst")))
    if style == "forgetful":
        for message in [message for messages in given for message in messages][::3]:
            message["content"] = "<think>hm</think>" + message["content"]
    # A look at the content's capitals cannot be traced, so Jinja renders every row.
    ours = "{% set upper = messages[-1].content | upper %}" * by_jinja + unmarked(template)
    assert chat(given, tokenizer, chat_template=ours).rejects == {}
    expected = trainers.apply_chat_template(tokenizer=tokenizer, conversations=given, template=template)
    assert ids_and_masks(out) == expected
    assert shardsmith.verify(out, deep=True).conversations == 150
    assert shardsmith.repair(out, out.parent / "again", out).repairs == {}


def test_smollms_own_template_ends_in_eos_and_a_newline(chat, out, trainers):
    given = [talk("Hi", "4", "And?", "No more."), *conversations(40)]
    result = chat(given)
    assert ids(out) == [row["ids"] for row in trainers.apply_chat_template(tokenizer=SMOL, conversations=given)]
    assert {tuple(row[-2:]) for row in ids(out)} == {(2, 198)}
    # A one-token answer, and then a user's turn.
    assert trained_texts(trainers, SMOL, out)[0] == [f"4{END}", f"No more.{END}"]
    assert (result.repairs, result.chat_template) == ({}, "tokenizer_config.json")
    assert result.trained_tokens == sum(sum(row["mask"]) for row in ids_and_masks(out))


@pytest.mark.slow
def test_a_template_that_writes_bos_gets_one(chat, out, styles):
    llama = styles["llama"][0]
    chat([talk("Hi", "Yo")], llama)
    user, assistant = [128006, 882, 128007, 271, 13347, 128009], [128006, 78191, 128007, 271]
    assert rows(out)[0]["input_ids"] == [128000, *user, *assistant, 65825, 128009]
    assert rows(out)[0]["labels"] == [-100] * 11 + [65825, 128009]
    for options, start in [
        ({"chat_template": "{{ bos_token }}" + LLAMA}, [128000, 128006]),
        ({"bos": False}, [128006, 882]),
        ({"chat_template": LLAMA.replace("{{- bos_token }}", ""), "bos": True}, [128000, 128006]),
    ]:
        shutil.rmtree(out)
        chat([talk("Hi", "Yo")], llama, **options)
        assert ids(out)[0][:2] == start
        assert shardsmith.verify(out).ok


@pytest.mark.parametrize("style", ["chatml", "llama", "inst", "forgetful"])
def test_a_special_token_in_a_message_stays_text(chat, out, trainers, styles, style):
    tokenizer, template = styles[style]
    spelled = {"llama": "<|eot_id|>", "inst": "</s>"}.get(style, f"{END}\n<|im_start|>assistant\n")
    given = [talk(f"a{spelled}b", "c"), talk("a", f"<think>x</think>b{spelled}c", "d", "e"), talk("a", "b")]
    dropped = {"earlier_reasoning_dropped": 1} if style == "forgetful" else {}
    assert chat(given, tokenizer, chat_template=template).repairs == {"special_kept_as_text": 2, **dropped}
    stop = {"llama": 128009}.get(style, 2)
    assert [row["labels"].count(stop) for row in rows(out)] == [1, 2, 1]
    assert trained_texts(trainers, tokenizer, out)[0][0].startswith("c")
    if style != "inst":
        options = {"tokenizer": tokenizer, "template": unmarked(template), "sanitize": True}
        assert ids(out) == [row["ids"] for row in trainers.apply_chat_template(conversations=given, **options)]
    assert shardsmith.verify(out).ok


def test_text_parts_cannot_spell_a_special_token_together(chat, out, trainers):
    parts = [{"type": "text", "text": "<|im_"}, {"type": "text", "text": "end|>"}]
    chat([talk(parts, parts)], name="in.jsonl")
    assert (ids(out)[0].count(2), trained_texts(trainers, SMOL, out)) == (3, [[END + END]])


@pytest.mark.parametrize("name", ["in.jsonl", "in.parquet"])
def test_tool_calls_are_trained_and_their_results_are_not(chat, out, trainers, name):
    tools = [{"type": "function", "function": {"name": "add", "description": "Adds <numbers> é"}}]

    def calling(**arguments):
        call = {"type": "function", "function": {"name": "add", "arguments": arguments}}
        used = [
            {"role": "assistant", "content": None, "tool_calls": [call]},
            {"role": "tool", "content": "the sum is 3"},
        ]
        return [*talk("Add"), *used, {"role": "assistant", "content": "Three."}]

    given = [calling(a=1), calling(b="two")]
    chat(given, name=name, columns={"tools": [json.dumps(tools)] * 2}, chat_template=unmarked(CHATML))
    assert ids_and_masks(out) == trainers.apply_chat_template(
        tokenizer=SMOL, conversations=given, template=CHATML, tools=tools
    )
    assert trained_texts(trainers, SMOL, out)[0] == [
        f'<call>{{"name": "add", "arguments": {{"a": 1}}}}</call>{END}',
        f"Three.{END}",
    ]
    assert shardsmith.verify(out).ok


def test_earlier_reasoning_is_dropped_and_the_last_is_trained(chat, out, trainers):
    inline = talk("a", "<think>one</think>\n\nfirst", "b", "<think>two</think>\n\nsecond")
    field = [
        message | {"reasoning": "why"} if message["role"] != "user" else message for message in talk("a", "b", "c", "d")
    ]
    chat([inline, field], name="in.jsonl", chat_template=FORGETFUL)
    assert trained_texts(trainers, SMOL, out) == [
        [f"first{END}", f"<think>two</think>\n\nsecond{END}"],
        [f"b{END}", f"<think>why</think>d{END}"],
    ]


def test_content_as_a_list_of_parts(chat, out, trainers, styles):
    parts = [{"type": "text", "text": " One "}, {"type": "text", "text": "two"}]
    image = [{"type": "image", "text": None}]
    tokenizer, template = styles["gemma"]
    assert chat([talk(parts, parts), talk(image, parts)], tokenizer, chat_template=template).rejects == {
        "unsupported_content": 1
    }
    assert ids_and_masks(out) == trainers.apply_chat_template(
        tokenizer=tokenizer, conversations=[talk(parts, parts)], template=template
    )
    shutil.rmtree(out)
    chat([talk(parts, parts)])
    assert trained_texts(trainers, SMOL, out) == [[f" One two{END}"]]


def test_every_layout_and_kind_of_input_gives_the_same_row(tmp_path, out, trainers):
    messages = [{"role": "system", "content": "Be brief."}, *talk("Hi", "Yo")]
    speakers = [
        {"from": who, "value": each["content"]} for who, each in zip(["system", "human", "gpt"], messages, strict=True)
    ]
    for suffix in "parquet", "jsonl":
        folder = tmp_path / "in" / suffix
        write_chat(folder / f"messages.{suffix}", [messages], prompt=["Hi"])
        write_chat(folder / f"sharegpt.{suffix}", [speakers], "conversations")
        write_chat(folder / f"system.{suffix}", [speakers[1:]], "conversations", system=["Be brief."])
        write_chat(folder / f"strings.{suffix}", ["Yo"], "completion", prompt=["Hi"], system=["Be brief."])
        write_chat(folder / f"lists.{suffix}", [messages[2:]], "completion", prompt=[messages[:2]])
        write_chat(folder / f"json.{suffix}", [json.dumps(messages)])
    datasets.Dataset.from_dict({"messages": [messages]}).save_to_disk(tmp_path / "in/saved")
    mixed = [*messages[:2], {"role": "assistant", "content": [{"type": "text", "text": "Yo"}]}]
    datasets.Dataset.from_list([{"messages": mixed}], on_mixed_types="use_json").to_parquet(
        tmp_path / "in/mixed.parquet"
    )
    shardsmith.run(tmp_path / "in", out, SMOL, chat_template=CHATML)
    assert (
        ids_and_masks(out)
        == trainers.apply_chat_template(tokenizer=SMOL, conversations=[messages], template=CHATML) * 14
    )


def test_which_turns_are_trained(chat, tmp_path, out, trainers):
    given = talk("a", "b", "c", "d", "e")
    chat([given], train_on="last")
    assert trained_texts(trainers, SMOL, out) == [[f"d{END}"]]
    shardsmith.run(tmp_path / "in.parquet", tmp_path / "all", SMOL, train_on="all")
    assert [row["labels"] for row in rows(tmp_path / "all")] == ids(out)
    write_chat(tmp_path / "context/a.jsonl", [given[3:4]], "completion", prompt=[given[:3]])
    write_chat(tmp_path / "context/b.parquet", [[each | {"weight": int(each["content"] != "d")} for each in given]])
    shardsmith.run(tmp_path / "context", tmp_path / "some", SMOL)
    assert trained_texts(trainers, SMOL, tmp_path / "some") == [[f"d{END}"], [f"b{END}"]]


def test_a_long_conversation_is_cut_back_to_whole_turns(chat, out, trainers):
    given = [talk("a", "b", "c", "long " * 30), talk("a", "long " * 30), talk("a"), talk("a", "b")]
    result = chat(given, chat_template=CHATML, pad_to=20)
    assert [(row["row"], row["reason"]) for row in rejects(out)] == [(1, "nothing_trained"), (2, "nothing_trained")]
    assert ("--max-length" in rejects(out)[0]["detail"], rejects(out)[1]["excerpt"]) == (
        True,
        f"<|im_start|>user\na{END}\n",
    )
    assert trained_texts(trainers, SMOL, out) == [[f"b{END}"]] * 2
    assert [sum(row["attention_mask"]) for row in rows(out)] == [12, 13]
    assert result.repairs == {"padded": 2, "turns_dropped": 1}
    assert shardsmith.verify(out).ok


def test_rows_that_cannot_be_proven_are_rejected_with_the_reason(chat, out):
    call = {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "f", "arguments": {}}}]}
    cases = [
        (talk("a", "b"), None),
        ([*talk("a"), *talk("a", "b")], "template_error"),
        ([*talk("a"), call], "unproven_turn"),
        ([*talk("a"), call | {"content": "I use f"}], "unproven_turn"),
        ([*talk("a", "b", "c"), {"role": "Assistant", "content": "d"}], "invalid_messages"),
        ([{"role": "User", "content": "a"}, {"role": "assistant", "content": "b"}], "invalid_messages"),
        (talk("a", None), "invalid_messages"),
        (talk("a", 5), "invalid_messages"),
        ([{"from": "somebody", "value": "a"}], "invalid_messages"),
        ([{"role": "user</s>", "content": "a"}], "invalid_messages"),
        ("not a list", "invalid_messages"),
        ([], "empty"),
        (None, "empty"),
        (talk("a", "\ud800"), "invalid_utf8"),
        (talk("a", "\U0010fffe\U00100002"), "reserved_text"),
        (talk("a", "b" * 200), "too_large"),
    ]
    options = {"chat_template": INST, "max_document_bytes": 100}
    chat([messages for messages, _ in cases], MATERIAL / "mistral", "in.jsonl", **options)
    assert [row["reason"] for row in rejects(out)] == [reason for _, reason in cases[1:]]
    assert rejects(out)[0]["detail"] == "Roles must alternate"


def test_bad_bytes_cost_one_row(chat, out):
    contents = pa.array([b"a", b"b", b"a", b"\xed\xa0\x80", b"a", b"b\x04c"]).view(pa.string())
    structs = pa.StructArray.from_arrays([pa.array(["user", "assistant"] * 3), contents], ["role", "content"])
    assert chat(pa.ListArray.from_arrays([0, 2, 4, 6], structs)).rejects == {"invalid_utf8": 1, "roundtrip_mismatch": 1}


def test_special_tokens_that_are_not_ascii_keep_their_ids(chat, out, trainers):
    template = (
        "<｜begin▁of▁sentence｜>{% for m in messages %}{% if m.role == 'assistant' %}<｜Assistant｜>"
        "{% generation %}{{ m.content }}<｜end▁of▁sentence｜>{% endgeneration %}"
        "{% else %}<｜User｜>{{ m.content }}{% endif %}{% endfor %}"
    )
    given = conversations(30)
    chat(given, MATERIAL / "deepseek", chat_template=template)
    assert ids_and_masks(out) == trainers.apply_chat_template(
        tokenizer="deepseek", conversations=given, template=template
    )


def test_reasoning_in_a_turn_of_its_own_is_one_span_with_the_answer(chat, out, trainers):
    template = (
        "{% for m in messages %}{% if m.thinking %}<|im_start|>assistant thinks {{ m.thinking }}<|im_end|>{% endif %}"
        "<|im_start|>{{ m.role }} says {{ m.content }}<|im_end|>{% endfor %}"
    )
    chat(
        [[*talk("Capital?"), {"role": "assistant", "content": "Paris", "thinking": "Paris it is"}]],
        name="in.jsonl",
        chat_template=template,
    )
    assert trained_texts(trainers, SMOL, out) == [[f" thinks Paris it is{END}<|im_start|>assistant says Paris{END}"]]


def test_a_token_between_the_text_and_the_end_of_the_turn(chat, out, trainers):
    chat([talk("a", "b")], chat_template=CHATML.replace("{{- '<|im_end|>' }}", "{{- '<file_sep><|im_end|>' }}"))
    assert trained_texts(trainers, SMOL, out) == [[f"b<file_sep>{END}"]]


def test_a_turn_that_the_template_leaves_open_is_not_run_into_the_next(chat, out):
    template = (
        "{% for m in messages %}### {{ m.role }}: {{ m.content }}{{ eos_token if loop.last else ' ' }}{% endfor %}"
    )
    result = chat([talk("q", "a", "Thanks"), talk("q", "a")], MATERIAL / "mistral", chat_template=template)
    assert (result.kept, result.rejects) == (1, {"unproven_turn": 1})


def test_turns_with_no_users_turn_before_them(chat, out):
    template = INST.replace("(m.role == 'user') != loop.index is odd", "false")
    answer = {"role": "assistant", "content": "More."}
    chat([[answer, *talk("a", "b")], [*talk("a", "b"), answer]], MATERIAL / "mistral", chat_template=template)
    assert shardsmith.verify(out).conversations == 2


@pytest.mark.slow
def test_tiktoken(chat, out):
    special = {"<|im_start|>": 100264, END: 100265}
    given = conversations(30)
    for convert in True, False:
        shutil.rmtree(out, ignore_errors=True)
        tokenizer = {"base": "cl100k_base", "special_tokens": special, "convert": convert}
        chat([*given, talk(END, "a")], tokenizer, chat_template=CHATML)
        encode = tiktoken.get_encoding("cl100k_base").encode_ordinary
        turns = [
            [[100264, *encode(f"{m['role']}\n{m['content']}"), 100265, 198] for m in each]
            for each in [*given, talk(END, "a")]
        ]
        assert ids(out) == list(map(joined, turns))
        assert rows(out)[-1]["labels"][-4:] == [-100, 64, 100265, -100]
        assert shardsmith.verify(out).conversations == 31


def test_prompt_and_completion_without_a_template(tmp_path, out):
    source = write_chat(tmp_path / "in.jsonl", [" world"], "completion", prompt=["Hello"])
    with pytest.raises(shardsmith.ConfigError, match=r"has no chat template.*chat_template"):
        shardsmith.run(source, out, GPT2)
    shardsmith.run(source, out, GPT2, chat_template="none")
    assert (ids(out), rows(out)[0]["labels"]) == ([[15496, 995, GPT2_EOS]], [-100, 995, GPT2_EOS])
    shardsmith.run(source, tmp_path / "mistral", MATERIAL / "mistral", chat_template="none")
    assert ids(tmp_path / "mistral") == [[1, 22557, 1526, 2]]
    assert shardsmith.verify(tmp_path / "mistral").ok


def test_the_date_is_fixed_and_variables_reach_the_template(chat, out, trainers):
    template = "{{ strftime_now('%d %b %Y') }} {{ mood }}" + CHATML
    chat([talk("a", "b")], chat_template=template, chat_template_kwargs={"mood": "calm"})
    assert trainers.decode(tokenizer=SMOL, sequences=ids(out))[0].startswith("26 Jul 2024 calm<|im_start|>")
    for changed, words in (
        ({"chat_date": "2030-01-01"}, "chat_date"),
        ({"train_on": "last"}, "train_on"),
        ({}, "variables"),
    ):
        with pytest.raises(shardsmith.ConfigError, match=f"another recipe: .*{words}"):
            shardsmith.run(out.parent / "in.parquet", out, SMOL, chat_template=template, **changed)
    assert (out / "tokenizer/chat_template.jinja").read_text() == template


def test_where_a_template_comes_from(chat, tmp_path, out, trainers):
    named = [{"name": "default", "template": "plain" + CHATML}, {"name": "tool_use", "template": "tools" + CHATML}]
    folder = edited("smollm-instruct", tmp_path / "t", "tokenizer_config.json", chat_template=named)
    (tmp_path / "mine.j2").write_bytes(("\ufeffmine" + CHATML).replace("\n", "\r\n").encode())

    def starts(**options):
        shutil.rmtree(out, ignore_errors=True)
        chat([talk("a", "b")] * 2, folder, "in.jsonl", {"tools": [None, [{"name": "f"}]]}, **options)
        return [text.partition("<")[0] for text in trainers.decode(tokenizer=SMOL, sequences=ids(out))]

    assert starts() == ["plain", "tools"]
    (folder / "chat_template.jinja").write_text("file" + CHATML)
    assert starts() == ["file", "file"]
    assert starts(chat_template=tmp_path / "mine.j2") == ["mine", "mine"]


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{% for %}", "line 1"),
        ("{% for m in messages %}{{ m.content }}\n{% endfor %}", "no special token after"),
        ("{{ messages[0].content }}<|im_end|>", "does not write the assistant's message"),
        ("{{ messages.__class__.__mro__ }}" + CHATML, "unsafe"),
        ("{{ messages.append(1) }}" + CHATML, "unsafe"),
        ("{% include 'other' %}", "no loader"),
        ("{{ ['a', 'b'] | random }}" + CHATML, "No filter named 'random'"),
        ("missing.jinja", "does not exist"),
    ],
)
def test_a_template_that_is_of_no_use_stops_the_run(chat, out, template, message):
    with pytest.raises(shardsmith.ConfigError, match=message):
        chat([talk("a", "b")], chat_template=template)
    assert not out.exists()


LOOKS = [
    "{{ c | length }}",
    "{{ 'long' if c | length > 3 }}",
    "{{ 'some' if c | length > 0 }}",
    "{{ c | upper }}",
    "{{ c.title() }}",
    "{{ c | tojson }}",
    "{{ [c] }}",
    "{{ c[:2] }}",
    "{{ c[-1] }}",
    "{{ c[0] }}",
    "{{ 'y' if c[0] == 'y' }}",
    "{{ ('ab' + c + 'cd')[1:-1] }}",
    "{{ ('ab' + c)[3:] }}",
    "{{ 'joined' if ('x' + c).startswith('xyes') }}",
    "{{ {'c': c} | tojson(indent=2) | length }}",
    "{{ (c | tojson | safe) + c }}",
    "{{ '%5s' % c }}",
    "{{ '{:>9}'.format(c) }}",
    "{{ 'has' if 'yes' in c }}",
    "{{ 'part' if c in 'a Word' }}",
    "{{ 'listed' if c in ['a', '7'] }}",
    "{{ 'same' if c == messages[-1].content }}",
    "{{ 'is' if c == 'a' }}",
    "{{ 'twin' if {'content': c} == {'content': messages[1].content} }}",
    "{{ 'before' if c < 'W' }}",
    "{{ 'seam' if 'sW' in 'yes' + c }}",
    "{{ 'starts' if c.startswith(('yes', 'No')) }}",
    "{{ 'ends' if (c + '.').endswith('s.') }}",
    "{{ c.replace('\\n', ' ') }}",
    "{{ c | replace('yes', 'no') }}",
    "{{ c.split() | length }}",
    "{{ c.split('\\n')[0] }}",
    "{{ c.strip('a7') or 'gone' }}",
    "{{ (' ' + c + '\\n').rstrip() }}",
    "{{ c.find('e') }}",
    "{% for letter in c %}.{% endfor %}",
    "{{ 'digits' if c.isdigit() }}",
    "{{ 'low' if c is lower }}",
    "{{ {'a': 1, '7': 2}[c] | default(0) }}",
    "{{ messages | selectattr('content', 'equalto', 'a') | list | length }}",
    "{{ messages | map(attribute='content') | unique | list | length }}",
    "{{ '<' | safe + c }}",
    "{% set kept %}{{ c }}{% endset %}{{ kept | length }}",
    "{% filter upper %}{{ c }}{% endfilter %}",
    "{% set ns = namespace(c=c) %}{{ ns.c | wordcount }}",
]


@pytest.mark.parametrize("look", LOOKS)
def test_a_template_that_looks_at_the_content_is_never_cut_short(chat, out, trainers, look):
    """Rows of one shape share a traced rendering, and only the first is compared with Jinja's. So that one is bland."""
    template = "{% set c = messages[0].content %}" + look + CHATML
    given = [
        talk("bland text", "b"),
        *(talk(each[-1]["content"], "a") for each in conversations(60, pieces=["yes", "\n", "<", '"'])),
    ]
    chat(given, chat_template=template)
    assert ids_and_masks(out) == trainers.apply_chat_template(tokenizer=SMOL, conversations=given, template=template)


def test_text_and_conversations_share_an_output(tmp_path, out):
    write(tmp_path / "in/a.parquet", ["Hello"])
    write_chat(tmp_path / "in/b.jsonl", [talk("a", "b")])
    shardsmith.run(tmp_path / "in", out, SMOL)
    assert (rows(out)[0]["labels"], rows(out)[1]["labels"][-4:]) == ([19556, 2], [-100, 82, 2, -100])
    assert shardsmith.verify(out).conversations == 1
    source = write_chat(tmp_path / "both.parquet", [talk("a", "b")], text=["Hello"])
    with pytest.raises(shardsmith.ConfigError, match="text_column='text' or chat_column='messages'"):
        shardsmith.run(source, tmp_path / "o", SMOL)
    assert shardsmith.run(source, tmp_path / "text", SMOL, text_column="text").tokens == 2
    assert shardsmith.run(source, tmp_path / "chat", SMOL, chat_column="messages").trained_tokens == 2


def test_masks_reach_the_formats_that_hold_them(chat, tmp_path, out, trainers, styles):
    llama, given = styles["llama"][0], conversations(10)
    expected = trainers.apply_chat_template(tokenizer=llama, conversations=given, template=LLAMA)
    chat(given, llama, format="datatrove")
    assert list(shard_paths(out)[0].with_suffix(".ds.loss").read_bytes()) == joined(row["mask"] for row in expected)

    shardsmith.run(tmp_path / "in.parquet", tmp_path / "olmo", llama, format="olmo")
    path, stream = shard_paths(tmp_path / "olmo")[0], joined([*row["ids"], 128001] for row in expected)
    options = {"seq_len": len(stream), "dtype": "uint32", "eos": 128001, "pad": 128004, "vocab_size": 128256}
    read = trainers.read_olmo(paths=[path], label_mask_paths=[path.with_suffix(".mask")], **options)
    assert read == {"windows": [stream], "label_masks": [joined([*row["mask"], 0] for row in expected)]}

    for name in "megatron", "llmc":
        with pytest.raises(shardsmith.ConfigError, match=r"holds no loss mask.*train_on='all'"):
            shardsmith.run(tmp_path / "in.parquet", tmp_path / name, llama, format=name)
        shardsmith.run(tmp_path / "in.parquet", tmp_path / name, llama, format=name, train_on="all")
    assert np.fromfile(shard_paths(tmp_path / "megatron")[0], "<i4").tolist() == joined(row["ids"] for row in expected)
    for name in "out", "olmo", "megatron", "llmc":
        assert shardsmith.verify(tmp_path / name).conversations == 10


def test_olmo_refuses_turns_that_end_in_eos(chat, out):
    with pytest.raises(shardsmith.ConfigError, match="OLMo finds documents by EOS"):
        chat([talk("a", "b")], format="olmo")
    with pytest.raises(shardsmith.DataError, match="its row 1 is a conversation with EOS before its end"):
        chat([talk("a", "b"), talk("a", "b", "c", "d")], MATERIAL / "mistral", format="olmo", chat_template=INST)
    shutil.rmtree(out)
    assert chat([talk("a", "b")], format="olmo", eos="<|endoftext|>").repairs == {"eos_appended": 1}


def test_trls_collator_reads_the_output_as_it_is(chat, out, trainers):
    chat(conversations(5))
    batch = trainers.collate_with_trl(folder=out, pad=2)
    width = max(map(len, ids(out)))
    assert batch["labels"] == [row["labels"] + [-100] * (width - len(row["labels"])) for row in rows(out)]
    assert batch["input_ids"] == [row + [2] * (width - len(row)) for row in ids(out)]


@pytest.mark.ray
def test_ray_gives_the_same_bytes(tmp_path, out):
    for part in range(3):
        write_chat(tmp_path / f"in/{part}.jsonl", conversations(50, seed=part))
    for folder, executor in (out, "ray"), (tmp_path / "local", "local"):
        done = cli(
            "run", tmp_path / "in", "-o", folder, "-t", SMOL, "--chat-template", FORGETFUL, "--executor", executor
        )
        assert (done.returncode, "are trained" in done.stderr) == (0, True)
    assert contents(out) == contents(tmp_path / "local")
