"""Index the items' letters, and find the runs of letters that documents have in common with them."""

import numpy as np

from shardsmith.contamination.layout import RECENT_RUNS, RUN_FIELDS, WINDOW
from shardsmith.contamination.letters import ItemLetters, sum_weights, weigh
from shardsmith.core.batch import Offsets, offsets_of
from shardsmith.tokenizer.kernels.compiled.layout import Bytes
from shardsmith.words.machine_code import load_loops

LOOPS = "shardsmith.contamination.loops"
# Text that so many rows have in common is an instruction, a template or a stock phrase. Two rows are often variants.
_SHARING_ROWS = 3
# With a filter of 64 bits for this many windows, under 1% of a clean document's windows get past it.
_WINDOWS_PER_BUCKET = 4
_USUAL_RUNS = 1 << 12


class Index:
    """Finds runs of letters. Threads may share it."""

    def __init__(self, items: ItemLetters, least_telling: int) -> None:
        """An item is found only as a whole if it is escaped, or if its telling letters weigh under `least_telling`."""
        self.items, self._loops = items, load_loops(LOOPS)
        self._position_bits = len(items.letters).bit_length()
        entries = np.empty(len(items.letters), np.int64)
        count = self._loops["hash_windows"](items.letters, items.starts, len(items), self._position_bits, entries)
        entries[:count].sort()

        sizes = np.diff(items.starts)
        sharers = np.ones(len(items.letters), np.uint8)
        item_at = np.repeat(np.arange(-1, len(items), dtype=np.int32), np.append(1, sizes))
        self._loops["count_sharers"](entries, count, self._position_bits, item_at, items.rows, sharers)
        del item_at
        too_many = 2 if len(np.unique(items.rows)) == 2 else _SHARING_ROWS
        self.weights = weigh(items.letters)
        """The weight of each letter that is telling: it lies in no text that is shared, or repeated in its item."""
        self._loops["clear_shared"](items.starts, len(items), sharers, too_many, self.weights)
        self.telling = sum_weights(self.weights, items.starts)
        self.is_whole_only = (self.telling < least_telling) | items.is_escaped
        self._shortest_runs = np.where(self.is_whole_only, sizes - 1, WINDOW)

        self._bucket_bits = (count // _WINDOWS_PER_BUCKET).bit_length()
        self._filters = np.zeros(1 << self._bucket_bits, np.int64)
        bucket_sizes = np.zeros(len(self._filters), np.int32)
        buckets = self._bucket_bits, self._filters, bucket_sizes
        kept = self._loops["fill_buckets"](entries, count, self._position_bits, sharers, too_many, *buckets)
        self._entries, self._bucket_starts = entries[:kept], offsets_of(bucket_sizes).astype(np.int32)

    def find_runs(self, text: Bytes, bounds: Offsets) -> Offsets:
        """Return a row of `RUN_FIELDS` for each run in these folded documents."""
        documents = text, bounds, len(bounds) - 1
        items = self.items.letters, self.items.starts, len(self.items), self._shortest_runs
        table = self._entries, self._position_bits, self._bucket_bits, self._filters, self._bucket_starts
        room = _USUAL_RUNS
        while True:
            runs, recent = np.empty((room, RUN_FIELDS), np.int64), np.zeros(2 * RECENT_RUNS, np.int64)
            if (count := self._loops["find_runs"](*documents, *items, *table, recent, runs, room)) >= 0:
                return runs[:count]
            room *= 8
