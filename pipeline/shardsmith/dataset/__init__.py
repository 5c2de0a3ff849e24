"""An output folder: its manifest, its writer and its reader."""

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from shardsmith.dataset.token_dataset import TokenDataset


def open_dataset(
    path: str | os.PathLike[str], split: str = "train", *, storage_options: Mapping[str, Any] | None = None
) -> "TokenDataset":
    """Open one split of a complete output, in any format, on local or remote storage.

        data = shardsmith.open_dataset("s3://bucket/tokens")
        len(data)  # 1000
        data[7]    # {'input_ids': array([15496, 995, 50256]), 'source': 'a.parquet', 'row': 7, 'exact': True}

    An item is one stored sequence: a document, a piece of one after `max_length`, or a packed one after `seq_len`.
    `split` is "train", or "val" for what `pack` held out. `storage_options` go to fsspec.
    """
    # The import is here so that `import shardsmith` loads neither NumPy nor Arrow.
    from shardsmith.dataset.token_dataset import TokenDataset

    return TokenDataset(os.fspath(path), split, dict(storage_options or {}))
