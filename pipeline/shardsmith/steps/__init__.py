"""The steps that check, repair, filter and transform a batch."""

from collections.abc import Iterable
from typing import Protocol

from shardsmith.core.batch import Batch
from shardsmith.core.ledger import Ledger


class Step(Protocol):
    """A function of a batch. It drops and repairs rows only through the ledger, so that no row goes unaccounted.

    A pipeline binds a step's settings with `functools.partial`, and takes them from the recipe.
    """

    def __call__(self, batch: Batch, /, *, ledger: Ledger) -> Batch: ...


def apply_steps(steps: Iterable[Step], batch: Batch, ledger: Ledger) -> Batch:
    for step in steps:
        batch = step(batch, ledger=ledger)
    return batch
