"""List the rejects of an output by reason, and read as few files as possible for the examples."""

from collections import Counter
from collections.abc import Iterator
from itertools import islice

import msgspec

from shardsmith.dataset.damage import open_parquet
from shardsmith.dataset.reader import as_input
from shardsmith.dataset.schema import Record, StoredFile
from shardsmith.dataset.shard_reader import Query, matching_rows
from shardsmith.storage import Location, for_each
from shardsmith.viewing.views import Reason, Reject

_BATCH_ROWS = 1 << 13


def list_rejects(folder: Location, records: list[Record], most: int, only: str | None = None) -> list[Reason]:
    """Return the reasons, the commonest first. The records give the counts, and say which files hold a reason."""
    counts: Counter[str] = Counter()
    for record in records:
        counts.update(record.counts.rejects)
    return [
        Reason(name, count, _examples(folder, records, name, most))
        for name, count in counts.most_common()
        if only in (None, name)
    ]


def _examples(folder: Location, records: list[Record], reason: str, most: int) -> list[Reject]:
    files = (file for record in records if reason in record.counts.rejects for file in record.rejects)
    return list(islice((row for file in files for row in _rows(folder, file, {"reason": [reason]})), most))


def search_rejects(folder: Location, records: list[Record], query: Query, most: int) -> list[Reason]:
    """Return the rejects that match a query. The records cannot count these, so every file is read."""
    files = [file for record in records for file in record.rejects]
    reasons: dict[str, Reason] = {}
    for rows in for_each(lambda file: list(_rows(folder, file, query)), files, [folder]):
        for row in rows:
            reason = reasons.setdefault(row.reason, Reason(row.reason, 0, []))
            reason.count += 1
            if len(reason.examples) < most:
                reason.examples.append(row)
    return sorted(reasons.values(), key=lambda reason: -reason.count)


def _rows(folder: Location, file: StoredFile, query: Query) -> Iterator[Reject]:
    with open_parquet(as_input(folder, file).files["data"]) as parquet:
        for rows in parquet.iter_batches(_BATCH_ROWS, use_threads=False):
            for at in matching_rows(rows, query).tolist():
                yield msgspec.convert(rows.slice(at, 1).to_pylist()[0], Reject)
