"""Read a repository of the Hugging Face Hub at one commit, with few requests, and wait out the Hub's rate limits.

`HfFileSystem` follows a branch as it moves, lists a folder again in every process that reads from it, and takes its
whole listing along whenever it is pickled.
"""

import bisect
import importlib
import logging
import posixpath
import re
import threading
import time
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple
from urllib.parse import quote, unquote, urlsplit

import msgspec
from fsspec import AbstractFileSystem

from shardsmith.core.errors import UNDECODABLE, ConfigError, StorageError
from shardsmith.core.process import INTERRUPTED
from shardsmith.core.redaction import redact
from shardsmith.storage.stalls import Meter, stall_seconds

logger = logging.getLogger(__name__)

_URL = re.compile(
    r"hf://(?P<root>(?:(?P<kind>datasets|spaces|models)/)?+(?P<repo>[\w.-]+/[\w.-]+)"
    r"(?:@(?P<revision>refs/(?:convert|pr)/[^/]+|[^/]+))?)(?P<path>/.*)?"
)
_PAUSES = (0.5, 2.0)
# The Hub counts requests in windows of five minutes.
_WINDOW_SECONDS, _PATIENCE_SECONDS, _DEFAULT_WAIT_SECONDS = 300, 3600, 10
_POLL_SECONDS = 0.1
_REMEMBERED_LINKS = 256


class _Commit(msgspec.Struct):
    sha: str


class _Entry(msgspec.Struct):
    type: str
    path: str
    oid: str = ""
    size: int = 0


class _Answer(NamedTuple):
    status: int
    headers: Mapping[str, str]
    body: bytes
    url: str
    """The address that answered, after any redirects."""
    next_page: str | None


def is_hub_repository(url: str) -> bool:
    """Return whether a URL lies in a repository. A bucket of the Hub is an ordinary object store, with no commits."""
    return url.startswith("hf://") and not url.startswith("hf://buckets/")


