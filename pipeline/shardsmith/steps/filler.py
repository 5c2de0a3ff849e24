"""Strip padding between documents, and find filler: runs of one id that fill a gap in a file.

A special token between two documents is padding, and is stripped. A run of an ordinary id may be text, so it is only
reported, and stripped once the user has named the id.
"""

import re
from dataclasses import dataclass, field
from enum import Enum
from typing import NamedTuple

import numpy as np

from shardsmith.core.batch import Batch, Flags, Ids, Offsets, among, equal, run_lengths
from shardsmith.core.columns import BEFORE_FILLER, ENDS, STARTS
from shardsmith.core.ledger import Ledger
from shardsmith.core.tally import row_of
from shardsmith.steps.padding import dedicated_pad
from shardsmith.steps.reencode import can_repeat
from shardsmith.tokenizer.encoder import Encoder

_NOTHING = -(1 << 62)
_MOST_ROUNDS = 8
# A chat template may write this much whitespace after its stop token.
_MOST_SPACING = 2
# Every run of twice this length covers two multiples of it.
_STRIDE = 8
_FEWEST_ROWS = 3
_UNLIKELY = 1e6
_PLACEHOLDER = re.compile(r"image|img|video|audio|vision|patch", re.IGNORECASE)


class FillerRun(NamedTuple):
    """A run of one id that seems to be no text."""

    id: int
    length: int
    row: int
    inside: bool = False
    """Whether text stands on both sides of it, so that stripping it would hide a gap in a document."""


class FileTraits(NamedTuple):
    """What is known about the file that a batch comes from."""

    is_flat: bool = False
    """Whether its documents were found by their delimiter, so that a row starts with what follows the last one."""
    windows: bool = False
    pad_id: int | None = None
    """An id that is known to pad between its documents."""
    last_filler: int | None = None
    """The id that fills the end of the file."""


class _Runs(NamedTuple):
    """Runs of one repeated id, as parallel arrays."""

    row: Offsets
    start: Offsets
    length: Offsets
    id: Offsets
    before: Offsets
    after: Offsets
    """The ids on both sides, or `_NOTHING` at the edge of a row."""

    def select(self, keep: Flags) -> "_Runs":
        return _Runs(*(values[keep] for values in self))


def _runs_from(batch: Batch, at: Offsets, step: int = 1) -> _Runs:
    """Measure the runs that begin at these positions, or that end there if `step` is -1."""
    row = batch.rows_of(at)
    first, stop = batch.offsets[row], batch.offsets[row + 1]
    length = run_lengths(batch.ids, at, step, stop - at if step > 0 else at - first + 1, np.ones(len(at), bool))
    start = at if step > 0 else at - length + 1
    before = np.where(start > first, batch.ids_at(start - 1).astype(np.int64), _NOTHING)
    after = np.where(start + length < stop, batch.ids_at(start + length).astype(np.int64), _NOTHING)
    return _Runs(row, start, length, batch.ids[at].astype(np.int64), before, after)


def _inner_positions(batch: Batch, wanted: Ids, opener: int | None, eos: int) -> Offsets:
    """Return the positions of the wanted ids, except for a row's own BOS and EOS."""
    flags = among(batch.ids, wanted)
    filled = batch.lengths > 0
    flags[batch.offsets[1:][filled & (batch.lasts == eos)] - 1] = False
    flags[batch.offsets[:-1][filled & equal(batch.firsts, opener)]] = False
    return np.flatnonzero(flags)


def _gap_runs(batch: Batch, encoder: Encoder, traits: FileTraits) -> _Runs | None:
    """Find the runs that may be padding: of special ids, after an EOS inside a row, and at the start of a row."""
    roles, ids = encoder.roles, batch.ids
    named = [] if traits.pad_id is None else [traits.pad_id]
    at = _inner_positions(batch, np.array([*roles.special, roles.eos, *named]), roles.opener, roles.eos)
    candidates = [at, at[ids[at] == roles.eos] + 1]
    if roles.bos is not None:
        candidates.append(batch.offsets[:-1][(batch.lengths > 1) & (batch.firsts != roles.bos)])
    at = np.concatenate(candidates)
    starts_run = (ids[at] != ids[at - 1]) | (at == batch.offsets[batch.rows_of(at)])
    return _runs_from(batch, np.unique(at[starts_run])) if starts_run.any() else None


