"""Runs one save at a time on another thread, and never loses its failure."""

import atexit
import logging
import os
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

log = logging.getLogger("weightpack")


class Background:
    def __init__(self) -> None:
        self._process = os.getpid()
        self._pending: Future[None] | None = None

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
            atexit.register(self.wait)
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
        atexit.unregister(self.wait)
        if error is not None:
            raise error
