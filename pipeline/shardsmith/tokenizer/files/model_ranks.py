"""Read the tiktoken encodings that models are published with: Meta's `tokenizer.model` and Mistral's `tekken.json`.

A ranks file holds neither its split pattern nor its special tokens. Meta keeps those in code, so its files are
recognized by their digests. A file with any other ranks is refused, because a guessed pattern would give wrong ids.
"""

import json
from collections.abc import Callable
from typing import Annotated, NamedTuple

import msgspec

from shardsmith.core.digests import digest
from shardsmith.core.errors import ConfigError
from shardsmith.tokenizer.backend import MAX_ID
from shardsmith.tokenizer.files import patterns
from shardsmith.tokenizer.files.added_tokens import AddedToken
from shardsmith.tokenizer.files.ranks import Definition, parse_ranks, with_special

_Id = Annotated[int, msgspec.Meta(ge=0, le=MAX_ID)]


def _reserved(kind: str, start: int, stop: int) -> list[str]:
    return [f"{kind}reserved_special_token_{number}" for number in range(start, stop)]


def _llama3_names() -> list[str]:
    return [
        *("begin_of_text", "end_of_text", *_reserved("", 0, 2), "finetune_right_pad_id", "step_id"),
        *("start_header_id", "end_header_id", "eom_id", "eot_id", "python_tag", "image", *_reserved("", 2, 246)),
    ]


def _llama4_names() -> list[str]:
    return [
        *("begin_of_text", "end_of_text", "fim_prefix", "fim_middle", "fim_suffix"),
        *("header_start", "header_end", "eom", "eot", "step", *_reserved("text_post_train_", 0, 6)),
        *("python_start", "python_end", "finetune_right_pad", *_reserved("text_post_train_", 8, 69)),
        *("image_start", "image_end", *_reserved("vision_", 0, 2), "tile_x_separator", "tile_y_separator"),
        *(*_reserved("vision_", 2, 6), "image", *_reserved("vision_", 6, 7), "patch", *_reserved("vision_", 7, 1048)),
        *(*_reserved("reasoning_", 0, 8), "reasoning_thinking_start", "reasoning_thinking_end", *_reserved("", 0, 904)),
    ]


class _Llama(NamedTuple):
    pattern: str
    list_names: Callable[[], list[str]]
    """Returns the special tokens without their `<|` and `|>`. They take the ids after the last rank."""
    pad: str


# The facts are those of llama-models 0.3.0. Each key is the digest of a ranks file as Meta publishes it.
_LLAMAS = {
    "22e6ee98364f2a1fe7339703bb9e9d7b": _Llama(patterns.LLAMA3, _llama3_names, "<|finetune_right_pad_id|>"),
    "fd1ec8f19c117ba2d2fc82dae9636e64": _Llama(patterns.O200K, _llama4_names, "<|finetune_right_pad|>"),
}


def read_llama(data: bytes, location: str, added: list[AddedToken]) -> Definition:
    ranks = parse_ranks(data, location)
    # An editor or Git may have changed the line endings.
    lines = [line.strip() for line in data.decode("utf-8-sig").splitlines()]
    llama = _LLAMAS.get(digest("".join(f"{line}\n" for line in lines if line).encode()))
    if llama is None:
        raise ConfigError(
            f"{location} is a tiktoken ranks file, but not that of Llama 3 or Llama 4. Such a file does not say how "
            "text is split, or which special tokens there are. Take both from the code of its model, and put them "
            "in a file for --config, in place of --tokenizer:\n"
            "  tokenizer:\n"
            f"    ranks: {json.dumps(location, ensure_ascii=False)}\n"
            "    pattern: |-\n"
            "      THE SPLIT PATTERN (pat_str)\n"
            f'    special_tokens: {{"<|endoftext|>": {max(ranks.values()) + 1}}}\n'
            '  eos: "<|endoftext|>"'
        )
    special = {len(ranks) + number: f"<|{name}|>" for number, name in enumerate(llama.list_names())}
    roles = {"bos_token": "<|begin_of_text|>", "eos_token": "<|end_of_text|>", "pad_token": llama.pad}
    return _define(ranks, llama.pattern, special, roles, added)


class _TekkenConfig(msgspec.Struct):
    pattern: str
    default_vocab_size: _Id
    default_num_special_tokens: _Id
    version: str


class _TekkenToken(msgspec.Struct, gc=False):
    rank: int
    token_bytes: bytes


class _TekkenSpecial(msgspec.Struct):
    rank: int
    token_str: str


class _Tekken(msgspec.Struct):
    config: _TekkenConfig
    vocab: list[_TekkenToken]
    special_tokens: list[_TekkenSpecial] | None = None


# Files of these versions need not list their special tokens. mistral-common 1.13 then gives them the ones below.
_EARLY_VERSIONS = ("v1", "v2", "v3", "v7")
_EARLY_SPECIAL = (
    *("<unk>", "<s>", "</s>", "[INST]", "[/INST]", "[AVAILABLE_TOOLS]", "[/AVAILABLE_TOOLS]", "[TOOL_RESULTS]"),
    *("[/TOOL_RESULTS]", "[TOOL_CALLS]", "[IMG]", "<pad>", "[IMG_BREAK]", "[IMG_END]", "[PREFIX]", "[MIDDLE]"),
    *("[SUFFIX]", "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]", "[TOOL_CONTENT]"),
)


def read_tekken(data: bytes, location: str, added: list[AddedToken]) -> Definition:
    """The special tokens take the first ids, so every rank is shifted. Ranks past the vocabulary's size are unused."""

    def refuse(cause: str) -> ConfigError:
        return ConfigError(f"{location} is not a valid tekken.json: {cause}. Download it again.")

    try:
        tekken = msgspec.json.decode(data, type=_Tekken)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise refuse(str(error)) from None
    config, shift = tekken.config, tekken.config.default_num_special_tokens
    if tekken.special_tokens is not None:
        named = {token.rank: token.token_str for token in tekken.special_tokens}
    elif config.version in _EARLY_VERSIONS:
        named = dict(enumerate(_EARLY_SPECIAL))
    else:
        raise refuse(f"a file of version {config.version} must list its special tokens")
    if not all(0 <= id < shift for id in named):
        raise refuse(f"its special tokens do not fit in the first {shift:,} ids")
    count = config.default_vocab_size - shift
    ranks = {token.token_bytes: token.rank + shift for token in tekken.vocab[:count]}
    if count <= 0 or list(ranks.values()) != list(range(shift, shift + count)):
        raise refuse(f"its vocabulary does not start with {count:,} different tokens in the order of their ranks")
    special = {id: named.get(id, f"<SPECIAL_{id}>") for id in range(shift)}
    roles = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>"}
    return _define(ranks, config.pattern, special, roles, added)


def _define(
    ranks: dict[bytes, int], pattern: str, special: dict[int, str], roles: dict[str, str], added: list[AddedToken]
) -> Definition:
    """Releases of a model name its reserved ids differently, so the names in a config beside the file come first."""
    for token in added:
        if not token.special and token.id not in special:
            raise ConfigError(
                f"The config adds the ordinary token {token.content!r}, which a tiktoken encoding cannot match. "
                "Give the model's tokenizer.json."
            )
    renamed = {token.id: token.content for token in added}
    taken = set(renamed.values())
    names = {id: f"<|unnamed_{id}|>" if text in taken else text for id, text in special.items()} | renamed
    ids = with_special(ranks, {}, ((text, id) for id, text in names.items()))
    return Definition(ranks, pattern, ids, True, {role: text for role, text in roles.items() if text in ids})
