"""What is done to a local disk without fsspec, whose calls cost more than a small file does."""

import fcntl
import io
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import TypeVar

_Made = TypeVar("_Made")


@contextmanager
def opened_at(path: str, start: int) -> Iterator[io.BufferedReader]:
    with open(path, "rb") as file:
        file.seek(start)
        yield file


def in_folder(folder: str, make: Callable[[], _Made]) -> _Made:
    """The folder is nearly always there, so it is made only when that shows."""
    try:
        return make()
    except FileNotFoundError:
        os.makedirs(folder, exist_ok=True)
        return make()


def real_paths(paths: Iterable[str]) -> dict[str, str]:
    """Each folder is followed once."""
    follow = cache(lambda folder: os.path.realpath(folder).rstrip("/"))
    parts = ((path, *os.path.split(path)) for path in paths)
    return {
        path: os.path.realpath(path) if os.path.islink(path) else f"{follow(folder)}/{name}"
        for path, folder, name in parts
    }


def lock(folder: str) -> int | None:
    """A descriptor that holds the folder until it is closed or its process dies; or None if another holds it."""
    descriptor = in_folder(folder, lambda: os.open(folder, os.O_RDONLY))
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(descriptor)
        return None
    except OSError:
        pass  # Some network file systems have no locks.
    return descriptor
