"""A mock of the Hugging Face Hub on loopback, with one dataset, and a second server as its content network."""

import hashlib
import http.server
import json
import re
import threading
from contextlib import ExitStack
from urllib.parse import parse_qs, quote, unquote, urlsplit

REPO = "datasets/lab/corpus"
PAGE = 1000


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def do_GET(self):
        url = urlsplit(self.path)
        status, headers, body = self.server.answer(url.path, parse_qs(url.query), self.headers)
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body)


class Hub(ExitStack):
    """`requests` lists each request as (kind, path): a revision, a tree, a resolve, or a download from the network.

    `interfere(kind)` may return an answer to give in place of the real one. With a `token`, the dataset is private.
    """

    def __init__(self, files, token=None):
        super().__init__()
        self.commits, self.branches, self.token = {}, {}, token
        self.requests, self.interfere, self.signature = [], lambda kind: None, "first"
        self.url, self._network = self._serve(self._answer), self._serve(self._download)
        self.options = {"endpoint": self.url, "token": token or False}
        self.push(files)

    def push(self, files, branch="main"):
        self.branches[branch] = commit = f"{len(self.commits) + 1:040x}"
        self.commits[commit] = files

    def count(self, kind):
        return sum(each == kind for each, _ in self.requests)

    def _serve(self, answer):
        server = self.enter_context(http.server.ThreadingHTTPServer(("127.0.0.1", 0), _Handler))
        server.answer = answer
        server.socket.listen(128)
        threading.Thread(target=server.serve_forever, args=[0.02]).start()
        self.callback(server.shutdown)
        return f"http://127.0.0.1:{server.server_port}"

    def _answer(self, url, query, headers):
        route = re.fullmatch(rf"(?:/api)?/{REPO}/(revision|tree|resolve)/([^/]+)/?(.*)", url)
        if not route or (self.token and headers["Authorization"] != f"Bearer {self.token}"):
            return 401, {}, {"error": "Invalid username or password."}
        kind, revision, path = map(unquote, route.groups())
        self.requests.append((kind, path))
        if answer := self.interfere(kind):
            return answer
        if (files := self.commits.get(commit := self.branches.get(revision, revision))) is None:
            return 404, {"X-Error-Code": "RevisionNotFound"}, {}
        if kind == "revision":
            return 200, {}, {"id": "lab/corpus", "sha": commit}
        if kind == "resolve" and path in files:
            return 302, {"Location": f"{self._network}/{commit}/{quote(path)}?signature={self.signature}"}, b""
        recursive = query.get("recursive") == ["True"]
        if kind == "tree" and (entries := _entries(files, path, recursive)):
            start = int(query.get("cursor", [0])[0])
            link = {"Link": f'<{self.url}{url}?recursive={recursive}&cursor={start + PAGE}>; rel="next"'}
            return 200, link if start + PAGE < len(entries) else {}, entries[start : start + PAGE]
        return 404, {"X-Error-Code": "EntryNotFound"}, {}

    def _download(self, url, query, headers):
        commit, _, path = unquote(url[1:]).partition("/")
        self.requests.append(("download", path))
        if answer := self.interfere("download"):
            return answer
        if query["signature"] != [self.signature] or headers["Authorization"]:
            return 403, {}, b""
        data = self.commits[commit][path]
        if part := re.fullmatch(r"bytes=(\d+)-(\d+)", headers["Range"] or ""):
            return 206, {}, data[int(part[1]) : int(part[2]) + 1]
        return 200, {}, data


def _entries(files, folder, recursive):
    entries, depth = {}, len(folder.split("/")) if folder else 0
    for path, data in files.items():
        if not folder or path.startswith(f"{folder}/"):
            parts = path.split("/")
            for end in range(depth + 1, len(parts) + 1 if recursive else depth + 2):
                kind = "file" if end == len(parts) else "directory"
                name, oid = "/".join(parts[:end]), hashlib.sha1(data).hexdigest()
                entries[name] = {"type": kind, "path": name, "oid": oid, "size": len(data) if kind == "file" else 0}
    return list(entries.values())
