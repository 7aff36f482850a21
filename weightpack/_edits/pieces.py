"""Tensors that are others cut or joined. Each streams, in little memory."""

import math
from collections.abc import Iterator, Sequence
from itertools import accumulate

import numpy as np

from weightpack._core.dtypes import Array, Shape
from weightpack._core.errors import UsageError
from weightpack._core.tensor import CHUNK_BYTES, Bytes, Cursor, Derived, Tensor, bytes_of, slabs


class Piece(Derived):
    """A range of one axis of a tensor. It reads all of the source, to verify its checksum."""

    __slots__ = ("axis", "start")

    def __init__(self, source: Tensor, axis: int, start: int, size: int) -> None:
        super().__init__(source, shape=with_size(source.shape, axis, size))
        self.axis, self.start = axis, start

    def chunks(self) -> Iterator[Bytes]:
        start = self.start * _row_bytes(self, self.axis + 1)
        end, cursor = start + _row_bytes(self, self.axis), Cursor(self.source)
        for rows, left, right in _blocks(self.source, self.axis):
            block = _take(cursor, rows, right - left)[:, max(start - left, 0) : max(end - left, 0)]
            if block.size:
                yield bytes_of(np.ascontiguousarray(block))
        cursor.finish()


class Joined(Tensor):
    __slots__ = ("axis", "sources")

    def __init__(self, sources: Sequence[Tensor], axis: int) -> None:
        size = sum(source.shape[axis] for source in sources)
        super().__init__(sources[0].dtype, with_size(sources[0].shape, axis, size))
        self.sources, self.axis = sources, axis

    def announce(self) -> None:
        for source in self.sources:
            source.announce()

    def chunks(self) -> Iterator[Bytes]:
        cursors = [Cursor(source) for source in self.sources]
        edges = [0, *accumulate(_row_bytes(source, self.axis) for source in self.sources)]
        for rows, left, right in _blocks(self, self.axis):
            widths = np.diff(np.clip(edges, left, right)).tolist()
            taken = [_take(cursor, rows, n) for cursor, n in zip(cursors, widths, strict=True)]
            yield bytes_of(np.hstack(taken))
        for cursor in cursors:
            cursor.finish()


class Agreed(Tensor):
    """A number that was kept for each of several weights, such as their step."""

    __slots__ = ("sources", "where")

    def __init__(self, sources: Sequence[Tensor], where: str) -> None:
        super().__init__(sources[0].dtype, ())
        self.sources, self.where = sources, where

    def chunks(self) -> Iterator[Bytes]:
        payloads = {source.payload() for source in self.sources}
        if len(payloads) > 1:
            raise UsageError(f"{self.where} differ, so they can't become one. Add --no-optimizer.")
        yield from payloads


def with_size(shape: Shape, axis: int, size: int) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


def _row_bytes(tensor: Tensor, axis: int) -> int:
    return math.prod(tensor.shape[axis:]) * tensor.dtype.itemsize


def _blocks(tensor: Tensor, axis: int) -> Iterator[tuple[int, int, int]]:
    """The payload as a table of bytes, with a row for each index before `axis`.

    Gives each block's number of rows, and the columns at which it starts and ends.
    """
    table = (math.prod(tensor.shape[:axis]), _row_bytes(tensor, axis))
    for index in slabs(table, CHUNK_BYTES) if tensor.nbytes else ():
        rows, columns = [*index] + [slice(0, size) for size in table[len(index) :]]
        yield rows.stop - rows.start, columns.start, columns.stop


def _take(cursor: Cursor, rows: int, width: int) -> Array:
    return np.frombuffer(cursor.take(rows * width), np.uint8).reshape(rows, width)
