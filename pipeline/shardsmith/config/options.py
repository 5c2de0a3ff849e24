"""Every setting, declared once. The flags, the YAML keys and the Python options all come from here."""

from typing import Annotated, Any, Literal, TypedDict, get_args, get_type_hints

from msgspec import Meta

MIB = 1 << 20


def _about(description: str, default: Any = None, metavar: str | None = None) -> Meta:
    return Meta(description=description, extra={"default": default, "metavar": metavar})


Count = Annotated[int, Meta(ge=1)]
Whole = Annotated[int, Meta(ge=0, le=(1 << 63) - 1)]
# Parquet counts a list's items in 32 bits, and a padded row is built whole in memory.
Length = Annotated[int, Meta(ge=2, le=1 << 26)]
FormatName = Literal["parquet", "megatron", "datatrove", "olmo", "llmc"]
Dtype = Literal["uint16", "int32", "uint32"]
Strategy = Literal["best-fit", "concatenate"]
Split = Literal["train", "val"]
Share = Annotated[float, Meta(ge=0, le=1)]


class TiktokenSettings(TypedDict, total=False):
    """A custom tiktoken encoding: `ranks` with a `pattern`, or a named `base`."""

    base: str
    ranks: str
    pattern: str
    special_tokens: dict[str, int] | list[str]
    convert: bool


class _Padding(TypedDict, total=False):
    pad: Annotated[str | None, _about("the padding token (default: the tokenizer's, else EOS)", None, "TOKEN")]


class DoctorOptions(_Padding, total=False):
    """How a tokenizer is used. Every command that is given one takes these."""

    bos: Annotated[
        str | bool | None,
        _about("the token that opens a document (default: the one that the tokenizer adds)", None, "TOKEN"),
    ]
    eos: Annotated[str | None, _about("the token that closes a document (default: the tokenizer's)", None, "TOKEN")]
    chat_template: Annotated[
        str | None, _about("a Jinja file or text, or `none` (default: the tokenizer's own)", None, "TEMPLATE")
    ]
    chat_template_kwargs: Annotated[
        dict[str, Any], _about("a variable for the chat template; repeat for more", {}, "KEY=VALUE")
    ]
    model_config: Annotated[str | None, _about("a model's config.json, to check against", None, "FILE")]


class _Working(TypedDict, total=False):
    workers: Annotated[Count | None, _about("threads or actors (default: one for each core)", None, "N")]


class _Opening(TypedDict, total=False):
    input_storage_options: Annotated[
        dict[str, Any], _about("an fsspec option for the inputs; repeat for more", {}, "KEY=VALUE")
    ]


class _Executing(_Working, _Opening, total=False):
    executor: Annotated[Literal["auto", "local", "ray"], _about("run in threads or on Ray Data actors", "auto")]
    ray_address: Annotated[str | None, _about("join this Ray cluster: HOST:PORT or auto", None, "ADDRESS")]
    log_format: Annotated[Literal["text", "json"], _about("how progress and messages go to stderr", "text")]


class _Reading(DoctorOptions, total=False):
    text_column: Annotated[str | None, _about("the column that holds the text (default: found by name)", None, "NAME")]
    allow_special: Annotated[list[str], _about("special tokens that belong inside documents", [], "TOKEN")]
    max_document_bytes: Annotated[
        Annotated[int, Meta(ge=1, le=1024 * MIB)], _about("reject larger documents", 64 * MIB, "N")
    ]


class _Judging(TypedDict, total=False):
    max_reject_rows: Annotated[Whole, _about("fail when rejects exceed both this and --max-reject-share", 100, "N")]
    max_reject_share: Annotated[Share, _about("see --max-reject-rows", 0.05, "SHARE")]


class _Storing(TypedDict, total=False):
    output_storage_options: Annotated[
        dict[str, Any], _about("an fsspec option for the output; repeat for more", {}, "KEY=VALUE")
    ]


class _Formatting(TypedDict, total=False):
    format: Annotated[FormatName, _about("shard format; `pack` keeps one that its inputs share", "parquet")]
    dtype: Annotated[
        Dtype | None,
        _about("the type of the stored ids (default: int32 in Parquet, else the narrowest that fits)"),
    ]


