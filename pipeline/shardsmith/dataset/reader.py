"""Open a complete output: read its manifest, and find the files that the manifest lists."""

import posixpath
from bisect import bisect_left, bisect_right
from collections.abc import Container, Iterable, Mapping
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any, TypeVar

from shardsmith.core.columns import MIX_SOURCE, PHASE
from shardsmith.core.digests import BLOCK_BYTES, checksum
from shardsmith.core.errors import UNDECODABLE, ConfigError, DataError, some_of
from shardsmith.core.results import Counts
from shardsmith.dataset.damage import damaged
from shardsmith.dataset.schema import (
    BLOCK_LISTS,
    LOGS,
    MANIFEST,
    PENDING,
    RECIPE_FILE,
    SHARDS,
    Manifest,
    ManifestHeader,
    RecipeFile,
    Shard,
    StoredFile,
    Versioned,
    decode,
    refuse_unknown_keys,
)
from shardsmith.formats.base import File, ShardFault
from shardsmith.sources.discovery import InputFile
from shardsmith.sources.shards.grouping import side_names
from shardsmith.storage import Location, Stat

RERUN = "Run the command that made it again."
_HEAD_BYTES = 1 << 20
_CONVERT = "Text goes through `shardsmith run` first, and other tools' shards through `shardsmith repair`."
_Kind = TypeVar("_Kind", bound=Versioned)


class _ShardList(Versioned, kw_only=True):
    shards: list[Shard]


class IncompleteOutput(ShardFault):
    """No run has written the output's manifest yet."""


def is_output(folder: Location) -> bool:
    """Either file is enough: an output must not pass for foreign shards because it lost the other."""
    return (folder / RECIPE_FILE).read() is not None or b'"shardsmith":' in ((folder / MANIFEST).read() or b"")


def overlap(one: Location, other: Location) -> bool:
    """Return whether two folders are the same, or one lies inside the other."""
    inner, outer = sorted((f"{place.real_path()}/" for place in (one, other)), key=len, reverse=True)
    return inner.startswith(outer)


