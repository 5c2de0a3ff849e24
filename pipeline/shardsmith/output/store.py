"""An output folder as the driver sees it: claim it, find what is finished, commit."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeVar

import msgspec

from shardsmith.errors import ConfigError, DataError, StorageError, some_of
from shardsmith.formats.megatron import BLEND
from shardsmith.output import card
from shardsmith.output.lease import turn
from shardsmith.output.schema import (
    CARD,
    CLAIM,
    FORMAT_VERSION,
    MANIFEST,
    RECORDS,
    TOKENIZER,
    Bundle,
    Claim,
    Manifest,
    Record,
    Versioned,
    decode,
    is_ours,
)
from shardsmith.recipe import Recipe
from shardsmith.storage import Location, for_each, is_scratch
from shardsmith.tokenizer.sources import FILE_NAMES, TEMPLATE_FILES

_Kind = TypeVar("_Kind", bound=Versioned)
_OWN_NAMES = {CLAIM, CARD, MANIFEST, TOKENIZER, "shards", "rejects", "repairs", "records", RECORDS, BLEND}


def as_json(value: msgspec.Struct) -> bytes:
    return msgspec.json.format(msgspec.json.encode(value), indent=1) + b"\n"


class Store:
    """Opening a store reads, and refuses another recipe. It writes nothing."""

    def __init__(self, folder: Location, recipe: Recipe) -> None:
        self.folder = folder
        self.recipe = recipe
        self._sizes = self._list()
        self._claim = self._read(CLAIM, Claim)
        if self._claim is None:
            self._refuse_foreign_files()
        elif self._claim.recipe != recipe and any(path.startswith(("shards/", MANIFEST)) for path in self._sizes):
            raise ConfigError(
                f"{folder} was made with another recipe: {'; '.join(recipe.differences(self._claim.recipe))}. "
                "Shards of two recipes never mix. Use the earlier settings, or a new output folder."
            )
        self.manifest = self._read_if_sound(MANIFEST, Manifest)

    def _list(self) -> dict[str, int]:
        files = self.folder.files()
        if self.folder.path in files:
            raise ConfigError(f"The output {self.folder} is a file. Give a folder.")
        sizes = {path[len(self.folder.path) :].lstrip("/"): stat.size for path, stat in files.items()}
        # Other files, such as a log, may share the folder.
        return {path: size for path, size in sizes.items() if path.partition("/")[0] in _OWN_NAMES or is_scratch(path)}

    def _refuse_foreign_files(self) -> None:
        if taken := sorted(_OWN_NAMES.intersection(path.partition("/")[0] for path in self._sizes)):
            raise ConfigError(
                f"{self.folder} already holds {some_of(taken)}, but no {CLAIM}, so it is not an output of "
                "shardsmith. Choose a new or empty folder."
            )

    def _read(self, path: str, kind: type[_Kind]) -> _Kind | None:
        if path not in self._sizes or (data := (self.folder / path).read()) is None:
            return None
        try:
            return decode(data, kind, self.folder / path)
        except ValueError as error:
            raise DataError(f"{self.folder / path} is damaged ({error}). Restore it, or use a new output.") from None

    def _read_if_sound(self, path: str, kind: type[_Kind]) -> _Kind | None:
        """For files that a run can make again."""
        try:
            return self._read(path, kind)
        except DataError:
            return None

    def records(self) -> list[Record]:
        """This recipe's records, whether or not their inputs and shards are still there."""
        paths = [path for path in self._sizes if path.startswith("records/") and is_ours(path)]
        # The last commit left them all in one file, so that a rerun makes no request for each.
        bundle = self._read_if_sound(RECORDS, Bundle)
        known = {record.path: record for record in bundle.records} if bundle else {}
        known = {path: record for path, record in known.items() if self._sizes.get(path) == len(as_json(record))}
        unknown = [path for path in paths if path not in known]
        read = for_each(lambda path: self._read_if_sound(path, Record), unknown, [self.folder])
        recipe = self.recipe.digest()
        return [record for record in (*map(known.get, paths), *read) if record and record.recipe == recipe]

    def is_whole(self, record: Record) -> bool:
        return all(self._sizes.get(file.path) == file.bytes for file in record.files)

    @contextmanager
    def claimed(self, tokenizer_files: dict[str, bytes]) -> Iterator[None]:
        """Bind the folder to this recipe, before any shard is written, and hold it for one run."""
        with self.folder.locked():
            with turn(self.folder) as check:
                if self._list() != self._sizes:
                    raise StorageError(f"Another run has just changed {self.folder}. Run again when it has ended.")
                check()
                self._claim_with(tokenizer_files)
            yield

    def _claim_with(self, tokenizer_files: dict[str, bytes]) -> None:
        new = self._claim is None or self._claim.recipe != self.recipe
        if new and self._claim:
            # An earlier recipe that never made a shard.
            for name in FILE_NAMES:
                (self.folder / TOKENIZER / name).remove()
        if new:
            (self.folder / CLAIM).write(as_json(Claim(format_version=FORMAT_VERSION, recipe=self.recipe)))
        for name in tokenizer_files if new else self._stale(tokenizer_files):
            (self.folder / TOKENIZER / name).write(tokenizer_files[name])
        if CARD not in self._sizes:
            (self.folder / CARD).write(card.UNFINISHED)

    def _stale(self, tokenizer_files: dict[str, bytes]) -> list[str]:
        # A template is no part of the recipe, so it may have changed and kept its size.
        return [
            name
            for name, data in tokenizer_files.items()
            if self._sizes.get(f"{TOKENIZER}/{name}") != len(data)
            or (name in TEMPLATE_FILES.values() and (self.folder / TOKENIZER / name).read() != data)
        ]

    def _guides(self, manifest: Manifest, records: list[Record]) -> dict[str, bytes]:
        return card.guides(manifest, self.folder, has_id=any(record.has_id for record in records))

    def _strays(self, records: list[Record]) -> list[str]:
        live = {record.path for record in records} | {file.path for record in records for file in record.files}
        return [path for path in self._sizes if path not in live and (is_ours(path) or is_scratch(path))]

    def is_committed(self, manifest: Manifest, records: list[Record], tokenizer_files: dict[str, bytes]) -> bool:
        """Whether a commit would change nothing, so that the folder need not be listed again."""
        if (
            manifest != self.manifest
            or RECORDS not in self._sizes
            or self._strays(records)
            or self._stale(tokenizer_files)
        ):
            return False
        return all((self.folder / path).read() == data for path, data in self._guides(manifest, records).items())

    def commit(self, manifest: Manifest, records: list[Record]) -> None:
        """Make the output complete, and only then remove what the new manifest no longer lists."""
        with turn(self.folder) as check:
            self._sizes = self._list()
            claim, last = self._read(CLAIM, Claim), self._read_if_sound(MANIFEST, Manifest)
            # Another run's manifest may list inputs that this one has never seen.
            if claim is None or claim.recipe != self.recipe or last not in (self.manifest, manifest):
                raise StorageError(f"Another run has taken over {self.folder}. Run again when it has ended.")
            if lost := sorted({record.source for record in records if not self.is_whole(record)}):
                raise StorageError(
                    f"Shards of {some_of(lost)} are not in {self.folder}, though they were written. "
                    "Check that nothing else changes the output, then run again."
                )
            bundle = msgspec.json.encode(Bundle(format_version=FORMAT_VERSION, records=records))
            files = self._guides(manifest, records) | {RECORDS: bundle}
            files = {path: data for path, data in files.items() if (self.folder / path).read() != data}
            for path, data in (files | ({} if last == manifest else {MANIFEST: as_json(manifest)})).items():
                check()
                (self.folder / path).write(data)

            def remove(path: str) -> None:
                check()
                (self.folder / path).remove()

            for_each(remove, self._strays(records), [self.folder])
