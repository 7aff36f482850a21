"""One job at a time on another thread, whose failure is never lost."""

import atexit
import logging
import os
import threading
from collections.abc import Callable

log = logging.getLogger("weightpack")


class Background:
    def __init__(self) -> None:
        self._reset()

    def _reset(self) -> None:
        self._process = os.getpid()
        self._done = threading.Event()
        self._done.set()
        self._error: BaseException | None = None

    def start(self, job: Callable[[], None], step: int) -> None:
        def run() -> None:
            try:
                job()
            except BaseException as error:
                self._error = error
                log.error("The background save of step %d failed: %s", step, error)
            finally:
                self._done.set()

        # Not a daemon, so Python waits for it before it exits.
        thread = threading.Thread(target=run, name="weightpack-save")
        self._done.clear()
        try:
            thread.start()
        except RuntimeError:  # no new threads, as when Python is shutting down
            run()
        atexit.register(self.wait)

    def join(self) -> None:
        if self._process != os.getpid():  # a forked child has neither the job nor its failure
            self._reset()
        self._done.wait()

    def wait(self) -> None:
        self.join()
        atexit.unregister(self.wait)
        error, self._error = self._error, None
        if error is not None:
            raise error
