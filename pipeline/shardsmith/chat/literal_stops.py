"""Replace another model's stop token, which stands as plain text at the end of an answer, with the real one."""

import re

import numpy as np
import pyarrow.compute as pc

from shardsmith.core.batch import Batch, Ids, among, offsets_of
from shardsmith.core.columns import CHAT, ENDS
from shardsmith.core.ledger import Ledger
from shardsmith.steps.labels import span_bounds
from shardsmith.steps.turns import TurnRules
from shardsmith.tokenizer.encoder import Encoder

_STOP_TEXTS = (
    *("</s>", "<eos>", "<end_of_turn>", "<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|eot_id|>", "<|end|>"),
    *("<|END_OF_TURN_TOKEN|>", "<|return|>", "<｜end▁of▁sentence｜>"),
)
_ENDING = "(" + "|".join(text.replace("|", r"\|") for text in _STOP_TEXTS) + r")\s*$"
# Arrow matches binary values byte by byte.
_IN_BYTES = "".join(chr(byte) if byte < 0x80 else f"\\x{byte:02x}" for byte in _ENDING.encode())
# The longest stop text has this many bytes, and so no more tokens.
_TAIL_TOKENS = 32
# An answer may end in `</s>` as HTML. Before a real stop token, it counts only if nearly all answers have it.
_NEARLY_ALL = 0.9
_FEWEST_ANSWERS = 4


def replace_literal_stops(batch: Batch, rules: TurnRules, encoder: Encoder, ledger: Ledger) -> Batch:
    """Repair the trained spans that follow a prompt. A document that trains every token may say anything."""
    given = batch.mask
    if given is None or not len(batch.ids):
        return batch
    mask = given.copy()
    mask[batch.offsets[:-1][batch.lengths > 0]] = False
    starts, ends = span_bounds(mask)
    rows = batch.rows_of(starts)
    answers = (starts > batch.offsets[rows] + 1) & ((ends < batch.offsets[rows + 1]) | batch.flags(ENDS)[rows])
    starts, ends, rows = starts[answers], ends[answers], rows[answers]
    if not len(starts):
        return batch
    closed = among(batch.ids[ends - 1], rules.stops)
    ends = ends - closed
    starts = np.maximum(starts, ends - _TAIL_TOKENS)
    bounds = offsets_of(ends - starts)
    tails = batch.ids[np.arange(bounds[-1]) + np.repeat(starts - bounds[:-1], ends - starts)]
    texts = encoder.vocabulary.decode_bytes(tails, bounds)
    literal = np.array(pc.match_substring_regex(texts, _IN_BYTES))
    # A real special token may have one of these texts too.
    literal &= ~among(batch.ids_at(ends - 1), encoder.roles.special) & ~among(batch.ids_at(ends - 2), rules.stops)
    if literal.sum() < max(_FEWEST_ANSWERS, _NEARLY_ALL * len(literal)):
        literal &= ~closed
    if not literal.any():
        return batch

    is_chat = batch.flags(CHAT, False)
    parts, masks, growth, done = [], [], np.zeros(len(batch), np.int64), 0
    for start, end, row, is_closed in np.column_stack([starts, ends, rows, closed])[literal].tolist():
        kept, tail = _without_literal(batch.ids[start:end], encoder)
        # A stop token that follows, but is masked, is trained by a later step.
        if not (is_closed or (end < batch.offsets[row + 1] and batch.ids[end] in rules.stops)):
            tail.append(rules.closer if rules.closer is not None and is_chat[row] else encoder.roles.eos)
        parts += [batch.ids[done : start + kept], np.array(tail, np.int32)]
        masks += [given[done : start + kept], np.ones(len(tail), bool)]
        growth[row] += len(tail) - (end - start - kept)
        done = end
    changed = np.bincount(rows[literal], minlength=len(batch)) > 0
    ledger.repaired(batch, "literal_stop_replaced", changed)
    if batch.has("text"):
        # The row's text still has the stop text, so the new ids cannot be compared with it.
        batch = batch.with_column("text", pc.if_else(changed, None, batch.rows["text"]))
    ids = np.concatenate([*parts, batch.ids[done:]]).astype(np.int32)
    return Batch(batch.rows, ids, offsets_of(batch.lengths + growth), np.concatenate([*masks, given[done:]]))


def _without_literal(ids: Ids, encoder: Encoder) -> tuple[int, list[int]]:
    """Return how many tokens lie wholly before the stop text, and the ids of the text that shares a token with it."""
    parts: list[bytes] = encoder.vocabulary.decode_bytes(ids, np.arange(len(ids) + 1)).to_pylist()
    text = b"".join(parts)
    found = re.search(_ENDING.encode(), text)
    assert found
    bounds = offsets_of([len(part) for part in parts])
    kept = int(bounds.searchsorted(found.start(), "right")) - 1
    rest = text[bounds[kept] : found.start()].decode(errors="ignore")
    if not rest.strip():
        return kept, []
    # After a line break, a tokenizer puts no space before the text.
    ids_after_break = encoder.encode_texts(["\n", "\n" + rest] if encoder.adds_space else ["", rest])
    return kept, ids_after_break.sequence(1)[len(ids_after_break.sequence(0)) :].tolist()
