"""Build the `tokenizer.json` that transformers builds from a byte-level `vocab.json` and `merges.txt`.

The two files do not say how text is split. A config beside them may name the family. Without one, the rule is GPT-2's,
as in Megatron, unless the merges show that they were not learned with that rule.
"""

import codecs
import re
from typing import Annotated, Any, Literal

import msgspec

from shardsmith.core.errors import ConfigError
from shardsmith.core.results import Token
from shardsmith.tokenizer.backend import MAX_ID
from shardsmith.tokenizer.files import patterns
from shardsmith.tokenizer.files.added_tokens import AddedToken, check_added, named_special
from shardsmith.tokenizer.files.tokenizer_json import with_template

_Family = Literal["GPT-2", "RoBERTa", "Qwen 2"]
_CLASSES: dict[str, _Family] = {
    **dict.fromkeys(("GPT2", "CodeGen"), "GPT-2"),
    **dict.fromkeys(("Roberta", "Bart", "Longformer", "LED"), "RoBERTa"),
    "Qwen2": "Qwen 2",
}
_MODEL_TYPES: dict[str, _Family] = {
    **dict.fromkeys(("gpt2", "gpt_neo", "gptj", "gpt_bigcode", "opt", "codegen"), "GPT-2"),
    **dict.fromkeys(("roberta", "bart", "longformer", "led"), "RoBERTa"),
    **dict.fromkeys(("qwen2", "qwen2_moe", "qwen3", "qwen3_moe"), "Qwen 2"),
}
# GPT-2's own tokenizer.json writes these defaults down. With them, its outputs and ours have the same recipe.
_MODEL_SETTINGS: dict[str, Any] = {
    "type": "BPE",
    "dropout": None,
    "unk_token": None,
    "continuing_subword_prefix": "",
    "end_of_word_suffix": "",
    "fuse_unk": False,
}
_END_OF_TEXT = "<|endoftext|>"
_ROBERTA_ROLES = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>"}
_CONTROL = re.compile(r"<\|.+\|>|</?\w+>")
# GPT-2's rule never joins a sign to a letter after it, but for an apostrophe, or to a line break, which is `Ċ`.
_CROSSES_SPLIT = re.compile(r"[!-&(-/:-@\[-`{-~][A-Za-zĊ]")
# A few tokens or merges may have been added later. With GPT-4's rule, more than a tenth of all merges cross.
_MOST_ODD_SHARE = 0.002
_REMEDY = "Give the model's tokenizer.json, which transformers' AutoTokenizer writes with save_pretrained."


