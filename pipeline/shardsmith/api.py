"""The Python API."""

import os
import sys
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, TypeGuard, Unpack, cast, overload

from shardsmith.commands import perform
from shardsmith.config.options import (
    DoctorOptions,
    MigrateOptions,
    PackOptions,
    RepairOptions,
    ReportOptions,
    RunOptions,
    ShowOptions,
    TiktokenSettings,
    TokenizeOptions,
    VerifyOptions,
)
from shardsmith.config.resolve import resolve
from shardsmith.core.errors import ConfigError
from shardsmith.core.results import Comparison, Diagnosis, Migration, Packing, Result, Tokenized, Verification
from shardsmith.viewing.views import Report, Showing

if TYPE_CHECKING:
    from ray.data import Dataset

_Path = str | os.PathLike[str]
_Paths = _Path | Sequence[_Path] | Iterator[_Path]


def run(
    inputs: "_Paths | Dataset | None" = None,
    output: _Path | None = None,
    tokenizer: _Path | TiktokenSettings | None = None,
    *,
    config: _Path | None = None,
    progress: bool = False,
    **options: Unpack[RunOptions],
) -> Result:
    """Tokenize text rows into checked token shards, or finish an earlier run.

        result = shardsmith.run("corpus/", "tokens/", "openai-community/gpt2", max_length=2048)
        assert result.rows == result.kept + result.rejected

    `inputs` may also be a `ray.data.Dataset`, which is then computed once, as a stream.

    The options are those of `shardsmith run`, with underscores. They win over the YAML file `config`,
    except that None means "not given". Nothing is printed unless `progress` is true.

    Raises `DataError`, `ConfigError` or `StorageError`. Finished work is kept for the next call.
    Any other exception is a bug in shardsmith. A bug in a worker process is raised as `InternalError`.
    """
    given = {"inputs": inputs, "output": output, "tokenizer": tokenizer, **options}
    if _is_dataset(inputs):
        settings = resolve("run", given | {"inputs": "dataset"}, config)
        from shardsmith.build.ray_dataset.writing import write

        return write(inputs, settings | {"inputs": []})
    settings = resolve("run", given, config)
    return cast(Result, perform("run", settings, progress))


def tokenize(
    dataset: "Dataset",
    tokenizer: _Path | TiktokenSettings | None = None,
    *,
    config: _Path | None = None,
    **options: Unpack[TokenizeOptions],
) -> Tokenized:
    """Tokenize a `ray.data.Dataset` by the rules of `run`, into token rows and rejects.

        tokenized = shardsmith.tokenize(dataset, tokenizer="openai-community/gpt2")
        tokenized.rows.write_parquet("tokens/")
        tokenized.rejects.show()

    The dataset is computed once, now, and the outcome is held in Ray's object store. To stream one that is too
    large for that into shards, give it to `run`. Too many rejects raise a `DataError`, whose `result` has them.
    """
    if not _is_dataset(dataset):
        raise ConfigError(f"tokenize takes a ray.data.Dataset, not {type(dataset).__name__}. For files, use run.")
    settings = resolve("tokenize", {"tokenizer": tokenizer, **options}, config)
    from shardsmith.build.ray_dataset.tokenizing import tokenize as command

    return command(dataset, settings)


def _is_dataset(value: object) -> "TypeGuard[Dataset]":
    return "ray.data" in sys.modules and isinstance(value, sys.modules["ray.data"].Dataset)


def repair(
    inputs: _Paths | None = None,
    output: _Path | None = None,
    tokenizer: _Path | TiktokenSettings | None = None,
    *,
    config: _Path | None = None,
    progress: bool = False,
    **options: Unpack[RepairOptions],
) -> Result:
    """Mend anyone's token shards into a new output, in any format. The inputs stay as they are.

        shardsmith.repair("old/", "clean/", "openai-community/gpt2", format="megatron").repairs
        # {'double_eos_collapsed': 12, 'eos_appended': 3}

    Options and errors are as for `run`. Where a guess could damage data, a `ConfigError` names the option
    that settles the doubt, before anything is written.
    """
    settings = resolve("repair", {"inputs": inputs, "output": output, "tokenizer": tokenizer, **options}, config)
    return cast(Result, perform("repair", settings, progress))


