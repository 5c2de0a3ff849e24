"""The groups of options that commands share. A function takes only the group that it needs.

Each option is declared once, here or in `config.commands`.
"""

from typing import Annotated, Any, ClassVar, Literal, Self

from attrs import asdict, field, fields_dict, frozen
from msgspec import Meta

from shardsmith.config.options import (
    MIB,
    Count,
    Dtype,
    FormatName,
    Help,
    Length,
    Paths,
    Share,
    TiktokenSettings,
    Whole,
    to_dict,
    to_list,
    to_path,
    to_tokenizer,
)
from shardsmith.core.errors import ConfigError

Tokenizer = str | TiktokenSettings
Token = str | None
Column = str | None
Pairs = dict[str, Any]
PAD = Help("the padding token (default: the tokenizer's, else EOS)", "TOKEN")
DTYPE = Help("the type of the stored ids (default: int32 in Parquet, else the narrowest that fits)")
WORKERS = Help("threads or actors (default: one for each core)", "N", common=True)


@frozen(kw_only=True, slots=False)
class Config:
    heading: ClassVar[str] = "options"
    config: str | None = field(default=None, converter=to_path)
    """The YAML file that supplies the options which are not given."""

    def validate(self) -> None:
        """Raise a `ConfigError` if options contradict each other."""

    @classmethod
    def take_from(cls, other: "Config", **changes: Any) -> Self:
        """Make a config with the values that another has for the same options, and then with these changes."""
        values, fields = asdict(other, recurse=False) | changes, fields_dict(cls)
        return cls(**{fields[name].alias or name: value for name, value in values.items() if name in fields})


@frozen(kw_only=True, slots=False)
class InputConfig(Config):
    heading: ClassVar[str] = "storage"
    inputs: Paths = field(default=None, converter=to_list)
    input_storage_options: Annotated[Pairs, Help("an fsspec option for the inputs; repeat for more", "KEY=VALUE")] = (
        field(default=None, converter=to_dict, repr=False)
    )


@frozen(kw_only=True, slots=False)
class OutputConfig(Config):
    heading: ClassVar[str] = "storage"
    output: str = field(default="", converter=to_path)
    output_storage_options: Annotated[Pairs, Help("an fsspec option for the output; repeat for more", "KEY=VALUE")] = (
        field(default=None, converter=to_dict, repr=False)
    )


@frozen(kw_only=True, slots=False)
class LeaseConfig(Config):
    heading: ClassVar[str] = "storage"
    single_writer: Annotated[
        bool, Help("promise that one job at a time writes the output; for a store without conditional writes")
    ] = False


@frozen(kw_only=True, slots=False)
class ExecutorConfig(Config):
    heading: ClassVar[str] = "execution"
    workers: Annotated[Count | None, WORKERS] = None
    executor: Annotated[Literal["auto", "local", "ray"], Help("run in threads or on Ray Data actors")] = "auto"
    ray_address: Annotated[str | None, Help("join this Ray cluster: HOST:PORT or auto", "ADDRESS")] = None
    log_format: Annotated[Literal["text", "json"], Help("how progress and messages go to stderr")] = "text"
    progress: bool = False
    """Whether to show progress on stderr, as the command line always does."""

    def validate(self) -> None:
        super().validate()
        if self.executor == "local" and self.ray_address:
            raise ConfigError("--ray-address names a cluster, but the executor is 'local'. Drop one of the two.")


