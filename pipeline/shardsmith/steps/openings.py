"""Check that each trained span of a stored conversation starts where the assistant starts to write."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from shardsmith.core.batch import Batch, Ids, Offsets, offsets_of, raw_bytes
from shardsmith.tokenizer.vocabulary import Vocabulary

SPECIAL = b"\xff"
"""This byte replaces the first byte of each special token, to tell the token from a message that quotes its text."""
# Tags, and special tokens in their usual form or as the sentinels that `run` uses.
_TAGS = re.compile(rb"(?:\xff\x8f\xbf\xbe\xf4[\x80-\xbf]{3}|[<\[\xff][^<>\[\]\xff]{0,60}[>\]])*")
_REASONING_END = re.compile(rb"/[\w:|]*think[\w:]*[>\]]\s*\Z", re.IGNORECASE)
_SLACK = 64


@dataclass(frozen=True)
class Openings:
    """What a template writes before the assistant's text. Special tokens are written with `SPECIAL`."""

    special: Ids
    header: bytes
    """A pattern for what opens an assistant's turn."""
    resumptions: tuple[bytes, ...]
    """Patterns for text after which the assistant continues without a header, such as the end of a tool's result."""
    lead_ins: tuple[bytes, ...]
    """What may stand between a header or resumption and the assistant's text, with whitespace removed."""
    foreign: tuple[bytes, ...]
    """Patterns for what opens a turn of the user or of a tool."""
    prompt_ids: Ids
    """The tokens that open turns of the user or of a tool, and never of the assistant."""
    reach: int
    """The most bytes from the start of a header to the assistant's text."""
    headless: bool
    """Whether a turn that follows a stop token may have no header."""
    closers: tuple[bytes, ...]
    """The closing tokens, if every real header follows one of them. A header anywhere else is a quotation."""
    joins: bool
    """Whether the template may run two messages of the assistant together."""


def find_misplaced(
    batch: Batch, starts: Offsets, stops: Offsets, openings: Openings, vocabulary: Vocabulary, is_ours: bool
) -> Offsets:
    """Return the `starts` that open no turn of the assistant. `stops` are the positions of all stop tokens."""
    at = offsets_of(vocabulary.sizes.take(batch.ids))
    decoded = raw_bytes(vocabulary.decode_bytes(batch.ids, batch.offsets))[0].copy()
    decoded[at[batch.positions(openings.special)]] = SPECIAL[0]
    data = decoded.tobytes()
    header = re.compile(openings.header)
    opener = re.compile(b"|".join([openings.header, *openings.resumptions]))
    foreign = re.compile(rb"\s*(?:" + (b"|".join(openings.foreign) or b"(?!)") + b")")
    reach = openings.reach + _SLACK

    def openers(start: int, end: int, row_start: int) -> Iterator[re.Match[bytes]]:
        for found in opener.finditer(data, max(start, row_start), end):
            if openings.closers and header.fullmatch(found[0]):
                before = data[max(found.start() - _SLACK, row_start) : found.start()].strip()
                opens_row = found.start() - row_start <= _SLACK and _TAGS.fullmatch(before)
                if not (opens_row or before.endswith(openings.closers)):
                    continue
            yield found

    def opens_turn(byte: int, row_start: int, after_stop: int, next_stop: int) -> bool:
        for found in openers(byte - reach, byte + reach, row_start):
            if found.start() > byte:
                if not data[byte : found.start()].strip():
                    return True
                break
            between = b"".join(data[found.end() : byte].split())
            if not between or any(each.startswith(between) for each in openings.lead_ins):
                return True
            if after_stop <= found.end() and _TAGS.fullmatch(between):
                return True
        if _REASONING_END.search(data, max(byte - _SLACK, row_start), byte):
            # A mask may leave out the reasoning, and start with the answer.
            earlier_ends = [found.end() for found in openers(after_stop - reach, byte, row_start)]
            if earlier_ends and earlier_ends[-1] >= after_stop:
                return True
        if openings.joins:
            earlier = opener.match(data, max(data.rfind(SPECIAL, row_start, byte), row_start))
            # Text that is untrained after a header is more often another tool's slip than a message of its own.
            if earlier and (is_ours or not header.fullmatch(earlier[0])):
                return True
        if not openings.headless or data[after_stop:byte].strip():
            return False
        return not (foreign.match(data, byte) or header.search(data, byte, next_stop))

    floor = batch.offsets[batch.rows_of(starts)]
    following = stops.searchsorted(starts)
    # The first token of a row is usually its BOS, so it never counts as text.
    after_stop = np.maximum(np.append(-1, stops)[following] + 1, np.minimum(floor + 1, starts))
    next_stop = np.append(stops, len(batch.ids))[following]
    columns = (at[each].tolist() for each in (starts, floor, after_stop, next_stop))
    return np.compress(~np.fromiter(map(opens_turn, *columns), bool, len(starts)), starts)
