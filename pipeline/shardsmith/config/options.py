"""The types of options, and how one declaration gives a flag, a YAML key and a Python keyword."""

import os
from collections.abc import Iterable, KeysView, Mapping, ValuesView
from datetime import date
from typing import Annotated, Any, Literal, NamedTuple, TypedDict, get_args

import attrs
from msgspec import Meta

MIB = 1 << 20
USUAL_SHARD_BYTES = 32 * MIB

FormatName = Literal["parquet", "megatron", "datatrove", "olmo", "llmc"]
Dtype = Literal["uint16", "int32", "uint32"]
Strategy = Literal["best-fit", "concatenate"]
Split = Literal["train", "val"]
Count = Annotated[int, Meta(ge=1)]
Whole = Annotated[int, Meta(ge=0, le=(1 << 63) - 1)]
# Parquet counts a list's items in 32 bits, and a padded row is built whole in memory.
Length = Annotated[int, Meta(ge=2, le=1 << 26)]
Share = Annotated[float, Meta(ge=0, le=1)]
Paths = list[Annotated[str, Meta(min_length=1)]]
PathLike = str | os.PathLike[str]


class TiktokenSettings(TypedDict, total=False):
    """A custom tiktoken encoding: `ranks` with a `pattern`, or a named `base`."""

    base: str
    ranks: str
    pattern: str
    special_tokens: dict[str, int] | list[str]
    convert: bool


class Help(NamedTuple):
    """The annotation that makes a field of a config an option. A field without it is only a Python keyword."""

    text: str
    metavar: str | None = None
    common: bool = False
    """Whether `--help` lists the option first."""
    required: bool = False
    negation: str | None = None
    """What `--no-NAME` means, if the option has that flag too."""
    has_flag: bool = True
    """False for a nested setting, which only a config file or a Python keyword can give."""


class Option(NamedTuple):
    name: str
    kind: Any
    help: Help
    default: Any
    heading: str
    """The title of the option's group in `--help`."""
    is_operand: bool
    """Whether the option is given without a flag on the command line."""

    @property
    def flag(self) -> str:
        return "--" + self.name.replace("_", "-")

    @property
    def short_flag(self) -> str | None:
        return None if self.is_operand else {"output": "-o", "tokenizer": "-t"}.get(self.name)

    @property
    def is_switch(self) -> bool:
        return self.kind in (bool, bool | None)

    @property
    def choices(self) -> list[str]:
        """The words that the option is limited to. Most options have none."""
        members = [member for member in get_args(self.kind) if member is not type(None)]
        if len(members) == 1 and not isinstance(members[0], str):
            members = list(get_args(members[0]))
        return members if all(isinstance(member, str) for member in members) else []


def options_of(config: type) -> dict[str, Option]:
    """List the options of a config class. Its first positional field is the operand of the command line."""
    fields = attrs.fields(config)
    operand = next(field for field in fields if not field.kw_only)
    options = {}
    for field in fields:
        *parts, help = get_args(field.type) or [None]
        if isinstance(help, Help):
            kind = Annotated[*parts] if len(parts) > 1 else parts[0]
            group: Any = next(base for base in config.__mro__ if field.name in vars(base).get("__annotations__", ()))
            options[field.name] = Option(field.name, kind, help, field.default, group.heading, field is operand)
    return options


def to_plain(value: Any) -> Any:
    """Turn paths, dates, NumPy values, sets and iterators into plain values. Anything else is left for validation."""

    def scalar(item: Any) -> Any:
        if hasattr(item, "tolist"):
            return to_plain(item.tolist())
        if isinstance(item, date):
            return item.isoformat()
        return os.fspath(item) if isinstance(item, os.PathLike) else item

    if isinstance(value, Mapping):
        return {key: scalar(item) for key, item in value.items()}
    if isinstance(value, set | frozenset):
        # The order of the inputs decides the order of the documents, and a set's differs from one process to the next.
        return sorted(map(scalar, value), key=str)
    if isinstance(value, list | tuple | KeysView | ValuesView) or hasattr(value, "__next__"):
        return list(map(scalar, value))
    return scalar(value)


# The signature of each converter tells a type checker what a caller may pass for an option.


def to_list(value: PathLike | Iterable[PathLike] | None) -> Any:
    return [to_plain(value)] if isinstance(value, str | os.PathLike) else to_plain([] if value is None else value)


def to_dict(value: Mapping[str, Any] | None) -> Any:
    return to_plain({} if value is None else value)


def to_path(value: PathLike | None) -> Any:
    return to_plain(value)


def to_tokenizer(value: PathLike | TiktokenSettings | None) -> Any:
    return to_plain(value)


def to_name(value: str | int | None) -> Any:
    plain = to_plain(value)
    return str(plain) if type(plain) is int else plain
