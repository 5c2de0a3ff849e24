"""Send many tiny files through the rules as one batch, and part it again. Each then has what it would have alone."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Hashable
from contextlib import suppress
from dataclasses import replace

import numpy as np

from shardsmith.build.pipeline import Flow, Unit
from shardsmith.core.batch import CHAT, Batch, concatenate, offsets_of
from shardsmith.core.errors import DataError
from shardsmith.core.ledger import Ledger
from shardsmith.executors.task import Worker
from shardsmith.sources.reading import snapshot
from shardsmith.storage import for_each

# Beyond this, the rules cost more for a file's content than for its being a batch.
_STORED_BYTES = 32 << 10
_READ_BYTES = 256 << 10


def coalesce_small_files(
    flow: Flow, units: list[Unit], worker: Worker, then: Callable[[Batch], Batch] = lambda batch: batch
) -> list[Unit]:
    """The units, the tiny ones `sifted`. `then` may add columns to the documents while they are together."""
    tiny = {at: unit for at, unit in enumerate(units) if _is_tiny(unit) and flow.is_row_by_row(unit)}
    if len(tiny) < 2:
        return units
    alike: dict[Hashable, dict[int, Batch]] = defaultdict(dict)
    # Only the requests are made all at once. A compressed file may hold any amount, so each waits for a core.
    files = for_each(_fetched, tiny.values(), (unit.file.location for unit in tiny.values()))
    read = worker.map(lambda unit: _rows(flow, unit) if unit else None, files)
    for (at, unit), rows in zip(tiny.items(), read, strict=True):
        if rows is not None:
            alike[tuple(rows.rows.schema.names), *rows.rows.schema.types, rows.ids.dtype, unit.conventions][at] = rows
    units = list(units)
    for sifted in worker.map(lambda group: _sift(flow, units[min(group)], group, then), alike.values()):
        for at, result in sifted.items():
            units[at] = replace(units[at], sifted=result)
    return units


def _is_tiny(unit: Unit) -> bool:
    # A migration's own kind of unit does not read its file.
    return type(unit) is Unit and unit.of == 1 and sum(f.size for f in unit.file.files.values()) <= _STORED_BYTES


def _fetched(unit: Unit) -> Unit | None:
    with suppress(DataError):
        return replace(unit, file=snapshot(unit.file))
    return None


def _rows(flow: Flow, unit: Unit) -> Batch | None:
    """None unless they are one small batch."""
    with suppress(DataError):
        reads = list(itertools.islice(flow.reads(unit), 2))
        if len(reads) == 1 and (rows := reads[0].rows).rows.get_total_buffer_size() <= _READ_BYTES:
            return rows
    return None


def _sift(
    flow: Flow, example: Unit, group: dict[int, Batch], then: Callable[[Batch], Batch]
) -> dict[int, tuple[Batch, Batch, Ledger]]:
    firsts = offsets_of(list(map(len, group.values())))
    joined, ledger = concatenate(list(group.values())).with_column("row", np.arange(firsts[-1])), Ledger()
    try:
        kept = flow.apply(joined, example, ledger)
    except DataError:
        # Each file then goes through the rules alone, so that only the faulty one fails.
        return {}
    # Only lines of JSON show their masks this late, and the rules for those look at a whole batch.
    if kept.mask is not None or kept.has(CHAT) or joined.has("attention_mask"):
        return {}
    entries, numbers = ledger.settle(), kept.rows["row"].to_numpy()
    cuts = numbers.searchsorted(firsts)
    kept = then(kept).with_column("row", numbers - np.repeat(firsts[:-1], np.diff(cuts)))
    return {
        at: (rows, kept.slice(start, stop - start), Ledger.of_rows(entries, first, first + len(rows)))
        for (at, rows), first, (start, stop) in zip(
            group.items(), firsts.tolist(), itertools.pairwise(cuts.tolist()), strict=False
        )
    }
