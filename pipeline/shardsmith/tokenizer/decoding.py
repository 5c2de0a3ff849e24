"""Decode whole batches, without the tokenizer's library wherever its decoder only joins pieces."""

import pyarrow as pa

from shardsmith.core.batch import Batch
from shardsmith.tokenizer.backend import Backend
from shardsmith.tokenizer.vocabulary import Vocabulary, without_first_space


def decode_to_bytes(backend: Backend, vocabulary: Vocabulary, batch: Batch) -> pa.Array:
    """Return the bytes that each row spells, as a binary array."""
    if not backend.joins_pieces:
        return pa.array([backend.decode(batch.sequence(row)).encode() for row in range(len(batch))], pa.large_binary())
    decoded = vocabulary.decode_bytes(batch.ids, batch.offsets)
    return without_first_space(decoded) if backend.strips_space else decoded
