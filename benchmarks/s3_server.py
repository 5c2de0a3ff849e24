"""A SeaweedFS server on loopback, for as long as a benchmark needs it."""

import os
import secrets
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

import s3fs

BUCKET = "bench"
_PORTS = [f"-{part}.port{kind}" for part in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")]
_START_SECONDS = 90


@contextmanager
def seaweedfs() -> Iterator[Any]:
    """Yields its file system, with `BUCKET` in it. Meanwhile, child processes find it through the AWS variables."""
    with ExitStack() as stack:
        ports = [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in _PORTS]
    variables = {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{ports[0]}",
        "AWS_ACCESS_KEY_ID": "bench",
        "AWS_SECRET_ACCESS_KEY": secrets.token_hex(16),
        "AWS_EC2_METADATA_DISABLED": "true",
    }
    with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ, variables):
        command = ["weed", "server", f"-dir={folder}", "-ip=127.0.0.1", "-s3", "-s3.port.iceberg=0"]
        command += ["-master.volumeSizeLimitMB=256", "-volume.max=100"]
        command += [f"{name}={port}" for name, port in zip(_PORTS, ports, strict=True)]
        with Path(folder, "log").open("w") as log, subprocess.Popen(command, stdout=log, stderr=log) as server:
            try:
                yield _once_ready(server, variables["AWS_ENDPOINT_URL"])
            finally:
                server.kill()


def _once_ready(server: subprocess.Popen[bytes], endpoint: str) -> Any:
    fs = s3fs.S3FileSystem(endpoint_url=endpoint, use_listings_cache=False)
    deadline = time.monotonic() + _START_SECONDS
    while True:
        try:
            fs.makedirs(BUCKET, exist_ok=True)
            # Buckets can be made before there is a volume to write to.
            fs.pipe_file(f"{BUCKET}/ready", b"1")
            return fs
        except Exception:
            if time.monotonic() > deadline or server.poll() is not None:
                raise
            time.sleep(0.5)