class DatasetReader:
    """A complete output. `head` is the start of its manifest; the lists of inputs and files are read on first use."""

    def __init__(self, folder: Location, advice: str = _CONVERT) -> None:
        """Raise a `ConfigError` with the `advice` if the folder is no output, or a `ShardFault` if it is unusable."""
        self.folder = folder
        recipe_file = (folder / RECIPE_FILE).read()
        if recipe_file is None and not is_output(folder):
            raise ConfigError(
                f"{folder} is not an output of shardsmith. Give the folder that holds {MANIFEST}. {advice}"
            )
        if not (found := (folder / MANIFEST).files()):
            cause = f"{folder} is not complete: it has no {MANIFEST}, so no run has completed it"
            remedy = f"{RERUN} Until then, `shardsmith show --rejects` lists what it rejected."
            raise IncompleteOutput("incomplete", cause, remedy)
        start = File(folder / MANIFEST, *found.values()).head(_HEAD_BYTES) if len(found) == 1 else b""
        self._whole = start if 0 < len(start) < _HEAD_BYTES else None
        head, lists, _ = start.partition(b',\n "inputs": [')
        self.head: ManifestHeader = self._decode(head + b"}", ManifestHeader) if lists else self.manifest
        self._check_recipe(recipe_file or b"")

    def _decode(self, data: bytes, kind: type[_Kind]) -> _Kind:
        try:
            return decode(data, kind, self.folder / MANIFEST)
        except UNDECODABLE as error:
            raise ShardFault("bad_manifest", f"{self.folder / MANIFEST} is damaged ({error})", RERUN) from None

    def _check_recipe(self, recipe_file: bytes) -> None:
        """Everything else relies on the manifest's recipe, so it must be the one that the first run wrote down."""
        folder, recipe, tokens = self.folder, self.head.recipe, self.head.special_tokens
        try:
            first = decode(recipe_file, RecipeFile, folder / RECIPE_FILE).recipe
        except UNDECODABLE:
            raise ShardFault("bad_manifest", f"{folder / RECIPE_FILE} is missing or damaged", "Restore it.") from None
        ids = [token.id if token else None for token in (tokens.bos, tokens.eos, tokens.pad)]
        if first != recipe or ids != [recipe.bos_id, recipe.eos_id, recipe.pad_id]:
            raise ShardFault("bad_manifest", f"{folder / MANIFEST} does not have the recipe of {RECIPE_FILE}", RERUN)

    def _read_manifest(self) -> bytes:
        return self._whole or (self.folder / MANIFEST).read() or b""

    @cached_property
    def _manifest_and_checksum(self) -> tuple[Manifest, str]:
        data = self._read_manifest()
        return self._decode(data, Manifest), checksum([data])

    @property
    def manifest(self) -> Manifest:
        return self._manifest_and_checksum[0]

    @property
    def checksum(self) -> str:
        return self._manifest_and_checksum[1]

    def read_shard_list(self) -> list[Shard]:
        """Return the manifest's shards, checked against its totals. The inputs, which may be millions, are skipped."""
        shards, counts = self._decode(self._read_manifest(), _ShardList).shards, self.head.counts
        self._refuse(_miscounts(_shard_sums(counts, shards)) + _contradictions(self.head, shards))
        return shards

    @cached_property
    def listing(self) -> dict[str, Stat]:
        """The shards and logs that are in storage, by path. The records are as many again, and are not listed."""
        names = [SHARDS, *(name for name in LOGS if getattr(self.manifest, name))]
        if any(shard.path.startswith(f"{PENDING}/") for shard in self.manifest.shards):
            names.append(PENDING)
        if self.manifest.block_lists:
            names.append(BLOCK_LISTS)
        start = len(self.folder.path)
        return {path[start:].lstrip("/"): stat for name in names for path, stat in (self.folder / name).walk()}

    def resolve_split(self, name: str) -> str:
        """Return a split's name as the manifest has it, or refuse a split that the output lacks."""
        splits = ["train", "val"] if self.head.recipe.is_split else ["train"]
        # `datasets` and the card know the held-out split by its long name.
        split = "val" if name == "validation" else name
        if split not in splits:
            raise ConfigError(
                f"{self.folder} has no split {name!r}, only {' and '.join(map(repr, splits))}. "
                "The split 'val' holds the documents that `pack` held out."
            )
        return split

    def has(self, file: StoredFile) -> bool:
        """Return whether a file is in storage with the size that the manifest lists."""
        return file.path in self.listing and self.listing[file.path].size == file.bytes

    def require(self, files: Iterable[StoredFile]) -> None:
        for file in files:
            if not self.has(file):
                raise damaged(f"{self.folder / file.path} is missing or has another size", "missing_shard")

    def input(self, file: StoredFile) -> InputFile:
        """Return a shard or a log with the sizes and versions that the listing found."""
        return as_input(self.folder, file, self.listing)

    def find_shards(self, sources: Container[str] | None = None) -> dict[str, range]:
        """For these input files, or for all, return the numbers of the shards that may hold their documents.

        Unless an output is packed, its documents follow the order of its inputs, so the manifest's counts tell.
        """
        manifest, numbers, found = self.manifest, range(len(self.manifest.shards)), {}
        ends = list(accumulate(shard.documents for shard in manifest.shards))
        for file, end in zip(manifest.inputs, accumulate(file.kept for file in manifest.inputs), strict=True):
            if sources is None or file.source in sources:
                own = numbers[bisect_right(ends, end - file.kept) : bisect_left(ends, end) + 1 if file.kept else 0]
                found[file.source] = numbers if manifest.recipe.packing else own
        return found

    def require_usable_by(self, command: str) -> None:
        """Check that a command can derive another output from all shards of this one."""
        self.refuse_packed(command)
        self.refuse_later_keys()
        self.require([*self.manifest.shard_files, *self.manifest.block_lists])

    def refuse_later_keys(self) -> None:
        """Refuse an output with keys of a later version, which an output that is derived from it would lose."""
        for name, kind in (RECIPE_FILE, RecipeFile), (MANIFEST, Manifest):
            refuse_unknown_keys((self.folder / name).read() or b"", kind, self.folder / name)

    def refuse_packed(self, command: str) -> None:
        """Stop a command that would undo the shuffle, mix the splits or lose the way back to the source rows."""
        if self.head.recipe.packing:
            # `verify` reads a list of several inputs as `repair` does.
            hint = " To `verify` it, name it alone." if command == "repair" else ""
            raise ConfigError(
                f"{self.folder} is packed, so `{command}` cannot take it as an input. Use what it was packed from: "
                f"{some_of(self.head.asked.inputs, 5)}.{hint}"
            )

    def check_counts(self) -> None:
        self._refuse(self.count_faults())

    def _refuse(self, faults: list[ShardFault]) -> None:
        if faults:
            raise DataError(f"Cannot read {self.folder}, whose manifest is damaged: {faults[0]}")

    def count_faults(self) -> list[ShardFault]:
        """Return a fault for each total of the manifest that is not the sum of its parts, and each contradiction."""
        manifest, counts = self.manifest, self.manifest.counts
        sums = {
            "rows, but its kept and rejected ones are": (counts.rows - counts.filtered, counts.kept + counts.rejected),
            "rejects, but their reasons add up to": (counts.rejected, sum(counts.rejects.values())),
            "rows, but its inputs have": (counts.rows, sum(each.rows for each in manifest.inputs)),
            **_shard_sums(counts, manifest.shards),
        }
        if mixture := manifest.mixture:
            # The rows of a mixture include the copies that it makes.
            del sums["rows, but its inputs have"]
            sums["documents, but its mixture has"] = counts.kept, mixture.stored_documents
            sums["tokens, but its mixture has"] = counts.tokens, mixture.stored_tokens
            sums["filtered documents, but its mixture leaves out"] = counts.filtered, mixture.left_out
        elif manifest.recipe.packing:
            for name, count in ("documents", counts.kept), ("tokens", counts.tokens):
                sums[f"{name}, but its origins have"] = count, sum(getattr(each, name) for each in manifest.origins)
        return _miscounts(sums) + _contradictions(manifest, manifest.shards)


