"""`pack --exclude`: turn drop lists and files of document ids into the documents that each input leaves out.

A document is known by its first sequence, so leaving it out takes all of its pieces.
"""

import graphlib
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardsmith.core.batch import Batch, Flags, Offsets
from shardsmith.core.digests import Checksum
from shardsmith.core.errors import ConfigError, some_of
from shardsmith.dataset.drop_list import DropList, ListedOutput, content_digest, find_file, first_sequences, is_parquet
from shardsmith.dataset.reader import DatasetReader
from shardsmith.formats.base import File
from shardsmith.packing.takedowns import find_takedowns
from shardsmith.storage import Location

_MAKE_AGAIN = "Make the list again from the outputs that you pack."
_IDS_IN_A_NOTE = 20


@dataclass
class Exclusions:
    """The documents that `--exclude` names in the inputs of `pack`."""

    sequences: list[Offsets]
    """For each input, the first sequence of each document that is left out, in ascending order."""
    missing_ids: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    deduplicated: list[set[int]] = field(default_factory=list)
    """The groups of inputs whose copies of one another's documents are left out."""

    @property
    def digest(self) -> str | None:
        """Identify the documents for the recipe, however they were named. It is None if there are none."""
        if not any(map(len, self.sequences)):
            return None
        state = Checksum()
        for sequences in self.sequences:
            state.add(np.append(len(sequences), sequences).astype("<i8"))
        return str(state).partition(":")[2][:16]

    def by_shard(self, origin: int, output: DatasetReader) -> list[Offsets]:
        """For each shard of an input, return the sequences that are left out, counted from the shard's start."""
        firsts, sequences = first_sequences(output.manifest), self.sequences[origin]
        parts = np.split(sequences, sequences.searchsorted(firsts[1:-1]))
        return [part - first for part, first in zip(parts, firsts[:-1], strict=False)]


def keep(documents: Batch, excluded: Offsets) -> Flags:
    """Flag the documents of a shard that stay. `excluded` is that shard's item of `Exclusions.by_shard`."""
    sequences = documents.rows["sequence"].to_numpy()
    stays: Flags = excluded.searchsorted(sequences) == excluded.searchsorted(sequences, "right")
    return stays


def find_exclusions(paths: Sequence[str], options: Mapping[str, Any], outputs: Sequence[DatasetReader]) -> Exclusions:
    """Read the files of `--exclude`, and refuse a drop list that was made for other data."""
    found = Exclusions([np.empty(0, np.int64) for _ in outputs])
    drop_lists = []
    for file in [_open(Location.of(path, options)) for path in paths]:
        if is_parquet(file):
            drop_lists.append(DropList(file))
            continue
        takedown = find_takedowns(file, outputs)
        found.sequences = list(map(np.union1d, found.sequences, takedown.sequences))
        found.missing_ids = list(dict.fromkeys(found.missing_ids + takedown.missing_ids))
        found.notes += takedown.notes
    if drop_lists:
        _add_drop_lists(found, drop_lists, outputs)
    if missing := found.missing_ids:
        more = " The result's `missing_ids` has them all." if len(missing) > _IDS_IN_A_NOTE else ""
        names = some_of(map(repr, missing), _IDS_IN_A_NOTE)
        found.notes.append(f"{len(missing):,} id(s) to exclude were not found in any input: {names}.{more}")
    return found


def _open(location: Location) -> File:
    if (file := find_file(location)) is None:
        raise ConfigError(
            f"There is no drop list or file of ids at {location}. Check the path. "
            "To leave out documents by their ids, write the ids in a text file, one on each line."
        )
    return file


def _add_drop_lists(found: Exclusions, drop_lists: list[DropList], outputs: Sequence[DatasetReader]) -> None:
    inputs = [ListedOutput(at, str(each.folder), content_digest(each.manifest)) for at, each in enumerate(outputs)]
    pairings = [_pair(drops, inputs) for drops in drop_lists]
    covered = {origin for pairing in pairings for origin in pairing}
    keepers: dict[int, set[int]] = defaultdict(set)
    for drops, pairing in zip(drop_lists, pairings, strict=True):
        _refuse_other_data(drops, pairing, inputs, covered)
        sequences, copies = _read_entries(drops)
        lost: Counter[str] = Counter()
        for origin, listed in pairing.items():
            own = np.concatenate([np.empty(0, np.int64), *sequences[listed.index]])
            if len(own) and not 0 <= own.min() <= own.max() < first_sequences(outputs[origin].manifest)[-1]:
                raise ConfigError(f"{drops.file.location} names a sequence that {listed.path} lacks. {_MAKE_AGAIN}")
            found.sequences[origin] = np.union1d(found.sequences[origin], own)
            for kept in drops.outputs:
                if kept.index != listed.index and (count := copies[listed.index, kept.index]):
                    holders = {other for other, role in pairing.items() if role.index == kept.index}
                    keepers[origin] |= holders
                    lost[kept.path] += 0 if holders else count
        if copies:
            found.deduplicated.append(set(pairing))
        found.notes += _describe_gaps(drops, [each.path for each in inputs if each.index not in pairing], +lost)
    if len(drop_lists) > 1:
        _refuse_opposite_orders(keepers, inputs)


