"""The program that holds a Ray session for one run, in a process of its own.

Starting Ray sets variables and signal handlers, prints from C++, and is safe only if Ray has not been
imported yet. None of that may touch a caller's process. Requests come on stdin, pickled, and outcomes
leave on stdout. When stdin closes, the run is over or its process has died, and everything here ends.
"""

import os
import pickle
import queue
import shutil
import sys
import tempfile
import threading
import traceback
from contextlib import suppress

import psutil

from shardsmith.errors import ShardsmithError
from shardsmith.execution import ray_session
from shardsmith.execution.ray_data import Work, map_on_actors
from shardsmith.tuning import tune_process

# Ray's sockets live below its folder, and their paths may have 107 bytes.
_LONGEST_FOLDER = 30


def main() -> None:
    tune_process()
    results = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    address, cpus = pickle.load(sys.stdin.buffer)
    short = len(tempfile.gettempdir()) + len("/ray-12345678") <= _LONGEST_FOLDER
    folder = tempfile.mkdtemp(prefix="ray-", dir=None if short else "/tmp")
    inbox: queue.Queue[Work] = queue.Queue()
    threading.Thread(target=_listen, args=(inbox, folder, address is None)).start()
    try:
        if address:
            ray_session.join(address)
        else:
            ray_session.start(cpus, folder)
        for done in map_on_actors(inbox.get()):
            pickle.dump(done, results)
            results.flush()
    except ShardsmithError as error:
        pickle.dump(pickle.dumps(error), results)
    except Exception:
        traceback.print_exc()
    finally:
        results.close()


def _listen(inbox: "queue.Queue[Work]", folder: str, private: bool) -> None:
    with suppress(EOFError, pickle.UnpicklingError):
        while True:
            inbox.put(pickle.load(sys.stdin.buffer))
    # Nothing in a private instance needs saving, and Ray's orderly shutdown takes over a second.
    while private and (started := [p for p in psutil.Process().children(recursive=True) if _is_running(p)]):
        for process in started:
            with suppress(psutil.Error):
                process.kill()
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(0)


def _is_running(process: psutil.Process) -> bool:
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


if __name__ == "__main__":
    main()
