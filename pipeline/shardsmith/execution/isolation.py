"""Work on units in child processes, so that a crash can be traced to the one document that causes it.

A crash proves nothing by itself: machines are taken away, and processes are killed for their neighbours' memory.
So a row is given up only when it alone has crashed two fresh processes, under a parent that lived to see it.
"""

import os
import pickle
import queue
import signal
import traceback
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from shardsmith.errors import ShardsmithError, StorageError
from shardsmith.execution.child import Child, Died, Parent
from shardsmith.tuning import tune_process

_PROOFS = 2
_UNEXPLAINED_CRASHES = 3
# More than this in one unit is a fault of the machine or a library, and good documents must not pay for it.
_MOST_CRASHERS = 16
# Each fresh process narrows the suspects by this factor.
_PIECES = 256


class Crashing(StorageError):
    """A unit has used up its tries."""


@dataclass
class _Crash(Exception):
    how: str
    rows: range | None
    """Those that the rules were working on."""


class Isolation:
    """Each thread that calls `process` gets a child to itself, and children are used again until they die."""

    def __init__(self, task: Any) -> None:
        self._task = pickle.dumps(task)
        self._idle: queue.SimpleQueue[Child] = queue.SimpleQueue()

    def process(self, unit: Any, new_try: Callable[[], Callable[[int, int], None]], may_reject: bool) -> Any:
        """`new_try` gives the function that is told of one try's progress."""
        unexplained = 0
        while True:
            try:
                child = self._idle.get_nowait()
            except queue.Empty:
                child = self._start()
            try:
                outcome = _ask(child, unit, None, new_try())
            except _Crash as crash:
                last = crash
            else:
                self._idle.put(child)
                return outcome
            proof = self._single_out(unit, last) if may_reject else None
            if proof and proof.rows and len(unit.crashers) < _MOST_CRASHERS:
                cause = f"it alone crashed a fresh process twice ({proof.how})"
                unit = replace(unit, crashers=(*unit.crashers, (proof.rows.start, cause)))
            elif proof or (unexplained := unexplained + 1) == _UNEXPLAINED_CRASHES:
                name = unit.file.source if hasattr(unit, "file") else "one unit"
                blame = f"more than {_MOST_CRASHERS} documents do so" if proof else "no single document does so"
                raise Crashing(
                    f"The work on {name} keeps crashing its process ({last.how}), and {blame}. "
                    "Check the memory, the installation and the file, then run again; finished work is kept."
                )

    def _single_out(self, unit: Any, crash: _Crash) -> _Crash | None:
        """The last crash of the row that is proven to cause them, if one is."""
        alone = 0
        while crash.rows and alone < _PROOFS:
            alone += len(crash.rows) == 1
            try:
                with closing(self._start()) as child:
                    _ask(child, unit, crash.rows, lambda *_: None)
                return None
            except _Crash as again:
                crash = again
        return crash if crash.rows else None

    def _start(self) -> Child:
        child = Child(__name__)
        child.send(self._task)
        return child

    def close(self) -> None:
        while not self._idle.empty():
            self._idle.get().close()


def _ask(child: Child, unit: Any, suspects: range | None, advance: Callable[[int, int], None]) -> Any:
    """The child is closed if this raises."""
    rows = None
    try:
        # Pickled twice, so that the child's listening thread imports nothing.
        child.send(pickle.dumps((unit, suspects)))
        while True:
            match child.receive():
                case "rows", rows:
                    pass
                case "advance", step:
                    advance(*step)
                case "error", error:
                    raise error
                case "done", outcome:
                    return outcome
    except BaseException as error:
        child.close()
        if not isinstance(error, Died):
            raise
        killed = error.status < 0
        how = signal.strsignal(-error.status) if killed else error.last_words or f"exit status {error.status}"
        raise _Crash(str(how).lower(), rows) from None


class _Acquitted(Exception):
    """The suspects did no harm. Nothing of a trial may be published, so it ends its unit."""


def _serve(parent: Parent, task: Any, unit: Any, suspects: range | None) -> Any:
    from shardsmith.execution.flow import Read

    def announced(function: Callable[[Any], Any], item: Any) -> Any:
        if not (isinstance(item, Read) and len(item.rows)):
            return function(item)
        parent.send(("rows", item.span))
        done = function(item)
        parent.send(("rows", None))
        return done

    def each(function: Callable[[Any], Any], items: Iterator[Any]) -> Iterator[Any]:
        if suspects is None:
            return (announced(function, item) for item in items)
        step = -(-len(suspects) // _PIECES)
        for item in items:
            if suspects.start in item.span:
                for start in suspects[::step]:
                    rows = item.rows.slice(start - item.span.start, min(step, suspects.stop - start))
                    announced(function, Read(rows, item.share))
                break
        raise _Acquitted

    with suppress(_Acquitted):
        return task.process(unit, lambda *step: parent.send(("advance", step)), each)


def main() -> None:
    tune_process()
    # When memory runs out, the kernel should take this process and not the one that watches it.
    with suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")
    parent = Parent()
    try:
        from shardsmith.tokenizer.library import threads_per_call

        with threads_per_call(1):
            task = pickle.loads(parent.receive())
            while True:
                parent.send(("done", _serve(parent, task, *pickle.loads(parent.receive()))))
    except MemoryError:
        os.write(2, b"\nout of memory\n")
        os._exit(1)
    except ShardsmithError as error:
        parent.send(("error", error))
    except BaseException:
        # A bug of ours is no document's fault.
        parent.send(("error", RuntimeError(traceback.format_exc())))
    finally:
        parent.hang_up()


if __name__ == "__main__":
    main()
