"""What a format may ask of storage."""

from __future__ import annotations

import io
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import IO, Any, Protocol

from weightpack._core import limits
from weightpack._core.dtypes import Array
from weightpack._core.errors import DamagedError, ExistsError, StorageError, damaged
from weightpack._core.readers import EVERYONE, Readers
from weightpack._core.tensor import Bytes

UNFINISHED = ".weightpack-unfinished"
"""Marks a folder that is being written in place, on storage that can't rename."""


def changed(where: object) -> StorageError:
    return StorageError(f"{where} changed while it was being read. Open it again.")


class Closable(Protocol):
    def close(self) -> None: ...


class File(ABC):
    """A file open for reading, from any thread. A pickled one reopens itself."""

    location: Location
    size: int
    version: object = None
    """Changes when the file does."""

    def __str__(self) -> str:
        return str(self.location)

    @property
    def stored_size(self) -> int:
        """The size of the outermost file that holds this one, which limits on unpacking use."""
        return self.location.packed_size or self.size

    @abstractmethod
    def read_into(self, offset: int, target: memoryview) -> None:
        """Fill all of `target`, or raise."""

    def read_checksummed_into(self, offset: int, target: memoryview) -> None:
        """Like `read_into`, for a caller whose checksum will show if the file was rewritten."""
        self.read_into(offset, target)

    def settle(self) -> None:  # noqa: B027
        """Makes sure that any later rewrite shows. Call it before reading with no checksum."""

    def is_current(self) -> bool:
        """False if its path is known to lead to another file by now, or to none."""
        return True

    def changed(self) -> StorageError:
        return changed(self)

    def read(self, offset: int, size: int) -> Bytes:
        self.require(offset, size)
        data = bytearray(size)
        self.read_into(offset, memoryview(data))
        return data

    def peek(self, offset: int, size: int) -> bytes:
        """Up to `size` bytes of the file's structure, which slow storage may fetch in blocks."""
        return (
            bytes(self.read(offset, min(size, self.size - offset))) if offset < self.size else b""
        )

    def announce(self, offset: int, size: int) -> None:  # noqa: B027
        """Say that this range will be read, after those announced before it."""

    def map(self) -> Array | None:
        """The whole file as read-only bytes in memory, if this storage can do that."""
        return None

    def read_whole(self) -> bytes:
        """All the bytes of a small file, such as a header or an index."""
        limits.check(self, "the size in bytes", self.size, limits.HEADER_BYTES)
        return bytes(self.read(0, self.size))

    def stream(self) -> IO[bytes]:
        """A file object, for libraries that want one."""
        self.settle()
        return Stream(self)  # type: ignore[return-value]

    def require(self, offset: int, size: int) -> None:
        if offset < 0:
            raise damaged(self, "it refers to a place before its own start")
        if size < 0:
            raise damaged(self, "it states a negative size")
        if offset + size > self.size:
            raise self.cut_short(offset + size, self.size)

    def cut_short(self, expected: int, found: int) -> DamagedError:
        return damaged(self, f"expected at least {expected:,} bytes, found {found:,}")


class MemoryFile(File):
    def __init__(self, location: Location, data: bytes) -> None:
        self.location, self.size, self._data = location, len(data), data

    def read_into(self, offset: int, target: memoryview) -> None:
        self.require(offset, len(target))
        target[:] = memoryview(self._data)[offset : offset + len(target)]


class Sink(ABC):
    """A file being written from start to end."""

    position = 0

    @abstractmethod
    def write(self, data: Bytes) -> None: ...

    @abstractmethod
    def reserve(self, size: int) -> None:
        """Leave room for bytes that depend on what follows. One such gap can be open."""

    @abstractmethod
    def fill(self, data: Bytes) -> None:
        """Close the gap."""

    @abstractmethod
    def scratch(self) -> AbstractContextManager[IO[bytes]]:
        """A temporary local file."""


