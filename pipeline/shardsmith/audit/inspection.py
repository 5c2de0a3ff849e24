"""The sink of `verify`: it writes nothing, and keeps only statistics and what the steps entered in the ledger."""

from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import pyarrow.compute as pc
import xxhash

from shardsmith.audit.training_checks import Survey, Surveyor
from shardsmith.build.pipeline import Pipeline, PipelineTask
from shardsmith.build.templating import template_ids
from shardsmith.build.units import Unit
from shardsmith.core.batch import Batch
from shardsmith.core.columns import CHAT, ENDS, STARTS
from shardsmith.core.errors import DataError
from shardsmith.core.ledger import Entries, Ledger
from shardsmith.executors.task import Worker
from shardsmith.steps import reencode, tokens
from shardsmith.steps.token_columns import count_masked_padding, unpack

# A sample is taken once this much of it is due, from the start of each chosen document.
_SMALLEST_SAMPLE = 1 << 13
_SAMPLE_OF_DOCUMENT = 1 << 10


class Occurrence(NamedTuple):
    rows: int
    first: int
    detail: str


@dataclass
class ShardStats:
    """What was seen in a unit, or in all the units of a shard."""

    source: str
    counts: Counter[str] = field(default_factory=Counter)
    marks: dict[str, Occurrence] = field(default_factory=dict)
    """By the name of a repair, a remark or a reject reason."""
    highest: int = -1
    pad: int | None = None
    error: DataError | None = None
    outline: int = 0
    """A cheap digest of the documents, which is equal for shards that hold the same ones."""
    survey: Survey | None = None
    """With `--deep`, what the checks before training found in a unit. `add` leaves it out."""

    def mark(self, name: str, mark: Occurrence) -> None:
        old = self.marks.get(name, mark._replace(rows=0))
        self.marks[name] = min(old, mark, key=lambda each: each.first)._replace(rows=old.rows + mark.rows)

    def add(self, other: "ShardStats") -> None:
        self.counts.update(other.counts)
        for name, mark in other.marks.items():
            self.mark(name, mark)
        self.highest = max(self.highest, other.highest)
        self.pad = other.pad if self.pad is None else self.pad
        self.error = self.error or other.error
        self.outline = (self.outline + other.outline) % (1 << 64)


