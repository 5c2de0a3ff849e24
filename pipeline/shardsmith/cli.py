"""The command line: flags in; a summary on stderr, JSON on stdout and an exit code out."""

import argparse
import gc
import glob
import json
import re
import signal
import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NoReturn, cast, get_args, get_origin

import msgspec

from shardsmith._version import __version__
from shardsmith.commands import perform
from shardsmith.config import resolve
from shardsmith.errors import ConfigError, ShardsmithError, did_you_mean, printable, redact
from shardsmith.log import log_event
from shardsmith.options import Settings, choices, describe_options
from shardsmith.result import Comparison, Diagnosis, Result, Verification
from shardsmith.summary import summarize
from shardsmith.tuning import forgo_pandas, tune_process
from shardsmith.viewing.result import Report, Showing
from shardsmith.viewing.terminal import present, until_the_reader_leaves

_Result = Result | Verification | Diagnosis | Comparison | Showing | Report
_EXIT_CODES = "exit codes: 0 done; 1 the data is at fault; 2 the call or config is; 3 storage or cluster trouble"
_TOKENIZER = "a Hub id[@revision], a folder, a tokenizer.json or tiktoken:NAME"
# Name -> its arguments, its line in the list, and its description.
_COMMANDS = {
    "run": (
        "INPUT... -o OUTPUT -t TOKENIZER",
        "text rows -> token shards and a manifest of rejects",
        "Tokenize text rows, check every document, and write token shards. A rerun resumes.",
    ),
    "repair": (
        "INPUT... -o OUTPUT -t TOKENIZER",
        "anyone's token shards -> clean shards",
        "Mend the framing, padding and masks of token shards, and write them anew in any format. A rerun resumes.",
    ),
    "verify": (
        "PATH [-t TOKENIZER] [--deep]",
        "check anyone's token shards; writes nothing",
        "Check an output of shardsmith, or other tools' shards (which need -t). Exits 1 if it finds a fault.",
    ),
    "doctor": (
        "TOKENIZER",
        "what is right and wrong with a tokenizer",
        "Explain a tokenizer, and what in it can go wrong in training. Exits 1 if a finding is an error.",
    ),
    "migrate": (
        "OUTPUT -t NEW [-o NEW_OUTPUT]",
        "after a tokenizer change: the verdict, or a new output",
        "Say whether an output still holds under a new tokenizer (exit 0) or not (exit 1). "
        "With -o, write what a fresh run would, and encode only what has changed.",
    ),
    "pack": (
        "OUTPUT... -o PACKED [--seq-len N]",
        "shuffle, split and pack for training",
        "Shuffle the documents of outputs that share a tokenizer into shards of even size. "
        "With --seq-len, pack them into rows of that length.",
    ),
    "show": (
        "OUTPUT",
        "look at documents and rejects",
        "Print documents with their token boundaries, special tokens and loss mask, or list the rejects.",
    ),
    "report": (
        "OUTPUT -o FILE.html",
        "one HTML page about an output",
        "Write a page that needs no network: the verdict, the recipe, sources, lengths, outliers, rejects and repairs.",
    ),
}
_OPPOSITES = {"bos": "documents have no BOS token", "windows": "rows are whole documents, even if many have one length"}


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
    if kind in (bool, bool | None):
        how = {"action": "store_const", "const": True}
    elif bool in get_args(kind):
        how |= {"type": _word_or_bool}
    elif get_origin(kind) is list:
        how |= {"action": "extend", "nargs": "+"}
    elif get_origin(kind) is dict:
        how |= {"action": _KeyValue}
    elif choices(kind):
        how = {"metavar": "|".join(choices(kind))}
    default = f" (default: {extra['default']})" if extra["default"] else ""
    parser.add_argument(f"--{name.replace('_', '-')}", help=about + default, **how)
    if name in _OPPOSITES:
        parser.add_argument(f"--no-{name}", dest=name, action="store_const", const=False, help=_OPPOSITES[name])


def _add_arguments(command: argparse.ArgumentParser, name: str) -> None:
    if name == "doctor":
        command.add_argument("tokenizer", nargs="?", metavar="TOKENIZER", help=_TOKENIZER)
    else:
        place = "a file, folder or glob, local or a URL such as s3://bucket/data"
        usage = _COMMANDS[name][0]
        command.add_argument("inputs", nargs="*", metavar=usage.split()[0].rstrip("."), help=place)
        if "-o " in usage:
            what = "page" if name == "report" else "output folder"
            command.add_argument("-o", "--output", help=f"the {what}, local or a URL")
        if "-t " in usage:
            command.add_argument("-t", "--tokenizer", help=_TOKENIZER)
    command.add_argument("--config", metavar="FILE", help="a YAML file with any of these settings; flags win")
    command.add_argument("--json", action="store_true", help="print the result on stdout as one JSON object")
    for option, described in describe_options(name).items():
        _add_option(command, option, *described)