class Location(ABC):
    """A path or URL, taken literally: nothing in it is a wildcard."""

    is_local: bool
    packing = 0
    """How many tar or ZIP files this is inside."""
    packed_size = 0
    """The size of the outermost of them."""
    has_checksums = False
    """Whether one of those files has a checksum for what is here."""

    @property
    @abstractmethod
    def name(self) -> str: ...

    @property
    @abstractmethod
    def parent(self) -> Location: ...

    @property
    @abstractmethod
    def address(self) -> Any:
        """What `locate` takes to come back here. Unlike `str`, it may hold secrets."""

    @property
    @abstractmethod
    def identity(self) -> str:
        """The same for every spelling of this location."""

    @abstractmethod
    def __truediv__(self, name: str) -> Location: ...

    def sibling(self, name: str) -> Location:
        return self.parent / name

    def plus(self, ending: str) -> Location:
        return self.sibling(self.name + ending)

    def parts(self, pattern: re.Pattern[str]) -> list[re.Match[str]]:
        """The names beside this that match, with this one's name as the group `prefix`."""
        matches = filter(None, map(pattern.fullmatch, self.parent.names() or ()))
        return [match for match in matches if match["prefix"] == self.name]

    def member(self, name: str, *, follow_links: bool = False) -> Location:
        """A file in this folder whose name came from another file, and so is not trusted.

        With `follow_links` a symbolic link may lead out of the folder, though the name may not.
        The caller must then prove that what it finds is the file that it expected.
        """
        parts = name.replace("\\", "/").split("/")
        if not parts[0] or ".." in parts or "\0" in name or name[1:2] == ":":
            raise damaged(self, f"it refers to {name!r}, which is outside its folder")
        return self / "/".join(part for part in parts if part not in ("", "."))

    def is_within(self, folder: Location) -> bool:
        """Whether this is below `folder`, once links to folders are followed."""
        inside = (folder / "_").identity[:-1]
        return self.identity.startswith(inside) and self.identity != inside

    @abstractmethod
    def is_file(self) -> bool: ...

    @abstractmethod
    def names(self) -> list[str] | None:
        """What this folder holds, in order; None if it is no folder or can't be listed."""

    def exists(self) -> bool:
        return self.is_file() or self.names() is not None

    def raise_if_refused(self) -> None:  # noqa: B027
        """Raises if the server has refused access.

        `is_file` does not, since a server may refuse a file just for being absent.
        """

    @abstractmethod
    def open(self, *, hold: bool = True) -> File:
        """With `hold=False` no descriptor stays open, for sources of very many files."""

    def open_sized(self, size: int) -> File:
        """Opens a file whose size and checksum are known, without asking the storage for them."""
        return self.open(hold=False)

    def read_whole(self) -> bytes:
        return self.open(hold=False).read_whole()

    def detached(self) -> Location:
        """The same place, with a `close` that spares the files of its relatives."""
        return self

    @abstractmethod
    def keep(self, resource: Closable) -> None:
        """Close `resource` when this is closed."""

    @abstractmethod
    def close(self) -> None: ...

    @abstractmethod
    def commit_file(self, *, replace: bool, size: int = 0) -> AbstractContextManager[Sink]:
        """Write a file of about `size` bytes that appears whole and durable, or not at all."""

    @abstractmethod
    def commit_folder(self, *, replace: bool, last: str = "") -> AbstractContextManager[Location]:
        """Write a folder that appears whole and durable, or not at all.

        `create` and `sync` its files in the location that this gives, ending with `last`.
        """

    @abstractmethod
    def create(self, size: int = 0) -> AbstractContextManager[Sink]: ...

    def sync(self, names: Iterable[str]) -> None:  # noqa: B027
        """Make these files of the folder durable, where `create` alone does not."""

    @abstractmethod
    def duplicate(self, target: Location) -> None:
        """Make `target`, in one step, a file with the same bytes as this one."""

    @abstractmethod
    def move(self, target: Location) -> None: ...

    @abstractmethod
    def remove(self) -> None:
        """Delete this file or folder, if it is there."""

    def lock(self) -> AbstractContextManager[None]:
        """Wait until no other process holds this folder, where the storage has locks."""
        return nullcontext()

    def exclusive(self) -> AbstractContextManager[None]:
        """Be the only writer of this name, for a change that takes several steps.

        This is independent of the `lock` of its folder, whose holder may be waiting for us.
        """
        return nullcontext()

    def replacing(self, earlier: Iterable[Location]) -> Location:
        """The same place, where `commit_file` grants no more access than those files do."""
        return self

    def readers(self) -> Readers:
        """Who may read this file, or this folder and its files, where the storage tells."""
        return EVERYONE

    def limited_to(self, readers: Readers) -> Location:
        """The same place, where only they may read a commit, also one with an ending added."""
        return self

    def unfinished(self) -> list[tuple[str, Location]]:
        """What commits into this folder left behind, each with the name that it was to have.

        Without a lock there is nothing to tell: a killed commit looks like one that is going on.
        """
        return []

    def already_exists(self) -> ExistsError:
        return ExistsError(
            f"{self} already exists. Choose another destination, "
            "or replace it with --force (overwrite=True in Python)."
        )


class Stream(io.RawIOBase):
    """Reads a file's structure, through any cache that its storage keeps for that."""

    def __init__(self, file: File) -> None:
        self.file, self._position = file, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = offset + (0, self._position, self.file.size)[whence]
        if position < 0:
            raise OSError("seek before the start of the file")
        self._position = position
        return position

    def read(self, size: int | None = -1) -> bytes:
        left = max(0, self.file.size - self._position)
        size = left if size is None or size < 0 else min(size, left)
        data = self.file.peek(self._position, size)
        self._position += len(data)
        return data

    def readinto(self, target: Any) -> int:
        data = self.read(len(target))
        memoryview(target)[: len(data)] = data
        return len(data)
