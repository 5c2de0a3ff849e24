"""Load a tiktoken encoding from its name or a ranks file, check it, and store it as files."""

import binascii
from collections.abc import Iterable
from dataclasses import dataclass, field

import msgspec

from shardsmith.config.options import TiktokenSettings
from shardsmith.core.errors import ConfigError, StorageError, did_you_mean, passed_through
from shardsmith.core.tokenizer_files import RANKS_FILE, SETTINGS_FILE
from shardsmith.storage import Location
from shardsmith.tokenizer.backend import MAX_ID, Files
from shardsmith.tokenizer.failures import library_errors
from shardsmith.tokenizer.files.downloads import named_encoding


class _Stored(msgspec.Struct, omit_defaults=True):
    pattern: str
    special_tokens: dict[str, int]
    convert: bool
    roles: dict[str, str] = {}


@dataclass(frozen=True)
class Definition:
    """A tiktoken encoding as plain data."""

    ranks: dict[bytes, int]
    pattern: str
    special: dict[str, int]
    convert: bool
    roles: dict[str, str] = field(default_factory=dict)
    """The tokens that the makers of a model's encoding use, such as `{"bos_token": "<s>"}`."""

    @classmethod
    def from_files(cls, files: Files) -> "Definition":
        with library_errors():
            stored = msgspec.json.decode(files[SETTINGS_FILE], type=_Stored)
        ranks = parse_ranks(files.get(RANKS_FILE, b""), RANKS_FILE)
        return cls(ranks, stored.pattern, stored.special_tokens, stored.convert, stored.roles)

    def to_files(self) -> Files:
        ordered = sorted(self.ranks, key=self.ranks.__getitem__)
        lines = (b"%s %d\n" % (binascii.b2a_base64(token, newline=False), self.ranks[token]) for token in ordered)
        stored = _Stored(self.pattern, self.special, self.convert, self.roles)
        return {RANKS_FILE: b"".join(lines), SETTINGS_FILE: msgspec.json.encode(stored, order="sorted")}


def define(settings: TiktokenSettings) -> Definition:
    if ("base" in settings) == ("ranks" in settings):
        raise ConfigError("A tiktoken tokenizer needs exactly one of `base` and `ranks`. Correct the config.")
    if "base" in settings:
        ranks, pattern, special = _named(settings["base"].removeprefix("tiktoken:"))
    elif "pattern" not in settings:
        raise ConfigError("A ranks file does not say how text is split. Add the encoding's `pattern` to the config.")
    else:
        location = Location.of(settings["ranks"])
        if (data := location.read()) is None:
            raise ConfigError(f"The ranks file {location} does not exist. Check the path.")
        ranks, pattern, special = parse_ranks(data, str(location)), "", {}
    extra = settings.get("special_tokens", {})
    first_free = max(max(ranks.values()), *special.values(), 0) + 1
    pairs = extra.items() if isinstance(extra, dict) else ((name, first_free + n) for n, name in enumerate(extra))
    # A YAML block scalar ends in a line break, which would become part of the last alternative.
    pattern = settings.get("pattern", pattern).removesuffix("\n")
    return Definition(ranks, pattern, with_special(ranks, special, pairs), settings.get("convert", True))


def with_special(ranks: dict[bytes, int], base: dict[str, int], extra: Iterable[tuple[str, int]]) -> dict[str, int]:
    special = dict(base)
    owners: dict[int, str | bytes] = {rank: token for token, rank in ranks.items()}
    owners |= {id: token for token, id in base.items()}
    for token, id in extra:
        if not token.strip():
            raise ConfigError(f"The special token {token!r} with id {id} is empty. Give it a spelling or remove it.")
        if token in special:
            raise ConfigError(f"The special token {token!r} is repeated; it has id {special[token]}. List it once.")
        if id in owners:
            raise ConfigError(
                f"The special token {token!r} has id {id}, which belongs to {owners[id]!r}. "
                f"Give it a free id, such as {max(owners) + 1}."
            )
        if not 0 <= id <= MAX_ID:
            raise ConfigError(f"The special token {token!r} has id {id}. Give it an id from 0 to {MAX_ID:,}.")
        special[token], owners[id] = id, token
    return special


def parse_ranks(data: bytes, name: str) -> dict[bytes, int]:
    # tiktoken's own loader caches by path, so it would return the old ranks of an edited file.
    ranks: dict[bytes, int] = {}
    seen = set()
    for number, line in enumerate(data.decode("utf-8-sig", "replace").splitlines(), 1):
        if not line.strip():
            continue
        try:
            encoded, digits = line.split()
            token, rank = binascii.a2b_base64(encoded, strict_mode=True), int(digits)
        except ValueError:
            raise ConfigError(
                f"{name}, line {number}: not a base64 token followed by its rank. Give a tiktoken ranks file."
            ) from None
        if token in ranks or rank in seen or not 0 <= rank <= MAX_ID:
            raise ConfigError(
                f"{name}, line {number}: the token {token!r} or its rank {rank} is repeated or out of range. "
                "Correct the file."
            )
        ranks[token] = rank
        seen.add(rank)
    if not ranks:
        raise ConfigError(f"{name} holds no ranks. Give a tiktoken ranks file.")
    return ranks


def _named(name: str) -> tuple[dict[bytes, int], str, dict[str, int]]:
    import tiktoken

    known = tiktoken.list_encoding_names()
    if name not in known:
        raise ConfigError(f"tiktoken has no encoding {name!r}.{did_you_mean(name, known)} It knows {', '.join(known)}.")
    try:
        encoding = named_encoding(name)
    except (OSError, ValueError) as error:
        # The network's failures are OSErrors, and tiktoken reports a damaged download with a ValueError.
        if not passed_through(error, ["tiktoken"]):
            raise
        raise StorageError(
            f"tiktoken could not download {name} ({type(error).__name__}). "
            "Try again, or set TIKTOKEN_CACHE_DIR to a folder that holds the encoding."
        ) from None
    # These attributes are how tiktoken's README says to extend an encoding.
    return encoding._mergeable_ranks, encoding._pat_str, encoding._special_tokens
