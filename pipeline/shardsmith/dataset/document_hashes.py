"""Recognize the same document in two outputs, whatever their formats and framing."""

import itertools
from collections.abc import Collection, Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash
from numpy.typing import NDArray

from shardsmith.core.batch import Batch, among
from shardsmith.core.recipe import Recipe
from shardsmith.dataset.shard_reader import ShardReader

Hashes = NDArray[np.uint64]


def read_sources(shard: ShardReader, sources: pa.Array, as_pieces: bool) -> Iterator[Batch]:
    """Yield a shard's documents, or its pieces, that came from these input files."""
    for batch in shard.pieces() if as_pieces else shard.documents():
        is_wanted = np.asarray(pc.is_in(batch.rows["source"], sources))
        if is_wanted.any():
            yield batch if is_wanted.all() else batch.filter(is_wanted)


def hash_documents(documents: Batch, recipes: Collection[Recipe], with_mask: bool = False) -> Hashes:
    """Hash the ids of each document, without the BOS and EOS of any of these recipes at its edges."""
    openers = [recipe.bos_id for recipe in recipes if recipe.bos_id is not None]
    closers = [recipe.eos_id for recipe in recipes]
    # A conversion may have put its own EOS after the one that ends a conversation.
    for _ in range(2):
        if len(documents.ids):
            heads = among(documents.firsts, openers) & (documents.lengths > 0)
            tails = among(documents.lasts, closers) & (documents.lengths > heads)
            documents = documents.trim(heads.astype(np.int64), tails.astype(np.int64))
    words = documents.ids.astype("<u4")
    if with_mask and documents.mask is not None:
        # No id needs the highest bit.
        words[~documents.mask] |= 1 << 31
    data = words.data
    spans = itertools.pairwise(documents.offsets.tolist())
    return np.fromiter((xxhash.xxh3_64_intdigest(data[start:end]) for start, end in spans), np.uint64, len(documents))
