"""The config of each command: the groups of options that it takes, its own options, and its positional arguments."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal

from attrs import field, frozen
from msgspec import Meta

from shardsmith.config import groups
from shardsmith.config.mixture import MixtureConfig
from shardsmith.config.options import (
    Count,
    Dtype,
    FormatName,
    Help,
    Length,
    PathLike,
    Paths,
    Strategy,
    Whole,
    to_list,
    to_name,
    to_path,
    to_tokenizer,
)
from shardsmith.core.errors import ConfigError

if TYPE_CHECKING:
    from ray.data import Dataset

_TOKENIZER = "a Hub id[@revision], a folder, a tokenizer's file or tiktoken:NAME"
_FOLDER = "the output folder, local or a URL"
_Inputs = Annotated[
    Paths, Help("a file, folder or glob, local or a URL such as s3://bucket/data", "INPUT", required=True)
]
_Outputs = Annotated[Paths, Help("an output of shardsmith, local or a URL", "OUTPUT", required=True)]
_Output = Annotated[str, Help(_FOLDER, "OUTPUT", required=True)]
_Tokenizer = Annotated[groups.Tokenizer, Help(_TOKENIZER, "TOKENIZER", required=True)]


def _to_inputs(value: "PathLike | Iterable[PathLike] | Dataset | None") -> Any:
    """Only a type checker sees a dataset here, because `resolve` moves it to a field of its own."""
    return to_list(value)


@frozen(kw_only=True, slots=False)
class EncodeConfig(groups.FilterConfig, groups.ChatConfig, groups.TextConfig):
    """How text and conversations become ids."""

    def validate(self) -> None:
        super().validate()
        if self.text_column and self.chat_column:
            raise ConfigError("Rows are read either from --text-column or from --chat-column. Drop one.")
        if self.text_template is not None and (self.text_column or self.chat_column or self.prompt_column):
            raise ConfigError(
                "--text-template says what the text is, so drop --text-column, --chat-column and --prompt-column."
            )
        if bool(self.prompt_column) != bool(self.completion_column):
            raise ConfigError(
                "A conversation needs both --prompt-column and --completion-column. Give both, or neither."
            )
        if self.prompt_column and (self.text_column or self.chat_column):
            raise ConfigError("Rows are read from --prompt-column, --text-column or --chat-column. Give only one.")


@frozen(kw_only=True, slots=False)
class WriteConfig(
    groups.OutputConfig,
    groups.LeaseConfig,
    groups.InputConfig,
    groups.ExecutorConfig,
    groups.BudgetConfig,
    groups.FilesConfig,
    groups.ShardConfig,
    groups.MetadataConfig,
    groups.DocumentConfig,
):
    """What `run` and `repair` have in common."""


@frozen(slots=False)
class RunConfig(WriteConfig, EncodeConfig):
    inputs: _Inputs = field(default=None, converter=_to_inputs)
    output: _Output = field(default="", converter=to_path)
    tokenizer: _Tokenizer = field(default="", converter=to_tokenizer)
    dataset: "Dataset | None" = field(default=None, kw_only=True)
    """A Ray dataset that was given as `inputs`."""


@frozen(slots=False)
class TokenizeConfig(groups.BudgetConfig, groups.LengthConfig, EncodeConfig):
    dataset: "Dataset"
    tokenizer: _Tokenizer = field(default="", converter=to_tokenizer)
    workers: Annotated[Count | None, groups.WORKERS] = field(default=None, kw_only=True)


@frozen(kw_only=True, slots=False)
class _RepairOptions(groups.DecodeConfig):
    from_tokenizer: Annotated[str | None, Help("the tokenizer that made the ids, if it is not -t", "OLD")] = field(
        default=None, converter=to_path
    )


@frozen(slots=False)
class RepairConfig(WriteConfig, groups.FilterConfig, groups.TokenRowConfig, _RepairOptions):
    inputs: _Inputs = field(default=None, converter=to_list)
    output: _Output = field(default="", converter=to_path)
    tokenizer: _Tokenizer = field(default="", converter=to_tokenizer)


@frozen(kw_only=True, slots=False)
class _VerifyOptions(groups.Config):
    heading: ClassVar[str] = "sampling"
    deep: Annotated[
        bool, Help("re-encode every document, and look for repeated spans and untrained tokens", common=True)
    ] = False
    seed: Annotated[Whole, Help("chooses the sample", "N")] = 0


@frozen(slots=False)
class VerifyConfig(
    groups.OutputConfig,
    groups.InputConfig,
    groups.ExecutorConfig,
    groups.DuplicatesConfig,
    groups.TokenRowConfig,
    groups.DocumentConfig,
    _VerifyOptions,
):
    inputs: Annotated[Paths, Help("an output of shardsmith, or other tools' shards", "PATH", required=True)] = field(
        default=None, converter=to_list, alias="path"
    )
    tokenizer: Annotated[groups.Tokenizer, Help(_TOKENIZER, "TOKENIZER")] = field(default="", converter=to_tokenizer)
    output: Annotated[
        str, Help("with --deep, write the documents with repeated spans to this drop list", "DROPS", common=True)
    ] = field(default="", converter=to_path, kw_only=True)

    def validate(self) -> None:
        super().validate()
        if self.output and not self.deep:
            raise ConfigError("Only --deep finds the documents for a drop list. Add it, or drop --output.")


@frozen(slots=False)
class DoctorConfig(groups.TokenizerConfig):
    tokenizer: _Tokenizer = field(default="", converter=to_tokenizer)


@frozen(slots=False)
class MigrateConfig(
    groups.OutputConfig,
    groups.LeaseConfig,
    groups.InputConfig,
    groups.ExecutorConfig,
    groups.BudgetConfig,
    groups.DecodeConfig,
    groups.TokenizerConfig,
):
    inputs: _Outputs = field(default=None, converter=to_list, alias="path")
    output: Annotated[str, Help(_FOLDER, "NEW_OUTPUT")] = field(default="", converter=to_path)
    tokenizer: Annotated[groups.Tokenizer, Help(_TOKENIZER, "NEW", required=True)] = field(
        default="", converter=to_tokenizer
    )
    source: Annotated[
        list[str], Help("where the old run's inputs are now (default: where they were)", "INPUT", common=True)
    ] = field(default=None, converter=to_list, kw_only=True)


@frozen(kw_only=True, slots=False)
class _PackOptions(groups.Config):
    heading: ClassVar[str] = "packing"
    seq_len: Annotated[Length | None, Help("pack documents into rows of N tokens", "N", common=True)] = None
    val_fraction: Annotated[
        float, Meta(ge=0, lt=1), Help("hold out this share of the documents", "SHARE", common=True)
    ] = 0.0
    seed: Annotated[Whole, Help("decides the order of the documents", "N", common=True)] = 0
    format: Annotated[
        FormatName | None, Help("the format of the shards (default: the inputs', or parquet)", common=True)
    ] = None
    strategy: Annotated[
        Strategy | None, Help("keep whole each document that fits, or cut wherever a row ends (default: best-fit)")
    ] = None
    pad: Annotated[groups.Token, groups.PAD] = None
    dtype: Annotated[Dtype | None, groups.DTYPE] = None
    shard_tokens: Annotated[
        Annotated[int, Meta(ge=1, le=1 << 33)] | None,
        Help("make even shards of up to about N tokens (default: 16 M, and more for large inputs)", "N"),
    ] = None

    def validate(self) -> None:
        super().validate()
        for flag, value in ("--strategy", self.strategy), ("--pad", self.pad):
            if value is not None and not self.seq_len:
                raise ConfigError(f"Without --seq-len, documents are only shuffled. Add it, or drop {flag}.")


@frozen(slots=False)
class PackConfig(
    groups.OutputConfig,
    groups.LeaseConfig,
    groups.InputConfig,
    groups.ExecutorConfig,
    groups.DuplicatesConfig,
    MixtureConfig,
    _PackOptions,
):
    # Named sources may bring the inputs, and a dry run needs no output.
    inputs: Annotated[Paths, Help("an output of shardsmith, local or a URL", "OUTPUT")] = field(
        default=None, converter=to_list
    )
    output: Annotated[str, Help(_FOLDER, "PACKED")] = field(default="", converter=to_path)

    def validate(self) -> None:
        if not (self.inputs or self.sources):
            raise ConfigError("The setting 'inputs' is missing. Give OUTPUT, or put it in the config file.")
        if not (self.output or self.dry_run):
            raise ConfigError("The setting 'output' is missing. Give -o PACKED, or put it in the config file.")
        super().validate()
        if self.val_by and not self.val_fraction:
            raise ConfigError("--val-by says how documents are held out, but not how many. Add --val-fraction.")


@frozen(slots=False)
class ScanConfig(groups.OutputConfig, groups.InputConfig, groups.ExecutorConfig):
    """What `dedup` and `decontaminate` have in common."""

    inputs: _Outputs = field(default=None, converter=to_list)
    output: Annotated[str, Help("the drop list to write, local or a URL", "DROPS", required=True)] = field(
        default="", converter=to_path
    )


@frozen(kw_only=True, slots=False)
class _DedupOptions(groups.Config):
    heading: ClassVar[str] = "duplicates"
    similarity: Annotated[
        Annotated[float, Meta(gt=0, le=1)] | None,
        Help("also find near copies, which share this much of their word 5-grams; try 0.8", "SHARE", common=True),
    ] = None


@frozen(slots=False)
class DedupConfig(ScanConfig, _DedupOptions):
    """Without `similarity`, only exact copies are found."""


@frozen(kw_only=True, slots=False)
class _BenchmarkOptions(groups.Config):
    heading: ClassVar[str] = "benchmarks"
    against: Annotated[
        Paths, Help("the evaluation files, folders or globs, local or URLs", "EVAL", common=True, required=True)
    ] = field(default=None, converter=to_list)
    against_column: Annotated[
        list[str], Help("take items only from these fields (default: every text field)", "NAME", common=True)
    ] = field(default=None, converter=to_list)
    min_words: Annotated[Annotated[int, Meta(ge=5, le=1000)], Help("a text of fewer words is no item", "N")] = 10


@frozen(slots=False)
class DecontaminateConfig(ScanConfig, _BenchmarkOptions):
    """The evaluation files are read with the storage options of the inputs."""


@frozen(kw_only=True, slots=False)
class _ShowOptions(groups.Config):
    heading: ClassVar[str] = "what to show"
    rejects: Annotated[bool, Help("list the rejects by reason", common=True)] = False
    count: Annotated[
        Count | None,
        Help("how many documents, or rejects or entries per reason (default: 3, or a whole --step)", "N", common=True),
    ] = None
    reason: Annotated[
        str | None, Help("list only the rejects, or the entries of a drop list, with this reason", "REASON")
    ] = None
    shard: Annotated[str | None, Help("a shard, by its path, its name or its place from 0", "SHARD")] = field(
        default=None, converter=to_name
    )
    offset: Annotated[Whole | None, Help("the document at this token of --shard, or of all shards", "N")] = None
    source: Annotated[list[str], Help("documents of these input files", "FILE")] = field(
        default=None, converter=to_list
    )
    row: Annotated[Whole | None, Help("the document from this row of its input file, from 0", "N")] = None
    id: Annotated[str | None, Help("the documents with this id", "ID")] = field(default=None, converter=to_name)
    step: Annotated[Whole | None, Help("the documents of this training step, from 0", "N")] = None
    global_batch: Annotated[Count | None, Help("the sequences in a training step, on all ranks together", "B")] = None
    seq_len: Annotated[Count | None, Help("the loader's sequence length, if `pack` was given none", "N")] = None
    random: Annotated[bool, Help("documents at random, as when nothing else chooses")] = False
    seed: Annotated[Whole, Help("chooses the random documents", "N")] = 0
    max_tokens: Annotated[Whole, Help("how much of a long document to show; 0 for all", "N")] = 400
    color: Annotated[Literal["auto", "always", "never"], Help("use colours")] = "auto"

    @property
    def most_shown(self) -> int:
        """The `count` with its usual default."""
        return self.count or 3

    def validate(self) -> None:
        super().validate()
        for flag, value in ("--step", self.step), ("--seq-len", self.seq_len):
            if value is not None and self.global_batch is None:
                raise ConfigError(f"{flag} needs --global-batch, which says how many sequences a training step has.")


@frozen(slots=False)
class ShowConfig(groups.InputConfig, _ShowOptions):
    inputs: _Outputs = field(default=None, converter=to_list, alias="path")


@frozen(slots=False)
class ReportConfig(groups.OutputConfig, groups.InputConfig):
    inputs: _Outputs = field(default=None, converter=to_list, alias="path")
    output: Annotated[str, Help("the page, local or a URL", "FILE.html", required=True)] = field(
        default="", converter=to_path
    )
    by: Annotated[
        list[str], Help("count tokens by these kept columns (default: each one with few values)", "NAME", common=True)
    ] = field(default=None, converter=to_list, kw_only=True)
