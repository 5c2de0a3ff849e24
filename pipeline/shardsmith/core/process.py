"""What belongs to a whole process: its settings and its libraries."""

import gc
import os
import threading
from functools import cache

from shardsmith._version import __version__

BORROWING = threading.RLock()
"""Hold this while a setting of the caller's process, such as the warning filters, is changed for a moment.

Two threads that each saved and restored such a setting could otherwise leave it changed for good.
"""

INTERRUPTED = threading.Event()
"""The command line sets this on Ctrl-C or SIGTERM, so that threads in a long wait give up."""


def tune_process() -> None:
    """Tune a process of our own, never a caller's. Call this before NumPy and Arrow are imported."""
    # Arrow's allocator hands freed pages back at once, and the next batch pays to have them zeroed again.
    os.environ.setdefault("MIMALLOC_PURGE_DELAY", "10000")
    # Nothing here multiplies matrices, and idle BLAS threads spin when they start.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # Imports and vocabularies make many objects and no garbage.
    gc.set_threshold(100_000)


@cache
def libraries() -> dict[str, str]:
    """Return the version of each library that can change a shard."""
    from importlib.metadata import version

    names = ("tokenizers", "tiktoken", "sentencepiece", "pyarrow")
    return {"shardsmith": __version__} | {name: version(name) for name in names}
