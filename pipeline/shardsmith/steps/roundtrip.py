"""The round-trip check: a row's ids must decode to its text, exactly or as the tokenizer normalizes it."""

import os
import re
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardsmith.core.batch import Batch, Flags, Ids, Offsets
from shardsmith.core.columns import ENDS, MAY_GO_ON, ROUNDTRIP_PROOF, STARTS
from shardsmith.core.ledger import Ledger
from shardsmith.steps.text import decode_utf8
from shardsmith.steps.tokens import edge_runs
from shardsmith.tokenizer.backend import Backend
from shardsmith.tokenizer.encoder import Encoder
from shardsmith.tokenizer.kernels.compiled.layout import SPELLS_SPACE_AND_TEXT, SPELLS_TEXT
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
    exact, undecided = _read_proofs(batch, backend)
    if batch.has(ROUNDTRIP_PROOF):
        batch = replace(batch, rows=batch.rows.drop_columns([ROUNDTRIP_PROOF]))
    if not len(undecided):
        return batch.with_column("exact", exact)
    rest = batch if len(undecided) == len(batch) else batch.take(undecided)
    decoded = vocabulary.decode_bytes(rest.ids, rest.offsets)
    exact[undecided] = _decodes_exactly(rest, decoded, backend)
    batch = batch.with_column("exact", exact)
    others = np.flatnonzero(~exact[undecided])
    if len(others) and _loses_first_space(backend):
        others = others[~_equal(decoded, rest.rows["text"])[others]]
    if not len(others):
        return batch

    rows = undecided[others]
    normalized = backend.normalize(batch.rows["text"].take(rows).to_pylist())
    mismatches: dict[int, str] = {}
    unknown: dict[int, str] = {}
    for row, actual, given in zip(rows.tolist(), decoded.take(others).to_pylist(), normalized, strict=True):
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


def _read_proofs(batch: Batch, backend: Backend) -> tuple[Flags, Offsets]:
    """Return which rows the word cache has proven to be exact, and the numbers of the rows that must be decoded."""
    if not batch.has(ROUNDTRIP_PROOF):
        return np.zeros(len(batch), bool), np.arange(len(batch))
    proofs = batch.rows[ROUNDTRIP_PROOF].to_numpy()
    spells_text = proofs == SPELLS_TEXT
    if not backend.strips_space:
        return spells_text, np.flatnonzero(~spells_text)
    starts_with_space = np.array(pc.starts_with(batch.rows["text"], " "), bool)
    exact = (proofs == SPELLS_SPACE_AND_TEXT) | (spells_text & ~starts_with_space)
    passes = exact | spells_text
    if (passes != exact).any() and not _loses_first_space(backend):
        passes = exact
    return exact, np.flatnonzero(~passes)


def _loses_first_space(backend: Backend) -> bool:
    """Some tokenizers put no space before a text that has one, so their decoder takes the text's own."""
    return backend.strips_space and backend.normalize([" a"]) == [b" a"]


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


def check_text(batch: Batch, encoder: Encoder, ledger: Ledger) -> Batch:
    """Check token rows that come with their `text`: drop those that do not decode to it, and mark the `exact` ones."""
    if not batch.has("text"):
        return batch
    batch = decode_utf8(batch, ledger)
    given = np.array(batch.rows["text"].is_valid())
    opening, closing = edge_runs(batch, encoder.roles.opener, encoder.roles.eos)
    bodies = batch.trim(opening, np.minimum(closing, batch.lengths - opening))
    bodies = bodies.with_column("row", np.arange(len(batch))).filter(given)

    # How much became the unknown token was the choice of whoever made the ids.
    trial = Ledger()
    passed = check_roundtrip(bodies, encoder.backend, encoder.vocabulary, 1.0, trial)
    exact = np.zeros(len(batch), bool)
    exact[passed.rows["row"].to_numpy()] = passed.flags("exact")
    batch = batch.with_column("exact", pa.array(exact, mask=~given))
    if (failed := trial.settle().rejects) is None:
        return batch
    details = zip(failed["row"].to_pylist(), failed["detail"].to_pylist(), strict=True)
    matcher = _LooseMatcher(batch, encoder)
    return ledger.drop(batch, "text_mismatch", {row: detail for row, detail in details if not matcher.agrees(row)})


class _LooseMatcher:
    """Compares ids with text, allowing for tools that truncate rows or turn a special token's text into its id."""

    def __init__(self, batch: Batch, encoder: Encoder) -> None:
        self._batch, self._encoder = batch, encoder
        self._starts, self._ends = batch.flags(STARTS), batch.flags(ENDS) & ~batch.flags(MAY_GO_ON, False)
        special = encoder.spec.special
        texts = {*encoder.backend.special, *(token.text for token in (special.bos, special.eos) if token)}
        self._special = re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))))

    def agrees(self, row: int) -> bool:
        encoder, ids = self._encoder, self._batch.sequence(row)
        text: str = self._batch.rows["text"][row].as_py()
        whole = self._starts[row] and self._ends[row]
        if whole and not self._special.search(text):
            return False
        # The text is encoded too, so that the normalizer and the unknown token apply to both sides.
        fresh = encoder.encode_texts(self._special.split(text))
        got, expected = (self._decode(values) for values in (ids, fresh.ids))
        if whole:
            return got == expected
        if self._starts[row] or self._ends[row]:
            return expected.startswith(got) if self._starts[row] else expected.endswith(got)
        return got in expected

    def _decode(self, ids: Ids) -> bytes:
        decoded = self._encoder.vocabulary.decode_bytes(ids, np.array([0, len(ids)]))
        data = re.sub(self._special.pattern.encode(), b"", decoded[0].as_py())
        # SentencePiece adds or removes a space beside each special token.
        return data.replace(b" ", b"") if self._encoder.backend.strips_space or self._encoder.adds_space else data
