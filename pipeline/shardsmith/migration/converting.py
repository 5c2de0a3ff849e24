"""`repair --from-tokenizer`: mend token rows under the tokenizer that made them, then give them the new one's ids."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

import attrs
import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardsmith.build.canonical import check_canonical
from shardsmith.build.pipeline import Pipeline
from shardsmith.build.text_pipeline import load_recipe
from shardsmith.build.token_source import TokenSource
from shardsmith.build.token_steps import token_steps
from shardsmith.build.units import Unit
from shardsmith.config.commands import RepairConfig
from shardsmith.core.batch import Batch, Ids, among, in_row_order, offsets_of
from shardsmith.core.columns import CHAT, ENDS, STARTS
from shardsmith.core.digests import digest
from shardsmith.core.errors import ConfigError
from shardsmith.core.ledger import Ledger
from shardsmith.migration.affected import AffectedRowFinder
from shardsmith.migration.change import Change, compare
from shardsmith.migration.decoding import decode_ids, drop_unknown
from shardsmith.steps import Step, tokens
from shardsmith.steps.roundtrip import check_roundtrip
from shardsmith.steps.text import decode_utf8
from shardsmith.tokenizer.backend import Files
from shardsmith.tokenizer.encoder import Encoder
from shardsmith.tokenizer.loading import load


def conversion_pipeline(config: RepairConfig, metadata: pa.Schema, old_files: Files | None = None) -> Pipeline:
    """Re-encode token rows. A caller that has already read the files of the old tokenizer passes them."""
    new, recipe = load_recipe(config, metadata)
    own = attrs.evolve(config, tokenizer=config.from_tokenizer, bos=None, eos=None, pad=None, chat_template=None)
    old = load(own, old_files)
    roles, change = old.roles, compare(old, new)
    old_recipe = msgspec.structs.replace(recipe, bos_id=roles.bos, eos_id=roles.eos, pad_id=roles.pad, pad_to=None)
    loses_text = (change.everything or change.is_partial) and old.backend.canonical_spec().pipeline["normalizer"]
    source = (_SourceWithText if loses_text and not config.accept_decoded else TokenSource).of(old, old_recipe, own)
    origin = digest(msgspec.json.encode([old.backend.identity(), roles.bos, roles.eos], order="sorted"))
    recipe = msgspec.structs.replace(recipe, converted_from=origin)
    return Pipeline(source, _Conversion(source, new, change).steps, new, recipe)


class _SourceWithText(TokenSource):
    """Token rows that must come with their text, because their ids do not give it back."""

    def check(self, units: Sequence[Unit]) -> None:
        if unit := next((unit for unit in units if not unit.layout.columns.text), None):
            raise ConfigError(
                f"{self.encoder.spec.name} normalizes text, so the ids of {unit.file.location} may not decode to the "
                "original. Tokenize that with `shardsmith run`, or add --accept-decoded to use what they decode to."
            )
        super().check(units)


@dataclass(frozen=True)
class _Conversion:
    old: TokenSource
    encoder: Encoder
    change: Change

    def steps(self, unit: Unit) -> list[Step]:
        steps, vocabulary = token_steps(self.old, unit, trusts_our_shards=True), self.encoder.vocabulary
        if not unit.file.checksums:
            steps.append(partial(check_canonical, source=self.old, unit=unit))
        return [*steps, self._convert, partial(tokens.check_range, size=vocabulary.size, gaps=vocabulary.gaps)]

    @cached_property
    def _finder(self) -> AffectedRowFinder:
        return AffectedRowFinder(replace(self.change, decodes_otherwise=False), self.old.encoder.vocabulary)

    @cached_property
    def _special(self) -> Ids:
        """The old ids that stand for no text."""
        encoder = self.old.encoder
        return np.array(sorted(set(encoder.reserved.values()) - set(encoder.unknown.tolist())))

    @cached_property
    def _table(self) -> Ids:
        """BOS and EOS go by their role, and any other token by its spelling."""
        table, was, now = self.change.id_map.copy(), self.old.encoder.roles, self.encoder.roles
        if was.bos is not None and now.bos is not None:
            table[was.bos] = now.bos
        table[was.eos] = now.eos
        return table

    def _convert(self, batch: Batch, ledger: Ledger) -> Batch:
        was, now = self.old.encoder.roles, self.encoder.roles
        # Each tokenizer has its own BOS, or none.
        opened = batch.flags(STARTS) & (batch.firsts == (-1 if was.bos is None else was.bos)) & (batch.lengths > 1)
        batch = batch.trim(opened.astype(np.int64), np.zeros(len(batch), np.int64))
        special = batch.positions(self._special)
        details = {
            row: f"the new tokenizer has no {self.old.encoder.backend.id_to_token(int(batch.ids[at]))!r}"
            for row, at in batch.first_in_row(special[self._table[batch.ids[special]] < 0]).items()
        }
        batch = ledger.drop(batch.with_column("opened", opened), "token_missing", details)
        affected = self._finder.find(batch)
        held, redone = batch.filter(~affected), self._encode_again(batch.filter(affected), ledger)
        ledger.carried["retokenized"] += len(redone)
        parts = [replace(held, ids=self._table.take(held.ids)), redone]
        if now.bos is not None:
            for at, part in enumerate(parts):
                opens = part.flags(STARTS) & (part.flags("opened") | ~part.flags(CHAT, False))
                ledger.repaired(part, "bos_added", opens & ~part.flags("opened"))
                parts[at] = tokens.add_edges(part, np.column_stack([opens, np.zeros_like(opens)]), (now.bos, now.eos))
        return in_row_order(parts)

    def _encode_again(self, batch: Batch, ledger: Ledger) -> Batch:
        """Text is encoded in stretches, between special tokens and changes of the loss mask, so both stay in place."""
        if not len(batch):
            return batch
        special = batch.positions(self._special)
        bounds = batch.stretches(special)
        owner, is_token = batch.rows_of(bounds[:-1]), among(batch.ids[bounds[:-1]], self._special)
        columns = {"source": pa.repeat("", len(owner)), "row": np.arange(len(owner))}
        stretches = Batch(pa.record_batch(columns), batch.ids, bounds).filter(~is_token)
        texts = decode_ids(stretches, self.old.encoder)
        if batch.has("text"):
            # The original, where the row has it and is nothing but it.
            whole = (np.bincount(owner, minlength=len(batch)) == 2) & batch.flags(STARTS) & batch.flags(ENDS)
            given = batch.rows["text"].cast(pa.large_binary()).take(owner[~is_token])
            texts = pc.if_else(pc.and_(pa.array(whole[owner[~is_token]]), given.is_valid()), given, texts)

        trial, encoder = Ledger(), self.encoder
        done = encoder.encode(
            decode_utf8(drop_unknown(Batch.of_rows(stretches.rows.append_column("text", texts)), trial), trial), trial
        )
        done = check_roundtrip(done, encoder.backend, encoder.vocabulary, 1.0, trial)
        done = tokens.check_inside(done, encoder.forbidden, trial)
        lengths = is_token.astype(np.int64)
        lengths[done.rows["row"].to_numpy()] = done.lengths
        ids = np.empty(lengths.sum(), np.int32)
        ids[np.repeat(~is_token, lengths)] = done.ids
        ids[np.repeat(is_token, lengths)] = self._table.take(batch.ids[special])
        mask = None if batch.mask is None else np.repeat(batch.mask[bounds[:-1]], lengths)
        # Nothing says that decoded text is the original.
        rows = batch.with_column("exact", pa.nulls(len(batch), pa.bool_())).rows
        result = Batch(rows, ids, offsets_of(lengths)[bounds.searchsorted(batch.offsets)], mask)
        faults: dict[str, dict[int, str]] = {}
        for reject in (trial.settle().rejects or pa.table({})).to_pylist():
            faults.setdefault(reject["reason"], {})[int(owner[reject["row"]])] = reject["detail"]
        return ledger.drop_all(result, faults)
