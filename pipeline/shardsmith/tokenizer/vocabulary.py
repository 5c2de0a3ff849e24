"""The bytes that each id stands for, and a fast way to spell a whole batch with them."""

from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from shardsmith.core.batch import Ids, Offsets, as_binary, offsets_of
from shardsmith.tokenizer.kernels.matching import Matcher

UNKNOWN = b"\xff"
"""How the unknown token is spelled. No UTF-8 text holds this byte."""

_WORD = 16
# Ids per step. It bounds the memory that a huge document takes.
_STEP = 1 << 17


def _byte_alphabet() -> str:
    visible = [byte for byte in range(256) if chr(byte).isprintable() and byte != 0x20]
    moved = {byte: 256 + rank for rank, byte in enumerate(sorted(set(range(256)) - set(visible)))}
    return "".join(chr(moved.get(byte, byte)) for byte in range(256))


BYTE_ALPHABET = _byte_alphabet()
"""The character that stands for each byte in a byte-level vocabulary."""


def _words(data: NDArray[np.uint8]) -> NDArray[Any]:
    """A view in which item `i` is the 16 bytes from byte `i` on."""
    return np.ndarray(len(data) - _WORD + 1, f"V{_WORD}", data, strides=1)


def without_first_space(texts: pa.Array) -> pa.Array:
    return pc.if_else(pc.starts_with(texts, " "), pc.binary_replace_slice(texts, 0, 1, ""), texts)


class Vocabulary:
    def __init__(self, pieces: dict[int, bytes]) -> None:
        self.size = max(pieces) + 1
        """The highest id plus one."""
        present = np.zeros(self.size, bool)
        present[np.fromiter(pieces, np.int64, len(pieces))] = True
        self.gaps: Ids = np.flatnonzero(~present).astype(np.int32)
        ordered = [pieces.get(index, b"") for index in range(self.size)]
        self.sizes = np.fromiter(map(len, ordered), np.int64, self.size)
        """The bytes in each id's piece."""
        self._starts = offsets_of(self.sizes)
        self._data = np.frombuffer(b"".join(ordered) + bytes(_WORD), np.uint8)
        self._heads = _words(self._data)[self._starts[:-1]]
        self.first_bytes = self._data[self._starts[:-1]]

    @cached_property
    def is_blank(self) -> NDArray[np.bool_]:
        """For each id, whether its piece is all whitespace."""
        other = offsets_of(~np.isin(self._data, list(b" \t\r\n")))
        blank: NDArray[np.bool_] = (np.diff(other[self._starts]) == 0) & (self.sizes > 0)
        return blank

    @cached_property
    def matcher(self) -> Matcher:
        return Matcher(self._data, self._starts)

    def decode_bytes(self, ids: Ids, offsets: Offsets) -> pa.Array:
        """Each sequence's pieces joined, as a binary array. The ids must be in range."""
        parts = [np.empty(0, np.uint8)]
        bounds = np.zeros(len(offsets), np.int64)
        done = 0
        for start in range(0, len(ids), _STEP):
            data, at = self._join(ids[start : start + _STEP].astype(np.intp))
            first, last = offsets.searchsorted([start, start + _STEP], "right")
            bounds[first:last] = done + at[offsets[first:last] - start]
            done += len(data)
            parts.append(data)
        return as_binary(np.concatenate(parts), bounds)

    def _join(self, ids: NDArray[np.intp]) -> tuple[NDArray[np.uint8], Offsets]:
        sizes = self.sizes.take(ids)
        at = offsets_of(sizes)
        data = np.empty(at[-1] + _WORD, np.uint8)
        words = _words(data)
        # Every piece is written as 16 bytes, in order, and the next piece covers the excess.
        # That takes half the time of the libraries' own decoding, or of Arrow's `take`.
        words[at[:-1]] = self._heads.take(ids)
        written = _WORD
        long = np.flatnonzero(sizes > written)
        while len(long):
            # The last word of a long piece ends where the piece does, so it covers nothing.
            skip = np.minimum(written, sizes[long] - _WORD)
            words[at[long] + skip] = _words(self._data)[self._starts[ids[long]] + skip]
            written += _WORD
            long = long[sizes[long] > written]
        return data[: at[-1]], at
