"""Gather a stream of small items into groups that are worth handling at once."""

from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

_Item = TypeVar("_Item")


def group_by_size(items: Iterable[_Item], size_of: Callable[[_Item], int], enough: int) -> Iterator[list[_Item]]:
    """Yield the items in order. A group ends as soon as the sizes of its items add up to `enough`.

    A group is valid only until the next one is asked for.
    """
    group: list[_Item] = []
    size = 0
    for item in items:
        group.append(item)
        size += size_of(item)
        if size >= enough:
            yield group
            # The caller's variable would otherwise hold these items while the next group fills.
            group.clear()
            size = 0
    if group:
        yield group
