"""Learn from probe conversations how a template opens and closes turns, and what forms of message it expects."""

import itertools
import os
import re
from dataclasses import dataclass, replace
from functools import cached_property

from shardsmith.chat import probes
from shardsmith.chat.messages import Conversation, Forms, Message, Rejected, parse_row
from shardsmith.chat.sentinels import LEAD, SENTINEL, Sentinels
from shardsmith.chat.template import Template, with_parts


@dataclass(frozen=True)
class TurnDelimiters:
    """How a template opens and closes the assistant's turns. Special tokens appear as sentinels."""

    forms: Forms
    header: str
    """What opens each turn of the assistant. It is empty if nothing does."""
    prompt: str
    """The usual generation prompt, from the header on."""
    implies_header: bool
    """Whether the template knows no generation prompt, so that the header stands in for it."""
    regular: bool
    """Whether the header is the same in every turn."""
    closes_user: bool
    """Whether the header is the end of the user's turn, so that a turn after any other has none."""
    closer: str
    """The token that ends the assistant's last turn."""
    stops: frozenset[str]
    text_ending: str
    """What closes an answer, if the template leaves the last one open."""
    call_ending: str
    """What closes a tool call, if the template leaves the last one open."""
    prompts_need_tools: bool
    """Whether the end of a generation prompt depends on the row's tools."""
    shows_tools: bool
    """Whether the template writes the definitions of a row's tools."""
    opening: str
    """The token with which a rendering starts, if it starts with one."""
    trailer: str
    """The last token of a rendering, if the template writes any after the one that ends the last answer."""

    @cached_property
    def stop(self) -> re.Pattern[str]:
        return re.compile("|".join(sorted(self.stops)))


def shared_start(*texts: str) -> str:
    """Return the common start of texts, without half a sentinel or half a tag."""
    common = os.path.commonprefix(texts)  # noqa: RUF071 (these are texts, not paths)
    return common if common in texts else re.sub(rf"({LEAD}|<[^<>\s]*)\Z", "", common)


def _after(text: str, probe: str) -> str:
    """Return what lies between a probe's text and the next one."""
    return re.split(r"Probe\d+x", text.rpartition(probe)[2])[0] if probe in text else ""


class _Prober:
    """Renders probe conversations, and gives an empty text for those that the template refuses."""

    def __init__(self, template: Template, sentinels: Sentinels) -> None:
        self._template, self._sentinels = template, sentinels
        self.forms = self._learn_forms()

    def render(self, messages: list[Message], prompting: bool = False, with_tools: bool = False) -> str:
        tools = probes.TOOLS if with_tools or any("tool_calls" in message for message in messages) else None
        return self._sentinels.hide(self._template.try_render(Conversation(messages, tools), prompting))

    def render_row(self, messages: list[Message], prompting: bool = False) -> str:
        return self.render(parse_row({"messages": messages}, self.forms).messages, prompting)

    def prompts_need_tools(self) -> bool:
        loop = parse_row({"messages": probes.tool_loop()}, self.forms).messages
        for history, last in (loop[:1], "Probe0x"), (loop[:3], probes.RESULT):
            prompts = [self._template.try_render(Conversation(history, tools), True) for tools in (None, probes.TOOLS)]
            if len({text.rpartition(last)[2] for text in prompts}) > 1:
                return True
        return False

    def _learn_forms(self) -> Forms:
        question, answer = probes.turns(2)
        parts = [with_parts(question), with_parts(answer)]
        text = self.render(parts)
        keeps_parts = "Probe0x" in text and "Probe1x" in text and not re.search("['\"]text", text)
        thinking = [{"type": "thinking", "thinking": probes.THOUGHT}, *parts[1]["content"]]
        forms = Forms(
            keeps_parts=keeps_parts,
            keeps_thinking_parts=keeps_parts
            and probes.THOUGHT in self.render([question, answer | {"content": thinking}]),
            keeps_function_call=self._template.reads("function_call") and not self._template.reads("tool_calls"),
        )
        if self._template.reads("tool_calls"):
            forms = self._with_call_forms(forms)
        return replace(forms, result_types=self._result_types(forms))

    def _result_types(self, forms: Forms) -> tuple[type, ...]:
        """Many templates write nothing for a tool's result that is not text, or fail on it."""
        question, call, result, answer = parse_row({"messages": probes.tool_loop()}, forms).messages
        number = 80808080
        samples = {(dict,): {"key": number}, (list,): [{"key": number}], (int, float, bool): number}
        types: list[type] = []
        for kinds, content in samples.items():
            if str(number) in self.render([question, call, result | {"content": content}, answer]):
                types += kinds
        return tuple(types)

    def _with_call_forms(self, forms: Forms) -> Forms:
        good = {}
        for as_text, content in itertools.product((False, True), (None, "")):
            text = self.render([*probes.turns(1), probes.calling(1, content, as_text)])
            turn = text.rpartition("Probe0x")[2]
            # Text must not be encoded a second time, and neither an object nor null printed as Python does.
            if probes.ARGUMENT in turn and not re.search(r"\\\"key|\{'key'|None", turn):
                good[as_text, content] = text
        if not good:
            return forms
        as_text = all(form for form, _ in good)
        no_content = tuple(content for form, content in good if form == as_text)
        # A template may treat an earlier call in another way than the last one.
        question, _, *later = probes.tool_loop()
        earlier_calls = {each: [question, probes.calling(1, each, as_text), *later] for each in no_content}
        lasting = tuple(each for each, messages in earlier_calls.items() if self.render(messages))
        no_content = lasting or no_content
        if as_text:
            return replace(forms, arguments="text", no_content=no_content)
        is_either = good.get((True, no_content[0])) == good[False, no_content[0]]
        return replace(forms, arguments="either" if is_either else "object", no_content=no_content)


