"""Settings for a whole process, so only for the processes that are ours: never for a caller's."""

import gc
import os


def tune_process() -> None:
    """Call this before NumPy and Arrow are imported. Child processes inherit the variables."""
    # Arrow's allocator hands freed pages back at once, and the next batch pays to have them zeroed again.
    os.environ.setdefault("MIMALLOC_PURGE_DELAY", "10000")
    # Nothing here multiplies matrices, and idle BLAS threads spin when they start.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # Imports and vocabularies make many objects and no garbage.
    gc.set_threshold(100_000)
