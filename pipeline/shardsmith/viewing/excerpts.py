"""The parts of a chosen document that are shown, with the place of each in its shard."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from itertools import accumulate

import numpy as np

from shardsmith.core.batch import Batch
from shardsmith.dataset.schema import Manifest
from shardsmith.viewing.choosing import Chosen
from shardsmith.viewing.token_text import Speller
from shardsmith.viewing.views import Document, Mark, Stretch

# A character has up to four bytes, so up to three of its tokens lie beyond an edge.
_MARGIN = 3


def excerpt(chosen: Chosen, manifest: Manifest, speller: Speller, most: int) -> Document:
    shard, listed = chosen.shard, manifest.shards[chosen.place]
    places = shard.document_pieces(chosen.piece)
    starts = [0, *accumulate(shard.lengths(places))]
    mark = centre = None
    if chosen.offset is not None:
        piece, start = shard.piece(chosen.piece), starts[places.tolist().index(chosen.piece)]
        mark = _mark(piece, start, chosen.offset, manifest, speller)
        centre = start + len(piece.ids) - 1 if mark.position is None else mark.position
    stretches = [
        stretch
        for window in _windows(starts[-1], most, centre)
        for stretch in _stretches(chosen, places.tolist(), starts, window, manifest.recipe.row_length, speller)
    ]
    row = shard.provenance.slice(chosen.piece, 1).to_pylist()[0]
    return Document(
        source=row["source"],
        row=row["row"],
        id=row.get("id"),
        origin=manifest.origins[row["origin"]].path if "origin" in row else None,
        exact=row["exact"],
        shard=listed.path,
        place=chosen.place,
        split=listed.split if manifest.recipe.is_split else None,
        length=starts[-1],
        pieces=len(places),
        stretches=stretches,
        mark=mark,
    )


def _windows(length: int, most: int, centre: int | None) -> list[range]:
    """Around the mark, or else at both ends, which is where framing goes wrong."""
    if not 0 < most < length:
        return [range(length)]
    if centre is None:
        tail = most // 4
        return [window for window in (range(most - tail), range(length - tail, length)) if window]
    start = min(max(centre - most // 2, 0), length - most)
    return [range(start, start + most)]


def _mark(piece: Batch, start: int, offset: int, manifest: Manifest, speller: Speller) -> Mark:
    at, sequence = offset - piece.rows["offset"][0].as_py(), piece.rows["sequence"][0].as_py()
    if at >= len(piece.ids):
        pad = manifest.special_tokens.pad
        return Mark(offset=offset, sequence=sequence, position=None, id=pad.id, token=pad.text, trained=False)
    return Mark(
        offset=offset,
        sequence=sequence,
        position=start + at,
        id=int(piece.ids[at]),
        token=speller.tokens(piece.ids[at : at + 1])[0],
        trained=piece.mask is None or bool(piece.mask[at]),
    )


def _stretches(
    chosen: Chosen, places: list[int], starts: list[int], window: range, padded_to: int | None, speller: Speller
) -> Iterator[Stretch]:
    low, high = max(window.start - _MARGIN, 0), min(window.stop + _MARGIN, starts[-1])
    first, stop = bisect_right(starts, low) - 1, bisect_left(starts, high)
    # In stored order, so that no block of the shard is read twice.
    pieces = {
        number: chosen.shard.piece(places[number]) for number in sorted(range(first, stop), key=places.__getitem__)
    }
    ids = np.concatenate([pieces[number].ids for number in range(first, stop)])
    tokens = speller.tokens(ids[low - starts[first] : high - starts[first]])
    for number in range(first, stop):
        piece, start, end = pieces[number], max(starts[number], window.start), min(starts[number + 1], window.stop)
        if start >= end:
            continue
        shown, texts = slice(start - starts[number], end - starts[number]), tokens[start - low : end - low]
        offset = piece.rows["offset"][0].as_py() + shown.start
        is_last = end == starts[number + 1] and chosen.shard.ends_row(places[number])
        yield Stretch(
            piece=number,
            sequence=piece.rows["sequence"][0].as_py(),
            offset=offset,
            position=start,
            ids=piece.ids[shown].tolist(),
            tokens=texts,
            special=list(map(speller.is_special, piece.ids[shown].tolist())),
            trained=[True] * len(texts) if piece.mask is None else piece.mask[shown].tolist(),
            text=speller.text(piece.ids[shown], texts),
            padding=-(offset + len(texts)) % padded_to if padded_to and is_last else 0,
        )
