"""Chat templates in Jinja's sandbox, with the settings and helpers that transformers gives them."""

import json
from dataclasses import dataclass
from datetime import datetime
from typing import Any, NoReturn

import jinja2
import jinja2.ext
from jinja2 import nodes
from jinja2.parser import Parser

from shardsmith.chat.messages import Conversation, Message, Rejected
from shardsmith.chat.sandbox import LimitedSandbox, LimitExceeded, is_templates_fault, perform, run_limited

_DICT_ATTRIBUTES = frozenset(dir(dict))


@dataclass(frozen=True)
class TemplateSource:
    """Everything that decides how a conversation is rendered."""

    templates: dict[str, str]
    """The Jinja source under the name `default`, and perhaps another under `tool_use`."""
    variables: dict[str, Any]
    date: str
    needs_parts: bool = False
    """Whether the template knows content only as a list of parts."""
    needs_tools: bool = False
    """Whether the template fails unless `tools` is a list."""
    needs_reasoning: bool = False
    """Whether the template fails unless every answer has reasoning, which may be empty."""


class _Generation(jinja2.ext.Extension):
    """Some templates wrap the assistant's text in `{% generation %}`. Only the body of that block matters here."""

    tags = {"generation"}  # noqa: RUF012 (Jinja's own declaration)

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


def _raise_exception(message: object) -> NoReturn:
    raise jinja2.TemplateError(str(message))


def _tojson(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    # Jinja's own filter would escape for HTML.
    options = {"ensure_ascii": ensure_ascii, "indent": indent, "separators": separators, "sort_keys": sort_keys}
    return str(perform(json.dumps, value, **options))


class Sandbox(LimitedSandbox):
    def __init__(self, date: str) -> None:
        extensions = [_Generation, jinja2.ext.loopcontrols]
        super().__init__({"tojson": _tojson}, trim_blocks=True, lstrip_blocks=True, extensions=extensions)
        self.globals |= {"raise_exception": _raise_exception, "strftime_now": datetime.fromisoformat(date).strftime}
        # These would give other text on every run.
        del self.filters["random"], self.globals["lipsum"]

    def getattr(self, obj: Any, attribute: str) -> Any:
        # `message.role` is most of what a template does, and Jinja gets there by way of an exception.
        if type(obj) is dict and attribute not in _DICT_ATTRIBUTES:
            return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
        return super().getattr(obj, attribute)


def _names_in(tree: nodes.Template) -> set[str]:
    names = {node.name for node in tree.find_all(nodes.Name)} | {node.attr for node in tree.find_all(nodes.Getattr)}
    return names | {node.value for node in tree.find_all(nodes.Const) if isinstance(node.value, str)}


def with_parts(message: Message) -> Message:
    content = message.get("content")
    return message | {"content": [{"type": "text", "text": content}]} if isinstance(content, str) else message


class Template:
    """A compiled chat template. It raises `Rejected` for invalid Jinja, and for a conversation that it fails on."""

    def __init__(self, source: TemplateSource, sandbox: Sandbox | None = None) -> None:
        self.source = source
        self.text = "\n".join(source.templates.values())
        sandbox = sandbox or Sandbox(source.date)
        try:
            trees = {name: sandbox.parse(text) for name, text in source.templates.items()}
            self._names = {name for tree in trees.values() for name in _names_in(tree)}
            self._compiled = {name: sandbox.compile_tree(tree) for name, tree in trees.items()}
        except jinja2.TemplateSyntaxError as error:
            raise Rejected("template_error", f"line {error.lineno}: {error.message}") from None
        except (RecursionError, SyntaxError):
            raise Rejected("template_error", "it is nested too deeply") from None

    def reads(self, name: str) -> bool:
        """Return whether the template names a key or a variable."""
        return name in self._names

    def render(self, conversation: Conversation, prompting: bool = False) -> str:
        source, messages = self.source, conversation.messages
        template = self._compiled["tool_use" if conversation.tools and "tool_use" in self._compiled else "default"]
        if source.needs_parts:
            messages = list(map(with_parts, messages))
        if source.needs_reasoning:
            messages = [{"reasoning_content": "", **each} if each["role"] == "assistant" else each for each in messages]
        tools = conversation.tools or ([] if source.needs_tools else None)
        values = {**conversation.variables, "messages": messages, "tools": tools, "add_generation_prompt": prompting}
        try:
            return str(run_limited(values, template.render, {"documents": None, **source.variables, **values}))
        except Exception as error:  # A template is a program, and fails on a row in any way that Python can.
            if isinstance(error, LimitExceeded) or not is_templates_fault(error):
                raise
            cause = str(error) if isinstance(error, jinja2.TemplateError) else f"{type(error).__name__}: {error}"
            raise Rejected("template_error", cause[:300]) from None

    def try_render(self, conversation: Conversation, prompting: bool = False) -> str:
        """Render a probe, and return an empty text if the template refuses it."""
        try:
            return self.render(conversation, prompting)
        except Rejected:
            return ""
