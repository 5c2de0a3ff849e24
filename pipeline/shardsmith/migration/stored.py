"""The documents of one of our shards as they were before it was written: whole, unpadded, with their source rows."""

from collections.abc import Generator
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from shardsmith.batch import CHAT, Batch, concatenate
from shardsmith.execution.flow import Flow
from shardsmith.inputs.listing import InputFile
from shardsmith.inputs.reading import check_sums, probe, read
from shardsmith.ledger import Ledger
from shardsmith.rules.columns import unpack

_CARRIED = ("source", "row", "id", "exact", "piece")


def stored_documents(file: InputFile, reader: Flow) -> Generator[tuple[Batch, float]]:
    """Each batch comes with the share of the shard that is then read."""
    check_sums(file)
    holder = file.files.get("provenance", file.files["data"])
    with holder.location.open(holder.size, 1 << 16) as stream:
        parquet = pq.ParquetFile(stream)
        origins = parquet.read([name for name in _CARRIED if name in parquet.schema_arrow.names], use_threads=False)
    # One past the end too, as that starts no further piece.
    is_first = np.append(origins["piece"].to_numpy() == 0, True) if "piece" in origins.schema.names else None
    layout, parts = probe(file, reader.wanted)
    pieces: list[Batch] = []
    row = 0
    for part in parts:
        for rows, _ in read(file, layout, part, reader.wanted):
            batch = unpack(rows, Ledger())
            if batch.attention is not None:
                batch = replace(batch, attention=None).keep_tokens(batch.attention)
            batch = replace(
                batch,
                rows=pa.record_batch(
                    {n: origins[n].slice(row, len(batch)).combine_chunks() for n in origins.schema.names}
                ),
            )
            row += len(batch)
            if is_first is not None:
                # A document may go on in the next batch.
                whole = int(np.flatnonzero(np.append(True, is_first[row - len(batch) + 1 : row + 1]))[-1])
                if not whole:
                    pieces.append(batch)
                    continue
                batch, pieces = _joined([*pieces, batch.slice(0, whole)]), [batch.slice(whole, len(batch) - whole)]
            if file.is_chat:
                yield batch.with_column(CHAT, np.ones(len(batch), bool)), row / len(origins)
            else:
                yield replace(batch, mask=None), row / len(origins)


def _joined(batches: list[Batch]) -> Batch:
    pieces = concatenate(batches)
    firsts = np.flatnonzero(pieces.rows["piece"].to_numpy() == 0)
    rows = pieces.rows.take(firsts).drop_columns(["piece"])
    return Batch(rows, pieces.ids, np.append(pieces.offsets[firsts], len(pieces.ids)), pieces.mask)
