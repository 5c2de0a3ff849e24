"""The source of a migration: it turns each unit of the old output into what a fresh run would make of it."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardsmith.build.source import Chunk, Processed, Source
from shardsmith.build.stored import StoredUnit
from shardsmith.build.units import Unit
from shardsmith.core.batch import Batch, Flags, Ids, in_row_order, raw_bytes
from shardsmith.core.columns import CHAT, without_transient
from shardsmith.core.errors import DataError
from shardsmith.core.ledger import EXCERPT_BYTES, REJECT_SCHEMA, Ledger
from shardsmith.core.tally import file_of, row_keys
from shardsmith.migration.affected import AffectedRowFinder
from shardsmith.migration.decoding import SourceRows, decode_documents, drop_unknown, strip_bos_eos
from shardsmith.migration.verdict import Judgement, Setup
from shardsmith.sources import where
from shardsmith.sources.discovery import InputFile
from shardsmith.sources.reading import check_unchanged, probe, read
from shardsmith.steps import Step, apply_steps, tokens
from shardsmith.steps.filters import is_filter

# No tokenizer or template changes these.
_FINAL_REASONS: tuple[str, ...] = (
    "invalid_utf8",
    "invalid_json",
    "invalid_csv",
    "missing_text",
    "invalid_messages",
    "unsupported_content",
)
_FINAL_REASONS += (where.FAILED,)
_NO_REJECTS = REJECT_SCHEMA.empty_table()
_NOTHING = Batch.of_rows(
    pa.RecordBatch.from_pylist([], pa.schema({"source": pa.string(), "row": pa.int64(), "exact": pa.bool_()}))
)


class NeedsSource(DataError):
    """Holds, for each missing source, the number of documents that need it."""

    def __init__(self, documents: dict[str, int]) -> None:
        count = sum(documents.values())
        super().__init__(f"{count:,} of its documents cannot be recovered from their ids, and it is not there.")
        self.documents = documents


def _may_be_kept_now(rejects: pa.Table, is_chat: bool) -> pa.Array:
    final = pc.is_in(rejects["reason"], pa.array([*_FINAL_REASONS, *([] if is_chat else ["too_large"])]))
    # An `empty` row is blank under any tokenizer if its excerpt is blank, and is its whole text.
    excerpts = rejects["excerpt"]
    blank = pc.and_(pc.equal(pc.utf8_trim_whitespace(excerpts), ""), pc.less(pc.binary_length(excerpts), EXCERPT_BYTES))
    return pc.invert(pc.or_(final, pc.and_(pc.equal(rejects["reason"], "empty"), blank)))


class _Rewrite(NamedTuple):
    """A chunk of an old unit. Only some of its rows go through the steps; the others keep their tokens."""

    source: "MigrationSource"
    unit: Unit
    held: Batch
    """The old documents that hold under the new tokenizer."""
    recovered: Batch
    """The old documents whose text is taken from their ids."""
    from_source: list[Batch]
    replaced: Batch
    """All old documents that do not hold."""
    rejects: pa.Table
    """The rows that stay rejected."""
    share: float

    def process(self, steps: list[Step], ledger: Ledger) -> Processed:
        old, is_chat = self.source.old.encoder, self.unit.layout.columns.needs_template
        # These rows have passed the filters in the old run.
        steps = [step for step in steps if not is_filter(step)]
        inputs = list(self.from_source)
        if len(self.recovered):
            inputs.append(decode_documents(self.recovered, self.source.old.text_encoder))
        made = [apply_steps(steps, rows, ledger) for rows in self.from_source]
        if len(self.recovered):
            made.append(apply_steps([drop_unknown, *steps], inputs[-1], ledger))
            # Text that came from ids is the original only if they had spelled it exactly.
            exact = self.recovered.rows["row"].filter(self.recovered.rows["exact"])
            made[-1] = made[-1].with_column(
                "exact", pc.and_(made[-1].rows["exact"], pc.is_in(made[-1].rows["row"], exact))
            )
        ledger.carried["retokenized"] += sum(map(len, made))
        if is_chat:
            ledger.unrepair(self.replaced.rows["row"].to_numpy())
        else:
            for rows, batch in zip(inputs, made, strict=True):
                counted = rows.filter(np.isin(rows.keys, self.replaced.keys))
                ledger.tally.add("text_bytes", batch.keys, np.diff(raw_bytes(batch.rows["text"])[1]))
                ledger.tally.add("text_bytes", counted.keys, -np.diff(raw_bytes(counted.rows["text"])[1]))
                spelled = old.spells_special(counted.rows["text"]).astype(np.int64)
                ledger.tally.add("repairs/special_kept_as_text", counted.keys, -spelled)
        ledger.carry(self.rejects)
        numbers = [batch.rows["row"].to_numpy() for batch in (self.held, *inputs)] + [self.rejects["row"].to_numpy()]
        rows = Batch.of_rows(pa.record_batch({"row": np.concatenate(numbers)}))
        return Processed(rows, in_row_order([self.source.carry_over(self.held, is_chat, ledger), *made]), self.share)


@dataclass(frozen=True)
class MigrationSource(Source):
    old: Setup
    new: Setup
    judgement: Judgement
    accept_decoded: bool
    earlier: dict[str, list[StoredUnit]] = field(default_factory=dict)
    """The old units of each source that has not changed. Any other file is tokenized anew."""

    @cached_property
    def finder(self) -> AffectedRowFinder:
        return AffectedRowFinder(self.judgement.change, self.old.encoder.vocabulary)

    @cached_property
    def _table(self) -> Ids | None:
        """The new id for each old id, or None if no stored id changes."""
        table = self.judgement.change.id_map
        if self.old.recipe.dtype == self.new.recipe.dtype and ((table == np.arange(len(table))) | (table < 0)).all():
            return None
        return table.astype(self.new.recipe.dtype)

    def units(self, file: InputFile) -> list[Unit]:
        return list(self.earlier.get(file.source) or super().units(file))

    def chunks(self, unit: Unit, ledger: Ledger) -> Iterator[Chunk]:
        if not isinstance(unit, StoredUnit):
            return super().chunks(unit, ledger)
        # Shards do not say what each document added to these totals.
        for place, old in enumerate(member.counts for member in unit.stored_members):
            names = old.repairs.keys() - {"padded", "split"} if unit.stored.record.chat else {"special_kept_as_text"}
            sums = {f"repairs/{name}": old.repairs.get(name, 0) for name in names}
            sums |= {"text_bytes": old.text_bytes, "filtered": old.filtered, "rows": old.filtered}
            ledger.tally.sums.update({(place, name): amount for name, amount in sums.items()})
        return self._rewrites(unit, ledger)

    def _source(self, members: dict[int, Unit]) -> Iterator[Batch]:
        """Read the input files of these members of a unit, which are given by their places."""
        for place, member in members.items():
            layout, parts = probe(member.file, self.options)
            if (layout.tail, len(parts)) != (member.layout.tail, member.of):
                raise DataError(
                    f"{member.file.location} is not the file that was tokenized, though its size and time are. "
                    "Check --source."
                )
            for rows, _ in read(member.file, layout, parts[member.index], self.options):
                yield rows.with_column("row", row_keys(place, rows.keys))
        raise DataError("it has fewer rows than when it was tokenized. Check --source.")

    def affected(self, documents: Batch, is_chat: bool) -> Flags:
        judgement = self.judgement
        affected = self.finder.find(documents) | (is_chat and judgement.redo_chat)
        if judgement.redo_inexact and len(documents):
            allowed = np.array([self.old.encoder.backend.special[text] for text in self.old.recipe.allow_special])
            unframed = strip_bos_eos(documents, self.old.encoder)
            affected |= ~documents.flags("exact") | unframed.holding(unframed.positions(allowed))
        return affected

    def _rewrites(self, unit: StoredUnit, ledger: Ledger) -> Iterator[_Rewrite]:
        """Decide each row's way, in order, as the source can only be read forwards."""
        is_chat = unit.layout.columns.needs_template
        members = unit.members
        # Where the old shards could be copied, no source is read.
        has_source = np.array([not (each.file.former_place or self.judgement.may_copy) for each in members])
        present = {place: members[place] for place in np.flatnonzero(has_source).tolist()}
        source = SourceRows(lambda: self._source(present))
        rejects = pa.concat_tables([_NO_REJECTS, *unit.read_log(unit.stored.rejects)], promote_options="default")
        missing: Counter[str] = Counter()
        for batch, share in self._stored(unit):
            if not (len(batch) or len(rejects)):
                continue
            numbers = batch.rows["row"].to_numpy()
            count = int(rejects["row"].to_numpy().searchsorted(numbers[-1])) if len(batch) else len(rejects)
            due, rejects = rejects.slice(0, count), rejects.slice(count)
            affected = self.affected(batch, is_chat)
            held, replaced = (batch.filter(~affected), batch.filter(affected)) if affected.any() else (batch, _NOTHING)
            is_lost, is_there = ~replaced.flags("exact") | is_chat, has_source[file_of(replaced.keys)]
            retry = np.array(_may_be_kept_now(due, is_chat), bool) & has_source[file_of(due["row"].to_numpy())]
            from_source = source.take(np.union1d(replaced.keys[is_lost & is_there], due["row"].to_numpy()[retry]))
            due = due.filter(~retry)
            recovered = replaced.filter(~(is_lost & (is_there | is_chat))) if is_lost.any() else replaced
            if (is_stranded := is_lost & ~is_there).any():
                stranded = replaced.filter(is_stranded)
                missing.update(stranded.rows["source"].to_pylist())
                due = _with_lost(due, stranded) if is_chat else due
            if self.accept_decoded or not missing:
                yield _Rewrite(self, unit, held, recovered, from_source, replaced, due, share)
        if missing and not self.accept_decoded:
            raise NeedsSource(dict(missing))
        if source.was_read:
            for member in present.values():
                check_unchanged(member.file)
        ledger.carried["needs_source"] += missing.total()

    def _stored(self, unit: StoredUnit) -> Iterator[tuple[Batch, float]]:
        """Yield the old documents, and then an empty batch for the rejects that follow the last document."""
        for batch, share in unit.documents(self.old.recipe):
            yield as_written(batch, unit.stored.shards[0].is_chat), share
        yield _NOTHING, 1.0

    def carry_over(self, batch: Batch, is_chat: bool, ledger: Ledger) -> Batch:
        """Give the same tokens their new ids, and the new BOS and EOS."""
        was, now, vocabulary = self.old.recipe, self.new.recipe, self.new.encoder.vocabulary
        if not len(batch):
            return batch
        ids = batch.ids if self._table is None else self._table.take(batch.ids)
        if not is_chat and (self._table is not None or (was.bos_id, was.eos_id) != (now.bos_id, now.eos_id)):
            ids = ids.astype(now.dtype, copy=ids is batch.ids)
            ids[batch.offsets[1:] - 1] = now.eos_id
            if was.bos_id is not None:
                ids[batch.offsets[:-1]] = now.bos_id or 0
        batch = replace(batch, ids=ids)
        if not is_chat:
            everyone = np.ones(len(batch), bool)
            if was.bos_id is not None and now.bos_id is None:
                batch = batch.trim(everyone.astype(np.int64), np.zeros(len(batch), np.int64))
            elif was.bos_id is None and now.bos_id is not None:
                batch = tokens.add_edges(batch, np.column_stack([everyone, ~everyone]), (now.bos_id, now.eos_id))
            ledger.repaired(batch, "bos_added", everyone & (now.bos_id is not None))
            ledger.repaired(batch, "eos_appended", everyone)
        return tokens.check_range(batch, vocabulary.size, vocabulary.gaps, ledger)


def as_written(documents: Batch, is_chat: bool) -> Batch:
    """Return stored documents as they were before they were written."""
    documents = replace(documents, rows=without_transient(documents.rows))
    return documents.with_column(CHAT, np.ones(len(documents), bool)) if is_chat else replace(documents, mask=None)


def _with_lost(rejects: pa.Table, conversations: Batch) -> pa.Table:
    ledger = Ledger()
    ledger.drop(conversations, "needs_source", dict.fromkeys(range(len(conversations)), "its source was not there"))
    return pa.concat_tables([rejects, ledger.settle().rejects], promote_options="default")
