"""Try a real chat template on rows of every usual kind, and judge the masks by transformers' generation prompt."""

import copy
import itertools
import json
import os
import re

import shardsmith
from tests.support import ORACLE_PACKAGES, added_token, rejects, rows

TRL_TEMPLATES = ORACLE_PACKAGES / "trl/chat_templates"
BOS, EOS = "<|bos|>", "<|eos|>"
CONTROL = re.compile(
    r"<[|｜][^<>\s'\"{}]+>|<[^<>\s'\"{}]+[|｜]>|\[/?[A-Z_]{4,}\]|<(?:start|end|beginning)_of_\w+>"
    r"|</?assistant>|<seed:[be]os>|<SPECIAL_\d+>|<sep>|\[e~\[|\]~b\]"
)
# What the models' generation configs list. The tokens that open a turn count only where nothing closes one.
STOPS = re.compile(
    r"im_end|eot_id|eom_id|end_of_turn|^<\|(end|eot|return|call|calls|role_end|message_sep|end_of_text|end_of_msg)\|>"
    r"|end▁of▁sentence|<turn\|>|<\|tool_response>|end_of_utterance|end_of_sentence|</assistant>|end_sampling"
    r"|assistant_end|tools_suffix|seed:eos|SPECIAL_12|<sep>$|\[e~\[|hy_eos",
    re.IGNORECASE,
)
WORD = re.compile(r"(?:SYS|USR|ANS|THK|PRE|ARG|RES)\d+")
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "get_weather",
            "description": "Weather of a city",
            "parameters": {
                "type": "object",
                "properties": {"city": {"type": "string", "description": "The city"}},
                "required": ["city"],
            },
        },
    }
]


def user(number):
    return {"role": "user", "content": f'Is "é" USR{number}'}


def answer(number, **more):
    return {"role": "assistant", "content": f"ANS{number} it is.", **more}


def thinking(number):
    return answer(number, **dict.fromkeys(["reasoning_content", "thinking", "reasoning"], f"THK{number} let me see."))


def calling(*numbers, content="", spell=lambda arguments: arguments):
    functions = {number: {"name": "get_weather", "arguments": spell({"city": f"ARG{number}"})} for number in numbers}
    calls = [{"id": f"call0000{number}", "type": "function", "function": each} for number, each in functions.items()]
    return {"role": "assistant", "content": content, "tool_calls": calls}


def result(number):
    return {"role": "tool", "tool_call_id": f"call0000{number}", "name": "get_weather", "content": f"RES{number}"}


CONVERSATIONS = {
    "plain": [user(1), answer(1)],
    "multi-turn": [user(1), answer(1), user(2), answer(2), user(3), answer(3)],
    "system": [{"role": "system", "content": "Be brief, SYS1"}, user(1), answer(1)],
    "reasoning": [user(1), thinking(1), user(2), thinking(2)],
    "inline reasoning": [user(1), answer(1) | {"content": "<think>\nTHK1 let me see.\n</think>\n\nANS1 it is."}],
    "call": [user(1), calling(1)],
    "tool loop": [user(1), calling(1), result(1), answer(1), user(2), answer(2)],
    "text and call": [user(1), calling(1, content="PRE1 checking."), result(1), answer(1)],
    "parallel calls": [user(1), calling(1, 2), result(1), result(2), answer(1)],
    "string arguments": [user(1), calling(1, content=None, spell=json.dumps), result(1), answer(1)],
}


def tools_of(messages):
    return TOOLS if any("tool_calls" in message for message in messages) else None


def stand_in(template, folder, special_tags=False, rendering=""):
    """Write a tokenizer of single bytes that has a template's control tokens. Return its stop tokens."""
    controls = {*CONTROL.findall(template + rendering), BOS, EOS}
    if re.search(r"""['"]<\|['"]""", template):
        controls |= {"<|system|>", "<|user|>", "<|assistant|>"}
    stops = {token for token in controls if STOPS.search(token)}
    if "<|observation|>" in controls:
        stops |= {"<|user|>", "<|observation|>"}
    tags = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
    ids = {token: 256 + at for at, token in enumerate([*sorted(controls), *tags])}
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": True}
    # GPT-2's spelling of bytes moves those that do not print to the characters from 256 on.
    hidden = [byte for byte in range(256) if byte < 33 or 126 < byte < 161 or byte == 173]
    vocabulary = {chr(256 + hidden.index(byte) if byte in hidden else byte): byte for byte in range(256)}
    files = {
        "tokenizer.json": {
            "version": "1.0",
            "added_tokens": [added_token(token, id, special_tags or token not in tags) for token, id in ids.items()],
            "normalizer": None,
            "pre_tokenizer": byte_level,
            "post_processor": None,
            "decoder": byte_level,
            "model": {"type": "BPE", "vocab": vocabulary, "merges": []},
        },
        "tokenizer_config.json": {"bos_token": BOS, "eos_token": EOS, "chat_template": template},
        "generation_config.json": {"eos_token_id": [ids[token] for token in sorted({*stops, EOS})]},
    }
    folder.mkdir(parents=True)
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    return sorted({*stops, EOS})


def added_ids(folder):
    return {
        token["content"]: token["id"] for token in json.loads((folder / "tokenizer.json").read_text())["added_tokens"]
    }


def marked(folder, output):
    """Return each kept row by its number, as its text and the character ranges of its trained spans."""
    pieces = {byte: bytes([byte]) for byte in range(256)} | {
        id: text.encode() for text, id in added_ids(folder).items()
    }
    found = {}
    for row in rows(output):
        text, spans = "", []
        pairs = zip(row["input_ids"], row["labels"], strict=True)
        for trained, group in itertools.groupby(pairs, lambda pair: pair[1] != -100):
            start, text = len(text), text + b"".join(pieces[id] for id, _ in group).decode()
            if trained:
                spans.append((start, len(text)))
        found[row["row"]] = text, spans
    return found


