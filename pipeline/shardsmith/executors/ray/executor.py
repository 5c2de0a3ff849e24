"""The Ray executor: hand bundles of units to the caller's session or to one of our own."""

import os
import socket
import sys
from collections.abc import Generator
from contextlib import ExitStack, closing
from urllib.parse import urlsplit

from shardsmith.core.errors import ConfigError, InternalError, ShardsmithError, StorageError
from shardsmith.core.progress import Progress
from shardsmith.executors.bundles import bundle
from shardsmith.executors.child import Child, Died
from shardsmith.executors.ray.actor import Done, Work, deserialize, serialize, serialize_task
from shardsmith.executors.ray.actor_pool import map_on_actors
from shardsmith.executors.ray.session import refuse_unchecked_release
from shardsmith.executors.task import AnyUnit, Outcome, Task

_CONNECT_SECONDS = 10
# More threads than this would often wait for the GIL.
_MOST_ACTOR_CORES = 4


def is_attached() -> bool:
    """Return whether the caller has a Ray session."""
    return "ray" in sys.modules and bool(sys.modules["ray"].is_initialized())


class RayExecutor(ExitStack):
    """Runs tasks in the caller's Ray session, or else through a driver process that ends when this is closed."""

    def __init__(self, address: str | None, workers: int | None, cores: int, io_concurrency: int) -> None:
        super().__init__()
        address = address or (None if is_attached() else os.environ.get("RAY_ADDRESS"))
        # To Ray, "local" means a new instance, and that must be a safe one.
        self.address = address if address not in ("", "local") else None
        self._workers, self._io_concurrency = workers, io_concurrency
        self._cpus = workers or cores
        self._driver: Child | None = None

    @property
    def is_private(self) -> bool:
        """Whether there is no cluster to use, so that a run would start a private instance."""
        return not (self.address or is_attached())

    def check(self) -> None:
        """Refuse a Ray that may not be started, or an address that Ray itself would retry for many minutes."""
        if self.is_private:
            refuse_unchecked_release()
        if not (address := self.address) or address == "auto":
            return
        try:
            parts = urlsplit(f"//{address}")
            if any(sign in address for sign in "/@?") or not parts.hostname or not parts.port:
                raise ValueError(address)
            socket.create_connection((parts.hostname, parts.port), _CONNECT_SECONDS).close()
        except ValueError:
            raise ConfigError(
                "The Ray address must be HOST:PORT or auto, and shardsmith must run on a node of that cluster. "
                "Ray Data does not work through ray:// or http://; from outside, use `ray job submit`."
            ) from None
        except OSError as error:
            raise StorageError(
                f"No Ray cluster answers at {address} ({error.strerror or error}). Check the address, then run again."
            ) from None

    def start(self) -> None:
        """Let Ray start in the background. `run` does so too, if need be."""
        if self._driver or (is_attached() and not self.address):
            return
        if self.is_private:
            refuse_unchecked_release()
        self._driver = self.enter_context(closing(Child("shardsmith.executors.ray.driver")))
        self.callback(setattr, self, "_driver", None)
        self._driver.send((self.address, self._cpus))

    def run(
        self, task: Task[AnyUnit, Outcome], units: list[AnyUnit], shared: dict[str, str], progress: Progress, last: bool
    ) -> Generator[Outcome]:
        self.start()
        bundles = list(map(serialize, bundle(units, self._cpus * self._io_concurrency)))
        actor_cores = self._choose_actor_cores(task, units)
        work = Work(serialize_task(task), bundles, self._workers, actor_cores, self._io_concurrency, shared)
        with closing(_map_in_driver(self._driver, work, last) if self._driver else map_on_actors(work)) as finished:
            for done in finished:
                progress.advance(done.input_bytes, done.items_made)
                yield from deserialize(done.outcomes)

    def _choose_actor_cores(self, task: Task[AnyUnit, Outcome], units: list[AnyUnit]) -> int:
        """Let cores share an actor, which then starts once for them all. A user's cluster may lack the room."""
        if self._workers or not self.is_private or not all(map(task.releases_gil, units)):
            return 1
        return max(cores for cores in range(1, _MOST_ACTOR_CORES + 1) if self._cpus % cores == 0)


def _map_in_driver(driver: Child, work: Work, last: bool) -> Generator[Done]:
    driver.send((work, last))
    work.bundles.clear()
    try:
        for done in iter(driver.receive, None):
            if isinstance(done, ShardsmithError | InternalError):
                raise done
            yield done
    except Died as died:
        raise StorageError(f"Ray stopped early ({died.last_words}). Run again; finished work is kept.") from None
