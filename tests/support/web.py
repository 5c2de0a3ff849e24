"""A web server on loopback that serves files from memory, as well or as badly as a test asks."""

import http.server
import os
import re
import socket
import struct
import threading
from contextlib import suppress


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def log_message(self, *_):
        pass

    def answer(self):
        server, data = self.server, self.server.files.get(self.path)
        self.close_connection = True
        if server.manner == "silent":
            server.closing.wait()
            return
        if self.path in server.resets:
            self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            os.close(self.connection.detach())
            return
        if self.command == "PUT":
            self.receive_body()
        data = server.files.get("*") if data is None else data
        if data is None:
            # Real servers quote the request in their refusals too.
            self.send_response(server.refusal, f"No {self.path.partition('?')[2]}")
            data, kind = b"", "text/plain"
        elif part := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
            self.send_response(206)
            data, kind = data[int(part[1]) : int(part[2]) + 1], "application/octet-stream"
        else:
            self.send_response(200)
            kind = "text/html" if data.startswith(b"<a ") else "application/octet-stream"
        headers = {"Content-Length": len(data), "Content-Type": kind, "Connection": "close", **server.headers}
        for name, value in headers.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            with suppress(ConnectionError):
                self.send_body(data)

    do_GET = do_HEAD = do_PUT = do_CONNECT = answer

    def receive_body(self):
        """Take an upload at about 8 MB/s."""
        left = int(self.headers["Content-Length"])
        while left and (piece := self.rfile.read(min(left, 400_000))):
            left -= len(piece)
            self.server.closing.wait(0.05)

    def send_body(self, data):
        server = self.server
        if server.manner == "healthy" or self.path in server.healthy:
            self.wfile.write(data)
        elif server.manner == "stalling":
            self.wfile.write(data[: len(data) // 2])
            server.closing.wait()
        else:
            step = {"trickling": 1, "slow": 2000}[server.manner]
            for start in range(0, len(data), step):
                self.wfile.write(data[start : start + step])
                if server.closing.wait(0.05):
                    return


class Web(http.server.ThreadingHTTPServer):
    """A web server for the length of a `with` block.

    `files` maps a path with its query, or `*`, to bytes. The paths in `healthy` are exempt from the `manner`.
    The manner is healthy, silent, stalling (in mid-body), trickling (20 B/s) or slow (40 kB/s).
    A request for a path in `resets` has its connection reset.
    """

    def __init__(self, files, manner="healthy", refusal=404, headers=None, healthy=()):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.files, self.manner, self.refusal, self.healthy = files, manner, refusal, healthy
        self.headers, self.closing = headers or {}, threading.Event()
        self.resets = set()
        self.host = f"127.0.0.1:{self.server_port}"
        self.url = f"http://{self.host}"

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.02]).start()
        return self

    def __exit__(self, *_):
        self.closing.set()
        self.shutdown()
        self.server_close()