def _shard_sums(counts: Counts, shards: list[Shard]) -> dict[str, tuple[int, int]]:
    return {
        "documents, but its shards have": (counts.kept, sum(shard.documents for shard in shards)),
        "tokens, but its shards have": (counts.tokens, sum(shard.tokens for shard in shards)),
        "shards, but different ones are": (len(shards), len({shard.path for shard in shards})),
    }


def _miscounts(sums: dict[str, tuple[int, int]]) -> list[ShardFault]:
    return [miscounted(f"it counts {a:,} {words} {b:,}") for words, (a, b) in sums.items() if a != b]


def _contradictions(head: ManifestHeader, shards: list[Shard]) -> list[ShardFault]:
    """No checksum covers a manifest. So compare what it says twice about which tokens are trained, and when."""
    if not head.recipe.packing:
        return []
    causes = []
    if not head.masked and (untrained := head.counts.tokens - head.counts.trained_tokens):
        causes.append(f"it counts {untrained:,} tokens that are not trained, but says that there is no loss mask")
    phases = [phase.name for phase in head.recipe.mixture.phases if phase.name] if head.recipe.mixture else []
    sets = [*(f"train/{phase}" for phase in phases), "train", "val"]
    places = []
    for shard in shards:
        listed = f"{shard.split}/{shard.phase}" if shard.phase else shard.split
        if listed not in sets or listed != (posixpath.dirname(shard.path).partition("/")[2] or "train"):
            causes.append(f"it lists {shard.path} as a shard of {listed!r}")
            break
        places.append((sets.index(listed), shard.path))
    if late := next((second for first, second in pairwise(places) if first > second), None):
        causes.append(f"it lists {late[1]} out of order")
    return [ShardFault("bad_manifest", cause, RERUN) for cause in causes]


def as_input(folder: Location, file: StoredFile, listing: Mapping[str, Stat] | None = None) -> InputFile:
    """Return a shard or a log with its side files. Without a `listing`, which takes seconds, sizes are trusted."""
    sides, is_chat = (file.side_files, file.chat) if isinstance(file, Shard) else ([], False)
    roles = side_names(file.path) if sides else {}
    stats = listing or {each.path: Stat(each.bytes, "") for each in (file, *sides)}
    return InputFile(
        file.path,
        folder / file.path,
        stats[file.path],
        {roles.get(side.path, side.path): File(folder / side.path, stats[side.path]) for side in sides},
        {posixpath.basename(each.path): each.checksum for each in (file, *sides)},
        {
            posixpath.basename(each.path): (folder / blocks.path, blocks.checksum, each.block_bytes or BLOCK_BYTES)
            for each in (file, *sides)
            if (blocks := each.block_list)
        },
        is_chat=is_chat,
    )


def name_origins(columns: dict[str, Any], head: ManifestHeader, shard: Shard) -> dict[str, Any]:
    """Return a piece's columns with names in place of the numbers of its origin and its source, and with its phase."""
    named = dict(columns)
    if "origin" in columns:
        named["origin"] = head.origins[columns["origin"]].path
    if head.mixture:
        named[MIX_SOURCE] = head.mixture.sources[columns[MIX_SOURCE]].name
        named[PHASE] = shard.phase or None
    return named


def miscounted(cause: str) -> ShardFault:
    return ShardFault("wrong_count", cause, RERUN)


def shards_of(folder: Location) -> list[InputFile]:
    """Return an output's shards as the input of `repair`."""
    output = DatasetReader(folder)
    output.require_usable_by("repair")
    return list(map(output.input, output.manifest.shards))
