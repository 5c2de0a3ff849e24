"""With this folder on PYTHONPATH, a process that encodes certain words really crashes, as native code may."""

import ctypes
import os
import resource
import signal
import sys
import time
from importlib.machinery import PathFinder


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
