"""Find the documents that the options of `show` ask for. The manifest narrows the search where it can."""

import posixpath
import random
import re
from bisect import bisect_right
from collections.abc import Collection, Iterator
from functools import cache
from itertools import accumulate, islice
from typing import NamedTuple

from shardsmith.config.commands import ShowConfig
from shardsmith.core.errors import ConfigError, did_you_mean, redact, some_of
from shardsmith.core.inherited import inherits
from shardsmith.dataset.damage import check_reads, explain_damage
from shardsmith.dataset.reader import DatasetReader, as_input
from shardsmith.dataset.schema import Manifest, first_row_of
from shardsmith.dataset.shard_reader import Query, ShardReader
from shardsmith.storage import for_each
from shardsmith.viewing.escaping import counted

# The most remote shards that are searched at a time.
_CONCURRENT_SHARDS = 32


class Chosen(NamedTuple):
    """A document to show, known by one of its pieces."""

    number: int
    """The shard's number in the manifest."""
    shard: ShardReader
    piece: int
    offset: int | None = None
    """The offset in the shard of the token to mark."""


def resolve_sources(names: list[str], known: Collection[str]) -> list[str]:
    """Accept a source's name, a longer path that ends in that name, or an end of the name that no other has."""
    found = []
    for name in names:
        if name in known:
            found.append(name)
        elif longer := [source for source in known if name.endswith(f"/{source}")]:
            found.append(max(longer, key=len))
        elif len(ending := [source for source in known if source.endswith(f"/{name}")]) == 1:
            found += ending
        elif ending:
            raise ConfigError(f"--source {name!r} could be {some_of(map(repr, ending), 5)}. Give one of these names.")
        else:
            hint = did_you_mean(name, known) or f" Its sources are {some_of(map(repr, known), 5)}."
            raise ConfigError(f"The output has no source {redact(name)!r}.{hint}")
    return list(dict.fromkeys(found))


def build_query(config: ShowConfig, sources: list[str]) -> Query:
    if re.search("[\ud800-\udfff]", config.id or ""):
        raise ConfigError(f"--id {config.id!r} is not UTF-8, and every stored id is. Check the spelling.")
    values: Query = {"source": sources, "row": [config.row], "id": [config.id]}
    return {name: value for name, value in values.items() if value and value != [None]}


def choose(output: DatasetReader, config: ShowConfig, sources: list[str]) -> list[Chosen]:
    manifest, count = output.manifest, config.most_shown
    if config.global_batch and config.count is None and (config.id is not None or config.row is not None):
        # A mixture may repeat the document, and each copy has steps of its own.
        count = manifest.counts.kept
    numbers = _shards_named(manifest, config.shard)
    if config.offset is not None:
        return [_at_offset(output, numbers, config.offset, config.shard)]
    query = build_query(config, sources)
    is_random = config.random or not (query or config.shard is not None)
    is_packed = manifest.recipe.packing is not None
    # The manifest does not list the sources that rows have inherited, so it cannot narrow the search for those.
    is_listed = not inherits(manifest.recipe.metadata)
    if sources and is_listed and not is_packed:
        numbers = sorted(_shards_of(output, set(sources), config.row).intersection(numbers))
    holds_others = bool(sources)
    if is_listed and (named := set(sources)):
        # The search can end when all are found, and an input has each row once. A mixture may repeat it.
        kept = [each.kept for each in manifest.inputs if each.source in named]
        if not manifest.recipe.mixture:
            count = min(count, sum(kept) if config.row is None else len(kept))
        holds_others = is_packed or sum(manifest.shards[number].documents for number in numbers) != sum(kept)
    rng = random.Random(config.seed) if is_random else None
    if rng and not holds_others:
        return _at_random(output, numbers, count, rng)
    if rng:
        rng.shuffle(numbers)
    return list(islice(_search(output, numbers, query, count, rng), count))


