"""Turn a URL or a local path into a file system and a path on it."""

import os
import re
import weakref
from collections.abc import Mapping
from typing import Any

import fsspec
from fsspec.implementations.local import LocalFileSystem

from shardsmith.core.errors import ConfigError, StorageError, passed_through
from shardsmith.core.redaction import redact_url
from shardsmith.storage.failures import describe_cause, is_network_trouble
from shardsmith.storage.hub import HubFileSystem, is_hub_repository
from shardsmith.storage.metering import metered_options

# A forked process, such as a DataLoader's worker, shares its parent's connections. If it dropped a client that it
# inherited, the client's finalizer would try to close them, and print a traceback.
_clients: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
_clients_at_a_fork: dict[int, Any] = {}
os.register_at_fork(before=lambda: _clients_at_a_fork.update(_clients))


def open_url(url: str, options: Mapping[str, Any]) -> tuple[Any, str]:
    if re.match(r"s3a?://([^/]*:.*|[^/?]*)@", url):
        raise ConfigError("An S3 URL cannot hold credentials. Use the AWS variables or the storage options.")
    if scheme := re.match(r"(\w\w+):/(?!/)", url):
        raise ConfigError(f"A URL starts with {scheme[1]}://, not {scheme[0]}. In Python, give a str and not a Path.")
    _refuse_unusable(url)
    if is_hub_repository(url):
        return HubFileSystem(url, options), url.removeprefix("hf://").rstrip("/")
    options = _with_our_options(url, options)
    try:
        fs, path = fsspec.core.url_to_fs(url, **options)
    except Exception as error:
        if not passed_through(error, ["fsspec"]):
            raise
        # Some file systems connect at once, and an archive is read at once.
        attempt = f"Cannot open {redact_url(url)} ({describe_cause(error, url, options)})."
        if is_network_trouble(error):
            raise StorageError(f"{attempt} Check the server, then run again.") from None
        raise ConfigError(f"{attempt} Check the URL and its options.") from None
    if fs.async_impl:
        _clients[id(fs)] = fs
    return fs, path.rstrip("/") or path


def _with_our_options(url: str, given: Mapping[str, Any]) -> dict[str, Any]:
    first, *inner = (fsspec.utils.get_protocol(link + "://") for link in url.split("::"))
    options = metered_options(first, {"use_listings_cache": False, **given})
    # In a chained URL, the options of each inner file system stand under its protocol.
    for protocol in inner:
        if isinstance(own := options.get(protocol, {}), dict) and (metered := metered_options(protocol, own)):
            options[protocol] = metered
    return options


def _refuse_unusable(url: str) -> None:
    try:
        is_usable = b"\0" not in os.fsencode(url)
    except UnicodeEncodeError:
        is_usable = False
    if not is_usable:
        raise ConfigError(f"The path {redact_url(url)!r} holds a character that no path can have. Correct it.")
    # A local path is printed as it is, so one that only looks like a URL with a query must not get that far.
    if not is_remote(url) and redact_url(url) != url and not os.path.lexists(url.partition("://")[2]):
        raise ConfigError(f"{redact_url(url)} is a local path, and cannot have a query or a user. Remove that part.")


def is_remote(url: str) -> bool:
    return fsspec.utils.get_protocol(url) not in LocalFileSystem.protocol
