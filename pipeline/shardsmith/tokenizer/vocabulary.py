"""The bytes that each id stands for, and the text that a batch of ids spells."""

from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from shardsmith.core.batch import Ids, Offsets, as_binary, offsets_of, raw_bytes
from shardsmith.tokenizer.kernels import native
from shardsmith.tokenizer.kernels.compiled.layout import PADDING

UNKNOWN = b"\xff"
"""How the unknown token is spelled. No UTF-8 text holds this byte."""


def _byte_alphabet() -> str:
    visible = [byte for byte in range(256) if chr(byte).isprintable() and byte != 0x20]
    moved = {byte: 256 + rank for rank, byte in enumerate(sorted(set(range(256)) - set(visible)))}
    return "".join(chr(moved.get(byte, byte)) for byte in range(256))


BYTE_ALPHABET = _byte_alphabet()
"""The character that stands for each byte in a byte-level vocabulary."""


def without_first_space(texts: pa.Array) -> pa.Array:
    return pc.if_else(pc.starts_with(texts, " "), pc.binary_replace_slice(texts, 0, 1, ""), texts)


class Vocabulary:
    """The piece of text that each id stands for."""

    def __init__(self, pieces: dict[int, bytes]) -> None:
        self.size = max(pieces) + 1
        """The highest id plus one."""
        # An id that has no piece gets the empty one that is appended here.
        listed = [*pieces.values(), b""]
        places = np.full(self.size, len(pieces))
        places[np.fromiter(pieces, np.int64, len(pieces))] = np.arange(len(pieces))
        self.gaps: Ids = np.flatnonzero(places == len(pieces)).astype(np.int32)
        data, self.starts = raw_bytes(pa.array(listed, pa.large_binary()).take(places))
        self.sizes = np.diff(self.starts)
        """The bytes in each id's piece."""
        self.pieces = np.append(data, np.zeros(PADDING, np.uint8))
        """The bytes of all pieces in the order of their ids. `starts` says where each piece starts."""
        self.first_bytes = self.pieces[self.starts[:-1]]

    @cached_property
    def is_blank(self) -> NDArray[np.bool_]:
        """For each id, whether its piece is all whitespace."""
        other = offsets_of(~np.isin(self.pieces, list(b" \t\r\n")))
        blank: NDArray[np.bool_] = (np.diff(other[self.starts]) == 0) & (self.sizes > 0)
        return blank

    def decode_bytes(self, ids: Ids, offsets: Offsets) -> pa.Array:
        """Join the pieces of each sequence, and return them as a binary array. The ids must be in range."""
        loops = native.loader.request(len(ids))
        if loops is None:
            data, starts = raw_bytes(as_binary(self.pieces, self.starts).take(ids))
            return as_binary(data, starts[offsets])
        ids, offsets = np.ascontiguousarray(ids, np.int32), np.ascontiguousarray(offsets, np.int64)
        if offsets[0] != 0 or offsets[-1] != len(ids) or (offsets[1:] < offsets[:-1]).any():
            raise IndexError("The offsets do not span the ids.")
        bounds = np.empty(len(offsets), np.int64)
        size = loops["measure_pieces"](ids, offsets, len(offsets) - 1, self.starts, self.size, bounds)
        if size < 0:
            raise IndexError("An id is not in the vocabulary.")
        data = np.empty(size + PADDING, np.uint8)
        loops["join_pieces"](ids, len(ids), self.pieces, self.starts, data)
        return as_binary(data[:size], bounds)
