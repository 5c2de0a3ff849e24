"""Rewrite a tiktoken encoding as a `tokenizer.json`, which encodes about ten times faster."""

import codecs
import random
import re

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from shardsmith.tokenizer.files import patterns
from shardsmith.tokenizer.files.ranks import Definition
from shardsmith.tokenizer.files.tokenizer_json import added_token
from shardsmith.tokenizer.vocabulary import BYTE_ALPHABET


def convert(definition: Definition) -> bytes | None:
    """Return the `tokenizer.json`, or None if it would be no faster or might give other ids."""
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
    ranks = definition.ranks
    vocab = {codecs.charmap_decode(token, "strict", BYTE_ALPHABET)[0]: rank for token, rank in ranks.items()}
    order = np.fromiter(ranks.values(), np.int64).argsort()
    spellings = np.array(list(vocab), object)[order]
    lefts, rights = list_merges(pa.array(list(ranks), pa.binary()).take(order))
    merges = list(zip(spellings[lefts].tolist(), spellings[rights].tolist(), strict=True))
    pa.default_memory_pool().release_unused()
    special = {id: token for token, id in definition.special.items()}
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
    # The older file format, which transformers reads too. An added token keeps its id across a gap
    # only if the model's vocabulary lists it.
    vocab |= {token: id for id, token in special.items()}
    return msgspec.json.encode(
        {
            "version": "1.0",
            "added_tokens": [added_token(special[id], id, special=True) for id in sorted(special)],
            "pre_tokenizer": {"type": "Sequence", "pretokenizers": [patterns.split_by(pattern), byte_level]},
            "decoder": byte_level,
            "model": {"type": "BPE", "ignore_merges": True, "vocab": vocab, "merges": merges},
        }
    )


def list_merges(tokens: pa.Array) -> tuple[NDArray[np.integer], NDArray[np.integer]]:
    """List every pair of tokens that spells another token, in the order of those tokens, and shortest left part first.

    tiktoken and sentencepiece have no list of merges. They merge any such pair, starting with the best token.
    """
    sizes = pc.binary_length(tokens).to_numpy()
    owners, lefts, rights = [], [], []
    longer = np.arange(len(tokens))
    for cut in range(1, max(sizes.max(), 2)):
        longer = longer[sizes[longer] > cut]
        whole = tokens.take(longer)
        owners.append(longer)
        lefts.append(pc.binary_slice(whole, 0, cut))
        rights.append(pc.binary_replace_slice(whole, 0, cut, ""))
    left = pc.index_in(pa.concat_arrays(lefts), tokens)
    known = left.is_valid()
    right = pc.index_in(pa.concat_arrays(rights).filter(known), tokens)
    both = np.array(right.is_valid())
    order = np.concatenate(owners)[np.array(known)][both].argsort(kind="stable")
    return left.drop_null().to_numpy()[both][order], right.drop_null().to_numpy()[order]


def probes(definition: Definition) -> list[str]:
    """Return texts that test a conversion: text that is hard to split, the encoding's tokens and its special tokens."""
    seeded = random.Random(0)
    tokens = [token.decode(errors="ignore") for token in seeded.choices(list(definition.ranks), k=6000)]
    pairs = [first + second for first in patterns.FRAGMENTS for second in patterns.FRAGMENTS]
    mixed = ["".join(seeded.choices(patterns.FRAGMENTS, k=12)) for _ in range(500)]
    joined = ["".join(tokens[start : start + 6]) for start in range(0, len(tokens), 6)]
    return [*pairs, *mixed, *joined, *definition.special, *(f"a {token} b" for token in definition.special)]