def forms_of(messages):
    """Yield a conversation in each form that a template may expect."""
    calls = tools_of(messages)
    for as_parts, as_text, empty in itertools.product((False, True), (False, True), ("", None)):
        if not calls and (as_text or empty is None):
            continue
        form = copy.deepcopy(messages)
        for message in form:
            for call in message.get("tool_calls", ()):
                arguments = call["function"]["arguments"]
                arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
                call["function"]["arguments"] = json.dumps(arguments) if as_text else arguments
            message["content"] = message["content"] or empty
            if as_parts and message["content"] is not None:
                message["content"] = [{"type": "text", "text": message["content"]}]
        yield form


def words_in(value):
    return WORD.findall(json.dumps(value))


def needed_words(messages):
    """Return the words that no template may leave out: all but those of earlier reasoning."""
    return {word for word in words_in(messages) if not word.startswith("THK") or word in words_in(messages[-1])}


def mask_faults(messages, text, spans, prompts, stops):
    """Yield what is wrong with the trained spans. `prompts` has transformers' generation prompt for each turn."""
    trained = "\0".join(text[start:end] for start, end in spans)
    for message in messages:
        for word in words_in(message):
            if word in text and (word in trained) != (message["role"] == "assistant"):
                yield f"{word} is {'' if word in trained else 'not '}trained"
    for start, end in spans:
        if not text[start:end].endswith(tuple(stops)):
            yield f"{text[start:end]!r} ends in no stop token"
        if re.search("|".join(map(re.escape, stops)), WORD.split(text[start:end])[-1]).end() != len(
            WORD.split(text[start:end])[-1]
        ):
            yield f"{text[start:end]!r} runs past its stop token"
    for number, prompt in prompts.items():
        before = words_in(messages[number - 1])[-1]
        first = min(text.index(word) for word in words_in(messages[number]) if word in text)
        start = next((start for start, end in spans if start <= first < end), None)
        # Gemma writes the text of a call's message after the result, where it opens the next span.
        if prompt is None or start is None or "PRE" in text[start:first]:
            continue
        # The two may differ before the header, but not in the last token before the span.
        tail, rendered = prompt.rpartition(before)[2], text[:first].rpartition(before)[2]
        untrained = text[:start].rpartition(before)[2]
        shared = os.path.commonprefix([tail, rendered])  # noqa: RUF071
        if shared != tail:
            shared = re.sub(r"<[^<>\s]*$", "", shared)
        if untrained != shared and not (
            len(untrained) > len(shared) and squeezed(tail).startswith(squeezed(untrained))
        ):
            yield f"the span of message {number} starts after {untrained!r}, and the prompt ends in {tail!r}"


def squeezed(text):
    return "".join(text.split())


def run_all(folder):
    """Run every kind of row with the tokenizer in `folder`. Return the kept ones by kind, as `marked` does."""
    lines = [json.dumps({"messages": each, "tools": tools_of(each)}) for each in CONVERSATIONS.values()]
    (folder / "in.jsonl").write_text("\n".join(lines))
    shardsmith.run(folder / "in.jsonl", folder / "out", folder / "tokenizer", workers=1, max_reject_share=1.0)
    kinds = list(CONVERSATIONS)
    return {kinds[number]: row for number, row in marked(folder / "tokenizer", folder / "out").items()}


def try_template(trainers, template, folder, special_tags=False):
    """Run every kind of row through a template. Return the faults, the reject of each kind, and the marked rows."""
    # Some templates put their tokens together from parts.
    rendering = trainers.render_chat(template=template, messages=CONVERSATIONS["multi-turn"]) or ""
    stops = stand_in(template, folder / "tokenizer", special_tags, rendering)
    kept, refused = run_all(folder), {row["row"]: row for row in rejects(folder / "out")}

    def render(messages, tools, prompting=False):
        variables = {"bos_token": BOS, "eos_token": EOS, "add_generation_prompt": prompting}
        return trainers.render_chat(template=template, messages=messages, tools=tools, **variables)

    faults, rejected = [], {}
    for number, (kind, messages) in enumerate(CONVERSATIONS.items()):
        tools = tools_of(messages)
        renderings = ((form, render(form, tools)) for form in forms_of(messages))
        whole = ((form, text) for form, text in renderings if text and all(w in text for w in needed_words(messages)))
        if number in refused:
            # A template that prints a list of parts as Python does has not rendered the row.
            is_good = any("'text'" not in text for _, text in whole)
            rejected[kind] = refused[number]["detail"] if is_good else None
            continue
        text, spans = kept[kind]
        # Only a stop token may be added, to a last turn that the template leaves open.
        form = next(
            (form for form, own in whole if text == own or (text.startswith(own) and spans[-1][1] == len(text))), None
        )
        if form is None or '\\"city' in text or "{'city': 'ARG" in text:
            faults.append(f"{kind}: transformers renders nothing like {text[-300:]!r}")
            continue
        turns = [at for at, message in enumerate(form) if message["role"] == "assistant"]
        prompts = {at: render(form[:at], tools, True) for at in turns}
        faults += [f"{kind}: {fault}" for fault in mask_faults(messages, text, spans, prompts, stops)]
    try:
        shardsmith.verify(folder / "out", workers=1)
    except shardsmith.DataError as error:
        faults.append(f"verify: {error}")
    return faults, rejected, kept
