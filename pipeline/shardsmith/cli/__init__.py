"""The command line: flags in; a summary on stderr, JSON on stdout and an exit code out."""

import gc
import json
import logging
import signal
import sys
import threading
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NoReturn

import attrs
import msgspec

from shardsmith._version import __version__
from shardsmith.cli.parser import parse
from shardsmith.commands import COMMANDS, Command
from shardsmith.core.errors import InternalError, ShardsmithError, classify, format_bug, passed_through, printable
from shardsmith.core.log import JSON_LOG, log_event
from shardsmith.core.process import INTERRUPTED, tune_process
from shardsmith.core.redaction import redact, secrets_in
from shardsmith.core.results import Verification
from shardsmith.viewing.terminal import ignore_broken_pipe

_BUG = f"This is a bug in shardsmith {__version__}. Please report it with the traceback. Finished work is kept."


def _interrupt(number: int, _: object) -> NoReturn:
    # Schedulers send SIGTERM more than once, and that must not cut the clean-up short. A second Ctrl-C is meant to.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    INTERRUPTED.set()
    raise KeyboardInterrupt(number)


@dataclass
class _Ending:
    """How a command ended, and how that is to be reported."""

    as_json: bool
    json_log: bool
    command: Command | None = None
    secrets: list[str] = field(default_factory=list)
    result: Any = None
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
            self.result, self.message = meaning.result, str(meaning)
        else:
            self.result, self.message = None, _BUG
            is_remote = isinstance(error, InternalError)
            self.traceback = redact(str(error), self.secrets) if is_remote else format_bug(error, self.secrets)


class _Warnings(logging.Handler):
    """Shows a warning on stderr, in the command's log format."""

    def __init__(self, ending: _Ending) -> None:
        super().__init__(logging.WARNING)
        self._ending = ending

    def emit(self, record: logging.LogRecord) -> None:
        message = redact(record.getMessage(), self._ending.secrets)
        with suppress(BrokenPipeError):
            if self._ending.json_log:
                log_event(JSON_LOG, "warning", {"message": message}, logging.WARNING)
            else:
                print(printable(f"shardsmith: warning: {message}"), file=sys.stderr)


def _log_ending(ending: _Ending) -> None:
    name = ending.command.name if ending.command else None
    if ending.result:
        log_event(JSON_LOG, "result", {"command": name, **msgspec.to_builtins(ending.result)})
    if ending.message:
        fields = {"command": name, "message": ending.message, "exit_code": ending.code}
        if ending.traceback:
            fields["traceback"] = ending.traceback
        log_event(JSON_LOG, "error", fields, logging.ERROR)


def _print_ending(ending: _Ending) -> None:
    if ending.result and ending.command and (line := ending.command.command_line):
        if line.display and not ending.as_json:
            with ignore_broken_pipe():
                line.display(ending.result)
        elif line.summarize:
            print(printable(line.summarize(ending.result)), file=sys.stderr)
    if ending.traceback:
        print(printable(ending.traceback), file=sys.stderr)
    # The summary of a failed verification has said it all.
    if ending.message and not isinstance(ending.result, Verification):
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


def _perform(arguments: list[str], ending: _Ending) -> None:
    given = parse(arguments)
    del given["json"]
    command = ending.command = COMMANDS[given.pop("command")]
    ending.secrets = list(secrets_in(list(given.values())))
    if "log_format" in given:
        given["progress"] = True
    config = command.resolve(given)
    values = attrs.asdict(config)
    ending.json_log = values.get("log_format") == "json"
    # Credentials may be in the storage options, and in the URL of any option.
    ending.secrets = list(secrets_in([value for name, value in values.items() if name != "chat_template_kwargs"]))
    ending.result = command.perform(config)
    if command.command_line and not command.command_line.passes(ending.result):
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
    # A wait for a rate limit would otherwise look like a hang, and a run without the word cache would just be slow.
    for name in "shardsmith.storage", "shardsmith.tokenizer":
        logging.getLogger(name).addHandler(_Warnings(ending))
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
