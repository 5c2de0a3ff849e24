"""The last two stages: send each match to the units that hold its possible copies, and compare them there."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardsmith.core.batch import Batch, Offsets, concatenate, offsets_of, portion_bounds
from shardsmith.duplicates.boilerplate import FrequentAnchors
from shardsmith.duplicates.candidates import PAIR_WIDTH
from shardsmith.duplicates.content import Speller
from shardsmith.duplicates.grouping import group_by_size
from shardsmith.duplicates.similarity import Side, are_equal, measure_near_copies
from shardsmith.executors.task import Task, Worker
from shardsmith.scanning.corpus import DOCUMENT, ScanUnit, read_chosen
from shardsmith.shuffle.exchange import SPILL_BYTES, Exchange, Share, encode_segments

MATCH = pa.schema([*DOCUMENT, pa.field("output_index", pa.int32()), pa.field("copies", pa.large_list(pa.int64()))])
"""The columns of a match on its way to a unit. `copies` has the numbers of the documents to compare it with."""
_NAMES = [*DOCUMENT.names, "output_index"]
VERIFIED = pa.schema(
    [
        *(MATCH.field(name) for name in _NAMES),
        *(MATCH.field(name).with_name(f"match_{name}") for name in _NAMES),
        pa.field("tokens", pa.int64()),
        pa.field("similarity", pa.float64()),
        pa.field("reason", pa.string()),
    ]
)
"""A pair that has passed the comparison. It becomes an entry of the drop list if its match is kept."""
EXACT, NEAR = "exact_duplicate", "near_duplicate"

# About so many tokens are copied at a time, or compared with as many others.
_PORTION_TOKENS = 1 << 19


@dataclass(frozen=True)
class Delivery:
    """A unit of the scan, with what an exchange has brought to it."""

    unit: ScanUnit
    share: Share

    @property
    def number(self) -> int:
        return self.unit.number

    @property
    def size(self) -> int:
        return self.share.size

    @property
    def name(self) -> str:
        return self.unit.name


@dataclass(frozen=True)
class FetchTask(Task[Delivery, pa.RecordBatch]):
    """Reads the matches that lie in one unit, and sends each once to every unit that has a possible copy of it."""

    first_numbers: Offsets
    pairs: Exchange
    matches: Exchange

    def process(self, delivery: Delivery, worker: Worker) -> pa.RecordBatch:
        portions = (self.pairs.receive_records(segments, PAIR_WIDTH) for segments in delivery.share.portions())
        addressed = (batch for pairs in portions for batch in self._address_matches(delivery.unit, pairs))
        sent = []
        for part, group in enumerate(
            group_by_size(addressed, lambda batch: batch.ids.nbytes + batch.rows.nbytes, SPILL_BYTES)
        ):
            sent.append(self.matches.send(delivery.number, part, concatenate(group)))
            worker.advance(0, int(sent[-1]["tokens"].sum()))
        worker.advance(delivery.size, 0)
        return encode_segments(matches=sent)

    def _address_matches(self, unit: ScanUnit, pairs: Offsets) -> Iterator[Batch]:
        """Yield a row for each match and each unit that needs it."""
        pairs = pairs[np.lexsort([pairs[:, 1], pairs[:, 0]])]
        windows = self.matches.window_of(pairs[:, 1])
        firsts = np.flatnonzero(np.append(True, (np.diff(pairs[:, 0]) != 0) | (np.diff(windows) != 0)))
        copies = pa.LargeListArray.from_arrays(np.append(firsts, len(pairs)), pairs[:, 1])
        sequences, windows = pairs[firsts, 0] - self.first_numbers[unit.output], windows[firsts]
        for documents in read_chosen(unit, np.unique(sequences)):
            held = documents.rows["sequence"].to_numpy()
            wanted = np.arange(sequences.searchsorted(held[0]), sequences.searchsorted(held[-1], "right"))
            places = held.searchsorted(sequences[wanted])
            for span in _spans(documents.lengths[places], _PORTION_TOKENS):
                matches = _with_output(documents.take(places[span]), unit.output)
                matches = matches.with_column("copies", copies.take(wanted[span]))
                matches = matches.with_column("window", windows[wanted[span]])
                yield self._as_spilled(matches)

    def _as_spilled(self, matches: Batch) -> Batch:
        spills = self.matches.spills
        mask = np.ones(len(matches.ids), bool) if spills.masked and matches.mask is None else matches.mask
        return replace(matches, ids=matches.ids.astype(spills.dtype, copy=False), mask=mask if spills.masked else None)


@dataclass(frozen=True)
class VerifyTask(Task[Delivery, pa.RecordBatch]):
    """Compares a unit's documents with their matches, and returns the pairs that pass, as rows of `VERIFIED`.

    The rows are in the order of the documents. Each document's best match comes first.
    """

    spellers: list[Speller]
    first_numbers: Offsets
    matches: Exchange
    similarity: float | None
    frequent: FrequentAnchors

    def process(self, delivery: Delivery, worker: Worker) -> pa.RecordBatch:
        verified = [pa.RecordBatch.from_pylist([], VERIFIED)]
        for segments in delivery.share.portions():
            sides = self._line_up(delivery.unit, self.matches.spills.read(segments))
            for rows in worker.map(lambda both: self._compare(*both), sides):
                verified.append(rows)
                worker.advance(0, 0)
            worker.advance(int(segments["bytes"].sum()), int(segments["tokens"].sum()))
        order = [("sequence", "ascending"), ("similarity", "descending")]
        order += [(name, "ascending") for name in ("reason", "match_output_index", "match_sequence")]
        return pa.concat_batches(verified).sort_by(order)

    def _line_up(self, unit: ScanUnit, matches: Batch) -> Iterator[tuple[Side, Side]]:
        """Read the unit's side of the pairs, and yield both sides in portions whose matches are of one output."""
        copies = matches.rows["copies"]
        sequences = copies.flatten().to_numpy() - self.first_numbers[unit.output]
        order = sequences.argsort(kind="stable")
        sequences, rows = sequences[order], pc.list_parent_indices(copies).to_numpy()[order]
        outputs = matches.rows["output_index"].to_numpy()
        matches = replace(matches, rows=matches.rows.select(_NAMES))
        chosen = read_chosen(unit, np.unique(sequences))
        for group in group_by_size(chosen, lambda batch: len(batch.ids), _PORTION_TOKENS):
            documents = _with_output(concatenate(group), unit.output)
            held = documents.rows["sequence"].to_numpy()
            pairs = np.arange(sequences.searchsorted(held[0]), sequences.searchsorted(held[-1], "right"))
            # Pairs with the same match stay together, so that the match is folded into words only once.
            pairs = pairs[rows[pairs].argsort(kind="stable")]
            own = Side(documents, held.searchsorted(sequences[pairs]), self.spellers[unit.output])
            for output in np.unique(outputs[rows[pairs]]).tolist():
                match = Side(matches, rows[pairs], self.spellers[output])
                of_output = np.flatnonzero(outputs[match.numbers] == output)
                numbers = match.numbers[of_output]
                new_tokens = np.where(np.diff(numbers, prepend=-1) > 0, matches.lengths[numbers], 0)
                for span in _spans(new_tokens, _PORTION_TOKENS):
                    yield own.select(of_output[span]), match.select(of_output[span])

    def _compare(self, own: Side, match: Side) -> pa.RecordBatch:
        is_equal = are_equal(own, match)
        similarities = is_equal.astype(np.float64)
        if self.similarity is not None and len(others := np.flatnonzero(~is_equal)):
            sides = own.select(others), match.select(others)
            similarities[others] = measure_near_copies(*sides, self.similarity, self.frequent)
        passed = np.flatnonzero(similarities)
        columns = [
            *own.documents.rows.take(own.numbers[passed]).columns,
            *match.documents.rows.take(match.numbers[passed]).columns,
            pa.array(own.documents.lengths[own.numbers[passed]]),
            pa.array(similarities[passed]),
            pc.if_else(is_equal[passed], EXACT, NEAR),
        ]
        return pa.record_batch(columns, schema=VERIFIED)


def _with_output(documents: Batch, output: int) -> Batch:
    return documents.with_column("output_index", np.full(len(documents), output, np.int32))


def _spans(sizes: Offsets, enough: int) -> Iterator[slice]:
    """Cut items into neighbouring spans whose sizes add up to about `enough`."""
    return itertools.starmap(slice, itertools.pairwise(portion_bounds(offsets_of(sizes), enough).tolist()))