def _shards_named(manifest: Manifest, name: str | None) -> list[int]:
    shards = manifest.shards
    if name is None:
        return list(range(len(shards)))
    if re.fullmatch("[0-9]{1,18}", name):
        numbers = [int(name)] if int(name) < len(shards) else []
    else:
        # A trainer may know a shard by a full path, by a side file or, as Megatron does, without a suffix.
        stem = posixpath.basename(name).partition(".")[0]
        numbers = [
            number
            for number, shard in enumerate(shards)
            if name == shard.split or stem == posixpath.basename(shard.path).partition(".")[0]
        ]
    if not numbers:
        raise ConfigError(
            f"The output has no shard {redact(name)!r}. Give a place from 0 to {len(shards) - 1}, "
            f"or a name from its manifest, such as {posixpath.basename(shards[0].path)}."
        )
    return numbers


def _shards_of(output: DatasetReader, sources: set[str], row: int | None) -> set[int]:
    """Narrow the search in an output that is not packed. The name of a shard holds its first row."""
    found: set[int] = set()
    for numbers in output.find_shards(sources).values():
        if row is not None:
            at = bisect_right([first_row_of(output.manifest.shards[number].path) for number in numbers[1:]], row)
            numbers = numbers[at : at + 1]
        found.update(numbers)
    return found


def _open(output: DatasetReader, number: int) -> ShardReader:
    return ShardReader(check_reads(as_input(output.folder, output.manifest.shards[number])), output.manifest.recipe)


def _find(output: DatasetReader, number: int, query: Query) -> tuple[ShardReader, list[int]]:
    """Open a shard, and return it with the first piece of each matching document."""
    shard = _open(output, number)
    with explain_damage(shard.file):
        return shard, shard.find_documents(query).tolist()


def _at_offset(output: DatasetReader, numbers: list[int], offset: int, name: str | None) -> Chosen:
    manifest = output.manifest
    starts = [0, *accumulate(manifest.shards[number].stored_ids(manifest.recipe) for number in numbers)]
    if offset >= starts[-1]:
        whose = "the output" if name is None else f"--shard {redact(name)}"
        padded = ", counting padding" if starts[-1] > sum(manifest.shards[number].tokens for number in numbers) else ""
        raise ConfigError(
            f"--offset {offset} is past the end of {whose}, which has {counted(starts[-1], 'token')}{padded}. "
            f"Give an offset from 0 to {starts[-1] - 1}."
        )
    at = bisect_right(starts, offset) - 1
    shard, offset = _open(output, numbers[at]), offset - starts[at]
    with explain_damage(shard.file):
        return Chosen(numbers[at], shard, shard.piece_at(offset), offset)


def _at_random(output: DatasetReader, numbers: list[int], count: int, rng: random.Random) -> list[Chosen]:
    """Draw documents with equal chances, whatever the sizes of their shards."""
    starts = [0, *accumulate(output.manifest.shards[number].documents for number in numbers)]
    opened = cache(lambda number: _find(output, number, {}))
    chosen = []
    for drawn in sorted(rng.sample(range(starts[-1]), min(count, starts[-1]))):
        at = bisect_right(starts, drawn) - 1
        shard, firsts = opened(numbers[at])
        with explain_damage(shard.file):
            chosen.append(Chosen(numbers[at], shard, firsts[drawn - starts[at]]))
    return chosen


def _search(
    output: DatasetReader, numbers: list[int], query: Query, most: int, rng: random.Random | None
) -> Iterator[Chosen]:
    # The first shard often has all that is asked for.
    start, step = 0, 1
    while group := numbers[start : start + step]:
        found = for_each(lambda number: _find(output, number, query), group, [output.folder])
        for number, (shard, pieces) in zip(group, found, strict=True):
            for piece in rng.sample(pieces, min(most, len(pieces))) if rng else pieces:
                yield Chosen(number, shard, piece)
        start, step = start + step, min(2 * step, _CONCURRENT_SHARDS)
