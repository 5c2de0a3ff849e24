"""What a command consists of, and the table of commands."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, ParamSpec, TypeVar, cast

import attrs

from shardsmith.commands.keywords import build_signature, describe_keywords, respell_flags
from shardsmith.config.groups import Config
from shardsmith.config.options import Option, options_of
from shardsmith.config.resolve import AnyConfig, resolve
from shardsmith.core.errors import ConfigError, ShardsmithError

_Keywords = ParamSpec("_Keywords")
_Result = TypeVar("_Result")


@dataclass(frozen=True)
class CommandLine(Generic[_Result]):
    """How a command appears on the command line."""

    usage: str
    brief: str
    """The command's line in the list of commands."""
    description: str
    summarize: Callable[[_Result], str] | None = None
    """Words the result for stderr."""
    display: Callable[[_Result], None] | None = None
    """Prints a result that is the command's whole product, unless `--json` replaces it."""
    passes: Callable[[_Result], bool] = lambda result: True
    """Whether a result earns exit code 0."""


@dataclass(frozen=True)
class Command:
    name: str
    config: type[Config]
    perform: Callable[[Any], Any]
    command_line: CommandLine[Any] | None

    def resolve(self, given: dict[str, Any]) -> Config:
        return resolve(self.config, self.name, given, _every_option())


COMMANDS: dict[str, Command] = {}


def _every_option() -> dict[str, Option]:
    return {name: option for each in COMMANDS.values() for name, option in options_of(each.config).items()}


def command(
    config: Callable[_Keywords, AnyConfig], command_line: CommandLine[Any] | None = None
) -> Callable[[Callable[[AnyConfig], _Result]], Callable[_Keywords, _Result]]:
    """Enter a function of a config in `COMMANDS`, and turn it into a public function of that config's keywords.

    The function should import heavy libraries only when it is called, so that `--help` stays quick.
    """
    kind = cast(type[Config], config)

    def register(perform: Callable[[AnyConfig], _Result]) -> Callable[_Keywords, _Result]:
        entry = COMMANDS[perform.__name__] = Command(perform.__name__, kind, perform, command_line)
        signature = build_signature(kind, perform.__annotations__["return"])
        names = {field.alias: field.name for field in attrs.fields(kind)}

        @functools.wraps(perform)
        def call(*arguments: Any, **keywords: Any) -> _Result:
            # An unknown keyword is left to `resolve`, which suggests the nearest one.
            known = {name: value for name, value in keywords.items() if name in names}
            given = keywords | signature.bind(*arguments, **known).arguments
            if "path" in given and "inputs" in given:
                raise ConfigError("Unknown setting 'inputs'. Give all paths as `path`.")
            try:
                return perform(cast(AnyConfig, entry.resolve({names.get(k, k): v for k, v in given.items()})))
            except ShardsmithError as error:
                error.args = (respell_flags(str(error), _every_option()),)
                raise

        call.__doc__ = f"{inspect.getdoc(perform)}\n\n{describe_keywords(kind)}"
        call.__signature__ = signature  # type: ignore[attr-defined]
        return call

    return register
