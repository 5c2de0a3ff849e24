"""Rewrite a tiktoken encoding as a `tokenizer.json`, which encodes about ten times faster."""

import random
import re

import msgspec

from shardsmith.tokenizer.ranks import Definition
from shardsmith.tokenizer.vocabulary import BYTE_ALPHABET

_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_R50K = r"'(?:[sdmt]|ll|ve|re)| ?\p{L}++| ?\p{N}++| ?[^\s\p{L}\p{N}]++|\s++$|\s+(?!\S)|\s"
_CL100K = (
    r"'(?i:[sdmt]|ll|ve|re)|[^\r\n\p{L}\p{N}]?+\p{L}++|\p{N}{1,3}+| ?[^\s\p{L}\p{N}]++[\r\n]*+"
    r"|\s++$|\s*[\r\n]|\s+(?!\S)|\s"
)
_ENDING = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_LLAMA3 = rf"{_ENDING}|{_LEAD}\p{{L}}+|\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACES}"
_O200K = (
    rf"{_LEAD}{_UPPER}*{_LOWER}+{_ENDING}?|{_LEAD}{_UPPER}+{_LOWER}*{_ENDING}?"
    rf"|\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"
)
_QWEN2 = _LLAMA3.replace("{1,3}", "")
_TEKKEN = _O200K.replace(f"{_ENDING}?", "").replace("{1,3}", "")

# tokenizers has fast code for these exact spellings. Any other pattern would run no faster than
# in tiktoken, and in a regex dialect where `{1,3}+` and `$` mean something else.
_FAST_PATTERNS = {pattern: pattern for pattern in (_GPT2, _LLAMA3, _QWEN2, _O200K, _TEKKEN)} | {
    _R50K: _GPT2,
    _CL100K: _LLAMA3,
}
PORTABLE_PATTERNS = frozenset(_FAST_PATTERNS.values())

_FRAGMENTS = (
    *" \t\n\r\x0b\x0c\x1c\x85\xa0\u2028\u3000\x00\x04\x7f\u200b\ufeff\u0301'’.,/_-=<|ſKİǅʰ²٣Ⅷ😀",
    *("  ", "    ", "\r\n", "\n\n", "'s", "'S", "'ll", "'RE", "'d", "1", "12", "1234567", "//", "...", "a", "A"),
    *("word", "Word", "WORD", "wordWord", "naïve", "Привет", "日本語", "한국어", "مرحبا", "नमस्ते", "ไทย", "👩‍💻"),
)


def convert(definition: Definition) -> bytes | None:
    """The `tokenizer.json`, or None where it would be no faster or might give other ids."""
    pattern = _FAST_PATTERNS.get(definition.pattern)
    ranks = definition.ranks
    if not definition.convert or pattern is None or any(bytes([byte]) not in ranks for byte in range(256)):
        return None
    # cl100k keeps the whitespace at the end of a text in one piece, where Llama 3 cuts after the last
    # line break. The ids are the same as long as no token reaches across that cut.
    if definition.pattern == _CL100K and any(map(re.compile(rb"[\r\n][^\r\n]+\Z").search, ranks)):
        return None
    plain = {char: byte for byte, char in enumerate(BYTE_ALPHABET)}
    if any(plain.keys() >= set(text) and bytes(map(plain.__getitem__, text)) in ranks for text in definition.special):
        return None
    return as_json(definition, pattern)


def as_json(definition: Definition, pattern: str = _GPT2) -> bytes:
    alphabet = dict(enumerate(BYTE_ALPHABET))
    vocab = {token.decode("latin-1").translate(alphabet): rank for token, rank in definition.ranks.items()}
    # tiktoken joins any two neighbours that spell a token, lowest rank first.
    merges = [
        (left, right)
        for token in sorted(vocab, key=vocab.__getitem__)
        for cut in range(1, len(token))
        if (left := token[:cut]) in vocab and (right := token[cut:]) in vocab
    ]
    special = {id: token for token, id in definition.special.items()}
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
    split = {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
    # The older file format, which transformers reads too. An added token keeps its id across a gap
    # only if the model's vocabulary lists it.
    vocab |= {token: id for id, token in special.items()}
    return msgspec.json.encode(
        {
            "version": "1.0",
            "added_tokens": [{"id": id, "content": special[id], "special": True, **flags} for id in sorted(special)],
            "pre_tokenizer": {"type": "Sequence", "pretokenizers": [split, byte_level]},
            "decoder": byte_level,
            "model": {"type": "BPE", "ignore_merges": True, "vocab": vocab, "merges": merges},
        }
    )


def probes(definition: Definition) -> list[str]:
    """Texts on which a conversion must give tiktoken's ids: hard seams, its own tokens, its special ones."""
    seeded = random.Random(0)
    tokens = [token.decode(errors="ignore") for token in seeded.choices(list(definition.ranks), k=6000)]
    pairs = [first + second for first in _FRAGMENTS for second in _FRAGMENTS]
    mixed = ["".join(seeded.choices(_FRAGMENTS, k=12)) for _ in range(500)]
    joined = ["".join(tokens[start : start + 6]) for start in range(0, len(tokens), 6)]
    return [*pairs, *mixed, *joined, *definition.special, *(f"a {token} b" for token in definition.special)]
