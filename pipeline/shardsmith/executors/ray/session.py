"""Start a private Ray instance that talks to this machine only, or join a user's cluster as it is."""

import importlib
import os
import secrets
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import version
from typing import Any

from shardsmith.core.errors import ConfigError, StorageError, redact

# Under strace, `start` uses only loopback on each of these. Ray 2.52 and 2.53 also bind to every interface.
# docs/internals/development.md says how to check a new release.
_CHECKED_RELEASES = (
    "2.54.0 2.54.1 2.55.0 2.55.1 2.56.0 2.56.1 2.57.0 2.57.1 2.58.0 2.58.1 2.58.2 2.59.0 2.60.0 2.60.1 2.61.0"
)
# Only unit descriptions, outcomes and one copy of the task pass through the object store.
_OBJECT_STORE_BYTES = 512 << 20
# `ray.init` reports trouble with many classes, a bare `Exception` among them. These mean that we called it wrongly.
_WRONG_CALL = (TypeError, LookupError, AttributeError, NameError)


def can_start() -> bool:
    """Return whether the installed Ray is known to start safely."""
    return version("ray") in _CHECKED_RELEASES.split()


def refuse_unchecked_release() -> None:
    if not can_start():
        raise ConfigError(
            f"shardsmith does not start a private instance of Ray {version('ray')}, because that release is not "
            "known to stay off the network. Use --executor local, join a cluster with --ray-address, "
            f"or install ray=={_CHECKED_RELEASES.split()[-1]}."
        )


@contextmanager
def loopback_only() -> Iterator[dict[str, Any]]:
    """Inside this block Ray starts safely, if it is given the options that are yielded.

    A plain `ray.init()` listens on every interface and calls cloud metadata addresses, even with
    usage statistics off. The variables are read when Ray is imported, and stay set for its workers.
    """
    if "ray" in sys.modules:
        raise RuntimeError("Ray was imported before its environment was made safe")
    os.environ.update(
        RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
        RAY_USAGE_STATS_ENABLED="0",
        RAY_DATA_USAGE_DISABLED="1",
        RAY_ENABLE_UV_RUN_RUNTIME_ENV="0",
        RAY_AUTH_MODE="token",
        RAY_AUTH_TOKEN=secrets.token_hex(32),
    )
    from ray._private.node import Node

    # The API server makes those calls, and starts even without a dashboard. If Ray moves this method, reading it fails.
    start_api_server = Node.start_api_server
    Node.start_api_server = lambda *_, **__: None  # type: ignore[method-assign]
    try:
        # Naming the accelerators keeps Ray from asking the cloud what there is.
        yield {"include_dashboard": False, "num_gpus": 0, "resources": {"TPU": 0}}
    finally:
        Node.start_api_server = start_api_server  # type: ignore[method-assign]


def start(cpus: int, folder: str) -> None:
    """Start a private instance, in a process that exists for nothing else."""
    with loopback_only() as safe:
        import ray

        # Most of `init` is waiting for other processes.
        importing = threading.Thread(target=importlib.import_module, args=["ray.data"])
        importing.start()
        try:
            ray.init(address="local", num_cpus=cpus, object_store_memory=_OBJECT_STORE_BYTES, _temp_dir=folder, **safe)
        except _WRONG_CALL:
            raise
        except Exception as error:
            raise StorageError(
                f"Ray could not start: {_briefly(error)} Check the memory and TMPDIR, or use --executor local."
            ) from None
        importing.join()


def join(address: str) -> None:
    import ray

    try:
        ray.init(address=address)
    except _WRONG_CALL:
        raise
    except Exception as error:
        raise StorageError(
            f"Cannot join the Ray cluster at {address}: {_briefly(error)} "
            "Check that it runs this version of Ray and Python, and RAY_AUTH_TOKEN if it needs one."
        ) from None


def _briefly(error: Exception) -> str:
    return " ".join(redact(str(error)).split())[:300]


def leave() -> None:
    """Send the last counts to the cluster's metrics."""
    import ray

    ray.shutdown()
