"""From flags, Python options and a YAML file to one checked set of settings."""

import os
import re
from collections.abc import Collection, Iterator, Mapping
from datetime import date
from numbers import Integral
from pathlib import Path
from typing import Any, cast, get_args, get_type_hints

import msgspec

from shardsmith.config.options import COMMANDS, Settings, TiktokenSettings, choices, describe_options
from shardsmith.core.errors import ConfigError, did_you_mean

_EXPANDED = (
    "inputs",
    "source",
    "output",
    "model_config",
    "ray_address",
    "input_storage_options",
    "output_storage_options",
)
_TO_WRITE = {"inputs": "INPUT", "output": "-o OUTPUT", "tokenizer": "-t TOKENIZER"}
_REQUIRED = {
    "run": _TO_WRITE,
    "repair": _TO_WRITE,
    "verify": {"inputs": "PATH"},
    "doctor": {"tokenizer": "TOKENIZER"},
    "migrate": {"inputs": "OUTPUT", "tokenizer": "-t NEW"},
    "pack": {"inputs": "OUTPUT", "output": "-o PACKED"},
    "show": {"inputs": "OUTPUT"},
    "report": {"inputs": "OUTPUT", "output": "-o FILE.html"},
    "tokenize": {"tokenizer": "tokenizer="},
}
_OPTIONAL = {"verify": ["tokenizer"], "migrate": ["output"]}


def resolve(command: str, given: Mapping[str, Any], config_file: str | os.PathLike[str] | None) -> Settings:
    """Lay what the caller gave over the config file and the defaults, and check the outcome."""
    values: dict[str, Any] = {"inputs": [], "output": "", "tokenizer": ""}
    values |= {name: extra["default"] for each in COMMANDS for name, (_, _, extra) in describe_options(each).items()}
    known = [*_REQUIRED[command], *_OPTIONAL.get(command, []), *describe_options(command)]
    stored = _read_yaml(Path(config_file)) if config_file else {}
    if "output" not in known or command == "report":
        # A job's own config serves to check that job: `verify` looks at what it wrote.
        _refuse_unknown(stored, values, "setting")
        if stored.get("output") and not given.get("inputs"):
            stored |= {"inputs": stored["output"], "input_storage_options": stored.get("output_storage_options")}
        stored = {name: value for name, value in stored.items() if name in known and name != "output"}
    stated = []
    for layer in stored, given:
        _refuse_unknown(layer, known, f"`{command}` setting" if layer.keys() <= values.keys() else "setting")
        for name, value in layer.items():
            if name.endswith("_storage_options") and isinstance(value, dict):
                values[name] = values[name] | value
            elif value is not None:
                values[name] = _plain(value)
                stated.append(name)
    values["stated"] = stated
    for name, flag in _REQUIRED[command].items():
        if not values[name]:
            raise ConfigError(f"The setting {name!r} is missing. Give {flag}, or put it in the config file.")
    for name in "inputs", "allow_special", "source", "prompt_column":
        if isinstance(values[name], str):
            values[name] = [values[name]]
    for name in "shard", "id":
        if type(values[name]) is int:
            values[name] = str(values[name])
    if isinstance(values["tokenizer"], dict):
        _refuse_unknown(values["tokenizer"], TiktokenSettings.__annotations__, "tokenizer setting")
    if isinstance(pad_id := values["input_pad_id"], str) and pad_id != "none":
        if not re.fullmatch(r"-?[0-9]{1,18}", pad_id):
            raise ConfigError(f"The setting 'input_pad_id' is {pad_id!r}. Give the id as a number, or `none`.")
        values["input_pad_id"] = int(pad_id)
    hints = get_type_hints(Settings, include_extras=True)
    settings = cast(Settings, {name: _convert(name, value, hints[name]) for name, value in values.items()})
    _refuse_conflicts(command, settings)
    return settings


def _plain(value: Any) -> Any:
    """Paths, NumPy integers and iterators as the plain values that they stand for."""

    def scalar(item: Any) -> Any:
        if isinstance(item, Integral) and not isinstance(item, bool):
            return int(item)
        if isinstance(item, date):
            return item.isoformat()
        return os.fspath(item) if isinstance(item, os.PathLike) else item

    if isinstance(value, dict):
        return {key: scalar(item) for key, item in value.items()}
    return list(map(scalar, value)) if isinstance(value, list | tuple | Iterator) else scalar(value)


