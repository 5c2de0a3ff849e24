"""Decode stored ids and encode them again. Ids of another tokenizer or split rule come back different."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from shardsmith.core.batch import Batch, Flags, Ids, Offsets, offsets_of
from shardsmith.tokenizer.encoder import Encoder

# A row may be cut inside a word, which then encodes differently. So the comparison skips a few ids at each end of a
# stretch, and any differences that directly follow them, up to the next space or `_LONGEST_EDGE`.
_EDGE = 2
_LONGEST_EDGE = 24
_FEWEST = 8
_LOSSY_SHARE = 0.05
_SEAM_SHARE = 0.01
_SHOWN = 6
_WINDOW, _WINDOW_STEP = 64, 1 << 14
_RUN = 48


class Difference(NamedTuple):
    """A row whose ids change when its text is encoded again."""

    row: int
    tokens: int
    """How many of its ids differ."""
    detail: str


def find_differences(batch: Batch, encoder: Encoder) -> list[Difference]:
    """Find the rows whose ids are not what the tokenizer gives for their decoded text."""
    stretches, owner, start = _stretches(batch, encoder)
    again = encoder.encode_texts(_decode(stretches, encoder))
    found: dict[int, Difference] = {}
    numbers = again.rows["row"].to_numpy()
    for index in _unequal(stretches, again, numbers).tolist():
        number = numbers[index]
        stored, fresh = stretches.sequence(number), again.sequence(index)
        if not len(wrong := _differing_positions(stored, fresh, encoder)):
            continue
        row, at = int(owner[number]), int(wrong[0])
        if row in found:
            found[row] = found[row]._replace(tokens=found[row].tokens + len(wrong))
        else:
            found[row] = Difference(row, len(wrong), _describe(stored, at, start[number] - batch.offsets[row], encoder))
    return list(found.values())


def windows_differ(batch: Batch, encoder: Encoder) -> bool:
    """Spot-check a batch with short, evenly spaced windows. The last window ends where the batch does."""
    size = len(batch.ids)
    starts = np.append(np.arange(0, size, _WINDOW_STEP), max(size - _WINDOW, 0))
    lengths = np.minimum(batch.offsets[batch.rows_of(starts) + 1] - starts, _WINDOW)
    offsets = offsets_of(lengths)
    at = np.arange(offsets[-1]) + np.repeat(starts - offsets[:-1], lengths)
    mask = None if batch.mask is None else batch.mask[at]
    return bool(find_differences(Batch(pa.record_batch({"start": starts}), batch.ids[at], offsets, mask), encoder))


def can_repeat(id: int, encoder: Encoder) -> bool:
    """Return whether any text gives a long run of this id. GPT-2 gives no run of `!`, which it merges into `!!`."""
    run = Batch(pa.record_batch({"start": [0]}), np.full(_RUN, id), np.array([0, _RUN]))
    return bool(np.count_nonzero(encoder.encode_texts(_decode(run, encoder)).ids == id) > _RUN // 2)


def _unequal(stretches: Batch, again: Batch, numbers: Offsets) -> Offsets:
    """Return the rows of `again` whose ids differ from their stretch. `numbers` gives each row's stretch, in order."""
    same = stretches.lengths[numbers] == again.lengths
    compared = np.zeros(len(stretches), bool)
    compared[numbers[same]] = True
    stored, fresh = (stretches, again) if compared.all() else (stretches.filter(compared), again.filter(same))
    same[np.flatnonzero(same)] = ~fresh.holding(np.flatnonzero(stored.ids != fresh.ids))
    return np.flatnonzero(~same)


