"""Progress on stderr: a bar in a terminal, and plain or JSON lines in a log."""

import logging
import sys
import threading
import time
from datetime import timedelta
from typing import Self

from humanize import naturalsize

from shardsmith.core.log import JSON_LOG, LOG, log_event

_BAR_SECONDS = 0.2
_LOG_SECONDS = 10.0


class Progress:
    def __init__(self, doing: str, total_bytes: int, log_format: str | None) -> None:
        """Without a format, nothing is printed, and the events go to the logger `shardsmith`."""
        self._doing = doing
        self._total = max(total_bytes, 1)
        self._bytes = self._tokens = 0
        self._logger = JSON_LOG if log_format == "json" else LOG
        self._show = log_format is not None or LOG.isEnabledFor(logging.INFO)
        self._lock = threading.Lock()
        self._ended = threading.Event()
        # Drawn by the clock and not by the work, so that a slow start still shows signs of life.
        self._thread = threading.Thread(target=self._draw if log_format == "text" else self._log, daemon=True)

    def advance(self, size: int, tokens: int) -> None:
        with self._lock:
            self._bytes += size
            self._tokens += tokens

    def __enter__(self) -> Self:
        if self._show:
            self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._ended.set()
        if self._show:
            self._thread.join()

    def _log(self) -> None:
        started, stage = time.monotonic(), self._doing.lower()
        log_event(self._logger, "start", {"stage": stage, "total_bytes": self._total})
        while not self._ended.wait(_LOG_SECONDS):
            done = {"stage": stage, "bytes": self._bytes, "total_bytes": self._total, "tokens": self._tokens}
            log_event(self._logger, "progress", done | {"seconds": round(time.monotonic() - started, 1)})

    def _draw(self) -> None:
        if sys.stderr.isatty():
            from tqdm import tqdm

            layout = self._doing + " {percentage:3.0f}% |{bar}| {elapsed}<{remaining}{postfix}"
            with tqdm(total=self._total, bar_format=layout, leave=False, dynamic_ncols=True) as bar:
                while not self._ended.wait(_BAR_SECONDS):
                    bar.n = min(self._bytes, self._total)
                    bar.set_postfix_str(f"{self._tokens:,} tokens")
            return
        started = time.monotonic()
        print(f"{self._doing} {naturalsize(self._total)} of input", file=sys.stderr, flush=True)
        while not self._ended.wait(_LOG_SECONDS):
            elapsed = timedelta(seconds=round(time.monotonic() - started))
            line = f"{self._doing}: {self._bytes / self._total:.0%}, {self._tokens:,} tokens, {elapsed}"
            print(line, file=sys.stderr, flush=True)