class _Cutting(TypedDict, total=False):
    max_length: Annotated[
        Length | None,
        _about("split longer documents into rows of N tokens; cut conversations back to whole turns", None, "N"),
    ]
    pad_to: Annotated[Length | None, _about("pad every row to N tokens, and split longer documents", None, "N")]


class _Repeating(TypedDict, total=False):
    allow_duplicates: Annotated[bool, _about("read inputs even if some hold the same documents", False)]


class _Writing(_Reading, _Executing, _Judging, _Storing, _Formatting, _Cutting, _Repeating, total=False):
    split: Annotated[str | None, _about("read this split of inputs that have several, or `all`", None, "NAME")]
    ignore_table_log: Annotated[
        bool, _about("read the files of a Delta, Iceberg or other table, because all of them are live", False)
    ]
    shard_bytes: Annotated[Count, _about("bytes of input in a unit of work", 32 * MIB, "N")]
    prune: Annotated[bool, _about("remove the shards of inputs that are no longer listed", False)]
    keep_missing: Annotated[bool, _about("keep the shards of inputs that are no longer listed", False)]
    dry_run: Annotated[bool, _about("print the plan with estimated tokens and size; write nothing", False)]


class TokenRowOptions(TypedDict, total=False):
    """What token shards cannot say about themselves."""

    ids_column: Annotated[str | None, _about("the column that holds the ids (default: found by name)", None, "NAME")]
    ignore_text: Annotated[bool, _about("do not compare the ids with a text column", False)]
    input_dtype: Annotated[
        Literal["uint8", "uint16", "int32", "uint32", "int64"] | None,
        _about("the type of the ids in binary shards (default: what the files show)"),
    ]
    ignore_index: Annotated[bool, _about("find the documents of binary shards by EOS, not by their index", False)]
    header_bytes: Annotated[
        Whole | None, _about("skip N bytes at the start of binary shards that have no index or known header", None, "N")
    ]
    noncanonical: Annotated[
        Literal["keep", "drop"] | None,
        _about("what to do with rows whose ids are not those that the tokenizer gives for their text (default: fail)"),
    ]
    input_pad_id: Annotated[
        int | Literal["none"] | None, _about("the id that pads rows without a mask, or `none`", None, "ID")
    ]
    windows: Annotated[bool | None, _about("rows are windows cut from longer documents: add no BOS or EOS")]
    truncated_at: Annotated[Length | None, _about("rows of N tokens were cut there: add no EOS to them", None, "N")]


class _Encoding(TypedDict, total=False):
    chat_column: Annotated[str | None, _about("the column of conversations (default: found by name)", None, "NAME")]
    prompt_column: Annotated[
        list[str], _about("make conversations of flat rows: these columns, joined, are the user's message", [], "NAME")
    ]
    completion_column: Annotated[str | None, _about("the column that answers --prompt-column", None, "NAME")]
    system_column: Annotated[str | None, _about("the column of system messages (default: found by name)", None, "NAME")]
    train_on: Annotated[
        Literal["assistant", "last", "all"],
        _about("in conversations: every assistant turn, the last one, or all tokens", "assistant"),
    ]
    drop_reasoning: Annotated[
        bool, _about("remove reasoning that the chat template cannot render, instead of rejecting the row", False)
    ]
    chat_date: Annotated[str, _about("the date that a chat template takes for today", "2024-07-26", "YYYY-MM-DD")]
    keep_special_text: Annotated[
        bool, _about("keep a special token's spelling as text, even if nearly every text starts or ends with it", False)
    ]
    max_unknown_share: Annotated[
        Share, _about("reject a document that loses more of its characters to the unknown token", 0.25, "SHARE")
    ]


class RunOptions(_Writing, _Encoding, total=False):
    pass


class TokenizeOptions(_Reading, _Encoding, _Cutting, _Judging, _Working, total=False):
    pass


class _Decoding(TypedDict, total=False):
    accept_decoded: Annotated[
        bool,
        _about("where the original text is not there, encode what the old ids decode to, even if normalized", False),
    ]


