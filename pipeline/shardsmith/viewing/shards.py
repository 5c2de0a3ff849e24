"""One shard of an output, searched and read as little as will do."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property

import numpy as np
import pyarrow as pa

from shardsmith.batch import Batch, Offsets
from shardsmith.formats.provenance import SEQ_LENGTHS
from shardsmith.inputs.reading import check_sums
from shardsmith.inputs.shard_contents import ShardContents
from shardsmith.output.finished import as_input
from shardsmith.output.schema import Shard
from shardsmith.recipe import Recipe
from shardsmith.storage import Location
from shardsmith.viewing.tables import Wanted, matching


class OpenShard(ShardContents):
    """A piece is known by its place in `origins`."""

    def __init__(self, folder: Location, shard: Shard, recipe: Recipe) -> None:
        self._input = as_input(folder, shard)
        super().__init__(self._input, recipe)
        self._last: tuple[int, Batch] | None = None

    @contextmanager
    def suspected(self) -> Iterator[None]:
        """Checksums take the whole shard, so they are checked only once its content has made no sense."""
        try:
            yield
        except (ValueError, LookupError, TypeError, MemoryError):
            check_sums(self._input)
            raise

    def first_pieces(self, wanted: Wanted) -> Offsets:
        """Of the documents with these values. Only their columns are read, as a search may visit every shard."""
        with self.suspected(), self._parquet() as parquet:
            names = parquet.schema_arrow.names
            wanted = {**wanted, "piece": [0]} if "piece" in names else wanted
            rows = parquet.read([name for name in wanted if name in names], use_threads=False)
            if self._recipe.seq_len:
                rows = pa.table({name: rows[name].combine_chunks().flatten() for name in rows.schema.names})
            return matching(rows, wanted)

    def pieces_of(self, place: int) -> Offsets:
        """All pieces of this one's document, in their order."""
        origins = self.origins
        if "piece" not in origins.schema.names:
            return np.array([place])
        keys = {
            name: [origins[name][place].as_py()] for name in ("origin", "source", "row") if name in origins.schema.names
        }
        places = matching(origins, keys)
        return places[np.argsort(origins["piece"].take(places))]

    def piece_at(self, offset: int) -> int:
        """The piece that holds this token, or that this padding follows."""
        sequence = self.sequence_at(offset)
        first, stop = self._sequences.searchsorted([sequence, sequence + 1]).tolist()
        block, at = self._block_of(first)
        starts = block.rows["offset"].to_numpy()[at : at + stop - first]
        return int(first + starts.searchsorted(offset, "right") - 1)

    def piece(self, place: int) -> Batch:
        block, at = self._block_of(place)
        return block.slice(at, 1)

    def ends_row(self, place: int) -> bool:
        return bool(place + 1 == len(self._sequences) or self._sequences[place + 1] != self._sequences[place])

    def lengths(self, places: Offsets) -> list[int]:
        if not self._recipe.seq_len:
            return [int(block.lengths[at]) for block, at in map(self._block_of, places.tolist())]
        # Packed pieces lie all over the shard, and few of them are shown.
        sequences, lists = self._sequences[places], self._provenance[SEQ_LENGTHS]
        items = lists.offsets.to_numpy()[sequences] + places - self._sequences.searchsorted(sequences)
        return list(lists.values.take(items).to_pylist())

    @cached_property
    def _block_starts(self) -> Offsets:
        return self._sequences.searchsorted(self._blocks[0])

    def _block_of(self, place: int) -> tuple[Batch, int]:
        """The pieces that are read with this one, and its place among them."""
        number = int(self._block_starts.searchsorted(place, "right")) - 1
        if not self._last or self._last[0] != number:
            self._last = number, self._pieces(number)
        return self._last[1], place - int(self._block_starts[number])
