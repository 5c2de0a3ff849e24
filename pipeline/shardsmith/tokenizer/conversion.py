"""Rewrite a tiktoken encoding as a `tokenizer.json`, which encodes about ten times faster."""

import random
import re

import msgspec

from shardsmith.tokenizer import patterns
from shardsmith.tokenizer.ranks import Definition
from shardsmith.tokenizer.vocabulary import BYTE_ALPHABET

_FRAGMENTS = (
    *" \t\n\r\x0b\x0c\x1c\x85\xa0\u2028\u3000\x00\x04\x7f\u200b\ufeff\u0301'’.,/_-=<|ſKİǅʰ²٣Ⅷ😀",
    *("  ", "    ", "\r\n", "\n\n", "'s", "'S", "'ll", "'RE", "'d", "1", "12", "1234567", "//", "...", "a", "A"),
    *("word", "Word", "WORD", "wordWord", "naïve", "Привет", "日本語", "한국어", "مرحبا", "नमस्ते", "ไทย", "👩‍💻"),
)


def convert(definition: Definition) -> bytes | None:
    """The `tokenizer.json`, or None where it would be no faster or might give other ids."""
    pattern = patterns.FAST.get(definition.pattern)
    ranks = definition.ranks
    if not definition.convert or pattern is None or any(bytes([byte]) not in ranks for byte in range(256)):
        return None
    # cl100k keeps the whitespace at the end of a text in one piece, where Llama 3 cuts after the last
    # line break. The ids are the same as long as no token reaches across that cut.
    if definition.pattern == patterns.CL100K and any(map(re.compile(rb"[\r\n][^\r\n]+\Z").search, ranks)):
        return None
    plain = {char: byte for byte, char in enumerate(BYTE_ALPHABET)}
    if any(plain.keys() >= set(text) and bytes(map(plain.__getitem__, text)) in ranks for text in definition.special):
        return None
    return as_json(definition, pattern)


def as_json(definition: Definition, pattern: str = patterns.GPT2) -> bytes:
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
    # The older file format, which transformers reads too. An added token keeps its id across a gap
    # only if the model's vocabulary lists it.
    vocab |= {token: id for id, token in special.items()}
    return msgspec.json.encode(
        {
            "version": "1.0",
            "added_tokens": [{"id": id, "content": special[id], "special": True, **flags} for id in sorted(special)],
            "pre_tokenizer": {"type": "Sequence", "pretokenizers": [patterns.split_by(pattern), byte_level]},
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
