"""Parse the command line. The flags of a command come from the fields of its config."""

import argparse
import glob
import json
import re
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NoReturn, get_args, get_origin

from shardsmith._version import __version__
from shardsmith.commands import COMMANDS
from shardsmith.config.options import Option, options_of
from shardsmith.config.yaml_file import read_value
from shardsmith.core.errors import ConfigError, did_you_mean
from shardsmith.core.redaction import redact

_EXIT_CODES = (
    "exit codes: 0 done; 1 the data is at fault; 2 the call or config is; 3 storage or cluster trouble; "
    "4 a bug in shardsmith"
)
# Someone who repeats one of these flags may mean both values. A script may let its caller override any other flag.
_NEVER_OVERRIDDEN = re.compile(r".*_column|split|config")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ConfigError(f"{message}. See `{self.prog} --help`.")


def _word_or_bool(word: str) -> str | bool:
    return {"true": True, "false": False}.get(word.lower(), word)


class _Once(argparse.Action):
    """A flag with one value. argparse would keep the last of two values without a word."""

    def __call__(self, parser: argparse.ArgumentParser, space: argparse.Namespace, text: Any, flag: Any = None) -> None:
        value = self.const if self.nargs == 0 else text
        earlier = getattr(space, self.dest)
        if earlier is not None and earlier != value:
            name = self.dest.replace("_", "-")
            if False in (earlier, value):
                raise ConfigError(f"--{name} and --no-{name} contradict each other. Drop one.")
            if _NEVER_OVERRIDDEN.fullmatch(self.dest):
                raise ConfigError(f"--{name} is given twice, as {earlier!r} and as {value!r}. Drop one.")
        setattr(space, self.dest, value)


def _key_and_value(parser: argparse.ArgumentParser, flag: str, text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not equals:
        parser.error(f"{flag} takes KEY=VALUE")
    return key, value


class _TemplateVariable(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, space: argparse.Namespace, text: Any, flag: Any = None) -> None:
        key, written = _key_and_value(parser, flag, text)
        value, earlier = read_value(written), getattr(space, self.dest) or {}
        # To Python 0 equals false, but a template can tell them apart.
        if key in earlier and repr(earlier[key]) != repr(value):
            raise ConfigError(f"{flag} gives {key} twice, as {earlier[key]!r} and as {value!r}. Drop one.")
        setattr(space, self.dest, earlier | {key: value})


class _StorageOption(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, space: argparse.Namespace, text: Any, flag: Any = None) -> None:
        key, written = _key_and_value(parser, flag, text)
        # A secret that is all digits must stay text, so only true, false and JSON objects are converted.
        value = _word_or_bool(written)
        if written.startswith("{"):
            with suppress(json.JSONDecodeError):
                value = json.loads(written)
        setattr(space, self.dest, (getattr(space, self.dest) or {}) | {key: value})


def _add_option(group: argparse._ArgumentGroup, option: Option) -> None:
    how: dict[str, Any] = {"action": _Once, "metavar": option.help.metavar or "|".join(option.choices)}
    if option.is_switch:
        how = {"action": _Once, "nargs": 0, "const": True}
    elif bool in get_args(option.kind):
        how["type"] = _word_or_bool
    elif get_origin(option.kind) is list:
        how |= {"action": "extend", "nargs": "+"}
    elif get_origin(option.kind) is dict:
        how["action"] = _StorageOption if option.name.endswith("_storage_options") else _TemplateVariable
    flags = [option.short_flag, option.flag] if option.short_flag else [option.flag]
    default = f" (default: {option.default})" if option.default else ""
    group.add_argument(*flags, help=option.help.text + default, **how)
    if negation := option.help.negation:
        flag = option.flag.replace("--", "--no-")
        group.add_argument(flag, dest=option.name, action=_Once, nargs=0, const=False, help=negation)


def _add_arguments(parser: argparse.ArgumentParser, config: type) -> None:
    common = parser.add_argument_group("common options")
    others = defaultdict(list)
    for option in sorted(options_of(config).values(), key=lambda option: not option.short_flag):
        if option.is_operand:
            count = "*" if get_origin(option.kind) is list else "?"
            parser.add_argument(option.name, nargs=count, metavar=option.help.metavar, help=option.help.text)
        elif option.short_flag or option.help.common:
            _add_option(common, option)
        elif option.help.has_flag:
            others[option.heading].append(option)
    common.add_argument("--config", action=_Once, metavar="FILE", help="a YAML file of options; flags win")
    common.add_argument("--json", action="store_true", help="print the result on stdout as one JSON object")
    common.add_argument("-h", "--help", action="help", help="show this help")
    for heading, options in others.items():
        group = parser.add_argument_group(heading)
        for option in options:
            _add_option(group, option)


def parse(arguments: Sequence[str]) -> dict[str, Any]:
    """Return the `command`, and a value for each of its options. An option that is not given has None."""
    parser = _Parser(prog="shardsmith", description="Make, check, clean and pack token shards for training.")
    parser.add_argument("--version", action="version", version=f"shardsmith {__version__}")
    commands = parser.add_subparsers(title="commands", dest="command", metavar="COMMAND", required=True)
    for name, command in COMMANDS.items():
        if line := command.command_line:
            texts: dict[str, Any] = {"usage": f"%(prog)s {line.usage} [options]", "description": line.description}
            own = commands.add_parser(
                name, help=line.brief, epilog=_EXIT_CODES, allow_abbrev=False, add_help=False, **texts
            )
            _add_arguments(own, command.config)

    space, rest = parser.parse_known_args(arguments)
    given = vars(space)
    for word in rest:
        if word.startswith("-") or "inputs" not in given:
            # The flag's value is left out, because it may be a secret.
            _refuse_flag(word.partition("=")[0], space.command)
    if "inputs" in given:
        given["inputs"] = _check_inputs(given, given["inputs"] + rest) or None
    return given


def _refuse_flag(flag: str, command: str) -> NoReturn:
    options = options_of(COMMANDS[command].config).values()
    flags = {
        "--config",
        "--json",
        *(option.flag for option in options if option.help.has_flag and not option.is_operand),
    }
    flags |= {option.flag.replace("--", "--no-") for option in options if option.help.negation}
    # All flags are somewhat alike, by their dashes.
    hint = did_you_mean(flag, flags - {flag}, 0.7) or f" See `shardsmith {command} --help`."
    raise ConfigError(f"Unknown option {redact(flag)}.{hint}")


def _check_inputs(given: dict[str, Any], inputs: list[str]) -> list[str]:
    if not inputs and not given["config"]:
        for name, words in given.items():
            if isinstance(words, list) and len(words) > 1:
                flag = "--" + name.replace("_", "-")
                raise ConfigError(f"No input is left, as {flag} takes every word after it. Put the inputs first.")
    if given.get("input_storage_options") or given.get("output_storage_options"):
        for word in inputs:
            if (pair := re.match(r"(\w+)=", word)) and not glob.glob(word):  # noqa: PTH207
                raise ConfigError(f"{pair[1]}=... is not an input. Repeat the storage option's flag before each pair.")
    return inputs
