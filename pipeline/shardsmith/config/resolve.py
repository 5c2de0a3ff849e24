"""Turn flags, Python keywords and a YAML file into a checked config."""

import re
import sys
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, TypeVar

import attrs
import msgspec

from shardsmith.config.groups import Config
from shardsmith.config.options import Option, TiktokenSettings, options_of, to_list, to_plain
from shardsmith.config.yaml_file import read_config_file
from shardsmith.core.errors import ConfigError, did_you_mean, some_of
from shardsmith.core.redaction import redact_url

AnyConfig = TypeVar("AnyConfig", bound=Config)


def resolve(kind: type[AnyConfig], command: str, given: dict[str, Any], every_option: Collection[str]) -> AnyConfig:
    """Lay the given values over the config file and the defaults. A value of None counts as not given.

    `every_option` has the options of all commands, so that an option of another command is not taken for a typo.
    """
    options, fields = options_of(kind), attrs.fields_dict(kind)
    if command == "run" and given.get("dataset") is not None:
        if given.get("inputs") is not None or not is_dataset(given["dataset"]):
            raise ConfigError("`dataset` takes a ray.data.Dataset in place of `inputs`. Give files as `inputs`.")
    elif "dataset" in fields and is_dataset(given.get("inputs")):
        given = given | {"inputs": [], "dataset": given["inputs"]}
    stored = read_config_file(Path(given["config"])) if given.get("config") else {}
    if "output" not in options or command in ("report", "verify"):
        stored = _aim_at_output(stored, options, every_option, has_inputs=bool(to_list(given.get("inputs"))))
    _refuse_lost_checks(stored, given, options)
    values = {name: value for name, value in given.items() if name in fields and name not in options}
    for layer in stored, {name: value for name, value in given.items() if name not in values}:
        _refuse_unknown(layer, options, f"`{command}` setting" if layer.keys() <= set(every_option) else "setting")
        for name, value in layer.items():
            if name.endswith("_storage_options") and isinstance(value, dict):
                values[name] = values.get(name, {}) | to_plain(value)
            elif value is not None:
                convert: Any = fields[name].converter or to_plain
                values[name] = convert(value)
    for option in options.values():
        if option.help.required and not values.get(option.name) and not (option.is_operand and "dataset" in values):
            flag = "" if option.is_operand else f"{option.short_flag or option.flag} "
            usage = f"{flag}{option.help.metavar}"
            raise ConfigError(f"The setting {option.name!r} is missing. Give {usage}, or put it in the config file.")
    values |= {name: _check(options[name], value) for name, value in values.items() if name in options}
    config = kind(**{fields[name].alias or name: value for name, value in values.items()})
    config.validate()
    return config


def is_dataset(value: object) -> bool:
    """Tell a `ray.data.Dataset` without importing Ray."""
    return "ray.data" in sys.modules and isinstance(value, sys.modules["ray.data"].Dataset)


def _aim_at_output(
    stored: dict[str, Any], options: Collection[str], every_option: Collection[str], has_inputs: bool
) -> dict[str, Any]:
    """Let the config file of a job serve a command that looks at what the job wrote, such as `verify`."""
    _refuse_unknown(stored, every_option, "setting")
    if stored.get("output") and not has_inputs:
        stored = stored | {"inputs": stored["output"], "input_storage_options": stored.get("output_storage_options")}
        stored.pop("source", None)  # In a job of `migrate`, it means something else than it does for `show`.
    return {name: value for name, value in stored.items() if name in options and name != "output"}


def _refuse_lost_checks(stored: dict[str, Any], given: dict[str, Any], options: Mapping[str, Option]) -> None:
    """A flag replaces the file's value. Whoever adds one more drop list does not mean to undo the file's takedowns."""
    for name in "exclude", "against":
        if name in options and isinstance(stored.get(name), str | list) and given.get(name) is not None:
            named = to_list(given[name])
            if isinstance(named, list) and (lost := [path for path in to_list(stored[name]) if path not in named]):
                raise ConfigError(
                    f"{options[name].flag} would replace the config file's list, which also has "
                    f"{some_of((redact_url(str(path)) for path in lost), 3)}. Name all of the files in one place."
                )


def _refuse_unknown(values: Mapping[Any, Any], known: Collection[str], what: str) -> None:
    for name in values:
        if name not in known:
            hint = did_you_mean(str(name), known) or f" The known ones are {', '.join(known)}."
            raise ConfigError(f"Unknown {what} {name!r}.{hint}")


def _check(option: Option, value: Any) -> Any:
    """Return the value in the option's type. Numbers may come as text, as flags and YAML's `5e-2` do."""
    name = option.name
    if name == "tokenizer" and isinstance(value, dict):
        _refuse_unknown(value, TiktokenSettings.__annotations__, "tokenizer setting")
    if name == "input_pad_id" and isinstance(value, str) and value != "none":
        if not re.fullmatch(r"-?[0-9]{1,18}", value):
            raise ConfigError(f"The setting {name!r} is {value!r}. Give the id as a number, or `none`.")
        return int(value)
    try:
        return msgspec.convert(value, option.kind, strict=False)
    except msgspec.ValidationError as error:
        if option.choices:
            raise ConfigError(f"The setting {name!r} is {value!r}. Use one of {', '.join(option.choices)}.") from None
        if option.help.metavar in ("N", "SHARE") and isinstance(value, str) and not re.fullmatch(r"-?[\d.]+", value):
            raise ConfigError(f"The setting {name!r} is {value!r}. Give a plain number, without a unit.") from None
        if option.help.metavar == "SHARE" and "Expected `float` <" in str(error):
            raise ConfigError(f"The setting {name!r} is {value}, which is too high. Write 5% as 0.05.") from None
        # An unquoted [SEP] is a list in YAML.
        quote = " In YAML, put a token in quotes." if option.help.metavar == "TOKEN" else ""
        raise ConfigError(f"The setting {name!r} is not valid: {error}.{quote}") from None
