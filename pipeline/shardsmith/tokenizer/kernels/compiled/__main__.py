"""The compiler's process. It saves the machine code in the user's cache, and writes it to stdout for its parent."""

import importlib
import sys
from contextlib import suppress

from shardsmith.tokenizer.kernels import code_cache


def main(module: str = code_cache.WORD_CACHE) -> None:
    # Every Ray actor of a node starts this process. The first one compiles, and the others then find its result.
    with code_cache.locked():
        code = code_cache.read(module)
        if code is None:
            from shardsmith.tokenizer.kernels.compiled.compiler import compile_loops

            code = compile_loops(importlib.import_module(module).LOOPS)
            code_cache.write(code, module)
    # A short job has ended by now, and the code is there for the next one.
    with suppress(BrokenPipeError), sys.stdout.buffer as output:
        output.write(code_cache.serialize(code, module))


if __name__ == "__main__":
    main(*sys.argv[1:])
