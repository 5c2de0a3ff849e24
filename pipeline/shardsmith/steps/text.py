"""Steps that check rows of text before they are encoded."""

from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardsmith.core.batch import Batch, raw_bytes
from shardsmith.core.columns import LINE_BYTES, LINE_ROWS
from shardsmith.core.ledger import Ledger


def validate_text(batch: Batch, max_bytes: int, ledger: Ledger) -> Batch:
    """Keep the rows that are worth encoding. Their `text` goes in as bytes and comes out as valid text."""
    batch = drop_unparsed(batch, ledger)
    sizes = np.diff(raw_bytes(batch.rows["text"])[1])
    large = {
        row: f"{sizes[row]:,} bytes, over the limit of {max_bytes:,} (--max-document-bytes)"
        for row in np.flatnonzero(sizes > max_bytes).tolist()
    }
    batch = decode_utf8(ledger.drop(batch, "too_large", large), ledger)
    text = batch.rows["text"]
    blank = pc.or_(pc.utf8_is_space(text), pc.equal(pc.binary_length(text), 0)).fill_null(True)
    return ledger.drop(batch, "empty", dict.fromkeys(pc.indices_nonzero(blank).to_pylist(), "null or blank"))


def drop_unparsed(batch: Batch, ledger: Ledger) -> Batch:
    """Drop the rows that a reader could not parse, which it has marked with a `reason` and a `detail`."""
    if not batch.has("reason"):
        return batch
    for reason in pc.unique(batch.rows["reason"].drop_null()).to_pylist():
        rows = pc.indices_nonzero(pc.equal(batch.rows["reason"], reason))
        details = batch.rows["detail"].take(rows).to_pylist()
        batch = ledger.drop(batch, reason, dict(zip(rows.to_pylist(), details, strict=True)))
    spent = [name for name in ("reason", "detail", LINE_BYTES, LINE_ROWS) if batch.has(name)]
    return replace(batch, rows=batch.rows.drop_columns(spent))


def decode_utf8(batch: Batch, ledger: Ledger) -> Batch:
    """Turn the `text` column from bytes into strings, and drop the rows that are not valid UTF-8."""
    try:
        # The cast validates UTF-8, which reading Parquet does not.
        return batch.with_column("text", batch.rows["text"].cast(pa.large_string()))
    except pa.ArrowInvalid:
        invalid = {}
    for row, data in enumerate(batch.rows["text"].to_pylist()):
        try:
            (data or b"").decode()
        except UnicodeDecodeError as error:
            invalid[row] = f"byte 0x{data[error.start]:02X} at offset {error.start:,}: {error.reason}"
    batch = ledger.drop(batch, "invalid_utf8", invalid)
    return batch.with_column("text", batch.rows["text"].cast(pa.large_string()))
