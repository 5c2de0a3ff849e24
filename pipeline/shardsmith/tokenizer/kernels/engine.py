"""From a column of texts to flat ids, with as little work for each row as the library allows."""

import random
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardsmith.core.batch import Ids, Offsets, as_texts, offsets_of, raw_bytes
from shardsmith.tokenizer.failures import LibraryError
from shardsmith.tokenizer.files.patterns import FRAGMENTS
from shardsmith.tokenizer.files.tokenizer_json import Sections, added_token, parsed
from shardsmith.tokenizer.kernels import library

Encode = Callable[[pa.Array], tuple[Ids, Offsets]]

SEPARATOR = "\x05"
"""Neither a space nor part of a word, so to any added token beside it, it is like the end of the text."""

# A row costs as much as 200 bytes of text do. Joining has a cost for each token, so it pays only below this.
_SHORT_ROW = 400
# By then the rows have cost about as much as compiling a second tokenizer does.
_ROWS_BEFORE_JOINING = 200_000
_JOINED_ROWS = 512


def compiled_from(spec: Sections) -> library.Compiled:
    return library.compile_parsed(library.parse(msgspec.json.encode(spec)))


def agree(first: Encode, second: Encode, texts: list[str]) -> bool:
    """On these texts, and on mixtures of everything that is hard to split."""
    seeded = random.Random(0)
    mixed = ["".join(seeded.choices(FRAGMENTS, k=seeded.randrange(8))) for _ in range(3000)]
    column = pa.array(texts + mixed, pa.large_string())
    return all(map(np.array_equal, first(column), second(column)))


class Shortcut:
    """A faster way to encode that is dear to prepare. So that is done once, when enough work has come to repay it."""

    def __init__(self, prepare: Callable[[], Encode | None], worth: int) -> None:
        self._prepare: Callable[[], Encode | None] | None = prepare
        self._worth = worth
        self._encode: Encode | None = None
        self._lock = threading.Lock()

    def given(self, work: int) -> Encode | None:
        """None while it is too early, or if this tokenizer has no such way."""
        with self._lock:
            self._worth -= work
            # With 0.x nearly all the time goes to what no shortcut avoids.
            if self._worth < 0 and self._prepare and not library.IS_OLD:
                prepare, self._prepare = self._prepare, None
                with suppress(LibraryError):
                    self._encode = prepare()
            return self._encode


class Engine:
    def __init__(self, spec: Sections, compiled: library.Compiled) -> None:
        # No bound method, as a cycle would keep hundreds of megabytes until the next full collection.
        self._plain: Encode = lambda texts: library.encode(compiled, texts.to_pylist())
        prepare = partial(_joining, spec, compiled, self._plain)
        self._joining = Shortcut(prepare, _ROWS_BEFORE_JOINING)

    def encode(self, texts: pa.Array) -> tuple[Ids, Offsets]:
        data, _ = raw_bytes(texts)
        joining = self._joining.given(len(texts)) if len(data) < _SHORT_ROW * len(texts) else None
        return joining(texts) if joining and not (data == ord(SEPARATOR)).any() else self._plain(texts)


def _joining(spec: Sections, original: library.Compiled, plain: Encode) -> Encode | None:
    """The library encodes the text between two added tokens as it would a whole text. So one can part rows."""
    added: list[dict[str, Any]] = parsed(spec, "added_tokens") or []
    spaces = parsed(spec, "piece_normalizer")
    if any(SEPARATOR in token["content"] for token in added):
        return None
    if spaces and spaces.get("prepend") == "first":
        # Every row is a first, and only rows may then start after an added token.
        if parsed(spec, "normalizer") or not all(token["special"] for token in added):
            return None
        spaces = spaces | {"prepend": "always"}
    parting = added_token(SEPARATOR, original.get_vocab_size(), special=False)
    compiled = compiled_from(spec | {"added_tokens": [*added, parting], "piece_normalizer": spaces})
    separator = compiled.token_to_id(SEPARATOR)

    def encode(texts: pa.Array) -> tuple[Ids, Offsets]:
        return _encode_joined(compiled, separator, texts) or plain(texts)

    probes = [edge + token["content"] + edge for token in added for edge in ("", " ", "a")]
    return encode if agree(encode, plain, probes) else None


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
