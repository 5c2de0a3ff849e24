"""Steps that check and repair the loss mask."""

from dataclasses import replace

import numpy as np

from shardsmith.core.batch import Batch, Flags, Offsets
from shardsmith.core.columns import CHAT, ENDS, STARTS
from shardsmith.core.ledger import Ledger


def train_eos(batch: Batch, eos: int, ledger: Ledger) -> Batch:
    """Train an EOS that follows a document's trained text. Collators that mask by id hide that EOS when pad = EOS."""
    if batch.mask is None:
        return batch
    at = np.flatnonzero((batch.ids[1:] == eos) & ~batch.mask[1:] & batch.mask[:-1]) + 1
    rows = batch.rows_of(at)
    at = at[(batch.ids[at - 1] != eos) & (at != batch.offsets[rows]) & ~batch.flags(CHAT, False)[rows]]
    ledger.repaired(batch, "eos_unmasked", batch.holding(at))
    mask = batch.mask.copy()
    mask[at] = True
    return replace(batch, mask=mask)


def check_trained(batch: Batch, keep_pieces: bool, ledger: Ledger) -> Batch:
    """Drop documents that give no loss. Nothing predicts a row's first token, so its label does not count."""
    if batch.mask is None:
        return batch
    trained = batch.count(batch.mask) - batch.mask[batch.offsets[:-1]]
    # One piece of a long document may be all prompt, and dropping it would leave a hole in the stream.
    untrained = (trained == 0) & ((batch.flags(STARTS) & batch.flags(ENDS)) | (not keep_pieces))
    untrained &= (batch.lengths > 1) | ~batch.mask[batch.offsets[:-1]]
    return ledger.drop(
        batch, "nothing_trained", dict.fromkeys(np.flatnonzero(untrained).tolist(), "no token has a label")
    )


def leaves_untrained(batch: Batch) -> bool:
    """Return whether the mask leaves any token untrained, so that dropping it would change what a model learns."""
    if batch.mask is None:
        return False
    hidden = np.flatnonzero(~batch.mask)
    return bool((hidden != batch.offsets[batch.rows_of(hidden)]).any())


def span_bounds(mask: Flags) -> tuple[Offsets, Offsets]:
    """Return the starts and the ends of the trained spans of a mask."""
    edges = np.flatnonzero(np.diff(mask, prepend=False, append=False))
    return edges[::2], edges[1::2]
