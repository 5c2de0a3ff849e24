"""Find the chat template in the options or in a tokenizer's files, and check that it can be used."""

import json
import re
from dataclasses import replace
from datetime import date
from pathlib import Path
from typing import Any

import msgspec

from shardsmith.chat import probes
from shardsmith.chat.messages import Conversation, Rejected, parse_row
from shardsmith.chat.reference import ReferenceRenderer
from shardsmith.chat.sandbox import LimitExceeded
from shardsmith.chat.sentinels import MAX_SENTINELS, SENTINEL
from shardsmith.chat.spec import Chat
from shardsmith.chat.template import TemplateSource
from shardsmith.config.groups import ChatConfig, TokenizerConfig
from shardsmith.core.digests import digest
from shardsmith.core.errors import ConfigError, redact
from shardsmith.core.recipe import ChatRecipe
from shardsmith.core.tokenizer_files import TEMPLATE_FILES
from shardsmith.storage import Location
from shardsmith.tokenizer.backend import Files
from shardsmith.tokenizer.encoder import Encoder
from shardsmith.tokenizer.special import turn_ends

MASKING_VERSION = 2
_PLAIN = "{% for m in messages %}{{ m.content }}{% if m.role == 'assistant' %}{{ eos_token }}{% endif %}{% endfor %}"
_CONTROL = re.compile(r"<[|｜].*>|<.*[|｜]>|\[/?[A-Z_]+\]")
_ROLES = ("bos", "eos", "unk", "sep", "pad", "cls", "mask")


class UnusableTemplate(ConfigError):
    """A template does not write the assistant's turns in a way that gives a checked loss mask."""

    fix = (
        "It must render a user's and an assistant's message, and end the latter with a special token of this "
        "tokenizer. Give another with --chat-template."
    )

    def __init__(self, fact: str) -> None:
        super().__init__(f"{fact} {self.fix}")
        self.fact = fact


def find_chat(encoder: Encoder, config: TokenizerConfig) -> Chat | None:
    """Return the template with its settings, or None if there is none. Raise `UnusableTemplate` if it is unusable."""
    rules = ChatConfig.take_from(config)
    stored = json.loads(encoder.spec.files["tokenizer_config.json"])
    templates, origin = _load_templates(encoder.spec.files, stored, config.chat_template)
    if "default" not in templates:
        return None
    named = {f"{role}_token": stored.get(f"{role}_token") for role in _ROLES}
    variables = {name: each.get("content") if isinstance(each, dict) else each for name, each in named.items() if each}
    if config.bos is False:
        variables["bos_token"] = ""
    elif encoder.spec.declared_bos is not None:
        variables.setdefault("bos_token", encoder.backend.id_to_token(encoder.spec.declared_bos))
    variables |= config.chat_template_kwargs
    # Unused variables are left out, so that a new pad token, say, does not change the template's digest.
    variables = {name: value for name, value in variables.items() if any(name in text for text in templates.values())}
    try:
        day = date.fromisoformat(rules.chat_date).isoformat()
        content = json.dumps([templates, variables], sort_keys=True)
    except (ValueError, TypeError):
        raise ConfigError(
            "--chat-date takes YYYY-MM-DD, and the template's variables plain values. Correct them."
        ) from None

    stops = turn_ends(encoder.backend, encoder.spec.stops) | {encoder.spec.special.eos.text: encoder.roles.eos}
    tokens = encoder.reserved | {text: id for text, id in stops.items() if text not in encoder.spec.allowed}
    adds_bos = encoder.roles.bos is not None and (templates["default"] == _PLAIN or bool(config.bos))
    recipe = ChatRecipe(
        template=digest(content.encode()),
        date=day,
        train_on=rules.train_on,
        adds_bos=adds_bos,
        drop_reasoning=rules.drop_reasoning,
    )
    source = TemplateSource(templates, variables, day)
    chat = Chat(source, origin, tokens, frozenset(stops.keys() & tokens.keys()), recipe)
    try:
        if not 0 < len(tokens) <= MAX_SENTINELS:
            raise Rejected("template_error", f"the tokenizer has {len(tokens):,} special tokens to write it with")
        chat = _adapt_source(chat)
        if structural := _find_structural_tokens(chat, encoder):
            chat = _update(chat, tokens=chat.tokens | structural)
        # With --train-on all, every version trains the same tokens.
        if rules.train_on == "all" or _masks_as_version_1(chat):
            return chat
        return _update(chat, recipe=msgspec.structs.replace(recipe, masking=MASKING_VERSION))
    except (Rejected, LimitExceeded) as error:
        raise UnusableTemplate(f"The chat template ({origin}) cannot be used: {error}.") from None


def _update(chat: Chat, **changes: Any) -> Chat:
    """Return a changed copy that keeps the compiled template, and the delimiters unless the tokens change."""
    changed = replace(chat, **changes)
    kept = ("template",) if "tokens" in changes else ("template", "sentinels", "delimiters")
    vars(changed).update({name: vars(chat)[name] for name in kept if name in vars(chat)})
    return changed


