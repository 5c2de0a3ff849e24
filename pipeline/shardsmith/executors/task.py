"""The contract between an executor and the work that it runs."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Generic, Protocol, Self, TypeVar, runtime_checkable

from shardsmith.core.metrics import Metric


class WorkUnit(Protocol):
    """All that an executor knows of a unit: its stored bytes, and what a message should call it."""

    @property
    def size(self) -> int: ...

    @property
    def name(self) -> str: ...


@runtime_checkable
class Rows(Protocol):
    """An item for `Worker.map` that holds numbered rows. After a crash, they are bisected to find the cause."""

    @property
    def span(self) -> range: ...

    def select(self, span: range) -> Self: ...


AnyUnit = TypeVar("AnyUnit", bound=WorkUnit)
Outcome = TypeVar("Outcome")
_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


class Worker:
    """What a task uses to compute and to report progress. This one is serial and silent; executors subclass it."""

    def map(self, function: Callable[[_Item], _Result], items: Iterable[_Item]) -> Iterator[_Result]:
        """Apply a function that needs a core to each item. Calls may overlap, but the results come in order."""
        return map(function, items)

    def advance(self, input_bytes: int, items_made: int) -> None:
        """Add to the progress. This raises once the run has been stopped."""


SERIAL = Worker()


class Task(Generic[AnyUnit, Outcome]):
    """The work to do on each unit. A task is pickled once for each process, and only `process` is required."""

    def process(self, unit: AnyUnit, worker: Worker) -> Outcome:
        """Do the work on one unit. This may be called twice for a unit, and from several threads at once."""
        raise NotImplementedError

    def check_node(self) -> None:
        """Raise if this machine cannot do the work."""

    def limit_threads(self) -> AbstractContextManager[None]:
        """Return a context in which the task's libraries start no threads, since the workers fill the cores."""
        return nullcontext()

    def releases_gil(self, unit: AnyUnit) -> bool:
        """Return whether nearly all work on this unit runs without the GIL, so that threads do as well as processes."""
        return False

    def metrics(self, outcome: Outcome) -> Counter[Metric]:
        """Return what a finished unit adds to a cluster's counters."""
        return Counter()

    def can_reject_rows(self, unit: AnyUnit) -> bool:
        """Return whether `reject_row` works on this unit."""
        return False

    def reject_row(self, unit: AnyUnit, row: int, cause: str) -> AnyUnit:
        """Return the unit with one row marked as poison: that row is proven to crash a process."""
        raise NotImplementedError
