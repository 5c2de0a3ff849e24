"""Steps for conversations that are already ids: each must end as its template does, and its mask must fit its turns."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import pyarrow.compute as pc

from shardsmith.core.batch import Batch, Flags, Ids, Offsets, among, offsets_of, raw_bytes, run_lengths
from shardsmith.core.columns import CHAT, ENDS, STARTS
from shardsmith.core.errors import DataError
from shardsmith.core.ledger import Ledger
from shardsmith.steps.labels import span_bounds
from shardsmith.tokenizer.vocabulary import Vocabulary

# Whitespace tokens that may follow a stop token.
_MOST_SPACING = 4
SPLIT_BY_EOS = (
    "a conversation with EOS before its end, and OLMo finds documents by EOS, so it would cut it there. "
    "Name a token that ends no turn with --eos, or choose another --format."
)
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


@dataclass(frozen=True)
class TurnRules:
    """What the steps in this module need to know about a chat template."""

    stops: Ids
    closer: int | None = None
    """The token with which the template ends the last turn."""
    header: str | None = None
    """A pattern for what opens an assistant's turn. None if there is no template."""
    openings: Openings | None = None
    """Where a trained span may start. None if that differs from turn to turn."""
    header_ids: Ids | None = None
    """A special token of the header, if it has any. No document holds that token by chance."""
    writes_bos: bool = True
    opens_with_eos: bool = False
    """Whether the template writes EOS first, as OLMo's do, whose BOS is the same token."""
    trailer: int | None = None
    """A special token that the template writes last, after the one that ends the last turn."""


def mark_conversations(batch: Batch, rules: TurnRules, eos: int, vocabulary: Vocabulary) -> Batch:
    """Mark the rows that are conversations.

    A row with no mask that ends in EOS is a document, whatever it quotes, unless its EOS follows a turn's stop token.
    """
    masked = _has_untrained(batch)
    if rules.header is None:
        found = masked & batch.holding(batch.positions(rules.stops[rules.stops != eos])) if masked.any() else masked
    else:
        found = np.ones(len(batch), bool)
        if batch.mask is None:
            found = (batch.lasts != eos) | _is_closed_twice(batch, rules, eos, vocabulary)
        if found.any():
            likely = _is_closed(batch, rules, vocabulary)
            if rules.header_ids is not None:
                likely |= batch.holding(batch.positions(rules.header_ids))
            found = masked | (found & likely)
        if found.any():
            some = batch.filter(found)
            texts = vocabulary.decode_bytes(some.ids, some.offsets)
            found[found] = np.array(pc.match_substring_regex(texts, rules.header))
    return batch.with_column(CHAT, found) if found.any() else batch


def _has_untrained(batch: Batch) -> Flags:
    """Flag the rows that leave a token untrained, not counting their first."""
    if batch.mask is None or not len(batch.mask):
        return np.zeros(len(batch), bool)
    return batch.count(~batch.mask) > ~batch.mask.take(batch.offsets[:-1], mode="clip")


def _skip_spacing(batch: Batch, at: Offsets, floor: Offsets, vocabulary: Vocabulary) -> Offsets:
    """Move each position back over whitespace tokens, but not below its `floor`."""
    for _ in range(_MOST_SPACING):
        at = at - ((at > floor) & vocabulary.is_blank[batch.ids_at(at)])
    return at


def _is_closed(batch: Batch, rules: TurnRules, vocabulary: Vocabulary) -> Flags:
    last = _skip_spacing(batch, batch.offsets[1:] - 1, batch.offsets[:-1], vocabulary)
    return among(batch.ids_at(last), rules.stops)


def _is_closed_twice(batch: Batch, rules: TurnRules, eos: int, vocabulary: Vocabulary) -> Flags:
    """Return the rows that end in EOS, whitespace and EOS, as a closed conversation does once EOS is appended."""
    if rules.closer != eos:
        return np.zeros(len(batch), bool)
    last = batch.offsets[1:] - 1
    before = last - run_lengths(batch.ids, last, -1, batch.lengths, batch.lasts == eos)
    spaced = _skip_spacing(batch, before, batch.offsets[:-1], vocabulary)
    closed: Flags = (spaced < before) & (batch.ids_at(spaced) == eos)
    return closed


