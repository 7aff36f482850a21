"""Ctrl-C and SIGTERM end the command: tidily if Python gets to run, and in any case soon."""

import os
import select
import signal
from contextlib import suppress
from types import FrameType

_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_PATIENCE_SECONDS = 3
_HEARD = b"\0"


def end_on_signals() -> None:
    """Makes both signals interrupt the command, and forks a watcher that kills it if it hangs.

    A C library that hangs, as HDF5 can on a damaged file, lets no handler or thread run.

    But each signal still reaches the wakeup pipe, so another process can watch that.
    """
    reader, writer = os.pipe()

    def interrupt(number: int, frame: FrameType | None) -> None:
        with suppress(OSError):
            os.write(writer, _HEARD)
        raise KeyboardInterrupt

    for number in _SIGNALS:
        if signal.getsignal(number) is not signal.SIG_IGN:  # as in a shell's background job
            signal.signal(number, interrupt)
    with suppress(AttributeError, OSError):  # Windows can't fork, and a full machine may not
        command = os.getpid()
        if os.fork() == 0:
            try:
                _watch(reader, writer, command)
            finally:
                os._exit(0)
        os.set_blocking(writer, False)
        signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
    os.close(reader)


def _watch(reader: int, writer: int, command: int) -> None:
    for number in _SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    for descriptor in (0, 1, 2, writer):
        os.close(descriptor)
    patience = None
    while select.select([reader], [], [], patience)[0]:
        if not (news := os.read(reader, 1)):  # the command has ended
            return
        patience = None if news == _HEARD else (patience or _PATIENCE_SECONDS * 2) / 2
    os.kill(command, signal.SIGKILL)
