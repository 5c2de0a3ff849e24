"""Render a template once for all conversations with the same roles, with a hole in place of each content.

Jinja takes ten times as long as all the rest on a short conversation. But a template may look at the
content, so every operation on a string with a hole passes through here. Either its result is the same for
any content, or it is so for any content that lacks some text, which is noted; or the trace is given up.
"""

import functools
import operator
import re
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, cast

from jinja2 import nodes
from jinja2.runtime import Context, Macro
from jinja2.visitor import NodeTransformer

from shardsmith.chat.limits import Runaway, perform
from shardsmith.chat.messages import Conversation, Refused
from shardsmith.chat.template import Sandbox, Source, render

# JSON and `repr` escape the control characters, so a hole that went through them is seen to be broken.
_WORD = "shardsmithhole"
_HOLE = re.compile(f"\x01{_WORD}([0-9]+)\x01")
_TYPE_TESTS = {"defined", "undefined", "none", "string", "mapping", "iterable", "sequence", "callable"}
_TYPE_TESTS |= {"boolean", "true", "false", "number", "integer", "float"}
_STRUCTURAL_FILTERS = {"length", "count", "list", "first", "last", "reverse", "items", "join", "batch", "slice"}
_STRUCTURAL_FILTERS |= {"map", "select", "reject", "selectattr", "rejectattr"}
_STRIPS = {"strip": ("ltrim", "rtrim"), "lstrip": ("ltrim",), "rstrip": ("rtrim",)}
_SEARCHES = ("startswith", "endswith", "split", "rsplit", "replace", "count", "find", "rfind")
_COMPARISONS: dict[str, Callable[[Any, Any], Any]] = {
    "eq": operator.eq,
    "ne": operator.ne,
    "gt": operator.gt,
    "gteq": operator.ge,
    "lt": operator.lt,
    "lteq": operator.le,
    "in": lambda a, b: a in b,
    "notin": lambda a, b: a not in b,
}

Trims = tuple[tuple[str, str | None], ...]
"""In order, each side that is trimmed and its characters. None means whitespace."""


class Hole(NamedTuple):
    message: int
    trims: Trims = ()


class Trace(NamedTuple):
    """It holds for contents that lack the `absent` texts, and are not empty once trimmed as in `holes`."""

    pieces: list[str | Hole]
    """Text and holes in turn, starting and ending with text."""
    holes: list[Hole]
    absent: set[tuple[int, str]]


class _Opaque(Exception):
    pass


class _Length:
    """The length of a string with a hole. All that is known is that it is not 0."""

    def __repr__(self) -> str:
        raise _Opaque


def _has_hole(value: Any) -> bool:
    if isinstance(value, str):
        return _WORD in value
    if isinstance(value, dict):
        return any(map(_has_hole, value.items()))
    if isinstance(value, list | tuple):
        return any(map(_has_hole, value))
    # Whatever cannot be looked into may hold one.
    return not (value is None or isinstance(value, int | float | range) or type(value).__name__ == "Undefined")


def _is_holed_text(value: Any) -> bool:
    return isinstance(value, str) and _WORD in value


class _Rewrite(NodeTransformer):
    """Jinja has no hooks for comparing, slicing and looping, so those become calls of filters."""

    def _filtered(self, node: nodes.Expr, name: str, *arguments: nodes.Expr) -> nodes.Filter:
        return nodes.Filter(node, name, list(arguments), [], None, None, lineno=node.lineno)

    def visit_Compare(self, node: nodes.Compare) -> nodes.Node:
        self.generic_visit(node)
        left, pairs = node.expr, []
        for operand in node.ops:
            pairs.append(self._filtered(left, "_compare", nodes.Const(operand.op), operand.expr))
            left = operand.expr
        return functools.reduce(nodes.And, pairs)  # type: ignore[arg-type]

    def visit_Getitem(self, node: nodes.Getitem) -> nodes.Node:
        self.generic_visit(node)
        if isinstance(node.arg, nodes.Slice):
            node.node = self._filtered(node.node, "_whole")
        return node

    def visit_For(self, node: nodes.For) -> nodes.Node:
        self.generic_visit(node)
        node.iter = self._filtered(node.iter, "_whole")  # type: ignore[arg-type]
        return node


