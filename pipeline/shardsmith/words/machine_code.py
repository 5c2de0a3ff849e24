"""Load a module's compiled loops, with the compiler and the cache that the word cache uses.

Unlike encoding, these jobs cannot do without their loops. So a user's first job waits a second or two for the compiler.
"""

import threading

from shardsmith.core.errors import ConfigError
from shardsmith.tokenizer.kernels import native

_lock = threading.Lock()
_loaded: dict[str, native.Loops] = {}


def load_loops(module: str) -> native.Loops:
    """Return the functions that a module lists in `LOOPS`, by name. They release the GIL."""
    with _lock:
        if module not in _loaded:
            try:
                _loaded[module] = _load(module)
            except (ImportError, OSError) as error:
                raise ConfigError(
                    f"Comparing documents needs compiled code, which cannot be made or loaded here ({error}). "
                    "Check that `python -c 'import numba'` works, and that this system allows generated code."
                ) from None
        return _loaded[module]


def _load(module: str) -> native.Loops:
    from shardsmith.tokenizer.kernels import code_cache

    if code := code_cache.read(module):
        return native.link(code)
    compiler = native.start_compiler(module)
    output, errors = compiler.communicate()
    if code := code_cache.deserialize(output, module):
        return native.link(code)
    raise OSError(errors.decode(errors="replace").strip().rpartition("\n")[2] or f"exit code {compiler.returncode}")
