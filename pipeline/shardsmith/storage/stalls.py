"""Give up on a server that is silent or only trickles, but never on a transfer that is merely long."""

import math
import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import TypeVar

from shardsmith.core.errors import ConfigError, StorageError

_Answer = TypeVar("_Answer")

_VARIABLE = "SHARDSMITH_STALL_SECONDS"
# The S3 client repeats a request after 15 silent seconds, and that second try should get its chance.
_DEFAULT_SECONDS = 20.0
_LEAST_BYTES_PER_SECOND = 1000
# TLS sends a few bytes as it closes a connection that has timed out, and those do not end a silence.
_TLS_CLOSE_BYTES = 100


class Stalled(StorageError):
    """A server has not answered, or has all but stopped in the middle of a transfer."""


def stall_seconds() -> float:
    """Return how long a transfer may make no headway."""
    given = os.environ.get(_VARIABLE) or _DEFAULT_SECONDS
    try:
        seconds = float(given)
    except ValueError:
        seconds = math.nan
    if not 0 < seconds < math.inf:
        raise ConfigError(f"{_VARIABLE} is {given!r}. Set it to a positive number of seconds.")
    return seconds


class Meter:
    """Measures one transfer. The transfer has stalled once it moves less than 1 kB/s for `seconds`."""

    def __init__(self, seconds: float, is_queued: bool = False) -> None:
        """If the transfer `is_queued`, its clock starts only with its first connection or byte."""
        self._is_queued = is_queued
        self.seconds = seconds
        self.given_up = False
        self._last_byte = self._window_start = time.monotonic()
        self._window_bytes = self._timeouts = 0

    def add(self, size: int) -> None:
        """Count bytes that were sent or received."""
        self._leave_queue()
        now = time.monotonic()
        if size > _TLS_CLOSE_BYTES:
            self._last_byte = now
        self._window_bytes += size
        if self._window_bytes >= _LEAST_BYTES_PER_SECOND * self.seconds:
            self._window_start, self._window_bytes = now, 0

    def note_answer(self) -> None:
        """Start a new window, so that a long series of small requests does not look like a trickle."""
        self._last_byte = self._window_start = time.monotonic()
        self._window_bytes = 0

    def note_connection(self) -> None:
        """Count a connection after a long silence as a time-out, so that endless retries do not pass for headway."""
        self._leave_queue()
        if time.monotonic() - self._last_byte > self.seconds / 2:
            self._timeouts += 1
            self._last_byte = time.monotonic()

    def _leave_queue(self) -> None:
        if self._is_queued:
            self.note_answer()
            self._is_queued = False

    def has_stalled(self) -> bool:
        if self._is_queued:
            return False
        return time.monotonic() - self._window_start > self.seconds or self._timeouts > 1

    def describe_stall(self) -> str:
        return f"timed out, as the server sent nothing, or less than 1 kB/s, for {self.seconds:g} seconds"

    def stalled(self, attempt: str) -> Stalled:
        """Return the error for this transfer. `attempt` opens the message, as in "Cannot read X"."""
        return Stalled(
            f"{attempt}: {self.describe_stall()}. "
            f"Check the server, then run again; finished work is kept. {_VARIABLE} sets this limit."
        )

    def wait_for(self, answer: Future[_Answer], attempt: str) -> _Answer:
        """Return the transfer's result, or raise `Stalled`."""
        step = self.seconds / 40
        while True:
            before = time.monotonic()
            if wait([answer], step).done:
                return answer.result()
            if time.monotonic() - before > self.seconds / 2:
                # This process was suspended, or starved of time. The server is not to blame for that.
                self.note_answer()
            elif self.has_stalled():
                self.given_up = True
                raise self.stalled(attempt)

    def run(self, transfer: Callable[[], _Answer], attempt: str) -> _Answer:
        """Watch a blocking transfer. Its thread cannot be stopped, so it should end when it sees `given_up`."""
        answer: Future[_Answer] = Future()

        def work() -> None:
            try:
                answer.set_result(transfer())
            except BaseException as error:  # It is raised again in the thread that waits.
                answer.set_exception(error)

        threading.Thread(target=work, daemon=True).start()
        return self.wait_for(answer, attempt)
