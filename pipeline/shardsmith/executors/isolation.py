"""Work on units in child processes, so that a crash can be traced to the one row that causes it.

A crash proves nothing by itself: machines are taken away, and processes are killed for their neighbours' memory.
So a row is given up only when it alone has crashed two fresh processes, under a parent that lived to see it.
A signal from outside, such as SIGTERM, never counts against a row.

SIGKILL can be either. The kernel and programs such as earlyoom send it to a process that takes too much memory,
and people and schedulers send it for reasons of their own. Its sender cannot be known, so it needs more proof:
the row must end five fresh processes in a row, while an idle process that started just before them stays alive.
"""

import logging
import math
import os
import pickle
import queue
import signal
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Generic

from shardsmith.core.errors import StorageError, classify
from shardsmith.core.process import tune_process
from shardsmith.executors.child import Child, Died, ParentConnection
from shardsmith.executors.task import SERIAL, AnyUnit, Outcome, Rows, Task, Worker, WorkUnit

_log = logging.getLogger(__name__)
_PROOFS = 2
_PROOFS_OF_A_KILL = 5
_UNEXPLAINED_CRASHES = 3
# More than this in one unit is a fault of the machine or a library, and good documents must not pay for it.
_MOST_POISON_ROWS = 16
# Each fresh process narrows the suspects by this factor.
_SLICES = 256
# A process gets these signals for what it has done itself.
_FAULTS = {signal.SIGSEGV, signal.SIGBUS, signal.SIGILL, signal.SIGFPE, signal.SIGABRT, signal.SIGTRAP}


class KeepsCrashing(StorageError):
    """A unit has used up its tries."""


@dataclass
class _Crash(Exception):
    how: str
    rows: range | None
    """The rows that may be to blame: those that the task was working on, unless the signal came from outside."""
    signal_number: int | None


class Isolation(Generic[AnyUnit, Outcome]):
    """Each thread that calls `process` gets a child to itself, and children are used again until they die."""

    def __init__(self, task: Task[AnyUnit, Outcome]) -> None:
        self._task = task
        self._idle: queue.SimpleQueue[Child] = queue.SimpleQueue()

    @cached_property
    def _pickled_task(self) -> bytes:
        return pickle.dumps(self._task)

    def process(self, unit: AnyUnit, new_try: Callable[[], Worker]) -> Outcome:
        """Process a unit without its poison rows. `new_try` returns the worker that takes one try's progress."""
        unexplained = poison_rows = 0
        while True:
            try:
                child = self._idle.get_nowait()
            except queue.Empty:
                child = self._start()
            try:
                outcome: Outcome = _ask(child, unit, None, new_try())
            except _Crash as crash:
                crashes = [crash]
            else:
                self._idle.put(child)
                return outcome
            _log.warning("The process that worked on %s has crashed (%s).", unit.name, crashes[0].how)
            if self._task.can_reject_rows(unit) and (row := self._find_poison_row(unit, crashes)) is not None:
                if poison_rows == _MOST_POISON_ROWS:
                    raise _keeps_crashing(unit, crashes[-1], f"more than {_MOST_POISON_ROWS} documents do so")
                cause = f"it alone crashed a fresh process twice ({crashes[-1].how})"
                _log.warning("Rejecting row %d of %s: %s.", row, unit.name, cause)
                unit = self._task.reject_row(unit, row, cause)
                poison_rows += 1
                continue
            # The trials repeat one crash, but each signal from outside is an event of its own.
            unexplained += max(sum(map(_may_be_from_outside, crashes)), 1)
            if unexplained >= _UNEXPLAINED_CRASHES:
                raise _keeps_crashing(unit, crashes[-1], "no single document does so")

    def _find_poison_row(self, unit: AnyUnit, crashes: list[_Crash]) -> int | None:
        """Return the row that is proven to cause the crash, if one is. The trials' crashes are added to the list."""
        alone, needed, witness = 0, _PROOFS, None
        with ExitStack() as held:
            while (rows := crashes[-1].rows) and alone < needed:
                alone += len(rows) == 1
                if crashes[-1].signal_number == signal.SIGKILL and witness is None:
                    witness = held.enter_context(closing(self._start()))
                try:
                    with closing(self._start()) as child:
                        _ask(child, unit, rows, SERIAL)
                    return None
                except _Crash as again:
                    crashes.append(again)
                if crashes[-1].signal_number == signal.SIGKILL:
                    needed = _PROOFS_OF_A_KILL
                if witness and not witness.is_alive():
                    return None
        return rows.start if rows else None

    def _start(self) -> Child:
        child = Child(__name__)
        child.send(self._pickled_task)
        return child

    def close(self) -> None:
        while not self._idle.empty():
            self._idle.get().close()