def repair_turns(batch: Batch, rules: TurnRules, eos: int, vocabulary: Vocabulary, ledger: Ledger) -> Batch:
    """Remove a second EOS after the template's own, and train a stop token that follows trained text."""
    if not batch.has(CHAT):
        return batch
    last, chat = batch.offsets[1:] - 1, batch.flags(CHAT)
    closing = run_lengths(batch.ids, last, -1, batch.lengths, chat & (batch.lasts == eos))
    before = _skip_spacing(batch, last - closing, batch.offsets[:-1], vocabulary)
    second = (closing > 0) & (closing < batch.lengths) & (batch.ids_at(before) == eos)
    # Phi-3's template writes EOS after the last turn's stop token, which may be EOS as well.
    second &= not rules.trailer == rules.closer == eos
    ledger.repaired(batch, "double_eos_collapsed", second)
    batch = batch.trim(np.zeros(len(batch), np.int64), np.where(second, closing, 0))
    if batch.mask is None:
        return batch
    at = batch.positions(rules.stops)
    rows = batch.rows_of(at)
    before = _skip_spacing(batch, at - 1, batch.offsets[rows], vocabulary)
    hidden = chat[rows] & (at > batch.offsets[rows]) & ~batch.mask[at] & batch.mask[at - 1]
    at = at[hidden & ~among(batch.ids[before], rules.stops)]
    ledger.repaired(batch, "eos_unmasked", batch.holding(at))
    mask = batch.mask.copy()
    mask[at] = True
    return replace(batch, mask=mask)


def check_closed(batch: Batch, rules: TurnRules, vocabulary: Vocabulary, ledger: Ledger) -> Batch:
    """Drop conversations that train every token and break off, as no stop token can be added without a guess."""
    if not batch.has(CHAT):
        return batch
    cut = batch.flags(CHAT) & batch.flags(ENDS) & ~_is_closed(batch, rules, vocabulary) & ~_has_untrained(batch)
    details = dict.fromkeys(np.flatnonzero(cut).tolist(), "it does not end in a stop token")
    return ledger.drop(batch, "unclosed_turn", details)


def check_turns(batch: Batch, rules: TurnRules, vocabulary: Vocabulary, ledger: Ledger, is_ours: bool = False) -> Batch:
    """Drop conversations in which a trained span is not one whole turn of the assistant."""
    if batch.mask is None or not batch.has(CHAT):
        return batch
    mask = batch.mask & np.repeat(batch.flags(CHAT) & _has_untrained(batch), batch.lengths)
    # Nothing predicts a row's first token.
    mask[batch.offsets[:-1]] = False
    starts, ends = span_bounds(mask)
    rows = batch.rows_of(starts)
    closed = among(batch.ids[_skip_spacing(batch, ends - 1, starts, vocabulary)], rules.stops)
    closed |= (ends == batch.offsets[rows + 1]) & ~batch.flags(ENDS)[rows]
    unclosed = {
        row: f"the trained span that ends at token {at - batch.offsets[row]:,} does not end in a stop token"
        for row, at in batch.first_in_row(ends[~closed] - 1).items()
    }
    faults = {}
    if rules.openings:
        # A span that runs on past a stop token must open another turn of the assistant there.
        every_stop = batch.positions(rules.stops)
        stops = every_stop[mask[every_stop]]
        span_end = ends[ends.searchsorted(stops, "right")]
        last = _skip_spacing(batch, span_end - 1, stops, vocabulary)
        goes_on = _skip_spacing(batch, last - among(batch.ids[last], rules.stops), stops, vocabulary) > stops
        whole = (starts > batch.offsets[rows] + 1) | batch.flags(STARTS)[rows]
        openings = np.union1d(starts[whole], stops[goes_on] + 1)
        prompts = batch.positions(rules.openings.prompt_ids)
        for row, at in batch.first_in_row(prompts[mask[prompts]]).items():
            faults[row] = f"token {at - batch.offsets[row]:,} is trained, and opens a turn of the user or of a tool"
        wrong = _find_misplaced(batch, openings, every_stop, rules.openings, vocabulary, is_ours)
        for row, at in batch.first_in_row(wrong).items():
            faults[row] = (
                f"the trained span that starts at token {at - batch.offsets[row]:,} does not start an assistant's turn"
            )
    return ledger.drop_all(batch, {"unclosed_turn": unclosed, "misplaced_mask": dict(sorted(faults.items()))})


def _find_misplaced(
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


def close_for_scanning(batch: Batch, eos: int, ledger: Ledger) -> Batch:
    """End each conversation with EOS, for a trainer that finds documents by EOS. An earlier EOS is an error."""
    if not batch.has(CHAT):
        return batch
    at = np.flatnonzero(batch.ids == eos)
    rows = batch.rows_of(at)
    if (inside := batch.flags(CHAT)[rows] & (at != batch.offsets[rows + 1] - 1)).any():
        raise DataError(f"its row {batch.rows['row'][rows[inside.argmax()]].as_py():,} is {SPLIT_BY_EOS}")
    unclosed = batch.flags(CHAT) & batch.flags(ENDS) & (batch.lasts != eos)
    ledger.repaired(batch, "eos_appended", unclosed)
    at = batch.offsets[1:][unclosed]
    ids = np.insert(batch.ids.astype(np.int32), at, eos)
    mask = None if batch.mask is None else np.insert(batch.mask, at, ~_has_untrained(batch)[unclosed])
    return Batch(batch.rows, ids, offsets_of(batch.lengths + unclosed), mask)
