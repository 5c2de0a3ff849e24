"""Every setting, declared once. The flags, the YAML keys and the Python options all come from here."""

import os
import re
from collections.abc import Iterator, Mapping
from numbers import Integral
from pathlib import Path
from typing import Annotated, Any, Literal, TypedDict, cast, get_args, get_type_hints

import msgspec
from msgspec import Meta

from shardsmith.errors import ConfigError, did_you_mean

MIB = 1 << 20
_EXPANDED = ("inputs", "output", "model_config", "ray_address", "input_storage_options", "output_storage_options")


def _about(description: str, default: Any = None, metavar: str | None = None) -> Meta:
    return Meta(description=description, extra={"default": default, "metavar": metavar})


Count = Annotated[int, Meta(ge=1)]
# Parquet counts a list's items in 32 bits, and a padded row is built whole in memory.
Length = Annotated[int, Meta(ge=2, le=1 << 26)]
Share = Annotated[float, Meta(ge=0, le=1)]


class TiktokenSettings(TypedDict, total=False):
    """A custom tiktoken encoding: `ranks` with a `pattern`, or a named `base`."""

    base: str
    ranks: str
    pattern: str
    special_tokens: dict[str, int] | list[str]
    convert: bool


class Options(TypedDict, total=False):
    """The settings that a run can do without."""

    text_column: Annotated[str | None, _about("the column that holds the text (default: found by name)", None, "NAME")]
    bos: Annotated[
        str | bool | None,
        _about("open each document with this token (default: the one that the tokenizer adds)", None, "TOKEN"),
    ]
    eos: Annotated[str | None, _about("close each document with this token (default: the tokenizer's)", None, "TOKEN")]
    pad: Annotated[str | None, _about("pad with this token (default: the tokenizer's, else EOS)", None, "TOKEN")]
    allow_special: Annotated[list[str], _about("turn these spellings in the text into their ids", [], "TOKEN")]
    max_length: Annotated[Length | None, _about("split longer documents into rows of N tokens", None, "N")]
    pad_to: Annotated[Length | None, _about("pad every row to N tokens, and split longer documents", None, "N")]
    model_config: Annotated[
        str | None, _about("a model's config.json; refuse a tokenizer that does not fit its embedding", None, "FILE")
    ]
    format: Annotated[Literal["parquet"], _about("the shard format", "parquet")]
    dtype: Annotated[Literal["int32", "uint16"], _about("the type of the stored ids", "int32")]
    shard_bytes: Annotated[Count, _about("bytes of text in a unit of work", 32 * MIB, "N")]
    max_document_bytes: Annotated[
        Annotated[int, Meta(ge=1, le=1024 * MIB)], _about("reject larger documents", 64 * MIB, "N")
    ]
    max_unknown_share: Annotated[
        Share, _about("reject a document that loses more of its characters to the unknown token", 0.25, "SHARE")
    ]
    max_reject_rows: Annotated[
        Annotated[int, Meta(ge=0)], _about("fail when rejects exceed both this and --max-reject-share", 100, "N")
    ]
    max_reject_share: Annotated[Share, _about("see --max-reject-rows", 0.05, "SHARE")]
    executor: Annotated[Literal["auto", "local", "ray"], _about("run in threads or on Ray Data actors", "auto")]
    ray_address: Annotated[str | None, _about("join this Ray cluster: HOST:PORT or auto", None, "ADDRESS")]
    workers: Annotated[Count | None, _about("threads or actors (default: one for each core)", None, "N")]
    input_storage_options: Annotated[
        dict[str, Any], _about("an fsspec option for the inputs; repeat for more", {}, "KEY=VALUE")
    ]
    output_storage_options: Annotated[
        dict[str, Any], _about("an fsspec option for the output; repeat for more", {}, "KEY=VALUE")
    ]
    prune: Annotated[bool, _about("remove the shards of inputs that are no longer listed", False)]
    dry_run: Annotated[bool, _about("print the plan with estimated tokens and size; write nothing", False)]


class Settings(Options):
    """Everything that a run needs. After `resolve`, every key is present."""

    inputs: Annotated[list[Annotated[str, Meta(min_length=1)]], Meta(min_length=1)]
    output: Annotated[str, Meta(min_length=1)]
    tokenizer: str | TiktokenSettings


def describe_options() -> dict[str, tuple[Any, str, dict[str, Any]]]:
    """Name -> type, description, and the default and metavar."""
    described = {}
    for name, hint in get_type_hints(Options, include_extras=True).items():
        kind, *_, about = get_args(hint)
        described[name] = kind, about.description, about.extra
    return described