@dataclass(frozen=True)
class Inspection(PipelineTask[ShardStats]):
    """The task of `verify`: run the steps of `repair` on a unit, and report what they find without writing."""

    pipeline: Pipeline
    sample: int | None
    """The tokens to re-encode in each unit. None for all."""
    seed: int
    made_from_text: bool
    shards_with_pieces: frozenset[str]
    """The shards of an output in which `--max-length` cut a document."""

    def process(self, unit: Unit, worker: Worker) -> ShardStats:
        seen, ledger, encoder = ShardStats(unit.file.source), Ledger(), self.pipeline.encoder
        random = np.random.default_rng([self.seed, xxhash.xxh32_intdigest(unit.file.source.encode()), unit.index])
        surveyor = Surveyor(encoder, unit.file.source in self.shards_with_pieces) if self.sample is None else None
        sampled = 0.0
        forbidden = np.setdiff1d(encoder.forbidden, template_ids(encoder, self.pipeline.recipe))
        try:
            for rows, batch, share in self.pipeline.run(unit, ledger, worker):
                self._count(seen, rows, batch, ledger)
                if self.made_from_text and not (unit.file.is_chat or rows.has(CHAT)):
                    framing = encoder.roles.bos, encoder.roles.eos
                    batch = tokens.check_inside(batch, forbidden, ledger, framing)
                _enter(seen, entries := ledger.settle())
                _mark_filler_rows(seen, rows, entries)
                seen.outline = (seen.outline + _outline(batch)) % (1 << 64)
                if surveyor:
                    surveyor.add(batch)
                if self.sample is None:
                    self._reencode(seen, batch)
                elif (due := self.sample * (share - sampled)) >= _SMALLEST_SAMPLE or not sampled or share == 1:
                    sample = _sample(batch, max(due, _SAMPLE_OF_DOCUMENT), random)
                    self._reencode(seen, sample)
                    seen.counts["reencoded_bytes"] += int(encoder.vocabulary.sizes.take(sample.ids).sum())
                    sampled = share
            if surveyor:
                seen.survey = surveyor.finish(unit, self.pipeline.recipe)
        except DataError as error:
            seen.error = error
        if surveyor:
            seen.counts["reencoded_bytes"] = int(surveyor.id_counts @ encoder.vocabulary.sizes)
        return seen

    def _count(self, seen: ShardStats, rows: Batch, batch: Batch, ledger: Ledger) -> None:
        recipe, opener = self.pipeline.recipe, self.pipeline.encoder.roles.opener
        stored = pc.list_value_length(rows.rows["input_ids"]).fill_null(0) if rows.has("input_ids") else rows.lengths
        later_pieces = pc.sum(pc.greater(rows.rows["piece"], 0)).as_py() if rows.has("piece") else 0
        hidden, pad = count_masked_padding(rows)
        lengths = np.asarray(stored)
        seen.counts.update(rows=len(rows), later_pieces=later_pieces or 0, tokens=int(lengths.sum()) - hidden)
        seen.counts["kept"] += len(batch)
        seen.counts["closed"] += int(np.count_nonzero(batch.flags(ENDS)))
        if batch.has(CHAT):
            seen.counts["conversations"] += batch.rows[CHAT].true_count
        if opener is not None:
            seen.counts["opened"] += int(np.count_nonzero(batch.firsts == opener))
        if recipe.max_length:
            wrong = lengths != recipe.pad_to if recipe.pad_to else lengths > recipe.max_length
            ledger.remark(rows, "wrong_length", wrong)
        seen.highest = max(seen.highest, int(batch.ids.max()) if len(batch.ids) else -1)
        seen.pad = pad if seen.pad is None else seen.pad

    def _reencode(self, seen: ShardStats, batch: Batch) -> None:
        encoder = self.pipeline.encoder
        seen.counts.update(reencoded=len(batch.ids), reencoded_rows=len(batch))
        seen.counts["cut_rows"] += int(np.count_nonzero(~batch.flags(STARTS)))
        for row, count, detail in reencode.find_differences(batch, encoder):
            garbled = reencode.is_garbled(count, int(batch.lengths[row]))
            seen.counts.update(different=count, different_rows=1, garbled_rows=garbled)
            seen.mark("different_ids", Occurrence(1, batch.rows["row"][row].as_py(), detail))


def _outline(batch: Batch) -> int:
    """Sum a hash of each document's length and middle id. Shards whose sums differ hold different documents."""
    middles = batch.ids_at(batch.offsets[:-1] + (batch.lengths >> 1))
    values = (batch.lengths << 32 | middles.astype(np.int64)).view(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    return int((values ^ values >> np.uint64(29)).sum())


def _enter(seen: ShardStats, entries: Entries) -> None:
    for name, rows in (entries.repairs | entries.remarks).items():
        seen.mark(name, Occurrence(len(rows), int(rows[0]), ""))
    seen.counts["closed"] += len(entries.remarks.get("eos_inside", ()))
    if entries.rejects is not None:
        for reason in entries.rejects["reason"].unique().to_pylist():
            rejects = entries.rejects.filter(pc.field("reason") == reason)
            seen.mark(reason, Occurrence(len(rejects), rejects["row"][0].as_py(), rejects["detail"][0].as_py()))


def _mark_filler_rows(seen: ShardStats, rows: Batch, entries: Entries) -> None:
    """Report rows that have no text, but more ids than BOS and EOS. A trainer would read that filler."""
    if entries.rejects is None or not len(empty := entries.rejects.filter(pc.field("reason") == "empty")["row"]):
        return
    rows = unpack(rows.filter(np.isin(rows.rows["row"].to_numpy(), empty.to_numpy())), Ledger())
    visible = rows.lengths if rows.attention is None else rows.count(rows.attention)
    if len(numbers := rows.rows["row"].to_numpy()[visible > 2]):
        seen.mark("only_padding", Occurrence(len(numbers), int(numbers[0]), ""))


def _sample(batch: Batch, tokens: float, random: np.random.Generator) -> Batch:
    if tokens >= len(batch.ids):
        return batch
    rows = random.choice(len(batch), min(len(batch), int(tokens)), replace=False)
    enough = np.minimum(batch.lengths[rows], _SAMPLE_OF_DOCUMENT).cumsum().searchsorted(tokens) + 1
    return batch.heads(np.sort(rows[:enough]), _SAMPLE_OF_DOCUMENT)
