"""Turns many small reads of slow storage into few large requests, several at a time."""

import threading
from bisect import bisect_right
from collections import Counter, OrderedDict, deque
from collections.abc import Callable
from concurrent.futures import CancelledError, Future
from typing import NamedTuple

from weightpack._core.forks import PerProcess

Fetch = Callable[[int, int], bytes]
"""Gets the bytes from a start to an end. As a key, it also identifies its file."""

REQUEST_BYTES = 8 << 20

_WINDOW_BYTES = 32 << 20
_WINDOW_FILES = 256
_BRIDGED_GAP = 64 << 10  # cheaper to fetch than to start another request
_THREADS = 8
_PAGE = 32 << 10
_MOST_PAGES = 2048


class _Request(NamedTuple):
    start: int
    end: int
    data: Future[bytes]


_Window = dict[Fetch, list[_Request]]


class ReadAhead:
    """Fetches announced ranges a window at a time, one window ahead of the reader.

    Within a window the ranges are sorted and joined, since a checkpoint's index is in the order
    of names and its data may not be.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._queue: deque[tuple[Fetch, int, int]] = deque()
        self._queued: Counter[tuple[Fetch, int]] = Counter()
        self._windows: deque[_Window] = deque()
        self._waiting: deque[tuple[Fetch, _Request]] = deque()
        self._workers = 0

    def announce(self, fetch: Fetch, offset: int, size: int) -> None:
        with self._lock:
            for start in range(offset, offset + size, REQUEST_BYTES):
                self._queue.append((fetch, start, min(start + REQUEST_BYTES, offset + size)))
                self._queued[fetch, start] += 1

    def read(self, fetch: Fetch, offset: int, most: int) -> memoryview:
        """At least one byte from `offset`, and at most `most`."""
        with self._lock:
            request = self._find(fetch, offset)
        if request is not None:
            try:
                return memoryview(request.data.result())[offset - request.start :][:most]
            except CancelledError:  # by another reader of this store
                pass
            except BaseException:
                self.close()  # so that another try asks again
                raise
        return memoryview(fetch(offset, offset + min(most, REQUEST_BYTES)))

    def close(self) -> None:
        with self._lock:
            self._queue.clear()
            self._queued.clear()
            self._windows.clear()
            while self._waiting:
                self._waiting.pop()[1].data.cancel()

    def _start(self, fetch: Fetch, start: int, end: int) -> _Request:
        request = _Request(start, end, Future())
        self._waiting.append((fetch, request))
        if self._workers < _THREADS:
            # Not an executor, whose threads would keep the process waiting on a silent server.
            threading.Thread(target=self._work, name="weightpack", daemon=True).start()
            self._workers += 1
        return request

    def _work(self) -> None:
        while True:
            with self._lock:
                if not self._waiting:
                    self._workers -= 1
                    return
                fetch, request = self._waiting.popleft()
            try:
                request.data.set_result(fetch(request.start, request.end))
            except BaseException as error:
                request.data.set_exception(error)

    def _find(self, fetch: Fetch, offset: int) -> _Request | None:
        for age, window in enumerate(self._windows):
            requests = window.get(fetch, [])
            at = bisect_right(requests, offset, key=lambda request: request.start) - 1
            if at >= 0 and offset < requests[at].end:
                if age == len(self._windows) - 1 and self._queue:
                    self._windows = deque([window, self._next_window()])
                return requests[at]
        if not self._queued[fetch, offset]:
            return None
        while self._queue[0][:2] != (fetch, offset):  # the reader has passed these by
            self._take()
        self._windows = deque([self._next_window()])
        return self._find(fetch, offset)

    def _take(self) -> tuple[Fetch, int, int]:
        fetch, start, end = self._queue.popleft()
        self._queued[fetch, start] -= 1
        return fetch, start, end

    def _next_window(self) -> _Window:
        ranges: dict[Fetch, list[tuple[int, int]]] = {}
        size = 0
        while self._queue and size < _WINDOW_BYTES and len(ranges) < _WINDOW_FILES:
            fetch, start, end = self._take()
            ranges.setdefault(fetch, []).append((start, end))
            size += end - start
        window: _Window = {}
        spare = _WINDOW_BYTES  # for gaps
        for fetch, wanted in ranges.items():
            joined: list[list[int]] = []
            for start, end in sorted(wanted):
                gap = start - joined[-1][1] if joined else 0
                is_near = joined and gap <= min(_BRIDGED_GAP, spare)
                if is_near and (gap < 0 or end - joined[-1][0] <= REQUEST_BYTES):
                    joined[-1][1], spare = max(joined[-1][1], end), spare - max(gap, 0)
                else:
                    joined.append([start, end])
            window[fetch] = [self._start(fetch, start, end) for start, end in joined]
        return window


class PageCache:
    """Caches pages of a file's structure, which parsers read in small, unannounced pieces."""

    def __init__(self, fetch: Fetch, size: int) -> None:
        self._fetch, self._size = fetch, size
        self._pages: OrderedDict[int, bytes] = OrderedDict()
        self._lock = PerProcess(threading.Lock)

    def __reduce__(self) -> tuple[object, ...]:
        return PageCache, (self._fetch, self._size)

    def read(self, start: int, end: int) -> bytes:
        first, last = start // _PAGE, (end - 1) // _PAGE
        with self._lock.get():
            data = b"".join(self._page(number, last) for number in range(first, last + 1))
        return data[start - first * _PAGE : end - first * _PAGE]

    def _page(self, number: int, last_needed: int) -> bytes:
        if number not in self._pages:
            # Fetch more where many nearby pages were needed, since the structure is dense there.
            reach = min(1 + len(self._pages) // 2, REQUEST_BYTES // _PAGE)
            near = sum(page in self._pages for page in range(number - reach, number + reach))
            count = min(max(2 * near, last_needed - number + 1), REQUEST_BYTES // _PAGE)
            data = self._fetch(number * _PAGE, min((number + count) * _PAGE, self._size))
            for at in range(0, len(data), _PAGE):
                self._pages[number + at // _PAGE] = data[at : at + _PAGE]
        self._pages.move_to_end(number)
        while len(self._pages) > _MOST_PAGES:
            self._pages.popitem(last=False)
        return self._pages[number]
