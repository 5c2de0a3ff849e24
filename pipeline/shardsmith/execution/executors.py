"""Choose between threads and Ray, and run a task's units there."""

import os
from contextlib import closing

from shardsmith.execution.flow import Unit
from shardsmith.execution.local import run_in_threads
from shardsmith.execution.on_ray import RayExecutor, is_attached
from shardsmith.execution.task import Outcome, Task
from shardsmith.options import Settings
from shardsmith.progress import Progress

# Threads share the GIL for about a tenth of the work, and Ray takes seconds to start.
_CORES_THAT_THREADS_FEED = 8
_LARGE_JOB_BYTES = 2 << 30


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class Executors:
    """`ray` is a context manager that ends whatever was started."""

    def __init__(self, settings: Settings, show_progress: bool) -> None:
        self.ray = RayExecutor(settings["ray_address"], settings["workers"], _cores())
        self._asked, self._workers = settings["executor"], settings["workers"] or _cores()
        self._show_progress = show_progress

    def choose(self, units: list[Unit]) -> str:
        if self._asked != "auto":
            return self._asked
        wide = min(self._workers, _cores(), len(units)) > _CORES_THAT_THREADS_FEED
        large = sum(unit.part.size for unit in units) > _LARGE_JOB_BYTES
        return "ray" if self.ray.address or is_attached() or (wide and large) else "local"

    def check(self, units: list[Unit]) -> None:
        if units and self.choose(units) == "ray":
            self.ray.check_address()

    def run(self, doing: str, task: Task[Outcome], units: list[Unit]) -> list[Outcome]:
        """The outcomes, in any order. No worker is still running when this returns."""
        # Largest first, so that no worker is left alone with a large unit at the end.
        units = sorted(units, key=lambda unit: -unit.part.size)
        with self.ray:
            if not units:
                return []
            with Progress(doing, sum(unit.part.size for unit in units), self._show_progress) as progress:
                if self.choose(units) == "ray":
                    outcomes = self.ray.run(task, units, progress.advance)
                else:
                    outcomes = run_in_threads(self._workers, task, units, progress.advance)
                with closing(outcomes):
                    return list(outcomes)
