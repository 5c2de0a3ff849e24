"""Make requests to S3 and to web servers under a `Meter`.

Both clients are built on aiohttp, whose own limits are of no use here: one ends a long and healthy transfer,
and the other is satisfied by one byte now and then. So the clients get sockets that count their bytes.
"""

import asyncio
import os
import socket
from contextvars import ContextVar
from typing import Any

from fsspec import asyn

from shardsmith.storage.stalls import Meter, stall_seconds

# One upload takes all 10 that botocore has by default, and whatever else is due would wait for its end.
_S3_CONNECTIONS = 128
_SECONDS_FOR_A_RETRY = 5

_current: ContextVar[Meter | None] = ContextVar("meter", default=None)

# Older releases of fsspec leave a forked process with an event loop that no thread runs, so every request would hang.
if not hasattr(asyn, "reset_after_fork"):
    os.register_at_fork(after_in_child=asyn.reset_lock)


class _Unwatched(Meter):
    """Measures a request made inside a chained URL. No thread of ours waits on it, so the meter itself raises."""

    def add(self, size: int) -> None:
        super().add(size)
        if size and self.has_stalled():
            raise TimeoutError(self.describe_stall())


class _Socket(socket.socket):
    """Counts its bytes. Connections are reused, so it reports to the meter of the request that it sent last."""

    _meter: Meter | None = None

    def _count_sent(self, size: int) -> int:
        self._meter = _current.get()
        return self._count(size)

    def _count(self, size: int) -> int:
        if self._meter:
            self._meter.add(size)
        return size

    def send(self, *arguments: Any) -> int:
        return self._count_sent(super().send(*arguments))

    def sendmsg(self, *arguments: Any) -> int:
        return self._count_sent(super().sendmsg(*arguments))

    def recv(self, *arguments: Any) -> bytes:
        data = super().recv(*arguments)
        self._count(len(data))
        return data

    def recv_into(self, *arguments: Any, **options: Any) -> int:
        return self._count(super().recv_into(*arguments, **options))


def _open_socket(address: tuple[Any, ...]) -> socket.socket:
    if meter := _current.get():
        meter.note_connection()
    family, kind, protocol, *_ = address
    return _Socket(family, kind, protocol)


def _s3_session(**options: Any) -> Any:
    from aiobotocore.httpsession import AIOHTTPSession

    # Older releases of aiobotocore refuse a socket factory in their config, but their sessions pass it on.
    options["connector_args"] = {**(options.get("connector_args") or {}), "socket_factory": _open_socket}
    return AIOHTTPSession(**options)


async def _http_client(**options: Any) -> Any:
    import aiohttp

    async def on_request(*_: object) -> None:
        if _current.get() is None or isinstance(_current.get(), _Unwatched):
            _current.set(_Unwatched(stall_seconds()))

    async def on_answer(*_: object) -> None:
        if meter := _current.get():
            meter.note_answer()

    async def on_failure(_session: object, _context: object, failure: Any) -> None:
        # fsspec would take aiohttp's own exception for a missing file.
        if isinstance(meter := _current.get(), _Unwatched) and isinstance(failure.exception, TimeoutError):
            raise meter.stalled(f"Cannot read {failure.url}")

    trace = aiohttp.TraceConfig()
    trace.on_request_exception.append(on_failure)
    trace.on_request_start.append(on_request)
    trace.on_request_end.append(on_answer)
    trace.on_request_redirect.append(on_answer)
    # These limits end a silence inside a chained URL. Anywhere else, the meter gives up first.
    seconds = stall_seconds() * 1.25
    options.setdefault("timeout", aiohttp.ClientTimeout(total=None, sock_connect=seconds, sock_read=seconds))
    options["trace_configs"] = [trace, *options.get("trace_configs", [])]
    return aiohttp.ClientSession(connector=aiohttp.TCPConnector(socket_factory=_open_socket), **options)


def metered_options(protocol: str, options: dict[str, Any]) -> dict[str, Any]:
    """Return the storage options with our counting sockets added. The user's own options win."""
    config = options.get("config_kwargs", {})
    # Another session class may not be built on aiohttp.
    if protocol in ("s3", "s3a") and isinstance(config, dict) and "http_session_cls" not in config:
        if "socket_factory" in (config.get("connector_args") or {}):
            return options
        config = {"max_pool_connections": _S3_CONNECTIONS, **config, "http_session_cls": _s3_session}
        return options | {"config_kwargs": config}
    if protocol in ("http", "https") and "connector" not in (options.get("client_kwargs") or ()):
        return {"get_client": _http_client, **options}
    return options


def request(fs: Any, attempt: str, method: str, *arguments: Any, **options: Any) -> Any:
    """Call a method of a file system. If its sockets are ours, raise `Stalled` once the call makes no headway."""
    config = fs.storage_options.get("config_kwargs")
    config = config if isinstance(config, dict) else {}
    is_ours = config.get("http_session_cls") is _s3_session
    if not (is_ours or fs.storage_options.get("get_client") is _http_client):
        return getattr(fs, method)(*arguments, **options)
    seconds = stall_seconds()
    # A user who has given the S3 client more time means it.
    for name in "connect_timeout", "read_timeout":
        if isinstance(config.get(name), int | float):
            seconds = max(seconds, config[name] + _SECONDS_FOR_A_RETRY)
    # The server is not to blame while a request waits for credentials, or for a free connection.
    meter = Meter(seconds, is_queued=True)

    # The two futures refer to each other, so a result of many megabytes in them would wait for the garbage collector.
    results: list[Any] = []

    async def metered() -> None:
        _current.set(meter)
        results.append(await getattr(fs, f"_{method}")(*arguments, **options))

    done = asyncio.run_coroutine_threadsafe(metered(), fs.loop)
    try:
        meter.wait_for(done, attempt)
    finally:
        done.cancel()
    return results.pop()