class HubFileSystem(AbstractFileSystem):  # type: ignore[misc]
    """One repository, read-only. The first request pins the commit, and a pickled copy holds that but no listing.

    Paths are spelled as the user gave them, without the commit, so a file keeps its name from run to run.
    """

    protocol = "hf"
    cachable = False

    def __init__(self, url: str, options: Mapping[str, Any], commit: str | None = None) -> None:
        from huggingface_hub import constants

        super().__init__()
        if not (parts := _URL.fullmatch(url)):
            raise ConfigError(f"{url} names no repository. Write it as hf://datasets/OWNER/NAME[@REVISION][/PATH].")
        if unknown := sorted(options.keys() - {"token", "endpoint"}):
            raise ConfigError(f"hf:// has no storage option {unknown[0]!r}. Its options are token and endpoint.")
        self.root: str = parts["root"]
        self._options, self._commit = dict(options), commit
        self._revision = unquote(parts["revision"] or "main")
        self._endpoint = str(options.get("endpoint") or constants.ENDPOINT).rstrip("/")
        kind = parts["kind"] or "models"
        self._api = f"{self._endpoint}/api/{kind}/{parts['repo']}"
        self._downloads = f"{self._endpoint}/{kind}/".removesuffix("models/") + f"{parts['repo']}/resolve"
        self._lock = threading.RLock()
        self._entries: dict[str, _Entry] = {}
        self._sorted_paths: list[str] = []
        self._listed: dict[str, bool] = {}
        """For each folder that has been listed, whether the listing was recursive."""
        self._links: dict[str, str] = {}
        self._resume_at = 0.0

    def __reduce__(self) -> tuple[Any, ...]:
        return HubFileSystem, (f"hf://{self.root}", self._options, self.commit)

    @property
    def commit(self) -> str:
        with self._lock:
            if self._commit is None:
                # Without `expand`, the answer would name every file.
                answer = self._get(f"{self._api}/revision/{quote(self._revision, safe='')}?expand=sha", self.root)
                if answer.status != 200:
                    raise self._failure(answer, self.root)
                self._commit = self._decode(answer, _Commit).sha
                logger.debug("Reading hf://%s at commit %s", self.root, self._commit)
            return self._commit

    def find(self, path: str, **_: Any) -> dict[str, dict[str, Any]]:
        """Describe this file, or every file below this folder."""
        with self._lock:
            self._list_around(path)
            paths = self._sorted_paths
            # "0" is the character after "/".
            below = paths[bisect.bisect_left(paths, f"{path}/") : bisect.bisect_left(paths, f"{path}0")]
            entries = {name: self._entries[name] for name in (path, *below) if name in self._entries}
        return {name: {"size": each.size, "blob_id": each.oid} for name, each in entries.items() if each.type == "file"}

    def isdir(self, path: str) -> bool:
        return bool(self.find(path).keys() - {path})

    def info(self, path: str, **_: Any) -> dict[str, Any]:
        if (found := self.find(path).get(path)) is None:
            raise FileNotFoundError("the repository has no such file")
        return found

    def cat_file(self, path: str, start: int | None = None, end: int | None = None, **_: Any) -> bytes:
        headers = {"Accept-Encoding": "identity"}
        if end is not None:
            headers["Range"] = f"bytes={start or 0}-{end - 1}"
        # The Hub redirects to a signed link. Requests to that link count towards no limit, until it expires.
        if (link := self._links.get(path)) and (answer := self._get(link, path, headers)).status in (200, 206):
            return answer.body
        answer = self._get(f"{self._downloads}/{self.commit}{quote(path.removeprefix(self.root))}", path, headers)
        if answer.status == 404 and end is None:
            raise FileNotFoundError("the repository has no such file")
        if answer.status not in (200, 206):
            raise self._failure(answer, path)
        if not self._is_hub(answer.url):
            with self._lock:
                self._links[path] = answer.url
                if len(self._links) > _REMEMBERED_LINKS:
                    del self._links[next(iter(self._links))]
        return answer.body

    def _list_around(self, path: str) -> None:
        """List whatever is needed to know a path, unless an earlier listing covers it."""
        if not f"{path}/".startswith(f"{self.root}/") or self._is_known(path):
            return
        if magic := re.search(r"[*?[]", path):
            # The path may be a glob, which will be matched against this one listing.
            self._list(path[: magic.start()].rpartition("/")[0], recursive=True)
            return
        # The parent's listing tells a file from a folder, and serves the path's siblings too.
        if path != self.root and posixpath.dirname(path) not in self._listed:
            self._list(posixpath.dirname(path), recursive=False)
        if not self._is_known(path):
            self._list(path, recursive=True)

    def _is_known(self, path: str) -> bool:
        is_folder = path in self._entries and self._entries[path].type != "file"
        if posixpath.dirname(path) in self._listed and not is_folder:
            return True
        parts = path.split("/")
        return any(self._listed.get("/".join(parts[:depth])) for depth in range(1, len(parts) + 1))

    def _list(self, folder: str, recursive: bool) -> None:
        self._entries |= {f"{self.root}/{entry.path}": entry for entry in self._tree(folder, recursive)}
        self._sorted_paths = sorted(self._entries)
        self._listed[folder] = recursive

    def _tree(self, folder: str, recursive: bool) -> Iterator[_Entry]:
        first = f"{self._api}/tree/{self.commit}{quote(folder.removeprefix(self.root))}?recursive={recursive}"
        page: str | None = first
        while page:
            answer = self._get(page, folder)
            if answer.status == 404 and page == first:
                return
            if answer.status != 200:
                raise self._failure(answer, folder)
            yield from self._decode(answer, list[_Entry])
            page = answer.next_page

    def _is_hub(self, url: str) -> bool:
        return urlsplit(url)[:2] == urlsplit(self._endpoint)[:2]

    def _get(self, url: str, path: str, headers: Mapping[str, str] | None = None) -> _Answer:
        """Make a request. Wait out rate limits, and try again after a failure of the server or the network."""
        from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

        # The token goes only to the Hub itself.
        own = build_hf_headers(token=self._options.get("token") if self._is_hub(url) else False)
        pauses, deadline = list(_PAUSES), time.monotonic() + _PATIENCE_SECONDS
        while True:
            while time.monotonic() < self._resume_at:
                if INTERRUPTED.is_set():
                    raise StorageError("The wait for the Hub's rate limit was interrupted.")
                time.sleep(_POLL_SECONDS)
            try:
                answer = _fetch(url, {**own, **(headers or {})}, f"Cannot read hf://{path}")
                if answer.status == 429 and time.monotonic() < deadline:
                    self._pause_all(_seconds_to_wait(answer.headers))
                    continue
                if answer.status < 500:
                    return answer
                trouble = f"the server answered {answer.status}"
            except ConnectionError as error:
                trouble = redact(str(error))
            if not pauses:
                raise StorageError(f"Cannot read hf://{path}: {trouble}. Run again later; finished work is kept.")
            logger.warning("Trying hf://%s again: %s", path, trouble)
            time.sleep(pauses.pop(0))

    def _pause_all(self, seconds: float) -> None:
        """Hold back the requests of every thread, since they share one limit."""
        if (now := time.monotonic()) >= self._resume_at:
            logger.warning("The Hub's rate limit is reached. Waiting %.0f seconds.", seconds)
        self._resume_at = max(self._resume_at, now + seconds)

    def _decode(self, answer: _Answer, kind: Any) -> Any:
        try:
            return msgspec.json.decode(answer.body, type=kind)
        except UNDECODABLE:
            raise StorageError(f"{self._endpoint} does not answer as the Hub does. Check HF_ENDPOINT.") from None

    def _failure(self, answer: _Answer, path: str) -> ConfigError | StorageError:
        attempt = f"Cannot read hf://{path}: the Hub answered {answer.status}."
        if answer.status in (401, 403) and self._is_hub(answer.url):
            return ConfigError(
                f"{attempt} Check the name. A private or gated repository needs an HF_TOKEN with access to it, "
                "on every node."
            )
        if answer.status == 404 and self._commit is None:
            return ConfigError(
                f"{attempt} Check the name and the revision. A dataset's URL starts with hf://datasets/."
            )
        return StorageError(f"{attempt} Run again later; finished work is kept.")


