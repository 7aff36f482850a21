"""A lock on an object store: a small object that its holder renews, and that lapses otherwise."""

import json
import os
import secrets
import socket
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from weightpack._core.errors import ExistsError, NotFoundError, WeightpackError
from weightpack._storage.base import Location

_LAPSE_SECONDS = 120
_RENEWAL_SECONDS = 20
_PATIENCE_SECONDS = 5
_POLL_SECONDS = 0.1

_given_up: set[str] = set()
"""The tokens of our leases that could not be deleted, which need not be waited for."""


@contextmanager
def held(place: Location) -> Iterator[None]:
    lease = _Lease(place)
    done = threading.Event()

    def renew() -> None:
        while not done.wait(_RENEWAL_SECONDS):
            with suppress(WeightpackError):
                lease.renew()

    renewer = threading.Thread(target=renew, name="weightpack-lease", daemon=True)
    try:
        lease.take()
        with suppress(RuntimeError):  # no new threads, as when Python is shutting down
            renewer.start()
        yield
        if not lease.is_ours():
            raise ExistsError(f"{place} was taken over by another writer meanwhile. Save it again.")
    finally:
        done.set()
        if renewer.is_alive():
            renewer.join()
        lease.release()


class _Lease:
    def __init__(self, place: Location) -> None:
        self._place, self._file = place, place.sibling(f".{place.name}.lock")
        self._token = secrets.token_hex(16)

    def take(self) -> None:
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while time.monotonic() < deadline:
            with suppress(ExistsError):
                return self._write(replace=False)
            # The commit fails if the lease is no longer the one that it found.
            with suppress(ExistsError), self._file.commit_file(replace=True) as sink:
                if not _has_lapsed(self._holder()):
                    raise self._file.already_exists()
                sink.write(self._text())
            if self.is_ours():
                return None
            time.sleep(_POLL_SECONDS)
        raise ExistsError(
            f"{self._place} is being written by another writer. Choose another destination. "
            f"If that writer was killed, its lock lapses within {_LAPSE_SECONDS} s."
        )

    def renew(self) -> None:
        if self.is_ours():
            self._write(replace=True)

    def release(self) -> None:
        try:
            if self.is_ours():
                self._file.remove()
        except WeightpackError:
            _given_up.add(self._token)

    def is_ours(self) -> bool:
        return bool(self._holder().get("token") == self._token)

    def _holder(self) -> dict[str, Any]:
        with suppress(NotFoundError, ValueError, TypeError):
            if self._file.is_file():
                # In one request, since its holder may renew it at any time.
                size = self._file.open().size
                return dict(json.loads(self._file.open_sized(size).peek(0, size)))
        return {}

    def _write(self, replace: bool) -> None:
        with self._file.commit_file(replace=replace) as sink:
            sink.write(self._text())

    def _text(self) -> bytes:
        holder = {"token": self._token, "machine": _machine(), "process": os.getpid()}
        return json.dumps(holder | {"time": int(time.time())}).encode().ljust(512)


def _has_lapsed(holder: dict[str, Any]) -> bool:
    if time.time() - holder.get("time", 0) > _LAPSE_SECONDS or holder["token"] in _given_up:
        return True
    if sys.platform != "win32" and holder["machine"] == _machine():
        try:
            os.kill(holder["process"], 0)  # sends nothing, and only asks whether it lives
        except OSError as error:
            return isinstance(error, ProcessLookupError)
    return False


def _machine() -> str:
    """Where a process number has one meaning. Containers may share a host's name."""
    with suppress(OSError):
        return f"{socket.gethostname()} {os.readlink('/proc/self/ns/pid')}"
    return socket.gethostname()
