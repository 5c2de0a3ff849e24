"""Find the tokenizer in a folder that has no `tokenizer.json`, and tell the kind of a tokenizer's file."""

import codecs
import re
from fnmatch import fnmatchcase

from shardsmith.core.errors import ConfigError
from shardsmith.core.tokenizer_files import MODEL_FILE
from shardsmith.storage import Location
from shardsmith.tokenizer.backend import Files
from shardsmith.tokenizer.failures import LibraryError
from shardsmith.tokenizer.files.tokenizer_json import sections_of

TEKKEN_FILE, VOCAB_FILE, MERGES_FILE, ADDED_FILE = "tekken.json", "vocab.json", "merges.txt", "added_tokens.json"
LOCATION = "location"
"""Under this key, fetched files say where their tokenizer.model came from, for a message."""

_FIRST_CHOICES = (MODEL_FILE, "spiece.model", TEKKEN_FILE, VOCAB_FILE)
# Mistral numbers its files, Megatron's are `gpt2-vocab.json`, and Meta's repositories have a folder `original`.
_LATER_CHOICES = ("*.model", "*.model.v*", "tekken*.json", "*vocab.json", "encoder.json", "*.tiktoken")
_SUBFOLDERS = ("tokenizer", "original")
USUAL_NAMES = (*_FIRST_CHOICES, MERGES_FILE)
PATTERNS = (*USUAL_NAMES, *_LATER_CHOICES, "*merges.txt", "vocab.bpe", ADDED_FILE, "tokenizer/*")
"""What to download from a repository."""
FILE_NAME = re.compile(r"\.(json|model(\.\w+)?|txt|bpe|spm|tiktoken)$")
"""Matches the URLs that may name a file, and not a folder."""

_RANK = re.compile(rb"\s*[A-Za-z0-9+/]+=*[ \t]+\d+\s")
_JSON_OBJECT = re.compile(rb"\s*\{")


def has_usual_name(name: str) -> bool:
    return name in USUAL_NAMES or name.startswith(f"{MODEL_FILE}.v")


def is_ranks(data: bytes) -> bool:
    return _RANK.match(data[:1024].removeprefix(codecs.BOM_UTF8) + b"\n") is not None


def find_file(folder: Location) -> Location | None:
    """Return the one tokenizer of a folder. Two different ones are refused, since either could be the model's."""
    for place in folder, *(folder / name for name in _SUBFOLDERS):
        # A web server may not list its files, so the usual names are simply tried.
        found = _read_tokenizers(place, list(_FIRST_CHOICES)) or _read_tokenizers(place, _later_choices(place))
        if len(set(found.values())) > 1:
            raise ConfigError(
                f"{place} holds more than one tokenizer: {', '.join(found)}. Give the file that the model uses."
            )
        if found:
            return place / next(iter(found))
    return None


def _later_choices(folder: Location) -> list[str]:
    names = (path[len(folder.path) :].lstrip("/") for path, _ in folder.walk())
    return sorted(name for name in names if "/" not in name and any(fnmatchcase(name, p) for p in _LATER_CHOICES))


def _read_tokenizers(folder: Location, names: list[str]) -> Files:
    found = {name: data for name in names if (data := (folder / name).read()) is not None}
    if len(found) > 1 and VOCAB_FILE in found and (folder / MERGES_FILE).read() is None:
        raise ConfigError(
            f"{folder} has a {VOCAB_FILE} without {MERGES_FILE}, which may give the pieces of {next(iter(found))} "
            "other ids. Give the model's tokenizer.json, or give that file to use its own ids."
        )
    return found


def recognize(file: Location, data: bytes) -> Files:
    """Return a file under the usual name of its kind. A vocabulary comes with its merges, and the other way round."""
    name = file.path.rpartition("/")[2]
    _refuse_pointer(file, data)
    if name.endswith(("merges.txt", "vocab.bpe")):
        partner = name.replace("merges.txt", "vocab.json").replace("vocab.bpe", "encoder.json")
        return {MERGES_FILE: data, VOCAB_FILE: _read_partner(file, partner)}
    if name.endswith(("vocab.json", "encoder.json")) and not _is_tokenizer_json(data):
        partner = name.replace("vocab.json", "merges.txt").replace("encoder.json", "vocab.bpe")
        return {VOCAB_FILE: data, MERGES_FILE: _read_partner(file, partner)}
    if not name.endswith(".json") and not _JSON_OBJECT.match(data.removeprefix(codecs.BOM_UTF8)):
        return {MODEL_FILE: data, LOCATION: str(file).encode()}
    is_tekken = name == TEKKEN_FILE or {"config", "vocab"} <= _members(data).keys()
    return {TEKKEN_FILE if is_tekken and not _is_tokenizer_json(data) else "tokenizer.json": data}


def _members(data: bytes) -> dict[str, bytes]:
    """Return how each member of a JSON object starts. Whatever loads a damaged file says what is wrong with it."""
    try:
        sections = sections_of(data.removeprefix(codecs.BOM_UTF8))
    except LibraryError:
        return {}
    return {key: bytes(memoryview(value)[:1]) for key, value in sections.items()}


def _is_tokenizer_json(data: bytes) -> bool:
    # A vocabulary has the token "model" too, with a number as its value.
    return _members(data).get("model") == b"{"


def _read_partner(file: Location, name: str) -> bytes:
    partner = file.parent / name
    if (data := partner.read()) is None:
        raise ConfigError(f"{file} is only half of a tokenizer. Put its {name} beside it.")
    _refuse_pointer(partner, data)
    return data


def _refuse_pointer(file: Location, data: bytes) -> None:
    if data.startswith(b"version https://git-lfs"):
        raise ConfigError(f"{file} is a Git LFS pointer, and not the file itself. Run `git lfs pull` in its folder.")
