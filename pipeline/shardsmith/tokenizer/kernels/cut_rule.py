"""Derive from a tokenizer's parts where a text can be cut without changing its ids.

A cut is safe if, whatever the rest of the text is, the ids of the whole are the ids of the left side followed by
those of the right side. Each part of the tokenizer must allow the cut: the split rule or the merges, the normalizer
and the added tokens. A tokenizer with a part that this module does not know gets no rule, and so no word cache.
"""

import unicodedata
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from shardsmith.core.batch import Flags
from shardsmith.tokenizer.files.patterns import DEEPSEEK, GPT2, LIKE_GPT4
from shardsmith.tokenizer.files.tokenizer_json import (
    BYTE_PIECES,
    ModelSettings,
    Sections,
    parsed,
    sections_of,
    steps_of,
)
from shardsmith.tokenizer.kernels.compiled.layout import (
    ALLOWS_NEXT,
    ALLOWS_PREVIOUS,
    CUT,
    CUT_IF_NEXT,
    CUT_IF_PREVIOUS,
    FIRST_BYTE,
    LAST_BYTE,
    Bytes,
)
from shardsmith.tokenizer.kernels.symbols import (
    BLANK,
    DIGIT,
    KINDS,
    LETTER,
    NEWLINE,
    OPAQUE,
    OTHER,
    SIGN,
    among,
    first_symbols,
    last_symbols,
    of_kind,
    points_of,
    unicode_kinds,
)

_SPACE = "▁"
_REPLACE = {"type": "Replace", "pattern": {"String": " "}, "content": _SPACE}
_PREPEND = {"type": "Prepend", "prepend": _SPACE}
# Neither looks further than one character, so each splits the two sides of a cut as it splits the whole.
_SPLITS_AT_SPACES = (
    {"type": "Split", "pattern": {"String": _SPACE}, "behavior": "MergedWithNext", "invert": False},
    {"type": "Split", "pattern": {"String": " "}, "behavior": "MergedWithPrevious", "invert": False},
)
_SPLITS_LIKE_GPT2 = ([GPT2], ["Digits", GPT2])
_SPLITS_LIKE_GPT4 = (*([pattern] for pattern in LIKE_GPT4), list(DEEPSEEK))
_FORMS: tuple[Literal["NFC", "NFD", "NFKC", "NFKD"], ...] = ("NFC", "NFD", "NFKC", "NFKD")
_GUARDS = "0\n.a"
_ANY = np.ones(256, bool)
_ASCII = np.arange(256) < FIRST_BYTE
_ANY_CUT = CUT | CUT_IF_NEXT | CUT_IF_PREVIOUS


@dataclass(frozen=True)
class CutRule:
    """The tables with which the compiled loops cut a text. `compiled.layout` explains symbols and flags."""

    classes: Bytes
    """The class of each code point."""
    pairs: Bytes
    """The flags of each pair of symbols, as `pairs[right, left]`."""
    guards_before: Bytes
    """For each symbol, a character after which it is cut, or 0."""
    guards_after: Bytes
    """For each symbol, up to two characters before which it is cut."""
    adds_space: bool
    """Whether the tokenizer may put a space before a text."""
    far_reaching: list[str]
    """The added tokens that change how the text beside them is encoded. The library encodes a text that has one."""


def derive_cut_rule(spec: Sections, model: ModelSettings) -> CutRule | None:
    """Return None if no cut can be shown to be safe. `spec` is a `tokenizer.json` of version 2.0."""
    if model.type != "BPE" or model.dropout or model.continuing_subword_prefix or model.end_of_word_suffix:
        return None
    normalizers = steps_of(parsed(spec, "normalizer"), "normalizers")
    spaces = parsed(spec, "piece_normalizer")
    splits = steps_of(parsed(spec, "pre_tokenizer"), "pretokenizers")
    if model.byte_level:
        prefix = _byte_level_prefix(normalizers, spaces)
        classes, pairs = unicode_kinds(), _cuts_of_split_rule(splits)
    else:
        prefix = _sentencepiece_prefix(normalizers, spaces)
        if prefix is None or model.ignore_merges or not all(step in _SPLITS_AT_SPACES for step in splits):
            return None
        classes, pairs = _cuts_of_merges(parsed(sections_of(spec["model"]), "merges"))
    added = parsed(spec, "added_tokens") or []
    matched = [token for token in added if not token["special"]]
    # Whether a `single_word` token matches depends on the text around it, which a word does not bring along.
    if prefix is None or pairs is None or any(token.get("single_word") for token in matched):
        return None

    # Only the end of a character and the start of the next one make a pair, and an opaque one makes none.
    pairs[FIRST_BYTE:LAST_BYTE] = pairs[:, LAST_BYTE:] = 0
    if model.byte_level and normalizers:
        # No Unicode form joins an ASCII character to what is before it. So if a form leaves each word as it is,
        # which the proof of the word shows, it also leaves the whole text as it is.
        _forbid(pairs, _ANY, ~_ASCII, _ANY_CUT)
    for text in _protected_spellings(added, has_normalizer=bool(normalizers), is_byte_level=model.byte_level):
        _protect(pairs, classes, text)
    before, after = _find_guards(pairs)
    if prefix != "never":
        # A word that has no guard could be encoded only as the start of a text, where it would get a space.
        _forbid(pairs, _ANY, before == 0, _ANY_CUT)
        before, after = _find_guards(pairs)
    far_reaching = [token["content"] for token in matched if prefix == "always" or _reaches_far(token, normalizers)]
    return CutRule(classes, np.ascontiguousarray(pairs.T), before, after, prefix != "never", far_reaching)


