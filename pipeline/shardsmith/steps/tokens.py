"""Steps that need only ids: range and size checks, BOS and EOS, and splitting."""

from dataclasses import replace

import numpy as np
import pyarrow as pa

from shardsmith.core.batch import Batch, Flags, Ids, Offsets, equal, interleaved, offsets_of, run_lengths
from shardsmith.core.columns import CHAT, ENDS, MAY_GO_ON, STARTS
from shardsmith.core.ledger import Ledger


def check_range(batch: Batch, size: int, gaps: Ids, ledger: Ledger) -> Batch:
    """Drop rows with an id that is negative, past the vocabulary, or in one of its gaps."""
    ids, bad = batch.ids, batch.positions(gaps)
    # Read as unsigned, a negative id is a huge one, so one pass finds both.
    if len(ids) and int(ids.view(f"u{ids.itemsize}").max()) >= min(size, np.iinfo(ids.dtype).max + 1):
        bad = np.union1d(bad, np.flatnonzero((ids < 0) | (ids >= size)))
    return ledger.drop(batch, "id_out_of_range", _details(batch, bad, "is not in the vocabulary"))


def describe_oversize(tokens: int, limit: int) -> str | None:
    """Say why a token row of this length is too large, or return None. BOS and EOS do not count."""
    return f"{tokens:,} tokens, over the limit of {limit:,} (--max-document-bytes)" if tokens > limit + 2 else None


def check_size(batch: Batch, limit: int, ledger: Ledger) -> Batch:
    details = {
        row: describe_oversize(batch.lengths[row], limit) for row in np.flatnonzero(batch.lengths > limit).tolist()
    }
    return ledger.drop(batch, "too_large", {row: detail for row, detail in details.items() if detail})


def check_inside(batch: Batch, forbidden: Ids, ledger: Ledger, edges: tuple[int | None, int] | None = None) -> Batch:
    """Drop rows that hold a special token. `edges` gives a BOS and an EOS that may stand at a row's edges."""
    at = batch.positions(forbidden)
    if edges:
        rows, ids = batch.rows_of(at), batch.ids[at]
        opens = equal(ids, edges[0]) & (at == batch.offsets[rows]) & batch.flags(STARTS)[rows]
        closes = (ids == edges[1]) & (at == batch.offsets[rows + 1] - 1) & batch.flags(ENDS)[rows]
        at = at[~(opens | closes)]
    return ledger.drop(batch, "special_token_inside", _details(batch, at, "is a special token"))


def _details(batch: Batch, positions: Offsets, fault: str) -> dict[int, str]:
    return {
        row: f"id {batch.ids[at]} at token {at - batch.offsets[row]:,} {fault}"
        for row, at in (batch.first_in_row(positions) if len(positions) else {}).items()
    }


def edge_runs(batch: Batch, bos: int | None, eos: int) -> tuple[Offsets, Offsets]:
    """Count the BOS tokens that open each row, and the EOS tokens that close it."""
    first, last = batch.offsets[:-1], batch.offsets[1:] - 1
    opening = run_lengths(batch.ids, first, 1, batch.lengths, equal(batch.firsts, bos))
    return opening, run_lengths(batch.ids, last, -1, batch.lengths, batch.lasts == eos)


def add_bos_eos(batch: Batch, bos: int | None, eos: int, ledger: Ledger, adds_bos: Flags | bool = True) -> Batch:
    """Give every document exactly one EOS, and one BOS if the tokenizer has it. Drop documents with no other token.

    An added token is trained if its neighbour is: an EOS after a prompt must not teach a model to stop there.
    A conversation gets no EOS, since its template has either closed it or was cut short.
    """
    starts, ends = batch.flags(STARTS), batch.flags(ENDS)
    opening, closing = edge_runs(batch, bos, eos)
    opening, closing = np.where(starts, opening, 0), np.where(ends, closing, 0)
    # The last piece of a document may be its EOS alone.
    empty = (opening + closing >= batch.lengths) & ((starts & ends) | (batch.lengths == 0))
    if empty.any():
        batch = ledger.drop(batch, "empty", dict.fromkeys(np.flatnonzero(empty).tolist(), "no tokens of text"))
        starts, ends, opening, closing = (values[~empty] for values in (starts, ends, opening, closing))
    if batch.has("exact") and not batch.has(CHAT) and (merged := opening + closing > 0).any():
        # A BOS or EOS that came from the text now counts as added, so the ids between them give less than the text.
        batch = batch.with_column("exact", batch.flags("exact") & ~merged)

    unopened, unclosed = starts & (opening == 0) & (bos is not None) & adds_bos, ends & (closing == 0)
    if batch.has(CHAT):
        unclosed &= ~batch.flags(CHAT)
    ledger.repaired(batch, "bos_added", unopened)
    ledger.repaired(batch, "eos_appended", unclosed)
    ledger.repaired(batch, "double_bos_collapsed", reopened := opening > 1)
    ledger.repaired(batch, "double_eos_collapsed", reclosed := closing > 1)
    if unopened.any() or unclosed.any():
        batch = add_edges(batch, np.column_stack([unopened, unclosed]), (bos or 0, eos))
    if reopened.any() or reclosed.any():
        batch = batch.trim(np.maximum(opening - 1, 0), np.maximum(closing - 1, 0))
    return batch


