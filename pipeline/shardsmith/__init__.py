"""Tokenize sharded text into token shards that are checked document by document."""

from shardsmith._version import __version__
from shardsmith.api import doctor, repair, run, verify
from shardsmith.errors import ConfigError, DataError, ShardsmithError, StorageError
from shardsmith.result import Diagnosis, Result, Verification

__all__ = [
    "ConfigError",
    "DataError",
    "Diagnosis",
    "Result",
    "ShardsmithError",
    "StorageError",
    "Verification",
    "__version__",
    "doctor",
    "repair",
    "run",
    "verify",
]