def _stretches(batch: Batch, encoder: Encoder) -> tuple[Batch, Offsets, Offsets]:
    """Cut rows into stretches of ordinary ids. Also return each stretch's row, and its position in `batch.ids`.

    Text on two sides of a special token, or of a change in the loss mask, was often encoded separately.
    """
    # A tokenizer that puts a space before a text may put one after any added token, where no text had it.
    tokens = encoder.backend.added if encoder.adds_space else encoder.backend.special
    special = batch.positions(np.array([*tokens.values(), *encoder.roles.special, *encoder.unknown]))
    bounds = batch.stretches(special)
    stretches = Batch(pa.record_batch({"start": bounds[:-1]}), batch.ids, bounds)
    stretches = stretches.filter(stretches.lengths > 2 * _EDGE)
    start = stretches.rows["start"].to_numpy()
    return stretches, batch.rows_of(start), start


def _decode(stretches: Batch, encoder: Encoder) -> list[str]:
    backend = encoder.backend
    if backend.joins_pieces:
        # A window may start or end inside a character. Bytes that are broken elsewhere will show as differences.
        decoded = encoder.vocabulary.decode_bytes(stretches.ids, stretches.offsets).to_pylist()
        texts = [data.decode(errors="ignore") for data in decoded]
        return [text.removeprefix(" ") for text in texts] if encoder.adds_space else texts
    return [backend.decode(stretches.sequence(row)) for row in range(len(stretches))]


def _differing_positions(stored: Ids, fresh: Ids, encoder: Encoder) -> Offsets:
    """Return the positions of the stored ids that the fresh ids do not have at the same byte offset."""
    sizes = encoder.vocabulary.sizes
    old_at, new_at = offsets_of(sizes[stored]), offsets_of(sizes[fresh])
    # The ends may have lost a broken character or gained a prefix, which shifts all the rest by a few bytes.
    same = max(
        (_aligned(stored, old_at[:-1] + shift, fresh, new_at[:-1]) for shift in range(-3, 3)), key=np.count_nonzero
    )
    spaced = encoder.vocabulary.first_bytes[stored] == ord(" ")
    words = np.flatnonzero(spaced[1:] & ~spaced[:-1]) + 1
    head, tail = (_EDGE + int(np.append(side[_EDGE:_LONGEST_EDGE], True).argmax()) for side in (same, same[::-1]))
    if len(words):
        head, tail = min(head, max(int(words[0]), _EDGE)), min(tail, max(len(stored) - int(words[-1]), _EDGE))
    inner: Offsets = np.flatnonzero(~same[head : max(len(same) - tail, 0)]) + head
    return inner


def _aligned(stored: Ids, old_at: Offsets, fresh: Ids, new_at: Offsets) -> Flags:
    if not len(fresh):
        return np.zeros(len(stored), bool)
    at = np.minimum(new_at.searchsorted(old_at), len(fresh) - 1)
    same: Flags = (new_at[at] == old_at) & (fresh[at] == stored)
    return same


def _describe(stored: Ids, at: int, first: int, encoder: Encoder) -> str:
    ids = stored[max(at - 1, 0) :][:_SHOWN]
    tokens = encoder.vocabulary.decode_bytes(ids, np.arange(len(ids) + 1)).to_pylist()
    shown = " ".join(repr(token.decode(errors="replace")[:20]) for token in tokens)
    return f"near token {first + at:,} the stored pieces are {shown}"


def is_garbled(different: int, length: int) -> bool:
    """Return whether more of one row differs than any normalizer or dropped byte explains."""
    return different >= max(_LONGEST_EDGE, length / 4)


def shows_other_tokenizer(counts: Mapping[str, int], lossless: bool, windows: bool) -> bool:
    """Decide from the counts of differing and of reencoded tokens and rows whether another tokenizer made the ids.

    A tokenizer that drops or changes text has lost what made it split there, so it differs from itself now and then. So
    do windows that join documents with nothing between them.
    """
    if counts["different"] < _FEWEST or counts["garbled_rows"]:
        return counts["different"] >= _FEWEST
    if windows:
        return counts["different"] > _SEAM_SHARE * counts["reencoded"]
    return lossless or counts["different_rows"] > _LOSSY_SHARE * counts["reencoded_rows"]
