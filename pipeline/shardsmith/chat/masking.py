"""Turn the assistant's spans of a rendering into a loss mask, and prove each span against the ids."""

from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from shardsmith.chat.fast.compiled_templates import Spans
from shardsmith.chat.sentinels import find_sentinels
from shardsmith.core.batch import Batch, Flags, Ids, Offsets, as_binary, offsets_of, raw_bytes
from shardsmith.core.ledger import Ledger
from shardsmith.tokenizer.encoder import Encoder


def train_turns(
    batch: Batch, spans: Spans, sentinels: Ids, encoder: Encoder, train_on: str, max_length: int | None, ledger: Ledger
) -> Batch:
    """`encoder` knows the ids in `sentinels` by the marks that stand in the `text`."""
    data, starts = raw_bytes(batch.rows["text"])
    in_text, in_ids = find_sentinels(data), batch.positions(sentinels)
    if len(odd := np.flatnonzero(np.diff(in_text.searchsorted(starts) - in_ids.searchsorted(batch.offsets)))):
        detail = "its ids have other special tokens than the template wrote"
        batch = ledger.drop(batch, "unproven_turn", dict.fromkeys(odd.tolist(), detail))
        return train_turns(batch, spans, sentinels, encoder, train_on, max_length, ledger)
    numbers = batch.rows["row"].to_numpy()
    number, message, start, stop, wanted = (values[np.isin(spans.row, numbers)] for values in spans)
    rows = numbers.searchsorted(number)
    start, stop = start + starts[rows], stop + starts[rows]

    # The library gives no offsets. But the nth mark is the nth special id, and pieces have known sizes.
    anchor = in_text.searchsorted(start)
    first, proven = _starts(batch, rows, in_ids[anchor], _slices(data, start, in_text[anchor]), encoder)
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
        mask, idle = np.ones(len(batch.ids), bool), lengths == 0
    else:
        mask, idle = (
            _between(first[wanted], end[wanted], len(batch.ids)),
            np.bincount(rows[wanted], minlength=len(batch)) == 0,
        )

    faults = dict.fromkeys(rows[~proven].tolist(), "the ids of an assistant's turn do not spell its text")
    nothing = {
        row: f"no assistant turn ends within --max-length, and it has {batch.lengths[row]:,} tokens"
        if cut[row]
        else "it has no assistant turn to learn from"
        for row in np.flatnonzero(idle).tolist()
    }
    batch = replace(batch, mask=mask).trim(np.zeros(len(batch), np.int64), batch.lengths - lengths)
    return ledger.drop_all(batch, {"unproven_turn": faults, "nothing_trained": nothing})


def _slices(data: NDArray[np.uint8], starts: Offsets, ends: Offsets) -> pa.Array:
    """The ranges must be in order, and not overlap."""
    bounds = np.append(np.column_stack([starts, ends]).ravel(), len(data))
    return as_binary(data, bounds).take(np.arange(0, len(bounds) - 1, 2))


def _between(starts: Offsets, ends: Offsets, size: int) -> Flags:
    bounds = np.concatenate([[0], np.column_stack([starts, ends]).ravel(), [size]])
    return np.repeat(np.arange(len(bounds) - 1) % 2 == 1, np.diff(bounds))


def _starts(batch: Batch, rows: Offsets, anchors: Offsets, texts: pa.Array, encoder: Encoder) -> tuple[Offsets, Flags]:
    """The first token of each text, which ends where its anchor token starts; and whether the ids spell it."""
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
        for turn, text, spelled in zip(others, given, encoder.roundtrip(given), strict=True):
            alone = spelled.removeprefix(b" ") if not text.startswith(" ") or encoder.adds_space else spelled
            window = batch.ids[max(floor[turn], anchors[turn] - len(spelled) - 1) : anchors[turn]]
            stored = vocabulary.decode_bytes(window, np.array([0, len(window)]))[0].as_py()
            # A special token may swallow the whitespace beside it.
            whole = alone.decode(errors="surrogateescape")
            for form in (
                each.encode(errors="surrogateescape") for each in (whole, whole.rstrip(), whole.lstrip(), whole.strip())
            ):
                if stored.endswith(form):
                    sizes[turn], proven[turn] = len(form), True
                    break
    return first_token(sizes) if others else first, proven
