"""Infer what shows only across many token rows: padding with an ordinary id, truncation, or another EOS."""

from typing import NamedTuple

import numpy as np

from shardsmith.core.batch import Batch, among, equal, run_lengths
from shardsmith.core.columns import ENDS
from shardsmith.core.ledger import Ledger
from shardsmith.core.recipe import TokenRows
from shardsmith.steps.filler import FillerRun
from shardsmith.steps.labels import leaves_untrained, train_eos
from shardsmith.steps.padding import PadSpec, strip_masked, strip_unmasked
from shardsmith.steps.tokens import edge_runs
from shardsmith.tokenizer.encoder import Roles

_FEWEST_CUTS = 4
_SHORTEST_SPIKE, _SHORTEST_CUT, _SHORTEST_WINDOW = 8, 16, 128
_LONG_RUN = 16
_BEYOND_CHANCE = 3
_FEWEST_ENDINGS = 8
_SHORTEST_CHUNK = 8


class TruncationSpike(NamedTuple):
    """More rows have exactly the longest length than chance explains, so they were probably cut there."""

    length: int
    rows: int
    unclosed: int
    """How many of these rows do not end in EOS."""
    sample_rows: int
    is_conclusive: bool
    """Whether the evidence is enough to stop a repair. Short rows may all have one length by design."""

    @property
    def is_open(self) -> bool:
        return 2 * self.unclosed > self.rows


class Conventions(NamedTuple):
    """How another tool padded, truncated and ended the rows of a file, as inferred from its first rows."""

    pad_spec: PadSpec | None = None
    suspected_pad: PadSpec | None = None
    """An ordinary id that looks like padding. Only the user can confirm it."""
    spike: TruncationSpike | None = None
    other_eos: int | None = None
    chunk: int | None = None
    leaves_untrained: bool = False
    inner_pad_id: int | None = None
    """An id that pads between documents."""
    filler: FillerRun | None = None
    is_complete: bool = False
    """Whether the sample held every row of the file."""


def sniff(batch: Batch, roles: Roles, stated: TokenRows, chunked_tokens: int | None) -> Conventions:
    """Infer the conventions of a sample. `chunked_tokens` is the file's length, if its format may hold chunks."""
    chunk = _find_chunk_size(batch, chunked_tokens, roles.eos) if chunked_tokens else None
    masked = batch.attention is not None and not batch.attention.all()
    batch = strip_masked(batch, roles, None, Ledger())
    pad_spec = suspected_pad = None
    if not masked and len(batch.ids):
        windows, special = bool(stated.windows), (*roles.special, roles.pad)
        if isinstance(stated.input_pad_id, int):
            pad_spec = _find_padded_side(batch, stated.input_pad_id)
        elif (common := _find_common_pad(batch, roles, windows)) and common.id in special:
            pad_spec = common
        elif stated.input_pad_id is None:
            suspected_pad = common
    batch = strip_unmasked(batch, roles, pad_spec, stated, Ledger())
    batch = train_eos(batch, roles.eos, Ledger())
    spike = None if chunk else _find_spike(batch, roles.eos)
    return Conventions(pad_spec, suspected_pad, spike, _find_other_eos(batch, roles), chunk, leaves_untrained(batch))


