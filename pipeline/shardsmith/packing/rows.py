"""Arrange a window of documents into the rows of a shard, in their final order."""

import itertools
import math
from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from shardsmith.core.batch import Batch, Offsets, offsets_of, portion_bounds
from shardsmith.core.columns import SEQ_LENGTHS
from shardsmith.core.recipe import PackRecipe
from shardsmith.formats.base import GROUP_TOKENS
from shardsmith.packing.best_fit import best_fit
from shardsmith.shuffle.rng import permutation
from shardsmith.steps.padding import pad_right
from shardsmith.steps.tokens import cut


def arrange_rows(documents: Batch, recipe: PackRecipe, pad_id: int, key: str) -> Iterator[Batch]:
    """Shuffle and pack documents. The order is computed for all at once, but ids are copied a row group at a time."""
    order, length = permutation(len(documents), recipe.seed, key), recipe.seq_len
    if length is None:
        bounds = portion_bounds(offsets_of(documents.lengths[order]), GROUP_TOKENS)
        yield from map(documents.take, np.split(order, bounds[1:-1]))
        return
    # This is where each document starts if all are put end to end.
    starts = np.empty(len(order), np.int64)
    starts[order] = offsets_of(documents.lengths[order])[:-1]
    pieces = cut(documents, length, starts % length if recipe.strategy == "concatenate" else 0)
    owners = documents.rows_of(pieces.offsets[:-1])
    positions = starts[owners] + pieces.offsets[:-1] - documents.offsets[owners]
    order = positions.argsort()
    if recipe.strategy == "concatenate":
        rows = positions[order] // length
    else:
        rows = best_fit(pieces.lengths[order], length)
        # Best fit orders bins by their longest piece, and keeps a long document's bins together, so shuffle them.
        rows = permutation(int(rows.max()) + 1, recipe.seed, key, "rows")[rows]
        order = order[(rows * len(rows) + np.arange(len(rows))).argsort()]
    bounds = offsets_of(np.bincount(rows))
    step = math.ceil(GROUP_TOKENS / length)
    for first, stop in itertools.pairwise([*range(0, len(bounds) - 1, step), len(bounds) - 1]):
        group = pieces.take(order[bounds[first] : bounds[stop]])
        yield pad_right(_join_pieces(group, bounds[first : stop + 1] - bounds[first], length), length, pad_id)


def _join_pieces(pieces: Batch, bounds: Offsets, length: int) -> Batch:
    offsets = pieces.offsets[bounds]
    padding = length - np.diff(offsets)
    # TRL makes positions from these lengths, so they must add up to the whole row.
    lengths = np.insert(pieces.lengths, bounds[1:][padding > 0], padding[padding > 0])
    columns = {SEQ_LENGTHS: _lists(bounds + offsets_of(padding > 0), pa.array(lengths, pa.int32()))}
    columns |= {name: _lists(bounds, pieces.rows[name]) for name in pieces.rows.schema.names}
    return Batch(pa.record_batch(columns), pieces.ids, offsets, pieces.mask)


def _lists(bounds: Offsets, values: pa.Array) -> pa.Array:
    return pa.ListArray.from_arrays(pa.array(bounds, pa.int32()), values)
