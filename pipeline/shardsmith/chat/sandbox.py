"""A Jinja sandbox that counts a template's work, so that no template can loop or allocate without end.

The sandbox counts steps and characters instead of seconds, so every machine gives the same verdict.
"""

import functools
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, MappingView, Sized
from contextvars import ContextVar
from typing import Any, cast

import jinja2
from jinja2 import nodes
from jinja2.runtime import Context, LoopContext, Macro
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace
from jinja2.visitor import NodeTransformer

MOST_STEPS = 200_000
MOST_CHARACTERS = 20_000_000
MOST_DEPTH = 50
MOST_BITS = 4096
# Calling a macro takes about as long as this many iterations of a loop.
_MACRO_STEPS = 10
# These filters only pick from their input, so they cannot build anything larger than it.
_PICKING = {"length", "count", "default", "d", "first", "last", "attr"}
_SCANNING = {"list", "items", "reverse", "select", "reject", "selectattr", "rejectattr"}
_PADDING = {"center", "ljust", "rjust", "zfill", "expandtabs", "to_bytes", "batch", "slice", "round"}
_REPEATING = {"indent", "wordwrap", "tojson", "urlize", "translate", "expandtabs", "batch", "slice"}
_FORMATTING = {"format", "format_map", "%"}
_GROWING = _PADDING | _REPEATING | _FORMATTING | {"replace", "join", "sum"}


class LimitExceeded(Exception):
    """A template has reached a limit. The message names the limit."""


class _Budget:
    """The work that one rendering has done, and may do."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        self.steps, self.characters, self.depth = 0, 0, 0
        self.most_steps, self.most_characters = MOST_STEPS, MOST_CHARACTERS
        self._values: Mapping[str, Any] | None = values

    def spend(self, steps: int, characters: int = 0) -> None:
        self.steps += steps
        self.characters += characters
        if self.steps <= self.most_steps and self.characters <= self.most_characters:
            return
        if self._values is not None:
            # A large row gets a larger budget, since real templates go through all messages once for each message.
            size, count = _size(self._values), len(self._values.get("messages", ()))
            self.most_steps += 10 * size + 50 * count * count
            self.most_characters += size * (100 + 4 * count)
            self._values = None
        if self.steps > self.most_steps:
            raise LimitExceeded(f"it takes more than the limit of {self.most_steps:,} steps")
        if self.characters > self.most_characters:
            raise LimitExceeded(f"it builds more than the limit of {self.most_characters:,} characters")


def _size(value: Any) -> int:
    if isinstance(value, dict):
        return sum(map(_size, value)) + sum(map(_size, value.values()))
    if isinstance(value, list):
        return sum(map(_size, value))
    return len(value) + 1 if isinstance(value, str) else 1


_budget: ContextVar[_Budget] = ContextVar("budget")


def run_limited(values: Mapping[str, Any], work: Callable[..., Any], *arguments: Any) -> Any:
    """Call `work` with a fresh budget, which grows with the `values` that the template is given."""
    token = _budget.set(_Budget(values))
    try:
        return perform(work, *arguments)
    finally:
        _budget.reset(token)


def perform(function: Callable[..., Any], /, *arguments: Any, **named: Any) -> Any:
    """Do what a template has asked for. `is_templates_fault` blames the template for a failure of this call."""
    return function(*arguments, **named)


def is_templates_fault(error: Exception) -> bool:
    """Tell a template's failure from a bug in shardsmith, by the last of our own frames that the error passed."""
    if isinstance(error, jinja2.TemplateError | RecursionError):
        return True
    last, trace = None, error.__traceback__
    while trace:
        if trace.tb_frame.f_globals.get("__name__", "").startswith("shardsmith."):
            last = trace.tb_frame.f_code
        trace = trace.tb_next
    return last is perform.__code__


def _charge(value: Any) -> Any:
    """Charge for a value at the size that it has when it is written out, and return it."""
    if type(value) is str:
        _budget.get().spend(0, len(value))
    else:
        _weigh(value)
    return value


