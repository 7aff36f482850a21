"""The members of a tar or ZIP file, as a folder that can only be read.

A member's name is a key in a dict and never a path on a disk, so it can't lead anywhere else.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NoReturn, TypeAlias

from weightpack._core import limits
from weightpack._core.dtypes import Array
from weightpack._core.errors import NotFoundError, UsageError, damaged, printable, some, warn
from weightpack._storage.base import Closable, File, Location

Member: TypeAlias = Callable[[Location], File]
"""Opens a member, given the location that it is to go by."""
_Folder: TypeAlias = "dict[str, _Folder | Member]"
_Parts: TypeAlias = tuple[str, ...]

_MOST_HOPS = 8


class Part(File):
    """A range of another file."""

    def __init__(self, whole: File, start: int, size: int, location: Location) -> None:
        self.location, self.size = location, size
        self._whole, self._start = whole, start

    def read_into(self, offset: int, target: memoryview) -> None:
        self.require(offset, len(target))
        self._whole.read_into(self._start + offset, target)

    def peek(self, offset: int, size: int) -> bytes:
        size = min(size, self.size - offset)
        return self._whole.peek(self._start + offset, size) if size > 0 else b""

    def settle(self) -> None:
        self._whole.settle()

    def announce(self, offset: int, size: int) -> None:
        if offset + size <= self.size:
            self._whole.announce(self._start + offset, size)

    def map(self) -> Array | None:
        whole = self._whole.map()
        return None if whole is None else whole[self._start : self._start + self.size]


class Tree:
    """Collects the members of one archive."""

    def __init__(self, file: File, *, has_checksums: bool) -> None:
        self.container = file.location
        self.stored_size = file.stored_size
        self.has_checksums = has_checksums or self.container.has_checksums
        self.depth = self.container.packing + 1
        limits.check(file, "the nesting of archives", self.depth, limits.NESTED_ARCHIVES)
        self._root: _Folder = {}
        self._links: dict[str, str] = {}
        self._left_out: list[str] = []
        self._repeated: list[str] = []
        self._members = self._folders = self._characters = 0

    def count(self, name: str) -> None:
        """Call this for each member, whether it is added or not."""
        self._members += 1
        self._characters += len(name)
        where = self.container
        limits.check(where, "the number of members", self._members, limits.MEMBERS)
        limits.check(where, "the length of a name", len(name), limits.NAME_CHARACTERS)
        limits.check(where, "the length of all names", self._characters, limits.MEMBER_CHARACTERS)

    def add(self, name: str, member: Member) -> None:
        parts = _split(name)
        if not parts or ".." in parts:
            self._left_out.append(name)
        elif not parts[-1].startswith("._") and "__MACOSX" not in parts:
            folder = self._make_folder(parts[:-1])
            if isinstance(folder.get(parts[-1]), dict):
                raise damaged(self.container, f"{name!r} is both a file and a folder")
            if parts[-1] in folder:
                self._repeated.append(name)
            folder[parts[-1]] = member
            self._links.pop("/".join(parts), None)

    def link(self, name: str, target: str) -> None:
        """`target` is a path from the root. The link counts only if a member is there."""
        self._links["/".join(_split(name))] = target

    def finish(self) -> PackedLocation:
        """The root folder."""
        for name, member in [(name, self._follow(name)) for name in self._links]:
            if member:
                self.add(name, member)
            else:
                self._left_out.append(name)
        if self._left_out:
            warn(f"{self.container}: left out {some(self._left_out)}, which lead to no file in it.")
        if self._repeated:
            warn(f"{self.container} has {some(self._repeated)} more than once. Using the last.")
        return PackedLocation(self, ())

    def find(self, parts: Sequence[str]) -> _Folder | Member | None:
        found: _Folder | Member | None = self._root
        for part in parts:
            found = found.get(part) if isinstance(found, dict) else None
        return found

    def _follow(self, name: str) -> Member | None:
        for _ in range(_MOST_HOPS):
            if name not in self._links:
                found = self.find(_split(name))
                return None if isinstance(found, dict) else found
            name = self._links[name]
            if name.startswith("/"):
                break
        return None

    def _make_folder(self, parts: _Parts) -> _Folder:
        limits.check(self.container, "the nesting of folders", len(parts), limits.NESTING)
        folder = self._root
        for part in parts:
            self._folders += part not in folder
            inner = folder.setdefault(part, {})
            if not isinstance(inner, dict):
                raise damaged(self.container, f"{part!r} is both a file and a folder")
            folder = inner
        limits.check(self.container, "the number of folders", self._folders, limits.MEMBERS)
        return folder


class ReadOnlyLocation(Location):
    is_local = False

    @property
    def address(self) -> str:
        return str(self)

    def _refuse(self, *arguments: Any, **keywords: Any) -> NoReturn:
        raise UsageError(f"{self} can only be read. Write elsewhere.")

    commit_file = commit_folder = create = sync = duplicate = move = remove = lock = _refuse


class PackedLocation(ReadOnlyLocation):
    def __init__(self, tree: Tree, parts: _Parts) -> None:
        self._tree, self._parts = tree, parts
        self.packing, self.has_checksums = tree.depth, tree.has_checksums
        self.packed_size = tree.stored_size

    def __str__(self) -> str:
        return "/".join([str(self._tree.container), *map(printable, self._parts)])

    @property
    def name(self) -> str:
        return self._parts[-1] if self._parts else ""

    @property
    def parent(self) -> PackedLocation:
        return PackedLocation(self._tree, self._parts[:-1])

    @property
    def identity(self) -> str:
        return "/".join([self._tree.container.identity, *self._parts])

    def __truediv__(self, name: str) -> PackedLocation:
        return PackedLocation(self._tree, self._parts + _split(name))

    def is_file(self) -> bool:
        return callable(self._tree.find(self._parts))

    def names(self) -> list[str] | None:
        found = self._tree.find(self._parts)
        return sorted(found) if isinstance(found, dict) else None

    def open(self, *, hold: bool = True) -> File:
        if not callable(member := self._tree.find(self._parts)):
            raise NotFoundError(f"Can't read {self}: the archive has no such file.")
        return member(self)

    def keep(self, resource: Closable) -> None:
        self._tree.container.keep(resource)

    def close(self) -> None:
        """Does nothing, since all open files belong to the location of the archive."""


def _split(name: str) -> _Parts:
    return tuple(part for part in name.split("/") if part not in ("", "."))
