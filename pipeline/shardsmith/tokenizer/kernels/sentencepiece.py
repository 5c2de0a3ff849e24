"""The same ids as a SentencePiece BPE model gives, several times faster.

To such a model a document is one word, so the library's cache of words is of no use. But where no merge joins a
character to the next, the two sides are merged just as they would be alone, and the text may be cut there.

The library has fast code only for well-known patterns. GPT-2's cuts where letters, digits, whitespace and the rest
meet, which SentencePiece's trainer does too. It also cuts after `'s`, before `\\r`, and inside a run of spaces, where
merges do join. So those characters get stand-ins that the pattern does not cut, in the text and in the vocabulary.
A text with two neighbours that a merge joins and the pattern could still part is left to the tokenizer as it is.
"""

import unicodedata
from collections.abc import Iterable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from shardsmith.core.batch import Flags, Ids, Offsets, as_texts, offsets_of, raw_bytes
from shardsmith.tokenizer.files.patterns import GPT2, split_by
from shardsmith.tokenizer.files.tokenizer_json import BYTE_PIECES, ModelSettings, Sections, parsed
from shardsmith.tokenizer.kernels.engine import Encode, Engine, agree, compiled_from
from shardsmith.tokenizer.pattern_search import MultiPatternSearch

_SPACE = "▁"
# A space in a run takes the kind of what follows the run. No ASCII letter is spare, so the text has a
# control character of the same length, which the library's normalizer then turns into a rare letter.
_SPACE_AS_SIGN, _SPACE_AS_LETTER, _LETTER_MARK = "\x01", "ƿ", "\x02"
_AS_SIGNS = {"'": "\x03", "\r": "\x04"}
_STAND_INS = frozenset({_SPACE_AS_SIGN, _SPACE_AS_LETTER, _LETTER_MARK, *_AS_SIGNS.values()})
_RUNS = {"letter": _SPACE_AS_LETTER, "sign": _SPACE_AS_SIGN}
# Every text is searched for each such pair. With more, the model was not trained to part at these places.
_MOST_PARTED_PAIRS = 32

_REPLACE = {"type": "Replace", "pattern": {"String": " "}, "content": _SPACE}
_OLD_STYLE = {"type": "Sequence", "normalizers": [{"type": "Prepend", "prepend": _SPACE}, _REPLACE]}


def shortcut(spec: Sections, settings: ModelSettings, plain: Encode) -> Encode | None:
    """None for any tokenizer of which it cannot be shown that the ids stay the same."""
    prefixes = _prefixes(spec)
    affixed = settings.continuing_subword_prefix or settings.end_of_word_suffix
    if not prefixes or settings.type != "BPE" or not settings.byte_fallback or affixed:
        return None
    if settings.byte_level or settings.ignore_merges or parsed(spec, "pre_tokenizer"):
        return None
    model, added = parsed(spec, "model"), parsed(spec, "added_tokens") or []
    matched = [token["content"] for token in added if not token["special"]]
    # No character may be unknown, as unknown ones are fused, and one that gets a stand-in must be a token.
    if not model["vocab"].keys() >= {*BYTE_PIECES, *_AS_SIGNS, _SPACE}:
        return None
    # Texts with an added token are left alone, so a search must be able to tell which have one.
    if not all(text and " " not in text and _SPACE not in text for text in matched):
        return None
    if not BYTE_PIECES.keys().isdisjoint(part for merge in model["merges"] for part in merge):
        return None
    joined = {left[-1] + right[0]: left + right for left, right in model["merges"]}
    parted = [pair for pair in joined if _may_part(*pair)]
    if len(parted) > _MOST_PARTED_PAIRS:
        return None
    avoided = [*_STAND_INS, _SPACE, *matched, *(pair.replace(_SPACE, " ") for pair in parted)]
    followers = sorted(pair[1] for pair in joined if pair[0] == _SPACE)
    encode = _Respelled(spec, model, prefixes, followers, MultiPatternSearch(avoided), plain).encode
    # The library's own idea of a letter is the one that counts, so a token with each pair is tried.
    words = [token.replace(_SPACE, " ") for token in joined.values()] + [token["content"] for token in added]
    return encode if agree(encode, plain, [gap + word for word in words for gap in ("", "a  ", "a   ")]) else None


def _prefixes(spec: Sections) -> tuple[str, str] | None:
    """What is put before a text that starts with a space, and before another. None if more than spaces change."""
    normalizer, spaces = parsed(spec, "normalizer"), parsed(spec, "piece_normalizer")
    if not spaces:
        return (" ", " ") if normalizer == _OLD_STYLE else ("", "") if normalizer == _REPLACE else None
    if normalizer or (spaces.get("replacement"), spaces.get("whitespace_match")) != (_SPACE, "only_space"):
        return None
    return "", "" if spaces["prepend"] == "never" else " "


def _kind(char: str) -> str | None:
    """To GPT-2's pattern. None for whitespace, and for what a later Unicode may have put anywhere."""
    category = unicodedata.category(char)
    if char not in _AS_SIGNS and (char.isspace() or category == "Cn"):
        return None
    return {"L": "letter", "N": "digit"}.get(category[0], "sign")


