"""Reading a local file, which gives the bytes that it had when it was opened, or an error."""

import os
import stat
import sys
import threading
import time
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from weightpack._core.dtypes import Array
from weightpack._core.errors import UsageError, damaged
from weightpack._core.tensor import Bytes
from weightpack._storage import durable
from weightpack._storage.base import File, Location
from weightpack._storage.durable import explained, failure

_TICK_NS = 16_000_000  # the clock that stamps files is no coarser on Linux, macOS or Windows
_LINUX_COARSE_CLOCK = 5


class LocalFile(File):
    """A held file reads on unharmed when its path is replaced or deleted."""

    def __init__(self, location: Location, path: str, hold: bool) -> None:
        self.location, self._path = location, path
        self._is_settled = False
        self._descriptor: int | None = None
        self._closed = False
        self._map: Array | None = None
        status = os.stat(path)
        if not stat.S_ISREG(status.st_mode):
            raise damaged(location, "expected a regular file")
        if hold:
            self._descriptor = os.open(path, os.O_RDONLY | durable.BINARY)
            self._release = weakref.finalize(self, os.close, self._descriptor)
            status = os.fstat(self._descriptor)
            if sys.platform == "linux":  # have the kernel read further ahead
                os.posix_fadvise(self._descriptor, 0, 0, os.POSIX_FADV_SEQUENTIAL)
            if durable.OPEN_FILES_ARE_PINNED:
                durable.holders.add(self)
        self.size, self.version, self._status = status.st_size, _version(status), status

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_descriptor": None, "_release": None, "_map": None}

    def close(self) -> None:
        self._closed = True
        self._descriptor = self._map = None
        self._release()

    def let_go_of(self, path: str) -> None:
        """Let `path` be replaced, as when a file is converted in place."""
        if os.path.realpath(path) == os.path.realpath(self._path):
            self._descriptor = None
            self._release()

    def settle(self) -> None:
        """Waits until the clock has passed the file's time, so that a rewrite would change it."""
        if not self._is_settled:
            stamp = (
                self._status.st_ctime_ns if sys.platform != "win32" else self._status.st_mtime_ns
            )
            while -2 * _TICK_NS < _earliest_next_stamp() - stamp <= 0:
                time.sleep(0.0005)
            self._is_settled = True

    def is_current(self) -> bool:
        try:
            return _version(os.stat(self._path)) == self.version
        except OSError:
            return False

    def _check_unchanged(self, descriptor: int) -> None:
        status = os.fstat(descriptor)
        if _version(status) != self.version:
            raise self.changed()
        if status.st_ctime_ns != self._status.st_ctime_ns and self._is_backdated():
            raise self.changed()

    def _is_backdated(self) -> bool:
        """Whether only a rewrite that kept the old mtime, as by `cp -p`, explains a new ctime."""
        try:
            now = os.stat(self._path)
        except OSError:
            return False
        return now.st_nlink == 1 and _entry(now) == _entry(self._status)

    @contextmanager
    def _opened(self) -> Iterator[int]:
        if self._descriptor is not None:
            yield self._descriptor
            return
        if self._closed:
            raise UsageError(f"{self} is closed. Read its tensors inside the `with` block.")
        descriptor = os.open(self._path, os.O_RDONLY | durable.BINARY)
        try:
            if _version(os.fstat(descriptor)) != self.version:
                raise self.changed()
            yield descriptor
        finally:
            os.close(descriptor)

    def read_into(self, offset: int, target: memoryview) -> None:
        self.read_checksummed_into(offset, target, check=True)

    def read_checksummed_into(self, offset: int, target: memoryview, check: bool = False) -> None:
        self.require(offset, len(target))
        try:
            if self._descriptor is not None:  # the usual case, and hot with many small tensors
                self._fill(self._descriptor, offset, target, check)
            else:
                with self._opened() as descriptor:
                    self._fill(descriptor, offset, target, check)
        except OSError as error:
            raise failure(self, "read", error) from None

    def _fill(self, descriptor: int, offset: int, target: memoryview, check: bool) -> None:
        while target:
            count = read_at(descriptor, target, offset)
            if count == 0:
                raise self.cut_short(offset + len(target), offset)
            offset, target = offset + count, target[count:]
        if check:  # afterwards, since a write stamps the file before it changes the bytes
            self._check_unchanged(descriptor)

    def read(self, offset: int, size: int) -> Bytes:
        self.require(offset, size)
        data = np.empty(size, np.uint8).data if size >> 22 else memoryview(bytearray(size))
        self.read_into(offset, data)  # NumPy's large blocks are neither zeroed nor in small pages
        return data

    def map(self) -> Array:
        if self._map is None:
            with explained(self, "map"), self._opened() as descriptor:
                if _version(os.fstat(descriptor)) != self.version:
                    raise self.changed()
                with open(descriptor, "rb", closefd=False) as stream:
                    self._map = np.memmap(stream, mode="r")
        return self._map


def _earliest_next_stamp() -> int:
    if sys.platform == "linux":
        return time.clock_gettime_ns(_LINUX_COARSE_CLOCK)
    return time.time_ns() - _TICK_NS


def _version(status: os.stat_result) -> tuple[int, int, int]:
    return status.st_size, status.st_mtime_ns, status.st_ino


def _entry(status: os.stat_result) -> tuple[int, ...]:
    """What a rename, a link, `chmod` or `chown` changes."""
    return status.st_ino, status.st_nlink, status.st_mode, status.st_uid, status.st_gid


if sys.platform == "win32":
    _seeking = threading.Lock()

    def read_at(descriptor: int, target: memoryview, offset: int) -> int:
        with _seeking, open(descriptor, "rb", buffering=0, closefd=False) as stream:
            stream.seek(offset)
            return stream.readinto(target[: 1 << 30])

    def write_at(descriptor: int, data: memoryview, offset: int) -> int:
        with _seeking:
            os.lseek(descriptor, offset, os.SEEK_SET)
            return os.write(descriptor, data)

else:

    def read_at(descriptor: int, target: memoryview, offset: int) -> int:
        return os.preadv(descriptor, [target[: 1 << 30]], offset)

    def write_at(descriptor: int, data: memoryview, offset: int) -> int:
        return os.pwrite(descriptor, data, offset)
