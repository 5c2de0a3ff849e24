"""The frozen tokenizer of an output: load it, and check that its files have not changed."""

from collections.abc import Iterator
from contextlib import contextmanager

import msgspec

from shardsmith.config.groups import TokenizerConfig
from shardsmith.core.errors import ConfigError
from shardsmith.core.tokenizer_files import DIGESTS, FILE_NAMES, MODEL_FILE, SETTINGS_FILE, digest_file, parse_json
from shardsmith.dataset.damage import damaged
from shardsmith.dataset.reader import DatasetReader
from shardsmith.dataset.schema import MANIFEST, TOKENIZER
from shardsmith.formats.base import ShardFault
from shardsmith.storage import Location
from shardsmith.tokenizer import special
from shardsmith.tokenizer.backend import Backend, Files
from shardsmith.tokenizer.encoder import Encoder, open_backend
from shardsmith.tokenizer.failures import LibraryError
from shardsmith.tokenizer.files.fetching import read_folder
from shardsmith.tokenizer.loading import encoder_for, open_tokenizer

# transformers reads these files if they are there, and no run freezes them.
_NEVER_FROZEN = ("special_tokens_map.json", "added_tokens.json", "chat_template.json", "config.json")
_TEMPLATES = "additional_chat_templates/"


def load_frozen(output: DatasetReader, pad: str | None = None) -> Encoder:
    """Load the tokenizer that is stored in an output. `pad` overrides its pad token."""
    head, chosen = output.head, output.head.special_tokens
    with _reading(output) as files:
        opened = open_tokenizer(head.tokenizer, head.recipe.allow_special, files)
    _check_identity(output, opened.backend)
    if any(token and opened.backend.token_to_id(token.text) != token.id for token in msgspec.structs.astuple(chosen)):
        raise damaged(f"the special tokens of {MANIFEST} are not the tokenizer's", "bad_manifest")
    if pad is not None:
        config = TokenizerConfig(bos=False, eos=chosen.eos.text, pad=pad)
        chosen = msgspec.structs.replace(chosen, pad=special.resolve(opened.backend, opened.claims, config).pad)
    return encoder_for(opened, chosen, head.recipe.allow_special)


def load_decoder(output: DatasetReader) -> Backend:
    """Load only as much of the stored tokenizer as decoding needs, which is faster."""
    with _reading(output) as files:
        if SETTINGS_FILE in files:
            # The fast form of a tiktoken encoding takes a second or two to load, and only helps to encode.
            files.pop("tokenizer.json", None)
        backend = open_backend(files, [])
    _check_identity(output, backend)
    return backend


@contextmanager
def _reading(output: DatasetReader) -> Iterator[Files]:
    try:
        yield read_folder(output.folder / TOKENIZER)
    except (ConfigError, LibraryError):
        raise damaged(f"{output.folder / TOKENIZER} holds no tokenizer that loads", "bad_tokenizer") from None


def _check_identity(output: DatasetReader, backend: Backend) -> None:
    identity, listed = backend.identity(), output.head.recipe.tokenizer
    # Another major version of the library may serialize the same file differently.
    if identity != listed and identity["library"] == listed.get("library"):
        raise damaged(f"{output.folder / TOKENIZER} is not the tokenizer of the recipe", "bad_tokenizer")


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
        elif name not in causes and digest_file(name, stored[name]) != expected:
            causes[name] = "it has changed since the tokenizer was frozen"
    for name in names:
        if _is_foreign(name, digests):
            causes[name] = "it was not frozen with the tokenizer, but transformers would read it"
    return [(f"{TOKENIZER}/{name}", tokenizer_fault(cause)) for name, cause in sorted(causes.items())]


def _differing_keys(name: str, stored: bytes, expected: bytes) -> list[str]:
    if stored == expected or not name.endswith(".json"):
        return []
    found, wanted = parse_json(stored), parse_json(expected)
    if not isinstance(found, dict):
        return ["damaged JSON"]
    return [f"`{key}`" for key in sorted(found | wanted) if found.get(key) != wanted.get(key)]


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
        # transformers does not read a tokenizer.model that lies beside a tokenizer.json.
        return digests is not None and name not in digests and name != MODEL_FILE
    return name.startswith(_TEMPLATES) and name.endswith(".jinja")
