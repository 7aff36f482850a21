"""Reads several tensors at once. Reading a file and summing a checksum both release the GIL.

Threads only fill arrays that the caller's thread has made. The C allocator keeps memory apart
for each thread, so an array that a new thread makes can reuse none that the program has freed.
"""

import os
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, TypeVar

from weightpack._core.dtypes import STRING, Array
from weightpack._core.tensor import Computed, Tensor, bytes_of

if TYPE_CHECKING:
    from concurrent.futures import Future

T = TypeVar("T")

_SMALLEST_BYTES = 256 << 10  # below this, threads only fight over the interpreter
_THREADS = min(8, 2 * (os.cpu_count() or 1))  # one has the core while another waits for the disk
_AHEAD_BYTES = 64 << 20


def _worth_a_thread(tensors: Mapping[str, Tensor], is_local: bool) -> list[str]:
    """The names of the tensors to hand to other threads.

    Remote storage fetches ahead with threads of its own, so it is read in order. What is computed
    may call a framework or the user's code, which stays on their thread.
    """
    return [
        name
        for name, tensor in (tensors.items() if is_local else ())
        if tensor.nbytes >= _SMALLEST_BYTES
        and tensor.dtype is not STRING
        and not isinstance(tensor, Computed)
    ]


def each(
    work: Callable[[str, Tensor], T], tensors: Mapping[str, Tensor], is_local: bool
) -> dict[str, T]:
    """The result of `work` for each name and tensor, in order."""
    large = _worth_a_thread(tensors, is_local)
    if len(large) < 2:
        return {name: work(name, tensor) for name, tensor in tensors.items()}
    from concurrent.futures import ThreadPoolExecutor, as_completed

    small = tensors.keys() - large
    large.sort(key=lambda name: -tensors[name].nbytes)  # so that the threads end together
    waiting = iter(large)  # shared, since a future for each tensor costs a tenth of the time
    done: dict[str, T] = {}

    def work_through(names: Iterator[str]) -> None:
        for name in names:
            done[name] = work(name, tensors[name])

    with ThreadPoolExecutor(_THREADS) as pool:
        try:
            futures = [pool.submit(work_through, waiting) for _ in range(_THREADS)]
            work_through(name for name in tensors if name in small)
            for future in as_completed(futures):
                future.result()
        finally:
            large.clear()  # after an error or Ctrl-C, no thread starts on another tensor
    return {name: done[name] for name in tensors}


def read_all(tensors: Mapping[str, Tensor], is_local: bool) -> dict[str, Array]:
    blanks = {name: tensors[name].blank() for name in _worth_a_thread(tensors, is_local)}

    def read(name: str, tensor: Tensor) -> Array:
        return _filled(blanks[name], tensor.read_into) if name in blanks else tensor.read()

    return each(read, tensors, is_local)


def reread_ahead(tensors: Mapping[str, Tensor], is_local: bool) -> Iterator[tuple[str, Array]]:
    """Each name and array in order, with the next ones read while the caller uses this one.

    The tensors have just passed `check`.
    """
    from concurrent.futures import ThreadPoolExecutor

    waiting = deque(_worth_a_thread(tensors, is_local))
    started: dict[str, Future[Array]] = {}
    with ThreadPoolExecutor(2) as pool:
        for name, tensor in tensors.items():
            while waiting and sum(tensors[n].nbytes for n in started if n != name) < _AHEAD_BYTES:
                ahead = tensors[waiting[0]]
                started[waiting.popleft()] = pool.submit(_filled, ahead.blank(), ahead.reread_into)
            yield name, started.pop(name).result() if name in started else tensor.read()


def _filled(blank: Array, read_into: Callable[[memoryview], None]) -> Array:
    read_into(bytes_of(blank))
    return blank
