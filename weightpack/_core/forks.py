"""What a forked child must not inherit: held locks, threads and connections."""

import os
import threading
from collections.abc import Callable
from typing import Generic, TypeVar

T = TypeVar("T")

on_fork: Callable[..., None] = getattr(os, "register_at_fork", lambda **hooks: None)

_process = object()  # not the pid, which a descendant may be given again


def _become_child() -> None:
    global _process
    _process = object()


on_fork(after_in_child=_become_child)


def delaying_lock() -> "threading.RLock":
    """A new lock that `fork` waits for, so that no child sees the work that it guards half done."""
    lock = threading.RLock()
    on_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)
    return lock


class PerProcess(Generic[T]):
    """A value made on first use in each process.

    A child never frees its parent's value, since that might close the parent's connection.
    """

    def __init__(self, make: Callable[[], T]) -> None:
        self._make = make
        self._values: dict[object, T] = {}
        self._locks: dict[object, threading.Lock] = {}

    def get(self) -> T:
        with self._locks.setdefault(_process, threading.Lock()):
            if _process not in self._values:
                self._values[_process] = self._make()
            return self._values[_process]

    def peek(self) -> T | None:
        return self._values.get(_process)

    def forget(self) -> None:
        with self._locks.setdefault(_process, threading.Lock()):
            self._values.pop(_process, None)