def resolve(given: Mapping[str, Any], config_file: str | os.PathLike[str] | None) -> Settings:
    """Lay what the caller gave over the config file and the defaults, and check the outcome."""
    values = {name: extra["default"] for name, (_, _, extra) in describe_options().items()}
    for layer in _read_yaml(Path(config_file)) if config_file else {}, given:
        _refuse_unknown(layer, Settings, "setting")
        for name, value in layer.items():
            if name.endswith("_storage_options") and isinstance(value, dict):
                values[name] = values[name] | value
            elif value is not None:
                values[name] = _plain(value)
    for name, flag in ("inputs", "INPUT"), ("output", "-o OUTPUT"), ("tokenizer", "-t TOKENIZER"):
        if not values.get(name):
            raise ConfigError(f"The setting {name!r} is missing. Give {flag}, or put it in the config file.")
    for name in "inputs", "allow_special":
        if isinstance(values[name], str):
            values[name] = [values[name]]
    if isinstance(values["tokenizer"], dict):
        _refuse_unknown(values["tokenizer"], TiktokenSettings, "tokenizer setting")
    hints = get_type_hints(Settings, include_extras=True)
    settings = cast(Settings, {name: _convert(name, value, hints[name]) for name, value in values.items()})
    _refuse_conflicts(settings)
    return settings


def _plain(value: Any) -> Any:
    """Paths, NumPy integers and iterators as the plain values that they stand for."""

    def scalar(item: Any) -> Any:
        if isinstance(item, Integral) and not isinstance(item, bool):
            return int(item)
        return os.fspath(item) if isinstance(item, os.PathLike) else item

    if isinstance(value, dict):
        return {key: scalar(item) for key, item in value.items()}
    return list(map(scalar, value)) if isinstance(value, list | tuple | Iterator) else scalar(value)


def _refuse_unknown(values: Mapping[Any, Any], kind: type, what: str) -> None:
    known = kind.__annotations__
    for name in values:
        if name not in known:
            hint = did_you_mean(str(name), known) or f" The known ones are {', '.join(known)}."
            raise ConfigError(f"Unknown {what} {name!r}.{hint}")


def _convert(name: str, value: Any, hint: Any) -> Any:
    try:
        # Not strict, because flags arrive as text, and so does YAML's `5e-2`.
        return msgspec.convert(value, hint, strict=False)
    except msgspec.ValidationError as error:
        kind = get_args(hint)[0] if get_args(hint) else hint
        if choices := [choice for choice in get_args(kind) if isinstance(choice, str)]:
            raise ConfigError(f"The setting {name!r} is {value!r}. Use one of {', '.join(choices)}.") from None
        if (
            isinstance(value, str)
            and str(error).startswith(("Expected `int", "Expected `float"))
            and "got" in str(error)
        ):
            raise ConfigError(f"The setting {name!r} is {value!r}. Give a plain number, without a unit.") from None
        # An unquoted [SEP] is a list in YAML.
        quote = " In YAML, put a token in quotes." if name in ("bos", "eos", "pad", "allow_special") else ""
        raise ConfigError(f"The setting {name!r} is not valid: {error}.{quote}") from None


def _refuse_conflicts(settings: Settings) -> None:
    pad_to, max_length = settings["pad_to"], settings["max_length"]
    if pad_to and max_length and max_length > pad_to:
        raise ConfigError(
            f"Rows of up to {max_length} tokens cannot be padded to {pad_to}. "
            "Lower --max-length, or leave it out to split at --pad-to."
        )
    if settings["executor"] == "local" and settings["ray_address"]:
        raise ConfigError("--ray-address names a cluster, but the executor is 'local'. Drop one of the two.")


def _read_yaml(path: Path) -> dict[str, Any]:
    import yaml

    class Loader(yaml.SafeLoader):
        def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
            # PyYAML would keep the last of two equal keys without a word.
            seen = set()
            for key, _ in node.value:
                if str(key.value) in seen:
                    raise yaml.MarkedYAMLError(problem=f"{key.value!r} is repeated", problem_mark=key.start_mark)
                seen.add(str(key.value))
            return super().construct_mapping(node, deep)

    try:
        values = yaml.load(path.read_bytes(), Loader)
    except OSError as error:
        raise ConfigError(f"Cannot read the config file {path}: {error.strerror}. Check the path.") from None
    except yaml.MarkedYAMLError as error:
        # Not str(error): it quotes the line, which may hold a secret.
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise ConfigError(f"{path}{line}: {error.problem}. Correct the YAML.") from None
    except yaml.YAMLError:
        raise ConfigError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except (ValueError, RecursionError):
        raise ConfigError(f"{path} holds a value that is not what it looks like. Put text in quotes.") from None
    if not isinstance(values, dict | None):
        raise ConfigError(f"{path} does not hold settings. Write one `name: value` on each line.")
    return {name: _expand_variables(value) if name in _EXPANDED else value for name, value in (values or {}).items()}


def _expand_variables(value: Any) -> Any:
    """Replace `${NAME}`, so that a config file need not hold a secret."""
    if isinstance(value, dict):
        return {key: _expand_variables(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_expand_variables(item) if isinstance(item, str) else item for item in value]
    try:
        return re.sub(r"\$\{(\w+)\}", lambda found: os.environ[found[1]], value) if isinstance(value, str) else value
    except KeyError as error:
        raise ConfigError(f"The config file uses the variable {error}, which is not set. Set it.") from None
