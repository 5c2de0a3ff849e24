"""Choose BOS, EOS and pad from the options and the tokenizer's files. A token that neither names is never guessed."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from shardsmith.config.groups import TokenizerConfig
from shardsmith.core.errors import ConfigError, did_you_mean, some_of
from shardsmith.core.results import SpecialTokens, Token
from shardsmith.tokenizer.backend import Backend

# Names are compared by their letters alone. A name that merely contains "pad", such as <|fim_pad|>, is no padding.
_PAD_NAMES = ("pad", "padding", "padtoken", "finetunerightpadid")
_LOOKS_SPECIAL = re.compile(r"<.*\w.*>|\[.*\w.*\]")
TURN_ENDS = ("imend", "eotid", "eomid", "endofturn", "endofturntoken", "end", "eot", "return", "call")
# Manifests store these codes as the `origin` of a token that the user chose.
_OPTION_ORIGINS = {"bos": "--bos", "eos": "--eos", "pad": "--pad"}


@dataclass
class Declarations:
    """What a tokenizer's files say about its special tokens."""

    by_name: dict[str, dict[str, Any]] = field(default_factory=dict)
    """The configs that have keys such as `eos_token`, by the name of their file."""
    model: dict[str, Any] = field(default_factory=dict)
    """config.json, with keys such as `eos_token_id`."""
    generation: dict[str, Any] = field(default_factory=dict)
    before: list[int] = field(default_factory=list)
    """The ids that the post-processor puts before a text."""
    after: list[int] = field(default_factory=list)
    before_origin: str = "the post-processor"
    """What says that those ids come before a text. A tokenizer without a tokenizer.json has no post-processor."""
    makers: dict[str, str] = field(default_factory=dict)
    """The tokens that the tokenizer's makers use, for the roles that no config fills."""
    adds_bos_by_config: bool = False
    """Whether `add_bos_token` in tokenizer_config.json decides on BOS, in place of a post-processor."""


class UndecidedToken(ConfigError):
    """The options and the tokenizer's files do not give one usable token for a role."""

    def __init__(self, fact: str, fix: str, option: str | None = None) -> None:
        super().__init__(f"{fact} {fix}")
        self.fact, self.fix = fact, fix
        self.option = option
        """The option that named the token, such as "eos". It is None if a file named the token."""


class NoSuchToken(ConfigError):
    """An option names a token that the vocabulary does not have."""

    def __init__(self, message: str, option: str) -> None:
        super().__init__(message)
        self.option = option


def letters(token: str) -> str:
    return re.sub("[^a-z]", "", token.lower())


def turn_ends(backend: Backend, stops: list[int]) -> dict[str, int]:
    """Return the tokens that are named like the end of a chat turn, or on which generation stops."""
    # By their letters, `</call>` and `<call>` are the same, so a name must also be written like a control token.
    named = {text for text in backend.added if letters(text) in TURN_ENDS and re.fullmatch(r"<\|.*\|>|<end_.*>", text)}
    return {text: id for text, id in backend.added.items() if text in named or id in stops}


def resolve(
    backend: Backend, claims: Declarations, config: TokenizerConfig, allowed: Sequence[str] = ()
) -> SpecialTokens:
    eos = _chosen(backend, "eos", config.eos) if config.eos is not None else _eos(backend, claims)
    bos = _bos(backend, claims, config.bos)
    for role, token in ("bos", bos), ("eos", eos):
        if token and _is_ordinary(backend, token) and token.text not in _unmarked(backend, claims, role):
            raise UndecidedToken(
                f"{token.text!r} ({token.origin}) is ordinary text, and cannot be {role.upper()}.",
                f"Give --{role} the spelling of a special token: {_choices(backend, claims, role)}.",
                role if is_chosen_by_user(token) else None,
            )
    for spelling in allowed:
        if spelling not in backend.special:
            raise ConfigError(
                f"--allow-special names {spelling!r}, which is not a special token."
                f"{did_you_mean(spelling, backend.special)} The special tokens are {_candidates(backend)}."
            )
    if config.pad is not None:
        return SpecialTokens(bos, eos, _chosen(backend, "pad", config.pad))
    return SpecialTokens(bos, eos, _pad(backend, claims, bos, eos))


def is_chosen_by_user(token: Token) -> bool:
    return token.origin in _OPTION_ORIGINS.values()


def _is_ordinary(backend: Backend, token: Token) -> bool:
    if token.text in backend.special:
        return False
    # `--bos none` must not start every document with the word "none". But some files do not mark `</s>` as special,
    # so a token is accepted if a file names it or it looks special. A single character is always needed for text.
    return len(token.text) == 1 or (is_chosen_by_user(token) and not _LOOKS_SPECIAL.fullmatch(token.text))


def _candidates(backend: Backend) -> str:
    return some_of(map(repr, sorted(backend.special, key=backend.special.__getitem__)))


def _unmarked(backend: Backend, claims: Declarations, role: str) -> dict[str, str]:
    """Return the added tokens that a file names for this role but that are not marked special, each with that file."""
    origins: dict[str, str] = {}
    for token in stated(backend, claims, role):
        if token.text in backend.added and token.text not in backend.special and len(token.text) > 1:
            origins.setdefault(token.text, token.origin)
    return origins


