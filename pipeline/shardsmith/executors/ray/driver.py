"""The program that holds a Ray session for one run, in a process of its own.

Starting Ray sets variables and signal handlers, prints from C++, and is safe only if Ray has not been
imported yet. None of that may touch a caller's process. When the parent hangs up, the run is over or
its process has died, and everything here ends.
"""

import shutil
import tempfile
import threading
from contextlib import suppress

import psutil

from shardsmith.core.errors import StorageError, classify, passed_through
from shardsmith.core.process import tune_process
from shardsmith.executors.child import ParentConnection
from shardsmith.executors.ray import session
from shardsmith.executors.ray.actor_pool import map_on_actors

# Ray's sockets live below its folder, and their paths may have 107 bytes.
_LONGEST_FOLDER = 30


def main() -> None:
    tune_process()
    short = len(tempfile.gettempdir()) + len("/ray-12345678") <= _LONGEST_FOLDER
    folder = tempfile.mkdtemp(prefix="ray-", dir=None if short else "/tmp")
    private = threading.Event()
    parent = ParentConnection(lambda: _clean_up(folder, private.is_set()))
    address, cpus = parent.receive()
    try:
        if address:
            session.join(address)
        else:
            private.set()
            session.start(cpus, folder)
        last = False
        while not last:
            work, last = parent.receive()
            for done in map_on_actors(work):
                parent.send(done)
            if last and address:
                session.leave()
            parent.send(None)
    except (KeyboardInterrupt, SystemExit):
        # Ray turns SIGTERM into SystemExit. The parent reports an early end as trouble with the cluster.
        raise
    except BaseException as error:
        parent.send(_explain(error))
    finally:
        parent.hang_up()


def _explain(error: BaseException) -> Exception:
    # Ray reports some losses of its cluster with Python's own exceptions.
    if isinstance(error, OSError) and passed_through(error, ["ray"]):
        return StorageError(f"Ray stopped early ({error}). Run again; finished work is kept.")
    return classify(error)


def _clean_up(folder: str, private: bool) -> None:
    # Nothing in a private instance needs saving, and Ray's orderly shutdown takes over a second.
    while private and (started := [p for p in psutil.Process().children(recursive=True) if _is_running(p)]):
        for process in started:
            with suppress(psutil.Error):
                process.kill()
    shutil.rmtree(folder, ignore_errors=True)


def _is_running(process: psutil.Process) -> bool:
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


if __name__ == "__main__":
    main()
