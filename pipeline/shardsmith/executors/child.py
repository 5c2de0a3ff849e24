"""A child process that exchanges pickled messages with its parent, and never outlives that parent.

`multiprocessing` does not fit. Forking is unsafe once Arrow has threads, and spawning runs the caller's main module
again, which breaks a script with no `__main__` guard. Its children also survive a parent that is killed.
"""

import os
import pickle
import queue
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from shardsmith.core.errors import redact


class Died(Exception):
    """The child has ended without an answer."""

    def __init__(self, status: int, last_words: str) -> None:
        super().__init__(status, last_words)
        self.status, self.last_words = status, last_words


class Child:
    """The parent's end of the connection. It runs `module` as a program, which must create a `ParentConnection`."""

    def __init__(self, module: str) -> None:
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (closed with the child)
        command, pipe = [sys.executable, "-P", "-m", module], subprocess.PIPE
        # The child has a session of its own, so Ctrl-C does not reach it. Closing its stdin ends it.
        self._process = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=self._log, start_new_session=True)

    def send(self, message: object) -> None:
        assert self._process.stdin
        # If the child has died, `receive` will report that.
        with suppress(BrokenPipeError):
            pickle.dump(message, self._process.stdin)
            self._process.stdin.flush()

    def receive(self) -> Any:
        assert self._process.stdout
        try:
            return pickle.load(self._process.stdout)
        except (EOFError, pickle.UnpicklingError):
            self.hang_up()
            status = self._process.wait()
            self._log.seek(0)
            last = self._log.read().decode(errors="replace").strip().rpartition("\n")[2]
            raise Died(status, redact(last)[:300]) from None

    def is_alive(self) -> bool:
        return self._process.poll() is None

    def hang_up(self) -> None:
        assert self._process.stdin
        with suppress(BrokenPipeError):
            self._process.stdin.close()

    def close(self) -> None:
        assert self._process.stdout
        self.hang_up()
        self._process.stdout.close()
        self._process.wait()
        self._log.close()


class ParentConnection:
    """The child's end of the connection. When the parent hangs up or dies, it calls `clean_up` and exits."""

    def __init__(self, clean_up: Callable[[], None] = lambda: None) -> None:
        # Libraries print to stdout, even from C++.
        self._answers = os.fdopen(os.dup(1), "wb")
        os.dup2(2, 1)
        self._inbox: queue.SimpleQueue[Any] = queue.SimpleQueue()
        threading.Thread(target=self._listen, args=[clean_up]).start()

    def _listen(self, clean_up: Callable[[], None]) -> None:
        try:
            while True:
                self._inbox.put(pickle.load(sys.stdin.buffer))
        finally:
            try:
                clean_up()
            finally:
                os._exit(0)

    def receive(self) -> Any:
        return self._inbox.get()

    def send(self, message: object) -> None:
        # A message that cannot be pickled must leave nothing in the pipe, or the report of that bug would be lost.
        self._answers.write(pickle.dumps(message))
        self._answers.flush()

    def hang_up(self) -> None:
        with suppress(BrokenPipeError):
            self._answers.close()
