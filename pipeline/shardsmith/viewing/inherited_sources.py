"""List the sources of an output whose rows came with their own. The manifest names only the files that were read."""

import pyarrow.compute as pc

from shardsmith.dataset.damage import open_parquet
from shardsmith.dataset.reader import as_input
from shardsmith.dataset.schema import Shard, StoredFile
from shardsmith.storage import Location, for_each


def stored_sources(folder: Location, files: list[Shard | StoredFile]) -> dict[str, None]:
    """Read the column `source` of these shards and reject files, and return each name once."""

    def read(file: Shard | StoredFile) -> list[str]:
        parts = as_input(folder, file).files
        with open_parquet(parts.get("provenance", parts["data"])) as parquet:
            names = parquet.read(["source"], use_threads=False)["source"]
        # A packed row has a list of sources.
        return list(pc.unique(pc.list_flatten(names) if names.type.num_fields else names).to_pylist())

    return dict.fromkeys(name for names in for_each(read, files, [folder]) for name in names)
