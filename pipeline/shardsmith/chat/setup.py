"""From the settings and a tokenizer's files to a template whose style is known."""

import json
import re
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import date
from functools import cached_property
from pathlib import Path
from typing import Any

import msgspec

from shardsmith.chat import probes
from shardsmith.chat.delimiters import TurnDelimiters, learn
from shardsmith.chat.messages import Conversation, Rejected
from shardsmith.chat.sandbox import LimitExceeded
from shardsmith.chat.sentinels import MOST, Sentinels
from shardsmith.chat.template import Template, TemplateSource
from shardsmith.chat.versions import MASKING_VERSION, masks_as_version_1
from shardsmith.config.groups import ChatConfig, TokenizerConfig
from shardsmith.core.digests import digest
from shardsmith.core.errors import ConfigError, redact
from shardsmith.core.recipe import ChatRecipe
from shardsmith.storage import Location
from shardsmith.tokenizer.backend import Files
from shardsmith.tokenizer.encoder import Encoder
from shardsmith.tokenizer.files.fetching import TEMPLATE_FILES
from shardsmith.tokenizer.special import turn_ends

_PLAIN = "{% for m in messages %}{{ m.content }}{% if m.role == 'assistant' %}{{ eos_token }}{% endif %}{% endfor %}"
_CONTROL = re.compile(r"<[|｜].*>|<.*[|｜]>|\[/?[A-Z_]+\]")
_ROLES = ("bos", "eos", "unk", "sep", "pad", "cls", "mask")


@dataclass(frozen=True)
class Chat:
    """Plain data, from which each process builds what it needs."""

    source: TemplateSource
    origin: str
    tokens: dict[str, int]
    """Those that only the template can write."""
    stops: frozenset[str]
    """Those that are known to end a turn."""
    recipe: ChatRecipe

    def __getstate__(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.__dataclass_fields__}

    @cached_property
    def template(self) -> Template:
        return Template(self.source)

    @cached_property
    def sentinels(self) -> Sentinels:
        return Sentinels(self.tokens)

    @cached_property
    def delimiters(self) -> TurnDelimiters:
        return learn(self.template, self.sentinels, self.known_stops)

    @property
    def known_stops(self) -> set[str]:
        return {self.sentinels.names[text] for text in self.stops}

    @property
    def files(self) -> Files:
        """For the frozen tokenizer, so that a model is prompted as it was trained."""
        return {TEMPLATE_FILES[name]: text.encode() for name, text in self.source.templates.items()}


class UnusableTemplate(ConfigError):
    """No loss mask can be proven with a template."""

    fix = (
        "It must render a user's and an assistant's message, and end the latter with a special token of this "
        "tokenizer. Give another with --chat-template."
    )

    def __init__(self, fact: str) -> None:
        super().__init__(f"{fact} {self.fix}")
        self.fact = fact


def find_chat(encoder: Encoder, config: TokenizerConfig) -> Chat | None:
    """None if there is no template. Raises `UnusableTemplate` for one that is of no use."""
    rules = ChatConfig.take_from(config)
    stored = json.loads(encoder.spec.files["tokenizer_config.json"])
    templates, origin = _templates(encoder.spec.files, stored, config.chat_template)
    if "default" not in templates:
        return None
    named = {f"{role}_token": stored.get(f"{role}_token") for role in _ROLES}
    variables = {
        name: value.get("content") if isinstance(value, dict) else value for name, value in named.items() if value
    }
    if config.bos is False:
        variables["bos_token"] = ""
    elif encoder.spec.declared_bos is not None:
        variables.setdefault("bos_token", encoder.backend.id_to_token(encoder.spec.declared_bos))
    variables |= config.chat_template_kwargs
    # So that a new pad token, say, is no change to a template that never names it.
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
    chat = Chat(
        TemplateSource(templates, variables, day), origin, tokens, frozenset(stops.keys() & tokens.keys()), recipe
    )
    try:
        if not 0 < len(tokens) <= MOST:
            raise Rejected("template_error", f"the tokenizer has {len(tokens):,} special tokens to write it with")
        chat = _tried(chat)
        structural = _structural(chat, encoder)
        if structural:
            chat = _changed(chat, tokens=chat.tokens | structural)
        # With --train-on all, every version trains the same tokens.
        if rules.train_on == "all" or masks_as_version_1(
            chat.template, chat.sentinels, chat.delimiters, chat.known_stops
        ):
            return chat
        return _changed(chat, recipe=msgspec.structs.replace(recipe, masking=MASKING_VERSION))
    except (Rejected, LimitExceeded) as error:
        raise UnusableTemplate(f"The chat template ({origin}) cannot be used: {error}.") from None


