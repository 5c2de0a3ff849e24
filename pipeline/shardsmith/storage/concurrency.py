"""Overlap many small requests to remote storage."""

import itertools
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from shardsmith.storage.location import Location

_Item = TypeVar("_Item")
_Answer = TypeVar("_Answer")

_REMOTE_REQUESTS = 32
# Even the start of such a file takes as long as a request, and other threads can run meanwhile.
_SLOW_CODECS = (".bz2", ".tbz2", ".xz", ".txz")


def for_each(request: Callable[[_Item], _Answer], items: Iterable[_Item], places: Iterable[Location]) -> list[_Answer]:
    """Call `request` on each item and return the answers in order. Calls overlap if any of the places is slow."""
    if all(place.is_local and not place.path.endswith(_SLOW_CODECS) for place in places):
        return list(map(request, items))
    answers: list[_Answer] = []
    waiting = iter(items)
    with ThreadPoolExecutor(_REMOTE_REQUESTS) as pool:
        # A future takes more than a kilobyte, so only a few thousand exist at a time.
        while some := list(itertools.islice(waiting, 256 * _REMOTE_REQUESTS)):
            answers += pool.map(request, some)
    return answers
