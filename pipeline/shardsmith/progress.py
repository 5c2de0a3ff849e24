"""Progress on stderr: a bar in a terminal, plain lines in a log."""

import sys
import threading
import time
from typing import Self

from tqdm import tqdm

_BAR_SECONDS = 0.2
_LOG_SECONDS = 10.0


class Progress:
    def __init__(self, doing: str, total_bytes: int, show: bool) -> None:
        self._doing = doing
        self._total = max(total_bytes, 1)
        self._bytes = self._tokens = 0
        self._show = show
        self._lock = threading.Lock()
        self._ended = threading.Event()
        # Drawn by the clock and not by the work, so that a slow start still shows signs of life.
        self._thread = threading.Thread(target=self._draw, daemon=True)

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

    def _draw(self) -> None:
        if sys.stderr.isatty():
            layout = self._doing + " {percentage:3.0f}% |{bar}| {elapsed}<{remaining}{postfix}"
            with tqdm(total=self._total, bar_format=layout, leave=False, dynamic_ncols=True) as bar:
                while not self._ended.wait(_BAR_SECONDS):
                    bar.n = min(self._bytes, self._total)
                    bar.set_postfix_str(f"{self._tokens:,} tokens")
            return
        started = time.monotonic()
        print(f"{self._doing} {tqdm.format_sizeof(self._total, 'B')} of input", file=sys.stderr, flush=True)
        while not self._ended.wait(_LOG_SECONDS):
            elapsed = tqdm.format_interval(time.monotonic() - started)
            line = f"{self._doing}: {self._bytes / self._total:.0%}, {self._tokens:,} tokens, {elapsed}"
            print(line, file=sys.stderr, flush=True)
