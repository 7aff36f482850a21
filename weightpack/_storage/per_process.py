"""State that a forked child must make anew: locks, threads, connections and the event loop."""

import asyncio
import os
import selectors
import threading
from collections.abc import Callable
from typing import Generic, TypeVar

T = TypeVar("T")

_process = object()  # not the pid, which a descendant may be given again


def _become_child() -> None:
    global _process
    for loop in event_loop.made():  # the parent's connections are not ours to complain about
        loop.set_exception_handler(lambda loop, context: None)
    _process = object()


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

    def made(self) -> list[T]:
        """The values made so far, in this process and in its ancestors."""
        return list(self._values.values())


def _start_loop() -> asyncio.AbstractEventLoop:
    # Not epoll: a forked child shares that set, so dropping a socket would drop the parent's too.
    selector = getattr(selectors, "PollSelector", selectors.SelectSelector)
    loop = asyncio.SelectorEventLoop(selector())
    threading.Thread(target=loop.run_forever, name="weightpack-network", daemon=True).start()
    return loop


event_loop = PerProcess(_start_loop)

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_become_child)
