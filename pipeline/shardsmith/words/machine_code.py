"""Compile a module's loops, which release the GIL, and keep the machine code for the next job."""

import functools
import importlib
from collections.abc import Callable
from typing import Any

from shardsmith.tokenizer.kernels.native import Loops


@functools.cache
def load_loops(module: str) -> Loops:
    """Return the functions that a module lists in `LOOPS`, by name."""
    return {loop.__name__: _compile(loop) for loop in importlib.import_module(module).LOOPS}


def _compile(loop: Callable[..., int]) -> Any:
    import numba

    try:
        return numba.njit(nogil=True, error_model="numpy", cache=True)(loop)
    except RuntimeError:
        # Numba has found no folder that it can write to.
        return numba.njit(nogil=True, error_model="numpy")(loop)
