"""Keeps a new file from being more open than its source, or than the one it replaces."""

import os
import stat
import sys
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

from weightpack._core.readers import EVERYONE, OWNER, Readers, of_all

_ACCESS_LIST = "system.posix_acl_access"


class Permissions(NamedTuple):
    mode: int
    owner: int
    group: int
    access_list: bytes | None

    @classmethod
    def narrowest(cls, paths: Iterable[str]) -> "Permissions | None":
        """What all of these allow; None if none of them is there."""
        found = {}
        for path in paths:
            with suppress(OSError):
                found[path] = os.stat(path)
        if not found:
            return None
        path, first = next(iter(found.items()))
        mode, access_list = stat.S_IMODE(first.st_mode), _access_list(path)
        for other, status in found.items():
            mode &= status.st_mode
            if other != path and (status.st_gid, _access_list(other)) != (
                first.st_gid,
                access_list,
            ):
                mode = _without_group(mode)
        return cls(mode, first.st_uid, first.st_gid, access_list)

    def limited_to(self, readers: Readers) -> "Permissions":
        return self._replace(
            mode=self.mode & readers.mask(None if self.access_list else self.group)
        )

    def give_to(self, path: str) -> None:
        mode = self.mode if self._give_group(path) else _without_group(self.mode)
        with suppress(OSError):  # some file systems have no permissions
            os.chmod(path, mode)

    def _give_group(self, path: str) -> bool:
        """Sets the file's group, owner and access list. Returns whether that worked."""
        try:
            if sys.platform == "linux" and _access_list(path) != self.access_list:
                if self.access_list is None:
                    os.removexattr(path, _ACCESS_LIST)
                else:
                    os.setxattr(path, _ACCESS_LIST, self.access_list)
            if sys.platform != "win32":
                status = os.stat(path)
                if status.st_gid != self.group:
                    os.chown(path, -1, self.group)
                if status.st_uid != self.owner and os.geteuid() == 0:
                    os.chown(path, self.owner, -1)
        except OSError:
            return False
        return True


def readers_of(path: str | int, depth: int = 2) -> Readers:
    """Who may read a file, or a folder and what is in it, as deep as a SavedModel's variables."""
    try:
        status = os.stat(path)
        is_folder = stat.S_ISDIR(status.st_mode)
        names = os.listdir(path) if is_folder and depth else []
    except OSError:
        return EVERYONE  # what we can't reach is not copied
    of_group, of_others = (0o010, 0o001) if is_folder else (0o040, 0o004)
    if not status.st_mode & of_group:
        return OWNER
    if status.st_mode & of_others:
        own = EVERYONE
    else:  # with an access list, the group's bits are only a ceiling
        own = OWNER if _access_list(path) else Readers(group=status.st_gid)
    inside = (readers_of(f"{path}/{name}", depth - 1) for name in names if name[0] != ".")
    return of_all([own, *inside])


def mask_in(folder: str, readers: Readers) -> int:
    """The permission bits that something new in this folder may have."""
    if readers.group is None or sys.platform == "win32":
        return readers.mask(None)
    status = os.stat(folder)
    # Systems differ in whether a new file gets the group of its folder or of the process.
    is_certain = status.st_mode & stat.S_ISGID or status.st_gid == os.getegid()
    return readers.mask(status.st_gid if is_certain else None)


def _without_group(mode: int) -> int:
    """Leave the group and the others only what both had."""
    shared = mode & (mode >> 3) & 0o7
    return mode & ~0o77 | shared << 3 | shared


def _access_list(path: str | int) -> bytes | None:
    if sys.platform == "linux":
        with suppress(OSError):
            return os.getxattr(path, _ACCESS_LIST)
    return None