def strip_between(batch: Batch, encoder: Encoder, traits: FileTraits, ledger: Ledger) -> Batch:
    """Remove the padding that stands between two documents, or between a document and its BOS or EOS."""
    if batch.has(BEFORE_FILLER):
        ledger.repaired(batch, "padding_stripped", padded := batch.flags(BEFORE_FILLER, False))
        ledger.remark(batch, "padding_unmasked", padded)
    for _ in range(_MOST_ROUNDS):
        if (runs := _gap_runs(batch, encoder, traits)) is None:
            break
        kept, doubled = _count_kept(batch, runs, encoder, traits)
        if not (stripped := kept < runs.length).any():
            break
        ledger.repaired(batch, "padding_stripped", batch.holding(runs.start[stripped]))
        ledger.remark(batch, "padding_unmasked", batch.holding(runs.start[stripped & ~doubled]))
        ledger.remark(batch, "double_inside", batch.holding(runs.start[stripped & doubled]))
        steps = np.zeros(len(batch.ids) + 1, np.int8)
        steps[(runs.start + kept)[stripped]] += 1
        steps[(runs.start + runs.length)[stripped]] -= 1
        batch = batch.keep_tokens(steps.cumsum(dtype=np.int8)[:-1] == 0)
    return batch


def _count_kept(batch: Batch, runs: _Runs, encoder: Encoder, traits: FileTraits) -> tuple[Offsets, Flags]:
    """Return how many ids of each run are no padding, and which runs are merely a doubled BOS or EOS."""
    roles, vocabulary = encoder.roles, encoder.vocabulary
    id, length = runs.id, runs.length
    opens_row = (runs.before == _NOTHING) & batch.flags(STARTS)[runs.row] & (not traits.windows)
    after_end = (runs.before == roles.eos) | opens_row
    before_start = equal(runs.after, roles.opener)
    at_edge = equal(runs.before, roles.opener) | (runs.after == roles.eos)
    is_bos_eos = (id == roles.eos) | equal(id, roles.opener)
    special = among(id, roles.special)
    unknown = equal(id, roles.unknown)

    padding = equal(id, dedicated_pad(roles)) & (after_end | (at_edge & (length > 1)))
    # The user names the padding of rows by its id, and sniffing tells on which side of a row it is.
    named_place = (runs.before == roles.eos) | (opens_row & traits.is_flat)
    closes_row = (runs.after == _NOTHING) & batch.flags(ENDS)[runs.row] & traits.is_flat
    padding |= equal(id, traits.pad_id) & (named_place | closes_row | (at_edge & (length > 2)))
    if (repeated := special & after_end & (length > 1)).any():
        padding |= repeated & ~(unknown & (not encoder.is_lossless))
    # Between an EOS and the next BOS, no id is text. A template may put a little whitespace or one marker there.
    spacing = vocabulary.is_blank.take(id, mode="clip") & (length <= _MOST_SPACING)
    marker = special & ~unknown & (length == 1)
    if traits.is_flat and roles.bos is not None:
        padding |= after_end & before_start
    else:
        padding |= after_end & before_start & ~spacing & ~marker & (~opens_row | (length > 1))
    kept = np.where(padding & ~is_bos_eos, 0, length)

    # A pad token that is also EOS or BOS leaves a run of those. `add_bos_eos` handles the edges of a row.
    needed = 2 if roles.bos == roles.eos else 1
    inner = is_bos_eos & special & (runs.before != _NOTHING) & (runs.after != _NOTHING)
    inner &= (id == roles.eos) | (runs.before == roles.eos)
    is_whole = (batch.flags(STARTS) & batch.flags(ENDS))[runs.row] & (not traits.windows)
    inner &= (length > 2) | is_whole
    return np.where(inner, np.minimum(length, needed), kept), inner & (length == 2)


def find_pad_id(batch: Batch, encoder: Encoder, traits: FileTraits) -> int | None:
    """Return the id whose runs clearly pad between documents. A single such id is then padding too."""
    roles = encoder.roles
    if len(roles.special) < 2 or (runs := _gap_runs(batch, encoder, traits)) is None:
        return None
    pads = (runs.length > 1) & among(runs.id, roles.special)
    if not encoder.is_lossless:
        pads &= ~equal(runs.id, roles.unknown)
    if roles.bos is not None and roles.bos in batch.ids:
        closes_row = (runs.after == _NOTHING) & batch.flags(ENDS)[runs.row] & (not traits.windows)
        pads |= (runs.length > _MOST_SPACING) & ((runs.after == roles.bos) | closes_row)
    pads &= (runs.before == roles.eos) | ((runs.before == _NOTHING) & traits.is_flat)
    ids, counts = np.unique(runs.id[pads & (runs.id != roles.eos) & ~equal(runs.id, roles.opener)], return_counts=True)
    return int(ids[counts.argmax()]) if len(ids) else None


class _IdKind(Enum):
    """What a run of one id could be."""

    PLAIN = "Text often repeats it: whitespace, punctuation, digits or one letter."
    WORD = "Text can repeat it, but rarely does."
    SPACING = "It is whitespace that the tokenizer merges, except where its split rule leaves a few."
    NO_TEXT = "No text gives a run of it, because the tokenizer would merge the run, or never writes the id."
    INVALID = "It is not in the vocabulary."


