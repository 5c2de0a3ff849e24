"""The one place that decides what a document is: left out, held out, or a training document of some sources."""

from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from shardsmith.core.batch import Batch, Flags, Offsets
from shardsmith.core.columns import ENDS, STARTS
from shardsmith.core.condition import RowError, parse_condition
from shardsmith.core.errors import DataError
from shardsmith.core.inherited import swap_places
from shardsmith.core.recipe import Recipe
from shardsmith.packing.exclusion import keep
from shardsmith.packing.mixture.order import order_keys
from shardsmith.packing.mixture.own_types import in_own_types
from shardsmith.packing.mixture.recipe import selectable_columns
from shardsmith.shuffle.partitioning import InputShard
from shardsmith.shuffle.rng import hash_rows, is_held_out


class Members(NamedTuple):
    """The documents of a batch that belong to one source, by their places in the batch."""

    source: int
    train: Offsets
    keys: Offsets
    """For each training document, its key in the order of the source."""
    val: Offsets
    """A document that belongs to several sources is held out only once, for the first of them."""


class Selection(NamedTuple):
    is_excluded: Flags
    members: list[Members]
    """One item for each source that reads the shard."""


@dataclass(frozen=True)
class Selector:
    """Applies --exclude, then the conditions, and then the validation split.

    The split depends on nothing but the document, so no document is held out for one source and trained by another.
    """

    recipe: Recipe
    """The recipe of the packed output."""

    @property
    def needs_ids(self) -> bool:
        assert self.recipe.packing and self.recipe.mixture
        return bool(self.recipe.packing.val_fraction and not self.recipe.mixture.val_by)

    def sources_of(self, shard: InputShard) -> list[int]:
        assert self.recipe.mixture
        return [number for number, source in enumerate(self.recipe.mixture.sources) if shard.origin in source.origins]

    def select(self, documents: Batch, shard: InputShard) -> Selection:
        packing, mixture = self.recipe.packing, self.recipe.mixture
        assert packing and mixture
        rows = documents.columns(selectable_columns(self.recipe.metadata))
        is_excluded = np.zeros(len(rows), bool)
        if shard.excluded is not None:
            is_excluded = ~keep(documents, shard.excluded)
        # A condition sees the `source` and the `row` that a user sees in the shards.
        shown = in_own_types(swap_places(rows), mixture, shard.origin)
        wanted = meeting(mixture.where, shown, np.flatnonzero(~is_excluded))
        judged = Batch(rows, documents.ids, documents.offsets)
        for edge in STARTS, ENDS:
            judged = judged.with_column(edge, documents.flags(edge))
        is_val = is_held_out(judged, packing)
        is_unclaimed, hashes, members = is_val.copy(), hash_rows(rows), []
        twins: Counter[str | None] = Counter()
        for number in self.sources_of(shard):
            where = mixture.sources[number].where
            own = meeting(where, shown, wanted)
            train, val = own[~is_val[own]], own[is_unclaimed[own]]
            is_unclaimed[val] = False
            members.append(Members(number, train, order_keys(hashes[train], packing.seed, where, twins[where]), val))
            twins[where] += 1
        return Selection(is_excluded, members)


def meeting(sql: str | None, rows: pa.RecordBatch, places: Offsets) -> Offsets:
    """Return those of the places whose rows meet the condition."""
    if sql is None:
        return places
    try:
        return places[parse_condition(sql).mask(rows.take(places))]
    except RowError as error:
        place = int(places[error.index])
        raise DataError(f"Cannot select {rows['source'][place]}, row {rows['row'][place].as_py():,}: {error}") from None
