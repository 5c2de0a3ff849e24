"""Refuse to pack outputs that hold the same documents.

Outputs are compared source file by source file. The manifests suggest which files may be the same: they have the same
name, ending or number of tokens. The first documents of those files then decide. So a copy or a conversion is found
however it was made, and files that only look alike in the manifests are told apart.
"""

import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field

import msgspec
import pyarrow.compute as pc

from shardsmith.core.batch import Batch
from shardsmith.core.errors import ConfigError, DataError
from shardsmith.core.recipe import Recipe
from shardsmith.dataset.damage import explain_damage
from shardsmith.dataset.document_hashes import hash_documents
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
    shard: Shard
    """The shard that holds the file's first document."""
    is_whole_shard: bool = False
    """Whether this stands for all the files in the shard, which a conversion takes for one file."""
    documents: list[int] = field(default_factory=list)
    pieces: list[int] = field(default_factory=list)
    """The rows into which --max-length cut the documents. `repair` takes each of them for a document."""


def refuse_duplicates(outputs: list[DatasetReader], deduplicated: Sequence[set[int]] = ()) -> None:
    """The inputs of each `deduplicated` group may share documents, since a drop list leaves out the copies."""
    if len(outputs) < 2:
        return
    _refuse_copies(outputs, deduplicated)
    files = _look_alikes(outputs)
    recipes = [output.head.recipe for output in outputs]
    by_shard = defaultdict(list)
    for file in files:
        by_shard[file.origin, file.shard.path].append(file)
    for_each(lambda own: _sample(own, recipes), by_shard.values(), [output.folder for output in outputs])
    repeated: Counter[tuple[int, int, bool, bool]] = Counter()
    for first, second in _pairs(files):
        if _are_deduplicated(first.origin, second.origin, deduplicated):
            continue
        kind = first.origin, second.origin, first.is_whole_shard, second.is_whole_shard
        repeated[kind] += _repeated_documents(first, second)
        # One document that two corpora share is no sign that one corpus repeats the other.
        if repeated[kind] > 1:
            raise ConfigError(
                f"{first.output.folder} and {second.output.folder} hold the same documents, such as those of "
                f"{first.entry.source} in the first and of {second.entry.source} in the second. {_REMEDY}"
            )


def _are_deduplicated(first: int, second: int, deduplicated: Sequence[set[int]]) -> bool:
    return any({first, second} <= group for group in deduplicated)


def _refuse_copies(outputs: list[DatasetReader], deduplicated: Sequence[set[int]]) -> None:
    seen: dict[str, int] = {}
    for origin, output in enumerate(outputs):
        earlier = seen.setdefault(output.checksum, origin)
        if earlier == origin or _are_deduplicated(earlier, origin, deduplicated):
            continue
        first = outputs[earlier]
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
        own = [
            _File(origin, output, entry, shards[numbers[entry.source][0]])
            for entry in output.manifest.inputs
            if entry.kept
        ]
        files += own
        for first in {
            file.shard.path: file for file in reversed(own) if file.entry.kept < file.shard.documents
        }.values():
            entry = msgspec.structs.replace(first.entry, kept=first.shard.documents, tokens=first.shard.tokens)
            files.append(_File(origin, output, entry, first.shard, is_whole_shard=True))
    origins = defaultdict(set)
    for file in files:
        for trait in _traits(file):
            origins[trait].add(file.origin)
    return [file for file in files if any(len(origins[trait]) > 1 for trait in _traits(file))]


def _traits(file: _File) -> Iterator[Hashable]:
    yield from (file.entry.tail, file.entry.tokens, _name(file.entry.source))
    if file.entry.kept >= file.shard.documents:
        yield from (file.shard.tokens, _name(file.shard.path))


def _name(path: str) -> str:
    return _NAME_ADDITIONS.sub("", posixpath.basename(path))


def _sample(files: list[_File], recipes: list[Recipe]) -> None:
    """Hash the first documents of files that start in one shard, which is read once."""
    output = files[0].output
    reader = ShardReader(output.input(files[0].shard).held(), output.head.recipe)
    try:
        with explain_damage(reader.file):
            _hash_first(reader.documents(), {_key(file): file.documents for file in files}, recipes)
            if output.head.recipe.max_length:
                _hash_first(reader.pieces(), {_key(file): file.pieces for file in files}, recipes)
    except DataError as error:
        raise DataError(f"Cannot pack {reader.file.location}: {error}") from None


def _key(file: _File) -> str | None:
    return None if file.is_whole_shard else file.entry.source


def _hash_first(batches: Iterator[Batch], samples: dict[str | None, list[int]], recipes: list[Recipe]) -> None:
    """Fill the sample of each source. The key None takes documents of any source."""
    for batch in batches:
        sources = pc.run_end_encode(batch.rows["source"])
        ends = sources.run_ends.to_pylist()
        for source, start, end in [
            (None, 0, len(batch)),
            *zip(sources.values.to_pylist(), [0, *ends], ends, strict=False),
        ]:
            if (sample := samples.get(source)) is not None and (room := _SAMPLE_DOCUMENTS - len(sample)):
                sample += hash_documents(batch.slice(start, min(room, end - start)), recipes).tolist()
        if all(len(sample) == _SAMPLE_DOCUMENTS for sample in samples.values()):
            return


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
