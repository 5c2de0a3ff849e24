"""Units of work, their size, and the grouping of small files into one unit."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace

from shardsmith.config.options import USUAL_SHARD_BYTES
from shardsmith.sources.discovery import InputFile
from shardsmith.sources.layout import Part
from shardsmith.sources.reading import Layout
from shardsmith.steps.conventions import Conventions

# Up to this many stored bytes of input, a run makes about 100 shards or fewer at the usual size.
_SMALL_JOB_BYTES = 1 << 30
_MOST_FILES = 1 << 14
_SLOW_TO_DECOMPRESS = (".xz", ".bz2", ".txz", ".tbz2", ".tar.gz", ".tgz")
_USUAL_RATIO = 4


@dataclass(frozen=True, slots=True)
class Unit:
    """A unit of work: one part of one file, or a group of small files. Its bounds never depend on the workers."""

    file: InputFile
    layout: Layout
    part: Part
    index: int
    of: int
    """The number of parts in the file."""
    conventions: Conventions | None = field(default=None, kw_only=True)
    """The padding and truncation inferred from another tool's shard. Our own shards record theirs."""
    followers: tuple["Unit", ...] = field(default=(), kw_only=True)
    """The further files of a group, each as a unit of its own."""
    poison_rows: tuple[tuple[int, str], ...] = field(default=(), kw_only=True)
    """The rows that are proven to crash a process, by their place in the unit, each with a sentence that says so."""

    @property
    def size(self) -> int:
        return self.part.size + sum(follower.part.size for follower in self.followers)

    @property
    def name(self) -> str:
        return (
            f"{self.file.source} and the {len(self.followers):,} files after it" if self.followers else self.file.source
        )

    @property
    def members(self) -> list["Unit"]:
        return [replace(self, followers=(), poison_rows=()), *self.followers]

    def may_join(self, other: "Unit") -> bool:
        """Return whether this file and the next may share a shard."""
        alike = (self.layout.columns.needs_template, self.file.is_chat) == (
            other.layout.columns.needs_template,
            other.file.is_chat,
        )
        return alike and self.of == other.of == 1 and type(self) is type(other)

    @property
    def weight(self) -> int:
        """About how many bytes of text the file adds to a group."""
        if self.part.text_bytes:
            return self.part.text_bytes
        # One thread decompresses a unit, so a group of such files would leave the other cores waiting.
        return self.part.size * (_USUAL_RATIO if self.file.source.endswith(_SLOW_TO_DECOMPRESS) else 1)


def default_shard_bytes(input_bytes: int) -> int:
    """Let the size and the number of the shards both grow with the square root of the input.

    Trainers want few shards, and a cluster wants many units. The size is a power of two.
    """
    growth = math.sqrt(max(input_bytes / _SMALL_JOB_BYTES, 1))
    return USUAL_SHARD_BYTES << math.ceil(math.log2(growth))


def as_group(members: Sequence[Unit]) -> Unit:
    return replace(members[0], followers=tuple(members[1:]))


def group_neighbours(units: Iterable[tuple[int, Unit]], shard_bytes: int) -> Iterator[Unit]:
    """Join small files that are neighbours in input order. Each unit comes with its file's place in that order.

    A group is filled until the next file does not fit. A resumed run therefore makes the same groups as an
    uninterrupted one.
    """
    group: list[Unit] = []
    weight = last = 0
    for place, unit in units:
        fits = weight + unit.weight <= shard_bytes and len(group) < _MOST_FILES
        if group and not (fits and place == last + 1 and group[-1].may_join(unit)):
            yield as_group(group)
            group, weight = [], 0
        group.append(unit)
        weight, last = weight + unit.weight, place
    if group:
        yield as_group(group)
