"""A Ray head with the Jobs API. Some of its agents bind every interface, so its network has only loopback."""

import json
import os
import secrets
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil

_METRICS_PORT = 8080
UNSHARE = ["unshare", "--net", *(["--map-root-user"] if os.geteuid() else [])]
_NSENTER = ["nsenter", "--net", *(["--user", "--preserve-credentials"] if os.geteuid() else [])]
# This program does `ip link set lo up` without iproute2. It then holds the namespace open until its stdin closes.
_HOLD = """
import fcntl, socket, struct, sys
SIOCSIFFLAGS, IFF_UP = 0x8914, 1
fcntl.ioctl(socket.socket(), SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))
print("up", flush=True)
sys.stdin.read()
"""
_GET = """
import os, sys, urllib.request as web
headers = {"Authorization": "Bearer " + os.environ["RAY_AUTH_TOKEN"]}
print(web.urlopen(web.Request(sys.argv[1], headers=headers)).read().decode())
"""


def wait_for(condition, seconds=180):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "It did not happen in time"
        time.sleep(0.1)
    return value


class Head:
    """A running Ray head. `env` is the environment for a client, and the head also gets `variables`."""

    def __init__(self, folder: Path, **variables):
        self.folder = folder
        # Without this file in its HOME, a head asks cloud metadata services.
        (folder / "ray_bootstrap_config.yaml").write_text("{}")
        self.env = os.environ | {
            "HOME": str(folder),
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",
            "RAY_DATA_USAGE_DISABLED": "1",
            "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
        }
        pipe = subprocess.PIPE
        self._network = subprocess.Popen([*UNSHARE, sys.executable, "-c", _HOLD], stdin=pipe, stdout=pipe)
        assert self._network.stdout.readline() == b"up\n"
        command = ["ray", "start", "--head", "--block", "--num-cpus=2", "--num-gpus=0", '--resources={"TPU": 0}']
        command += [f"--object-store-memory={128 << 20}", f"--temp-dir={folder}", "--disable-usage-stats"]
        command += [f"--metrics-export-port={_METRICS_PORT}"]
        with (folder / "output").open("w") as log:
            self.process = self.start(*command, stdout=log, stderr=log, env=variables)

    def wait_until_ready(self):
        wait_for(lambda: (self.folder / "ray_current_cluster").exists() or self.process.poll() is not None)
        assert self.process.poll() is None, (self.folder / "output").read_text()

    def start(self, *command, env=None, stdout=subprocess.PIPE, stderr=subprocess.PIPE, **options):
        words = [*_NSENTER, f"--target={self._network.pid}", *map(str, command)]
        return psutil.Popen(words, env=self.env | (env or {}), stdout=stdout, stderr=stderr, text=True, **options)

    def run(self, *command, **options):
        process = self.start(*command, **options)
        stdout, stderr = process.communicate(timeout=300)
        return subprocess.CompletedProcess(command, process.returncode, stdout, stderr)

    def _fetch(self, port, path):
        done = self.run(sys.executable, "-c", _GET, f"http://127.0.0.1:{port}{path}")
        assert done.returncode == 0, done.stderr
        return done.stdout

    def get(self, path):
        return json.loads(self._fetch(8265, path))

    def metrics(self):
        return self._fetch(_METRICS_PORT, "/metrics")

    def descendants(self, word):
        """Return the live processes of this cluster that have the word in their command line."""
        found = []
        for process in self.process.children(recursive=True):
            with suppress(psutil.Error):
                found += [process] if word in " ".join(process.cmdline()) else []
        return found

    def close(self):
        with suppress(psutil.Error):
            for process in [self.process, *self.process.children(recursive=True)]:
                with suppress(psutil.Error):
                    process.kill()
        self.process.wait()
        self._network.communicate()
