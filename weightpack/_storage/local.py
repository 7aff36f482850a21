"""Paths on a local or mounted file system."""

from __future__ import annotations

import os
import stat
import sys
import threading
import weakref
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np

from weightpack._core.dtypes import Array
from weightpack._core.errors import StorageError, UsageError, damaged, printable
from weightpack._core.tensor import Bytes
from weightpack._storage import durable
from weightpack._storage.base import File, Location, Sink
from weightpack._storage.durable import explained, failure


class LocalLocation(Location):
    is_local = True

    def __init__(self, path: str, held: list[LocalFile] | None = None, root: str = "") -> None:
        self.shown = path
        self.path = os.path.abspath(path) if held is None else path
        self._held = [] if held is None else held
        self._root = root
        """For a `member`, the folder that no link may lead out of."""

    def _derive(self, path: str, shown: str) -> LocalLocation:
        location = LocalLocation(path, self._held)
        location.shown = shown
        return location

    def __reduce__(self) -> tuple[Any, ...]:
        return LocalLocation, (self.path, None, self._root)

    def __str__(self) -> str:
        return printable(self.shown)

    @property
    def name(self) -> str:
        return os.path.basename(self.path)

    @property
    def parent(self) -> LocalLocation:
        folder = os.path.dirname(self.path)
        shown, name = os.path.split(self.shown.rstrip("/"))
        return self._derive(folder, (shown or ".") if name == self.name else folder)

    @property
    def address(self) -> Path:
        return Path(self.path)

    @property
    def identity(self) -> str:
        return os.path.join(os.path.realpath(os.path.dirname(self.path)), self.name)

    def __truediv__(self, name: str) -> LocalLocation:
        shown = name if self.shown == "." else os.path.join(self.shown, name)
        return self._derive(os.path.join(self.path, name), shown)

    def member(self, name: str, *, follow_links: bool = False) -> Location:
        member = super().member(name)
        assert isinstance(member, LocalLocation)
        member._root = "" if follow_links else self.path
        return member

    def is_file(self) -> bool:
        return os.path.isfile(self.path)

    def exists(self) -> bool:
        return os.path.exists(self.path)

    def names(self) -> list[str] | None:
        with explained(self, "list"), suppress(FileNotFoundError, NotADirectoryError):
            return sorted(os.listdir(self.path))
        return None

    def open(self, *, hold: bool = True) -> File:
        with explained(self, "read"):
            self._refuse_link_out()
            file = LocalFile(self, hold)
        if hold:
            self._held.append(file)
        return file

    def _refuse_link_out(self) -> None:
        direct = os.path.dirname(self.path) == self._root and not os.path.islink(self.path)
        if not self._root or direct:
            return
        if not Path(self.path).resolve().is_relative_to(Path(self._root).resolve()):
            raise UsageError(
                f"{self} is a link to a file outside its folder, which is never followed. "
                "If you trust it, copy the folder with its links resolved (cp -RL)."
            )

    def detached(self) -> LocalLocation:
        location = LocalLocation(self.path)
        location.shown = self.shown
        return location

    def close(self) -> None:
        while self._held:
            self._held.pop().close()

    def commit_file(self, *, replace: bool, size: int = 0) -> AbstractContextManager[Sink]:
        return durable.commit_file(self.path, self, replace)

    @contextmanager
    def commit_folder(self, *, replace: bool) -> Iterator[Location]:
        with durable.commit_folder(self.path, self, replace) as aside:
            yield self._derive(aside, self.shown)

    def create(self, size: int = 0) -> AbstractContextManager[Sink]:
        return durable.create(self.path, self)

    def sync(self, names: Iterable[str]) -> None:
        with explained(self, "write"):
            durable.sync_files([os.path.join(self.path, name) for name in names])

    def duplicate(self, target: Location) -> None:
        with explained(target, "write"):
            durable.duplicate(self.path, os.fspath(target.address))

    def move(self, target: Location) -> None:
        with explained(self, "rename"):
            os.rename(self.path, target.address)

    def remove(self) -> None:
        with explained(self, "delete"):
            durable.remove(self.path)

    @contextmanager
    def lock(self) -> Iterator[None]:
        with explained(self, "write"):
            durable.make_folders(self.path)
        if sys.platform == "win32":
            yield
            return
        import fcntl

        descriptor = os.open(self.path, os.O_RDONLY)
        try:
            with suppress(OSError):  # some network file systems have no locks
                fcntl.flock(descriptor, fcntl.LOCK_EX)
            yield
        finally:
            with suppress(OSError):  # a forked child shares the lock, so closing is not enough
                fcntl.flock(descriptor, fcntl.LOCK_UN)
            os.close(descriptor)

    def unfinished(self) -> list[tuple[str, Location]]:
        matches = filter(None, map(durable.ASIDE.fullmatch, self.names() or ()))
        return [(match["name"], self / match[0]) for match in matches]


