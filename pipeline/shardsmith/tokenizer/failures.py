"""Tell a tokenizer library's refusal of its input from a bug in shardsmith."""

from collections.abc import Iterator
from contextlib import contextmanager


class LibraryError(Exception):
    """A tokenizer library refused its input, or panicked on it."""


@contextmanager
def library_errors() -> Iterator[None]:
    """Turn a refusal into a `LibraryError`. The block must hold one call into a library, and no code of ours.

    Other exceptions pass through. A `TypeError`, for example, means that we called the library wrongly.
    """
    try:
        yield
    except BaseException as error:
        # `tokenizers` raises a bare `Exception`. The class of a Rust panic cannot be imported.
        is_refusal = type(error) is Exception or isinstance(error, ValueError | RuntimeError | OverflowError)
        if is_refusal or type(error).__name__ == "PanicException":
            raise LibraryError(str(error)[:300] or type(error).__name__) from None
        raise
