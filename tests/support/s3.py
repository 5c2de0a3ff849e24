"""A real S3 server on loopback, and a proxy that makes it slow or unreliable."""

import http.client
import http.server
import os
import shutil
import socket
import struct
import subprocess
import sys
import threading
import time
import uuid
from collections import Counter
from contextlib import ExitStack, suppress
from pathlib import Path

from tests.support import MATERIAL


def keep_off_real_clouds():
    """Replace the shell's cloud, Ray and fsspec variables, so that no test can reach a real cloud or cluster."""
    for name in [name for name in os.environ if name.startswith(("AWS_", "AZURE_", "GCE_", "RAY_", "FSSPEC_"))]:
        del os.environ[name]
    os.environ.update(
        AWS_ACCESS_KEY_ID="test-access-key",
        AWS_SECRET_ACCESS_KEY="test-secret-key",
        AWS_ENDPOINT_URL="http://127.0.0.1:9",
        AWS_DEFAULT_REGION="us-east-1",
        AWS_EC2_METADATA_DISABLED="true",
        # Without these, gcsfs and adlfs may ask a metadata address, and gcsfs asks Google about each bucket by gRPC.
        AZURE_STORAGE_ANON="true",
        GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT="false",
        GCSFS_NO_TELEMETRY="1",
        NO_GCE_CHECK="true",
        STORAGE_EMULATOR_HOST="http://127.0.0.1:9",
        TIKTOKEN_CACHE_DIR=str(MATERIAL / "tiktoken"),
    )


def free_ports(count):
    with ExitStack() as stack:
        sockets = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [server.getsockname()[1] for server in sockets]


class S3Server:
    """An S3 server for the length of a `with` block: SeaweedFS if it is installed, and otherwise moto."""

    def __init__(self, folder):
        self.checks_keys = bool(weed := shutil.which("weed"))
        assert weed or not os.environ.get("CI"), "CI must test against SeaweedFS"
        names = [f"-{part}.port{kind}" for part in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")]
        ports = free_ports(len(names))
        self.endpoint = f"http://127.0.0.1:{ports[0]}"
        if weed:
            command = [weed, "server", f"-dir={folder}", "-ip=127.0.0.1", "-s3", "-s3.port.iceberg=0"]
            command += ["-master.volumeSizeLimitMB=64", "-volume.max=500"]
            command += [f"{name}={port}" for name, port in zip(names, ports, strict=True)]
        else:
            command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(ports[0])]
        with Path(folder, "log").open("w") as log:
            self.process = subprocess.Popen(command, stdout=log, stderr=log)

    def __enter__(self):
        try:
            self._wait_until_ready()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()

    def _wait_until_ready(self):
        import s3fs

        self.fs = s3fs.S3FileSystem(endpoint_url=self.endpoint, use_listings_cache=False)
        deadline = time.monotonic() + 90
        while True:
            try:
                return self.fs.pipe_file(f"{self.bucket()}/ready", b"1")
            except Exception:
                if time.monotonic() > deadline or self.process.poll() is not None:
                    raise
                time.sleep(0.5)

    def bucket(self):
        self.fs.mkdir(name := f"bucket-{uuid.uuid4().hex[:12]}")
        return name

    @property
    def env(self):
        return os.environ | {"AWS_ENDPOINT_URL": self.endpoint}


FAULTS = ["500", "slow_down", "cut_before", "cut_after", "cut_in_body"]
_ERRORS = {
    "500": (500, "InternalError"),
    "slow_down": (503, "SlowDown"),
    "refuse": (400, "InvalidRequest"),
    "denied": (403, "AccessDenied"),
    "expired": (400, "ExpiredToken"),
    "skewed": (403, "RequestTimeTooSkewed"),
    "unknown_key": (403, "InvalidAccessKeyId"),
    "unsupported": (501, "NotImplemented"),
}


class Proxy(http.server.ThreadingHTTPServer):
    """A proxy for an S3 server. `fault(method, path)` may spoil a request.

    It then returns one of `FAULTS` or `_ERRORS`, or "flip" to change a bit of the answer.
    """

    request_queue_size = 256

    def __init__(self, server, fault=lambda *_: None, delay=0.0, has_conditions=True):
        super().__init__(("127.0.0.1", 0), _Forward)
        self.upstream, self.fault, self.delay = server.endpoint.removeprefix("http://"), fault, delay
        self.requests, self.faults = [], Counter()
        self.body_sizes = []
        self.url, self.has_conditions = f"http://127.0.0.1:{self.server_port}", has_conditions
        self.env = os.environ | {"AWS_ENDPOINT_URL": self.url}
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def handle_error(self, *_):
        pass  # Clients are killed in mid-request.


class _Forward(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def setup(self):
        super().setup()
        self.upstream = http.client.HTTPConnection(self.server.upstream)

    def finish(self):
        self.upstream.close()
        super().finish()

    def forward(self):
        size = int(self.headers.get("Content-Length", 0))
        body = self.rfile.read(size)
        self.server.requests.append((self.command, self.path))
        self.server.faults[fault := self.server.fault(self.command, self.path)] += 1
        time.sleep(self.server.delay)
        if fault == "cut_before" or len(body) < size:
            return self.cut()
        if "If-None-Match" in self.headers and not self.server.has_conditions:
            fault = "unsupported"
        if fault in _ERRORS:
            status, code = _ERRORS[fault]
            data = f"<Error><Code>{code}</Code><Message>Injected</Message></Error>".encode()
            return self.answer(status, [("Content-Length", len(data))], data)
        self.upstream.request(self.command, self.path, body, {k: v for k, v in self.headers.items() if k != "Expect"})
        response = self.upstream.getresponse()
        data = response.read()
        self.server.body_sizes.append(len(data))
        if fault == "flip":
            data = bytes([data[0] ^ 1]) + data[1:]
        # The server has done the work, and the client never learns so.
        if fault == "cut_after":
            return self.cut()
        headers = [(k, v) for k, v in response.getheaders() if k.lower() != "transfer-encoding"]
        headers += [] if response.getheader("Content-Length") else [("Content-Length", len(data))]
        self.answer(response.status, headers, data[: len(data) // 2] if fault == "cut_in_body" else data)
        return self.cut() if fault == "cut_in_body" else None

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = forward

    def answer(self, status, headers, data):
        self.send_response_only(status)
        for header in headers:
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else data)

    def cut(self):
        self.close_connection = True
        with suppress(OSError):
            self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            self.connection.shutdown(socket.SHUT_RDWR)
