"""Describe a tokenizer in a form that does not depend on its file or backend, so that two can be compared."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import msgspec

from shardsmith.tokenizer.files.patterns import PORTABLE

Merge = tuple[str, str]


class _Pieces(msgspec.Struct):
    vocab: msgspec.Raw
    merges: list[Merge] = []


@dataclass(frozen=True)
class CanonicalSpec:
    pipeline: dict[str, Any]
    """The steps that every text goes through, by name. If a step differs, any document may get other ids."""
    decoder: Any
    settings: dict[str, Any]
    vocabulary: dict[str, int]
    """The model's own tokens."""
    added: dict[str, dict[str, Any]]
    """Each added token's id, and its rules for matching."""
    model: bytes

    @cached_property
    def merges(self) -> list[Merge]:
        return msgspec.json.decode(self.model, type=_Pieces).merges

    @cached_property
    def scores(self) -> dict[str, float]:
        """The score of each piece of a Unigram model."""
        return dict(msgspec.json.decode(msgspec.json.decode(self.model, type=_Pieces).vocab))


def plain_split(rule: Any) -> Any:
    """Rewrite a split rule so that two files with the same rule give equal values."""
    if isinstance(rule, dict) and rule.get("type") == "Sequence":
        steps = [plain_split(step) for step in rule["pretokenizers"]]
        return steps[0] if len(steps) == 1 else steps
    if isinstance(rule, dict) and rule.get("type") == "Split":
        rule = {"behavior": "Isolated", "invert": False} | rule
        if isinstance(regex := rule["pattern"].get("Regex"), dict) and regex["pattern"] in PORTABLE:
            rule["pattern"] = regex["pattern"]
    return rule
