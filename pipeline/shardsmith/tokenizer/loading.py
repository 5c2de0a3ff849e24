"""Load a tokenizer by its name, choose its special tokens, and return an `Encoder`."""

import codecs
import json
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from shardsmith.config.groups import DocumentConfig
from shardsmith.config.options import TiktokenSettings
from shardsmith.core.errors import ConfigError
from shardsmith.core.redaction import redact_url
from shardsmith.core.results import SpecialTokens
from shardsmith.core.tokenizer_files import MODEL_FILE, SENTENCEPIECE_FILE, SETTINGS_FILE, TEMPLATE_FILES
from shardsmith.tokenizer import special
from shardsmith.tokenizer.backend import MAX_ID, Backend, Files
from shardsmith.tokenizer.encoder import Encoder, Spec
from shardsmith.tokenizer.failures import LibraryError
from shardsmith.tokenizer.files import conversion, fetching, ranks
from shardsmith.tokenizer.files.added_tokens import AddedToken, read_added
from shardsmith.tokenizer.files.recognition import ADDED_FILE, LOCATION, MERGES_FILE, TEKKEN_FILE, VOCAB_FILE, is_ranks
from shardsmith.tokenizer.files.tokenizer_json import make_repeatable, with_template
from shardsmith.tokenizer.kernels import library
from shardsmith.tokenizer.tokenizers_backend import TokenizersBackend

_CONFIG_FILES = ("tokenizer_config.json", "special_tokens_map.json")


@dataclass(frozen=True)
class OpenedTokenizer:
    """A tokenizer whose special tokens are not yet decided."""

    name: str
    backend: Backend
    claims: special.Declarations
    found: Files
    """The files as they were fetched."""
    files: Files
    """The files as the backend uses them."""
    notes: list[str]


def load(config: DocumentConfig, found: Files | None = None) -> Encoder:
    opened = open_tokenizer(config.tokenizer, config.allow_special, found)
    return encoder_for(
        opened, special.resolve(opened.backend, opened.claims, config, config.allow_special), config.allow_special
    )


def open_tokenizer(
    given: str | TiktokenSettings, allowed: list[str], found: Files | None = None, *, for_bulk: bool = True
) -> OpenedTokenizer:
    """Fetch and parse a tokenizer. A caller that has already read its files passes them as `found`.

    Converting a tiktoken encoding takes a second or two, so it is done only `for_bulk`. The ids are the same.
    """
    if isinstance(given, str) and given.startswith("tiktoken:") and found is None:
        given = TiktokenSettings(base=given.removeprefix("tiktoken:"))
    name = redact_url(given if isinstance(given, str) else f"tiktoken:{given.get('base') or given.get('ranks')}")
    if found is None:
        found = fetching.fetch(given) if isinstance(given, str) else {}
    claims = special.Declarations(
        by_name={file: fetching.parse_config(found.get(file), f"{file} of {name}") for file in _CONFIG_FILES},
        model=fetching.parse_config(found.get("config.json"), f"config.json of {name}"),
        generation=fetching.parse_config(found.get("generation_config.json"), f"generation_config.json of {name}"),
    )
    notes: list[str] = []
    try:
        if not isinstance(given, str) or SETTINGS_FILE in found:
            definition = ranks.Definition.from_files(found) if isinstance(given, str) else ranks.define(given)
            backend, files = _tiktoken(definition, allowed, claims, notes, for_bulk)
        elif TEKKEN_FILE in found or (SENTENCEPIECE_FILE not in found and is_ranks(found.get(MODEL_FILE, b""))):
            backend, files = _tiktoken(_model_ranks(name, found, claims), allowed, claims, notes, for_bulk)
        elif SENTENCEPIECE_FILE in found or MODEL_FILE in found:
            backend, files = _sentencepiece(name, found, allowed, claims, for_bulk)
        elif "tokenizer.json" in found:
            backend, files = _tokenizers(found["tokenizer.json"], allowed, claims, notes)
        elif VOCAB_FILE in found:
            backend, files = _vocab_and_merges(name, found, allowed, claims, notes)
        else:
            raise LibraryError("there is no tokenizer.json")
    except LibraryError as error:
        raise ConfigError(
            f"Cannot load the tokenizer {name}: {error}. It must be a complete tokenizer.json whose parts "
            f"tokenizers {library.VERSION} supports, or a tiktoken encoding with a valid pattern."
        ) from None
    if backend.size - 1 > MAX_ID:
        raise ConfigError(f"The tokenizer's highest id is {backend.size - 1:,}. Ids up to {MAX_ID:,} are supported.")
    return OpenedTokenizer(name, backend, claims, found, files, notes)


