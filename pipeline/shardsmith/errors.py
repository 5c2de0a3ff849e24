"""The errors a user can meet. Each class is one exit code, and each message ends in a remedy."""

import difflib
import re
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar

from shardsmith.result import Result, Tokenized, Verification


class ShardsmithError(Exception):
    """Base of every error that shardsmith raises on purpose."""

    exit_code: ClassVar[int]
    result: Result | Verification | Tokenized | None = None
    """What the command had done or found when it failed, if it got as far as counting."""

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


def redact(text: str) -> str:
    """Remove the user, password and query from every URL in the text."""
    text = re.sub(r"(?<=://)([^/\s]*|[^/\s:]*:(?!\d+/)\S*)@", "", text)
    return re.sub(r"(https?://[^\s?]*)\?[^\s'\"]*", r"\1", text)


def printable(text: str) -> str:
    """File names and tokens are users' text, and must not steer a terminal."""
    return "".join(char if char.isprintable() or char == "\n" else repr(char)[1:-1] for char in text)


def did_you_mean(word: str, choices: Iterable[str], likeness: float = 0.6) -> str:
    """A sentence that suggests the nearest choice, with a leading space, or nothing."""
    nearest = difflib.get_close_matches(word, list(choices), n=1, cutoff=likeness)
    return f" Did you mean {nearest[0]!r}?" if nearest else ""


def some_of(names: Iterable[str], most: int = 10) -> str:
    """A list for a message, cut short when it is long."""
    items = list(names)
    more = f" and {len(items) - most:,} more" if len(items) > most else ""
    return (", ".join(items[:most]) or "none") + more


def tally(counts: Mapping[str, int]) -> str:
    """Counts for a message, such as `2 empty, 1 too_large`."""
    return some_of((f"{count:,} {name}" for name, count in counts.items()), 20)