def _refuse_unknown(values: Mapping[Any, Any], known: Collection[str], what: str) -> None:
    for name in values:
        if name not in known:
            hint = did_you_mean(str(name), known) or f" The known ones are {', '.join(dict.fromkeys(known))}."
            raise ConfigError(f"Unknown {what} {name!r}.{hint}")


def _convert(name: str, value: Any, hint: Any) -> Any:
    try:
        # Not strict, because flags arrive as text, and so does YAML's `5e-2`.
        return msgspec.convert(value, hint, strict=False)
    except msgspec.ValidationError as error:
        kind = get_args(hint)[0] if get_args(hint) else hint
        if words := choices(kind):
            raise ConfigError(f"The setting {name!r} is {value!r}. Use one of {', '.join(words)}.") from None
        if (
            isinstance(value, str)
            and str(error).startswith(("Expected `int", "Expected `float"))
            and "got" in str(error)
        ):
            raise ConfigError(f"The setting {name!r} is {value!r}. Give a plain number, without a unit.") from None
        # An unquoted [SEP] is a list in YAML.
        quote = " In YAML, put a token in quotes." if name in ("bos", "eos", "pad", "allow_special") else ""
        raise ConfigError(f"The setting {name!r} is not valid: {error}.{quote}") from None


def _refuse_conflicts(command: str, settings: Settings) -> None:
    pad_to, max_length = settings["pad_to"], settings["max_length"]
    if pad_to and max_length and max_length > pad_to:
        raise ConfigError(
            f"Rows of up to {max_length} tokens cannot be padded to {pad_to}. "
            "Lower --max-length, or leave it out to split at --pad-to."
        )
    if pad_to and settings["format"] != "parquet":
        raise ConfigError(
            f"The {settings['format']} format holds no attention mask, so its trainer would learn the padding. "
            "Drop --pad-to, or use --format parquet."
        )
    for name in "strategy", "pad":
        if command == "pack" and name in settings["stated"] and not settings["seq_len"]:
            raise ConfigError(f"Without --seq-len, documents are only shuffled. Add it, or drop --{name}.")
    if settings["prune"] and settings["keep_missing"]:
        raise ConfigError(
            "The shards of missing inputs are either removed (--prune) or kept (--keep-missing). Drop one."
        )
    if settings["text_column"] and settings["chat_column"]:
        raise ConfigError("Rows are read either from --text-column or from --chat-column. Drop one.")
    if bool(settings["prompt_column"]) != bool(settings["completion_column"]):
        raise ConfigError("A conversation needs both --prompt-column and --completion-column. Give both, or neither.")
    if settings["prompt_column"] and (settings["text_column"] or settings["chat_column"]):
        raise ConfigError("Rows are read from --prompt-column, --text-column or --chat-column. Give only one.")
    if settings["windows"] and settings["truncated_at"]:
        raise ConfigError("Rows are either --windows or documents that were --truncated-at a length. Drop one.")
    if settings["executor"] == "local" and settings["ray_address"]:
        raise ConfigError("--ray-address names a cluster, but the executor is 'local'. Drop one of the two.")


def read_value(text: str) -> Any:
    """Return what the VALUE of a flag's KEY=VALUE means in a config file.

    >>> [read_value(text) for text in ("0", "null", "[1, a]", "'0'", "Note: be brief # always")]
    [0, None, [1, 'a'], '0', 'Note: be brief # always']

    Text is kept just as it was typed, even where YAML would see a comment in it or refuse it.
    """
    import yaml

    resolver: Any = yaml.resolver.Resolver()
    is_text = resolver.resolve(yaml.ScalarNode, text.strip(), (True, False)) == resolver.DEFAULT_SCALAR_TAG
    if is_text and not text.lstrip().startswith(("[", "{", "'", '"', "!!")):
        return text
    try:
        (value,) = yaml.safe_load(f"- {text}")
    except (yaml.YAMLError, ValueError, RecursionError):
        return text
    # In `[a]: b`, or `"a": b`, YAML sees a mapping that no one meant.
    return text if isinstance(value, dict) and not text.lstrip().startswith("{") else value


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
        # What was pasted from a web page looks right, and the parser blames the line after it.
        if error.context_mark and ":\xa0" in (error.context_mark.get_snippet() or ""):
            raise ConfigError(
                f"{path}, line {error.context_mark.line + 1}: a no-break space follows the colon. Type a plain one."
            ) from None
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
