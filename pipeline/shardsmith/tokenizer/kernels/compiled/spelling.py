"""Join the pieces of ids. `piece_starts` says where in `pieces` each id's bytes start, and where the last one's end."""

from shardsmith.tokenizer.kernels.compiled.layout import Bytes, Ints, Longs
from shardsmith.tokenizer.kernels.compiled.primitives import copy, load64, store64


def measure_pieces(ids: Ints, offsets: Longs, rows: int, piece_starts: Longs, id_limit: int, bounds: Longs) -> int:
    """Write where the bytes of each row will start to `bounds`. Return their total, or -1 if an id is out of range."""
    total = 0
    for row in range(rows):
        bounds[row] = total
        for token in range(offsets[row], offsets[row + 1]):
            if not 0 <= ids[token] < id_limit:
                return -1
            total += piece_starts[ids[token] + 1] - piece_starts[ids[token]]
    bounds[rows] = total
    return total


def join_pieces(ids: Ints, count: int, pieces: Bytes, piece_starts: Longs, text: Bytes) -> int:
    """Write the pieces of ids that `measure_pieces` has accepted. `pieces` and `text` end in `PADDING` spare bytes."""
    at = 0
    for token in range(count):
        start = piece_starts[ids[token]]
        size = piece_starts[ids[token] + 1] - start
        if size <= 16:
            # The next piece covers the excess.
            store64(text, at, load64(pieces, start))
            store64(text, at + 8, load64(pieces, start + 8))
        else:
            copy(text, at, pieces, start, size)
        at += size
    return at