def add_edges(batch: Batch, needed: Flags, tokens: tuple[int, int]) -> Batch:
    """Put the first token before, and the second after, the rows that the two columns of `needed` flag."""
    ids = batch.ids if max(tokens) <= np.iinfo(batch.ids.dtype).max else batch.ids.astype(np.int32)
    (opens, closes), offsets = needed.T, batch.offsets
    bounds = offsets_of(opens), offsets, offsets_of(closes)
    heads, tails = np.full(bounds[0][-1], tokens[0], ids.dtype), np.full(bounds[2][-1], tokens[1], ids.dtype)
    mask = batch.mask
    if mask is not None:
        mask = interleaved([mask[offsets[:-1][opens]], mask, mask[offsets[1:][closes] - 1]], bounds)
    return Batch(batch.rows, interleaved([heads, ids, tails], bounds), offsets + bounds[0] + bounds[2], mask)


def remark_eos_inside(batch: Batch, bos: int | None, eos: int, ledger: Ledger) -> Batch:
    """Count the rows that hold an EOS before their end, as packed rows and conversations do."""
    is_eos = batch.ids == eos
    is_eos[batch.offsets[1:] - 1] = False
    if bos == eos:
        is_eos[batch.offsets[:-1]] = False
    if is_eos.any():
        at = np.flatnonzero(is_eos)
        ledger.remark(batch, "eos_inside", batch.holding(at))
        if bos != eos:
            at = at[at + 2 < batch.offsets[batch.rows_of(at) + 1]]
            doubled = (batch.ids[at + 1] == eos) | (equal(batch.ids[at + 1], bos) & equal(batch.ids[at + 2], bos))
            ledger.remark(batch, "double_inside", batch.holding(at[doubled]))
    return batch


def mark_windows(batch: Batch, bos: int | None, eos: int) -> Batch:
    """Mark every edge of a row as a cut, unless the row itself shows that a document starts or ends there."""
    opening, closing = edge_runs(batch, bos, eos)
    # Where one token is both, two of them are the end of one document and the start of the next.
    seam = 2 if bos == eos else 0
    ends = batch.flags(ENDS) & (closing > 0) & (closing != seam)
    starts = batch.flags(STARTS) & (opening > 0) & (opening != seam) & (opening < batch.lengths)
    return batch.with_column(STARTS, starts).with_column(ENDS, ends)


def mark_truncated(batch: Batch, length: int, eos: int) -> Batch:
    """Mark the rows of this length as cut. Some tools add EOS after cutting: that EOS stays, but the text may go on."""
    full = batch.lengths == length
    return batch.with_column(ENDS, batch.flags(ENDS) & ~(full & (batch.lasts != eos))).with_column(MAY_GO_ON, full)


def mark_chunks(batch: Batch, chunk: int, eos: int) -> Batch:
    """Mark the edges at multiples of `chunk` tokens as cuts. The column `end` gives a row's position in its file."""
    on_grid = (batch.offsets + batch.rows["end"][-1].as_py() - len(batch.ids)) % chunk == 0
    batch = batch.with_column(STARTS, ~on_grid[:-1])
    return batch.with_column(ENDS, ~on_grid[1:] | (batch.lasts == eos))


def split(batch: Batch, max_length: int, ledger: Ledger) -> Batch:
    """Cut long rows into consecutive pieces. No token is lost and none is invented: only the bounds move."""
    ledger.repaired(batch, "split", batch.lengths > max_length)
    return cut(batch, max_length)


def cut(batch: Batch, length: int, taken: Offsets | int = 0) -> Batch:
    """Cut rows into pieces of at most `length` ids. A row's first piece has room for `taken` fewer ids."""
    counts = (batch.lengths + taken + length - 1) // length
    owner = np.repeat(np.arange(len(batch)), counts)
    piece = np.arange(len(owner)) - offsets_of(counts)[owner]
    starts = np.maximum((batch.offsets[:-1] - taken)[owner] + piece * length, batch.offsets[owner])
    offsets = np.append(starts, batch.offsets[-1])
    pieces = replace(batch, rows=batch.rows.take(owner), offsets=offsets)
    pieces = pieces.with_column(STARTS, pieces.flags(STARTS) & (piece == 0))
    pieces = pieces.with_column(ENDS, pieces.flags(ENDS) & (piece == counts[owner] - 1))
    return pieces.with_column("piece", pa.array(piece, pa.int32()))
