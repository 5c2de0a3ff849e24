"""A finished output as its readers see it: the manifest, and whether the files are those that it lists."""

import posixpath
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import TypeVar

import msgspec

from shardsmith.config.groups import TokenizerConfig
from shardsmith.core.digests import checksum
from shardsmith.core.errors import UNDECODABLE, ConfigError, some_of
from shardsmith.dataset.schema import (
    MANIFEST,
    PENDING,
    RECIPE_FILE,
    TOKENIZER,
    Manifest,
    ManifestHeader,
    RecipeFile,
    Shard,
    StoredFile,
    decode,
    refuse_unknown_keys,
)
from shardsmith.formats import FORMATS, provenance
from shardsmith.formats.base import File, ShardFault
from shardsmith.sources.discovery import InputFile
from shardsmith.sources.reading import check_sums, damaged
from shardsmith.sources.shards.grouping import side_names
from shardsmith.storage import Location, Stat, for_each
from shardsmith.tokenizer import special
from shardsmith.tokenizer.backend import Backend
from shardsmith.tokenizer.encoder import Encoder, open_backend
from shardsmith.tokenizer.failures import LibraryError
from shardsmith.tokenizer.files.fetching import read_folder
from shardsmith.tokenizer.files.ranks import SETTINGS_FILE
from shardsmith.tokenizer.loading import encoder_for, open_tokenizer

_Kind = TypeVar("_Kind", bound=ManifestHeader)
_HEAD_BYTES = 1 << 20
_SHARD_FOLDERS = ("shards", "shards/train", "shards/val")
_SHARD_SUFFIXES = tuple(suffix for each in FORMATS.values() for suffix in (each.suffix, *each.side_suffixes))
_RERUN = "Run the command that made it again."


def is_output(folder: Location) -> bool:
    """Either file is enough: an output must not pass for foreign shards because it lost the other."""
    return (folder / RECIPE_FILE).read() is not None or b'"shardsmith":' in ((folder / MANIFEST).read() or b"")


def overlap(one: Location, other: Location) -> bool:
    """Whether they are the same folder, or one lies inside the other."""
    inner, outer = sorted((f"{place.real_path()}/" for place in (one, other)), key=len, reverse=True)
    return inner.startswith(outer)