def convert(
    vocab_data: bytes, merges_data: bytes, name: str, config: dict[str, Any], added: list[AddedToken]
) -> tuple[bytes, dict[str, str]]:
    """Return the `tokenizer.json`, and the special tokens that the family's makers use, such as `eos_token`."""
    vocab = _parse_vocab(vocab_data, name)
    merges = _parse_merges(merges_data, vocab, name)
    made = {left + right for left, right in merges}
    family = _find_family(config, vocab, name)
    if family != "Qwen 2" and sum(map(bool, map(_CROSSES_SPLIT.search, made))) > _MOST_ODD_SHARE * len(made):
        raise ConfigError(
            f"The merges of {name} join signs to letters or line breaks, so they were not made with GPT-2's split "
            f"rule, and the files do not say which rule they need. {_REMEDY}"
        )
    check_added(added, vocab, "vocab.json")
    unmade = [text for text in vocab if len(text) > 1 and text not in made]
    _refuse_lost_merges(unmade, vocab, name)
    listed, special = {token.content for token in added}, named_special(config)
    # No text gives a token that no merge makes, so marking such a token as special changes no id.
    controls = [text for text in unmade if text not in listed and (text in special or _CONTROL.fullmatch(text))]
    added = [*added, *(AddedToken(vocab[text], text, special=True, normalized=True) for text in controls)]
    ids = vocab | {token.content: token.id for token in added}

    byte_level = {"type": "ByteLevel", "add_prefix_space": bool(config.get("add_prefix_space")), "trim_offsets": True}
    model = _MODEL_SETTINGS | {"vocab": vocab, "merges": merges}
    spec = {
        "version": "1.0",
        "added_tokens": sorted(added, key=lambda token: token.id),
        "pre_tokenizer": byte_level,
        "decoder": byte_level | {"add_prefix_space": True},
        "model": model,
    }
    if family == "Qwen 2":
        steps = [patterns.split_by(patterns.QWEN2), byte_level | {"use_regex": False}]
        spec |= {"normalizer": {"type": "NFC"}, "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps}}
    roles = {role: text for role, text in _roles_of(family, ids).items() if text in ids}
    is_framed = family == "RoBERTa"
    before = _token(config, roles, "bos_token", ids) if is_framed or config.get("add_bos_token") else []
    after = _token(config, roles, "eos_token", ids) if is_framed else []
    return with_template(msgspec.json.encode(spec), before, after), roles


def _parse_vocab(data: bytes, name: str) -> dict[str, int]:
    kind = dict[str, Annotated[int, msgspec.Meta(ge=0, le=MAX_ID)]]
    try:
        vocab: dict[str, int] = msgspec.json.decode(data.removeprefix(codecs.BOM_UTF8), type=kind)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise ConfigError(
            f"The vocab.json of {name} is not a JSON object of tokens and their ids in UTF-8: {error}. "
            "Download it again."
        ) from None
    if len(set(vocab.values())) < len(vocab):
        raise ConfigError(f"The vocab.json of {name} gives two tokens the same id. Correct the file.")
    if "Ġ" not in vocab or any(text.endswith("</w>") for text in vocab):
        raise ConfigError(f"The vocab.json of {name} is not a byte-level vocabulary like GPT-2's. {_REMEDY}")
    return vocab


def _parse_merges(data: bytes, vocab: dict[str, int], name: str) -> list[list[str]]:
    merges = []
    for number, line in enumerate(data.decode("utf-8-sig", "replace").splitlines(), 1):
        if not (pair := line.split()) or (number == 1 and line.startswith("#version")):
            continue
        if len(pair) != 2 or pair[0] not in vocab or pair[1] not in vocab or pair[0] + pair[1] not in vocab:
            raise ConfigError(
                f"The merges.txt of {name}, line {number}: {line[:60]!r} is not two tokens of vocab.json that join "
                "into a third. Check that the two files belong together, and that both are in UTF-8."
            )
        merges.append(pair)
    return merges


def _refuse_lost_merges(unmade: list[str], vocab: dict[str, int], name: str) -> None:
    """A merges.txt that was cut short still loads, but gives other ids. It leaves words that no merge makes."""
    words = [text for text in unmade if re.fullmatch("Ġ[A-Za-z]+", text)]
    if len(words) > _MOST_ODD_SHARE * len(vocab):
        raise ConfigError(
            f"The merges.txt of {name} has no merge for {len(words):,} words of vocab.json, such as {words[0]!r}. "
            "It may have been cut short. Download it again."
        )


def _find_family(config: dict[str, Any], vocab: dict[str, int], name: str) -> _Family:
    if stated := config.get("tokenizer_class"):
        family = _CLASSES.get(re.sub("Tokenizer(Fast)?$", "", str(stated)))
    elif stated := config.get("model_type"):
        family = _MODEL_TYPES.get(str(stated))
    else:
        is_roberta = _END_OF_TEXT not in vocab and all(text in vocab for text in (*_ROBERTA_ROLES.values(), "<mask>"))
        family = "RoBERTa" if is_roberta else "GPT-2"
    if family is None:
        raise ConfigError(f"The config of {name} names {stated!r}, whose split rule is not known here. {_REMEDY}")
    return family


def _roles_of(family: _Family, ids: dict[str, int]) -> dict[str, str]:
    if family == "RoBERTa":
        return _ROBERTA_ROLES
    # OPT has both of these, and ends documents with `</s>`. So only a config can choose between them.
    ends = [text for text in (_END_OF_TEXT, "</s>") if text in ids]
    if len(ends) != 1:
        return {}
    return {"eos_token": ends[0], **({"bos_token": _END_OF_TEXT} if family == "GPT-2" else {})}


def _token(config: dict[str, Any], roles: dict[str, str], role: str, ids: dict[str, int]) -> list[Token]:
    texts = named_special({role: config.get(role) or roles.get(role)})
    return [Token(text, ids[text], "") for text in texts if text in ids]
