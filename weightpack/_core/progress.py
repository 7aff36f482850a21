"""Lets the command line follow long work. With nobody watching, it costs nothing."""

from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import replace

from weightpack._core.contents import Contents
from weightpack._core.tensor import Bytes, Reshaped, Tensor

Advance = Callable[[int], None]

observer: ContextVar[Callable[[int], Advance] | None] = ContextVar("observer", default=None)
"""A function that takes the total in bytes, and gives one to call with each amount read."""


def watched(contents: Contents) -> Contents:
    start = observer.get()
    if start is None:
        return contents
    advance = start(contents.nbytes)
    return replace(contents, tensors={n: _Watched(t, advance) for n, t in contents.tensors.items()})


class _Watched(Reshaped):
    __slots__ = ("advance",)

    def __init__(self, source: Tensor, advance: Advance) -> None:
        super().__init__(source, source.shape)
        self.advance = advance

    def chunks(self) -> Iterator[Bytes]:
        for chunk in self.source.chunks():
            yield chunk
            self.advance(len(chunk))
