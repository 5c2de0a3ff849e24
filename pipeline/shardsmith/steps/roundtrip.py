"""The round-trip check: a row's ids must decode to its text, exactly or as the tokenizer normalizes it."""

import os
import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardsmith.core.batch import Batch, Flags
from shardsmith.core.ledger import Ledger
from shardsmith.tokenizer.backend import Backend
from shardsmith.tokenizer.vocabulary import UNKNOWN, Vocabulary, without_first_space

_UNKNOWN = UNKNOWN.decode(errors="surrogateescape")
_CONTEXT = 20
# Python counts four control characters as whitespace that Unicode, and so the tokenizer, does not.
_WHITESPACE = re.compile(r"[^\S\x1c-\x1f]+")
_ASCII_WHITESPACE = b" \t\n\v\f\r"


def check_roundtrip(
    batch: Batch, backend: Backend, vocabulary: Vocabulary, max_unknown_share: float, ledger: Ledger
) -> Batch:
    """Drop the rows that fail the round trip, and mark the others as `exact` or not. Rows have no BOS or EOS yet."""
    text = batch.rows["text"]
    if backend.joins_pieces and not backend.strips_space and vocabulary.matcher.matches(batch.ids, batch.offsets, text):
        return batch.with_column("exact", np.ones(len(batch), bool))
    decoded = vocabulary.decode_bytes(batch.ids, batch.offsets)
    exact = _decodes_exactly(batch, decoded, backend)
    batch = batch.with_column("exact", exact)
    others = np.flatnonzero(~exact)
    # Some tokenizers put no space before a text that has one, so their decoder takes the text's own.
    if len(others) and backend.strips_space and backend.normalize([" a"]) == [b" a"]:
        others = others[~_equal(decoded, text)[others]]
    if not len(others):
        return batch

    normalized = backend.normalize(text.take(others).to_pylist())
    mismatches: dict[int, str] = {}
    unknown: dict[int, str] = {}
    for row, actual, given in zip(others.tolist(), decoded.take(others).to_pylist(), normalized, strict=True):
        if actual == given:
            continue
        got, expected = (_comparable(data, backend.drops_whitespace) for data in (actual, given))
        if not _matches(got, expected):
            mismatches[row] = _first_difference(got, expected)
        elif (share := _unknown_share(got, expected)) > max_unknown_share:
            unknown[row] = (
                f"{share:.0%} of the characters become the unknown token, "
                f"over the limit of {max_unknown_share:.0%} (--max-unknown-share)"
            )
    return ledger.drop_all(batch, {"roundtrip_mismatch": mismatches, "unknown_tokens": unknown})


def _equal(decoded: pa.Array, text: pa.Array) -> Flags:
    return np.array(pc.equal(decoded, text.cast(pa.large_binary())), bool)


def _decodes_exactly(batch: Batch, decoded: pa.Array, backend: Backend) -> Flags:
    text = batch.rows["text"]
    if backend.joins_pieces:
        return _equal(without_first_space(decoded) if backend.strips_space else decoded, text)
    # The library's decoder is slow, and cannot bring back a line break that the split rule removed.
    return np.array(
        [
            not (backend.drops_whitespace and "\n" in value) and backend.decode(batch.sequence(row)) == value
            for row, value in enumerate(text.to_pylist())
        ],
        bool,
    )


def _comparable(data: bytes, drop_whitespace: bool) -> str:
    if not drop_whitespace:
        return data.decode(errors="surrogateescape")
    text = data.translate(None, _ASCII_WHITESPACE).decode(errors="surrogateescape")
    return text if text.isascii() else _WHITESPACE.sub("", text)


def _matches(got: str, expected: str) -> bool:
    """Return whether two texts are equal when each unknown token stands for one or more characters."""
    first, *rest = got.split(_UNKNOWN)
    if not rest or not expected.startswith(first):
        return got == expected
    at = len(first)
    for known in rest[:-1]:
        at = expected.find(known, at + 1)
        if at < 0:
            return False
        at += len(known)
    return expected[at + 1 :].endswith(rest[-1]) and at < len(expected)


def _unknown_share(got: str, expected: str) -> float:
    """Measure the loss in characters, since one unknown token may have swallowed a whole paragraph."""
    known, total = (len(text) - text.count("▁") - text.count(" ") for text in (got.replace(_UNKNOWN, ""), expected))
    return 1 - known / total if total else 0


def _first_difference(got: str, expected: str) -> str:
    at = len(os.path.commonprefix([got, expected]))  # noqa: RUF071 (these are texts, not paths)
    return (
        f"at character {at:,} the text has {expected[at : at + _CONTEXT]!r}, "
        f"but the ids give {got[at : at + _CONTEXT]!r}"
    )
