"""Tokenize sharded text into token shards that are checked document by document."""

from shardsmith._version import __version__
from shardsmith.api import run
from shardsmith.errors import ConfigError, DataError, ShardsmithError, StorageError
from shardsmith.result import Result

__all__ = ["ConfigError", "DataError", "Result", "ShardsmithError", "StorageError", "__version__", "run"]