def _choices(backend: Backend, claims: Declarations, role: str) -> str:
    """List the tokens that could have this role, for a message. Those that a file names come first."""
    named = {}
    for token in stated(backend, claims, role):
        if token.text in backend.special:
            named[token.text] = f"{token.text!r} (named by {token.origin})"
    for text, origin in _unmarked(backend, claims, role).items():
        named[text] = f"{text!r} (named by {origin}, but not marked as special)"
    # Some files mark no token as special, and their control tokens are then among the added ones.
    others = backend.special or {text: id for text, id in backend.added.items() if _LOOKS_SPECIAL.fullmatch(text)}
    unnamed = [repr(text) for text in sorted(others, key=others.__getitem__) if text not in named]
    return some_of([*named.values(), *unnamed])


def listed(tokens: list[Token]) -> str:
    return some_of(f"{token.text!r} ({token.origin})" for token in tokens)


def _chosen(backend: Backend, option: str, text: str) -> Token:
    origin = _OPTION_ORIGINS[option]
    if (id := backend.token_to_id(text.encode(errors="replace").decode())) is None:
        raise NoSuchToken(
            f"The token {text!r} ({origin}) is not in the vocabulary.{did_you_mean(text, backend.special)} "
            f"Name a token by its spelling; the special ones are {_candidates(backend)}.",
            option,
        )
    return Token(text, id, origin)


def spellings(claims: Declarations, role: str) -> dict[str, str]:
    """Return the token that each file declares for this role, by the name of the file."""
    values = {origin: config.get(f"{role}_token") for origin, config in claims.by_name.items()}
    texts = {origin: value.get("content") if isinstance(value, dict) else value for origin, value in values.items()}
    return {origin: text for origin, text in texts.items() if text and isinstance(text, str)}


def from_ids(backend: Backend, ids: Any, origin: str) -> list[Token]:
    numbers = [id for id in (ids if isinstance(ids, list) else [ids]) if isinstance(id, int)]
    return [Token(text, id, origin) for id in numbers if (text := backend.id_to_token(id)) is not None]


def _from_model(backend: Backend, claims: Declarations, role: str) -> list[Token]:
    # Model configs often carry a class's default ids, which mean nothing for this vocabulary.
    tokens = from_ids(backend, claims.model.get(f"{role}_token_id"), "config.json")
    return [token for token in tokens if token.text in backend.special]


def declared(backend: Backend, claims: Declarations, role: str) -> list[Token]:
    return _named(backend, claims, role) or _from_model(backend, claims, role)


def _named(backend: Backend, claims: Declarations, role: str) -> list[Token]:
    texts = spellings(claims, role).items()
    return [Token(text, id, origin) for origin, text in texts if (id := backend.token_to_id(text)) is not None]


def stated(backend: Backend, claims: Declarations, role: str) -> list[Token]:
    """Return every token that any file names for this role, including the tokens that `resolve` ignores."""
    configs = {"config.json": claims.model, "generation_config.json": claims.generation}
    by_id = [from_ids(backend, config.get(f"{role}_token_id"), origin) for origin, config in configs.items()]
    added = {
        "bos": from_ids(backend, claims.before, claims.before_origin),
        "eos": from_ids(backend, claims.after, "the post-processor"),
    }
    return [*dict.fromkeys([*_named(backend, claims, role), *by_id[0], *by_id[1], *added.get(role, [])])]


def _the_one(tokens: list[Token], role: str) -> Token:
    if len({token.id for token in tokens}) > 1:
        raise UndecidedToken(f"The {role} token is ambiguous: {listed(tokens)}.", f"Choose one with --{role.lower()}.")
    return tokens[0]


def _eos(backend: Backend, claims: Declarations) -> Token:
    for origin, text in spellings(claims, "eos").items():
        if backend.token_to_id(text) is None:
            raise UndecidedToken(
                f"{origin} declares the EOS token {text!r}, which is not in the vocabulary.",
                f"Choose one with --eos: {_choices(backend, claims, 'eos')}.",
            )
    tokens = declared(backend, claims, "eos") or from_ids(backend, claims.after, "the post-processor")
    if not tokens:
        raise UndecidedToken(
            "The tokenizer does not say which token ends a document.",
            f"Choose one with --eos: {_choices(backend, claims, 'eos')}.",
        )
    return _the_one(tokens, "EOS")


def _bos(backend: Backend, claims: Declarations, wanted: str | bool | None) -> Token | None:
    if isinstance(wanted, str):
        return _chosen(backend, "bos", wanted)
    if wanted is False:
        return None
    # A BOS that is only declared is not added unless the user asks: GPT-2 and SmolLM declare a BOS and never add it.
    tokens = from_ids(backend, claims.before, claims.before_origin)
    if wanted and not (tokens := tokens or declared(backend, claims, "bos")):
        raise ConfigError(
            f"The tokenizer declares no BOS token. Name one with --bos: {_choices(backend, claims, 'bos')}."
        )
    return _the_one(tokens, "BOS") if tokens else None


def _pad(backend: Backend, claims: Declarations, bos: Token | None, eos: Token) -> Token:
    framing = {token.id for token in (bos, eos, *declared(backend, claims, "bos")) if token}
    named = declared(backend, claims, "pad")
    meant = [
        Token(text, id, "a special token meant for padding")
        for text, id in backend.special.items()
        if letters(text) in _PAD_NAMES
    ]
    usable = [token for token in named + meant if token.id not in framing]
    fallback = next((token.origin for token in named if token.id == eos.id), "EOS, for want of a padding token")
    pad = usable[0] if usable else Token(eos.text, eos.id, fallback)
    if named and named[0].id != pad.id:
        return Token(pad.text, pad.id, f"{pad.origin}, in place of {named[0].text!r}, which is BOS or EOS")
    return pad