def hub_httpx() -> Any:
    """Return the HTTP library that the Hub's client is built on, which changed with its release 2.0."""
    from huggingface_hub import __version__

    return importlib.import_module("httpx" if __version__.startswith("1.") else "httpx2")


def _fetch(url: str, headers: Mapping[str, str], attempt: str) -> _Answer:
    """Make one request with the Hub's own client, which knows the user's proxies and certificates."""
    from huggingface_hub import get_session

    httpx, meter = hub_httpx(), Meter(stall_seconds())

    def transfer() -> _Answer:
        chunks = []
        # The meter gives up first. This time limit only ends the thread that was left behind.
        limit = meter.seconds * 1.1
        with get_session().stream("GET", url, headers=headers, timeout=limit, follow_redirects=True) as response:
            meter.note_answer()
            for chunk in response.iter_bytes():
                if meter.given_up:
                    break
                meter.add(len(chunk))
                chunks.append(chunk)
        next_page = response.links.get("next", {}).get("url")
        return _Answer(response.status_code, response.headers, b"".join(chunks), str(response.url), next_page)

    try:
        return meter.run(transfer, attempt)
    except (httpx.InvalidURL, httpx.UnsupportedProtocol) as error:
        raise ConfigError(f"{attempt}: {error} Check HF_ENDPOINT and the storage options.") from None
    except httpx.HTTPError as error:
        raise ConnectionError(str(error).rstrip(".") or type(error).__name__) from None


def _seconds_to_wait(headers: Mapping[str, str]) -> float:
    """Read the end of the rate limit's window from `RateLimit: "api";r=0;t=55`, or else from `Retry-After`."""
    window = re.search(r"\bt=(\d+)", headers.get("ratelimit", ""))
    seconds = window[1] if window else headers.get("retry-after", "")
    # The Hub rounds down to whole seconds.
    return min(int(seconds), _WINDOW_SECONDS) + 0.5 if seconds.isdecimal() else _DEFAULT_WAIT_SECONDS
