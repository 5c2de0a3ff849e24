"""A file system's failure as an error of ours: of the right kind, with a remedy, and without credentials."""

import errno
import re
from collections.abc import Iterator, Mapping
from typing import Any

from fsspec.implementations.local import LocalFileSystem

from shardsmith.errors import ConfigError, ShardsmithError, StorageError, redact

# botocore's errors, by name, so that a local run need not import it.
_SETUP_ERRORS = {"NoCredentialsError", "PartialCredentialsError", "ProfileNotFound", "ParamValidationError"}
_SETUP_ERRNOS = {errno.EROFS, errno.ENOTDIR, errno.EEXIST, errno.EISDIR, errno.ENAMETOOLONG, errno.EXDEV}
_SECRET_OPTION = re.compile("key|secret|token|password|credential|connection_string", re.IGNORECASE)


def explained(error: Exception, attempt: str, fs: Any, refused: type[ShardsmithError]) -> ShardsmithError:
    """`refused` is for a missing or forbidden file."""
    is_local = isinstance(fs, LocalFileSystem)
    kind: type[ShardsmithError] = refused
    # The retry of an upload whose last answer was lost. s3fs takes it for a missing file.
    if isinstance(error, FileNotFoundError) and "NoSuchUpload" not in str(error.__cause__):
        remedy = "Check the path, or create the bucket." if not is_local else "Check the path."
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
    cause = redact(getattr(error, "strerror", None) or str(error) or type(error).__name__).rstrip(".")
    for secret in _secrets(fs.storage_options):
        cause = re.sub(rf"(?<!\w){re.escape(secret)}(?!\w)", "***", cause)
    return kind(f"{attempt}: {' '.join(cause.split())}. {remedy}")


def _secrets(options: Mapping[str, Any]) -> Iterator[str]:
    for name, value in options.items():
        if isinstance(value, Mapping):
            yield from _secrets(value)
        elif isinstance(value, str) and value and _SECRET_OPTION.search(name):
            yield value
