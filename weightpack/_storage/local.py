"""Paths on a local or mounted file system."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from weightpack._core.errors import UsageError, printable
from weightpack._core.readers import EVERYONE, Readers
from weightpack._storage import asides, durable, locks, permissions
from weightpack._storage.base import Closable, File, Location, Sink
from weightpack._storage.durable import explained
from weightpack._storage.local_file import LocalFile


class LocalLocation(Location):
    is_local = True

    def __init__(self, path: str, held: list[Closable] | None = None, root: str = "") -> None:
        self.shown = path
        self.path = _absolute(path) if held is None else path
        self._held = [] if held is None else held
        self._root = root
        """For a `member`, the folder that no link may lead out of."""
        self._earlier: list[str] = []
        self._limit = "", EVERYONE
        """The start of some paths, and who may read what is committed there."""

    def _derive(self, path: str, shown: str) -> LocalLocation:
        location = LocalLocation(path, self._held)
        location.shown, location._limit = shown, self._limit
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
            file = LocalFile(self, self.path, hold)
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

    def keep(self, resource: Closable) -> None:
        self._held.append(resource)

    def close(self) -> None:
        while self._held:
            self._held.pop().close()

    def commit_file(self, *, replace: bool, size: int = 0) -> AbstractContextManager[Sink]:
        return durable.commit_file(self.path, self, replace, self._earlier, self._allowed, size)

    def readers(self) -> Readers:
        return permissions.readers_of(self.path)

    def limited_to(self, readers: Readers) -> Location:
        location = self._derive(self.path, self.shown)
        location._limit = self.path, readers
        return location

    @property
    def _allowed(self) -> Readers:
        start, readers = self._limit
        return readers if self.path.startswith(start) else EVERYONE

    def replacing(self, earlier: Iterable[Location]) -> Location:
        location = self._derive(self.path, self.shown)
        location._earlier = [os.fspath(file.address) for file in earlier]
        return location

    @contextmanager
    def commit_folder(self, *, replace: bool, last: str = "") -> Iterator[Location]:
        with durable.commit_folder(self.path, self, replace, self._allowed) as aside:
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
            durable.make_folders(os.path.dirname(target.address))
            os.rename(self.path, target.address)

    def remove(self) -> None:
        with explained(self, "delete"):
            durable.remove(self.path)

    @contextmanager
    def lock(self) -> Iterator[None]:
        with ExitStack() as stack:
            with explained(self, "write"):
                durable.make_folders(self.path)
                stack.enter_context(locks.folder(self.path, self))
            yield

    def exclusive(self) -> AbstractContextManager[None]:
        return durable.exclusive(self.path, self)

    def unfinished(self) -> list[tuple[str, Location]]:
        matches = filter(None, map(asides.ASIDE.fullmatch, self.names() or ()))
        return [(match["name"], self / match[0]) for match in matches]


def _absolute(path: str) -> str:
    """The absolute path. Unlike `abspath`, it takes `link/..` as the target's parent."""
    parts = path.split("/")
    with explained(printable(path), "find"):
        if ".." in parts and sys.platform != "win32":  # Windows itself resolves .. by the text
            end = len(parts) - parts[::-1].index("..")
            os.stat(above := "/".join(parts[:end]))
            path = os.path.join(os.path.realpath(above), *parts[end:])
        return os.path.abspath(path)
