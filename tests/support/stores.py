"""A folder on each kind of storage: a disk, S3, and emulators of GCS and Azure on loopback."""

import base64
import os
import shutil
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from dataclasses import dataclass, field

import fsspec
import pytest

from tests.support.s3 import free_ports

_AZURE_KEY = base64.b64encode(b"the key of the test account").decode()
# The emulator's server keeps a queue of five connections, and a client that finds it full waits for seconds.
_GCS_EMULATOR = """
import http.server, sys
from gcp_storage_emulator.__main__ import main

http.server.HTTPServer.request_queue_size = 256
main(sys.argv[1:])
"""


@dataclass(frozen=True)
class Store:
    """A folder, and a client for it that is not shardsmith's."""

    url: str
    options: dict = field(default_factory=dict)

    def __truediv__(self, name):
        return Store(f"{self.url}/{name}", self.options)

    def _open(self):
        return fsspec.url_to_fs(self.url, use_listings_cache=False, **self.options)

    @property
    def reading(self):
        return {"input_storage_options": self.options}

    @property
    def writing(self):
        return {"output_storage_options": self.options}

    def put(self, name, data):
        fs, path = self._open()
        if "://" not in self.url:
            fs.makedirs(os.path.dirname(f"{path}/{name}"), exist_ok=True)  # noqa: PTH120
        fs.pipe_file(f"{path}/{name}", data)

    def names(self):
        fs, path = self._open()
        return sorted(name.removeprefix(f"{path}/") for name in fs.find(path))

    def contents(self):
        fs, path = self._open()
        return {name: fs.cat_file(f"{path}/{name}") for name in self.names()}


@contextmanager
def _serving(command, port, folder, **variables):
    with (folder / "log").open("w") as log:
        process = subprocess.Popen(command, cwd=folder, stdout=log, stderr=log, env=os.environ | variables)
    try:
        deadline = time.monotonic() + 90
        while not _accepts(port):
            assert process.poll() is None and time.monotonic() < deadline, (folder / "log").read_text()
            time.sleep(0.1)
        yield
    finally:
        process.kill()
        process.wait()


def _accepts(port):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0


@contextmanager
def gcs_emulator(folder):
    """gcp-storage-emulator. It ignores the condition of a conditional write, and it takes any credentials."""
    [port] = free_ports(1)
    arguments = ["start", "--host=127.0.0.1", f"--port={port}", "--in-memory", "--quiet", "--default-bucket=tests"]
    with _serving([sys.executable, "-c", _GCS_EMULATOR, *arguments], port, folder):
        yield Store("gs://tests", {"endpoint_url": f"http://127.0.0.1:{port}", "token": "anon", "project": "tests"})


@contextmanager
def azure_emulator(folder):
    """Azurite, in the release that .ci/run installs, which is the last one without telemetry."""
    if not (program := shutil.which("azurite-blob")):
        assert not os.environ.get("CI"), "CI must test against Azurite"
        pytest.skip("Azurite is not on the PATH. .ci/run shows how to install it.")
    [port] = free_ports(1)
    command = [program, "--blobHost", "127.0.0.1", "--blobPort", str(port), "--skipApiVersionCheck", "--silent"]
    if "disableTelemetry" in subprocess.run([program, "--help"], capture_output=True, text=True, check=True).stdout:
        command.append("--disableTelemetry")
    account = f"AccountName=tests;AccountKey={_AZURE_KEY};BlobEndpoint=http://127.0.0.1:{port}/tests"
    with _serving([*command, "--inMemoryPersistence"], port, folder, AZURITE_ACCOUNTS=f"tests:{_AZURE_KEY}"):
        store = Store("az://data", {"connection_string": f"DefaultEndpointsProtocol=http;{account}"})
        fsspec.filesystem("az", **store.options).mkdir("data")
        yield store
