"""Tokenize sharded text into token shards that are checked document by document."""

from shardsmith._version import __version__
from shardsmith.api import doctor, migrate, repair, run, verify
from shardsmith.errors import ConfigError, DataError, ShardsmithError, StorageError
from shardsmith.result import Comparison, Diagnosis, Migration, Result, Verification

__all__ = [
    "Comparison",
    "ConfigError",
    "DataError",
    "Diagnosis",
    "Migration",
    "Result",
    "ShardsmithError",
    "StorageError",
    "Verification",
    "__version__",
    "doctor",
    "migrate",
    "repair",
    "run",
    "verify",
]