def _find_common_pad(batch: Batch, roles: Roles, windows: bool) -> PadSpec | None:
    """Find an id whose runs commonly start or end rows of equal length, or follow a row's EOS."""
    lengths = batch.lengths
    # Rows padded to the longest of their own group still have the length of a neighbour.
    same = lengths[1:] == lengths[:-1]
    even = (np.append(same, False) | np.append(False, same)) & (lengths > 2)
    for left, edge, step in (False, batch.offsets[1:] - 1, -1), (True, batch.offsets[:-1], 1):
        ids = batch.firsts if left else batch.lasts
        is_bos_eos = (ids == roles.eos) | equal(ids, roles.opener if left else None)
        runs = run_lengths(batch.ids, edge, step, lengths, ~is_bos_eos & (even if left else lengths > 2))
        beside_eos = (runs < lengths) & (batch.ids_at(edge - runs) == roles.eos)
        closed, after_eos = beside_eos & (not left), beside_eos & ~among(ids, roles.spacing)
        in_run = (runs > 1) & (even | (after_eos & (not left)))
        values, counts = np.unique(ids[in_run], return_counts=True)
        if (rows := counts.max(initial=0)) < 2:
            continue
        # Rows are padded on one side. If about as many end in a run, the runs at their starts are indentation.
        if left and rows <= 2 * np.count_nonzero(even & (batch.lasts == batch.ids_at(batch.offsets[1:] - 2))):
            continue
        id = int(values[counts.argmax()])
        # A run of text goes on in the next window, whereas padding stops at the edge of its row.
        if windows and id not in roles.special and not (closed & in_run & (ids == id)).any():
            goes_on = batch.ids_at(edge - step) == id
            if np.count_nonzero(in_run & (ids == id) & ~goes_on) < 2:
                continue
        # Rows that join documents may be padded inside too, so runs inside a row are no evidence against padding.
        if np.count_nonzero(closed & (ids == id) & (runs >= _LONG_RUN)) >= max(_FEWEST_CUTS, len(batch) / 2):
            return PadSpec(id, left)
        # A few rows of code may be indented and have the same length. Padding gives nearly all rows such a neighbour.
        if id in roles.spacing and np.count_nonzero(even) < max(_FEWEST_CUTS, 0.75 * len(batch)):
            continue
        runs = runs[in_run & (ids == id)]
        if rows < len(batch) / 10 and np.count_nonzero(runs >= _LONG_RUN) < _FEWEST_CUTS:
            continue
        # Indented code has runs of spaces at its edges too, but no more often than in its middle.
        is_id = batch.ids == id
        repeats = np.append(is_id[1:] & is_id[:-1], False)
        repeats[batch.offsets[1:] - 1] = False
        by_chance = (np.count_nonzero(repeats) - (runs - 1).sum()) / (len(is_id) - runs.sum() + 1)
        is_rare_inside = rows > _BEYOND_CHANCE * by_chance * np.count_nonzero(even | after_eos)
        # Rows made from one template start alike, whereas padding makes up for different lengths.
        if is_rare_inside and not (left and len(np.unique(runs)) == 1):
            return PadSpec(id, left)
    return None


def _find_padded_side(batch: Batch, id: int) -> PadSpec:
    """Decide which side a known pad id is on. A document may well start with that id, so the default is the right."""
    opened = batch.firsts == id
    closed = batch.lasts == id
    doubled = opened & (batch.ids_at(batch.offsets[:-1] + 1) == id)
    return PadSpec(id, left=bool(doubled.sum() > closed.sum()))


def _find_spike(batch: Batch, eos: int) -> TruncationSpike | None:
    """Look for truncation. Different documents are hardly ever exactly as long as the longest unless they were cut."""
    closing = edge_runs(batch, None, eos)[1]
    # Where EOS pads, a row ends with the first EOS of the run.
    lengths = batch.lengths - np.maximum(closing - 1, 0)
    longest = int(lengths.max(initial=0))
    rows = np.flatnonzero((lengths == longest) & batch.flags(ENDS))
    # The lengths just below the longest show how many rows share a length by chance.
    reach = max(longest // 10, 4)
    usual = np.count_nonzero((lengths < longest) & (lengths >= longest - reach)) / reach
    distinct = len({batch.sequence(row).tobytes() for row in rows[:100].tolist()})
    is_beyond_chance = len(rows) >= _FEWEST_CUTS + int(8 * usual + 4 * usual**0.5)
    if distinct < _FEWEST_CUTS or longest < _SHORTEST_SPIKE or not is_beyond_chance:
        return None
    shortest = _SHORTEST_CUT if len(rows) < len(batch) or eos in batch.ids else _SHORTEST_WINDOW
    unclosed = int(np.count_nonzero(closing[rows] == 0))
    return TruncationSpike(longest, len(rows), unclosed, len(batch), is_conclusive=longest >= shortest)


def _find_other_eos(batch: Batch, roles: Roles) -> int | None:
    """Find a special token other than EOS that ends nearly every row."""
    values, counts = np.unique(batch.ids[batch.offsets[1:][batch.lengths > 0] - 1], return_counts=True)
    if len(batch) < _FEWEST_ENDINGS or counts.max(initial=0) < 0.9 * len(batch):
        return None
    id = int(values[counts.argmax()])
    return id if id != roles.eos and id in roles.special else None


def _find_chunk_size(batch: Batch, file_tokens: int, eos: int) -> int | None:
    """Find the size of datatrove's shuffled chunks. In such a file, rows lack EOS only where two chunks meet."""
    ends = batch.offsets[1:][batch.lengths > 0]
    unclosed = ends[batch.ids[ends - 1] != eos]
    if len(unclosed) < 2 or len(unclosed) == len(ends):
        return None
    size = int(np.gcd.reduce(unclosed, initial=file_tokens))
    on_grid = np.count_nonzero(ends % size == 0)
    return size if size >= _SHORTEST_CHUNK and on_grid == ends[-1] // size and on_grid < len(ends) else None