class LocalFile(File):
    """A held file reads on unharmed when its path is replaced or deleted."""

    location: LocalLocation

    def __init__(self, location: LocalLocation, hold: bool) -> None:
        self.location = location
        self._descriptor: int | None = None
        self._closed = False
        self._map: Array | None = None
        status = os.stat(location.path)
        if not stat.S_ISREG(status.st_mode):
            raise damaged(location, "expected a regular file")
        if hold:
            self._descriptor = os.open(location.path, os.O_RDONLY | durable.BINARY)
            self._release = weakref.finalize(self, os.close, self._descriptor)
            status = os.fstat(self._descriptor)
        self.size = status.st_size
        self.version = (status.st_size, status.st_mtime_ns, status.st_ino)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_descriptor": None, "_release": None, "_map": None}

    def close(self) -> None:
        self._closed = True
        self._descriptor = self._map = None
        self._release()

    @contextmanager
    def _opened(self) -> Iterator[int]:
        if self._descriptor is not None:
            yield self._descriptor
            return
        if self._closed:
            raise UsageError(f"{self} is closed. Read its tensors inside the `with` block.")
        descriptor = os.open(self.location.path, os.O_RDONLY | durable.BINARY)
        try:
            status = os.fstat(descriptor)
            if (status.st_size, status.st_mtime_ns, status.st_ino) != self.version:
                raise StorageError(f"{self} changed while it was being read. Open it again.")
            yield descriptor
        finally:
            os.close(descriptor)

    def read_into(self, offset: int, target: memoryview) -> None:
        self.require(offset, len(target))
        try:
            if self._descriptor is not None:  # the usual case, and hot with many small tensors
                self._fill(self._descriptor, offset, target)
            else:
                with self._opened() as descriptor:
                    self._fill(descriptor, offset, target)
        except OSError as error:
            raise failure(self, "read", error) from None

    def _fill(self, descriptor: int, offset: int, target: memoryview) -> None:
        while target:
            count = _read_at(descriptor, target, offset)
            if count == 0:
                raise self.cut_short(offset + len(target), offset)
            offset, target = offset + count, target[count:]

    def read(self, offset: int, size: int) -> Bytes:
        self.require(offset, size)
        data = np.empty(size, np.uint8).data if size >> 22 else memoryview(bytearray(size))
        self.read_into(offset, data)  # NumPy's large blocks are neither zeroed nor in small pages
        return data

    def map(self) -> Array:
        if self._map is None:
            with explained(self, "map"), self._opened() as descriptor:  # noqa: SIM117
                with open(descriptor, "rb", closefd=False) as stream:
                    self._map = np.memmap(stream, mode="r")
        return self._map


if sys.platform == "win32":
    _seeking = threading.Lock()

    def _read_at(descriptor: int, target: memoryview, offset: int) -> int:
        with _seeking, open(descriptor, "rb", buffering=0, closefd=False) as stream:
            stream.seek(offset)
            return stream.readinto(target[: 1 << 30])

else:

    def _read_at(descriptor: int, target: memoryview, offset: int) -> int:
        return os.preadv(descriptor, [target[: 1 << 30]], offset)
