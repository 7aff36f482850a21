"""A slice of a tensor, read without holding the rest. The rest is read for its checksum."""

import math
from bisect import bisect_left
from collections.abc import Iterator, Sequence

import numpy as np

from weightpack._core.dtypes import STRING
from weightpack._core.tensor import CHUNK_BYTES, Bytes, Cursor, InMemory, Tensor, bytes_of, slabs
from weightpack._formats.payloads import Stored

Picks = Sequence[Sequence[int]]
"""For each axis, the positions that are wanted, in rising order."""


def excerpt(tensor: Tensor, picks: Picks) -> Tensor:
    if tuple(map(len, picks)) == tensor.shape:
        return tensor
    if tensor.dtype is STRING:  # where one string lies depends on all those before it
        return InMemory(STRING, tensor.read()[np.ix_(*picks)])
    return _Excerpt(tensor, picks)


class _Excerpt(Tensor):
    __slots__ = ("picks", "source")

    def __init__(self, source: Tensor, picks: Picks) -> None:
        super().__init__(source.dtype, tuple(map(len, picks)))
        self.source, self.picks = source, picks

    def chunks(self) -> Iterator[Bytes]:
        source, remaining, offset = self.source, self.nbytes, 0
        # Only plain bytes with no checksum of any kind can be skipped.
        place = source if type(source) is Stored and source.checksum is None else None
        cursor = Cursor(source)
        for slab in slabs(source.shape, CHUNK_BYTES // self.dtype.itemsize):
            if not remaining:
                break
            box = [range(size) for size in source.shape]
            box[: len(slab)] = (range(cut.start, cut.stop) for cut in slab)
            shape = tuple(map(len, box))
            size = math.prod(shape) * self.dtype.itemsize
            inside = [_within(*pair) for pair in zip(self.picks, box, strict=True)]
            data: Bytes = b"" if place else cursor.take(size)
            if all(inside):
                data = place.file.read(place.offset + offset, size) if place else data
                index = [
                    np.array(some) - side.start for some, side in zip(inside, box, strict=True)
                ]
                piece = np.frombuffer(data, self.dtype.code).reshape(shape)[np.ix_(*index)]
                remaining -= piece.nbytes
                yield bytes_of(np.ascontiguousarray(piece))
            offset += size
        if not place:
            cursor.finish()


def _within(positions: Sequence[int], side: range) -> Sequence[int]:
    return positions[bisect_left(positions, side.start) : bisect_left(positions, side.stop)]