def _ask(child: Child, unit: WorkUnit, suspects: range | None, worker: Worker) -> Any:
    """Have a child process a unit, or only try the suspects among its rows. The child is closed if this raises."""
    rows = None
    try:
        # Pickled twice, so that the child's listening thread imports nothing.
        child.send(pickle.dumps((unit, suspects)))
        while True:
            match child.receive():
                case "rows", rows:
                    pass
                case "advance", step:
                    worker.advance(*step)
                case "error", error:
                    raise error
                case "done", outcome:
                    return outcome
    except BaseException as error:
        child.close()
        if not isinstance(error, Died):
            raise
        if error.status >= 0:
            raise _Crash((error.last_words or f"exit status {error.status}").lower(), rows, None) from None
        number = -error.status
        suspected = rows if number in _FAULTS or number == signal.SIGKILL else None
        raise _Crash(str(signal.strsignal(number)).lower(), suspected, number) from None


def _may_be_from_outside(crash: _Crash) -> bool:
    return crash.signal_number is not None and crash.signal_number not in _FAULTS


def _keeps_crashing(unit: WorkUnit, last: _Crash, blame: str) -> KeepsCrashing:
    if _may_be_from_outside(last) and last.signal_number != signal.SIGKILL:
        return KeepsCrashing(
            f"A signal from outside ({last.how}) keeps stopping the process that works on {unit.name}. "
            "No document is to blame. Find out what sends the signal, then run again; finished work is kept."
        )
    return KeepsCrashing(
        f"The work on {unit.name} keeps crashing its process ({last.how}), and {blame}. "
        "Check the memory, the installation and the file, then run again; finished work is kept."
    )


class _TrialPassed(Exception):
    """The suspects caused no crash. A trial must publish nothing, so this exception ends the work on its unit."""


@dataclass
class _ChildWorker(Worker):
    """Tells the parent which rows it is working on. In a trial, it works only on the suspects, a slice at a time."""

    parent: ParentConnection
    suspects: range | None

    def map(self, function: Callable[[Any], Any], items: Iterable[Any]) -> Iterator[Any]:
        if self.suspects is None:
            return (self._compute(function, item) for item in items)
        step = math.ceil(len(self.suspects) / _SLICES)
        for item in items:
            if self.suspects.start in item.span:
                for start in range(0, len(self.suspects), step):
                    self._compute(function, item.select(self.suspects[start : start + step]))
                break
        raise _TrialPassed

    def advance(self, input_bytes: int, items_made: int) -> None:
        self.parent.send(("advance", (input_bytes, items_made)))

    def _compute(self, function: Callable[[Any], Any], item: Any) -> Any:
        self.parent.send(("rows", item.span if isinstance(item, Rows) else None))
        result = function(item)
        self.parent.send(("rows", None))
        return result


def main() -> None:
    # The parent must see SIGINT as the signal that it is, and not as an exception in our code.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    tune_process()
    # When memory runs out, the kernel should take this process and not the one that watches it.
    with suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")
    parent = ParentConnection()
    try:
        task = pickle.loads(parent.receive())
        with task.limit_threads():
            while True:
                unit, suspects = pickle.loads(parent.receive())
                try:
                    parent.send(("done", task.process(unit, _ChildWorker(parent, suspects))))
                except _TrialPassed:
                    parent.send(("done", None))
    except MemoryError:
        os.write(2, b"\nout of memory\n")
        os._exit(1)
    except BaseException as error:
        # A bug of ours is no document's fault, so it must not look like a crash.
        parent.send(("error", classify(error)))
    finally:
        parent.hang_up()


if __name__ == "__main__":
    main()
