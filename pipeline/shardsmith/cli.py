"""The command line: flags in; a summary on stderr, JSON on stdout and an exit code out."""

import argparse
import glob
import json
import re
import signal
import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, Literal, NoReturn, get_args, get_origin

import msgspec

from shardsmith._version import __version__
from shardsmith.api import run
from shardsmith.config import describe_options
from shardsmith.errors import ConfigError, ShardsmithError, did_you_mean, redact
from shardsmith.result import Result
from shardsmith.summary import printable, summarize
from shardsmith.tuning import tune_process

_EXIT_CODES = "exit codes: 0 done; 1 the data is at fault; 2 the call or config is; 3 storage or cluster trouble"


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ConfigError(f"{redact(message)}. See `{self.prog} --help`.")


def _word_or_bool(word: str) -> str | bool:
    return {"true": True, "false": False}.get(word.lower(), word)


class _KeyValue(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, space: argparse.Namespace, text: Any, flag: Any = None) -> None:
        key, equals, value = text.partition("=")
        if not equals:
            parser.error(f"{flag} takes KEY=VALUE")
        # A secret that is all digits must stay text, so only these are read as JSON.
        if value.startswith("{"):
            with suppress(ValueError):
                value = json.loads(value)
        else:
            value = _word_or_bool(value)
        setattr(space, self.dest, (getattr(space, self.dest) or {}) | {key: value})


def _add_option(parser: argparse.ArgumentParser, name: str, kind: Any, about: str, extra: dict[str, Any]) -> None:
    how: dict[str, Any] = {"metavar": extra["metavar"]}
    if kind is bool:
        how = {"action": "store_const", "const": True}
    elif bool in get_args(kind):
        how |= {"type": _word_or_bool}
    elif get_origin(kind) is list:
        how |= {"action": "extend", "nargs": "+"}
    elif get_origin(kind) is dict:
        how |= {"action": _KeyValue}
    elif get_origin(kind) is Literal:
        how = {"metavar": "|".join(get_args(kind))}
    default = f" (default: {extra['default']})" if extra["default"] else ""
    parser.add_argument(f"--{name.replace('_', '-')}", help=about + default, **how)
    if name == "bos":
        parser.add_argument("--no-bos", dest="bos", action="store_const", const=False, help="never add a BOS token")


def _parse(arguments: Sequence[str]) -> dict[str, Any]:
    parser = _Parser(prog="shardsmith", description="Tokenize sharded text into checked token shards.")
    parser.add_argument("--version", action="version", version=f"shardsmith {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    command = commands.add_parser(
        "run",
        help="text rows -> token shards and a manifest of rejects",
        usage="%(prog)s INPUT... -o OUTPUT -t TOKENIZER [options]",
        description="Tokenize text rows, check every document, and write token shards. A rerun resumes.",
        epilog=_EXIT_CODES,
        allow_abbrev=False,
    )
    command.add_argument(
        "inputs", nargs="*", metavar="INPUT", help="a file, folder or glob, local or a URL such as s3://bucket/text"
    )
    command.add_argument("-o", "--output", help="the output folder, local or a URL")
    command.add_argument("-t", "--tokenizer", help="a Hub id[@revision], a folder, a tokenizer.json or tiktoken:NAME")
    command.add_argument("--config", metavar="FILE", help="a YAML file with any of these settings; flags win")
    command.add_argument("--json", action="store_true", help="print the result on stdout as one JSON object")
    options = describe_options()
    for name, described in options.items():
        _add_option(command, name, *described)

    space, rest = parser.parse_known_args(arguments)
    flags = [f"--{name.replace('_', '-')}" for name in (*options, "output", "tokenizer", "config", "json", "no_bos")]
    for word in rest:
        if word.startswith("-"):
            # Without its value, which may be a secret.
            flag = word.partition("=")[0]
            raise ConfigError(f"Unknown option {flag}.{did_you_mean(flag, flags) or ' See `shardsmith run --help`.'}")
    inputs = space.inputs + rest
    if not inputs and not space.config and len(space.allow_special or ()) > 1:
        raise ConfigError("No input is left, as --allow-special takes every word after it. Put the inputs first.")
    if space.input_storage_options or space.output_storage_options:
        for word in inputs:
            if (pair := re.match(r"(\w+)=", word)) and not glob.glob(word):  # noqa: PTH207
                raise ConfigError(f"{pair[1]}=... is not an input. Repeat the storage option's flag before each pair.")
    return vars(space) | {"inputs": inputs or None}


def _interrupt(number: int, _: object) -> NoReturn:
    raise KeyboardInterrupt(number)


def main() -> int:
    arguments = sys.argv[1:]
    tune_process()
    signal.signal(signal.SIGTERM, _interrupt)
    result: Result | None = None
    message, code = None, 0
    try:
        given = _parse(arguments)
        del given["json"]
        result = run(**given, progress=True)
    except ShardsmithError as error:
        result, message, code = error.result, str(error), error.exit_code
    except KeyboardInterrupt as stop:
        message = "Interrupted. Finished work is kept; run the same command to go on."
        code = 128 + (stop.args[0] if stop.args else signal.SIGINT)
    if result:
        print(printable(summarize(result)), file=sys.stderr)
    if message:
        print(printable(f"shardsmith: error: {message}"), file=sys.stderr)
    if "--json" in arguments:
        failure = {"error": message, "exit_code": code} if message else {}
        print(json.dumps((msgspec.to_builtins(result) or {}) | failure, indent=2))
    return code