def encoder_for(opened: OpenedTokenizer, tokens: SpecialTokens, allowed: list[str]) -> Encoder:
    backend, claims = opened.backend, opened.claims
    copied = (*TEMPLATE_FILES.values(), "generation_config.json")
    files = opened.files | {file: opened.found[file] for file in copied if file in opened.found}
    opening = [tokens.bos] if tokens.bos else []
    stated = [] if SETTINGS_FILE in files or SENTENCEPIECE_FILE in files else claims.before
    if "tokenizer.json" in files and stated != [token.id for token in opening]:
        # The stored tokenizer must add the same BOS as the shards have, or prompts would differ from training text.
        closing = special.from_ids(backend, claims.after, "")
        files["tokenizer.json"] = with_template(files["tokenizer.json"], opening, closing)
    files["tokenizer_config.json"] = _frozen_config(claims, tokens, files)
    declared = special.from_ids(backend, claims.before, "") or special.declared(backend, claims, "bos")
    stops = [token.id for token in special.from_ids(backend, claims.generation.get("eos_token_id"), "")]
    spec = Spec(opened.name, files, tokens, allowed, opened.notes, declared[0].id if declared else None, stops)
    return Encoder(spec, backend)


def _tokenizers(
    data: bytes, allowed: list[str], claims: special.Declarations, notes: list[str]
) -> tuple[Backend, Files]:
    data = make_repeatable(data.removeprefix(codecs.BOM_UTF8))
    backend = TokenizersBackend(data, allowed, needs_vocabulary=True)
    claims.before, claims.after = backend.added_around()
    claims.by_name["tokenizer.json"] = backend.roles()
    notes += renumberings(backend)
    if library.IS_OLD:
        notes.append(_slower("encoding is several times slower"))
    return backend, {"tokenizer.json": data}


def renumberings(backend: Backend) -> list[str]:
    """Return a note on each of the first three added tokens that do not get the id that their file declares."""
    ids = backend.renumbered() if isinstance(backend, TokenizersBackend) else {}
    return [
        f"tokenizer.json lists {token!r} as id {declared}, but the library gives it id {actual}, which is used."
        for token, (declared, actual) in list(ids.items())[:3]
    ]


def _config_of(claims: special.Declarations) -> dict[str, Any]:
    return claims.by_name["special_tokens_map.json"] | claims.by_name["tokenizer_config.json"]


def _added_tokens(name: str, found: Files, claims: special.Declarations) -> list[AddedToken]:
    return read_added(_config_of(claims), fetching.parse_config(found.get(ADDED_FILE), f"{ADDED_FILE} of {name}"))


def _declare(claims: special.Declarations, origin: str, roles: dict[str, str]) -> None:
    """Add the special tokens that a tokenizer's makers use, for the roles that no config beside it fills."""
    config = _config_of(claims)
    claims.makers = {role: text for role, text in roles.items() if not config.get(role)}
    claims.by_name[origin] = claims.makers


def _declare_bos(claims: special.Declarations, roles: dict[str, str], token_to_id: Callable[[str], int | None]) -> None:
    """Makers who have a BOS put it before every document. A config may say otherwise, or name another token."""
    claims.adds_bos_by_config = True
    if not _config_of(claims).get("add_bos_token", "bos_token" in roles):
        return
    for origin, text in special.spellings(claims, "bos").items():
        if (id := token_to_id(text)) is None:
            raise ConfigError(f"{origin} declares the BOS token {text!r}, which is not in the vocabulary. Correct it.")
        claims.before, claims.before_origin = [id], origin
        return


def _vocab_and_merges(
    name: str, found: Files, allowed: list[str], claims: special.Declarations, notes: list[str]
) -> tuple[Backend, Files]:
    from shardsmith.tokenizer.files import vocab_merges

    config = {"model_type": claims.model.get("model_type")} | _config_of(claims)
    data, roles = vocab_merges.convert(
        found[VOCAB_FILE], found[MERGES_FILE], name, config, _added_tokens(name, found, claims)
    )
    _declare(claims, VOCAB_FILE, roles)
    return _tokenizers(data, allowed, claims, notes)


