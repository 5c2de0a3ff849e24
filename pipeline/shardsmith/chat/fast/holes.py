"""Holes: the placeholders that a template is given in place of a row's fields while it is traced."""

import functools
import json
import marshal
import re
from collections.abc import Callable
from typing import Any, NamedTuple

from shardsmith.chat.outline import freeze

# JSON and `repr` escape the control characters, so a hole that went through them unseen is known to be broken.
WORD = "shardsmithhole"
HOLE = re.compile(f"\x01{WORD}([0-9]+)\x01")

Steps = tuple[tuple[str, Any], ...]
"""What a template has done to a field, in order. Each step is a name in `_STEPS` and its argument."""


class Hole(NamedTuple):
    """Stands for the value of a field, after the steps that the template has applied to it."""

    field: int
    steps: Steps = ()

    def then(self, name: str, argument: Any = None) -> "Hole":
        return Hole(self.field, (*self.steps, (name, argument)))

    @property
    def is_whole(self) -> bool:
        """Whether the hole stands for the whole field, and not for its first or last character."""
        return not any(name in ("first", "last") for name, _ in self.steps)

    def text(self, values: list[Any]) -> str:
        """Return what the template would have written here for a row with these fields."""
        value = values[self.field]
        for name, argument in self.steps:
            value = _STEPS[name](value, argument)
        return value  # type: ignore[no-any-return]


@functools.cache
def _encoder(options: tuple[tuple[str, Any], ...]) -> Callable[[Any], str]:
    return json.JSONEncoder(**dict(options)).encode


@functools.lru_cache(4096)
def _json_of_frozen(data: bytes, options: tuple[tuple[str, Any], ...]) -> str:
    return _encoder(options)(marshal.loads(data))


def _json(value: Any, options: tuple[tuple[str, Any], ...]) -> str:
    # The definitions of tools come again in row after row.
    data = freeze(value)
    return _json_of_frozen(data, options) if 100 < len(data) < 4096 else _encoder(options)(value)


_STEPS: dict[str, Callable[[Any, Any], str]] = {
    "ltrim": str.lstrip,
    "rtrim": str.rstrip,
    "first": lambda text, _: text[:1],
    "last": lambda text, _: text[-1:],
    "str": lambda value, _: str(value),
    "json": _json,
    "escape": lambda text, options: _encoder(options)(text)[1:-1],
}


class Untraceable(Exception):
    """The template does something whose result depends on a field in a way that a trace cannot record."""


class Length:
    """The length of a hole. A template may learn only that it is not 0."""

    def __repr__(self) -> str:
        raise Untraceable


class Value:
    """A field that is no text, such as a tool's definition. A template may test its type and write it out."""

    def __init__(self, hole: Hole, kind: type, is_true: bool, placeholder: Callable[[Hole], str]) -> None:
        self.hole, self.kind, self._is_true, self._placeholder = hole, kind, is_true, placeholder

    def __bool__(self) -> bool:
        return self._is_true

    def __str__(self) -> str:
        return self._placeholder(self.hole.then("str"))

    def __repr__(self) -> str:
        raise Untraceable

    def __iter__(self) -> Any:
        raise Untraceable


def has_hole(value: Any) -> bool:
    if isinstance(value, str):
        return WORD in value
    if isinstance(value, dict):
        return any(map(has_hole, value.items()))
    if isinstance(value, list | tuple):
        return any(map(has_hole, value))
    # Whatever cannot be looked into may hold one.
    return not (value is None or isinstance(value, int | float | range) or type(value).__name__ == "Undefined")


def has_holed_keys(value: Any) -> bool:
    """Return whether a value is a call's arguments with holes for their names. Either all names are holes, or none."""
    return isinstance(value, dict) and is_holed(next(iter(value), None))


def is_holed(value: Any) -> bool:
    return isinstance(value, str) and WORD in value
