"""Steps that strip padding and add it. Padding shows in a mask, or as special ids where no content can be."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from shardsmith.core.batch import Batch, Flags, Ids, Offsets, among, equal, run_lengths
from shardsmith.core.columns import ENDS, OWN_EOS, OWN_TRAILER, PADDED_AS_WANTED, STARTS
from shardsmith.core.ledger import Ledger
from shardsmith.core.recipe import TokenRows
from shardsmith.tokenizer.encoder import Roles

_MOST_ROUNDS = 16
_MOST_SPACING = 16


class PadSpec(NamedTuple):
    """An id that is known to pad one file's rows, though the tokenizer does not say so."""

    id: int
    left: bool


def strip_masked(batch: Batch, roles: Roles, pad_to: int | None, ledger: Ledger) -> Batch:
    """Remove what the attention mask hides. Padding that the output would get back is not counted as a repair."""
    attention = batch.attention
    if attention is None or attention.all():
        return replace(batch, attention=None)
    first, last = batch.offsets[:-1], batch.offsets[1:] - 1
    heads = run_lengths(attention, first, 1, batch.lengths, ~attention.take(first, mode="clip"))
    tails = run_lengths(attention, last, -1, batch.lengths - heads, ~attention.take(last, mode="clip"))
    holes = np.flatnonzero(batch.between(heads, tails) & ~attention)

    # A mask made by comparing ids with a pad that is also EOS hides every real EOS inside the row.
    is_eos = batch.ids[holes] == roles.eos
    in_run = is_eos & (batch.ids_at(holes + 1) == roles.eos) & (batch.ids_at(holes + 2) == roles.eos)
    in_run &= holes + 2 <= last[batch.rows_of(holes)]
    unclear = in_run | ~(is_eos | (batch.ids[holes] == roles.pad))
    keep = attention.copy()
    keep[holes[is_eos]] = True
    ledger.repaired(batch, "eos_unmasked", batch.holding(holes[is_eos]))

    hidden = ~keep
    padded = batch.count(hidden) > 0
    other_id = np.flatnonzero(hidden & (batch.ids != roles.pad))
    as_wanted = (batch.lengths == pad_to) & (heads == 0) & ~batch.holding(other_id) & ~batch.holding(holes)
    ledger.remark(batch, "wrong_pad_token", batch.holding(other_id[~np.isin(batch.ids[other_id], roles.special)]))
    if batch.mask is not None:
        ledger.remark(batch, "padding_trained", trained := batch.count(hidden & batch.mask) > 0)
        as_wanted &= ~trained
    ledger.repaired(batch, "padding_stripped", padded & ~as_wanted)
    details = {
        row: f"attention_mask hides id {batch.ids[at]} at token {at - first[row]:,}, in the middle of the row"
        for row, at in batch.first_in_row(holes[unclear]).items()
    }
    batch = replace(batch.with_column(PADDED_AS_WANTED, as_wanted), attention=None).keep_tokens(keep)
    return ledger.drop(batch, "invalid_mask", details)


def strip_unmasked(batch: Batch, roles: Roles, pad_spec: PadSpec | None, stated: TokenRows, ledger: Ledger) -> Batch:
    """Remove padding that no mask hides. A window may start or end with any one special token."""
    # One kind of padding may hide another, and a second repair must find nothing left to strip.
    for _ in range(_MOST_ROUNDS):
        size = len(batch.ids)
        batch = _strip_before_eos(batch, roles, ledger)
        tails = _tails(batch, roles, pad_spec, stated)
        heads, delimited = _heads(batch, batch.lengths - tails, roles, pad_spec, bool(stated.windows))
        if not (heads.any() or tails.any() or len(batch.ids) < size):
            break
        padded = (tails > 0) | ((heads > 0) & ~delimited)
        ledger.repaired(batch, "padding_stripped", padded)
        ledger.remark(batch, "padding_unmasked", padded)
        ledger.repaired(batch, "leading_eos_removed", delimited)
        batch = batch.trim(heads, tails)
        # An ordinary pad id is stripped once. What remains is text, even if it starts or ends with that id.
        pad_spec = None
    return batch


def dedicated_pad(roles: Roles) -> int | None:
    """Return the pad id if it is a special token with no other role."""
    is_dedicated = roles.pad in roles.special and roles.pad not in (roles.eos, roles.opener, roles.unknown)
    return roles.pad if is_dedicated else None


