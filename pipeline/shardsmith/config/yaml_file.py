"""Read options from YAML."""

import os
import re
from pathlib import Path
from typing import Any

from shardsmith.core.errors import ConfigError

_EXPANDED = (
    "inputs",
    "source",
    "sources",
    "exclude",
    "against",
    "output",
    "model_config",
    "ray_address",
    "input_storage_options",
    "output_storage_options",
)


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


def read_config_file(path: Path) -> dict[str, Any]:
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

        def construct_document(self, node: yaml.Node) -> Any:
            for name, value in node.value if isinstance(node, yaml.MappingNode) else ():
                if name.value in ("sources", "phases"):
                    _keep_names(value, set())
            return super().construct_document(node)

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


def _keep_names(node: Any, seen: set[int]) -> None:
    """Read the names of sources and phases as they were typed.

    To YAML, the language `no` is false, and the snapshots `2023.10` and `2023.1` are one key, of which the last wins.
    """
    if id(node) in seen or node.id == "scalar":
        return
    seen.add(id(node))
    for item in node.value:
        if node.id == "mapping":
            key, item = item
            for name in [key, item] if key.value == "name" and _is_phase(node) else [key]:
                if name.id == "scalar" and name.value != "<<":
                    name.tag = "tag:yaml.org,2002:str"
        _keep_names(item, seen)


def _is_phase(node: Any) -> bool:
    return any(key.value == "tokens" for key, _ in node.value)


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
