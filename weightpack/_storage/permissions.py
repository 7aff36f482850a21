"""Carries permissions over, so a new file is never more open than the one it replaces."""

import os
import stat
import sys
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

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


def _without_group(mode: int) -> int:
    """Leave the group and the others only what both had."""
    shared = mode & (mode >> 3) & 0o7
    return mode & ~0o77 | shared << 3 | shared


def _access_list(path: str) -> bytes | None:
    if sys.platform == "linux":
        with suppress(OSError):
            return os.getxattr(path, _ACCESS_LIST)
    return None