@frozen(kw_only=True, slots=False)
class TokenizerConfig(Config):
    heading: ClassVar[str] = "tokenizer"
    tokenizer: Tokenizer = field(default="", converter=to_tokenizer)
    bos: Annotated[
        Token | bool,
        Help(
            "the token that opens a document (default: the one that the tokenizer adds)",
            "TOKEN",
            negation="documents have no BOS token",
        ),
    ] = None
    eos: Annotated[Token, Help("the token that closes a document (default: the tokenizer's)", "TOKEN")] = None
    pad: Annotated[Token, PAD] = None
    chat_template: Annotated[
        str | None, Help("a Jinja file or text, or `none` (default: the tokenizer's own)", "TEMPLATE")
    ] = field(default=None, converter=to_path)
    chat_template_kwargs: Annotated[Pairs, Help("a variable for the chat template; repeat for more", "KEY=VALUE")] = (
        field(default=None, converter=to_dict)
    )
    model_config: Annotated[str | None, Help("a model's config.json, to check against", "FILE")] = field(
        default=None, converter=to_path
    )


@frozen(kw_only=True, slots=False)
class DocumentConfig(TokenizerConfig):
    heading: ClassVar[str] = "documents"
    text_column: Annotated[Column, Help("the column of text (default: found by name)", "NAME", common=True)] = None
    allow_special: Annotated[list[str], Help("special tokens that belong inside documents", "TOKEN")] = field(
        default=None, converter=to_list
    )
    max_document_bytes: Annotated[int, Meta(ge=1, le=1024 * MIB), Help("reject larger documents", "N")] = 64 * MIB


@frozen(kw_only=True, slots=False)
class TextConfig(DocumentConfig):
    text_template: Annotated[str | None, Help("build the text from columns, as in '{title}\\n\\n{text}'", "TEXT")] = (
        None
    )
    id_column: Annotated[Column, Help("the column that identifies a document (default: `id`)", "NAME")] = None
    keep_special_text: Annotated[
        bool, Help("keep a special token's spelling as text, even if nearly every text starts or ends with it")
    ] = False
    max_unknown_share: Annotated[
        Share, Help("reject a document that loses more of its characters to the unknown token", "SHARE")
    ] = 0.25


@frozen(kw_only=True, slots=False)
class ChatConfig(Config):
    heading: ClassVar[str] = "conversations"
    chat_column: Annotated[Column, Help("the column of conversations (default: found by name)", "NAME")] = None
    prompt_column: Annotated[
        list[str], Help("make conversations of flat rows: these columns, joined, are the user's message", "NAME")
    ] = field(default=None, converter=to_list)
    completion_column: Annotated[Column, Help("the column that answers --prompt-column", "NAME")] = None
    system_column: Annotated[Column, Help("the column of system messages (default: found by name)", "NAME")] = None
    train_on: Annotated[
        Literal["assistant", "last", "all"], Help("train on every assistant turn, the last one, or all tokens")
    ] = "assistant"
    drop_reasoning: Annotated[
        bool, Help("remove reasoning that the chat template cannot render, instead of rejecting the row")
    ] = False
    chat_date: Annotated[str, Help("the date that a chat template takes for today", "YYYY-MM-DD")] = "2024-07-26"


@frozen(kw_only=True, slots=False)
class BudgetConfig(Config):
    heading: ClassVar[str] = "reject budget"
    max_reject_rows: Annotated[Whole, Help("fail when rejects exceed both this and --max-reject-share", "N")] = 100
    max_reject_share: Annotated[Share, Help("fail when rejects exceed both this and --max-reject-rows", "SHARE")] = 0.05


@frozen(kw_only=True, slots=False)
class LengthConfig(Config):
    heading: ClassVar[str] = "shards"
    max_length: Annotated[
        Length | None,
        Help("split longer documents into rows of N tokens; cut conversations back to whole turns", "N", common=True),
    ] = None
    pad_to: Annotated[Length | None, Help("pad every row to N tokens, and split longer documents", "N")] = None

    def validate(self) -> None:
        super().validate()
        if self.pad_to and self.max_length and self.max_length > self.pad_to:
            raise ConfigError(
                f"Rows of up to {self.max_length} tokens cannot be padded to {self.pad_to}. "
                "Lower --max-length, or leave it out to split at --pad-to."
            )


