"""Options as a Python caller knows them: in a function's signature, in its docstring and in error messages."""

import inspect
import re
from collections.abc import Mapping
from typing import Annotated, Any, Union, get_args, get_origin

import attrs

from shardsmith.config.options import Option, options_of

# Quoted text and command lines are matched first, so that the flags in them stay as they are.
_MENTION = re.compile(
    r"""`[^`]*` | (?<!\w)'[^'\n]*'(?!\w) | \bshardsmith\ \w+\ \S+\ (\S+\ )*?-o\ .*
    | (?<![^\s(])(?P<flag>--[a-z-]+|-[ot])(?![\w/=])(?P<rest>\ (?P<word>'[^'\n]*'|-?[\w-]+))?""",
    re.VERBOSE,
)


def build_signature(config: type, returns: Any) -> inspect.Signature:
    parameters = inspect.signature(config).parameters.values()
    plain = [parameter.replace(annotation=_without_annotations(parameter.annotation)) for parameter in parameters]
    return inspect.Signature(plain, return_annotation=returns)


def _without_annotations(hint: Any) -> Any:
    if get_origin(hint) is Annotated:
        return _without_annotations(get_args(hint)[0])
    return Union[*map(_without_annotations, get_args(hint))] if get_origin(hint) is Union else hint


def describe_keywords(config: type) -> str:
    options, fields = options_of(config), attrs.fields_dict(config)
    lines = [
        f"    {fields[name].alias}: {respell_flags(option.help.text, options)}" for name, option in options.items()
    ]
    return "\n".join(["Keywords (they win over the YAML file `config`, and None means not given):", *lines])


def respell_flags(message: str, options: Mapping[str, Option]) -> str:
    """Spell the flags in a message as keywords, so that "add --prune" becomes "add prune=True"."""

    def respell(mention: re.Match[str]) -> str:
        if not (flag := mention["flag"]):
            return mention[0]
        word, rest = mention["word"] or "", mention["rest"] or ""
        name = {"-o": "output", "-t": "tokenizer"}.get(flag) or flag.removeprefix("--").replace("-", "_")
        if name == "json":
            return f"the error's result{rest}"
        if name.removeprefix("no_") not in options:
            return mention[0]
        if name not in options:
            return f"{name.removeprefix('no_')}=False{rest}"
        if options[name].is_switch:
            return f"{name}=True{rest}"
        if re.fullmatch(r"'.*'|-?\d+|[A-Z_]+", word):
            return f"{name}={word}"
        # Any other word after a flag is its value only if it cannot be part of the sentence.
        is_value = word in (*options[name].choices, "none", "all", "train", "text") or repr(word) in message
        return f"{name}={word!r}" if word and is_value else f"`{name}`{rest}"

    return _MENTION.sub(respell, message)
