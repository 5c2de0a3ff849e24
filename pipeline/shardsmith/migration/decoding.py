"""Recover the text of stored documents, by decoding their ids or by reading their source again."""

from collections.abc import Callable, Iterator

import numpy as np
import pyarrow as pa

from shardsmith.core.batch import Batch, Offsets, raw_bytes
from shardsmith.core.columns import ENDS, STARTS
from shardsmith.core.ledger import Ledger
from shardsmith.tokenizer.decoding import decode_to_bytes
from shardsmith.tokenizer.encoder import Encoder
from shardsmith.tokenizer.vocabulary import UNKNOWN


def strip_bos_eos(documents: Batch, encoder: Encoder) -> Batch:
    heads = documents.flags(STARTS) & (encoder.roles.bos is not None)
    return documents.trim(heads.astype(np.int64), documents.flags(ENDS).astype(np.int64))


def decode_ids(batch: Batch, encoder: Encoder) -> pa.Array:
    """Decode each row to bytes. For a row that is `exact`, these are the very bytes that were encoded."""
    return decode_to_bytes(encoder.backend, encoder.vocabulary, batch)


def decode_documents(documents: Batch, encoder: Encoder) -> Batch:
    return Batch.of_rows(documents.rows.append_column("text", decode_ids(strip_bos_eos(documents, encoder), encoder)))


def drop_unknown(rows: Batch, ledger: Ledger) -> Batch:
    """Drop the decoded rows that lost characters to the old tokenizer's unknown token."""
    data, starts = raw_bytes(rows.rows["text"])
    lost = np.unique(starts.searchsorted(np.flatnonzero(data == UNKNOWN[0]), "right") - 1).tolist()
    return ledger.drop(rows, "needs_source", dict.fromkeys(lost, "its old ids hold the unknown token"))


class SourceRows:
    """Picks rows from a unit's source in one pass. The source is opened only when a row is asked for."""

    def __init__(self, read: Callable[[], Iterator[Batch]]) -> None:
        self._read = read
        self._batches: Iterator[Batch] | None = None
        self._current: Batch | None = None

    def take(self, numbers: Offsets) -> list[Batch]:
        """Return the rows with these numbers, which must ascend within a call and from one call to the next."""
        found = []
        while len(numbers):
            self._batches = self._batches or self._read()
            if self._current is None or self._current.rows["row"][-1].as_py() < numbers[0]:
                self._current = next(batch for batch in self._batches if len(batch))
                continue
            rows = self._current.rows["row"].to_numpy()
            found.append(self._current.filter(np.isin(rows, numbers)))
            numbers = numbers[numbers > rows[-1]]
        return found

    @property
    def was_read(self) -> bool:
        return self._batches is not None
