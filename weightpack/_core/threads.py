"""Reads several tensors at once. Reading a file and summing a checksum both release the GIL."""

import os
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, TypeVar

from weightpack._core.dtypes import Array
from weightpack._core.tensor import Computed, Tensor

if TYPE_CHECKING:
    from concurrent.futures import Future

T = TypeVar("T")

_SMALLEST_BYTES = 256 << 10  # below this, threads only fight over the interpreter
_MOST_THREADS = 8
_AHEAD_BYTES = 64 << 20


def _is_worth_a_thread(tensor: Tensor) -> bool:
    """What is computed may call a framework or the user's code, which stays on their thread."""
    return tensor.nbytes >= _SMALLEST_BYTES and not isinstance(tensor, Computed)


def each(
    work: Callable[[str, Tensor], T], tensors: Mapping[str, Tensor], is_local: bool
) -> dict[str, T]:
    """Remote storage fetches ahead with threads of its own, so it is read in order."""
    large = [name for name, tensor in tensors.items() if _is_worth_a_thread(tensor)]
    threads = min(len(large), os.cpu_count() or 1, _MOST_THREADS)
    if threads < 2 or not is_local:
        return {name: work(name, tensor) for name, tensor in tensors.items()}
    from concurrent.futures import ThreadPoolExecutor

    pool = ThreadPoolExecutor(threads)
    try:
        large.sort(key=lambda name: -tensors[name].nbytes)  # so that the threads end together
        futures = {name: pool.submit(work, name, tensors[name]) for name in large}
        small = {name: work(name, t) for name, t in tensors.items() if name not in futures}
        return {name: small[name] if name in small else futures[name].result() for name in tensors}
    finally:
        pool.shutdown(cancel_futures=True)


def read_ahead(tensors: Mapping[str, Tensor], is_local: bool) -> Iterator[tuple[str, Array]]:
    """Each name and array in order, with the next ones read while the caller uses this one."""
    from concurrent.futures import ThreadPoolExecutor

    waiting = deque(name for name, t in tensors.items() if is_local and _is_worth_a_thread(t))
    started: dict[str, Future[Array]] = {}
    with ThreadPoolExecutor(2) as pool:
        for name, tensor in tensors.items():
            while waiting and sum(tensors[n].nbytes for n in started if n != name) < _AHEAD_BYTES:
                following = waiting.popleft()
                started[following] = pool.submit(tensors[following].read)
            yield name, started.pop(name).result() if name in started else tensor.read()