def _adapt_source(chat: Chat) -> Chat:
    """Some templates fail on a plain conversation unless they get content in parts, a list of tools, or reasoning."""
    try:
        _ = chat.delimiters
    except Rejected as error:
        for need in "needs_parts", "needs_tools", "needs_reasoning":
            adapted = replace(chat, source=replace(chat.source, **{need: True}))  # type: ignore[arg-type]
            try:
                if adapted.delimiters.forms.keeps_parts or not adapted.source.needs_parts:
                    return adapted
            except Rejected as later:
                # An unclosed turn is a more useful error than the failure of the plain form.
                error = later if later.reason == "unclosed_turn" else error
        raise error from None
    return chat


def _find_structural_tokens(chat: Chat, encoder: Encoder) -> dict[str, int]:
    """Return the added tokens that the template uses for structure, though the tokenizer does not call them special.

    Those are the tokens between plain messages, and any other that it writes and that looks like a control token.
    Tags such as `<think>` and `<tool_call>` are not among them, since datasets write those into messages on purpose.
    """
    others = {
        text: id
        for text, id in encoder.backend.added.items()
        if text not in chat.tokens and text not in encoder.spec.allowed and len(text.strip()) > 2
    }
    if not others:
        return {}
    frames = ""
    for messages in probes.turns(4), [probes.SYSTEM, *probes.turns(2)]:
        frames += chat.template.try_render(Conversation(messages)).partition("Probe")[2]
    structural = {}
    for text, id in others.items():
        is_control = _CONTROL.fullmatch(text) and (text in chat.template.text or text in frames)
        is_delimiter = text in frames and text[0] in "<[" and text[-1] in ">]"
        if (is_control or is_delimiter) and not re.search(r"think\w*[>\]]", text, re.IGNORECASE):
            structural[text] = id
    return structural


def _load_templates(files: Files, config: dict[str, Any], given: str | None) -> tuple[dict[str, str], str]:
    if given == "none":
        return {"default": _PLAIN}, "none"
    if given is not None and re.search(r"\{[{%]", given):
        return {"default": given}, "--chat-template"
    if given is not None:
        location = Location.of(f"{given}/{TEMPLATE_FILES['default']}" if Path(given).is_dir() else given)
        if (data := location.read()) is None:
            raise ConfigError(f"The chat template {location} does not exist. Give a file, Jinja text, or `none`.")
        return {"default": _decode(data, str(location))}, redact(given)
    if stored := {name: _decode(files[file], file) for name, file in TEMPLATE_FILES.items() if file in files}:
        return stored, TEMPLATE_FILES["default"]
    value = config.get("chat_template")
    if isinstance(value, list):
        value = {each.get("name"): each.get("template") for each in value if isinstance(each, dict)}
    found = value if isinstance(value, dict) else {"default": value}
    return {name: text for name in TEMPLATE_FILES if isinstance(text := found.get(name), str)}, "tokenizer_config.json"


def _decode(data: bytes, name: str) -> str:
    try:
        # Jinja reads CRLF as LF, so this changes only the digest.
        return data.decode("utf-8-sig").replace("\r\n", "\n")
    except UnicodeDecodeError:
        raise ConfigError(f"The chat template {name} is not UTF-8 text. Save it as UTF-8.") from None


def _masks_as_version_1(chat: Chat) -> bool:
    """Return whether version 1 of the masking rules gives the same masks with this template as the current version.

    Version 1 started a plain answer's span at its text, and any other span after the header and the template's usual
    lead-in, such as an empty reasoning block. It ended every span at the first stop token.
    """
    delimiters, renderer = chat.delimiters, ReferenceRenderer(chat)
    spans = [span for row in probes.rows() for span in renderer.probe(parse_row(row, delimiters.forms))]
    header = delimiters.header.strip()
    if delimiters.text_ending or not spans:
        return False
    plain = {text for _, text in spans if probes.THOUGHT not in text and probes.FUNCTION not in text}
    lead_ins = {before.rpartition(header)[2] for before, text in spans if text in plain and header}
    for before, text in spans:
        if len(delimiters.stop.findall(text)) > 1:
            return False
        if text in plain:
            if text.count("Probe") > 1 or not text.startswith("Probe"):
                return False
            # Without a known stop token, version 1 took the first special token after the text.
            if text[-2:] not in chat.known_stops and len(SENTINEL.findall(text)) > 1:
                return False
        elif header and header in before.rpartition("Probe")[2]:
            lead_in = before.rpartition(header)[2]
            usual = [each for each in lead_ins if (lead_in + text).startswith(each)]
            if lead_in != max(usual, key=len, default=delimiters.header.partition(header)[2]):
                return False
    return True
