"""A lease keeps other runs out of a remote output during the few steps in which they could harm each other.

Object stores have no locks, only a write that fails if its key exists. So a lease is a numbered file that its holder
keeps rewriting. A file that has not changed for a while belongs to a dead run, and the next number replaces it.
No clock is compared with another machine's.
"""

import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from shardsmith.core.errors import ConfigError, ShardsmithError, StorageError
from shardsmith.storage import Location, NoConditionalWrites

FOLDER = ".shardsmith-turn"
DEAD_SECONDS = 15.0
_PATIENCE_SECONDS = 600.0


@contextmanager
def hold_lease(output: Location, single_writer: bool = False) -> Iterator[Callable[[], None]]:
    """Hold the lease. Yield a check to call before each change, which raises if the lease may have expired."""
    # A local folder is locked for the whole run, and a single writer has no other run to keep out.
    if output.is_local or single_writer:
        yield lambda: None
        return
    try:
        mine, dead = _acquire(output / FOLDER)
    except NoConditionalWrites as refusal:
        raise ConfigError(
            f"The store of {output} has no conditional writes (it answered: {refusal}), which keep two jobs from "
            "damaging one output. If only one job at a time writes to it, add --single-writer."
        ) from None
    ended, renewed = threading.Event(), time.monotonic()

    def is_held() -> bool:
        return time.monotonic() - renewed < DEAD_SECONDS / 2

    def renew() -> None:
        nonlocal renewed
        while not ended.wait(DEAD_SECONDS / 10) and is_held():
            with suppress(ShardsmithError):
                started = time.monotonic()
                mine.write(uuid.uuid4().bytes)
                renewed = started if is_held() else renewed

    def check() -> None:
        if not is_held():
            raise StorageError(f"This run stalled while it was changing {output}. Run again; finished work is kept.")

    thread = threading.Thread(target=renew, daemon=True)
    thread.start()
    try:
        yield check
    finally:
        ended.set()
        thread.join()
        if is_held():
            # Our own file goes last, so that a waiting run never finds only the files of dead runs.
            for file in *dead, mine:
                with suppress(ShardsmithError):
                    file.remove()


def _acquire(folder: Location) -> tuple[Location, list[Location]]:
    """Wait for the lease. Return our own file, and the files that dead runs have left."""
    started = unchanged_since = time.monotonic()
    seen = None
    while (now := time.monotonic()) - started < _PATIENCE_SECONDS:
        if (files := folder.files()) != seen:
            seen, unchanged_since = files, now
        if not files or now - unchanged_since > DEAD_SECONDS:
            numbers = [int(name) for path in files if (name := path.rpartition("/")[2]).isdecimal()]
            mine = folder / str(max(numbers, default=0) + 1)
            if mine.create(uuid.uuid4().bytes):
                # A run that saw an emptier folder may have taken a lower number meanwhile.
                if {path: stat for path, stat in folder.files().items() if path != mine.path}.items() <= files.items():
                    return mine, [folder.at(path) for path in files]
                mine.remove()
        time.sleep(DEAD_SECONDS / 100 * (1 + uuid.uuid4().int % 100 / 50))
    raise StorageError(f"Another run has been committing to {folder} for too long. Run again when it has ended.")
