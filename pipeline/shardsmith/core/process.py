"""Settings for a whole process, so only for the processes that are ours: never for a caller's."""

import gc
import os
import sys
import threading

BORROWING = threading.RLock()
"""Hold this while a setting of the caller's process, such as the warning filters, is changed for a moment.

Two threads that each saved and restored such a setting could otherwise leave it changed for good.
"""


def tune_process() -> None:
    """The variables count only before NumPy and Arrow are imported. Child processes inherit them."""
    # Arrow's allocator hands freed pages back at once, and the next batch pays to have them zeroed again.
    os.environ.setdefault("MIMALLOC_PURGE_DELAY", "10000")
    # Nothing here multiplies matrices, and idle BLAS threads spin when they start.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # Imports and vocabularies make many objects and no garbage.
    gc.set_threshold(100_000)


class _NoPandas:
    def find_spec(self, name: str, path: object, target: object = None) -> None:
        if name == "pandas":
            raise ModuleNotFoundError("the shardsmith command does without pandas", name=name)


def forgo_pandas() -> None:
    """Arrow imports pandas just to ask whether an array is one of its own, which takes a tenth of a second."""
    sys.meta_path.insert(0, _NoPandas())
