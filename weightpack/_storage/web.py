"""Web servers, through aiohttp: we need the headers and the exact URL, which fsspec would lose."""

import asyncio
import atexit
import re
import string
from contextlib import suppress
from functools import cache
from typing import Any, NamedTuple
from urllib.parse import quote

from weightpack._core.errors import NotFoundError, StorageError, import_extra
from weightpack._core.forks import PerProcess
from weightpack._storage.backends import Status, Store
from weightpack._storage.base import changed
from weightpack._storage.event_loop import event_loop
from weightpack._storage.failures import RefusedError, retried

_LARGEST_WITHOUT_RANGES = 256 << 20
_PROBE_BYTES = 64
_SILENT_SECONDS = 60
_NOT_FOR_REQUESTS = {  # the options that fsspec's HTTP file system keeps for itself
    *("asynchronous", "block_size", "cache_options", "cache_type", "client_kwargs", "encoded"),
    *("get_client", "listings_expiry_time", "loop", "max_paths", "same_scheme", "simple_links"),
    *("size_policy", "skip_instance_cache", "use_listings_cache"),
}

_sessions: PerProcess[list[tuple[object, Any]]] = PerProcess(list)


class _Answer(NamedTuple):
    status: Status
    data: bytes
    is_whole: bool = False
    is_html: bool = False

    @property
    def is_page(self) -> bool:
        """Whether it is a web page, such as a listing or a login, and not a file.

        The bytes are checked too, since some servers call every file HTML.
        """
        head = self.data[:_PROBE_BYTES].removeprefix(b"\xef\xbb\xbf")
        return self.is_html and head.lstrip()[:1] in (b"<", b"") and b"\0" not in head


class WebStore(Store):
    def __init__(self, url: str, options: dict[str, Any]) -> None:
        super().__init__(url, options)
        self._whole: dict[str, _Answer] = {}
        """Files from a server that ignores Range."""

    def close(self) -> None:
        super().close()
        self._whole.clear()

    def status(self, path: str, where: object) -> Status | None:
        try:
            answer = self._get(path, 0, _PROBE_BYTES, where)
        except (NotFoundError, RefusedError):
            return None
        return None if answer.is_page else answer.status

    def names(self, path: str, where: object) -> list[str] | None:
        return None

    def fetch(self, path: str, start: int, end: int, expected: Status, where: object) -> bytes:
        pieces = []
        while start < end:  # a server may send less of a range than was asked for
            status, data, *_ = self._get(path, start, end, where)
            if status.size != expected.size or expected.version not in (None, status.version):
                raise changed(where)
            if not data:
                break
            pieces.append(data)
            start, expected = start + len(data), status
        return b"".join(pieces)

    def _get(self, url: str, start: int, end: int, where: object) -> _Answer:
        aiohttp = import_extra("aiohttp", "remote")
        broken = (aiohttp.ClientConnectionError, aiohttp.ClientPayloadError, asyncio.TimeoutError)

        def attempt() -> _Answer:
            request = self._request(url, start, end, where)
            future = asyncio.run_coroutine_threadsafe(request, event_loop.get())
            try:
                return future.result()
            finally:
                future.cancel()

        if (answer := self._whole.get(url)) is None:
            with self.explained(where, "read"):
                answer = retried(attempt, lambda error: isinstance(error, broken))
            if answer.is_whole and not answer.is_page:
                self._whole[url] = answer
        return answer._replace(data=answer.data[start:end]) if answer.is_whole else answer

    async def _request(self, url: str, start: int, end: int, where: object) -> _Answer:
        configured = import_extra("fsspec.config", "remote").conf
        given = configured.get("http", {}) | configured.get("https", {}) | self.own_options()
        options = {key: value for key, value in given.items() if key not in _NOT_FOR_REQUESTS}
        ranged = {"Range": f"bytes={start}-{end - 1}", "Accept-Encoding": "identity"}
        options["headers"] = {**options.get("headers", {}), **ranged}
        session = await _session(given.get("get_client"), given.get("client_kwargs") or {})
        async with session.get(_exact(url), **options) as response:
            version = response.headers.get("ETag") or response.headers.get("Last-Modified")
            if response.status == 416:  # the range is past the end
                return _Answer(Status(0, version), b"")
            response.raise_for_status()
            is_html = response.content_type == "text/html"
            if response.status == 206:
                sent = re.fullmatch(
                    r"bytes (\d+)-\d+/(\d+)", response.headers.get("Content-Range", "")
                )
                if sent is None or int(sent[1]) != start:
                    raise StorageError(f"{where}: the server sent the wrong range. Download it.")
                return _Answer(Status(int(sent[2]), version), await response.read(), False, is_html)
            data = bytearray()
            while max(len(data), response.content_length or 0) <= _LARGEST_WITHOUT_RANGES:
                if not (piece := await response.content.readany()):
                    return _Answer(Status(len(data), version), bytes(data), True, is_html)
                data += piece
            raise StorageError(
                f"{where}: the server ignores Range requests, and the file is too large to hold "
                "in memory. Download it, and open the copy."
            )


def _exact(url: str) -> Any:
    """The URL with only the necessary escapes, since a signature covers its exact bytes."""
    yarl = import_extra("yarl", "remote")
    origin, rest = re.findall(r"(?s)([^/]*//[^/?]*)(.*)", url)[0]
    rest = quote(rest, safe=string.punctuation, errors="surrogateescape")
    return yarl.URL(str(yarl.URL(origin)).rstrip("/") + rest, encoded=True)


@cache
def _exact_request() -> type:
    def initialize(self: Any, method: str, url: Any, **options: Any) -> None:
        base.__init__(self, method, _exact(str(url)), **options)  # a redirect's URL too

    base = import_extra("aiohttp", "remote").ClientRequest
    return type("ExactRequest", (base,), {"__init__": initialize})


async def _session(get_client: Any, given: dict[str, Any]) -> Any:
    """The shared session for these options, so that connections outlive an archive."""
    for key, session in _sessions.get():
        if key == (get_client, given):
            return session
    aiohttp = import_extra("aiohttp", "remote")
    timeout = aiohttp.ClientTimeout(sock_connect=_SILENT_SECONDS, sock_read=_SILENT_SECONDS)
    options = {"requote_redirect_url": False, "timeout": timeout} | given
    if get_client is None:
        session = aiohttp.ClientSession(**{"request_class": _exact_request()} | options)
    else:
        session = await get_client(loop=asyncio.get_running_loop(), **options)
    _sessions.get().append(((get_client, dict(given)), session))
    return session


@atexit.register
def _close_sessions() -> None:
    for _, session in _sessions.peek() or ():
        with suppress(Exception):
            asyncio.run_coroutine_threadsafe(session.close(), event_loop.get()).result(1)