def _weigh(value: Any) -> int:
    """Charge for everything in a value, and return about how many characters that is."""
    budget, waiting = _budget.get(), [value]
    before = budget.characters
    while waiting:
        item = waiting.pop()
        if isinstance(item, str | bytes):
            budget.spend(0, len(item))
        elif isinstance(item, int):
            budget.spend(0, item.bit_length() // 3)
        elif isinstance(item, list | tuple | dict | set | range | MappingView):
            budget.spend(len(item), len(item))
            waiting.extend(item)  # type: ignore[arg-type]
            if isinstance(item, dict):
                waiting.extend(item.values())
    return budget.characters - before


def _check_bits(bits: int) -> None:
    if bits > MOST_BITS:
        raise LimitExceeded(f"it computes a number of more than the limit of {MOST_BITS:,} bits")


def _charge_loop(items: Any) -> Any:
    """Charge one step for each item that a loop or a filter will go through."""
    if isinstance(items, Iterator):
        items = perform(list, items)
    if isinstance(items, Sized):
        _budget.get().spend(perform(len, items) + 1)
    return items


def _charge_scan(value: Any) -> Any:
    """Charge for searching or slicing a value."""
    if isinstance(value, str | list | tuple):
        _budget.get().spend(0, len(value))
    return value


def _charge_ahead(name: str, value: Any, arguments: list[Any]) -> None:
    """Charge for the most that an operation can build, if that can be far more than what it is given."""
    budget = _budget.get()
    widest = max((abs(each) for each in arguments if isinstance(each, int)), default=0)
    if name in _PADDING:
        budget.spend(widest if name in ("batch", "slice", "round") else 0, widest)
    if name in _REPEATING and arguments:
        places = value.count("\n") + 1 if name == "indent" and isinstance(value, str) else _weigh(value)
        budget.spend(0, places * max(widest, *map(_weigh, arguments)))
    elif name == "replace" and len(arguments) > 1:
        budget.spend(0, str(value).count(str(arguments[0])) * _weigh(arguments[1]))
    elif name == "join" and arguments:
        sizes = [perform(len, each) if isinstance(each, Sized) else 1 for each in (value, arguments[0])]
        budget.spend(0, sizes[0] * sizes[1])
    elif name == "sum" and isinstance(value, list):
        budget.spend(0, len(value) * _weigh(value))
    elif name in _FORMATTING and isinstance(value, str | bytes):
        text = str(value)
        fields = re.findall(r"%(?:\([^)]*\))?[-+ #0-9.*]*|\{[^}]*\}", text)
        # A width stands in the field itself, or is taken from an argument.
        widths = "".join(fields) + (repr(arguments) if re.search(r"\*|:[^}]*\{", "".join(fields)) else "")
        widest = max((int(digits[:20]) for digits in re.findall("[1-9][0-9]*", widths)), default=0)
        budget.spend(0, len(fields) * (widest + _weigh(arguments)))


def _limit_filter(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    # Some filters are handed the environment or the context first.
    skip = int(hasattr(function, "jinja_pass_arg"))

    @functools.wraps(function)
    def limited(*arguments: Any, **named: Any) -> Any:
        before, (value, *rest) = arguments[:skip], arguments[skip:]
        if name in _PICKING:
            return perform(function, *arguments, **named)
        if name in _SCANNING or name == "map" or isinstance(value, Iterator):
            value = _charge_loop(value)
        if name in _SCANNING:
            return perform(function, *before, value, *rest, **named)
        _budget.get().spend(1)
        if name != "map":
            _charge(value)
        if name in _GROWING:
            # In this order, `old` comes before `new`.
            _charge_ahead(name, value, [*rest, *(named[key] for key in sorted(named, reverse=True))])
        result = perform(function, *before, value, *rest, **named)
        return map(_charge, result) if isinstance(result, Iterator) else _charge(result)

    return limited


class _Namespace(Namespace):
    def __repr__(self) -> str:
        _budget.get().spend(1)
        return str(_charge(super().__repr__()))


def filter_node(node: Any, name: str, *arguments: nodes.Expr) -> nodes.Filter:
    """Wrap an expression of a template in a call of a filter."""
    return nodes.Filter(node, name, list(arguments), [], None, None, lineno=node.lineno)


class _ChargeNodes(NodeTransformer):
    """Jinja has no hooks for loops, literals, slices and comparisons, so their values pass through our filters."""

    def _through(self, name: str, node: Any) -> Any:
        return node if isinstance(node, nodes.Const | nodes.TemplateData) else filter_node(node, name)

    def visit_For(self, node: nodes.For) -> nodes.Node:
        self.generic_visit(node)
        node.iter = filter_node(node.iter, "_charge_loop")
        return node

    def visit_Output(self, node: nodes.Output | nodes.Concat) -> nodes.Node:
        self.generic_visit(node)
        node.nodes = [self._through("_charge", each) for each in node.nodes]
        return node

    def visit_List(self, node: nodes.List | nodes.Dict | nodes.Tuple) -> Any:
        self.generic_visit(node)
        is_target = isinstance(node, nodes.Tuple) and node.ctx != "load"
        is_constant = all(isinstance(each, nodes.Const) for each in node.items)
        return node if is_target or is_constant else self._through("_charge", node)

    visit_Concat, visit_Dict, visit_Tuple = visit_Output, visit_List, visit_List

    def visit_Getitem(self, node: nodes.Getitem) -> nodes.Node:
        self.generic_visit(node)
        return self._through("_charge_scan", node) if isinstance(node.arg, nodes.Slice) else node

    def visit_Operand(self, node: nodes.Operand) -> nodes.Node:
        self.generic_visit(node)
        node.expr = self._through("_charge_scan", node.expr)
        return node


class LimitedSandbox(ImmutableSandboxedEnvironment):
    """Compile templates with `compile_tree`, and render them inside `run_limited`."""

    intercepted_binops = frozenset(["+", "*", "**", "%"])

    def __init__(self, filters: Mapping[str, Callable[..., Any]], **options: Any) -> None:
        super().__init__(optimized=False, **options)
        self.filters = {name: _limit_filter(name, each) for name, each in {**self.filters, **filters}.items()}
        self.filters |= {"_charge": _charge, "_charge_loop": _charge_loop, "_charge_scan": _charge_scan}
        self.globals["namespace"] = _Namespace

    def compile_tree(self, tree: nodes.Node) -> jinja2.Template:
        tree = _ChargeNodes().visit(tree).set_environment(self)
        # Jinja works out constant expressions while it compiles.
        return cast(jinja2.Template, run_limited({}, self.from_string, tree))

    def concat(self, parts: Iterable[str]) -> str:
        parts = perform(list, parts)
        _budget.get().spend(0, sum(map(len, parts)))
        return "".join(parts)

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if operator == "+" and type(left) is str and type(right) is str:
            _budget.get().spend(0, len(left) + len(right))
            return left + right
        if isinstance(left, int) and isinstance(right, int):
            _check_bits(left.bit_length() + right.bit_length() if operator == "*" else left.bit_length())
            if operator == "**" and abs(left) > 1:
                _check_bits((left.bit_length() - 1) * right)
        elif operator == "*":
            times, repeated = (left, right) if isinstance(left, int) else (right, left)
            if isinstance(times, int) and times > 0:
                steps = len(repeated) * times if isinstance(repeated, list | tuple) else 0
                _budget.get().spend(steps, _weigh(repeated) * times)
        elif operator == "%":
            _charge_ahead("%", left, [right])
        return _charge(perform(self.binop_table[operator], left, right))

    def call(__self, __context: Context, __obj: Any, *arguments: Any, **named: Any) -> Any:
        budget = _budget.get()
        budget.spend(_MACRO_STEPS if isinstance(__obj, Macro) else 1)
        if isinstance(__obj, LoopContext) and arguments:
            arguments = (_charge_loop(arguments[0]), *arguments[1:])
        # The sandbox wraps a string's `format` method.
        method = getattr(__obj, "__wrapped__", __obj) if not isinstance(__obj, jinja2.Undefined) else None
        owner = getattr(method, "__self__", None)
        if isinstance(owner, str | bytes | int | list | tuple):
            _charge_scan(owner)
            if method.__name__ in _GROWING:  # type: ignore[union-attr]
                arguments = tuple(_charge_loop(each) if isinstance(each, Iterator) else each for each in arguments)
                given = [value for key, value in named.items() if key not in ("_loop_vars", "_block_vars")]
                _charge_ahead(method.__name__, owner, [*arguments, *given])  # type: ignore[union-attr]
        if isinstance(__obj, Macro) and (__obj.catch_varargs or __obj.catch_kwargs):
            _weigh([arguments, named])
        if budget.depth >= MOST_DEPTH:
            raise jinja2.TemplateError(f"its macros call each other deeper than the limit of {MOST_DEPTH} levels")
        budget.depth += 1
        result = perform(super().call, __context, __obj, *arguments, **named)
        budget.depth -= 1
        # A dictionary's methods only pick from it, and a range is charged when it is used.
        return result if isinstance(owner, dict) or isinstance(result, range) else _charge(result)
