"""The Ray executor: bundle units into tasks, and hand them to the caller's session or to one of our own."""

import pickle
import subprocess
import sys
import tempfile
from collections.abc import Generator
from contextlib import closing, suppress

from shardsmith.errors import ShardsmithError, StorageError, redact
from shardsmith.execution.plan import Unit
from shardsmith.execution.ray_data import Work, map_on_actors
from shardsmith.execution.worker import Advance, Job, Outcome
from shardsmith.output.schema import Record

# Ray spends about 15 ms on a task, so tiny files travel together.
_TASK_BYTES = 2 << 20
_TASK_UNITS = 64


def is_attached() -> bool:
    """Whether the caller has a Ray session."""
    return "ray" in sys.modules and bool(sys.modules["ray"].is_initialized())


def run_on_ray(
    job: Job, units: list[Unit], address: str | None, workers: int | None, cores: int, advance: Advance
) -> Generator[Outcome]:
    work = Work(pickle.dumps(job), [pickle.dumps(task) for task in _bundle(units, workers or cores)], workers)
    source = map_on_actors(work) if is_attached() and not address else _in_own_process(work, address, workers or cores)
    with closing(source):
        for done in map(pickle.loads, source):
            if isinstance(done, ShardsmithError):
                raise done
            for size, outcome in done:
                advance(size, outcome.counts.tokens if isinstance(outcome, Record) else 0)
                yield outcome


def _bundle(units: list[Unit], workers: int) -> list[list[Unit]]:
    most = min(max(len(units) // (4 * workers), 1), _TASK_UNITS)
    tasks: list[list[Unit]] = [[]]
    size = 0
    for unit in units:
        if size >= _TASK_BYTES or len(tasks[-1]) >= most:
            tasks.append([])
            size = 0
        tasks[-1].append(unit)
        size += unit.part.size
    return tasks


def _in_own_process(work: Work, address: str | None, cpus: int) -> Generator[bytes]:
    command = [sys.executable, "-P", "-m", "shardsmith.execution.ray_driver"]
    pipe = subprocess.PIPE
    # In a session of its own, Ctrl-C does not reach Ray. Leaving the block closes stdin, which ends it.
    with (
        tempfile.TemporaryFile() as log,
        subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=log, start_new_session=True) as driver,
    ):
        assert driver.stdin and driver.stdout
        with suppress(BrokenPipeError, EOFError, pickle.UnpicklingError):
            pickle.dump((address, cpus, work), driver.stdin)
            driver.stdin.flush()
            for _ in work.tasks:
                yield pickle.load(driver.stdout)
            return
        log.seek(0)
        last = log.read().decode(errors="replace").strip().rpartition("\n")[2]
        raise StorageError(f"Ray stopped early: {redact(last)[:300]} Run again; finished work is kept.")