def _parse(arguments: Sequence[str]) -> dict[str, Any]:
    parser = _Parser(prog="shardsmith", description="Make, check and mend token shards for pretraining.")
    parser.add_argument("--version", action="version", version=f"shardsmith {__version__}")
    commands = parser.add_subparsers(title="commands", dest="command", metavar="COMMAND", required=True)
    for name, (usage, line, description) in _COMMANDS.items():
        how = {"usage": f"%(prog)s {usage} [options]", "help": line, "description": description, "epilog": _EXIT_CODES}
        _add_arguments(commands.add_parser(name, allow_abbrev=False, **how), name)  # type: ignore[arg-type]

    space, rest = parser.parse_known_args(arguments)
    given = vars(space)
    flags = [f"--{name.replace('_', '-')}" for name in (*given, *(f"no_{no}" for no in _OPPOSITES if no in given))]
    for word in rest:
        if word.startswith("-") or "inputs" not in given:
            # Without its value, which may be a secret.
            flag = word.partition("=")[0]
            # All flags are somewhat alike, by their dashes.
            hint = did_you_mean(flag, set(flags) - {flag}, 0.7) or f" See `shardsmith {space.command} --help`."
            raise ConfigError(f"Unknown option {redact(flag)}.{hint}")
    if "inputs" in given:
        given["inputs"] = _inputs(given, given["inputs"] + rest) or None
    return given


def _inputs(given: dict[str, Any], inputs: list[str]) -> list[str]:
    if not inputs and not given["config"] and len(given.get("allow_special") or ()) > 1:
        raise ConfigError("No input is left, as --allow-special takes every word after it. Put the inputs first.")
    if given["input_storage_options"] or given.get("output_storage_options"):
        for word in inputs:
            if (pair := re.match(r"(\w+)=", word)) and not glob.glob(word):  # noqa: PTH207
                raise ConfigError(f"{pair[1]}=... is not an input. Repeat the storage option's flag before each pair.")
    return inputs


def _start_on_tokenizer(command: str, settings: Settings) -> None:
    from shardsmith.tokenizer.head_start import begin

    name = settings["tokenizer"] or (settings["inputs"][0] if command in ("verify", "pack") else None)
    if isinstance(name, str) and not settings["allow_special"]:
        begin(name)


def _interrupt(number: int, _: object) -> NoReturn:
    # Schedulers send SIGTERM more than once, and that must not cut the clean-up short. A second Ctrl-C is meant to.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    raise KeyboardInterrupt(number)


def _log_ending(command: str | None, result: _Result | None, message: str | None, code: int) -> None:
    if result:
        log_event("result", command=command, **msgspec.to_builtins(result))
    if message:
        log_event("error", "error", command=command, message=message, exit_code=code)


def _print_ending(result: _Result | None, message: str | None, as_json: bool) -> None:
    if isinstance(result, Showing | Report):
        if not as_json:
            present(result)
    elif result:
        # A diagnosis is the command's whole product, so it can be piped to a pager.
        piped = isinstance(result, Diagnosis) and not as_json
        print(printable(summarize(result)), file=sys.stdout if piped else sys.stderr)
    # A failed verification has said it all.
    if message and not isinstance(result, Verification):
        print(printable(f"shardsmith: error: {message}"), file=sys.stderr)


def main() -> int:
    arguments = sys.argv[1:]
    tune_process()
    forgo_pandas()
    for number in signal.SIGTERM, signal.SIGINT:
        signal.signal(number, _interrupt)
    result: _Result | None = None
    command, message, code = None, None, 0
    # Until the settings are known, so that an error in them is logged like any other.
    json_log = "--log-format json" in " ".join(arguments).replace("=", " ")
    try:
        given = _parse(arguments)
        command, config, _ = given.pop("command"), given.pop("config"), given.pop("json")
        settings = resolve(command, given, config)
        json_log = settings["log_format"] == "json"
        _start_on_tokenizer(command, settings)
        result = perform(command, settings, show_progress=True)
        if (isinstance(result, Diagnosis) and not result.ok) or (isinstance(result, Comparison) and not result.holds):
            code = 1
    except ShardsmithError as error:
        result, message, code = cast("_Result | None", error.result), str(error), error.exit_code
    except KeyboardInterrupt as stop:
        message = "Interrupted. Finished work is kept; run the same command to go on."
        code = 128 + stop.args[0]
    if json_log:
        _log_ending(command, result, message, code)
    else:
        _print_ending(result, message, "--json" in arguments)
    if "--json" in arguments:
        failure = {"error": message, "exit_code": code} if message else {}
        with until_the_reader_leaves():
            print(json.dumps((msgspec.to_builtins(result) or {}) | failure, indent=2))
    # The interpreter would otherwise search every object for garbage on its way out.
    gc.freeze()
    return code
