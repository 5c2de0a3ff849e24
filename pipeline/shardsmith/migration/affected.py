"""Find the stored rows that a tokenizer change may affect, without decoding most of them."""

import numpy as np
import pyarrow.compute as pc

from shardsmith.core.batch import Batch, Flags, Offsets, offsets_of
from shardsmith.migration.change import Change
from shardsmith.tokenizer.vocabulary import Vocabulary

# With more needles than this, nearly every document holds one, and searching costs more than encoding.
_MOST_NEEDLES = 2000
_LONGEST_NEEDLE = 200
_BITS = 15
_TAINTED = 1 << _BITS


class AffectedRowFinder:
    """Flags the rows that hold a tainted id, a newly merged pair or a needle of a `Change`."""

    def __init__(self, change: Change, vocabulary: Vocabulary) -> None:
        needles = sorted(needle[:_LONGEST_NEEDLE] for needle in change.needles)
        is_unsearchable = len(needles) > _MOST_NEEDLES or b"" in needles
        self._everything = change.everything or change.decodes_otherwise or is_unsearchable
        self._inexact, self._vocabulary, self._active = change.inexact, vocabulary, change.is_partial
        if self._everything or not self._active:
            return
        self._pattern = "|".join("".join(f"\\x{byte:02x}" for byte in needle) for needle in needles)
        self._reach = max(map(len, needles), default=0)
        self._pairs = np.array(sorted(left * vocabulary.size + right for left, right in change.pairs), np.int64)
        # Decoding every row would cost a quarter of a fresh run. So each id has bits for the needles and pairs that
        # can start in it, and bits for those that it can continue. Only neighbours that share a bit are looked at.
        starts, continues = np.zeros((2, vocabulary.size), np.uint16)
        for number, (left, right) in enumerate(sorted(change.pairs)):
            starts[left] |= 1 << number % _BITS
            continues[right] |= 1 << number % _BITS
        if needles:
            self._set_needle_bits(needles, starts, continues)
        starts[list(change.tainted)] |= _TAINTED
        self._bits = starts.astype(np.uint32) | (continues.astype(np.uint32) | _TAINTED) << 16

    def _set_needle_bits(self, needles: list[bytes], starts: np.ndarray, continues: np.ndarray) -> None:
        size = self._vocabulary.size
        decoded = self._vocabulary.decode_bytes(np.arange(size), np.arange(size + 1))
        starts[np.array(pc.match_substring_regex(decoded, self._pattern))] |= _TAINTED
        heads: dict[bytes, int] = {}
        tails: dict[bytes, int] = {}
        parts_of_tails: dict[bytes, int] = {}
        for number, needle in enumerate(needles):
            for cut in range(1, len(needle)):
                bit, head, tail = 1 << (number + cut) % _BITS, needle[:cut], needle[cut:]
                heads[head], tails[tail] = heads.get(head, 0) | bit, tails.get(tail, 0) | bit
                for end in range(len(tail)):
                    parts_of_tails[tail[:end]] = parts_of_tails.get(tail[:end], 0) | bit
        last_bytes, first_bytes = {head[-1:] for head in heads}, {b"", *(tail[:1] for tail in tails)}
        for id, token in enumerate(decoded.to_pylist()):
            if token[-1:] in last_bytes:
                starts[id] |= np.uint16(_any_of(heads, [token[at:] for at in range(len(token))]))
            if token[:1] in first_bytes:
                within = parts_of_tails.get(token, 0)
                continues[id] |= np.uint16(within | _any_of(tails, [token[: at + 1] for at in range(len(token))]))

    def find(self, batch: Batch) -> Flags:
        if self._everything or not self._active or not len(batch.ids):
            return np.full(len(batch), self._everything)
        starts, continues = self._bits.take(batch.ids).view(np.uint16).reshape(-1, 2).T
        agreed = np.append(starts[:-1] & continues[1:], starts[-1] & _TAINTED)
        at = np.flatnonzero(agreed > 0)
        tainted = agreed[at] >= _TAINTED
        found = batch.holding(at[tainted])
        at = at[~tainted]
        if len(self._pairs):
            joins = np.isin(batch.ids[at].astype(np.int64) * self._vocabulary.size + batch.ids[at + 1], self._pairs)
            found |= batch.holding(at[joins])
        if self._reach and len(at := at[~found[batch.rows_of(at)]]):
            found |= self._contains_needle(batch, at)
        return found | ~batch.flags("exact") if self._inexact else found

    def _contains_needle(self, batch: Batch, at: Offsets) -> Flags:
        if len(at) * self._reach > len(batch.ids):
            decoded = self._vocabulary.decode_bytes(batch.ids, batch.offsets)
            return np.array(pc.match_substring_regex(decoded, self._pattern))
        ids = batch.ids.take(at[:, None] + np.arange(self._reach), mode="clip").ravel()
        decoded = self._vocabulary.decode_bytes(ids, offsets_of(np.full(len(at), self._reach)))
        return batch.holding(at[np.array(pc.match_substring_regex(decoded, self._pattern))])


def _any_of(bits: dict[bytes, int], keys: list[bytes]) -> int:
    found = 0
    for key in keys:
        found |= bits.get(key, 0)
    return found
