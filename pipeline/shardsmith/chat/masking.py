"""Turn the assistant's spans of a rendering into a loss mask, and check each span against the ids."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from shardsmith.chat.sentinels import find_sentinels
from shardsmith.chat.spec import Chat
from shardsmith.core.batch import Batch, Flags, Offsets, as_binary, offsets_of, raw_bytes
from shardsmith.core.ledger import Ledger
from shardsmith.tokenizer.encoder import Encoder


class SpanArrays(NamedTuple):
    """The assistant's spans in a batch, in order. Bytes count from the start of each row's text."""

    row: Offsets
    message: Offsets
    start: Offsets
    stop: Offsets
    """Where the token that ends the turn starts."""
    wanted: Flags
    """False if the row marks the turn as context."""


def mask_turns(
    batch: Batch, spans: SpanArrays, chat: Chat, encoder: Encoder, max_length: int | None, ledger: Ledger
) -> Batch:
    """Give each row its loss mask, and cut it to `max_length`. `encoder` is the one that matches sentinels."""
    train_on = chat.recipe.train_on
    data, starts = raw_bytes(batch.rows["text"])
    in_text, in_ids = find_sentinels(data), batch.positions(np.array(list(chat.tokens.values())))
    if len(odd := np.flatnonzero(np.diff(in_text.searchsorted(starts) - in_ids.searchsorted(batch.offsets)))):
        detail = "its ids have other special tokens than the template wrote"
        batch = ledger.drop(batch, "unproven_turn", dict.fromkeys(odd.tolist(), detail))
        return mask_turns(batch, spans, chat, encoder, max_length, ledger)
    numbers = batch.rows["row"].to_numpy()
    number, message, start, stop, wanted = (values[np.isin(spans.row, numbers)] for values in spans)
    rows = numbers.searchsorted(number)
    start, stop = start + starts[rows], stop + starts[rows]

    # The encoder gives no offsets. But the nth sentinel is the nth special id, and each token has a known size.
    anchor = in_text.searchsorted(start)
    first, proven = _find_first_tokens(batch, rows, in_ids[anchor], _slices(data, start, in_text[anchor]), encoder)
    end = in_ids[in_text.searchsorted(stop)] + 1
    # A message is one turn, however many spans it has.
    turn = np.cumsum((np.diff(rows, prepend=-1) != 0) | (np.diff(message, prepend=-1) != 0)) - 1
    turn_end = end[turn.searchsorted(turn, "right") - 1]
    if train_on == "last":
        last = np.full(len(batch), -1)
        np.maximum.at(last, rows[wanted], turn[wanted])
        wanted = turn == last[rows]

    # A conversation that is too long ends with the last whole turn that fits, so no answer loses its stop token.
    lengths = batch.lengths.copy()
    if max_length:
        wanted &= turn_end - batch.offsets[rows] <= max_length
        lengths[lengths > max_length] = 0
        np.maximum.at(lengths, rows[wanted], (end - batch.offsets[rows])[wanted])
    cut = lengths < batch.lengths
    ledger.repaired(batch, "turns_dropped", cut)
    if train_on == "all":
        mask, untrained = np.ones(len(batch.ids), bool), lengths == 0
    else:
        mask = _between(first[wanted], end[wanted], len(batch.ids))
        untrained = np.bincount(rows[wanted], minlength=len(batch)) == 0

    faults = dict.fromkeys(rows[~proven].tolist(), "the ids of an assistant's turn do not spell its text")
    nothing = dict.fromkeys(np.flatnonzero(untrained).tolist(), "it has no assistant turn to learn from")
    for row in np.flatnonzero(untrained & cut).tolist():
        nothing[row] = f"no assistant turn ends within --max-length, and it has {batch.lengths[row]:,} tokens"
    batch = replace(batch, mask=mask).trim(np.zeros(len(batch), np.int64), batch.lengths - lengths)
    return ledger.drop_all(batch, {"unproven_turn": faults, "nothing_trained": nothing})


def _slices(data: NDArray[np.uint8], starts: Offsets, ends: Offsets) -> pa.Array:
    """Return these ranges of bytes, which must be in order and not overlap."""
    bounds = np.append(np.column_stack([starts, ends]).ravel(), len(data))
    return as_binary(data, bounds).take(np.arange(0, len(bounds) - 1, 2))


def _between(starts: Offsets, ends: Offsets, size: int) -> Flags:
    bounds = np.concatenate([[0], np.column_stack([starts, ends]).ravel(), [size]])
    return np.repeat(np.arange(len(bounds) - 1) % 2 == 1, np.diff(bounds))


def _find_first_tokens(
    batch: Batch, rows: Offsets, anchors: Offsets, texts: pa.Array, encoder: Encoder
) -> tuple[Offsets, Flags]:
    """Find the first token of each text, which ends at its anchor token. Also flag the texts that the ids decode to."""
    vocabulary = encoder.vocabulary
    at = offsets_of(vocabulary.sizes.take(batch.ids))
    floor = np.maximum(batch.offsets[rows], np.append(0, anchors[:-1] + 1))

    def first_token(sizes: Offsets) -> Offsets:
        # A token that holds the end of the header too is trained, as the model has to write it.
        first: Offsets = np.clip(at.searchsorted(at[anchors] - sizes, "right") - 1, floor, anchors)
        return first

    sizes = pc.binary_length(texts).to_numpy().copy()
    first = first_token(sizes)
    trained = batch.ids[_between(first, anchors, len(batch.ids))]
    data, bounds = raw_bytes(vocabulary.decode_bytes(trained, offsets_of(anchors - first)))
    proven = np.array(pc.equal(_slices(data, np.maximum(bounds[1:] - sizes, bounds[:-1]), bounds[1:]), texts))

    # Where the tokenizer normalizes, the text has another size in the ids.
    if len(others := np.flatnonzero(~proven).tolist()):
        given = [text.decode() for text in texts.take(others).to_pylist()]
        for turn, text, normalized in zip(others, given, encoder.roundtrip(given), strict=True):
            alone = normalized.removeprefix(b" ") if not text.startswith(" ") or encoder.adds_space else normalized
            window = batch.ids[max(floor[turn], anchors[turn] - len(normalized) - 1) : anchors[turn]]
            stored = vocabulary.decode_bytes(window, np.array([0, len(window)]))[0].as_py()
            # A special token may swallow the whitespace beside it.
            whole = alone.decode(errors="surrogateescape")
            for stripped in whole, whole.rstrip(), whole.lstrip(), whole.strip():
                form = stripped.encode(errors="surrogateescape")
                if stored.endswith(form):
                    sizes[turn], proven[turn] = len(form), True
                    break
    return first_token(sizes) if others else first, proven
