"""What an executor needs of the work that it runs."""

from collections.abc import Callable, Iterator
from functools import cache
from importlib.metadata import version
from typing import ClassVar, Generic, Protocol, TypeVar

from shardsmith._version import __version__
from shardsmith.build.pipeline import Map, Unit
from shardsmith.core.batch import Batch
from shardsmith.sources.layout import Part


class Portion(Protocol):
    """All that an executor knows of a unit."""

    @property
    def part(self) -> Part: ...


AnyUnit = TypeVar("AnyUnit", bound=Portion)
Outcome = TypeVar("Outcome", covariant=True)

Advance = Callable[[int, int], None]
"""Told how many more stored bytes were read, and how many more tokens were made."""


class Task(Generic[AnyUnit, Outcome]):
    """It is pickled once for each Ray actor."""

    rejects_poison_rows: ClassVar[bool] = False
    """Whether a row that crashes the process is to come back in `Unit.crashers`."""

    def check_node(self) -> None:
        """Raise if this machine cannot do the work."""

    def prepared(self, units: list[AnyUnit], each: Map) -> list[AnyUnit]:
        """The same units, with whatever is cheaper to do for all at once. It may publish nothing."""
        return units

    def process(self, unit: AnyUnit, advance: Advance, each: Map = map) -> Outcome:
        """It may be called twice for one unit, and from several threads at once."""
        raise NotImplementedError


@cache
def libraries() -> dict[str, str]:
    return {"shardsmith": __version__} | {name: version(name) for name in ("tokenizers", "tiktoken", "pyarrow")}


def reporting(
    batches: Iterator[tuple[Batch, Batch, float]], unit: Unit, advance: Advance
) -> Iterator[tuple[Batch, Batch, float]]:
    reported = 0
    for rows, batch, share in batches:
        yield rows, batch, share
        position = int(share * unit.part.size)
        advance(position - reported, len(batch.ids))
        reported = position
    advance(unit.part.size - reported, 0)
