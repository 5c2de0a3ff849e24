"""The Python API. The heavy libraries load when a command is called, not when the package is imported."""

import os
from collections.abc import Iterator, Sequence
from typing import Unpack

from shardsmith.config import Options, TiktokenSettings, resolve
from shardsmith.result import Result

_Path = str | os.PathLike[str]


def run(
    inputs: _Path | Sequence[_Path] | Iterator[_Path] | None = None,
    output: _Path | None = None,
    tokenizer: _Path | TiktokenSettings | None = None,
    *,
    config: _Path | None = None,
    progress: bool = False,
    **options: Unpack[Options],
) -> Result:
    """Tokenize text rows into checked token shards, or finish an earlier run.

        result = shardsmith.run("corpus/", "tokens/", "openai-community/gpt2", max_length=2048)
        assert result.rows == result.kept + result.rejected

    The options are those of `shardsmith run`, with underscores. They win over the YAML file `config`,
    except that None means "not given". Nothing is printed unless `progress` is true.

    Raises `DataError`, `ConfigError` or `StorageError`. Finished work is kept for the next call.
    """
    settings = resolve({"inputs": inputs, "output": output, "tokenizer": tokenizer, **options}, config)
    from shardsmith.commands.run import run as command

    return command(settings, progress)
