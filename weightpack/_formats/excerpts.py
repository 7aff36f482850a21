"""A slice of a tensor, read without holding the rest, and if possible without reading it."""

import math
from bisect import bisect_left
from collections.abc import Iterator, Sequence

import numpy as np

from weightpack._core.dtypes import STRING
from weightpack._core.tensor import CHUNK_BYTES, Bytes, Cursor, InMemory, Tensor, bytes_of, slabs
from weightpack._formats.containers import directory
from weightpack._formats.payloads import Stored, Zipped

Picks = Sequence[Sequence[int]]
"""For each axis, the positions that are wanted, in rising order."""

_CHECKED_BYTES = 32 << 20
"""A tensor up to this size is read to its end, for the sake of its checksum."""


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
        is_checked = source.nbytes <= _CHECKED_BYTES
        place = None if is_checked else _place_of(source)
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
        if is_checked:
            cursor.finish()


def _within(positions: Sequence[int], side: range) -> Sequence[int]:
    return positions[bisect_left(positions, side.start) : bisect_left(positions, side.stop)]


def _place_of(tensor: Tensor) -> Stored | None:
    """The tensor as a range of a file, if its payload is stored there uncompressed."""
    if isinstance(tensor, directory._Member):
        return tensor.stored()
    if type(tensor) is Zipped:
        return tensor.in_file()
    return tensor if type(tensor) is Stored else None
