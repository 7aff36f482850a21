"""Locks between processes and threads, which end with their holder however it dies.

A thread may take a lock that it already holds. A forked child holds none of its parent's.
"""

import errno
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass

from weightpack._core import forks

_QUIET_SECONDS = 0.5
_POLL_SECONDS = 0.002
_NO_LINKS = getattr(os, "O_NOFOLLOW", 0)


@dataclass(eq=False)
class _Claim:
    """A descriptor that holds a lock, or waits for it."""

    descriptor: int
    thread: int
    status: os.stat_result
    is_held: bool = False


_claims: set[_Claim] = set()
_no_fork = forks.delaying_lock()  # so that a child inherits only listed descriptors


def folder(path: str, where: object) -> AbstractContextManager[None]:
    """Lock the folder itself, so that not even a kill leaves a lock file in it."""
    if sys.platform == "win32":  # which can't open a folder
        return file(os.path.join(path, ".lock.partial"), where)
    return _held(path, where, is_temporary=False)


def file(path: str, where: object) -> AbstractContextManager[None]:
    """Lock by way of a temporary file, which is deleted on release."""
    return _held(path, where, is_temporary=True)


def new_file(path: str) -> AbstractContextManager[int | None]:
    """Make a file, lock it, and delete it on release. Gives its descriptor, or None if taken."""
    return _tried(path, os.O_CREAT | os.O_EXCL, lambda descriptor: _lock(descriptor, block=False))


def abandoned_file(path: str) -> AbstractContextManager[int | None]:
    """Take over a `new_file`. None unless its holder is dead, which only a real lock can show."""
    return _tried(path, 0, lambda descriptor: _lock(descriptor, block=False, if_no_locks=False))


@contextmanager
def _tried(path: str, flags: int, lock: Callable[[int], bool]) -> Iterator[int | None]:
    def open_file(path: str) -> int:
        return os.open(path, os.O_RDWR | _NO_LINKS | flags, 0o600)

    with ExitStack() as stack:
        descriptor = None
        with suppress(FileExistsError):
            claim = stack.enter_context(_claimed(path, True, open_file))
            claim.is_held = lock(claim.descriptor) and _is_at(path, claim)
            descriptor = claim.descriptor if claim.is_held else None
        yield descriptor


@contextmanager
def _held(path: str, where: object, is_temporary: bool) -> Iterator[None]:
    waiting = _Waiting(where)
    while True:
        with _claimed(path, is_temporary, _create if is_temporary else _open_folder) as claim:
            if _is_held_by_this_thread(claim):
                yield
                return
            waiting.until_locked(claim.descriptor)
            if _is_at(path, claim):  # or else its last holder deleted it
                claim.is_held = True
                yield
                return


@contextmanager
def _claimed(path: str, is_temporary: bool, opener: Callable[[str], int]) -> Iterator[_Claim]:
    with _no_fork:
        descriptor = opener(path)
        claim = _Claim(descriptor, threading.get_ident(), os.fstat(descriptor))
        _claims.add(claim)
    try:
        yield claim
    finally:
        with _no_fork:
            if claim in _claims:  # in a forked child it is not
                _claims.remove(claim)
                _release(descriptor, path if is_temporary and claim.is_held else None)


def _open_folder(path: str) -> int:
    return os.open(path, os.O_RDONLY)


def _create(path: str) -> int:
    try:
        return os.open(path, os.O_RDWR | os.O_CREAT | _NO_LINKS, 0o666)
    except PermissionError:  # another user's, which we can still lock
        return os.open(path, os.O_RDONLY | os.O_CREAT | _NO_LINKS, 0o666)


def _is_held_by_this_thread(claim: _Claim) -> bool:
    return any(
        other.is_held
        and other.thread == claim.thread
        and os.path.samestat(other.status, claim.status)
        for other in _claims.copy()
    )


def _is_at(path: str, claim: _Claim) -> bool:
    try:
        return os.path.samestat(os.stat(path), claim.status)
    except FileNotFoundError:
        return False


class _Waiting:
    def __init__(self, where: object) -> None:
        self._where = where
        self._speak_at = time.monotonic() + _QUIET_SECONDS
        self._has_spoken = False

    def until_locked(self, descriptor: int) -> None:
        while not _lock(descriptor, block=self._has_spoken):
            if not self._has_spoken and time.monotonic() > self._speak_at:
                import logging

                logging.getLogger("weightpack").warning(
                    "Waiting for the lock on %s, which another writer holds", self._where
                )
                self._has_spoken = True
            time.sleep(_POLL_SECONDS)


def _delete(path: str | None) -> None:
    if path is not None:
        with suppress(OSError):
            os.unlink(path)


if sys.platform == "win32":
    import msvcrt

    def _lock(descriptor: int, block: bool, if_no_locks: bool = True) -> bool:
        try:
            msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
        except OSError as error:
            return if_no_locks and error.errno != errno.EACCES
        return True

    def _release(descriptor: int, path: str | None) -> None:
        with suppress(OSError):
            msvcrt.locking(descriptor, msvcrt.LK_UNLCK, 1)
        os.close(descriptor)
        _delete(path)  # which fails, as it should, if the next writer has it open

else:
    import fcntl

    def _lock(descriptor: int, block: bool, if_no_locks: bool = True) -> bool:
        """False if it is taken. Some network file systems have no locks, and there we go on."""
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if block else fcntl.LOCK_NB))
        except OSError as error:
            return if_no_locks and error.errno != errno.EWOULDBLOCK
        return True

    def _release(descriptor: int, path: str | None) -> None:
        _delete(path)
        with suppress(OSError):  # a child that C code forked still shares the descriptor
            fcntl.flock(descriptor, fcntl.LOCK_UN)
        os.close(descriptor)

    def _forget_in_child() -> None:
        while _claims:
            os.close(_claims.pop().descriptor)

    forks.on_fork(after_in_child=_forget_in_child)