def learn_delimiters(template: Template, sentinels: Sentinels, known_stops: set[str]) -> TurnDelimiters:
    """Probe a template. Raise `Rejected` if it does not write the assistant's turns so that they can be found."""
    short = sentinels.hide(template.render(Conversation(probes.turns(2))))
    if "Probe1x" not in short:
        raise Rejected("unproven_turn", "it does not write the assistant's message as it is")
    prober = _Prober(template, sentinels)
    long = prober.render_row(probes.turns(6))
    gaps = [_after(short, "Probe0x"), *(_after(long, f"Probe{at}x") for at in (0, 2, 4) if f"Probe{at + 1}x" in long)]
    waiting = _after(prober.render_row(probes.turns(1)), "Probe0x")
    prompted = _after(prober.render_row(probes.turns(1), prompting=True), "Probe0x")
    thought = [text for text in map(prober.render_row, probes.reasoning()) if probes.THOUGHT in text]
    others = [_after(text, "Probe0x") for text in thought]
    # Some templates end every rendering with the generation prompt, and some with a stop token.
    beyond = waiting[len(shared_start(waiting, *gaps)) :].strip()
    tail, between = _after(short, "Probe1x"), _after(long, "Probe1x")
    # Such a prompt may be shorter than what precedes an answer. The sign is that it also follows the last answer.
    last = tail[len(shared_start(tail, between)) :].strip()
    always_prompts = bool(last and between) and waiting.rstrip().endswith(last) and last in gaps[0]
    if prompted != waiting or always_prompts or (beyond and beyond[:2] not in known_stops):
        others.append(prompted)
    common = shared_start(*gaps, *others)
    # Mistral's [/INST] closes the user's turn and opens the assistant's at once.
    own = common[len(shared_start(common, waiting)) :]
    if not own.strip() and (stops_at := [common.rfind(stop) for stop in known_stops if stop in common]):
        own = common[max(stops_at) + 2 :]
    header = own if own.strip() else common
    if len(header.strip()) < 2 or "Probe0x" not in short:
        header = ""
    core = header.strip()
    # A lone token that also opens each block within a turn is the model's to write.
    opens_blocks = bool(SENTINEL.fullmatch(core)) and any(core in _after(text, probes.THOUGHT) for text in thought)

    closer, text_ending = _find_closer(tail, between, core, known_stops)
    stops = {closer, *known_stops}
    call_closer, call_ending = _find_call_closer(prober, stops) if template.reads("tool_calls") else (None, "")
    return TurnDelimiters(
        forms=prober.forms,
        header=header,
        prompt=prompted[prompted.rindex(core) :] if core and core in prompted else header.lstrip(),
        implies_header=bool(core) and not template.reads("add_generation_prompt") and not opens_blocks,
        regular=len(set(gaps[1:3])) <= 1,
        closes_user=not own.strip(),
        closer=closer,
        stops=frozenset({*stops, call_closer or closer}),
        text_ending=text_ending,
        call_ending=call_ending,
        prompts_need_tools=prober.prompts_need_tools(),
        shows_tools=probes.FUNCTION in prober.render(probes.turns(2), with_tools=True),
        opening=short[:2] if short.startswith(LEAD) else "",
        trailer="".join(SENTINEL.findall(tail.partition(closer)[2])[-1:]),
    )


def _ending(open_tail: str, closed_tail: str, stops: set[str]) -> str:
    """Return what a closed turn has beyond an open one, through its stop token."""
    found = re.search("|".join(stops), closed_tail) if stops else None
    if not found or not closed_tail[: found.start()].startswith(open_tail):
        return ""
    return closed_tail[len(open_tail) : found.end()]


def _find_closer(tail: str, between: str, header: str, known_stops: set[str]) -> tuple[str, str]:
    """Return the token that ends the last answer, and the text to append if the template leaves that answer open."""
    closing = SENTINEL.findall(tail)
    if known := [sentinel for sentinel in closing if sentinel in known_stops]:
        # Some templates close the text with one token, and the turn with the next.
        in_every_turn = [sentinel for sentinel in known if sentinel in between]
        shared = SENTINEL.findall(shared_start(tail, between))
        if in_every_turn or not shared:
            return (in_every_turn or known)[0], ""
    # GLM's turns end in the token that opens the next one, so its last turn has none.
    elif ending := _ending(tail, between, known_stops):
        return ending[-2:], ending
    if not closing:
        raise Rejected(
            "unclosed_turn",
            "it writes no special token after the assistant's last message, "
            "and none after earlier ones that generation_config.json lists under eos_token_id",
        )
    own = shared_start(tail.partition(header)[0] if header else tail, between)
    return (SENTINEL.findall(own)[-1:] or closing)[0], ""


def _find_call_closer(prober: _Prober, stops: set[str]) -> tuple[str | None, str]:
    """Return the token that ends only tool calls, if there is one, and the text that closes an open last call."""
    loop = probes.tool_loop()
    tail = _after(prober.render_row(loop[:2]), probes.ARGUMENT)
    if not tail or any(stop in tail for stop in stops):
        return None, ""
    two_calls = prober.render_row(probes.tool_loop(2)[:2])
    for closed in prober.render_row(loop), two_calls:
        if ending := _ending(tail, _after(closed, probes.ARGUMENT), stops):
            return None, ending
    # Gemma's model stops at the token that opens the tool's result, which follows the last call only.
    last = tail.rstrip()[-2:]
    if SENTINEL.fullmatch(last) and two_calls.rpartition("Probe0x")[2].count(last) == 1:
        return last, ""
    return None, ""
