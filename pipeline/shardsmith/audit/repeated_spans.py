"""For `verify --deep`: report the documents that hold a long run of a repeated span, and write them as a drop list."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardsmith.audit.periodic import FEWEST_REPEATS, LONGEST_PERIOD, find_longest_runs
from shardsmith.core.batch import Batch, Offsets
from shardsmith.core.inherited import swap_places
from shardsmith.core.results import RepeatedSpan, Verification
from shardsmith.dataset.drop_list import first_sequences, write_drop_list
from shardsmith.dataset.reader import DatasetReader
from shardsmith.dataset.schema import Shard
from shardsmith.dataset.shard_reader import ShardReader
from shardsmith.storage import Location
from shardsmith.tokenizer.encoder import Encoder

_EXAMPLES, _EXAMPLES_IN_THE_NOTE = 20, 3
_TEXT_IN_THE_NOTE = 40
_NAMES = ("source", "row", "id")


def find_spans(documents: Batch, sequences: Offsets, encoder: Encoder) -> list[pa.RecordBatch]:
    """Return the longest run of each document that has one, in the columns of a drop list. The list may be empty."""
    runs = find_longest_runs(documents.ids, documents.offsets)
    if not len(runs.documents):
        return []
    firsts = documents.offsets[runs.documents] + runs.starts
    spans = (documents.ids[first : first + period] for first, period in zip(firsts, runs.periods, strict=True))
    columns = {
        "sequence": sequences[runs.documents],
        "tokens": documents.lengths[runs.documents],
        "span_start": runs.starts,
        "span_end": runs.ends,
        "period": runs.periods,
        "match_text": [encoder.backend.decode(span) for span in spans],
    }
    return [pa.record_batch(columns)]


class RepeatedSpans:
    """Gathers what the units found. Unless it `keeps_all` for a drop list, it keeps only the longest runs."""

    def __init__(self, keeps_all: bool) -> None:
        self._keeps_all, self._count, self._tokens = keeps_all, 0, 0
        self._longest: list[RepeatedSpan] = []
        self._by_shard: dict[str, list[pa.RecordBatch]] = defaultdict(list)

    def add(self, shard: str, found: list[pa.RecordBatch]) -> None:
        for spans in found:
            self._count += len(spans)
            self._tokens += pc.sum(spans["tokens"]).as_py()
            lengths = pc.subtract(spans["span_end"], spans["span_start"]).to_numpy()
            longest = np.lexsort([spans["sequence"].to_numpy(), -lengths])[:_EXAMPLES]
            self._longest += [
                RepeatedSpan(
                    shard=shard,
                    sequence=span["sequence"],
                    start=span["span_start"],
                    end=span["span_end"],
                    period=span["period"],
                    text=span["match_text"],
                )
                for span in spans.take(longest).to_pylist()
            ]
            self._longest.sort(key=lambda span: (span.start - span.end, span.shard, span.sequence, span.start))
            del self._longest[_EXAMPLES:]
            if self._keeps_all:
                self._by_shard[shard].append(spans)

    def describe(self, report: Verification, output: DatasetReader | None) -> None:
        """Enter the count, the longest runs and a note. `output` is None for another tool's shards."""
        report.repetitive_documents, report.repeated_spans = self._count, self._longest
        if not self._count:
            return
        if output is None:
            advice = "To list them for `pack --exclude`, `repair` the shards and verify the result with -o DROPS."
        elif output.head.recipe.packing:
            advice = "To list them for `pack --exclude`, verify each output that was packed with -o DROPS."
        else:
            advice = "" if self._keeps_all else "Add -o DROPS to list them for `pack --exclude`."
            self._name_examples(output, {finding.shard for finding in report.findings})
        examples = "; ".join(map(_describe_span, self._longest[:_EXAMPLES_IN_THE_NOTE]))
        report.notes.append(
            f"{self._count:,} document(s) with {self._tokens:,} tokens repeat a span of up to {LONGEST_PERIOD} tokens "
            f"{FEWEST_REPEATS} times or more in a row, which can cause loss spikes. The longest: {examples}. "
            f"{advice}".rstrip()
        )

    def _name_examples(self, output: DatasetReader, faulty: set[str | None]) -> None:
        for shard in output.manifest.shards:
            spans = [span for span in self._longest if span.shard == shard.path]
            if spans and shard.path not in faulty:
                names = _read_names(output, shard, pa.array(span.sequence for span in spans))
                for span, name in zip(spans, names.to_pylist(), strict=True):
                    span.source, span.row, span.id = name["source"], name["row"], name.get("id")

    def write(self, target: Location, output: DatasetReader) -> None:
        settings = {"longest_period": LONGEST_PERIOD, "fewest_repeats": FEWEST_REPEATS}
        write_drop_list(target, self._entries(output), [output], "verify", settings)

    def _entries(self, output: DatasetReader) -> Iterator[pa.Table]:
        for shard, first in zip(output.manifest.shards, first_sequences(output.manifest).tolist(), strict=False):
            if shard.path in self._by_shard:
                spans = pa.concat_batches(self._by_shard[shard.path]).sort_by("sequence")
                names = _read_names(output, shard, spans["sequence"])
                columns = {name: table[name] for table in (spans, names) for name in table.schema.names}
                columns["sequence"] = pc.add(spans["sequence"], first)
                columns["output_index"] = pa.repeat(0, len(spans))
                columns["reason"] = pa.repeat("repeated_span", len(spans))
                yield pa.table(columns)


def _read_names(output: DatasetReader, shard: Shard, sequences: pa.Array) -> pa.RecordBatch:
    """Return the source, row and id of these sequences of a shard that is not packed."""
    provenance = swap_places(ShardReader(output.input(shard), output.head.recipe).provenance)
    return provenance.select([name for name in _NAMES if name in provenance.schema.names]).take(sequences)


def _describe_span(span: RepeatedSpan) -> str:
    place = f"{span.source}, row {span.row}" if span.source else f"sequence {span.sequence} of {span.shard}"
    text = span.text if len(span.text) <= _TEXT_IN_THE_NOTE else f"{span.text[:_TEXT_IN_THE_NOTE]}…"
    return f"{(span.end - span.start) // span.period:,} times {text!r} in {place}"