def _reaches_far(token: dict[str, Any], normalizers: list[dict[str, Any]]) -> bool:
    if token.get("lstrip") or token.get("rstrip"):
        return True
    # A token that the normalizer changes still spells its own text, so a word with it would pass its proof.
    forms = [step["type"] for step in normalizers if step["type"] in _FORMS and token.get("normalized")]
    return not all(unicodedata.is_normalized(form, token["content"]) for form in forms)


def _byte_level_prefix(normalizers: list[dict[str, Any]], spaces: dict[str, Any] | None) -> str | None:
    """Return where a space is put before text: "never", at the "first" character, or "always" after added tokens too.

    Return None if the text is changed in a way that is not known here.
    """
    if len(normalizers) > 1 or any(step["type"] not in _FORMS for step in normalizers):
        return None
    if spaces is None:
        return "never"
    return "always" if spaces == {"type": "PrefixSpace"} else None


def _sentencepiece_prefix(normalizers: list[dict[str, Any]], spaces: dict[str, Any] | None) -> str | None:
    """Return the same as `_byte_level_prefix`, for a model that spells a space as `▁`."""
    if spaces is None:
        if normalizers == [_PREPEND, _REPLACE]:
            return "always"
        return "never" if normalizers == [_REPLACE] else None
    if normalizers or (spaces.get("replacement"), spaces.get("whitespace_match")) != (_SPACE, "only_space"):
        return None
    return str(spaces["prepend"])


def _allow(pairs: Bytes, left: Flags, right: Flags, flag: int) -> None:
    pairs[np.ix_(left, right)] |= flag


def _forbid(pairs: Bytes, left: Flags, right: Flags, flags: int) -> None:
    pairs[np.ix_(left, right)] &= 0xFF ^ flags


def _name_of_split(step: dict[str, Any]) -> str | None:
    """Return the pattern of a step that makes a word of each match, or "Digits" for a step that splits off digits."""
    if step["type"] == "Digits":
        return "Digits"
    if step["type"] != "Split" or step.get("behavior", "Isolated") != "Isolated" or step.get("invert"):
        return None
    # tokenizers 1.x also names the dialect, but the well-known patterns mean the same in each.
    regex = step["pattern"].get("Regex")
    return str(regex["pattern"] if isinstance(regex, dict) else regex)


def _cuts_of_split_rule(steps: list[dict[str, Any]]) -> Bytes | None:
    """Return `pairs[left, right]` for a well-known split rule. The model never joins what that rule splits.

    None of these patterns looks behind, so a cut is safe where a match always ends, and where the end of the text
    would end the same match. That fails only inside whitespace, where a match depends on what follows the run.
    """
    names = list(map(_name_of_split, steps))
    if names in _SPLITS_LIKE_GPT2:
        pairs = _cuts_like_gpt2()
    elif names in _SPLITS_LIKE_GPT4:
        pairs = _cuts_like_gpt4()
    else:
        return None
    if len(steps) > 1:
        # An earlier step cuts before a digit or a Chinese character, and so hides it from the last step.
        _forbid(pairs, _ANY, of_kind(DIGIT) | ~_ASCII, ALLOWS_PREVIOUS)
    return pairs


def _cuts_like_gpt2() -> Bytes:
    """Runs of letters, of digits and of other signs are words, each with the one space before it."""
    pairs = np.zeros((256, 256), np.uint8)
    visible, whitespace = of_kind(LETTER, DIGIT, SIGN, OTHER), of_kind(BLANK, NEWLINE)
    _allow(pairs, visible, whitespace, CUT)
    _allow(pairs, of_kind(LETTER), of_kind(DIGIT, SIGN), CUT)
    _allow(pairs, of_kind(DIGIT), of_kind(LETTER, SIGN), CUT)
    _allow(pairs, of_kind(SIGN), of_kind(LETTER, DIGIT), CUT)
    # An apostrophe may start a contraction.
    _forbid(pairs, among("'"), of_kind(LETTER), CUT)
    # `\s+(?!\S)` leaves the last character of a run of whitespace to what follows.
    _allow(pairs, whitespace, whitespace, CUT_IF_NEXT)
    _allow(pairs, whitespace, visible, ALLOWS_PREVIOUS)
    return pairs