def _is_known_pad(ids: Ids, roles: Roles, pad_spec: PadSpec | None, left: bool) -> Flags:
    """Flag the ids that are padding on this side of a row, even when they stand alone."""
    named = pad_spec.id if pad_spec and pad_spec.left == left else None
    return equal(ids, dedicated_pad(roles)) | equal(ids, named)


def _strip_before_eos(batch: Batch, roles: Roles, ledger: Ledger) -> Batch:
    """Strip the padding of rows that were padded first, and given their EOS afterwards."""
    if dedicated_pad(roles) is None:
        return batch
    last = batch.offsets[1:] - 1
    closing = run_lengths(batch.ids, last, -1, batch.lengths, batch.flags(ENDS) & (batch.lasts == roles.eos))
    late = (closing > 0) & (batch.ids_at(last - closing) == roles.pad)
    runs = run_lengths(batch.ids, last - closing, -1, batch.lengths - closing, late)
    if not (padded := runs > 1).any():
        return batch
    ledger.repaired(batch, "padding_stripped", padded)
    ledger.remark(batch, "padding_unmasked", padded)
    return batch.keep_tokens(~batch.between(batch.lengths - closing - np.where(padded, runs, 0), closing))


def _tails(batch: Batch, roles: Roles, pad_spec: PadSpec | None, stated: TokenRows) -> Offsets:
    """Count the padding at the end of each row."""
    last, edge = batch.offsets[1:] - 1, batch.lasts
    if not (unclosed := batch.flags(ENDS) & (edge != roles.eos)).any():
        return np.zeros(len(batch), np.int64)
    known, special = _is_known_pad(edge, roles, pad_spec, left=False), among(edge, roles.special)
    runs = run_lengths(batch.ids, last, -1, batch.lengths, unclosed)
    after_eos = (runs < batch.lengths) & (batch.ids_at(last - runs) == roles.eos) & (not stated.windows)
    # After the closing EOS, one id over and over is no document.
    filler = after_eos & (runs > 2) & (stated.input_pad_id is None)
    # An EOS that opens the row closes nothing.
    filler &= runs + 1 < batch.lengths
    # A chat template may write a little whitespace there.
    filler &= ~among(edge, roles.spacing) | (runs > _MOST_SPACING)
    special &= ~(batch.flags(OWN_TRAILER, False) & (runs == 1))
    is_run = (runs > 1) & ~equal(edge, roles.unknown)
    return np.where(known | filler | (special & (after_eos | is_run)), runs, 0)


def _heads(batch: Batch, most: Offsets, roles: Roles, pad_spec: PadSpec | None, windows: bool) -> tuple[Offsets, Flags]:
    """Count the ids to strip from each row's start. Also flag the rows where that is a single leading EOS."""
    first = batch.offsets[:-1]
    edge = batch.firsts
    known = _is_known_pad(edge, roles, pad_spec, left=True)
    suspect = batch.flags(STARTS) & ~equal(edge, roles.opener) & (known | among(edge, roles.special))
    if not suspect.any():
        return np.zeros(len(batch), np.int64), suspect
    runs = run_lengths(batch.ids, first, 1, most, suspect)
    is_eos = edge == roles.eos
    before_bos = (runs < most) & equal(batch.ids_at(first + runs), roles.opener)
    is_run = (runs > 1) & ~equal(edge, roles.unknown)
    heads = np.where((known & ~is_eos) | is_run | ((is_eos | before_bos) & (not windows)), runs, 0)
    is_own = is_eos & batch.flags(OWN_EOS, False) & (heads > 0)
    return heads - is_own, is_eos & (heads == 1) & ~is_own


def pad(batch: Batch, length: int, pad_id: int, ledger: Ledger) -> Batch:
    ledger.repaired(batch, "padded", (batch.lengths < length) & ~batch.flags(PADDED_AS_WANTED, False))
    return pad_right(batch, length, pad_id)


def pad_right(batch: Batch, length: int, pad_id: int) -> Batch:
    """Pad on the right. Masks come from positions, never from ids, so a real EOS counts when pad = EOS."""
    spans = np.column_stack([batch.lengths, length - batch.lengths]).ravel()
    real = np.repeat(np.tile([True, False], len(batch)), spans)
    ids = np.full(len(real), pad_id, np.int32)
    ids[real] = batch.ids.astype(np.int32, copy=False)
    mask = None
    if batch.mask is not None:
        mask = real.copy()
        mask[real] = batch.mask
    return Batch(batch.rows, ids, np.arange(len(batch) + 1) * length, mask, real)
