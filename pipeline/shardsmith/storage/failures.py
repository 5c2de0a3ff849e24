"""Translate a file system's failure into one of our errors, with a remedy and without credentials."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from fsspec.implementations.local import LocalFileSystem

from shardsmith.core.errors import ConfigError, DataError, ShardsmithError, StorageError, passed_through
from shardsmith.core.redaction import redact, redact_url, secrets_in

# These errors of botocore are matched by name, so that a local run need not import it.
_SETUP_ERRORS = {"NoCredentialsError", "PartialCredentialsError", "ProfileNotFound", "ParamValidationError"}
_SETUP_ERRNOS = {errno.EROFS, errno.ENOTDIR, errno.EEXIST, errno.EISDIR, errno.ENAMETOOLONG, errno.EXDEV}
# S3's codes for credentials that were good a while ago.
_EXPIRED = {"ExpiredToken", "ExpiredTokenException", "TokenRefreshRequired", "RequestExpired"}
_CLOCK_SKEW = "RequestTimeTooSkewed"
# S3's codes for a refusal that may concern one object alone. Any other refusal concerns the credentials.
_ABOUT_THE_OBJECT = {"AccessDenied", "InvalidObjectState"}
# The statuses with which a server refuses a kind of request that it does not know.
_UNSUPPORTED = {400, 405, 501}
_RUN_AGAIN = "then run again; finished work is kept."


class NoConditionalWrites(ConfigError):
    """A store refuses any write that is conditional on its key being free. The message is the server's answer."""


@contextmanager
def translating(fs: Any, path: str, verb: str, refused: type[ShardsmithError] = ConfigError) -> Iterator[None]:
    """Raise a file system's failures as our errors. `refused` is the class for a missing or forbidden file."""
    try:
        yield
    except Exception as error:
        if not _is_storage_failure(error, fs):
            raise
        raise _translate(error, f"Cannot {verb} {display_name(fs, path)}", fs, path, refused) from None


def display_name(fs: Any, path: str) -> str:
    """Return a local path as it is, and a remote one as a URL without credentials."""
    return path if isinstance(fs, LocalFileSystem) else redact_url(fs.unstrip_protocol(path))


def _is_storage_failure(error: Exception, fs: Any) -> bool:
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


def _s3_response(error: Exception) -> dict[str, Any]:
    """Return botocore's record of the answer that s3fs has turned into an `OSError`, or else an empty one."""
    response = getattr(error.__cause__, "response", None)
    return response if isinstance(response, dict) else {}


def is_unsupported(error: Exception) -> bool:
    """Return whether a server may have refused a request because it does not know that kind of request."""
    return _s3_response(error).get("ResponseMetadata", {}).get("HTTPStatusCode") in _UNSUPPORTED


def web_failure(error: Exception, fs: Any) -> Exception | None:
    """fsspec takes every failure of a web server for a missing file. Return the failure, if a retry may mend it."""
    cause = error.__cause__
    if isinstance(error, FileNotFoundError) and "http" in fs.protocol and isinstance(cause, Exception):
        status = getattr(cause, "status", None)
        if not isinstance(cause, FileNotFoundError) and (status is None or status >= 500 or status in (408, 429)):
            return cause
    return None


def is_network_trouble(error: Exception) -> bool:
    return any(isinstance(cause, TimeoutError | ConnectionError | StorageError) for cause in _causes(error))


def describe_cause(error: Exception, path: str, options: object) -> str:
    """Return a library's own words for a failure, without any secret that it quotes or that a server echoes."""
    # A time-out is often wrapped in an exception that says less.
    timeouts = [str(cause) for cause in _causes(error) if isinstance(cause, TimeoutError) and str(cause)]
    cause = timeouts[-1] if timeouts else getattr(error, "strerror", None) or str(error) or type(error).__name__
    return " ".join(redact(cause, secrets_in([path, options])).split()).rstrip(".")


def _translate(error: Exception, attempt: str, fs: Any, path: str, refused: type[ShardsmithError]) -> ShardsmithError:
    error = web_failure(error, fs) or error
    is_local = isinstance(fs, LocalFileSystem)
    code = _s3_response(error).get("Error", {}).get("Code")
    kind: type[ShardsmithError] = refused
    if code in _EXPIRED:
        kind, remedy = StorageError, f"The credentials have expired. Renew them, {_RUN_AGAIN}"
    elif code == _CLOCK_SKEW:
        kind, remedy = StorageError, f"Correct the clock of this machine, {_RUN_AGAIN}"
    elif isinstance(error, PermissionError) and refused is DataError and code and code not in _ABOUT_THE_OBJECT:
        # The same credentials have listed this file. An answer to HEAD has no body, so its code is only "403".
        kind, remedy = StorageError, f"Check that the credentials are still valid and the clock is right, {_RUN_AGAIN}"
    # S3 answers NoSuchUpload when a client repeats the last request of an upload. s3fs takes that for a missing file.
    elif isinstance(error, FileNotFoundError) and code != "NoSuchUpload":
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
        kind, remedy = StorageError, f"Check the storage, {_RUN_AGAIN}"
    return kind(f"{attempt}: {describe_cause(error, path, fs.storage_options)}", remedy)
