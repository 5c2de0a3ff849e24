"""Write a config as a command line, for a remedy that the user can paste."""

import json
import shlex
from collections.abc import Iterable

from shardsmith.config.commands import VerifyConfig, WriteConfig
from shardsmith.config.options import Option, options_of
from shardsmith.core.redaction import redact

# Storage options may hold secrets.
_LEFT_OUT = ("config", "inputs", "output", "tokenizer", "input_storage_options", "output_storage_options")


def command_line(command: str, config: WriteConfig | VerifyConfig, names: Iterable[str] | None = None) -> str:
    """Name the config's inputs and tokenizer, a new output, and the options that are set, or only some of them."""
    words = ["shardsmith", command, *map(redact, config.inputs), "-o", "NEW_OUTPUT"]
    words += ["-t", redact(config.tokenizer)] if isinstance(config.tokenizer, str) else ["--config", "CONFIG"]
    options = options_of(type(config))
    for name in options if names is None else names:
        value = getattr(config, name)
        if name not in _LEFT_OUT and value not in (None, [], {}) and value != options[name].default:
            words += _spell(options[name], value)
    return shlex.join(words)


def _spell(option: Option, value: object) -> list[str]:
    if value is False:
        return [option.flag.replace("--", "--no-")]
    if option.is_switch:
        return [option.flag]
    if isinstance(value, dict):
        return [word for key, item in value.items() for word in (option.flag, f"{key}={json.dumps(item)}")]
    return [option.flag, *(redact(str(item)) for item in (value if isinstance(value, list) else [value]))]
