"""Give workers the compiled loops once a job is large enough to repay them, and never make a worker wait for them.

Numba takes seconds to compile the loops, and a third of a second even to load them from its own cache. So it runs
only in a process of its own, and workers load the resulting machine code with llvmlite and call it with ctypes.
"""

import atexit
import ctypes
import logging
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from shardsmith.core.errors import ConfigError
from shardsmith.core.process import INTERRUPTED

if TYPE_CHECKING:
    from shardsmith.tokenizer.kernels.code_cache import MachineCode

SWITCH = "SHARDSMITH_WORD_CACHE"
_MODES = ("auto", "always", "off")
# Work is counted in bytes of text for the fastest library. Loading takes as long as encoding about 4 MB does.
WORK_BEFORE_LOADING = 3 << 20
_WORK_BEFORE_COMPILING = 48 << 20

_log = logging.getLogger(__name__)
# An engine owns the memory that its loops are in.
_engines: list[Any] = []

Loops = dict[str, Callable[..., int]]
"""The functions of `compiled.compiler.LOOPS`, by name. They release the GIL."""


def mode() -> str:
    chosen = os.environ.get(SWITCH) or "auto"
    if chosen not in _MODES:
        raise ConfigError(f"{SWITCH} is {chosen!r}. Set it to auto, always or off.")
    return chosen


def stop_on_difference(fast_path: str, text: bytes) -> NoReturn:
    start = text[:80].decode(errors="ignore")
    # Documents outside the sample may be wrong too, so nothing written so far is proven.
    raise ConfigError(
        f"{fast_path} disagrees with the tokenizer's library on the text that starts {start!r}. "
        f"Set {SWITCH}=off and use a new output, and please report this with the tokenizer."
    )


class Loader:
    """Counts the work of a process, and gets the loops from the cache or from the compiler when that is enough."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._work = 0
        self._has_read_cache = False
        self._compiler: threading.Thread | None = None
        self._loops: Loops | None = None

    def request(self, work: int) -> Loops | None:
        """Return the loops, or None if the caller is to do this much work without them."""
        chosen = mode()
        if chosen == "off" or sys.byteorder != "little":
            return None
        if self._loops:
            return self._loops
        with self._lock:
            self._work += _WORK_BEFORE_COMPILING if chosen == "always" else work
            if self._work >= WORK_BEFORE_LOADING and not self._has_read_cache:
                self._has_read_cache = True
                self._load_from_cache()
            if self._work >= _WORK_BEFORE_COMPILING and not self._loops and not self._compiler:
                self._compiler = threading.Thread(target=self._compile, name="shardsmith-compiler", daemon=True)
                self._compiler.start()
            compiler = self._compiler
        while chosen == "always" and compiler and compiler.is_alive() and not INTERRUPTED.is_set():
            compiler.join(0.1)
        return self._loops

    def _load_from_cache(self) -> None:
        try:
            from shardsmith.tokenizer.kernels import code_cache

            if code := code_cache.read():
                self._link(code)
        except (ImportError, OSError) as error:
            _log.debug("Cannot load the word cache's code: %s", error)

    def _compile(self) -> None:
        _log.debug("Compiling the word cache's code.")
        try:
            from shardsmith.tokenizer.kernels import code_cache

            process = start_compiler(code_cache.WORD_CACHE)
            output, errors = process.communicate()
            if code := code_cache.deserialize(output, code_cache.WORD_CACHE):
                self._link(code)
                return
            if -process.returncode in (signal.SIGINT, signal.SIGTERM):
                # A notebook goes on after Ctrl-C, so its next job starts the compiler again.
                with self._lock:
                    self._work, self._compiler = 0, None
                return
            cause = errors.decode(errors="replace").strip().rpartition("\n")[2] or f"exit code {process.returncode}"
        except (ImportError, OSError) as error:
            cause = str(error)
        _log.warning("The word cache cannot be compiled (%s). The ids are the same without it, but come slower.", cause)

    def _link(self, code: "MachineCode") -> None:
        self._loops = link(code)
        _log.debug("The word cache's code is loaded.")


def start_compiler(module: str) -> subprocess.Popen[bytes]:
    """Start the process that compiles a module's `LOOPS`. It saves their machine code, and also writes it to stdout."""
    # Numba's settings are meant for the user's own code, and some would make these loops need its runtime.
    environment = {name: value for name, value in os.environ.items() if not name.startswith("NUMBA_")}
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, sys.path))
    command = [sys.executable, "-P", "-m", f"{__package__}.compiled", module]
    pipe = subprocess.PIPE
    process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=pipe, stderr=pipe, env=environment)
    atexit.register(_end_if_interrupted, process)
    return process


def link(code: "MachineCode") -> Loops:
    """Load machine code into this process. Raise `OSError` where the system forbids generated code."""
    import llvmlite.binding as llvm

    from shardsmith.tokenizer.kernels.code_cache import target_machine

    llvm.check_jit_execution()
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), target_machine())
    engine.add_object_file(llvm.ObjectFileRef.from_data(code.object_file))
    engine.finalize_object()
    _engines.append(engine)
    return {name: _as_function(engine.get_function_address(name), dtypes) for name, dtypes in code.parameters.items()}


def _end_if_interrupted(compiler: subprocess.Popen[bytes]) -> None:
    """A job that ends by itself lets the compiler finish for the next job. One that was stopped leaves no process."""
    if INTERRUPTED.is_set():
        compiler.terminate()
        compiler.wait()


def _as_function(address: int, dtypes: list[str | None]) -> Callable[..., int]:
    """Make a function that takes arrays of these dtypes, and an integer for each None."""
    function = ctypes.CFUNCTYPE(ctypes.c_int64, *(ctypes.c_void_p if each else ctypes.c_int64 for each in dtypes))(
        address
    )
    expected = [np.dtype(each) if each else None for each in dtypes]

    # NumPy's `ndpointer` does the same, but leaves reference cycles behind on every call.
    def as_argument(value: Any, dtype: np.dtype[Any] | None) -> int:
        if dtype is None:
            return int(value)
        if value.dtype != dtype or not value.flags.c_contiguous:
            raise TypeError(f"A compiled loop needs a contiguous array of {dtype}, not this one of {value.dtype}.")
        return int(value.ctypes.data)

    return lambda *values: int(function(*map(as_argument, values, expected)))


loader = Loader()
