"""Remote inputs that a listing could lose: odd S3 keys, web servers, and folders that fail."""

import http.server
import threading

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem

import shardsmith
from tests.support import GPT2, GPT2_EOS, cli_json, ids, manifest

LINE = b'{"text": "a"}\n'
KEYS = ["x.jsonl", "/x.jsonl", "p1/", "p1/y.jsonl", "p2.jsonl", "p2.jsonl/z.jsonl", "q/notes.txt"]


@pytest.mark.s3
@pytest.mark.parametrize(
    ("pattern", "sources"),
    [
        ("**/*.jsonl", ["/x.jsonl", "p1/y.jsonl", "p2.jsonl", "p2.jsonl/z.jsonl", "x.jsonl"]),
        ("p*", ["p1/y.jsonl", "p2.jsonl", "p2.jsonl/z.jsonl"]),
        ("p1/**", ["y.jsonl"]),
        ("*/y.jsonl", ["p1/y.jsonl"]),
    ],
)
def test_a_glob_finds_every_object_and_no_folder_marker(out, pattern, sources):
    # SeaweedFS keeps keys as paths of a file system, so it cannot hold these.
    from moto.server import ThreadedMotoServer

    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    try:
        import s3fs

        options = {"endpoint_url": f"http://127.0.0.1:{server.get_host_and_port()[1]}"}
        fs = s3fs.S3FileSystem(**options)
        fs.call_s3("create_bucket", Bucket="odd")
        for key in KEYS:
            fs.call_s3("put_object", Bucket="odd", Key=f"in/{key}", Body=b"" if key.endswith("/") else LINE)
        result = shardsmith.run(f"s3://odd/in/{pattern}", out, GPT2, input_storage_options=options)
    finally:
        server.stop()
    assert [each["source"] for each in manifest(out)["inputs"]] == sources
    assert result.kept == len(sources)


class Pages(http.server.BaseHTTPRequestHandler):
    """The first folder of a path names what the server lacks."""

    def log_message(self, *_):
        pass

    def do_HEAD(self):
        lacks, _, name = self.path[1:].partition("/")
        if name not in ("", "a.jsonl", "b.jsonl"):
            self.send_error(404)
            return b""
        body = LINE * 30_000 if name else b'<a href="a.jsonl">a</a> <a href="b.jsonl">b</a>'
        span = self.headers["Range"] if lacks != "ranges" else None
        if span:
            first, last = map(int, span.removeprefix("bytes=").split("-"))
            body = body[first : last + 1]
        self.send_response(206 if span else 200)
        self.send_header("Content-Type", "application/octet-stream" if name else "text/html")
        if lacks != "sizes":
            self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        return body

    def do_GET(self):
        self.wfile.write(self.do_HEAD())


@pytest.fixture
def web():
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Pages) as server:
        server.handle_error = lambda *_: None  # A client hangs up once it has seen the headers.
        threading.Thread(target=server.serve_forever, args=[0.02]).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.mark.slow
@pytest.mark.parametrize(("path", "files"), [("a.jsonl", 1), ("", 2), ("*.jsonl", 2)])
def test_files_on_a_web_server(web, out, path, files):
    shardsmith.run(f"{web}/nothing/{path}", out, GPT2)
    assert ids(out) == [[64, GPT2_EOS]] * 30_000 * files


@pytest.mark.slow
@pytest.mark.parametrize(
    ("path", "code", "cause"), [("sizes/", 2, "does not say how large"), ("ranges/a.jsonl", 1, "does not send parts")]
)
def test_a_web_server_that_cannot_serve_is_named(web, out, path, code, cause):
    assert cause in cli_json(f"{web}/{path}", "-o", out, "-t", GPT2, code=code)["error"]


class WalkedFileSystem(MemoryFileSystem):
    """Lists one folder at a time, as SFTP does, and loses its connection in a folder named `down`."""

    protocol = "walked"
    find, info = fsspec.AbstractFileSystem.find, fsspec.AbstractFileSystem.info

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix("walked://"))

    def ls(self, path, detail=True, **options):
        if path.endswith("/down"):
            raise ConnectionResetError
        return super().ls(path, detail, **options)


@pytest.mark.parametrize("pattern", ["", "/*/*.jsonl"])
def test_a_folder_that_cannot_be_listed_is_not_taken_for_an_empty_one(tmp_path, out, pattern):
    fsspec.register_implementation("walked", WalkedFileSystem)
    store, root = WalkedFileSystem(), f"walked://{tmp_path}"
    store.pipe_file(f"{root}/up/a.jsonl", LINE)
    assert shardsmith.run(root + pattern, out, GPT2).kept == 1
    store.pipe_file(f"{root}/down/b.jsonl", LINE)
    with pytest.raises(shardsmith.ShardsmithError) as caught:
        shardsmith.run(root + pattern, out, GPT2)
    assert caught.value.exit_code == 3
