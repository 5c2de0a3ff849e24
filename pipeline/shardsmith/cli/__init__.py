"""The command line: flags in; a summary on stderr, JSON on stdout and an exit code out."""

import argparse
import gc
import glob
import json
import re
import signal
import sys
import threading
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NoReturn, cast, get_args, get_origin

import msgspec

from shardsmith._version import __version__
from shardsmith.cli.summary import summarize
from shardsmith.commands import perform
from shardsmith.config.options import Settings, choices, describe_options
from shardsmith.config.resolve import read_value, resolve
from shardsmith.core.errors import (
    ConfigError,
    InternalError,
    ShardsmithError,
    classify,
    did_you_mean,
    format_bug,
    passed_through,
    printable,
)
from shardsmith.core.log import log_event
from shardsmith.core.process import tune_process
from shardsmith.core.redaction import redact, secrets_in
from shardsmith.core.results import Comparison, Diagnosis, Result, Verification
from shardsmith.viewing.terminal import ignore_broken_pipe, present
from shardsmith.viewing.views import Report, Showing

_Result = Result | Verification | Diagnosis | Comparison | Showing | Report
_EXIT_CODES = (
    "exit codes: 0 done; 1 the data is at fault; 2 the call or config is; 3 storage or cluster trouble; "
    "4 a bug in shardsmith"
)
_BUG = f"This is a bug in shardsmith {__version__}. Please report it with the traceback. Finished work is kept."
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
            if self.dest in _OPPOSITES and False in (earlier, value):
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


def _add_option(parser: argparse.ArgumentParser, name: str, kind: Any, about: str, extra: dict[str, Any]) -> None:
    how: dict[str, Any] = {"action": _Once, "metavar": extra["metavar"]}
    if kind in (bool, bool | None):
        how = {"action": _Once, "nargs": 0, "const": True}
    elif bool in get_args(kind):
        how |= {"type": _word_or_bool}
    elif get_origin(kind) is list:
        how |= {"action": "extend", "nargs": "+"}
    elif get_origin(kind) is dict:
        how |= {"action": _TemplateVariable if name == "chat_template_kwargs" else _StorageOption}
    elif choices(kind):
        how |= {"metavar": "|".join(choices(kind))}
    default = f" (default: {extra['default']})" if extra["default"] else ""
    parser.add_argument(f"--{name.replace('_', '-')}", help=about + default, **how)
    if name in _OPPOSITES:
        parser.add_argument(f"--no-{name}", dest=name, action=_Once, nargs=0, const=False, help=_OPPOSITES[name])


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
    command.add_argument(
        "--config", action=_Once, metavar="FILE", help="a YAML file with any of these settings; flags win"
    )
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


def _interrupt(number: int, _: object) -> NoReturn:
    # Schedulers send SIGTERM more than once, and that must not cut the clean-up short. A second Ctrl-C is meant to.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    raise KeyboardInterrupt(number)


@dataclass
class _Ending:
    """How a command ended, and how that is to be reported."""

    as_json: bool
    json_log: bool
    command: str | None = None
    secrets: list[str] = field(default_factory=list)
    result: _Result | None = None
    message: str | None = None
    traceback: str | None = None
    code: int = 0

    def fail(self, error: BaseException) -> None:
        if isinstance(error, KeyboardInterrupt):
            self.message = "Interrupted. Finished work is kept; run the same command to go on."
            self.code = 128 + (error.args[0] if error.args else signal.SIGINT)
            return
        meaning = classify(error)
        self.code = meaning.exit_code
        if isinstance(meaning, ShardsmithError):
            self.result, self.message = cast("_Result | None", meaning.result), str(meaning)
        else:
            self.result, self.message = None, _BUG
            is_remote = isinstance(error, InternalError)
            self.traceback = redact(str(error), self.secrets) if is_remote else format_bug(error, self.secrets)


def _log_ending(ending: _Ending) -> None:
    if ending.result:
        log_event("result", command=ending.command, **msgspec.to_builtins(ending.result))
    if ending.message:
        details = {"traceback": ending.traceback} if ending.traceback else {}
        log_event("error", "error", command=ending.command, message=ending.message, exit_code=ending.code, **details)


def _print_ending(ending: _Ending) -> None:
    result = ending.result
    if isinstance(result, Showing | Report):
        if not ending.as_json:
            present(result)
    elif isinstance(result, Diagnosis) and not ending.as_json:
        # A diagnosis is the command's whole product, so it can be piped to a pager.
        with ignore_broken_pipe():
            print(printable(summarize(result)))
    elif result:
        print(printable(summarize(result)), file=sys.stderr)
    if ending.traceback:
        print(printable(ending.traceback), file=sys.stderr)
    # A failed verification has said it all.
    if ending.message and not isinstance(result, Verification):
        print(printable(f"shardsmith: error: {ending.message}"), file=sys.stderr)


def _report(ending: _Ending) -> None:
    # Standard error may be a pipe whose reader has left, which changes nothing about the outcome.
    with suppress(BrokenPipeError):
        if ending.json_log:
            _log_ending(ending)
        else:
            _print_ending(ending)
    if ending.as_json:
        printed = msgspec.to_builtins(ending.result) or {}
        if ending.message:
            printed |= {"error": ending.message, "exit_code": ending.code}
        if ending.traceback:
            printed |= {"traceback": ending.traceback}
        with ignore_broken_pipe():
            print(json.dumps(printed, indent=2))


def _secrets_of(settings: Settings) -> list[str]:
    """Return the credentials in the storage options, and those in the URLs of any setting."""
    return list(secrets_in([value for name, value in settings.items() if name != "chat_template_kwargs"]))


def _perform(arguments: list[str], ending: _Ending) -> None:
    given = _parse(arguments)
    command, config, _ = given.pop("command"), given.pop("config"), given.pop("json")
    ending.command, ending.secrets = command, list(secrets_in(list(given.values())))
    settings = resolve(command, given, config)
    ending.json_log, ending.secrets = settings["log_format"] == "json", _secrets_of(settings)
    result = ending.result = perform(command, settings, show_progress=True)
    if (isinstance(result, Diagnosis) and not result.ok) or (isinstance(result, Comparison) and not result.holds):
        ending.code = 1


def _collect_bugs_of_threads() -> list[BaseException]:
    """Return a list that receives whatever ends a background thread of ours. Python would only print it."""
    bugs: list[BaseException] = []

    def collect(failure: threading.ExceptHookArgs) -> None:
        error = failure.exc_value
        if error and not isinstance(error, OSError) and passed_through(error, ["shardsmith"]):
            bugs.append(error)
        elif error:
            threading.__excepthook__(failure)

    threading.excepthook = collect
    return bugs


def main() -> int:
    arguments = sys.argv[1:]
    tune_process()
    for number in signal.SIGTERM, signal.SIGINT:
        signal.signal(number, _interrupt)
    bugs_of_threads = _collect_bugs_of_threads()
    # The log format is guessed until the settings are known, so that an error in them is logged like any other.
    ending = _Ending("--json" in arguments, json_log="--log-format json" in " ".join(arguments).replace("=", " "))
    try:
        _perform(arguments, ending)
    except SystemExit:
        raise
    except BaseException as error:  # A Rust panic is not an Exception.
        ending.fail(error)
    if bugs_of_threads:
        ending.fail(bugs_of_threads[0])
    try:
        _report(ending)
    except (Exception, KeyboardInterrupt) as error:
        ending.result = None
        ending.fail(error)
        _report(ending)
    # The interpreter would otherwise search every object for garbage on its way out.
    gc.freeze()
    return ending.code
