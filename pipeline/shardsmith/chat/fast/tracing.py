"""Render a template with a hole in place of each field of a row, so that one rendering serves many rows.

On a short conversation, Jinja takes ten times as long as all other work. But a template may inspect a field, so the
tracer intercepts every operation on a hole, with one of three outcomes. The result is the same for any value; or it is
the same for any value that lacks some text, which becomes a condition of the trace; or the trace is given up.
"""

import functools
import operator
import re
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, cast

import jinja2
from jinja2 import nodes
from jinja2.runtime import Context, Macro
from jinja2.visitor import NodeTransformer

from shardsmith.chat.fast.holes import HOLE, WORD, Hole, Length, Untraceable, Value, has_hole, has_holed_keys, is_holed
from shardsmith.chat.messages import Conversation
from shardsmith.chat.outline import Field
from shardsmith.chat.sandbox import filter_node, perform
from shardsmith.chat.template import Sandbox, Template, TemplateSource

# What holes look like once `tojson` has escaped them.
_IN_JSON = re.compile(rf'"\\u0002{WORD}([0-9]+)"|\\u0001{WORD}([0-9]+)\\u0001')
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
    "in": lambda a, b: perform(operator.contains, b, a),
    "notin": lambda a, b: not perform(operator.contains, b, a),
}


class _HookNodes(NodeTransformer):
    """Jinja has no hooks for comparing, slicing and looping, so those become calls of filters."""

    def visit_Compare(self, node: nodes.Compare) -> nodes.Node:
        self.generic_visit(node)
        left, pairs = node.expr, []
        for operand in node.ops:
            pairs.append(filter_node(left, "_compare", nodes.Const(operand.op), operand.expr))
            left = operand.expr
        return functools.reduce(nodes.And, pairs)  # type: ignore[arg-type]

    def visit_Getitem(self, node: nodes.Getitem) -> nodes.Node:
        self.generic_visit(node)
        if isinstance(node.arg, nodes.Slice):
            bounds = [each or nodes.Const(None) for each in (node.arg.start, node.arg.stop, node.arg.step)]
            return filter_node(filter_node(node.node, "_sliced", *bounds), "_charge_scan")
        return node

    def visit_For(self, node: nodes.For) -> nodes.Node:
        self.generic_visit(node)
        node.iter = filter_node(node.iter, "_whole")
        return node


def _forbid_holes(*values: Any) -> None:
    if has_hole(values):
        raise Untraceable


