"""What `tokenize` returns. Importing it does not import Ray."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from shardsmith.result import Counts, SpecialTokens

if TYPE_CHECKING:
    from ray.data import Dataset


@dataclass(frozen=True)
class Tokenized:
    """Both datasets are views of one computed result, so they may be used any number of times."""

    rows: "Dataset"
    """`input_ids` and the other columns of a Parquet shard, beside the input's columns but for its text."""
    rejects: "Dataset"
    """The input's rows as they were, with `reject_reason` and `reject_detail`."""
    counts: Counts
    special_tokens: SpecialTokens
    notes: list[str]
