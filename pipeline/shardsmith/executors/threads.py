"""The local executor, which runs a task in threads. It suits work that releases the GIL."""

import itertools
import math
import queue
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from threading import Semaphore
from typing import Any

from shardsmith.core.progress import Progress
from shardsmith.executors.bundles import bundle
from shardsmith.executors.retry import Attempts
from shardsmith.executors.task import AnyUnit, Outcome, Task, Worker


@dataclass
class _SharedWorker(Worker):
    """The worker of all threads. Once there are fewer bundles than cores, spare threads help with those bundles."""

    workers: int
    cores: Semaphore
    spare_threads: ThreadPoolExecutor
    progress: Progress
    bundles_left: int
    stopped: bool = False

    def map(self, function: Callable[[Any], Any], items: Iterable[Any]) -> Iterator[Any]:
        ahead: deque[Future[Any]] = deque()
        for item in items:
            if not ahead and self.bundles_left >= self.workers:
                yield self._compute(function, item)
                continue
            ahead.append(self.spare_threads.submit(self._compute, function, item))
            while len(ahead) > math.ceil(self.workers / max(self.bundles_left, 1)):
                yield ahead.popleft().result()
        while ahead:
            yield ahead.popleft().result()

    def advance(self, input_bytes: int, items_made: int) -> None:
        if self.stopped:
            raise CancelledError
        self.progress.advance(input_bytes, items_made)

    def _compute(self, function: Callable[[Any], Any], item: Any) -> Any:
        with self.cores:
            self.advance(0, 0)
            return function(item)


def run_in_threads(
    task: Task[AnyUnit, Outcome], units: list[AnyUnit], progress: Progress, workers: int, threads: int, isolate: bool
) -> Generator[Outcome]:
    """Keep `threads` units under way, of which at most `workers` compute at a time. The others wait for storage."""
    bundles = bundle(units, threads)
    waiting = iter(bundles)
    finished: queue.SimpleQueue[Future[list[Outcome]]] = queue.SimpleQueue()
    attempts, pool = Attempts(task, isolate, workers), ThreadPoolExecutor(threads)

    def process(some: list[AnyUnit]) -> list[Outcome]:
        return [attempts.process(unit, worker) for unit in some]

    def submit(count: int) -> None:
        for some in itertools.islice(waiting, count):
            pool.submit(process, some).add_done_callback(finished.put)

    with closing(attempts), task.limit_threads(), ThreadPoolExecutor(workers) as spare_threads:
        worker = _SharedWorker(workers, attempts.cores, spare_threads, progress, len(bundles))
        try:
            submit(8 * threads)
            while worker.bundles_left:
                outcomes = finished.get().result()
                worker.bundles_left -= 1
                submit(1)
                yield from outcomes
        finally:
            worker.stopped = True
            pool.shutdown(cancel_futures=True)
