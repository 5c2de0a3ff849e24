"""Fetch a tokenizer's files from a folder, a file or the Hub. No code of a model is fetched or run."""

import json
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from shardsmith.core.errors import ConfigError, ShardsmithError, StorageError, passed_through
from shardsmith.core.tokenizer_files import FILE_NAMES, MODEL_FILE, RANKS_FILE, SENTENCEPIECE_FILE, SETTINGS_FILE
from shardsmith.storage import Location
from shardsmith.tokenizer.backend import Files
from shardsmith.tokenizer.files import recognition
from shardsmith.tokenizer.files.downloads import hub_snapshot

_HUB_ID = re.compile(r"(?P<repo>\w[\w.-]*(/\w[\w.-]*)?)(@(?P<revision>.+))?")
_FORMS = "Give a Hub id, a folder, a tokenizer's file or tiktoken:NAME."
# Many models have a tokenizer.model beside their tokenizer.json. It is not used then, and so it is not fetched.
_FIRST_FILES = [file for file in FILE_NAMES if file != MODEL_FILE]
_WHOLE_FILES = ("tokenizer.json", SETTINGS_FILE)
_CONFIG_FILES = [
    *(file for file in _FIRST_FILES if file not in (*_WHOLE_FILES, RANKS_FILE, SENTENCEPIECE_FILE)),
    recognition.ADDED_FILE,
]


def fetch(name: str) -> Files:
    if re.fullmatch(r"[a-z]+\d+k_[a-z]+", name) and not Path(name).exists():
        raise ConfigError(f"There is no tokenizer {name!r}. Did you mean tiktoken:{name}?")
    hub_id = _HUB_ID.fullmatch(name)
    is_file_name = name.endswith(".json") or name.rpartition("/")[2] in recognition.USUAL_NAMES
    if hub_id and not is_file_name and not Path(name).exists():
        location = _download_repository(name, hub_id["repo"], hub_id["revision"])
    else:
        location = Location.of(name)
    folder, _, last = location.path.rpartition("/")
    single = location.read() if recognition.FILE_NAME.search(last) or Path(name).is_file() else None
    if single is not None:
        if last != "tokenizer.json":
            return _with_companions(location, single, has_config=recognition.has_usual_name(last))
        location = location.at(folder)
    # An output of shardsmith keeps its tokenizer one folder down.
    if files := read_folder(location) or read_folder(location / "tokenizer"):
        return files
    if (file := recognition.find_file(location)) and (data := file.read()) is not None:
        return _with_companions(file, data, has_config=True)
    if not location.files():
        raise ConfigError(f"There is no tokenizer at {location}. {_FORMS}")
    raise ConfigError(
        f"{name if hub_id else location} has no tokenizer.json, tokenizer.model or tekken.json, and no vocab.json with "
        "merges.txt. If its tokenizer is in a file of another name, give that file. For another kind of tokenizer, "
        "load it with transformers' AutoTokenizer and call save_pretrained, which writes a tokenizer.json."
    )


def read_folder(folder: Location) -> Files:
    """Read a tokenizer's files. The result is empty if the folder has no tokenizer.json and no frozen tokenizer."""
    files = _read_all(folder, _FIRST_FILES)
    if SENTENCEPIECE_FILE in files:
        return files | _read_all(folder, [MODEL_FILE])
    return files if "tokenizer.json" in files or SETTINGS_FILE in files else {}


def _read_all(folder: Location, names: Iterable[str]) -> Files:
    return {name: data for name in names if (data := (folder / name).read()) is not None}


def _with_companions(file: Location, data: bytes, *, has_config: bool) -> Files:
    """Return one file under the usual name of its kind, with the files beside it that belong to it.

    The config beside a file of an unusual name, such as `other.json`, may well describe another tokenizer.
    """
    files = recognition.recognize(file, data)
    if has_config and "tokenizer.json" not in files:
        files |= _read_all(file.parent, _CONFIG_FILES)
    return files


def _download_repository(name: str, repo: str, revision: str | None) -> Location:
    """Download the other kinds of tokenizer file only if the repository has no tokenizer.json to use."""
    folder = Path(_download(name, repo, revision, _FIRST_FILES))
    if (folder / SENTENCEPIECE_FILE).exists() or not any((folder / file).exists() for file in _WHOLE_FILES):
        folder = Path(_download(name, repo, revision, [*FILE_NAMES, *recognition.PATTERNS]))
    return Location.of(str(folder))


def _download(name: str, repo: str, revision: str | None, files: Sequence[str]) -> str:
    from huggingface_hub import errors

    try:
        return hub_snapshot(repo, revision, files)
    except Exception as error:
        if isinstance(error, ShardsmithError) or not passed_through(error, ["huggingface_hub"]):
            raise
        answer = getattr(error, "response", None) or getattr(error.__cause__, "response", None)
        status = getattr(answer, "status_code", None)
        if status in (400, 401, 403, 404) or isinstance(error, errors.HFValidationError):
            raise ConfigError(
                f"The tokenizer {name!r} is not a local path, and the Hub does not have it or does not let you "
                f"read it. {_FORMS} A gated or private model needs HF_TOKEN."
            ) from None
        raise StorageError(
            f"Cannot get the tokenizer {name!r} from the Hub ({status or type(error).__name__}), and it is not in "
            "the cache. Try again, or give a folder that holds the tokenizer."
        ) from None


def parse_config(data: bytes | None, name: str) -> dict[str, Any]:
    """Parse one of a model's JSON files. A missing file gives an empty result."""
    try:
        # The standard parser, because transformers writes `Infinity` into some of these.
        config = {} if data is None else json.loads(data)
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"{name} is not valid JSON: {error}. Correct it, or download it again.") from None
    if not isinstance(config, dict):
        raise ConfigError(f"{name} does not hold a JSON object. Check that it is the right file.")
    # A multimodal model describes its language model one level down.
    return config | config["text_config"] if isinstance(config.get("text_config"), dict) else config
