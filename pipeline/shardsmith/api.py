"""The commands. Each is a Python function, and all but `tokenize` are on the command line too."""

from collections.abc import Callable
from typing import Any, Protocol, cast, overload

from shardsmith.commands import CommandLine, command, summary
from shardsmith.config import commands as configs
from shardsmith.config.options import PathLike
from shardsmith.config.resolve import is_dataset
from shardsmith.core.errors import ConfigError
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
from shardsmith.viewing.terminal import present
from shardsmith.viewing.views import Report, Showing


@command(
    configs.RunConfig,
    CommandLine(
        "INPUT... -o OUTPUT -t TOKENIZER",
        "text rows -> token shards and a manifest of rejects",
        "Tokenize text rows, check every document, and write token shards. A rerun resumes.",
        summary.summarize_run,
    ),
)
def run(config: configs.RunConfig) -> Result:
    """Tokenize text rows into checked token shards, or finish an earlier run.

        result = shardsmith.run("corpus/", "tokens/", "openai-community/gpt2", max_length=2048)
        assert result.rows == result.kept + result.rejected + result.filtered

    `inputs` may also be a `ray.data.Dataset`, which is then computed once, as a stream.
    Nothing is printed unless `progress` is true.

    Raises `DataError`, `ConfigError` or `StorageError`. Finished work is kept for the next call.
    Any other exception is a bug in shardsmith. A bug in a worker process is raised as `InternalError`.
    """
    if config.dataset is not None:
        from shardsmith.build.ray_dataset.writing import write_dataset

        return write_dataset(config)
    from shardsmith.build.file_job import write_files
    from shardsmith.build.text_pipeline import text_pipeline

    return write_files(config, lambda config, _, metadata: text_pipeline(config, metadata))


@command(configs.TokenizeConfig)
def tokenize(config: configs.TokenizeConfig) -> Tokenized:
    """Tokenize a `ray.data.Dataset` by the rules of `run`, into token rows and rejects.

        tokenized = shardsmith.tokenize(dataset, tokenizer="openai-community/gpt2")
        tokenized.rows.write_parquet("tokens/")
        tokenized.rejects.show()

    The dataset is computed once, now, and the outcome is held in Ray's object store. To stream one that is too
    large for that into shards, give it to `run`. Too many rejects raise a `DataError`, whose `result` has them.
    """
    if not is_dataset(config.dataset):
        kind = type(config.dataset).__name__
        raise ConfigError(f"tokenize takes a ray.data.Dataset, not {kind}. For files, use run.")
    from shardsmith.build.ray_dataset.tokenizing import tokenize

    return tokenize(config)


@command(
    configs.RepairConfig,
    CommandLine(
        "INPUT... -o OUTPUT -t TOKENIZER",
        "anyone's token shards -> clean shards",
        "Mend the BOS, EOS, padding and masks of token shards, and write them anew in any format. A rerun resumes.",
        summary.summarize_repair,
    ),
)
def repair(config: configs.RepairConfig) -> Result:
    """Mend anyone's token shards into a new output, in any format. The inputs stay as they are.

        shardsmith.repair("old/", "clean/", "openai-community/gpt2", format="megatron").repairs
        # {'double_eos_collapsed': 12, 'eos_appended': 3}

    Errors are as for `run`. Where a guess could damage data, a `ConfigError` names the option that settles the doubt,
    before anything is written.
    """
    from shardsmith.audit.repair import repair

    return repair(config)


@command(
    configs.VerifyConfig,
    CommandLine(
        "PATH [-t TOKENIZER] [--deep [-o DROPS]]",
        "check anyone's token shards; changes nothing",
        "Check an output of shardsmith, or other tools' shards (which need -t). Exits 1 if it finds a fault.",
        summary.summarize_verification,
    ),
)
def verify(config: configs.VerifyConfig) -> Verification:
    """Check an output of shardsmith, or anyone's token shards with their `tokenizer`. They stay as they are.

        shardsmith.verify("tokens/", deep=True, output="repeats.parquet").repetitive_documents  # 12

    It returns only if the shards pass, so that a job cannot train on them by overlooking a result.
    Otherwise it raises a `DataError` whose `result.findings` lists the faults.
    """
    from shardsmith.audit.verify import verify

    return verify(config)


@command(
    configs.DoctorConfig,
    CommandLine(
        "TOKENIZER",
        "what is right and wrong with a tokenizer",
        "Explain a tokenizer, and what in it can go wrong in training. Exits 1 if a finding is an error.",
        summary.summarize_diagnosis,
        summary.display_diagnosis,
        passes=lambda diagnosis: diagnosis.ok,
    ),
)
def doctor(config: configs.DoctorConfig) -> Diagnosis:
    """Explain a tokenizer, and what in it can go wrong in training. Raises only if the tokenizer cannot be used."""
    from shardsmith.audit.diagnosis import doctor

    return doctor(config)


class _Migrate(Protocol):
    """Tells a type checker that the result of `migrate` depends on `output`."""

    @overload
    def __call__(self, path: PathLike | None, output: PathLike, tokenizer: Any = ..., **options: Any) -> Migration: ...
    @overload
    def __call__(
        self, path: PathLike | None = ..., output: None = ..., tokenizer: Any = ..., **options: Any
    ) -> Comparison: ...