class Tracer(Sandbox):
    def __init__(self, source: Source) -> None:
        super().__init__(source.date)
        self._source, self._lock = source, threading.Lock()
        self._holes: list[Hole] = []
        self._absent: set[tuple[int, str]] = set()
        self._ran_away = False
        self.filters |= {
            name: self._watched_filter(name, each) for name, each in self.filters.items() if name[0] != "_"
        }
        self.tests = {name: self._watched_test(name, cast(Any, test)) for name, test in self.tests.items()}
        self.filters |= {"_compare": self._compare, "_whole": self._whole}
        tree = self.parse(source.templates["default"])
        # Text that is marked as HTML escapes whatever is added to it.
        self._escapes = next(tree.find_all(nodes.ScopedEvalContextModifier), None) is not None
        self._template = self.compiled(_Rewrite().visit(tree))

    def trace(self, roles: Sequence[str], empty: Sequence[bool]) -> Trace | None:
        with self._lock:
            if self._ran_away:
                return None
            self._holes, self._absent = [], set()
            contents = ["" if blank else self._spelled(Hole(number)) for number, blank in enumerate(empty)]
            messages = [{"role": role, "content": content} for role, content in zip(roles, contents, strict=True)]
            try:
                parts = _HOLE.split(render(self._template, self._source, Conversation(messages)))
            except (Refused, _Opaque):
                return None
            except Runaway:
                # Jinja decides on the rows themselves, and no other shape pays for the limit again.
                self._ran_away = True
                return None
            if self._escapes or any(_WORD in text for text in parts[::2]):
                return None
            pieces = [self._holes[int(part)] if at % 2 else part for at, part in enumerate(parts)]
            return Trace(pieces, self._holes, self._absent)

    def _spelled(self, hole: Hole) -> str:
        self._holes.append(hole)
        return f"\x01{_WORD}{len(self._holes) - 1}\x01"

    def _lacks(self, text: str, sought: Any) -> None:
        """Go on as if `sought` is in none of this text's holes, so that Python's own search gives the answer."""
        if not isinstance(sought, str) or _WORD in sought or re.fullmatch(f"[\x01{_WORD}0-9]*", sought):
            raise _Opaque
        parts = _HOLE.split(text)
        for at in range(1, len(parts), 2):
            before, after = parts[at - 1], parts[at + 1]
            straddles = (
                before.endswith(sought[:cut]) or after.startswith(sought[cut:]) for cut in range(1, len(sought))
            )
            if any(straddles) or (at > 1 and before in sought):
                raise _Opaque
            self._absent.add((self._holes[int(parts[at])].message, sought))

    def _strip(self, text: str, method: str, characters: Any = None) -> str:
        if characters is not None and (not characters or not isinstance(characters, str) or _has_hole(characters)):
            raise _Opaque
        parts = _HOLE.split(text)
        if len(parts) == 1:
            raise _Opaque
        holes = [self._holes[int(number)] for number in parts[1::2]]
        for side in _STRIPS[method]:
            at = 0 if side == "ltrim" else -1
            parts[at] = parts[at].lstrip(characters) if side == "ltrim" else parts[at].rstrip(characters)
            if not parts[at]:
                holes[at] = Hole(holes[at].message, (*holes[at].trims, (side, characters)))
        parts[1::2] = map(self._spelled, holes)
        return "".join(parts)

    def _search(self, text: str, method: str, sought: Any = None, *rest: Any) -> Any:
        for each in sought if isinstance(sought, tuple) else [sought]:
            self._lacks(text, each)
        result = perform(getattr(text, method), sought, *rest)
        # A position depends on the length of the content.
        if (rest and method not in ("split", "rsplit", "replace")) or (method.endswith("find") and result >= 0):
            raise _Opaque
        return result

    def _whole(self, value: Any) -> Any:
        if _is_holed_text(value):
            raise _Opaque
        return value

    def _compare(self, left: Any, name: str, right: Any) -> Any:
        compare = _COMPARISONS[name]
        if isinstance(left, _Length) and right == 0:
            return compare(1, 0)
        if name in ("in", "notin"):
            if _is_holed_text(right):
                self._lacks(right, left)
                return compare(left, right)
            # A key is no content, and no message equals a plain value.
            items = right if isinstance(right, dict | list | tuple) else [right]
            if not _has_hole(left) and not any(_has_hole(item) and not isinstance(item, dict) for item in items):
                return perform(compare, left, right) if isinstance(left, str) else self._blind(compare, left, right)
        elif name in ("eq", "ne"):
            holed, other = (left, right) if _has_hole(left) else (right, left)
            if isinstance(holed, str | list | dict) and (other is None or isinstance(other, str | int)):
                if _is_holed_text(holed) and isinstance(other, str) and other:
                    self._lacks(str(holed), other)
                return self._blind(lambda _: compare(left, right), other)
        return self._blind(compare, left, right)

    def _blind(self, function: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
        if _has_hole([*arguments, named]):
            raise _Opaque
        return perform(function, *arguments, **named)

    def _watched_filter(self, name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        # Some filters are handed the environment or the context first.
        skip = int(hasattr(function, "jinja_pass_arg"))

        @functools.wraps(function)
        def watched(*arguments: Any, **named: Any) -> Any:
            value, *rest = arguments[skip:]
            if name in ("safe", "e", "escape", "forceescape"):
                raise _Opaque
            if name in ("default", "d"):
                return function(*arguments, **named)
            if name in ("trim", "replace") and len(rest) > (1 if name == "trim" else 3):
                raise _Opaque
            if _is_holed_text(value) and not named:
                if name in ("trim", "replace"):
                    return self._strip(value, "strip", *rest) if name == "trim" else self._search(value, name, *rest)
                if name in ("string", "length", "count"):
                    return value if name == "string" else _Length()
            structural = name in _STRUCTURAL_FILTERS and not isinstance(value, str)
            self._blind(lambda *_: None, rest, named, None if structural else value)
            return function(*arguments, **named)

        return watched

    def _watched_test(self, name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def watched(*arguments: Any, **named: Any) -> Any:
            if name in _TYPE_TESTS and not isinstance(arguments[0], _Length):
                return perform(function, *arguments, **named)
            return self._blind(function, *arguments, **named)

        return watched

    def getattr(self, obj: Any, attribute: str) -> Any:
        if _is_holed_text(obj) and hasattr(obj, attribute) and attribute not in (*_STRIPS, *_SEARCHES):
            raise _Opaque
        return super().getattr(obj, attribute)

    def getitem(self, obj: Any, argument: Any) -> Any:
        self._whole(argument)
        if _is_holed_text(obj):
            return self.getattr(obj, argument) if isinstance(argument, str) else self._whole(obj)
        return super().getitem(obj, argument)

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if operator == "%":
            self._blind(lambda *_: None, left, right)
        return super().call_binop(context, operator, left, right)

    def call(__self, __context: Context, __obj: Any, *arguments: Any, **named: Any) -> Any:
        # Jinja passes the variables of an enclosing loop or block along to every call.
        given = {key: value for key, value in named.items() if key not in ("_loop_vars", "_block_vars")}
        owner = getattr(__obj, "__self__", None)
        if isinstance(owner, str) and _WORD in owner:
            method = __self._strip if __obj.__name__ in _STRIPS else __self._search
            return perform(method, owner, __obj.__name__, *arguments, **given)
        if isinstance(owner, dict) and __obj.__name__ in ("get", "items", "keys", "values"):
            __self._whole(arguments[0] if arguments else None)
        elif not (isinstance(__obj, Macro) or __obj in (__self.globals["namespace"], dict)):
            __self._blind(lambda *_: None, arguments, given, owner if isinstance(owner, list | tuple) else None)
        return super().call(__context, __obj, *arguments, **named)