def _pair(drops: DropList, inputs: list[ListedOutput]) -> dict[int, ListedOutput]:
    """Map each input of `pack` to the output of the list that has the same data, if there is one.

    The list may cover several copies of one output. An input then stands for the copy at its own path, or else for
    the first copy that is still free, so that the entries of one copy never apply to the copy that is kept.
    """
    _refuse_joined(drops)
    pairing: dict[int, ListedOutput] = {}
    for by_path in True, False:
        for given in inputs:
            taken = {each.index for each in pairing.values()}
            copies = [each for each in drops.outputs if each.digest == given.digest]
            free = [each for each in copies if each.index not in taken]
            choices = [each for each in free if each.path == given.path] if by_path else free or copies
            if choices and given.index not in pairing:
                pairing[given.index] = choices[0]
    return pairing


def _refuse_joined(drops: DropList) -> None:
    """Refuse a list in which an `output_index` has two meanings, or an output has two of them."""
    added = [each for each in drops.outputs if not (drops.header and each in drops.header.outputs)]
    for one in added:
        for other in drops.outputs:
            is_same_output = (one.path, one.digest) == (other.path, other.digest)
            if (one.digest != other.digest) if one.index == other.index else is_same_output:
                raise ConfigError(
                    f"{drops.file.location} joins drop lists that were made from different inputs. "
                    "Give each of those lists to --exclude instead."
                )


def _refuse_other_data(
    drops: DropList, pairing: dict[int, ListedOutput], inputs: list[ListedOutput], covered: set[int]
) -> None:
    """Refuse a list if an input may be a changed version of an output that the list was made for.

    An input that another of the lists was made for is known to be an output of its own, unless the paths are equal.
    """
    digests = {each.digest for each in inputs}
    absent = [each.path for each in drops.outputs if each.digest not in digests]
    unlisted = [each for each in inputs if each.index not in pairing]
    if changed := [each.path for each in unlisted if each.path in absent]:
        raise ConfigError(
            f"The drop list {drops.file.location} was made for other data: the documents of {changed[0]} have "
            f"changed since. {_MAKE_AGAIN}"
        )
    doubtful = [each.path for each in unlisted if each.index not in covered or not pairing]
    if absent and doubtful:
        raise ConfigError(
            f"The drop list {drops.file.location} was made for other data: it covers {some_of(absent, 3)}, "
            f"whose documents are not those of {some_of(doubtful, 3)}. {_MAKE_AGAIN}"
        )


def _read_entries(drops: DropList) -> tuple[dict[int, list[Offsets]], Counter[tuple[int, int]]]:
    """Return the sequences by their output's index, and how many of one output's entries are copies of another's."""
    sequences: dict[int, list[Offsets]] = defaultdict(list)
    copies: Counter[tuple[int, int]] = Counter()
    for entries in drops.read(["output_index", "sequence", "match_output_index"]):
        indices = entries["output_index"]
        for index in pc.unique(indices).to_pylist():
            sequences[index].append(entries["sequence"].filter(pc.equal(indices, index)).to_numpy())
        pairs = pa.table(entries).drop_null().group_by(["output_index", "match_output_index"], use_threads=False)
        for pair in pairs.aggregate([([], "count_all")]).to_pylist():
            copies[pair["output_index"], pair["match_output_index"]] += pair["count_all"]
    return sequences, copies


def _describe_gaps(drops: DropList, unlisted: list[str], lost: Counter[str]) -> list[str]:
    notes = [
        f"{count:,} document(s) were left out as copies of documents in {path}, which is not in this pack. "
        f"To keep one copy of each here, run `shardsmith dedup` without {path}."
        for path, count in lost.items()
    ]
    if unlisted:
        notes.append(f"The drop list {drops.file.location} does not cover {some_of(unlisted, 3)}.")
    return notes


def _refuse_opposite_orders(keepers: dict[int, set[int]], inputs: list[ListedOutput]) -> None:
    """`keepers` has, for each input, the other inputs that hold the kept copies of its documents."""
    try:
        graphlib.TopologicalSorter(keepers).prepare()
    except graphlib.CycleError as error:
        paths = some_of(inputs[origin].path for origin in sorted(set(error.args[1])))
        raise ConfigError(
            f"The drop lists disagree on which of {paths} keeps a document that they share, so every copy of it "
            "could be left out. Run `shardsmith dedup` once on all inputs, and exclude that list."
        ) from None
