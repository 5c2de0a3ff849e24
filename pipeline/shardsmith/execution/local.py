"""The local executor: the same worker in threads. Encoding, Arrow and NumPy all release the GIL."""

import threading
from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor, as_completed
from typing import Any

from shardsmith.execution.flow import Unit
from shardsmith.execution.task import Advance, Outcome, Task
from shardsmith.tokenizer.tokenizers_backend import threads_per_call


def run_in_threads(workers: int, task: Task[Outcome], units: list[Unit], advance: Advance) -> Generator[Outcome]:
    stopped = threading.Event()
    unfinished = len(units)

    def advance_or_stop(size: int, tokens: int) -> None:
        if stopped.is_set():
            raise CancelledError
        advance(size, tokens)

    def each(function: Callable[[Any], Any], batches: Iterator[Any]) -> Iterator[Any]:
        """Once there are fewer units than workers, the spare ones take batches of the units that are left."""
        ahead: deque[Future[Any]] = deque()
        for batch in batches:
            if not ahead and unfinished >= workers:
                yield function(batch)
                continue
            ahead.append(spare.submit(function, batch))
            while len(ahead) > -(-workers // max(unfinished, 1)):
                yield ahead.popleft().result()
        while ahead:
            yield ahead.popleft().result()

    with threads_per_call(1), ThreadPoolExecutor(workers) as spare, ThreadPoolExecutor(workers) as pool:
        try:
            for future in as_completed([pool.submit(task.process, unit, advance_or_stop, each) for unit in units]):
                unfinished -= 1
                yield future.result()
        finally:
            stopped.set()
            pool.shutdown(cancel_futures=True)
