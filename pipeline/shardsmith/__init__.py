"""Tokenize sharded text into token shards that are checked document by document."""

from typing import TYPE_CHECKING

from shardsmith._version import __version__
from shardsmith.api import decontaminate, dedup, doctor, migrate, pack, repair, report, run, show, tokenize, verify
from shardsmith.core.errors import ConfigError, DataError, InternalError, ShardsmithError, StorageError
from shardsmith.core.results import (
    Comparison,
    Decontamination,
    Deduplication,
    Diagnosis,
    Migration,
    Packing,
    Result,
    Tokenized,
    Verification,
)
from shardsmith.dataset import open_dataset
from shardsmith.viewing.views import Report, Showing

if TYPE_CHECKING:
    from shardsmith.loader.loader import Loader

__all__ = [
    "Comparison",
    "ConfigError",
    "DataError",
    "Decontamination",
    "Deduplication",
    "Diagnosis",
    "InternalError",
    "Loader",
    "Migration",
    "Packing",
    "Report",
    "Result",
    "ShardsmithError",
    "Showing",
    "StorageError",
    "Tokenized",
    "Verification",
    "__version__",
    "decontaminate",
    "dedup",
    "doctor",
    "migrate",
    "open_dataset",
    "pack",
    "repair",
    "report",
    "run",
    "show",
    "tokenize",
    "verify",
]


def __getattr__(name: str) -> "type[Loader]":
    # The import is here so that `import shardsmith` loads neither NumPy nor Arrow.
    if name == "Loader":
        from shardsmith.loader.loader import Loader

        return Loader
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
