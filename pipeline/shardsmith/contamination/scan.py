"""The task that scans a unit's documents for items, and gives each hit with its evidence."""

import functools
import itertools
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple

import pyarrow as pa

from shardsmith.contamination.letters import ItemLetters
from shardsmith.contamination.matching import Match, Matcher
from shardsmith.core.batch import Batch, Ids, Offsets
from shardsmith.core.columns import ENDS, STARTS
from shardsmith.dataset.reader import DatasetReader
from shardsmith.executors.task import Task, Worker
from shardsmith.scanning.corpus import DOCUMENT, ScanUnit, read_documents
from shardsmith.storage import Location
from shardsmith.tokenizer.backend import Backend
from shardsmith.tokenizer.frozen import load_decoder
from shardsmith.tokenizer.kernels.compiled.layout import Bytes
from shardsmith.words.folding import Folder, Style

HIT = pa.schema(
    [
        *DOCUMENT,
        ("output_index", pa.int32()),
        ("tokens", pa.int64()),
        ("item", pa.int64()),
        ("similarity", pa.float64()),
        ("span_start", pa.int64()),
        ("span_end", pa.int64()),
        ("span_text", pa.large_string()),
        ("excerpt_start", pa.int64()),
        ("excerpt_end", pa.int64()),
    ]
)
"""The last two columns are null for a copy. For an excerpt, they say where it lies in the items' letters."""
_COLUMNS = pa.schema([*DOCUMENT, (STARTS, pa.bool_()), (ENDS, pa.bool_())])
_CUT_ROWS = b"cut_rows"


class _Speller(NamedTuple):
    backend: Backend
    folder: Folder


class ScanTask(Task[ScanUnit, pa.RecordBatch]):
    """Each process builds the index and loads each tokenizer once, when it first needs them."""

    def __init__(self, items: ItemLetters, least_telling: int, outputs: list[Location]) -> None:
        self._items, self._least_telling, self._outputs = items, least_telling, outputs
        self._index_lock, self._tokenizer_lock = threading.Lock(), threading.Lock()
        self._matcher: Matcher | None = None
        self._spellers: dict[frozenset[tuple[str, str]], _Speller] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return ScanTask, (self._items, self._least_telling, self._outputs)

    def process(self, unit: ScanUnit, worker: Worker) -> pa.RecordBatch:
        find_hits = functools.partial(_find_hits, self._load_speller(unit), self._load_matcher())
        hits, cut_rows = [], 0
        for own_hits, own_cut_rows in worker.map(find_hits, read_documents(unit, worker, _COLUMNS)):
            hits += [hit | {"output_index": unit.output} for hit in own_hits]
            cut_rows += own_cut_rows
        return pa.RecordBatch.from_pylist(hits, HIT.with_metadata({_CUT_ROWS: str(cut_rows)}))

    def _load_matcher(self) -> Matcher:
        with self._index_lock:
            self._matcher = self._matcher or Matcher(self._items, self._least_telling)
            return self._matcher

    def _load_speller(self, unit: ScanUnit) -> _Speller:
        key = frozenset(unit.recipe.tokenizer.items())
        with self._tokenizer_lock:
            if key not in self._spellers:
                backend = load_decoder(DatasetReader(self._outputs[unit.output]))
                self._spellers[key] = _Speller(backend, Folder(backend, Style.LETTERS))
            return self._spellers[key]


def count_cut_rows(outcome: pa.RecordBatch) -> int:
    """Return how many documents of a unit are only parts of longer texts, which `repair` has stored one by one."""
    return int(outcome.schema.metadata[_CUT_ROWS])


def _find_hits(speller: _Speller, matcher: Matcher, batch: Batch) -> tuple[list[dict[str, Any]], int]:
    """Return the hits, and the number of documents that lack their start or their end."""
    text, bounds = speller.folder.fold(batch.ids, batch.offsets)
    hits = []
    for number, matches in itertools.groupby(matcher.find(text, bounds), lambda match: match.document):
        ids = batch.sequence(number)
        document = _Document(
            speller.backend, ids, text[bounds[number] : bounds[number + 1]], speller.folder.locate(ids)
        )
        columns = batch.rows.select(DOCUMENT.names).slice(number, 1).to_pylist()[0] | {"tokens": len(ids)}
        for item, own in itertools.groupby(matches, lambda match: int(matcher.items.originals[match.item])):
            sound = [match for match in own if not (matcher.must_be_whole(match.item) and document.cuts_number(match))]
            hits += [columns | {"item": item} | document.describe(match) for match in _choose_best(sound)]
    return hits, int((~batch.flags(STARTS) | ~batch.flags(ENDS)).sum())


def _choose_best(matches: list[Match]) -> Iterator[Match]:
    """Yield the fullest copy of an item. Failing that, yield each excerpt once, since some may prove to be common."""
    ordered = sorted(matches, key=lambda match: (match.excerpt is not None, -match.similarity))
    seen = set()
    for match in ordered:
        if match.excerpt not in seen:
            yield match
        if match.excerpt is None:
            return
        seen.add(match.excerpt)


class _Document(NamedTuple):
    """Leads from a document's folded letters back to its tokens."""

    backend: Backend
    ids: Ids
    letters: Bytes
    token_starts: Offsets
    """Where the letters of each token start, followed by their number."""

    def describe(self, match: Match) -> dict[str, Any]:
        start, end = self._find_tokens(match.start, match.end)
        excerpt_start, excerpt_end = match.excerpt or (None, None)
        return {
            "similarity": match.similarity,
            "span_start": start,
            "span_end": end,
            "span_text": self.backend.decode(self.ids[start:end]),
            "excerpt_start": excerpt_start,
            "excerpt_end": excerpt_end,
        }

    def cuts_number(self, match: Match) -> bool:
        """Return whether the match starts or ends inside a number, as "the root of 12" does in "the root of 123"."""
        for edge in match.start, match.end:
            if 0 < edge < len(self.letters) and self.letters[edge - 1 : edge + 1].tobytes().isdigit():
                start, end = self._find_tokens(edge - 1, edge + 1)
                if self.backend.decode(self.ids[start:end]).strip().isdigit():
                    return True
        return False

    def _find_tokens(self, start: int, end: int) -> tuple[int, int]:
        """Return the range of tokens that spell these letters."""
        first = int(self.token_starts.searchsorted(start, "right")) - 1
        stop = int(self.token_starts.searchsorted(end))
        # A character that is spread over several tokens counts for the last one.
        for earlier in range(first, max(first - 4, -1), -1):
            if not self.backend.decode(self.ids[earlier : first + 1]).startswith("\ufffd"):
                return earlier, stop
        return first, stop
