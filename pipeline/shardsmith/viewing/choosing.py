"""From the options of `show` to the documents that they mean. The manifest narrows the search where it can."""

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
from shardsmith.dataset.damage import explain_damage
from shardsmith.dataset.reader import DatasetReader, as_input
from shardsmith.dataset.schema import Manifest, first_row_of
from shardsmith.dataset.shard_reader import Query, ShardReader
from shardsmith.storage import for_each
from shardsmith.viewing.escaping import counted

# Remote shards that are searched at a time.
_WAVE = 32


class Chosen(NamedTuple):
    place: int
    """Of the shard in the manifest."""
    shard: ShardReader
    piece: int
    offset: int | None = None
    """Of the token to mark, in the shard."""


def sources_named(names: list[str], known: Collection[str]) -> list[str]:
    """A source goes by its name, by a longer path that ends in it, or by an end of it that no other has."""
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


def wanted_by(config: ShowConfig, sources: list[str]) -> Query:
    if re.search("[\ud800-\udfff]", config.id or ""):
        raise ConfigError(f"--id {config.id!r} is not UTF-8, and every stored id is. Check the spelling.")
    values: Query = {"source": sources, "row": [config.row], "id": [config.id]}
    return {name: value for name, value in values.items() if value and value != [None]}


def choose(output: DatasetReader, config: ShowConfig, sources: list[str]) -> list[Chosen]:
    manifest, count = output.manifest, config.count
    places = _shards_named(manifest, config.shard)
    if config.offset is not None:
        return [_at_offset(output, places, config.offset, config.shard)]
    wanted = wanted_by(config, sources)
    is_random = config.random or not (wanted or config.shard is not None)
    is_packed = manifest.recipe.packing is not None
    if sources and not is_packed:
        places = sorted(_shards_of(manifest, set(sources), config.row).intersection(places))
    if named := set(sources):
        # The search can end when all are found, and an input has each row once.
        kept = [each.kept for each in manifest.inputs if each.source in named]
        count = min(count, sum(kept) if config.row is None else len(kept))
    seeded = random.Random(config.seed) if is_random else None
    if seeded and not (sources and is_packed):
        return _at_random(output, places, count, seeded)
    if seeded:
        seeded.shuffle(places)
    return list(islice(_search(output, places, wanted, count, seeded), count))


def _shards_named(manifest: Manifest, name: str | None) -> list[int]:
    shards = manifest.shards
    if name is None:
        return list(range(len(shards)))
    if re.fullmatch("[0-9]{1,18}", name):
        places = [int(name)] if int(name) < len(shards) else []
    else:
        # A trainer may know it by a full path, by a side file or, as Megatron does, without a suffix.
        stem = posixpath.basename(name).partition(".")[0]
        places = [
            place
            for place, shard in enumerate(shards)
            if name == shard.split or stem == posixpath.basename(shard.path).partition(".")[0]
        ]
    if not places:
        raise ConfigError(
            f"The output has no shard {redact(name)!r}. Give a place from 0 to {len(shards) - 1}, "
            f"or a name from its manifest, such as {posixpath.basename(shards[0].path)}."
        )
    return places


def _shards_of(manifest: Manifest, sources: set[str], row: int | None) -> set[int]:
    """Unless they are packed, shards follow the inputs' order, and each one's name holds its first row."""
    starts = [0, *accumulate(shard.documents for shard in manifest.shards)]
    found: set[int] = set()
    for each, end in zip(manifest.inputs, accumulate(each.kept for each in manifest.inputs), strict=True):
        if each.source in sources and each.kept:
            places = range(bisect_right(starts, end - each.kept) - 1, bisect_right(starts, end - 1))
            if row is not None:
                firsts = [first_row_of(manifest.shards[place].path) for place in places]
                places = places[: bisect_right(firsts, row)][-1:]
            found.update(places)
    return found


def _open(output: DatasetReader, place: int) -> ShardReader:
    return ShardReader(as_input(output.folder, output.manifest.shards[place]), output.manifest.recipe)


def _find(output: DatasetReader, place: int, query: Query) -> tuple[ShardReader, list[int]]:
    """Open a shard, and return it with the first piece of each matching document."""
    shard = _open(output, place)
    with explain_damage(shard.file):
        return shard, shard.find_documents(query).tolist()


def _at_offset(output: DatasetReader, places: list[int], offset: int, name: str | None) -> Chosen:
    manifest = output.manifest
    starts = [0, *accumulate(manifest.shards[place].stored_ids(manifest.recipe) for place in places)]
    if offset >= starts[-1]:
        whose = "the output" if name is None else f"--shard {redact(name)}"
        padded = ", counting padding" if starts[-1] > sum(manifest.shards[place].tokens for place in places) else ""
        raise ConfigError(
            f"--offset {offset} is past the end of {whose}, which has {counted(starts[-1], 'token')}{padded}. "
            f"Give an offset from 0 to {starts[-1] - 1}."
        )
    at = bisect_right(starts, offset) - 1
    shard, offset = _open(output, places[at]), offset - starts[at]
    with explain_damage(shard.file):
        return Chosen(places[at], shard, shard.piece_at(offset), offset)


def _at_random(output: DatasetReader, places: list[int], count: int, seeded: random.Random) -> list[Chosen]:
    """Every document is as likely, whatever the size of its shard."""
    starts = [0, *accumulate(output.manifest.shards[place].documents for place in places)]
    opened = cache(lambda place: _find(output, place, {}))
    chosen = []
    for number in sorted(seeded.sample(range(starts[-1]), min(count, starts[-1]))):
        at = bisect_right(starts, number) - 1
        shard, firsts = opened(places[at])
        with explain_damage(shard.file):
            chosen.append(Chosen(places[at], shard, firsts[number - starts[at]]))
    return chosen


def _search(
    output: DatasetReader, places: list[int], wanted: Query, most: int, seeded: random.Random | None
) -> Iterator[Chosen]:
    # The first shard often has all that is asked for.
    start, step = 0, 1
    while wave := places[start : start + step]:
        found = for_each(lambda place: _find(output, place, wanted), wave, [output.folder])
        for place, (shard, pieces) in zip(wave, found, strict=True):
            for piece in seeded.sample(pieces, min(most, len(pieces))) if seeded else pieces:
                yield Chosen(place, shard, piece)
        start, step = start + step, min(2 * step, _WAVE)
