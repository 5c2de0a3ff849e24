"""A search for a few rare strings in many texts."""

import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardsmith.core.batch import Flags, raw_bytes


class MultiPatternSearch:
    """Finds the texts that spell any of some tokens."""

    def __init__(self, tokens: list[str]) -> None:
        spellings = [text.encode() for text in tokens]
        self._spelling = re.compile(b"|".join(map(re.escape, spellings)))
        seconds: dict[bytes, set[bytes]] = {}
        for spelling in spellings:
            seconds.setdefault(spelling[:1], set()).add(spelling[1:2])
        self._openings = [f"{_escape(first)}(?:{'|'.join(map(_escape, rest))})" for first, rest in seconds.items()]

    def find_any(self, texts: pa.Array) -> Flags:
        # A search of every text would cost as much as the round trip. Arrow finds a pattern that has one first
        # byte as fast as it reads memory, and the first two bytes of the spellings leave few texts to search.
        data, starts = raw_bytes(texts)
        spelled = np.zeros(len(texts), bool)
        for opening in self._openings:
            has_opening = pc.match_substring_regex(texts.view(pa.large_binary()), opening)
            for row in pc.indices_nonzero(has_opening).to_pylist():
                spelled[row] = self._spelling.search(data.data, starts[row], starts[row + 1]) is not None
        return spelled


def _escape(data: bytes) -> str:
    return "".join(f"\\x{byte:02x}" for byte in data)
