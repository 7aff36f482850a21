"""The event loop on which the network clients run, in a thread of its own in each process."""

import asyncio
import selectors
import threading

from weightpack._core import forks


def _start() -> asyncio.AbstractEventLoop:
    # Not epoll: a forked child shares that set, so dropping a socket would drop the parent's too.
    selector = getattr(selectors, "PollSelector", selectors.SelectSelector)
    loop = asyncio.SelectorEventLoop(selector())
    threading.Thread(target=loop.run_forever, name="weightpack-network", daemon=True).start()
    # A child would log an error for each of its parent's open connections.
    forks.on_fork(after_in_child=lambda: loop.set_exception_handler(lambda loop, context: None))
    return loop


event_loop = forks.PerProcess(_start)
