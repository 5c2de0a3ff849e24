"""The step for token rows that come with their text: the ids must decode to that text."""

import re

import numpy as np
import pyarrow as pa

from shardsmith.core.batch import Batch, Ids
from shardsmith.core.columns import ENDS, MAY_GO_ON, STARTS
from shardsmith.core.ledger import Ledger
from shardsmith.steps.roundtrip import check_roundtrip
from shardsmith.steps.text import decode_utf8
from shardsmith.steps.tokens import edge_runs
from shardsmith.tokenizer.encoder import Encoder


def check_text(batch: Batch, encoder: Encoder, ledger: Ledger) -> Batch:
    """Drop the rows that do not decode to their `text`, and mark the others as `exact` or not."""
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