@dataclass(frozen=True)
class FillerFinder:
    """Finds runs of one id that are left once padding is stripped, and that text does not explain."""

    encoder: Encoder
    _kinds: dict[int, _IdKind] = field(default_factory=dict)

    def find(self, batch: Batch, traits: FileTraits) -> FillerRun | None:
        if not len(batch.ids):
            return None
        at_edges = self._at_starts(batch, traits) or self._at_ends(batch, traits) or self._before_eos(batch, traits)
        return at_edges or self._anywhere(batch)

    def _kind(self, id: int) -> _IdKind:
        if id not in self._kinds:
            self._kinds[id] = self._classify(id)
        return self._kinds[id]

    def _classify(self, id: int) -> _IdKind:
        encoder, roles = self.encoder, self.encoder.roles
        if not 0 <= id < encoder.vocabulary.size or id in encoder.vocabulary.gaps:
            return _IdKind.INVALID
        if id == roles.unknown:
            return _IdKind.NO_TEXT if encoder.is_lossless else _IdKind.PLAIN
        if id in roles.special:
            # A run of placeholders stands for an image or a sound, and `add_bos_eos` collapses a run of EOS.
            is_content = id == roles.eos or _PLACEHOLDER.search(encoder.backend.id_to_token(id) or "")
            return _IdKind.PLAIN if is_content else _IdKind.NO_TEXT
        if id in encoder.backend.special.values():
            return _IdKind.PLAIN
        if not can_repeat(id, encoder):
            return _IdKind.SPACING if encoder.vocabulary.is_blank[id] else _IdKind.NO_TEXT
        text = encoder.vocabulary.decode_bytes(np.array([id]), np.array([0, 1]))[0].as_py().decode(errors="ignore")
        return _IdKind.WORD if len(set(filter(str.isalpha, text))) > 1 else _IdKind.PLAIN

    def _at_starts(self, batch: Batch, traits: FileTraits) -> FillerRun | None:
        """Look at what follows each EOS. In a flat file, that is the start of each row."""
        eos = self.encoder.roles.eos
        at = batch.offsets[:-1][(batch.lengths > 0) & batch.flags(STARTS) & (not traits.windows)]
        if not traits.is_flat:
            at = np.concatenate([at, _inner_positions(batch, np.array([eos]), None, eos) + 1])
        starts, ids = len(at), batch.ids[at]
        at = at[(ids == batch.ids_at(at + 1)) | (ids == 0) | equal(ids, traits.last_filler)]
        if not traits.is_flat:
            # Indentation is common, and only the places of its runs in a flat file could tell it from padding.
            found = batch.ids[at]
            at = at[~np.isin(found, [id for id in np.unique(found).tolist() if self._kind(id) is _IdKind.PLAIN])]
        if not len(at):
            return None
        runs = _runs_from(batch, np.sort(at))
        for id in np.unique(runs.id).tolist():
            own = runs.select(runs.id == id)
            if id not in (eos, self.encoder.roles.opener) and self._fills_starts(id, own, starts, batch, traits):
                return _longest(own, batch)
        return None

    def _fills_starts(self, id: int, runs: _Runs, starts: int, batch: Batch, traits: FileTraits) -> bool:
        longest, after_eos = int(runs.length.max()), (runs.before != _NOTHING) | traits.is_flat
        opens_file = traits.is_flat and runs.start[0] == 0 and row_of(batch.keys[0]) == 0
        if id == traits.last_filler and (len(runs.id) > 1 or longest > 1):
            return True
        # A new array is full of id 0. That id pads if it follows most documents, but does not open the file.
        if id == 0 and traits.is_flat and not opens_file and len(runs.id) >= max(_FEWEST_ROWS, 0.9 * (starts - 1)):
            return True
        if longest < 2:
            return False
        kind = self._kind(id)
        if kind is _IdKind.INVALID:
            return True
        if kind is _IdKind.NO_TEXT:
            return longest > 2 or (id == 0 and bool(after_eos.any()))
        if kind is _IdKind.SPACING and longest >= _STRIDE:
            return True
        if kind is _IdKind.WORD:
            # A document that is nothing but the run has no text that the run could be padding for.
            lengths = runs.length[(runs.after != self.encoder.roles.eos) & (runs.after != _NOTHING)]
            if lengths.max(initial=0) >= (64 if after_eos.any() else 256) or (opens_file and lengths[:1].sum() >= 8):
                return True
            if np.count_nonzero(lengths > 2) >= max(_FEWEST_ROWS, starts / 10):
                return True
        return traits.is_flat and _end_on_a_grid(runs)

    def _at_ends(self, batch: Batch, traits: FileTraits) -> FillerRun | None:
        """Look at the ends of the rows that lack their EOS."""
        roles = self.encoder.roles
        unclosed = (batch.lengths > 2) & (batch.lasts != roles.eos) & batch.flags(ENDS)
        at = batch.offsets[1:][unclosed] - 1
        if not len(at := at[batch.ids[at] == batch.ids[at - 1]]):
            return None
        runs = _runs_from(batch, at, -1)
        for id in np.unique(runs.id[runs.length > 2]).tolist():
            own, kind = runs.select(runs.id == id), self._kind(id)
            longest = int(own.length.max())
            is_long_word = kind is _IdKind.WORD and longest >= (16 if traits.is_flat and len(at) == 1 else 256)
            if traits.is_flat:
                pads_rows = _end_on_a_grid(own)
            else:
                # Among rows that have their EOS, a long row of nothing but one id is no document.
                is_whole_row = (own.before == _NOTHING) & (own.length >= 2 * _STRIDE)
                pads_rows = bool(is_whole_row.any() and 2 * np.count_nonzero(unclosed) < len(batch))
            if kind in (_IdKind.NO_TEXT, _IdKind.INVALID) or (not traits.windows and (is_long_word or pads_rows)):
                return _longest(own, batch)
        return None

    def _before_eos(self, batch: Batch, traits: FileTraits) -> FillerRun | None:
        """Look for rows that were padded first, and given their EOS afterwards."""
        eos = self.encoder.roles.eos
        at = batch.offsets[1:][(batch.lengths > 3) & (batch.lasts == eos)] - 2
        at = at[(batch.ids[at] == batch.ids[at - 1]) & (batch.ids[at] == batch.ids[at - 2]) & (batch.ids[at] != eos)]
        if not len(at):
            return None
        runs = _runs_from(batch, at, -1)
        for id in np.unique(runs.id).tolist():
            own = runs.select(runs.id == id)
            if id not in self.encoder.roles.special and self._kind(id) is _IdKind.NO_TEXT:
                return _longest(own, batch)
            # Padding makes up for different lengths of text, so that most rows come out equally long.
            is_common = not traits.windows and 2 * len(own.row) > len(batch)
            lengths = batch.lengths[own.row]
            if is_common and len(np.unique(own.length)) >= _FEWEST_ROWS and (lengths == lengths[0]).all():
                return _longest(own, batch)
        return None

    def _anywhere(self, batch: Batch) -> FillerRun | None:
        """Look for long runs that no text gives. For speed, the search starts from every eighth id."""
        ids, roles = batch.ids, self.encoder.roles
        some = ids[::_STRIDE]
        at = np.flatnonzero(some[1:] == some[:-1]) * _STRIDE
        for step in 4, 1, 2:
            at = at[ids[at] == ids[at + step]]
        found = ids[at]
        for id in np.unique(found).tolist():
            kind = self._kind(id)
            if kind in (_IdKind.PLAIN, _IdKind.WORD):
                continue
            own = at[found == id]
            inside = own[np.diff(own, prepend=-2 * _STRIDE) > _STRIDE]
            runs = _runs_from(batch, _runs_from(batch, inside, -1).start)
            # `add_bos_eos` collapses a run of BOS at the start of a row.
            is_filler = (runs.length >= _STRIDE) & ~(equal(runs.id, roles.opener) & (runs.before == _NOTHING))
            if is_filler.any():
                return self._describe(runs.select(is_filler), batch)
        if dedicated_pad(roles) is not None and len(at := batch.positions(np.array([roles.pad]))):
            runs = _runs_from(batch, at[np.diff(at, prepend=-2) > 1])
            if runs.length.max() > 2:
                return self._describe(runs, batch)
        return None

    def _describe(self, runs: _Runs, batch: Batch) -> FillerRun:
        roles, longest = self.encoder.roles, runs.length.argmax()
        at_edge = runs.before[longest] in (_NOTHING, roles.eos, roles.opener)
        return _longest(runs, batch)._replace(inside=not (at_edge or runs.after[longest] in (_NOTHING, roles.eos)))


def _longest(runs: _Runs, batch: Batch) -> FillerRun:
    at = runs.length.argmax()
    return FillerRun(int(runs.id[at]), int(runs.length[at]), batch.rows["row"][int(runs.row[at])].as_py())


def _end_on_a_grid(runs: _Runs) -> bool:
    """Return whether runs of different lengths all end at multiples of one row length, too often for chance."""
    long = runs.length > 1
    ends = (runs.start + runs.length)[long]
    if len(ends) < _FEWEST_ROWS or len(np.unique(runs.length[long])) < 2:
        return False
    length = int(np.gcd.reduce(np.diff(ends)))
    return length >= _STRIDE and (len(ends) - 1) * np.log(length) >= np.log(_UNLIKELY)
