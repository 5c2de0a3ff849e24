"""One shard of an output, searched and read as little as will do."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from shardsmith.core.batch import Offsets
from shardsmith.core.recipe import Recipe
from shardsmith.dataset.reader import as_input
from shardsmith.dataset.schema import Shard
from shardsmith.dataset.shard_reader import DOCUMENT_KEY, ShardReader
from shardsmith.sources.reading import check_sums
from shardsmith.storage import Location
from shardsmith.viewing.tables import ReadOptions, matching


class OpenShard(ShardReader):
    """Its contents, with a search by provenance."""

    def __init__(self, folder: Location, shard: Shard, recipe: Recipe) -> None:
        self._input = as_input(folder, shard)
        super().__init__(self._input, recipe)

    @contextmanager
    def suspected(self) -> Iterator[None]:
        """Checksums take the whole shard, so they are checked only once its content has made no sense."""
        try:
            yield
        except (ValueError, LookupError, TypeError, MemoryError):
            check_sums(self._input)
            raise

    def first_pieces(self, wanted: ReadOptions) -> Offsets:
        """Of the documents with these values. Only their columns are read, as a search may visit every shard."""
        with self.suspected():
            rows = self.some_origins([*wanted, "piece"])
            return matching(rows, {**wanted, "piece": [0]} if "piece" in rows.schema.names else wanted)

    def pieces_of(self, place: int) -> Offsets:
        """All pieces of this one's document, in their order."""
        origins = self.origins
        if "piece" not in origins.schema.names:
            return np.array([place])
        keys = {name: [origins[name][place].as_py()] for name in DOCUMENT_KEY if name in origins.schema.names}
        places = matching(origins, keys)
        return places[np.argsort(origins["piece"].take(places))]
