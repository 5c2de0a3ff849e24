"""The Ray executor: bundle units into tasks, and hand them to the caller's session or to one of our own."""

import os
import pickle
import socket
import subprocess
import sys
import tempfile
from collections.abc import Generator
from contextlib import ExitStack, closing, suppress
from urllib.parse import urlsplit

from shardsmith.errors import ConfigError, ShardsmithError, StorageError, redact
from shardsmith.execution.flow import Unit
from shardsmith.execution.ray_data import Work, map_on_actors
from shardsmith.execution.task import Advance, Outcome, Task, libraries

# Ray spends about 15 ms on a task, so tiny files travel together.
_TASK_BYTES = 2 << 20
_TASK_UNITS = 64
_CONNECT_SECONDS = 10


def is_attached() -> bool:
    """Whether the caller has a Ray session."""
    return "ray" in sys.modules and bool(sys.modules["ray"].is_initialized())


class RayExecutor(ExitStack):
    """Leaving the `with` block ends whatever it started."""

    def __init__(self, address: str | None, workers: int | None, cores: int) -> None:
        super().__init__()
        address = address or (None if is_attached() else os.environ.get("RAY_ADDRESS"))
        # To Ray, "local" means a new instance, and that must be a safe one.
        self.address = address if address not in ("", "local") else None
        self._workers = workers
        self._cpus = workers or cores
        self._driver: subprocess.Popen[bytes] | None = None

    def check_address(self) -> None:
        """Ray itself would retry a wrong address for many minutes."""
        if not (address := self.address) or address == "auto":
            return
        try:
            parts = urlsplit(f"//{address}")
            if "://" in address or not parts.hostname or not parts.port:
                raise ValueError(address)
            socket.create_connection((parts.hostname, parts.port), _CONNECT_SECONDS).close()
        except ValueError:
            raise ConfigError(
                "The Ray address must be HOST:PORT or auto, and shardsmith must run on a node of that cluster. "
                "Ray Data does not work through ray:// or http://; from outside, use `ray job submit`."
            ) from None
        except OSError as error:
            raise StorageError(
                f"No Ray cluster answers at {address} ({error.strerror or error}). Check the address, then run again."
            ) from None

    def start(self) -> None:
        """Let Ray start in the background. `run` does so too, if need be."""
        if self._driver or (is_attached() and not self.address):
            return
        self._log = self.enter_context(tempfile.TemporaryFile())  # noqa: SIM115 (closed by this stack)
        command = [sys.executable, "-P", "-m", "shardsmith.execution.ray_driver"]
        # In a session of its own, Ctrl-C does not reach Ray. Closing its stdin ends it.
        pipe = subprocess.PIPE
        self._driver = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=self._log, start_new_session=True)
        self.callback(self._driver.communicate)
        self._send((self.address, self._cpus))

    def run(self, job: Task[Outcome], units: list[Unit], advance: Advance) -> Generator[Outcome]:
        self.start()
        tasks = [pickle.dumps(task) for task in _bundle(units, self._cpus)]
        work = Work(pickle.dumps((job, libraries())), tasks, self._workers)
        with closing(self._through_driver(work) if self._driver else map_on_actors(work)) as finished:
            for done in map(pickle.loads, finished):
                if isinstance(done, ShardsmithError):
                    raise done
                size, tokens, outcomes = done
                advance(size, tokens)
                yield from outcomes

    def _send(self, message: object) -> None:
        assert self._driver and self._driver.stdin
        # If the driver has died, reading its answer will say so.
        with suppress(BrokenPipeError):
            pickle.dump(message, self._driver.stdin)
            self._driver.stdin.flush()

    def _through_driver(self, work: Work) -> Generator[bytes]:
        assert self._driver and self._driver.stdout
        self._send(work)
        try:
            for _ in work.tasks:
                yield pickle.load(self._driver.stdout)
        except (EOFError, pickle.UnpicklingError):
            self._log.seek(0)
            last = self._log.read().decode(errors="replace").strip().rpartition("\n")[2]
            raise StorageError(f"Ray stopped early ({redact(last)[:300]}). Run again; finished work is kept.") from None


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
