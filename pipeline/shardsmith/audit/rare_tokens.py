"""For `verify --deep`: list the ids that the data holds too seldom for a model to learn them."""

import re

import numpy as np
from numpy.typing import NDArray

from shardsmith.core.batch import Offsets
from shardsmith.core.errors import some_of
from shardsmith.core.results import Verification
from shardsmith.tokenizer.encoder import Encoder

RARE_BELOW = 10
"""An id is rare if it occurs fewer times than this."""

_ADDED_IN_THE_NOTE, _EXAMPLES_IN_A_NOTE = 50, 3
# Many tokenizers set hundreds of ids aside for later, and those must not crowd out the tokens that are meant for use.
_PLACEHOLDER = re.compile(r"reserved|unused|extra_id|dummy|place.?holder|control_\d|special_\d", re.IGNORECASE)


def cap_counts(counts: Offsets) -> NDArray[np.uint8]:
    """Shrink a unit's count of each id for the way to the driver. Only counts below `RARE_BELOW` matter there."""
    return np.minimum(counts, RARE_BELOW).astype(np.uint8)


def describe_rare_tokens(counts: Offsets, encoder: Encoder, report: Verification) -> None:
    """Enter the ids that never or hardly ever occur, with the added tokens first, and a note on each group."""
    is_rare = counts < RARE_BELOW
    is_rare[encoder.vocabulary.gaps] = False
    added = [(text, id) for text, id in encoder.backend.added.items() if is_rare[id]]
    added.sort(key=lambda token: (bool(_PLACEHOLDER.search(token[0])), token[1]))
    added_ids = np.array([id for _, id in added], np.int64)
    is_rare[added_ids] = False
    others = np.flatnonzero(is_rare)
    ids = np.concatenate([added_ids, others])
    report.unused_ids, report.rare_ids = ids[counts[ids] == 0].tolist(), ids[counts[ids] > 0].tolist()
    if added:
        in_use = sum(not _PLACEHOLDER.search(text) for text, _ in added)
        most = min(in_use + _EXAMPLES_IN_A_NOTE, _ADDED_IN_THE_NOTE)
        names = some_of((_name(text, id, counts) for text, id in added), most)
        report.notes.append(
            f"{len(added):,} added token(s) occur fewer than {RARE_BELOW} times, so this data does not train them: "
            f"{names}."
        )
    if len(others):
        # The lowest ids are often single bytes, which make poor examples.
        rarest = others[np.lexsort([-others, counts[others]])[:_EXAMPLES_IN_A_NOTE]]
        pieces = encoder.vocabulary.decode_bytes(rarest, np.arange(len(rarest) + 1)).to_pylist()
        texts = [piece.decode(errors="replace") for piece in pieces]
        names = ", ".join(_name(text, id, counts) for text, id in zip(texts, rarest.tolist(), strict=True))
        unused = np.count_nonzero(counts[others] == 0)
        report.notes.append(
            f"Of the ordinary tokens, {unused:,} never occur and {len(others) - unused:,} occur fewer than "
            f"{RARE_BELOW} times, such as {names}. The result's `unused_ids` and `rare_ids` have them all."
        )


def _name(text: str, id: int, counts: Offsets) -> str:
    return f"{text!r} = {id} ({f'{counts[id]}x' if counts[id] else 'never'})"
