"""Refuse to pack outputs that hold the same documents.

Outputs are compared source file by source file. The manifests suggest which files may be the same: they have the same
name, ending or number of tokens. The first documents of those files then decide. So a copy or a conversion is found
however it was made, and files that only look alike in the manifests are told apart.
"""

import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field

import pyarrow as pa

from shardsmith.core.errors import ConfigError, DataError
from shardsmith.core.recipe import Recipe
from shardsmith.dataset.damage import explain_damage
from shardsmith.dataset.document_hashes import hash_documents, read_sources
from shardsmith.dataset.reader import DatasetReader
from shardsmith.dataset.schema import Input, Shard
from shardsmith.dataset.shard_reader import ShardReader
from shardsmith.storage import for_each

_REMEDY = "Leave one of them out, or add --allow-duplicates to pack those documents twice."
_SAMPLE_DOCUMENTS = 256
# Two files are compared if they share one of this many first documents.
_KEY_DOCUMENTS = 16
# A document that opens thousands of files must not make every pair of them a comparison.
_FILES_PER_KEY = 8
# How much of a file must be in the other: nearly all of it, or most of it if both have the same name.
_COPIED_SHARE, _EDITED_SHARE = 0.9, 0.5
# What each conversion adds to the name of a shard.
_NAME_ADDITIONS = re.compile(r"^(shards-)+|-\d{10,}-[0-9a-f]{16}|\..*")


@dataclass
class _File:
    """A source file of one input, with the hashes of its first documents."""

    origin: int
    output: DatasetReader
    entry: Input
    shards: list[Shard]
    documents: list[int] = field(default_factory=list)
    pieces: list[int] = field(default_factory=list)
    """The rows into which --max-length cut the documents. `repair` takes each of them for a document."""


def refuse_duplicates(outputs: list[DatasetReader]) -> None:
    if len(outputs) < 2:
        return
    _refuse_copies(outputs)
    files = _look_alikes(outputs)
    recipes = [output.head.recipe for output in outputs]
    for_each(lambda file: _sample(file, recipes), files, [output.folder for output in outputs])
    repeated: Counter[tuple[int, int]] = Counter()
    for first, second in _pairs(files):
        repeated[first.origin, second.origin] += _repeated_documents(first, second)
        # One document that two corpora share is no sign that one corpus repeats the other.
        if repeated[first.origin, second.origin] > 1:
            raise ConfigError(
                f"{first.output.folder} and {second.output.folder} hold the same documents, such as those of "
                f"{first.entry.source} in the first and of {second.entry.source} in the second. {_REMEDY}"
            )


def _refuse_copies(outputs: list[DatasetReader]) -> None:
    seen: dict[str, DatasetReader] = {}
    for output in outputs:
        if (first := seen.setdefault(output.checksum, output)) is output:
            continue
        if first.folder.real_path() == output.folder.real_path():
            raise ConfigError(f"{output.folder} is given twice, which would repeat its documents. {_REMEDY}")
        raise ConfigError(
            f"{first.folder} and {output.folder} hold the same documents, as one is a copy of the other. {_REMEDY}"
        )


def _look_alikes(outputs: list[DatasetReader]) -> list[_File]:
    """Return the files that share a trait with a file of another input. No other file is read."""
    files = []
    for origin, output in enumerate(outputs):
        numbers, shards = output.find_shards(), output.manifest.shards
        for entry in output.manifest.inputs:
            if entry.kept:
                files.append(_File(origin, output, entry, [shards[number] for number in numbers[entry.source]]))
    origins = defaultdict(set)
    for file in files:
        for trait in _traits(file):
            origins[trait].add(file.origin)
    return [file for file in files if any(len(origins[trait]) > 1 for trait in _traits(file))]


def _traits(file: _File) -> Iterator[Hashable]:
    yield from (file.entry.tail, file.entry.tokens, _name(file.entry.source))
    for shard in file.shards[:1]:
        yield from (shard.tokens, _name(shard.path))


def _name(path: str) -> str:
    return _NAME_ADDITIONS.sub("", posixpath.basename(path))


def _sample(file: _File, recipes: list[Recipe]) -> None:
    file.documents = _hash_first(file, recipes, as_pieces=False)
    if file.output.head.recipe.max_length:
        file.pieces = _hash_first(file, recipes, as_pieces=True)


def _hash_first(file: _File, recipes: list[Recipe], as_pieces: bool) -> list[int]:
    hashes: list[int] = []
    for shard in file.shards:
        reader = ShardReader(file.output.input(shard).held(), file.output.head.recipe)
        try:
            with explain_damage(reader.file):
                for batch in read_sources(reader, pa.array([file.entry.source]), as_pieces):
                    hashes += hash_documents(batch.slice(0, _SAMPLE_DOCUMENTS - len(hashes)), recipes).tolist()
                    if len(hashes) == _SAMPLE_DOCUMENTS:
                        return hashes
        except DataError as error:
            raise DataError(f"Cannot pack {reader.file.location}: {error}") from None
    return hashes


def _pairs(files: list[_File]) -> Iterator[tuple[_File, _File]]:
    """Yield each file with the files of earlier inputs that share one of its first documents."""
    holders: dict[int, dict[int, list[int]]] = defaultdict(dict)
    for number, file in enumerate(files):
        earlier = set()
        for key in {*file.documents[:_KEY_DOCUMENTS], *file.pieces[:_KEY_DOCUMENTS]}:
            for origin, numbers in holders[key].items():
                if origin != file.origin:
                    earlier.update(numbers)
            if len(own := holders[key].setdefault(file.origin, [])) < _FILES_PER_KEY:
                own.append(number)
        yield from ((files[other], file) for other in sorted(earlier))


def _repeated_documents(first: _File, second: _File) -> int:
    """Return how many documents show that one of the files repeats the other, or 0 if neither does."""
    is_same_path = first.entry.place == second.entry.place
    needed = _EDITED_SHARE if _name(first.entry.source) == _name(second.entry.source) else _COPIED_SHARE
    for inner, outer in (first, second), (second, first):
        distinct = set(inner.documents)
        shared = distinct & {*outer.documents, *outer.pieces}
        if len(shared) > 1 and len(shared) > needed * len(distinct):
            return len(shared)
        # Files of one document, such as a licence, are often equal by chance. They count only if they have one source.
        is_conversion = inner.output.head.recipe.token_rows is not None and inner.entry.tokens == outer.entry.tokens
        if shared == distinct and (is_same_path or is_conversion):
            return min(inner.entry.kept, outer.entry.kept)
    return 0
