"""Cut out the parts of a document that `show` prints, and find where each lies in its shard."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from itertools import accumulate
from typing import Any

import numpy as np

from shardsmith.core.batch import Batch
from shardsmith.core.columns import MIX_SOURCE, REPEAT
from shardsmith.core.inherited import swap_places
from shardsmith.dataset.reader import name_origins
from shardsmith.dataset.schema import Manifest
from shardsmith.viewing.choosing import Chosen
from shardsmith.viewing.token_text import TokenDecoder
from shardsmith.viewing.views import Document, Mark, Stretch

# A character has up to four bytes, so up to three of its tokens lie beyond an edge.
_MARGIN = 3


def build_excerpt(chosen: Chosen, manifest: Manifest, decoder: TokenDecoder, most: int) -> Document:
    shard = chosen.shard
    stored = shard.document_pieces(chosen.piece)
    lengths = shard.lengths(stored)
    starts = [0, *accumulate(lengths)]
    mark = centre = None
    if chosen.offset is not None:
        piece, start = shard.piece(chosen.piece), starts[stored.tolist().index(chosen.piece)]
        mark = _mark(piece, start, chosen.offset, manifest, decoder)
        centre = start + len(piece.ids) - 1 if mark.position is None else mark.position
    stretches = [
        stretch
        for window in choose_windows(starts[-1], most, centre)
        for stretch in _stretches(chosen, stored.tolist(), starts, window, manifest.recipe.row_length, decoder)
    ]
    row = swap_places(shard.provenance.slice(chosen.piece, 1)).to_pylist()[0]
    document = describe_document(row, manifest, chosen.number, lengths)
    document.stretches, document.mark = stretches, mark
    return document


def describe_document(columns: dict[str, Any], manifest: Manifest, place: int, lengths: list[int]) -> Document:
    """Describe a document without its tokens, from the columns of one piece and the lengths of all."""
    listed = manifest.shards[place]
    columns = name_origins(columns, manifest, listed)
    return Document(
        source=columns["source"],
        row=columns["row"],
        id=columns.get("id"),
        origin=columns.get("origin"),
        exact=columns["exact"],
        shard=listed.path,
        place=place,
        split=listed.split if manifest.recipe.is_split else None,
        length=sum(lengths),
        pieces=len(lengths),
        stretches=[],
        mark=None,
        mix_source=columns.get(MIX_SOURCE),
        mix_phase=listed.phase or None,
        mix_repeat=columns.get(REPEAT),
    )


def choose_windows(length: int, most: int, centre: int | None) -> list[range]:
    """Choose the tokens to show: those around the mark, or else both ends, where BOS and EOS go wrong."""
    if not 0 < most < length:
        return [range(length)]
    if centre is None:
        tail = most // 4
        return [window for window in (range(most - tail), range(length - tail, length)) if window]
    start = min(max(centre - most // 2, 0), length - most)
    return [range(start, start + most)]


def _mark(piece: Batch, start: int, offset: int, manifest: Manifest, decoder: TokenDecoder) -> Mark:
    at, sequence = offset - piece.rows["offset"][0].as_py(), piece.rows["sequence"][0].as_py()
    if at >= len(piece.ids):
        pad = manifest.special_tokens.pad
        return Mark(offset=offset, sequence=sequence, position=None, id=pad.id, token=pad.text, trained=False)
    return Mark(
        offset=offset,
        sequence=sequence,
        position=start + at,
        id=int(piece.ids[at]),
        token=decoder.tokens(piece.ids[at : at + 1])[0],
        trained=piece.mask is None or bool(piece.mask[at]),
    )


def _stretches(
    chosen: Chosen, stored: list[int], starts: list[int], window: range, padded_to: int | None, decoder: TokenDecoder
) -> Iterator[Stretch]:
    low, high = max(window.start - _MARGIN, 0), min(window.stop + _MARGIN, starts[-1])
    first, stop = bisect_right(starts, low) - 1, bisect_left(starts, high)
    # The pieces are read in stored order, so that no block of the shard is read twice.
    pieces = {
        number: chosen.shard.piece(stored[number]) for number in sorted(range(first, stop), key=stored.__getitem__)
    }
    ids = np.concatenate([pieces[number].ids for number in range(first, stop)])
    tokens = decoder.tokens(ids[low - starts[first] : high - starts[first]])
    for number in range(first, stop):
        piece, start, end = pieces[number], max(starts[number], window.start), min(starts[number + 1], window.stop)
        if start >= end:
            continue
        shown, texts = slice(start - starts[number], end - starts[number]), tokens[start - low : end - low]
        offset = piece.rows["offset"][0].as_py() + shown.start
        is_last = end == starts[number + 1] and chosen.shard.ends_row(stored[number])
        yield Stretch(
            piece=number,
            sequence=piece.rows["sequence"][0].as_py(),
            offset=offset,
            position=start,
            ids=piece.ids[shown].tolist(),
            tokens=texts,
            special=list(map(decoder.is_special, piece.ids[shown].tolist())),
            trained=[True] * len(texts) if piece.mask is None else piece.mask[shown].tolist(),
            text=decoder.text(piece.ids[shown], texts),
            padding=-(offset + len(texts)) % padded_to if padded_to and is_last else 0,
        )
