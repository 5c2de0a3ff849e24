"""Sentinels: private two-character names for special tokens.

Only special tokens that the template itself writes are replaced by sentinels, and the encoder matches only sentinels.
So a message that quotes a special token stays text, and the whole rendering is still encoded at once.
"""

import re

import numpy as np
from numpy.typing import NDArray

from shardsmith.core.batch import Offsets

# Unicode sets this noncharacter aside for a program's internal use. A private-use character follows it.
LEAD = "\U0010fffe"
SENTINEL = re.compile(f"{LEAD}[\U00100000-\U0010fffd]")
MAX_SENTINELS = 0xFFFE
_LEAD_BYTES = np.frombuffer(LEAD.encode() + b"\xf4", np.uint8)


class Sentinels:
    """Translates between the texts of special tokens and their sentinels."""

    def __init__(self, tokens: dict[str, int]) -> None:
        self.names = {text: LEAD + chr(0x100000 + number) for number, text in enumerate(tokens)}
        self.ids = {self.names[text]: id for text, id in tokens.items()}
        self.token_pattern = re.compile("|".join(map(re.escape, sorted(tokens, key=len, reverse=True))))
        self._texts = {name: text for text, name in self.names.items()}

    def hide(self, text: str) -> str:
        return self.token_pattern.sub(lambda found: self.names[found[0]], text)

    def show(self, text: str) -> str:
        """Turn sentinels back into token texts, even where an error message has escaped them with `repr`."""
        text = re.sub(r"\\U0010fffe\\U(0010[0-9a-f]{4})", lambda found: LEAD + chr(int(found[1], 16)), text)
        return SENTINEL.sub(lambda found: self._texts.get(found[0], found[0]), text)


def find_sentinels(data: NDArray[np.uint8]) -> Offsets:
    """Return the byte offsets at which sentinels start in UTF-8 text."""
    at = np.flatnonzero(data == _LEAD_BYTES[0])
    ahead = data.take(at[:, None] + np.arange(8), mode="clip")
    last_two = (ahead[:, 5] == 0x8F) & (ahead[:, 6] == 0xBF) & (ahead[:, 7] >= 0xBE)
    return np.compress((ahead[:, :5] == _LEAD_BYTES).all(axis=1) & ~last_two & (at + 8 <= len(data)), at)
