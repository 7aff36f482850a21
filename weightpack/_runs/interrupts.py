"""Lets a training loop finish its step and save, when it is told to stop."""

import logging
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from weightpack._core.errors import UsageError
from weightpack._core.public import public

log = logging.getLogger("weightpack")


@public
@contextmanager
def deferred_interrupt() -> Iterator[threading.Event]:
    """Let a training loop finish its step and save when it gets Ctrl-C or SIGTERM.

    The first signal in the `with` block only sets an event. A second raises KeyboardInterrupt.

    Yields:
        A `threading.Event` for the loop to check.

    Raises:
        UsageError: This is not the main thread, which alone gets signals.

    Example:
        >>> import numpy as np
        >>> import weightpack as wp
        >>> run = wp.CheckpointManager("run")
        >>> with wp.deferred_interrupt() as stop:
        ...     for step in range(3):
        ...         run.save(step, {"w": np.ones(2)})
        ...         if stop.is_set():
        ...             break
    """
    if threading.current_thread() is not threading.main_thread():
        raise UsageError("Only the main thread gets signals, so call deferred_interrupt there.")
    stop = threading.Event()

    def handle(number: int, frame: object) -> None:
        if stop.is_set():
            raise KeyboardInterrupt
        stop.set()
        log.warning("Got %s. Stopping soon; another stops at once", signal.Signals(number).name)

    earlier = {number: signal.signal(number, handle) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield stop
    finally:
        for number, handler in earlier.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
