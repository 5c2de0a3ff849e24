"""Read and edit a `tokenizer.json` as text, without the library."""

from typing import Any

import msgspec

from shardsmith.core.results import Token
from shardsmith.tokenizer.failures import library_errors

Sections = dict[str, Any]
"""The members of a JSON object. They stay unparsed until they are needed, as a vocabulary takes 0.2 s to parse."""

BYTE_PIECES = {f"<0x{byte:02X}>": byte for byte in range(256)}
"""The tokens with which a model with `byte_fallback` spells unknown characters."""


class ModelSettings(msgspec.Struct):
    """A model's settings, without its vocabulary."""

    type: str
    byte_level: bool = False
    byte_fallback: bool = False
    ignore_merges: bool = False
    dropout: float | None = None
    unk_id: int | None = None
    unk_token: str | None = None
    continuing_subword_prefix: str | None = None
    end_of_word_suffix: str | None = None


def sections_of(json: bytes | str | msgspec.Raw) -> Sections:
    with library_errors():
        return msgspec.json.decode(json, type=dict[str, msgspec.Raw])


def parsed(sections: Sections, key: str) -> Any:
    """Parse one member. Return None if the member is missing."""
    value = sections.get(key)
    if not isinstance(value, msgspec.Raw):
        return value
    with library_errors():
        return msgspec.json.decode(value)


def steps_of(part: dict[str, Any] | None, key: str) -> list[dict[str, Any]]:
    """Flatten a normalizer or a split rule. `key` is the member in which a `Sequence` lists its steps."""
    if part and part["type"] == "Sequence":
        return [step for inner in part[key] for step in steps_of(inner, key)]
    return [part] if part else []


def is_version_2(sections: Sections) -> bool:
    return bool(parsed(sections, "version") == "2.0")


def added_token(content: str, id: int | None, special: bool) -> dict[str, Any]:
    """Return the entry of an added token that is matched exactly as it is written."""
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    return {"id": id, "content": content, "special": special, **flags}


def make_repeatable(json: bytes) -> bytes:
    """Turn off the truncation, padding and BPE dropout that a `tokenizer.json` may have saved."""
    spec = sections_of(json)
    model = sections_of(spec.get("model", b"{}"))
    if "dropout" in model:
        model["dropout"] = None
    return msgspec.json.encode(spec | {"truncation": None, "padding": None, "model": model})


def with_template(json: bytes, before: list[Token], after: list[Token]) -> bytes:
    """Give a `tokenizer.json` a post-processor that puts these tokens around a text."""
    spec = sections_of(json)
    template: dict[str, Any] = {"type": "TemplateProcessing"}
    if is_version_2(spec):
        single = [*({"ids": [t.id]} for t in before), {"seq": "A"}, *({"ids": [t.id]} for t in after)]
        template |= {"single": single, "pair": [*single, {"seq": "B", "type_id": 1}]}
    else:
        opening, closing = ([{"SpecialToken": {"id": t.text, "type_id": 0}} for t in side] for side in (before, after))
        items = [*opening, {"Sequence": {"id": "A", "type_id": 0}}, *closing]
        template |= {"single": items, "pair": [*items, {"Sequence": {"id": "B", "type_id": 1}}]}
        template["special_tokens"] = {t.text: {"id": t.text, "ids": [t.id], "tokens": [t.text]} for t in before + after}
    return msgspec.json.encode(spec | {"post_processor": template})