def _may_part(left: str, right: str) -> bool:
    if left == _SPACE:
        return right != _SPACE and _kind(right) not in _RUNS
    return right == _SPACE or _kind(left) is None or _kind(left) != _kind(right)


def _spellings(token: str) -> Iterable[dict[int, str]]:
    """A token's translations: one for each thing that its spaces can be in a text."""
    signs = {ord(char): sign for char, sign in _AS_SIGNS.items()}
    if _SPACE not in token:
        return [signs]
    word = token.lstrip(_SPACE)
    runs = [space for kind, space in _RUNS.items() if not word or kind == _kind(word[0])]
    return [signs | {ord(_SPACE): space} for space in (" ", *runs)]


class _Respelled:
    def __init__(
        self,
        spec: Sections,
        model: dict[str, Any],
        prefixes: tuple[str, str],
        followers: list[str],
        avoided: MultiPatternSearch,
        plain: Encode,
    ) -> None:
        self._prefixes = [pa.scalar(text, pa.large_string()) for text in (*prefixes, "")]
        self._avoided, self._plain = avoided, plain
        # UTF-8 sorts as its characters do. Before a character that no merge joins to a space, any stand-in will do.
        self._followers = np.array([0, *(int.from_bytes(char.encode().ljust(4, b"\0")) for char in followers)])
        marks = (_LETTER_MARK if _kind(char) == "letter" else _SPACE_AS_SIGN for char in ("\0", *followers))
        self._lowering = ord(" ") - np.fromiter(map(ord, marks), np.uint8)

        # No text gets here with a stand-in of its own, and the model never sees a real space.
        spellings = {token: _spellings(token) for token in model["vocab"] if _STAND_INS.isdisjoint(token)}
        spellings = {token: tables for token, tables in spellings.items() if " " not in token}
        ids = {token.translate(table): model["vocab"][token] for token in spellings for table in spellings[token]}
        self._ids = np.fromiter(ids.values(), np.int32)
        merges = [
            pair
            for left, right in model["merges"]
            for table in spellings.get(left + right, ())
            if (pair := (left.translate(table), right.translate(table)))[0] in ids and pair[1] in ids
        ]
        replaced = _AS_SIGNS | {_LETTER_MARK: _SPACE_AS_LETTER}
        steps = [_REPLACE | {"pattern": {"String": old}, "content": new} for old, new in replaced.items()]
        vocab = {token: id for id, token in enumerate(ids)}
        spec = spec | dict.fromkeys(("piece_normalizer", "post_processor", "decoder", "role_to_token"))
        spec |= {
            "added_tokens": [],
            "normalizer": {"type": "Sequence", "normalizers": steps},
            "pre_tokenizer": split_by({"pattern": GPT2, "syntax": "fancy_regex"}),
            "model": model | {"vocab": vocab, "merges": merges, "unk_token": None},
        }
        self._engine = Engine(spec, compiled_from(spec))

    def encode(self, texts: pa.Array) -> tuple[Ids, Offsets]:
        spaced, other, nothing = self._prefixes
        prefix = pc.if_else(pc.starts_with(texts, " "), spaced, other)
        prefix = pc.if_else(pc.equal(pc.binary_length(texts), 0), nothing, prefix)
        prefixed = pc.binary_join_element_wise(prefix, texts, nothing)
        avoided = self._avoided.find_any(prefixed)
        if avoided.all():
            return self._plain(texts)
        data, starts = raw_bytes(prefixed.filter(~avoided) if avoided.any() else prefixed)
        ids, offsets = self._engine.encode(as_texts(self._with_stand_ins(data), starts))
        encoded = self._ids.take(ids), offsets
        return _interleave(encoded, self._plain(texts.filter(avoided)), avoided) if avoided.any() else encoded

    def _with_stand_ins(self, data: NDArray[np.uint8]) -> NDArray[np.uint8]:
        """A run that reaches into the next text does no harm, as its end is all that matters to a stand-in."""
        is_space = np.zeros(len(data) + 2, bool)
        np.equal(data, ord(" "), out=is_space[1:-1])
        doubled = is_space[:-1] & is_space[1:]
        edges = np.flatnonzero(doubled[:-1] != doubled[1:])
        edges[1::2] += 1
        following = data.take(edges[1::2, None] + np.arange(4), mode="clip").view(">u4")[:, 0]
        lowering = np.zeros(len(edges) + 1, np.uint8)
        lowering[1::2] = self._lowering[self._followers.searchsorted(following, "right") - 1]
        return data - np.repeat(lowering, np.diff(edges, prepend=0, append=len(data)))


def _interleave(most: tuple[Ids, Offsets], few: tuple[Ids, Offsets], is_few: Flags) -> tuple[Ids, Offsets]:
    lengths = np.empty(len(is_few), np.int64)
    lengths[~is_few], lengths[is_few] = np.diff(most[1]), np.diff(few[1])
    rows = np.flatnonzero(is_few)
    stretches = np.split(most[0], most[1][rows - np.arange(len(rows))])
    parts = zip(stretches, np.split(few[0], few[1][1:]), strict=True)
    return np.concatenate([ids for pair in parts for ids in pair]), offsets_of(lengths)