def _overloaded(function: Callable[..., Comparison | Migration]) -> _Migrate:
    return cast(_Migrate, function)


@_overloaded
@command(
    configs.MigrateConfig,
    CommandLine(
        "OUTPUT -t NEW [-o NEW_OUTPUT]",
        "after a tokenizer change: the verdict, or a new output",
        "Say whether an output still holds under a new tokenizer (exit 0) or not (exit 1). "
        "With -o, write what a fresh run would, and encode only what has changed.",
        summary.summarize_migration,
        passes=lambda result: not isinstance(result, Comparison) or result.holds,
    ),
)
def migrate(config: configs.MigrateConfig) -> Comparison | Migration:
    """Say what a new tokenizer means for the output at `path`. Given `output`, also write what a fresh run would.

        shardsmith.migrate("tokens/", tokenizer="new-tokenizer/").verdict  # 'partial'
        shardsmith.migrate("tokens/", "tokens-2/", "new-tokenizer/").retokenized  # 912

    A verdict never raises: look at its `holds`. The old output is left as it is.
    """
    from shardsmith.migration.migrate import migrate

    return migrate(config)


@command(
    configs.DedupConfig,
    CommandLine(
        "OUTPUT... -o DROPS [--similarity 0.8]",
        "list the documents that are exact or near copies",
        "Write a drop list of the documents that repeat an earlier one, for `pack --exclude`. Each is verified against "
        "the copy that is kept. The outputs are left as they are, and a rerun resumes.",
        summary.summarize_deduplication,
    ),
)
def dedup(config: configs.DedupConfig) -> Deduplication:
    """Write a drop list of the documents that repeat an earlier one. The first input wins, and no input is changed.

        shardsmith.dedup(["books/", "web/"], "copies.parquet", similarity=0.8).dropped  # 299
        shardsmith.pack(["books/", "web/"], "packed/", exclude="copies.parquet")

    Without `similarity`, only exact copies are listed. Every entry names the document that is kept, and was compared
    with that very document.
    """
    from shardsmith.duplicates.dedup import dedup

    return dedup(config)


@command(
    configs.DecontaminateConfig,
    CommandLine(
        "OUTPUT... --against EVAL... -o DROPS",
        "list the documents that hold a benchmark's items",
        "Find the documents that hold items of evaluation files, whatever their case, spacing and punctuation, and "
        "write a drop list for `pack --exclude`. Exits 0 whatever it finds. A rerun resumes.",
        summary.summarize_decontamination,
    ),
)
def decontaminate(config: configs.DecontaminateConfig) -> Decontamination:
    """Write a drop list of the documents that hold items of the evaluation files. The outputs stay as they are.

        result = shardsmith.decontaminate("tokens/", "leaks.parquet", against=["gsm8k-test.jsonl"])
        result.dropped, result.benchmarks[0].share  # (12, 0.0068)

    An evaluation file with a row that cannot be read raises a `DataError`, and one without items a `ConfigError`.
    """
    from shardsmith.contamination.decontaminate import decontaminate

    return decontaminate(config)


@command(
    configs.PackConfig,
    CommandLine(
        "OUTPUT... -o PACKED [--seq-len N]",
        "mix, shuffle, split and pack for training",
        "Shuffle the documents of outputs that share a tokenizer into shards of even size. "
        "With --seq-len, pack them into rows of that length. With --weights or --tokens, make a mixture of them. "
        "With --exclude, leave some of them out.",
        summary.summarize_packing,
    ),
)
def pack(config: configs.PackConfig) -> Packing:
    """Shuffle, split and pack outputs that share a tokenizer into a new one, for a trainer to read.

        shardsmith.pack(["web-tokens/", "code-tokens/"], "packed/", seq_len=2048, val_fraction=0.001, seed=1)
        shardsmith.pack(["web-tokens/", "code-tokens/"], "mixed/", weights=[0.8, 0.2], tokens="10B", max_epochs=2)

    The same inputs and seed give the same bytes at any worker count. The inputs are left as they are.
    """
    from shardsmith.packing.pack import pack

    return pack(config)


@command(
    configs.ShowConfig,
    CommandLine(
        "OUTPUT | DROPS",
        "look at documents, rejects and drop lists",
        "Print documents with their token boundaries, special tokens and loss mask, or list the rejects. "
        "For a drop list, print each entry beside what it matched.",
        display=present,
    ),
)
def show(config: configs.ShowConfig) -> Showing:
    """Find documents or rejects of an output, or entries of a drop list. Nothing is printed.

    shardsmith.show("tokens/", shard=3, offset=1_000_000)  # which source row is behind this loss spike?
    """
    from shardsmith.viewing.show import show

    return show(config)


@command(
    configs.ReportConfig,
    CommandLine(
        "OUTPUT -o FILE.html",
        "one HTML page about an output",
        "Write a page that needs no network: the verdict, the recipe, sources, lengths, outliers, rejects and repairs.",
        display=present,
    ),
)
def report(config: configs.ReportConfig) -> Report:
    """Write one self-contained HTML page about an output, from its records and its kept columns."""
    from shardsmith.viewing.report import report

    return report(config)
