"""The compiler's process. It saves the machine code in the user's cache, and writes it to stdout for its parent."""

import sys
from contextlib import suppress

from shardsmith.tokenizer.kernels import code_cache


def main() -> None:
    # Every Ray actor of a node starts this process. The first one compiles, and the others then find its result.
    with code_cache.locked():
        code = code_cache.read()
        if code is None:
            from shardsmith.tokenizer.kernels.compiled.compiler import compile_loops

            code = compile_loops()
            code_cache.write(code)
    # A short job has ended by now, and the code is there for the next one.
    with suppress(BrokenPipeError), sys.stdout.buffer as output:
        output.write(code_cache.serialize(code))


if __name__ == "__main__":
    main()
