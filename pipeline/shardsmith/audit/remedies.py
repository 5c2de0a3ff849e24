"""The command lines that mend what `verify` finds."""

import shlex
from typing import Any, cast

from shardsmith.config.options import Settings, TokenRowOptions
from shardsmith.core.errors import redact
from shardsmith.dataset.reader import DatasetReader
from shardsmith.dataset.schema import TOKENIZER
from shardsmith.sources.discovery import InputFile
from shardsmith.sources.shards.grouping import is_token_file
from shardsmith.sources.shards.probing import format_of

FRAMING = ("bos", "eos", "pad", "chat_template")
_REPEATED = (*FRAMING, "allow_special", "text_column", *TokenRowOptions.__annotations__)


def migrate_command(settings: Settings, tokenizer: object) -> str:
    words = ["shardsmith", "migrate", *map(redact, settings["inputs"]), "-o", "NEW_OUTPUT"]
    return shlex.join(words + _tokenizer_flags(tokenizer) + flags(settings, FRAMING))


def repair_command(settings: Settings, files: list[InputFile], ours: DatasetReader | None) -> str:
    given = settings["tokenizer"] or (str(ours.folder / TOKENIZER) if ours else "")
    words = ["shardsmith", "repair", *map(redact, settings["inputs"]), "-o", "NEW_OUTPUT"]
    words += _tokenizer_flags(given)
    shards = (format_of(file.files) for file in files if is_token_file(file.location.path))
    if (kind := next(shards, None)) and kind.writer:
        words += ["--format", kind.name]
    return shlex.join(words + flags(settings, _REPEATED))


def _tokenizer_flags(given: object) -> list[str]:
    return ["-t", redact(given)] if isinstance(given, str) else ["--config", "CONFIG"]


def flags(settings: Settings, names: tuple[str, ...]) -> list[str]:
    words = []
    for name in names:
        flag, value = name.replace("_", "-"), cast(dict[str, Any], settings)[name]
        if value is False and name in ("bos", "windows"):
            words.append(f"--no-{flag}")
        elif value is True and name != "bos":
            words.append(f"--{flag}")
        elif value is not False and value not in (None, []):
            words += [f"--{flag}", *(redact(str(item)) for item in (value if isinstance(value, list) else [value]))]
    return words
