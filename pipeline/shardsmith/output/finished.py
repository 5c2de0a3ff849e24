"""A finished output as its readers see it: the manifest, and whether the files are those that it lists."""

import posixpath
from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property
from typing import TypeVar

import msgspec

from shardsmith.errors import ConfigError, some_of
from shardsmith.formats import provenance
from shardsmith.formats.base import File, ShardFault
from shardsmith.inputs.listing import InputFile
from shardsmith.inputs.reading import check_sums, damaged
from shardsmith.inputs.shard_files import side_names
from shardsmith.options import Settings
from shardsmith.output.schema import CLAIM, MANIFEST, TOKENIZER, Claim, Head, Manifest, Shard, Stored, decode
from shardsmith.recipe import checksum
from shardsmith.storage import Location, Stat, for_each
from shardsmith.tokenizer import special
from shardsmith.tokenizer.encoder import Encoder
from shardsmith.tokenizer.loading import encoder_for, open_tokenizer
from shardsmith.tokenizer.sources import read_folder

_Kind = TypeVar("_Kind", bound=Head)
_HEAD_BYTES = 1 << 20
_RERUN = "Run the command that made it again."


def is_output(folder: Location) -> bool:
    """Either file is enough: an output must not pass for foreign shards because it lost the other."""
    return (folder / CLAIM).read() is not None or b'"shardsmith":' in ((folder / MANIFEST).read() or b"")


def overlap(one: Location, other: Location) -> bool:
    """Whether they are the same folder, or one lies inside the other."""
    inner, outer = sorted((f"{place.real_path()}/" for place in (one, other)), key=len, reverse=True)
    return inner.startswith(outer)


