"""Speed up short rows for a tokenizer that has no word cache, such as BERT's or T5's.

A row costs the library as much as 200 bytes of text do. The library encodes the text between two added tokens as it
would a whole text, so many rows can go in one call with a private added token between them.
"""

import random
import threading
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardsmith.core.batch import Ids, Offsets, as_texts, offsets_of, raw_bytes
from shardsmith.tokenizer.failures import LibraryError
from shardsmith.tokenizer.files.patterns import FRAGMENTS
from shardsmith.tokenizer.files.tokenizer_json import Sections, added_token, parsed
from shardsmith.tokenizer.kernels import library, native

SEPARATOR = "\x05"
"""This is neither a space nor part of a word, so an added token beside it acts as it does at the end of a text."""

# Joining has a cost for each token, so it pays only for rows of fewer bytes than this.
_SHORT_ROW = 400
# This many rows cost about as much as compiling a second tokenizer does.
_ROWS_BEFORE_JOINING = 200_000
_JOINED_ROWS = 512
_SAMPLE_ROWS = 32


class RowJoiner:
    """Compiles a tokenizer that has the separator once enough short rows have come, and encodes with it."""

    def __init__(self, spec: Sections, original: library.Compiled) -> None:
        self._spec, self._original = spec, original
        self._lock = threading.Lock()
        self._rows = 0
        self._is_prepared = False
        self._compiled: library.Compiled | None = None

    def is_worth_using(self, texts: pa.Array) -> bool:
        """Count short rows, and return whether these are short and enough of them have come."""
        # With tokenizers 0.x, nearly all the time goes to the text itself.
        if library.IS_OLD or len(raw_bytes(texts)[0]) >= _SHORT_ROW * len(texts):
            return False
        self._rows += len(texts)
        return self._rows > _ROWS_BEFORE_JOINING and native.mode() != "off"

    def encode(self, texts: pa.Array) -> tuple[Ids, Offsets] | None:
        """Return None if these texts cannot be joined."""
        with self._lock, suppress(LibraryError):
            if not self._is_prepared:
                self._is_prepared = True
                self._compiled = self._compile()
        if self._compiled is None or (raw_bytes(texts)[0] == ord(SEPARATOR)).any():
            return None
        joined = _encode_joined(self._compiled, texts)
        if joined:
            self._check_sample(texts, *joined)
        return joined

    def _check_sample(self, texts: pa.Array, ids: Ids, offsets: Offsets) -> None:
        """Compare the ids of some rows with those that the library gives for each row alone."""
        rows = random.Random(len(ids)).sample(range(len(texts)), min(len(texts), _SAMPLE_ROWS))
        for row in rows:
            text = texts[row].as_py()
            if not np.array_equal(library.encode(self._original, [text])[0], ids[offsets[row] : offsets[row + 1]]):
                native.stop_on_difference("Joining short rows", text.encode())

    def _compile(self) -> "library.Compiled | None":
        """Return None unless the new tokenizer gives the original's ids on text that is hard to split."""
        added: list[dict[str, Any]] = parsed(self._spec, "added_tokens") or []
        spaces = parsed(self._spec, "piece_normalizer")
        if any(SEPARATOR in token["content"] for token in added):
            return None
        if spaces and spaces.get("prepend") == "first":
            # Every row needs the space of a first piece, so nothing but a row may start after an added token.
            if parsed(self._spec, "normalizer") or not all(token["special"] for token in added):
                return None
            spaces = spaces | {"prepend": "always"}
        separator = added_token(SEPARATOR, self._original.get_vocab_size(), special=False)
        compiled = library.compile_spec(self._spec | {"added_tokens": [*added, separator], "piece_normalizer": spaces})
        seeded = random.Random(0)
        probes = [edge + token["content"] + edge for token in added for edge in ("", " ", "a")]
        probes += ["".join(seeded.choices(FRAGMENTS, k=seeded.randrange(8))) for _ in range(3000)]
        joined = _encode_joined(compiled, pa.array(probes, pa.large_string()))
        return compiled if joined and all(map(np.array_equal, joined, library.encode(self._original, probes))) else None


def _encode_joined(compiled: library.Compiled, texts: pa.Array) -> tuple[Ids, Offsets] | None:
    """Return None if some text has become the separator's id."""
    nothing, separator = (pa.scalar(text, pa.large_string()) for text in ("", SEPARATOR))
    data, starts = raw_bytes(pc.binary_join_element_wise(texts, nothing, separator))
    bounds = np.append(starts[:-1:_JOINED_ROWS], starts[-1])
    ids, _ = library.encode(compiled, as_texts(data, bounds).to_pylist())
    is_text = ids != compiled.token_to_id(SEPARATOR)
    ends = np.flatnonzero(~is_text)
    if len(ends) != len(texts):
        return None
    return ids[is_text], offsets_of(np.diff(ends, prepend=-1) - 1)