def _changed(chat: Chat, **changes: Any) -> Chat:
    """Return a changed copy that keeps the compiled template, and the style unless the tokens change."""
    changed = replace(chat, **changes)
    kept = ("template",) if "tokens" in changes else ("template", "marks", "style")
    vars(changed).update({name: vars(chat)[name] for name in kept if name in vars(chat)})
    return changed


def _tried(chat: Chat) -> Chat:
    """Some templates fail on a plain conversation unless they get content in parts, a list of tools, or reasoning."""
    try:
        _ = chat.delimiters
    except Rejected as error:
        source = chat.source
        for other in (
            replace(source, needs_parts=True),
            replace(source, needs_tools=True),
            replace(source, needs_reasoning=True),
        ):
            adapted = replace(chat, source=other)
            try:
                if adapted.delimiters.forms.keeps_parts or not other.needs_parts:
                    return adapted
            except Rejected as later:
                # That this form leaves the turn open says more than that the plain one fails.
                error = later if later.reason == "unclosed_turn" else error
        raise error from None
    return chat


def _structural(chat: Chat, encoder: Encoder) -> dict[str, int]:
    """Return the added tokens that the template uses for structure, though the tokenizer does not call them special.

    Those are the tokens between plain messages, and any other that it writes and that is spelled like a control token.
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
        with suppress(Rejected):
            frames += chat.template.render(Conversation(messages)).partition("Probe")[2]
    return {
        text: id
        for text, id in others.items()
        if (_CONTROL.fullmatch(text) and (text in chat.template.text or text in frames))
        or (text in frames and text[0] in "<[" and text[-1] in ">]")
        if not re.search(r"think\w*[>\]]", text, re.IGNORECASE)
    }


def _templates(files: Files, config: dict[str, Any], given: str | None) -> tuple[dict[str, str], str]:
    if given == "none":
        return {"default": _PLAIN}, "none"
    if given is not None and re.search(r"\{[{%]", given):
        return {"default": given}, "--chat-template"
    if given is not None:
        location = Location.of(f"{given}/{TEMPLATE_FILES['default']}" if Path(given).is_dir() else given)
        if (data := location.read()) is None:
            raise ConfigError(f"The chat template {location} does not exist. Give a file, Jinja text, or `none`.")
        return {"default": _decoded(data, str(location))}, redact(given)
    if stored := {name: _decoded(files[file], file) for name, file in TEMPLATE_FILES.items() if file in files}:
        return stored, TEMPLATE_FILES["default"]
    value = config.get("chat_template")
    if isinstance(value, list):
        value = {each.get("name"): each.get("template") for each in value if isinstance(each, dict)}
    found = value if isinstance(value, dict) else {"default": value}
    return {name: text for name in TEMPLATE_FILES if isinstance(text := found.get(name), str)}, "tokenizer_config.json"


def _decoded(data: bytes, name: str) -> str:
    try:
        # Jinja reads CRLF as LF, so this changes only the digest.
        return data.decode("utf-8-sig").replace("\r\n", "\n")
    except UnicodeDecodeError:
        raise ConfigError(f"The chat template {name} is not UTF-8 text. Save it as UTF-8.") from None
