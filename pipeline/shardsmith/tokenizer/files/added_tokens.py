"""Read the added tokens that a model's config files declare, for a tokenizer that has no `tokenizer.json`."""

from typing import Any

import msgspec

from shardsmith.core.errors import ConfigError
from shardsmith.tokenizer.backend import MAX_ID

_ROLES = ("bos_token", "eos_token", "pad_token", "unk_token", "sep_token", "cls_token", "mask_token")
_LISTS = ("additional_special_tokens", "extra_special_tokens")


class AddedToken(msgspec.Struct, frozen=True):
    """A token that is matched before the text is split, as `tokenizer.json` lists it."""

    id: int
    content: str
    special: bool = False
    lstrip: bool = False
    rstrip: bool = False
    single_word: bool = False
    normalized: bool = False


def named_special(config: dict[str, Any]) -> set[str]:
    """Return the tokens that a config calls special, by giving them a role or by listing them."""
    values = [config.get(role) for role in _ROLES]
    values += [value for key in _LISTS if isinstance(config.get(key), list) for value in config[key]]
    texts = (value.get("content") if isinstance(value, dict) else value for value in values)
    return {text for text in texts if isinstance(text, str)}


def read_added(config: dict[str, Any], ids: dict[str, Any]) -> list[AddedToken]:
    """Return the added tokens in the order of their ids.

    `config` is tokenizer_config.json over special_tokens_map.json. `ids` is added_tokens.json, which older models have.
    """
    try:
        described = msgspec.convert(config.get("added_tokens_decoder") or {}, dict[int, dict[str, Any]], str_keys=True)
        entries = {id: {"content": text} for text, id in msgspec.convert(ids, dict[str, int]).items()} | described
        tokens = msgspec.convert([entries[id] | {"id": id} for id in sorted(entries)], list[AddedToken])
    except msgspec.ValidationError as error:
        raise ConfigError(
            f"The added tokens in tokenizer_config.json or added_tokens.json are not valid: {error}. Correct the file."
        ) from None
    for token in tokens:
        if not token.content or not 0 <= token.id <= MAX_ID:
            raise ConfigError(
                f"The added token {token.content!r} with id {token.id} is empty or out of range. "
                "Correct tokenizer_config.json or added_tokens.json."
            )
    special = named_special(config)
    return [msgspec.structs.replace(token, special=token.special or token.content in special) for token in tokens]


def check_added(added: list[AddedToken], vocabulary: dict[str, int], file: str) -> None:
    """Refuse added tokens that contradict the vocabulary of `file`, or each other."""
    ids, texts = dict(vocabulary), {id: text for text, id in vocabulary.items()}
    for token in added:
        if (text := texts.setdefault(token.id, token.content)) != token.content:
            fact = f"id {token.id} is already {text!r}"
        elif (id := ids.setdefault(token.content, token.id)) != token.id:
            fact = f"that token already has id {id}"
        else:
            continue
        raise ConfigError(
            f"The config beside {file} gives {token.content!r} the id {token.id}, but {fact}. The model therefore "
            f"uses other ids than {file} does. Give the model's tokenizer.json. To use the ids of {file} regardless, "
            "copy it to a folder without the config."
        )
