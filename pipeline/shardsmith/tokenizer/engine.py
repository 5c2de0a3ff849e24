"""From a column of texts to flat ids, with as little work for each row as the library allows."""

import random
from collections.abc import Callable
from functools import cached_property
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardsmith.batch import Ids, Offsets, offsets_of, raw_bytes
from shardsmith.tokenizer import library
from shardsmith.tokenizer.backend import LibraryError, library_errors
from shardsmith.tokenizer.file import Sections, added_token, parsed
from shardsmith.tokenizer.patterns import FRAGMENTS

Encode = Callable[[pa.Array], tuple[Ids, Offsets]]

SEPARATOR = "\x05"
"""Neither a space nor part of a word, so to any added token beside it, it is like the end of the text."""

# A row costs as much as 200 bytes of text do. Joining has a cost for each token, so it pays only below this.
_SHORT_ROW = 400
# By then the rows have cost about as much as compiling a second tokenizer does.
_ROWS_BEFORE_JOINING = 200_000
_JOINED_ROWS = 512


def compiled_from(spec: Sections) -> library.Compiled:
    return library.parse(msgspec.json.encode(spec)).compile()


def agree(first: Encode, second: Encode, texts: list[str]) -> bool:
    """On these texts, and on mixtures of everything that is hard to split."""
    seeded = random.Random(0)
    mixed = ["".join(seeded.choices(FRAGMENTS, k=seeded.randrange(8))) for _ in range(3000)]
    column = pa.array(texts + mixed, pa.large_string())
    return all(map(np.array_equal, first(column), second(column)))


class Engine:
    def __init__(self, spec: Sections, compiled: library.Compiled) -> None:
        self._spec, self._compiled = spec, compiled
        self._short_rows = 0

    def encode(self, texts: pa.Array) -> tuple[Ids, Offsets]:
        data, _ = raw_bytes(texts)
        if len(data) < _SHORT_ROW * len(texts) and not library.IS_OLD:
            self._short_rows += len(texts)
            if self._short_rows > _ROWS_BEFORE_JOINING and self._joining and not (data == ord(SEPARATOR)).any():
                return self._joining(texts)
        return self._encode_each(texts)

    def _encode_each(self, texts: pa.Array) -> tuple[Ids, Offsets]:
        return library.encode(self._compiled, texts.to_pylist())

    @cached_property
    def _joining(self) -> Encode | None:
        """The library encodes the text between two added tokens as it would a whole text. So one can part rows."""
        added: list[dict[str, Any]] = parsed(self._spec, "added_tokens") or []
        spaces = parsed(self._spec, "piece_normalizer")
        if any(SEPARATOR in token["content"] for token in added):
            return None
        if spaces and spaces.get("prepend") == "first":
            # Every row is a first, and only rows may then start after an added token.
            if parsed(self._spec, "normalizer") or not all(token["special"] for token in added):
                return None
            spaces = spaces | {"prepend": "always"}
        parting = added_token(SEPARATOR, self._compiled.get_vocab_size(), special=False)
        try:
            with library_errors():
                compiled = compiled_from(self._spec | {"added_tokens": [*added, parting], "piece_normalizer": spaces})
                separator = compiled.token_to_id(SEPARATOR)

                def encode(texts: pa.Array) -> tuple[Ids, Offsets]:
                    return _encode_joined(compiled, separator, texts) or self._encode_each(texts)

                probes = [edge + token["content"] + edge for token in added for edge in ("", " ", "a")]
                return encode if agree(encode, self._encode_each, probes) else None
        except LibraryError:
            return None


def _encode_joined(compiled: library.Compiled, separator: int | None, texts: pa.Array) -> tuple[Ids, Offsets] | None:
    """None if some text has become the separator's id."""
    nothing, mark = (pa.scalar(text, pa.large_string()) for text in ("", SEPARATOR))
    data, starts = raw_bytes(pc.binary_join_element_wise(texts, nothing, mark))
    cuts = np.append(starts[:-1:_JOINED_ROWS], starts[-1])
    ids, _ = library.encode(compiled, as_texts(data, cuts).to_pylist())
    is_text = ids != separator
    ends = np.flatnonzero(~is_text)
    if len(ends) != len(texts):
        return None
    return ids[is_text], offsets_of(np.diff(ends, prepend=-1) - 1)


def as_texts(data: np.ndarray, starts: Offsets) -> pa.Array:
    """The inverse of `raw_bytes`."""
    return pa.Array.from_buffers(pa.large_string(), len(starts) - 1, [None, pa.py_buffer(starts), pa.py_buffer(data)])