def _cuts_like_gpt4() -> Bytes:
    """As with GPT-2, but a single sign belongs to the letters after it, and line breaks to the signs before them."""
    pairs = np.zeros((256, 256), np.uint8)
    visible = of_kind(LETTER, DIGIT, SIGN, OTHER)
    _allow(pairs, visible, of_kind(BLANK), CUT)
    _allow(pairs, of_kind(LETTER), of_kind(DIGIT, SIGN, NEWLINE), CUT)
    _allow(pairs, of_kind(DIGIT), of_kind(LETTER, SIGN, NEWLINE), CUT)
    _allow(pairs, of_kind(SIGN), of_kind(DIGIT), CUT)
    _allow(pairs, of_kind(NEWLINE), visible, CUT)
    _allow(pairs, of_kind(BLANK, NEWLINE), of_kind(BLANK), CUT_IF_NEXT)
    _allow(pairs, of_kind(BLANK), visible, ALLOWS_PREVIOUS)
    # A sign that follows a space or another sign is part of a run of signs, and not of the next word.
    _allow(pairs, of_kind(SIGN), of_kind(LETTER), CUT_IF_PREVIOUS)
    _allow(pairs, (of_kind(SIGN) & _ASCII) | among(" "), of_kind(SIGN) & _ASCII, ALLOWS_NEXT)
    # o200k keeps a contraction with its word, and a slash with the line break before it.
    _forbid(pairs, of_kind(LETTER), among("'"), CUT)
    _forbid(pairs, of_kind(NEWLINE), among("/"), CUT)
    _forbid(pairs, among("/"), _ANY, ALLOWS_NEXT)
    return pairs


def _cuts_of_merges(merges: list[list[str]]) -> tuple[Bytes, Bytes | None]:
    """Return the classes and `pairs[left, right]` of a SentencePiece model, to which a text is one word.

    Where no merge joins a character to the next, the two sides are merged just as they would be alone.
    """
    classes = unicode_kinds().copy()
    if any(not part or part in BYTE_PIECES for merge in merges for part in merge):
        return classes, None
    lefts = "".join(left[-1] for left, _ in merges).replace(_SPACE, " ")
    rights = "".join(right[0] for _, right in merges).replace(_SPACE, " ")
    # Most Chinese characters are in no merge, so they get classes that are always cut.
    classes[points_of(lefts)] |= KINDS
    classes[points_of(rights)] |= 2 * KINDS
    classes[ord(_SPACE)] = OPAQUE
    pairs = np.zeros((256, 256), np.uint8)
    _allow(pairs, ~of_kind(OPAQUE), ~of_kind(OPAQUE), CUT)
    pairs[last_symbols(lefts, classes), first_symbols(rights, classes)] = 0
    return classes, pairs


def _protected_spellings(added: list[dict[str, Any]], *, has_normalizer: bool, is_byte_level: bool) -> set[str]:
    """Return every spelling by which the library may find an added token that matters."""
    if all(token["special"] for token in added):
        return set()
    # The library finds special tokens too, and then ignores them. That hides any other token that they overlap.
    texts = {token["content"] for token in added}
    if is_byte_level and has_normalizer:
        texts |= {unicodedata.normalize(form, text) for text in texts for form in _FORMS}
    elif not is_byte_level:
        # A token may be normalized like a text, and so be sought with a space before it.
        texts |= {" " + text for text in texts if has_normalizer}
        texts |= {text.replace(_SPACE, " ") for text in texts}
    return texts - {""}


def _protect(pairs: Bytes, classes: Bytes, token: str) -> None:
    """Allow no cut inside an added token, and none that depends on text across one of its ends."""
    lasts, firsts = last_symbols(token, classes), first_symbols(token, classes)
    pairs[lasts[:-1], firsts[1:]] = 0
    pairs[:, firsts[0]] &= 0xFF ^ (ALLOWS_NEXT | ALLOWS_PREVIOUS)
    pairs[lasts[-1]] &= 0xFF ^ (ALLOWS_NEXT | ALLOWS_PREVIOUS)


def _find_guards(pairs: Bytes) -> tuple[Bytes, Bytes]:
    before, after = np.zeros(256, np.uint8), np.zeros((256, 2), np.uint8)
    # The best guard comes last, and so replaces the others.
    for guard in reversed(_GUARDS.encode()):
        if pairs[ord(" "), guard] & ALLOWS_PREVIOUS:
            after[pairs[:, ord(" ")] & CUT_IF_NEXT > 0] = ord(" "), guard
    for guard in reversed(_GUARDS.encode()):
        before[pairs[guard] & CUT > 0] = guard
        after[pairs[:, guard] & CUT > 0] = guard, 0
    return before, after