class DatasetReader:
    def __init__(self, folder: Location) -> None:
        """Raises a `ShardFault` if the output has no sound manifest."""
        self.folder = folder
        if not (found := (folder / MANIFEST).files()):
            raise ShardFault("incomplete", f"{folder} has no {MANIFEST}, so no run has completed it", _RERUN)
        start = File(folder / MANIFEST, *found.values()).head(_HEAD_BYTES) if len(found) == 1 else b""
        head, lists, _ = start.partition(b',\n "inputs": [')
        self.head: ManifestHeader = self._decode(head + b"}", ManifestHeader) if lists else self.manifest
        self._check_recipe()

    def _decode(self, data: bytes, kind: type[_Kind]) -> _Kind:
        try:
            return decode(data, kind, self.folder / MANIFEST)
        except UNDECODABLE as error:
            raise ShardFault("bad_manifest", f"{self.folder / MANIFEST} is damaged ({error})", _RERUN) from None

    @cached_property
    def _whole(self) -> tuple[Manifest, str]:
        data = (self.folder / MANIFEST).read() or b""
        return self._decode(data, Manifest), checksum([data])

    @property
    def manifest(self) -> Manifest:
        return self._whole[0]

    @property
    def checksum(self) -> str:
        return self._whole[1]

    @cached_property
    def _found(self) -> dict[str, Stat]:
        """List only the folders that hold shards and logs, because the folder of the records is as large again."""
        names = ["shards", *(name for name in ("rejects", "repairs") if getattr(self.manifest, name))]
        if self._pending():
            names.append(PENDING)
        start = len(self.folder.path)
        return {path[start:].lstrip("/"): stat for name in names for path, stat in (self.folder / name).walk()}

    def _pending(self) -> list[Shard]:
        """Return the shards that a commit has listed, but has not yet moved into `shards/`."""
        return [shard for shard in self.manifest.shards if shard.path.startswith(f"{PENDING}/")]

    def refuse_later_keys(self) -> None:
        """A command that derives another output from this one would drop the keys of a later version."""
        for name, kind in (RECIPE_FILE, RecipeFile), (MANIFEST, Manifest):
            refuse_unknown_keys((self.folder / name).read() or b"", kind, self.folder / name)

    def refuse_packed(self, command: str) -> None:
        """For a command that would undo the shuffle, mix the splits or lose the way back to the source rows."""
        if self.head.recipe.packing:
            raise ConfigError(
                f"{self.folder} is packed, so `{command}` cannot take it as an input. Use what it was packed from: "
                f"{some_of(self.head.asked.inputs, 5)}. To `verify` it, name it alone."
            )

    def frozen_tokenizer(self, pad: str | None = None) -> Encoder:
        """Load the tokenizer that is stored in the output. `pad` overrides its pad token."""
        manifest, allowed = self.head, self.head.recipe.allow_special
        with self._loading_tokenizer():
            opened = open_tokenizer(manifest.tokenizer, allowed, read_folder(self.folder / TOKENIZER))
        self._check_identity(opened.backend)
        tokens = msgspec.structs.astuple(manifest.special_tokens)
        if any(token and opened.backend.token_to_id(token.text) != token.id for token in tokens):
            raise damaged(f"the special tokens of {MANIFEST} are not the tokenizer's", "bad_manifest")
        chosen = manifest.special_tokens
        if pad is not None:
            config = TokenizerConfig(bos=False, eos=chosen.eos.text, pad=pad)
            chosen = msgspec.structs.replace(chosen, pad=special.resolve(opened.backend, opened.claims, config).pad)
        return encoder_for(opened, chosen, allowed)

    def frozen_decoder(self) -> Backend:
        """Enough of the frozen tokenizer to spell ids. It loads faster than `frozen_tokenizer`."""
        with self._loading_tokenizer():
            files = read_folder(self.folder / TOKENIZER)
            if SETTINGS_FILE in files:
                # The fast form of a tiktoken encoding takes a second or two to load, and only helps to encode.
                files.pop("tokenizer.json", None)
            backend = open_backend(files, [])
        self._check_identity(backend)
        return backend

    @contextmanager
    def _loading_tokenizer(self) -> Iterator[None]:
        try:
            yield
        except (ConfigError, LibraryError):
            raise damaged(f"{self.folder / TOKENIZER} holds no tokenizer that loads", "bad_tokenizer") from None

    def _check_identity(self, backend: Backend) -> None:
        identity, listed = backend.identity(), self.head.recipe.tokenizer
        # Another major version of the library may spell the same file otherwise.
        if identity != listed and identity["library"] == listed.get("library"):
            raise damaged(f"{self.folder / TOKENIZER} is not the tokenizer of the recipe", "bad_tokenizer")

    def _check_recipe(self) -> None:
        """Everything else relies on it, so it must be the one that the first run wrote down."""
        manifest, folder = self.head, self.folder
        try:
            claim = decode((folder / RECIPE_FILE).read() or b"", RecipeFile, folder / RECIPE_FILE)
        except UNDECODABLE:
            raise ShardFault("bad_manifest", f"{folder / RECIPE_FILE} is missing or damaged", "Restore it.") from None
        recipe, tokens = manifest.recipe, manifest.special_tokens
        ids = [token.id if token else None for token in (tokens.bos, tokens.eos, tokens.pad)]
        if claim.recipe != recipe or ids != [recipe.bos_id, recipe.eos_id, recipe.pad_id]:
            raise ShardFault("bad_manifest", f"{folder / MANIFEST} does not have the recipe of {RECIPE_FILE}", _RERUN)

    def _is_there(self, file: StoredFile) -> bool:
        return file.path in self._found and self._found[file.path].size == file.bytes

    def input(self, file: StoredFile) -> InputFile:
        """A shard or a log, as the listing found it."""
        return as_input(self.folder, file, lambda each: self._found[each.path])

    def require(self, files: Iterable[StoredFile]) -> None:
        for file in files:
            if not self._is_there(file):
                raise damaged(f"{self.folder / file.path} is missing or has another size", "missing_shard")

    def whole_shards(self) -> list[tuple[Shard, InputFile]]:
        return [(shard, self.input(shard)) for shard in self.manifest.shards if all(map(self._is_there, shard.files))]

    def broken(self) -> list[StoredFile]:
        """The files that the manifest lists, and that are missing or have another size. None is opened."""
        manifest = self.manifest
        return [
            file for file in (*manifest.shard_files, *manifest.rejects, *manifest.repairs) if not self._is_there(file)
        ]

    def strays(self) -> list[str]:
        """Return the files that the manifest does not list, but that a glob or a recursive reader would find."""
        unlisted = self._found.keys() - {file.path for file in self.manifest.shard_files}
        return sorted(path for path in unlisted if path.startswith("shards/") and self._may_be_read(path))

    def _may_be_read(self, path: str) -> bool:
        is_likely = posixpath.dirname(path) in _SHARD_FOLDERS or path.endswith(_SHARD_SUFFIXES)
        return FORMATS[self.head.recipe.format].reads_stray(
            path, File(self.folder / path, self._found[path]), is_likely
        )

    def faults(self) -> list[tuple[str, ShardFault]]:
        """What is wrong with the folder, short of reading the shards. Each fault comes with its file."""
        found = []
        for file in self.broken():
            if file.path in self._found:
                cause = f"it has {self._found[file.path].size:,} bytes, and the manifest lists {file.bytes:,}"
                found.append((file.path, damaged(cause, "wrong_size")))
            else:
                found.append((file.path, damaged("the manifest lists it, but it is not there", "missing_shard")))
        for path in self.strays():
            cause = "the manifest does not list it, but a trainer that globs would read it"
            found.append((path, ShardFault("stray_shard", cause, "Move it away, or finish the run that wrote it.")))
        # A guide that lists the shards names each wherever it is. The other trainers read the folder `shards/`.
        if not FORMATS[self.head.recipe.format].check_guide:
            for shard in self._pending():
                cause = "a run was interrupted before it moved this shard into shards/, where the trainer looks"
                found.append((shard.path, ShardFault("incomplete", cause, _RERUN)))
        return found + self._log_faults() + [(MANIFEST, fault) for fault in self.manifest_faults()]

    def _log_faults(self) -> list[tuple[str, ShardFault]]:
        def rows_in(file: StoredFile) -> int | ShardFault:
            log = self.input(file)
            try:
                check_sums(log)
            except ShardFault as fault:
                return fault
            return provenance.count(log.files["data"])

        manifest, found = self.manifest, []
        repairs = sum(manifest.counts.repairs.values()) if manifest.recipe.token_rows else 0
        for name, counted in ("rejects", manifest.counts.rejected), ("repairs", repairs):
            files = list(filter(self._is_there, listed := getattr(manifest, name)))
            rows = for_each(rows_in, files, [self.folder])
            found += [(file.path, row) for file, row in zip(files, rows, strict=True) if isinstance(row, ShardFault)]
            numbers = [number for number in rows if isinstance(number, int)]
            if len(numbers) == len(listed) and sum(numbers) != counted:
                found.append((MANIFEST, miscounted(f"it counts {counted:,} {name}, but lists {sum(numbers):,}")))
        return found

    def manifest_faults(self) -> list[ShardFault]:
        manifest, counts = self.manifest, self.manifest.counts
        sums = {
            "rows, but its kept and rejected ones are": (counts.rows, counts.kept + counts.rejected),
            "rejects, but their reasons add up to": (counts.rejected, sum(counts.rejects.values())),
            "rows, but its inputs have": (counts.rows, sum(each.rows for each in manifest.inputs)),
            "documents, but its shards have": (counts.kept, sum(shard.documents for shard in manifest.shards)),
            "tokens, but its shards have": (counts.tokens, sum(shard.tokens for shard in manifest.shards)),
            "shards, but different ones are": (len(manifest.shards), len({shard.path for shard in manifest.shards})),
        }
        if manifest.recipe.packing:
            for name, count in ("documents", counts.kept), ("tokens", counts.tokens):
                sums[f"{name}, but its origins have"] = count, sum(getattr(each, name) for each in manifest.origins)
        return [miscounted(f"it counts {a:,} {words} {b:,}") for words, (a, b) in sums.items() if a != b]


def _as_listed(file: StoredFile) -> Stat:
    return Stat(file.bytes, "")


def as_input(folder: Location, file: StoredFile, stat: Callable[[StoredFile], Stat] = _as_listed) -> InputFile:
    """A shard or a log. By default its sizes are taken on trust, as a listing takes seconds on a large output."""
    sides, is_chat = (file.side_files, file.chat) if isinstance(file, Shard) else ([], False)
    roles = side_names(file.path) if sides else {}
    return InputFile(
        file.path,
        folder / file.path,
        stat(file),
        {roles.get(side.path, side.path): File(folder / side.path, stat(side)) for side in sides},
        {posixpath.basename(each.path): each.checksum for each in (file, *sides)},
        is_chat=is_chat,
    )


def miscounted(cause: str) -> ShardFault:
    return ShardFault("wrong_count", cause, _RERUN)


def shards_of(folder: Location) -> list[InputFile]:
    """An output's shards as the input of another command."""
    output = DatasetReader(folder)
    output.refuse_packed("repair")
    output.refuse_later_keys()
    output.require(output.manifest.shard_files)
    return list(map(output.input, output.manifest.shards))