class Tracer(Sandbox):
    """A Jinja sandbox that follows holes through a template, and records the conditions on which the result depends."""

    def __init__(self, source: TemplateSource) -> None:
        super().__init__(source.date)
        self._lock = threading.Lock()
        self.holes: list[Hole] = []
        self.absent: list[tuple[Hole, str]] = []
        """The trace holds only for rows in which these holes lack these texts."""
        self.distinct: list[tuple[int, int]] = []
        """The trace holds only for rows in which these pairs of fields differ."""
        self._ids: dict[str, int] = {}
        watched = {name: self._watch_filter(name, each) for name, each in self.filters.items() if name[0] != "_"}
        self.filters |= watched | {"_compare": self._compare, "_whole": self._refuse_hole, "_sliced": self._slice}
        self.tests = {name: self._watch_test(name, cast(Any, test)) for name, test in self.tests.items()}
        self._escapes = False
        self._template = Template(source, self)

    def compile_tree(self, tree: nodes.Node) -> jinja2.Template:
        # Text that is marked as HTML escapes whatever is added to it.
        self._escapes |= tree.find(nodes.ScopedEvalContextModifier) is not None
        return super().compile_tree(_HookNodes().visit(tree))

    @contextmanager
    def tracing(self) -> Iterator[None]:
        """Start a trace. All renderings inside share its holes and conditions."""
        with self._lock:
            self.holes, self.absent, self.distinct, self._ids = [], [], [], {}
            yield

    def stand_in(self, number: int, field: Field) -> str | Value:
        if field.type is not str:
            return Value(Hole(number), field.type, field.is_true, self._placeholder)
        placeholder = self._placeholder(Hole(number))
        if field.length is not None:
            self._ids[placeholder] = field.length
        return placeholder

    def render(self, conversation: Conversation, prompting: bool) -> str:
        """Render with holes. Raise `Untraceable` if the result depends on a field, and `Rejected` on a failure."""
        if self._escapes:
            raise Untraceable
        return self._template.render(conversation, prompting)

    def trimmed_holes(self) -> list[Hole]:
        """Return the holes that the trace has taken not to be empty."""
        return [hole for hole in self.holes if hole.steps and hole.steps[-1][0].endswith("trim")]

    def _placeholder(self, hole: Hole) -> str:
        self.holes.append(hole)
        return f"\x01{WORD}{len(self.holes) - 1}\x01"

    def _tojson(self, function: Callable[..., str], value: Any, *rest: Any, **named: Any) -> str:
        given = dict(zip(("ensure_ascii", "indent", "separators", "sort_keys"), rest, strict=False)) | named
        if isinstance(given.get("separators"), list):
            given["separators"] = tuple(given["separators"])
        options = tuple(({"ensure_ascii": False} | given).items())

        def hide(item: Any) -> Any:
            if isinstance(item, Value):
                # The indentation of a nested value depends on its depth.
                if given.get("indent") is not None and item is not value:
                    raise Untraceable
                self.holes.append(item.hole)
                return f"\x02{WORD}{len(self.holes) - 1}"
            if isinstance(item, dict):
                return {self._refuse_hole(key): hide(each) for key, each in item.items()}
            return [hide(each) for each in item] if isinstance(item, list | tuple) else item

        def restore(found: re.Match[str]) -> str:
            hole = self.holes[int(found[1] or found[2])]
            return self._placeholder(hole.then("json" if found[1] else "escape", options))

        return _IN_JSON.sub(restore, function(hide(value), *rest, **named))

    def _assume_absent(self, text: str, sought: Any) -> None:
        """Go on as if `sought` is in none of this text's holes, so that Python's own search gives the answer."""
        if not isinstance(sought, str) or WORD in sought or re.fullmatch(f"[\x01{WORD}0-9]*", sought):
            raise Untraceable
        parts = HOLE.split(text)
        for at in range(1, len(parts), 2):
            before, after = parts[at - 1], parts[at + 1]
            cuts = range(1, len(sought))
            straddles = (before.endswith(sought[:cut]) or after.startswith(sought[cut:]) for cut in cuts)
            if any(straddles) or (at > 1 and before in sought):
                raise Untraceable
            self.absent.append((self.holes[int(parts[at])], sought))

    def _strip(self, text: str, method: str, characters: Any = None) -> str:
        if characters is not None and (not characters or not isinstance(characters, str) or has_hole(characters)):
            raise Untraceable
        parts = HOLE.split(text)
        if len(parts) == 1 or type(text) is not str:
            raise Untraceable
        holes = [self.holes[int(number)] for number in parts[1::2]]
        for side in _STRIPS[method]:
            at = 0 if side == "ltrim" else -1
            parts[at] = parts[at].lstrip(characters) if side == "ltrim" else parts[at].rstrip(characters)
            if not parts[at]:
                holes[at] = holes[at].then(side, characters)
        parts[1::2] = map(self._placeholder, holes)
        return "".join(parts)

    def _search(self, text: str, method: str, sought: Any = None, *rest: Any) -> Any:
        if type(text) is not str:
            raise Untraceable
        is_edge = method in ("startswith", "endswith") and isinstance(sought, str) and not (rest or has_hole(sought))
        if is_edge and (known := self._at_edge(text, sought, method == "startswith")) is not None:
            return known
        for each in sought if isinstance(sought, tuple) else [sought]:
            self._assume_absent(text, each)
        result = perform(getattr(text, method), sought, *rest)
        # A position depends on the length of the content.
        if (rest and method not in ("split", "rsplit", "replace")) or (method.endswith("find") and result >= 0):
            raise Untraceable
        return result

    def _at_edge(self, text: str, sought: str, at_start: bool) -> bool | None:
        """Test the start or the end of a text, if the template's own text stands there. Otherwise return None."""
        parts = HOLE.split(text)
        if len(parts) == 1:
            raise Untraceable
        edge, number = (parts[0], parts[1]) if at_start else (parts[-1][::-1], parts[-2])
        sought = sought if at_start else sought[::-1]
        if len(edge) >= len(sought) or not sought.startswith(edge):
            return edge.startswith(sought)
        if not edge:
            return None
        self.absent.append((self.holes[int(number)].then("first" if at_start else "last"), sought[len(edge)]))
        return False

    def _slice(self, value: Any, start: Any, stop: Any, step: Any) -> Any:
        """Allow a slice of a text with a hole only if it removes nothing but the template's own text."""
        if isinstance(value, Value) or has_hole([start, stop, step]):
            raise Untraceable
        if is_holed(value):
            parts = HOLE.split(value)
            keeps_start = start is None or (isinstance(start, int) and 0 <= start <= len(parts[0]))
            keeps_end = stop is None or (isinstance(stop, int) and -len(parts[-1]) <= stop < 0)
            if not (keeps_start and keeps_end and step is None and len(parts) > 1):
                raise Untraceable
        return perform(operator.getitem, value, slice(start, stop, step))

    def _refuse_hole(self, value: Any) -> Any:
        if is_holed(value) or isinstance(value, Value):
            raise Untraceable
        return value

    def _compare(self, left: Any, name: str, right: Any) -> Any:
        compare = _COMPARISONS[name]
        if isinstance(left, Length) and right == 0:
            return compare(1, 0)
        if name in ("in", "notin"):
            if has_holed_keys(right):
                raise Untraceable
            if is_holed(right):
                if not (isinstance(left, str) and any(left in text for text in HOLE.split(right)[::2])):
                    self._assume_absent(right, left)
                return compare(left, right)
            # A key is no content, and no message equals a plain value.
            items = right if isinstance(right, dict | list | tuple) else [right]
            if not has_hole(left) and not any(has_hole(item) and not isinstance(item, dict) for item in items):
                if not isinstance(left, str):
                    _forbid_holes(right)
                return perform(compare, left, right)
        elif name in ("eq", "ne"):
            # Equal ids are one field, so different fields are different ids.
            if isinstance(left, str) and isinstance(right, str) and left in self._ids and right in self._ids:
                return compare(left, right)
            if isinstance(left, dict) and isinstance(right, dict) and has_hole([left, right]):
                return self._same_message(left, right) == (name == "eq")
            holed, other = (left, right) if has_hole(left) else (right, left)
            if isinstance(holed, Value) and (other is None or isinstance(other, str)):
                return name == "ne"
            if isinstance(holed, str | list | dict) and (other is None or isinstance(other, str | int)):
                if is_holed(holed) and isinstance(other, str) and other:
                    self._assume_absent(str(holed), other)
                _forbid_holes(other)
                return compare(left, right)
        return self._call_plain(compare, left, right)

    def _same_message(self, left: dict[Any, Any], right: dict[Any, Any]) -> bool:
        """Mistral's templates find the user's last message by comparing it with each of the others."""
        if left is right:
            return True
        holes = [HOLE.fullmatch(text) for each in (left, right) if isinstance(text := each.get("content"), str)]
        whole = [self.holes[int(found[1])] for found in holes if found]
        if len(whole) < 2 or whole[0].field == whole[1].field or whole[0].steps or whole[1].steps:
            raise Untraceable
        self.distinct.append((whole[0].field, whole[1].field))
        return False

    def _call_plain(self, function: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
        _forbid_holes(*arguments, named)
        return perform(function, *arguments, **named)

    def _watch_filter(self, name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        # Some filters are handed the environment or the context first.
        skip = int(hasattr(function, "jinja_pass_arg"))

        @functools.wraps(function)
        def watched(*arguments: Any, **named: Any) -> Any:
            value, *rest = arguments[skip:]
            if name in ("e", "escape", "forceescape"):
                raise Untraceable
            if name == "tojson" and has_hole(value) and not has_hole([rest, named]):
                return self._tojson(function, value, *rest, **named)
            if name == "safe" and isinstance(value, str):
                return function(value)
            if isinstance(value, Value) and name == "string":
                return str(value)
            if isinstance(value, Value) and name in ("length", "count") and value.kind in (dict, list):
                return Length() if value else 0
            if name in ("default", "d"):
                return function(*arguments, **named)
            if name in ("trim", "replace") and len(rest) > (1 if name == "trim" else 3):
                raise Untraceable
            if is_holed(value) and not named:
                if name in ("trim", "replace"):
                    return self._strip(value, "strip", *rest) if name == "trim" else self._search(value, name, *rest)
                if name in ("string", "length", "count"):
                    return value if name == "string" else self._ids.get(value, Length())
            if name == "dictsort" and isinstance(value, dict) and not (rest or named or has_hole(list(value))):
                return function(value)
            structural = name in _STRUCTURAL_FILTERS and not isinstance(value, str | Value)
            _forbid_holes(rest, named, None if structural else value)
            return function(*arguments, **named)

        return watched

    def _watch_test(self, name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def watched(*arguments: Any, **named: Any) -> Any:
            if name in _TYPE_TESTS and not isinstance(arguments[0], Length):
                value = arguments[0].kind() if isinstance(arguments[0], Value) else arguments[0]
                return perform(function, value, *arguments[1:], **named)
            return self._call_plain(function, *arguments, **named)

        return watched

    def getattr(self, obj: Any, attribute: str) -> Any:
        if isinstance(obj, Value) or (has_holed_keys(obj) and attribute not in ("items", "keys", "values")):
            raise Untraceable
        if is_holed(obj) and hasattr(obj, attribute) and attribute not in (*_STRIPS, *_SEARCHES):
            raise Untraceable
        return super().getattr(obj, attribute)

    def getitem(self, obj: Any, argument: Any) -> Any:
        if has_holed_keys(obj):
            if not (is_holed(argument) and argument in obj):
                raise Untraceable
            return obj[argument]
        self._refuse_hole(argument)
        if type(obj) is str and type(argument) is int and argument == 0 and (found := HOLE.match(obj)):
            return self._placeholder(self.holes[int(found[1])].then("first"))
        if is_holed(obj) or isinstance(obj, Value):
            return self.getattr(obj, argument) if isinstance(argument, str) else self._refuse_hole(obj)
        return super().getitem(obj, argument)

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        # Text that is marked as safe escapes whatever is added to it.
        is_safe = hasattr(type(left), "__html__") or hasattr(type(right), "__html__")
        if operator == "%" or is_safe or isinstance(left, Value) or isinstance(right, Value):
            _forbid_holes(left, right)
        return super().call_binop(context, operator, left, right)

    def call(__self, __context: Context, __obj: Any, *arguments: Any, **named: Any) -> Any:
        # Jinja passes the variables of an enclosing loop or block along to every call.
        given = {key: value for key, value in named.items() if key not in ("_loop_vars", "_block_vars")}
        owner = getattr(__obj, "__self__", None)
        if isinstance(owner, str) and WORD in owner:
            method = __self._strip if __obj.__name__ in _STRIPS else __self._search
            return perform(method, owner, __obj.__name__, *arguments, **given)
        if __obj in (__self.globals["namespace"], dict) and any(map(has_holed_keys, arguments)):
            raise Untraceable
        if isinstance(owner, dict) and __obj.__name__ in ("get", "items", "keys", "values"):
            __self._refuse_hole(arguments[0] if arguments else None)
        elif not (isinstance(__obj, Macro) or __obj in (__self.globals["namespace"], dict)):
            _forbid_holes(arguments, given, owner if isinstance(owner, list | tuple) else None)
        return super().call(__context, __obj, *arguments, **named)
