"""The writer of an output, on the driver: it claims the folder, finds what is finished, and commits."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import TypeVar

import msgspec
import pyarrow as pa

from shardsmith.core.digests import checksum
from shardsmith.core.errors import UNDECODABLE, ConfigError, DataError, ShardsmithError, StorageError, some_of
from shardsmith.core.recipe import Recipe
from shardsmith.core.tokenizer_files import DIGESTS, FILE_NAMES, TEMPLATE_FILES, digests_file
from shardsmith.dataset import card
from shardsmith.dataset.catalog import Listing
from shardsmith.dataset.lease import hold_lease
from shardsmith.dataset.schema import (
    CARD,
    FOLDERS,
    FORMAT_VERSION,
    MANIFEST,
    PENDING,
    RECIPE_FILE,
    RECORDS,
    SHARDS,
    TOKENIZER,
    Input,
    Manifest,
    ManifestHeader,
    RecipeFile,
    Record,
    Shard,
    StoredFile,
    Versioned,
    decode,
    is_ours,
    refuse_unknown_keys,
)
from shardsmith.dataset.serialization import as_json, bundle_pieces, bundled, manifest_pieces
from shardsmith.formats import FORMATS
from shardsmith.storage import SCRATCH_PREFIX, Location, for_each, is_scratch, scratch_name

_Kind = TypeVar("_Kind", bound=Versioned)

_TRAINER_FILES = [name for each in FORMATS.values() for name in each.trainer_files]
_OWN_NAMES = {RECIPE_FILE, CARD, MANIFEST, RECORDS, *_TRAINER_FILES, *FOLDERS}
_REQUESTS_AT_A_TIME = 4096
_BUNDLE_BUFFER = 16 << 20


class Committed(ManifestHeader, kw_only=True):
    """The last manifest, without its lists of files."""

    inputs: list[Input]


def stored_metadata(output: Location) -> pa.Schema | None:
    """Return the kept columns of an output, complete or not, or None if it has no shards yet."""
    with suppress(*UNDECODABLE):
        recipe = decode((output / RECIPE_FILE).read() or b"", RecipeFile, output / RECIPE_FILE).recipe
        if next((output / SHARDS).walk(), None):
            return recipe.metadata
    return None


def lasting_size(folder: Location, size_in: Callable[[Recipe], int | None], default: int) -> int:
    """Return the shard size that an output already has, or the default if the output has no shards yet."""
    try:
        size = size_in(decode((folder / RECIPE_FILE).read() or b"", RecipeFile, folder / RECIPE_FILE).recipe)
    except UNDECODABLE:
        return default  # `DatasetWriter` reports a damaged file.
    if size and size != default and any(any((folder / name).walk()) for name in (MANIFEST, SHARDS)):
        return size
    return default


class DatasetWriter:
    """Making a writer only reads the folder, and refuses an output of another recipe."""

    def __init__(
        self, folder: Location, recipe: Recipe, *, read_only: bool = False, single_writer: bool = False
    ) -> None:
        self._lease = partial(hold_lease, folder, single_writer)
        self.folder = folder
        self.recipe = recipe
        self._files = self._list()
        self._claim_json, manifest = self._read_if_listed(RECIPE_FILE), self._read_if_listed(MANIFEST)
        self._claim = self._decode(RECIPE_FILE, self._claim_json, RecipeFile)
        if not read_only:
            refuse_unknown_keys(self._claim_json or b"", RecipeFile, folder / RECIPE_FILE)
            refuse_unknown_keys(manifest or b"", Manifest, folder / MANIFEST)
        if self._claim is None:
            self._refuse_foreign_files()
        elif self._claim.recipe != recipe and self._is_bound():
            other_tokenizer = self._claim.recipe.tokenizer != recipe.tokenizer
            hint = " `shardsmith migrate` carries it over." if other_tokenizer else ""
            raise ConfigError(
                f"{folder} was made with another recipe: {'; '.join(recipe.differences(self._claim.recipe))}. "
                f"Shards of two recipes never mix. Use the earlier settings, or a new output folder.{hint}"
            )
        self.manifest = self._decode_if_sound(MANIFEST, manifest, Committed)
        self._manifest_sum = None if manifest is None else checksum([manifest])
        self.was_cut_short = self._files.holds(SCRATCH_PREFIX)
        """Whether a run has died here since the last commit, or is still at work."""
        self.notes: list[str] = []
        """What a user must know to train on the output, once it is committed."""
        self.has_manifest = manifest is not None
        self.has_shards = self._files.holds("shards/")

    def _list(self) -> Listing:
        def sizes() -> Iterator[tuple[str, int]]:
            for path, stat in self.folder.walk():
                if path == self.folder.path:
                    raise ConfigError(f"The output {self.folder} is a file. Give a folder.")
                path = path[len(self.folder.path) :].lstrip("/")
                # Other files, such as a log, may share the folder.
                if path.partition("/")[0] in _OWN_NAMES or is_scratch(path):
                    yield path.encode(errors="replace").decode(), stat.size

        return Listing(sizes())

    def refresh(self) -> None:
        """List the folder again, to see what the workers have published."""
        self._files = self._list()

    def _has(self, path: str) -> bool:
        return self._files.size(path) is not None

    def _is_bound(self) -> bool:
        return self._has(MANIFEST) or self._files.holds("shards/")

    def _refuse_foreign_files(self) -> None:
        if taken := sorted(name for name in _OWN_NAMES if self._has(name) or self._files.holds(f"{name}/")):
            raise ConfigError(
                f"{self.folder} already holds {some_of(taken)}, but no {RECIPE_FILE}, so it is not an output of "
                "shardsmith. Choose a new or empty folder."
            )

    def _read_if_listed(self, path: str) -> bytes | None:
        return (self.folder / path).read() if self._has(path) else None

    def _decode(self, path: str, data: bytes | None, kind: type[_Kind]) -> _Kind | None:
        try:
            return None if data is None else decode(data, kind, self.folder / path)
        except UNDECODABLE as error:
            raise DataError(f"{self.folder / path} is damaged ({error}). Restore it, or use a new output.") from None

    def _decode_if_sound(self, path: str, data: bytes | None, kind: type[_Kind]) -> _Kind | None:
        """Take a damaged file for a missing one, since a run can make it again."""
        try:
            return self._decode(path, data, kind)
        except DataError:
            return None

    def _sum(self, path: str) -> str | None:
        size = self._files.size(path)
        # Another run may have removed the file since it was listed.
        with suppress(DataError):
            return None if size is None else checksum((self.folder / path).chunks(size))
        return None

    def records(self) -> Iterator[Record]:
        """This recipe's records, whether or not their inputs and shards are still there."""
        recipe = self.recipe.digest()
        return (record for record in self._stored_records() if record and record.recipe == recipe)

    def _stored_records(self) -> Iterator[Record | None]:
        self._files.forget_wants()
        # The last commit left them all in one file, so that a rerun makes no request for each.
        if size := self._files.size(RECORDS):
            with suppress(DataError), (self.folder / RECORDS).open(size, min(size, _BUNDLE_BUFFER)) as lines:
                for record in bundled(lines):
                    if self._files.size(path := record.path) == len(as_json(record)):
                        self._files.want(path)
                        yield record
        others = filter(is_ours, self._files.unwanted("records/"))
        while paths := list(itertools.islice(others, _REQUESTS_AT_A_TIME)):
            read = for_each(lambda path: (self.folder / path).read(), paths, [self.folder])
            yield from (self._decode_if_sound(path, data, Record) for path, data in zip(paths, read, strict=True))

    def is_whole(self, record: Record) -> bool:
        return all(self._files.size(file.path) == file.bytes or self._is_pending(file) for file in record.files)

    def _is_pending(self, file: StoredFile) -> bool:
        return self._files.size(f"{PENDING}/{file.path}") == file.bytes

    def located(self, shard: Shard) -> Shard:
        """Return the shard with the paths at which its files are now."""

        def path_of(file: StoredFile) -> str:
            return f"{PENDING}/{file.path}" if self._is_pending(file) else file.path

        sides = [msgspec.structs.replace(side, path=path_of(side)) for side in shard.side_files]
        return msgspec.structs.replace(shard, path=path_of(shard), side_files=sides)

    @contextmanager
    def claimed(self, tokenizer_files: dict[str, bytes], finished: Iterable[Record] | None = None) -> Iterator[None]:
        """Bind the folder to this recipe, before any shard is written, and hold it for one run.

        Until the first commit, workers write straight into `shards/`. So if the run's `finished` records are given,
        other shards are removed from there first: the run may write another version of them.
        """
        # Only a run that dies leaves this behind.
        dirty_marker = self.folder / scratch_name()
        with self.folder.locked():
            with self._lease() as check:
                replaces = self._claim is not None and self._claim.recipe != self.recipe
                if replaces:
                    self._files = self._list()
                if (self.folder / RECIPE_FILE).read() != self._claim_json or (replaces and self._is_bound()):
                    raise StorageError(f"Another run has just changed {self.folder}. Run again when it has ended.")
                check()
                self._claim_with(tokenizer_files, dirty_marker)
                if finished is not None and self.has_shards and not (self.folder / MANIFEST).files():
                    self._remove_shards_except((file for record in finished for file in record.files), check)
            try:
                yield
            finally:
                with suppress(ShardsmithError):
                    dirty_marker.remove()
                    self._withdraw_if_overtaken()

    def _withdraw_if_overtaken(self) -> None:
        """If another run has made the first commit, this run's shards may repeat the documents of that one's."""
        if self.has_manifest or self.folder.is_local or not (self.folder / MANIFEST).files():
            return
        with self._lease() as check:
            self._files = self._list()
            if manifest := self._decode(MANIFEST, (self.folder / MANIFEST).read(), Manifest):
                self._remove_shards_except(manifest.shard_files, check)

    def _remove_shards_except(self, files: Iterable[StoredFile], check: Callable[[], None]) -> None:
        self._files.forget_wants()
        for file in files:
            self._files.want(file.path)
        self._remove([path for path in self._files.unwanted("shards/") if is_ours(path)], check)

    def _remove(self, paths: list[str], check: Callable[[], None]) -> None:
        def remove(path: str) -> None:
            check()
            (self.folder / path).remove()

        for_each(remove, paths, [self.folder])

    def _claim_with(self, tokenizer_files: dict[str, bytes], dirty_marker: Location) -> None:
        new = self._claim is None or self._claim.recipe != self.recipe
        frozen = {}
        if new or self._stale(tokenizer_files):
            # The tokenizer is written whole, so that its folder holds just the files that its digests cover.
            frozen = tokenizer_files | {DIGESTS: digests_file(tokenizer_files)}
            old = [f"{TOKENIZER}/{name}" for name in (DIGESTS, *FILE_NAMES) if new or name not in tokenizer_files]
            for_each(Location.remove, [self.folder / path for path in old if self._has(path)], [self.folder])
        if new:
            (self.folder / RECIPE_FILE).write(as_json(RecipeFile(format_version=FORMAT_VERSION, recipe=self.recipe)))
        files = [(self.folder / TOKENIZER / name, data) for name, data in frozen.items()] + [(dirty_marker, b"")]
        files += [] if self._has(CARD) else [(self.folder / CARD, card.UNFINISHED)]
        for_each(lambda file: file[0].write(file[1]), files, [self.folder])

    def _stale(self, tokenizer_files: dict[str, bytes]) -> list[str]:
        # A template is no part of the recipe, so it may have changed and kept its size.
        return [
            name
            for name, data in tokenizer_files.items()
            if self._files.size(f"{TOKENIZER}/{name}") != len(data)
            or (name in TEMPLATE_FILES.values() and (self.folder / TOKENIZER / name).read() != data)
        ]

    def _match(self, records: Iterable[Record]) -> tuple[list[str], list[str], bool]:
        """Find the sources that lack a file, the files that no record lists, and whether a shard has an `id`."""
        self._files.forget_wants()
        lost, has_id = set(), False
        for record in records:
            for path in record.path, *(file.path for file in record.files):
                self._files.want(path)
            has_id |= record.has_id
            if not self.is_whole(record):
                lost.add(record.source)
        return sorted(lost), [path for path in self._files.unwanted() if is_ours(path) or is_scratch(path)], has_id

    def _outdated(self, guides: dict[str, bytes | None]) -> dict[str, bytes | None]:
        alike = [path for path, data in guides.items() if data is not None and self._files.size(path) == len(data)]
        stored = dict(for_each(lambda path: (path, (self.folder / path).read()), alike, [self.folder]))
        return {
            path: data
            for path, data in guides.items()
            if (self._has(path) if data is None else stored.get(path) != data)
        }

    def is_committed(self, manifest: Manifest, records: Iterable[Record], tokenizer_files: dict[str, bytes]) -> bool:
        """Whether a commit would change nothing, so that the folder need not be listed again."""
        if checksum(manifest_pieces(manifest)) != self._manifest_sum or not self._has(RECORDS):
            return False
        lost, strays, has_id = self._match(records)
        if lost or strays or self._stale(tokenizer_files):
            return False
        guides, self.notes = card.guides(manifest, self.folder, has_id)
        return not self._outdated(guides)

    def commit(self, manifest: Manifest, records: Iterable[Record]) -> None:
        """Make the output complete, and only then remove what the new manifest no longer lists.

        The records are gone through more than once.
        """
        with self._lease() as check:
            self._files, claim_json = self._list(), (self.folder / RECIPE_FILE).read()
            claim, last = self._decode(RECIPE_FILE, claim_json, RecipeFile), self._sum(MANIFEST)
            ours = checksum(manifest_pieces(manifest))
            # Another run's manifest may list inputs that this one has never seen.
            if claim is None or claim.recipe != self.recipe or last not in (self._manifest_sum, ours):
                raise StorageError(f"Another run has taken over {self.folder}. Run again when it has ended.")
            lost, strays, has_id = self._match(records)
            if lost:
                raise StorageError(
                    f"Shards of {some_of(lost)} are not in {self.folder}, though they were written. "
                    "Check that nothing else changes the output, then run again."
                )

            def write(files: Mapping[str, bytes | Iterable[bytes] | None]) -> None:
                self._remove([path for path, data in files.items() if data is None], check)
                present = [(path, data) for path, data in files.items() if data is not None]
                for_each(lambda file: (self.folder / file[0]).write(file[1], check), present, [self.folder])

            pending = self._pending_files(manifest)
            replaced = [path for path in strays if path.startswith("shards/")]
            guides, self.notes = card.guides(manifest, self.folder, has_id)
            if pending and replaced:
                # The old shards must leave `shards/` before the new ones enter, and a manifest must be valid all along.
                interim = msgspec.structs.replace(manifest, shards=list(map(self.located, manifest.shards)))
                write(card.guides(interim, self.folder, has_id)[0])
                write({MANIFEST: manifest_pieces(interim)})
                self._remove(replaced, check)
                strays, last = [path for path in strays if not path.startswith("shards/")], None
            else:
                guides = self._outdated(guides)
            for_each(lambda files: self._promote(files, check), pending, [self.folder])
            files: dict[str, bytes | Iterable[bytes] | None] = dict(guides)
            if not self._has(RECORDS) or self._sum(RECORDS) != checksum(bundle_pieces(records)):
                files[RECORDS] = bundle_pieces(records)
            write(files)
            if last != ours:
                write({MANIFEST: manifest_pieces(manifest)})
            self.has_manifest = True
            self._remove(strays, check)
        if self.folder.is_local:
            with suppress(OSError):
                Path(self.folder.path, PENDING, "shards").rmdir()
                Path(self.folder.path, PENDING).rmdir()

    def _pending_files(self, manifest: Manifest) -> list[list[StoredFile]]:
        """List the files of each shard that has some in the `pending` folder."""
        if not self._files.holds(f"{PENDING}/"):
            return []
        return [files for shard in manifest.shards if (files := list(filter(self._is_pending, shard.files)))]

    def _promote(self, files: list[StoredFile], check: Callable[[], None]) -> None:
        """Give a shard's files their final names. The token file goes last, so that it never lacks its side files."""
        for file in reversed(files):
            check()
            (self.folder / file.path).link_to(self.folder / PENDING / file.path)
