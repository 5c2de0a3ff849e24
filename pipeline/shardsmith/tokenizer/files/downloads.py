"""Download from the Hub and from tiktoken's server, under the limit on stalls that all other storage has."""

import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any

from shardsmith.core.process import BORROWING
from shardsmith.storage import Meter, Stalled, stall_seconds
from shardsmith.storage.hub import hub_httpx

if TYPE_CHECKING:
    import tiktoken

_CHUNK_BYTES = 1024


def hub_snapshot(repo: str, revision: str | None, files: Sequence[str]) -> str:
    """Return the local folder that holds these files of a repository. If the Hub stalls, the cache will do."""
    from huggingface_hub import errors, snapshot_download
    from tqdm.auto import tqdm

    meter, mark = Meter(stall_seconds()), f"shardsmith/{uuid.uuid4().hex}"

    class Bar(tqdm):  # type: ignore[type-arg]
        """A hidden progress bar. Native code downloads large files, and reports its progress only to a bar."""

        def __init__(self, *arguments: Any, **options: Any) -> None:
            options["disable"] = True
            super().__init__(*arguments, **options)

        def update(self, n: float | None = 1) -> None:
            meter.add(int(n or 0))

    def snapshot(**options: Any) -> str:
        return str(snapshot_download(repo, revision=revision, allow_patterns=list(files), tqdm_class=Bar, **options))

    def download() -> str:
        with _metering_the_hub(meter, mark):
            return snapshot(user_agent=mark)

    try:
        return meter.run(download, f"Cannot get the tokenizer {repo!r} from the Hub")
    except Stalled:
        with suppress(errors.LocalEntryNotFoundError):
            return snapshot(local_files_only=True)
        raise


@contextmanager
def _metering_the_hub(meter: Meter, mark: str) -> Iterator[None]:
    """Meter the requests that have `mark` in their user agent. The whole process shares the Hub's client."""
    from huggingface_hub import get_session

    httpx = hub_httpx()

    def check() -> None:
        if meter.given_up:
            raise Stalled("The download was given up.")

    class Counted(httpx.SyncByteStream):  # type: ignore[name-defined, misc]
        def __init__(self, stream: Any) -> None:
            self._stream = stream

        def __iter__(self) -> Iterator[bytes]:
            for chunk in self._stream:
                check()
                meter.add(len(chunk))
                yield chunk

        def close(self) -> None:
            self._stream.close()

    def on_request(request: Any) -> None:
        if mark in request.headers.get("user-agent", ""):
            check()
            # The meter gives up first. This limit only ends the thread that was left behind.
            request.extensions["timeout"] = httpx.Timeout(meter.seconds * 1.1).as_dict()

    def on_response(response: Any) -> None:
        if mark in response.request.headers.get("user-agent", ""):
            meter.note_answer()
            response.stream = Counted(response.stream)

    hooks = get_session().event_hooks
    ours: dict[str, Any] = {"request": on_request, "response": on_response}
    # The lists are replaced and not changed, since another thread may be going through them.
    with BORROWING:
        hooks |= {event: [*hooks[event], hook] for event, hook in ours.items()}
    try:
        yield
    finally:
        with BORROWING:
            hooks |= {event: [other for other in hooks[event] if other is not ours[event]] for event in ours}


def named_encoding(name: str) -> "tiktoken.Encoding":
    """Return one of tiktoken's own encodings. tiktoken still checks and caches its files, but we fetch them."""
    import tiktoken.load

    with BORROWING:
        read_file = tiktoken.load.read_file

        def read_with_limit(blobpath: str) -> bytes:
            return _fetch(blobpath, name) if blobpath.startswith(("http://", "https://")) else read_file(blobpath)

        tiktoken.load.read_file = read_with_limit
        try:
            return tiktoken.get_encoding(name)
        finally:
            tiktoken.load.read_file = read_file


def _fetch(url: str, name: str) -> bytes:
    # tiktoken uses this library too, so the same proxies and certificates apply.
    import requests

    meter = Meter(stall_seconds())

    def download() -> bytes:
        chunks = []
        with requests.get(url, stream=True, timeout=meter.seconds * 1.1) as response:
            response.raise_for_status()
            for chunk in response.iter_content(_CHUNK_BYTES):
                if meter.given_up:
                    break
                meter.add(len(chunk))
                chunks.append(chunk)
        return b"".join(chunks)

    return meter.run(download, f"tiktoken could not download {name}, and TIKTOKEN_CACHE_DIR does not hold it")
