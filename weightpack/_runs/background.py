"""Runs one save at a time on another thread, and never loses its failure."""

import atexit
import logging
import os
import sys
import traceback
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

log = logging.getLogger("weightpack")


class Background:
    def __init__(self) -> None:
        self._process = os.getpid()
        self._pending: Future[None] | None = None
        self._watched_worker: int | None = None

    def start(self, job: Callable[[], None], step: int) -> None:
        """Begin the job. Python finishes it before exiting. Call `wait` before the next one."""

        def logged() -> None:
            try:
                job()
            except BaseException as error:
                log.error("The background save of step %d failed: %s", step, error)
                raise

        # Each job has its own executor, so no idle thread is left for a fork to inherit.
        executor = ThreadPoolExecutor(1, "weightpack-save")
        try:
            self._process, self._pending = os.getpid(), executor.submit(logged)
        except RuntimeError:  # no new threads, as when Python is shutting down
            logged()
        else:
            self._watch_exit()
        finally:
            executor.shutdown(wait=False)

    def join(self) -> BaseException | None:
        """Wait for the job to end, and give its error, which `wait` will still raise."""
        pending = self._pending
        if pending is None or self._process != os.getpid():  # a forked child has no job
            return None
        return pending.exception()

    def wait(self) -> None:
        """Wait for the job to end, and raise its error once."""
        error, self._pending = self.join(), None
        atexit.unregister(self._at_exit)
        if error is not None:
            raise error

    def _watch_exit(self) -> None:
        atexit.register(self._at_exit)
        if _is_worker() and self._watched_worker != os.getpid():
            from multiprocessing.util import Finalize

            # A forked worker runs these, and no `atexit` handler. Ours comes after the others.
            Finalize(None, self._at_exit, exitpriority=-1000)
            self._watched_worker = os.getpid()

    def _at_exit(self) -> None:
        if (error := self.join()) is not None:
            traceback.print_exception(error)
            _fail_the_process()


def _is_worker() -> bool:
    return "multiprocessing" in sys.modules and bool(
        sys.modules["multiprocessing"].parent_process()
    )


def _fail_the_process() -> None:
    """Makes the exit status 1, which raising in an exit handler does not."""
    if sys.platform == "win32" or _is_worker():
        for stream in filter(None, (sys.stdout, sys.stderr)):
            stream.flush()
        os._exit(1)
    import ctypes

    # C's own exit handlers come last, so Python still runs its others and flushes its files.
    libc = ctypes.CDLL(None)
    libc["__cxa_atexit"](libc["_exit"], ctypes.c_void_p(1), None)
