"""Kill parts of a run at random moments, and start it again until it is complete, as a scheduler would."""

import json
import random
import subprocess
import time
from collections import Counter
from contextlib import suppress

import psutil

from tests.support import COMMAND
from tests.support.ray_cluster import replace_node

VICTIMS = ("driver", "ray_driver", "actor", "node")


def running(processes):
    found = []
    for process in processes:
        with suppress(psutil.Error):
            if process.status() != psutil.STATUS_ZOMBIE:
                found.append(process)
    return found


def actors(process):
    found = []
    for child in process.children(recursive=True):
        with suppress(psutil.Error):
            if "MapWorker" in " ".join(child.cmdline()):
                found.append(child)
    return found


def stored(s3, folder):
    """Return the bytes of every file of an output on S3, by relative path."""
    files = s3.fs.cat([path for path, info in s3.fs.find(folder, detail=True).items() if info["type"] == "file"])
    return {path.removeprefix(f"{folder}/"): data for path, data in files.items()}


def _kill(victim, run, cluster, seeded):
    """Kill one victim of this kind. Return False if none is running."""
    if victim == "node":
        if not actors(cluster.process):
            return False
        cluster.call(replace_node, seeded.randrange(2))
        return True
    with suppress(psutil.Error, IndexError):
        seeded.choice({"actor": actors(cluster.process), "driver": [run], "ray_driver": run.children()}[victim]).kill()
        return True
    return False


def storm(arguments, cluster, victims, seed, seconds, ready=lambda: True):
    """Run until a run succeeds, and kill each victim up to `seconds` after `ready` returns True.

    Return the last result, the count of each kind of kill, and the exit code of each run.
    """
    seeded, waiting, kills, endings = random.Random(seed), list(victims), Counter(), []
    command = [*COMMAND, "run", *map(str, arguments), "--json", "--ray-address", cluster.address]
    while not endings or endings[-1] != 0:
        run = psutil.Popen(command, env=cluster.env, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
        due = None
        while waiting and run.poll() is None:
            if due is None and ready():
                due = time.monotonic() + seeded.uniform(0, seconds)
            if due and time.monotonic() > due and _kill(waiting[0], run, cluster, seeded):
                victim, due = waiting.pop(0), None
                kills[victim] += 1
                if victim.endswith("driver"):
                    break
            time.sleep(0.02)
        answer, log = run.communicate(timeout=600)
        endings.append(run.returncode)
        assert run.returncode in (0, 3, -9) and "Traceback" not in log, log
        assert len(endings) <= len(victims) + 1, log
    return json.loads(answer), kills, endings