def _sentencepiece(
    name: str, found: Files, allowed: list[str], claims: special.Declarations, for_bulk: bool
) -> tuple[Backend, Files]:
    from shardsmith.tokenizer.files import sentencepiece_model
    from shardsmith.tokenizer.sentencepiece_backend import SentencePieceBackend

    files = {MODEL_FILE: found.get(MODEL_FILE, b"")}
    try:
        if SENTENCEPIECE_FILE in found:
            files[SENTENCEPIECE_FILE] = found[SENTENCEPIECE_FILE]
        else:
            config = {"model_type": claims.model.get("model_type")} | _config_of(claims)
            added = _added_tokens(name, found, claims)
            files[SENTENCEPIECE_FILE] = sentencepiece_model.settle(files[MODEL_FILE], config, added)
        backend = SentencePieceBackend(files, allowed)
    except LibraryError as error:
        raise ConfigError(
            f"Cannot load the tokenizer {name}: it is neither a whole SentencePiece model nor a tiktoken ranks file "
            f"({error}). Download it again, or give the model's tokenizer.json."
        ) from None
    _declare(claims, MODEL_FILE, backend.roles)
    _declare_bos(claims, backend.roles, backend.token_to_id)
    if for_bulk and backend.converted:
        return backend, files | {"tokenizer.json": backend.converted}
    return backend, files


def _model_ranks(name: str, found: Files, claims: special.Declarations) -> ranks.Definition:
    from shardsmith.tokenizer.files import model_ranks

    added = _added_tokens(name, found, claims)
    if TEKKEN_FILE in found:
        definition = model_ranks.read_tekken(found[TEKKEN_FILE].removeprefix(codecs.BOM_UTF8), name, added)
    else:
        definition = model_ranks.read_llama(found[MODEL_FILE], found[LOCATION].decode(), added)
    _declare(claims, TEKKEN_FILE if TEKKEN_FILE in found else MODEL_FILE, definition.roles)
    return definition


def _tiktoken(
    definition: ranks.Definition, allowed: list[str], claims: special.Declarations, notes: list[str], for_bulk: bool
) -> tuple[Backend, Files]:
    from shardsmith.tokenizer.tiktoken_backend import TiktokenBackend

    definition = replace(definition, convert=definition.convert and for_bulk)
    if definition.roles:
        _declare_bos(claims, definition.roles, definition.special.get)
    elif not claims.by_name["tokenizer_config.json"]:
        ends = [token for token in definition.special if special.letters(token) == "endoftext"]
        claims.by_name |= {f"tiktoken's end-of-text token {token}": {"eos_token": token} for token in ends}
    elif bos := special.spellings(claims, "bos").get("tokenizer_config.json"):
        # A frozen encoding names a BOS only if its run added one.
        if bos not in definition.special:
            raise LibraryError(f"its BOS token {bos!r} is not one of its special tokens")
        claims.before = [definition.special[bos]]
    files = definition.to_files()
    if converted := conversion.convert(definition):
        with_converted = files | {"tokenizer.json": converted}
        backend = TiktokenBackend(definition, with_converted, allowed)
        if backend.agrees_on(conversion.probes(definition)):
            if library.IS_OLD:
                notes.append(_slower("tiktoken itself encodes new words, which is slower"))
            return backend, with_converted
    if definition.convert:
        notes.append("No fast form of this encoding could be proven, so tiktoken itself encodes, which is slower.")
    return TiktokenBackend(definition, files, allowed), files


def _slower(loss: str) -> str:
    return (
        f"tokenizers {library.VERSION} is installed, perhaps for transformers, so {loss} than with tokenizers 1.x. "
        "For full speed, give shardsmith an environment of its own."
    )


def _frozen_config(claims: special.Declarations, tokens: SpecialTokens, files: Files) -> bytes:
    """Write a tokenizer_config.json with which a trainer sees the special tokens that the shards hold."""
    config = _config_of(claims) | claims.makers
    # tokenizer.json alone must decide: a model's own class, its code or a flag may rebuild the tokenizer.
    for key in "auto_map", "add_bos_token":
        config.pop(key, None)
    config["tokenizer_class"] = "PreTrainedTokenizerFast"
    if claims.adds_bos_by_config:
        config["add_bos_token"] = tokens.bos is not None
    if SENTENCEPIECE_FILE in files and "tokenizer.json" not in files:
        # This class calls sentencepiece itself. Without `legacy`, it would put no space before a text.
        config |= {"tokenizer_class": "SentencePieceBackend", "legacy": True}
        config["special_tokens_pattern"] = "bos" if tokens.bos else "none"
    roles = {"bos_token": tokens.bos, "eos_token": tokens.eos, "pad_token": tokens.pad}
    config |= {role: token.text for role, token in roles.items() if token}
    return json.dumps(config, indent=2, sort_keys=True).encode()