class RepairOptions(_Writing, TokenRowOptions, _Decoding, total=False):
    from_tokenizer: Annotated[str | None, _about("the tokenizer that made the ids, if it is not -t", None, "OLD")]


class MigrateOptions(DoctorOptions, _Executing, _Judging, _Storing, _Decoding, total=False):
    source: Annotated[list[str], _about("where the old run's inputs are now (default: where they were)", [], "INPUT")]


class VerifyOptions(_Reading, _Executing, TokenRowOptions, _Repeating, total=False):
    deep: Annotated[bool, _about("decode and re-encode every document, not only a sample", False)]
    seed: Annotated[Whole, _about("chooses the sample", 0, "N")]


class PackOptions(_Executing, _Storing, _Formatting, _Padding, _Repeating, total=False):
    seq_len: Annotated[Length | None, _about("pack documents into rows of N tokens", None, "N")]
    strategy: Annotated[
        Strategy | None, _about("keep whole each document that fits, or cut wherever a row ends (default: best-fit)")
    ]
    val_fraction: Annotated[
        Annotated[float, Meta(ge=0, lt=1)],
        _about("hold out this share of the documents, by their content", 0.0, "SHARE"),
    ]
    shard_tokens: Annotated[
        # llm.c and Megatron count a shard's tokens in 31 bits.
        Annotated[int, Meta(ge=1, le=1 << 30)], _about("make even shards of up to about N tokens", 1 << 24, "N")
    ]
    seed: Annotated[Whole, _about("decides the order of the documents", 0, "N")]


class ShowOptions(_Opening, total=False):
    shard: Annotated[str | None, _about("a shard, by its path, its name or its place from 0", None, "SHARD")]
    offset: Annotated[Whole | None, _about("the document at this token of --shard, or of all shards", None, "N")]
    source: Annotated[list[str], _about("documents of these input files", [], "FILE")]
    row: Annotated[Whole | None, _about("the document from this row of its input file, from 0", None, "N")]
    id: Annotated[str | None, _about("the documents with this id", None, "ID")]
    random: Annotated[bool, _about("documents at random, as when nothing else chooses", False)]
    seed: Annotated[Whole, _about("chooses the random documents", 0, "N")]
    count: Annotated[Count, _about("how many documents, or rejects of each reason", 3, "N")]
    max_tokens: Annotated[Whole, _about("how much of a long document to show; 0 for all", 400, "N")]
    rejects: Annotated[bool, _about("list the rejects by reason", False)]
    reason: Annotated[str | None, _about("list only the rejects with this reason", None, "REASON")]
    color: Annotated[Literal["auto", "always", "never"], _about("use colours", "auto")]


class ReportOptions(_Opening, _Storing, total=False):
    pass


class Settings(RunOptions, RepairOptions, VerifyOptions, MigrateOptions, PackOptions, ShowOptions):
    """What a command is given. Every key is present, and those of other commands have their defaults."""

    inputs: list[Annotated[str, Meta(min_length=1)]]
    output: str
    tokenizer: str | TiktokenSettings
    stated: list[str]
    """The settings that the caller or the config file gave."""


COMMANDS: dict[str, type] = {
    "run": RunOptions,
    "repair": RepairOptions,
    "verify": VerifyOptions,
    "doctor": DoctorOptions,
    "migrate": MigrateOptions,
    "pack": PackOptions,
    "show": ShowOptions,
    "report": ReportOptions,
    "tokenize": TokenizeOptions,
}


def describe_options(command: str) -> dict[str, tuple[Any, str, dict[str, Any]]]:
    """Name -> type, description, and the default and metavar."""
    described = {}
    for name, hint in get_type_hints(COMMANDS[command], include_extras=True).items():
        kind, *_, about = get_args(hint)
        described[name] = kind, about.description, about.extra
    return described


def choices(kind: Any) -> list[str]:
    """The words that a setting of this type is limited to, if it is."""
    members = [member for member in get_args(kind) if member is not type(None)]
    if len(members) == 1 and not isinstance(members[0], str):
        return choices(members[0])
    return members if all(isinstance(member, str) for member in members) else []
