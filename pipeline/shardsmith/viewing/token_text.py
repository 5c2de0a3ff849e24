"""Decode ids for display, one token at a time, with an output's frozen tokenizer."""

import codecs

import numpy as np

from shardsmith.core.batch import Flags, Ids, among
from shardsmith.dataset.reader import DatasetReader
from shardsmith.tokenizer.frozen import load_decoder


class TokenDecoder:
    def __init__(self, output: DatasetReader) -> None:
        self._backend = backend = load_decoder(output)
        self._vocabulary = backend.build_vocabulary()
        special = {*backend.special.values(), backend.unknown_id, output.head.recipe.bos_id, output.head.recipe.eos_id}
        self._special = {id for id in special if id is not None}

    def is_special(self, id: int) -> bool:
        return id in self._special

    def tokens(self, ids: Ids) -> list[str]:
        """Return each token's text. A character goes to the token that completes it, and stray bytes are escaped."""
        decoder = codecs.getincrementaldecoder("utf-8")("backslashreplace")
        texts = [""]
        for id, piece in zip(ids.tolist(), self._pieces(ids), strict=True):
            if piece is None:
                texts[-1] += decoder.decode(b"", final=True)
            texts.append(self._name(id) if piece is None else decoder.decode(piece))
        texts[-1] += decoder.decode(b"", final=True)
        return texts[1:]

    def text(self, ids: Ids, tokens: list[str]) -> str:
        if self._backend.joins_pieces or not self._known(ids).all():
            return "".join(tokens)
        return self._backend.decode(ids)

    def plain_text(self, ids: Ids) -> str:
        """Decode all ids but the special ones at once."""
        return self._backend.decode(ids[self._known(ids) & ~among(ids, sorted(self._special))])

    def _known(self, ids: Ids) -> Flags:
        return (ids >= 0) & (ids < self._vocabulary.size) & ~among(ids, self._vocabulary.gaps)

    def _pieces(self, ids: Ids) -> list[bytes | None]:
        """Return each token's bytes, or None if its name is shown. WordPiece needs all names, for their `##`."""
        plain = self._known(ids) & ~among(ids, sorted(self._special)) & self._backend.joins_pieces
        pieces = self._vocabulary.decode_bytes(np.where(plain, ids, 0), np.arange(len(ids) + 1)).to_pylist()
        return [piece if is_plain else None for piece, is_plain in zip(pieces, plain.tolist(), strict=True)]

    def _name(self, id: int) -> str:
        return self._backend.id_to_token(id) or f"<no token has the id {id}>"
