"""The local executor: the same worker in threads. Encoding, Arrow and NumPy all release the GIL."""

import threading
from collections.abc import Generator
from concurrent.futures import CancelledError, ThreadPoolExecutor, as_completed

from shardsmith.execution.flow import Unit
from shardsmith.execution.task import Advance, Outcome, Task
from shardsmith.tokenizer.tokenizers_backend import threads_per_call


def run_in_threads(workers: int, task: Task[Outcome], units: list[Unit], advance: Advance) -> Generator[Outcome]:
    stopped = threading.Event()

    def advance_or_stop(size: int, tokens: int) -> None:
        if stopped.is_set():
            raise CancelledError
        advance(size, tokens)

    # With fewer units than workers, the tokenizer library uses the spare cores itself.
    with threads_per_call(max(workers // len(units), 1)), ThreadPoolExecutor(workers) as pool:
        try:
            for future in as_completed([pool.submit(task.process, unit, advance_or_stop) for unit in units]):
                yield future.result()
        finally:
            stopped.set()
            pool.shutdown(cancel_futures=True)
