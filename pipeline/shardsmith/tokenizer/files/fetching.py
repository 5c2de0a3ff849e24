"""Fetch a tokenizer's files from a folder, a file or the Hub. No code of a model is fetched or run."""

import json
import re
from pathlib import Path
from typing import Any

from shardsmith.core.errors import ConfigError, ShardsmithError, StorageError, passed_through
from shardsmith.core.tokenizer_files import FILE_NAMES, SETTINGS_FILE
from shardsmith.storage import Location
from shardsmith.tokenizer.backend import Files
from shardsmith.tokenizer.files.downloads import hub_snapshot

_HUB_ID = re.compile(r"(?P<repo>\w[\w.-]*(/\w[\w.-]*)?)(@(?P<revision>.+))?")
_FORMS = "Give a Hub id, a folder, a tokenizer.json or tiktoken:NAME."


def fetch(name: str) -> Files:
    if re.fullmatch(r"[a-z]+\d+k_[a-z]+", name) and not Path(name).exists():
        raise ConfigError(f"There is no tokenizer {name!r}. Did you mean tiktoken:{name}?")
    hub_id = _HUB_ID.fullmatch(name)
    if hub_id and not name.endswith(".json") and not Path(name).exists():
        location = Location.of(_download(name, hub_id["repo"], hub_id["revision"]))
    else:
        location = Location.of(name)
    folder, _, last = location.path.rpartition("/")
    single = location.read() if last.endswith(".json") or Path(name).is_file() else None
    if single is not None:
        # The files beside `other.json` may well describe another tokenizer.
        if last != "tokenizer.json":
            return {"tokenizer.json": single}
        location = location.at(folder)
    # An output of shardsmith keeps its tokenizer one folder down.
    if files := read_folder(location) or read_folder(location / "tokenizer"):
        return files
    if not location.files():
        raise ConfigError(f"There is no tokenizer at {location}. {_FORMS}")
    raise ConfigError(
        f"{name if hub_id else location} has no tokenizer.json. If it holds another kind of tokenizer, load it "
        "with transformers' AutoTokenizer and call save_pretrained, which writes one."
    )


def read_folder(folder: Location) -> Files:
    """Read a tokenizer's files. The result is empty if the folder has neither tokenizer.json nor tiktoken.json."""
    files = {file: data for file in FILE_NAMES if (data := (folder / file).read()) is not None}
    return files if "tokenizer.json" in files or SETTINGS_FILE in files else {}


def _download(name: str, repo: str, revision: str | None) -> str:
    from huggingface_hub import errors

    try:
        return hub_snapshot(repo, revision, FILE_NAMES)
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
