"""The steps for token rows. `repair` writes what they leave, and `verify` reports what they do."""

from dataclasses import replace
from functools import partial

import numpy as np

from shardsmith.build.token_source import TokenSource
from shardsmith.build.units import Unit
from shardsmith.chat.literal_stops import replace_literal_stops
from shardsmith.chat.stored import check_messages
from shardsmith.core.batch import Batch
from shardsmith.core.columns import CHAT, OWN_EOS, OWN_TRAILER
from shardsmith.core.ledger import Ledger
from shardsmith.steps import Step, labels, padding, tokens, turns
from shardsmith.steps.filters import filter_steps
from shardsmith.steps.roundtrip import check_text
from shardsmith.steps.text import drop_unparsed
from shardsmith.steps.token_columns import unpack


def token_steps(source: TokenSource, unit: Unit, trusts_our_shards: bool = False) -> list[Step]:
    """List the steps for token rows. With `trusts_our_shards`, shards of shardsmith are not searched for filler."""
    encoder, recipe, rules, is_chat = source.encoder, source.recipe, source.turn_rules, unit.file.is_chat
    roles, vocabulary = encoder.roles, encoder.vocabulary
    steps: list[Step] = [drop_unparsed, *filter_steps(recipe), unpack, partial(source.watch_lengths, unit=unit)]
    steps.append(partial(_strip_masked, source=source, unit=unit))
    if unit.file.checksums and trusts_our_shards:
        steps.append(partial(padding.strip_unmasked, roles=roles, pad_spec=None, stated=source.stated))
    else:
        steps.append(partial(source.strip_filler, unit=unit))
    steps.append(partial(tokens.check_range, size=vocabulary.size, gaps=vocabulary.gaps))
    steps.append(partial(_mark_cuts_and_conversations, source=source, is_chat=is_chat))
    if unit.conventions is not None:
        steps.append(partial(replace_literal_stops, rules=rules, encoder=encoder))
    steps += [
        partial(turns.repair_turns, rules=rules, eos=roles.eos, vocabulary=vocabulary),
        partial(labels.train_eos, eos=roles.eos),
        partial(_add_bos_eos, source=source),
        partial(tokens.check_size, limit=recipe.max_document_bytes),
        partial(labels.check_trained, keep_pieces=unit.conventions is None),
    ]
    if not is_chat:
        steps.append(partial(turns.check_closed, rules=rules, vocabulary=vocabulary))
    return [
        *steps,
        partial(turns.check_turns, rules=rules, vocabulary=vocabulary, is_ours=is_chat),
        partial(check_messages, encoder=encoder),
        partial(check_text, encoder=encoder),
        partial(tokens.remark_eos_inside, bos=roles.bos, eos=roles.eos),
    ]


def _strip_masked(batch: Batch, source: TokenSource, unit: Unit, ledger: Ledger) -> Batch:
    """Remove the padding that a mask hides, and mark the template's own tokens that would pass for more of it."""
    rules, roles, vocabulary = source.turn_rules, source.encoder.roles, source.encoder.vocabulary
    if unit.conventions and unit.conventions.chunk and len(batch.ids):
        batch = tokens.mark_chunks(batch, unit.conventions.chunk, roles.eos)
    batch = padding.strip_masked(batch, roles, source.recipe.pad_to, ledger)
    has_trailer = rules.closer == roles.eos and rules.trailer not in (None, roles.eos)
    if not (rules.opens_with_eos or has_trailer):
        return batch
    is_chat = np.ones(len(batch), bool)
    if not unit.file.is_chat:
        in_range = replace(batch, ids=np.where((batch.ids >= 0) & (batch.ids < vocabulary.size), batch.ids, 0))
        is_chat = turns.mark_conversations(in_range, rules, roles.eos, vocabulary).flags(CHAT, False)
    batch = batch.with_column(OWN_EOS, is_chat & rules.opens_with_eos)
    return batch.with_column(OWN_TRAILER, is_chat & has_trailer)


def _mark_cuts_and_conversations(batch: Batch, source: TokenSource, is_chat: bool, ledger: Ledger) -> Batch:
    stated, roles = source.stated, source.encoder.roles
    if stated.windows:
        batch = tokens.mark_windows(batch, roles.bos, roles.eos)
    elif stated.truncated_at:
        batch = tokens.mark_truncated(batch, stated.truncated_at, roles.eos)
    if is_chat:
        return batch.with_column(CHAT, np.ones(len(batch), bool))
    return turns.mark_conversations(batch, source.turn_rules, roles.eos, source.encoder.vocabulary)


def _add_bos_eos(batch: Batch, source: TokenSource, ledger: Ledger) -> Batch:
    """A conversation gets a BOS only if its template writes one."""
    roles = source.encoder.roles
    adds_bos = roles.bos is not None and (source.turn_rules.writes_bos or ~batch.flags(CHAT, False))
    return tokens.add_bos_eos(batch, roles.opener, roles.eos, ledger, adds_bos)
