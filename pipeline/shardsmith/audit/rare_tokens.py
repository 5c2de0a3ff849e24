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

_ADDED_IN_THE_NOTE, _OTHERS_IN_THE_NOTE = 20, 5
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
        names = some_of((_name(text, id, counts) for text, id in added), _ADDED_IN_THE_NOTE)
        report.notes.append(
            f"{len(added):,} added token(s) occur fewer than {RARE_BELOW} times, so this data does not train them: "
            f"{names}."
        )
    if len(others):
        rarest = others[counts[others].argsort(kind="stable")[:_OTHERS_IN_THE_NOTE]].tolist()
        names = ", ".join(_name(encoder.backend.id_to_token(id) or "", id, counts) for id in rarest)
        unused = np.count_nonzero(counts[others] == 0)
        report.notes.append(
            f"Of the ordinary tokens, {unused:,} never occur and {len(others) - unused:,} occur fewer than "
            f"{RARE_BELOW} times, such as {names}. The result's `unused_ids` and `rare_ids` have them all."
        )


def _name(text: str, id: int, counts: Offsets) -> str:
    return f"{text!r} = {id} ({f'{counts[id]}x' if counts[id] else 'never'})"
