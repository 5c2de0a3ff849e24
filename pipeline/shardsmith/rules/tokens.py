"""Rules on ids alone: range, framing, length and padding."""

import numpy as np
import pyarrow as pa

from shardsmith.batch import Batch, Ids, Ledger, Offsets, offsets_of


def check_range(batch: Batch, size: int, gaps: Ids, ledger: Ledger) -> Batch:
    """Drop rows with an id that is negative, past the vocabulary, or in one of its gaps."""
    bad = batch.positions(gaps)
    if len(batch.ids) and (batch.ids.min() < 0 or batch.ids.max() >= size):
        bad = np.union1d(bad, np.flatnonzero((batch.ids < 0) | (batch.ids >= size)))
    return ledger.drop(batch, "id_out_of_range", _details(batch, bad, "is not in the vocabulary"))


def check_inside(batch: Batch, forbidden: Ids, ledger: Ledger) -> Batch:
    """Drop unframed rows that hold a special token."""
    return ledger.drop(batch, "special_token_inside", _details(batch, batch.positions(forbidden), "is a special token"))


def _details(batch: Batch, positions: Offsets, fault: str) -> dict[int, str]:
    return {
        row: f"id {batch.ids[at]} at token {at - batch.offsets[row]:,} {fault}"
        for row, at in batch.first_in_row(positions).items()
    }


def frame(batch: Batch, bos: int | None, eos: int, ledger: Ledger) -> Batch:
    """Give every row one BOS, if there is one, and one EOS. A row with nothing between them is empty."""
    opening, closing = _edge_runs(batch, bos, eos)
    hollow = opening + closing >= batch.lengths
    if hollow.any():
        batch = ledger.drop(batch, "empty", dict.fromkeys(np.flatnonzero(hollow).tolist(), "no tokens of text"))
        opening, closing = opening[~hollow], closing[~hollow]
    if "exact" in batch.rows.schema.names and (merged := opening + closing > 0).any():
        # Tokens that the text itself spelled become the frame, so the body no longer gives the whole text.
        batch = batch.with_column("exact", batch.rows["exact"].to_numpy(zero_copy_only=False) & ~merged)
    starts, ends = batch.offsets[:-1], batch.offsets[1:]
    ids, mask, lengths = batch.ids, batch.mask, batch.lengths

    needed = np.column_stack([(opening == 0) & (bos is not None), closing == 0])
    ledger.repaired("bos_added", needed[:, 0])
    ledger.repaired("eos_appended", needed[:, 1])
    # Row by row, so that at a shared boundary one row's EOS comes before the next row's BOS.
    at = np.column_stack([starts, ends])[needed]
    ids = np.insert(ids, at, np.broadcast_to([bos or 0, eos], needed.shape)[needed])
    mask = None if mask is None else np.insert(mask, at, True)
    batch = Batch(batch.rows, ids, offsets_of(lengths + needed.sum(axis=1)), mask)

    ledger.repaired("double_bos_collapsed", opening > 1)
    ledger.repaired("double_eos_collapsed", closing > 1)
    return _trim(batch, np.maximum(opening - 1, 0), np.maximum(closing - 1, 0))


def _edge_runs(batch: Batch, bos: int | None, eos: int) -> tuple[Offsets, Offsets]:
    """How many BOS each row opens with, and how many EOS it closes with."""
    opening, closing = np.zeros((2, len(batch)), np.int64)
    filled = np.flatnonzero(batch.lengths)
    for runs, token, edges, step in ((opening, bos, batch.offsets[:-1], 1), (closing, eos, batch.offsets[1:] - 1, -1)):
        for row in filled[batch.ids[edges[filled]] == token].tolist() if token is not None else ():
            same = batch.sequence(row)[::step] == token
            runs[row] = len(same) if same.all() else same.argmin()
    return opening, closing


def _trim(batch: Batch, heads: Offsets, tails: Offsets) -> Batch:
    if not (heads.any() or tails.any()):
        return batch
    lengths = batch.lengths - heads - tails
    keep = np.repeat(np.tile([False, True, False], len(batch)), np.column_stack([heads, lengths, tails]).ravel())
    return Batch(batch.rows, batch.ids[keep], offsets_of(lengths), None if batch.mask is None else batch.mask[keep])


def split(batch: Batch, max_length: int, ledger: Ledger) -> Batch:
    """Cut long rows into consecutive pieces. No token is lost and none is invented: only the bounds move."""
    counts = -(-batch.lengths // max_length)
    ledger.repaired("split", counts > 1)
    owner = np.repeat(np.arange(len(batch)), counts)
    piece = np.arange(len(owner)) - offsets_of(counts)[owner]
    offsets = np.append(batch.offsets[owner] + piece * max_length, batch.offsets[-1])
    rows = batch.rows.take(owner).append_column("piece", pa.array(piece, pa.int32()))
    return Batch(rows, batch.ids, offsets, batch.mask)


def pad(batch: Batch, length: int, pad_id: int, ledger: Ledger) -> Batch:
    """Pad on the right. The mask comes from positions, never from ids, so a real EOS counts when pad = EOS."""
    ledger.repaired("padded", batch.lengths < length)
    real = (np.arange(length) < batch.lengths[:, None]).ravel()
    ids = np.full(len(real), pad_id, np.int32)
    ids[real] = batch.ids
    mask = real.copy()
    if batch.mask is not None:
        mask[real] = batch.mask
    return Batch(batch.rows, ids, np.arange(len(batch) + 1) * length, mask)
