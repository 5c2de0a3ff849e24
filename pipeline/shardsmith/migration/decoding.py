"""From stored ids back to the text that they spell, and on to another tokenizer's ids."""

import numpy as np
import pyarrow as pa

from shardsmith.core.batch import ENDS, STARTS, Batch, raw_bytes
from shardsmith.core.ledger import Ledger
from shardsmith.tokenizer.encoder import Encoder
from shardsmith.tokenizer.vocabulary import UNKNOWN, without_first_space


def strip_bos_eos(documents: Batch, encoder: Encoder) -> Batch:
    """Framed documents without their BOS and EOS."""
    heads = documents.flags(STARTS) & (encoder.roles.bos is not None)
    return documents.trim(heads.astype(np.int64), documents.flags(ENDS).astype(np.int64))


def decode_ids(batch: Batch, encoder: Encoder) -> pa.Array:
    """Bytes. For a row that is `exact`, this is the very text that was encoded."""
    backend = encoder.backend
    if not backend.joins_pieces:
        return pa.array([backend.decode(batch.sequence(row)).encode() for row in range(len(batch))], pa.large_binary())
    spelled = encoder.vocabulary.decode_bytes(batch.ids, batch.offsets)
    return without_first_space(spelled) if backend.strips_space else spelled


def decode_documents(documents: Batch, encoder: Encoder) -> Batch:
    rows = documents.rows.select([name for name in ("source", "row", "id") if documents.has(name)])
    return Batch.of_rows(rows.append_column("text", decode_ids(strip_bos_eos(documents, encoder), encoder)))


def drop_unknown(rows: Batch, ledger: Ledger) -> Batch:
    """Decoded text has a byte that no text has wherever the old tokenizer did not know a character."""
    data, starts = raw_bytes(rows.rows["text"])
    lost = np.unique(starts.searchsorted(np.flatnonzero(data == UNKNOWN[0]), "right") - 1).tolist()
    return ledger.drop(rows, "needs_source", dict.fromkeys(lost, "its old ids hold the unknown token"))
