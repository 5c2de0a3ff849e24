"""Turn the scan's hits into entries of a drop list, and count what leaked."""

from collections.abc import Iterable, Iterator

import numpy as np
import pyarrow as pa

from shardsmith.contamination.items import Items
from shardsmith.contamination.letters import weigh
from shardsmith.contamination.matching import EXCERPT_LETTERS
from shardsmith.core.batch import Flags, Offsets, offsets_of

# A passage that more documents hold without the rest of its item is a licence or a famous text, which the item quotes.
_MOST_DOCUMENTS = 10
_STEP_HITS = 4096
_MATCH_COLUMNS = {"row": "match_row", "id": "match_id", "field": "match_field", "text": "match_text"}


class Entries:
    """Makes an entry for each document, item and benchmark. The counts are complete once all entries are made."""

    def __init__(self, items: Items, hits: Iterable[pa.RecordBatch]) -> None:
        """Read all hits once, to count the documents that hold an excerpt of each of the items' letters."""
        self._items = items
        self._holders = np.zeros(len(items.letters.letters), np.int32)
        for batch in hits:
            for _, start, end in _list_excerpts(batch):
                self._holders[start:end] += 1
        # The first field of each benchmark that has each item, in the order of the items.
        numbers, self._owners = (items.fields[name].to_numpy() for name in ("item", "benchmark"))
        _, self._origins = np.unique(numbers * len(items.benchmarks) + self._owners, return_index=True)
        self._origin_starts = offsets_of(np.bincount(numbers[self._origins]))
        self._paths = pa.array([each.path for each in items.benchmarks])

        self.documents = self.tokens = self.common_excerpts = 0
        self.common_example = ""
        self.is_leaked: Flags = np.zeros(len(self._origin_starts) - 1, bool)
        self.documents_of_benchmark: Offsets = np.zeros(len(items.benchmarks), np.int64)

    def make(self, hits: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        """Yield the entries for the hits of each unit."""
        for batch in filter(len, map(self._remove_common, hits)):
            sequences, numbers = batch["sequence"].to_numpy(), batch["item"].to_numpy()
            # A document may have several excerpts of one item, and the longest comes first.
            is_new_document = np.diff(sequences, prepend=-1) != 0
            chosen = np.flatnonzero(is_new_document | (np.diff(numbers, prepend=-1) != 0))
            hit_rows, fields = self._find_fields(chosen, numbers[chosen])

            self.documents += int(is_new_document.sum())
            self.tokens += int(batch["tokens"].to_numpy()[is_new_document].sum())
            self.is_leaked[numbers] = True
            pairs = np.unique(np.column_stack([sequences[hit_rows], self._owners[fields]]), axis=0)
            np.add.at(self.documents_of_benchmark, pairs[:, 1], 1)
            for start in range(0, len(fields), _STEP_HITS):
                step = slice(start, start + _STEP_HITS)
                yield self._join(batch.take(hit_rows[step]), fields[step])

    def _remove_common(self, hits: pa.RecordBatch) -> pa.RecordBatch:
        keep = np.ones(len(hits), bool)
        for row, start, end in _list_excerpts(hits):
            rare = self._items.letters.letters[start:end][self._holders[start:end] <= _MOST_DOCUMENTS]
            if weigh(rare).sum() < EXCERPT_LETTERS:
                keep[row] = False
                self.common_excerpts += 1
                self.common_example = self.common_example or hits["span_text"][row].as_py()
        return hits.filter(keep)

    def _find_fields(self, hit_rows: Offsets, numbers: Offsets) -> tuple[Offsets, Offsets]:
        """Repeat each hit for each benchmark that has its item. Return the hits, and the item's field in each."""
        starts = self._origin_starts[numbers]
        counts = self._origin_starts[numbers + 1] - starts
        bounds = offsets_of(counts)
        return np.repeat(hit_rows, counts), self._origins[
            np.repeat(starts - bounds[:-1], counts) + np.arange(bounds[-1])
        ]

    def _join(self, hits: pa.RecordBatch, fields: Offsets) -> pa.RecordBatch:
        entries = hits.drop_columns(["item", "excerpt_start", "excerpt_end"])
        for name, entry_name in _MATCH_COLUMNS.items():
            entries = entries.append_column(entry_name, self._items.fields[name].take(fields).combine_chunks())
        entries = entries.append_column("match_source", self._paths.take(self._owners[fields]))
        return entries.append_column("reason", pa.repeat("contaminated", len(entries)))


def _list_excerpts(hits: pa.RecordBatch) -> Iterator[tuple[int, int, int]]:
    """Yield the number of each hit that is an excerpt, with its start and its end in the items' letters."""
    rows = np.flatnonzero(hits["excerpt_start"].is_valid())
    starts, ends = (hits[name].take(rows).to_pylist() for name in ("excerpt_start", "excerpt_end"))
    return zip(rows.tolist(), starts, ends, strict=True)
