"""Read the steps that a caller is likely to ask for next, in background threads."""

import os
import threading
import weakref
from bisect import bisect_left
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import partial
from typing import Any, TypeVar

from shardsmith.loader.spans import Span

_Value = TypeVar("_Value")

MOST_READS = 64
"""No more reads than this are started ahead, however small the steps are."""

_all_threads: "weakref.WeakSet[Threads]" = weakref.WeakSet()


class Threads:
    """A pool of threads that is idle at a fork. A child would never get a lock that a busy thread held."""

    def __init__(self, count: int) -> None:
        self._pool = ThreadPoolExecutor(count, "shardsmith-prefetch")
        self._unfinished: set[Future[Any]] = set()
        _all_threads.add(self)

    def start(self, work: Callable[[], _Value]) -> Future[_Value]:
        future = self._pool.submit(work)
        self._unfinished.add(future)
        future.add_done_callback(self._unfinished.discard)
        return future

    def wait(self) -> None:
        # Work may start more work.
        while unfinished := [future for future in self._unfinished.copy() if not future.done()]:
            wait(unfinished)


def _wait_for_all() -> None:
    for threads in list(_all_threads):
        threads.wait()


os.register_at_fork(before=_wait_for_all, after_in_child=_all_threads.clear)


class _Stride:
    """Guesses the next steps from the last ones. A worker of a DataLoader with four workers asks for every fourth."""

    def __init__(self) -> None:
        self._last: int | None = None
        self._stride = self._repeats = 0
        self._was_wrong = False

    def expect(self, step: int) -> None:
        """Take it as known that the steps from this one on will be asked for in order."""
        self._last, self._stride, self._was_wrong = step - 1, 1, False

    def guess_after(self, step: int, most: int) -> range:
        last, self._last = self._last, step
        if last is None or step == last:
            return range(0)
        if step - last == self._stride:
            self._repeats += 1
        else:
            self._was_wrong |= self._stride != 0
            self._stride, self._repeats = step - last, 0
        # Once a guess has failed, trust grows slowly, so that no order of steps wastes much of what is fetched.
        count = min(self._repeats // 2, most) if self._was_wrong else most
        return range(step + self._stride, step + (count + 1) * self._stride, self._stride)


class Prefetcher:
    """Holds the spans of steps that were read ahead. Threads may share it."""

    def __init__(self, read: Callable[[range], list[Span]], threads: Threads, steps: int, depth: int, run: int) -> None:
        """Read up to `depth` of the `steps` ahead. `read` is given up to `run` consecutive steps at a time."""
        self._read, self._threads, self._steps, self._run = read, threads, steps, run
        self._depth = min(depth, MOST_READS * run)
        self._stride = _Stride()
        self._lock = threading.Lock()
        self._started: dict[int, tuple[range, Future[list[Span]]]] = {}

    def expect(self, step: int) -> None:
        with self._lock:
            self._stride.expect(step)

    def take(self, step: int) -> Span | None:
        """Return a step's span if it was read ahead, and start on the next steps. None leaves it to the caller."""
        with self._lock:
            started = self._started.pop(step, None)
            self._start(self._stride.guess_after(step, self._depth))
        if started is None:
            return None
        steps, future = started
        # A failure may be over by now, or concern another step of the run. Otherwise the caller meets it again.
        return None if future.exception() else future.result()[step - steps.start]

    def _start(self, coming: range) -> None:
        run = self._run if coming.step == 1 else 1
        coming = coming[: MOST_READS * run]
        # The nearer steps were started by earlier calls.
        first = bisect_left(coming, True, key=lambda step: step not in self._started)
        for index in range(first, len(coming), run):
            steps = range(coming[index], min(coming[index] + len(coming[index : index + run]), self._steps))
            # A run waits until all of it is within reach, unless it is needed next.
            if not steps or steps.start < 0 or (index > 0 and index + run > len(coming)):
                break
            self._started |= dict.fromkeys(steps, (steps, self._threads.start(partial(self._read, steps))))
        # What a wrong guess has read is kept for a while, since several threads may ask slightly out of order.
        while len(self._started) > 2 * self._depth:
            del self._started[next(iter(self._started))]
