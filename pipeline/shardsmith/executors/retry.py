"""Try a failed unit again, on either executor."""

import logging
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Generic

from shardsmith.core.errors import StorageError, redact
from shardsmith.executors.isolation import Isolation, KeepsCrashing
from shardsmith.executors.task import AnyUnit, Outcome, Task, Worker
from shardsmith.storage import Stalled

_log = logging.getLogger(__name__)
# The storage client has its own quick retries. These pauses, in seconds, outlast a restart or a spell of throttling.
_PAUSES = (1, 4)


class _RetriedWorker(Worker):
    """Passes on a unit's progress only where it goes beyond that of the earlier tries."""

    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._bytes = self._items = self._reported_bytes = self._reported_items = 0

    def restart(self) -> Worker:
        self._bytes = self._items = 0
        return self

    def map(self, function: Callable[[Any], Any], items: Iterable[Any]) -> Iterator[Any]:
        return self._worker.map(function, items)

    def advance(self, input_bytes: int, items_made: int) -> None:
        self._bytes += input_bytes
        self._items += items_made
        new_bytes, new_items = max(self._bytes - self._reported_bytes, 0), max(self._items - self._reported_items, 0)
        self._reported_bytes += new_bytes
        self._reported_items += new_items
        self._worker.advance(new_bytes, new_items)


class Attempts(Generic[AnyUnit, Outcome]):
    """Runs a task on units. It retries after storage trouble, and uses a child process for work that may crash."""

    def __init__(self, task: Task[AnyUnit, Outcome], isolate: bool, cores: int) -> None:
        self.task, self._isolate = task, isolate
        self.cores = threading.Semaphore(cores)
        """A thread holds this while it computes, or while a child process computes for it."""
        self._isolation = Isolation(task)

    def process(self, unit: AnyUnit, worker: Worker) -> Outcome:
        retried = _RetriedWorker(worker)
        has_stalled = False
        for pause in _PAUSES:
            try:
                return self._try(unit, retried)
            except KeepsCrashing:
                raise
            except StorageError as error:
                # Each stall takes its whole time limit, so only the first earns another try.
                if has_stalled and isinstance(error, Stalled):
                    raise
                has_stalled |= isinstance(error, Stalled)
                _log.warning("Trying %s again in %d s: %s", unit.name, pause, redact(str(error)))
                for _ in range(pause * 10):
                    time.sleep(0.1)
                    worker.advance(0, 0)  # This raises if the run has been stopped.
        return self._try(unit, retried)

    def _try(self, unit: AnyUnit, worker: _RetriedWorker) -> Outcome:
        if not self._isolate:
            try:
                return self.task.process(unit, worker.restart())
            except MemoryError:
                _log.warning("Memory ran out on %s. Trying it again in a process of its own.", unit.name)
        with self.cores:
            worker.advance(0, 0)
            return self._isolation.process(unit, worker.restart)

    def close(self) -> None:
        self._isolation.close()
