"""The names of a tokenizer's files, and the digests that an output stores beside its frozen copy of them.

The recipe covers only what decides the ids. A trainer also reads the config, the generation config and the chat
template, so `tokenizer/digests.json` covers these. An output of the first release has no such file.
"""

import json
from contextlib import suppress
from typing import Any

import msgspec

from shardsmith.core.digests import digest

DIGESTS = "digests.json"
SETTINGS_FILE = "tiktoken.json"
RANKS_FILE = "ranks.tiktoken"
MODEL_FILE = "tokenizer.model"
SENTENCEPIECE_FILE = "sentencepiece.json"
"""Marks a frozen SentencePiece model. In any other folder, a tokenizer.json comes before the model beside it."""
TEMPLATE_FILES = {"default": "chat_template.jinja", "tool_use": "additional_chat_templates/tool_use.jinja"}
FILE_NAMES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "config.json",
    "generation_config.json",
    *TEMPLATE_FILES.values(),
    SETTINGS_FILE,
    RANKS_FILE,
    SENTENCEPIECE_FILE,
    MODEL_FILE,
)


def digests_file(files: dict[str, bytes]) -> bytes:
    digests = {name: digest_file(name, data) for name, data in files.items()}
    return json.dumps(digests, indent=1, sort_keys=True).encode() + b"\n"


def digest_file(name: str, data: bytes) -> str:
    """Digest what a file means, so that another JSON layout or other line endings make no difference."""
    if not name.endswith(".json"):
        return digest(data.replace(b"\r\n", b"\n"))
    if name == "tokenizer.json":
        # The recipe covers the rest of this file, whose vocabulary is slow to parse.
        with suppress(ValueError):
            value = msgspec.json.decode(data, type=dict[str, msgspec.Raw]).get("post_processor", b"null")
            return digest(json.dumps(msgspec.json.decode(value), sort_keys=True).encode())
    return digest(json.dumps(parse_json(data), sort_keys=True).encode())


def parse_json(data: bytes) -> Any:
    try:
        # NaN stays text, because as a number it would differ from itself.
        return json.loads(data, parse_constant=str)
    except ValueError:
        return None
