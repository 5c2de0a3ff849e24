"""What is done about a unit that fails, on either executor."""

import threading
import time
from typing import Generic

from shardsmith.errors import StorageError
from shardsmith.execution.flow import Map, Unit
from shardsmith.execution.isolation import Crashing, Isolation
from shardsmith.execution.task import Advance, AnyUnit, Outcome, Task

# The storage client has its own quick retries. These outlast a restart or a spell of throttling.
_PAUSES = (1.0, 4.0)


class Attempts(Generic[AnyUnit, Outcome]):
    """A task that is tried again after storage trouble, and in a process of its own where it may crash."""

    def __init__(self, task: Task[AnyUnit, Outcome], isolate: bool) -> None:
        self.task, self._isolate = task, isolate
        self._lock = threading.Lock()
        self._isolation: Isolation | None = None

    def check_node(self) -> None:
        self.task.check_node()

    def process(self, unit: AnyUnit, advance: Advance, each: Map = map) -> Outcome:
        for pause in _PAUSES:
            try:
                return self._once(unit, advance, each)
            except StorageError as error:
                if isinstance(error, Crashing):
                    raise
            for _ in range(int(pause * 10)):
                time.sleep(0.1)
                advance(0, 0)  # It raises when the run has been stopped.
        return self._once(unit, advance, each)

    def _once(self, unit: AnyUnit, advance: Advance, each: Map) -> Outcome:
        if not self._isolate:
            try:
                return self.task.process(unit, advance, each)
            except MemoryError:
                pass
        with self._lock:
            isolation = self._isolation = self._isolation or Isolation(self.task)
        # A migration's own kind of unit joins old shards with their source, and has no rows to leave out.
        may_reject = getattr(self.task, "rejects_crashers", False) and type(unit) is Unit
        # Through `each`, which limits how many threads compute at once.
        outcome: Outcome = next(each(lambda _: isolation.process(unit, advance, may_reject), iter([None])))
        return outcome

    def close(self) -> None:
        if self._isolation:
            self._isolation.close()
