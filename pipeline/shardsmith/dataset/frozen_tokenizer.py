"""The files of an output's frozen tokenizer: the digests that are stored with them, and the check against those.

The recipe covers only what decides the ids. A trainer also reads the config, the generation config and the chat
template, so `tokenizer/digests.json` covers these. An output of the first release has no such file.
"""

import json
from typing import Any

import msgspec

from shardsmith.core.digests import digest
from shardsmith.dataset.schema import TOKENIZER
from shardsmith.formats.base import ShardFault
from shardsmith.storage import Location
from shardsmith.tokenizer.backend import Files
from shardsmith.tokenizer.files.fetching import FILE_NAMES
from shardsmith.tokenizer.files.tokenizer_json import parsed, sections_of

DIGESTS = "digests.json"
# transformers reads these files if they are there, and no run freezes them.
_NEVER_FROZEN = ("special_tokens_map.json", "added_tokens.json", "chat_template.json", "config.json")
_TEMPLATES = "additional_chat_templates/"


def digests_file(files: Files) -> bytes:
    digests = {name: _digest_of(name, data) for name, data in files.items()}
    return json.dumps(digests, indent=1, sort_keys=True).encode() + b"\n"


def _digest_of(name: str, data: bytes) -> str:
    """Digest what a file means, so that another JSON layout or other line endings make no difference."""
    if not name.endswith(".json"):
        return digest(data.replace(b"\r\n", b"\n"))
    # The recipe covers the rest of tokenizer.json, whose vocabulary is slow to parse.
    value = parsed(sections_of(data), "post_processor") if name == "tokenizer.json" else _parse(data)
    return digest(json.dumps(value, sort_keys=True).encode())


def _parse(data: bytes) -> Any:
    try:
        # NaN stays text, because as a number it would differ from itself.
        return json.loads(data, parse_constant=str)
    except ValueError:
        return None


def tokenizer_fault(cause: str) -> ShardFault:
    remedy = f"Restore the file. Or remove the folder {TOKENIZER}/ and repeat the command that made this output."
    return ShardFault("bad_tokenizer", cause, remedy)


def tokenizer_faults(output: Location, refrozen: Files) -> list[tuple[str, ShardFault]]:
    """Return each fault with its file.

    `refrozen` is what freezing the stored tokenizer again gives, with the special tokens of the manifest. That changes
    nothing in a sound tokenizer. It does undo an edit such as another EOS, a lost BOS or saved truncation.
    """
    folder = output / TOKENIZER
    names = [path[len(folder.path) :].lstrip("/") for path, _ in folder.walk()]
    stored = {name: (folder / name).read() or b"" for name in names if name in FILE_NAMES}
    causes = {}
    for name, data in refrozen.items():
        if name not in stored:
            causes[name] = "it is missing"
        elif keys := _differing_keys(name, stored[name], data):
            causes[name] = f"a model would not tokenize as the shards were, because of its {', '.join(keys)}"
    digests = _read_digests(folder)
    for name, expected in (digests or {}).items():
        if name not in stored:
            causes[name] = "it is missing"
        elif name not in causes and _changed(name, stored[name], expected):
            causes[name] = "it has changed since the tokenizer was frozen"
    for name in names:
        if _is_foreign(name, digests):
            causes[name] = "it was not frozen with the tokenizer, but transformers would read it"
    return [(f"{TOKENIZER}/{name}", tokenizer_fault(cause)) for name, cause in sorted(causes.items())]


def _differing_keys(name: str, stored: bytes, expected: bytes) -> list[str]:
    if stored == expected or not name.endswith(".json"):
        return []
    found, wanted = _parse(stored), _parse(expected)
    if not isinstance(found, dict):
        return ["damaged JSON"]
    return [f"`{key}`" for key in sorted(found | wanted) if found.get(key) != wanted.get(key)]


def _changed(name: str, data: bytes, expected: str) -> bool:
    try:
        return _digest_of(name, data) != expected
    except ValueError:
        return True


def _read_digests(folder: Location) -> dict[str, str] | None:
    """Return None if there are no digests. No trainer reads them, so a damaged file counts as none."""
    try:
        return msgspec.json.decode((folder / DIGESTS).read() or b"", type=dict[str, str])
    except ValueError:
        return None


def _is_foreign(name: str, digests: dict[str, str] | None) -> bool:
    if name in _NEVER_FROZEN:
        return True
    if name in FILE_NAMES:
        return digests is not None and name not in digests
    return name.startswith(_TEMPLATES) and name.endswith(".jinja")