@frozen(kw_only=True, slots=False)
class ShardConfig(LengthConfig):
    format: Annotated[FormatName, Help("the format of the shards", common=True)] = "parquet"
    dtype: Annotated[Dtype | None, DTYPE] = None
    shard_bytes: Annotated[
        Count | None, Help("bytes of input for each shard (default: 32 MiB, and more for large inputs)", "N")
    ] = None


@frozen(kw_only=True, slots=False)
class MetadataConfig(Config):
    heading: ClassVar[str] = "shards"
    keep_columns: Annotated[list[str], Help("store these columns of the input beside the ids", "NAME")] = field(
        default=None, converter=to_list
    )


@frozen(kw_only=True, slots=False)
class DuplicatesConfig(Config):
    heading: ClassVar[str] = "input files"
    allow_duplicates: Annotated[bool, Help("read inputs even if some hold the same documents")] = False


@frozen(kw_only=True, slots=False)
class FilesConfig(DuplicatesConfig):
    split: Annotated[str | None, Help("read this split of inputs that have several, or `all`", "NAME")] = None
    ignore_table_log: Annotated[
        bool, Help("read the files of a Delta, Iceberg or other table, because all of them are live")
    ] = False
    prune: Annotated[bool, Help("remove the shards of inputs that are no longer listed")] = False
    keep_missing: Annotated[bool, Help("keep the shards of inputs that are no longer listed")] = False
    dry_run: Annotated[bool, Help("print the plan with estimated tokens and size; write nothing", common=True)] = False

    def validate(self) -> None:
        super().validate()
        if self.prune and self.keep_missing:
            raise ConfigError(
                "The shards of missing inputs are either removed (--prune) or kept (--keep-missing). Drop one."
            )


@frozen(kw_only=True, slots=False)
class TokenRowConfig(Config):
    """What token shards cannot say about themselves."""

    heading: ClassVar[str] = "token rows"
    ids_column: Annotated[Column, Help("the column that holds the ids (default: found by name)", "NAME")] = None
    ignore_text: Annotated[bool, Help("do not compare the ids with a text column")] = False
    input_dtype: Annotated[
        Literal["uint8", "uint16", "int32", "uint32", "int64"] | None,
        Help("the type of the ids in binary shards (default: what the files show)"),
    ] = None
    ignore_index: Annotated[bool, Help("find the documents of binary shards by EOS, not by their index")] = False
    header_bytes: Annotated[
        Whole | None, Help("skip N bytes at the start of binary shards that have no index or known header", "N")
    ] = None
    noncanonical: Annotated[
        Literal["keep", "drop"] | None,
        Help("what to do with rows whose ids are not those that the tokenizer gives for their text (default: fail)"),
    ] = None
    input_pad_id: Annotated[
        int | Literal["none"] | None, Help("the id that pads rows without a mask, or `none`", "ID")
    ] = None
    windows: Annotated[
        bool | None,
        Help(
            "rows are windows cut from longer documents: add no BOS or EOS",
            negation="rows are whole documents, even if many have one length",
        ),
    ] = None
    truncated_at: Annotated[Length | None, Help("rows of N tokens were cut there: add no EOS to them", "N")] = None

    def validate(self) -> None:
        super().validate()
        if self.windows and self.truncated_at:
            raise ConfigError("Rows are either --windows or documents that were --truncated-at a length. Drop one.")


@frozen(kw_only=True, slots=False)
class DecodeConfig(Config):
    heading: ClassVar[str] = "tokenizer"
    accept_decoded: Annotated[
        bool, Help("where the original text is not there, encode what the old ids decode to, even if normalized")
    ] = False


@frozen(kw_only=True, slots=False)
class FilterConfig(Config):
    """The table of filters. Setting a field turns on the step in the module `steps.filters.<name of the field>`."""

    heading: ClassVar[str] = "filters"
    where: Annotated[
        str | None, Help("keep only the rows that meet this condition, as in \"score > 3 AND lang = 'en'\"", "SQL")
    ] = None


FILTERS = [name for name in fields_dict(FilterConfig) if name not in fields_dict(Config)]
