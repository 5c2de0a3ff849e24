"""Translate a file system's failure into one of our errors, with a remedy and without credentials."""

import errno
from collections.abc import Iterator
from typing import Any

from fsspec.implementations.local import LocalFileSystem

from shardsmith.core.errors import ConfigError, ShardsmithError, StorageError, passed_through
from shardsmith.core.redaction import redact, secrets_in

# These errors of botocore are matched by name, so that a local run need not import it.
_SETUP_ERRORS = {"NoCredentialsError", "PartialCredentialsError", "ProfileNotFound", "ParamValidationError"}
_SETUP_ERRNOS = {errno.EROFS, errno.ENOTDIR, errno.EEXIST, errno.EISDIR, errno.ENAMETOOLONG, errno.EXDEV}


def is_storage_failure(error: Exception, fs: Any) -> bool:
    """Return whether the operating system or a file system's library raised an exception. If not, it is our bug."""
    if isinstance(error, OSError):
        return True
    if isinstance(error, ShardsmithError | MemoryError) or isinstance(fs, LocalFileSystem):
        return False
    # Clients raise classes of their own, and meet a wrong option or a strange answer with any class at all.
    packages = {kind.__module__.partition(".")[0] for kind in type(fs).__mro__}
    return passed_through(error, packages - {"shardsmith"})


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__cause__ or error.__context__


def is_network_trouble(error: Exception) -> bool:
    return any(isinstance(cause, TimeoutError | ConnectionError | StorageError) for cause in _causes(error))


def describe_cause(error: Exception, path: str, options: object) -> str:
    """Return a library's own words for a failure, without any secret that it quotes or that a server echoes."""
    # A time-out is often wrapped in an exception that says less.
    timeouts = [str(cause) for cause in _causes(error) if isinstance(cause, TimeoutError) and str(cause)]
    cause = timeouts[-1] if timeouts else getattr(error, "strerror", None) or str(error) or type(error).__name__
    return " ".join(redact(cause, secrets_in([path, options])).split()).rstrip(".")


def translate(error: Exception, attempt: str, fs: Any, path: str, refused: type[ShardsmithError]) -> ShardsmithError:
    """Return our error for a failure. `refused` is the class to use if the file is missing or forbidden."""
    # fsspec takes every failure of a web server for a missing file.
    if isinstance(error, FileNotFoundError) and "http" in fs.protocol and isinstance(error.__cause__, OSError):
        error = error.__cause__
    is_local = isinstance(fs, LocalFileSystem)
    kind: type[ShardsmithError] = refused
    # S3 answers NoSuchUpload when a client repeats the last request of an upload. s3fs takes that for a missing file.
    if isinstance(error, FileNotFoundError) and "NoSuchUpload" not in str(error.__cause__):
        remedy = "Check the path." if is_local else "Check the path, or create the bucket."
    elif isinstance(error, PermissionError):
        remedy = "Check the permissions." if is_local else "Check the key, the secret and their rights."
    elif (
        isinstance(error, TypeError | ValueError)
        or type(error).__name__ in _SETUP_ERRORS
        or (is_local and getattr(error, "errno", None) in _SETUP_ERRNOS)
    ):
        kind, remedy = ConfigError, "Check the path, the credentials and the storage options."
    else:
        kind, remedy = StorageError, "Check the storage, then run again; finished work is kept."
    return kind(f"{attempt}: {describe_cause(error, path, fs.storage_options)}", remedy)
