"""From the settings to a ready encoder, with every check that can be made before any work."""

import codecs
import json
from pathlib import Path

import numpy as np

from shardsmith.config import Settings, TiktokenSettings
from shardsmith.errors import ConfigError, redact
from shardsmith.result import SpecialTokens
from shardsmith.storage import Location
from shardsmith.tokenizer import conversion, ranks, sources, special
from shardsmith.tokenizer.backend import MAX_ID, Backend, Files
from shardsmith.tokenizer.encoder import Encoder, LibraryError, Spec, library_errors
from shardsmith.tokenizer.tokenizers_backend import TokenizersBackend, make_repeatable, with_template

_CONFIG_FILES = ("tokenizer_config.json", "special_tokens_map.json")


def load(settings: Settings) -> Encoder:
    given = settings["tokenizer"]
    if isinstance(given, str) and given.startswith("tiktoken:"):
        given = TiktokenSettings(base=given.removeprefix("tiktoken:"))
    name = redact(given if isinstance(given, str) else f"tiktoken:{given.get('base') or given.get('ranks')}")
    found = sources.fetch(given) if isinstance(given, str) else {}
    claims = special.Claims(
        by_name={file: sources.parse_config(found.get(file), f"{file} of {name}") for file in _CONFIG_FILES},
        model=sources.parse_config(found.get("config.json"), f"config.json of {name}"),
    )
    notes: list[str] = []
    allowed = settings["allow_special"]
    try:
        with library_errors():
            if not isinstance(given, str):
                backend, files = _tiktoken(ranks.define(given), allowed, claims, notes)
            elif ranks.SETTINGS_FILE in found:
                backend, files = _tiktoken(ranks.Definition.from_files(found), allowed, claims, notes)
            else:
                backend, files = _tokenizers(found["tokenizer.json"], allowed, claims, notes)
    except LibraryError as error:
        raise ConfigError(
            f"Cannot load the tokenizer {name}: {error}. It must be a complete tokenizer.json whose parts "
            "tokenizers 1.x supports, or a tiktoken encoding with a valid pattern."
        ) from None
    _check_size(backend.size, settings)
    tokens = special.resolve(backend, claims, settings)
    files |= {file: found[file] for file in ["chat_template.jinja"] if file in found}
    opening = [tokens.bos] if tokens.bos else []
    stated = [] if ranks.SETTINGS_FILE in files else claims.before
    if "tokenizer.json" in files and stated != [token.id for token in opening]:
        # Or a model would meet a BOS in use that it never met in training, or miss one that it always did.
        closing = special.from_ids(backend, claims.after, "")
        files["tokenizer.json"] = with_template(files["tokenizer.json"], opening, closing)
    files["tokenizer_config.json"] = _frozen_config(claims, tokens)
    return Encoder(Spec(name, files, tokens, allowed, notes), backend)


def _tokenizers(data: bytes, allowed: list[str], claims: special.Claims, notes: list[str]) -> tuple[Backend, Files]:
    data = make_repeatable(data.removeprefix(codecs.BOM_UTF8))
    backend = TokenizersBackend(data, allowed)
    claims.before, claims.after = backend.added_around()
    claims.by_name["tokenizer.json"] = backend.roles()
    notes += [
        f"tokenizer.json lists {token!r} as id {declared}, but the library gives it id {actual}, which is used."
        for token, (declared, actual) in list(backend.renumbered().items())[:3]
    ]
    return backend, {"tokenizer.json": data}


def _tiktoken(
    definition: ranks.Definition, allowed: list[str], claims: special.Claims, notes: list[str]
) -> tuple[Backend, Files]:
    from shardsmith.tokenizer.tiktoken_backend import TiktokenBackend

    if not claims.by_name["tokenizer_config.json"]:
        ends = [token for token in definition.special if special.letters(token) == "endoftext"]
        claims.by_name |= {f"tiktoken's end-of-text token {token}": {"eos_token": token} for token in ends}
    elif bos := claims.by_name["tokenizer_config.json"].get("bos_token"):
        # A frozen encoding names a BOS only if its run added one.
        claims.before = [definition.special[bos]]
    files = definition.to_files()
    if converted := conversion.convert(definition):
        with_converted = files | {"tokenizer.json": converted}
        backend = TiktokenBackend(definition, with_converted, allowed)
        if backend.agrees_on(conversion.probes(definition)):
            return backend, with_converted
    if definition.convert:
        notes.append("No fast form of this encoding could be proven, so tiktoken itself encodes, which is slower.")
    return TiktokenBackend(definition, files, allowed), files


def _check_size(size: int, settings: Settings) -> None:
    highest = size - 1
    if highest > MAX_ID:
        raise ConfigError(f"The tokenizer's highest id is {highest:,}. Ids up to {MAX_ID:,} are supported.")
    if highest > np.iinfo(settings["dtype"]).max:
        raise ConfigError(
            f"The tokenizer's highest id, {highest:,}, does not fit in {settings['dtype']}. Use --dtype int32."
        )
    if path := settings["model_config"]:
        location = Location.of(f"{path}/config.json" if Path(path).is_dir() else path)
        if (data := location.read()) is None:
            raise ConfigError(f"The model config {location} does not exist. Check the path.")
        config = sources.parse_config(data, str(location))
        rows = config.get("padded_vocab_size") or config.get("vocab_size")
        if not isinstance(rows, int):
            raise ConfigError(f"{location} has no vocab_size. Give the model's config.json.")
        if highest >= rows:
            raise ConfigError(
                f"The tokenizer's highest id is {highest:,}, but the embedding in {location} has only {rows:,} "
                f"rows. Use the model's own tokenizer, or resize the embedding to at least {size:,} rows."
            )


def _frozen_config(claims: special.Claims, tokens: SpecialTokens) -> bytes:
    """A tokenizer_config.json with which a trainer sees the special tokens that the shards hold."""
    config = claims.by_name["special_tokens_map.json"] | claims.by_name["tokenizer_config.json"]
    # tokenizer.json alone must decide: a model's own class, its code or a flag may rebuild the tokenizer.
    for key in "auto_map", "add_bos_token":
        config.pop(key, None)
    config["tokenizer_class"] = "PreTrainedTokenizerFast"
    roles = {"bos_token": tokens.bos, "eos_token": tokens.eos, "pad_token": tokens.pad}
    config |= {role: token.text for role, token in roles.items() if token}
    return json.dumps(config, indent=2, sort_keys=True).encode()
