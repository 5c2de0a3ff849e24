"""`dedup`: run the stages that find and verify pairs, then decide which documents stay, and write the drop list."""

import math
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardsmith.config.commands import DedupConfig
from shardsmith.core.batch import Offsets, offsets_of
from shardsmith.core.results import Deduplication, OutputCopies
from shardsmith.dataset.drop_list import first_sequences, write_drop_list
from shardsmith.duplicates import minhash
from shardsmith.duplicates.boilerplate import CountTask, FrequentAnchors
from shardsmith.duplicates.candidates import ChooseTask, HashTask, PairTask
from shardsmith.duplicates.compiled.layout import ANCHOR_BITS, BINS
from shardsmith.duplicates.content import make_spellers
from shardsmith.duplicates.verification import EXACT, MATCH, NEAR, Delivery, FetchTask, VerifyTask
from shardsmith.scanning.checkpoints import Checkpoints
from shardsmith.scanning.corpus import Corpus, open_corpus
from shardsmith.shuffle.exchange import Exchange, KeyedSpills, Share, cut_hashes, decode_segments

_WORK_VERSION = 3
"""Raise this with any change to what a stage saves, so that a rerun does not build on the work of the older code."""
# A window receives about so many records.
_WINDOW_KEYS, _WINDOW_ANCHORS = 1 << 18, 1 << 20
_NO_COLUMNS = pa.schema([])


def dedup(config: DedupConfig) -> Deduplication:
    started = time.monotonic()
    corpus = open_corpus(config, "dedup")
    settings = {"similarity": config.similarity}
    first_numbers = offsets_of([first_sequences(output.manifest)[-1] for output in corpus.outputs])
    tally = _Tally()
    with Checkpoints(config, corpus, settings | {"version": _WORK_VERSION}) as checkpoints:
        verified = _verify_pairs(corpus, first_numbers, config.similarity, checkpoints)
        entries = map(tally.add, _choose_entries(verified, first_numbers))
        write_drop_list(corpus.target, entries, corpus.outputs, "dedup", settings)
    outputs = [
        OutputCopies(
            path=str(output.folder),
            documents=output.head.counts.kept,
            tokens=output.head.counts.tokens,
            exact_duplicates=tally.documents[index, EXACT],
            near_duplicates=tally.documents[index, NEAR],
            dropped_tokens=tally.tokens[index],
        )
        for index, output in enumerate(corpus.outputs)
    ]
    return Deduplication(
        output=str(corpus.target),
        similarity=config.similarity,
        documents=corpus.documents,
        tokens=corpus.tokens,
        dropped=tally.documents.total(),
        exact_duplicates=sum(each.exact_duplicates for each in outputs),
        near_duplicates=sum(each.near_duplicates for each in outputs),
        dropped_tokens=tally.tokens.total(),
        inputs=outputs,
        executor=checkpoints.executor,
        resumed_units=checkpoints.resumed_units,
        seconds=round(time.monotonic() - started, 3),
    )


def _verify_pairs(
    corpus: Corpus, first_numbers: Offsets, similarity: float | None, checkpoints: Checkpoints
) -> Iterator[pa.RecordBatch]:
    """Run the stages, and return the outcomes of the last one."""
    work, run = checkpoints.work, checkpoints.run

    def exchange(
        name: str, cuts: Offsets, dtype: str = "int64", masked: bool = False, columns: pa.Schema = _NO_COLUMNS
    ) -> Exchange:
        return Exchange(KeyedSpills(work.folder, f"{work.key} {name}", dtype, masked, columns, work.marker), cuts)

    def collect(exchange: Exchange, outcomes: Iterable[pa.RecordBatch], name: str) -> list[Share]:
        return exchange.collect((decode_segments(outcome, name) for outcome in outcomes), run)

    def deliver(shares: list[Share]) -> list[Delivery]:
        return [Delivery(corpus.units[share.number], share) for share in shares]

    band_rows = None if similarity is None else minhash.choose_rows(similarity)
    key_count = corpus.documents * (1 + (BINS // band_rows if band_rows else 0))
    keys = exchange("keys", cut_hashes(math.ceil(key_count / _WINDOW_KEYS)))
    anchors = exchange("anchors", cut_hashes(math.ceil(corpus.tokens / (ANCHOR_BITS + 1) / _WINDOW_ANCHORS)))
    # The other exchanges send to the unit that holds a document, so they have a window for each unit.
    unit_cuts = np.array([first_numbers[each.output] + each.shards[0].first_sequence for each in corpus.units[1:]], int)
    candidates, pairs = exchange("candidates", unit_cuts), exchange("pairs", unit_cuts)
    matches = exchange("matches", unit_cuts, "int32", any(output.head.masked for output in corpus.outputs), MATCH)
    spellers = make_spellers(corpus.outputs)

    hashed = list(run("Hashing", HashTask(spellers, first_numbers, band_rows, keys, anchors), corpus.units))
    frequent = FrequentAnchors.of(list(run("Counting", CountTask(anchors), collect(anchors, hashed, "anchors"))))
    paired = run("Pairing", PairTask(keys, candidates), collect(keys, hashed, "keys"))
    chosen = run("Choosing", ChooseTask(candidates, pairs), collect(candidates, paired, "candidates"))
    fetched = run("Fetching", FetchTask(first_numbers, pairs, matches), deliver(collect(pairs, chosen, "pairs")))
    task = VerifyTask(spellers, first_numbers, matches, similarity, frequent)
    return run("Comparing", task, deliver(collect(matches, fetched, "matches")))


def _choose_entries(verified: Iterable[pa.RecordBatch], first_numbers: Offsets) -> Iterator[pa.RecordBatch]:
    """Go through the documents in order, and drop each that has a verified match which is kept.

    A match comes before its copy, so its own fate is settled by then. That takes one bit for each sequence.
    """
    dropped = bytearray(int(first_numbers[-1]) // 8 + 1)
    for pairs in verified:
        copies, matches = (
            (first_numbers[pairs[f"{side}output_index"].to_numpy()] + pairs[f"{side}sequence"].to_numpy()).tolist()
            for side in ("", "match_")
        )
        chosen = []
        for row, (copy, match) in enumerate(zip(copies, matches, strict=True)):
            if not (dropped[copy // 8] & 1 << copy % 8 or dropped[match // 8] & 1 << match % 8):
                dropped[copy // 8] |= 1 << copy % 8
                chosen.append(row)
        yield pairs.take(pa.array(chosen, pa.int64()))


@dataclass
class _Tally:
    """Counts the dropped documents by output and reason, and their tokens by output."""

    documents: Counter[tuple[int, str]] = field(default_factory=Counter)
    tokens: Counter[int] = field(default_factory=Counter)

    def add(self, entries: pa.RecordBatch) -> pa.RecordBatch:
        """Count the entries of one unit, and pass them on."""
        if len(entries):
            output = entries["output_index"][0].as_py()
            self.tokens[output] += pc.sum(entries["tokens"]).as_py()
            for each in entries["reason"].value_counts().to_pylist():
                self.documents[output, each["values"]] += each["counts"]
        return entries
