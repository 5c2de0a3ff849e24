"""Fold the text that ids spell, without decoding them: each id's piece is folded once, and then only copied."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardsmith.core.batch import Flags, Ids, Offsets, as_binary, offsets_of, raw_bytes
from shardsmith.tokenizer.backend import Backend
from shardsmith.tokenizer.kernels.compiled.layout import PADDING, WINDOW, Bytes, Longs
from shardsmith.tokenizer.vocabulary import Vocabulary
from shardsmith.words.characters import Style as Style
from shardsmith.words.characters import fold_characters
from shardsmith.words.layout import LONGEST_CHARACTER, ROW, UNLISTED
from shardsmith.words.machine_code import load_loops

_LOOPS = "shardsmith.words.loops"
# Room for the folded text is first guessed at this many bytes for each id, and doubled until the text fits.
_USUAL_BYTES = 6


class Folder:
    """Folds the ids of one tokenizer in one style. Threads may share it.

    With `Style.WORDS`, the ids of "Don’t PANIC!" fold to `b"don t panic "`, whichever tokenizer made them. Special
    tokens count as spaces. Without a tokenizer, the ids are the bytes of UTF-8 text.
    """

    def __init__(self, backend: Backend | None, style: Style, vocabulary: Vocabulary | None = None) -> None:
        """A caller that has built the tokenizer's `vocabulary` already can save that time."""
        self._style = style
        self._characters = fold_characters(style)
        if backend:
            pieces = _spell_pieces(backend, vocabulary or backend.build_vocabulary())
        else:
            pieces = as_binary(np.arange(256, dtype=np.uint8), np.arange(257))
        data, starts = raw_bytes(pieces)
        self._pieces = data.copy(), starts
        self._size = len(pieces)
        # While no piece is listed, the loop folds each one character by character. That gives the rows.
        self._rows = np.full(self._size * ROW, UNLISTED, np.uint8)
        text, bounds = self.fold(np.arange(self._size), np.arange(self._size + 1))
        rows = np.lib.stride_tricks.sliding_window_view(np.append(text, np.zeros(ROW, np.uint8)), ROW)[bounds[:-1]]
        sizes = np.diff(bounds)
        rows[:, -1] = np.where((sizes < ROW) & _are_whole(data, starts), sizes, UNLISTED)
        self._rows = rows.ravel()

    def fold(self, ids: Ids, offsets: Offsets) -> tuple[Bytes, Offsets]:
        """Return the folded UTF-8 of all sequences, and where each one starts. Words are parted by spaces."""
        text, bounds = self._fold_padded(ids, offsets)
        return text[: bounds[-1]], bounds

    def hash_words(self, ids: Ids, offsets: Offsets) -> tuple[Longs, Offsets]:
        """Return a 64-bit hash of each folded word, and where each sequence's words start."""
        text, bounds = self._fold_padded(ids, offsets)
        hashes = np.empty(bounds[-1] // 2 + len(bounds), np.int64)
        word_offsets = np.zeros(len(bounds), np.int64)
        scratch = np.empty(WINDOW + PADDING, np.uint8), np.empty(WINDOW + PADDING, np.uint16)
        count = load_loops(_LOOPS)["hash_words"](text, bounds, len(bounds) - 1, *scratch, hashes, word_offsets)
        return hashes[:count], word_offsets

    def locate(self, ids: Ids) -> Offsets:
        """Return where each id of one sequence starts in its folded text, followed by the text's size."""
        return self._fold_padded(ids, np.arange(len(ids) + 1), is_one_text=True)[1]

    def _fold_padded(self, ids: Ids, offsets: Offsets, is_one_text: bool = False) -> tuple[Bytes, Offsets]:
        ids, offsets = np.ascontiguousarray(ids, np.int32), np.ascontiguousarray(offsets, np.int64)
        if offsets.min() < 0 or offsets.max() > len(ids):
            raise IndexError("The offsets lie outside the ids.")
        tables = self._rows, *self._pieces, self._size, *self._characters
        flags = self._style is not Style.LETTERS, is_one_text
        bounds = np.zeros(len(offsets), np.int64)
        room = _USUAL_BYTES * len(ids)
        while True:
            text = np.empty(room + LONGEST_CHARACTER + ROW, np.uint8)
            if load_loops(_LOOPS)["fold_ids"](ids, offsets, len(offsets) - 1, *tables, *flags, text, room, bounds) >= 0:
                return text, bounds
            room *= 2


def _spell_pieces(backend: Backend, vocabulary: Vocabulary) -> pa.Array:
    """Return the bytes of each id, with a space wherever the tokenizer's decoder would part two words."""
    pieces = as_binary(vocabulary.pieces, vocabulary.starts)
    if not backend.joins_pieces:
        pieces = pa.array(_add_spaces(backend, pieces.to_pylist()), pa.large_binary())
    is_special = np.isin(np.arange(vocabulary.size), list(backend.special.values()))
    return pc.if_else(is_special, pa.scalar(b" ", pa.large_binary()), pieces)


def _add_spaces(backend: Backend, pieces: list[bytes]) -> list[bytes]:
    """WordPiece marks the pieces that go on with a word, and some BPE models mark the pieces that end a word."""
    settings = backend.canonical_spec().settings
    prefix, suffix = settings.get("continuing_subword_prefix"), settings.get("end_of_word_suffix")
    tokens = (backend.id_to_token(id) or "" for id in range(len(pieces)))
    if prefix:
        return [
            piece if token.startswith(prefix) else b" " + piece for token, piece in zip(tokens, pieces, strict=True)
        ]
    if suffix:
        return [piece + b" " if token.endswith(suffix) else piece for token, piece in zip(tokens, pieces, strict=True)]
    return [b" " + piece for piece in pieces] if backend.kind == "WordLevel" else pieces


def _are_whole(data: Bytes, starts: Offsets) -> Flags:
    """Flag the pieces that neither start nor end inside a character."""
    is_inner = (data & 0xC0) == 0x80
    announced = (data >= 0xC0).astype(np.int8) + (data >= 0xE0) + (data >= 0xF0)
    is_balanced = np.diff(offsets_of(announced - is_inner)[starts]) == 0
    is_whole: Flags = is_balanced & ~np.append(is_inner, False)[starts[:-1]]
    return is_whole
