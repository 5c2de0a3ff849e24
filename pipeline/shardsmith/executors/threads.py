"""The local executor: the same worker in threads. Encoding, Arrow and NumPy all release the GIL."""

import itertools
import queue
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from typing import Any

from shardsmith.executors.bundles import bundle
from shardsmith.executors.retry import Attempts
from shardsmith.executors.task import Advance, AnyUnit, Outcome
from shardsmith.tokenizer.kernels.library import one_thread


def run_in_threads(
    workers: int, io_concurrency: int, task: Attempts[AnyUnit, Outcome], units: list[AnyUnit], advance: Advance
) -> Generator[Outcome]:
    """Each worker has `io_concurrency` units under way, and computes on one of them at a time."""
    stopped = threading.Event()
    bundles = bundle(units, workers * io_concurrency)
    unfinished = len(bundles)
    finished: queue.SimpleQueue[Future[list[Outcome]]] = queue.SimpleQueue()
    cores = threading.Semaphore(workers)

    def advance_or_stop(size: int, tokens: int) -> None:
        if stopped.is_set():
            raise CancelledError
        advance(size, tokens)

    def compute(function: Callable[[Any], Any], batch: Any) -> Any:
        with cores:
            advance_or_stop(0, 0)
            return function(batch)

    def each(function: Callable[[Any], Any], batches: Iterator[Any]) -> Iterator[Any]:
        """Once there are fewer units than workers, the spare ones take batches of the units that are left."""
        ahead: deque[Future[Any]] = deque()
        for batch in batches:
            if not ahead and unfinished >= workers:
                yield compute(function, batch)
                continue
            ahead.append(spare.submit(compute, function, batch))
            while len(ahead) > -(-workers // max(unfinished, 1)):
                yield ahead.popleft().result()
        while ahead:
            yield ahead.popleft().result()

    def submit(count: int) -> None:
        for some in itertools.islice(waiting, count):
            pool.submit(task.process_all, some, advance_or_stop, each).add_done_callback(finished.put)

    waiting = iter(bundles)
    with one_thread, ThreadPoolExecutor(workers) as spare, ThreadPoolExecutor(workers * io_concurrency) as pool:
        try:
            submit(8 * workers * io_concurrency)
            while unfinished:
                outcomes = finished.get().result()
                unfinished -= 1
                submit(1)
                yield from outcomes
        finally:
            stopped.set()
            pool.shutdown(cancel_futures=True)
