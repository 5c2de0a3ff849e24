"""The errors a user can meet. Each class is one exit code, and each message ends in a remedy."""

import difflib
import errno
import traceback
from collections.abc import Collection, Iterable, Mapping
from typing import Any, ClassVar

import msgspec

from shardsmith.core.redaction import redact as redact
from shardsmith.core.redaction import secrets_in_environment
from shardsmith.core.results import Result, Tokenized, Verification

UNDECODABLE = (msgspec.DecodeError, UnicodeDecodeError)
"""What msgspec raises for a damaged file. Any other `ValueError` is a bug of ours."""

_EXHAUSTED = {errno.ENOSPC, errno.EDQUOT, errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.EAGAIN}


class ShardsmithError(Exception):
    """Base of every error that shardsmith raises on purpose."""

    exit_code: ClassVar[int]
    result: Result | Verification | Tokenized | None = None
    """What the command had done or found when it failed, if it got as far as counting."""

    def __init__(self, cause: str, remedy: str = "") -> None:
        """Give the `remedy` separately where `verify` may report the error, since a finding has a field for it."""
        # Any message may quote a URL, so the credentials are removed in this one place.
        self.cause, self.remedy = redact(cause), redact(remedy)
        super().__init__(f"{self.cause}. {self.remedy}" if remedy else self.cause)

    def __reduce__(self) -> tuple[Any, ...]:
        # Errors travel through Ray, and a subclass's constructor may take more than the message.
        return _revive, (type(self), self.args), vars(self)


def _revive(kind: type[ShardsmithError], args: tuple[Any, ...]) -> ShardsmithError:
    return kind.__new__(kind, *args)


class DataError(ShardsmithError):
    """The data is at fault."""

    exit_code = 1


class ConfigError(ShardsmithError):
    """The call or the config is at fault."""

    exit_code = 2


class StorageError(ShardsmithError):
    """Storage or cluster trouble, so a retry may help."""

    exit_code = 3


class InternalError(RuntimeError):
    """A bug in shardsmith that showed in another process. The message is that process's traceback.

    It is no `ShardsmithError`, so that no handler of bad data or failing storage can catch it. A bug in the
    caller's own process is raised as whatever exception it is.
    """

    exit_code: ClassVar[int] = 4


def format_bug(error: BaseException, secrets: Iterable[str] = ()) -> str:
    """Return an exception's traceback without credentials."""
    return redact("".join(traceback.format_exception(error)).rstrip(), [*secrets, *secrets_in_environment()])


def classify(error: BaseException) -> ShardsmithError | InternalError:
    """Decide what an exception that nothing has handled means. The result can be sent to another process."""
    if isinstance(error, ShardsmithError | InternalError):
        return error
    if isinstance(error, MemoryError):
        return StorageError("The process ran out of memory. Give it more, or lower --workers, then run again.")
    if isinstance(error, OSError) and error.errno in _EXHAUSTED:
        return StorageError(f"The machine ran out of a resource: {error.strerror}. Free some, then run again.")
    return InternalError(format_bug(error))


def passed_through(error: BaseException, packages: Collection[str]) -> bool:
    """Return whether an exception was raised inside a call into one of these packages."""
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__))
    return any(module.partition(".")[0] in packages for module in modules)


def printable(text: str) -> str:
    """File names and tokens are users' text, and must not steer a terminal."""
    return "".join(char if char.isprintable() or char == "\n" else repr(char)[1:-1] for char in text)


def did_you_mean(word: str, choices: Iterable[str], likeness: float = 0.6) -> str:
    """Return a sentence that suggests the nearest choice, with a leading space, or an empty text."""
    nearest = difflib.get_close_matches(word, list(choices), n=1, cutoff=likeness)
    return f" Did you mean {nearest[0]!r}?" if nearest else ""


def some_of(names: Iterable[str], most: int = 10) -> str:
    """Join names for a message, and cut a long list short."""
    items = list(names)
    more = f" and {len(items) - most:,} more" if len(items) > most else ""
    return (", ".join(items[:most]) or "none") + more


def tally(counts: Mapping[str, int]) -> str:
    """Counts for a message, such as `2 empty, 1 too_large`."""
    return some_of((f"{count:,} {name}" for name, count in counts.items()), 20)