class Finished:
    def __init__(self, folder: Location) -> None:
        """Raises a `ShardFault` if the output has no sound manifest."""
        self.folder = folder
        if not (found := (folder / MANIFEST).files()):
            raise ShardFault("incomplete", f"{folder} has no {MANIFEST}, so no run has completed it", _RERUN)
        start = File(folder / MANIFEST, *found.values()).head(_HEAD_BYTES) if len(found) == 1 else b""
        head, lists, _ = start.partition(b',\n "inputs": [')
        self.head: Head = self._decode(head + b"}", Head) if lists else self.manifest
        self._check_recipe()

    def _decode(self, data: bytes, kind: type[_Kind]) -> _Kind:
        try:
            return decode(data, kind, self.folder / MANIFEST)
        except ValueError as error:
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
        return {path[len(self.folder.path) :].lstrip("/"): stat for path, stat in self.folder.files().items()}

    def refuse_packed(self, command: str) -> None:
        """For a command that would undo the shuffle, mix the splits or lose the way back to the source rows."""
        if self.head.recipe.packing:
            raise ConfigError(
                f"{self.folder} is packed, so `{command}` cannot take it as an input. Use what it was packed from: "
                f"{some_of(self.head.asked.inputs, 5)}. To `verify` it, name it alone."
            )

    def frozen_tokenizer(self, padding: Settings | None = None) -> Encoder:
        """With the `pad` of these settings in place of its own, if they are given."""
        manifest, allowed = self.head, self.head.recipe.allow_special
        try:
            opened = open_tokenizer(manifest.tokenizer, allowed, read_folder(self.folder / TOKENIZER))
        except (ConfigError, KeyError):
            raise damaged(f"{self.folder / TOKENIZER} holds no tokenizer that loads", "bad_tokenizer") from None
        identity, listed = opened.backend.identity(), manifest.recipe.tokenizer
        # Another major version of the library may spell the same file otherwise.
        if identity != listed and identity["library"] == listed.get("library"):
            raise damaged(f"{self.folder / TOKENIZER} is not the tokenizer of the recipe", "bad_tokenizer")
        tokens = msgspec.structs.astuple(manifest.special_tokens)
        if any(token and opened.backend.token_to_id(token.text) != token.id for token in tokens):
            raise damaged(f"the special tokens of {MANIFEST} are not the tokenizer's", "bad_manifest")
        chosen = manifest.special_tokens
        if padding:
            pad = special.resolve(opened.backend, opened.claims, padding | {"bos": False, "eos": chosen.eos.text}).pad
            chosen = msgspec.structs.replace(chosen, pad=pad)
        return encoder_for(opened, chosen, allowed)

    def _check_recipe(self) -> None:
        """Everything else relies on it, so it must be the one that the first run wrote down."""
        manifest, folder = self.head, self.folder
        try:
            claim = decode((folder / CLAIM).read() or b"", Claim, folder / CLAIM)
        except ValueError:
            raise ShardFault("bad_manifest", f"{folder / CLAIM} is missing or damaged", "Restore it.") from None
        recipe, tokens = manifest.recipe, manifest.special_tokens
        ids = [token.id if token else None for token in (tokens.bos, tokens.eos, tokens.pad)]
        if claim.recipe != recipe or ids != [recipe.bos_id, recipe.eos_id, recipe.pad_id]:
            raise ShardFault("bad_manifest", f"{folder / MANIFEST} does not have the recipe of {CLAIM}", _RERUN)

    def _is_there(self, file: Stored) -> bool:
        return file.path in self._found and self._found[file.path].size == file.bytes

    def input(self, main: Stored, sides: list[Stored]) -> InputFile:
        roles = side_names(main.path)
        return InputFile(
            main.path,
            self.folder / main.path,
            self._found[main.path],
            {roles.get(side.path, side.path): File(self.folder / side.path, self._found[side.path]) for side in sides},
            {posixpath.basename(file.path): file.checksum for file in (main, *sides)},
        )

    def shard(self, shard: Shard) -> InputFile:
        return replace(self.input(shard, shard.side_files), is_chat=shard.chat)

    def require(self, files: Iterable[Stored]) -> None:
        for file in files:
            if not self._is_there(file):
                raise damaged(f"{self.folder / file.path} is missing or has another size", "missing_shard")

    def whole_shards(self) -> list[tuple[Shard, InputFile]]:
        whole = [shard for shard in self.manifest.shards if all(map(self._is_there, (shard, *shard.side_files)))]
        return [(shard, self.shard(shard)) for shard in whole]

    def faults(self) -> list[tuple[str, ShardFault]]:
        """What is wrong with the folder, short of reading the shards. Each fault comes with its file."""
        manifest = self.manifest
        shard_files = [file for shard in manifest.shards for file in (shard, *shard.side_files)]
        found = []
        for file in *shard_files, *manifest.rejects, *manifest.repairs:
            if file.path not in self._found:
                found.append((file.path, damaged("the manifest lists it, but it is not there", "missing_shard")))
            elif not self._is_there(file):
                cause = f"it has {self._found[file.path].size:,} bytes, and the manifest lists {file.bytes:,}"
                found.append((file.path, damaged(cause, "wrong_size")))
        listed = {file.path for file in shard_files}
        for path in sorted(self._found.keys() - listed):
            # Megatron keeps its cache in folders below this one.
            folder, name = posixpath.split(path)
            if folder in ("shards", "shards/train", "shards/val") and not name.startswith("."):
                cause = "the manifest does not list it, but a trainer that globs would read it"
                remedy = "Move it away, or finish the run that wrote it."
                found.append((path, ShardFault("stray_shard", cause, remedy)))
        return found + self._log_faults() + [(MANIFEST, fault) for fault in self.manifest_faults()]

    def _log_faults(self) -> list[tuple[str, ShardFault]]:
        def rows_in(file: Stored) -> int | ShardFault:
            log = self.input(file, [])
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


def listed_shard(folder: Location, shard: Shard) -> InputFile:
    """Its listed sizes spare a listing, which takes seconds on a large output."""
    roles = side_names(shard.path)
    sides = {roles.get(each.path, ""): File(folder / each.path, Stat(each.bytes, "")) for each in shard.side_files}
    sums = {posixpath.basename(each.path): each.checksum for each in (shard, *shard.side_files)}
    return InputFile(shard.path, folder / shard.path, Stat(shard.bytes, ""), sides, sums)


def miscounted(cause: str) -> ShardFault:
    return ShardFault("wrong_count", cause, _RERUN)


def shards_of(folder: Location) -> list[InputFile]:
    """An output's shards as the input of another command."""
    output = Finished(folder)
    output.refuse_packed("repair")
    output.require(file for shard in output.manifest.shards for file in (shard, *shard.side_files))
    return list(map(output.shard, output.manifest.shards))
