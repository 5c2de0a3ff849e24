"""A chat template together with everything that decides how it renders and masks a conversation."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from shardsmith.chat.delimiters import TurnDelimiters, learn_delimiters
from shardsmith.chat.messages import Conversation
from shardsmith.chat.sentinels import Sentinels
from shardsmith.chat.template import Template, TemplateSource
from shardsmith.core.recipe import ChatRecipe
from shardsmith.core.tokenizer_files import TEMPLATE_FILES


@dataclass(frozen=True)
class Chat:
    """A chat template and its settings. Only the fields are pickled: each process compiles the template itself."""

    source: TemplateSource
    origin: str
    tokens: dict[str, int]
    """The ids of the tokens that only the template may write, by their text."""
    stops: frozenset[str]
    """The tokens that are known to end a turn."""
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
        return learn_delimiters(self.template, self.sentinels, self.known_stops)

    @property
    def known_stops(self) -> set[str]:
        return {self.sentinels.names[text] for text in self.stops}

    @property
    def files(self) -> dict[str, bytes]:
        """The template files to store with the tokenizer, so that a model is prompted as it was trained."""
        return {TEMPLATE_FILES[name]: text.encode() for name, text in self.source.templates.items()}

    def render(self, conversation: Conversation, prompting: bool = False) -> str:
        """Render with Jinja, and replace each special token by its sentinel."""
        return self.sentinels.hide(self.template.render(conversation, prompting))
