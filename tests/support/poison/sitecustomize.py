"""With this folder on PYTHONPATH, a process that encodes certain words really crashes, as native code may."""

import ctypes
import os
import resource
import signal
import sys
import time
from importlib.machinery import PathFinder
from pathlib import Path


def wait_for_four_actors(folder):
    """Leave this actor's mark in the folder, and hold its core until there are four marks or time is up."""
    Path(folder, str(os.getpid())).touch()
    while len(list(Path(folder).iterdir())) < 4 and time.time() < Path(folder).stat().st_mtime + 120:
        time.sleep(0.1)


def poisoned(encode):
    def crashing(self, batch, ledger):
        texts = batch.rows["text"].to_pylist()
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        if any("SEGFAULT-HERE" in text for text in texts):
            ctypes.string_at(0)
        if any("KILLED-HERE" in text for text in texts):
            os.kill(os.getpid(), signal.SIGKILL)
        if any("KILLS-ITS-ACTOR" in text for text in texts):
            os.kill(os.getppid() if "isolation" in sys.argv[0] else os.getpid(), signal.SIGKILL)
            time.sleep(60)
        if any("EXHAUSTS-MEMORY" in text for text in texts):
            bytearray(1 << 60)
        if sum("ONLY-TOGETHER" in text for text in texts) > 1:
            os.abort()
        if texts and texts[0].startswith("MEET-IN ") and "default_worker" in sys.argv[0]:
            wait_for_four_actors(texts[0].removeprefix("MEET-IN "))
        return encode(self, batch, ledger)

    return crashing


class Finder:
    def find_spec(self, name, path, target=None):
        if name != "shardsmith.tokenizer.encoder":
            return None
        spec = PathFinder.find_spec(name, path)
        execute = spec.loader.exec_module

        def execute_and_poison(module):
            execute(module)
            module.Encoder.encode = poisoned(module.Encoder.encode)

        spec.loader.exec_module = execute_and_poison
        return spec


sys.meta_path.insert(0, Finder())
