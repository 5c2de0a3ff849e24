"""Choose between threads and Ray, and run a task's units there."""

import os
from collections.abc import Generator, Sequence
from contextlib import ExitStack, closing
from pathlib import Path

from shardsmith.config.groups import ExecutorConfig
from shardsmith.core.progress import Progress
from shardsmith.executors.ray.executor import RayExecutor
from shardsmith.executors.ray.session import can_start
from shardsmith.executors.task import AnyUnit, Outcome, Task, WorkUnit
from shardsmith.executors.threads import run_in_threads
from shardsmith.storage import SCRATCH_PREFIX, Location, is_remote

# Threads share the GIL for about a tenth of the work, and Ray takes seconds to start.
_CORES_THAT_THREADS_FEED = 8
_LARGE_JOB_BYTES = 2 << 30
# A unit waits for six or more requests, one after another. Meanwhile its core works on another unit.
_REMOTE_IO_CONCURRENCY = 3


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def shared_path_probes(inputs: Sequence[str], output: str) -> dict[str, str]:
    """Return paths that exist only on a disk that holds this run's local inputs and output."""
    found = {}
    for url in inputs:
        if not is_remote(url) and Path(path := Location.of(url).path).exists():
            found[path] = f"the input {path}"
    if output and not is_remote(output):
        # Another node may have an output of its own at this path, but not with this run's dirty marker.
        folder = Path(Location.of(output).path)
        found |= {str(path): f"the output {folder}" for path in folder.glob(f"{SCRATCH_PREFIX}*.tmp")}
    return found


class Executors:
    """Runs each task of a command on the executor that suits its units. Closing `ray` ends whatever was started."""

    def __init__(self, config: ExecutorConfig, inputs: Sequence[str], output: str = "") -> None:
        self._io_concurrency = _REMOTE_IO_CONCURRENCY if any(map(is_remote, [*inputs, output])) else 1
        self.ray = RayExecutor(config.ray_address, config.workers, _cores(), self._io_concurrency)
        self._asked, self._workers = config.executor, config.workers or _cores()
        self._urls = inputs, output
        self._log_format = config.log_format if config.progress else None

    def choose(self, units: Sequence[WorkUnit]) -> str:
        if self._asked != "auto":
            return self._asked
        wide = min(self._workers, _cores(), len(units)) > _CORES_THAT_THREADS_FEED
        large = sum(unit.size for unit in units) > _LARGE_JOB_BYTES
        return "ray" if not self.ray.is_private or (wide and large and can_start()) else "local"

    def check(self, units: Sequence[WorkUnit]) -> None:
        if units and self.choose(units) == "ray":
            self.ray.check()

    def run(self, doing: str, task: Task[AnyUnit, Outcome], units: list[AnyUnit], last: bool = True) -> list[Outcome]:
        return list(self.stream(doing, task, units, last=last))

    def stream(
        self,
        doing: str,
        task: Task[AnyUnit, Outcome],
        units: list[AnyUnit],
        *,
        isolate: bool = False,
        last: bool = True,
    ) -> Generator[Outcome]:
        """Yield the outcomes in any order. No worker is still running once the generator is exhausted or closed.

        A crash in a thread ends the whole process, so with `isolate` the threads work through child processes.
        Unless this is the `last` task, a Ray session is kept for the next.
        """
        # Largest first, so that no worker is left alone with a large unit at the end.
        units = sorted(units, key=lambda unit: -unit.size)
        with ExitStack() as session, ExitStack() as held:
            session.enter_context(self.ray)
            if not units:
                return
            progress = held.enter_context(Progress(doing, sum(unit.size for unit in units), self._log_format))
            if self.choose(units) == "ray":
                outcomes = self.ray.run(task, units, shared_path_probes(*self._urls), progress, last)
            else:
                threads = self._workers * self._io_concurrency
                outcomes = run_in_threads(task, units, progress, self._workers, threads, isolate)
            yield from held.enter_context(closing(outcomes))
            if not last:
                session.pop_all()