def verify(
    path: _Paths | None = None,
    tokenizer: _Path | TiktokenSettings | None = None,
    *,
    config: _Path | None = None,
    progress: bool = False,
    **options: Unpack[VerifyOptions],
) -> Verification:
    """Check an output of shardsmith, or anyone's token shards with their `tokenizer`. Nothing is written.

    It returns only if the shards pass, so that a job cannot train on them by overlooking a flag.
    Otherwise it raises a `DataError` whose `result.findings` lists the faults.
    """
    settings = resolve("verify", {"inputs": path, "tokenizer": tokenizer, **options}, config)
    return cast(Verification, perform("verify", settings, progress))


def doctor(
    tokenizer: _Path | TiktokenSettings | None = None,
    *,
    config: _Path | None = None,
    **options: Unpack[DoctorOptions],
) -> Diagnosis:
    """Explain a tokenizer, and what in it can go wrong in training. It raises only if that cannot be used."""
    settings = resolve("doctor", {"tokenizer": tokenizer, **options}, config)
    return cast(Diagnosis, perform("doctor", settings))


@overload
def migrate(
    path: _Path | None = ...,
    output: None = ...,
    tokenizer: _Path | TiktokenSettings | None = ...,
    *,
    config: _Path | None = ...,
    progress: bool = ...,
    **options: Unpack[MigrateOptions],
) -> Comparison: ...
@overload
def migrate(
    path: _Path | None,
    output: _Path,
    tokenizer: _Path | TiktokenSettings | None = ...,
    *,
    config: _Path | None = ...,
    progress: bool = ...,
    **options: Unpack[MigrateOptions],
) -> Migration: ...
def migrate(
    path: _Path | None = None,
    output: _Path | None = None,
    tokenizer: _Path | TiktokenSettings | None = None,
    *,
    config: _Path | None = None,
    progress: bool = False,
    **options: Unpack[MigrateOptions],
) -> Comparison | Migration:
    """Say what a new tokenizer means for the output at `path`; and, given `output`, write what a fresh run would.

        shardsmith.migrate("tokens/", tokenizer="new-tokenizer/").verdict  # 'partial'
        shardsmith.migrate("tokens/", "tokens-2/", "new-tokenizer/").retokenized  # 912

    A verdict never raises: look at its `holds`. The old output is left as it is.
    """
    settings = resolve("migrate", {"inputs": path, "output": output, "tokenizer": tokenizer, **options}, config)
    return cast(Comparison | Migration, perform("migrate", settings, progress))


def pack(
    inputs: _Paths | None = None,
    output: _Path | None = None,
    *,
    config: _Path | None = None,
    progress: bool = False,
    **options: Unpack[PackOptions],
) -> Packing:
    """Shuffle, split and pack outputs that share a tokenizer into a new one, for a trainer to read.

        shardsmith.pack(["web-tokens/", "code-tokens/"], "packed/", seq_len=2048, val_fraction=0.001, seed=1)

    The same inputs and seed give the same bytes at any worker count. The inputs are left as they are.
    """
    settings = resolve("pack", {"inputs": inputs, "output": output, **options}, config)
    return cast(Packing, perform("pack", settings, progress))


def show(path: _Path | None = None, *, config: _Path | None = None, **options: Unpack[ShowOptions]) -> Showing:
    """Find documents or rejects of an output. Nothing is printed.

    shardsmith.show("tokens/", shard="3", offset=1_000_000)  # which source row is behind this loss spike?
    """
    settings = resolve("show", {"inputs": path, **options}, config)
    return cast(Showing, perform("show", settings))


def report(
    path: _Path | None = None,
    output: _Path | None = None,
    *,
    config: _Path | None = None,
    **options: Unpack[ReportOptions],
) -> Report:
    """Write one self-contained HTML page about an output, from its records. No shard is read."""
    settings = resolve("report", {"inputs": path, "output": output, **options}, config)
    return cast(Report, perform("report", settings))
