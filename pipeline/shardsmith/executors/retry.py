"""What is done about a unit that fails, on either executor."""

import threading
import time
from contextlib import suppress
from typing import Generic

from shardsmith.build.pipeline import Map, Unit
from shardsmith.core.errors import ShardsmithError, StorageError
from shardsmith.executors.isolation import Crashing, Isolation
from shardsmith.executors.task import Advance, AnyUnit, Outcome, Task
from shardsmith.storage import Stalled

# The storage client has its own quick retries. These outlast a restart or a spell of throttling.
_PAUSES = (1.0, 4.0)
_PREPARED_UNITS = 64


class _Furthest:
    """Reports a unit's progress only where it goes beyond that of the earlier tries."""

    def __init__(self, advance: Advance) -> None:
        self._advance, self._reported = advance, (0, 0)

    def from_the_start(self) -> Advance:
        size = tokens = 0

        def advance(more_size: int, more_tokens: int) -> None:
            nonlocal size, tokens
            size, tokens, before = size + more_size, tokens + more_tokens, self._reported
            self._reported = max(size, before[0]), max(tokens, before[1])
            self._advance(self._reported[0] - before[0], self._reported[1] - before[1])

        return advance


class Attempts(Generic[AnyUnit, Outcome]):
    """A task that is tried again after storage trouble, and in a process of its own where it may crash."""

    def __init__(self, task: Task[AnyUnit, Outcome], isolate: bool) -> None:
        self.task, self._isolate = task, isolate
        self._lock = threading.Lock()
        self._isolation: Isolation | None = None

    def process_all(self, units: list[AnyUnit], advance: Advance, each: Map) -> list[Outcome]:
        outcomes = []
        for start in range(0, len(units), _PREPARED_UNITS):
            some = units[start : start + _PREPARED_UNITS]
            # Whatever goes wrong here will do so again for one unit, and is dealt with there.
            with suppress(ShardsmithError, MemoryError):
                some = some if self._isolate else self.task.prepared(some, each)
            outcomes += [self.process(unit, advance, each) for unit in some]
        return outcomes

    def process(self, unit: AnyUnit, advance: Advance, each: Map = map) -> Outcome:
        furthest = _Furthest(advance)
        has_stalled = False
        for pause in _PAUSES:
            try:
                return self._once(unit, furthest, each)
            except Crashing:
                raise
            except StorageError as error:
                # Each stall takes its whole time limit, so only the first earns another try.
                if has_stalled and isinstance(error, Stalled):
                    raise
                has_stalled |= isinstance(error, Stalled)
                for _ in range(int(pause * 10)):
                    time.sleep(0.1)
                    advance(0, 0)  # It raises when the run has been stopped.
        return self._once(unit, furthest, each)

    def _once(self, unit: AnyUnit, furthest: _Furthest, each: Map) -> Outcome:
        if not self._isolate:
            try:
                return self.task.process(unit, furthest.from_the_start(), each)
            except MemoryError:
                pass
        with self._lock:
            isolation = self._isolation = self._isolation or Isolation(self.task)
        # A migration's own kind of unit joins old shards with their source, and has no rows to leave out.
        may_reject = self.task.rejects_poison_rows and type(unit) is Unit
        # Through `each`, which limits how many threads compute at once.
        outcome: Outcome = next(
            each(lambda _: isolation.process(unit, furthest.from_the_start, may_reject), iter([None]))
        )
        return outcome

    def close(self) -> None:
        if self._isolation:
            self._isolation.close()
